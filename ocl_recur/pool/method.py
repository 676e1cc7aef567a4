"""The concept pool's loop over a block: score, predict, decide, switch, train."""

from typing import Any

import numpy as np

from ocl_recur.core.validation import check_choice
from ocl_recur.drift import unseen_classes
from ocl_recur.drift.controller import DriftController
from ocl_recur.drift.evidence import DriftEvidence, SwitchDecision
from ocl_recur.drift.input_density import InputLikelihoods
from ocl_recur.events import ConceptInfo, Forecast
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE, MAX_BLOCK_ENTRIES, BlockPredictions, Method, Setup
from ocl_recur.methods.parts.detectors import create_detector
from ocl_recur.methods.parts.kernel_ridge_router import KernelRidgeRouter
from ocl_recur.pool.explain.unlabelled_buffer import UnlabelledBuffer
from ocl_recur.pool.forgetting import FORGETTING_POLICIES
from ocl_recur.pool.mixture import CHALLENGER_ID
from ocl_recur.pool.predictor import MAX_UNSKETCHED_FEATURES, PoolPredictor, StateOutputs
from ocl_recur.pool.settings import PoolSettings
from ocl_recur.pool.switching import switch_concept
from ocl_recur.pool.trainer import PoolTrainer
from ocl_recur.preprocessing.sketch import hash_features
from ocl_recur.rows import UNLABELLED, Rows, joined

BLOCK_DOUBLING_THRESHOLDS = ((64, 200), (192, 1000))
"""Pairs of (rows since the last decision, rows seen by the active concept). Each pair exceeded doubles the block."""


