"""ESCR (Zheng, Li, Hu and Yu, 2021)."""

import numpy as np
from scipy.special import ndtr, rel_entr

from ocl_recur.concepts.store import Concept
from ocl_recur.core.validation import check_boolean, check_integer, check_positive
from ocl_recur.events import Event
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.backlog import MAX_LOOKBACK_ROWS
from ocl_recur.methods.parts.clusters import MAX_CLUSTER_WEIGHT, MIN_PROFILE_ROWS, ClusterPool, MicroClusters
from ocl_recur.methods.parts.detectors import Alarm, count_values_since_change
from ocl_recur.methods.parts.novelty import Outliers
from ocl_recur.methods.parts.partitions import KMeans
from ocl_recur.rows import Rows, joined
from ocl_recur.state import Stateful

HISTOGRAM_BIN_COUNT = 5
CLUSTER_VOTE_WEIGHT = 1 / 3  # the cluster models' weight in a prediction, which matters most when labels are scarce
CHANGE_POINT_SCORE_FRACTION = 0.75  # the change point is where scores start to average below this fraction of the mean
SAMPLING_BIAS_MULTIPLIER = 3  # times the divergence expected from sampling error alone, which is subtracted
CHUNK_ROWS, CLUSTERS_PER_CHUNK = 192, 24  # the training rows and the clusters of each k-means model
MIN_KNOWN_CLASS_LABELS = 4  # labels after which a class is no longer novel to a concept
LABEL_PRIOR_WEIGHT = 1.0  # the total pseudo-count of a cluster's labels, divided equally among the classes


class ConfidenceDriftDetector(Stateful, tag="confidence-window"):
    """Signals a drift when recent confidence scores have dropped and diverge from `reference_histograms`."""

    def __init__(self, window_size: int, threshold: float) -> None:
        self.window_size = window_size
        self.threshold = threshold
        self.reference_histograms = np.zeros((2, HISTOGRAM_BIN_COUNT))
        self.reset()

    def reset(self) -> None:
        self.confidence_scores = np.empty((0, 2))

    def update(self, values: np.ndarray) -> Alarm:
        """Append `values` (rows × 2 scores, NaN where undefined), and test each of the two scores for a drop."""
        self.confidence_scores = np.concatenate([self.confidence_scores, values])[-MAX_LOOKBACK_ROWS:]
        for scores, histogram in zip(self.confidence_scores.T, self.reference_histograms, strict=True):
            indices = np.flatnonzero(~np.isnan(scores))
            if compute_confidence_drop(scores[indices[-self.window_size :]], histogram) > self.threshold:
                deficits = CHANGE_POINT_SCORE_FRACTION * _compute_histogram_mean(histogram) - scores[indices]
                change_index = int(indices[-count_values_since_change(deficits)])
                return Alarm(True, len(scores) - change_index)
        return Alarm(False, 0)


