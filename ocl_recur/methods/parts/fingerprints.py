"""Concept fingerprints (FiCSUM and SELeCT), and the distance of the current window from each."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from ocl_recur.concepts.store import Concept
from ocl_recur.core.validation import check_choice, check_integer
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE
from ocl_recur.methods.parts.metafeatures import (
    BEHAVIOUR_SOURCE_COUNT,
    ERROR_FEATURE_SLICE,
    STATISTIC_COUNT,
    compute_metafeatures,
    compute_mutual_information,
)
from ocl_recur.methods.parts.pool import PoolMethod
from ocl_recur.methods.parts.space import DIMENSION_COUNT, Space
from ocl_recur.rows import Rows, joined
from ocl_recur.state import Stateful

METAFEATURE_COUNT = STATISTIC_COUNT * (BEHAVIOUR_SOURCE_COUNT + DIMENSION_COUNT)
MAX_FINGERPRINT_VECTORS = 64  # older vectors describe a model that has since improved
MIN_FINGERPRINT_VECTORS = 8  # vectors needed before a fingerprint is used
FINGERPRINT_LAG_ROWS = 4 * DEFAULT_BLOCK_SIZE  # delay before a vector is committed, in case it follows a change
WEIGHT_UPDATE_INTERVAL = 4  # committed vectors between two updates of the feature weights
# A meta-feature that has separated no concepts so far may separate the next, and none may dominate the distance.
FEATURE_SCORE_RANGE = (0.5, 4.0)
MIN_RELATIVE_VARIANCE = 0.03**2  # floor on a meta-feature's within-concept variance, relative to its squared range
# Overlapping windows underestimate the standard deviation of the log distances, and a late alarm inflates it.
LOG_DISTANCE_STD_RANGE = (0.35, 0.5)
WITHIN_VARIANCE_WINDOW_SIZE, TOTAL_VARIANCE_WINDOW_SIZE = 300, 5000  # vectors in the two running variances
OUT_OF_DISTRIBUTION_Z_SCORE = 2.5  # a window with a higher z-score is treated as belonging to another concept
FEATURE_SELECTION_METHODS = ("mutual-information", "fisher", "none")
MIN_COSINE_DISTANCE = 1e-6  # keeps the log distance finite


class Fingerprint(Stateful, tag="fingerprint"):
    """The meta-feature vectors of a concept's windows, their mean, and the distribution of their distances from it."""

    def __init__(self) -> None:
        self.vectors = np.empty((0, METAFEATURE_COUNT))
        self.mean = np.zeros(METAFEATURE_COUNT)
        self.distance_statistics: tuple[float, float] | None = None
        """The location and scale of the log distances. None until there are `MIN_FINGERPRINT_VECTORS` vectors."""
        self.window_predictions = np.empty(0, np.int64)
        """The classes that the concept's model predicted for the window that ended at `window_end_row`."""
        self.window_end_row = 0


