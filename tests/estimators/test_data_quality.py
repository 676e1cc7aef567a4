"""A common data quality problem must reduce later accuracy by at most two percentage points."""

import numpy as np
import pandas as pd
import pytest

from ocl_recur import PoolClassifier, PoolRegressor
from ocl_recur.metrics import context_f1
from ocl_recur.streams import load_scenario

ROW_COUNT, EVALUATION_ROWS = 9000, slice(4500, None)
MAX_ACCURACY_DROP = 0.02
row_indices = np.arange(ROW_COUNT)
rng = np.random.default_rng(0)
noise, missing_mask = rng.normal(size=ROW_COUNT), (rng.random(ROW_COUNT) < 0.1) & (row_indices < 3000)


def create_corruption(value, rows):
    """Return a function that sets feature "a" to `value` where the mask `rows` is true."""
    return lambda X: X.assign(a=np.where(rows, value, X["a"]))


CORRUPTIONS = {
    "NaN": create_corruption(np.nan, missing_mask),
    "None": create_corruption(None, missing_mask),
    "infinity": create_corruption(np.inf, missing_mask),
    "feature appears late": create_corruption(np.nan, row_indices < 700),
    "feature is temporarily missing": create_corruption(np.nan, (row_indices > 1200) & (row_indices < 1600)),
    "feature is permanently removed": lambda X: X.assign(c=np.where(row_indices < 2000, noise, np.nan)),
    "unseen category": lambda X: X.assign(c=np.where((row_indices > 2000) & (noise > 1), "new", "usual")),
    "renamed category": lambda X: X.assign(c=np.where(noise > 0, "north", np.where(row_indices > 2000, "S", "south"))),
    "id column": lambda X: X.assign(c=[f"order-{k}" for k in row_indices]),
    "recalibrated sensor": lambda X: X.assign(c=noise + 3 * (row_indices > 2000)),
    "informative feature is initially constant": create_corruption(0.5, row_indices < 600),
    "irrelevant feature is initially constant": lambda X: X.assign(c=np.where(row_indices < 600, 0, noise)),
    "constant features": lambda X: X.assign(c=0.0, d=1.0, e=np.nan, f="same", g=-5.0),
    "extreme outlier": create_corruption(1e30, row_indices == 1000),
    "extreme outlier in first row": create_corruption(-1e300, row_indices == 0),
    "tiny units": lambda X: X * 1e-12,
    "huge units": lambda X: X * 1e15,
    "a large offset": lambda X: X + 1.7e9,
}
TIME_FEATURES = {
    "Unix time": 1.7e9 + np.cumsum(rng.exponential(60, ROW_COUNT)),
    "a row counter": row_indices,
    "dates a second apart": pd.date_range("2024-01-01", periods=ROW_COUNT, freq="s"),
    "dates a minute apart": pd.date_range("2024-01-01", periods=ROW_COUNT, freq="min"),
    "dates an hour apart": pd.date_range("2024-01-01", periods=ROW_COUNT, freq="h"),
}


@pytest.fixture(scope="module")
def stream():
    X, y, concept = (np.asarray(part)[:ROW_COUNT] for part in load_scenario("sine").arrays())
    return pd.DataFrame(X.astype(float), columns=["a", "b"]), y, concept


def compute_final_accuracy(trace, y):
    return np.mean(trace.y_pred[EVALUATION_ROWS] == y[EVALUATION_ROWS])


@pytest.fixture(scope="module")
def clean_trace(stream):
    return PoolClassifier().prequential(*stream[:2])


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupted_features_preserve_accuracy(corruption, stream, clean_trace):
    X, y, _ = stream
    trace = PoolClassifier().prequential(CORRUPTIONS[corruption](X), y)
    assert compute_final_accuracy(trace, y) >= compute_final_accuracy(clean_trace, y) - MAX_ACCURACY_DROP


@pytest.mark.parametrize("time_feature", TIME_FEATURES)
def test_time_feature_preserves_accuracy_and_context_f1(time_feature, stream, clean_trace):
    X, y, concept = stream
    trace = PoolClassifier().prequential(X.assign(clock=TIME_FEATURES[time_feature]), y)
    assert compute_final_accuracy(trace, y) >= compute_final_accuracy(clean_trace, y) - MAX_ACCURACY_DROP
    assert context_f1(concept, trace.concept) >= context_f1(concept, clean_trace.concept) - 0.02


