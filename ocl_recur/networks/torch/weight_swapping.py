"""Running one module instance with other weights, for `ModuleExecutor` and the Avalanche plugin.

Only a tensor's data is replaced, so optimizers and tied layers keep their references, and nothing is copied.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def locate_tensors(module: nn.Module, names: Iterable[str]) -> list[tuple[nn.Module, str]]:
    """Return the submodule and the attribute name for each dotted name of a parameter or buffer of `module`."""
    submodules = dict(module.named_modules())
    return [(submodules[path], attribute) for path, _, attribute in (name.rpartition(".") for name in names)]


def bind_tensor_data(tensors: Iterable[Tensor], values: Iterable[Tensor]) -> None:
    """Make each of `tensors` share the data of the corresponding tensor in `values`, and clear the autocast cache."""
    for tensor, value in zip(tensors, values, strict=True):
        tensor.data = value
    torch.clear_autocast_cache()  # it is keyed by tensor identity, and would return casts of the previous data


@contextmanager
def swap_tensor_data(tensors: Sequence[Tensor], values: Iterable[Tensor]) -> Iterator[None]:
    """Apply `bind_tensor_data` for the duration of the context, and restore the original data on exit."""
    original_values = [tensor.data for tensor in tensors]
    try:
        bind_tensor_data(tensors, values)
        yield
    finally:
        bind_tensor_data(tensors, original_values)


@contextmanager
def use_forward_pre_hook(layers: Iterable[nn.Module], hook: Callable[..., None]) -> Iterator[None]:
    """Register `hook` as a forward pre-hook of each of `layers` for the duration of the context."""
    handles = [layer.register_forward_pre_hook(hook) for layer in layers]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