class ESCR(ClusterPool, tag="escr"):
    """A semi-supervised method that detects drift and recurrence from the confidence of cluster models.

    A concept's clusters are fitted to all its rows, and labelled by the labelled ones. A row's confidence is its
    closeness to the nearest cluster times the square root of that cluster's purity. A drift is a high Jensen-Shannon
    divergence of the last `window` scores from the concept's reference scores. A stored concept whose scores do not
    diverge has recurred.

    Each concept also has an ensemble of k-means models, one for each of its last `members` chunks. Cohesive outliers of
    these models indicate a novel class, which a `novel` event reports before its first label arrives. That label is
    then propagated to all those outliers.

    Checked against the survey's description and a summary of the paper; no code was found. The confidence formula, the
    histograms and the thresholds are our own. Differences:

    - The cluster models vote together with the concept's learner. The confidence comes from the concept's
      micro-clusters, since replacing an ensemble member would look like a drift.
    - A labelled row has a second score, the confidence in its true class, so a change in the labels alone is detected
      too.

    Parameters
    ----------
    window
        The number of recent scores that are compared with the reference scores.
    threshold
        The divergence above which a drift is signalled.
    tolerance
        The maximum divergence at which a stored concept matches.
    members
        The number of k-means models in each concept's ensemble.
    novelty
        Whether novel classes are detected, and their first label is propagated to their outliers.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    detector: ConfidenceDriftDetector

    def __init__(
        self,
        setup: Setup,
        window: int = 48,
        threshold: float = 0.04,
        tolerance: float = 0.02,
        members: int = 4,
        novelty: bool = True,
        scout: bool = True,
    ) -> None:
        window = check_integer("window", window, min_value=2, max_value=MAX_LOOKBACK_ROWS)
        super().__init__(
            setup,
            ConfidenceDriftDetector(window, check_positive("threshold", threshold)),
            window,
            tolerance,
            scout,
        )
        self.reference_histograms: dict[int, np.ndarray] = {}
        """Maps each concept id to the histograms of its two confidence scores, as 2 × bins."""
        self.max_members = check_integer("members", members, min_value=0)
        self.uses_novelty_detection = check_boolean("novelty", novelty)
        self.ensembles: dict[int, list[KMeans]] = {}
        self.chunk_blocks: list[Rows] = []
        self.outliers = Outliers()
        self.is_novel_class_reported = False
        """Whether the current cohesive outliers have already been checked for a `novel` event."""

    def compute_confidence_scores(
        self, clusters: MicroClusters, points: np.ndarray, y: np.ndarray | None
    ) -> np.ndarray:
        """Return, as rows × 2, the confidence in the nearest cluster's class and in the true class (NaN if unknown)."""
        cluster_indices, log_distances = clusters.find_nearest_clusters(points)
        probabilities = self.compute_class_probabilities(clusters)[cluster_indices]
        if y is None:
            true_class_probabilities = np.full(len(points), np.nan)
        else:
            true_class_probabilities = np.where(y >= 0, probabilities[np.arange(len(y)), y], np.nan)
        closeness = ndtr(1 - clusters.compute_z_scores(log_distances))  # 0.5 at a z-score of 1
        # Without the square root, clusters that have no labels would put every score into the lowest bin.
        return np.column_stack([np.sqrt(probabilities.max(axis=1)), true_class_probabilities]) * closeness[:, None]

    def compute_class_probabilities(self, clusters: MicroClusters | KMeans) -> np.ndarray:
        """Return the smoothed label distribution of each cluster, as clusters × classes."""
        class_count = max(self.outputs, 1)
        counts = np.full((len(clusters.label_counts), class_count), LABEL_PRIOR_WEIGHT / class_count)
        counts[:, : clusters.label_counts.shape[1]] += clusters.label_counts
        return counts / counts.sum(axis=1, keepdims=True)

    def detect_drift(self, new_rows: Rows, errors: np.ndarray) -> Alarm:
        if not self.is_profile_ready(self.active_concept):
            return Alarm(False, 0)
        self.detector.reference_histograms = self.reference_histograms[self.active_concept.id].copy()
        return self.detector.update(
            self.compute_confidence_scores(self.active_concept.profile, self.feature_space(new_rows.X), new_rows.y)
        )

    def compute_dissimilarity(self, concept: Concept[MicroClusters], points: np.ndarray, y: np.ndarray | None) -> float:
        score_columns = self.compute_confidence_scores(concept.profile, points, y).T
        return max(
            compute_confidence_drop(scores[~np.isnan(scores)], histogram)
            for scores, histogram in zip(score_columns, self.reference_histograms[concept.id], strict=True)
        )

    def train_active_concept(self, rows: Rows) -> None:
        """Update the active concept's reference histograms, cluster ensemble, micro-clusters and model with `rows`."""
        concept = self.active_concept
        histograms = self.reference_histograms.setdefault(concept.id, np.zeros((2, HISTOGRAM_BIN_COUNT)))
        if len(rows) and concept.profile.row_count >= MIN_PROFILE_ROWS // 2:
            score_columns = self.compute_confidence_scores(concept.profile, self.feature_space(rows.X), rows.y).T
            for histogram, scores in zip(histograms, score_columns, strict=True):
                histogram += _compute_histogram(scores[~np.isnan(scores)])
                histogram *= MAX_CLUSTER_WEIGHT / max(histogram.sum(), MAX_CLUSTER_WEIGHT)
        if len(rows) and self.max_members:
            self.update_cluster_ensemble(rows)
        super().train_active_concept(rows)

    def choose(self, zone: Rows) -> None:
        super().choose(zone)
        self.chunk_blocks, self.outliers = [], Outliers()

    def update_cluster_ensemble(self, rows: Rows) -> None:
        """Check `rows` for a novel class, and add a k-means model to the active ensemble when a chunk is full."""
        members = self.ensembles.setdefault(self.active_concept.id, [])
        if members and self.uses_novelty_detection and self.outliers.update(rows, self.feature_space(rows.X), members):
            self.detect_novel_class()
        if sum(map(len, self.chunk_blocks)) >= CHUNK_ROWS:
            chunk, self.chunk_blocks = joined(self.chunk_blocks), []
            members.append(KMeans(self.feature_space(chunk.X), chunk.y, max(CLUSTERS_PER_CHUNK, self.outputs)))
            del members[: -self.max_members]
        self.chunk_blocks.append(rows)

    def detect_novel_class(self) -> None:
        """Record a `novel` event for cohesive outliers without a known class, and train on their propagated labels."""
        cohesion_mask, rows = self.outliers.compute_cohesion_mask(), self.outliers.rows
        assert rows is not None
        is_cohesive = cohesion_mask.any(axis=0)
        known_classes = np.flatnonzero(self.active_concept.profile.label_counts.sum(axis=0) >= MIN_KNOWN_CLASS_LABELS)
        has_known_class = np.isin(rows.y[is_cohesive], known_classes).any()
        if is_cohesive.any() and not self.is_novel_class_reported and not has_known_class:
            evidence: dict = {"outliers": int(is_cohesive.sum())}
            start_row = int(rows.row[is_cohesive][0])
            self.events.append(Event("novel", self.last_row_index, self.active_concept.id, None, start_row, evidence))
        self.is_novel_class_reported = bool(is_cohesive.any())
        if len(pseudo_labelled_rows := self.outliers.propagate_labels(cohesion_mask)):
            self.train_concept(self.active_concept, pseudo_labelled_rows)

    def train_concept(self, concept: Concept[MicroClusters], rows: Rows) -> None:
        if len(labelled_rows := rows[rows.labelled]):
            points = self.feature_space(labelled_rows.X)
            for clusters in (concept.profile, *self.ensembles.get(concept.id, ())):
                clusters.update_label_counts(points, labelled_rows.y)
        super().train_concept(concept, rows)

    def predict_with_concept(self, concept: Concept[MicroClusters], X: np.ndarray) -> np.ndarray:
        """Mix the concept's model with the mean vote of its micro-clusters and its k-means models."""
        points = self.feature_space(X)
        votes = [self.compute_class_probabilities(concept.profile)[concept.profile.find_nearest_clusters(points)[0]]]
        for member in self.ensembles.get(concept.id, []):
            votes.append(self.compute_class_probabilities(member)[member.assign_clusters(points)])
        model_prediction = super().predict_with_concept(concept, X)
        return (1 - CLUSTER_VOTE_WEIGHT) * model_prediction + CLUSTER_VOTE_WEIGHT * np.mean(votes, axis=0)

    def on_concept_removed(self, concept: Concept, merge_target: Concept | None) -> None:
        self.reference_histograms.pop(concept.id, None)
        self.ensembles.pop(concept.id, None)


