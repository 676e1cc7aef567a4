"""Relative learning rates of the default optimizer for each tensor of a module.

A layer is a tensor with two or more dimensions. A bias or normalization tensor gets the preceding layer's rate.
"""

import math

from torch import Tensor

MIN_FAN_IN = 4  # bounds the learning rate of a layer with very few inputs
# Layer-wise learning rate decay: lower pretrained layers are more general, and should change less.
LAYER_DECAY_FACTOR = 0.85
WEIGHT_SAMPLE_SHAPE = (64, 1024)  # the part of a weight matrix that is tested for correlation
MIN_SAMPLE_ROWS = 16  # the test is unreliable on a smaller matrix
CORRELATION_Z_THRESHOLD = 6.0  # standard deviations above chance at which a layer's units count as correlated


def compute_fan_in_rates(weights: list[Tensor]) -> list[float]:
    """Return 1 / sqrt(fan-in) for each tensor, because Adam moves every weight by about the learning rate."""
    rates: list[float] = []
    for weight in weights:
        fan_in_rate = max(math.prod(weight.shape[1:]), MIN_FAN_IN) ** -0.5
        rates.append(fan_in_rate if weight.ndim > 1 or not rates else rates[-1])
    return rates


def compute_pretrained_rates(weights: list[Tensor], output_count: int) -> list[float | None]:
    """Return a relative rate for each pretrained tensor, and None for each randomly initialized one.

    The rate is the standard deviation of the layer's weights, with layer-wise decay towards the input.

    An initializer draws a layer's units independently, and training correlates them. All layers from the first to the
    last correlated one count as pretrained. The head never does, because it must adapt quickly when the labels change.
    """
    layer_indices = [index for index, weight in enumerate(weights) if weight.ndim > 1]
    head_index = max((index for index in layer_indices if len(weights[index]) == output_count), default=None)
    body_indices = [index for index in layer_indices if index != head_index]
    correlated = [index for index in body_indices if _has_correlated_units(weights[index].flatten(1).float())]
    pretrained = [index for index in body_indices if correlated and correlated[0] <= index <= correlated[-1]]
    layer_rates = {
        index: float(weights[index].std(correction=0)) * LAYER_DECAY_FACTOR**depth
        for depth, index in enumerate(pretrained[::-1])
    }
    rates: list[float | None] = []
    for index in range(len(weights)):
        rates.append(layer_rates.get(index) or None if index in layer_indices or not rates else rates[-1])
    return rates


def _has_correlated_units(weight: Tensor) -> bool:
    """Test whether the mean squared cosine between the rows of `weight` (or its transpose, if tall) exceeds chance.

    For independent entries, it has a mean of 1 / columns and a relative standard deviation of 2 / rows.
    """
    max_rows, max_columns = WEIGHT_SAMPLE_SHAPE
    sample = (weight if len(weight) <= weight.shape[1] else weight.T)[:max_rows, :max_columns]
    (row_count, column_count), centered = sample.shape, sample - sample.mean()
    if row_count < MIN_SAMPLE_ROWS:
        return False
    unit_vectors = centered / centered.norm(dim=1, keepdim=True)
    squared_cosine_sum = float((unit_vectors @ unit_vectors.T).square().sum() - row_count)
    ratio_to_chance = squared_cosine_sum * column_count / (row_count * (row_count - 1))
    return ratio_to_chance > 1 + CORRELATION_Z_THRESHOLD * 2 / row_count
