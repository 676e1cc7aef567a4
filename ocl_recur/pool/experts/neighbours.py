"""Nearest neighbours among the latest rows, at several window sizes, under a learned weighted L1 distance.

The window is divided into 16 interleaved subsets, and the nearest row of each votes. That approximates the 16 nearest
rows with no sorting and no branch. The feature weights follow the gradient of the vote's Brier score, as in
neighbourhood components analysis (Goldberger and others, 2004).
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import row_kernel
from ocl_recur.core.simd import (
    INT16_LANES,
    LANES,
    absolute,
    broadcast,
    broadcast_int16,
    load,
    maximum,
    minimum,
    reduce_sum,
    round_up,
    select_greater,
    store,
)
from ocl_recur.pool.experts.row_expert import OutputKind, RowExpert
from ocl_recur.pool.row_state.context import FIRST_FEATURE, MAX_MAGNITUDE, MISSING, Context, Label, Row
from ocl_recur.pool.row_state.layout import WINDOW_GROUP_ROWS as GROUP_ROWS
from ocl_recur.pool.row_state.layout import Sizes, declare, declare_scratch

WINDOW_SIZES = (16, 256, 32_768)  # labelled rows; the last is all that are scanned
WINDOW_COUNT = len(WINDOW_SIZES)
MAX_FEATURES = 64  # those of the highest weight are used
MAX_SCANNED_VALUES = 49_152  # rows times features, which bounds the time of a prediction
CLIP_LIMIT = 4.0  # scales from a feature's center
MAX_DISTANCE = 32_000  # fits an int16
REFRESH_GROWTH_FACTOR, MAX_REFRESH_INTERVAL = 1.25, 1024  # of the label count, between quantizations of the window
METRIC_LEARNING_RATE = 0.15
METRIC_DECAY_LABELS = 256.0  # the rate falls with the square root of the stored rows in this unit
MAX_LOG_WEIGHT, MAX_LOG_WEIGHT_STEP = 3.0, 0.3
MAX_UPDATE_VOTE = 0.99  # for the true class, above which the gradient is negligible


class QuantizationRow(IntEnum):
    """Rows of `quantization`."""

    CENTER = 0
    MULTIPLIER = 1
    LIMIT = 2


class Counter(IntEnum):
    """Indices into `counters`."""

    FEATURE_COUNT = 0  # the features that are scanned
    NEXT_REFRESH = 1  # the label count at which the window is quantized again


def _get_padded_feature_count(sizes: Sizes) -> int:
    return round_up(sizes.reduced_feature_count)


def _get_group_count(sizes: Sizes) -> int:
    return sizes.window_capacity // GROUP_ROWS


def _get_scanned_feature_count(sizes: Sizes) -> int:
    return min(sizes.reduced_feature_count, MAX_FEATURES)


class NeighbourState(NamedTuple):
    points: np.ndarray = declare(np.int16, _get_group_count, _get_scanned_feature_count, GROUP_ROWS)
    """The window's rows in the scanned `columns`, weighted and quantized."""
    counters: np.ndarray = declare(np.int64, 2)
    columns: np.ndarray = declare(np.uint16, _get_padded_feature_count)
    """The features in order of weight."""
    quantization: np.ndarray = declare(np.float32, 3, _get_padded_feature_count)
    log_weights: np.ndarray = declare(np.float32, _get_padded_feature_count)
    quantized: np.ndarray = declare_scratch(np.float32, _get_padded_feature_count)
    query: np.ndarray = declare_scratch(np.int16, MAX_FEATURES)
    distances: np.ndarray = declare_scratch(np.int16, "window_capacity")
    nearest_distances: np.ndarray = declare_scratch(np.int16, INT16_LANES)
    nearest_starts: np.ndarray = declare_scratch(np.int16, INT16_LANES)
    """For each lane, the window index of its nearest row minus the lane."""
    vote_weights: np.ndarray = declare_scratch(np.float32, INT16_LANES)


@row_kernel
def _quantize_vector(state: NeighbourState, vector: np.ndarray) -> None:
    """Write the scanned features of a context vector to `query`. A missing feature is at its center."""
    for start in range(0, len(state.quantized), LANES):
        values, limits = load(vector, FIRST_FEATURE + start), load(state.quantization, (QuantizationRow.LIMIT, start))
        scaled = (values - load(state.quantization, (QuantizationRow.CENTER, start))) * load(
            state.quantization, (QuantizationRow.MULTIPLIER, start)
        )
        store(
            state.quantized, start, select_greater(values, MISSING / 2, minimum(maximum(scaled, 0 - limits), limits), 0)
        )
    for index in range(state.counters[Counter.FEATURE_COUNT]):
        state.query[index] = state.quantized[state.columns[index]]


