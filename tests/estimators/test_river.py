import pickle

import numpy as np
import pandas as pd
import pytest
from river import (
    base,
    checks,
    compose,
    datasets,
    drift,
    evaluate,
    feature_extraction,
    linear_model,
    metrics,
    naive_bayes,
    optim,
    preprocessing,
    tree,
)

from ocl_recur import PoolClassifier, PoolRegressor
from ocl_recur.preprocessing import raw_row_cache


@pytest.mark.parametrize("estimator_class", [PoolClassifier, PoolRegressor])
def test_river_estimator_checks_pass_without_skips(estimator_class):
    assert not estimator_class()._unit_test_skips()
    checks.check_estimator(estimator_class())


def test_river_detects_mini_batch_support():
    assert isinstance(PoolClassifier(), base.Classifier) and PoolClassifier()._multiclass
    assert isinstance(PoolRegressor(), base.Regressor)
    for model in PoolClassifier(), PoolRegressor():
        names = {check.__name__ for check in checks.yield_checks(model)}
        assert {"check_learn_many_matches_learn_one", "check_predict_many_matches_predict_one"} <= names


@pytest.mark.parametrize("delay", [None, 50])
def test_progressive_validation_of_a_pipeline(delay):
    pipeline, score = preprocessing.StandardScaler() | PoolClassifier(), metrics.Accuracy() + metrics.F1()
    evaluate.progressive_val_score(datasets.Phishing(), pipeline, score, delay=delay)
    assert min(score.get()) > 0.8


def test_progressive_validation_with_roc_auc():
    assert (
        evaluate.progressive_val_score(datasets.Phishing().take(600), PoolClassifier(), metrics.ROCAUC()).get() > 0.85
    )


def test_pipeline_forwards_batches_and_ids():
    rows, y = zip(*datasets.Phishing(), strict=True)
    X, y = pd.DataFrame(rows, index=range(100, 100 + len(rows))), pd.Series(y, index=range(100, 100 + len(rows)))
    pipeline = compose.Discard("https") | (model := PoolClassifier())
    pipeline.learn_one(rows[0], None, id="first")
    pipeline.learn_one(rows[0], y.iloc[0], id="first")
    assert model.rows_seen == 1
    pipeline = preprocessing.StandardScaler() | PoolClassifier()
    pipeline.learn_many(X[:1000], y[:1000])
    assert (pipeline.predict_many(X[1000:]) == y[1000:]).mean() > 0.85
    assert pipeline.predict_proba_many(X[1000:]).index.equals(X[1000:].index)


@pytest.mark.parametrize(
    "detector", [drift.ADWIN(), drift.PageHinkley(threshold=10), drift.binary.DDM(), drift.binary.FHDDM()], ids=str
)
def test_river_detector_replaces_builtin_detector(make_recurring_stream, detector):
    X, y, _ = make_recurring_stream(visit_count=2, visit_length=1000)
    before = repr(vars(detector))
    trace = PoolClassifier(detector=detector).prequential(X, y)
    assert any(event.kind == "evolve" and 1000 <= event.row < 1400 for event in trace.events)
    assert np.mean(trace.y_pred[-300:] == y[-300:]) > 0.9
    assert repr(vars(detector)) == before


def test_no_concept_is_created_without_detection(make_recurring_stream):
    X, y, _ = make_recurring_stream(visit_count=2, visit_length=500)
    assert PoolClassifier().prequential(X, y).events
    assert not PoolClassifier(detector=drift.NoDrift()).prequential(X, y).events


class SpyClassifier(base.Classifier):
    """Records the row and the weight of each call. The weight is None for a prediction."""

    _multiclass, calls = True, None

    def learn_one(self, x, y, w=1.0):
        SpyClassifier.calls.append((x, w))

    def predict_proba_one(self, x):
        SpyClassifier.calls.append((x, None))
        return {}


@pytest.mark.parametrize("container", [list, pd.DataFrame])
def test_river_learner_receives_original_names_values_and_weights(container):
    SpyClassifier.calls, rows = [], [{"size": k, "name": f"Name {k}", "gap": None} for k in range(100)]
    model = PoolClassifier(method="finetune", learner=SpyClassifier())
    model.prequential(container(rows), [0] * 100, delay=30, w=2)
    assert [x for x, w in SpyClassifier.calls if w == 2][:60] == [{"size": k, "name": f"Name {k}"} for k in range(60)]
    model.predict_one({"name": "Nobody", "size": 1})
    assert SpyClassifier.calls[-1] == ({"name": "Nobody", "size": 1}, None)


def extract_hour(x):
    return {"hour": x["at"].hour}


RIVER_LEARNERS = {
    "code": tree.HoeffdingTreeClassifier(nominal_attributes=["code"]),
    "name": compose.Select("name") | feature_extraction.BagOfWords(on="name") | naive_bayes.MultinomialNB(),
    "at": compose.FuncTransformer(extract_hour) | tree.HoeffdingTreeClassifier(),
    "town": preprocessing.StandardScaler() | linear_model.LogisticRegression(optim.SGD(0.1)),
}


@pytest.mark.parametrize("informative_feature", RIVER_LEARNERS)
def test_river_learner_receives_rows_in_accepted_format(informative_feature):
    rng = np.random.default_rng(0)
    code, word, town, hours = rng.integers(30, size=(4, 1500)) % np.array([[30], [30], [6], [24]])
    X = pd.DataFrame({"code": code, "name": [f"word{k} id{t}" for t, k in enumerate(word)], "town": town.astype(str)})
    X["at"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(24 * np.arange(1500) + hours, "h")
    y = {"code": code % 2, "name": word % 2, "town": town % 2, "at": hours // 12}[informative_feature]
    X = X if informative_feature == "name" else X.drop(columns="name")
    assert (
        np.mean((PoolClassifier(learner=RIVER_LEARNERS[informative_feature]).prequential(X, y).y_pred == y)[-300:])
        > 0.95
    )


def test_unreferenced_raw_rows_are_pruned(monkeypatch):
    monkeypatch.setattr(raw_row_cache, "PRUNE_SLACK_ROWS", 50)
    model = PoolClassifier(method="replay", learner=naive_bayes.GaussianNB(), memory=20)
    model.learn_one({"a": 0.0, "name": "kept-0"}, None, id="first")
    for t in range(1, 1000):
        model.learn_one({"a": float(t % 2), "name": f"kept-{t}"}, t % 2)
    pickled = pickle.dumps(model)
    assert 20 < pickled.count(b"kept-") < 200
    assert pickled.count(b"kept-0") == 2  # the name of its column, and the row
