"""CDMSE (Li, Wu, He and Hu, 2021)."""

from dataclasses import replace

import numpy as np

from ocl_recur.core.validation import check_boolean, check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.ensemble import WeightedEnsemble, compute_relative_weights
from ocl_recur.methods.parts.model import Model
from ocl_recur.methods.parts.partitions import KMeans
from ocl_recur.methods.parts.space import Space
from ocl_recur.rows import Rows, joined
from ocl_recur.state import Stateful

VOTE_INVERSE_TEMPERATURE = 8.0  # the drop in a member's log weight at a divergence equal to the drift threshold
MAX_REPLAY_ROWS = 64  # labelled rows that a concept stores for its next model, since one batch may have very few


class ClassClusters(Stateful, tag="class-clusters"):
    """A concept's representation: one cluster for each class, fitted to its latest batch."""

    def __init__(self, points: np.ndarray, y: np.ndarray, labelled_rows: Rows) -> None:
        self.classes, assignments, self.cluster_sizes = np.unique(y, return_inverse=True, return_counts=True)
        self.centroids = KMeans.compute_centroids(points, y)
        distances = np.linalg.norm(points - self.centroids[assignments], axis=1)
        self.radii = np.bincount(assignments, distances) / self.cluster_sizes
        self.replay_rows = labelled_rows[-MAX_REPLAY_ROWS:]
        self.batches_since_visit = 0

    def compute_divergence(self, other: "ClassClusters") -> float:
        """Return the size-weighted centroid distance over the sum of the radii, or infinity if no class is shared."""
        _, indices, other_indices = np.intersect1d(self.classes, other.classes, assume_unique=True, return_indices=True)
        if not len(indices):
            return np.inf
        sizes, radii = self.cluster_sizes[indices], np.array([self.radii[indices], other.radii[other_indices]])
        distances = np.linalg.norm(self.centroids[indices] - other.centroids[other_indices], axis=1)
        inverse_size_sums = 1 / sizes + 1 / other.cluster_sizes[other_indices]
        distances = KMeans.debias_distances(distances, radii.max(axis=0), inverse_size_sums)
        return float(distances @ sizes / max(radii.sum(axis=0) @ sizes, np.finfo(float).eps))


class CDMSE(WeightedEnsemble, tag="cdmse"):
    """A semi-supervised ensemble that pseudo-labels each batch, and assigns it to a concept by its class clusters.

    A batch's rows are clustered by their true or predicted labels. The divergence between two sets of clusters is the
    distance between each class's centroids over the sum of their radii. A batch joins the nearest concept, or starts a
    new one if the divergence exceeds `threshold`. A member's voting weight falls with its concept's divergence from the
    latest batch, and by the factor `decay` for each batch since that concept was last seen.

    Based on the paper's abstract, which gives the pseudo-labelling, the divergence and the two weighting criteria; no
    code was found. All rules are our own. A full ensemble evicts the oldest member of the concept with the most
    members, so that every concept keeps some. Pseudo-labels are used only for clustering, since training a network on
    them lowered its accuracy.

    Parameters
    ----------
    batch
        The number of rows in a batch.
    members
        The maximum number of ensemble members.
    threshold
        The divergence above which a batch starts a new concept.
    decay
        The factor applied to a voting weight for each batch since its concept was last seen.
    recall
        Whether a batch can join an earlier concept. If False, the weights depend only on age.
    online
        Whether each batch's model is warm-started from the best model so far, and votes during its training.
    """

    def __init__(
        self,
        setup: Setup,
        batch: int = 128,
        members: int = 24,
        threshold: float = 0.25,
        decay: float = 0.98,
        recall: bool = True,
        online: bool = True,
    ) -> None:
        super().__init__(setup, batch, members, online)
        self.divergence_threshold = check_positive("threshold", threshold)
        self.vote_decay_factor = check_positive("decay", decay, exclusive_max=1)
        self.uses_concept_reuse = check_boolean("recall", recall)
        self.feature_space = Space()
        self.member_concepts: list[ClassClusters] = []
        self.voting_weights = np.empty(0)

    def get_voting_weights(self) -> np.ndarray:
        return self.voting_weights

    def observe_and_select_rows(self, block: Rows) -> Rows:
        self.feature_space.update(block.X)
        return block

    def on_batch_end(self, rows: Rows) -> None:
        points, labelled_rows = self.feature_space(rows.X), rows[rows.labelled]
        labels = rows.y if len(labelled_rows) == len(rows) else self.impute_labels(rows, points)
        batch_clusters = ClassClusters(points, labels, labelled_rows)
        reusable_concepts = self.member_concepts if self.uses_concept_reuse else []
        divergences = {concept: batch_clusters.compute_divergence(concept) for concept in reusable_concepts}
        nearest_concept = min(divergences, key=divergences.__getitem__, default=None)
        if nearest_concept and divergences[nearest_concept] <= self.divergence_threshold:
            batch_clusters.replay_rows = joined([nearest_concept.replay_rows, labelled_rows])[-MAX_REPLAY_ROWS:]
            self.member_concepts = [
                batch_clusters if concept is nearest_concept else concept for concept in self.member_concepts
            ]
        for concept in set(self.member_concepts) - {batch_clusters}:
            concept.batches_since_visit += 1
        self.members.append(self.candidate_model.state)
        self.member_concepts.append(batch_clusters)
        if len(self.members) > self.max_members:
            evicted_index = self.member_concepts.index(max(self.member_concepts, key=self.member_concepts.count))
            self.evict_member(evicted_index, rows)
            del self.member_concepts[evicted_index]
        ages = np.array([concept.batches_since_visit for concept in self.member_concepts])
        member_divergences = np.array([divergences.get(concept, 0) for concept in self.member_concepts])
        penalties = VOTE_INVERSE_TEMPERATURE * (member_divergences / self.divergence_threshold)
        self.voting_weights = compute_relative_weights(ages * np.log(self.vote_decay_factor) - penalties)

    def impute_labels(self, rows: Rows, points: np.ndarray) -> np.ndarray:
        """Return the labels of `rows`, with a pseudo-label for each missing one.

        A class's score is the ensemble's probability plus the count of its true labels in the row's k-means cluster.
        """
        clusters = KMeans(points, rows.y, self.outputs)
        scores = self.predict_known(self.match_feature_count(rows.X))
        label_counts = clusters.label_counts[clusters.assign_clusters(points)]
        scores[:, : label_counts.shape[1]] += label_counts
        return np.where(rows.labelled, rows.y, scores.argmax(axis=1))

    def create_next_candidate(self, recent_rows: Rows) -> Model:
        """Create the next batch's model and, if it is warm-started, give it the current concept's replay rows."""
        model = super().create_next_candidate(recent_rows)
        if self.uses_concept_reuse and model.state is not None:
            replay_rows = self.member_concepts[-1].replay_rows
            replay_rows = replace(replay_rows, X=self.match_feature_count(replay_rows.X))
            model.replay_buffer.add(self.learner.add_auxiliary_data(model.state, replay_rows), self.rng)
        return model
