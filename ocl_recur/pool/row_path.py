"""The kernel that drives every row expert and the combiner, one row at a time."""

from collections import namedtuple
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ocl_recur.core.jit import entry_kernel, inline_kernel, row_kernel
from ocl_recur.pool.combiner import averaging, stacking
from ocl_recur.pool.combiner.routing import (
    OUT_OF_DISTRIBUTION_THRESHOLD,
    RoutingField,
    apply_routing,
    compute_routing_penalty,
)
from ocl_recur.pool.experts import linear, neighbours
from ocl_recur.pool.experts.registry import (
    COLUMN_COUNT,
    EXPERT_BOUNDS,
    FIRST_EXTERNAL_COLUMN,
    MIXTURE_COLUMN,
    ROW_EXPERTS,
)
from ocl_recur.pool.label_table import LabelColumn
from ocl_recur.pool.row_state.context import (
    FIRST_FEATURE,
    Context,
    Label,
    Row,
    clear_temporal_features,
    compute_features,
    compute_temporal_features,
    observe_inputs,
    observe_label,
    set_scaler,
)
from ocl_recur.pool.row_state.layout import SEQUENCE_AXIS, declare, declare_scratch
from ocl_recur.pool.row_state.view import define_view, get_field

UNCERTAINTY_WEIGHT_THRESHOLD = 0.3  # a row is uncertain if its active concept has less mixture weight
MAX_UNCERTAIN_DELAY_ROWS = 32  # with later labels, an uncertain period ends before its own weights can be learned

ExpertStates = namedtuple("ExpertStates", [name.replace("-", "_") for name in ROW_EXPERTS])  # type: ignore[misc]
NEIGHBOURS_INDEX = list(ROW_EXPERTS).index("neighbours")
EXPERT_LAYOUTS = ExpertStates._make(expert.layout for expert in ROW_EXPERTS.values())


class RowCache(NamedTuple):
    """For each row whose label is pending: the scratch arrays of the same names, as of its prediction."""

    output_counts: np.ndarray = declare(np.int64, "cache_slot_count")
    is_uncertain: np.ndarray = declare(np.bool_, "cache_slot_count")
    temporal_features: np.ndarray = declare(np.float32, "cache_slot_count", FIRST_FEATURE)
    members: np.ndarray = declare(np.float32, "cache_slot_count", "class_capacity", stacking.MEMBER_COUNT)
    routing_effect: np.ndarray = declare(np.float32, "cache_slot_count", "class_capacity", 2)
    outputs: np.ndarray = declare(np.float64, "cache_slot_count", "target_count", COLUMN_COUNT)


class LayerState(NamedTuple):
    context: Context = Context()
    experts: Any = EXPERT_LAYOUTS
    stacker: stacking.StackingState = stacking.StackingState()
    averager: averaging.AveragingState = averaging.AveragingState()
    routing_penalty: np.ndarray = declare(np.float64, 1)
    last_row_index: np.ndarray = declare(np.int64, 1)
    last_label_delay: np.ndarray = declare(np.int64, 1)
    recovery_label_counts: np.ndarray = declare(np.int64, SEQUENCE_AXIS)
    """The labels for which each sequence's rows remain uncertain after a recurrence."""
    cache: RowCache = RowCache()
    is_uncertain: np.ndarray = declare_scratch(np.bool_, 1)
    is_enabled: np.ndarray = declare_scratch(np.bool_, len(ROW_EXPERTS))
    outputs: np.ndarray = declare_scratch(np.float64, "output_count", COLUMN_COUNT)
    routing_effect: np.ndarray = declare_scratch(np.float32, "class_count", 2)
    """Each class's probability before and after routing."""


class Block(NamedTuple):
    """Rows and the pool's outputs on them, as C-contiguous, writable arrays.

    A field that `Row` has too means the same, with one more axis for the rows.
    """

    features: np.ndarray
    reduced_features: np.ndarray
    sparse: np.ndarray
    mixture: np.ndarray
    mixture_weights: np.ndarray
    external_outputs: np.ndarray
    """At most `EXTERNAL_COUNT` × rows × outputs, with NaN where there is no prediction."""
    routing: np.ndarray
    """Rows × `RoutingField` × outputs, or no rows."""
    sequence_indices: np.ndarray
    """The sequence of each row, or empty if all belong to sequence 0."""


view_layer = define_view(LayerState())


@inline_kernel
def _skip_prediction(state: LayerState, row: Row) -> None:
    pass


@inline_kernel
def _skip_update(state: LayerState, row: Row, label: Label) -> None:
    pass


