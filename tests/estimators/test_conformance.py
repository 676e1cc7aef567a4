"""Conformance tests that every registered method must pass through the estimator API."""

import copy
import pickle
import random

import numpy as np
import pytest

from ocl_recur import PoolClassifier, PoolRegressor, load
from ocl_recur.methods import METHODS, find

pytestmark = pytest.mark.parametrize("method", [name for name in METHODS if not find(name).shuffles_rows])
SPLIT_ROW = 523  # inside a block, after the first change


def supports_classification(method):
    return getattr(find(method), "supports_classification", True)


def create_model(method):
    """Return an untrained estimator. A regression-only method uses the class labels as its targets."""
    options = {"oracle": {"concepts": np.arange(900) // 300 % 2}, "gdumb": {"epochs": 2}}.get(method)
    return (PoolClassifier if supports_classification(method) else PoolRegressor)(method=method, options=options)


def as_expected(values):
    """Return `values` for comparison with `==`: exact for labels, and within rounding error for regression targets."""
    return pytest.approx(values.tolist(), abs=1e-9, nan_ok=True) if values.dtype == float else values.tolist()


@pytest.fixture(scope="module")
def stream(make_recurring_stream):
    return make_recurring_stream(visit_count=3, visit_length=300)[:2]


@pytest.fixture(scope="module")
def get_reference_run(stream):
    """Return a cached function that maps a method to its model and trace after one call on the entire stream."""
    runs = {}

    def get_run(method):
        if method not in runs:
            model = create_model(method)
            runs[method] = model, model.prequential(*stream)
        return runs[method]

    return get_run


def assert_matches_reference(trace, reference_trace, start):
    """Assert that `trace` equals the rows of `reference_trace` from index `start`."""
    rows = slice(start, start + len(trace))
    assert trace.y_pred.tolist() == as_expected(reference_trace.y_pred[rows])
    assert trace.concept.tolist() == reference_trace.concept[rows].tolist()
    np.testing.assert_allclose(trace.error, reference_trace.error[rows], atol=1e-5)


def test_later_rows_and_labels_do_not_leak(method, stream, get_reference_run):
    X, y = (part[: SPLIT_ROW + 50].copy() for part in stream)
    X[SPLIT_ROW + 1 :], y[SPLIT_ROW], y[SPLIT_ROW + 1 :] = (
        3 * X[SPLIT_ROW + 1 :] + 5,
        1 - y[SPLIT_ROW],
        y[SPLIT_ROW + 1 :] + 2,
    )
    trace, (_, reference_trace) = create_model(method).prequential(X, y), get_reference_run(method)
    assert trace.y_pred[0] is None if supports_classification(method) else np.isnan(trace.y_pred[0])
    assert trace.y_pred[: SPLIT_ROW + 1].tolist() == as_expected(reference_trace.y_pred[: SPLIT_ROW + 1])
    assert trace.concept[: SPLIT_ROW + 1].tolist() == reference_trace.concept[: SPLIT_ROW + 1].tolist()
    np.testing.assert_allclose(trace.error[:SPLIT_ROW], reference_trace.error[:SPLIT_ROW], atol=1e-5)


def test_run_is_reproducible_and_preserves_global_rng_state(method, stream, get_reference_run, serialize_model):
    first, _ = get_reference_run(method)
    random.random(), np.random.random()  # noqa: NPY002
    before = pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002
    second = create_model(method)
    second.prequential(*stream)
    assert serialize_model(second) == serialize_model(first)
    assert pickle.dumps((random.getstate(), np.random.get_state())) == before  # noqa: NPY002


def test_results_are_independent_of_batch_boundaries(method, stream, get_reference_run, assert_same_model):
    (X, y), (model, trace), chunked = stream, get_reference_run(method), create_model(method)
    for start in range(0, 370, 37):
        assert_matches_reference(chunked.prequential(X[start : start + 37], y[start : start + 37]), trace, start)
    for row in range(370, 420):
        assert ([chunked.predict_one(dict(enumerate(X[row])))], chunked.concept) == (
            as_expected(trace.y_pred[[row]]),
            trace.concept[row],
        )
        chunked.learn_one(dict(enumerate(X[row])), y[row])
    chunked.learn_many(X[420:], y[420:])
    assert_same_model(chunked, model, X[::20])


def test_loaded_or_copied_model_resumes_exactly(method, stream, get_reference_run, tmp_path, assert_same_model):
    (X, y), (model, trace), paused = stream, get_reference_run(method), create_model(method)
    paused.learn_many(X[:SPLIT_ROW], y[:SPLIT_ROW])
    paused.save(tmp_path / "model")
    resumed = copy.deepcopy(pickle.loads(pickle.dumps(load(tmp_path / "model"))))
    assert_matches_reference(resumed.prequential(X[SPLIT_ROW:], y[SPLIT_ROW:]), trace, SPLIT_ROW)
    assert_same_model(resumed, model, X[::20])


def test_prediction_does_not_change_state(method, stream, get_reference_run, serialize_model):
    (model, _), X = get_reference_run(method), stream[0][::50]
    before = serialize_model(model)
    if supports_classification(method):
        batch_predictions = model.predict_proba_many(X)
        row_predictions = [
            [probabilities[label] for label in batch_predictions] for probabilities in map(model.predict_proba_one, X)
        ]
    else:
        batch_predictions, row_predictions = model.predict_many(X), [model.predict_one(x) for x in X]
    model.identify(X), model.forecast(), model.concepts
    assert serialize_model(model) == before
    np.testing.assert_allclose(batch_predictions, row_predictions, atol=1e-5)


@pytest.mark.parametrize("row_count", [0, 5, 200])
def test_identify_works_before_first_label(method, stream, row_count):
    X, model = stream[0], create_model(method)
    model.learn_many(X[:row_count], [None] * row_count)
    assert model.identify(X[-50:]) == model.concept == 0


def test_trace_probabilities_match_predict_proba(method, stream, get_reference_run):
    if not supports_classification(method):
        pytest.skip("a regressor has no class probabilities")
    (X, y), (model, trace), partial_model = stream, get_reference_run(method), create_model(method)
    partial_model.learn_many(X[:SPLIT_ROW], y[:SPLIT_ROW])
    assert list(trace.probabilities) == model.classes and trace.probabilities.iloc[0].isna().all()
    np.testing.assert_allclose(
        trace.probabilities.iloc[[SPLIT_ROW]], partial_model.predict_proba_many(X[[SPLIT_ROW]]), atol=1e-5
    )
