import numpy as np
import pandas as pd
import pytest
from river import forest

from ocl_recur import PoolRegressor
from ocl_recur.metrics import context_f1
from ocl_recur.streams import Scenario

X = np.random.default_rng(0).normal(size=(1500, 3))


def test_pool_outperforms_river_forest_on_recurring_friedman_concepts():
    concepts, schedule = [{"name": "plain"}, {"name": "permuted", "permute": True}], {"visits": 2, "rows": 600}
    scenario = Scenario(source={"generator": "friedman"}, concepts=concepts, schedule=schedule)
    X, y, concept = map(np.asarray, scenario.arrays())
    trace, baseline, baseline_predictions = PoolRegressor().prequential(X, y), forest.ARFRegressor(seed=0), []
    for row, target in zip(X.tolist(), y.tolist(), strict=True):
        baseline_predictions.append(baseline.predict_one(x := dict(enumerate(row))))
        baseline.learn_one(x, target)
    assert np.abs(trace.y_pred - y)[1:].mean() < 0.8 * np.abs(baseline_predictions - y)[1:].mean()
    assert context_f1(concept, trace.concept) > 0.8


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1e9)])
def test_targets_need_no_scaling(scale, offset):
    y = offset + scale * (X[:, 0] - X[:, 1])
    trace = PoolRegressor().prequential(X, y)
    assert np.isnan(trace.y_pred[0])
    np.testing.assert_allclose(trace.error, np.abs(y - trace.y_pred))
    assert trace.error[-300:].mean() < 0.2 * scale


@pytest.mark.parametrize("invalid_target", [np.nan, np.inf, 1e12])
def test_model_recovers_from_invalid_target(invalid_target):
    y = np.where(np.arange(len(X)) == 400, invalid_target, X[:, 0])
    assert PoolRegressor().prequential(X, y).error[-300:].mean() < 0.15


def test_vector_targets():
    y, model = np.c_[X[:, 0], 5 - X[:, 1]], PoolRegressor()
    y[:3], y[50, 1] = np.nan, np.nan
    trace = model.prequential(X, y)
    np.testing.assert_allclose(trace.error, np.linalg.norm(y - trace.y_pred, axis=1))
    np.testing.assert_allclose(model.predict_one([1, 1, 0]), [1, 4], atol=0.3)
    assert model.predict_many(X[:7]).shape == (7, 2)


def test_named_targets():
    frame, model = pd.DataFrame(X, columns=list("abc")), PoolRegressor()
    model.learn_many(frame, pd.DataFrame({"width": frame["a"], "height": 5 - frame["b"]}))
    model.learn_one({"a": 0, "b": 0, "c": 0}, {"height": 5, "width": 0})
    assert model.predict_one({"a": 1, "b": 1, "c": 0}) == pytest.approx({"width": 1, "height": 4}, abs=0.3)
    predictions = model.predict_many(frame[10:12])
    assert (predictions.index.tolist(), predictions.columns.tolist()) == ([10, 11], ["height", "width"])


def test_custom_distance_defines_error():
    trace = PoolRegressor(distance=lambda y, y_pred: (y - y_pred) ** 2).prequential(X[:200], X[:200, 0])
    np.testing.assert_allclose(trace.error, (X[:200, 0] - trace.y_pred) ** 2)


@pytest.mark.parametrize("method", ["pool", "finetune"])
def test_target_is_predicted_below_zero_only_after_a_negative_value_is_delivered(method):
    y, model = np.c_[np.maximum(X[:, 0], 0), X[:, 1]], PoolRegressor(method=method)
    y[900:, 0] = X[900:, 0]
    first_negative_row, delay = np.argmax(y[:, 0] < 0), 50
    trace = model.prequential(X[:800], y[:800], delay)
    assert trace.y_pred[100:, 0].min() == 0 and trace.y_pred[:, 1][100:].min() < -1
    assert model.predict_many(X)[:, 0].min() == model.predict_many(X, "any")[:, 0].min() == 0
    assert min(model.predict_one(x)[0] for x in X[:50]) == 0
    y_pred = model.prequential(X[800:], y[800:], delay).y_pred[:, 0]
    assert y_pred[: first_negative_row - 800 + delay + 1].min() == 0 and y_pred[-200:].min() < -1