class Fingerprinter(Stateful, tag="fingerprinter"):
    """Compares a sliding window with fingerprints, by the weighted cosine distance of min-max scaled meta-features.

    A meta-feature's weight is a score of how well it separates the stream's concepts, divided by its within-concept
    variance. `selection` sets the score:

    - `"fisher"`: the ratio of between-concept to within-concept variance.
    - `"mutual-information"`: the same ratio, as implied by the mutual information with the concept, which assumes no
      shape of distribution. With a single concept that is undefined, and Fisher's score is used.
    - `"none"`: a constant.
    """

    def __init__(self, window: int, selection: str = "fisher") -> None:
        self.window_size = check_integer("window", window, min_value=DEFAULT_BLOCK_SIZE)
        self.feature_selection = check_choice("selection", selection, FEATURE_SELECTION_METHODS)
        self.out_of_distribution_vectors = np.empty((0, METAFEATURE_COUNT))
        """Recent vectors of models evaluated on windows far from their own fingerprint."""
        self.feature_space = Space()
        self.window_rows: Rows | None = None
        self.window_points = np.empty((0, DIMENSION_COUNT))
        self.row_count = self.visit_start_row = self.last_queued_row = 0
        self.vector_count = self.committed_vector_count = 0
        self.pending_vectors: deque[tuple[int, np.ndarray]] = deque()
        self.feature_min, self.feature_max = np.full(METAFEATURE_COUNT, np.inf), np.full(METAFEATURE_COUNT, -np.inf)
        self.within_concept_variance = np.zeros(METAFEATURE_COUNT)
        self.feature_moments = np.zeros((2, METAFEATURE_COUNT))
        self.feature_offsets, self.feature_weights = np.zeros(METAFEATURE_COUNT), np.zeros(METAFEATURE_COUNT)

    def update_window(self, new_rows: Rows) -> None:
        self.feature_space.update(new_rows.X)
        self.window_rows = joined([self.window_rows, new_rows] if self.window_rows else [new_rows])[-self.window_size :]
        self.window_points = np.concatenate([self.window_points, self.feature_space(new_rows.X)])[-self.window_size :]
        self.row_count += len(new_rows)

    def start_visit(self, elapsed_rows: int) -> None:
        """Record a concept switch `elapsed_rows` rows ago, and discard the pending vectors of earlier windows."""
        self.visit_start_row = self.row_count - elapsed_rows
        self.pending_vectors.clear()

    @property
    def visit_row_count(self) -> int:
        """The number of rows since the last concept switch."""
        return self.row_count - self.visit_start_row

    def compute_z_scores(self, method: PoolMethod, concepts: Sequence[Concept]) -> np.ndarray:
        """Return the z-score of the window's log distance from each concept's fingerprint, or NaN if it is not ready.

        This also updates the feature statistics, and queues the active concept's vector for `commit_pending_vectors`.
        """
        assert self.window_rows is not None
        if stale_concepts := [concept for concept in concepts if concept.profile.window_end_row < self.row_count]:
            new_row_count = self.row_count - min(concept.profile.window_end_row for concept in stale_concepts)
            models = [concept.model for concept in stale_concepts]
            predictions = method.predict_classes(models, self.window_rows[-new_row_count:])
            for concept, concept_predictions in zip(stale_concepts, predictions.T, strict=True):
                fingerprint = concept.profile
                new_predictions = concept_predictions[fingerprint.window_end_row - self.row_count :]
                all_predictions = np.concatenate([fingerprint.window_predictions, new_predictions])
                fingerprint.window_predictions = all_predictions[-self.window_size :]
                fingerprint.window_end_row = self.row_count
        z_scores = np.full(len(concepts), np.nan)
        if self.row_count < self.window_size:
            return z_scores
        vectors = compute_metafeatures(
            self.window_points,
            method.error_metric.discretize_targets(self.window_rows.y),
            np.array([concept.profile.window_predictions for concept in concepts]),
        )
        self._update_feature_statistics(vectors)
        if (
            self.visit_row_count >= self.window_size
            and method.active_concept in concepts
            and self.row_count > self.last_queued_row
        ):
            self.last_queued_row = self.row_count
            self.pending_vectors.append((self.row_count, vectors[concepts.index(method.active_concept)].copy()))
        if ready_indices := [k for k, concept in enumerate(concepts) if concept.profile.distance_statistics]:
            locations, scales = np.array([concepts[k].profile.distance_statistics for k in ready_indices]).T
            means = np.array([concepts[k].profile.mean for k in ready_indices])
            z_scores[ready_indices] = (self._compute_log_distances(vectors[ready_indices], means) - locations) / scales
            if self.feature_selection == "mutual-information":
                self.out_of_distribution_vectors = np.concatenate(
                    [self.out_of_distribution_vectors, vectors[z_scores > OUT_OF_DISTRIBUTION_Z_SCORE]]
                )[-MAX_FINGERPRINT_VECTORS:]
        return z_scores

    def commit_pending_vectors(self, method: PoolMethod) -> None:
        """Add the pending vectors whose lag has elapsed to the active concept's fingerprint, and update the weights."""
        fingerprint = method.active_concept.profile
        while self.pending_vectors:
            lag_rows = min(FINGERPRINT_LAG_ROWS, DEFAULT_BLOCK_SIZE * len(fingerprint.vectors) // 4)
            if self.pending_vectors[0][0] > self.row_count - lag_rows:
                break
            _, vector = self.pending_vectors.popleft()
            vectors = np.concatenate([fingerprint.vectors[1 - MAX_FINGERPRINT_VECTORS :], vector[None]])
            fingerprint.vectors = vectors
            self.committed_vector_count += 1
            if len(vectors) > 1:
                # Successive differences give many independent samples, which overlapping windows do not.
                variance = (vectors[-1] - vectors[-2]) ** 2 * self.window_size / (2 * DEFAULT_BLOCK_SIZE)
                sample_count = min(self.committed_vector_count, WITHIN_VARIANCE_WINDOW_SIZE)
                self.within_concept_variance += (variance - self.within_concept_variance) / sample_count
            is_update_due = not self.committed_vector_count % WEIGHT_UPDATE_INTERVAL
            if len(vectors) == MIN_FINGERPRINT_VECTORS or (len(vectors) > MIN_FINGERPRINT_VECTORS and is_update_due):
                fingerprint.mean = vectors.mean(axis=0)
                profiles = [concept.profile for concept in method.pool]
                self._update_feature_weights(
                    [profile for profile in profiles if len(profile.vectors) >= MIN_FINGERPRINT_VECTORS]
                )

    def _update_feature_statistics(self, vectors: np.ndarray) -> None:
        """Update each meta-feature's range and its running first and second moments with `vectors`."""
        self.feature_min = np.minimum(self.feature_min, vectors.min(axis=0))
        self.feature_max = np.maximum(self.feature_max, vectors.max(axis=0))
        self.vector_count += len(vectors)
        sums = np.array([vectors.sum(axis=0), (vectors**2).sum(axis=0)])
        sample_count = min(self.vector_count, TOTAL_VARIANCE_WINDOW_SIZE)
        self.feature_moments += (sums - len(vectors) * self.feature_moments) / sample_count

    def _update_feature_weights(self, fingerprints: list[Fingerprint]) -> None:
        """Recompute the meta-feature weights, and then the distance statistics of `fingerprints` under them."""
        is_varying = self.feature_max > self.feature_min
        min_variance = MIN_RELATIVE_VARIANCE * (self.feature_max - self.feature_min) ** 2
        within_variance = np.maximum(self.within_concept_variance, min_variance)[is_varying]
        scores = np.ones(METAFEATURE_COUNT)[is_varying]
        if self.feature_selection == "fisher" or (self.feature_selection != "none" and len(fingerprints) < 2):
            total_variance = (self.feature_moments[1] - self.feature_moments[0] ** 2)[is_varying]
            scores = total_variance / within_variance - 1
        elif self.feature_selection != "none":
            groups = [self.out_of_distribution_vectors, *(fingerprint.vectors for fingerprint in fingerprints)]
            groups = [vectors for vectors in groups if len(vectors)]
            group_indices = np.repeat(np.arange(len(groups)), list(map(len, groups)))
            scores = np.expm1(2 * compute_mutual_information(np.concatenate(groups)[:, is_varying], group_indices))
        self.feature_offsets, self.feature_weights = self.feature_min, np.zeros(METAFEATURE_COUNT)
        self.feature_weights[is_varying] = np.sqrt(scores.clip(*FEATURE_SCORE_RANGE) / within_variance)
        for fingerprint in fingerprints:
            # In-sample distances from the mean are smaller than a new window's. The correction uses the effective
            # number of independent windows, since they overlap.
            effective_count = 1 + len(fingerprint.vectors) * DEFAULT_BLOCK_SIZE / self.window_size
            log_distances = self._compute_log_distances(fingerprint.vectors, fingerprint.mean[None])
            location = float(np.median(log_distances) + np.log((effective_count + 1) / (effective_count - 1)))
            fingerprint.distance_statistics = (location, float(log_distances.std().clip(*LOG_DISTANCE_STD_RANGE)))

    def _compute_log_distances(self, vectors: np.ndarray, means: np.ndarray) -> np.ndarray:
        """Return the log weighted cosine distance between each row of `vectors` and of `means`, which broadcast."""
        width = STATISTIC_COUNT * (BEHAVIOUR_SOURCE_COUNT + self.feature_space.used_dimension_count)
        offsets, weights = self.feature_offsets[:width], self.feature_weights[:width]
        scaled_vectors, scaled_means = ((array[:, :width] - offsets) * weights for array in (vectors, means))
        # An error rate below the fingerprint's means that the model has improved, not that the concept has changed.
        has_lower_error = vectors[:, :1] < means[:, :1]
        scaled_vectors[:, ERROR_FEATURE_SLICE] = np.where(
            has_lower_error, scaled_means[:, ERROR_FEATURE_SLICE], scaled_vectors[:, ERROR_FEATURE_SLICE]
        )
        norm_products = np.sqrt((scaled_vectors**2).sum(axis=1) * (scaled_means**2).sum(axis=1))
        cosines = (scaled_vectors * scaled_means).sum(axis=1) / np.maximum(norm_products, np.finfo(float).tiny)
        return np.log(np.maximum(1 - cosines, MIN_COSINE_DISTANCE))
