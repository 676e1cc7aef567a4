"""A Gaussian naive Bayes density model."""

import numpy as np

from ocl_recur.state import Stateful

VARIANCE_PRIOR_ROWS = 8  # pseudo-count with which each class's variance is shrunk towards the pooled variance
MIN_VARIANCE = 0.01  # keeps a feature that is nearly constant within a class from dominating the density


class NaiveBayes(Stateful, tag="naive-bayes"):
    """A diagonal Gaussian for each class, fitted incrementally to points of a `Space`.

    >>> near, far = NaiveBayes(), NaiveBayes()
    >>> near.update(points := np.array([[0.0], [1.0]]), y := np.array([0, 0])), far.update(points + 1, y)
    (None, None)
    >>> near.compute_kl_divergence(near), round(near.compute_kl_divergence(far), 1)
    (0.0, 1.9)
    """

    def __init__(self) -> None:
        self.class_counts = np.zeros((0, 1))
        self.moment_sums = np.zeros((2, 0, 1))
        """The sums of the points and of their squares, as 2 × classes × features."""
        self.means = self.variances = np.zeros((0, 1))

    def update(self, points: np.ndarray, y: np.ndarray) -> None:
        """Add labelled `points` to the sufficient statistics, and recompute the means and the shrunk variances."""
        class_masks = y == np.arange(max(y.max() + 1, len(self.class_counts)))[:, None]
        counts = class_masks.sum(axis=1, keepdims=True, dtype=float)
        sums = class_masks @ np.array([points, points**2])
        counts[: len(self.class_counts)] += self.class_counts
        sums[:, : len(self.class_counts)] += self.moment_sums
        self.class_counts, self.moment_sums, self.means = counts, sums, sums[0] / np.maximum(counts, 1)
        scatter = np.maximum(sums[1] - sums[0] * self.means, 0)
        prior_scatter = VARIANCE_PRIOR_ROWS * (scatter.sum(axis=0) / counts.sum())
        self.variances = (scatter + prior_scatter) / (counts + VARIANCE_PRIOR_ROWS) + MIN_VARIANCE

    def compute_log_density(self, points: np.ndarray) -> np.ndarray:
        """Return each point's log density, marginalized over the classes, up to an additive constant."""
        is_seen = self.class_counts[:, 0] > 0
        means, variances = self.means[is_seen], self.variances[is_seen]
        log_likelihoods = -((points[:, None] - means) ** 2 / variances + np.log(variances)).sum(axis=-1) / 2
        log_priors = np.log(self.class_counts[is_seen, 0] / self.class_counts.sum())
        return np.logaddexp.reduce(log_likelihoods + log_priors, axis=1)

    def compute_kl_divergence(self, other: "NaiveBayes") -> float:
        """Return KL(self ‖ `other`), averaged over the classes that both have seen, or infinity if there are none."""
        classes = np.intersect1d(
            np.flatnonzero(self.class_counts), np.flatnonzero(other.class_counts), assume_unique=True
        )
        if not len(classes):
            return np.inf
        variance_ratios = self.variances[classes] / other.variances[classes]
        squared_z_scores = (self.means[classes] - other.means[classes]) ** 2 / other.variances[classes]
        divergences = (squared_z_scores + variance_ratios - 1 - np.log(variance_ratios)).sum(axis=1) / 2
        return float(np.average(divergences, weights=self.class_counts[classes, 0]))
