"""Online feature scaling that is robust to outliers, missing values, time-like features and the choice of unit."""

from enum import IntEnum

import numpy as np

from ocl_recur.core.jit import kernel


class ScalerField(IntEnum):
    """The rows of a scaler state, which has one column per feature.

    A value is scaled as `(value - CENTER) * INVERSE_SCALE`, and a missing value as 0.
    """

    CENTER = 0  # MEAN, unless it is shifted because of missing values
    INVERSE_SCALE = 1  # 0 for a suppressed or constant feature
    SCALE = 2  # a robust estimate of the standard deviation
    BLOCK_COUNT = 3
    VARYING_BLOCK_COUNT = 4  # blocks in which the feature was not constant
    MAXIMUM = 5
    MINIMUM = 6
    NEW_EXTREME_RATE = 7  # the recent fraction of blocks with a new minimum or maximum
    BLOCK_RANGE = 8  # the recent range of values within a block, in scales
    MEAN = 9
    MISSING_RATE = 10


# The fields that other modules read for each row or block, as plain integers, with which NumPy indexes faster.
CENTER = ScalerField.CENTER.value
INVERSE_SCALE = ScalerField.INVERSE_SCALE.value
SCALE = ScalerField.SCALE.value
VARYING_BLOCK_COUNT = ScalerField.VARYING_BLOCK_COUNT.value
MEAN = ScalerField.MEAN.value

AVERAGING_BLOCKS = 128  # the horizon of the moving averages of the mean, the scale and the missing rate
CLIP_LIMIT = 5.0  # in scales; a larger deviation is an outlier
MAX_LOG_SCALE_STEP = 2.0  # the upper bound on log(block scale / running scale) in one update
MIN_TIME_LIKE_BLOCKS = 6  # blocks before a feature can be classified as time-like
TIME_LIKE_EXTREME_RATE = 0.8  # a timestamp reaches a new extreme in nearly every block
TREND_AVERAGING_BLOCKS = 24  # the horizon of the moving averages NEW_EXTREME_RATE and BLOCK_RANGE
MAX_SMOOTH_BLOCK_RANGE = 0.5  # in scales; a block of independent values has a range of about 3
TWO_PERIOD_PATH_LENGTH = 12.0  # the total variation of a sine over two periods, in scales
WARMUP_BLOCKS = 16  # varying blocks during which a feature's statistics can be reset
# Statistics are reset if the scale plus the offset exceeds this multiple of a block's range.
OUTLIER_RANGE_RATIO = 1000.0
# The ranges of the missing rate over which a feature's scaled values are shifted away from 0. The shift reduces
# resolution, so it starts early for a count (where missing means zero), later for another positive amount near zero,
# and last for a measurement.
COUNT_MISSING_RATES, AMOUNT_MISSING_RATES, MEASUREMENT_MISSING_RATES = (0.0, 0.05), (0.2, 0.4), (0.55, 0.75)
MISSING_OFFSET_SCALES = 3.0  # the shift in scales; the inverse scale is halved, so that values stay below CLIP_LIMIT
MAX_FULL_UPDATE_FEATURES = 100  # with more features, those past their warm-up are updated only at intervals
UPDATE_INTERVAL_BLOCKS = 4
EPSILON = 1e-300


def create_scaler_state(feature_count: int) -> np.ndarray:
    """Return an empty scaler state of shape (statistics, features). `ScalerField` indexes the first axis."""
    return np.zeros((len(ScalerField), feature_count))


def resize_scaler_state(scaler_state: np.ndarray, feature_count: int) -> np.ndarray:
    """Return a copy of `scaler_state` that is extended to `feature_count` features with empty statistics."""
    return np.hstack([scaler_state, create_scaler_state(feature_count - scaler_state.shape[1])])


