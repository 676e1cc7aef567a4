"""An online extreme learning machine whose forgetting factor is regulated by a drift map (Yu and Webb, 2019)."""

import numpy as np

from ocl_recur.core.validation import check_fraction, check_integer, check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.closed_form.random_features import RandomFeatureRidge
from ocl_recur.methods.parts.mistakes import ErrorMetric
from ocl_recur.rows import Rows, pad_columns

MIN_CLASS_ROWS = 4  # rows of a class that both batches need for that class to be compared
MIN_VARIANCE = 0.02  # added to standardized variances, so that a category absent from one batch is not a large drift


class YuWebb(RandomFeatureRidge, tag="yu-webb"):
    """Ridge regression on random features, which forgets in proportion to the drift between consecutive batches.

    Based on the paper's abstract; no code was found, and all details are our own. The forgetting factor is max(1 −
    `gain` · m, `least`), where m is the mean of the drift map (see `compute_drift_map`). For regression, the classes
    are the terciles of the targets.

    Parameters
    ----------
    units
        The number of random features.
    batch
        The number of rows in a batch.
    gain
        The decrease in the forgetting factor per unit of mean drift.
    least
        The minimum forgetting factor.
    ridge
        The ridge penalty λ.
    """

    def __init__(
        self,
        setup: Setup,
        units: int = 256,
        batch: int = 32,
        gain: float = 3.0,
        least: float = 0.05,
        ridge: float = 5.0,
    ) -> None:
        super().__init__(setup, "yu-webb", check_integer("batch", batch, min_value=2), units)
        self.drift_sensitivity = check_positive("gain", gain)
        self.min_forgetting_factor = check_fraction("least", least)
        self.ridge_penalty = check_positive("ridge", ridge)
        self.target_discretizer = ErrorMetric(self.task.is_classification)
        self.previous_batch: tuple[np.ndarray, np.ndarray] | None = None
        """The standardized rows of the previous batch, and their classes."""

    def compute_forgetting_factor(self, points: np.ndarray, rows: Rows) -> float:
        self.target_discretizer.update(rows.y)
        current_batch = points, self.target_discretizer.discretize_targets(rows.y)
        previous_batch, self.previous_batch = self.previous_batch, current_batch
        if previous_batch is None or not self.row_count:
            return 1.0
        drift_map = compute_drift_map(*previous_batch, *current_batch)
        if not len(magnitudes := drift_map[np.isfinite(drift_map)]):
            return 1.0
        return min(max(1 - self.drift_sensitivity * magnitudes.mean(), self.min_forgetting_factor), 1.0)

    def solve_weights(self) -> np.ndarray:
        return self.solve_ridge(self.ridge_penalty)[0]


def compute_drift_map(
    previous_points: np.ndarray, previous_labels: np.ndarray, current_points: np.ndarray, current_labels: np.ndarray
) -> np.ndarray:
    """Return, as classes × features, the Hellinger distance between two batches' Gaussians, minus its sampling bias.

    An entry is NaN if the class has fewer than `MIN_CLASS_ROWS` rows in either batch, or the feature is constant.
    """
    previous_points = np.nan_to_num(pad_columns(previous_points, current_points.shape[1]))
    drift_map = np.full((max(previous_labels.max(), current_labels.max()) + 1, current_points.shape[1]), np.nan)
    for label in np.unique(current_labels).tolist():
        previous, current = previous_points[previous_labels == label], current_points[current_labels == label]
        if min(len(previous), len(current)) >= MIN_CLASS_ROWS:
            previous_variance = previous.var(axis=0, ddof=1) + MIN_VARIANCE
            current_variance = current.var(axis=0, ddof=1) + MIN_VARIANCE
            variance_sum = previous_variance + current_variance
            mean_term = np.square(previous.mean(axis=0) - current.mean(axis=0)) / (4 * variance_sum)
            variance_term = np.sqrt(2 * np.sqrt(previous_variance * current_variance) / variance_sum)
            bhattacharyya_coefficient = variance_term * np.exp(-mean_term)
            distances = np.sqrt(np.maximum(1 - bhattacharyya_coefficient, 0))
            # Without drift, the distance has a Rayleigh distribution with this mean.
            sampling_bias = np.sqrt(np.pi / 16 * (1 / len(previous) + 1 / len(current)))
            is_varying = np.ptp(np.vstack([previous, current]), axis=0) > 0
            drift_map[label, is_varying] = (distances - sampling_bias)[is_varying]
    return drift_map
