"""Application of the labelling heads at a model's last linear layer, so that any loss and plugin sees their outputs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ocl_recur.avalanche.model_state import StrategyModel
from ocl_recur.networks.torch.labelling_heads import LabellingHeads
from ocl_recur.networks.torch.layer_trace import forward_with_layer_inputs, trace_layers
from ocl_recur.state import Stateful

PROBE_ROWS = 2
MIN_SHARED_HIDDEN_LAYERS = 2  # with one, a separate network for each domain is far more accurate
MAX_MASKED_LOGIT = -100.0  # `IncrementalClassifier` gives -1000 to a class that it has not enabled
LOGIT_TOLERANCE = 0.05  # allows for half precision


class ImageModelTrace(NamedTuple):
    class_count: int
    output_layer_name: str | None
    """The linear layer that outputs the logits. None if there is none, or if the model is too shallow to share."""


def trace_image_model(model: StrategyModel, X: Tensor) -> ImageModelTrace | None:
    """Describe the model if it is convolutional and `X` is a batch of images. Otherwise return None."""
    module, X = model.module, X[:PROBE_ROWS]
    if X.ndim != 4 or model.class_means is not None:  # SCR has its own augmentation
        return None
    with model.use_eval_mode():
        if not trace_layers(module, X.clone(), module).takes_images:
            return None
        outputs, layer, features = forward_with_layer_inputs(module, lambda: module(X.clone()))
        is_affine = isinstance(layer, nn.Linear) and layer.bias is not None and not model.train_eval_modules
        hidden_count = sum(isinstance(other, nn.Conv2d | nn.Linear) for other in model.submodules) - 1
        is_shareable = is_affine and hidden_count >= MIN_SHARED_HIDDEN_LAYERS
        if layer is None or not is_shareable or (logits := layer(features)).shape != outputs.shape:
            return ImageModelTrace(outputs.shape[1], None)
        is_masked = outputs <= MAX_MASKED_LOGIT
        expected, actual = (
            values.float().masked_fill(is_masked, -torch.inf).softmax(1) for values in (logits, outputs)
        )
        is_last = torch.allclose(expected, actual, rtol=LOGIT_TOLERANCE)
    name = next(name for name, submodule in module.named_modules() if submodule is layer)
    return ImageModelTrace(outputs.shape[1], name if is_last else None)


class OutputLayer(Stateful, tag="output-layer"):
    """The last linear layer of `module`, and the heads of the conflicting labellings.

    During an iteration the layer has the shared weights. Between iterations the active head is folded into them, so
    that the module predicts the active concept.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.heads: LabellingHeads | None = None
        self.shared_weights: list[Tensor] = []
        """The layer's weight and bias, while a head is folded in."""

    @property
    def layer(self) -> nn.Linear:
        """The layer is looked up on each use, because a growing classifier replaces it."""
        return self.module.get_submodule(self.name)  # type: ignore[return-value]

    def apply_heads(self, logits: Tensor, features: Tensor, deltas: Tensor) -> Tensor:
        """Return rows × heads × labels from the layer's outputs and inputs."""
        assert self.heads is not None
        mappings = torch.from_numpy(self.heads.mappings).to(deltas)
        return self.heads.apply_heads(logits.to(deltas), features.to(deltas), mappings, deltas)

    def compute_head_logits(self, forward: Callable[[], object]) -> Tensor:
        """Call `forward` without a folded head, and return rows × heads × labels under the averaged deltas."""
        captured: list[tuple[Tensor, Tensor]] = []
        was_folded = bool(self.shared_weights)
        self.unfold_head()
        with self.layer.register_forward_hook(lambda _, inputs, outputs: captured.append((outputs.clone(), inputs[0]))):
            forward()
        if was_folded:
            self.fold_active_head()
        logits, features = captured[-1]
        return logits[:, None] if self.heads is None else self.apply_heads(logits, features, self.heads.averaged_deltas)

    @torch.no_grad()
    def fold_active_head(self) -> None:
        """Replace the layer's weights with those that compute the active head, which is an affine map of the inputs."""
        if self.heads is None or not self.heads.active_index or self.shared_weights:
            return
        weight, bias = self.layer.weight.data, self.layer.bias.data
        self.shared_weights = [weight.clone(), bias.clone()]
        # The head's output for a zero input is its bias, and that for a unit vector adds a column of its weight.
        unit_outputs = torch.cat([bias[None], weight.T + bias])
        unit_inputs = torch.eye(weight.shape[1] + 1, device=weight.device)[:, 1:]
        outputs = self.apply_heads(unit_outputs, unit_inputs, self.heads.deltas)[:, self.heads.active_index]
        weight[:], bias[:] = (outputs[1:] - outputs[0]).T, outputs[0]

    def unfold_head(self) -> None:
        """Restore the shared weights. The layer may have grown since they were folded."""
        for parameter, shared in zip((self.layer.weight, self.layer.bias), self.shared_weights, strict=False):
            parameter.data[: len(shared)] = shared
        self.shared_weights = []
