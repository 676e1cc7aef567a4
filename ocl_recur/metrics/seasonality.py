"""Estimation of a series' seasonal period, and the seasonal naive forecast."""

import numpy as np
from numpy.typing import ArrayLike

from ocl_recur.core.validation import check_integer
from ocl_recur.metrics.encoding import divide_or_nan
from ocl_recur.metrics.naive import last_target

MAX_SEARCH_ROWS = 1 << 17  # only the first rows are searched: about 13 weeks at one row per minute
MIN_PERIOD_COUNT = 4  # periods that the searched rows must contain; fewer repetitions may be chance
# Spurious seasonality reaches about NOISE_THRESHOLD_SCALE / √rows under white noise, and DRIFT_THRESHOLD_SCALE /
# √periods under slow drift. The threshold on the strength is the larger of the two, clipped to this range.
SEASONALITY_THRESHOLD_RANGE = (0.05, 0.6)
NOISE_THRESHOLD_SCALE = 6
DRIFT_THRESHOLD_SCALE = 1.5
CLIP_PERCENTILE = 1  # clipped at each end; otherwise two outliers would define a period
MAX_CANDIDATE_LAGS = 30  # periods, and multiples of them, whose forecast errors are compared
TIME_STEP_TOLERANCE = 0.15  # fraction of a step; covers unequal months and daylight saving time
MAX_TIME_STEPS_PER_ROW = 4  # a series with more time steps per row is too sparse to fill


