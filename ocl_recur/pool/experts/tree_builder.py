"""Fitting, traversing and updating extremely randomized trees (Geurts, Ernst and Wehenkel, 2006).

A tree chooses among 16 columns. A node draws a threshold for every column between two rows with different labels,
scores all columns at once in vector lanes, and repeats that a few times. The criterion is the squared error, which for
classes is the Gini impurity.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ocl_recur.core.jit import row_kernel
from ocl_recur.core.simd import LANES, Vector, broadcast, load, maximum, reduce_max, select_greater, store
from ocl_recur.pool.row_state.context import Label
from ocl_recur.pool.row_state.layout import Axis, declare, declare_scratch

PATCH_WIDTH = 2 * LANES
MAX_FIT_ROWS = 4096
MAX_DEPTH = 16
MAX_REFINED_ROWS = 512  # of a node, on which its threshold is refined
ROWS_PER_ROUND = 8  # a smaller node gets fewer rounds of thresholds
MAX_RETRY_COUNT = 2  # further rounds if no threshold separated any rows
REFINEMENT_DECAY_FACTOR = 0.8  # of the step from the best threshold, from one lane to the next
GROUP_COUNT = 8  # in the criterion, more classes are grouped at random, so that a split's cost does not grow with them
MIN_IMPORTANCE_ROWS = 32  # the gain of a smaller node is mostly noise, and does not count in `gains`
MIN_GAIN = 1e-30  # of any threshold that separates rows
OUTLIER_LIMIT = 2.0  # times the largest deviation of a typical third of the targets
MAX_RESPONSE = 1e15  # the squares of its sums fit a float32
MIN_PROBABILITY = 1e-12  # keeps a leaf clear of subnormal numbers, which are slow
BINARY_CAPACITY = 3  # the output capacity with two classes, whose index can serve as a numeric response


class Link(IntEnum):
    """Last axis of `Trees.links`."""

    SPLIT_COLUMN = 0
    LEFT_CHILD = 1


class NodeColumn(IntEnum):
    """Columns of `TrainingSet.ranges`, which has a row per node."""

    START = 0  # of the node's rows in `order`
    END = 1
    DEPTH = 2
    PARENT = 3


class Trees(NamedTuple):
    """The right child follows the left one. A leaf is its own left child, with an infinite threshold."""

    links: np.ndarray
    thresholds: np.ndarray
    values: np.ndarray
    """Each node's class distribution, or its mean targets minus the tree's `offsets`."""
    weights: np.ndarray
    offsets: np.ndarray


def declare_trees(tree_count: Axis, node_count: int) -> Trees:
    return Trees(
        declare(np.uint16, tree_count, node_count, 2),
        declare(np.float32, tree_count, node_count, fill=np.inf),
        declare(np.float32, tree_count, node_count, "padded_output_count"),
        declare(np.float32, tree_count, node_count),
        declare(np.float64, tree_count, "target_count"),
    )


class TreeSettings(NamedTuple):
    min_split_rows: int
    round_count: int
    max_scored_rows: int
    """Of a node, on which its column is chosen."""
    min_refined_rows: int
    """In a node of at least this many rows, 15 more thresholds are tried around the best one."""
    shrinkage_rows: float
    """The weight of its parent's value in a node's, so that a split on noise has little effect."""


class TrainingSet(NamedTuple):
    """The rows that a tree is fitted on, which must be in random order, and from `gains` on the builder's workspace."""

    patch: np.ndarray = declare_scratch(np.float32, MAX_FIT_ROWS, PATCH_WIDTH)
    columns: np.ndarray = declare_scratch(np.uint16, PATCH_WIDTH)
    """For each lane of `patch`, its column in the vectors that the tree will be given."""
    classes: np.ndarray = declare_scratch(np.uint32, MAX_FIT_ROWS)
    targets: np.ndarray = declare_scratch(np.float64, MAX_FIT_ROWS, "target_count")
    weights: np.ndarray = declare_scratch(np.float32, MAX_FIT_ROWS)
    gains: np.ndarray = declare_scratch(np.float32, PATCH_WIDTH)
    """The impurity reduction of each lane in the tree that was fitted last."""
    order: np.ndarray = declare_scratch(np.uint16, MAX_FIT_ROWS)
    ranges: np.ndarray = declare_scratch(np.int32, MAX_FIT_ROWS, 4)
    right_rows: np.ndarray = declare_scratch(np.uint16, MAX_FIT_ROWS)
    responses: np.ndarray = declare_scratch(np.float32, MAX_FIT_ROWS)
    """The class, or in regression one target, drawn for each tree."""
    groups: np.ndarray = declare_scratch(np.uint8, "output_capacity")
    sums: np.ndarray = declare_scratch(np.float32, GROUP_COUNT, PATCH_WIDTH)
    totals: np.ndarray = declare_scratch(np.float32, GROUP_COUNT)
    thresholds: np.ndarray = declare_scratch(np.float32, PATCH_WIDTH)
    scores: np.ndarray = declare_scratch(np.float32, PATCH_WIDTH)


