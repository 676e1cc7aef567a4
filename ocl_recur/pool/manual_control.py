"""The concept pool with its manual operations: `remember`, `recall` and `drop`."""

from copy import deepcopy
from datetime import datetime
from typing import Any

import numpy as np

from ocl_recur.events import Event
from ocl_recur.methods.base import BlockPredictions
from ocl_recur.pool.concept_names import check_name_capacity, has_other_names
from ocl_recur.pool.explain.explainer import get_recent_rows
from ocl_recur.pool.method import ConceptPoolMethod
from ocl_recur.pool.prediction_snapshot import PredictionSnapshot
from ocl_recur.pool.trainer import ConceptModel
from ocl_recur.rows import Rows, joined


class ManualControlPool(ConceptPoolMethod, tag="pool"):
    """A concept pool that stores named snapshots, so that an undetected change can still be undone."""

    last_action_timestamp: tuple[int, datetime | None] = -1, None
    """The row index and date of the last manual operation, cached because it may have discarded that row."""

    recalled_name: str | None = None
    """The name that `recall` has restored, until the next row or manual operation."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.prediction_snapshots: dict[str, PredictionSnapshot] = {}
        self.masked_classes: list[int] = []
        """The classes that are newer than a recalled snapshot. Each has probability 0 until it is trained on again."""

    def step(self, block: Rows) -> BlockPredictions:
        active_concept, result = self.store.active_concept, super().step(block)
        if self.masked_classes:
            is_same_concept = active_concept is self.store.active_concept
            self.masked_classes = [index for index in self.masked_classes if is_same_concept and index not in block.y]
        return result

    def predict_entities(self, X: np.ndarray, sparse: np.ndarray | None, entities: np.ndarray | None) -> np.ndarray:
        return self._mask_classes(super().predict_entities(X, sparse, entities))

    def predict_any_concept(self, X: np.ndarray, sparse: np.ndarray | None = None) -> np.ndarray:
        return self._mask_classes(super().predict_any_concept(X, sparse))

    def remember(self, name: str) -> int:
        """Store the current predictions' state under `name`, and return the id of the active concept.

        That concept is then exempt from merging and eviction.
        """
        check_name_capacity(self.store, name, self.concept, bool(self.outputs))
        # Training on the open block would change the predictions, so it is flushed only to apply a concept switch.
        if self.concept != self.store.active_concept.id:
            self._flush_open_block()
        self.controller.commit_recent_losses()
        for concept in self.store.concepts:
            concept.named_snapshots.pop(name, None)
        active_concept = self.store.active_concept
        snapshot = ConceptModel(self.learner.copy(active_concept.model.state), deepcopy(active_concept.model.buffer))
        active_concept.named_snapshots[name] = snapshot, deepcopy(active_concept.profile.input_statistics)
        self.prediction_snapshots[name] = PredictionSnapshot(self, self.masked_classes)
        row_index = max(
            [self.controller.next_row_index - 1, *(int(rows.row.max()) for rows in self.pending_block_parts)]
        )
        self.events.append(Event("remember", row_index, active_concept.id, evidence={"name": name}))
        self._set_event_dates(row_index)
        return active_concept.id

    def recall(self, concept: int | str) -> None:
        """Activate a concept at once: an id selects its current stored state, and a name its snapshot."""
        target = self.store[concept]
        if not self.feature_count:
            return
        # A placeholder name prevents the open block from merging or evicting the target.
        target.named_snapshots[""] = target.named_snapshots.get("")
        self._flush_open_block()
        target.named_snapshots = {name: entry for name, entry in target.named_snapshots.items() if entry}
        next_row_index = self.controller.next_row_index
        if target is self.store.active_concept:
            self.events.append(
                Event("recall", next_row_index - 1, target.id, target.id, next_row_index, {"asked": concept})
            )
        else:
            self._apply_decision(self.controller.force_decision("recall", target.id, {"asked": concept}))
        if isinstance(concept, str):
            self._restore_snapshot(concept)
        else:
            self._reset_recent_state()

    def drop(self, concept: int | str) -> None:
        """Delete a concept with its rows. If it is active, an untrained concept replaces it.

        No name but `concept` is deleted: a concept that has another name remains, and its id raises `ValueError`.
        """
        dropped_concept = self.store[concept]
        recalled_name = self.recalled_name
        if has_other_names(dropped_concept, concept):
            self._flush_open_block()
            self.prediction_snapshots.pop(str(concept), None)
            del dropped_concept.named_snapshots[str(concept)]
            self.events.append(
                Event("unname", self.controller.next_row_index - 1, dropped_concept.id, evidence={"name": concept})
            )
            self._set_event_dates(self.controller.next_row_index - 1)
            return
        if not self.feature_count:
            self.pending_block_parts, self.pending_entry_count = [], 0
            return
        self._flush_open_block()
        event = Event("drop", self.controller.next_row_index - 1, dropped_concept.id)
        if dropped_concept is self.store.active_concept:
            self._apply_decision(self.controller.force_decision("drop", None, {}))
            self.trainer.active_model.state = self.learner.create_state(self.rng) if self.outputs else None
        elif dropped_concept in self.store.concepts:
            self.store.remove_concept(dropped_concept, event)
        else:  # flushing the open block has merged it
            self.events.append(event)
        self._delete_concept_rows(dropped_concept.id)
        self._reset_recent_state(concept_deleted=True)
        self.prediction_snapshots = {
            name: snapshot
            for name, snapshot in self.prediction_snapshots.items()
            if snapshot.next_concept_id <= dropped_concept.id
        }
        # The experts that `recall` has just restored may hold nothing of the dropped concept.
        if recalled_name in self.prediction_snapshots.keys() & self.store.active_concept.named_snapshots.keys():
            self._restore_snapshot(str(recalled_name))

    def _restore_snapshot(self, name: str) -> None:
        """Restore the state that was remembered as `name`, which belongs to the active concept."""
        concept = self.store.active_concept
        snapshot, input_statistics = concept.named_snapshots[name]
        concept.profile.input_statistics, buffer = deepcopy((input_statistics, snapshot.buffer))
        buffer.pad_features(self.feature_count)
        if snapshot.state is None:  # format 2 stored no weights under forgetting="rehearse"
            state = self.trainer.forgetting_policy.restore_state(None, concept.model.state, buffer, self.rng)
        else:
            state = self.learner.copy(snapshot.state)
        concept.model = ConceptModel(state, buffer)
        self._reset_recent_state()
        if (prediction_snapshot := self.prediction_snapshots.get(name)) is not None:
            prediction_snapshot.restore(self)
            self.masked_classes = sorted(set(range(self.outputs)).difference(prediction_snapshot.predicted_classes))
            self.recalled_name = name

    def _learn_entries(self, rows: Rows) -> np.ndarray:
        self.recalled_name = None
        return self._mask_classes(super()._learn_entries(rows))

    def _mask_classes(self, predictions: np.ndarray) -> np.ndarray:
        if not self.masked_classes:
            return predictions
        predictions = np.fmax(predictions, np.finfo(float).tiny)
        predictions[:, self.masked_classes] = 0
        return predictions / predictions.sum(axis=1, keepdims=True)

    def _flush_open_block(self) -> None:
        if self.pending_block_parts:
            self.flush_block()

    def _set_event_dates(self, row_index: int) -> None:
        """Set the date of every event at `row_index`, which is the last received row."""
        if row_index != self.last_action_timestamp[0]:
            batches = [*self.pending_block_parts, *get_recent_rows(self.trainer, self.unlabelled_buffer)]
            self.last_action_timestamp = row_index, self.setup.find_row_date(row_index, batches and [joined(batches)])
        for event in self.events:
            if event.row == row_index:
                event.date = self.last_action_timestamp[1]

    def _delete_concept_rows(self, concept_id: int) -> None:
        """Remove the rows of this concept's visits from all other buffers, including those of named snapshots."""
        for concept in self.store.concepts:
            for model in (concept.model, *(snapshot for snapshot, _ in concept.named_snapshots.values())):
                row_indices = model.buffer.get_rows().row
                model.buffer.remove_rows(self.store.get_concept_ids(row_indices) == concept_id)

    def _reset_recent_state(self, concept_deleted: bool = False) -> None:
        """Give the active state all mixture weight, and discard the recent rows, which are the previous concept's."""
        self._set_event_dates(self.controller.next_row_index - 1)
        self.masked_classes, self.recalled_name = [], None
        self.controller.reset_recent_state()
        self.trainer.reset_transient_state()
        self.predictor.reset_recent_state(self.trainer.challenger is not None, concept_deleted)
        self.reset_transient_state()
