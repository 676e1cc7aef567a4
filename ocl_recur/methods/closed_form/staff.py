"""STAFF, a stabilized adaptive forgetting factor with feature selection (Gupta et al., 2018)."""

import numpy as np

from ocl_recur.core.validation import check_boolean, check_fraction, check_integer, check_positive
from ocl_recur.learners.base import get_sample_weights
from ocl_recur.methods.base import Method, Setup
from ocl_recur.methods.parts.setup_validation import check_default_learner_and_network
from ocl_recur.methods.parts.standard_scaler import FixedStandardScaler
from ocl_recur.rows import Rows

LINEAR_RANGE_STDS = 30.0  # wide, so that the scaler is effectively linear, as a linear model requires
INITIAL_WEIGHT_VARIANCE = 100.0  # the prior variance of each weight, relative to the noise variance
MAX_ERROR_TO_NOISE_RATIO = 9.0  # a larger squared error indicates a change, so it is clipped in the noise estimate
SELECTION_HYSTERESIS = 1.5  # multiplies a selected feature's score, so that near ties do not change the selection
MAX_SELECTED_FEATURES = 2000  # the cost per row is quadratic in the number of selected features
EPSILON = np.finfo(float).tiny


class STAFF(Method, tag="staff"):
    """Recursive least squares (RLS) regression whose forgetting factor is near 1, and drops after large errors.

    Based on the paper's title and a one-sentence description. No text or code was found, so all details are our own.

    - Adaptive: the forgetting factor for a row with error e is 1 − e² / (`memory` · noise variance · (1 + xᵀPx)), and
      at least `least`. P is the covariance of the weights.
    - Stabilized: the trace of P never exceeds its initial value, which prevents covariance wind-up on constant inputs.
    - Feature selection: only the `features` inputs with the highest running correlation with the target are fitted.

    Parameters
    ----------
    memory
        The effective memory length, in rows, while the errors are at the noise level.
    least
        The minimum forgetting factor.
    features
        The maximum number of selected features.
    factor
        A fixed forgetting factor, which replaces the adaptive one.
    stabilise
        Whether the trace of P is capped.
    """

    has_concepts = False
    regresses = True
    supports_classification = False

    def __init__(
        self,
        setup: Setup,
        memory: int = 200,
        least: float = 0.9,
        features: int = 64,
        factor: float | None = None,
        stabilise: bool = True,
    ) -> None:
        if setup.task.is_classification:
            raise ValueError("method staff is for regression only; got a classification task")
        check_default_learner_and_network(setup, "staff")
        super().__init__(setup)
        self.memory_length = check_integer("memory", memory, min_value=2)
        self.min_forgetting_factor = check_positive("least", least, exclusive_max=1)
        self.max_selected_features = check_integer("features", features, max_value=MAX_SELECTED_FEATURES)
        self.fixed_forgetting_factor = (
            None if factor is None else check_fraction("factor", check_positive("factor", factor))
        )
        self.uses_trace_limit = check_boolean("stabilise", stabilise)
        self.scaler = FixedStandardScaler(LINEAR_RANGE_STDS)
        self._reset_model(np.zeros(0))

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        return self.target_offset + self.weights[0] + self.scaler(X)[:, self.selected_indices] @ self.weights[1:]

    def train(self, block: Rows) -> None:
        if not len(rows := block[block.labelled]):
            return
        if calibration_rows := self.scaler.update(rows, self.setup.indicator_columns):
            rows = calibration_rows  # the scaling has changed, so the model is refitted on all rows so far
            self._reset_model(rows.y[0])
        points, targets = self.scaler(rows.X), rows.y - self.target_offset
        self._select_features(points, targets)
        design_matrix = np.c_[np.ones(len(rows)), points[:, self.selected_indices]]
        root_weights = np.sqrt(get_sample_weights(rows))[:, None]
        for x, target in zip(design_matrix * root_weights, targets * root_weights, strict=True):
            self._update_weights(x, target)

    def _reset_model(self, target_offset: np.ndarray) -> None:
        self.target_offset, self.row_count, self.noise_variance = target_offset, 0, np.zeros(len(target_offset))
        self.selected_indices = np.zeros(0, np.int64)
        self.weights = np.zeros((1, len(target_offset)))
        """A row of intercepts, then a row for each selected feature."""
        self.weight_covariance = np.full((1, 1), INITIAL_WEIGHT_VARIANCE)
        """P, the covariance of the weights relative to the noise variance."""
        self.running_moments = np.zeros((4, 0, len(target_offset)))
        """The running means of x, x², t and x t, as 4 × features × targets."""

    def _update_weights(self, x: np.ndarray, target: np.ndarray) -> None:
        """Take one RLS step on the input `x`, which has a leading 1, and update the noise variance."""
        unnormalized_gain, error = self.weight_covariance @ x, target - x @ self.weights
        leverage = x @ unnormalized_gain
        squared_errors = error * error / (1 + leverage)
        noise_variance = np.where(self.noise_variance > 0, self.noise_variance, squared_errors)
        error_ratios = np.minimum(squared_errors, self.memory_length * noise_variance) / (noise_variance + EPSILON)
        adaptive_factor = max(1 - float(error_ratios.max()) / self.memory_length, self.min_forgetting_factor)
        forgetting_factor = self.fixed_forgetting_factor or adaptive_factor
        self.row_count += 1
        clipped_errors = np.minimum(squared_errors, MAX_ERROR_TO_NOISE_RATIO * noise_variance)
        sample_count = min(self.row_count, self.memory_length)
        self.noise_variance = noise_variance + (clipped_errors - noise_variance) / sample_count
        self.weights += np.outer(unnormalized_gain / (forgetting_factor + leverage), error)
        self.weight_covariance -= np.outer(unnormalized_gain, unnormalized_gain) / (forgetting_factor + leverage)
        self.weight_covariance /= (
            max(forgetting_factor, self.weight_covariance.trace() / (INITIAL_WEIGHT_VARIANCE * len(x)))
            if self.uses_trace_limit
            else forgetting_factor
        )

    def _select_features(self, points: np.ndarray, targets: np.ndarray) -> None:
        """Update the running correlations with `targets`, and select the features with the highest ones.

        A newly selected feature starts with the weight 0 and the prior variance.
        """
        x, t = np.broadcast_arrays(points[:, :, None], targets[:, None])
        new_feature_count = points.shape[1] - self.running_moments.shape[1]
        self.running_moments = np.pad(self.running_moments, ((0, 0), (0, new_feature_count), (0, 0)))
        step_size = len(points) / min(self.row_count + len(points), max(self.memory_length, len(points)))
        self.running_moments += step_size * (np.mean([x, x * x, t, x * t], axis=1) - self.running_moments)
        mean_x, mean_xx, mean_t, mean_xt = self.running_moments
        feature_stds = np.sqrt(np.maximum(mean_xx - mean_x * mean_x, 0) + 1 / INITIAL_WEIGHT_VARIANCE)
        correlations = np.abs(mean_xt - mean_x * mean_t) / feature_stds  # up to a factor for each target
        scores = (correlations / (correlations.max(axis=0, initial=0) + EPSILON)).max(axis=1)
        scores[self.selected_indices] *= SELECTION_HYSTERESIS
        best_indices = np.argsort(-scores, kind="stable")[: self.max_selected_features]
        if len(added_indices := np.setdiff1d(best_indices, self.selected_indices)):
            is_retained = np.r_[True, np.isin(self.selected_indices, best_indices)]  # the intercept is first
            retained_count = is_retained.sum()
            covariance = INITIAL_WEIGHT_VARIANCE * np.eye(len(best_indices) + 1)
            covariance[:retained_count, :retained_count] = self.weight_covariance[np.ix_(is_retained, is_retained)]
            self.selected_indices = np.r_[self.selected_indices[is_retained[1:]], added_indices]
            self.weight_covariance = covariance
            self.weights = np.pad(self.weights[is_retained], ((0, len(added_indices)), (0, 0)))
