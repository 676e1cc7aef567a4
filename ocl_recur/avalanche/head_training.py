"""One training step of a shared network, in which each row passes through the head of its own labelling."""

import numpy as np
import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from ocl_recur.avalanche.output_layer import OutputLayer
from ocl_recur.avalanche.replay_trainer import ReplayTrainer, has_replay_batch
from ocl_recur.networks.torch.image_loss import compute_logit_adjustment, update_training_prior
from ocl_recur.pool.shared.tracker import DELETED_HEAD


def has_default_loss(strategy: SupervisedTemplate) -> bool:
    """Return whether the strategy minimizes unweighted cross-entropy, and so has no bias correction of its own."""
    methods = ("training_epoch", "criterion")
    has_default_loop = all(getattr(type(strategy), name) is getattr(SupervisedTemplate, name) for name in methods)
    criterion = strategy._criterion
    return has_default_loop and type(criterion) in (nn.CrossEntropyLoss, nn.NLLLoss) and criterion.weight is None


class HeadTrainingHook:
    """Replaces the outputs of the model's last layer from its creation until `finish_step`.

    The first forward pass with gradients is that of the minibatch, and the second that of a separate replay batch.
    `loaded_positions` has indices in the minibatch and their stream positions. A row of unknown position, such as one
    from another plugin's buffer, gets the active head.
    """

    def __init__(
        self,
        strategy: SupervisedTemplate,
        replay_trainer: ReplayTrainer,
        output_layer: OutputLayer,
        training_prior: Tensor,
        loaded_positions: tuple[np.ndarray, np.ndarray] | None,
    ) -> None:
        self.strategy, self.replay_trainer, self.output_layer = strategy, replay_trainer, output_layer
        self.heads, self.training_prior, self.loaded_positions = output_layer.heads, training_prior, loaded_positions
        self.deltas = None if self.heads is None else self.heads.deltas.detach().requires_grad_()
        self.features: list[Tensor] = []
        """The layer's inputs in each forward pass with gradients."""
        # A function, unlike a bound method, is not copied when another plugin copies the model.
        self.handle = output_layer.layer.register_forward_hook(
            lambda _, inputs, logits: self._map_logits(inputs[0], logits)
        )

    def finish_step(self, averaging_rate: float) -> None:
        """Remove the hook, and train the heads' deltas, which the strategy's optimizer does not have."""
        self.handle.remove()
        if self.heads is not None and self.deltas is not None and (gradient := self.deltas.grad) is not None:
            self.heads.step(gradient, self.features[0].to(gradient), gradient.isfinite().all(), averaging_rate)

    def _map_logits(self, features: Tensor, logits: Tensor) -> Tensor:
        pass_index = len(self.features) if torch.is_grad_enabled() else None
        self.features += [] if pass_index is None else [features.detach()]
        row_heads = torch.from_numpy(self._find_row_heads(len(logits), pass_index)).to(logits.device)
        outputs = logits
        if pass_index == 0 and has_default_loss(self.strategy) and len(logits) == len(self.strategy.mb_y):
            outputs = logits + self._update_logit_adjustment(row_heads)
        if self.deltas is not None:
            outputs = self.output_layer.apply_heads(outputs, features, self.deltas)[
                torch.arange(len(logits)), row_heads
            ]
        return outputs.to(logits.dtype)

    def _find_row_heads(self, row_count: int, pass_index: int | None) -> np.ndarray:
        heads, strategy, trainer = self.heads, self.strategy, self.replay_trainer
        if heads is None:
            return np.zeros(row_count, np.int64)
        row_heads = np.full(row_count, heads.active_index)
        if pass_index == 0 and row_count == len(strategy.mb_y):
            row_heads[trainer.get_replay_slice(strategy)] = heads.get_row_heads(trainer.minibatch_positions)
            if self.loaded_positions is not None:
                indices, positions = self.loaded_positions
                row_heads[indices + trainer.count_prepended_rows(strategy)] = heads.get_row_heads(positions)
        elif pass_index == 1 and has_replay_batch(strategy):
            positions = trainer.replay_batch_positions
            row_heads[row_count - len(positions) :] = heads.get_row_heads(positions)
        return np.where(row_heads == DELETED_HEAD, heads.active_index, row_heads)

    def _update_logit_adjustment(self, row_heads: Tensor) -> Tensor:
        prior = self.training_prior
        mappings = None if self.heads is None else torch.from_numpy(self.heads.mappings).to(prior)
        frequencies = prior.new_zeros(1 if mappings is None else len(mappings), len(prior))
        frequencies.index_put_(
            (row_heads, self.strategy.mb_y.long()), prior.new_tensor(1 / len(row_heads)), accumulate=True
        )
        return compute_logit_adjustment(update_training_prior(prior, frequencies, mappings))
