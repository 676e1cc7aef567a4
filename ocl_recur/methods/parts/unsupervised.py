"""The base class of methods that recognize a concept by its input distribution."""

import numpy as np

from ocl_recur.concepts.store import Concept
from ocl_recur.core.validation import check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.detectors import Detector
from ocl_recur.methods.parts.reactive import Reactive
from ocl_recur.methods.parts.space import Space
from ocl_recur.rows import Rows, joined


class InputPool[Profile](Reactive[Profile], tag="input-pool-base"):
    """A reactive pool that monitors all rows, labelled or not. A delayed label trains the concept of its own row.

    Subclasses implement `create_profile`, `detect_drift`, `is_profile_ready` and `compute_dissimilarity`. A profile
    must have `update(points)` and `row_count`.
    """

    uses_learning_rate_decay = False

    def __init__(self, setup: Setup, detector: Detector, zone: int, tolerance: float, scout: bool = False) -> None:
        super().__init__(setup, detector, zone, lag=zone, scout=scout)
        self.tolerance = check_positive("tolerance", tolerance)
        self.feature_space = Space()
        self.delayed_labels: list[Rows] = []
        """Delayed labels whose rows have not been assigned to a concept yet."""

    def is_profile_ready(self, concept: Concept) -> bool:
        """Return whether the profile of `concept` has enough data for `compute_dissimilarity`."""
        raise NotImplementedError

    def compute_dissimilarity(self, concept: Concept, points: np.ndarray, y: np.ndarray | None) -> float:
        """Return the dissimilarity of `points` from the profile of `concept`. A value up to `tolerance` is a match."""
        raise NotImplementedError

    def find_matching_concept(self, X: np.ndarray, y: np.ndarray | None) -> tuple[Concept | None, float]:
        """Return the concept most similar to `X`, or None if it exceeds `tolerance`, and its dissimilarity."""
        points = self.feature_space(X)
        dissimilarities = {
            concept: self.compute_dissimilarity(concept, points, y)
            for concept in self.pool
            if self.is_profile_ready(concept)
        }
        best_concept = min(dissimilarities, key=dissimilarities.__getitem__, default=self.active_concept)
        dissimilarity = dissimilarities.get(best_concept, 2 * self.tolerance)
        return best_concept if dissimilarity <= self.tolerance else None, dissimilarity

    def choose(self, zone: Rows) -> None:
        best_concept, dissimilarity = self.find_matching_concept(zone.X, zone.y)
        if best_concept:
            self.return_to(best_concept, zone.row[0], misfit=dissimilarity)
        else:
            self.open_concept(zone.row[0], misfit=dissimilarity)

    def identify_concept(self, X: np.ndarray) -> int:
        matching_concept = self.find_matching_concept(X, None)[0] if len(X) else None
        return (matching_concept or self.active_concept).id

    def count_assigned_rows(self, concept: Concept) -> int:
        return concept.profile.row_count

    def observe_and_select_rows(self, block: Rows) -> Rows:
        """Return the rows of `block` that arrive for the first time, and queue its delayed labels."""
        is_new = block.row > np.maximum.accumulate(np.r_[self.processed_row_count - 1, block.row[:-1]])
        if len(delayed_rows := block[~is_new & block.labelled]):
            self.delayed_labels.append(delayed_rows)
        if is_new.any():
            self.feature_space.update(block.X[is_new])
        return block[is_new]

    def train_active_concept(self, rows: Rows) -> None:
        if len(rows):
            self.active_concept.profile.update(self.feature_space(rows.X))  # type: ignore[attr-defined]
            self.train_concept(self.active_concept, rows)

    def train_concept(self, concept: Concept, rows: Rows) -> None:
        concept.model.partial_fit(rows, self)

    def update(self, block: Rows, errors: np.ndarray) -> None:
        """Process the new rows, then train each concept on the delayed labels of the rows assigned to it."""
        super().update(block, errors)
        if not self.delayed_labels:
            return
        delayed_rows = joined(self.delayed_labels)
        unassigned_count = min(self.alarm.suspects, self.delay_buffer.pending_count)
        is_assigned = delayed_rows.row <= self.last_row_index - unassigned_count
        self.delayed_labels = [] if is_assigned.all() else [delayed_rows[~is_assigned]]
        concept_ids = self.store.get_concept_ids(delayed_rows.row)
        for concept in self.pool:
            if (concept_mask := is_assigned & (concept_ids == concept.id)).any():
                self.train_concept(concept, delayed_rows[concept_mask])
