"""Micro-clusters (Aggarwal et al., 2003), and a pool that represents each concept by its micro-clusters."""

from enum import IntEnum

import numpy as np

from ocl_recur.concepts.store import Concept
from ocl_recur.core.jit import kernel
from ocl_recur.methods.parts.space import DIMENSION_COUNT, compute_squared_distances
from ocl_recur.methods.parts.unsupervised import InputPool
from ocl_recur.state import Stateful

MAX_MICRO_CLUSTERS = 40
SQUARED_BOUNDARY_FACTOR = 4.0  # CluStream's maximal boundary is twice the root-mean-square radius
MAX_CLUSTER_WEIGHT = 200  # caps the row count of a cluster and of the distance statistics, so both track slow drift
MIN_PROFILE_ROWS = 120  # rows needed before the distance statistics are reliable
SQUARED_DISTANCE_EPSILON = 1e-2  # added before the logarithm, so that smaller distances are equivalent to 0
MIN_LOG_DISTANCE_STD = 0.1  # keeps z-scores finite when rows repeat exactly


class ClusterColumn(IntEnum):
    """The columns of `MicroClusters.cluster_features`."""

    WEIGHT = 0
    SQUARED_RADIUS = 1  # the mean squared distance of the cluster's points from its centroid
    CENTROID = 2  # the first of DIMENSION_COUNT coordinates


