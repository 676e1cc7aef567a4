"""The state of one concept's model on a user's module."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ocl_recur.networks.torch.cuda_graphs import GraphCache
from ocl_recur.networks.torch.executor import ModuleExecutor
from ocl_recur.networks.torch.labelling_heads import LabellingHeads
from ocl_recur.networks.torch.optimizers import Optimizer
from ocl_recur.networks.torch.tensors import clone_tree, get_training_dtype, map_tree, tree_to_arrays, tree_to_tensors
from ocl_recur.networks.torch.weight_delta import QuantizedDelta
from ocl_recur.state import Stateful

TENSOR_FIELDS = ("weights", "averaged_weights", "buffers", "averaged_buffers", "optimizer_state", "training_prior")


@dataclass(eq=False)
class ModuleState(Stateful, tag="module-state"):
    """The weights, buffers, optimizer state and scalers of one `ModuleNetwork` model.

    Training may modify tensors in place. Arrays are replaced, so copies can share them. The optimizer is created on the
    first step, because most snapshots are never trained.
    """

    caches = ("executor", "optimizer", "graphs")

    weights: list[Tensor]
    buffers: list[Tensor]
    averaged_weights: list[Tensor] = field(default_factory=list)
    """The moving average of the weights, which is used for prediction."""
    averaged_buffers: list[Tensor] = field(default_factory=list)
    """The buffers for `averaged_weights`. BatchNorm's statistics are averaged too, so that they match the weights."""
    delta: QuantizedDelta | None = None
    """Replaces `weights` and `averaged_weights` in a snapshot of a large module, which has no optimizer state."""
    optimizer_state: dict[str, Any] | None = None
    """The optimizer's `state_dict`, while `optimizer` is None."""
    input_scaler_state: np.ndarray | None = None
    target_scaler_state: np.ndarray | None = None
    """None, like `input_scaler_state`, until that scaler is first updated."""
    step_count: int = 0
    schedule_position: int = 0
    class_counts: np.ndarray | None = None
    """The weighted number of new rows for each logit. None before the first, and in regression."""
    training_prior: Tensor | None = None
    """The class frequencies of the latest batches, if the loss adjusts the logits by them."""
    labelling_heads: LabellingHeads | None = None
    """None while the state serves only one labelling."""
    executor: ModuleExecutor | None = None
    """The executor whose device holds the tensors, and whose parameters `optimizer` updates."""
    optimizer: Optimizer | None = None
    graphs: GraphCache | None = None
    """CUDA graphs, which hold the addresses of this state's tensors. Set it to None when replacing one of those."""

    def get_graphs(self, device: torch.device) -> GraphCache:
        if self.graphs is None:
            self.graphs = GraphCache(device)
            self.buffers, self.averaged_buffers = clone_tree(
                [self.buffers, self.averaged_buffers]
            )  # they may be shared
        return self.graphs

    def get_optimizer_state(self) -> dict[str, Any] | None:
        return self.optimizer_state if self.optimizer is None else self.optimizer.state_dict()

    def update_buffers(self, executor: ModuleExecutor, is_finite: Tensor, averaging_rate: float | Tensor) -> None:
        """Read the buffers from `executor` after training, and average BatchNorm's statistics at `averaging_rate`.

        If `is_finite` is false, floating-point buffers retain their previous values.
        """
        old_buffers, old_averages, new_buffers = self.buffers, self.averaged_buffers, executor.get_buffers()
        self.buffers, self.averaged_buffers = list(new_buffers), list(new_buffers)
        for index, (old, new) in enumerate(zip(old_buffers, new_buffers, strict=True)):
            if new.is_floating_point() and (new.shape, new.dtype) == (old.shape, old.dtype):
                buffer = self.buffers[index] = new.where(is_finite, old)
                is_batch_norm = executor.buffer_locations[index][0] in executor.batch_norm_layers
                self.averaged_buffers[index] = (
                    old_averages[index].lerp(buffer, averaging_rate) if is_batch_norm else buffer
                )
        if self.graphs is None:
            return
        if any(old.shape != new.shape for old, new in zip(old_buffers, new_buffers, strict=True)):
            self.graphs.is_capturable = False
            return
        old_tensors, new_tensors = [*old_buffers, *old_averages], [*self.buffers, *self.averaged_buffers]
        for dtype in {tensor.dtype for tensor in old_tensors}:  # one kernel for each dtype
            indices = [index for index, tensor in enumerate(old_tensors) if tensor.dtype == dtype]
            torch._foreach_copy_([old_tensors[index] for index in indices], [new_tensors[index] for index in indices])
        self.buffers, self.averaged_buffers = old_buffers, old_averages

    def move_to_executor(self, executor: ModuleExecutor) -> None:
        """Move the tensors to the device of `executor`, and reduce an optimizer of another executor to its state."""
        if self.executor is executor:
            return
        self.optimizer_state, self.optimizer, self.executor = self.get_optimizer_state(), None, executor
        self.weights, self.averaged_weights = map_tree(
            [self.weights, self.averaged_weights],
            lambda weight: weight.to(executor.device, get_training_dtype(weight.dtype)),
        )
        self.buffers, self.averaged_buffers = map_tree([self.buffers, self.averaged_buffers], executor.to_device)
        self.training_prior, self.graphs = map_tree(self.training_prior, executor.to_device), None
        if self.labelling_heads is not None:
            self.labelling_heads.move_to_device(executor.device)
        if self.delta is not None:
            self.delta.encoded_tensors = map_tree(self.delta.encoded_tensors, executor.to_device)

    def __getstate__(self) -> dict[str, Any]:
        return tree_to_arrays(super().__getstate__() | {"optimizer_state": self.get_optimizer_state()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {name: tree_to_tensors(state[name]) for name in TENSOR_FIELDS})
