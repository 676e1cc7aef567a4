"""A small MLP that predicts three quantiles, trained by AdamW on the pinball loss."""

import numpy as np

from ocl_recur.core.jit import SAFE_FASTMATH_FLAGS, kernel
from ocl_recur.core.threads import limit_blas_threads
from ocl_recur.state import Stateful

QUANTILE_LEVELS = (0.1, 0.5, 0.9)
LOSS_WEIGHTS = (0.7, 1.0, 0.7)  # the median is the forecast, so it counts most
HIDDEN_SIZES = (64, 32)
BATCH_ROWS = 64
LEARNING_RATE, RATE_DECAY_STEPS = 0.007, 1000  # the rate falls with the square root of 1 + steps / RATE_DECAY_STEPS
LINEAR_RATE_FACTOR = 0.25  # the linear path's inputs are correlated, so their steps add up
WEIGHT_DECAY = 0.6  # strong, because all series of a table share the few shocks that it has seen
MIN_AVERAGING_RATE, AVERAGING_WARMUP_STEPS = 0.015, 8
ADAM_BETAS = (0.9, 0.99)
WEIGHTS, AVERAGE, FIRST_MOMENT, SECOND_MOMENT = range(4)
INITIAL_WIDTH = 1.5  # of each half of the interval, in the unit of the targets


