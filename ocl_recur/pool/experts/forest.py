"""An online forest on the window of recent rows.

Every label updates the leaves that its row reaches. The trees are refitted in turn, at a bounded cost a label, so the
intervals grow with the window. The static trees see only the features. The temporal ones also see the sequence's
history, and in regression they predict the first target's change from its last value.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import row_kernel
from ocl_recur.core.simd import LANES, broadcast, load, store
from ocl_recur.pool.experts.row_expert import OutputKind, RowExpert
from ocl_recur.pool.experts.tree_builder import (
    MAX_FIT_ROWS,
    PATCH_WIDTH,
    Link,
    NodeColumn,
    TrainingSet,
    Trees,
    TreeSettings,
    declare_trees,
    draw_uniform,
    find_leaves,
    fit_tree,
    update_leaf,
)
from ocl_recur.pool.row_state.context import (
    FIRST_DIFFERENCE,
    FIRST_FEATURE,
    LABEL_HISTORY_LENGTH,
    TEMPORAL_COLUMN_COUNT,
    Context,
    HistoryColumn,
    Label,
    Row,
    get_context_width,
)
from ocl_recur.pool.row_state.layout import declare, declare_scratch

TREE_COUNT, STATIC_TREE_COUNT = 12, 8
NODE_COUNT = 1024
REFIT_STRIDE = 5  # coprime with TREE_COUNT, so that refits alternate between static and temporal trees
FIT_RATE = 400.0  # each label adds FIT_RATE / sqrt(n) rows of one tree to the refit budget, with n rows in the window
MIN_SPLIT_ROWS, ROWS_PER_MIN_SPLIT_ROW = 8, 64  # a tree on fewer rows splits smaller nodes
ROUND_COUNT, MAX_SCORED_ROWS = 2, 128
MIN_REFINED_ROWS = 64  # in every second tree: exact thresholds suit sharp rules, and random ones smooth boundaries
SHRINKAGE_ROWS = 0.5
IMPORTANCE_DECAY_RATE, IMPORTANCE_FLOOR = 0.2, 0.02  # at each refit; an average column has an importance of 1
RECENCY_LABELS, RECENCY_SCALE = 10.0, 3.0  # the age at which a leaf's last label has half of its weight


class Output(IntEnum):
    """The outputs. The first two are also the groups of trees."""

    STATIC = 0
    TEMPORAL = 1
    RECENT = 2  # a score for the latest label of each static leaf, which decays with its age


class ForestState(NamedTuple):
    trees: Trees = declare_trees(TREE_COUNT, NODE_COUNT)
    last_visits: np.ndarray = declare(np.int64, STATIC_TREE_COUNT, NODE_COUNT)
    """For each leaf, the window's label count when its latest row arrived."""
    importances: np.ndarray = declare(np.float32, 2, get_context_width, fill=1)
    fit_budget: np.ndarray = declare(np.float64, 1)
    fit_count: np.ndarray = declare(np.int64, 1)
    random_state: np.ndarray = declare(np.uint64, 1)
    leaves: np.ndarray = declare_scratch(np.uint16, TREE_COUNT)
    means: np.ndarray = declare_scratch(np.float32, "padded_output_count")
    priorities: np.ndarray = declare_scratch(np.float32, get_context_width)
    ages: np.ndarray = declare_scratch(np.int32, "window_capacity")
    training_set: TrainingSet = TrainingSet()


@row_kernel
def predict_row(state: ForestState, context: Context, row: Row, outputs: np.ndarray) -> None:
    if state.fit_count[0] < TREE_COUNT:
        return
    trees, window = state.trees, context.window
    find_leaves(trees, 0, context.vector, state.leaves)
    for group, first, end in ((Output.STATIC, 0, STATIC_TREE_COUNT), (Output.TEMPORAL, STATIC_TREE_COUNT, TREE_COUNT)):
        for start in range(0, len(outputs), LANES):
            total = broadcast(0)
            for tree in range(first, end):
                total += load(trees.values, (tree, state.leaves[tree], start))
            store(state.means, start, total / (end - first))
        for output in range(len(outputs)):
            outputs[output, group] = state.means[output]
        for target in range(trees.offsets.shape[1]):
            for tree in range(first, end):
                outputs[target, group] += trees.offsets[tree, target] / (end - first)
    if not row.is_classification:
        outputs[0, Output.TEMPORAL] += context.vector[HistoryColumn.LAST_LABEL]
        return
    for label in range(len(outputs)):
        outputs[label, Output.RECENT] = 0
    newest = (window.label_count[0] - 1) % len(window.weights)
    for tree in range(STATIC_TREE_COUNT):
        age = window.label_count[0] - state.last_visits[tree, state.leaves[tree]]
        if age < len(window.weights):
            label = min(window.classes[newest - age], len(outputs) - 1)
            outputs[label, Output.RECENT] += RECENCY_SCALE / STATIC_TREE_COUNT * RECENCY_LABELS / (age + RECENCY_LABELS)


