"""The classifier head of RanPAC (McDonnell et al., 2023)."""

import numpy as np

from ocl_recur.core.validation import check_integer, check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.closed_form.random_features import RandomFeatureRidge

INITIAL_RIDGE_PER_UNIT = 0.1  # the initial ridge penalty, per hidden unit
MIN_RIDGE = 1e-4  # below this, rounding error would dominate the solution
RIDGE_SEARCH_MULTIPLIER = 2.0  # the factor between the current ridge penalty and the next one tried
SEARCH_INTERVAL_MULTIPLIER = 1.2  # growth of the row count between searches, so they cost little on a long stream


class RanPAC(RandomFeatureRidge, tag="ranpac"):
    """Ridge regression from random ReLU features to the labels, fitted to all rows so far without forgetting.

    Based on a description of the paper's second phase. The first phase, which adapts the pretrained network on the
    first task, is omitted. These choices are our own: the inputs are standardized, the units have biases, and there are
    at most 2,000 of them by default. The ridge penalty is tuned by hill climbing on the marginal likelihood, instead of
    on held-out rows.

    Parameters
    ----------
    units
        The number of random features: by default 16 per input, clipped to 256 to 2,000. 0 gives plain ridge regression.
    ridge
        A fixed ridge penalty λ. By default it is tuned.
    batch
        The maximum number of rows between two refits.
    """

    def __init__(self, setup: Setup, units: int | None = None, ridge: float | None = None, batch: int = 256) -> None:
        super().__init__(setup, "ranpac", check_integer("batch", batch), units)
        self.ridge_penalty = None if ridge is None else check_positive("ridge", ridge)
        self.last_search_row_count = 0 if ridge is None else None
        """The row count at the last search step that gave no improvement, or None if the penalty is fixed."""
        self.search_multiplier = RIDGE_SEARCH_MULTIPLIER

    def solve_weights(self) -> np.ndarray:
        """Solve for the weights and, when a search is due, take one hill-climbing step on the ridge penalty."""
        self.ridge_penalty = self.ridge_penalty or INITIAL_RIDGE_PER_UNIT * len(self.gram_matrix)
        weights, log_evidence = self.solve_ridge(self.ridge_penalty)
        if (
            self.last_search_row_count is not None
            and self.scaler.calibration_rows is None
            and self.row_count >= SEARCH_INTERVAL_MULTIPLIER * self.last_search_row_count
        ):
            candidate_penalty = max(self.ridge_penalty * self.search_multiplier, MIN_RIDGE)
            candidate_weights, candidate_log_evidence = self.solve_ridge(candidate_penalty)
            if candidate_log_evidence > log_evidence:
                weights, self.ridge_penalty = candidate_weights, candidate_penalty
            else:
                self.search_multiplier, self.last_search_row_count = 1 / self.search_multiplier, self.row_count
        return weights
