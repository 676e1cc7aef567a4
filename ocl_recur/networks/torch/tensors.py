"""Copying and conversion of tensors. A tree is any nesting of dicts, lists and tuples, with tensors as leaves."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import nn

# Stores bfloat16, which NumPy lacks. It is unambiguous, because torch has no uint16 arithmetic to train with.
BFLOAT16_STORAGE_DTYPE = np.dtype(np.uint16)
MASKED_LOGIT = -1e4  # stands for -inf: its probability is 0, and its product with 0 is not NaN


def map_tree(tree: Any, function: Callable[[Any], Any], leaf_type: type = torch.Tensor) -> Any:
    """Return a new tree with `function` applied to every leaf of type `leaf_type`."""
    if isinstance(tree, leaf_type):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_tree(value, function, leaf_type) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)([map_tree(value, function, leaf_type) for value in tree])
    return tree


def clone_tree(tree: Any) -> Any:
    """Return a detached copy of every tensor in `tree`, such as an optimizer's `state_dict()`.

    >>> original = {"moments": [torch.zeros(2)]}
    >>> snapshot = clone_tree(original)
    >>> _ = original["moments"][0].add_(1)
    >>> snapshot
    {'moments': [tensor([0., 0.])]}
    """
    return map_tree(tree, lambda tensor: tensor.detach().clone())


def copy_to_device(values: np.ndarray, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Return a copy of `values` on `device`. On CUDA, the transfer does not wait for queued kernels."""
    return torch.from_numpy(values.copy()).to(dtype).to(device, non_blocking=device.type == "cuda")


def stage_array(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return a host copy of `array`. For CUDA it is pinned, so that its transfer does not wait for queued kernels."""
    if device.type != "cuda":
        return torch.from_numpy(array.copy())
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    tensor.numpy()[...] = array
    return tensor


def upload_arrays(arrays: dict[str, np.ndarray], device: torch.device) -> dict[str, torch.Tensor]:
    is_cuda = device.type == "cuda"
    return {name: stage_array(array, device).to(device, non_blocking=is_cuda) for name, array in arrays.items()}


def start_download(tensors: list[torch.Tensor]) -> Callable[[], list[np.ndarray]]:
    """Start copying `tensors` to the host. The returned function waits for them, but not for later kernels."""
    device = tensors[0].device
    copies = [tensor.to("cpu", non_blocking=device.type == "cuda") for tensor in tensors]
    event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait_for_arrays() -> list[np.ndarray]:
        if event is not None:
            event.synchronize()
        return [tensor.numpy() for tensor in copies]

    return wait_for_arrays


def replace_masked_logits(logits: torch.Tensor) -> torch.Tensor:
    return logits.masked_fill(logits.isneginf(), MASKED_LOGIT)


def get_training_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype for training weights of `dtype`: at least float32, or most updates would round to zero."""
    return torch.promote_types(dtype, torch.float32)


def get_promoted_dtype(tensors: list[torch.Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, (tensor.dtype for tensor in tensors))


def tree_to_arrays(tree: Any) -> Any:
    """Return `tree` with its tensors converted to contiguous NumPy arrays, for a checkpoint."""

    def to_array(tensor: torch.Tensor) -> np.ndarray:
        tensor = tensor.detach().cpu().contiguous()
        return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()

    return map_tree(tree, to_array)


def tree_to_tensors(tree: Any) -> Any:
    """Return `tree` with its NumPy arrays copied to CPU tensors. This is the inverse of `tree_to_arrays`."""

    def to_tensor(array: np.ndarray) -> torch.Tensor:
        return (
            torch.tensor(array).view(torch.bfloat16) if array.dtype == BFLOAT16_STORAGE_DTYPE else torch.tensor(array)
        )

    with torch.inference_mode(False):  # tensors created in inference mode cannot be trained
        return map_tree(tree, to_tensor, np.ndarray)


def find_frozen_submodules(module: nn.Module) -> list[nn.Module]:
    """Return the outermost submodules that have parameters, but no trainable one."""
    is_trainable = [parameter.requires_grad for parameter in module.parameters()]
    if is_trainable and not any(is_trainable):
        return [module]
    return list(dict.fromkeys(frozen for child in module.children() for frozen in find_frozen_submodules(child)))
