"""Conceptual equivalence and fading, as in the concept profiling frameworks (CPF and ECPF)."""

from itertools import combinations

import numpy as np

from ocl_recur.concepts.store import Concept
from ocl_recur.core.validation import check_integer, check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.detectors import create_detector
from ocl_recur.methods.parts.reactive import Reactive
from ocl_recur.rows import Rows


class MergingPool[Profile](Reactive[Profile], tag="merging-pool-base"):
    """A pool that merges equivalent models: those that agree on at least the fraction `similarity` of shared rows.

    The code of CPF's authors counts any two errors as an agreement. That is the same for two classes, but with more it
    merges any two models that both fail on a third concept.
    """

    def __init__(self, setup: Setup, detector: object, zone: int, similarity: float, scout: bool = False) -> None:
        super().__init__(setup, create_detector(detector), zone, scout=scout)
        self.similarity_threshold = check_positive("similarity", similarity, exclusive_max=1)
        self.agreement_counts: dict[tuple[int, int], tuple[float, int]] = {}
        """Maps (older id, newer id) to the number of rows on which the models agreed, and the number compared."""

    def evaluate_concepts(self, rows: Rows, paired_with: Concept | None = None) -> np.ndarray:
        """Return each concept's accuracy on `rows`, and update `agreement_counts`.

        If `paired_with` is given, only the pairs that include this concept are updated.
        """
        predictions = self.probabilities([concept.model for concept in self.pool], rows.X)
        agreements = (len(rows) * (1 - self.error_metric.compute_disagreement(predictions))).tolist()
        for (i, older), (j, newer) in combinations(enumerate(self.pool), 2):
            if paired_with in (None, older, newer):
                agreed_count, compared_count = self.agreement_counts.get((older.id, newer.id), (0, 0))
                agreed_count += agreements[i][j]
                self.agreement_counts[older.id, newer.id] = (agreed_count, compared_count + len(rows))
        return 1 - self.error_metric.compute_errors(predictions, rows.y).mean(axis=0)

    def compute_similarity(self, older: Concept, newer: Concept) -> float:
        """Return the fraction of compared rows on which the two concepts' models agreed."""
        agreed_count, compared_count = self.agreement_counts[older.id, newer.id]
        return agreed_count / compared_count

    def merge_equivalent_concepts(self, keep_best_model: bool) -> None:
        """Merge each pair that reaches `similarity_threshold` into its older concept.

        With `keep_best_model`, the older concept takes the newer model if that is more accurate.
        """
        for older, newer in combinations(self.pool.copy(), 2):
            if (older.id, newer.id) not in self.agreement_counts:
                continue
            if (similarity := self.compute_similarity(older, newer)) >= self.similarity_threshold:
                if keep_best_model and newer.accuracy > older.accuracy:
                    older.model, older.mean_error, older.tested_count = (
                        newer.model,
                        newer.mean_error,
                        newer.tested_count,
                    )
                self.merge(newer, older, agreement=similarity)

    def on_concept_removed(self, concept: Concept, merge_target: Concept | None) -> None:
        self.agreement_counts = {
            pair: counts for pair, counts in self.agreement_counts.items() if concept.id not in pair
        }


class ProfilingPool(MergingPool[None], tag="profiling-pool-base"):
    """A merging pool with fading, which evicts the concepts that are rarely reused."""

    def __init__(
        self, setup: Setup, detector: object, zone: int, similarity: float, fade: int, scout: bool = False
    ) -> None:
        super().__init__(setup, detector, zone, similarity, scout)
        self.fade_points_per_reuse = check_integer("fade", fade)
        self.fade_points = {self.active_concept.id: self.fade_points_per_reuse}

    def fade_inactive_concepts(self) -> None:
        """Add fade points to the active concept, subtract 1 from every other, and evict those that reach 0."""
        active_id = self.active_concept.id
        self.fade_points[active_id] = self.fade_points.get(active_id, 0) + self.fade_points_per_reuse
        for concept in self.get_inactive_concepts():
            self.fade_points[concept.id] = self.fade_points.get(concept.id, self.fade_points_per_reuse) - 1
            if self.fade_points[concept.id] <= 0:
                self.evict(concept, points=0)

    def on_concept_removed(self, concept: Concept, merge_target: Concept | None) -> None:
        super().on_concept_removed(concept, merge_target)
        points = self.fade_points.pop(concept.id, 0)
        if merge_target:
            self.fade_points[merge_target.id] = self.fade_points.get(merge_target.id, 0) + points
