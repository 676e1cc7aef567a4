"""Ridge regression on a fixed random hidden layer."""

import numpy as np

from ocl_recur.core.validation import check_integer
from ocl_recur.methods.base import Setup
from ocl_recur.methods.closed_form.base import MAX_FEATURES, ClosedFormMethod, solve_regularized_system
from ocl_recur.rows import Rows

MAX_UNITS = 20_000  # the Gram matrix then takes 3.2 GB
MIN_DEFAULT_UNITS, MAX_DEFAULT_UNITS, UNITS_PER_FEATURE = 256, 2000, 16
BIAS_STD = 0.5  # without random biases, every ReLU's kink would pass through the mean of low-dimensional data
INTERCEPT_PENALTY = 1e-9  # leaves the intercept effectively unregularized


class RandomFeatureRidge(ClosedFormMethod, tag="random-features-base"):
    """Ridge regression on `units` random ReLU features.

    If `units` is None, it is set from the number of input features in the first block. If it is 0, the inputs are used
    directly.
    """

    regresses = True

    def __init__(self, setup: Setup, method_name: str, batch: int, units: int | None) -> None:
        super().__init__(setup, method_name, batch)
        self.unit_count = None if units is None else check_integer("units", units, min_value=0, max_value=MAX_UNITS)
        self.random_projection = np.zeros((0, 0))
        """The hidden layer: a row of biases, then a row of weights for each input feature."""

    def train(self, block: Rows) -> None:
        """Extend the random projection to any new input features, and train on `block`."""
        input_count = min(self.feature_count, MAX_FEATURES)
        if self.outputs and (missing_count := 1 + input_count - len(self.random_projection)):
            if self.unit_count is None:
                self.unit_count = min(max(UNITS_PER_FEATURE * self.feature_count, MIN_DEFAULT_UNITS), MAX_DEFAULT_UNITS)
            new_weights = self.rng.normal(size=(missing_count, self.unit_count)) / np.sqrt(max(input_count, 1))
            if len(self.random_projection):
                self.random_projection = np.vstack([self.random_projection, new_weights])
            else:
                new_weights[0] = BIAS_STD * self.rng.normal(size=self.unit_count)
                self.random_projection = new_weights
        super().train(block)

    def apply_feature_map(self, points: np.ndarray) -> np.ndarray:
        if not self.unit_count:
            return points
        return np.maximum(points @ self.random_projection[1 : 1 + points.shape[1]] + self.random_projection[0], 0)

    def solve_ridge(self, ridge_penalty: float) -> tuple[np.ndarray, float]:
        """Return the ridge weights, and the log marginal likelihood (evidence) of `ridge_penalty` up to a constant."""
        penalties = np.r_[INTERCEPT_PENALTY, np.full(len(self.gram_matrix) - 1, ridge_penalty)]
        weights, log_determinant = solve_regularized_system(self.gram_matrix, penalties, self.cross_products)
        residual = max(self.target_sum_of_squares - float((weights * self.cross_products).sum()), np.finfo(float).tiny)
        return weights, -(self.gram_matrix[0, 0] * np.log(residual) + log_determinant - np.log(penalties).sum()) / 2
