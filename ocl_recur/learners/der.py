"""Dark experience replay."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ocl_recur.concepts.buffers import ReplayMemory
from ocl_recur.core.tasks import Task
from ocl_recur.core.validation import check_integer, check_number
from ocl_recur.learners.base import get_sample_weights
from ocl_recur.learners.torch_learner import TorchLearner
from ocl_recur.networks.base import ModelState, Network
from ocl_recur.networks.loss import LossSpec
from ocl_recur.rows import Rows, joined

if TYPE_CHECKING:
    from torch import Tensor

    from ocl_recur.networks.torch.training_batch import TrainingBatch
    from ocl_recur.networks.torch.training_module import TrainingModule

DEFAULT_ALPHA = 0.1  # small, because online logits come from a network that has barely trained on the row
DEFAULT_BETA = 1.0  # replayed labels have the same weight as new ones


class DarkReplay(TorchLearner, tag="der++"):
    """DER++ (Buzzega et al., 2020): experience replay with distillation from the network's earlier logits.

    Each row is stored with its logits. A step's loss is the loss on the new rows, plus `alpha` times the mean squared
    difference from the stored logits on one replay batch, plus `beta` times the loss on the labels of a second one.
    Each replay batch has half of the `replayed` rows.

    Parameters
    ----------
    network
        The network to train, passed by the estimator.
    task
        Classification or regression, passed by the estimator.
    alpha
        The weight of the loss on the stored logits.
    beta
        The weight of the loss on the stored labels.
    replayed
        The number of replayed rows added to the new rows in each step.
    """

    def __init__(
        self,
        network: Network,
        task: Task,
        alpha: float = DEFAULT_ALPHA,
        beta: float = DEFAULT_BETA,
        replayed: int | None = None,
    ) -> None:
        super().__init__(network, task)
        self.alpha = check_number("alpha", alpha)
        self.beta = check_number("beta", beta)
        self.replay_batch_size = None if replayed is None else check_integer("replayed", replayed, min_value=2)

    def add_auxiliary_data(self, state: ModelState, new_rows: Rows) -> Rows:
        return replace(new_rows, note=self.network.forward([state], new_rows.X)[:, 0])

    def compute_loss(self, module: "TrainingModule", batch: "TrainingBatch") -> "Tensor":
        outputs, new_count = module(batch.inputs)[:, : batch.class_count], batch.new_count
        losses, middle = batch.compute_row_losses(outputs), (len(outputs) + new_count) // 2
        if middle == new_count or batch.auxiliary is None:
            return losses.mean()
        outputs, targets = outputs[middle:], batch.auxiliary[middle:, : batch.class_count]
        # A class that came after the row has no stored logit, and is held below the row's lowest.
        excess = (outputs - targets.nan_to_num(np.inf).amin(dim=1, keepdim=True)).clamp(min=0)
        differences = excess.where(targets.isnan(), outputs - targets.nan_to_num(0))
        logit_loss = (batch.weights[middle:, None] * differences.square()).mean()
        return losses[:new_count].mean() + self.beta * losses[new_count:middle].mean() + self.alpha * logit_loss

    def step(self, state: ModelState, new: Rows, memory: ReplayMemory | None, rng: np.random.Generator) -> None:
        if memory is None or self.get_replay_batch_size() < 2:
            self.network.step(state, new.X, self.mean_loss(new.y, new.weight), rng)
            return
        label_rows, logit_rows = (memory.sample(self.get_replay_batch_size() // 2, rng) for _ in range(2))
        batch, sizes = joined([new, label_rows, logit_rows]), [len(new), len(label_rows), len(logit_rows)]
        weights = get_sample_weights(batch) / get_sample_weights(batch).mean()
        label_weights = weights * np.repeat([1 / len(new), self.beta / len(label_rows), 0], sizes)
        loss = LossSpec(batch.y, label_weights, self.label_noise)
        if logit_rows.note is not None:
            # The paper's network has an output for every class from the start, and stores low logits for future ones.
            # Here those logits are NaN: see `LossSpec.distillation_targets`.
            stored_logits = np.pad(logit_rows.note, ((len(batch) - len(logit_rows), 0), (0, 0)))
            logit_weights = weights * np.repeat([0, 0, self.alpha / len(logit_rows)], sizes)
            loss = loss._replace(distillation_targets=stored_logits, distillation_weights=logit_weights)
        self.network.step(state, batch.X, loss, rng)
