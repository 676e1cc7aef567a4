"""What all experts share: the row's features with its sequence's history, and a window of recent labelled rows."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import row_kernel
from ocl_recur.core.simd import LANES, load, round_up, store
from ocl_recur.pool.row_state.layout import SEQUENCE_AXIS, Sizes, declare, declare_scratch

TEMPORAL_COLUMN_COUNT = 16  # features whose changes are tracked for each sequence
MOVING_AVERAGE_RATE = 0.05
LABEL_HISTORY_LENGTH = 3  # the length of `HistoryColumn`
FIRST_DIFFERENCE = LANES
FIRST_DEVIATION = FIRST_DIFFERENCE + TEMPORAL_COLUMN_COUNT
FIRST_FEATURE = FIRST_DEVIATION + TEMPORAL_COLUMN_COUNT
"""A context vector holds each `HistoryColumn`, each temporal column's difference from the last row, its deviation from
its moving average, and the reduced features minus their origin."""
MISSING = -1e30  # a missing feature: below every value, so that a split can separate it
MAX_MAGNITUDE = 1e18  # of a feature, whose square must fit a float32
RECENTER_THRESHOLD = 1000.0  # scales between origin and center, from which float32 loses a feature's resolution


class HistoryColumn(IntEnum):
    """The columns of a sequence's label history, which are also the first columns of a context vector."""

    LAST_LABEL = 0  # the class, or the first target
    RUN_LENGTH = 1  # how often it has repeated
    PREVIOUS_RUN_LABEL = 2


def get_context_width(sizes: Sizes) -> int:
    return FIRST_FEATURE + round_up(sizes.reduced_feature_count)


class Window(NamedTuple):
    """A ring buffer of the latest labelled rows of all sequences."""

    label_count: np.ndarray = declare(np.int64, 1)
    vectors: np.ndarray = declare(np.float32, "window_capacity", get_context_width, fill=MISSING)
    classes: np.ndarray = declare(np.int32, "window_capacity")
    targets: np.ndarray = declare(np.float64, "window_capacity", "target_count")
    weights: np.ndarray = declare(np.float32, "window_capacity")


class PoolView(NamedTuple):
    """The pool's values that change only at the end of a block. The predictor writes them."""

    feature_means: np.ndarray = declare_scratch(np.float64, "feature_count")
    feature_scales: np.ndarray = declare_scratch(np.float64, "feature_count")
    is_indicator: np.ndarray = declare_scratch(np.bool_, "feature_count")
    """For each feature, whether it encodes a category or a word, which `Row.sparse` has too."""
    concept_ids: np.ndarray = declare_scratch(np.int64, lambda sizes: sizes.concept_count + 1)
    """The concept of each state in `Row.mixture_weights`. The challenger counts as the active concept."""
    concept_salts: np.ndarray = declare_scratch(np.int64, SEQUENCE_AXIS)
    """The id of each sequence's active concept plus 1, or 0 if the store has a single concept."""


class Context(NamedTuple):
    window: Window = Window()
    origin: np.ndarray = declare(np.float64, "reduced_feature_count")
    center: np.ndarray = declare(np.float64, "reduced_feature_count")
    inverse_scale: np.ndarray = declare(np.float64, "reduced_feature_count")
    temporal_columns: np.ndarray = declare(np.int64, TEMPORAL_COLUMN_COUNT, fill=-1)
    label_history: np.ndarray = declare(np.float64, SEQUENCE_AXIS, LABEL_HISTORY_LENGTH, fill=(-1, 0, -1))
    last_inputs: np.ndarray = declare(np.float64, SEQUENCE_AXIS, TEMPORAL_COLUMN_COUNT, fill=np.nan)
    moving_averages: np.ndarray = declare(np.float64, SEQUENCE_AXIS, TEMPORAL_COLUMN_COUNT, fill=np.nan)
    pool: PoolView = PoolView()
    vector: np.ndarray = declare_scratch(np.float32, get_context_width, fill=MISSING)
    """The context vector of the current row."""


class Row(NamedTuple):
    """One row and the pool's view of it."""

    features: np.ndarray
    reduced_features: np.ndarray
    """The same as `features` if there are few, and otherwise their sketch."""
    sparse: np.ndarray
    """Pairs of a key and an amount, then NaN."""
    mixture: np.ndarray
    """The prediction of the mixture of the pool's states."""
    mixture_weights: np.ndarray
    sequence_index: int
    is_classification: bool
    is_delayed: bool
    """True if the row was predicted earlier, so that the scratch arrays describe another row."""


