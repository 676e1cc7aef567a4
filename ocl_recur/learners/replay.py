"""Experience replay."""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from ocl_recur.concepts.buffers import ReplayBuffer, ReplayMemory
from ocl_recur.core.tasks import Task
from ocl_recur.core.validation import check_integer
from ocl_recur.learners.torch_learner import TorchLearner
from ocl_recur.networks.base import ModelState, Network
from ocl_recur.networks.loss import QuadraticPenalty
from ocl_recur.networks.mlp.network import MLPNetwork
from ocl_recur.rows import Rows, joined

if TYPE_CHECKING:
    from torch import Tensor

    from ocl_recur.networks.torch.training_batch import TrainingBatch
    from ocl_recur.networks.torch.training_module import TrainingModule


class ExperienceReplay(TorchLearner, tag="er"):
    """Experience replay (Chaudhry et al., 2019): each step trains on the new rows and `replayed` stored rows.

    Without a replay buffer, this is plain fine-tuning. On images, its loss is that of the image recipe.

    Parameters
    ----------
    network
        The network to train, passed by the estimator.
    task
        Classification or regression, passed by the estimator.
    replayed
        The number of replayed rows added to the new rows in each step. The default is 32, or the image recipe's.
    """

    def __init__(self, network: Network, task: Task, replayed: int | None = None) -> None:
        super().__init__(network, task)
        self.replay_batch_size = None if replayed is None else check_integer("replayed", replayed, min_value=0)

    def compute_loss(self, module: "TrainingModule", batch: "TrainingBatch") -> "Tensor":
        from ocl_recur.networks.torch.image_loss import compute_image_loss

        has_images = self.network.image_recipe is not None  # type: ignore[attr-defined]
        return compute_image_loss(module, batch) if has_images else super().compute_loss(module, batch)

    def step(
        self,
        state: ModelState,
        new: Rows,
        memory: ReplayMemory | None,
        rng: np.random.Generator,
        step_count: int = 1,
        penalty: QuadraticPenalty | None = None,
    ) -> None:
        replay_count = step_count * self.get_replay_batch_size()
        replay_rows = new[:0] if memory is None else self.sample_replay_rows(state, new, memory, replay_count, rng)
        batches = joined([new, replay_rows]).take(_get_batch_indices(len(new), len(replay_rows), step_count))
        self.network.step(
            state, batches.X, self.mean_loss(batches.y, batches.weight, step_count), rng, penalty, step_count
        )

    def run_steps(
        self,
        state: ModelState,
        new_rows: Rows,
        replay_buffer: ReplayMemory | None,
        rng: np.random.Generator,
        step_count: int,
        penalty: QuadraticPenalty | None = None,
    ) -> None:
        cls, network = type(self), self.network
        if (
            cls is ExperienceReplay
            and type(network) is MLPNetwork
            and isinstance(replay_buffer, ReplayBuffer)
            and (stored_rows := replay_buffer.storage) is not None
            and new_rows.weight is stored_rows.weight is penalty is None
            and not state.unseen_classes
        ):  # the same steps as below, on the stored rows in place
            replay_indices = replay_buffer.sample_indices(step_count * self.get_replay_batch_size(), rng)
            network.step_with_replay(state, new_rows, stored_rows, replay_indices, self.label_noise, step_count)
        elif cls.step is not ExperienceReplay.step or (not self.has_low_step_cost and self.uses_compute_loss):
            super().run_steps(state, new_rows, replay_buffer, rng, step_count, penalty)
        elif cls.sample_replay_rows is TorchLearner.sample_replay_rows:  # then no batch depends on the state
            self.step(state, new_rows, replay_buffer, rng, step_count, penalty)
        else:
            for _ in range(step_count):
                self.step(state, new_rows, replay_buffer, rng, penalty=penalty)


@lru_cache(maxsize=256)
def _get_batch_indices(new_count: int, replay_count: int, batch_count: int) -> np.ndarray:
    """Return indices into the new rows followed by the replayed rows, for `batch_count` consecutive batches.

    Each batch has all new rows, and an equal part of the replayed rows.
    """
    new_indices = np.tile(np.arange(new_count), (batch_count, 1))
    replay_indices = new_count + np.arange(replay_count).reshape(batch_count, -1)
    return np.hstack([new_indices, replay_indices]).ravel()
