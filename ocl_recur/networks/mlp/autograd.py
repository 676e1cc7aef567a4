"""The built-in network in PyTorch, for a learner whose loss needs autograd. The optimizer stays that of the kernels."""

import warnings
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ocl_recur.networks.base import ModelState
from ocl_recur.networks.mlp import kernels
from ocl_recur.networks.mlp.kernels import ParameterRow
from ocl_recur.networks.mlp.training import MAX_STANDARDIZED_TARGET
from ocl_recur.networks.torch.gradients import validate_loss
from ocl_recur.networks.torch.input_transform import Augmentation, apply_augmentation
from ocl_recur.networks.torch.module_factory import disable_autocast
from ocl_recur.networks.torch.randomness import SEED_LIMIT, fork_global_rngs
from ocl_recur.networks.torch.training_batch import TrainingBatch
from ocl_recur.preprocessing import scaling
from ocl_recur.rows import Rows, pad_columns

CPU = torch.device("cpu")


class MLPTrainingModule:
    """One state of an `MLPNetwork`, with the methods of a `TrainingModule` and of an `InputTransform`.

    Its inputs are the standardized features and their ramps.
    """

    extra_heads: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, network: Any, state: ModelState) -> None:
        self.network, self.state = network, state
        self.weights = [tensor.requires_grad_() for tensor in self._get_layer_tensors(ParameterRow.WEIGHTS)]

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.forward_with_features(inputs)[0]

    def parameters(self) -> list[Tensor]:
        return self.weights

    def forward_with_features(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return _forward(self.weights, inputs)

    def forward_average(self, inputs: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        return _forward(self._get_layer_tensors(ParameterRow.AVERAGE), inputs.detach())

    def fill_missing(self, X: Tensor) -> Tensor:
        return X  # `scale` replaces the missing values

    def scale(self, X: Tensor) -> Tensor:
        inputs = self.network.compute_activations([self.state], X.numpy(), depth=0, width=len(self.weights[0]))
        return torch.from_numpy(inputs[:, 0]).clone()

    def augment(self, X: Tensor, labels: Tensor, function: Augmentation | None = None) -> Tensor:
        return self.scale(X if function is None else apply_augmentation(function, X.clone()))

    def _get_layer_tensors(self, row: ParameterRow) -> list[Tensor]:
        layers = kernels.get_layer_views(self.state.parameter_state[row], self.network.shape)
        return [torch.from_numpy(layer).clone() for layer in layers]  # aligned, so that rounding is reproducible


def compute_autograd_gradient(
    network: Any,
    state: ModelState,
    rows: Rows,
    new_count: int,
    replay_counts: np.ndarray,
    compute_loss: Callable[[Any, TrainingBatch], Tensor],
    rng: np.random.Generator,
    is_torch_only: bool,
) -> np.ndarray:
    """Return the gradient of `compute_loss(module, batch)` in the layout of the flat weights.

    `is_torch_only` states that the loss uses no other global generator.
    """
    with (
        fork_global_rngs(int(rng.random() * SEED_LIMIT), CPU, is_torch_only),
        torch.inference_mode(False),
        disable_autocast(CPU),
    ):
        module: Any = MLPTrainingModule(network, state)
        output_count, is_classification = network.output_count, network.is_classification
        raw_inputs = torch.from_numpy(rows.X.astype(float))
        weights = np.ones(len(rows)) if rows.weight is None else rows.weight / rows.weight.mean()
        is_seen_class = np.ones(output_count, bool)
        is_seen_class[state.unseen_classes] = False
        batch = TrainingBatch(
            inputs=module.scale(raw_inputs),
            labels=torch.from_numpy(rows.y.astype(np.int64)) if is_classification else _scale_targets(state, rows.y),
            is_replay=torch.from_numpy(np.arange(len(rows)) >= new_count),
            weights=torch.from_numpy(weights).float(),
            new_count=new_count,
            class_count=output_count,
            is_seen_class=torch.from_numpy(is_seen_class) if is_classification else None,
            auxiliary=_convert_auxiliary_data(rows.note, output_count),
            replay_counts=torch.from_numpy(replay_counts).float(),
            labelling_indices=torch.from_numpy(np.zeros(len(rows), np.int64)),
            raw_inputs=raw_inputs,
            transform=module,
        )
        loss = validate_loss(compute_loss(module, batch))
        gradients = torch.autograd.grad(loss, module.weights, materialize_grads=True)
    gradient = np.concatenate([layer_gradient.numpy().ravel() for layer_gradient in gradients])
    if np.isfinite(gradient).all():
        return gradient
    warnings.warn("the gradient of compute_loss was not finite and was set to zero", RuntimeWarning, stacklevel=1)
    return np.zeros_like(gradient)


def _scale_targets(state: ModelState, y: np.ndarray) -> Tensor:
    center, inverse_scale = state.target_scaler_state[[scaling.CENTER, scaling.INVERSE_SCALE]]
    targets = ((y - center) * inverse_scale).clip(-MAX_STANDARDIZED_TARGET, MAX_STANDARDIZED_TARGET)
    return torch.from_numpy(targets).float()


def _convert_auxiliary_data(values: np.ndarray | None, output_count: int) -> Tensor | None:
    if values is None:
        return None
    return torch.from_numpy(pad_columns(values, max(values.shape[1], output_count)).astype(np.float32))


def _forward(weights: list[Tensor], inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs, and the activations of the second hidden layer."""
    w1, b1, w2, b2, w3, b3 = weights
    features = b2.addmm(b1.addmm(inputs, w1).relu(), w2).relu()
    return b3.addmm(features, w3), features
