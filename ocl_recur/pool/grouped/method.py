"""The loop of the pool with `group_by`: predict each row as its entity's next, switch entities, and train."""

from types import SimpleNamespace
from typing import NoReturn

import numpy as np

from ocl_recur.concepts.budget import WINDOW_BUDGET_DIVISOR
from ocl_recur.events import ConceptInfo
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE, MAX_BLOCK_ENTRIES, BlockPredictions, Method, Setup
from ocl_recur.pool.grouped.challengers import ChallengerSet
from ocl_recur.pool.grouped.filters import NEW_SEQUENCE
from ocl_recur.pool.grouped.predictor import GroupedPredictor
from ocl_recur.pool.grouped.tracker import GroupedTracker, get_min_window_rows
from ocl_recur.pool.label_table import EMPTY_LABEL_TABLE
from ocl_recur.pool.settings import PoolSettings
from ocl_recur.preprocessing.sketch import hash_features
from ocl_recur.rows import Rows

OPTION_NAMES = ("experts", "switch", "young", "steps", "fewest_steps", "most_steps", "network", "sharing")
"""The pool's options that apply."""
BLOCK_GROWTH_LABELS = 256  # the block grows by `DEFAULT_BLOCK_SIZE` after every so many labels
ACCURACY_ROWS = 500  # the memory of a concept's accuracy


