"""A few greedy trees for each concept, fitted on its replay buffer and mixed as the concepts are.

They find a sharp threshold on one feature among many, which a network smooths, and persist until the concept recurs.
"""

from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import entry_kernel, row_kernel
from ocl_recur.pool.experts.row_expert import OutputKind, RowExpert
from ocl_recur.pool.experts.tree_builder import (
    MAX_FIT_ROWS,
    PATCH_WIDTH,
    TrainingSet,
    Trees,
    TreeSettings,
    declare_trees,
    find_leaves,
    fit_tree,
)
from ocl_recur.pool.row_state.context import MAX_MAGNITUDE, MISSING, Context, Label, Row
from ocl_recur.pool.row_state.layout import declare, declare_scratch
from ocl_recur.pool.row_state.view import StateHandle, define_view

TREES_PER_CONCEPT, NODE_COUNT = 2, 256
MIN_TRAINING_ROWS = 32
REFIT_GROWTH_FACTOR, MAX_REFIT_INTERVAL_ROWS = 1.5, 4000  # of the replay buffer's `seen_count`
FEATURE_SELECTION_ROWS = 256  # on which the features are ranked, if there are more than PATCH_WIDTH
MIN_SPLIT_ROWS, ROUND_COUNT, MAX_SCORED_ROWS = 10, 5, 512  # see `TreeSettings`
MIN_REFINED_ROWS, SHRINKAGE_ROWS = 16, 8.0
MIN_MIXTURE_WEIGHT = 0.01  # the trees of a concept with less weight are skipped


class ConceptTreeState(NamedTuple):
    trees: Trees = declare_trees(lambda sizes: TREES_PER_CONCEPT * sizes.concept_count, NODE_COUNT)
    concept_ids: np.ndarray = declare(np.int64, "concept_count", fill=-1)
    fitted_row_counts: np.ndarray = declare(np.int64, "concept_count")
    random_state: np.ndarray = declare(np.uint64, 1)
    leaves: np.ndarray = declare_scratch(np.uint16, TREES_PER_CONCEPT)
    column_gains: np.ndarray = declare_scratch(np.float32, "feature_count")
    training_set: TrainingSet = TrainingSet()


@row_kernel
def predict_row(state: ConceptTreeState, context: Context, row: Row, outputs: np.ndarray) -> None:
    for output in range(len(outputs)):
        outputs[output, 0] = 0
    trees, total_weight = state.trees, 0.0
    for index in range(len(row.mixture_weights)):
        concept_id, weight = context.pool.concept_ids[index], row.mixture_weights[index]
        for slot in range(len(state.concept_ids) if weight > MIN_MIXTURE_WEIGHT else 0):
            if state.concept_ids[slot] == concept_id:
                find_leaves(trees, slot * TREES_PER_CONCEPT, row.features, state.leaves)
                for offset in range(TREES_PER_CONCEPT):
                    tree, total_weight = slot * TREES_PER_CONCEPT + offset, total_weight + weight
                    for output in range(len(outputs)):
                        value = trees.values[tree, state.leaves[offset], output]
                        outputs[output, 0] += weight * (
                            value if row.is_classification else value + trees.offsets[tree, output]
                        )
    for output in range(len(row.mixture)):
        outputs[output, 0] /= total_weight


@row_kernel
def update_row(state: ConceptTreeState, context: Context, row: Row, label: Label, outputs: np.ndarray) -> None:
    """The trees learn only in `fit_concept`."""


def is_refit_due(state: ConceptTreeState, concept_id: int, seen_row_count: int) -> bool:
    """Return whether the concept's trees are outdated, given the `seen_row_count` of its replay buffer."""
    slot_ids = state.concept_ids.tolist()
    fitted = state.fitted_row_counts.item(slot_ids.index(concept_id)) if concept_id in slot_ids else 0
    return seen_row_count >= max(min(REFIT_GROWTH_FACTOR * fitted, fitted + MAX_REFIT_INTERVAL_ROWS), MIN_TRAINING_ROWS)


def fit_concept(
    state: ConceptTreeState, concept_id: int, stored_ids: list[int], seen_row_count: int, X: np.ndarray, y: np.ndarray
) -> None:
    """Fit the concept's trees on its buffer, `X` and `y`, in its own slot or in a free one."""
    if len(stored_ids) > len(state.concept_ids) or X.shape[1] > len(state.column_gains):
        raise ValueError(f"the state must be resized for {len(stored_ids)} concepts and {X.shape[1]} features first")
    if not X.shape[1]:
        return
    state.concept_ids[:] = [slot_id if slot_id in stored_ids else -1 for slot_id in state.concept_ids.tolist()]
    slot = int(np.argmax(2 * (state.concept_ids == concept_id) + (state.concept_ids < 0)))
    state.concept_ids[slot], state.fitted_row_counts[slot] = concept_id, seen_row_count
    order, data = np.random.default_rng(seen_row_count).permutation(len(y))[:MAX_FIT_ROWS], state.training_set
    data.classes[: len(order)], data.weights[:] = y[order] if y.ndim == 1 else 0, 1
    targets = np.empty((len(y), 0)) if y.ndim == 1 else np.array(y, float, order="C")
    _fit_trees(StateHandle(state).table, slot, np.array(X, float, order="C"), targets, order)


_view_state = define_view(ConceptTreeState())


@entry_kernel
def _fit_trees(table: np.ndarray, slot: int, X: np.ndarray, targets: np.ndarray, order: np.ndarray) -> None:
    """With more than PATCH_WIDTH features, a shallow tree on each group of them first ranks them by gain."""
    state, feature_count = _view_state(table), X.shape[1]
    data, gains = state.training_set, state.column_gains
    group_count = (feature_count + PATCH_WIDTH - 1) // PATCH_WIDTH if feature_count > PATCH_WIDTH else 0
    for column in range(feature_count):
        gains[column] = 0
    for step in range(group_count + TREES_PER_CONCEPT):
        is_ranking, tree = step < group_count, slot * TREES_PER_CONCEPT + max(step - group_count, 0)
        row_count = min(len(order), FEATURE_SELECTION_ROWS) if is_ranking else len(order)
        for lane in range(PATCH_WIDTH if step <= group_count else 0):
            column = (step * PATCH_WIDTH + lane) % feature_count
            if group_count and not is_ranking:
                for other in range(feature_count):
                    column = other if gains[other] > gains[column] else column
                gains[column] = -1
            data.columns[lane] = column
        for index in range(row_count if step <= group_count else 0):
            for lane in range(PATCH_WIDTH):
                value = X[order[index], data.columns[lane]]
                data.patch[index, lane] = min(max(value, -MAX_MAGNITUDE), MAX_MAGNITUDE) if value == value else MISSING
        for target in range(targets.shape[1]):
            for index in range(row_count):
                data.targets[index, target] = targets[order[index], target]
        settings = TreeSettings(
            row_count // 2 if is_ranking else MIN_SPLIT_ROWS,
            ROUND_COUNT,
            MAX_SCORED_ROWS,
            MIN_REFINED_ROWS,
            SHRINKAGE_ROWS,
        )
        fit_tree(state.trees, tree, data, row_count, settings, state.random_state)
        for lane in range(PATCH_WIDTH if is_ranking else 0):
            gains[data.columns[lane]] += data.gains[lane]


EXPERT = RowExpert(ConceptTreeState(), {"tree": OutputKind.PROBABILITY}, predict_row, update_row)
