import numpy as np
from pytest import approx

from ocl_recur import metrics


def test_cross_correlation_matches_equation_5_with_negative_lag_for_leading_measure():
    rng = np.random.default_rng(0)
    measure = rng.random(400)
    shift = np.roll(measure, 3) + rng.random(400)
    result = metrics.cross_correlation(measure, shift, max_lag=10)
    assert result.raw == approx(np.correlate(measure, shift, "full")[399 - 10 : 399 + 11])
    assert result.normalised[10] == approx(np.corrcoef(measure, shift)[0, 1])
    peak = result.normalised.argmax()
    assert result.lags[peak] == -3 and result.normalised[peak] > 4 * result.high[peak]


def test_cross_correlation_of_independent_autocorrelated_series_is_within_null_interval():
    rng = np.random.default_rng(0)
    is_outside_interval = []
    for _ in range(30):
        a, b = (np.convolve(rng.random(2000), np.ones(10), "valid") for _ in range(2))
        result = metrics.cross_correlation(a, b, max_lag=0, permutations=100)
        assert result.raw[0] > 0
        is_outside_interval.append(not result.low[0] < result.normalised[0] < result.high[0])
    assert np.mean(is_outside_interval) <= 0.2
    assert np.isnan(metrics.cross_correlation([0.1] * 7, range(7)).normalised).all()
