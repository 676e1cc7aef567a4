"""The combiner for regression: the weighted mean of the predictions with the least recent error.

The weights come from the covariance of the errors, so they need no learning rate and suit any unit.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import row_kernel
from ocl_recur.core.simd import LANES, load, store
from ocl_recur.pool.experts.registry import COLUMN_COUNT, MIXTURE_COLUMN, PRIOR_COLUMN
from ocl_recur.pool.row_state.layout import declare, declare_scratch

COVARIANCE_DECAY_RATE = 1e-3
RIDGE_FRACTION = 0.02  # of the covariance's diagonal; it moves the weights towards the mean of the good outputs
CLIP_LIMIT = 12.0  # mean errors by which an output may differ from the reference
REFERENCE_SWITCH_LOG_RATIO = 1.0  # by which the mixture's recent error must exceed the best output's to be replaced
MAX_MEAN_ERROR_RATIO = 4.0  # to the best output's recent error
RECENT_ERROR_DECAY_RATE, MEAN_ERROR_DECAY_RATE, TARGET_MEAN_DECAY_RATE = 0.15, 0.02, 0.02
SOLVE_INTERVAL_ROWS = 8  # between solutions for the weights, after the first rows


class TargetColumn(IntEnum):
    """Columns of `statistics`, which has a row per target."""

    MEAN_ERROR = 0
    TARGET_MEAN = 1
    ROW_COUNT = 2


class AveragingState(NamedTuple):
    statistics: np.ndarray = declare(np.float64, "target_count", 3)
    weights: np.ndarray = declare(np.float64, "target_count", COLUMN_COUNT)
    recent_log_errors: np.ndarray = declare(np.float64, "target_count", COLUMN_COUNT)
    covariances: np.ndarray = declare(np.float32, "target_count", COLUMN_COUNT, COLUMN_COUNT)
    is_used: np.ndarray = declare(np.bool_, COLUMN_COUNT)
    """Whether the column has ever held a prediction."""
    clipped: np.ndarray = declare_scratch(np.float64, COLUMN_COUNT)
    errors: np.ndarray = declare_scratch(np.float32, COLUMN_COUNT)
    columns: np.ndarray = declare_scratch(np.uintp, COLUMN_COUNT)
    system: np.ndarray = declare_scratch(np.float64, COLUMN_COUNT, COLUMN_COUNT + 1)


@row_kernel
def _get_output(outputs: np.ndarray, column: int) -> float:
    return outputs[column] if np.isfinite(outputs[column]) else outputs[MIXTURE_COLUMN]


@row_kernel
def _predict_target(state: AveragingState, target: int, outputs: np.ndarray) -> tuple[float, float]:
    """Return the weighted mean of one target's `outputs`, and the reference output around which they are clipped."""
    errors, reference = state.recent_log_errors[target], outputs[MIXTURE_COLUMN]
    best = second = third = MIXTURE_COLUMN
    for column in range(COLUMN_COUNT):
        if errors[column] < errors[best]:
            best, second, third = column, best, second
        elif errors[column] < errors[second]:
            second, third = column, second
        elif errors[column] < errors[third]:
            third = column
    if errors[MIXTURE_COLUMN] > errors[best] + REFERENCE_SWITCH_LOG_RATIO:
        # The best output can repeat an outlier or an old level that it stored, so the median of three bounds it.
        reference, a, b = _get_output(outputs, best), _get_output(outputs, second), _get_output(outputs, third)
        median, limit = max(min(a, b), min(max(a, b), reference)), CLIP_LIMIT * np.exp(errors[third])
        reference = min(max(reference, median - limit), median + limit)
    offset, limit = 0.0, CLIP_LIMIT * state.statistics[target, TargetColumn.MEAN_ERROR]
    for column in range(COLUMN_COUNT):
        state.clipped[column] = min(max(_get_output(outputs, column) - reference, -limit), limit)
        offset += state.weights[target, column] * state.clipped[column]
    return reference + offset, reference


@row_kernel
def predict_row(
    state: AveragingState, outputs: np.ndarray, routed: np.ndarray, is_out_of_distribution: bool, prediction: np.ndarray
) -> None:
    """Write each target's weighted mean, or the `routed` prediction if the row belongs to another concept."""
    for target in range(len(outputs)):
        statistics, errors = state.statistics[target], state.recent_log_errors[target]
        outputs[target, PRIOR_COLUMN] = (
            statistics[TargetColumn.TARGET_MEAN] if statistics[TargetColumn.ROW_COUNT] else np.nan
        )
        mean, reference = _predict_target(state, target, outputs[target])
        # A diverged mixture is no better than the target mean, and routing among its concepts would not help.
        is_reliable = (
            reference == outputs[target, MIXTURE_COLUMN]
            or errors[MIXTURE_COLUMN] < errors[PRIOR_COLUMN] - REFERENCE_SWITCH_LOG_RATIO
        )
        prediction[target] = routed[target] if is_out_of_distribution and is_reliable else mean


