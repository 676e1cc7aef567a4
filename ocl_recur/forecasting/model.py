"""The model that all series share: a blend of classical forecasts, corrected by a network and a ridge regression."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import entry_kernel, kernel, row_kernel
from ocl_recur.core.threads import limit_blas_threads
from ocl_recur.forecasting.blend import Blend
from ocl_recur.forecasting.history import Examples, Reference
from ocl_recur.forecasting.lag_features import CANDIDATE_COUNT, FIRST_PHASE, LAG_FEATURE_COUNT, LEVEL_COUNT, VALUE_COUNT
from ocl_recur.forecasting.network import HIDDEN_SIZES, QUANTILE_LEVELS, QuantileNetwork, predict_quantiles
from ocl_recur.preprocessing import scaling
from ocl_recur.preprocessing.scaling import CENTER, INVERSE_SCALE
from ocl_recur.state import Stateful

HORIZON_GROUP_COUNT = 12  # 1, 2, 3 to 4, 5 to 8 and so on
ARRIVAL_DECAY_RATE, MIN_USUAL_FRACTION = 0.05, 0.05  # per block; of the rows, at a horizon that counts as usual
INITIAL_LEVEL_WEIGHT = 0.1  # of a forecast that ignores the seasons, relative to a seasonal one
FEATURE_CLIP_LIMIT = 8.0  # in standard deviations
COMPRESSION_START = 2.0  # in mean errors; beyond it, the network's inputs grow with the square root of a value
RIDGE_PENALTY = 3.0
RIDGE_DECAY_RATE = 3e-4  # per row
HUBER_QUANTILE, HUBER_DECAY_RATE = 0.6, 0.1  # of a block's errors, and per block
MIN_WIDTH = 0.05  # of each half of an interval, in mean errors of the classical blend


class Output(IntEnum):
    """Columns of the model's predictions."""

    CLASSICAL = 0
    NETWORK = 1
    RIDGE = 2
    FORECAST = 3  # the blend of those three
    LAST_VALUE = 4
    LOWER_WIDTH = 5  # from the network's median to its lowest quantile
    UPPER_WIDTH = 6


OUTPUT_COUNT = len(Output)


class TrainingSet(NamedTuple):
    examples: Examples
    targets: np.ndarray
    """As `(value - last value) / scale`."""
    weights: np.ndarray


