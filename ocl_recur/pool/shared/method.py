"""The loop of the pool with a shared network: score a block, train on it, and test it for a change."""

from typing import Any, cast

import numpy as np

from ocl_recur.concepts.buffers import ReplayBuffer
from ocl_recur.events import ConceptInfo, Event, Forecast
from ocl_recur.learners import ExperienceReplay, NetworkLearner, TorchLearner
from ocl_recur.methods.base import BlockPredictions, Method, Setup
from ocl_recur.networks.base import ModelState
from ocl_recur.networks.torch.executor import MAX_FORWARD_BATCH_SIZE
from ocl_recur.networks.torch.labelling_heads import LabellingHeads
from ocl_recur.pool.concept_names import check_name_capacity, has_other_names
from ocl_recur.pool.shared.tracker import DELETED_HEAD, ConceptTracker
from ocl_recur.rows import UNLABELLED, Rows, joined


class SharedNetworkPool(Method, tag="shared-pool"):
    """One network and one replay buffer for all concepts, with a small head for each conflicting labelling.

    The estimator selects it in place of the ordinary pool when a convolutional module gets images.
    """

    caches = ("pending_logits",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.state: ModelState = None
        self.replay_buffer = setup.create_buffer()
        self.tracker = ConceptTracker(self.network.executor.input_shape[0], setup.max_concepts, self.events)
        self.store = self.tracker.store
        self.pending_logits: np.ndarray | None = None
        """The logits of the first entries of the open block."""

    @staticmethod
    def supports_learner(learner: Any) -> bool:
        """Return whether `learner` trains by `compute_loss`, and predicts with the module's outputs."""
        is_plain = all(
            getattr(type(learner), name, None) is getattr(NetworkLearner, name) for name in ("predict", "create_state")
        )
        return is_plain and isinstance(learner, TorchLearner) and learner.uses_compute_loss

    @property
    def network(self) -> Any:
        return self.learner.network  # type: ignore[attr-defined]

    @property
    def concept(self) -> int:
        return self.store.active_concept.id

    def step(self, block: Rows) -> BlockPredictions:
        """Predict a complete block, train on it, and apply any concept switch."""
        readout, concept_ids = self.tracker.readout, np.full(len(block), self.concept)
        predictions, logits, self.pending_logits = np.empty((len(block), 0)), None, None
        if self.state is not None and block.y.max() < self.outputs and len(block) <= MAX_FORWARD_BATCH_SIZE:
            # The steps are queued before the logits are awaited, so that the tests run while the device trains.
            wait_for_logits = self.network.start_scoring(self.state, block.X, is_recurring=True)
            self.train(block)
            predictions = readout.predict_sequence(logits := wait_for_logits(), block.y, is_complete=True)
        else:
            if self.state is not None:
                predictions = readout.predict_sequence(logits := self._score_rows(block.X), block.y, is_complete=True)
                logits = logits if block.y.max() < self.outputs else None
            self.resize_for_block(block)
            self.tracker.resize(self.outputs)
            self._sync_heads()
            self.train(block)
        event_count = len(self.events)
        self._sync_heads(created_head=self.tracker.update(block, logits, self.setup))
        if len(self.events) > event_count:
            self._sync_buffer()
        return BlockPredictions(predictions, concept_ids)

    def train(self, block: Rows) -> None:
        """Train on the labelled rows, each under the head of the labelling that held when it arrived."""
        heads = self.tracker.get_row_heads(block.row)
        if not (is_trainable := block.labelled & (heads != DELETED_HEAD)).any():
            return
        if self.state is None:
            self.state = self.learner.create_state(self.rng)
        self.learner.set_schedule_position(self.state, self.replay_buffer.seen_count)
        if (labelling_heads := self.state.labelling_heads) is None or self._mixes_labellings:
            return self._learn_rows(block if is_trainable.all() else block[is_trainable], self.replay_buffer)
        # Another loss sees a single labelling in each batch, and a module that gives that labelling's outputs.
        for head in np.unique(heads[is_trainable]).tolist():
            labelling_heads.active_index = head
            indices = np.flatnonzero(self.tracker.get_row_heads(self.replay_buffer.get_encoded_rows().row) == head)
            self._learn_rows(block[is_trainable & (heads == head)], _BufferSubset(self.replay_buffer, indices))
        return None

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        return self._predict_after_entries(self.pending_entry_count, self._score_rows(X), np.full(len(X), UNLABELLED))

    def predict_pending_rows(self, rows: Rows) -> BlockPredictions:
        if self.state is None:
            return super().predict_pending_rows(rows)
        predictions = self._predict_after_entries(
            self.pending_entry_count - len(rows), self._score_rows(rows.X), rows.y
        )
        return BlockPredictions(predictions, np.full(len(rows), self.concept))

    def predict_as_concept(self, X: np.ndarray, concept_id: int) -> np.ndarray:
        concept = self.store[concept_id]
        if self.state is None or not len(X):
            return self.predict(X)
        return self.tracker.readout.predict_as_concept(self._score_rows(X), concept)

    def predict_any_concept(self, X: np.ndarray, sparse: np.ndarray | None = None) -> np.ndarray:
        if self.state is None or not len(X):
            return self.predict(X)
        return self.tracker.readout.predict_any_concept(self._score_rows(X), X)

    def identify_concept(self, X: np.ndarray) -> int:
        return self.concept if self.state is None else self.tracker.readout.identify_concept(self._score_rows(X), X)

    def describe_concepts(self) -> list[ConceptInfo]:
        return [self.store.describe_concept(concept, self.tracker.next_row_index) for concept in self.store.concepts]

    def forecast_next_concept(self) -> Forecast | None:
        return self.store.forecast_next_concept(self.tracker.next_row_index)

    def export_module(self, concept_id: int, is_assigned: np.ndarray | None) -> Any:
        concept, learner = self.store[concept_id], cast(NetworkLearner, self.learner)
        log_prior = np.log(self.tracker.readout.get_class_prior(concept))
        return learner.export_module(self.state, is_assigned, log_prior=log_prior, head_index=concept.model.head)

    def remember(self, name: str) -> int:
        """Store a snapshot of the network under `name`, and protect the active concept. Return its id."""
        check_name_capacity(self.store, name, self.concept, self.state is not None)
        self._flush_open_block()
        for concept in self.store.concepts:
            concept.named_snapshots.pop(name, None)
        concept, labellings = self.store.active_concept, self.tracker.labellings
        labellings.is_first_visit = False
        log_posterior = labellings.log_posteriors[concept.model.head].copy()
        concept.named_snapshots[name] = self.learner.copy(self.state), log_posterior, self.tracker.next_row_index
        self.events.append(Event("remember", self.tracker.next_row_index - 1, concept.id, evidence={"name": name}))
        return concept.id

    def recall(self, concept: int | str) -> None:
        """Activate a concept at once. A name also restores the network, and discards the concept's later rows."""
        target = self.store[concept]
        if self.state is None:
            return
        # A placeholder name prevents the open block from merging or evicting the target.
        target.named_snapshots[""], self.tracker.labellings.is_first_visit = None, False
        self._flush_open_block()
        del target.named_snapshots[""]
        self.tracker.recall_concept(target, concept)
        if isinstance(concept, str):
            snapshot, log_posterior, row_index = target.named_snapshots[concept]
            heads, head, labellings = self.state.labelling_heads, target.model.head, self.tracker.labellings
            self.state = self.learner.copy(snapshot)
            if head:
                heads.copy_head(head, self.state.labelling_heads)
                labellings.log_posteriors[head, : len(log_posterior), : len(log_posterior)] = log_posterior
                labellings.refit_mapping(head)
            self.state.labelling_heads = heads
            self._remove_concept_rows(target.id, row_index)
        self._sync_heads()

    def drop(self, concept: int | str) -> None:
        """Delete a concept with its rows. The network keeps what it has learned, unless that was the only concept."""
        dropped_concept = self.store[concept]
        if has_other_names(dropped_concept, concept):
            del dropped_concept.named_snapshots[str(concept)]
            self.events.append(
                Event("unname", self.tracker.next_row_index - 1, dropped_concept.id, evidence={"name": concept})
            )
            return
        if self.state is None:
            self.pending_block_parts, self.pending_entry_count = [], 0
            return
        self._flush_open_block()
        self._remove_concept_rows(dropped_concept.id)
        self.network.image_recipe.invariance_test.clear_thumbnails()
        if self.store.concepts == [dropped_concept]:
            self.state, self.tracker.labellings.margins[:] = self.learner.create_state(self.rng), 0
        if dropped_concept in self.store.concepts:
            self.tracker.drop_concept(dropped_concept)
        else:  # flushing the open block has merged it
            self.events.append(Event("drop", self.tracker.next_row_index - 1, dropped_concept.id))
        self._sync_heads()
        self._sync_buffer()

    @property
    def _mixes_labellings(self) -> bool:
        """Whether the learner is plain replay, whose loss puts each row of a batch under its own head."""
        cls = type(self.learner)
        return all(
            getattr(cls, name) is getattr(ExperienceReplay, name)
            for name in ("compute_loss", "sample_replay_rows", "add_auxiliary_data")
        )

    def _learn_rows(self, new_rows: Rows, memory: Any) -> None:
        self.learner.learn(self.state, new_rows, memory, self.rng, self.setup.steps_per_block or 1)
        self.replay_buffer.add(self.learner.add_auxiliary_data(self.state, new_rows), self.rng)

    def _score_rows(self, X: np.ndarray) -> np.ndarray:
        batches = np.split(X, range(MAX_FORWARD_BATCH_SIZE, len(X), MAX_FORWARD_BATCH_SIZE))
        return np.concatenate([self.network.start_scoring(self.state, batch)() for batch in batches])

    def _predict_after_entries(self, entry_count: int, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the predictions for rows that follow the first `entry_count` entries of the open block."""
        earlier_labels = np.concatenate([labels[:0], *(part.y for part in self.pending_block_parts)])[:entry_count]
        earlier_logits = np.zeros((entry_count, *logits.shape[1:]))
        if logits.shape[1] > 1:  # with one head, no weight depends on them
            earlier_logits = earlier_logits[:0] if self.pending_logits is None else self.pending_logits
            if len(earlier_logits) < entry_count:
                X = joined(self.pending_block_parts).X[len(earlier_logits) : entry_count]
                earlier_logits = self.pending_logits = np.concatenate([earlier_logits, self._score_rows(X)])
        all_logits, all_labels = np.concatenate([earlier_logits, logits]), np.concatenate([earlier_labels, labels])
        return self.tracker.readout.predict_sequence(all_logits, all_labels)[entry_count:]

    def _sync_heads(self, created_head: int | None = None) -> None:
        """Give the state a delta for each of the tracker's heads, and their current mappings."""
        state, tracker = self.state, self.tracker
        if state is None or len(tracker.labellings.is_used) == 1:
            return
        if state.labelling_heads is None:
            executor = self.network.executor
            state.labelling_heads = LabellingHeads(
                executor.output_count, executor.layer_trace.feature_count, executor.dtype_reference
            )
        if tracker.sync_heads(state.labelling_heads, created_head):
            state.graphs = None

    def _sync_buffer(self) -> None:
        self.tracker.sync_buffer(self.replay_buffer, self.setup.buffer_capacity if self.setup.budget is None else None)

    def _remove_concept_rows(self, concept_id: int, start_row: int = 0) -> None:
        row_indices = self.replay_buffer.get_encoded_rows().row
        self.replay_buffer.remove_rows(
            (self.store.get_concept_ids(row_indices) == concept_id) & (row_indices >= start_row)
        )

    def _flush_open_block(self) -> None:
        if self.pending_block_parts:
            self.flush_block()


class _BufferSubset:
    """A `ReplayMemory` of some rows of a buffer."""

    def __init__(self, buffer: ReplayBuffer, indices: np.ndarray) -> None:
        self.buffer, self.indices = buffer, indices

    def __len__(self) -> int:
        return len(self.indices)

    def sample(self, count: int, rng: np.random.Generator) -> Rows:
        return self.buffer.take(rng.choice(self.indices, count))

    def get_rows(self) -> Rows:
        return self.buffer.take(self.indices)