class Label(NamedTuple):
    class_index: int
    """At most the number of outputs, which denotes a new class. 0 in regression."""
    targets: np.ndarray
    weight: float


@row_kernel
def set_scaler(context: Context, center: np.ndarray, inverse_scale: np.ndarray) -> None:
    """Set the reduced features' scale, select the temporal columns, and move origins too distant for float32."""
    temporal_count, is_sketched = 0, len(context.origin) != len(context.pool.is_indicator)
    for column in range(len(context.origin)):
        context.center[column], context.inverse_scale[column] = center[column], inverse_scale[column]
        if temporal_count < TEMPORAL_COLUMN_COUNT and (is_sketched or not context.pool.is_indicator[column]):
            context.temporal_columns[temporal_count], temporal_count = column, temporal_count + 1
        shift = context.center[column] - context.origin[column]
        if abs(shift) * context.inverse_scale[column] > RECENTER_THRESHOLD:
            context.origin[column] = context.center[column]
            for index in range(len(context.window.vectors)):
                value = context.window.vectors[index, FIRST_FEATURE + column]
                if value > MISSING / 2:
                    context.window.vectors[index, FIRST_FEATURE + column] = _clip(value - shift)


@row_kernel
def _clip(value: float) -> float:
    return min(max(value, -MAX_MAGNITUDE), MAX_MAGNITUDE)


@row_kernel
def compute_features(context: Context, row: Row) -> None:
    """Write the reduced features of `row` to the context vector."""
    for column in range(len(row.reduced_features)):
        value = row.reduced_features[column] - context.origin[column]
        context.vector[FIRST_FEATURE + column] = _clip(value) if value == value else MISSING


@row_kernel
def compute_temporal_features(context: Context, row: Row) -> None:
    """Write the columns that depend on the history of the row's sequence to the context vector."""
    sequence, vector = row.sequence_index, context.vector
    for column in range(LABEL_HISTORY_LENGTH):
        vector[column] = _clip(context.label_history[sequence, column])
    for index in range(TEMPORAL_COLUMN_COUNT):
        column = context.temporal_columns[index]
        value = row.reduced_features[column] if column >= 0 else np.nan
        difference, deviation = (
            value - context.last_inputs[sequence, index],
            value - context.moving_averages[sequence, index],
        )
        vector[FIRST_DIFFERENCE + index] = _clip(difference) if difference == difference else 0.0
        vector[FIRST_DEVIATION + index] = _clip(deviation) if deviation == deviation else 0.0


@row_kernel
def clear_temporal_features(context: Context, row: Row) -> None:
    """Mark the history as unknown, for a delayed label whose row is not cached. A last target stays as the level."""
    for column in range(FIRST_FEATURE):
        context.vector[column] = (
            0 if row.is_classification or column != HistoryColumn.LAST_LABEL else context.vector[column]
        )
    if row.is_classification:
        context.vector[HistoryColumn.LAST_LABEL] = -1


@row_kernel
def observe_inputs(context: Context, row: Row) -> None:
    """Advance the row's sequence past its inputs, whether or not its label ever arrives."""
    sequence = row.sequence_index
    for index in range(TEMPORAL_COLUMN_COUNT):
        column = context.temporal_columns[index]
        if column < 0:
            break
        value, average = row.reduced_features[column], context.moving_averages[sequence, index]
        if abs(value) < MAX_MAGNITUDE:
            context.last_inputs[sequence, index] = value
            average += MOVING_AVERAGE_RATE * (value - average)
            context.moving_averages[sequence, index] = average if average == average else value


@row_kernel
def observe_label(context: Context, row: Row, label: Label) -> None:
    """Append the context vector and `label` to the window, and advance the sequence's label history."""
    window, history = context.window, context.label_history[row.sequence_index]
    index = window.label_count[0] % len(window.weights)
    window.label_count[0] += 1
    for start in range(0, len(context.vector), LANES):
        store(window.vectors, (index, start), load(context.vector, start))
    window.classes[index], window.weights[index] = label.class_index, label.weight
    for target in range(window.targets.shape[1]):
        window.targets[index, target] = label.targets[target]
    value = label.class_index if row.is_classification else label.targets[0]
    if value != history[HistoryColumn.LAST_LABEL]:
        (
            history[HistoryColumn.PREVIOUS_RUN_LABEL],
            history[HistoryColumn.LAST_LABEL],
            history[HistoryColumn.RUN_LENGTH],
        ) = history[HistoryColumn.LAST_LABEL], value, 0
    history[HistoryColumn.RUN_LENGTH] += 1
