import numpy as np
import pytest
from pytest import approx
from scipy import stats

from ocl_recur import metrics


@pytest.mark.parametrize("size", [2, 3, 10, 500, 200_000])
def test_intervals_match_scipy(size):
    values = np.random.default_rng(size).normal(size=size)
    mean, low, high = metrics.mean_interval(values)
    assert (high - low) / 2 == approx(stats.t.ppf(0.975, size - 1) * stats.sem(values), rel=1e-4)
    assert mean == approx(values.mean())
    for hits in (0, size // 2, size):
        expected = stats.binomtest(hits, size).proportion_ci(method="wilson")
        assert metrics.wilson(hits, size)[1:] == approx(tuple(expected))


def sample_bursty_errors(rng, series_count, row_count, burst_rows, error_rate=0.2):
    """Return stationary Markov chains of errors, whose bursts have a mean length of `burst_rows`."""
    errors = np.empty((row_count, series_count), bool)
    errors[0] = rng.random(series_count) < error_rate
    for row in range(1, row_count):
        probabilities = np.where(errors[row - 1], 1 - 1 / burst_rows, error_rate / (1 - error_rate) / burst_rows)
        errors[row] = rng.random(series_count) < probabilities
    return errors.T


@pytest.mark.parametrize(("row_count", "burst_rows"), [(4000, 1.25), (4000, 20), (1000, 10), (100, 3)])
@pytest.mark.parametrize("regression", [False, True])
def test_intervals_cover_true_mean_when_errors_come_in_bursts(row_count, burst_rows, regression):
    rng = np.random.default_rng(0)
    errors = sample_bursty_errors(rng, 500, row_count, burst_rows)
    values = errors + rng.uniform(-0.1, 0.1, errors.shape) if regression else errors
    score = metrics.recurrences(np.repeat(np.arange(500), row_count), values.ravel(), regression=regression).score
    assert 0.92 < np.mean((score.low <= 0.2) & (score.high >= 0.2)) < 0.99
    assert metrics.series_interval(values[0]) == approx([bounds[0] for bounds in score])
    independent = metrics.wilson(errors.sum(axis=1), row_count)
    assert burst_rows < 2 or np.mean((independent.low <= 0.2) & (independent.high >= 0.2)) < 0.75


@pytest.mark.parametrize("values", [[], [1], [1] * 50, [0] * 50, [2.5] * 50, [0.1] * 500, [1, 0, np.nan]])
def test_series_interval_handles_short_and_constant_series(values):
    mean, low, high = metrics.series_interval(values)
    assert low <= mean <= high < np.inf if values else np.isnan([mean, low, high]).all()
