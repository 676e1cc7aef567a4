"""Seeded property tests of the default method on streams with data quality problems."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from ocl_recur import PoolClassifier, PoolRegressor, load

ROW_COUNT = 600
few_examples = settings(derandomize=True, database=None, deadline=None, max_examples=8, phases=[Phase.generate])
seeds = st.integers(0, 2**16)
split_rows = st.lists(st.integers(0, ROW_COUNT), min_size=1, max_size=5).map(sorted)
for_each_estimator = pytest.mark.parametrize("estimator_class", [PoolClassifier, PoolRegressor])


def make_irregular_stream(seed, estimator_class):
    """Return `(X, y, delay)` with concept drift, missing values and labels, late features and classes, and delays."""
    rng, row_indices = np.random.default_rng(seed), np.arange(ROW_COUNT)
    a, b = rng.normal(size=(2, ROW_COUNT))
    X = pd.DataFrame(
        {
            "late": np.where(row_indices < rng.integers(ROW_COUNT), np.nan, b),
            "a": np.where(rng.random(ROW_COUNT) < 0.05, np.inf, a),
            "town": [None if k == 1 else f"town {k}" for k in rng.integers(1 + row_indices // 100)],
            "when": pd.date_range("2024-01-01", periods=ROW_COUNT, freq="37min"),
            "flag": b > 0,
        }
    )
    score = np.where(row_indices // 250 % 2, -a, a)
    y = (
        score
        if estimator_class is PoolRegressor
        else np.where((row_indices > 300) & (a > 1.5), "rare", np.where(score > 0, "up", "down"))
    )
    return X, np.where(rng.random(ROW_COUNT) < 0.1, None, y), rng.integers(20, size=ROW_COUNT) * rng.integers(2)


def assert_same_predictions(first, second):
    if first.dtype == object:
        assert first.tolist() == list(second)
    else:
        np.testing.assert_allclose(first, np.array(second, float), atol=1e-5)


@for_each_estimator
@few_examples
@given(seeds, split_rows)
def test_results_are_independent_of_batch_boundaries(assert_same_model, estimator_class, seed, split_rows):
    X, y, delay = make_irregular_stream(seed, estimator_class)
    batch_model, chunked_model = estimator_class(seed), estimator_class(seed)
    trace = batch_model.prequential(X, y, delay)
    parts = [
        chunked_model.prequential(X[a:b], y[a:b], delay[a:b])
        for a, b in zip([0, *split_rows], [*split_rows, ROW_COUNT], strict=True)
    ]
    for field in ("y_pred", "concept", "error"):
        assert_same_predictions(getattr(trace, field), np.concatenate([getattr(part, field) for part in parts]))
    assert_same_model(batch_model, chunked_model, X[::30])


@for_each_estimator
@settings(few_examples, max_examples=3)
@given(seeds)
def test_dict_rows_match_data_frame(assert_same_model, estimator_class, seed):
    X, y, _ = make_irregular_stream(seed, estimator_class)
    batch_model, row_model, predictions = estimator_class(seed), estimator_class(seed), []
    trace = batch_model.prequential(X, y)
    for x, label in zip(X.to_dict("records"), y, strict=True):
        x = {name: value for name, value in reversed(x.items()) if not pd.isna(value)}
        predictions.append(row_model.predict_one(x))
        row_model.learn_one(x, label)
    assert_same_predictions(
        trace.y_pred if estimator_class is PoolClassifier else np.nan_to_num(trace.y_pred), predictions
    )
    assert_same_model(batch_model, row_model, X[::30])


@for_each_estimator
@few_examples
@given(seeds, st.integers(0, ROW_COUNT))
def test_loaded_model_resumes_exactly(tmp_path_factory, estimator_class, seed, split_row):
    X, y, delay = make_irregular_stream(seed, estimator_class)
    model, path = estimator_class(seed), tmp_path_factory.mktemp("saved") / "model"
    model.prequential(X[:split_row], y[:split_row], delay[:split_row])
    model.save(path)
    original, loaded = (
        estimator.prequential(X[split_row:], y[split_row:], delay[split_row:]) for estimator in (model, load(path))
    )
    for field in ("y_pred", "concept", "error"):
        np.testing.assert_array_equal(getattr(loaded, field), getattr(original, field))
    assert repr(loaded.events) == repr(original.events)


@for_each_estimator
@few_examples
@given(seeds, st.integers(0, ROW_COUNT))
def test_prediction_has_no_side_effects(serialize_model, estimator_class, seed, split_row):
    X, y, delay = make_irregular_stream(seed, estimator_class)
    model = estimator_class(seed)
    model.prequential(X[:split_row], y[:split_row], delay[:split_row])
    before, query_rows = serialize_model(model), X[::60].assign(new=1.0, town="nowhere")
    batch_predictions = model.predict_many(query_rows.to_dict("records"))
    assert_same_predictions(batch_predictions, [model.predict_one(x) for x in query_rows.to_dict("records")])
    model.identify(query_rows), model.predict_many(query_rows, concept=model.concept), model.concepts, model.forecast()
    assert serialize_model(model) == before


def test_different_seeds_give_different_results(make_recurring_stream):
    X, y, _ = make_recurring_stream(visit_count=1, visit_length=100)
    first, second = (PoolClassifier(seed).prequential(X, y).error for seed in (0, 1))
    assert not np.array_equal(first, second, equal_nan=True)
