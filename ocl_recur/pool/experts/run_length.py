"""A semi-Markov model of the labels: how long a run of one label lasts, and which label follows it."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import row_kernel
from ocl_recur.pool.experts.row_expert import OutputKind, RowExpert
from ocl_recur.pool.row_state.context import Context, HistoryColumn, Label, Row
from ocl_recur.pool.row_state.layout import Sizes, declare

MAX_EXACT_RUN_LENGTH, LENGTH_BIN_COUNT = 24, 48  # longer runs are binned by their logarithm
MAX_TRANSITION_CLASSES = 256  # further classes share rows of the tables, which keeps their size linear in the classes
PRIOR_PSEUDO_COUNT = 2.0
DECAY_RATE = 0.002  # of a row of a table, each time that it is updated


class RunColumn(IntEnum):
    """Last axis of the continuation counts."""

    CONTINUED = 0  # the runs that continued past a length
    TOTAL = 1  # all runs that reached it


def _get_table_length(sizes: Sizes) -> int:
    return min(sizes.output_capacity, MAX_TRANSITION_CLASSES)


class RunLengthState(NamedTuple):
    class_counts: np.ndarray = declare(np.float32, "output_capacity")
    continuation_counts: np.ndarray = declare(np.float32, LENGTH_BIN_COUNT, 2)
    class_continuation_counts: np.ndarray = declare(np.float32, _get_table_length, LENGTH_BIN_COUNT, 2)
    transition_counts: np.ndarray = declare(np.float32, _get_table_length, "output_capacity")
    """The labels that ended a run of each class."""


@row_kernel
def _get_length_bin(length: float) -> int:
    if length < MAX_EXACT_RUN_LENGTH:
        return int(length)
    return min(MAX_EXACT_RUN_LENGTH + int(3 * np.log2(length / MAX_EXACT_RUN_LENGTH)), LENGTH_BIN_COUNT - 1)


@row_kernel
def predict_row(state: RunLengthState, context: Context, row: Row, outputs: np.ndarray) -> None:
    last, class_count = int(context.vector[HistoryColumn.LAST_LABEL]), len(row.mixture)
    if not 0 <= last < class_count:
        return
    table_index, length_bin = last % MAX_TRANSITION_CLASSES, _get_length_bin(context.vector[HistoryColumn.RUN_LENGTH])
    total = 0.0
    for label in range(class_count):
        total += state.class_counts[label] + 1
    continuation = (state.class_counts[last] + 1) / total
    for counts in (state.continuation_counts[length_bin], state.class_continuation_counts[table_index, length_bin]):
        continuation = (counts[RunColumn.CONTINUED] + PRIOR_PSEUDO_COUNT * continuation) / (
            counts[RunColumn.TOTAL] + PRIOR_PSEUDO_COUNT
        )
    transition_total = 1e-30
    for label in range(class_count):
        prior = PRIOR_PSEUDO_COUNT / total * (state.class_counts[label] + 1)
        outputs[label, 0] = (state.transition_counts[table_index, label] + prior) * (label != last)
        transition_total += outputs[label, 0]
    for label in range(class_count):
        outputs[label, 0] *= (1 - continuation) / transition_total
    outputs[last, 0] = continuation


@row_kernel
def update_row(state: RunLengthState, context: Context, row: Row, label: Label, outputs: np.ndarray) -> None:
    last = int(context.vector[HistoryColumn.LAST_LABEL])
    for other in range(len(state.class_counts)):
        state.class_counts[other] += (other == label.class_index) - DECAY_RATE / 10 * state.class_counts[other]
    if last < 0:
        return
    table_index, length_bin = last % MAX_TRANSITION_CLASSES, _get_length_bin(context.vector[HistoryColumn.RUN_LENGTH])
    for counts in (state.continuation_counts[length_bin], state.class_continuation_counts[table_index, length_bin]):
        counts[RunColumn.CONTINUED] += (label.class_index == last) - DECAY_RATE * counts[RunColumn.CONTINUED]
        counts[RunColumn.TOTAL] += 1 - DECAY_RATE * counts[RunColumn.TOTAL]
    if label.class_index != last:
        transitions = state.transition_counts[table_index]
        for other in range(len(transitions)):
            transitions[other] += (other == label.class_index) - DECAY_RATE * transitions[other]


EXPERT = RowExpert(
    RunLengthState(), {"next": OutputKind.PROBABILITY}, predict_row, update_row, supports_regression=False
)