@row_kernel
def draw_uniform(random_state: np.ndarray) -> float:
    """Return a number in [0, 1) from a 64-bit linear congruential generator with Knuth's constants."""
    random_state[0] = random_state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return np.int64(random_state[0] >> np.uint64(11)) * 2.0**-53


@row_kernel
def _clip_response(value: float) -> float:
    return min(max(value, -MAX_RESPONSE), MAX_RESPONSE)


@row_kernel
def find_leaves(trees: Trees, first_tree: int, vector: np.ndarray, leaves: np.ndarray) -> None:
    """Write the leaf of `vector` in each of `len(leaves)` trees. They descend together, which hides memory latency."""
    for index in range(len(leaves)):
        leaves[index] = 0
    is_descending = True
    while is_descending:
        is_descending = False
        for index in range(len(leaves)):
            tree, node = np.uintp(first_tree + index), leaves[index]
            is_right = np.float32(vector[trees.links[tree, node, Link.SPLIT_COLUMN]]) > trees.thresholds[tree, node]
            leaves[index] = child = trees.links[tree, node, Link.LEFT_CHILD] + is_right
            is_descending |= child != node


@row_kernel
def update_leaf(trees: Trees, tree: int, leaf: int, label: Label, baseline: float) -> None:
    """Add `label` to the leaf's mean. In regression, `baseline` is subtracted from the first target."""
    values, target_count = trees.values[tree, leaf], trees.offsets.shape[1]
    trees.weights[tree, leaf] += label.weight
    rate = np.float32(label.weight) / trees.weights[tree, leaf]
    for start in range(0, len(values), LANES):
        store(values, start, maximum((1 - rate) * load(values, start), -np.inf if target_count else MIN_PROBABILITY))
    if not target_count:
        values[label.class_index] += rate
    for target in range(target_count):
        values[target] += rate * _clip_response(
            label.targets[target] - baseline * (target == 0) - trees.offsets[tree, target]
        )


@row_kernel
def _compare_row(
    data: TrainingSet, position: int, lane: int, low_thresholds: Vector, high_thresholds: Vector
) -> tuple[Vector, Vector]:
    """Return 1 in each of the 16 lanes in which the row goes right, and 0 elsewhere."""
    low, high = load(data.patch, (position, 0)), load(data.patch, (position, LANES))
    if lane >= 0:
        low = high = broadcast(data.patch[position, np.uintp(lane)])
    return select_greater(low, low_thresholds, 1, 0), select_greater(high, high_thresholds, 1, 0)


@row_kernel
def _score_thresholds(data: TrainingSet, rows: np.ndarray, group_count: int, lane: int) -> int:
    """Score each of `thresholds` by its gain per row, and return the best one's index.

    Each applies to its own lane of the patch if `lane` is -1, and otherwise all apply to `lane`.
    """
    sums, totals = data.sums, data.totals
    low_thresholds, high_thresholds = load(data.thresholds, 0), load(data.thresholds, LANES)
    low_count = high_count = low_sum = high_sum = broadcast(0)
    total = np.float32(0)
    for position in rows[: len(rows) if group_count == 1 else 0]:  # one sum stays in registers, which is twice as fast
        low, high = _compare_row(data, position, lane, low_thresholds, high_thresholds)
        response = data.responses[position]
        low_count, high_count = low_count + low, high_count + high
        low_sum, high_sum, total = low_sum + response * low, high_sum + response * high, total + response
    for group in range(group_count):
        store(sums, (group, 0), low_sum)
        store(sums, (group, LANES), high_sum)
        totals[group] = total
    for position in rows[: len(rows) if group_count > 1 else 0]:
        low, high = _compare_row(data, position, lane, low_thresholds, high_thresholds)
        group = data.groups[data.classes[position]]
        low_count, high_count = low_count + low, high_count + high
        store(sums, (group, 0), load(sums, (group, 0)) + low)
        store(sums, (group, LANES), load(sums, (group, LANES)) + high)
        totals[group] += 1
    for start, right_count in ((0, low_count), (LANES, high_count)):
        squares, right_fraction = broadcast(0), right_count / len(rows)
        for group in range(group_count):
            excess = load(sums, (group, start)) - right_fraction * totals[group]
            squares += excess * excess
        product = right_count * (len(rows) - right_count)
        store(data.scores, start, select_greater(product, 0, squares / product + MIN_GAIN, 0))
    best_score, best_index = reduce_max(maximum(load(data.scores, 0), load(data.scores, LANES))), 0
    for index in range(PATCH_WIDTH):
        best_index = index if data.scores[index] == best_score else best_index
    return best_index


