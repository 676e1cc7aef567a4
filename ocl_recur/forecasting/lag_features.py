"""The features that a series' past gives for one forecast. They do not depend on the series' level or scale."""

from enum import IntEnum

import numpy as np

from ocl_recur.core.jit import SAFE_FASTMATH_FLAGS, kernel, row_kernel
from ocl_recur.forecasting.time_grid import DAYS_PER_YEAR, SECONDS_PER_DAY, SECONDS_PER_MONTH, WEEKDAY_YEAR_DAYS

RECENT_TICK_COUNT = 64  # before the origin, for the levels and the scale
SCALE_GROUP_COUNT = 4
SCALE_LAGS = (1, 2, 3, 5)
MAX_DEVIATION = 60.0  # from the last value, in scales; bounds the effect of an outlier
MAX_SCALE_SHRINKAGE = 2.0  # the long-run scale counts as at most this many times the recent one, and vice versa
SCALE_TICKS_PER_CYCLE = 24  # a longer season is subsampled for the scale
MAX_LEVEL = 1e3  # in scales
MAX_SEASONAL_RATIO = 3.0
MIN_SPREAD = 0.05  # in scales; added before a logarithm
MIN_AGE_MONTHS = 4  # before the day of the month is a feature
FAST_RATE, SLOW_RATE = 0.35, 0.1  # of the exponential moving averages
MEDIAN_TICK_COUNT = 7
CYCLE_COUNT = 8  # of a seasonal profile
CYCLE_DECAY_FACTOR = 0.85
RESIDUAL_TICK_COUNT = 13  # ticks up to the origin that are compared with the profile
PROFILE_WIDTH = RESIDUAL_TICK_COUNT + 3  # and the forecast tick with its two neighbours
PROFILE_ROW, VALUE_ROW = CYCLE_COUNT, CYCLE_COUNT + 1  # of the scratch array, after the cycles
MIN_PROFILE_DEVIATION = 0.3  # in scales; a value further from the profile has less weight in it
ANOMALY_CYCLE_COUNT = 4
EPSILON = 1e-300


class Level(IntEnum):
    """Forecasts that ignore the seasons."""

    LAST = 0
    FAST_AVERAGE = 1
    SLOW_AVERAGE = 2
    MEDIAN = 3


class Seasonal(IntEnum):
    """Forecasts from one season. A residual is a recent value minus the seasonal profile."""

    NAIVE = 0
    NAIVE_WITH_CHANGE = 1  # plus the change since the previous cycle
    MEDIAN = 2
    LAST_RESIDUAL = 3
    AVERAGE_RESIDUAL = 4
    MEDIAN_RESIDUAL = 5
    MULTIPLICATIVE = 6


class SeasonalLag(IntEnum):
    """Other values from one season."""

    SECOND_CYCLE = 0
    PROFILE = 1
    PROFILE_BEFORE = 2
    PROFILE_AFTER = 3
    SECOND_RESIDUAL = 4
    SLOW_RESIDUAL = 5


class Statistic(IntEnum):
    """Features that are not values of the series."""

    LOG_HORIZON = 0
    INVERSE_HORIZON = 1
    LEVEL = 2
    LOG_SCALE = 3
    LOG_RELATIVE_SCALE = 4
    ZERO_FRACTION = 5
    RECENT_VOLATILITY = 6
    MISSING_FRACTION = 7
    ANOMALY = 8  # how far the same tick of the long season's last cycles was from its neighbours
    DATE_ANOMALY = 9  # the same for this date in earlier years
    FIRST_SEASONAL = 10  # for each season: its availability, the profile's spread, and the residuals' spread


LEVEL_COUNT, SEASONAL_COUNT, SEASONAL_LAG_COUNT = len(Level), len(Seasonal), len(SeasonalLag)
CANDIDATE_COUNT = LEVEL_COUNT + 2 * SEASONAL_COUNT
"""The first features are complete forecasts."""
FIRST_SEASONAL_LAG = CANDIDATE_COUNT + len(SCALE_LAGS) + 1
VALUE_COUNT = FIRST_SEASONAL_LAG + 2 * SEASONAL_LAG_COUNT
"""The features up to here are values of the series, as `(value - last value) / scale`."""
FIRST_PHASE = VALUE_COUNT + Statistic.FIRST_SEASONAL + 6
HARMONIC_COUNTS = (3, 2, 2, 1)  # of the two seasons, the year and the month
LAG_FEATURE_COUNT = FIRST_PHASE + 2 * sum(HARMONIC_COUNTS)


