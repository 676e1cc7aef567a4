"""One optimizer step on a loss that is written in PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ocl_recur.networks.loss import QuadraticPenalty
from ocl_recur.networks.torch.executor import ModuleExecutor
from ocl_recur.networks.torch.gradients import compute_autograd_gradient, compute_penalty_gradient
from ocl_recur.networks.torch.input_transform import InputTransform
from ocl_recur.networks.torch.module_state import ModuleState
from ocl_recur.networks.torch.training_batch import TrainingBatch
from ocl_recur.networks.torch.training_module import TrainingModule
from ocl_recur.rows import Rows, pad_columns

LossFunction = Callable[[TrainingModule, TrainingBatch], Tensor]


class StepResult(NamedTuple):
    gradient_norm: Tensor
    row_counts: np.ndarray
    """The rows passed forward, and those of them with gradients enabled."""


def build_step_arrays(
    state: ModuleState, rows: Rows, labels: np.ndarray, replay_counts: np.ndarray, output_count: int
) -> dict[str, np.ndarray]:
    """Return the arrays of which `run_step` makes its batch. `labels` are in the module's scale."""
    weights, heads = np.ones(len(rows)) if rows.weight is None else rows.weight, state.labelling_heads
    arrays = {"inputs": rows.X, "labels": labels, "weights": weights / weights.mean()}
    arrays["replay_counts"] = replay_counts
    arrays["labelling_indices"] = np.zeros(len(rows), np.int64) if heads is None else heads.get_row_heads(rows.row)
    if rows.note is not None:
        arrays["auxiliary"] = pad_columns(rows.note, max(rows.note.shape[1], output_count))
    if state.class_counts is not None:
        arrays["is_seen_class"] = state.class_counts > 0
    return arrays


def run_step(
    tensors: dict[str, Tensor],
    network: Any,
    executor: ModuleExecutor,
    state: ModuleState,
    compute_loss: LossFunction,
    new_count: int,
    averaging_rate: float,
    penalty: QuadraticPenalty | None,
) -> StepResult:
    """Train `state` on one batch. Its tensors keep their addresses, and nothing is read back from the device."""
    initial_row_counts = executor.row_counts.copy()
    executor.bind_tensors(state.weights, state.buffers)
    transform = InputTransform(executor, tensors, network.augmentation_function)
    batch = TrainingBatch(
        inputs=transform.augment(tensors["inputs"], tensors["labels"]),
        labels=tensors["labels"],
        is_replay=torch.arange(len(tensors["labels"]), device=executor.device) >= new_count,
        weights=tensors["weights"],
        new_count=new_count,
        class_count=network.output_count,
        is_seen_class=tensors.get("is_seen_class"),
        auxiliary=tensors.get("auxiliary"),
        replay_counts=tensors["replay_counts"],
        labelling_indices=tensors["labelling_indices"],
        raw_inputs=tensors["inputs"],
        transform=transform,
    )
    module = TrainingModule(executor, state, network.settings, tensors.get("mappings"))
    gradient = compute_autograd_gradient(executor, lambda: compute_loss(module, batch))
    if penalty is not None:
        gradient.vector.add_(compute_penalty_gradient(executor, penalty))
    rate = tensors["averaging_rate"][0] if "averaging_rate" in tensors else averaging_rate
    network.apply_gradient(state, gradient, rate)
    is_finite, heads, deltas = gradient.norm.isfinite(), state.labelling_heads, module.labelling_deltas
    if heads is not None and deltas is not None and deltas.grad is not None and module.labelling_features is not None:
        heads.step(deltas.grad, module.labelling_features, is_finite, rate)
    if state.buffers:
        state.update_buffers(executor, is_finite, rate)
    return StepResult(gradient.norm, executor.row_counts - initial_row_counts)
