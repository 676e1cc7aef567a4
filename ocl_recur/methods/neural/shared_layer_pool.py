"""A reactive concept pool whose networks can share layers."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ocl_recur.concepts.buffers import ReplayMemory
from ocl_recur.core.tasks import compute_softmax
from ocl_recur.learners.base import DEFAULT_REPLAY_BATCH_SIZE, get_sample_weights
from ocl_recur.methods.base import Setup
from ocl_recur.methods.neural.layers import (
    Dense,
    Layer,
    compute_cross_entropy,
    compute_outputs,
    forward,
    set_autograd_mode,
    step_layers,
    to_tensor,
)
from ocl_recur.methods.parts.detectors import create_detector
from ocl_recur.methods.parts.reactive import Reactive
from ocl_recur.methods.parts.standard_scaler import FixedStandardScaler
from ocl_recur.networks.base import ModelState
from ocl_recur.networks.mlp.network import NEW_CLASS_BIAS_OFFSET
from ocl_recur.networks.schedule import LEARNING_RATE_DECAY_ROWS, MAX_SCHEDULE_ROWS
from ocl_recur.rows import Rows, joined
from ocl_recur.state import Stateful

HIDDEN_LAYER_SIZES = (64, 32)  # close to those of the built-in network
UNSEEN_CLASS_LOGIT = -30.0  # for a class that appeared after the concept was last trained


class SequentialLearner(Stateful, tag="layer-learner"):
    """A `Learner` that trains by experience replay, and whose state is a list of three layers."""

    has_low_step_cost = True

    def __init__(self) -> None:
        self.replay_batch_size: int | None = None
        self.scaler = FixedStandardScaler()
        self.feature_count = self.output_count = self.step_count = 0
        self.learning_rate_scale = 1.0

    @property
    def network(self) -> "SequentialLearner":
        """The learner itself, since callers read `learner.network.step_count`."""
        return self

    def get_replay_batch_size(self) -> int:
        return DEFAULT_REPLAY_BATCH_SIZE if self.replay_batch_size is None else self.replay_batch_size

    def get_encoder(self, state: ModelState) -> object:
        """Return an object that is identical for the states that share their encoder."""
        return state[0]

    def share_encoder(self, state: ModelState, rng: np.random.Generator) -> ModelState:
        """Freeze all layers of `state` but the last, and return a state that has them and a new last layer."""
        for layer in state[:-1]:
            layer.freeze()
        return [*state[:-1], self.create_state(rng)[-1]]

    def build_layers(self, state: ModelState) -> list[Layer]:
        """Return the sequence of layers that `forward` runs for `state`."""
        return state

    def resize_state(self, state: ModelState) -> None:
        """Grow the input and output layers of `state` to the current numbers of features and classes."""
        state[0].resize(self.feature_count, 0)
        state[-1].resize(0, self.output_count, bias=NEW_CLASS_BIAS_OFFSET)

    def create_state(self, rng: np.random.Generator) -> ModelState:
        return [
            Dense(self.feature_count, HIDDEN_LAYER_SIZES[0], rng),
            Dense(*HIDDEN_LAYER_SIZES, rng),
            Dense(HIDDEN_LAYER_SIZES[1], self.output_count, None),
        ]

    def resize(self, feature_count: int, output_count: int) -> None:
        self.feature_count, self.output_count = feature_count, output_count

    def copy(self, state: ModelState) -> ModelState:
        return copy.deepcopy(state)

    def scale_features(self, X: np.ndarray) -> np.ndarray:
        return self.scaler(X).astype(np.float32)

    def predict(self, states: Sequence[ModelState], X: np.ndarray) -> np.ndarray:
        points, logits = self.scale_features(X), np.full((len(X), len(states), self.output_count), UNSEEN_CLASS_LOGIT)
        for index, state in enumerate(states):
            state_logits = compute_outputs(self.build_layers(state), points)
            logits[:, index, : state_logits.shape[1]] = state_logits
        return compute_softmax(logits)

    def compute_embeddings(self, state: ModelState, X: np.ndarray) -> np.ndarray:
        """Return the inputs of the last layer, rows × units."""
        return np.maximum(compute_outputs(self.build_layers(state)[:-1], self.scale_features(X)), 0)

    def set_schedule_position(self, state: ModelState, row_count: int) -> None:
        self.learning_rate_scale = (1 + min(row_count, MAX_SCHEDULE_ROWS) / LEARNING_RATE_DECAY_ROWS) ** -0.5

    def add_auxiliary_data(self, state: ModelState, new_rows: Rows) -> Rows:
        return new_rows

    def learn(
        self,
        state: ModelState,
        new_rows: Rows,
        replay_buffer: ReplayMemory | None,
        rng: np.random.Generator,
        step_count: int = 2,
    ) -> None:
        """Take `step_count` gradient steps, each on all `new_rows` and a new sample from `replay_buffer`."""
        rows = new_rows
        if replay_buffer:
            rows = joined([new_rows, replay_buffer.sample(step_count * self.get_replay_batch_size(), rng)])
        new_indices = np.tile(np.arange(len(new_rows)), (step_count, 1))
        replay_indices = np.arange(len(new_rows), len(rows)).reshape(step_count, -1)
        self.fit(state, rows, np.hstack([new_indices, replay_indices]))

    def prepare_training(self, state: ModelState, X: np.ndarray) -> tuple[list[Layer], np.ndarray]:
        """Resize `state`, and return the layers to train and their inputs for the rows `X`."""
        self.resize_state(state)
        return self.build_layers(state), self.scale_features(X)

    def fit(self, state: ModelState, rows: Rows, batch_indices: np.ndarray) -> None:
        """Take one gradient step for each row of `batch_indices` (steps × batch size), which indexes `rows`."""
        (layers, points), weights = self.prepare_training(state, rows.X), get_sample_weights(rows)
        with set_autograd_mode(is_training=True):
            for batch in batch_indices:
                logits = forward(layers, to_tensor(points[batch]))
                if logits.requires_grad:  # false once other concepts have frozen every layer
                    compute_cross_entropy(logits, rows.y[batch], weights[batch]).backward()
                    step_layers(layers, self.learning_rate_scale)
        self.network.step_count += len(batch_indices)


class SharedLayerPool(Reactive[Any]):
    """The base class of task-incremental methods that share layers between tasks.

    The papers assume known task boundaries and task ids. Here a drift detector finds the boundaries, and the task is
    selected by accuracy, as in `PlainPool`.
    """

    learner: SequentialLearner

    def __init__(self, setup: Setup, learner: SequentialLearner, detector: object, zone: int) -> None:
        learner.replay_batch_size = setup.learner.replay_batch_size  # type: ignore[attr-defined]
        super().__init__(replace(setup, learner=learner), create_detector(detector), zone)

    def on_concept_opened(self, warning_window: Rows) -> None:
        """Run after a new concept has become active, before it trains on `warning_window`."""

    def update(self, block: Rows, errors: np.ndarray) -> None:
        if self.outputs:
            self.learner.scaler.update(block, self.setup.indicator_columns)
        super().update(block, errors)

    def choose(self, zone: Rows) -> None:
        previous_next_id = self.store.next_id
        self.choose_concept_by_accuracy(zone, self.compute_accuracies(self.pool, zone))
        if self.store.next_id > previous_next_id:
            self.on_concept_opened(zone)