def _chain_experts(index: int) -> tuple[Callable, Callable]:
    """Return the kernels that predict and update with the enabled experts from `index` on.

    numba cannot loop over kernels of different types, so each link calls one expert and then the next link.
    """
    if index == len(ROW_EXPERTS):
        return _skip_prediction, _skip_update
    expert = list(ROW_EXPERTS.values())[index]
    name: str = ExpertStates._fields[index]
    predict_expert, update_expert, start, end = expert.predict_row, expert.update_row, *EXPERT_BOUNDS[index : index + 2]
    predict_rest, update_rest = _chain_experts(index + 1)

    def predict(state: LayerState, row: Row) -> None:
        if state.is_enabled[index]:
            predict_expert(get_field(state.experts, name), state.context, row, state.outputs[:, start:end])
        predict_rest(state, row)

    def update(state: LayerState, row: Row, label: Label) -> None:
        if state.is_enabled[index]:
            update_expert(get_field(state.experts, name), state.context, row, label, state.outputs[:, start:end])
        update_rest(state, row, label)

    return inline_kernel(predict), inline_kernel(update)


_predict_experts, _update_experts = _chain_experts(0)


@row_kernel
def _is_uncertain(state: LayerState, row: Row) -> bool:
    """Return whether a concept has just recurred or seems to, so that the experts still reflect the previous one."""
    if state.last_label_delay[0] > MAX_UNCERTAIN_DELAY_ROWS:
        return False
    pool, other_weight = state.context.pool, 0.0
    salt = pool.concept_salts[row.sequence_index]
    for index in range(len(row.mixture_weights) if salt else 0):
        other_weight += row.mixture_weights[index] * (pool.concept_ids[index] + 1 != salt)
    return state.recovery_label_counts[row.sequence_index] > 0 or 1 - other_weight < UNCERTAINTY_WEIGHT_THRESHOLD


@inline_kernel
def _predict_row(state: LayerState, block: Block, index: int, row: Row, prediction: np.ndarray) -> None:
    """Write the prediction for `row`. Only scratch arrays change."""
    outputs, has_routing = state.outputs, len(block.routing) > 0
    for output in range(len(outputs)):
        for column in range(COLUMN_COUNT):
            outputs[output, column] = np.nan
        outputs[output, MIXTURE_COLUMN] = row.mixture[output]
        for column in range(len(block.external_outputs)):
            outputs[output, FIRST_EXTERNAL_COLUMN + column] = block.external_outputs[column, index, output]
        if has_routing and row.is_classification:
            outputs[output, FIRST_EXTERNAL_COLUMN] = block.routing[index, RoutingField.ROUTER_PREDICTION, output]
    _predict_experts(state, row)
    routed = block.routing[index, RoutingField.ROUTED_PREDICTION] if has_routing else row.mixture
    score = block.routing[index, RoutingField.IN_DISTRIBUTION_SCORE, 0] if has_routing else 1.0
    if row.is_classification:
        state.is_uncertain[0] = _is_uncertain(state, row)
        stacking.predict_row(state.stacker, outputs, state.is_uncertain[0], prediction)
        apply_routing(
            prediction, routed, score, state.stacker.class_counts, state.routing_penalty[0], state.routing_effect
        )
    else:
        averaging.predict_row(state.averager, outputs, routed, score < OUT_OF_DISTRIBUTION_THRESHOLD, prediction)


@inline_kernel
def _update_row(state: LayerState, row: Row, label: Label, has_outputs: bool, delay: int) -> None:
    """Learn `label`. The combiner learns only if the scratch arrays hold the outputs of the row's own prediction."""
    if row.is_classification:
        if has_outputs and label.class_index < len(row.mixture):
            stacking.update_row(state.stacker, label.class_index, label.weight, delay, state.is_uncertain[0])
            effect = state.routing_effect[label.class_index]
            state.routing_penalty[0] = compute_routing_penalty(state.routing_penalty[0], effect, row.is_delayed)
        stacking.update_class_prior(state.stacker, label.class_index, label.weight)
    elif has_outputs:
        averaging.update_row(state.averager, state.outputs, label.targets, label.weight)
    state.recovery_label_counts[row.sequence_index] -= state.recovery_label_counts[row.sequence_index] > 0
    state.last_label_delay[0] = delay
    observe_label(state.context, row, label)
    _update_experts(state, row, label)


@row_kernel
def _copy_values(scratch: np.ndarray, cached: np.ndarray, is_loading: bool) -> None:
    source, destination = (cached.flat, scratch.flat) if is_loading else (scratch.flat, cached.flat)
    for index in range(min(scratch.size, cached.size)):
        destination[index] = source[index]