@kernel
def update_scaler_state(
    scaler_state: np.ndarray, X: np.ndarray, suppress_time_like: bool, freeze_after_blocks: float
) -> None:
    """Update `scaler_state` in place with the block `X` of shape (rows, features).

    The scale is proportional to E[d²] / E|d|, where d is the deviation from the mean. That ratio is 1.25 standard
    deviations for a normal distribution, but stays near 1 for a rare 0/1 indicator. It is averaged in log space, so
    that the effect of an outlier decays quickly.

    If `suppress_time_like`, a time-like feature gets an inverse scale of 0. That is a timestamp, or a smooth feature
    that has not completed two periods. A model would otherwise fit the arrival time of rows, and fail when its concept
    recurs.

    After `freeze_after_blocks` blocks (which may be infinite) a feature's center is fixed, and so is its scale as soon
    as the feature has varied.
    """
    never_freezes = freeze_after_blocks == np.inf
    values = np.empty(len(X))
    for j in range(X.shape[1]):
        varying_block_count = scaler_state[ScalerField.VARYING_BLOCK_COUNT, j]
        if X.shape[1] > MAX_FULL_UPDATE_FEATURES and never_freezes and varying_block_count >= WARMUP_BLOCKS:
            scaler_state[ScalerField.BLOCK_COUNT, j] += 1 / UPDATE_INTERVAL_BLOCKS
            if scaler_state[ScalerField.BLOCK_COUNT, j] % 1:
                continue
        block_count = scaler_state[ScalerField.BLOCK_COUNT, j]
        needs_update = block_count < freeze_after_blocks or not varying_block_count
        value_count = missing_count = 0
        for i in range(len(X) if needs_update else 0):
            values[value_count] = X[i, j]
            value_count += np.isfinite(X[i, j])
            # Rows before the feature's first value do not count as missing.
            missing_count += (value_count > 0 or block_count > 0) and not np.isfinite(X[i, j])
        if value_count:
            _update_column_state(scaler_state[:, j], values[:value_count], suppress_time_like, freeze_after_blocks)
        if never_freezes and (missing_count or (value_count and scaler_state[ScalerField.MISSING_RATE, j])):
            state = scaler_state[:, j]
            # A block without values has the minimum weight, so that a temporary outage has little effect.
            horizon = min(state[ScalerField.BLOCK_COUNT], AVERAGING_BLOCKS) if value_count else AVERAGING_BLOCKS
            missing_rate = missing_count / (missing_count + value_count)
            state[ScalerField.MISSING_RATE] += (missing_rate - state[ScalerField.MISSING_RATE]) / horizon
            if value_count or not state[ScalerField.VARYING_BLOCK_COUNT]:
                _offset_from_missing_value(state)


@kernel
def _offset_from_missing_value(state: np.ndarray) -> None:
    """Shift a feature's scaled values away from 0, the encoding of a missing value, so that presence is detectable.

    `state` is one column of a scaler state. The shift grows with the feature's missing rate.
    """
    mean, scale = state[ScalerField.MEAN], state[ScalerField.SCALE]
    if not state[ScalerField.VARYING_BLOCK_COUNT]:  # a constant feature is a presence flag, and is scaled to 1
        unit = max(abs(mean), EPSILON) if mean else 1.0
        state[ScalerField.CENTER], state[ScalerField.INVERSE_SCALE] = mean - unit, 1 / unit
    elif state[ScalerField.INVERSE_SCALE]:  # not suppressed as time-like
        shifted_center, shifted_inverse_scale = mean - MISSING_OFFSET_SCALES * scale, 0.5 / scale
        min_rate, max_rate = MEASUREMENT_MISSING_RATES
        if 0 < state[ScalerField.MINIMUM] < MISSING_OFFSET_SCALES * scale:
            min_rate, max_rate = AMOUNT_MISSING_RATES
        if state[ScalerField.MINIMUM] == 1 and mean < 1 + MISSING_OFFSET_SCALES * scale:
            shifted_center, shifted_inverse_scale = 0.0, 1 / max(mean, scale)
            min_rate, max_rate = COUNT_MISSING_RATES
        fraction = min(max((state[ScalerField.MISSING_RATE] - min_rate) / (max_rate - min_rate), 0.0), 1.0)
        state[ScalerField.CENTER] = mean + fraction * (shifted_center - mean)
        state[ScalerField.INVERSE_SCALE] += fraction * (shifted_inverse_scale - state[ScalerField.INVERSE_SCALE])