class SharedModel(Stateful, tag="forecast-model"):
    """Blends forecasts by horizon. The blends are useful after a few rows, and the learned models take over later.

    The ridge regression trains only at the horizons at which rows arrive, where it wins on smooth series.
    """

    def __init__(self, feature_count: int, rng: np.random.Generator) -> None:
        initial_weights = np.where(np.arange(CANDIDATE_COUNT) < LEVEL_COUNT, INITIAL_LEVEL_WEIGHT, 1)
        self.classical_blend = Blend(HORIZON_GROUP_COUNT, initial_weights)
        self.final_blend = Blend(HORIZON_GROUP_COUNT, np.eye(Output.FORECAST)[Output.CLASSICAL])
        self.network = QuantileNetwork(1 + feature_count, rng)
        self.scaler_state = scaling.create_scaler_state(feature_count)
        self.arrival_rates = np.zeros(HORIZON_GROUP_COUNT)
        """The recent fraction of the labelled rows that arrived at each group of horizons."""
        self.normal_equations = np.zeros((1 + feature_count, 2 + feature_count))
        """The ridge regression's Gram matrix, after its right-hand side."""
        self.coefficients = np.zeros(1 + feature_count)
        self.huber_threshold = 0.0
        self.snapshots = [self._copy_weights()] * 2
        """The weights at the last two calls of `take_snapshot`. Backtests use the older ones.

        The current weights already know what happened after a backtest's origin, in any series, and would flatter it.
        """

    @property
    def is_usual_group(self) -> np.ndarray:
        return self.arrival_rates > MIN_USUAL_FRACTION

    def add_features(self, count: int) -> None:
        self.network.add_inputs(count)
        self.scaler_state = scaling.resize_scaler_state(self.scaler_state, self.scaler_state.shape[1] + count)
        self.normal_equations = np.pad(self.normal_equations, (0, count))
        self.coefficients = np.pad(self.coefficients, (0, count))
        self.snapshots = [self._copy_weights()] * 2

    def take_snapshot(self) -> None:
        self.snapshots = [self.snapshots[1], self._copy_weights()]

    def predict(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        """Return examples × `Output` in the target's unit, or NaN without a last value, and each horizon's group."""
        return self._predict(examples, self.network.get_averaged_layers(), self.coefficients, in_scales=False)

    def score_backtests(self, training_set: TrainingSet) -> tuple[np.ndarray, np.ndarray]:
        """Predict with the snapshot, in the unit of the set's targets, and then update the blends."""
        examples, targets, weights = training_set
        outputs, groups = self._predict(examples, *self.snapshots[0], in_scales=True)
        self.classical_blend.update(groups, examples.features[:, :CANDIDATE_COUNT] - targets[:, None], weights)
        self.final_blend.update(groups, outputs[:, : Output.FORECAST] - targets[:, None], weights)
        return outputs, groups

    def fit_arrivals(self, training_set: TrainingSet) -> None:
        """Update the scaler, and the ridge regression with Huber weights, on new rows at their own horizons."""
        examples, targets, weights = training_set
        scaling.update_scaler_state(self.scaler_state, examples.features, False, np.inf)
        table, group_counts = np.empty((len(targets), self.normal_equations.shape[1])), np.zeros(HORIZON_GROUP_COUNT)
        _write_ridge_table(self.scaler_state, *examples, targets, table, group_counts)
        rate = ARRIVAL_DECAY_RATE if self.arrival_rates.any() else 1
        self.arrival_rates += rate * (group_counts / len(targets) - self.arrival_rates)
        with limit_blas_threads():
            errors = abs(table[:, 0] - table[:, 1:] @ self.coefficients)
            typical_error = float(np.sort(errors)[int(HUBER_QUANTILE * len(errors))])
            rate = HUBER_DECAY_RATE if self.huber_threshold else 1
            self.huber_threshold += rate * (typical_error - self.huber_threshold)
            weights = weights / np.maximum(errors / (self.huber_threshold + typical_error + 1e-9), 1)
            self.normal_equations *= (1 - RIDGE_DECAY_RATE) ** len(table)
            self.normal_equations += (table[:, 1:].T * weights) @ table
            gram_matrix = self.normal_equations[:, 1:] + RIDGE_PENALTY * np.eye(len(self.coefficients))
            self.coefficients = np.linalg.solve(gram_matrix, self.normal_equations[:, 0])

    def train_network(self, training_set: TrainingSet) -> None:
        examples, targets, weights = training_set
        inputs, residuals = np.empty((len(targets), len(self.coefficients)), np.float32), targets.copy()
        _write_network_table(self._get_input_arrays(), *examples, inputs, residuals)
        self.network.train(inputs, residuals, weights)

    def _predict(
        self, examples: Examples, layers: tuple, coefficients: np.ndarray, in_scales: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        model = layers, coefficients, self.final_blend.weights, self.arrival_rates
        return _predict(self._get_input_arrays(), *model, *examples, in_scales)

    def _copy_weights(self) -> tuple[tuple, np.ndarray]:
        return tuple(layer.copy() for layer in self.network.get_averaged_layers()), self.coefficients

    def _get_input_arrays(self) -> tuple[np.ndarray, ...]:
        return self.classical_blend.weights, self.classical_blend.mean_errors, self.scaler_state


@row_kernel
def _compute_horizon_group(horizon: float) -> int:
    group = 0
    while 1 << group < horizon and group < HORIZON_GROUP_COUNT - 1:
        group += 1
    return group


@row_kernel
def _write_standardized(scaler_state: np.ndarray, features: np.ndarray, inputs: np.ndarray) -> None:
    """Write the constant input, and the features that are not values of the series, with 0 for a missing one."""
    inputs[0] = 1
    for j in range(VALUE_COUNT, len(features)):
        value = features[j]
        if not FIRST_PHASE <= j < LAG_FEATURE_COUNT:
            value = (value - scaler_state[CENTER, j]) * scaler_state[INVERSE_SCALE, j]
        inputs[1 + j] = min(max(value, -FEATURE_CLIP_LIMIT), FEATURE_CLIP_LIMIT) if value == value else 0.0


@row_kernel
def _write_network_inputs(arrays: tuple, features: np.ndarray, group: int, inputs: np.ndarray) -> tuple[float, float]:
    """Write the network's `inputs`. Return the classical blend, from which values are measured, and their unit."""
    classical_weights, mean_errors, scaler_state = arrays
    base, unit = 0.0, mean_errors[group]
    for j in range(CANDIDATE_COUNT):
        base += classical_weights[group, j] * features[j]
    for j in range(VALUE_COUNT):
        value = (features[j] - base) / unit
        inputs[1 + j] = value / np.sqrt(1 + abs(value) / COMPRESSION_START)
    _write_standardized(scaler_state, features, inputs)
    return base, unit


@row_kernel
def _write_ridge_inputs(
    scaler_state: np.ndarray, features: np.ndarray, reference: np.ndarray, inputs: np.ndarray
) -> float:
    """Write the ridge regression's `inputs`, and return the factor from scales to its unit.

    That unit is the series' long-run scale, in which the effect of an input is constant.
    """
    scale_ratio = reference[Reference.SCALE] / reference[Reference.MEAN_SCALE]
    for j in range(VALUE_COUNT):
        inputs[1 + j] = features[j] * scale_ratio
    _write_standardized(scaler_state, features, inputs)
    return scale_ratio


@entry_kernel
def _write_ridge_table(
    scaler_state: np.ndarray,
    features: np.ndarray,
    references: np.ndarray,
    targets: np.ndarray,
    table: np.ndarray,
    group_counts: np.ndarray,
) -> None:
    """Write each example's target and inputs to `table`, and count the examples in each group of horizons."""
    for i in range(len(features)):
        table[i, 0] = targets[i] * _write_ridge_inputs(scaler_state, features[i], references[i], table[i][1:])
        group_counts[_compute_horizon_group(references[i, Reference.HORIZON])] += 1


@entry_kernel
def _write_network_table(
    arrays: tuple, features: np.ndarray, references: np.ndarray, inputs: np.ndarray, targets: np.ndarray
) -> None:
    for i in range(len(features)):
        group = _compute_horizon_group(references[i, Reference.HORIZON])
        base, unit = _write_network_inputs(arrays, features[i], group, inputs[i])
        targets[i] = (targets[i] - base) / unit


@kernel
def _predict(
    arrays: tuple,
    layers: tuple,
    coefficients: np.ndarray,
    final_weights: np.ndarray,
    arrival_rates: np.ndarray,
    features: np.ndarray,
    references: np.ndarray,
    in_scales: bool,
) -> tuple[np.ndarray, np.ndarray]:
    outputs, groups = np.empty((len(features), OUTPUT_COUNT)), np.empty(len(features), np.int64)
    network_inputs, ridge_inputs = np.empty(len(coefficients), np.float32), np.empty(len(coefficients))
    hidden, quantiles = np.empty((2, HIDDEN_SIZES[0]), np.float32), np.empty(len(QUANTILE_LEVELS), np.float32)
    for i in range(len(features)):
        output, reference = outputs[i], references[i]
        group = groups[i] = _compute_horizon_group(reference[Reference.HORIZON])
        if np.isnan(reference[Reference.LAST_VALUE]):
            output[:] = np.nan
            continue
        base, unit = _write_network_inputs(arrays, features[i], group, network_inputs)
        predict_quantiles(layers, network_inputs, hidden, quantiles)
        output[Output.CLASSICAL] = base
        output[Output.NETWORK] = output[Output.RIDGE] = base + unit * quantiles[1]
        if arrival_rates[group] > MIN_USUAL_FRACTION and reference[Reference.SCALE] > 0:
            scale_ratio, total = _write_ridge_inputs(arrays[2], features[i], reference, ridge_inputs), 0.0
            for j in range(len(coefficients)):
                total += coefficients[j] * ridge_inputs[j]
            output[Output.RIDGE] = total / scale_ratio
        output[Output.FORECAST] = output[Output.LAST_VALUE] = 0
        for k in range(Output.FORECAST):
            output[Output.FORECAST] += final_weights[group, k] * output[k]
        output[Output.LOWER_WIDTH] = unit * max(quantiles[1] - quantiles[0], MIN_WIDTH)
        output[Output.UPPER_WIDTH] = unit * max(quantiles[2] - quantiles[1], MIN_WIDTH)
        for k in range(0 if in_scales else OUTPUT_COUNT):
            output[k] = output[k] * reference[Reference.SCALE] + reference[Reference.LAST_VALUE] * (
                k <= Output.LAST_VALUE
            )
    return outputs, groups
