"""Two linear models on the numbers, on their being missing, and on every category and word.

The slow model suits noisy labels, and the fast one learns a word from its first row. Once there are several concepts, a
key also has fast weights for each of them.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import row_kernel
from ocl_recur.core.simd import LANES, round_up
from ocl_recur.pool.experts.diagonal_kalman import (
    MIN_UPDATE_ERROR,
    WeightRow,
    apply_softmax,
    compute_dot,
    compute_kalman_gains,
    compute_variance,
    update_weights,
)
from ocl_recur.pool.experts.hashed_weights import HashedWeightTable, apply_salt, claim_slot, find_slot, rehash_table
from ocl_recur.pool.experts.row_expert import OutputKind, RowExpert
from ocl_recur.pool.row_state.context import Context, Label, PoolView, Row, Window
from ocl_recur.pool.row_state.layout import Sizes, declare, declare_scratch

MODEL_COUNT = 2
SPARSE_PRIOR_VARIANCES = (0.01, 3.0)
DENSE_PRIOR_VARIANCES = (0.008, 0.3)  # divided among the numbers if there are more than MAX_FULL_PRIOR_FEATURES
DENSE_PROCESS_NOISE = (5e-6, 1e-3)  # the fraction of the lost variance that returns at each row
SPARSE_PROCESS_NOISE = (5e-4, 1e-3)  # the same at each row that has the key
MAX_FULL_PRIOR_FEATURES = 16
BIAS_INPUTS = (13.0, 2.0)  # large, because the class prior is unknown at first
MISSING_INDICATOR_VALUE = 2.0
CLIP_LIMIT, OUTLIER_LIMIT = 5.0, 30.0  # scales: of an input, and of a value that updates its own scale
CLASSIFICATION_CLIP_LIMIT = 3.0  # lower, because log odds rarely stay linear in the tail of a feature
MAX_SCALE = 1e100  # its square must be finite
MIN_FEATURE_AVERAGE_ROWS, MAX_FEATURE_AVERAGE_ROWS, MAX_TARGET_AVERAGE_ROWS = 8, 20_000, 1000
SCALED_FEATURES_PER_LABEL = 32  # on average: with more features, their statistics follow a sample of the rows
GOLDEN_RATIO = 0.6180339887498949  # its multiples sample the rows with no period
TARGET_WARMUP_ROWS, RANGE_ROWS = 64, 8  # during the former, the dispersion is compared with the range of the latter
MAX_DISPERSION_RANGES = 10.0  # a larger dispersion comes from an outlier
ERROR_DECAY_RATE = 0.002


class StatisticsRow(IntEnum):
    """Rows of `feature_statistics` and `target_statistics`."""

    ROW_COUNT = 0
    MEAN = 1
    DISPERSION = 2


class InputKind(IntEnum):
    """Rows of `inputs`."""

    VALUES = 0
    MISSING_INDICATORS = 1


class Count(IntEnum):
    """Indices into `counts`, which describes the current row."""

    INPUT_KINDS = 0  # the rows of `inputs` in use
    INPUTS = 1  # its columns in use
    NUMBERS = 2  # the numeric features
    KEYS = 3  # the sparse keys of the first model, and then of the second


def _get_input_count(sizes: Sizes) -> int:
    return round_up(1 + sizes.feature_count)


def _get_max_key_count(sizes: Sizes) -> int:
    return MODEL_COUNT * sizes.sparse_key_count


class LinearState(NamedTuple):
    dense: np.ndarray = declare(np.float32, MODEL_COUNT, "output_count", 2, 2, _get_input_count)
    """Models x outputs x (values, missing indicators) x parameter rows x (the bias, then the features)."""
    sparse: HashedWeightTable = HashedWeightTable()
    feature_statistics: np.ndarray = declare(np.float64, 3, "feature_count")
    """The dispersion is a variance."""
    multipliers: np.ndarray = declare(np.float64, "feature_count")
    target_statistics: np.ndarray = declare(np.float64, 3, "target_count")
    """The dispersion is a mean absolute deviation."""
    mean_errors: np.ndarray = declare(np.float64, MODEL_COUNT + 1)
    """The running error of each model and of the mixture, which weight them in a prediction for any concept."""
    inputs: np.ndarray = declare_scratch(np.float32, 2, _get_input_count)
    counts: np.ndarray = declare_scratch(np.int64, Count.KEYS.value + MODEL_COUNT)
    keys: np.ndarray = declare_scratch(np.int64, _get_max_key_count)
    slots: np.ndarray = declare_scratch(np.int64, _get_max_key_count)
    amounts: np.ndarray = declare_scratch(np.float32, _get_max_key_count)
    predictions: np.ndarray = declare_scratch(np.float32, MODEL_COUNT, "padded_output_count")
    """Probabilities, or standardized targets."""


@row_kernel
def _encode_row(state: LinearState, pool: PoolView, row: Row) -> None:
    means, multipliers = state.feature_statistics[StatisticsRow.MEAN], state.multipliers
    values, missing_indicators = state.inputs[InputKind.VALUES, 1:], state.inputs[InputKind.MISSING_INDICATORS, 1:]
    limit = CLASSIFICATION_CLIP_LIMIT if row.is_classification else CLIP_LIMIT
    missing_count = number_count = number_end = 0
    for column in range(len(row.features)):
        value, is_number = (row.features[column] - means[column]) * multipliers[column], not pool.is_indicator[column]
        is_missing = is_number & (row.features[column] != row.features[column])
        values[column] = min(max(value, -limit), limit) if is_number & (value == value) else 0.0
        missing_indicators[column] = MISSING_INDICATOR_VALUE if is_missing else 0.0
        missing_count, number_count = missing_count + is_missing, number_count + is_number
        number_end = max(number_end, (column + 1) * is_number)
    state.counts[Count.INPUT_KINDS], state.counts[Count.NUMBERS] = 1 + (missing_count > 0), number_count
    state.counts[Count.INPUTS], key_count = (number_end // LANES + 1) * LANES, 0
    salt = pool.concept_salts[row.sequence_index]
    for model in range(MODEL_COUNT):
        for index in range(0, len(row.sparse) if salt or not model else 0, 2):
            if row.sparse[index] != row.sparse[index]:
                break
            amount = row.sparse[index + 1]
            state.keys[key_count] = apply_salt(int(row.sparse[index]), model * salt)
            state.slots[key_count] = find_slot(state.sparse, state.keys[key_count])
            state.amounts[key_count] = amount if abs(amount) <= 1 else np.sign(amount) * (1 + np.log(abs(amount)))
            key_count += 1
        state.counts[Count.KEYS + model] = key_count


@row_kernel
def predict_row(state: LinearState, context: Context, row: Row, outputs: np.ndarray) -> None:
    _encode_row(state, context.pool, row)
    output_count, targets = len(row.mixture), state.target_statistics
    for model in range(MODEL_COUNT):
        predictions = state.predictions[model]
        state.inputs[InputKind.VALUES, 0] = BIAS_INPUTS[model]
        for output in range(output_count):
            predictions[output] = 0
            for kind in range(state.counts[Count.INPUT_KINDS]):
                predictions[output] += compute_dot(
                    state.dense[model, output, kind], state.inputs[kind, : state.counts[Count.INPUTS]]
                )
        for index in range(state.counts[Count.KEYS + model]):
            slot, amount = state.slots[index], state.amounts[index]
            for output in range(output_count if slot >= 0 else 0):
                predictions[output] += amount * state.sparse.weights[slot, 2 * model + WeightRow.VALUE, output]
        if row.is_classification:
            apply_softmax(predictions, output_count)
        for output in range(output_count):
            outputs[output, model] = (
                predictions[output]
                if row.is_classification
                else targets[StatisticsRow.MEAN, output]
                + targets[StatisticsRow.DISPERSION, output] * predictions[output]
            )


@row_kernel
def _update_output(state: LinearState, model: int, output: int, error: float, curvature: float) -> None:
    dense_prior = DENSE_PRIOR_VARIANCES[model] / max(state.counts[Count.NUMBERS] / MAX_FULL_PRIOR_FEATURES, 1)
    sparse_prior, key_count, variance = SPARSE_PRIOR_VARIANCES[model], state.counts[Count.KEYS + model], 0.0
    table, weight_field, reduction_field = (
        state.sparse.weights,
        2 * model + WeightRow.VALUE,
        2 * model + WeightRow.VARIANCE_REDUCTION,
    )
    for kind in range(state.counts[Count.INPUT_KINDS]):
        variance += dense_prior * compute_variance(
            state.dense[model, output, kind], state.inputs[kind, : state.counts[Count.INPUTS]]
        )
    for index in range(key_count):
        if state.slots[index] >= 0:
            variance += (
                sparse_prior * (1 - table[state.slots[index], reduction_field, output]) * state.amounts[index] ** 2
            )
    mean_gain, variance_gain = compute_kalman_gains(error, curvature, variance)
    for kind in range(state.counts[Count.INPUT_KINDS]):
        parameters, inputs = state.dense[model, output, kind], state.inputs[kind, : state.counts[Count.INPUTS]]
        update_weights(
            parameters, inputs, dense_prior * mean_gain, dense_prior * variance_gain, DENSE_PROCESS_NOISE[model]
        )
    for index in range(key_count):
        slot = state.slots[index]
        if slot >= 0:
            reduction = table[slot, reduction_field, output]
            direction = (1 - reduction) * state.amounts[index]
            table[slot, weight_field, output] += sparse_prior * mean_gain * direction
            table[slot, reduction_field, output] += (
                sparse_prior * variance_gain * direction**2 - SPARSE_PROCESS_NOISE[model] * reduction
            )


@row_kernel
def _update_feature_statistics(state: LinearState, pool: PoolView, row: Row) -> None:
    """Update the long-term statistics, which keep the weights valid. The pool's recent scale only bounds outliers."""
    statistics = state.feature_statistics
    for column in range(len(row.features)):
        value, center, limit = (
            row.features[column],
            pool.feature_means[column],
            OUTLIER_LIMIT * pool.feature_scales[column],
        )
        if value != value or not 0 < limit < MAX_SCALE:
            continue
        count, mean, variance = (
            statistics[StatisticsRow.ROW_COUNT, column],
            statistics[StatisticsRow.MEAN, column],
            statistics[StatisticsRow.DISPERSION, column],
        )
        if count == 0 or variance > (OUTLIER_LIMIT * limit) ** 2:  # an outlier in the first rows has set them
            count, mean, variance = MIN_FEATURE_AVERAGE_ROWS, center, pool.feature_scales[column] ** 2
        count, deviation = (
            min(count + 1, MAX_FEATURE_AVERAGE_ROWS),
            min(max(value, center - limit), center + limit) - mean,
        )
        variance += (deviation * deviation - variance) / count
        statistics[StatisticsRow.ROW_COUNT, column], statistics[StatisticsRow.DISPERSION, column] = count, variance
        statistics[StatisticsRow.MEAN, column] = mean + deviation / count
        state.multipliers[column] = 1 / min(np.sqrt(variance) + 1e-300, limit)


