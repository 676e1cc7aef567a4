import numpy as np
import pytest
from scipy.signal import lfilter

from ocl_recur import metrics

HOURS = np.arange(5000)
DAILY_CYCLE = np.sin(2 * np.pi * HOURS / 24)


@pytest.mark.parametrize("seed", range(5))
def test_period_is_found_despite_noise_trends_and_gaps_but_not_in_aperiodic_series(seed):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=len(HOURS))
    assert metrics.season_of(DAILY_CYCLE + 0.5 * noise) == 24
    assert metrics.season_of(1e9 + DAILY_CYCLE + 0.1 * noise.cumsum() + 0.02 * HOURS) == 24
    assert metrics.season_of(np.where(rng.random(len(HOURS)) < 0.2, np.nan, DAILY_CYCLE + 0.2 * noise)) == 24
    assert metrics.season_of(DAILY_CYCLE * (HOURS // 24 % 7 < 5) + 0.1 * noise) == 168
    for series in (noise, noise.cumsum(), lfilter([1], [1, -0.95], noise), rng.standard_t(2, len(HOURS))):
        assert metrics.season_of(series) is None


@pytest.mark.parametrize("series", [[], [1.0], [np.nan] * 50, [3.0] * 50, [0.0] * 499 + [1.0]])
def test_degenerate_series_has_no_period(series):
    assert metrics.season_of(series) is None


@pytest.mark.parametrize("delay", [0, 4, 5, 12, np.arange(80) * 7 % 13])
def test_seasonal_forecast_uses_only_arrived_targets(delay):
    y = np.where(np.arange(80) % 9 == 4, np.nan, np.arange(80.0))
    arrival_rows, last_targets = np.arange(80) + delay, metrics.last_target(y, delay)
    expected = [
        max((y[s] for s in range(t % 5, t, 5) if arrival_rows[s] < t and np.isfinite(y[s])), default=last_targets[t])
        for t in range(80)
    ]
    np.testing.assert_array_equal(metrics.seasonal_naive(y, 5, delay), expected)
