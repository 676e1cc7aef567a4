"""A nearest-class-mean classifier for strategies whose model is trained to output embeddings rather than logits."""

import torch
from avalanche.models import SCRModel
from avalanche.training.plugins import CoPEPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn
from torch.nn import functional as F

from ocl_recur.state import Stateful

MEAN_UPDATE_RATE = 0.05  # per row: a mean covers about 20 rows of its class, so that it follows the changing embedding
TEMPERATURE = 0.05  # converts cosine similarities, which differ by tenths between classes, to logits


def has_cope_plugin(strategy: SupervisedTemplate) -> bool:
    return any(isinstance(plugin, CoPEPlugin) for plugin in strategy.plugins)


def outputs_embeddings(strategy: SupervisedTemplate) -> bool:
    """Return whether the strategy is SCR or CoPE, which update their classifier only at the end of an experience."""
    return isinstance(strategy.model, SCRModel) or has_cope_plugin(strategy)


def compute_embeddings(module: nn.Module, X: Tensor) -> Tensor:
    """Return the unit vectors by which the strategy of `module` classifies `X`."""
    return F.normalize((module.feature_extractor if isinstance(module, SCRModel) else module)(X).flatten(1).float())


class RunningClassMeans(Stateful, tag="running-class-means"):
    """Exponential moving averages of the embeddings of each class in the training minibatches."""

    def __init__(self) -> None:
        self.means = torch.zeros(0, 0)
        """Classes × embedding size. A class that has not occurred has zeros."""

    def compute_logits(self, embeddings: Tensor) -> Tensor:
        if not len(self.means):
            return embeddings.new_zeros(len(embeddings), 1)
        return embeddings @ F.normalize(self.means).T / TEMPERATURE

    def update(self, embeddings: Tensor, labels: Tensor) -> None:
        if (class_count := int(labels.max()) + 1) > len(self.means):
            previous_means, self.means = self.means, embeddings.new_zeros(class_count, embeddings.shape[1])
            self.means[: len(previous_means), : previous_means.shape[1]] = previous_means
        indicators = F.one_hot(labels.long(), len(self.means)).T.to(embeddings)
        counts = indicators.sum(dim=1, keepdim=True)
        self.means.lerp_(indicators @ embeddings / counts.clamp(min=1), 1 - (1 - MEAN_UPDATE_RATE) ** counts)