class ConceptPoolMethod(Method, tag="pool-base"):
    """Score each block under every concept, and switch concepts as the drift controller decides.

    `options` are the fields of `PoolSettings`.
    """

    regresses = True
    caches = ("kernel_ridge_router", "last_prediction")
    kernel_ridge_router: KernelRidgeRouter | None
    pending_outputs: list[tuple]
    """The `StateOutputs` of the open block's entries, in parts. If any are missing, all are computed again."""
    pending_predictions: list[np.ndarray]
    """The predictions for the open block's latest entries, in parts."""
    last_prediction: tuple[tuple, StateOutputs] | None
    """The key and the state outputs of the last predicted row, until the next row is learned."""

    def __init__(self, setup: Setup, forgetting: str = "restore", detector: Any = None, **options: Any) -> None:
        super().__init__(setup)
        check_choice("forgetting", forgetting, FORGETTING_POLICIES)
        self.settings = PoolSettings.of(options, "the method pool")
        self.trainer = PoolTrainer(setup, self.settings, FORGETTING_POLICIES[forgetting](setup), self.rng, self.events)
        self.store = self.trainer.store
        self.controller = DriftController(
            self.store, self.settings, self.task.is_classification, detector and create_detector(detector)
        )
        self.predictor = PoolPredictor(setup, self.settings, self.store)
        self.max_block_entries = MAX_BLOCK_ENTRIES
        self.predicted_entry_count = 0
        """The number of entries of the open block that the predictor has learned."""
        self.reset_transient_state()

    def step(self, block: Rows) -> BlockPredictions:
        """Predict a complete block, apply any concept switch, and train on its labelled rows."""
        predictions = np.empty((len(block), 0))
        concept_ids = np.full(len(block), self.store.active_concept.id)
        decision, is_fully_labelled = None, all(block.labelled.tolist())
        # There is no prediction before the first label, but the inputs are already tested for a change.
        if self.outputs:
            self._learn_entries(block[self.predicted_entry_count :] if self.predicted_entry_count else block)
            predictions = np.concatenate([np.empty((0, self.outputs)), *self.pending_predictions])
        elif not block.labelled.any():
            self.resize_for_block(block)
        if self.feature_count:
            decision = self.controller.observe(self._build_evidence(block, is_fully_labelled))
        self.resize_for_block(block)
        labelled_rows = block if is_fully_labelled else block[block.labelled]
        self.predicted_entry_count, self.pending_outputs, self.pending_predictions = 0, [], []
        self.trainer.resize(self.feature_count, self.outputs)
        self.trainer.train_challenger(labelled_rows)
        if labelled_rows is not block:
            self.unlabelled_buffer.add(block)
        if decision:
            self._apply_decision(decision)
            concept_ids[decision.entry_index + 1 :] = self.store.active_concept.id
        if self.outputs:
            self.trainer.train(labelled_rows, decision, self.processed_row_count)
            self.predictor.update(block, labelled_rows, self.outputs, self.controller.has_distinct_inputs)
        self._prepare_next_block(has_labels=len(labelled_rows) > 0)
        return BlockPredictions(predictions, concept_ids)

    def learn(self, rows: Rows) -> None:
        super().learn(rows)
        if self.outputs and self.predicted_entry_count < self.pending_entry_count:
            self._learn_entries(self._get_unpredicted_entries())

    def predict_pending_rows(self, rows: Rows) -> BlockPredictions:
        """Predict `rows`, the last entries of the open block. The predictor learns them, but no network trains."""
        predictions = self._learn_entries(self._get_unpredicted_entries()) if self.outputs else self.predict(rows.X)
        return BlockPredictions(predictions[-len(rows) :], self._predict_concept_ids()[-len(rows) - 1 : -1])

    def predict(self, X: np.ndarray, sparse: np.ndarray | None = None) -> np.ndarray:
        return self.predict_entities(X, sparse, None)

    def predict_entities(self, X: np.ndarray, sparse: np.ndarray | None, entities: np.ndarray | None) -> np.ndarray:
        """Predict each row of `X` as its entity's next. The outputs for a single row are cached for `learn`."""
        if not (self.outputs and len(X)):
            return super().predict(X)
        X = self.match_feature_count(X)
        state_outputs = self._evaluate_states(X, includes_snapshot=len(X) == 1)
        self.last_prediction = (_get_row_key(X, sparse, entities), state_outputs) if len(X) == 1 else None
        return self.predictor.predict(X, sparse, entities, state_outputs)

    def predict_quantile_offsets(self, X: np.ndarray, entities: np.ndarray | None, levels: np.ndarray) -> np.ndarray:
        offsets = super().predict_quantile_offsets(X, entities, levels)
        if self.predictor.history is not None:
            self.predictor.history.replace_offsets(
                hash_features(self.match_feature_count(X)), entities, levels, offsets
            )
        return offsets

    def predict_any_concept(self, X: np.ndarray, sparse: np.ndarray | None = None) -> np.ndarray:
        """Predict rows that may belong to any concept, with a kernel ridge router that is fitted on demand."""
        if not self.outputs or not len(X):
            return self.predict(X)
        if self.kernel_ridge_router is None:
            self.kernel_ridge_router = KernelRidgeRouter(
                [concept.model.buffer for concept in self.store.concepts],
                self.store.concepts.index(self.store.active_concept),
                self.outputs * self.task.is_classification,
                self.feature_count,
                self.setup.date_columns,
            )
            has_experts = self.settings.experts is None or bool(self.settings.experts)
            self.kernel_ridge_router.predicts_classes = has_experts or not self.setup.has_fixed_width
        X = self.match_feature_count(X)
        states = [concept.model.state for concept in self.store.concepts]
        accuracies = np.array([concept.accuracy or 0.0 for concept in self.describe_concepts()])
        predictions = self.kernel_ridge_router.predict(
            X, self.trainer.forgetting_policy.predict(states, X, self.outputs), accuracies
        )
        return predictions if sparse is None else self.predictor.blend_linear_predictions(predictions, X, sparse)

    def predict_as_concept(self, X: np.ndarray, concept_id: int) -> np.ndarray:
        state = self.store[concept_id].model.state
        if not self.outputs or not len(X):
            return self.predict(X)
        return self.trainer.forgetting_policy.predict([state], self.match_feature_count(X), self.outputs)[:, 0]

    @property
    def concept(self) -> int:
        return int(self._predict_concept_ids()[-1])

    def identify_concept(self, X: np.ndarray) -> int | None:
        drift_inputs = self._prepare_drift_inputs(self.match_feature_count(X))
        if not self.controller.matches_any_concept(drift_inputs):
            return None
        concept_id = self.controller.identify_concept(drift_inputs)
        return self.concept if concept_id == self.store.active_concept.id else concept_id

    def describe_concepts(self) -> list[ConceptInfo]:
        return self.controller.describe_concepts()

    def forecast_next_concept(self) -> Forecast | None:
        return self.store.forecast_next_concept(self.controller.next_row_index)

    def reset_transient_state(self) -> None:
        self.class_masks: unseen_classes.ClassMasks | None = None
        self.kernel_ridge_router = self.last_prediction = None
        self.pending_outputs, self.pending_predictions = [], []
        self.unlabelled_buffer = UnlabelledBuffer(self.setup.buffer_capacity)
        self.predictor.train_router(self.outputs, self.controller.has_distinct_inputs)
        mixture = self.predictor.mixture
        self.predictor.set_mixture_weights(
            dict(zip(mixture.state_ids, mixture.weights, strict=True)), self.trainer.challenger is not None
        )

    def _evaluate_states(self, X: np.ndarray, includes_snapshot: bool = True) -> StateOutputs:
        """Predict `X` under all concepts, the challenger and, if `includes_snapshot`, the reference snapshot."""
        trainer = self.trainer
        # A concept that has never had a label predicts like the active one, so only the inputs separate them.
        states = [
            (concept.model if concept.model.buffer.seen_count else trainer.active_model).state
            for concept in self.store.concepts
        ]
        for state in trainer.challenger, trainer.get_reference_state() if includes_snapshot else None:
            if state is not None:
                states.append(state)
        predictions = (
            trainer.forgetting_policy.predict(states, X, self.outputs)
            if self.outputs
            else np.empty((len(X), len(states), 0))
        )
        needs_sketch = self.feature_count > MAX_UNSKETCHED_FEATURES and self.predictor.layer is not None
        if needs_sketch or self.controller.has_input_evidence:
            sketched_inputs, log_likelihoods = self.controller.compute_input_likelihoods(self._prepare_drift_inputs(X))
        else:
            sketched_inputs, log_likelihoods = None, np.zeros((len(X), len(self.store.concepts)))
        if self.class_masks is not None:
            active_index = self.store.concepts.index(self.store.active_concept)
            unseen_classes.copy_active_predictions(*self.class_masks, predictions, log_likelihoods, active_index)
        return StateOutputs(predictions, log_likelihoods, sketched_inputs)

    def _learn_entries(self, rows: Rows) -> np.ndarray:
        """Pass the open block's next entries to the predictor, and return its predictions from before their labels."""
        if not (row_count := len(rows.row)):
            return np.empty((0, self.outputs))
        X, last_prediction, self.last_prediction = self.match_feature_count(rows.X), self.last_prediction, None
        if last_prediction and row_count == 1 and last_prediction[0] == _get_row_key(X, rows.sparse, rows.entity):
            state_outputs = last_prediction[1]
        else:
            state_outputs = self._evaluate_states(X)
        self.pending_outputs.append(tuple(state_outputs))
        self.predicted_entry_count += row_count
        self.pending_predictions.append(predictions := self.predictor.learn(X, rows, state_outputs))
        return predictions

    def _get_block_outputs(self, X: np.ndarray) -> StateOutputs:
        """Return the state outputs of the whole open block, whose inputs are `X`."""
        if len(self.pending_outputs) == 1 and len(self.pending_outputs[0][0]) == len(X):
            return StateOutputs(*self.pending_outputs[0])
        if sum(len(part[0]) for part in self.pending_outputs) != len(X):
            return self._evaluate_states(X)
        predictions, log_likelihoods, sketches = zip(*self.pending_outputs, strict=True)
        sketched_inputs = None if sketches[0] is None else np.concatenate(sketches)
        return StateOutputs(np.concatenate(predictions), np.concatenate(log_likelihoods), sketched_inputs)

    def _predict_concept_ids(self) -> np.ndarray:
        """Return the predicted concept id before each entry of the open block, and after the last."""
        if not self.pending_block_parts or len(self.store.concepts) == 1:
            return np.full(self.pending_entry_count + 1, self.store.active_concept.id)
        return self.controller.predict_concept_ids(self._build_evidence(joined(self.pending_block_parts)))

    def _build_evidence(self, block: Rows, is_fully_labelled: bool = False) -> DriftEvidence:
        """Compute each state's errors on the open `block`, and return them as the drift controller's input."""
        X, concepts = self.match_feature_count(block.X), self.store.concepts
        predictions, log_likelihoods, sketched_inputs = self._get_block_outputs(X)
        drift_inputs = self._prepare_drift_inputs(X)
        if sketched_inputs is None:
            sketched_inputs = self.controller.sketch(drift_inputs)
        active_index = concepts.index(self.store.active_concept)
        state_count = predictions.shape[1]
        challenger_index = None if self.trainer.challenger is None else len(concepts)
        current_state_index = None
        # The change tests score the active concept by its snapshot, so swap the two columns.
        if self.outputs and state_count > len(self.predictor.mixture.state_ids):
            order = list(range(state_count))
            order[active_index], order[-1] = order[-1], active_index
            predictions = predictions.take(order, axis=1)
            current_state_index = None if challenger_index is None else state_count - 1
            if self.class_masks is not None:
                log_likelihoods = log_likelihoods.copy()
                unseen_classes.copy_active_predictions(*self.class_masks, predictions, log_likelihoods, active_index)
        if not self.outputs:
            weighted_errors, distances = np.full((2, *predictions.shape[:2]), np.nan)
        elif is_fully_labelled or (is_labelled := block.labelled).all():
            weighted_errors, distances = self.task.compute_errors(predictions, block.y)
        else:
            weighted_errors, distances = np.full((2, *predictions.shape[:2]), np.nan)
            if is_labelled.any():
                weighted_errors[is_labelled], distances[is_labelled] = self.task.compute_errors(
                    predictions[is_labelled], block.y[is_labelled]
                )
        if self.task.is_classification and self.outputs:
            class_indices, predicted_classes = block.y, predictions[:, active_index].argmax(axis=1)
        else:
            class_indices, predicted_classes = np.full(len(block), UNLABELLED), None
        return DriftEvidence(
            block.row,
            drift_inputs,
            class_indices,
            weighted_errors,
            distances,
            InputLikelihoods(sketched_inputs, log_likelihoods),
            predicted_classes,
            challenger_index,
            current_state_index,
        )

    def _apply_decision(self, decision: SwitchDecision) -> None:
        parent_id = CHALLENGER_ID if self.trainer.starts_from_challenger(decision) else self.store.active_concept.id
        switch_concept(decision, self.controller, self.trainer, self.unlabelled_buffer)
        self.predictor.on_decision(decision, parent_id)

    def _prepare_next_block(self, has_labels: bool) -> None:
        """Add a new challenger to the mixture, refresh the class masks, and choose the next block size."""
        if self.trainer.challenger is not None and CHALLENGER_ID not in self.predictor.mixture.state_ids:
            self.predictor.set_mixture_weights(
                {self.store.active_concept.id: 1.0, CHALLENGER_ID: 1.0}, has_challenger=True
            )
        self.class_masks = self.controller.compute_class_masks()
        self.kernel_ridge_router = self.last_prediction = None
        rows_since_decision = self.controller.rows_since_decision
        # A block without labels trains nothing, so a larger one would save little and delay the next decision.
        seen_count = self.trainer.active_model.buffer.seen_count if has_labels else 0
        doubling_count = sum(
            rows_since_decision > min_rows and seen_count > min_seen_count
            for min_rows, min_seen_count in BLOCK_DOUBLING_THRESHOLDS
        )
        self.block_size = min(DEFAULT_BLOCK_SIZE * 2**doubling_count, self.trainer.max_block_rows)
        self.max_block_entries = MAX_BLOCK_ENTRIES if has_labels else min(self.block_size, MAX_BLOCK_ENTRIES)

    def _get_unpredicted_entries(self) -> Rows:
        """Return the entries of the open block that the predictor has not learned yet. There must be one."""
        entry_count, last_part = self.pending_entry_count - self.predicted_entry_count, self.pending_block_parts[-1]
        return last_part if entry_count == len(last_part.row) else joined(self.pending_block_parts)[-entry_count:]

    def _prepare_drift_inputs(self, X: np.ndarray) -> np.ndarray:
        """Return `X` as a 2-D float array for the drift controller, with NaN in the excluded columns."""
        if not self.settings.signatures:
            return np.zeros((len(X), 1))
        if self.setup.has_fixed_width:
            return X.reshape(len(X), -1).astype(float)
        if self.setup.drift_excluded_columns:
            X = X.copy()
            X[:, [column for column in self.setup.drift_excluded_columns if column < X.shape[1]]] = np.nan
        return X


def _get_row_key(X: np.ndarray, sparse: np.ndarray | None, entities: np.ndarray | None) -> tuple:
    """Return a value that is equal for two rows only if their encoded inputs and entities are."""
    return X.dtype, X.tobytes(), None if sparse is None else sparse.tobytes(), 0 if entities is None else entities[0]
