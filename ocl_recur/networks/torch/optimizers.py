"""The default optimizer for a user's module, and an adapter for a user's optimizer. Both take a flat gradient."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from ocl_recur.networks.torch.randomness import is_builtin_torch_class
from ocl_recur.networks.torch.tensors import get_promoted_dtype

DEFAULT_OPTIMIZER_NAME = "the default"
ADAM_BETA2 = 0.99  # below Adam's usual 0.999, because the objective is non-stationary
ADAM_EPSILON = 1e-8
DENORMAL_GUARD = 1e-15  # keeps the moments of dead units from decaying into denormals, on which a CPU is much slower


class Optimizer(Protocol):
    name: str
    is_builtin_torch_class: bool

    def step(self, gradient: Tensor, used_mask: list[bool], learning_rate_scale: float) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class FlatAdamW:
    """`torch.optim.AdamW` without momentum, with a learning rate and a weight decay for each tensor.

    A state takes only a few steps before it is evaluated again, so momentum adds lag, and costs a copy of the weights.
    On a small network, the overhead of torch's class exceeds the forward pass, and its first use imports the compiler.
    """

    name = DEFAULT_OPTIMIZER_NAME
    is_builtin_torch_class = True

    def __init__(self, parameters: list[Tensor], learning_rates: list[float], weight_decays: list[float]) -> None:
        self.parameters, self.learning_rates, self.weight_decays = parameters, learning_rates, weight_decays
        self.step_count = 0
        sizes = [parameter.numel() for parameter in parameters]
        self.second_moment, self.flat_update = (
            parameters[0].new_zeros(sum(sizes), dtype=get_promoted_dtype(parameters)) for _ in range(2)
        )
        self.update_views = [
            update.view(p.shape) for update, p in zip(self.flat_update.split(sizes), parameters, strict=True)
        ]

    def step(self, gradient: Tensor, used_mask: list[bool], learning_rate_scale: float) -> None:
        """Update the parameters from the flat `gradient`, which is modified in place.

        `learning_rate_scale` multiplies all learning rates. Tensors whose `used_mask` entry is false get no weight
        decay.
        """
        self.step_count += 1
        bias_correction = math.sqrt(1 - ADAM_BETA2**self.step_count)
        self.second_moment.mul_(ADAM_BETA2).addcmul_(gradient.add_(DENORMAL_GUARD), gradient, value=1 - ADAM_BETA2)
        denominator = torch.sqrt(self.second_moment, out=self.flat_update).add_(ADAM_EPSILON * bias_correction)
        torch.div(gradient, denominator, out=self.flat_update)
        decay_factors = [
            1 - learning_rate_scale * rate * decay * is_used
            for rate, decay, is_used in zip(self.learning_rates, self.weight_decays, used_mask, strict=True)
        ]
        torch._foreach_mul_(
            self.update_views, [-learning_rate_scale * rate * bias_correction for rate in self.learning_rates]
        )
        with torch.no_grad():
            torch._foreach_mul_(self.parameters, decay_factors)
            torch._foreach_add_(self.parameters, self.update_views)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.step_count, "second": self.second_moment}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step_count = state["steps"]
        self.second_moment.copy_(state["second"])


class TorchOptimizerAdapter:
    """Gives a user's torch optimizer the interface of `FlatAdamW`. It ignores `learning_rate_scale`."""

    def __init__(self, optimizer_factory: Any, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        optimizer = self.optimizer = optimizer_factory(list(parameters))
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer(parameters) must return a torch optimizer; got {type(optimizer).__name__}")
        groups = [group["params"] for group in optimizer.param_groups]
        if not {id(parameter) for group in groups for parameter in group} <= {*map(id, parameters)}:
            raise ValueError("optimizer(parameters) must create a new optimizer from its parameters argument")
        self.name = f"{type(optimizer).__name__} on {[*map(len, groups)]} tensors"
        self.is_builtin_torch_class = is_builtin_torch_class(optimizer)
        self.state_dict, self.load_state_dict = optimizer.state_dict, optimizer.load_state_dict

    def step(self, gradient: Tensor, used_mask: list[bool], learning_rate_scale: float) -> None:
        gradients = gradient.split([parameter.numel() for parameter in self.parameters])
        for parameter, parameter_gradient, is_used in zip(self.parameters, gradients, used_mask, strict=True):
            shaped_gradient = parameter_gradient.view(parameter.shape).to(parameter.dtype)
            if not parameter.is_contiguous():  # a fused optimizer assumes that the gradient has the same strides
                shaped_gradient = torch.empty_like(parameter).copy_(shaped_gradient)
            parameter.grad = shaped_gradient if is_used else None
        self.optimizer.step()