@row_kernel
def _store_point(state: NeighbourState, context: Context, position: int) -> None:
    _quantize_vector(state, context.window.vectors[position])
    point = state.points[position // GROUP_ROWS, :, position % GROUP_ROWS]
    for index in range(state.counters[Counter.FEATURE_COUNT]):
        point[index] = state.query[index]


@row_kernel
def _count_scanned_groups(state: NeighbourState, label_count: int) -> int:
    affordable = MAX_SCANNED_VALUES // GROUP_ROWS // max(state.counters[Counter.FEATURE_COUNT], 1)
    return min((label_count + GROUP_ROWS - 1) // GROUP_ROWS, len(state.points), affordable)


@row_kernel
def _refresh_points(state: NeighbourState, context: Context) -> None:
    """Select the features of highest weight, and quantize the window so that no distance exceeds MAX_DISTANCE."""
    weights, columns, varying_count, total_weight = state.quantized, state.columns, 0, 0.0
    for column in range(len(context.origin)):
        weights[column] = np.exp(state.log_weights[column])
        if context.inverse_scale[column] > 0:
            rank, varying_count, total_weight = varying_count, varying_count + 1, total_weight + weights[column]
            while rank and weights[columns[rank - 1]] < weights[column]:
                columns[rank], rank = columns[rank - 1], rank - 1
            columns[rank] = column
    for column in range(len(context.origin) if varying_count else 0):
        limit = MAX_DISTANCE / 2 * weights[column] / total_weight
        state.quantization[QuantizationRow.CENTER, column] = min(
            max(context.center[column] - context.origin[column], -MAX_MAGNITUDE), MAX_MAGNITUDE
        )
        state.quantization[QuantizationRow.MULTIPLIER, column] = min(
            context.inverse_scale[column] * limit / CLIP_LIMIT, MAX_MAGNITUDE
        )
        state.quantization[QuantizationRow.LIMIT, column] = limit
    label_count = context.window.label_count[0]
    state.counters[Counter.FEATURE_COUNT] = min(varying_count, MAX_FEATURES)
    state.counters[Counter.NEXT_REFRESH] = min(REFRESH_GROWTH_FACTOR * label_count, label_count + MAX_REFRESH_INTERVAL)
    for age in range(min(GROUP_ROWS * _count_scanned_groups(state, label_count), label_count)):
        _store_point(state, context, (label_count - 1 - age) % len(context.window.weights))


@row_kernel
def index_loaded_rows(state: NeighbourState, context: Context) -> None:
    """Quantize the window if a checkpoint had its rows but not `points`."""
    if context.window.label_count[0] and not state.counters[Counter.NEXT_REFRESH]:
        _refresh_points(state, context)


@row_kernel
def _compute_distances(state: NeighbourState, group: int) -> None:
    points = state.points[group]
    first = second = third = fourth = broadcast_int16(0)
    for index in range(state.counters[Counter.FEATURE_COUNT]):
        value = broadcast_int16(state.query[index])
        first += absolute(load(points, (index, 0)) - value)
        second += absolute(load(points, (index, INT16_LANES)) - value)
        third += absolute(load(points, (index, 2 * INT16_LANES)) - value)
        fourth += absolute(load(points, (index, 3 * INT16_LANES)) - value)
    store(state.distances, group * GROUP_ROWS, first)
    store(state.distances, group * GROUP_ROWS + INT16_LANES, second)
    store(state.distances, group * GROUP_ROWS + 2 * INT16_LANES, third)
    store(state.distances, group * GROUP_ROWS + 3 * INT16_LANES, fourth)


@row_kernel
def _vote(state: NeighbourState, context: Context, row: Row, votes: np.ndarray) -> None:
    """Write the mean label of the nearest rows, weighted by distance to the power -4."""
    window, weights = context.window, state.vote_weights
    for lane in range(INT16_LANES):
        weights[lane] = state.nearest_distances[lane] + 1
    low, high = 1 / load(weights, 0), 1 / load(weights, LANES)
    low, high = low * low * (low * low), high * high * (high * high)
    store(weights, 0, low)
    store(weights, LANES, high)
    for lane in range(INT16_LANES):
        weights[lane] *= window.weights[np.uintp(state.nearest_starts[lane] + lane)]
    normalizer = np.float32(1) / reduce_sum(load(weights, 0) + load(weights, LANES))
    for output in range(len(votes)):
        votes[output] = 0
    for lane in range(INT16_LANES):
        position, weights[lane] = np.uintp(state.nearest_starts[lane] + lane), weights[lane] * normalizer
        if row.is_classification:
            votes[np.uintp(min(window.classes[position], len(votes) - 1))] += weights[lane]
        for target in range(window.targets.shape[1]):  # relative to one neighbour, as the weights sum to 1 only roughly
            reference = window.targets[state.nearest_starts[0], target]
            votes[target] += weights[lane] * (window.targets[position, target] - reference) + (lane == 0) * reference


@row_kernel
def _search(state: NeighbourState, context: Context, row: Row, label_count: int, outputs: np.ndarray) -> None:
    """Write the vote of each window size, among the rows up to the `label_count`th."""
    if not state.counters[Counter.FEATURE_COUNT]:
        return
    _quantize_vector(state, context.vector)
    capacity = len(state.distances)
    newest, group_count = (label_count - 1) % capacity, _count_scanned_groups(state, label_count)
    for age in range(group_count):
        group = newest // GROUP_ROWS - age
        _compute_distances(state, group if group >= 0 else group + len(state.points))
    start = newest // INT16_LANES * INT16_LANES
    for position in range(newest + 1, start + INT16_LANES):  # these hold no row yet, or the oldest ones
        state.distances[position] = MAX_DISTANCE + 1
    nearest, nearest_starts, age = broadcast_int16(MAX_DISTANCE + 1), broadcast_int16(0), 0
    scanned_count = (group_count - 1) * GROUP_ROWS + start % GROUP_ROWS
    for k in range(WINDOW_COUNT):
        while age <= min(WINDOW_SIZES[k], scanned_count):
            distances = load(state.distances, start)
            nearest_starts = select_greater(nearest, distances, start, nearest_starts)
            nearest = minimum(distances, nearest)
            start, age = (start or capacity) - INT16_LANES, age + INT16_LANES
        store(state.nearest_distances, 0, nearest)
        store(state.nearest_starts, 0, nearest_starts)
        _vote(state, context, row, outputs[:, k])


@row_kernel
def predict_row(state: NeighbourState, context: Context, row: Row, outputs: np.ndarray) -> None:
    _search(state, context, row, context.window.label_count[0], outputs)


@row_kernel
def _update_metric(state: NeighbourState, context: Context, label: int, votes: np.ndarray) -> None:
    """Take a gradient step on the Brier score of `votes`, with respect to the logarithms of the feature weights."""
    window, coefficients, squares = context.window, state.vote_weights, 0.0
    for other in range(len(votes)):
        squares += votes[other] * votes[other]
    for lane in range(INT16_LANES):
        other = min(window.classes[np.uintp(state.nearest_starts[lane] + lane)], len(votes) - 1)
        agreement = (other == label) - votes[np.uintp(other)] - votes[label] + squares
        coefficients[lane] *= np.float32(agreement) / np.float32(state.nearest_distances[lane] + 1)
    stored_count = min(window.label_count[0], len(window.weights))
    rate = METRIC_LEARNING_RATE * len(context.origin) / np.sqrt(1 + stored_count / METRIC_DECAY_LABELS)
    for start in range(0, len(state.log_weights), LANES):
        query, gradient = load(context.vector, FIRST_FEATURE + start), broadcast(0)
        multipliers, limits = (
            load(state.quantization, (QuantizationRow.MULTIPLIER, start)),
            load(state.quantization, (QuantizationRow.LIMIT, start)),
        )
        for lane in range(INT16_LANES):
            neighbour = load(window.vectors, (state.nearest_starts[lane] + lane, FIRST_FEATURE + start))
            gradient += coefficients[lane] * minimum(absolute(neighbour - query) * multipliers, limits)
        step = minimum(maximum(rate * gradient, -MAX_LOG_WEIGHT_STEP), MAX_LOG_WEIGHT_STEP)
        log_weights = load(state.log_weights, start) - step
        store(state.log_weights, start, minimum(maximum(log_weights, -MAX_LOG_WEIGHT), MAX_LOG_WEIGHT))


@row_kernel
def update_row(state: NeighbourState, context: Context, row: Row, label: Label, outputs: np.ndarray) -> None:
    votes, label_count = outputs[:, WINDOW_COUNT - 1], context.window.label_count[0]
    if row.is_classification and label.class_index < len(votes) and state.counters[Counter.FEATURE_COUNT]:
        if row.is_delayed:
            _search(state, context, row, label_count - 1, outputs)
        if votes[label.class_index] < MAX_UPDATE_VOTE:
            _update_metric(state, context, label.class_index, votes)
    if label_count >= state.counters[Counter.NEXT_REFRESH]:
        _refresh_points(state, context)
    else:
        _store_point(state, context, (label_count - 1) % len(state.distances))


EXPERT = RowExpert(
    NeighbourState(),
    {
        "short vote": OutputKind.SCORE,
        "medium vote": OutputKind.SCORE,
        "long vote": OutputKind.PROBABILITY,
    },
    predict_row,
    update_row,
)
