"""Layers that can be resized, shared and frozen, and are trained with autograd. A network is a list of layers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ocl_recur.networks.torch.module_factory import disable_autocast
from ocl_recur.state import Stateful

# The optimizer is Adam without momentum, with a learning rate for each layer. No weight averaging smooths its steps,
# and at twice this rate a converged network occasionally diverges from its solution.
BASE_LEARNING_RATE = 0.05  # divided by the square root of the layer's fan-in
MIN_FAN_IN = 4  # floor on the fan-in in that division
ADAM_BETA2, ADAM_EPSILON = 0.95, 1e-8
SECOND_MOMENT_FLOOR = 1e-20  # keeps the moments of dead units from decaying into denormal numbers, which are slow
UNBOUNDED_SIZE = 2**31  # larger than any layer dimension
CPU = torch.device("cpu")


class Layer(Protocol):
    def __call__(self, X: Tensor, /) -> Tensor: ...

    def step(self, learning_rate_scale: float) -> None:
        """Update the parameters from the last backward pass. `learning_rate_scale` multiplies the learning rate."""


class Parameter(Stateful, tag="trained-array"):
    """A trainable float32 matrix with its Adam state. It is stored as an array, which its tensors share."""

    caches = ("tensors",)

    def __init__(self, values: np.ndarray) -> None:
        self.values = values.astype(np.float32)
        self.second_moment = np.zeros_like(self.values)
        self.step_count = 0
        self.tensors: list[Tensor] | None = None

    def get_tensors(self, requires_grad: bool = True) -> list[Tensor]:
        """Return the first row and the other rows as two leaf tensors, which saves autograd from slicing one."""
        if self.tensors is None:
            self.values = to_tensor(self.values).numpy()
            self.tensors = [torch.from_numpy(rows).requires_grad_() for rows in (self.values[0], self.values[1:])]
        return self.tensors if requires_grad else [tensor.detach() for tensor in self.tensors]

    def step(self, learning_rate: float, frozen_shape: tuple[int, int] = (0, 0)) -> None:
        """Apply and clear the gradient, if there is one, by one Adam update without momentum.

        The leading block of `frozen_shape` is unchanged.
        """
        first_row, other_rows = self.get_tensors()
        if first_row.grad is None or other_rows.grad is None:
            return
        gradient = np.vstack([first_row.grad.numpy(), other_rows.grad.numpy()])
        gradient[: frozen_shape[0], : frozen_shape[1]] = 0
        first_row.grad = other_rows.grad = None
        self.step_count += 1
        self.second_moment += (1 - ADAM_BETA2) * (gradient * gradient + SECOND_MOMENT_FLOOR - self.second_moment)
        bias_correction = (1 - ADAM_BETA2**self.step_count) ** 0.5
        self.values -= learning_rate * bias_correction * gradient / (np.sqrt(self.second_moment) + ADAM_EPSILON)

    def extend(self, new_values: np.ndarray, axis: int) -> None:
        """Append `new_values` along `axis`. Their second moments start at the mean of the existing ones."""
        mean_moment = self.second_moment.mean() if self.second_moment.size else 0
        new_moments = np.full(new_values.shape, mean_moment, np.float32)
        self.values = np.concatenate([self.values, new_values.astype(np.float32)], axis)
        self.second_moment = np.concatenate([self.second_moment, new_moments], axis)
        self.tensors = None


class Dense(Stateful, tag="dense-layer"):
    """A resizable fully connected layer. It accepts fewer input columns than it has, and ignores extra ones."""

    def __init__(self, input_count: int, unit_count: int, rng: np.random.Generator | None) -> None:
        """Initialize the weights at random with `rng`, or to 0 if `rng` is None."""
        self.weights = Parameter(_initialize_weights(1 + input_count, unit_count, rng))
        """A row of biases, then a row of weights for each input."""
        self.frozen_shape = (0, 0)
        """(inputs, units) of the leading block of weights that is frozen, together with the biases of those units."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weights.values) - 1, self.weights.values.shape[1]

    def resize(
        self, input_count: int, unit_count: int, rng: np.random.Generator | None = None, bias: float = 0.0
    ) -> None:
        """Grow the layer to at least `input_count` inputs and `unit_count` units.

        New inputs get zero weights, so the outputs do not change. New units are initialized as in the constructor, with
        `bias` added to their biases.
        """
        if input_count > self.shape[0]:
            self.weights.extend(np.zeros((input_count - self.shape[0], self.shape[1])), axis=0)
        if unit_count > self.shape[1]:
            new_weights = _initialize_weights(1 + self.shape[0], unit_count - self.shape[1], rng)
            new_weights[0] += bias
            self.weights.extend(new_weights, axis=1)

    def freeze(self) -> None:
        self.frozen_shape = self.shape

    def __call__(self, X: Tensor, max_units: int = UNBOUNDED_SIZE) -> Tensor:
        """Return the outputs of the first `max_units` units. If that omits a unit, the layer gets no gradient."""
        input_count, unit_count = self.shape
        has_trainable_weights = self.frozen_shape[0] < input_count or self.frozen_shape[1] < unit_count
        biases, weights = self.weights.get_tensors(has_trainable_weights and max_units >= unit_count)
        if X.shape[1] != input_count or max_units < unit_count:
            X, weights, biases = X[:, :input_count], weights[: X.shape[1], :max_units], biases[:max_units]
        return torch.addmm(biases, X, weights)

    def step(self, learning_rate_scale: float) -> None:
        learning_rate = learning_rate_scale * BASE_LEARNING_RATE / max(self.shape[0], MIN_FAN_IN) ** 0.5
        self.weights.step(learning_rate, (1 + self.frozen_shape[0], self.frozen_shape[1]))


def forward(layers: Sequence[Layer], X: Tensor) -> Tensor:
    """Run `layers` on `X`, with a ReLU between each consecutive pair."""
    for layer in layers[:-1]:
        X = layer(X).relu()
    return layers[-1](X)


def compute_outputs(layers: Sequence[Layer], X: np.ndarray) -> np.ndarray:
    """Return the result of `forward` for an array, without recording gradients."""
    with set_autograd_mode(is_training=False):
        return forward(layers, to_tensor(X)).numpy()


def step_layers(layers: Sequence[Layer], learning_rate_scale: float = 1.0) -> None:
    for layer in layers:
        layer.step(learning_rate_scale)


def compute_cross_entropy(logits: Tensor, y: np.ndarray, sample_weights: np.ndarray) -> Tensor:
    """Return the weighted mean cross-entropy."""
    losses = functional.cross_entropy(logits, torch.from_numpy(y).long(), reduction="none")
    return losses @ to_tensor(sample_weights / sample_weights.sum())


def to_tensor(values: np.ndarray) -> Tensor:
    """Return a contiguous float32 copy in torch's aligned memory: a product's rounding can depend on its alignment."""
    return torch.from_numpy(np.ascontiguousarray(values, np.float32)).clone()


@contextmanager
def set_autograd_mode(is_training: bool) -> Iterator[None]:
    """Record gradients only if `is_training`, and override the caller's `no_grad`, `inference_mode` and `autocast`."""
    with torch.inference_mode(False), torch.set_grad_enabled(is_training), disable_autocast(CPU):
        yield


def _initialize_weights(fan_in: int, unit_count: int, rng: np.random.Generator | None) -> np.ndarray:
    """Return a `fan_in` × `unit_count` array, uniform within ±1 / sqrt(`fan_in`), or of zeros if `rng` is None."""
    return np.zeros((fan_in, unit_count)) if rng is None else rng.uniform(-1, 1, (fan_in, unit_count)) / np.sqrt(fan_in)
