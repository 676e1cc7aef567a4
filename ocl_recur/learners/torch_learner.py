"""The base class of learners whose loss is written in PyTorch. It does not import torch itself."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ocl_recur.concepts.buffers import ReplayMemory
from ocl_recur.core.tasks import Task
from ocl_recur.learners.base import NetworkLearner
from ocl_recur.networks.base import ModelState, Network
from ocl_recur.networks.loss import QuadraticPenalty
from ocl_recur.rows import Rows, joined

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ocl_recur.networks.torch.training_batch import TrainingBatch
    from ocl_recur.networks.torch.training_module import TrainingModule


class TorchLearner(NetworkLearner, tag="torch-learner"):
    """Base class of learners that train a module with autograd. A subclass implements `compute_loss`.

    The base class samples the replayed rows, augments them, steps the optimizer and averages the weights. Attributes
    are saved with the model, so keep tensors in `create_heads`.

    Parameters
    ----------
    network
        The network to train, passed by the estimator.
    task
        Classification or regression, passed by the estimator.
    """

    averaging_rate: ClassVar[float | None] = None
    """The fraction of the way that the averaged network moves to the trained one in each step. None uses a schedule.

    In step t it is at least 3 / (t + 3), so that the initial weights soon leave the average.
    """
    predicts_with_midpoint: ClassVar[bool] = False
    """Whether predictions use the midpoint of the trained and the averaged weights, instead of the averaged ones."""
    supports_regression: ClassVar[bool] = True

    def __init__(self, network: Network, task: Task) -> None:
        super().__init__(network, task)
        name = type(self).__name__
        if not (task.is_classification or self.supports_regression):
            raise ValueError(f"the learner {name} supports only classification: choose another one for regression")
        if self._has_extra_heads and not (hasattr(network, "head_factory") or self.has_builtin_loss):
            raise ValueError(f"the learner {name} needs module=: the built-in network takes no further heads")
        self.has_low_step_cost = self.has_low_step_cost and not self.uses_compute_loss
        self._configure_network()

    def compute_loss(self, module: "TrainingModule", batch: "TrainingBatch") -> "Tensor":
        """Return the scalar loss of one step. The default is the task's loss, averaged over the rows.

        Parameters
        ----------
        module
            The user's module or the built-in network, in training mode. It also gives its features, further heads and
            averaged network.
        batch
            The new and the replayed rows, already augmented.
        """
        return batch.compute_row_losses(module(batch.inputs)).mean()

    def create_heads(self, feature_count: int, output_count: int) -> Mapping[str, "nn.Module"]:
        """Return further modules by name, which are trained, averaged and saved with the user's module.

        `compute_loss` finds them in `module.extra_heads`.

        Parameters
        ----------
        feature_count
            The number of features that `module.forward_with_features` returns.
        output_count
            The number of the module's outputs.
        """
        return {}

    def sample_replay_rows(
        self, state: ModelState, new: Rows, memory: ReplayMemory, count: int, rng: np.random.Generator
    ) -> Rows:
        """Return the stored rows to replay in one step. The default is a uniform sample.

        Parameters
        ----------
        state
            The network state, which must not be modified.
        new
            The new labelled rows.
        memory
            A non-empty replay buffer.
        count
            The replay batch size.
        rng
            The random number generator.
        """
        return memory.sample(count, rng)

    @property
    def uses_compute_loss(self) -> bool:
        """Whether a step calls `compute_loss` rather than `step`: whichever the most derived class defines.

        A class with both has `step` for the built-in network and for tables, where autograd would be the main cost.
        """
        methods = next(names for cls in type(self).__mro__ if (names := vars(cls).keys() & {"step", "compute_loss"}))
        return "step" not in methods or (len(methods) == 2 and getattr(self.network, "image_recipe", None) is not None)

    @property
    def has_builtin_loss(self) -> bool:
        """Whether `compute_loss` is this package's, and so is known to have no effect on the host."""
        return type(self).compute_loss.__module__.startswith(__name__.rpartition(".")[0])

    def run_steps(
        self,
        state: ModelState,
        new_rows: Rows,
        replay_buffer: ReplayMemory | None,
        rng: np.random.Generator,
        step_count: int,
        penalty: QuadraticPenalty | None = None,
    ) -> None:
        if not self.uses_compute_loss:
            return super().run_steps(state, new_rows, replay_buffer, rng, step_count)
        network: Any = self.network
        new_count, replay_count = len(new_rows), self.get_replay_batch_size()
        for _ in range(step_count):
            rows, replay_counts = new_rows, np.zeros(new_count)
            if replay_buffer and replay_count:
                replay_rows = self.sample_replay_rows(state, new_rows, replay_buffer, replay_count, rng)
                replays_per_row = step_count * len(replay_rows) / (new_count * len(replay_buffer))
                ages = np.maximum(new_rows.row.max() - replay_rows.row, 0)
                rows, replay_counts = joined([new_rows, replay_rows]), np.append(replay_counts, replays_per_row * ages)
            network.step_with_autograd(
                state,
                rows,
                new_count,
                replay_counts,
                self.compute_loss,
                rng,
                penalty,
                self.averaging_rate,
                self.has_builtin_loss,
            )
        return None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._configure_network()

    @property
    def _has_extra_heads(self) -> bool:
        return type(self).create_heads is not TorchLearner.create_heads

    def _configure_network(self) -> None:
        """Set the network's attributes that follow from this class, which a checkpoint does not store."""
        network: Any = self.network
        if self._has_extra_heads and hasattr(network, "head_factory"):
            network.head_factory = self.create_heads
        if self.predicts_with_midpoint:
            network.predicts_with_midpoint = True