def season_of(y: ArrayLike) -> int | None:
    """Return the seasonal period of a series in rows, or None if the series is not seasonal.

    Parameters
    ----------
    y
        The series. For vector targets, the first component is used.

    Examples
    --------
    >>> season_of(np.tile([3, 1, 4, 1, 5, 9, 2], 30)), season_of(np.arange(200))
    (7, None)
    """
    series = np.asarray(y, float)[:MAX_SEARCH_ROWS]
    series = series if series.ndim == 1 else series[:, 0]
    observed_indices = np.flatnonzero(np.isfinite(series))
    observed_values, observed_count = series[observed_indices], len(observed_indices)
    if observed_count < 2 * MIN_PERIOD_COUNT or not np.ptp(observed_values):
        return None
    series = np.interp(np.arange(len(series)), observed_indices, observed_values / abs(observed_values).max())
    clipped = series.clip(*np.percentile(series, [CLIP_PERCENTILE, 100 - CLIP_PERCENTILE]))
    variogram = _compute_mean_squared_differences(clipped - clipped.mean())
    lags = np.arange(2, len(series) // MIN_PERIOD_COUNT + 1)
    # The strength of a lag is the variogram's relative dip below its values half a period to each side, so that a
    # trend cancels out. A true period also has a dip at twice its lag, unlike a chance dip.
    strength, second_period_strength = (
        1 - divide_or_nan(2 * variogram[centres], variogram[centres - lags // 2] + variogram[centres + lags // 2])
        for centres in (lags, 2 * lags)
    )
    thresholds = np.clip(
        np.maximum(NOISE_THRESHOLD_SCALE, DRIFT_THRESHOLD_SCALE * lags**0.5) / observed_count**0.5,
        *SEASONALITY_THRESHOLD_RANGE,
    )
    is_peak = ~((strength < np.append(-np.inf, strength[:-1])) | (strength < np.append(strength[1:], -np.inf)))
    lags = lags[is_peak & (strength > thresholds) & (second_period_strength > thresholds)]
    if not len(lags):
        return None
    lags = np.union1d(lags[:MAX_CANDIDATE_LAGS], lags[np.argsort(variogram[lags])[:MAX_CANDIDATE_LAGS]])
    observed_mask = np.isin(np.arange(len(series)), observed_indices)
    errors = np.array([_compute_lag_error(lag, series, observed_mask) for lag in lags.tolist()])
    # Every multiple of a period is a period too, so search near the shortest lag whose error ties with the minimum.
    relative_tolerance = NOISE_THRESHOLD_SCALE / 2 / observed_count**0.5
    max_tied_error = errors.min() * (1 + relative_tolerance) + np.finfo(np.float32).eps * series.std()
    shortest_tied_lag = lags[errors <= max_tied_error][0]
    return int(lags[np.argmin(errors[lags < 1.5 * shortest_tied_lag])])


def _compute_lag_error(lag: int, series: np.ndarray, observed_mask: np.ndarray) -> float:
    """Return the mean absolute difference between values `lag` rows apart.

    Only pairs of observed values count, if there are any: interpolated values would favour some multiple by chance.
    """
    is_observed_pair = observed_mask[lag:] & observed_mask[:-lag]
    return float(abs(series[lag:] - series[:-lag]).mean(where=is_observed_pair | ~is_observed_pair.any()))


def _compute_mean_squared_differences(series: np.ndarray) -> np.ndarray:
    """Return the variogram: for each lag, the mean of `(series[t + lag] − series[t])²`. It is computed by FFT."""
    row_count, prefix_squares = len(series), np.cumsum(series**2)
    lagged_products = np.fft.irfft(abs(np.fft.rfft(series, 2 * row_count)) ** 2)[:row_count]
    suffix_squares = prefix_squares[-1] - np.append(0, prefix_squares[:-1])
    return np.maximum(prefix_squares[::-1] + suffix_squares - 2 * lagged_products, 0) / np.arange(row_count, 0, -1)


def seasonal_naive(y: ArrayLike, season: int, delay: ArrayLike = 0) -> np.ndarray:
    """Predict the latest arrived target at the same phase of the season, or `last_target` if there is none.

    Parameters
    ----------
    y
        The regression targets: a scalar or a vector per row. NaN marks an unlabelled row.
    season
        The seasonal period in rows, as returned by `season_of`.
    delay
        The label delay in rows: a single integer, or one per row.

    Examples
    --------
    >>> seasonal_naive([1, 5, 2, 6, 3, 7], season=2, delay=2).tolist()
    [nan, nan, nan, 1.0, 1.0, 5.0]
    """
    check_integer("season", season, 1, None)
    targets = np.asarray(y, float)
    forecast, delays = last_target(targets, delay), np.broadcast_to(delay, len(targets))
    for phase in range(min(season, len(targets))):
        phase_forecast = last_target(targets[phase::season], delays[phase::season] // season)
        np.copyto(forecast[phase::season], phase_forecast, where=~np.isnan(phase_forecast))
    return forecast


def insert_missing_time_steps(
    y: np.ndarray, delay: ArrayLike, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Resample `y` onto a regular time grid, with NaN at each time step that has no row.

    Return the resampled targets and their label delays in steps, or None unless `times` has a regular step with gaps.

    >>> series, delays = insert_missing_time_steps(np.array([5.0, 6, 7, 8]), 1, np.array([10, 20, 40, 50]))
    >>> series.tolist(), delays.tolist()
    ([5.0, 6.0, nan, 7.0, 8.0], [1, 2, 0, 1, 0])
    """
    intervals = np.diff(times)
    if not len(intervals) or not (intervals > 0).all():
        return None
    step_counts = intervals / np.quantile(intervals, 0.5, method="lower")
    rounded_step_counts = step_counts.round().clip(1)
    has_fillable_gaps = len(intervals) < rounded_step_counts.sum() <= MAX_TIME_STEPS_PER_ROW * len(intervals)
    if not has_fillable_gaps or (abs(step_counts - rounded_step_counts) > TIME_STEP_TOLERANCE).any():
        return None
    grid_indices = np.append(0, rounded_step_counts.cumsum()).astype(np.int64)
    grid_size = grid_indices[-1] + 1
    series, delays = np.full((grid_size, *y.shape[1:]), np.nan), np.zeros(grid_size, np.int64)
    series[grid_indices] = y
    delays[grid_indices] = grid_indices.take(np.arange(len(y)) + np.asarray(delay), mode="clip") - grid_indices
    return series, delays


def concatenate_series(y: np.ndarray, delay: ArrayLike, entities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return interleaved targets one entity after another, and each label delay in rows of its own entity.

    >>> series, delays = concatenate_series(np.array([1.0, 10, 2, 20, 3, 30]), 3, np.array([0, 1, 0, 1, 0, 1]))
    >>> series.tolist(), delays.tolist()
    ([1.0, 2.0, 3.0, 10.0, 20.0, 30.0], [1, 1, 0, 1, 1, 0])
    """
    order, row_count = np.argsort(entities, kind="stable"), len(y)
    offsets = entities[order].astype(np.int64) * row_count
    arrival_rows = np.minimum(order + np.broadcast_to(delay, row_count)[order], row_count - 1)
    return y[order], np.searchsorted(offsets + order, offsets + arrival_rows, "right") - 1 - np.arange(row_count)
