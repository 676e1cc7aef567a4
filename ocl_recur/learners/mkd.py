"""Momentum knowledge distillation."""

from typing import TYPE_CHECKING

from ocl_recur.core.tasks import Task
from ocl_recur.core.validation import check_number, check_positive
from ocl_recur.learners.torch_learner import TorchLearner
from ocl_recur.networks.base import Network

if TYPE_CHECKING:
    from torch import Tensor

    from ocl_recur.networks.torch.training_batch import TrainingBatch
    from ocl_recur.networks.torch.training_module import TrainingModule

IMAGE_STRENGTH = 5.5  # the paper's
# Other rows are learned in far fewer steps. At the paper's value, the teacher then delays new classes and concepts.
TABLE_STRENGTH = 1.0


class MomentumDistillation(TorchLearner, tag="mkd"):
    """MKD (Michel et al., 2024): experience replay with distillation from a moving average of the network.

    The teacher sees the augmented batch, and is the target for the student's outputs on both that batch and the
    original one. Predictions use the midpoint of the two networks' weights. The augmentation is the model's, where the
    paper has a stronger one.

    Parameters
    ----------
    network
        The network to train, passed by the estimator.
    task
        Classification, passed by the estimator.
    strength
        The weight of the distillation loss. The default is 5.5 for a convolutional module on images, and otherwise 1.
    temperature
        The softmax temperature of the distillation.
    """

    supports_regression = False
    averaging_rate = 0.01  # the paper's
    predicts_with_midpoint = True

    def __init__(self, network: Network, task: Task, strength: float | None = None, temperature: float = 4.0) -> None:
        super().__init__(network, task)
        self.distillation_weight = None if strength is None else check_number("strength", strength)
        self.temperature = check_positive("temperature", temperature)

    def compute_loss(self, module: "TrainingModule", batch: "TrainingBatch") -> "Tensor":
        def soften_logits(logits: "Tensor") -> "Tensor":
            return (logits[:, : batch.class_count] / self.temperature).log_softmax(dim=1)

        log_targets = soften_logits(module.forward_average(batch.inputs, training=True)[0])
        augmented_logits, original_logits = module(batch.inputs), module(batch.original_inputs)
        mean_log_probabilities = (soften_logits(augmented_logits) + soften_logits(original_logits)) / 2
        divergences = (log_targets.exp() * (log_targets - mean_log_probabilities)).sum(dim=1)
        distillation_losses = self._get_distillation_weight() * self.temperature**2 * batch.weights * divergences
        return (batch.compute_row_losses(augmented_logits) + distillation_losses).mean()

    def _get_distillation_weight(self) -> float:
        if self.distillation_weight is not None:
            return self.distillation_weight
        return TABLE_STRENGTH if getattr(self.network, "image_recipe", None) is None else IMAGE_STRENGTH
