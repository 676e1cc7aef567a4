"""K-means and k-modes clustering of one batch of rows."""

import numpy as np
from scipy.spatial.distance import cdist

from ocl_recur.core.jit import kernel
from ocl_recur.methods.parts.space import compute_squared_distances
from ocl_recur.state import Stateful

LLOYD_ITERATIONS = 3  # enough, since the labelled rows give a good initialization
MAX_CLUSTER_WEIGHT = 200  # caps a cluster's size in a merge, so that it tracks slow drift
MAX_LABEL_WEIGHT = 20  # caps a cluster's total label count, so that it tracks a change of labels


class KMeans(Stateful, tag="k-means"):
    """Semi-supervised k-means: up to `max_clusters` clusters, each with a centroid, radius, size and label counts.

    The centroids start at `initial_centroids`, or else at the class means of the labelled rows (`y >= 0`).
    Farthest-point initialization supplies the rest.

    >>> points = np.array([[0.0], [1.0], [8.0], [10.0]])
    >>> clusters = KMeans(points, np.array([1, -1, -1, -1]), max_clusters=2)
    >>> clusters.centroids.ravel(), clusters.radii, clusters.label_counts.tolist()
    (array([0.5, 9. ]), array([0.5, 1. ]), [[0.0, 1.0], [0.0, 0.0]])
    """

    def __init__(
        self, points: np.ndarray, y: np.ndarray, max_clusters: int, initial_centroids: np.ndarray | None = None
    ) -> None:
        if initial_centroids is not None:
            self.centroids = initial_centroids
        elif y.max() >= 0:
            self.centroids = self.compute_centroids(points[y >= 0], y[y >= 0])[:max_clusters]
        else:
            self.centroids = points[:1]
        min_distances = self.compute_centroid_distances(points).min(axis=1)
        while len(self.centroids) < max_clusters and min_distances.any():
            # The farthest point is averaged with its neighbours: in high dimensions it would remain a singleton.
            distances = self.compute_pairwise_distances(points, points[[min_distances.argmax()]])[:, 0]
            neighbours = distances.argsort(kind="stable")[: len(points) // max_clusters // 2 + 1]
            new_centroid = self.compute_centroids(points[neighbours], np.zeros(len(neighbours)))
            self.centroids = np.concatenate([self.centroids, new_centroid])
            min_distances = np.minimum(min_distances, self.compute_pairwise_distances(points, new_centroid)[:, 0])
            min_distances[neighbours] = 0
        for _ in range(LLOYD_ITERATIONS):
            self.centroids = self.compute_centroids(points, self.assign_clusters(points))
        distances = self.compute_centroid_distances(points)
        non_empty_indices, assignments = np.unique(distances.argmin(axis=1), return_inverse=True)
        self.centroids, self.cluster_sizes = self.centroids[non_empty_indices], np.bincount(assignments).astype(float)
        self.radii = np.bincount(assignments, distances.min(axis=1)) / self.cluster_sizes
        centroid_spacing = np.sort(self.compute_centroid_distances(self.centroids), axis=1)[:, :2].max(axis=1)
        self.boundary_radius = float(max(self.mean_radius, np.median(centroid_spacing)))
        """The extent of a cluster: the larger of the mean radius and the median distance between adjacent centroids."""
        self.label_counts = np.zeros((len(non_empty_indices), 0))
        self.update_label_counts(points, y)

    @staticmethod
    def compute_pairwise_distances(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
        return np.sqrt(compute_squared_distances(points, centroids))

    @staticmethod
    def compute_centroids(points: np.ndarray, assignments: np.ndarray) -> np.ndarray:
        """Return the centroid of the points of each distinct value in `assignments`, in ascending order of value."""
        cluster_masks = assignments == np.unique(assignments)[:, None]
        return cluster_masks @ points / cluster_masks.sum(axis=1, keepdims=True)

    @property
    def mean_radius(self) -> float:
        """The mean distance of a point from its centroid."""
        return float(self.radii @ self.cluster_sizes / self.cluster_sizes.sum())

    def compute_centroid_distances(self, points: np.ndarray) -> np.ndarray:
        return self.compute_pairwise_distances(points, self.centroids)

    def assign_clusters(self, points: np.ndarray) -> np.ndarray:
        return self.compute_centroid_distances(points).argmin(axis=1)

    def update_label_counts(self, points: np.ndarray, y: np.ndarray) -> None:
        """Count each label in its point's nearest cluster, and cap each cluster's total at `MAX_LABEL_WEIGHT`."""
        if (is_labelled := y >= 0).any():
            counts = np.zeros((len(self.label_counts), max(y.max() + 1, self.label_counts.shape[1])))
            counts[:, : self.label_counts.shape[1]] = self.label_counts
            np.add.at(counts, (self.assign_clusters(points[is_labelled]), y[is_labelled]), 1)
            totals = counts.sum(axis=1, keepdims=True)
            self.label_counts = counts * MAX_LABEL_WEIGHT / np.maximum(totals, MAX_LABEL_WEIGHT)

    def compute_separation(self, reference: "KMeans") -> tuple[float, float]:
        """Return d / (r + s) and d / max(r, s), with each numerator and denominator averaged by cluster size.

        d is a cluster's distance from the nearest cluster of `reference`, and r and s are the radii of the two.
        """
        distances = reference.compute_centroid_distances(self.centroids)
        nearest_indices = distances.argmin(axis=1)
        radii = np.array([self.radii, reference.radii[nearest_indices]])
        inverse_size_sums = 1 / self.cluster_sizes + 1 / reference.cluster_sizes[nearest_indices]
        debiased_distances = self.debias_distances(distances.min(axis=1), radii.max(axis=0), inverse_size_sums)
        denominators = np.maximum(
            [radii.sum(axis=0) @ self.cluster_sizes, radii.max(axis=0) @ self.cluster_sizes], np.finfo(float).eps
        )
        return tuple((debiased_distances @ self.cluster_sizes / denominators).tolist())

    @staticmethod
    def debias_distances(distances: np.ndarray, radii: np.ndarray, inverse_size_sums: np.ndarray) -> np.ndarray:
        """Remove the expected sampling error from centroid `distances`. `inverse_size_sums` holds 1/n₁ + 1/n₂."""
        return np.sqrt(np.maximum(distances**2 - inverse_size_sums * radii**2, 0))

    def merge(self, other: "KMeans") -> None:
        """Merge each cluster of `other` into its nearest cluster, in place.

        If `other` has more clusters, the surplus ones, taken from the most distant, are appended instead.
        """
        distances = self.compute_centroid_distances(other.centroids)
        cluster_count = len(self.centroids)
        for rank, k in enumerate(np.argsort(-distances.min(axis=1), kind="stable")[::-1].tolist()):
            if rank >= cluster_count:
                self.centroids = np.concatenate([self.centroids, other.centroids[[k]]])
                self.radii = np.r_[self.radii, other.radii[k]]
                self.cluster_sizes = np.r_[self.cluster_sizes, other.cluster_sizes[k]]
                self.label_counts = np.pad(self.label_counts, ((0, 1), (0, 0)))
                continue
            nearest = distances[k].argmin()
            merged_size = other.cluster_sizes[k] + self.cluster_sizes[nearest]
            fraction = other.cluster_sizes[k] / merged_size
            self.centroids[nearest] = self.interpolate_centroid(self.centroids[nearest], other.centroids[k], fraction)
            self.radii[nearest] += fraction * (other.radii[k] - self.radii[nearest])
            self.cluster_sizes[nearest] = min(merged_size, MAX_CLUSTER_WEIGHT)

    @staticmethod
    def interpolate_centroid(centroid: np.ndarray, target: np.ndarray, fraction: float) -> np.ndarray:
        return centroid + fraction * (target - centroid)


class KModes(KMeans, tag="k-modes"):
    """K-modes on category codes: a centroid holds each feature's mode, and distances are Hamming distances."""

    @staticmethod
    def compute_pairwise_distances(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
        return cdist(points, centroids, "hamming")

    @staticmethod
    def compute_centroids(points: np.ndarray, assignments: np.ndarray) -> np.ndarray:
        return np.array([_compute_column_modes(points[assignments == group]) for group in np.unique(assignments)])

    @staticmethod
    def interpolate_centroid(centroid: np.ndarray, target: np.ndarray, fraction: float) -> np.ndarray:
        return target if fraction >= 0.5 else centroid


@kernel
def _compute_column_modes(codes: np.ndarray) -> np.ndarray:
    """Return each column's mode. Ties go to the first code seen, so the numbering of the codes has no effect."""
    modes, max_counts = codes[0].copy(), np.zeros(codes.shape[1], np.int64)
    for row in codes:
        counts = np.zeros(len(row), np.int64)
        for other_row in codes:
            for j in range(len(row)):
                counts[j] += other_row[j] == row[j]
        for j in range(len(row)):
            if counts[j] > max_counts[j]:
                modes[j], max_counts[j] = row[j], counts[j]
    return modes