class GroupedPool(Method, tag="grouped-pool"):
    """One pool of concepts for many entities, each of which has its own active concept.

    The estimator selects it in place of the ordinary pool when `group_by` is set.
    """

    regresses = True
    caches = ("last_prediction",)
    last_prediction: tuple[tuple, np.ndarray, np.ndarray] | None
    """The key, the concepts' predictions and the result for the last predicted row, until a row is learned."""

    def __init__(self, setup: Setup, settings: PoolSettings) -> None:
        super().__init__(setup)
        self.settings = settings
        self.tracker = GroupedTracker(setup, self.settings, self.rng, self.events)
        self.store, self.challengers = self.tracker.store, ChallengerSet(self.tracker)
        self.predictor = GroupedPredictor(setup, self.settings, self.store, self.tracker.filters)
        self.pending_results: list[tuple[np.ndarray, np.ndarray]] = []
        """The predictions and the predicted concept indices of the open block's first entries, in parts."""
        self.predicted_entry_count = 0
        self.last_sequence = NEW_SEQUENCE
        self.last_prediction = None

    @property
    def concept(self) -> int:
        """The id of the predicted concept of the latest row's entity."""
        return int(self._predict_concept_ids(np.array([self.last_sequence]))[0])

    def predict_entity_concepts(self, entities: np.ndarray) -> np.ndarray:
        return self._predict_concept_ids(self.tracker.filters.find_sequences(entities))

    def step(self, block: Rows) -> BlockPredictions:
        """Predict a complete block, switch the entities whose concept has changed, and train."""
        tracker, is_first_block = self.tracker, not self.outputs
        results = BlockPredictions(np.empty((len(block), 0)), np.zeros(len(block), int))
        if not is_first_block:
            self._learn_entries(block[self.predicted_entry_count :] if self.predicted_entry_count else block)
            predictions, indices = map(np.concatenate, zip(*self.pending_results, strict=True))
            results = BlockPredictions(predictions, self._get_concept_ids()[indices])
            self._update_accuracies(block, predictions, indices)
        self.pending_results, self.predicted_entry_count, self.last_prediction = [], 0, None
        resized_block = self.resize_for_block(block)
        if not self.outputs:
            return results
        is_labelled = block.labelled
        labelled_rows = resized_block if is_labelled.all() else resized_block[is_labelled]
        tracker.last_row_index = max(tracker.last_row_index, int(block.row.max()))
        if is_first_block:
            concept = self.store.concepts[0]
            concept.model.state, concept.row_count = self.learner.create_state(self.rng), len(labelled_rows)
            tracker.train_model(concept.model, labelled_rows, DEFAULT_BLOCK_SIZE)
        else:
            tracker.window.pad_features(self.feature_count)
            self._update_concepts(tracker.add_rows(labelled_rows))
        self.predictor.finish_block(block, labelled_rows, self.outputs)
        return results

    def learn(self, rows: Rows) -> None:
        super().learn(rows)
        if self.outputs and self.predicted_entry_count < self.pending_entry_count:
            self._learn_entries(self.pending_block_parts[-1])

    def predict_pending_rows(self, rows: Rows) -> BlockPredictions:
        if not self.outputs:
            return super().predict_pending_rows(rows)
        self._learn_entries(rows)
        predictions, indices = self.pending_results[-1]
        return BlockPredictions(predictions, self._get_concept_ids()[indices])

    def predict(self, X: np.ndarray, sparse: np.ndarray | None = None) -> np.ndarray:
        """Predict each row as the first of a new entity."""
        return self.predict_entities(X, sparse, np.full(len(X), -1))

    def predict_entities(self, X: np.ndarray, sparse: np.ndarray | None, entities: np.ndarray | None) -> np.ndarray:
        if not (self.outputs and len(X)):
            return super().predict(X)
        X, entities = self.match_feature_count(X), np.zeros(len(X), int) if entities is None else entities
        sequences = self.tracker.filters.find_sequences(entities)
        concept_predictions = self._predict_concepts(X)
        mixture, weights, _ = self._run_filters(sequences, concept_predictions, EMPTY_LABEL_TABLE)
        predictions = self.predictor.correct_mixture(
            X, sparse, entities, sequences, mixture, weights, EMPTY_LABEL_TABLE
        )
        self.last_prediction = None
        if len(X) == 1:
            self.last_prediction = _get_row_key(X, sparse, sequences), concept_predictions, predictions.copy()
        return predictions

    def predict_quantile_offsets(self, X: np.ndarray, entities: np.ndarray | None, levels: np.ndarray) -> np.ndarray:
        offsets = super().predict_quantile_offsets(X, entities, levels)
        if (history := self.predictor.history) is not None:
            history.replace_offsets(hash_features(self.match_feature_count(X)), entities, levels, offsets)
        return offsets

    def predict_as_concept(self, X: np.ndarray, concept_id: int) -> np.ndarray:
        state = self.store[concept_id].model.state
        if not (self.outputs and len(X)):
            return self.predict(X)
        return self.learner.predict([state], self.match_feature_count(X))[:, 0]

    def describe_concepts(self) -> list[ConceptInfo]:
        """Return each concept's labelled rows, and its visits by all entities."""
        return [
            ConceptInfo(
                *(concept.id, concept.row_count, concept.visit_count, concept.last_active_row),
                concept.accuracy if concept.tested_count else None,
            )
            for concept in self.store.concepts
        ]

    def remember(self, concept: int | str) -> NoReturn:
        raise ValueError("remember, recall and drop need a single active concept, so group_by must be None")

    recall = drop = remember

    def _update_concepts(self, sequences: np.ndarray) -> None:
        """Make the decisions of a block whose labelled rows belong to `sequences`, train, and size the next block."""
        tracker, event_count = self.tracker, len(self.events)
        for sequence in tracker.switch_entities(sequences):
            self.challengers.discard_challenger(sequence)
        self.challengers.update(sequences)
        tracker.train_concepts()
        if len(self.events) > event_count:
            tracker.evict_abandoned_concepts()
        tracker.remove_concepts()
        growth = 1 + min(tracker.window.seen_count // BLOCK_GROWTH_LABELS, max(len(sequences), 1))
        self.block_size = min(DEFAULT_BLOCK_SIZE * growth, MAX_BLOCK_ENTRIES)

    def _learn_entries(self, rows: Rows) -> None:
        """Pass the open block's next entries to the filters and the experts, and store their predictions."""
        if not len(rows):
            return
        X, last_prediction, self.last_prediction = self.match_feature_count(rows.X), self.last_prediction, None
        sequences = self._add_entities(entities := np.zeros(len(X), int) if rows.entity is None else rows.entity)
        if last_prediction and (len(X) > 1 or last_prediction[0] != _get_row_key(X, rows.sparse, sequences)):
            last_prediction = None
        concept_predictions = last_prediction[1] if last_prediction else self._predict_concepts(X)
        label_table = self.predictor.label_table_builder.build_table(rows, self.outputs)
        mixture, weights, indices = self._run_filters(sequences, concept_predictions, label_table)
        predictions = self.predictor.correct_mixture(
            X, rows.sparse, entities, sequences, mixture, weights, label_table, last_prediction and last_prediction[2]
        )
        self.pending_results.append((predictions, indices))
        self.predicted_entry_count, self.last_sequence = self.predicted_entry_count + len(X), int(sequences[-1])

    def _add_entities(self, entities: np.ndarray) -> np.ndarray:
        """Return the sequence of each entity, after creating those that are new."""
        sequences = self.tracker.filters.find_sequences(entities)
        for index in () if sequences.all() else np.flatnonzero(sequences == NEW_SEQUENCE).tolist():
            sequences[index], is_reused = self.tracker.filters.add_entity(int(entities[index]))
            if is_reused:
                self.predictor.reset_sequence(int(sequences[index]))
                self.challengers.discard_challenger(int(sequences[index]))
        return sequences

    def _predict_concepts(self, X: np.ndarray) -> np.ndarray:
        return self.learner.predict([concept.model.state for concept in self.store.concepts], X)

    def _run_filters(self, sequences: np.ndarray, concept_predictions: np.ndarray, label_table: np.ndarray) -> tuple:
        parameters = self.task.is_classification, float(self.settings.switch)
        return self.tracker.filters.predict_and_update(
            sequences, np.ascontiguousarray(concept_predictions), label_table, self.tracker.window, parameters
        )

    def _predict_concept_ids(self, sequences: np.ndarray) -> np.ndarray:
        no_predictions = np.empty((len(sequences), len(self.store.concepts), 0))
        return self._get_concept_ids()[self._run_filters(sequences, no_predictions, EMPTY_LABEL_TABLE)[2]]

    def _get_concept_ids(self) -> np.ndarray:
        return np.array([concept.id for concept in self.store.concepts])

    def _update_accuracies(self, block: Rows, predictions: np.ndarray, indices: np.ndarray) -> None:
        if not self.task.is_classification:
            return
        is_labelled = block.labelled
        counts = np.bincount(indices, is_labelled).tolist()
        error_counts = np.bincount(indices, is_labelled & (predictions.argmax(axis=1) != block.y)).tolist()
        for concept, count, error_count in zip(self.store.concepts, counts, error_counts, strict=False):
            if count:
                concept.tested_count += int(count)
                memory = max(min(concept.tested_count, ACCURACY_ROWS), count)
                concept.mean_error += (error_count - count * concept.mean_error) / memory


def check_grouped_arguments(arguments: SimpleNamespace) -> None:
    """Raise `ValueError` for an estimator argument that the ordinary pool accepts, but `GroupedPool` cannot follow."""
    if names := [name for name in arguments.options or () if name not in OPTION_NAMES]:
        raise ValueError(f"with group_by, the valid options are {', '.join(OPTION_NAMES)}; got {names[0]!r}")
    if arguments.detector is not None:
        raise ValueError(f"with group_by, detector must be None; got {arguments.detector!r}")
    if arguments.forgetting != "restore":
        raise ValueError(f"with group_by, forgetting must be 'restore'; got {arguments.forgetting!r}")
    min_budget = WINDOW_BUDGET_DIVISOR * get_min_window_rows(arguments.batch_size)
    if arguments.budget is not None and arguments.budget < min_budget:
        raise ValueError(f"with group_by, budget must be at least {min_budget}; got {arguments.budget}")


def _get_row_key(X: np.ndarray, sparse: np.ndarray | None, sequences: np.ndarray) -> tuple:
    return X.dtype, X.tobytes(), None if sparse is None else sparse.tobytes(), sequences.tobytes()
