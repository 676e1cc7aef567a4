"""Each expert reduces the error on the stream that it is designed for, and the probabilities stay calibrated."""

import numpy as np
import pandas as pd
import pytest

from ocl_recur import PoolClassifier, PoolRegressor

SEEDS, ROW_COUNT = range(3), 3000


def generate_label_runs(rng):
    """Generate runs of five rows per class, with uninformative inputs."""
    return rng.normal(size=(ROW_COUNT, 3)), np.arange(ROW_COUNT) // 5 % 4


def generate_checkerboard(rng):
    X = rng.random((ROW_COUNT, 2))
    return X, (X * 6).astype(int).sum(axis=1) % 2


def generate_single_feature_threshold(rng):
    X = rng.normal(size=(ROW_COUNT, 200))
    return X, (X[:, 7] > 0.3).astype(int)


def generate_rare_words(rng):
    words = rng.integers(600, size=ROW_COUNT)
    return [{"word": f"w{word}"} for word in words], rng.integers(2, size=600)[words]


def generate_direction_labels(rng):
    level = rng.normal(size=ROW_COUNT + 1).cumsum()
    return level[1:, None], (np.diff(level) > 0).astype(int)


def compute_error_rate(generate, seed, experts, delay=None):
    X, y = generate(np.random.default_rng(seed))
    is_error = PoolClassifier(seed, options={"experts": experts}).prequential(X, y, delay).y_pred != y
    return is_error[ROW_COUNT // 2 :].mean()


@pytest.mark.parametrize(
    ("expert", "generate"),
    [
        ("runs", generate_label_runs),
        ("neighbours", generate_checkerboard),
        ("trees", generate_single_feature_threshold),
        ("forest", generate_checkerboard),
        ("linear", generate_rare_words),
        ("trends", generate_direction_labels),
    ],
)
def test_expert_reduces_error_rate_by_a_third(expert, generate):
    error_with, error_without = (
        np.mean([compute_error_rate(generate, seed, experts) for seed in SEEDS]) for experts in ([expert], [])
    )
    assert error_with < error_without * 2 / 3, (error_with, error_without)


@pytest.mark.parametrize("delay", [2, 200])
def test_delayed_labels_train_combiner(delay):
    error_with, error_without = (
        np.mean([compute_error_rate(generate_checkerboard, seed, experts, delay) for seed in SEEDS])
        for experts in (None, [])
    )
    assert error_with < error_without * 2 / 3, (error_with, error_without)


@pytest.mark.parametrize("delay", [0, 200])
@pytest.mark.parametrize("seed", SEEDS)
def test_probabilities_match_class_prior_on_random_labels(seed, delay):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(6000, 10)), (rng.random(6000) < 0.1).astype(int)
    probabilities, y = PoolClassifier(seed).prequential(X, y, delay).probabilities[1].to_numpy()[2000:], y[2000:]
    log_loss, prior_log_loss = (
        -np.log(np.where(y, probability, 1 - probability)).mean() for probability in (probabilities, y.mean())
    )
    assert log_loss < 1.02 * prior_log_loss


def test_probabilities_are_calibrated():
    calibration_errors = []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(6000, 4))
        true_probabilities = 1 / (1 + np.exp(-X[:, 0] * X[:, 1] - X[:, 2]))
        probabilities = (
            PoolClassifier(seed)
            .prequential(X, rng.random(6000) < true_probabilities)
            .probabilities[True]
            .to_numpy()[3000:]
        )
        calibration_errors.append(
            pd.Series(probabilities - true_probabilities[3000:]).groupby(probabilities // 0.2).mean()
        )
    assert pd.concat(calibration_errors, axis=1).mean(axis=1).abs().max() < 0.05


@pytest.mark.parametrize("step", [10, 1e4])
@pytest.mark.parametrize("seed", SEEDS)
def test_target_level_shift_causes_one_event_and_error_recovers(seed, step):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(4000, 4))
    y = X @ [1, 2, -1, 0.5] + rng.normal(0, 0.3, 4000) + step * (np.arange(4000) >= 2000)
    trace = PoolRegressor(seed).prequential(X, y)
    assert [event.kind for event in trace.events if 2000 <= event.row < 3000] == ["evolve"]
    assert abs(trace.y_pred - y)[3000:].mean() < 0.4


def generate_hourly_series(seed, days=50):
    """Generate an hourly series: a daily cycle plus a random walk."""
    rng, hours = np.random.default_rng(seed), np.arange(24 * days)
    cycle = 20 * rng.normal(size=24)[hours % 24]
    return pd.DataFrame({"at": pd.date_range("2024-01-01", periods=len(hours), freq="h")}), (
        cycle + 0.3 * rng.normal(size=len(hours)).cumsum() + rng.normal(size=len(hours))
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_period_detected_without_timestamp_beats_seasonal_naive_forecast(seed):
    _, y = generate_hourly_series(seed, days=100)
    errors = abs(PoolRegressor(seed).prequential(np.ones((len(y), 1)), y).y_pred - y)
    assert errors[1200:].mean() < 0.9 * abs(y[24:] - y[:-24])[1200:].mean()


def test_next_day_forecast_beats_last_value():
    model_errors, naive_errors = [], []
    for seed in SEEDS:
        X, y = generate_hourly_series(seed)
        model = PoolRegressor(seed)
        model.learn_many(X[:-24], y[:-24])
        model_errors.append(abs(model.predict_many(X[-24:]) - y[-24:]).mean())
        naive_errors.append(abs(y[-25] - y[-24:]).mean())
    assert np.mean(model_errors) < np.mean(naive_errors) / 4