def test_stream_starting_with_one_class_preserves_accuracy(stream, clean_trace):
    X, y, _ = stream
    rows = np.r_[np.resize(np.flatnonzero(y[:500] == y[0]), 400), row_indices]
    trace, evaluation_count = PoolClassifier().prequential(X.iloc[rows], y[rows]), len(y[EVALUATION_ROWS])
    assert (
        np.mean(trace.y_pred[-evaluation_count:] == y[EVALUATION_ROWS])
        >= compute_final_accuracy(clean_trace, y) - MAX_ACCURACY_DROP
    )


def test_late_class_preserves_accuracy(make_recurring_stream):
    X, y, _ = make_recurring_stream(visit_count=8, visit_length=800)
    y[X[:, 2] > 1] = 2
    retained_mask = (np.arange(len(y)) > 2000) | (y != 2)
    baseline_predictions, late_class_predictions = (
        PoolClassifier().prequential(X[rows], y[rows]).y_pred[-2400:] for rows in (slice(None), retained_mask)
    )
    assert (
        np.mean(late_class_predictions == y[-2400:]) >= np.mean(baseline_predictions == y[-2400:]) - MAX_ACCURACY_DROP
    )


def test_pool_has_best_recall_when_concepts_differ_only_in_rare_class():
    """The rare class is 1% of the rows, and each concept assigns it to a different one of two small groups."""
    rng, concept = np.random.default_rng(0), np.arange(24_000) // 3000 % 2
    X, group = rng.normal(size=(len(concept), 4)), rng.integers(100, size=len(concept))
    X[group == 0, 2] += 6
    X[group == 1, 3] += 6
    y = np.where(group == concept, 2, X[:, 0] > 0)
    recall = {
        method: np.mean(PoolClassifier(method=method).prequential(X, y).y_pred[y == 2] == 2)
        for method in ("pool", "finetune", "replay")
    }
    assert recall["pool"] > max(recall["finetune"], recall["replay"]), recall


@pytest.mark.parametrize("estimator_class", [PoolClassifier, PoolRegressor])
def test_empty_batches_and_untrained_model(estimator_class, serialize_model):
    model, empty_batches = estimator_class(), [np.empty((0, 2)), pd.DataFrame({"a": []}), []]
    default_prediction = None if estimator_class is PoolClassifier else 0.0
    assert model.predict_one({"a": 1.0}) == default_prediction
    assert model.predict_many(np.ones((2, 3))).tolist() == [default_prediction, default_prediction]
    assert model.identify(np.ones((2, 3))) == model.concept == 0
    for _ in ("untrained", "trained"):
        before = serialize_model(model)
        for X in empty_batches:
            model.learn_many(X, [])
            trace = model.prequential(X, [])
            assert len(trace.y_pred) == len(trace.concept) == len(trace.error) == len(model.predict_many(X)) == 0
            assert model.identify(X) == model.concept
        assert serialize_model(model) == before
        model.learn_many([[1.0, 2.0]], [1])
    assert model.predict_one([1.0, 2.0]) == pytest.approx(1, abs=0.1)


def test_probabilities_before_any_label():
    model = PoolClassifier()
    model.learn_many(np.ones((70, 2)), [None] * 70)
    assert model.predict_proba_one([1, 1]) == {}
    assert model.predict_proba_many(np.ones((3, 2))).shape == (3, 0)


def test_rows_without_features():
    model = PoolClassifier()
    for _ in range(20):
        model.learn_one({}, "only")
    model.learn_one({"a": 1.0}, "only")
    assert model.predict_one({}) == model.predict_one({"a": 2.0}) == "only"


@pytest.mark.parametrize(
    "rule",
    [lambda timestamps: timestamps.hour < 8, lambda timestamps: timestamps.day_of_week >= 5],
    ids=["hour", "day"],
)
def test_date_dependent_label_is_learned(rule):
    rng = np.random.default_rng(0)
    timestamps = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.cumsum(rng.exponential(20, 4000)), "h")
    X, y = pd.DataFrame({"when": timestamps, "a": rng.normal(size=len(timestamps))}), np.asarray(rule(timestamps))
    assert np.mean(PoolClassifier().prequential(X, y).y_pred[2000:] == y[2000:]) > 0.95
