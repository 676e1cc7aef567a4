"""Supervised contrastive replay."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ocl_recur.core.tasks import Task
from ocl_recur.core.validation import check_positive
from ocl_recur.learners.ncm import DEFAULT_EXEMPLARS_PER_CLASS, NearestMean
from ocl_recur.networks.base import Network

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ocl_recur.networks.torch.training_batch import TrainingBatch
    from ocl_recur.networks.torch.training_module import TrainingModule

PROJECTION_SIZE = 128  # the paper's output size of the projection head
MAX_PROJECTION_HIDDEN_SIZE = 512  # the head's hidden layer is as wide as the features, up to a ResNet-18's


class ContrastiveReplay(NearestMean, tag="scr"):
    """SCR (Mai et al., 2021): a supervised contrastive loss on new and replayed rows, and the nearest class mean.

    Each row has two views, the original and the augmented one. The loss draws a view's projection towards all other
    views of its class. The built-in network has no projection head, so there the loss applies to the features.

    Parameters
    ----------
    network
        The network to train, passed by the estimator.
    task
        Classification, passed by the estimator.
    temperature
        The divisor of the cosine similarities in the loss.
    exemplars
        The maximum number of replayed rows per class from which its mean is computed.
    """

    def __init__(
        self, network: Network, task: Task, temperature: float = 0.1, exemplars: int = DEFAULT_EXEMPLARS_PER_CLASS
    ) -> None:
        super().__init__(network, task, exemplars=exemplars)
        self.temperature = check_positive("temperature", temperature)

    def create_heads(self, feature_count: int, output_count: int) -> Mapping[str, "nn.Module"]:
        from torch import nn

        hidden_size = min(feature_count, MAX_PROJECTION_HIDDEN_SIZE)
        layers = nn.Linear(feature_count, hidden_size), nn.ReLU(), nn.Linear(hidden_size, PROJECTION_SIZE)
        return {"projection": nn.Sequential(*layers)}

    def compute_loss(self, module: "TrainingModule", batch: "TrainingBatch") -> "Tensor":
        import torch

        _, features = module.forward_with_features(torch.cat([batch.original_inputs, batch.inputs]))
        projections = module.extra_heads["projection"](features) if module.extra_heads else features
        projections, labels = torch.nn.functional.normalize(projections), batch.labels.repeat(2)
        # A view counts by its weight as an anchor, as a positive and as a negative.
        weights = batch.weights.repeat(2).clamp(min=torch.finfo(torch.float32).eps)
        is_same_view = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        similarities = projections @ projections.T / self.temperature
        log_normalizers = (similarities + weights.log()).masked_fill(is_same_view, -torch.inf).logsumexp(dim=1)
        positive_weights = weights * ((labels[:, None] == labels) & ~is_same_view)
        positive_similarities = (positive_weights * similarities).sum(dim=1) / positive_weights.sum(dim=1)
        return (weights * (log_normalizers - positive_similarities)).mean()
