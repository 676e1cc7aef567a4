"""95% confidence intervals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ocl_recur.metrics.encoding import divide_or_nan

CONFIDENCE_LEVEL = 0.95
NORMAL_CRITICAL_VALUE = 1.959963984540054  # two-sided, at CONFIDENCE_LEVEL
# A series of n rows is cut into n^(1/3) batches, within this range. Few, long batches cover long bursts of errors, and
# more than the maximum would narrow the t interval by under 7%.
BATCH_COUNT_RANGE = (4, 20)


class Estimate(NamedTuple):
    """Point estimates `value`, and the bounds `low` and `high` of their 95% intervals. NaN where undefined."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def take(self, indices: np.ndarray) -> "Estimate":
        """Return the estimates at `indices`. The index -1 gives NaN."""
        return Estimate(*(np.append(array, np.nan)[indices] for array in self))

    def subtract(self, other: "Estimate") -> "Estimate":
        """Return the difference from the independent estimate `other`, with Newcombe's interval."""
        value = self.value - other.value
        lower_margin = np.hypot(self.value - self.low, other.high - other.value)
        upper_margin = np.hypot(self.high - self.value, other.value - other.low)
        return Estimate(value, value - lower_margin, value + upper_margin)


def wilson(hits: ArrayLike, rows: ArrayLike) -> Estimate:
    """Return the proportion `hits / rows` with its Wilson score interval.

    The interval lies within [0, 1], and has a positive width also at a proportion of 0 or 1.

    Parameters
    ----------
    hits
        The number of correct predictions: a scalar or an array.
    rows
        The number of predictions.

    Examples
    --------
    >>> np.round(wilson(7, 10), 3).tolist()
    [0.7, 0.397, 0.892]
    """
    row_counts = np.asarray(rows)
    proportion, shrinkage = divide_or_nan(hits, row_counts), divide_or_nan(NORMAL_CRITICAL_VALUE**2, row_counts)
    centre = proportion + shrinkage / 2
    half_width = np.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4)
    low, high = (centre - half_width) / (1 + shrinkage), (centre + half_width) / (1 + shrinkage)
    return Estimate(proportion, np.clip(low, 0, proportion), np.clip(high, proportion, 1))


def compute_segment_sums(values: np.ndarray, start_indices: np.ndarray, end_indices: np.ndarray) -> np.ndarray:
    """Return the sum of `values[start:end]` for each pair of indices."""
    if not len(start_indices):
        return np.zeros(0)
    sums = np.add.reduceat(
        np.append(values, np.zeros(1, values.dtype)), np.column_stack([start_indices, end_indices]).ravel(), dtype=float
    )
    return np.where(end_indices > start_indices, sums[::2], 0)


def estimate_segment_means(
    values: np.ndarray, start_indices: np.ndarray, end_indices: np.ndarray, is_binary: bool
) -> Estimate:
    """Return the mean of each `values[start:end]`, with an interval that allows for autocorrelation.

    The interval is Wilson's if `is_binary`, and otherwise normal. Its row count is reduced to the effective one, at
    which the normal interval is as wide as the t interval of the segment's batch means.
    """
    sums, row_counts = compute_segment_sums(values, start_indices, end_indices), end_indices - start_indices
    means = divide_or_nan(sums, row_counts)
    squared_sums = sums if is_binary else compute_segment_sums(values**2, start_indices, end_indices)
    variances = np.maximum(divide_or_nan(squared_sums - sums * means, row_counts - 1), 0)
    squared_margins = _compute_squared_batch_margins(values, start_indices, row_counts, means)
    effective_counts = np.fmin(row_counts, divide_or_nan(NORMAL_CRITICAL_VALUE**2 * variances, squared_margins))
    if is_binary:
        _, low, high = wilson(means * effective_counts, effective_counts)
        return Estimate(means, np.minimum(low, means), np.maximum(high, means))
    margins = NORMAL_CRITICAL_VALUE * np.sqrt(
        divide_or_nan(variances, np.where(variances > 0, effective_counts, row_counts))
    )
    return Estimate(means, means - margins, means + margins)


def _compute_squared_batch_margins(
    values: np.ndarray, start_indices: np.ndarray, row_counts: np.ndarray, means: np.ndarray
) -> np.ndarray:
    """Return the squared half-width of each segment's t interval over its batch means. NaN for a short segment."""
    squared_margins = np.full(len(row_counts), np.nan)
    batch_counts = np.clip(np.cbrt(row_counts).round(), *BATCH_COUNT_RANGE).astype(int)
    for batch_count in np.unique(batch_counts).tolist():
        segments = np.flatnonzero((batch_counts == batch_count) & (row_counts >= 2 * batch_count))
        bounds = start_indices[segments, None] + row_counts[segments, None] * np.arange(batch_count + 1) // batch_count
        batch_sums = compute_segment_sums(values, bounds[:, :-1].ravel(), bounds[:, 1:].ravel())
        residuals = batch_sums.reshape(-1, batch_count) - np.diff(bounds) * means[segments, None]
        variances = np.square(residuals / row_counts[segments, None]).sum(axis=1) * batch_count / (batch_count - 1)
        squared_margins[segments] = _compute_t_critical_value(batch_count - 1) ** 2 * variances
    return squared_margins


def _compute_t_critical_value(degrees_of_freedom: int) -> float:
    from scipy.special import stdtrit  # slow to import, and only intervals need SciPy

    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2))


def series_interval(values: ArrayLike) -> tuple[float, float, float]:
    """Return the mean of a series and the bounds of an interval that allows for bursts of errors, ignoring NaN.

    Parameters
    ----------
    values
        One value per row in stream order, such as the result of `hits` or of `distances`.

    Examples
    --------
    >>> np.round(series_interval([1, 0] * 500), 2).tolist()
    [0.5, 0.47, 0.53]
    >>> np.round(series_interval(([1] * 100 + [0] * 100) * 5), 2).tolist()
    [0.5, 0.2, 0.8]
    """
    series = np.asarray(values)
    series = series if series.dtype.kind == "f" else series.astype(float)
    series = series[~np.isnan(series)]
    is_binary = bool(((series == 0) | (series == 1)).all())
    mean, low, high = np.ravel(estimate_segment_means(series, np.array([0]), np.array([len(series)]), is_binary))
    return float(mean), float(low), float(high)


def mean_interval(values: ArrayLike) -> tuple[float, float, float]:
    """Return the mean of `values` and the bounds of its Student's t interval, ignoring NaN.

    With fewer than two values, the bounds are NaN.

    Parameters
    ----------
    values
        Independent observations, such as one score per seed, fold or recurrence.

    Examples
    --------
    >>> np.round(mean_interval([1, 2, 3, np.nan]), 3).tolist()
    [2.0, -0.484, 4.484]
    """
    sample = np.asarray(values, float)
    sample = sample[~np.isnan(sample)]
    if len(sample) < 2:
        return float(sample[0]) if len(sample) else np.nan, np.nan, np.nan
    critical_value = _compute_t_critical_value(len(sample) - 1)
    mean, half_width = float(sample.mean()), float(critical_value * sample.std(ddof=1) / np.sqrt(len(sample)))
    return mean, mean - half_width, mean + half_width
