import numpy as np
import pandas as pd
import pytest
from pytest import approx

from ocl_recur import metrics

Y = [0, 0, 1, 1, 1, 0, 1, 1, 2, 1]
Y_PRED = [0, 1, 1, 1, 0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize("classes", [[0, 1, 2], [-1, 1, 5], ["a", "b", "c"], [0.5, 1.5, 2.5], [(0, 0), (0, 1), (1, 0)]])
def test_scores_match_worked_example_for_any_label_type(classes):
    y, y_pred = [classes[i] for i in Y], [classes[i] for i in Y_PRED]
    assert metrics.accuracy(y, y_pred) == approx(0.7)
    assert metrics.kappa(y, y_pred) == approx(0.3877551020)
    assert metrics.kappa_temporal(y, y_pred) == approx(0.4)
    assert metrics.kappa_m(y, y_pred) == approx(0.25)
    assert metrics.recall(y, y_pred) == approx(dict(zip(classes, [2 / 3, 5 / 6, 0], strict=True)))
    assert metrics.balanced_accuracy(y, y_pred) == approx(0.5)


@pytest.mark.parametrize("missing_value", [None, np.nan, pd.NA])
def test_unlabelled_rows_are_skipped_and_missing_predictions_are_errors(missing_value):
    assert metrics.accuracy([1, missing_value, 0, 0], [1, 1, missing_value, 0]) == approx(2 / 3)
    assert metrics.kappa([1, missing_value, 0, 0], [1, 1, missing_value, 0]) == approx((2 / 3 - 3 / 9) / (1 - 3 / 9))


def test_undefined_scores_are_nan():
    assert np.isnan([metrics.accuracy([], []), metrics.accuracy([None], [1]), metrics.kappa([1, 1], [1, 1])]).all()


def test_unequal_lengths_raise_error():
    with pytest.raises(ValueError, match="3 and 2 rows"):
        metrics.accuracy([1, 2, 3], [1, 2])
    with pytest.raises(ValueError, match="shape"):
        metrics.mae([1, 2], [[1], [2]])


def test_segment_scores_match_scikit_learn():
    from sklearn.metrics import balanced_accuracy_score, cohen_kappa_score

    rng = np.random.default_rng(0)
    y = rng.integers(4, size=900)
    y_pred = np.where(rng.random(900) < 0.6, y, rng.integers(4, size=900))
    result = metrics.agreement(y, y_pred, [0, 100, 550])
    for i, segment in enumerate([slice(100), slice(100, 550), slice(550, None)]):
        assert result.kappa[i] == approx(cohen_kappa_score(y[segment], y_pred[segment]))
        assert result.balanced_accuracy[i] == approx(balanced_accuracy_score(y[segment], y_pred[segment]))


def test_regression_errors_for_scalar_and_vector_targets():
    assert metrics.mae([1, 2, 3], [2, 2, 6]) == approx(4 / 3)
    assert metrics.rmse([1, 2, 3], [2, 2, 6]) == approx((10 / 3) ** 0.5)
    assert metrics.mae([[0, 0], [1, 1]], [[3, 4], [1, 1]]) == approx(2.5)
