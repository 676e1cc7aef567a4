"""Flat gradients of a module, clipped and cleared of non-finite values without synchronizing with the device."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ocl_recur.networks.loss import QuadraticPenalty
from ocl_recur.networks.torch.device_loss import DeviceLoss
from ocl_recur.networks.torch.executor import ModuleExecutor
from ocl_recur.networks.torch.module_factory import disable_autocast
from ocl_recur.networks.torch.tensors import copy_to_device, replace_masked_logits

MAX_GRADIENT_NORM = 1e3  # far above a normal norm; keeps one outlier from dominating Adam's moments for many steps
FLOAT16_LOSS_SCALE = 256.0  # prevents underflow of small gradients in a float16 backward pass


class FlatGradient(NamedTuple):
    vector: Tensor
    """The clipped gradient, or zeros after an overflow."""
    used_mask: list[bool]
    """Whether each parameter received a gradient."""
    norm: Tensor
    """The norm before clipping, which is not finite after an overflow."""


def compute_flat_gradient(
    executor: ModuleExecutor, X: Tensor, loss: DeviceLoss, row_slice: slice, output_count: int
) -> FlatGradient:
    """Compute the gradient of `loss` on `X[row_slice]` with respect to the weights bound to `executor`.

    Only the module's first `output_count` outputs enter the loss.
    """
    _clear_gradients(executor)
    with executor.enter_training_autocast():
        logits = executor.forward(X[row_slice].clone(), training=True)
    logits = logits if logits.shape[1] == output_count else logits[:, :output_count]
    with disable_autocast(executor.device):
        outputs = logits.detach().to(executor.dtype_reference.dtype)
        outputs = outputs if loss.distillation_targets is None else replace_masked_logits(outputs)
        output_gradients = loss.compute_output_gradients(outputs, row_slice)
        scale = FLOAT16_LOSS_SCALE if logits.dtype == torch.float16 else 1
        return _backpropagate(executor, logits, output_gradients if scale == 1 else output_gradients * scale, scale)


def compute_autograd_gradient(executor: ModuleExecutor, compute_loss: Callable[[], Tensor]) -> FlatGradient:
    """Compute the gradient of the scalar `compute_loss()` with respect to the weights bound to `executor`."""
    _clear_gradients(executor)
    executor.cast_master_parameters()  # the loss may call the module's layers directly
    executor.set_training_mode(True)
    loss = validate_loss(compute_loss())
    may_use_float16 = executor.half_precision_masters or torch.is_autocast_enabled(executor.device.type)
    scale = FLOAT16_LOSS_SCALE if may_use_float16 else 1
    with disable_autocast(executor.device):
        return _backpropagate(executor, loss, torch.full_like(loss, scale), scale)


def validate_loss(loss: object) -> Tensor:
    """Return `loss`, the result of a learner's `compute_loss`, or raise an error if it has no gradient."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        description = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"compute_loss must return a scalar tensor; got {description}")
    if not loss.requires_grad:
        raise ValueError("compute_loss must return a tensor that depends on the module's weights")
    return loss


def _clear_gradients(executor: ModuleExecutor) -> None:
    executor.returned_losses.clear()
    for parameter in executor.parameters:
        parameter.grad = None


def _backpropagate(executor: ModuleExecutor, outputs: Tensor, output_gradients: Tensor, scale: float) -> FlatGradient:
    """Backpropagate from `outputs`, whose gradients are multiplied by `scale`, and from the module's own losses."""
    losses, executor.returned_losses = executor.returned_losses, []
    loss_gradients = [torch.full_like(loss, scale) for loss in losses]
    torch.autograd.backward([outputs, *losses], [output_gradients.to(outputs.dtype), *loss_gradients])
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in executor.parameters]
    flat_gradient = flatten_tensors(gradients).to(executor.dtype_reference.dtype)
    flat_gradient = flat_gradient if scale == 1 else flat_gradient.div_(scale)
    norm = flat_gradient.dot(flat_gradient).sqrt_()
    if executor.batch_norm_layers:
        norm += torch.cat(executor.get_running_variances()).max() * 0  # NaN if any is infinite
    flat_gradient.div_(norm.div(MAX_GRADIENT_NORM).clamp_(min=1)).nan_to_num_(0, 0, 0)
    return FlatGradient(flat_gradient, [parameter.grad is not None for parameter in executor.parameters], norm)


def compute_penalty_gradient(executor: ModuleExecutor, penalty: np.ndarray | QuadraticPenalty) -> Tensor:
    """Return the flat gradient of `penalty` at the bound weights. An array is already a gradient."""
    if not isinstance(penalty, QuadraticPenalty):
        return copy_to_device(penalty, executor.device, executor.dtype_reference.dtype)
    anchor = executor.get_cached_tensor("anchor", penalty.anchor)
    importance = executor.get_cached_tensor("importance", penalty.importance)
    return flatten_tensors(executor.get_weights()).sub_(anchor).mul_(importance).mul_(penalty.strength)


def flatten_tensors(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
