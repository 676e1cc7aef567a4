"""The default optimizer for a convolutional module that starts from random weights. A CUDA graph can capture it."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from ocl_recur.networks.torch.executor import ModuleExecutor
from ocl_recur.networks.torch.optimizers import DEFAULT_OPTIMIZER_NAME

MUON_MOMENTUM = 0.9
MUON_WEIGHT_DECAY = 0.02  # only bounds the weights on an endless stream: 0.3 costs seven points of accuracy
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_STEPS = 3
NORM_FLOOR = 1e-7  # avoids 0 / 0 for a weight with no gradient
ADAM_RATE, ADAM_WEIGHT_DECAY = 0.004, 0.05
# An output layer of this width gets `ADAM_RATE`. At that rate, a wider one would oscillate and a narrower one lag.
REFERENCE_FEATURE_COUNT = 128
MAX_WIDTH_FACTOR = 4.0


class MuonWithAdamW:
    """Muon (Jordan et al., 2024) for the weights of hidden layers, and AdamW for the other tensors.

    `torch.optim.Muon` takes only matrices, one at a time. This takes convolutions too, batched by shape.
    """

    name = DEFAULT_OPTIMIZER_NAME
    is_builtin_torch_class = True

    def __init__(self, executor: ModuleExecutor, muon_rate: float) -> None:
        self.parameters, self.muon_rate = executor.master_parameters, muon_rate
        layers = {
            id(parameter): layer
            for layer in executor.module.modules()
            if isinstance(layer, nn.Conv2d | nn.Linear)
            for parameter in layer.parameters(recurse=False)
            if parameter.ndim > 1
        }
        output_rate = ADAM_RATE * compute_width_factor(executor.layer_trace.feature_count)
        self.muon_groups: dict[tuple[int, int], list[int]] = defaultdict(list)
        """The indices of the parameters of each matrix shape."""
        self.adam_groups: dict[float, list[int]] = defaultdict(list)
        """The indices of the parameters of each learning rate."""
        for index, parameter in enumerate(executor.parameters):
            layer = layers.get(id(parameter))
            if layer is None or not (muon_rate or layer is executor.layer_trace.output_layer):
                self.adam_groups[ADAM_RATE].append(index)
            elif layer is executor.layer_trace.output_layer:
                self.adam_groups[output_rate].append(index)
            else:
                self.muon_groups[len(parameter), parameter[0].numel()].append(index)
        self.velocities = [
            self.parameters[indices[0]].new_zeros(len(indices), *shape) for shape, indices in self.muon_groups.items()
        ]
        self.adam_states = [
            [create_adam_state(self.parameters[index]) for index in indices] for indices in self.adam_groups.values()
        ]

    @torch.no_grad()
    def step(self, gradient: Tensor, used_mask: list[bool], learning_rate_scale: float) -> None:
        """Update the parameters from the flat `gradient`. The weights' average takes the place of a decaying rate."""
        parameters, gradients = self.parameters, gradient.split([parameter.numel() for parameter in self.parameters])
        for indices, velocity in zip(self.muon_groups.values(), self.velocities, strict=True):
            update = torch.stack([gradients[index] for index in indices]).view_as(velocity).to(velocity.dtype)
            update.lerp_(velocity.lerp_(update, 1 - MUON_MOMENTUM), MUON_MOMENTUM)
            # Without native bfloat16, as on most CPUs, float32 is several times faster.
            update = _orthogonalize(update.bfloat16() if update.is_cuda else update)
            update = update.to(velocity.dtype, memory_format=torch.contiguous_format)
            pairs = [
                (parameters[index], matrix) for index, matrix in zip(indices, update, strict=True) if used_mask[index]
            ]
            if weights := [weight for weight, _ in pairs]:
                rate = self.muon_rate * max(1, update.shape[1] / update.shape[2]) ** 0.5
                torch._foreach_mul_(weights, 1 - self.muon_rate * MUON_WEIGHT_DECAY)
                torch._foreach_add_(weights, [matrix.view_as(weight) for weight, matrix in pairs], alpha=-rate)
        for (rate, indices), states in zip(self.adam_groups.items(), self.adam_states, strict=True):
            entries = [
                (parameters[index], gradients[index].view_as(parameters[index]).to(parameters[index].dtype), *state)
                for index, state in zip(indices, states, strict=True)
                if used_mask[index]
            ]
            apply_adamw(entries, rate, ADAM_WEIGHT_DECAY)

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": [
                *self.velocities,
                *(tensor for group in self.adam_states for state in group for tensor in state),
            ]
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for tensor, saved_tensor in zip(self.state_dict()["state"], state["state"], strict=True):
            tensor.copy_(saved_tensor)


def compute_width_factor(feature_count: int) -> float:
    """Return the factor on the learning rate of an output layer with `feature_count` inputs."""
    ratio = REFERENCE_FEATURE_COUNT / feature_count
    return min(ratio, MAX_WIDTH_FACTOR) if ratio > 1 else ratio**0.5


def create_adam_state(parameter: Tensor) -> list[Tensor]:
    """Return the first moment, the second moment and the step count."""
    moments = [parameter.new_zeros(parameter.shape) for _ in range(2)]
    return [*moments, parameter.new_zeros((), dtype=torch.float32)]


def apply_adamw(entries: list[tuple[Tensor, ...]], rate: float, weight_decay: float) -> None:
    """Take a fused AdamW step. Each entry is a contiguous parameter, its gradient, and its `create_adam_state`."""
    if entries:
        parameters, gradients, first_moments, second_moments, step_counts = map(list, zip(*entries, strict=True))
        adamw(
            *(parameters, gradients, first_moments, second_moments, [], step_counts),
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=rate,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of each matrix (count × rows × columns) towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + NORM_FLOOR)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices
