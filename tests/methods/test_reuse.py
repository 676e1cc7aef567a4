"""Tests of model reuse: every pool is compared with `restart`, on the same streams, by the mean over the same seeds."""

import inspect
from functools import cache

import numpy as np
import pytest

from ocl_recur import PoolRegressor, metrics
from ocl_recur.methods import METHODS, find
from ocl_recur.methods.parts.pool import PoolMethod

DEFAULT_SEEDS = "0:4"  # read by the `average_over_seeds` fixture
VISIT_ROWS = 384
POOL_METHODS = [name for name in METHODS if issubclass(find(name), PoolMethod) and name != "restart"]
# These recognize the returns, but gain less than 3 points of accuracy over 12 seeds. The manual lists them too.
METHODS_WITHOUT_CLEAR_GAIN = "pmrcd graphpool cpf redlla sun ccp uclust prochange sdr ternary-masks"


@pytest.fixture(scope="module")
def get_stream_and_baseline(make_stream, run_method):
    """Return a function from a seed to a stream whose concepts are slow to learn, and the run of `restart` on it."""

    @cache
    def run_baseline(seed):
        stream = make_stream([0, 1] * 3, visit_rows=VISIT_ROWS, class_count=16, feature_count=16, std=0.9, seed=seed)
        return stream, run_method("restart", stream)

    return run_baseline


def compute_recurrence_accuracy(run):
    """Return the accuracy on all rows of the visits after each concept's first."""
    return run.is_correct[2 * VISIT_ROWS :].mean()


def test_restart_creates_new_model_at_every_drift(get_stream_and_baseline, average_over_seeds):
    def count_restarts(seed):
        _, baseline = get_stream_and_baseline(seed)
        assert len(baseline.model.concepts) == 1 and not baseline.get_events("devolve")
        return len(baseline.get_events("evolve"))

    assert 4 < average_over_seeds(count_restarts) < 6


@pytest.mark.parametrize("method", POOL_METHODS)
def test_pool_gains_over_restart_on_recurring_concepts(method, get_stream_and_baseline, run_method, average_over_seeds):
    options = {"scout": False} if "scout" in inspect.signature(find(method)).parameters else {}

    def measure_gains(seed):
        stream, baseline = get_stream_and_baseline(seed)
        run = run_method(method, stream, **options)
        accuracy_gain = compute_recurrence_accuracy(run) - compute_recurrence_accuracy(baseline)
        return accuracy_gain, run.context_f1 - baseline.context_f1

    accuracy_gain, context_f1_gain = average_over_seeds(measure_gains)
    if method != "odin":  # by design, it treats a return as a new task
        assert context_f1_gain > 0.08
    if method not in METHODS_WITHOUT_CLEAR_GAIN.split():
        assert accuracy_gain > 0.02


@pytest.mark.parametrize("method", ["cpf", "blpa", "pmrcd"])
def test_pool_recognizes_recurring_concepts_in_regression(method, average_over_seeds):
    def measure_context_f1(seed):
        X, concept = np.random.default_rng(seed).normal(size=(1600, 4)), np.arange(1600) // 400 % 2
        y = 500 + 20 * np.where(concept, X[:, 0] - X[:, 1], X[:, 2])
        return metrics.context_f1(concept, PoolRegressor(seed, method=method).prequential(X, y).concept)

    assert average_over_seeds(measure_context_f1) > 0.75  # a single concept, or one per visit, scores 0.67


def test_auxiliary_model_adapts_to_undetected_drift(make_stream, run_method, average_over_seeds):
    def measure_gain(seed):
        stream = make_stream([0, 1], visit_rows=500, has_input_drift=False, seed=seed)
        return (
            run_method("uclust", stream).second_half_accuracy
            - run_method("uclust", stream, scout=False).second_half_accuracy
        )

    assert average_over_seeds(measure_gain) > 0.15


def test_pool_forecasts_periodic_recurrence(make_stream, run_method, average_over_seeds):
    def measure_forecast(seed):
        run = run_method(
            "pccf",
            make_stream([0, 1, 2] * 2 + [0], visit_rows=[300] * 6 + [100], has_input_drift=False, seed=seed),
            scout=False,
        )
        return run.model.forecast().concept == run.predicted_concepts[1499], run.model.forecast().rows

    forecast_accuracy, forecast_rows = average_over_seeds(measure_forecast)
    assert forecast_accuracy > 0.5 and 150 < forecast_rows < 250
