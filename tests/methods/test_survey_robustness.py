"""Robustness tests for every method of the survey. The estimator tests cover the common interface."""

import inspect
import pickle

import numpy as np
import pytest
from river.naive_bayes import GaussianNB

from ocl_recur import PoolClassifier, PoolRegressor, load
from ocl_recur.methods import METHODS, find

FAMILIES = (".restart", ".explicit", ".meta_learning", ".clustering", ".drift_prediction", ".meta_features")
SURVEY_METHODS = [name for name, (import_path, _) in METHODS.items() if import_path.startswith(FAMILIES)]
CLASSIFICATION_ONLY_METHODS = ["redlla", "sun", "escr", "cdmse"]  # their clusters need class labels
pytestmark = [pytest.mark.parametrize("method", SURVEY_METHODS), pytest.mark.filterwarnings("error::RuntimeWarning")]


def test_missing_values_extreme_scales_and_new_features_and_classes(method, make_stream, run_method):
    stream = make_stream([0, 1, 0], visit_rows=500, class_count=5, feature_count=40, std=1)
    X, y, *_ = stream
    X *= np.logspace(-9, 9, 40)
    X[:, 3], X[:, 4], X[100, 5] = 7, X[:, 4] + 1e9, 1e300
    X[np.random.default_rng(0).random(X.shape) < 0.1] = np.nan
    X[:5], X[:300, 20:], X[:700, 36:] = np.nan, np.nan, np.nan
    y[:620] = np.minimum(y[:620], 2)
    run = run_method(method, stream)
    assert run.is_correct[-200:].mean() > 0.7
    np.testing.assert_allclose(run.model.predict_proba_many(X[::50]).sum(axis=1), 1)


def test_delayed_and_missing_labels_are_invariant_to_chunking_and_saving(method, make_stream, tmp_path):
    X, y, *_ = make_stream([0, 1, 0], visit_rows=400)
    rng = np.random.default_rng(0)
    partial_y, delay = np.where(rng.random(len(y)) < 0.7, y, None), rng.integers(60, size=len(y))
    partial_y[:150] = None
    expected = PoolClassifier(method=method).prequential(X, partial_y, delay=delay)
    model, traces = PoolClassifier(method=method), []
    for indices in np.array_split(np.arange(len(y)), 7):
        traces.append(model.prequential(X[indices], partial_y[indices], delay=delay[indices]))
        model.save(tmp_path / "model")
        model = load(tmp_path / "model")
    assert [prediction for trace in traces for prediction in trace.y_pred] == list(expected.y_pred)
    assert np.concatenate([trace.concept for trace in traces]).tolist() == expected.concept.tolist()
    assert (expected.y_pred[-100:] == y[-100:]).mean() > 0.6


def test_wide_rows(method, make_stream, run_method):
    assert run_method(method, make_stream([0], visit_rows=320, feature_count=784, std=2)).is_correct[-100:].mean() > 0.8


def test_all_missing_and_constant_features(method):
    model = PoolClassifier(method=method)
    assert model.prequential(np.full((300, 1), np.nan), ["a"] * 300).y_pred[-1] == "a"
    assert model.prequential(np.ones((600, 1)), ["b"] * 600).y_pred[-1] == "b"


def test_memory_is_bounded_with_unlimited_new_concepts(method, make_stream):
    X, y, *_ = make_stream(range(16), visit_rows=300)
    options = {"members": 2} if "members" in inspect.signature(find(method)).parameters else {}
    model, sizes = PoolClassifier(method=method, memory=50, max_concepts=2, options=options), []
    for indices in np.array_split(np.arange(len(y)), 8):
        model.learn_many(X[indices], y[indices])
        sizes.append(len(pickle.dumps(model)))
    assert len(model.concepts) <= 2 and {"evict", "merge"} & {event.kind for event in model.events}
    assert max(sizes[4:]) < 1.25 * max(sizes[:4])


def test_max_concepts_of_one(method, make_stream, run_method):
    run = run_method(method, make_stream([0, 1, 0], visit_rows=400), arguments={"max_concepts": 1})
    assert len(run.model.concepts) <= 1 and run.is_correct[-100:].mean() > 0.7


def test_regression_with_extreme_targets_resumes_from_checkpoint(method, tmp_path):
    if method in CLASSIFICATION_ONLY_METHODS:
        with pytest.raises(ValueError, match="classification only"):
            PoolRegressor(method=method)
        return
    X = np.random.default_rng(0).normal(size=(1100, 3))
    y = 1e9 + 1e6 * np.where(np.arange(len(X))[:, None] // 350 == 1, -X[:, :2], X[:, :2])
    y[:3], y[200] = np.nan, 1e30
    model = PoolRegressor(method=method)
    model.learn_many(X[:400], y[:400])
    model.save(tmp_path / "model")
    trace, resumed_trace = (estimator.prequential(X[400:], y[400:]) for estimator in (model, load(tmp_path / "model")))
    np.testing.assert_array_equal(trace.y_pred, resumed_trace.y_pred)
    assert trace.error[-100:].mean() < 0.7e6  # predicting the mean has an error of 1.25e6
    assert all(concept.accuracy is None for concept in model.concepts)


def test_river_model_as_learner(method, make_stream, run_method):
    run = run_method(
        method,
        make_stream([0, 1], visit_rows=[200, 300], class_count=2, feature_count=4),
        arguments={"learner": GaussianNB()},
    )
    assert run.is_correct[100:200].mean() > 0.8 and run.is_correct[-50:].mean() > 0.6


def test_module_on_images(method, make_stream):
    import torch

    X, y, *_ = make_stream([0, 1], visit_rows=240, feature_count=48, std=1)
    model = PoolClassifier(
        method=method, module=lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 4))
    )
    assert (model.prequential(X.reshape(-1, 3, 4, 4), y).y_pred == y)[140:240].mean() > 0.6
