"""Discovery of a module's first and last layers by running it, since their order of definition proves nothing."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from ocl_recur.networks.torch.weight_swapping import use_forward_pre_hook

MIN_IMAGE_SIDE = 8  # a smaller grid is seldom a picture, and is too small to shift
MAX_SHALLOW_HIDDEN_WEIGHTS = 10_000  # about two narrow convolutions


class LayerTrace(NamedTuple):
    output_layer: nn.Module | None
    """The last linear or convolutional layer to run."""
    feature_count: int
    takes_images: bool
    """Whether the rows are channels × height × width, and pass through a 2-D convolution."""
    has_direct_convolution: bool
    """Whether the first layer is such a convolution, and gets the rows unchanged."""
    is_shallow: bool
    """Whether the output layer has most of the weights, and the other layers are too small for several domains."""


def trace_layers(module: nn.Module, X: Tensor, forward: Callable[[Tensor], Tensor]) -> LayerTrace:
    """Run `forward(X)`, which calls `module` in evaluation mode, and describe the layers that ran."""
    direct_flags, version = [], X._version

    def record_convolution(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        direct_flags.append(bool(arguments) and arguments[0] is X and X._version == version)

    convolutions = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]
    with torch.no_grad(), use_forward_pre_hook(convolutions, record_convolution):
        _, layer, inputs = forward_with_layer_inputs(module, lambda: forward(X))
    is_image = X.ndim == 4 and X.is_floating_point() and min(X.shape[2:]) >= MIN_IMAGE_SIDE
    output_weight_count = 0 if layer is None else sum(map(Tensor.numel, layer.parameters()))
    hidden_weight_count = sum(map(Tensor.numel, module.parameters())) - output_weight_count
    return LayerTrace(
        layer,
        feature_count=pool_features(layer, inputs).shape[1],
        takes_images=is_image and bool(direct_flags),
        has_direct_convolution=any(direct_flags[:1]),
        is_shallow=hidden_weight_count < min(output_weight_count, MAX_SHALLOW_HIDDEN_WEIGHTS),
    )


def forward_with_layer_inputs(
    module: nn.Module, forward: Callable[[], Tensor]
) -> tuple[Tensor, nn.Module | None, Tensor]:
    """Return `forward()`, and the last linear or convolutional layer of `module` to run, with its inputs.

    If there is no such layer, the outputs stand for its inputs.
    """
    last_call: list[tuple[nn.Module, Tensor]] = []

    def record_inputs(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        last_call[:] = [(layer, inputs) for inputs in arguments[:1]]

    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | _ConvNd)]
    with use_forward_pre_hook(layers, record_inputs):
        outputs = forward()
    row_count = len(outputs) if outputs.ndim else 1
    if not last_call or len(last_call[0][1]) % row_count:
        return outputs, None, outputs
    layer, inputs = last_call[0]
    return outputs, layer, inputs if len(inputs) == row_count else inputs.unflatten(0, (row_count, -1))


def pool_features(layer: nn.Module | None, inputs: Tensor) -> Tensor:
    """Return the `inputs` of `layer` as rows × features, averaged over any positions."""
    if inputs.ndim <= 2 or layer is None:
        return inputs.reshape(len(inputs), -1)
    return inputs.flatten(1, -2).mean(dim=1) if isinstance(layer, nn.Linear) else inputs.flatten(2).mean(dim=2)