@row_kernel
def _transfer_cache(state: LayerState, slot: int, is_loading: bool) -> None:
    """Copy the current row's scratch arrays to `slot`, or back if `is_loading`."""
    state.cache.output_counts[slot] = len(state.outputs)
    if is_loading:
        state.is_uncertain[0] = state.cache.is_uncertain[slot]
    state.cache.is_uncertain[slot] = state.is_uncertain[0]
    _copy_values(state.context.vector, state.cache.temporal_features[slot], is_loading)
    _copy_values(state.stacker.members, state.cache.members[slot], is_loading)
    _copy_values(state.routing_effect, state.cache.routing_effect[slot], is_loading)
    _copy_values(state.outputs, state.cache.outputs[slot], is_loading)


@row_kernel
def _fits_state(state: LayerState, block: Block, label_table: np.ndarray) -> bool:
    """Return whether the state is large enough for `block`. Kernels check no index, so this prevents memory errors."""
    context = state.context
    for sequence_index in block.sequence_indices:
        if not 0 <= sequence_index < len(context.label_history):
            return False
    for index in range(len(label_table)):
        if label_table[index, LabelColumn.CACHE_SLOT] >= len(state.cache.output_counts):
            return False
    return (
        block.features.shape[1] == len(context.pool.is_indicator)
        and block.reduced_features.shape[1] == len(context.origin)
        and block.sparse.shape[1] <= len(state.experts.linear.keys)
        and block.mixture.shape[1] == len(state.outputs)
        and block.mixture_weights.shape[1] <= len(context.pool.concept_ids)
    )


@entry_kernel
def process_block(
    table: np.ndarray,
    is_classification: bool,
    label_table: np.ndarray,
    is_first_row_cached: bool,
    predictions: np.ndarray,
    *block_fields: Any,
) -> bool:
    """Write rows × outputs to `predictions`. Each of the first `len(label_table)` rows is predicted, then learned.

    Further rows are only predicted, each as the stream's next, which changes no saved array. A delayed label's row of
    `predictions` is not written. `is_first_row_cached` says that the first row is the last one that the previous call
    predicted, with nothing learned or resized since. It is then learned from the scratch arrays, and not written.

    Return False, and do nothing, if the block does not fit the state's sizes.
    """
    state, block = view_layer(table), Block(*block_fields)
    output_count = len(state.outputs)
    if not _fits_state(state, block, label_table):
        return False
    for index in range(len(block.features)):
        is_observed = index < len(label_table)
        is_delayed = is_observed and not label_table[index, LabelColumn.IS_NEW_ROW]
        row = Row(
            block.features[index],
            block.reduced_features[index],
            block.sparse[index],
            block.mixture[index],
            block.mixture_weights[index],
            block.sequence_indices[index] if len(block.sequence_indices) else 0,
            is_classification,
            is_delayed,
        )
        if not (is_first_row_cached and index == 0):
            compute_features(state.context, row)
            compute_temporal_features(state.context, row)
            if not is_delayed:
                _predict_row(state, block, index, row, predictions[index])
        if not is_observed:
            continue
        entry = label_table[index]
        slot, weight = int(entry[LabelColumn.CACHE_SLOT]), entry[LabelColumn.SAMPLE_WEIGHT]
        has_outputs = not is_delayed or (slot >= 0 and state.cache.output_counts[slot] == output_count)
        if not is_delayed:
            state.last_row_index[0] = entry[LabelColumn.ROW_INDEX]
            observe_inputs(state.context, row)
        if slot >= 0 and has_outputs:
            _transfer_cache(state, slot, is_delayed)
        elif is_delayed:
            clear_temporal_features(state.context, row)
        if weight:
            targets = entry[LabelColumn.FIRST_LABEL :]
            delay = max(state.last_row_index[0] - int(entry[LabelColumn.ROW_INDEX]), 0)
            class_index = min(int(targets[0]), output_count) if is_classification else 0
            _update_row(state, row, Label(class_index, targets, weight), has_outputs, delay)
    return True


@entry_kernel
def update_scaler(table: np.ndarray, center: np.ndarray, inverse_scale: np.ndarray) -> None:
    state = view_layer(table)
    set_scaler(state.context, center, inverse_scale)
    if state.is_enabled[NEIGHBOURS_INDEX]:
        neighbours.index_loaded_rows(state.experts.neighbours, state.context)


@entry_kernel
def predict_linear(
    table: np.ndarray, is_classification: bool, features: np.ndarray, sparse: np.ndarray, predictions: np.ndarray
) -> None:
    """Write the linear expert's outputs to `predictions` (rows × models × outputs)."""
    state = view_layer(table)
    outputs = state.outputs[:, : linear.MODEL_COUNT]
    for index in range(len(features)):
        unused = predictions[index, 0]
        row = Row(features[index], features[index], sparse[index], unused, unused, 0, is_classification, False)
        linear.predict_row(state.experts.linear, state.context, row, outputs)
        for output in range(len(outputs)):
            for model in range(linear.MODEL_COUNT):
                predictions[index, model, output] = outputs[output, model]
