"""Adapters that run an Avalanche strategy behind the pool's concept store and trainer."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from avalanche.training.templates import SupervisedTemplate
from torch.optim import Optimizer

from ocl_recur.avalanche.class_means import RunningClassMeans, outputs_embeddings
from ocl_recur.avalanche.minibatch import extract_logits
from ocl_recur.avalanche.model_state import ModelSnapshot, StrategyModel
from ocl_recur.avalanche.replay_trainer import ReplayTrainer
from ocl_recur.avalanche.shared_replay import SharedReplay
from ocl_recur.concepts.buffers import ReplayBuffer
from ocl_recur.core.tasks import compute_softmax
from ocl_recur.drift.evidence import SwitchDecision
from ocl_recur.pool.forgetting import RestorePolicy
from ocl_recur.pool.trainer import PoolTrainer
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

CHANGE_TOLERANCE_ROWS = 128  # how late the estimated change point may be
ACTIVE_STATE = ModelSnapshot({})
"""A sentinel without tensors that denotes the current weights of the strategy's model."""


class StrategyLearner(Stateful, tag="strategy-learner"):
    """A `Learner` for a strategy's model. Only the active state is trained, and stored states are read-only."""

    has_low_step_cost = False
    caches = ("strategy", "model", "trained_names")
    shared_replay: SharedReplay
    """The source of replayed rows. It replaces the `replay_buffer` argument of `learn`."""

    def __init__(self, replay_trainer: ReplayTrainer) -> None:
        self.replay_trainer = replay_trainer
        self.class_means: RunningClassMeans | None = None
        self.trained_names: set[str] | None = None
        """The names of the weights that a snapshot contains. None until `track_trainable_weights` is called."""

    def attach_strategy(self, strategy: SupervisedTemplate) -> None:
        """Set the strategy, and discard the cached `model`, because Avalanche may be about to adapt the module."""
        self.strategy = strategy
        if self.class_means is None and outputs_embeddings(strategy):
            self.class_means = RunningClassMeans()
        vars(self).pop("model", None)

    @cached_property
    def model(self) -> StrategyModel:
        return StrategyModel(self.strategy.model, self.class_means)

    def track_trainable_weights(self, get_snapshots: Callable[[], list[ModelSnapshot]]) -> None:
        """Add each weight that has become trainable to the snapshots that lack it, before a step changes it.

        A weight that is frozen again stays in later snapshots, because the states now differ in it.
        """
        parameters = self.model.parameters
        trainable_names = {name for name, weight in parameters.items() if weight.requires_grad}
        if self.trained_names is not None and trainable_names <= self.trained_names:
            return
        snapshots = get_snapshots()
        self.trained_names = trainable_names.union(self.trained_names or (), *(state.tensors for state in snapshots))
        for name, weight in parameters.items():
            if name in self.trained_names and (incomplete := [s for s in snapshots if name not in s.tensors]):
                value = weight.detach().clone()
                for snapshot in incomplete:
                    snapshot.tensors[name] = value

    def create_snapshot(self, optimizer: Optimizer | None = None) -> ModelSnapshot:
        return self.model.create_snapshot(self.trained_names or (), optimizer)

    def resize(self, feature_count: int, output_count: int) -> None:
        """Do nothing: Avalanche adapts the model."""

    def set_schedule_position(self, state: ModelSnapshot, row_count: int) -> None:
        """Do nothing: the strategy controls the learning rate."""

    def create_state(self, rng: np.random.Generator) -> ModelSnapshot:
        return ACTIVE_STATE

    def copy(self, state: ModelSnapshot) -> ModelSnapshot:
        return state if state.tensors else self.create_snapshot(self.strategy.optimizer)

    def predict(self, states: Sequence[ModelSnapshot], X: np.ndarray) -> np.ndarray:
        logits = []
        for batch in torch.from_numpy(X).split(self.model.compute_batch_size(X)):
            outputs = self.model.forward_with_states(states, batch.to(self.strategy.device), training=True)
            logits.append(np.stack([extract_logits(output) for output in outputs], axis=1))
        return compute_softmax(np.concatenate(logits))

    def add_auxiliary_data(self, state: ModelSnapshot, new_rows: Rows) -> Rows:
        return new_rows

    def learn(
        self, state: ModelSnapshot, new_rows: Rows, replay_buffer: Any, rng: np.random.Generator, step_count: int = 2
    ) -> None:
        self.replay_trainer.train_on_missed_rows(self.strategy, self.shared_replay, new_rows)


class InPlaceRestorePolicy(RestorePolicy, tag="restore-in-place"):
    """Restores a state by copying it into the model's tensors, which the strategy's optimizer references."""

    learner: StrategyLearner
    should_restore = True
    """False if the active state is to continue as the state of the recurring concept."""

    def restore_state(
        self,
        stored_state: ModelSnapshot,
        active_state: ModelSnapshot,
        replay_buffer: ReplayBuffer,
        rng: np.random.Generator,
    ) -> Any:
        if self.should_restore:
            self.learner.model.restore_snapshot(stored_state, self.learner.strategy.optimizer)
        return ACTIVE_STATE


class StrategyTrainer(PoolTrainer, tag="strategy-trainer"):
    """A `PoolTrainer` for rows that the strategy has already learned when the drift controller receives them."""

    forgetting_policy: InPlaceRestorePolicy
    final_epoch_state: tuple[int, int, ModelSnapshot] | None = None
    """The start row, the end row and the resulting state of the latest multi-epoch training."""

    def roll_back_state(self, replay_buffer: ReplayBuffer, rollback_row: int) -> ModelSnapshot:
        """Return the state to store for a concept that ended at `rollback_row`.

        The state after the last epoch is preferred, even if it has trained on a few rows of the next concept.
        """
        start_row, end_row, state = self.final_epoch_state or (rollback_row, rollback_row, ACTIVE_STATE)
        self.final_epoch_state = None
        if (start_row + end_row) / 2 < rollback_row < end_row + CHANGE_TOLERANCE_ROWS:
            return state
        return self.snapshots.get_latest_before(rollback_row)[1]

    def train_on_missed_rows(self, decision: SwitchDecision) -> None:
        """Add the rows since the change to the buffer, and train on them only if a stored state was restored."""
        if decision.change.target_id is not None and self.forgetting_policy.should_restore:
            super().train_on_missed_rows(decision)
        elif missed_rows := self.recent_buffer.get_rows_between(decision.change.start_row):
            self.add_to_buffer(missed_rows)
