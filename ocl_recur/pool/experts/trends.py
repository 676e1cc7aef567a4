"""A logistic model on the latest changes of the inputs and on the last label."""

from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import row_kernel
from ocl_recur.core.simd import LANES, load, maximum, minimum, select_greater, sqrt, store
from ocl_recur.pool.experts.diagonal_kalman import (
    MIN_UPDATE_ERROR,
    apply_softmax,
    compute_dot,
    compute_kalman_gains,
    compute_variance,
    update_weights,
)
from ocl_recur.pool.experts.row_expert import OutputKind, RowExpert
from ocl_recur.pool.row_state.context import FIRST_DIFFERENCE, FIRST_FEATURE, Context, HistoryColumn, Label, Row
from ocl_recur.pool.row_state.layout import declare, declare_scratch

PRIOR_VARIANCE, PROCESS_NOISE = 0.3, 1e-4
VARIANCE_DECAY_RATE = 0.01  # of the mean square of a change
FEATURE_CLIP_LIMIT = 3.0  # root mean squares
MAX_SQUARE_RATIO = 100.0  # mean squares that one change can add to the mean square
LABEL_FEATURE_COUNT, LABEL_FEATURE_VALUE = 16, 2.0  # of the one-hot last label; further classes share its columns
CHANGE_COUNT = FIRST_FEATURE - FIRST_DIFFERENCE
INPUT_COUNT = CHANGE_COUNT + LABEL_FEATURE_COUNT


class TrendState(NamedTuple):
    parameters: np.ndarray = declare(np.float32, "class_count", 2, INPUT_COUNT)
    mean_squares: np.ndarray = declare(np.float32, CHANGE_COUNT)
    inputs: np.ndarray = declare_scratch(np.float32, INPUT_COUNT)
    probabilities: np.ndarray = declare_scratch(np.float32, "padded_output_count")


@row_kernel
def predict_row(state: TrendState, context: Context, row: Row, outputs: np.ndarray) -> None:
    for start in range(0, CHANGE_COUNT, LANES):
        scaled = load(context.vector, FIRST_DIFFERENCE + start) / sqrt(load(state.mean_squares, start) + 1e-36)
        store(state.inputs, start, minimum(maximum(scaled, -FEATURE_CLIP_LIMIT), FEATURE_CLIP_LIMIT))
    for start in range(CHANGE_COUNT, INPUT_COUNT, LANES):
        store(state.inputs, start, 0)
    state.inputs[CHANGE_COUNT + int(context.vector[HistoryColumn.LAST_LABEL]) % LABEL_FEATURE_COUNT] = (
        LABEL_FEATURE_VALUE
    )
    for label in range(len(row.mixture)):
        state.probabilities[label] = compute_dot(state.parameters[label], state.inputs)
    apply_softmax(state.probabilities, len(row.mixture))
    for label in range(len(row.mixture)):
        outputs[label, 0] = state.probabilities[label]


@row_kernel
def update_row(state: TrendState, context: Context, row: Row, label: Label, outputs: np.ndarray) -> None:
    if row.is_delayed:
        predict_row(state, context, row, outputs)
    for other in range(len(row.mixture)):
        probability, parameters = state.probabilities[other], state.parameters[other]
        error = (other == label.class_index) - probability
        if abs(error) > MIN_UPDATE_ERROR:
            variance = PRIOR_VARIANCE * compute_variance(parameters, state.inputs)
            mean_gain, variance_gain = compute_kalman_gains(
                label.weight * error, label.weight * probability * (1 - probability), variance
            )
            update_weights(
                parameters, state.inputs, PRIOR_VARIANCE * mean_gain, PRIOR_VARIANCE * variance_gain, PROCESS_NOISE
            )
    decay_rate = max(VARIANCE_DECAY_RATE, 1 / context.window.label_count[0])
    for start in range(0, CHANGE_COUNT, LANES):
        change, mean = load(context.vector, FIRST_DIFFERENCE + start), load(state.mean_squares, start)
        square = select_greater(mean, 1e-30, minimum(change * change, MAX_SQUARE_RATIO * mean), change * change + 1e-34)
        store(state.mean_squares, start, mean + decay_rate * (square - mean))


EXPERT = RowExpert(TrendState(), {"moves": OutputKind.PROBABILITY}, predict_row, update_row, supports_regression=False)