@row_kernel
def _find_split(
    data: TrainingSet, rows: np.ndarray, settings: TreeSettings, random_state: np.ndarray
) -> tuple[int, Any, Any]:
    """Return the best lane for `rows`, its threshold and its gain per row. The lane is -1 if no split was found."""
    patch, best_lane, best_threshold, best_gain = data.patch, -1, np.float32(0), np.float32(0)
    group_count = (
        1 if data.targets.shape[1] or len(data.groups) <= BINARY_CAPACITY else min(len(data.groups), GROUP_COUNT)
    )
    if len(data.groups) > GROUP_COUNT and group_count > 1:
        for position in rows[: 2 * GROUP_COUNT]:
            data.groups[data.classes[position]] = int(draw_uniform(random_state) * GROUP_COUNT)
    round_count = min(settings.round_count, 1 + len(rows) // ROWS_PER_ROUND)
    for round_index in range(round_count + MAX_RETRY_COUNT):
        if round_index >= round_count and best_lane >= 0:
            break
        first, index = rows[int(draw_uniform(random_state) * len(rows))], int(draw_uniform(random_state) * len(rows))
        for _ in range(len(rows)):
            index = index + 1 if index + 1 < len(rows) else 0
            if data.responses[rows[index]] != data.responses[first]:
                break
        else:
            break  # all rows have the same label
        fraction = (1 + 2 * draw_uniform(random_state)) / 4
        for start in (0, LANES):
            values = load(patch, (first, start))
            store(data.thresholds, start, values + fraction * (load(patch, (rows[index], start)) - values))
        lane = _score_thresholds(data, rows[: settings.max_scored_rows], group_count, -1)
        if data.scores[lane] > best_gain:
            best_lane, best_threshold, best_gain = lane, data.thresholds[lane], data.scores[lane]
    if best_lane >= 0 and len(rows) >= settings.min_refined_rows:
        data.thresholds[0], step = best_threshold, 1.0
        for index in range(1, PATCH_WIDTH):
            step *= REFINEMENT_DECAY_FACTOR
            value = patch[rows[int(draw_uniform(random_state) * len(rows))], best_lane]
            data.thresholds[index] = best_threshold + step * (value - best_threshold)
        index = _score_thresholds(data, rows[:MAX_REFINED_ROWS], group_count, best_lane)
        best_threshold, best_gain = data.thresholds[index], data.scores[index]
    return best_lane, best_threshold, best_gain


@row_kernel
def _partition_rows(data: TrainingSet, rows: np.ndarray, lane: int, threshold: float) -> np.int64:
    """Move the rows above `threshold` to the end, stably and with no branch. Return the number of the others."""
    left_count = right_count = np.uintp(0)
    for position in rows:
        is_right = data.patch[position, np.uintp(lane)] > threshold
        rows[left_count] = data.right_rows[right_count] = position
        left_count, right_count = left_count + np.uintp(not is_right), right_count + np.uintp(is_right)
    for index in range(right_count):
        rows[left_count + np.uintp(index)] = data.right_rows[index]
    return np.int64(left_count)


@row_kernel
def _compute_values(trees: Trees, tree: int, data: TrainingSet, node_count: int, shrinkage_rows: float) -> None:
    """Sum the labels from the leaves up, and then shrink each mean towards its parent's from the root down."""
    values, weights, ranges, target_count = trees.values[tree], trees.weights[tree], data.ranges, data.targets.shape[1]
    for node in range(node_count - 1, -1, -1):
        child = trees.links[tree, node, Link.LEFT_CHILD]
        weights[node] = 0 if child == node else weights[child] + weights[child + 1]
        for start in range(0, values.shape[1], LANES):
            total = broadcast(0) if child == node else load(values, (child, start)) + load(values, (child + 1, start))
            store(values, (node, start), total)
        for position in data.order[
            ranges[node, NodeColumn.START] : ranges[node, NodeColumn.END] if child == node else 0
        ]:
            weight = data.weights[position]
            weights[node] += weight
            if not target_count:
                values[node, data.classes[position]] += weight
            for target in range(target_count):
                values[node, target] += weight * data.targets[position, target]
    for node in range(node_count):
        prior_weight = shrinkage_rows if node else 0.0
        weights[node] += prior_weight
        for start in range(0, values.shape[1], LANES):
            total = load(values, (node, start)) + prior_weight * load(values, (ranges[node, NodeColumn.PARENT], start))
            store(values, (node, start), maximum(total / weights[node], -np.inf if target_count else MIN_PROBABILITY))


@row_kernel
def _compute_median(a: float, b: float, c: float) -> float:
    return max(min(a, b), min(max(a, b), c))


@row_kernel
def _center_targets(targets: np.ndarray) -> float:
    """Subtract and return a typical value, and clip what is far beyond the extremes of two thirds of the rows."""
    offset, first, second, third = _compute_median(targets[0], targets[len(targets) // 2], targets[-1]), 0.0, 0.0, 0.0
    for value in targets:
        first, second, third = second, third, max(first, abs(value - offset))
    limit = _clip_response(OUTLIER_LIMIT * _compute_median(first, second, third))
    for index in range(len(targets)):
        targets[index] = min(max(targets[index] - offset, -limit), limit)
    return offset


@row_kernel
def fit_tree(
    trees: Trees, tree: int, data: TrainingSet, row_count: int, settings: TreeSettings, random_state: np.ndarray
) -> int:
    """Fit `trees[tree]` breadth first on the first `row_count` rows of `data`, and return its node count.

    It overwrites `data.targets`.
    """
    links, thresholds, ranges, target_count = (
        trees.links[tree],
        trees.thresholds[tree],
        data.ranges,
        data.targets.shape[1],
    )
    for label in range(len(data.groups)):
        data.groups[label] = label % GROUP_COUNT
    for target in range(target_count):
        trees.offsets[tree, target] = _center_targets(data.targets[:row_count, target])
    target = int(draw_uniform(random_state) * target_count)
    for position in range(row_count):
        data.order[position] = position
        data.responses[position] = data.targets[position, target] if target_count else data.classes[position]
    for start in (0, LANES):
        store(data.gains, start, 0)
    (
        ranges[0, NodeColumn.START],
        ranges[0, NodeColumn.END],
        ranges[0, NodeColumn.DEPTH],
        ranges[0, NodeColumn.PARENT],
    ) = 0, row_count, 0, 0
    node, node_count = 0, 1
    while node < node_count:
        start, end = ranges[node, NodeColumn.START], ranges[node, NodeColumn.END]
        links[node, Link.SPLIT_COLUMN], links[node, Link.LEFT_CHILD], thresholds[node] = 0, node, np.inf
        if (
            end - start >= settings.min_split_rows
            and ranges[node, NodeColumn.DEPTH] < MAX_DEPTH
            and node_count + 2 <= len(links)
        ):
            lane, threshold, gain = _find_split(data, data.order[start:end], settings, random_state)
            if lane >= 0:
                links[node, Link.SPLIT_COLUMN], links[node, Link.LEFT_CHILD], thresholds[node] = (
                    data.columns[lane],
                    node_count,
                    threshold,
                )
                data.gains[lane] += gain * (end - start) * (node == 0 or end - start >= MIN_IMPORTANCE_ROWS)
                middle = start + _partition_rows(data, data.order[start:end], lane, threshold)
                ranges[node_count, NodeColumn.START], ranges[node_count, NodeColumn.END] = start, middle
                ranges[node_count + 1, NodeColumn.START], ranges[node_count + 1, NodeColumn.END] = middle, end
                for child in (node_count, node_count + 1):
                    ranges[child, NodeColumn.DEPTH], ranges[child, NodeColumn.PARENT] = (
                        ranges[node, NodeColumn.DEPTH] + 1,
                        node,
                    )
                node_count += 2
        node += 1
    _compute_values(trees, tree, data, node_count, settings.shrinkage_rows)
    return node_count
