"""Streaming linear discriminant analysis (Hayes and Kanan, 2020)."""

import numpy as np

from ocl_recur.core.validation import check_fraction, check_integer
from ocl_recur.methods.base import Setup
from ocl_recur.methods.closed_form.base import ClosedFormMethod, solve_regularized_system

SHRINKAGE_ROWS_PER_FEATURE = 1 / 3  # the number of rows per feature at which the default shrinkage is ½
MIN_SHRINKAGE = 1e-4  # keeps the covariance invertible when features are collinear
MIN_VARIANCE = 1e-3  # floor on the mean within-class variance of the standardized features
UNSEEN_CLASS_SCORE = -1e9  # the log prior of a class without rows


class StreamingLDA(ClosedFormMethod, tag="slda"):
    """Linear discriminant analysis with class means and one shared covariance, fitted to all rows without forgetting.

    Based on a description of the paper. These choices are our own: the inputs are standardized, the covariance is the
    exact pooled one, and the class priors are the empirical frequencies.

    Parameters
    ----------
    shrinkage
        The shrinkage of the covariance towards a scaled identity, from 0 to 1. By default it decreases as the rows
        outnumber the features. 1 gives the nearest class mean classifier.
    batch
        The maximum number of rows between two refits.
    """

    def __init__(self, setup: Setup, shrinkage: float | None = None, batch: int = 64) -> None:
        super().__init__(setup, "slda", check_integer("batch", batch))
        self.shrinkage = None if shrinkage is None else check_fraction("shrinkage", shrinkage)

    def solve_weights(self) -> np.ndarray:
        class_counts, class_sums = self.cross_products[0], self.cross_products[1:]
        feature_count = len(self.gram_matrix) - 1
        means = class_sums / np.where(class_counts > 0, class_counts, 1)
        covariance = (self.gram_matrix[1:, 1:] - means @ class_sums.T) / class_counts.sum()
        shrinkage = self.shrinkage
        if shrinkage is None:
            shrinkage = feature_count / (feature_count + self.row_count / SHRINKAGE_ROWS_PER_FEATURE)
        mean_variance = max(np.trace(covariance) / max(feature_count, 1), MIN_VARIANCE)
        diagonal_penalty = max(shrinkage, MIN_SHRINKAGE) * mean_variance
        weights, _ = solve_regularized_system((1 - shrinkage) * covariance, diagonal_penalty, means)
        log_priors = np.full(len(class_counts), UNSEEN_CLASS_SCORE)
        np.log(class_counts / class_counts.sum(), out=log_priors, where=class_counts > 0)
        return np.vstack([log_priors - (weights * means).sum(axis=0) / 2, weights])