class MicroClusters(Stateful, tag="micro-clusters"):
    """Up to `MAX_MICRO_CLUSTERS` cluster features (weight, squared radius, centroid), with label counts for each."""

    def __init__(self) -> None:
        self.cluster_features = np.zeros((MAX_MICRO_CLUSTERS, ClusterColumn.CENTROID + DIMENSION_COUNT))
        self.label_counts = np.zeros((MAX_MICRO_CLUSTERS, 0))
        self.row_count = 0
        self.log_distance_mean = self.log_distance_variance = 0.0
        """Running statistics of the log squared distance from a new point to its nearest cluster."""

    def find_nearest_clusters(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each point's nearest cluster, and the logarithm of the squared distance to it."""
        cluster_count = min(max(self.row_count, 1), MAX_MICRO_CLUSTERS)
        distances = compute_squared_distances(points, self.cluster_features[:cluster_count, ClusterColumn.CENTROID :])
        return distances.argmin(axis=1), np.log(distances.min(axis=1) + SQUARED_DISTANCE_EPSILON)

    def compute_z_scores(self, log_distances: np.ndarray) -> np.ndarray:
        """Standardize `log_distances` from `find_nearest_clusters` by the running mean and standard deviation."""
        return (log_distances - self.log_distance_mean) / max(self.log_distance_variance**0.5, MIN_LOG_DISTANCE_STD)

    def update(self, points: np.ndarray) -> None:
        """Update the distance statistics, once all clusters are in use, and insert `points` into the clusters."""
        if (measured_count := self.row_count - MAX_MICRO_CLUSTERS) >= 0:
            log_distances = self.find_nearest_clusters(points)[1]
            step_size = min(len(points) / min(measured_count + len(points), MAX_CLUSTER_WEIGHT), 1)
            self.log_distance_mean += step_size * (float(log_distances.mean()) - self.log_distance_mean)
            batch_variance = float(((log_distances - self.log_distance_mean) ** 2).mean())
            self.log_distance_variance += step_size * (batch_variance - self.log_distance_variance)
        _insert_points(self.cluster_features, self.label_counts, points, self.row_count)
        self.row_count += len(points)

    def update_label_counts(self, points: np.ndarray, y: np.ndarray) -> None:
        """Count each label in its point's nearest cluster, and cap each cluster's total at `MAX_CLUSTER_WEIGHT`."""
        if (new_class_count := y.max() + 1 - self.label_counts.shape[1]) > 0:
            self.label_counts = np.pad(self.label_counts, ((0, 0), (0, new_class_count)))
        np.add.at(self.label_counts, (self.find_nearest_clusters(points)[0], y), 1)
        totals = self.label_counts.sum(axis=1, keepdims=True)
        self.label_counts *= MAX_CLUSTER_WEIGHT / np.maximum(totals, MAX_CLUSTER_WEIGHT)


@kernel(fastmath={"reassoc"})
def _compute_squared_distance(first: np.ndarray, second: np.ndarray) -> float:
    total = 0.0
    for j in range(len(first)):
        total += (first[j] - second[j]) ** 2
    return total


@kernel
def _compute_ward_cost(cluster: np.ndarray, weight: float, centroid: np.ndarray) -> float:
    """Return the increase in the sum of squares (Ward's criterion) from merging a weighted centroid into `cluster`.

    If merges were chosen by distance alone, outliers would occupy nearly all clusters.
    """
    squared_distance = _compute_squared_distance(cluster[ClusterColumn.CENTROID :], centroid)
    return cluster[ClusterColumn.WEIGHT] * weight / (cluster[ClusterColumn.WEIGHT] + weight) * squared_distance


@kernel
def _merge_into_cluster(cluster: np.ndarray, weight: float, squared_radius: float, centroid: np.ndarray) -> None:
    """Merge the cluster (`weight`, `squared_radius`, `centroid`) into `cluster`, in place."""
    fraction = weight / (cluster[ClusterColumn.WEIGHT] + weight)
    within_change = fraction * (squared_radius - cluster[ClusterColumn.SQUARED_RADIUS])
    squared_distance = _compute_squared_distance(cluster[ClusterColumn.CENTROID :], centroid)
    cluster[ClusterColumn.SQUARED_RADIUS] += within_change + fraction * (1 - fraction) * squared_distance
    cluster[ClusterColumn.CENTROID :] += fraction * (centroid - cluster[ClusterColumn.CENTROID :])
    cluster[ClusterColumn.WEIGHT] = min(cluster[ClusterColumn.WEIGHT] + weight, MAX_CLUSTER_WEIGHT)


@kernel
def _insert_points(clusters: np.ndarray, label_counts: np.ndarray, points: np.ndarray, row_count: int) -> None:
    """Insert `points` into `clusters` in place. `row_count` is the number of points inserted before.

    A point fills an unused cluster if there is one, and otherwise joins its nearest cluster. If it lies outside that
    cluster's boundary and two clusters can merge at a lower Ward cost, they merge and the point starts a new one.
    """
    weights, squared_radii = clusters[:, ClusterColumn.WEIGHT], clusters[:, ClusterColumn.SQUARED_RADIUS]
    for point in points:
        index = row_count
        if row_count >= len(clusters):
            index, min_distance = 0, np.inf
            for k in range(len(clusters)):
                distance = _compute_squared_distance(clusters[k, ClusterColumn.CENTROID :], point)
                if distance < min_distance:
                    index, min_distance = k, distance
            if min_distance > SQUARED_BOUNDARY_FACTOR * squared_radii[index]:
                merge_target, min_cost = -1, _compute_ward_cost(clusters[index], 1.0, point)
                for k in range(len(clusters)):
                    for j in range(k):
                        cost = _compute_ward_cost(clusters[j], weights[k], clusters[k, ClusterColumn.CENTROID :])
                        if cost < min_cost:
                            merge_target, index, min_cost = j, k, cost
                if merge_target >= 0:
                    centroid = clusters[index, ClusterColumn.CENTROID :]
                    _merge_into_cluster(clusters[merge_target], weights[index], squared_radii[index], centroid)
                    label_counts[merge_target] += label_counts[index]
                    clusters[index], label_counts[index] = 0, 0
        _merge_into_cluster(clusters[index], 1.0, 0.0, point)
        row_count += 1


class ClusterPool(InputPool[MicroClusters]):
    """A pool whose concept profiles are micro-clusters.

    Subclasses implement `detect_drift` and `compute_dissimilarity`.
    """

    def create_profile(self) -> MicroClusters:
        return MicroClusters()

    def is_profile_ready(self, concept: Concept[MicroClusters]) -> bool:
        return concept.profile.row_count >= MIN_PROFILE_ROWS
