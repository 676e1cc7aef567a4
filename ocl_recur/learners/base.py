"""The learner interface, and the base class of learners that train a network."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ocl_recur.concepts.buffers import ReplayMemory
from ocl_recur.core.tasks import Task
from ocl_recur.networks.base import ModelState, Network
from ocl_recur.networks.loss import LossSpec
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

DEFAULT_REPLAY_BATCH_SIZE = 32  # twice a block's 16 new rows; more only overfits label noise sooner
LABEL_NOISE_WARMUP_ROWS = 200  # before this, a state's predictions are too poor to identify noisy labels


class Learner(Protocol):
    """The interface between a method and its base model. A method switches concepts by passing another state."""

    has_low_step_cost: bool

    def resize(self, feature_count: int, output_count: int) -> None: ...

    def create_state(self, rng: np.random.Generator) -> ModelState: ...

    def copy(self, state: ModelState) -> ModelState: ...

    def predict(self, states: Sequence[ModelState], X: np.ndarray) -> np.ndarray:
        """Return float64 probabilities or target values, rows × states × outputs, without modifying the states."""

    def set_schedule_position(self, state: ModelState, row_count: int) -> None:
        """See `Network.set_schedule_position`. A method calls it before every `learn` or never. It may do nothing."""

    def add_auxiliary_data(self, state: ModelState, new_rows: Rows) -> Rows:
        """Return `new_rows` with any data that the learner needs for replay in `Rows.note`, such as logits."""

    def learn(
        self,
        state: ModelState,
        new_rows: Rows,
        replay_buffer: ReplayMemory | None,
        rng: np.random.Generator,
        step_count: int = 2,
    ) -> None:
        """Train `state` in place on `new_rows` for `step_count` optimizer steps. The caller fills `replay_buffer`."""


class NetworkLearner(Stateful, tag="learner-base"):
    """Base class of learners that train a network. A subclass implements `step`.

    Parameters
    ----------
    network
        The network to train, passed by the estimator.
    task
        Classification or regression, passed by the estimator.
    """

    replay_batch_size: int | None = None
    """The number of replayed rows in a step, if the user has chosen it."""

    def __init__(self, network: Network, task: Task) -> None:
        self.network = network
        self.task = task
        self.has_low_step_cost = network.has_low_step_cost
        self.label_noise = 0.0

    def resize(self, feature_count: int, output_count: int) -> None:
        self.network.resize(feature_count, output_count)

    def create_state(self, rng: np.random.Generator) -> ModelState:
        return self.network.create_state(rng)

    def copy(self, state: ModelState) -> ModelState:
        return self.network.copy(state)

    def predict(self, states: Sequence[ModelState], X: np.ndarray) -> np.ndarray:
        return self.task.apply_output_activation(self.network.forward(states, X))

    def set_schedule_position(self, state: ModelState, row_count: int) -> None:
        self.network.set_schedule_position(state, row_count)
        self.label_noise = self.network.settings.doubt if row_count > LABEL_NOISE_WARMUP_ROWS else 0.0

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
        self.network.update_scalers(state, new_rows)
        self.run_steps(state, new_rows, replay_buffer if replay_buffer else None, rng, step_count)

    def run_steps(
        self,
        state: ModelState,
        new_rows: Rows,
        replay_buffer: ReplayMemory | None,
        rng: np.random.Generator,
        step_count: int,
    ) -> None:
        """Call `step` `step_count` times.

        A learner whose batches do not depend on the state can override this to pass all of them in one network call.
        """
        for _ in range(step_count):
            self.step(state, new_rows, replay_buffer, rng)

    def step(self, state: ModelState, new: Rows, memory: ReplayMemory | None, rng: np.random.Generator) -> None:
        """Take one optimizer step.

        Parameters
        ----------
        state
            The network state, which is trained in place.
        new
            The new labelled rows.
        memory
            A non-empty replay buffer, or None.
        rng
            The random number generator. Using any other makes runs irreproducible.
        """
        raise NotImplementedError

    def get_replay_batch_size(self) -> int:
        """Return the number of rows to replay in a step: the user's choice, or else the network's default."""
        if self.replay_batch_size is not None:
            return self.replay_batch_size
        recipe = getattr(self.network, "image_recipe", None)
        return DEFAULT_REPLAY_BATCH_SIZE if recipe is None else recipe.replay_batch_size

    def export_module(self, state: ModelState, is_assigned: np.ndarray | None, **arguments: Any) -> Any:
        """Return an independent module that predicts as `state` does. See `networks.torch.export.export_module`."""
        from ocl_recur.networks.torch.export import export_module

        network: Any = self.network
        network_state: Any = getattr(state, "network_state", state)
        return export_module(network, network_state, is_assigned, **arguments)

    def mean_loss(self, y: np.ndarray, weight: np.ndarray | None = None, batches: int = 1) -> LossSpec:
        """Return the task's loss, averaged over the rows, as an argument for `network.step`.

        Parameters
        ----------
        y
            The rows' labels.
        weight
            The sample weights, as in `Rows.weight`. By default all rows have the same weight.
        batches
            The number of equal batches in the rows. The loss is averaged within each batch.
        """
        if weight is None:
            return LossSpec(y, label_noise=self.label_noise)
        weight = weight.reshape(batches, -1)
        return LossSpec(y, (weight / weight.sum(axis=1, keepdims=True)).ravel(), self.label_noise)


def get_sample_weights(rows: Rows) -> np.ndarray:
    return np.ones(len(rows)) if rows.weight is None else rows.weight
