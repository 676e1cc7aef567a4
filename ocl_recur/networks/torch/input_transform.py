"""Augmentation and scaling of a module's inputs, on its device."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ocl_recur.networks.torch.augmentation import compute_ramp, flip_and_shift
from ocl_recur.networks.torch.executor import ModuleExecutor
from ocl_recur.networks.torch.module_factory import summarize_error

Augmentation = Callable[[Tensor], Tensor]


class InputTransform:
    """Turns rows as the user gave them into inputs of the module.

    `tensors` are the device copies of `ModuleNetwork.get_transform_arrays`.
    """

    def __init__(self, executor: ModuleExecutor, tensors: Mapping[str, Tensor], function: Augmentation | None) -> None:
        self.executor, self.tensors, self.function = executor, tensors, function
        self.is_automatic = "is_allowed" in tensors
        """Whether the image recipe chooses the augmentation."""

    def fill_missing(self, X: Tensor) -> Tensor:
        """Return a copy of `X` with the scaler's centre, or else 0, for each non-finite value."""
        if "center" in self.tensors:
            return X.where(X.isfinite(), self.tensors["center"])
        return X.nan_to_num(0, 0, 0) if X.is_floating_point() else X.clone()

    def scale(self, X: Tensor) -> Tensor:
        """Return `X` scaled, in the dtype and the memory format of the module's inputs."""
        X = scale_inputs(X, self.tensors)
        return X.to(self.executor.dtype, memory_format=self.executor.memory_format)

    def augment(self, X: Tensor, labels: Tensor, function: Augmentation | None = None) -> Tensor:
        """Return a new view of `X`, scaled. `function` replaces the model's augmentation."""
        X = self.fill_missing(X)
        if (function := function or self.function) is not None:
            X = apply_augmentation(function, X)
        elif self.is_automatic:
            is_allowed = self.tensors["is_allowed"][labels]
            # A shallow module cannot become invariant, so augmentation helps it only against memorizing stored rows.
            if self.executor.layer_trace.is_shallow and "replay_counts" in self.tensors:
                probabilities = compute_ramp(self.tensors["replay_counts"])
                is_allowed = is_allowed & (torch.rand_like(probabilities) < probabilities)[:, None]
            X = flip_and_shift(X, is_allowed)
        return self.scale(X)


def scale_inputs(X: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
    """Apply the `center`, `inverse_scale` and `clip_limit` in `tensors`, where it has them."""
    if "center" in tensors:
        X = (X - tensors["center"]) * tensors["inverse_scale"]
    return X.clamp(-tensors["clip_limit"], tensors["clip_limit"]) if "clip_limit" in tensors else X


def apply_augmentation(function: Augmentation, X: Tensor) -> Tensor:
    """Return `function(X)`, or raise `ValueError` unless it is a tensor with as many rows."""
    try:
        with torch.no_grad():
            outputs = function(X)
    except Exception as error:
        raise ValueError(
            f"augmentation failed on a batch of shape {tuple(X.shape)}: {summarize_error(error)}"
        ) from error
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != X.shape[:1] or outputs.ndim != X.ndim:
        description = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs).__name__
        raise ValueError(f"augmentation must return a batch like its argument, {tuple(X.shape)}; got {description}")
    return outputs
