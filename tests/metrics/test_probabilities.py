import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn import metrics as sklearn_metrics
from sklearn.calibration import calibration_curve

from ocl_recur import metrics
from ocl_recur.metrics.probabilities import find_rare_classes


def sample_labels_and_probabilities(class_count, seed, decimals=None):
    """Return labels and the probabilities from which they were sampled. `decimals` rounds, to create ties and zeros."""
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.linspace(2, 0.5, class_count), 2000)
    y = (rng.random((len(probabilities), 1)) > probabilities.cumsum(axis=1)).sum(axis=1)
    if decimals:
        probabilities[:, 1:] = np.floor(probabilities[:, 1:] * 10**decimals) / 10**decimals
        probabilities[:, 0] = 1 - probabilities[:, 1:].sum(axis=1)
    return y, probabilities


@pytest.mark.parametrize("decimals", [None, 1])
@pytest.mark.parametrize("class_count", [2, 5])
def test_scores_match_scikit_learn(class_count, decimals):
    y, probabilities = sample_labels_and_probabilities(class_count, class_count, decimals)
    result = metrics.probability_scores(y, pd.DataFrame(probabilities).iloc[:, ::-1])
    assert result.log_loss == approx(sklearn_metrics.log_loss(y, probabilities))
    assert result.brier_score == approx(sklearn_metrics.brier_score_loss(y, probabilities))
    outcomes, scores = (
        (y == 1, probabilities[:, 1])
        if class_count == 2
        else (probabilities.argmax(axis=1) == y, probabilities.max(axis=1))
    )
    observed, predicted = calibration_curve(outcomes, scores, n_bins=10, strategy="quantile")
    assert result.calibration.observed == approx(observed) and result.calibration.predicted == approx(predicted)
    assert result.calibration.error == approx(np.average(abs(observed - predicted), weights=result.calibration.rows))
    if class_count > 2:
        assert result.roc_auc is result.precision_recall is None
        return
    curve = result.precision_recall
    assert result.roc_auc == approx(sklearn_metrics.roc_auc_score(y, scores))
    assert curve.average == approx(sklearn_metrics.average_precision_score(y, scores))
    precision, recall, thresholds = sklearn_metrics.precision_recall_curve(y, scores)
    indices = np.searchsorted(thresholds, curve.threshold)
    assert curve.precision == approx(precision[indices]) and curve.recall == approx(recall[indices])


@pytest.mark.parametrize("delay", [0, 7, np.arange(300) % 11])
def test_base_rate_uses_only_arrived_labels(delay):
    y = np.random.default_rng(0).choice([0, 1, 2, np.nan], 300, p=[0.6, 0.2, 0.1, 0.1])
    arrival_rows = np.arange(300) + delay
    losses = [
        -np.log((np.sum(y[arrival_rows < t] == y[t]) + 1) / (np.isfinite(y[arrival_rows < t]).sum() + 3))
        for t in np.flatnonzero(np.isfinite(y))
    ]
    result = metrics.probability_scores(y, dict.fromkeys(range(3), np.full(300, np.nan)), delay)
    assert result.base_rate_log_loss == approx(np.mean(losses))
    assert result.log_loss == approx(result.base_rate_log_loss), "abstaining must score the same as the base rate"


def test_missing_class_gets_base_rate_only_before_its_first_label_arrives():
    columns = {"a": [0.5, 1, 1, 1], "b": [np.nan] * 4}
    assert metrics.probability_scores("abaa", columns).log_loss == approx((np.log(2) + np.log(3)) / 4)
    assert metrics.probability_scores("abba", columns).log_loss > 9
    assert metrics.probability_scores("abba", columns, delay=1).log_loss < 1


@pytest.mark.parametrize(
    ("y", "positive"),
    [("aab", "b"), ("abb", "a"), ([0, 1, 1], 1), (["No", "Yes", "Yes"], "Yes"), ([False, *[True] * 10], False)],
)
def test_positive_class_is_minority_unless_labels_are_boolean(y, positive):
    assert metrics.probability_scores(y, dict.fromkeys(y, np.full(len(y), 0.5))).positive == positive


def test_undefined_scores_are_nan():
    one_class = metrics.probability_scores([0, 0], {0: [0.9, 0.8], 1: [0.1, 0.2]})
    assert np.isnan([one_class.roc_auc, one_class.precision_recall.average]).all() and one_class.log_loss > 0
    unlabelled = metrics.probability_scores([None], {0: [0.9], 1: [0.1]})
    assert np.isnan([unlabelled.log_loss, unlabelled.calibration.error]).all()


def test_many_balanced_classes_are_not_rare():
    assert find_rare_classes(np.arange(5000) % 500) == {}
    assert find_rare_classes("a" * 60 + "b" * 36 + "ccc" + "d") == {"d": 1, "c": 3}


def test_block_size_does_not_change_scores(monkeypatch):
    y, probabilities = sample_labels_and_probabilities(3, 0)
    y, frame = np.where(np.arange(len(y)) // 100 == 3, np.nan, y), pd.DataFrame(probabilities)
    expected, expected_majority = metrics.probability_scores(y, frame, delay=5), metrics.majority(y).tolist()
    monkeypatch.setattr("ocl_recur.metrics.probabilities.MAX_BLOCK_CELLS", 100)
    monkeypatch.setattr("ocl_recur.metrics.encoding.SORT_BLOCK_ROWS", 7)
    actual = metrics.probability_scores(y, frame, delay=5)
    for key in ("log_loss", "base_rate_log_loss", "brier_score"):
        assert getattr(actual, key) == approx(getattr(expected, key))
    assert actual.calibration.error == expected.calibration.error and metrics.majority(y).tolist() == expected_majority