@row_kernel
def _solve_min_variance_weights(state: AveragingState, target: int) -> None:
    """Find the weights with a sum of 1 whose error has the least variance, by Gaussian elimination."""
    system, columns, weights, size = state.system, state.columns, state.weights[target], 0
    for column in range(COLUMN_COUNT):
        columns[size] = column
        size += state.is_used[column]
    for a in range(size):
        for b in range(size):
            system[a, b] = state.covariances[target, columns[a], columns[b]]
        system[a, a], system[a, size] = system[a, a] * (1 + RIDGE_FRACTION) + 1, 1.0
    for a in range(size):
        for b in range(a + 1, size):
            factor = system[a, b] / system[a, a]
            for c in range(b, size + 1):
                system[b, c] -= factor * system[a, c]
    total = 0.0
    for a in range(size - 1, -1, -1):
        for b in range(a + 1, size):
            system[a, size] -= system[a, b] * system[b, size]
        system[a, size] /= system[a, a]
        total += system[a, size]
    for a in range(size):
        weights[columns[a]] = system[a, size] / total


@row_kernel
def _update_target(state: AveragingState, target: int, outputs: np.ndarray, value: float, weight: float) -> None:
    prediction, reference = _predict_target(state, target, outputs)
    statistics, recent_errors, error = (
        state.statistics[target],
        state.recent_log_errors[target],
        abs(value - prediction),
    )
    statistics[TargetColumn.ROW_COUNT] += 1
    statistics[TargetColumn.TARGET_MEAN] += max(TARGET_MEAN_DECAY_RATE, 1 / statistics[TargetColumn.ROW_COUNT]) * (
        value - statistics[TargetColumn.TARGET_MEAN]
    )
    scale = statistics[TargetColumn.MEAN_ERROR] or error
    if not scale:
        return
    statistics[TargetColumn.MEAN_ERROR] = scale + MEAN_ERROR_DECAY_RATE * (min(error, CLIP_LIMIT * scale) - scale)
    if statistics[TargetColumn.ROW_COUNT] > 1:  # after an outlier target, a large scale would let wrong outputs through
        least = np.inf
        for log_error in recent_errors:
            least = min(least, log_error)
        statistics[TargetColumn.MEAN_ERROR] = min(
            statistics[TargetColumn.MEAN_ERROR], MAX_MEAN_ERROR_RATIO * np.exp(least)
        )
    clipped_value = min(max(value - reference, -CLIP_LIMIT * scale), CLIP_LIMIT * scale)
    weight /= max(abs(clipped_value + reference - prediction) / scale, 0.5)  # minimizes the absolute error
    decay_rate = max(RECENT_ERROR_DECAY_RATE, 1 / statistics[TargetColumn.ROW_COUNT])
    for column in range(COLUMN_COUNT):
        state.is_used[column] |= np.isfinite(outputs[column])
        if state.is_used[column]:
            log_error = np.log(abs(value - _get_output(outputs, column)) + scale / CLIP_LIMIT)
            recent_errors[column] += decay_rate * (log_error - recent_errors[column])
        else:
            recent_errors[column] = recent_errors[MIXTURE_COLUMN]
        state.errors[column] = (state.clipped[column] - clipped_value) / scale
    covariance = state.covariances[target]
    for column in range(COLUMN_COUNT):
        for start in range(0, COLUMN_COUNT, LANES):
            product = weight * state.errors[column] * load(state.errors, start)
            store(
                covariance, (column, start), (1 - COVARIANCE_DECAY_RATE) * load(covariance, (column, start)) + product
            )
    if (
        statistics[TargetColumn.ROW_COUNT] % SOLVE_INTERVAL_ROWS == 0
        or statistics[TargetColumn.ROW_COUNT] < SOLVE_INTERVAL_ROWS**2
    ):
        _solve_min_variance_weights(state, target)


@row_kernel
def update_row(state: AveragingState, outputs: np.ndarray, targets: np.ndarray, weight: float) -> None:
    for target in range(len(outputs)):
        _update_target(state, target, outputs[target], targets[target], weight)
