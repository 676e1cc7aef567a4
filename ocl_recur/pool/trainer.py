"""Training of the concepts' models, with each state and replay buffer kept free of other concepts' rows."""

from dataclasses import dataclass

import numpy as np

from ocl_recur.concepts.buffers import ReplayBuffer
from ocl_recur.concepts.recency_buffer import RecencyWeightedBuffer
from ocl_recur.concepts.store import Concept, ConceptStore
from ocl_recur.drift.evidence import SwitchDecision
from ocl_recur.drift.profile import ConceptProfile
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE, Setup
from ocl_recur.networks.base import ModelState
from ocl_recur.networks.mlp.network import MLPNetwork
from ocl_recur.pool.forgetting import RestorePolicy
from ocl_recur.pool.settings import PoolSettings
from ocl_recur.pool.snapshots import SnapshotHistory
from ocl_recur.rows import Rows, joined
from ocl_recur.state import Stateful

MAX_RECENT_ROWS = 2000  # for the challenger and for training after a switch; at most one buffer's capacity
MAX_BATCH_ROWS = 32  # new rows per training step
MAX_CHEAP_BLOCK_ROWS = 64  # labelled rows per block, if steps are cheap
CHALLENGER_ROW_MULTIPLIER = 4  # shortens the challenger's extra steps: at first it learns what the active state does
MAX_CHALLENGER_FEATURES = 100  # with more features, a challenger and many steps cost more than they gain
REINITIALIZATION_ERROR_RATIO = 3.0  # relative to a constant predictor: with a larger error, a new concept is untrained
REPLAY_ROWS_PER_INHERITED_ROW = 3  # rows from a recurring concept's own buffer per inherited row
COPIED_ROWS_PER_CLASS = 40  # copied to a new concept that differs from the previous one in a single class


@dataclass(eq=False)
class ConceptModel(Stateful, tag="knowledge"):
    """The model state and the replay buffer of one concept."""

    state: ModelState
    buffer: ReplayBuffer