def compute_confidence_drop(scores: np.ndarray, reference_histogram: np.ndarray) -> float:
    """Return the bias-corrected Jensen-Shannon divergence of `scores` from `reference_histogram`.

    It is 0 if the mean score has not dropped, or if either sample is too small.

    >>> reference = np.array([10.0, 10, 20, 60, 100])
    >>> [round(compute_confidence_drop(np.full(48, score), reference), 2) for score in (0.1, 0.9)]
    [0.55, 0.0]
    """
    histogram, reference_size = _compute_histogram(scores), reference_histogram.sum()
    if min(len(scores), reference_size) < HISTOGRAM_BIN_COUNT:
        return 0.0
    if _compute_histogram_mean(histogram) >= _compute_histogram_mean(reference_histogram):
        return 0.0
    distributions = np.array([histogram / len(scores), reference_histogram / reference_size])
    divergence = rel_entr(distributions, distributions.mean(axis=0)).sum() / 2
    sampling_bias = (HISTOGRAM_BIN_COUNT - 1) / 8 * (1 / len(scores) + 1 / reference_size)
    return max(float(divergence - SAMPLING_BIAS_MULTIPLIER * sampling_bias), 0.0)


def _compute_histogram(scores: np.ndarray) -> np.ndarray:
    """Count `scores` in `HISTOGRAM_BIN_COUNT` equal bins over [0, 1]."""
    bin_indices = np.minimum(scores * HISTOGRAM_BIN_COUNT, HISTOGRAM_BIN_COUNT - 1).astype(int)
    return np.bincount(bin_indices, minlength=HISTOGRAM_BIN_COUNT)


def _compute_histogram_mean(histogram: np.ndarray) -> float:
    return float(histogram @ (np.arange(HISTOGRAM_BIN_COUNT) + 0.5) / HISTOGRAM_BIN_COUNT / histogram.sum())
