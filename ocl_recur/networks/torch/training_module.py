"""The `module` argument of `TorchLearner.compute_loss`."""

from typing import Any

import torch
from torch import Tensor, nn

from ocl_recur.networks.torch.executor import ModuleExecutor
from ocl_recur.networks.torch.module_state import ModuleState
from ocl_recur.networks.torch.settings import ModuleSettings
from ocl_recur.networks.torch.tensors import replace_masked_logits


class TrainingModule:
    """The user's module in training mode, with the weights of the state that is being trained.

    Calling it returns rows × outputs, in at least float32. Any other attribute is that of the user's module.
    """

    def __init__(
        self, executor: ModuleExecutor, state: ModuleState, settings: ModuleSettings, mappings: Tensor | None
    ) -> None:
        self.executor, self.state, self.settings = executor, state, settings
        self.labelling_heads, self.labelling_mappings = state.labelling_heads, mappings
        self.labelling_deltas = None if self.labelling_heads is None else self.labelling_heads.deltas.detach()
        if self.labelling_deltas is not None:
            self.labelling_deltas.requires_grad_()
        self.labelling_features: Tensor | None = None
        """The features to which the labelling heads were last applied."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.executor.user_module, name)

    def __getitem__(self, index: int | slice) -> nn.Module:
        return self.executor.user_module[index]

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._apply_active_head(*self.compute_shared_outputs(inputs, self.labelling_heads is not None))

    @property
    def extra_heads(self) -> nn.ModuleDict:
        """The modules that `TorchLearner.create_heads` returned, by name."""
        return self.executor.extra_heads

    def forward_with_features(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, and the features: the inputs of the module's last layer, rows × features.

        Parameters
        ----------
        inputs
            A batch such as `batch.inputs`.
        """
        outputs, features = self.compute_shared_outputs(inputs, needs_features=True)
        return self._apply_active_head(outputs, features), features

    def forward_average(self, inputs: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        """Return the outputs and the features of the averaged network, which makes the predictions. No gradient flows.

        Parameters
        ----------
        inputs
            A batch such as `batch.inputs`.
        training
            Whether it runs in training mode, where BatchNorm uses the batch's statistics. Its own stay unchanged.
        """
        with torch.no_grad(), self.executor.use_tensors(self.state.averaged_weights, self.state.averaged_buffers):
            outputs, features = self.compute_shared_outputs(inputs, needs_features=True, training=training)
            return self._apply_active_head(outputs, features, is_averaged=True), features

    def compute_shared_outputs(self, inputs: Tensor, needs_features: bool, training: bool = True) -> tuple[Tensor, Any]:
        """Return the module's own outputs, and its features or None."""
        executor, dtype = self.executor, self.executor.dtype_reference.dtype
        with executor.enter_training_autocast():
            outputs, features = executor.forward_with_features(executor.copy_inputs(inputs), training, needs_features)
        return replace_masked_logits(outputs.to(dtype)), None if features is None else features.to(dtype)

    def apply_labelling_heads(self, logits: Tensor, features: Tensor, is_averaged: bool = False) -> Tensor:
        """Return rows × labelling heads × labels."""
        heads, mappings, deltas = self.labelling_heads, self.labelling_mappings, self.labelling_deltas
        if heads is None or mappings is None or deltas is None:
            return logits[:, None]
        if not is_averaged:
            self.labelling_features = features.detach()
        return heads.apply_heads(logits, features, mappings, heads.averaged_deltas if is_averaged else deltas)

    def _apply_active_head(self, outputs: Tensor, features: Tensor, is_averaged: bool = False) -> Tensor:
        if self.labelling_heads is None or not self.labelling_heads.active_index:
            return outputs
        logits = self.apply_labelling_heads(outputs, features, is_averaged)[:, self.labelling_heads.active_index]
        return torch.cat([logits, outputs[:, logits.shape[1] :]], dim=1)