@row_kernel
def _compute_error(prediction: np.ndarray, row: Row, label: Label) -> float:
    if not row.is_classification:
        return abs(prediction[0] - label.targets[0])
    best = 0
    for other in range(len(prediction)):
        best = other if prediction[other] > prediction[best] else best
    return 1.0 * (best != label.class_index)


@row_kernel
def _update_target_statistics(targets: np.ndarray, window: Window, label: Label) -> None:
    """Update each target's mean and dispersion. Restart them from the latest targets if an early outlier set them."""
    for target in range(targets.shape[1]):
        if targets[StatisticsRow.ROW_COUNT, target] < TARGET_WARMUP_ROWS and window.label_count[0] >= RANGE_ROWS:
            low, high = np.inf, -np.inf
            for age in range(1, RANGE_ROWS + 1):
                value = window.targets[(window.label_count[0] - age) % len(window.targets), target]
                low, high = min(low, value), max(high, value)
            if 0 < MAX_DISPERSION_RANGES * (high - low) < targets[StatisticsRow.DISPERSION, target]:
                targets[StatisticsRow.ROW_COUNT, target], targets[StatisticsRow.MEAN, target] = (
                    RANGE_ROWS,
                    (low + high) / 2,
                )
                targets[StatisticsRow.DISPERSION, target] = (high - low) / 4
        targets[StatisticsRow.ROW_COUNT, target] = count = min(
            targets[StatisticsRow.ROW_COUNT, target] + 1, MAX_TARGET_AVERAGE_ROWS
        )
        deviation = label.targets[target] - targets[StatisticsRow.MEAN, target]
        limit = OUTLIER_LIMIT * targets[StatisticsRow.DISPERSION, target] or np.inf
        targets[StatisticsRow.MEAN, target] += min(max(deviation, -limit), limit) / count
        targets[StatisticsRow.DISPERSION, target] += (
            (min(abs(deviation), limit) - targets[StatisticsRow.DISPERSION, target]) / count * (count > 1)
        )


