"""The interface between the plugin's callbacks and its two pools: separate states, or one shared network."""

from typing import Literal

import numpy as np
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from ocl_recur.avalanche.epochs import EpochPositions
from ocl_recur.avalanche.replay_trainer import ReplaySource, ReplayTrainer
from ocl_recur.concepts.store import ConceptStore
from ocl_recur.events import ConceptInfo
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

MIN_PROBABILITY = 1e-12  # keeps log-probabilities finite


class BaseStrategyPool(Stateful, tag="strategy-pool-base"):
    """The concepts of one strategy. The methods from `attach_strategy` on are in the order of the training loop."""

    store: ConceptStore
    shared_replay: ReplaySource
    epoch_tracker: EpochPositions

    def __init__(self, replay_trainer: ReplayTrainer) -> None:
        self.replay_trainer = replay_trainer
        self.rows_seen = 0
        self.input_shape: tuple[int, ...] = ()

    @property
    def stored_rows(self) -> int:
        raise NotImplementedError

    def describe_concepts(self) -> list[ConceptInfo]:
        raise NotImplementedError

    def identify_concept(self, X: Tensor) -> int:
        raise NotImplementedError

    def predict_logits(self, X: Tensor, concept: int | Literal["any"]) -> Tensor:
        """Return the logits for `X`, which is on the model's device. They may lack classes that have not occurred."""
        raise NotImplementedError

    @property
    def replaces_eval_output(self) -> bool:
        """Whether `predict_logits` for any concept differs from the output of the strategy's model."""
        raise NotImplementedError

    def create_rows(self, X: np.ndarray, y: np.ndarray) -> Rows:
        """Return new rows with their stream positions."""
        self.input_shape = self.input_shape or X.shape[1:]
        if X.shape[1:] != self.input_shape:
            raise ValueError(f"every row must have the shape of the first, {self.input_shape}; got {X.shape[1:]}")
        self.rows_seen += len(X)
        return Rows(X, y, np.arange(self.rows_seen - len(X), self.rows_seen))

    def attach_strategy(self, strategy: SupervisedTemplate) -> None:
        """Set the strategy, whose model may have been trained or adapted since the last call."""
        raise NotImplementedError

    def start_later_epoch(self) -> None:
        self.epoch_tracker.start_later_epoch(self.store.visit_start_row)

    def start_iteration(self, indices: np.ndarray, new_rows: Rows | None) -> None:
        """Receive the minibatch as loaded. `new_rows` are at `indices`."""
        raise NotImplementedError

    def predict_new_rows(self) -> np.ndarray:
        """Return the logits of the iteration's new rows. Call it before `before_forward`."""
        raise NotImplementedError

    def before_forward(self, strategy: SupervisedTemplate) -> None:
        pass

    def after_forward(self, strategy: SupervisedTemplate, new_row_indices: np.ndarray) -> None:
        pass

    def after_update(self, strategy: SupervisedTemplate) -> None:
        pass

    def finish_iteration(self) -> None:
        raise NotImplementedError

    def finish_later_epochs(self) -> None:
        self.epoch_tracker.start_experience(self.rows_seen)