@kernel
def _update_column_state(
    state: np.ndarray, values: np.ndarray, suppress_time_like: bool, freeze_after_blocks: float
) -> None:
    """Update `state`, one column of a scaler state, with the finite `values` of that feature in one block."""
    count, low, high = len(values), np.inf, -np.inf
    for value in values:
        low, high = min(low, value), max(high, value)
    # An early outlier makes the scale far larger than the range of an entire block. The statistics are then reset.
    is_outlier_scale = (
        count > 3
        and state[ScalerField.VARYING_BLOCK_COUNT] < WARMUP_BLOCKS
        and 0 < (high - low) * OUTLIER_RANGE_RATIO < state[ScalerField.SCALE] + abs(low - state[ScalerField.MEAN])
    )
    # A stream's first block is often a single row, which gives no scale by which to recognise it as an outlier.
    is_outlier_start = (
        count > 3
        and state[ScalerField.BLOCK_COUNT] == 1
        and not state[ScalerField.VARYING_BLOCK_COUNT]
        and 0 < CLIP_LIMIT * (high - low) < abs(low - state[ScalerField.MEAN])
    )
    if is_outlier_scale or is_outlier_start or state[ScalerField.BLOCK_COUNT] == 0:
        state[:] = 0
        first, middle, last = values[0], values[count // 2], values[-1]
        median = max(min(first, middle), min(max(first, middle), last))
        state[ScalerField.MEAN] = state[ScalerField.MAXIMUM] = state[ScalerField.MINIMUM] = median
    # Clip deviations at a multiple of the second largest one, which limits the effect of a single outlier.
    largest, second_largest = 0.0, 0.0
    for value in values:
        second_largest = max(second_largest, min(largest, abs(value - state[ScalerField.MEAN])))
        largest = max(largest, abs(value - state[ScalerField.MEAN]))
    state[ScalerField.BLOCK_COUNT] += 1
    deviation_limit = CLIP_LIMIT * second_largest if second_largest > 0 else largest
    deviation_sum, absolute_sum, square_sum = 0.0, 0.0, 0.0
    for value in values:
        clipped = min(max(value - state[ScalerField.MEAN], -deviation_limit), deviation_limit)
        deviation = clipped / max(deviation_limit, EPSILON)
        deviation_sum += deviation
        absolute_sum += abs(deviation)
        square_sum += deviation * deviation
    if absolute_sum > 0 and (low < high or count == 1):
        state[ScalerField.VARYING_BLOCK_COUNT] += 1
        block_scale = 0.8 * deviation_limit * square_sum / absolute_sum  # 0.8 = 1 / 1.25 gives a standard deviation
        if state[ScalerField.VARYING_BLOCK_COUNT] == 1:
            state[ScalerField.SCALE] = block_scale
        log_ratio = min(np.log(block_scale / state[ScalerField.SCALE]), MAX_LOG_SCALE_STEP)
        state[ScalerField.SCALE] *= np.exp(log_ratio / min(state[ScalerField.VARYING_BLOCK_COUNT], AVERAGING_BLOCKS))
        if low < high:
            block_range = min((high - low) / state[ScalerField.SCALE], CLIP_LIMIT)
            range_horizon = min(state[ScalerField.VARYING_BLOCK_COUNT], TREND_AVERAGING_BLOCKS)
            state[ScalerField.BLOCK_RANGE] += (block_range - state[ScalerField.BLOCK_RANGE]) / range_horizon
    shift_limit = CLIP_LIMIT * state[ScalerField.SCALE]
    shift = min(max(deviation_limit * deviation_sum / count, -shift_limit), shift_limit)
    state[ScalerField.MEAN] += (
        shift / min(state[ScalerField.BLOCK_COUNT], AVERAGING_BLOCKS)
        if state[ScalerField.BLOCK_COUNT] <= freeze_after_blocks
        else 0.0
    )
    is_new_extreme = 1.0 if high > state[ScalerField.MAXIMUM] or low < state[ScalerField.MINIMUM] else 0.0
    state[ScalerField.MAXIMUM] = max(high, state[ScalerField.MAXIMUM])
    state[ScalerField.MINIMUM] = min(low, state[ScalerField.MINIMUM])
    trend_horizon = min(state[ScalerField.BLOCK_COUNT], TREND_AVERAGING_BLOCKS)
    state[ScalerField.NEW_EXTREME_RATE] += (is_new_extreme - state[ScalerField.NEW_EXTREME_RATE]) / trend_horizon
    two_period_range = TWO_PERIOD_PATH_LENGTH / max(state[ScalerField.VARYING_BLOCK_COUNT], 1)
    is_smooth = 0 < state[ScalerField.BLOCK_RANGE] < min(MAX_SMOOTH_BLOCK_RANGE, two_period_range)
    is_time_like = (
        suppress_time_like
        and state[ScalerField.BLOCK_COUNT] >= MIN_TIME_LIKE_BLOCKS
        and (state[ScalerField.NEW_EXTREME_RATE] > TIME_LIKE_EXTREME_RATE or is_smooth)
    )
    state[ScalerField.CENTER] = state[ScalerField.MEAN]
    state[ScalerField.INVERSE_SCALE] = (
        0.0 if is_time_like or state[ScalerField.SCALE] == 0 else 1 / state[ScalerField.SCALE]
    )
