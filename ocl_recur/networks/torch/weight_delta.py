"""Snapshots of a large module, as quantized differences from base weights that all states share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocl_recur.networks.torch.tensors import tree_to_arrays, tree_to_tensors
from ocl_recur.state import Stateful

QUANTIZATION_GROUP_SIZE = 64  # weights per step size; limits the precision that one large difference costs the others
INT4_MAX_LEVEL, INT8_MAX_LEVEL = 7, 127  # quantization levels on each side of zero
MIN_QUANTIZED_WEIGHTS = 4096  # smaller tensors, such as biases, are sensitive to rounding and cheap to store exactly


def create_base_weights(weights: list[Tensor]) -> list[Tensor | None]:
    """Return a bfloat16 copy of each tensor that is large enough to quantize, and None for the others.

    Half precision is sufficient, because each delta includes the rounding error.
    """
    return [weight.bfloat16().clone() if weight.numel() >= MIN_QUANTIZED_WEIGHTS else None for weight in weights]


class QuantizedDelta(Stateful, tag="weight-delta"):
    """The quantized difference between weights and base weights. It is immutable, so copies of a state share it.

    A pretrained layer changes little, and takes 4 bits per weight. A randomly initialized layer takes 8.

    >>> weights = [torch.linspace(-1, 1, 5000)]
    >>> base = create_base_weights(weights)
    >>> trained = [weights[0] + 0.01 * weights[0].sin()]
    >>> bool((QuantizedDelta(trained, base, [True]).reconstruct_weights(base)[0] - trained[0]).abs().max() < 0.001)
    True
    """

    def __init__(
        self, weights: list[Tensor], base_weights: list[Tensor | None], pretrained_rates: Sequence[object]
    ) -> None:
        self.encoded_tensors: list[Any] = [
            weight.clone()
            if base is None
            else _quantize_tensor(weight - base, INT4_MAX_LEVEL if pretrained_rate else INT8_MAX_LEVEL)
            for weight, base, pretrained_rate in zip(weights, base_weights, pretrained_rates, strict=True)
        ]

    def reconstruct_weights(self, base_weights: list[Tensor | None]) -> list[Tensor]:
        """Return the base weights plus the dequantized differences, as new tensors."""
        return [
            encoded.clone()
            if base is None
            else _dequantize_tensor(*encoded)[: base.numel()].view(base.shape).add_(base)
            for encoded, base in zip(self.encoded_tensors, base_weights, strict=True)
        ]

    def __getstate__(self) -> dict[str, Any]:
        return tree_to_arrays(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(tree_to_tensors(state))


def _quantize_tensor(delta: Tensor, max_level: int) -> tuple[Tensor, Tensor, int]:
    """Return the codes of `delta`, each group's step size, and `max_level`.

    With 4-bit codes, each byte packs one code from the first half of `delta` and one from the second.
    """
    padding = -delta.numel() % (2 * QUANTIZATION_GROUP_SIZE)
    groups = pad(delta.flatten(), (0, padding)).view(2, -1, QUANTIZATION_GROUP_SIZE)
    step_sizes = groups.abs().amax(dim=2, keepdim=True) / max_level
    codes = (groups / step_sizes).nan_to_num_(0, 0, 0).round_().add_(max_level).to(torch.uint8)
    return codes[0] | codes[1] << 4 if max_level == INT4_MAX_LEVEL else codes, step_sizes, max_level


def _dequantize_tensor(codes: Tensor, step_sizes: Tensor, max_level: int) -> Tensor:
    """Invert `_quantize_tensor`. The result is flat, and includes the padding."""
    codes = torch.stack([codes & 15, codes >> 4]) if max_level == INT4_MAX_LEVEL else codes
    return codes.to(step_sizes.dtype).sub_(max_level).mul_(step_sizes).flatten()
