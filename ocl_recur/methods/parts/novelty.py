"""Novel class detection from cohesive outliers, before the class's first label (after Masud et al., 2011)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ocl_recur.methods.parts.partitions import KMeans
from ocl_recur.methods.parts.space import DIMENSION_COUNT
from ocl_recur.rows import UNLABELLED, Rows, joined
from ocl_recur.state import Stateful

OUTLIER_RADIUS_MULTIPLIER = 1.3  # a point beyond this multiple of a model's `boundary_radius` is outside its clusters
MIN_COHESIVE_NEIGHBOURS = 8  # other outliers that must be closer to an outlier than the known clusters are
MAX_OUTLIERS, MAX_OUTLIER_AGE_ROWS = 64, 256  # the capacity of the buffer, and the age at which an outlier is dropped
PSEUDO_LABELLED = UNLABELLED - 1  # marks a row that has received a pseudo-label, which must not be propagated further


class Outliers(Stateful, tag="outliers"):
    """A buffer of the recent rows that lie outside at least half of an ensemble's cluster models."""

    def __init__(self) -> None:
        self.rows: Rows | None = None
        self.points = np.empty((0, DIMENSION_COUNT))
        self.cluster_distances = np.empty(0)
        """Each outlier's distance from its nearest centroid, maximized over the cluster models."""

    def update(self, rows: Rows, points: np.ndarray, cluster_models: Sequence[KMeans]) -> bool:
        """Add the outliers among `rows`, whose coordinates are `points`, and return whether there were any."""
        distances = np.array([model.compute_centroid_distances(points).min(axis=1) for model in cluster_models])
        boundary_radii = np.array([[model.boundary_radius] for model in cluster_models])
        is_outlier = (distances > OUTLIER_RADIUS_MULTIPLIER * boundary_radii).mean(axis=0) >= 0.5
        if not is_outlier.any():
            return False
        outliers = joined([self.rows, rows[is_outlier]]) if self.rows else rows[is_outlier]
        retained_indices = np.flatnonzero(outliers.row > outliers.row.max() - MAX_OUTLIER_AGE_ROWS)[-MAX_OUTLIERS:]
        self.rows = outliers[retained_indices]
        self.points = np.concatenate([self.points, points[is_outlier]])[retained_indices]
        self.cluster_distances = np.r_[self.cluster_distances, distances.max(axis=0)[is_outlier]][retained_indices]
        return True

    def compute_cohesion_mask(self) -> np.ndarray:
        """Return an outliers × outliers mask of the neighbouring pairs in which both have enough neighbours."""
        neighbour_radii = self.cluster_distances[:, None] / OUTLIER_RADIUS_MULTIPLIER**0.5
        is_neighbour = KMeans.compute_pairwise_distances(self.points, self.points) < neighbour_radii
        is_cohesive = is_neighbour.sum(axis=1) > MIN_COHESIVE_NEIGHBOURS
        return is_neighbour & is_cohesive & is_cohesive[:, None]

    def propagate_labels(self, cohesion_mask: np.ndarray) -> Rows:
        """Return the unlabelled outliers whose labelled neighbours all have one class, with that as their label.

        `cohesion_mask` defines the neighbours. Each outlier is returned at most once.
        """
        assert self.rows is not None
        is_labelled_neighbour, y = cohesion_mask & self.rows.labelled, self.rows.y
        max_labels = np.where(is_labelled_neighbour, y, UNLABELLED).max(axis=1)
        min_labels = np.where(is_labelled_neighbour, y, y.max() + 1).min(axis=1)
        is_propagated = (max_labels == min_labels) & (y == UNLABELLED)
        pseudo_labelled_rows = replace(self.rows, y=max_labels)[is_propagated]
        self.rows = replace(self.rows, y=np.where(is_propagated, PSEUDO_LABELLED, y))
        return pseudo_labelled_rows
