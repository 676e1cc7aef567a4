"""Forecasts of one series and of many, several steps ahead, and their quantiles."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

from ocl_recur import PoolRegressor
from ocl_recur.forecasting import history

SEEDS, HORIZON = range(2), 14
SHOP_SIZES = {"small": 1.0, "medium": 300.0, "large": 1e5}
NOISE_FRACTION = 0.02


def generate_sales(seed, day_count=200):
    """Generate shops of very different sizes, each with its own busy weekday."""
    rng, days = np.random.default_rng(seed), pd.date_range("2023-01-02", periods=day_count)
    table = pd.MultiIndex.from_product([days, SHOP_SIZES], names=["day", "shop"]).to_frame(index=False)
    is_busy = table.day.dt.day_of_week == pd.factorize(table.shop)[0]
    return table, table.shop.map(SHOP_SIZES) * (1 + 0.5 * is_busy + rng.normal(0, NOISE_FRACTION, len(table)))


def compute_relative_errors(X, y, is_known, **arguments):
    """Return each shop's MAE over the last `HORIZON` days, in standard deviations of its noise."""
    model, is_future = PoolRegressor(**arguments), X.day > X.day.max() - pd.Timedelta(days=HORIZON)
    model.learn_many(X[is_known & ~is_future], y[is_known & ~is_future])
    errors = abs(model.predict_many(X[is_future]) - y[is_future]) / X.shop.map(SHOP_SIZES) / NOISE_FRACTION
    return errors.groupby(X.shop).mean()


@pytest.mark.parametrize("seed", SEEDS)
def test_each_series_is_forecast_at_its_own_scale(seed):
    X, y = generate_sales(seed)
    assert compute_relative_errors(X, y, True).max() < 1.5
    assert compute_relative_errors(X, y, True, group_by=[]).max() > 100


@pytest.mark.parametrize("seed", SEEDS)
def test_series_may_start_late_stop_and_have_gaps(seed):
    X, y = generate_sales(seed)
    day_index, is_gap = np.arange(len(X)) // 3, np.random.default_rng(seed).random(len(X)) < 0.15
    is_known = np.select([X.shop == "small", X.shop == "medium"], [day_index > 150, day_index < 140], ~is_gap)
    assert compute_relative_errors(X, y, is_known).max() < 2


def test_outlier_as_the_last_value_is_ignored():
    X, y = generate_sales(0)
    y.iloc[-3 * HORIZON - 3] = 9999.0
    assert compute_relative_errors(X, y, True).max() < 1.5


@pytest.mark.parametrize("frequency", ["MS", "ME"])
def test_season_of_months_comes_from_the_calendar(frequency):
    """Three years are too few to detect a period in the values."""
    months = pd.date_range("2020-01-01", periods=48, freq=frequency)
    y = 100 + 50 * (months.month == 12) + np.random.default_rng(0).normal(0, 1, 48)
    (model := PoolRegressor()).learn_many(pd.DataFrame({"month": months[:36]}), y[:36])
    assert abs(model.predict_many(pd.DataFrame({"month": months[36:]})) - y[36:]).max() < 10


@pytest.mark.parametrize("start", ["2024-03-04", "2024-09-30"])
def test_season_follows_the_local_clock(start):
    times = pd.date_range(start, periods=24 * 30, freq="h", tz="Europe/Berlin")
    y = 20 + 60 * ((times.hour >= 8) & (times.hour < 17)) + np.random.default_rng(0).normal(0, 1, len(times))
    X, split = pd.DataFrame({"at": times}), 24 * 26
    (model := PoolRegressor()).learn_many(X[:split], y[:split])
    assert times[split].utcoffset() != times[-1].utcoffset()
    assert abs(model.predict_many(X[split:]) - y[split:]).max() < 10


def test_forecasts_depend_neither_on_the_calls_nor_on_later_targets():
    X, y = generate_sales(0, day_count=60)
    expected, model = PoolRegressor().prequential(X, y, delay=4).y_pred, PoolRegressor()
    parts = []
    for start in range(0, 120, 40):
        model.predict_quantiles_many(X[start:], [0.5])
        parts.append(model.prequential(X[start : start + 40], y[start : start + 40], delay=4).y_pred)
        model = pickle.loads(pickle.dumps(model))
    np.testing.assert_allclose(np.concatenate(parts), expected[:120], rtol=1e-6)
    changed = copy.deepcopy(model).prequential(X[120:], 2 * y[120:], delay=4).y_pred
    np.testing.assert_allclose(changed[:5], expected[120:125], rtol=1e-6)
    expected, model, row_predictions = PoolRegressor().prequential(X, y).y_pred, PoolRegressor(), []
    for x, target in zip(X.to_dict("records"), y, strict=True):
        row_predictions.append(model.predict_one(x))
        model.learn_one(x, target)
    np.testing.assert_allclose(row_predictions[1:], expected[1:], rtol=1e-6)