@row_kernel
def _sample_columns(state: ForestState, context: Context, group: int) -> None:
    """Draw a patch's columns without replacement, in proportion to their importance. Too few columns are repeated."""
    priorities, columns, candidate_count = state.priorities, state.training_set.columns, 0
    for column in range(len(priorities)):
        if column >= FIRST_FEATURE:
            is_candidate = column - FIRST_FEATURE < len(context.origin)
        elif column >= FIRST_DIFFERENCE:
            is_tracked = context.temporal_columns[(column - FIRST_DIFFERENCE) % TEMPORAL_COLUMN_COUNT] >= 0
            is_candidate = group == Output.TEMPORAL and is_tracked
        else:
            is_candidate = group == Output.TEMPORAL and column < LABEL_HISTORY_LENGTH
        priorities[column] = np.inf
        if is_candidate:
            rate = state.importances[group, column] + IMPORTANCE_FLOOR
            priorities[column] = -np.log(1 - draw_uniform(state.random_state)) / rate
            candidate_count += 1
    for lane in range(PATCH_WIDTH):
        best = 0
        for column in range(len(priorities)):
            best = column if priorities[column] < priorities[best] else best
        columns[lane], priorities[best] = (
            columns[lane - candidate_count] if 0 < candidate_count <= lane else best,
            np.inf,
        )


@row_kernel
def _refit_tree(state: ForestState, context: Context, tree: int, row_count: int) -> None:
    """Fit `tree` on the latest `row_count` rows."""
    window, data, ages = context.window, state.training_set, state.ages
    group, newest = (
        Output.STATIC if tree < STATIC_TREE_COUNT else Output.TEMPORAL,
        (window.label_count[0] - 1) % len(window.weights),
    )
    _sample_columns(state, context, group)
    for age in range(row_count):  # an inside-out Fisher-Yates shuffle
        other = np.uintp(draw_uniform(state.random_state) * (age + 1))
        ages[age] = ages[other]
        ages[other] = age
    for index in range(row_count):
        position = newest - ages[index]  # a negative index wraps around the ring
        vector = window.vectors[position]
        for lane in range(PATCH_WIDTH):
            data.patch[index, lane] = vector[data.columns[lane]]
        data.classes[index], data.weights[index] = window.classes[position], window.weights[position]
        for target in range(window.targets.shape[1]):
            baseline = vector[HistoryColumn.LAST_LABEL] if group == Output.TEMPORAL and target == 0 else 0.0
            data.targets[index, target] = window.targets[position, target] - baseline
    min_split_rows = max(min(MIN_SPLIT_ROWS, 2 + row_count // ROWS_PER_MIN_SPLIT_ROW), 4 * row_count // NODE_COUNT)
    settings = TreeSettings(
        min_split_rows, ROUND_COUNT, MAX_SCORED_ROWS, MAX_FIT_ROWS + 1 if tree % 2 else MIN_REFINED_ROWS, SHRINKAGE_ROWS
    )
    node_count = fit_tree(state.trees, tree, data, row_count, settings, state.random_state)
    for node in range(node_count if group == Output.STATIC else 0):
        if state.trees.links[tree, node, Link.LEFT_CHILD] == node:
            least_age = row_count
            for index in data.order[data.ranges[node, NodeColumn.START] : data.ranges[node, NodeColumn.END]]:
                least_age = min(least_age, ages[index])
            state.last_visits[tree, node] = window.label_count[0] - least_age
    total_gain, importances = 0.0, state.importances[group]
    for lane in range(PATCH_WIDTH):
        total_gain += data.gains[lane]
    for lane in range(PATCH_WIDTH if 0 < total_gain < np.inf else 0):
        relative_gain = PATCH_WIDTH * (data.gains[lane] / total_gain)
        importances[data.columns[lane]] += IMPORTANCE_DECAY_RATE * (relative_gain - importances[data.columns[lane]])


@row_kernel
def update_row(state: ForestState, context: Context, row: Row, label: Label, outputs: np.ndarray) -> None:
    label_count = context.window.label_count[0]
    if state.fit_count[0] >= TREE_COUNT:
        if row.is_delayed:
            find_leaves(state.trees, 0, context.vector, state.leaves)
        for tree in range(TREE_COUNT):
            baseline = context.vector[HistoryColumn.LAST_LABEL] if tree >= STATIC_TREE_COUNT else 0.0
            update_leaf(state.trees, tree, state.leaves[tree], label, baseline)
        for tree in range(STATIC_TREE_COUNT):
            state.last_visits[tree, state.leaves[tree]] = label_count
    row_count = min(label_count, len(context.window.weights), MAX_FIT_ROWS)
    state.fit_budget[0] += min(FIT_RATE / np.sqrt(row_count), TREE_COUNT * row_count)
    while state.fit_budget[0] >= row_count:
        _refit_tree(state, context, state.fit_count[0] * REFIT_STRIDE % TREE_COUNT, row_count)
        state.fit_budget[0] -= row_count
        state.fit_count[0] += 1


EXPERT = RowExpert(
    ForestState(),
    {"static": OutputKind.PROBABILITY, "temporal": OutputKind.PROBABILITY, "recent": OutputKind.SCORE},
    predict_row,
    update_row,
)
