"""REDLLA (Li, Wu and Hu, 2012), with a single leaf and any learner."""

from dataclasses import replace

import numpy as np

from ocl_recur.concepts.store import Concept
from ocl_recur.core.validation import check_boolean, check_integer, check_positive
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE, Setup
from ocl_recur.methods.parts.backlog import MAX_LOOKBACK_ROWS
from ocl_recur.methods.parts.detectors import Alarm, count_values_since_increase
from ocl_recur.methods.parts.partitions import KMeans
from ocl_recur.methods.parts.unsupervised import InputPool
from ocl_recur.rows import UNLABELLED, Rows
from ocl_recur.state import Stateful

MIN_CLUSTER_PURITY = 0.9  # needed to propagate a cluster's majority label, with one pseudo-count against it
ERROR_WINDOW_ROWS = 32  # labelled rows in the clusters' running error


class ConceptClusters(Stateful, tag="leaf"):
    """A concept's clusters. `clusters` is None until the concept's first detection period has ended."""

    def __init__(self) -> None:
        self.clusters: KMeans | None = None
        self.row_count = self.tested_row_count = 0
        self.mean_error = 0.0
        """The running error rate of predicting each row by its cluster's majority label."""

    def update(self, points: np.ndarray) -> None:
        self.row_count += len(points)


class DetectionPeriodCounter(Stateful, tag="period"):
    """Counts the rows since the last clustering. It has the `Detector` interface, and never signals a drift."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.row_count = 0

    def update(self, values: np.ndarray) -> Alarm:
        self.row_count += len(values)
        return Alarm(False, 0)


class REDLLA(InputPool[ConceptClusters], tag="redlla"):
    """A semi-supervised method that clusters every `period` rows, one cluster per class, to pseudo-label the rest.

    Let d be the distance of a new cluster with radius r from the concept's nearest cluster, with radius s. d ≥ r + s is
    a drift. A d between max(r, s) and r + s may be noise, and is ignored. A nearer cluster is merged. After a drift,
    the same test searches the stored concepts for a recurrence.

    Based on the paper's abstract; the drift test is checked against the authors' code (peipeilihfut, `KMeans.cpp`).
    Differences:

    - The original runs in each leaf of one decision tree. Here there is a single leaf, and a learner for each concept,
      since in a visit of a thousand rows one leaf among many would not fill a period.
    - Radii are multiplied by `reach`, and all clusters are tested jointly. In more than a few dimensions, clusters with
      full radii overlap even after a drift. The period has 64 rows instead of 200.
    - Labels are propagated only from pure clusters, and only while the clusters' error is below the learner's.

    Parameters
    ----------
    period
        The detection period: the number of rows that are clustered together.
    reach
        The fraction of a cluster's radius that the drift test uses.
    propagate
        Whether the model trains on unlabelled rows, with their cluster's label as a pseudo-label.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    clustering_class: type[KMeans] = KMeans
    detector: DetectionPeriodCounter

    def __init__(
        self, setup: Setup, period: int = 64, reach: float = 0.3, propagate: bool = True, scout: bool = True
    ) -> None:
        period = check_integer("period", period, min_value=DEFAULT_BLOCK_SIZE, max_value=MAX_LOOKBACK_ROWS // 2)
        super().__init__(setup, DetectionPeriodCounter(), period, check_positive("reach", reach), scout)
        self.uses_label_propagation = check_boolean("propagate", propagate)

    def create_profile(self) -> ConceptClusters:
        return ConceptClusters()

    def is_profile_ready(self, concept: Concept[ConceptClusters]) -> bool:
        return concept.profile.clusters is not None

    def fit_clusters(self, points: np.ndarray, y: np.ndarray | None, profile: ConceptClusters) -> KMeans:
        """Cluster `points`, starting from the centroids of `profile` if it has any.

        Another initialization could give different clusters for the same distribution, and so a false drift.
        """
        y = np.full(len(points), UNLABELLED) if y is None else y
        initial_centroids = profile.clusters.centroids if profile.clusters else None
        return self.clustering_class(points, y, max(self.outputs, 2), initial_centroids)

    def compute_dissimilarity(self, concept: Concept, points: np.ndarray, y: np.ndarray | None) -> float:
        return self.fit_clusters(points, y, concept.profile).compute_separation(concept.profile.clusters)[0]

    def detect_drift(self, new_rows: Rows, errors: np.ndarray) -> Alarm:
        """At the end of each period, cluster its rows, and signal a drift, ignore them as noise, or merge them."""
        no_alarm, profile = self.detector.update(new_rows.row), self.active_concept.profile
        if self.detector.row_count < self.warning_window_size:
            return no_alarm
        rows = self.delay_buffer.get_recent_rows(self.detector.row_count)
        self.detector.reset()
        clusters = self.fit_clusters(points := self.feature_space(rows.X), rows.y, profile)
        if profile.clusters is None:
            profile.clusters = clusters
            return no_alarm
        distance_over_sum, distance_over_max = clusters.compute_separation(profile.clusters)
        if distance_over_sum > self.tolerance:
            distances = profile.clusters.compute_centroid_distances(points).min(axis=1)
            return Alarm(True, count_values_since_increase(distances, profile.clusters.radii.mean()))
        if distance_over_max <= self.tolerance:
            profile.clusters.merge(clusters)
        return no_alarm

    def choose(self, zone: Rows) -> None:
        super().choose(zone)
        if not self.is_profile_ready(self.active_concept):
            profile = self.active_concept.profile
            profile.clusters = self.fit_clusters(self.feature_space(zone.X), zone.y, profile)

    def train_concept(self, concept: Concept[ConceptClusters], rows: Rows) -> None:
        """Update the clusters' labels and error, pseudo-label the rows in pure clusters, and train the model."""
        profile = concept.profile
        if clusters := profile.clusters:
            points, is_labelled = self.feature_space(rows.X), rows.labelled
            counts = clusters.label_counts[clusters.assign_clusters(points)]
            clusters.update_label_counts(points, rows.y)
            if counts.size and is_labelled.any():
                labelled_count = int(is_labelled.sum())
                profile.tested_row_count += labelled_count
                error = float((counts.argmax(axis=1) != rows.y)[is_labelled].mean())
                step_size = min(labelled_count / min(profile.tested_row_count, ERROR_WINDOW_ROWS), 1)
                profile.mean_error += (error - profile.mean_error) * step_size
            are_clusters_accurate = profile.mean_error < min(concept.mean_error, 1 - MIN_CLUSTER_PURITY)
            if self.uses_label_propagation and counts.size and are_clusters_accurate:
                is_pure = counts.max(axis=1) >= MIN_CLUSTER_PURITY * (counts.sum(axis=1) + 1)
                rows = replace(rows, y=np.where(~is_labelled & is_pure, counts.argmax(axis=1), rows.y))
        super().train_concept(concept, rows)
