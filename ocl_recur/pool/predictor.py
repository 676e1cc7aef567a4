"""The pool's prediction for each row: a mixture of the states, corrected by the experts."""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ocl_recur.concepts.store import ConceptStore
from ocl_recur.core.jit import as_kernel_array
from ocl_recur.core.validation import check_choice
from ocl_recur.drift.evidence import SwitchDecision
from ocl_recur.methods.base import Setup
from ocl_recur.pool.experts import trees
from ocl_recur.pool.experts.history import HistoryExpert
from ocl_recur.pool.experts.registry import ROW_EXPERTS
from ocl_recur.pool.label_table import EMPTY_LABEL_TABLE, LabelColumn, LabelTableBuilder, get_cache_slot_count
from ocl_recur.pool.layer import PredictionLayer
from ocl_recur.pool.mixture import CHALLENGER_ID, FixedShareFilter
from ocl_recur.pool.router import EMPTY_ROUTING, ConceptRouter
from ocl_recur.pool.row_state.layout import MAX_WINDOW_CAPACITY, WINDOW_GROUP_ROWS, Sizes
from ocl_recur.pool.settings import PoolSettings
from ocl_recur.pool.trainer import MAX_RECENT_ROWS
from ocl_recur.preprocessing import scaling
from ocl_recur.preprocessing.sketch import SKETCH_WIDTH, hash_features
from ocl_recur.rows import Rows, pad_columns
from ocl_recur.state import Stateful

HISTORY_EXPERT_NAME = "history"
EXPERT_NAMES = (*ROW_EXPERTS, HISTORY_EXPERT_NAME)
MAX_UNSKETCHED_FEATURES = 160  # with more, the experts that store or compare whole rows get their sketch
SKETCH_SCALER_STATE = (
    scaling.create_scaler_state(SKETCH_WIDTH)
    + (np.arange(len(scaling.create_scaler_state(0))) == scaling.INVERSE_SCALE)[:, None] / 4
)
ROUTER_WARMUP_ROWS = 2048  # an untrained router takes as many steps as it would in this many rows
LINEAR_BLEND_ERROR_SCALE = 0.1  # fraction of the mixture's error over which the linear expert's blend weight rises
EXPERT_RECOVERY_LABELS = 256  # labelled rows after a recurrence until the experts have adapted
EMPTY_EXTERNAL_OUTPUTS, EMPTY_SEQUENCE_INDICES = np.empty((0, 0, 0)), np.empty(0, np.int64)


class StateOutputs(NamedTuple):
    """The outputs of every state on rows that none of them has trained on."""

    predictions: np.ndarray
    """Rows × states × outputs. The states are the concepts, the challenger, and a snapshot of the active concept."""
    log_likelihoods: np.ndarray
    """Rows × concepts: the log-likelihood of the inputs, relative to the active concept."""
    sketched_inputs: np.ndarray | None
    """None if neither the likelihoods nor the experts needed the sketch."""