class QuantileNetwork(Stateful, tag="quantile-network"):
    """Two hidden ReLU layers, and a linear path from the inputs to the median. The first input must be 1.

    Each layer is an array of shape (4, inputs, outputs): the weights, their moving average, and Adam's two moments.
    """

    def __init__(self, input_count: int, rng: np.random.Generator) -> None:
        first, second = HIDDEN_SIZES
        shapes = (input_count, first), (first, second), (second, len(QUANTILE_LEVELS)), (input_count, 1)
        self.layers = tuple(np.zeros((4, *shape), np.float32) for shape in shapes)
        for layer, gain in zip(self.layers, (0.7, 1.4), strict=False):
            layer[:FIRST_MOMENT] = rng.normal(0, gain / layer.shape[1] ** 0.5, layer.shape[1:])
        # The last unit of each hidden layer is the constant 1, so its outgoing weights are the next layer's biases.
        self.layers[2][:FIRST_MOMENT, -1] = -INITIAL_WIDTH, 0, INITIAL_WIDTH
        self.step_count = 0

    def add_inputs(self, count: int) -> None:
        first, second, output, linear = self.layers
        padding = (0, 0), (0, count), (0, 0)
        self.layers = np.pad(first, padding), second, output, np.pad(linear, padding)

    def get_averaged_layers(self) -> tuple[np.ndarray, ...]:
        return tuple(layer[AVERAGE] for layer in self.layers)

    def train(self, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        """Take a step for each `BATCH_ROWS` rows."""
        with limit_blas_threads(BATCH_ROWS * self.layers[0][WEIGHTS].size):
            self.step_count = _run_steps(self.layers, inputs, targets, weights, self.step_count)


@kernel(fastmath=SAFE_FASTMATH_FLAGS, _nrt=False)
def predict_quantiles(layers: tuple, inputs: np.ndarray, hidden: np.ndarray, outputs: np.ndarray) -> None:
    """Write one row's `outputs` under `get_averaged_layers`. Unlike BLAS, it rounds alike for any number of rows."""
    source, linear_output = inputs, np.float32(0)
    for j in range(len(inputs)):
        linear_output += inputs[j] * layers[3][j, 0]
    for index in range(3):
        weights = layers[index]
        target = outputs if index == 2 else hidden[index, : weights.shape[1]]
        target[:] = 0
        for j in range(len(source)):
            value = source[j]
            if value > 0 or (value and not index):
                for k in range(len(target)):
                    target[k] += value * weights[j, k]
        if index < 2:
            target[-1] = 1
        source = target
    for k in range(len(outputs)):
        outputs[k] += linear_output


@kernel(fastmath=SAFE_FASTMATH_FLAGS)
def _activate(hidden: np.ndarray) -> np.ndarray:
    for i in range(len(hidden)):
        for k in range(hidden.shape[1]):
            hidden[i, k] = max(hidden[i, k], np.float32(0))
        hidden[i, -1] = 1
    return hidden


@kernel(fastmath=SAFE_FASTMATH_FLAGS)
def _backpropagate(gradients: np.ndarray, weights: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    result = np.dot(gradients, weights.T)
    for i in range(len(hidden)):
        for k in range(hidden.shape[1]):
            result[i, k] *= np.float32(hidden[i, k] > 0)
        result[i, -1] = 0
    return result


@kernel(fastmath=SAFE_FASTMATH_FLAGS)
def _update_layer(layer: np.ndarray, gradient: np.ndarray, rate: float, decay: float, averaging_rate: float) -> None:
    state, flat_gradient = layer.reshape(4, -1), gradient.ravel()
    weights, average, first, second = state[WEIGHTS], state[AVERAGE], state[FIRST_MOMENT], state[SECOND_MOMENT]
    first_rate, second_rate = np.float32(1 - ADAM_BETAS[0]), np.float32(1 - ADAM_BETAS[1])
    step, shrinkage, averaging = np.float32(rate), np.float32(rate * decay), np.float32(averaging_rate)
    for j in range(len(weights)):
        # The offset keeps the moments and the weights of unused inputs out of the slow subnormal range.
        value = flat_gradient[j] + np.float32(1e-15)
        first[j] += first_rate * (value - first[j])
        second[j] += second_rate * (value * value - second[j])
        weights[j] -= step * first[j] / (np.sqrt(second[j]) + np.float32(1e-6)) + shrinkage * weights[j]
        average[j] += averaging * (weights[j] - average[j])


@kernel
def _run_steps(layers: tuple, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, step_count: int) -> int:
    for start in range(0, len(inputs), BATCH_ROWS):
        batch = inputs[start : start + BATCH_ROWS]
        first = _activate(np.dot(batch, layers[0][WEIGHTS]))
        second = _activate(np.dot(first, layers[1][WEIGHTS]))
        gradients, linear_gradients = np.dot(second, layers[2][WEIGHTS]), np.dot(batch, layers[3][WEIGHTS])
        for i in range(len(batch)):
            total = 0.0
            for k in range(len(QUANTILE_LEVELS)):
                is_above = gradients[i, k] + linear_gradients[i, 0] > targets[start + i]
                gradients[i, k] = weights[start + i] * LOSS_WEIGHTS[k] * (is_above - QUANTILE_LEVELS[k]) / BATCH_ROWS
                total += gradients[i, k]
            linear_gradients[i, 0] = total
        second_gradients = _backpropagate(gradients, layers[2][WEIGHTS], second)
        first_gradients = _backpropagate(second_gradients, layers[1][WEIGHTS], first)
        step_count += 1
        rate = LEARNING_RATE * np.sqrt((1 - ADAM_BETAS[1] ** step_count) / (1 + step_count / RATE_DECAY_STEPS))
        averaging_rate = max(MIN_AVERAGING_RATE, AVERAGING_WARMUP_STEPS / (step_count + AVERAGING_WARMUP_STEPS))
        _update_layer(layers[0], np.dot(batch.T, first_gradients), rate, WEIGHT_DECAY, averaging_rate)
        _update_layer(layers[1], np.dot(first.T, second_gradients), rate, WEIGHT_DECAY, averaging_rate)
        _update_layer(layers[2], np.dot(second.T, gradients), rate, 0.0, averaging_rate)
        _update_layer(
            layers[3], np.dot(batch.T, linear_gradients), rate * LINEAR_RATE_FACTOR, WEIGHT_DECAY, averaging_rate
        )
    return step_count