def test_intervals_are_calibrated_for_each_series_and_widen_with_the_horizon():
    rng, scales, day_count = np.random.default_rng(0), np.geomspace(0.01, 100, 6), 420
    values = rng.normal(size=(day_count, len(scales))).cumsum(axis=0) * scales
    index = pd.MultiIndex.from_product([pd.date_range("2023-01-01", periods=day_count), list("abcdef")])
    X, y, model = index.to_frame(index=False, name=["day", "series"]), values.ravel(), PoolRegressor()
    learned_count, quantiles = 0, []
    for origin in range(6 * 140, len(X), 6 * HORIZON):
        model.learn_many(X[learned_count:origin], y[learned_count : (learned_count := origin)])
        quantiles.append(model.predict_quantiles_many(X[origin : origin + 6 * HORIZON], [0.1, 0.9]).to_numpy())
    lower, upper = np.reshape(quantiles, (-1, HORIZON, 6, 2)).transpose(3, 0, 1, 2)
    targets = values[140:].reshape(lower.shape)
    is_covered, widths = (lower <= targets) & (targets <= upper), (upper - lower) / scales
    assert 0.72 < is_covered.mean() < 0.88 and is_covered.mean(axis=(0, 1)).min() > 0.6
    np.testing.assert_allclose(widths.mean(axis=(0, 2))[[0, -1]], 2.56 * np.sqrt([1, HORIZON]), rtol=0.3)


@pytest.mark.parametrize(("method", "delay"), [("pool", 0), ("pool", 30), ("finetune", 30), ("staff", 0)])
def test_any_regressor_has_calibrated_quantiles_for_each_entity(method, delay):
    rng, levels = np.random.default_rng(0), np.array([0.05, 0.25, 0.5, 0.9])
    X = pd.DataFrame({"load": rng.normal(size=3000), "machine": rng.choice(["quiet", "noisy"], 3000)})
    y = 5 * X.load + np.where(X.machine == "noisy", 3, 1) * rng.laplace(size=3000)
    model = PoolRegressor(method=method, group_by="machine")
    assert np.isnan(model.predict_quantiles_one({"load": 0, "machine": "quiet"}, levels)).all()
    model.prequential(X[:2000], y[:2000], delay)
    parts = []
    for start in range(2000, 3000, 50):
        parts.append(model.predict_quantiles_many(X[start : start + 50], levels))
        np.testing.assert_allclose(model.predict_quantiles_one(X.iloc[start], levels), parts[-1].iloc[0], atol=1e-4)
        model.prequential(X[start : start + 50], y[start : start + 50], delay)
    quantiles = pd.concat(parts)
    fractions = quantiles.ge(y[2000:], axis=0).groupby(X.machine).mean()
    assert abs(fractions.mean() - levels).max() < 0.05
    widths = (quantiles[0.9] - quantiles[0.05]).groupby(X.machine).mean()
    assert widths["noisy"] > 1.5 * widths["quiet"]


def test_quantiles_of_several_targets_are_ordered_and_not_negative():
    X = np.random.default_rng(0).normal(size=(400, 2))
    (model := PoolRegressor()).learn_many(X, np.c_[np.maximum(X[:, 0], 0), X[:, 1]])
    quantiles = model.predict_quantiles_many(X[:50], [0.01, 0.5, 0.99])
    assert quantiles.shape == (50, 3, 2) and quantiles[..., 0].min() == 0 and (np.diff(quantiles, axis=1) >= 0).all()
    for levels in ([0, 0.5], [10, 90], [], "0.5", [np.nan]):
        with pytest.raises(ValueError, match="quantiles must be numbers between 0 and 1"):
            model.predict_quantiles_many(X, levels)


def test_windows_shrink_as_series_multiply():
    store, series_count = history.SeriesHistory(), 100_000
    entries = np.ones((200 + series_count, history.ENTRY_WIDTH))
    entries[:, history.RowColumn.ROW_INDEX] = entries[:, history.RowColumn.TARGET] = np.arange(len(entries))
    entries[:, history.RowColumn.ENTITY] = np.r_[np.zeros(200), np.arange(series_count)]
    for part in np.array_split(entries, 20):
        store.append_entries(part, np.empty((len(part), 0)), is_stream=True)
    assert store.values.size == history.MAX_TOTAL_TICKS and len(store.rows) == history.MAX_ROWS
    np.testing.assert_array_equal(store.get_longest_series(), np.arange(73, 201))


def test_forecaster_idles_on_independent_rows_and_wakes_for_a_series():
    rng, model = np.random.default_rng(0), PoolRegressor()
    X = rng.normal(size=(4000, 3))
    y = 10 * X[:, 0] * X[:, 1] + np.r_[np.zeros(2000), 200 * rng.normal(size=10)[np.arange(2000) % 10]]
    model.learn_many(X[:2000], y[:2000])
    assert model._method.predictor.history.forecasters[0].is_idle
    assert model.prequential(X[2000:], y[2000:]).error[-500:].mean() < 20