class PoolTrainer(Stateful, tag="trainer"):
    """Train the active concept and, if steps are cheap, a challenger model that belongs to no concept.

    The challenger trains on the recent rows. It joins the prediction mixture, shows when no concept fits the data, and
    initializes new concepts. It keeps training across concepts whose labels agree, and restarts when they conflict.
    """

    def __init__(
        self,
        setup: Setup,
        settings: PoolSettings,
        forgetting_policy: RestorePolicy,
        rng: np.random.Generator,
        events: list,
    ) -> None:
        self.setup = setup
        self.settings = settings
        self.forgetting_policy = forgetting_policy
        self.rng = rng
        self.store = ConceptStore(self.create_untrained_model(), ConceptProfile(), setup.max_concepts, events)
        self.feature_count = self.output_count = 0
        self.reset_transient_state()

    def reset_transient_state(self) -> None:
        self.learner = self.setup.learner
        self.recent_buffer = RecencyWeightedBuffer(min(MAX_RECENT_ROWS, self.setup.buffer_capacity))
        self.challenger: ModelState = None
        if self.active_model.state is not None:
            self.challenger = self.learner.copy(self.active_model.state) if self._uses_challenger() else None
        self._reset_snapshots(self.store.visit_start_row)

    @property
    def active_model(self) -> ConceptModel:
        return self.store.active_concept.model

    @property
    def max_block_rows(self) -> int:
        if self.settings.calm_block:
            return self.settings.calm_block
        return MAX_CHEAP_BLOCK_ROWS if self.learner.has_low_step_cost else DEFAULT_BLOCK_SIZE

    @property
    def is_narrow(self) -> bool:
        """Whether steps are cheap and the features few."""
        return self.learner.has_low_step_cost and self.feature_count <= MAX_CHALLENGER_FEATURES

    @property
    def batch_rows(self) -> int:
        """The maximum number of new rows in a training step."""
        return self.setup.batch_size or MAX_BATCH_ROWS

    def create_untrained_model(self) -> ConceptModel:
        return ConceptModel(None, self.setup.create_buffer())

    def resize(self, feature_count: int, output_count: int) -> None:
        """Record the learner's current size. The first call with any output creates the initial states."""
        self.feature_count, self.output_count = feature_count, output_count
        if output_count and self.active_model.state is None:
            for concept in self.store.concepts:
                state = self.learner.create_state(self.rng)
                is_active = concept is self.store.active_concept
                concept.model.state = (
                    state if is_active else self.forgetting_policy.store_state(state, concept.model.buffer)
                )
            self.challenger = self.learner.create_state(self.rng) if self._uses_challenger() else None
            self._reset_snapshots(0)

    def train_challenger(self, new_rows: Rows) -> None:
        """Train the challenger on a block's labelled rows, and add them to the recent buffer."""
        if self.challenger is not None and len(new_rows):
            self.learner.set_schedule_position(self.challenger, 0)
            self.learner.learn(
                self.challenger,
                new_rows,
                self.recent_buffer,
                self.rng,
                self._compute_step_count(CHALLENGER_ROW_MULTIPLIER * self.recent_buffer.seen_count),
            )
        self.recent_buffer.add(new_rows, self.rng)

    def train(self, new_rows: Rows, decision: SwitchDecision | None, processed_row_count: int) -> None:
        """Train each labelled row into the concept that was active when it arrived.

        `processed_row_count` is the number of stream rows before this block.
        """
        visit_start_row = self.store.visit_start_row
        if decision:
            self.train_on_missed_rows(decision)
            self._train_on_delayed_labels(new_rows[new_rows.row < min(decision.rollback_row, processed_row_count)])
        elif min(new_rows.row.tolist(), default=visit_start_row) < visit_start_row:
            self._train_active_model(new_rows[new_rows.row >= visit_start_row])
            self._train_on_delayed_labels(new_rows[new_rows.row < visit_start_row])
        else:
            self._train_active_model(new_rows)

    def apply_decision(self, decision: SwitchDecision, source: Concept, inherited_classes: np.ndarray | None) -> None:
        """Roll back and store the model of `source`, and restore or initialize the newly active concept's.

        `inherited_classes` first appeared while that concept was inactive. It receives their rows from `source`.
        """
        source_model, target_model = source.model, self.active_model
        if source_model.state is None:  # no label has arrived yet
            return
        for concept in (source, *self.store.concepts):
            concept.model.buffer.pad_features(self.feature_count)
        if target_model.buffer.seen_count:
            state = self.forgetting_policy.restore_state(
                target_model.state, source_model.state, target_model.buffer, self.rng
            )
        elif self._needs_reinitialization(source_model.state, decision.change.start_row):
            state = self.learner.create_state(self.rng)
            self.challenger = None if self.challenger is None else self.learner.create_state(self.rng)
        else:
            state = self.learner.copy(self.challenger) if self.starts_from_challenger(decision) else source_model.state
            self._copy_unchanged_class_rows(source_model.buffer, decision)
            self._recenter_inputs([state, self.challenger], decision.change.start_row)
        inherited_rows = None
        if inherited_classes is not None:
            inherited_rows = source_model.buffer.get_rows()[
                np.isin(source_model.buffer.get_rows().y, inherited_classes)
            ]
        if source in self.store.concepts:
            source_model.buffer.remove_since(decision.rollback_row)
            source_model.state = self.forgetting_policy.store_state(
                self.roll_back_state(source_model.buffer, decision.rollback_row), source_model.buffer
            )
        target_model.state = state
        if inherited_rows:
            self._train_on_inherited_rows(inherited_rows)
        self._reset_snapshots(decision.change.start_row)

    def starts_from_challenger(self, decision: SwitchDecision) -> bool:
        """Return whether a new concept is initialized from the challenger rather than from the previous concept."""
        return self.challenger is not None and decision.change.changed_class is None

    def estimate_distances(self, concept: Concept) -> np.ndarray | None:
        state = concept.model.state
        return None if state is None else self.forgetting_policy.estimate_distances(state, self.output_count)

    def roll_back_state(self, replay_buffer: ReplayBuffer, rollback_row: int) -> ModelState:
        """Return the active state as of `rollback_row`: an earlier snapshot, trained on the rows in between."""
        snapshot_row, state = self.snapshots.get_latest_before(rollback_row)
        if self.forgetting_policy.stores_weights:
            for batch in _split_into_batches(
                self.recent_buffer.get_rows_between(snapshot_row, rollback_row), self.batch_rows
            ):
                self._train_state(state, batch, replay_buffer)
        return state

    def train_on_missed_rows(self, decision: SwitchDecision) -> None:
        """Train the active concept on the rows between the change point and its detection."""
        missed_rows = self.recent_buffer.get_rows_between(decision.change.start_row)
        self._train_active_model(missed_rows)
        if decision.change.has_label_conflict:
            self.recent_buffer.restrict_to_latest(len(missed_rows))
            if self.challenger is not None and decision.change.target_id is not None:
                self.challenger = self.learner.copy(self.active_model.state)

    def add_to_buffer(self, new_rows: Rows) -> None:
        """Add rows that the active state has trained on to its replay buffer, and take a snapshot if one is due."""
        model = self.active_model
        model.buffer.add(self.learner.add_auxiliary_data(model.state, new_rows), self.rng)
        if self.forgetting_policy.stores_weights and self.snapshots.record_training(
            len(new_rows), max(new_rows.row.tolist())
        ):
            self.snapshots.add(self.learner.copy(model.state))

    def get_reference_state(self) -> ModelState:
        """Return the snapshot that scores the active concept in the change tests, or None if there is none."""
        return (
            self.snapshots.get_reference_state(self.active_model.buffer.seen_count)
            if self.settings.snapshot_speaks
            else None
        )

    def copy_state(self, state: ModelState) -> ModelState:
        """Return a copy of `state`, or None if the forgetting policy stores no weights."""
        return self.learner.copy(state) if self.forgetting_policy.stores_weights and state is not None else None

    def _train_active_model(self, rows: Rows) -> None:
        for batch in _split_into_batches(rows, self.batch_rows):
            self._train_state(self.active_model.state, batch, self.active_model.buffer)
            self.add_to_buffer(batch)

    def _needs_reinitialization(self, state: ModelState, start_row: int) -> bool:
        """Return whether the targets since `start_row` are too far from the level or scale of `state` to adapt it."""
        if (
            self.setup.task.is_classification
            or not self.learner.has_low_step_cost
            or len(rows := self.recent_buffer.get_rows_between(start_row)) < DEFAULT_BLOCK_SIZE
        ):
            return False
        errors = self.learner.predict([state], rows.X)[:, 0] - rows.y
        return bool(
            np.median(abs(errors)) > REINITIALIZATION_ERROR_RATIO * np.median(abs(rows.y - np.median(rows.y, axis=0)))
        )

    def _recenter_inputs(self, states: list[ModelState], start_row: int) -> None:
        """Center the built-in network's `states` on the rows since `start_row`, in the features that have moved far."""
        network, rows = getattr(self.learner, "network", None), self.recent_buffer.get_rows_between(start_row)
        for state in (
            states if isinstance(network, MLPNetwork) and self.is_narrow and len(rows) >= DEFAULT_BLOCK_SIZE else ()
        ):
            if state is not None:
                network.recenter_inputs(getattr(state, "network_state", state), rows.X)  # type: ignore[union-attr]

    def _train_on_inherited_rows(self, inherited_rows: Rows) -> None:
        """Train the active state on inherited classes, mixed with replayed rows to prevent forgetting."""
        model = self.active_model
        replay_rows = (
            model.buffer.sample(REPLAY_ROWS_PER_INHERITED_ROW * len(inherited_rows), self.rng)
            if model.buffer
            else inherited_rows[:0]
        )
        model.buffer.add(self.learner.add_auxiliary_data(model.state, inherited_rows), self.rng)
        mixed_rows = joined([Rows(rows.X, rows.y, rows.row) for rows in (inherited_rows, replay_rows)])
        for batch in _split_into_batches(mixed_rows.take(self.rng.permutation(len(mixed_rows))), self.batch_rows):
            self._train_state(model.state, batch, model.buffer)

    def _train_on_delayed_labels(self, delayed_rows: Rows) -> None:
        """Train rows from before the current visit into the concepts that were active when they arrived."""
        if not len(delayed_rows):
            return
        concept_ids = self.store.get_concept_ids(delayed_rows.row)
        for concept in self.store.concepts:
            if len(concept_rows := delayed_rows[concept_ids == concept.id]):
                if self.forgetting_policy.stores_weights:
                    self._train_state(concept.model.state, concept_rows, concept.model.buffer)
                    concept_rows = self.learner.add_auxiliary_data(concept.model.state, concept_rows)
                concept.model.buffer.add(concept_rows, self.rng)

    def _train_state(self, state: ModelState, new_rows: Rows, replay_buffer: ReplayBuffer) -> None:
        self.learner.set_schedule_position(state, replay_buffer.seen_count)
        self.learner.learn(state, new_rows, replay_buffer, self.rng, self._compute_step_count(replay_buffer.seen_count))

    def _compute_step_count(self, seen_row_count: int) -> int:
        """Return the training steps per batch, which are more for a state that has seen few rows."""
        settings = self.settings
        max_steps = settings.most_steps or (
            2 if self.learner.has_low_step_cost and self.feature_count > MAX_CHALLENGER_FEATURES else 6
        )
        return max(min(1 + settings.young // (seen_row_count + 1), max_steps), settings.fewest_steps or 1)

    def _uses_challenger(self) -> bool:
        if self.settings.challenger is not None:
            return self.settings.challenger
        return self.is_narrow

    def _copy_unchanged_class_rows(self, source_buffer: ReplayBuffer, decision: SwitchDecision) -> None:
        """After a single-class change, copy a sample of the other classes' rows to the new concept's buffer."""
        if (changed_class := decision.change.changed_class) is not None and source_buffer:
            rows = source_buffer.get_rows().take(
                self.rng.permutation(len(source_buffer))[: COPIED_ROWS_PER_CLASS * self.output_count]
            )
            self.active_model.buffer.add(rows[(rows.y != changed_class) & (rows.row < decision.rollback_row)], self.rng)

    def _reset_snapshots(self, row_index: int) -> None:
        self.snapshots = SnapshotHistory(row_index, self.copy_state(self.active_model.state))


def _split_into_batches(rows: Rows, size: int) -> list[Rows]:
    return [rows] if 0 < len(rows) <= size else [rows[start : start + size] for start in range(0, len(rows), size)]
