"""CCP, conceptual clustering and prediction (Katakis, Tsoumakas and Vlahavas, 2010)."""

import numpy as np

from ocl_recur.core.validation import check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.moments import BatchPool, ClassMoments

MIN_CLASS_ROWS = 8  # rows needed to compare a class's standard deviation; also the pseudo-count of the pooled variance
MIN_VARIANCE = 0.01  # keeps a feature that is nearly constant within a class from dominating the distance


class CCP(BatchPool, tag="ccp"):
    """Maps each batch to a conceptual vector, clusters the vectors incrementally, and keeps a model for each cluster.

    The vector holds each feature's mean and standard deviation in each class. A batch joins the nearest cluster, or
    starts a new one if the distance exceeds `radius` (leader-follower clustering). The cluster's model trains on the
    batch, and predicts the next one.

    Checked against the survey's description and the paper's abstract; no code was found. The clustering rule and the
    distance are our own. The distance is a standardized χ² statistic, so it needs no tuning to a stream: the squared
    Euclidean distance in standard errors, minus its expectation, over its standard deviation.

    Parameters
    ----------
    batch
        The number of rows in a batch.
    radius
        The distance above which a batch starts a new cluster.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    regresses = True

    def __init__(self, setup: Setup, batch: int = 64, radius: float = 6.0, scout: bool = True) -> None:
        super().__init__(setup, batch, scout)
        self.cluster_radius = check_positive("radius", radius)

    def assign_batch(self, batch_moments: ClassMoments, start_row: int) -> None:
        distances = {concept: self.compute_distance(batch_moments, concept.profile) for concept in self.pool}
        nearest_concept = min(distances, key=distances.__getitem__)
        if (distance := distances[nearest_concept]) <= self.cluster_radius:
            self.return_to(nearest_concept, start_row, distance=distance)
        else:
            self.open_concept(start_row, distance=distance)

    def compute_distance(self, batch_moments: ClassMoments, cluster_moments: ClassMoments) -> float:
        """Return the standardized χ² distance between the per-class means and standard deviations of the two."""
        pairs = [(batch_moments[label], cluster_moments[label]) for label in batch_moments if label in cluster_moments]
        if not pairs:
            return 2 * self.cluster_radius
        width = self.feature_space.used_dimension_count
        # These arrays have the shape classes × (batch, cluster) × features.
        sizes = np.array([[[moments.row_count] for moments in pair] for pair in pairs])
        means = np.array([[moments.mean for moments in pair] for pair in pairs])[..., :width]
        scatter = np.array([[moments.scatter.diagonal() for moments in pair] for pair in pairs])[..., :width]
        if not (degrees_of_freedom := (sizes - 1).sum(axis=1)).any() or not width:
            return self.cluster_radius
        prior_scatter = MIN_CLASS_ROWS * (scatter.sum(axis=(0, 1)) / degrees_of_freedom.sum())
        variances = (scatter.sum(axis=1) + prior_scatter) / (degrees_of_freedom + MIN_CLASS_ROWS) + MIN_VARIANCE
        squared_standard_errors = variances * (1 / sizes).sum(axis=1)
        stds = np.sqrt(scatter / np.maximum(sizes - 1, 1))
        mean_terms = (means[:, 0] - means[:, 1]) ** 2 / squared_standard_errors
        # A sample standard deviation has half the variance of a sample mean.
        std_terms = 2 * (stds[:, 0] - stds[:, 1]) ** 2 / squared_standard_errors
        terms = np.r_[mean_terms, std_terms[sizes.min(axis=(1, 2)) >= MIN_CLASS_ROWS]]
        return float((terms.sum() - terms.size) / np.sqrt(2 * terms.size))
