"""On an autocorrelated stream, the mixture's latest residuals predict its next one."""

from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import row_kernel
from ocl_recur.pool.experts.row_expert import OutputKind, RowExpert
from ocl_recur.pool.row_state.context import Context, Label, Row
from ocl_recur.pool.row_state.layout import SEQUENCE_AXIS, declare

DECAY_RATES = (1.0, 0.15, 0.01)  # the weight of the newest residual in each output
CLASSIFICATION_SCALES = (1.0, 2.0, 5.0)  # a mean of many residuals is small, and its weight would grow slowly


class ResidualState(NamedTuple):
    mean_residuals: np.ndarray = declare(np.float64, SEQUENCE_AXIS, "output_capacity", len(DECAY_RATES))


@row_kernel
def predict_row(state: ResidualState, context: Context, row: Row, outputs: np.ndarray) -> None:
    for output in range(len(row.mixture)):
        for k in range(len(DECAY_RATES)):
            residual = state.mean_residuals[row.sequence_index, output, k]
            outputs[output, k] = (
                CLASSIFICATION_SCALES[k] * residual if row.is_classification else row.mixture[output] + residual
            )


@row_kernel
def update_row(state: ResidualState, context: Context, row: Row, label: Label, outputs: np.ndarray) -> None:
    means = state.mean_residuals[row.sequence_index]
    for output in range(len(means)):
        target = 1.0 * (output == label.class_index) if row.is_classification else label.targets[output]
        residual = target - (row.mixture[output] if output < len(row.mixture) else 0.0)
        for k in range(len(DECAY_RATES)):
            means[output, k] += DECAY_RATES[k] * (residual - means[output, k])


EXPERT = RowExpert(
    ResidualState(), dict.fromkeys(("last", "running", "slow"), OutputKind.SCORE), predict_row, update_row
)