class PoolPredictor(Stateful, tag="predictor"):
    """Combine the states' predictions, the experts and the router into one prediction per row.

    It learns after every row, and so adapts within a block. No drift decision depends on it. Without experts it has no
    layer and no router, and predicts the mixture.

    `mixture` and the layer's arrays on `SEQUENCE_AXIS` describe one sequence of rows. The rest is shared.
    """

    caches = ("cached_row", "is_layer_prepared")

    def __init__(self, setup: Setup, settings: PoolSettings, store: ConceptStore) -> None:
        self.setup, self.settings, self.store = setup, settings, store
        expert_names = EXPERT_NAMES if settings.experts is None else settings.experts
        for name in expert_names:
            check_choice("each name in experts", name, EXPERT_NAMES)
        is_classification = setup.task.is_classification
        self.mixture = FixedShareFilter()
        self.layer: PredictionLayer | None = None
        if expert_names:
            sizes = Sizes(is_classification, window_capacity=_get_window_capacity(setup))
            self.layer = PredictionLayer(sizes, expert_names, int(np.random.default_rng(setup.seed).integers(2**32)))
        self.scaler_state = scaling.create_scaler_state(0)
        self.next_row_index = 0
        self.reset_transient_state()

    def reset_transient_state(self) -> None:
        is_classification, settings = self.setup.task.is_classification, self.settings
        if "history" not in vars(self):
            has_history = not is_classification and self.layer and HISTORY_EXPERT_NAME in self.layer.expert_names
            self.history: HistoryExpert | None = HistoryExpert(self.setup) if has_history else None
        self.label_table_builder = LabelTableBuilder(self.next_row_index)
        self.router = ConceptRouter(self.store, is_classification, self.setup.seed)
        self.router.sync_with_store()
        self.uses_routing = False
        self.mixture_parameters = is_classification, float(settings.switch), float(settings.temper)
        self.cached_row: tuple[StateOutputs, np.ndarray] | None = None
        """The inputs and the result of the last `predict`, while the layer's scratch arrays describe that row."""
        self.is_layer_prepared = False

    def predict(
        self, X: np.ndarray, sparse: np.ndarray | None, entities: np.ndarray | None, state_outputs: StateOutputs
    ) -> np.ndarray:
        """Return the predictions for `X` (rows × outputs), each as the stream's next row. Change no stored state."""
        predictions = self._process(X, sparse, entities, state_outputs, EMPTY_LABEL_TABLE)
        self.cached_row = (state_outputs, predictions) if len(X) == 1 else None
        return predictions

    def learn(self, X: np.ndarray, rows: Rows, state_outputs: StateOutputs) -> np.ndarray:
        """Predict and then learn each entry of `rows`, whose inputs are `X`, and return the predictions.

        If `state_outputs` is the object that `predict` has just received for this row, it is not predicted again.
        """
        label_table = self.label_table_builder.build_table(rows, state_outputs.predictions.shape[2])
        cached_row, self.cached_row = self.cached_row, None
        if cached_row is None or cached_row[0] is not state_outputs:
            return self._process(X, rows.sparse, rows.entity, state_outputs, label_table)
        return self._process(X, rows.sparse, rows.entity, state_outputs, label_table, cached_row[1])

    def update(self, block: Rows, labelled_rows: Rows, output_count: int, has_distinct_inputs: bool) -> None:
        """Update the scaler, the concept's trees, the history expert and the router at the end of a block."""
        self.next_row_index = self.label_table_builder.next_row_index
        self.cached_row = None
        if self.layer is None:
            return
        X = as_kernel_array(hash_features(block.X))
        if X.shape[1] != self.scaler_state.shape[1]:
            self.scaler_state = scaling.resize_scaler_state(self.scaler_state, X.shape[1])
        scaling.update_scaler_state(self.scaler_state, X, False, np.inf)
        is_first_block = not self.layer.sizes.output_count
        self._prepare_layer(self.layer, output_count)
        if is_first_block and X.shape[1] <= MAX_UNSKETCHED_FEATURES:
            _learn_unpredicted_rows(self.layer, labelled_rows, output_count)
        if self.history is not None:
            self.history.train(block, labelled_rows, X)
        self.train_router(output_count, has_distinct_inputs, len(X))

    def on_decision(self, decision: SwitchDecision, parent_id: int) -> None:
        """Update the mixture weights and the router after a concept switch.

        A new concept starts with the mixture weight of the state `parent_id`, from which its model was copied.
        """
        weights_by_id = dict(zip(self.mixture.state_ids, self.mixture.weights.tolist(), strict=True))
        store = self.store
        state_ids = [*(concept.id for concept in store.concepts), *{CHALLENGER_ID} & weights_by_id.keys()]
        self.mixture.restart(
            {state_id: weights_by_id.get(state_id, weights_by_id[parent_id]) for state_id in state_ids},
            store.visit_start_row,
        )
        if self.settings.forecast and (
            forecast := store.forecast_next_concept(self.label_table_builder.next_row_index)
        ):
            visit_rows, scale = store.transitions.estimate_visit_length(store.active_concept.id)
            self.mixture.set_forecast(forecast.concept, forecast.probability, store.visit_start_row + visit_rows, scale)
        self.router.sync_with_store()
        self.cached_row, self.is_layer_prepared = None, False
        # The cached predictions of pending rows belong to another concept, so they must not be trained on.
        if decision.change.has_label_conflict:
            self.label_table_builder.clear_cache_slots()
            if self.layer is not None:
                is_recurrence = decision.is_valid_visit and decision.change.target_id is not None
                self.layer.state.recovery_label_counts[0] = EXPERT_RECOVERY_LABELS * is_recurrence

    def reset_recent_state(self, has_challenger: bool, concept_deleted: bool) -> None:
        """Give the active concept all mixture weight, and clear the experts' state from the recent rows."""
        if self.layer is not None:
            self.layer.reset_recent_state(concept_deleted)
            self.layer.reset_to_mixture()
        if self.history is not None and concept_deleted:
            self.history = HistoryExpert(self.setup)
        # The scaler holds each column's extreme values, which may come from the deleted rows.
        if concept_deleted:
            self.scaler_state = scaling.create_scaler_state(self.scaler_state.shape[1])
        self.reset_transient_state()
        self.set_mixture_weights({self.store.active_concept.id: 1.0}, has_challenger)
        if self.layer is not None:
            self._prepare_layer(self.layer, self.layer.sizes.output_count)

    def copy_state(self) -> "PoolPredictor":
        """Return an independent copy that shares only the setup, the settings and the store. It can be saved."""
        return deepcopy(self, {id(shared): shared for shared in (self.setup, self.settings, self.store)})

    def restore_state(self, snapshot: "PoolPredictor", has_challenger: bool) -> None:
        """Continue from a copy of `snapshot`, a result of `copy_state`, at the current stream position.

        Concepts, features and classes may have changed since. No block may be open.
        """
        next_row_index, feature_count = self.next_row_index, self.scaler_state.shape[1]
        vars(self).update(vars(snapshot.copy_state()))
        self.next_row_index, self.label_table_builder = next_row_index, LabelTableBuilder(next_row_index)
        self.scaler_state = scaling.resize_scaler_state(self.scaler_state, feature_count)
        self.router.sync_with_store()
        weights_by_id = dict(zip(self.mixture.state_ids, self.mixture.weights.tolist(), strict=True))
        self.set_mixture_weights(weights_by_id, has_challenger)

    def train_router(self, output_count: int, has_distinct_inputs: bool, row_count: int = ROUTER_WARMUP_ROWS) -> None:
        """Train the router for `row_count` rows' worth of steps, if the concepts have distinct inputs.

        The default is enough for a new router to fit the replay buffers at once.
        """
        self.uses_routing = has_distinct_inputs and self.settings.routing and self.layer is not None
        if self.uses_routing:
            self.router.train(self.scaler_state.shape[1], output_count, row_count)

    def blend_linear_predictions(self, predictions: np.ndarray, X: np.ndarray, sparse: np.ndarray) -> np.ndarray:
        """Blend the linear expert into `predictions`, with a weight that rises with its advantage in recent error.

        The replay buffers do not store sparse features, so only this expert knows rare words and categories.
        """
        if self.layer is None or "linear" not in self.layer.expert_names:
            return predictions
        self._prepare_layer(self.layer, predictions.shape[1])
        self.cached_row = None
        *linear_errors, mixture_error = self.layer.state.experts.linear.mean_errors.tolist()
        if not mixture_error:
            return predictions
        linear_outputs = self.layer.predict_linear(as_kernel_array(hash_features(X)), as_kernel_array(sparse))
        linear_weight = expit((mixture_error - min(linear_errors)) / (LINEAR_BLEND_ERROR_SCALE * mixture_error))
        return predictions + linear_weight * (linear_outputs[:, np.argmin(linear_errors)] - predictions)

    def set_mixture_weights(self, weights_by_id: dict[int, float], has_challenger: bool) -> None:
        """Restart the mixture with `weights_by_id`. Every other state gets a negligible weight."""
        state_ids = [*(concept.id for concept in self.store.concepts), *[CHALLENGER_ID] * has_challenger]
        self.mixture.restart(
            {state_id: weights_by_id.get(state_id, 0.0) + 1e-300 for state_id in state_ids}, self.store.visit_start_row
        )
        self.cached_row = None

    def _process(
        self,
        X: np.ndarray,
        sparse: np.ndarray | None,
        entities: np.ndarray | None,
        state_outputs: StateOutputs,
        label_table: np.ndarray,
        cached_predictions: np.ndarray | None = None,
    ) -> np.ndarray:
        """Predict `X`, and learn the rows that `label_table` describes. See `row_path.process_block`."""
        state_predictions, log_likelihoods, sketched_inputs = state_outputs
        active_index = self.mixture.state_ids.index(self.store.active_concept.id)
        mixture, mixture_weights = self.mixture.predict_and_update(
            state_predictions, log_likelihoods, label_table, active_index, self.mixture_parameters
        )
        if not self.settings.mixing:
            mixture, mixture_weights[:] = state_predictions[:, active_index].copy(), 0
            mixture_weights[:, active_index] = 1
        if self.layer is None:
            return mixture
        X, routing = as_kernel_array(hash_features(X)), EMPTY_ROUTING
        if self.uses_routing and cached_predictions is None:
            routing = self.router.route_rows(X, state_predictions, mixture_weights, active_index)
        layer_input = X, sketched_inputs, sparse, mixture, mixture_weights, routing, EMPTY_SEQUENCE_INDICES
        return self._apply_layer(self.layer, layer_input, entities, label_table, cached_predictions)

    def _apply_layer(
        self,
        layer: PredictionLayer,
        layer_input: tuple,
        entities: np.ndarray | None,
        label_table: np.ndarray,
        cached_predictions: np.ndarray | None,
    ) -> np.ndarray:
        """Return the mixture as the experts correct it. See `row_path.Block` for the parts of `layer_input`."""
        X, sketched_inputs, sparse, mixture, mixture_weights, routing, sequence_indices = layer_input
        if not self.is_layer_prepared:
            self._prepare_layer(layer, mixture.shape[1])
        reduced_features = X if X.shape[1] <= MAX_UNSKETCHED_FEATURES else pad_columns(sketched_inputs, SKETCH_WIDTH)
        sparse = np.empty((len(X), 0)) if sparse is None else as_kernel_array(sparse)
        history, is_cached, external_outputs = self.history, cached_predictions is not None, EMPTY_EXTERNAL_OUTPUTS
        if history is not None:
            forecasts = history.forecast(X, entities, label_table, is_cached)
            external_outputs = history.get_combiner_inputs(forecasts, mixture.shape)
        block = X, reduced_features, sparse, mixture, mixture_weights, external_outputs, routing, sequence_indices
        predictions = layer.process(block, label_table, is_cached)
        if cached_predictions is not None:
            predictions = cached_predictions
        elif history is not None:
            history.blend_with_pool(forecasts, predictions, mixture)
        if history is not None and len(label_table):
            history.record_predictions(label_table, predictions, mixture)
        return predictions

    def _prepare_layer(self, layer: PredictionLayer, output_count: int) -> None:
        """Resize `layer`, write the pool's scaler and concepts to it, and refit its trees. This is idempotent."""
        feature_count, sizes = self.scaler_state.shape[1], layer.sizes
        concept_ids, active_id = [concept.id for concept in self.store.concepts], self.store.active_concept.id
        reduced_scaler_state = self.scaler_state if feature_count <= MAX_UNSKETCHED_FEATURES else SKETCH_SCALER_STATE
        is_resized = (feature_count, output_count) != (sizes.feature_count, sizes.output_count)
        if is_resized or len(concept_ids) > sizes.concept_count:
            if 0 < sizes.feature_count <= MAX_UNSKETCHED_FEATURES < feature_count:
                layer.reset_recent_state(concept_deleted=False)  # the stored rows are not sketched
            layer.resize(
                output_count=output_count,
                feature_count=feature_count,
                reduced_feature_count=reduced_scaler_state.shape[1],
                concept_count=max(len(concept_ids), sizes.concept_count),
                cache_slot_count=sizes.cache_slot_count and get_cache_slot_count(output_count),
            )
        pool = layer.state.context.pool
        pool.feature_means[:] = self.scaler_state[scaling.MEAN]
        pool.feature_scales[:] = self.scaler_state[scaling.SCALE]
        if self.setup.indicator_columns and (is_resized or not self.is_layer_prepared):
            pool.is_indicator[[column for column in self.setup.indicator_columns if column < feature_count]] = True
        pool.concept_ids[: len(concept_ids) + 1] = [*concept_ids, active_id]
        pool.concept_salts[0] = (active_id + 1) * (len(concept_ids) > 1)
        layer.set_scaler(reduced_scaler_state[scaling.CENTER], reduced_scaler_state[scaling.INVERSE_SCALE])
        self._refit_trees(layer)
        self.is_layer_prepared = True

    def _refit_trees(self, layer: PredictionLayer) -> None:
        """Fit the active concept's trees on its replay buffer, if that has grown enough."""
        concept, state = self.store.active_concept, layer.state.experts.trees
        buffer = concept.model.buffer
        if "trees" in layer.expert_names and buffer and trees.is_refit_due(state, concept.id, buffer.seen_count):
            rows, stored_ids = buffer.get_rows(), [stored.id for stored in self.store.concepts]
            trees.fit_concept(state, concept.id, stored_ids, buffer.seen_count, hash_features(rows.X), rows.y)