@row_kernel
def update_row(state: LinearState, context: Context, row: Row, label: Label, outputs: np.ndarray) -> None:
    if row.is_delayed:
        predict_row(state, context, row, outputs)
    for index in range(state.counts[Count.KEYS + MODEL_COUNT - 1]):
        state.slots[index] = claim_slot(state.sparse, state.keys[index])
    for model in range(MODEL_COUNT):
        state.inputs[InputKind.VALUES, 0] = BIAS_INPUTS[model]
        for output in range(len(row.mixture)):
            prediction = outputs[output, model]
            if row.is_classification:
                error, curvature = (output == label.class_index) - prediction, prediction * (1 - prediction)
            else:
                error = (label.targets[output] - prediction) / (
                    state.target_statistics[StatisticsRow.DISPERSION, output] + 1e-300
                )
                error, curvature = min(max(error, -CLIP_LIMIT), CLIP_LIMIT), 1.0
            if abs(error) > MIN_UPDATE_ERROR:
                _update_output(state, model, output, label.weight * error, label.weight * curvature)
        state.mean_errors[model] += ERROR_DECAY_RATE * (
            _compute_error(outputs[:, model], row, label) - state.mean_errors[model]
        )
    state.mean_errors[-1] += ERROR_DECAY_RATE * (_compute_error(row.mixture, row, label) - state.mean_errors[-1])
    _update_target_statistics(state.target_statistics, context.window, label)
    label_count = context.window.label_count[0]
    if label_count * GOLDEN_RATIO % 1 * min(len(row.features), label_count) < SCALED_FEATURES_PER_LABEL:
        _update_feature_statistics(state, context.pool, row)


EXPERT = RowExpert(
    LinearState(),
    dict.fromkeys(("slow", "fast"), OutputKind.PROBABILITY),
    predict_row,
    update_row,
    survives_recall=True,
    migrate_state=lambda old, new: rehash_table(old.sparse, new.sparse),
)
