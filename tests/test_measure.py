import numpy as np
import pytest

from ocl_recur import PoolClassifier, PoolRegressor, measure


def test_distance_functions():
    assert measure.zero_one(["a", "b"], ["a", "a"]).tolist() == [0, 1]
    assert measure.absolute([1.0, -2.0], [3.5, -2.0]).tolist() == [2.5, 0]
    assert measure.norm([[0, 0], [1, 1]], [[3, 4], [1, 1]]).tolist() == [5, 0]


def test_err_increases_with_confidence_of_wrong_prediction():
    assert measure.err([0.9, 0.6, 0.9], [1, 1, 0]).tolist() == [0.9, 0.6, 0]


def test_window_weights_increase_towards_newest_row():
    weights = measure.window_weights(3)
    assert weights == pytest.approx([1 / 6, 2 / 6, 3 / 6])
    assert measure.weighted_window([6, 0, 0, 0], weights) == pytest.approx([3, 2, 1, 0])
    assert measure.weighted_window([], weights).size == 0
    with pytest.raises(ValueError, match="size must be at least 1"):
        measure.window_weights(0)


def test_trace_error_is_computed_before_training_on_row():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 3)), rng.integers(3, size=300)
    errors, model = PoolClassifier().prequential(X, y).error, PoolClassifier()
    model.learn_many(X[:100], y[:100])
    for x, label, error in zip(X[100:], y[100:], errors[100:], strict=True):
        predicted, confidence = max(model.predict_proba_one(x).items(), key=lambda item: item[1])
        assert error == pytest.approx(confidence * (predicted != label), abs=1e-5)
        model.learn_one(x, label)


def test_regression_error_equals_distance():
    X = np.random.default_rng(0).normal(size=(200, 2))
    trace = PoolRegressor().prequential(X, 3 * X)
    assert trace.error[1:] == pytest.approx(np.linalg.norm(trace.y_pred - 3 * X, axis=1)[1:])