def _get_window_capacity(setup: Setup) -> int:
    """Return the rows that the experts store: under a budget, only those of the trainer's recent buffer."""
    if setup.budget is None:
        return MAX_WINDOW_CAPACITY
    return max(min(MAX_RECENT_ROWS, setup.buffer_capacity) // WINDOW_GROUP_ROWS, 1) * WINDOW_GROUP_ROWS


def _learn_unpredicted_rows(layer: PredictionLayer, rows: Rows, output_count: int) -> None:
    """Pass the stream's first labelled rows, which precede every prediction, to the experts as delayed labels."""
    X, y = as_kernel_array(hash_features(rows.X)), rows.y.reshape(len(rows), -1).astype(float)
    label_table = np.column_stack([np.zeros((len(y), LabelColumn.FIRST_LABEL)), y])
    label_table[:, [LabelColumn.SAMPLE_WEIGHT, LabelColumn.CACHE_SLOT]] = 1, -1
    mixture = np.full((len(y), output_count), 1 / output_count) if layer.sizes.is_classification else y
    block = X, X, np.empty((len(X), 0)), mixture, np.ones((len(X), 1)), EMPTY_EXTERNAL_OUTPUTS, EMPTY_ROUTING
    layer.process((*block, EMPTY_SEQUENCE_INDICES), label_table)
