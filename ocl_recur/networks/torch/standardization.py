"""Standardization of a module's inputs and targets. Scaler states are those of `preprocessing.scaling`."""

import numpy as np

from ocl_recur.networks.loss import LossSpec
from ocl_recur.preprocessing import scaling
from ocl_recur.rows import pad_columns

# Targets that differ from 1 by a larger factor make the optimizer's steps too small or too large.
MAX_UNSCALED_MAGNITUDE_RATIO = 8.0
# An untrained module that rescales its outputs itself gives values up to this factor below the targets.
MAX_INITIAL_OUTPUT_RATIO = 30.0
MIN_IMAGE_NDIM = 3  # rows with this many dimensions are scaled per channel, as a convolution requires


def compute_updated_scaler_state(
    scaler_state: np.ndarray | None, values: np.ndarray, suppress_time_like: bool
) -> np.ndarray:
    """Return a copy of `scaler_state`, or a new one if it is None, updated with the batch `values`."""
    if values.ndim > MIN_IMAGE_NDIM:
        matrix, suppress_time_like = np.moveaxis(values, 1, -1).reshape(-1, values.shape[1]), False
    else:
        matrix = values.reshape(len(values), -1)
    scaler_state = scaling.create_scaler_state(matrix.shape[1]) if scaler_state is None else scaler_state.copy()
    scaling.update_scaler_state(scaler_state, np.ascontiguousarray(matrix, float), suppress_time_like, np.inf)
    return scaler_state


def get_input_scaling(scaler_state: np.ndarray | None, row_shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the inverse scale, which broadcast to `row_shape`. Both are 0 for no `scaler_state`."""
    if scaler_state is None:
        return np.zeros(1), np.zeros(1)
    shape = (-1, *[1] * (len(row_shape) - 1)) if len(row_shape) >= MIN_IMAGE_NDIM else row_shape
    return scaler_state[scaling.CENTER].reshape(shape), scaler_state[scaling.INVERSE_SCALE].reshape(shape)


def standardize_inputs(scaler_state: np.ndarray | None, X: np.ndarray) -> np.ndarray:
    """Return `X` standardized and clipped, or zeros if `scaler_state` is None. NaN stays NaN."""
    center, inverse_scale = get_input_scaling(scaler_state, X.shape[1:])
    with np.errstate(over="ignore", invalid="ignore"):
        return ((X - center) * inverse_scale).clip(-scaling.CLIP_LIMIT, scaling.CLIP_LIMIT)


def standardize_loss_targets(scaler_state: np.ndarray, loss: LossSpec) -> LossSpec:
    """Return `loss` with standardized regression targets and distillation targets."""
    center, inverse_scale = scaler_state[scaling.CENTER], scaler_state[scaling.INVERSE_SCALE]
    targets = loss.distillation_targets
    if targets is not None:
        targets = (pad_columns(targets, len(center)) - center) * inverse_scale
        # They may have been stored before the scaler was fitted.
        targets = targets.clip(-scaling.CLIP_LIMIT, scaling.CLIP_LIMIT)
    return loss._replace(y=(loss.y - center) * inverse_scale, distillation_targets=targets)


def unstandardize_outputs(scaler_state: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    return outputs * scaler_state[scaling.SCALE] + scaler_state[scaling.CENTER]


def needs_target_scaling(scaler_state: np.ndarray, output_magnitude: float) -> bool:
    """Return whether any target's magnitude is far from 1, unless the module's outputs already have that magnitude.

    `output_magnitude` is the largest absolute output of the untrained module.
    """
    scale = scaler_state[scaling.SCALE]
    magnitude = np.maximum(np.abs(scaler_state[scaling.CENTER]), scale)
    upper_limit, lower_limit = MAX_UNSCALED_MAGNITUDE_RATIO, 1 / MAX_UNSCALED_MAGNITUDE_RATIO
    min_matching_output = np.maximum(upper_limit, magnitude / MAX_INITIAL_OUTPUT_RATIO)
    is_too_large = (magnitude > upper_limit) & (output_magnitude < min_matching_output)
    variation = np.where(scale > 0, scale, magnitude)  # the scale of a single target value is 0
    has_small_outputs = (magnitude < lower_limit) & (output_magnitude > 0) & (output_magnitude < 2 * magnitude)
    is_too_small = (variation > 0) & (variation < lower_limit) & ~has_small_outputs
    return bool((is_too_large | is_too_small).any())
