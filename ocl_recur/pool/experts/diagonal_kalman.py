"""The arithmetic of an online linear model: a Kalman filter with a variance for each weight and no covariances.

An uncertain weight takes a large step, and no step overshoots, so there is no learning rate.
"""

from enum import IntEnum

import numpy as np

from ocl_recur.core.jit import row_kernel
from ocl_recur.core.simd import LANES, broadcast, exp, load, maximum, reduce_max, reduce_sum, store

MIN_UPDATE_ERROR = 1e-3  # an output with a smaller error is not updated
PADDING_LOGIT = -1e30  # of the lanes beyond the last class


class WeightRow(IntEnum):
    """Rows of a parameter array, which has a column per input."""

    VALUE = 0
    VARIANCE_REDUCTION = 1  # the fraction of its prior variance that each weight has lost


@row_kernel
def compute_dot(parameters: np.ndarray, inputs: np.ndarray) -> float:
    total = broadcast(0)
    for start in range(0, len(inputs), LANES):
        total += load(parameters, (WeightRow.VALUE, start)) * load(inputs, start)
    return reduce_sum(total)


@row_kernel
def compute_variance(parameters: np.ndarray, inputs: np.ndarray) -> float:
    """Return the variance of `compute_dot`, in units of the prior variance."""
    total = broadcast(0)
    for start in range(0, len(inputs), LANES):
        values = load(inputs, start)
        total += (1 - load(parameters, (WeightRow.VARIANCE_REDUCTION, start))) * values * values
    return reduce_sum(total)


@row_kernel
def compute_kalman_gains(error: float, curvature: float, variance: float) -> tuple[float, float]:
    """Return the gains of the mean and of the variance, from the loss's derivatives and the output's variance."""
    return error / (1 + max(curvature, abs(error) / 4) * variance), curvature / (1 + curvature * variance)


@row_kernel
def update_weights(
    parameters: np.ndarray, inputs: np.ndarray, mean_gain: float, variance_gain: float, process_noise: float
) -> None:
    """The gains include the prior variance. `process_noise` is the fraction of the lost variance that returns."""
    for start in range(0, len(inputs), LANES):
        reduction = load(parameters, (WeightRow.VARIANCE_REDUCTION, start))
        direction = (1 - reduction) * load(inputs, start)
        store(parameters, (WeightRow.VALUE, start), load(parameters, (WeightRow.VALUE, start)) + mean_gain * direction)
        store(
            parameters,
            (WeightRow.VARIANCE_REDUCTION, start),
            (1 - process_noise) * reduction + variance_gain * direction * direction,
        )


@row_kernel
def apply_softmax(values: np.ndarray, class_count: int) -> None:
    """Replace the first `class_count` logits of `values`, whose length is a multiple of `LANES`, by probabilities."""
    for index in range(class_count, len(values)):
        values[index] = PADDING_LOGIT
    largest, total = broadcast(PADDING_LOGIT), broadcast(0)
    for start in range(0, len(values), LANES):
        largest = maximum(load(values, start), largest)
    offset = reduce_max(largest)
    for start in range(0, len(values), LANES):
        powers = exp(load(values, start) - offset)
        store(values, start, powers)
        total += powers
    normalizer = np.float32(1) / reduce_sum(total)
    for start in range(0, len(values), LANES):
        store(values, start, load(values, start) * normalizer)
