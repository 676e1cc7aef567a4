"""The layout and the forward pass of an MLP with two hidden layers, whose weights are one flat vector.

On networks this small, autograd's dispatch costs ten times the arithmetic. A property test compares these kernels with
the same network in PyTorch. Every `shape` argument is an `MLPShape` as a plain tuple.

Each layer is stored as inputs × units, followed by its bias, which acts as the weights of one more input that is 1.
Every `weights` argument must be followed by `PADDING` further values.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import kernel, row_kernel
from ocl_recur.core.simd import LANES, load, maximum, minimum, store
from ocl_recur.networks.mlp.matrix_product import NO_MINIMUM, PADDING, TILE_ROWS, multiply_matrices

LAYER_COUNT = 3
CHUNK_ROWS = 16  # rows of a prediction whose activations stay in the processor's cache
LANE_INDICES = np.arange(LANES, dtype=np.float32)


class ParameterRow(IntEnum):
    """The rows of a `parameter_state` array, which has one column for each weight."""

    WEIGHTS = 0
    AVERAGE = 1  # the moving average of the weights, which is used for prediction
    FIRST_MOMENT = 2
    SECOND_MOMENT = 3


class MLPShape(NamedTuple):
    """The layer sizes and the input encoding.

    Each of the first `ramp_feature_count` features also has a piecewise linear encoding of `ramps_per_feature` inputs.
    Each of these ramps rises from -0.5 to 0.5 over one interval of the standardized feature.
    """

    feature_count: int
    ramp_feature_count: int
    ramps_per_feature: int
    first_hidden_size: int
    second_hidden_size: int
    output_count: int
    ramp_range: float = 1.8
    """The ramps cover standardized values from `-ramp_range` to `ramp_range`."""
    clip_limit: float = 5.0
    """Standardized values are clipped to this magnitude."""


def get_layer_views(flat_weights: np.ndarray, shape: tuple) -> list[np.ndarray]:
    """Return views of each layer's weight matrix (inputs × units) and bias, in order. Leading axes are kept."""
    feature_count, ramp_feature_count, ramp_count, *unit_counts, _, _ = shape
    views: list[np.ndarray] = []
    start, input_count = 0, ramp_feature_count * ramp_count + feature_count
    for unit_count in unit_counts:
        end = start + (input_count + 1) * unit_count
        layer = flat_weights[..., start:end].reshape(*flat_weights.shape[:-1], input_count + 1, unit_count)
        views += layer[..., :-1, :], layer[..., -1, :]
        start, input_count = end, unit_count
    return views


@kernel
def allocate_activations(row_count: int, shape: tuple) -> tuple[tuple, tuple]:
    """Return the widths of the encoded inputs and of the layers, and for each a flat array of rows with `PADDING`."""
    feature_count, ramp_feature_count, ramp_count, size1, size2, output_count, _, _ = shape
    input_count, rows = ramp_feature_count * ramp_count + feature_count, row_count + TILE_ROWS - 1
    return (input_count, size1, size2, output_count), (
        np.empty(rows * (input_count + PADDING), np.float32),
        np.empty(rows * (size1 + PADDING), np.float32),
        np.empty(rows * (size2 + PADDING), np.float32),
        np.empty(rows * (output_count + PADDING), np.float32),
    )


@row_kernel
def encode_row(scaler_state: np.ndarray, x: np.ndarray, shape: tuple, inputs: np.ndarray, row: int) -> None:
    """Write the ramp encodings of `x`, followed by its standardized, clipped features, to row `row` of `inputs`.

    The first two rows of `scaler_state` are the features' centers and inverse scales. A missing value, or a feature
    past the end of `x`, is standardized to 0.
    """
    feature_count, ramp_feature_count, ramp_count, _, _, _, ramp_range, clip_limit = shape
    ramp_input_count, centers, inverse_scales = ramp_feature_count * ramp_count, scaler_state[0], scaler_state[1]
    encoded = inputs[row * (ramp_input_count + feature_count + PADDING) :]
    features = encoded[ramp_input_count:]
    for j in range(ramp_feature_count if ramp_count else 0):
        z = (x[j] - centers[j]) * inverse_scales[j] if j < len(x) else 0.0
        position = (z * ramp_count / (2 * ramp_range) if z == z else 0.0) + (ramp_count - 1) / 2
        for ramp in range(0, ramp_count, LANES):  # the next feature overwrites any excess
            store(encoded, j * ramp_count + ramp, minimum(maximum(position - ramp - load(LANE_INDICES, 0), -0.5), 0.5))
    for j in range(min(len(x), feature_count)):
        z = (x[j] - centers[j]) * inverse_scales[j]
        features[j] = min(max(z, -clip_limit), clip_limit) if z == z else 0.0
    for j in range(len(x), feature_count):
        features[j] = 0


@row_kernel
def forward_layers(weights: np.ndarray, sizes: tuple, row_count: int, activations: tuple) -> None:
    """Compute the activations of every layer from the encoded inputs, which are `activations[0]`."""
    start = 0
    for layer in range(LAYER_COUNT):
        inputs, input_count, unit_count = activations[layer], sizes[layer], sizes[layer + 1]
        for row in range(row_count):
            inputs[row * (input_count + PADDING) + input_count] = 1
        multiply_matrices(
            (inputs, input_count + PADDING, 1),
            (weights[start:], unit_count, 1),
            (row_count, input_count + 1, unit_count),
            0.0 if layer < LAYER_COUNT - 1 else NO_MINIMUM,
            (activations[layer + 1], unit_count + PADDING, 1),
        )
        start += (input_count + 1) * unit_count


@kernel
def forward_states(
    stacked_weights: np.ndarray, scaler_states: np.ndarray, X: np.ndarray, shape: tuple, depth: int, outputs: np.ndarray
) -> None:
    """Fill `outputs` (rows × states × units) with the activations of `X` under each state's weights and scaler.

    `depth` is 0 for the encoded inputs, 1 or 2 for a hidden layer, and `LAYER_COUNT` for the network's outputs.
    """
    sizes, activations = allocate_activations(min(len(X), CHUNK_ROWS), shape)
    for k in range(outputs.shape[1]):
        for start in range(0, len(X), CHUNK_ROWS):
            row_count = min(len(X) - start, CHUNK_ROWS)
            for row in range(row_count):
                encode_row(scaler_states[k], X[start + row], shape, activations[0], row)
            forward_layers(stacked_weights[k], sizes, row_count, activations)
            for row in range(row_count):
                source, destination = activations[depth][row * (sizes[depth] + PADDING) :], outputs[start + row, k]
                for unit in range(len(destination)):
                    destination[unit] = source[unit]