@kernel(forceinline=True, _nrt=False)
def get_value(window: np.ndarray, bounds: tuple[int, int], tick: int) -> float:
    """Return the value at `tick` from a ring buffer, or NaN outside the inclusive `bounds`."""
    return window[tick & (len(window) - 1)] if bounds[0] <= tick <= bounds[1] else np.nan


@kernel(forceinline=True, _nrt=False)
def _get_scaled_value(window: np.ndarray, bounds: tuple[int, int], tick: int, last: float, gain: float) -> float:
    value = (get_value(window, bounds, tick) - last) * gain
    return MAX_DEVIATION if value > MAX_DEVIATION else -MAX_DEVIATION if value < -MAX_DEVIATION else value


@row_kernel
def _compute_median(values: np.ndarray, length: int) -> float:
    """Return the median of the non-NaN among the first `length` values, which are sorted to the front in place."""
    count = 0
    for i in range(length):
        value, position = values[i], count
        if value == value:
            while position and values[position - 1] > value:
                values[position], position = values[position - 1], position - 1
            values[position], count = value, count + 1
    return (values[count // 2] + values[(count - 1) // 2]) / 2 if count else np.nan


@row_kernel
def _compute_scale(window: np.ndarray, bounds: tuple[int, int], period: int, scratch: np.ndarray) -> float:
    """Return the mean absolute difference of recent values, by a median of means so that an outlier has no effect."""
    stride, origin, group_size = (
        max(period // SCALE_TICKS_PER_CYCLE, 1),
        bounds[1],
        RECENT_TICK_COUNT // SCALE_GROUP_COUNT,
    )
    mean = 0.0
    for group in range(SCALE_GROUP_COUNT):
        total, count = 0.0, 0
        for j in range(group * group_size, (group + 1) * group_size):
            tick = origin - j * stride
            lag = SCALE_LAGS[j & 3] * stride
            difference = abs(get_value(window, bounds, tick) - get_value(window, bounds, tick - lag))
            if difference == difference:
                total, count = total + difference, count + 1
        scratch[group] = total / count
        mean += total / RECENT_TICK_COUNT
    median = _compute_median(scratch, SCALE_GROUP_COUNT)
    return min(max(median, mean), 2 * median) if median > 0 else mean


@row_kernel
def _write_levels(
    window: np.ndarray, bounds: tuple[int, int], last: float, gain: float, scratch: np.ndarray, features: np.ndarray
) -> None:
    """Write the `Level` forecasts, the recent lags, the window's mean, and their statistics."""
    statistics = features[VALUE_COUNT:]
    fast_sum = slow_sum = fast_total = slow_total = total = volatility = previous = zero_count = 0.0
    fast_weight = slow_weight = 1.0
    count = 0
    scratch[:MEDIAN_TICK_COUNT] = np.nan
    for j in range(RECENT_TICK_COUNT):
        value = _get_scaled_value(window, bounds, bounds[1] - j, last, gain)
        if value == value:
            fast_sum, fast_total = fast_sum + fast_weight * value, fast_total + fast_weight
            slow_sum, slow_total = slow_sum + slow_weight * value, slow_total + slow_weight
            volatility += fast_weight * abs(value - previous)
            zero_count += slow_weight * (get_value(window, bounds, bounds[1] - j) == 0)
            fast_weight, slow_weight = fast_weight * (1 - FAST_RATE), slow_weight * (1 - SLOW_RATE)
            if count < MEDIAN_TICK_COUNT:
                scratch[count] = value
            total, previous, count = total + value, value, count + 1
    for k in range(len(SCALE_LAGS)):
        features[CANDIDATE_COUNT + k] = scratch[min(SCALE_LAGS[k], count - 1)]
    features[FIRST_SEASONAL_LAG - 1] = total / count
    features[Level.LAST] = 0.0
    features[Level.FAST_AVERAGE] = fast_sum / fast_total
    features[Level.SLOW_AVERAGE] = slow_sum / slow_total
    features[Level.MEDIAN] = _compute_median(scratch, MEDIAN_TICK_COUNT)
    statistics[Statistic.LEVEL] = np.arcsinh(min(max(last * gain + total / count, -MAX_LEVEL), MAX_LEVEL))
    statistics[Statistic.ZERO_FRACTION] = zero_count / slow_total
    statistics[Statistic.RECENT_VOLATILITY] = np.log(MIN_SPREAD + volatility / fast_total)
    statistics[Statistic.MISSING_FRACTION] = 1 - count / RECENT_TICK_COUNT


@kernel(fastmath=SAFE_FASTMATH_FLAGS, _nrt=False)
def _compute_profile(scratch: np.ndarray, cycle_count: int) -> None:
    """Write the mean of each column of the cycles, with less weight on old cycles and on outliers."""
    profile, totals, weight_sums = scratch[PROFILE_ROW], scratch[VALUE_ROW + 1], scratch[VALUE_ROW + 2]
    profile[:] = 0
    for iteration in range(3):
        totals[:], weight_sums[:], decay = 0.0, 0.0, 1.0
        min_deviation = MIN_PROFILE_DEVIATION if iteration else 2 * MAX_DEVIATION
        for cycle in range(cycle_count):
            values = scratch[cycle]
            for column in range(len(profile)):
                is_observed = values[column] == values[column]
                value = values[column] if is_observed else 0.0
                deviation = abs(value - profile[column])
                weight = (decay if is_observed else 0.0) / (deviation if deviation > min_deviation else min_deviation)
                totals[column] += weight * value
                weight_sums[column] += weight
            decay *= CYCLE_DECAY_FACTOR
        for column in range(len(profile)):
            profile[column] = totals[column] / weight_sums[column]


@row_kernel
def _write_season(
    window: np.ndarray,
    bounds: tuple[int, int],
    tick: int,
    period: int,
    season: int,
    last: float,
    gain: float,
    scratch: np.ndarray,
    features: np.ndarray,
) -> None:
    """Write the features of one season. Without a value at the same phase, they repeat those of the shorter season."""
    forecasts = features[LEVEL_COUNT + season * SEASONAL_COUNT :][:SEASONAL_COUNT]
    lags = features[FIRST_SEASONAL_LAG + season * SEASONAL_LAG_COUNT :][:SEASONAL_LAG_COUNT]
    statistics = features[VALUE_COUNT + Statistic.FIRST_SEASONAL + 3 * season :]
    origin, cycles, profile, values = bounds[1], scratch, scratch[PROFILE_ROW], scratch[VALUE_ROW]
    first_shift = -((origin - tick) // max(period, 1)) * period
    cycle_count = observed_count = 0
    for cycle in range(CYCLE_COUNT if period else 0):
        values[cycle] = _get_scaled_value(window, bounds, tick - first_shift - cycle * period, last, gain)
        if values[cycle] == values[cycle]:
            cycle_count, observed_count = cycle + 1, observed_count + 1
            if observed_count == 1:
                change = _get_scaled_value(window, bounds, origin - first_shift - cycle * period, last, gain)
                forecasts[Seasonal.NAIVE] = values[cycle]
                forecasts[Seasonal.NAIVE_WITH_CHANGE] = values[cycle] - (change if change == change else 0.0)
            if observed_count <= 2:
                lags[SeasonalLag.SECOND_CYCLE] = values[cycle]
    statistics[0], statistics[1], statistics[2] = np.sqrt(observed_count), np.nan, np.nan
    if not observed_count:
        for k in range(SEASONAL_COUNT):
            forecasts[k] = features[LEVEL_COUNT + k] if season else features[Level.FAST_AVERAGE]
        for k in range(SEASONAL_LAG_COUNT):
            lags[k] = features[FIRST_SEASONAL_LAG + k] if season else features[Level.FAST_AVERAGE]
        return
    for cycle in range(cycle_count):
        shift = first_shift + cycle * period
        for column in range(PROFILE_WIDTH):
            source_tick = origin - column if column < RESIDUAL_TICK_COUNT else tick + column - RESIDUAL_TICK_COUNT - 1
            cycles[cycle, column] = _get_scaled_value(window, bounds, source_tick - shift, last, gain)
    _compute_profile(scratch, cycle_count)
    center, spread = profile[RESIDUAL_TICK_COUNT + 1], 0.0
    for cycle in range(cycle_count):
        spread += abs(values[cycle] - center) if values[cycle] == values[cycle] else 0.0
    forecasts[Seasonal.MEDIAN] = _compute_median(values, cycle_count)
    fast_sum = slow_sum = profile_sum = 0.0
    fast_total = slow_total = EPSILON
    fast_weight = slow_weight = 1.0
    values[0] = values[1] = 0.0
    count = 0
    for j in range(RESIDUAL_TICK_COUNT):
        residual = _get_scaled_value(window, bounds, origin - j, last, gain) - profile[j]
        if residual == residual:
            fast_sum, fast_total = fast_sum + fast_weight * residual, fast_total + fast_weight
            slow_sum, slow_total = slow_sum + slow_weight * residual, slow_total + slow_weight
            profile_sum += slow_weight * (profile[j] + last * gain)
            fast_weight, slow_weight = fast_weight * (1 - FAST_RATE), slow_weight * (1 - SLOW_RATE)
            values[count], count = residual, count + 1
    slow_residual, residual_spread = slow_sum / slow_total, 0.0
    for j in range(count):
        residual_spread += abs(values[j] - slow_residual)
    # The profile's level at the forecast tick over its recent level, if both are positive.
    ratio = (center + last * gain) * slow_total / profile_sum if profile_sum > 0 and center + last * gain >= 0 else 1.0
    forecasts[Seasonal.LAST_RESIDUAL] = center + values[0]
    forecasts[Seasonal.AVERAGE_RESIDUAL] = center + fast_sum / fast_total
    forecasts[Seasonal.MULTIPLICATIVE] = center + min(ratio, MAX_SEASONAL_RATIO) * slow_residual
    lags[SeasonalLag.PROFILE] = center
    for k, column in (
        (SeasonalLag.PROFILE_BEFORE, RESIDUAL_TICK_COUNT),
        (SeasonalLag.PROFILE_AFTER, PROFILE_WIDTH - 1),
    ):
        lags[k] = profile[column] if profile[column] == profile[column] else center
    lags[SeasonalLag.SECOND_RESIDUAL] = center + values[1]
    lags[SeasonalLag.SLOW_RESIDUAL] = center + slow_residual
    forecasts[Seasonal.MEDIAN_RESIDUAL] = center + _compute_median(values, max(count, 1))
    statistics[1] = np.log(MIN_SPREAD + spread / (observed_count - 1)) if observed_count > 1 else np.nan
    statistics[2] = np.log(MIN_SPREAD + residual_spread / (count - 1)) if count > 1 else np.nan


@row_kernel
def _compute_anomaly(
    window: np.ndarray,
    bounds: tuple[int, int],
    tick: int,
    short_period: int,
    long_period: float,
    last: float,
    gain: float,
    scratch: np.ndarray,
) -> float:
    """Return how far the values one or more `long_period` earlier were from those `short_period` beside them."""
    total, count = 0.0, 0
    for cycle in range(1, ANOMALY_CYCLE_COUNT + 1):
        source_tick = tick - int(cycle * long_period + 0.5)
        value = _get_scaled_value(window, bounds, source_tick, last, gain)
        if value == value:
            for k, shift in enumerate((-2, -1, 1, 2)):
                scratch[k] = _get_scaled_value(window, bounds, source_tick + shift * short_period, last, gain)
            anomaly = value - _compute_median(scratch, 4)
            if anomaly == anomaly:
                total, count = total + anomaly, count + 1
    return total / count if count else 0.0


@row_kernel
def _find_observed_tick(window: np.ndarray, bounds: tuple[int, int], tick: int) -> int:
    """Return the latest tick up to `tick` that has a value, or one without a value if no recent one has."""
    for lag in range(RECENT_TICK_COUNT):
        if not np.isnan(get_value(window, bounds, tick - lag)):
            return tick - lag
    return tick


@row_kernel
def find_origin(window: np.ndarray, bounds: tuple[int, int], mean_scale: float) -> int:
    """Return the last tick with a value, or the one before if that value is an extreme jump that none has confirmed."""
    origin = _find_observed_tick(window, bounds, bounds[1])
    previous = _find_observed_tick(window, bounds, origin - 1)
    earlier_value = get_value(window, bounds, _find_observed_tick(window, bounds, previous - 1))
    last_value, limit = get_value(window, bounds, origin), MAX_DEVIATION * mean_scale
    is_jump = abs(last_value - get_value(window, bounds, previous)) > limit and abs(last_value - earlier_value) > limit
    return previous if is_jump and limit > 0 else origin


@kernel
def create_scratch() -> np.ndarray:
    return np.empty((VALUE_ROW + 3, PROFILE_WIDTH))


@row_kernel
def write_lag_features(
    window: np.ndarray,
    bounds: tuple[int, int],
    tick: int,
    time: float,
    age: float,
    periods: np.ndarray,
    mean_scale: float,
    scratch: np.ndarray,
    features: np.ndarray,
) -> float:
    """Write the first `LAG_FEATURE_COUNT` of `features` for the forecast of `tick`, and return their scale.

    `bounds` are the oldest tick in `window` and the forecast origin, which has a value. `age` is the time in seconds
    since the stream's first row. `mean_scale`, the series' long-run scale, is used if the recent values are constant.
    If that is 0 too, so is the result.
    """
    last, statistics = get_value(window, bounds, bounds[1]), features[VALUE_COUNT:]
    scale = _compute_scale(window, bounds, periods[0], scratch[0])
    scale = scale if scale > 0 else mean_scale
    if mean_scale > 0:  # reduces the sampling noise
        scale *= np.sqrt(min(max(mean_scale / scale, 1 / MAX_SCALE_SHRINKAGE), MAX_SCALE_SHRINKAGE))
    gain = 1 / scale if scale > EPSILON else 0.0
    _write_levels(window, bounds, last, gain, scratch[0], features)
    for season in range(2):
        _write_season(window, bounds, tick, periods[season], season, last, gain, scratch, features)
    horizon = min(tick - bounds[1], max(RECENT_TICK_COUNT, periods[0], periods[1]))
    statistics[Statistic.LOG_HORIZON] = np.log(horizon)
    statistics[Statistic.INVERSE_HORIZON] = 1 / horizon
    statistics[Statistic.LOG_SCALE] = np.log(scale) if gain else np.nan
    statistics[Statistic.LOG_RELATIVE_SCALE] = np.log(scale / mean_scale) if gain and mean_scale else 0.0
    for k, period in ((Statistic.ANOMALY, float(periods[1])), (Statistic.DATE_ANOMALY, DAYS_PER_YEAR)):
        is_defined = periods[1] == WEEKDAY_YEAR_DAYS or (periods[1] and k == Statistic.ANOMALY)
        statistics[k] = (
            _compute_anomaly(window, bounds, tick, periods[0], period, last, gain, scratch[0]) if is_defined else 0.0
        )
    # The phase in a cycle that has not repeated yet would only let the model memorize the training rows.
    year = DAYS_PER_YEAR * SECONDS_PER_DAY
    phases = (
        tick / periods[0] if statistics[Statistic.FIRST_SEASONAL] else np.nan,
        tick / periods[1] if statistics[Statistic.FIRST_SEASONAL + 3] else np.nan,
        time / year if age > year else np.nan,
        time / SECONDS_PER_MONTH if age > MIN_AGE_MONTHS * SECONDS_PER_MONTH and periods[1] else np.nan,
    )
    offset = FIRST_PHASE
    for cycle in range(len(phases)):
        rotation = power = np.exp(2j * np.pi * (phases[cycle] % 1)) if phases[cycle] == phases[cycle] else 0j
        for _ in range(HARMONIC_COUNTS[cycle]):
            features[offset], features[offset + 1] = power.real, power.imag
            offset, power = offset + 2, power * rotation
    return scale
