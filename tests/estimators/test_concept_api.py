"""The estimator API for concepts, events, routing and manual control."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from river import naive_bayes

from ocl_recur import PoolClassifier, load
from ocl_recur.estimators import base


@pytest.fixture(scope="module")
def trained_stream(make_recurring_stream):
    """Return `(X, y, model, trace)` for two concepts with different rules and inputs, in six visits of 600 rows."""
    X, y, concept = make_recurring_stream(visit_count=6, visit_length=600)
    X[:, 2] += 5 * concept
    model = PoolClassifier()
    return X, y, model, model.prequential(X, y)


def test_concepts_and_events(trained_stream):
    _, _, model, trace = trained_stream
    assert [event.kind for event in trace.events] == ["evolve"] + 4 * ["devolve"]
    assert model.events == trace.events
    assert [(info.id, info.visits) for info in model.concepts] == [(0, 3), (1, 3)]
    assert all(1500 < info.rows < 2100 and info.accuracy > 0.9 for info in model.concepts)


@pytest.mark.parametrize("interface", ["prequential", "learn_many", "learn_one"])
def test_on_event_receives_every_event(trained_stream, interface, monkeypatch):
    monkeypatch.setattr(base, "MAX_EVENT_HISTORY", 1)
    X, y, _, trace = trained_stream
    received_events = []
    model = PoolClassifier(on_event=received_events.append)
    for rows in zip(X[:1500], y[:1500], strict=True) if interface == "learn_one" else [(X[:1500], y[:1500])]:
        getattr(model, interface)(*rows)
    assert received_events == trace.events[:2]
    assert model.events == received_events[-1:]


def test_exception_in_on_event_loses_no_rows_or_events(trained_stream, assert_same_model):
    X, y, reference, trace = trained_stream
    received_events = []
    model = PoolClassifier(on_event=lambda event: (received_events.append(event), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        model.learn_many(X, y)
    assert received_events == trace.events
    assert_same_model(model, reference, X[::100])


def test_unlabelled_rows_are_routed_to_their_concept(trained_stream):
    X, y, model, trace = trained_stream
    for rows in (slice(500, 564), slice(1100, 1164)):
        concept_id = model.identify(X[rows])
        assert concept_id == trace.concept[rows.start]
        assert np.mean(model.predict_many(X[rows], concept=concept_id) == y[rows]) > 0.9
        assert np.mean(model.predict_many(X[rows], concept=1 - concept_id) == y[rows]) < 0.75


def test_identify_returns_current_concept_for_ambiguous_rows(make_recurring_stream):
    X, y, _ = make_recurring_stream(visit_count=4, visit_length=500)
    model = PoolClassifier()
    model.learn_many(X, y)
    assert model.concept != 0
    assert {model.identify(X[start : start + 32]) for start in range(0, 500, 32)} == {model.concept}


def test_unlabelled_rows_update_predicted_concept(trained_stream):
    X, _, model, _ = trained_stream
    trace = copy.deepcopy(model).prequential(X[:300], [None] * 300)
    assert (trace.concept[0], trace.concept[-1]) == (1, 0)
    assert np.isnan(trace.error).all()


def test_forecast(trained_stream):
    assert PoolClassifier().forecast() is None
    forecast = trained_stream[2].forecast()
    assert forecast.concept == 0 and forecast.probability > 0.5 and forecast.rows < 200


def test_remember_recall_and_drop(make_recurring_stream):
    X, y, _ = make_recurring_stream(visit_count=2, visit_length=600)
    received_events = []
    model = PoolClassifier(on_event=received_events.append)
    model.learn_many(X[:600], y[:600])
    remembered_id = model.remember("before the sale")
    model.learn_many(X[600:], y[600:])
    sale_id = model.concept
    model.recall("before the sale")
    assert np.mean(model.predict_many(X[:600]) == y[:600]) > 0.9
    model.drop(sale_id)
    names = {info.id: info.name for info in model.concepts}
    assert names[remembered_id] == "before the sale" and sale_id not in names
    assert [event.kind for event in received_events] == ["remember", "evolve", "recall", "drop"]


def test_custom_distance_receives_original_labels(make_recurring_stream):
    X, class_indices, _ = make_recurring_stream(visit_count=1, visit_length=200)
    y, cost = np.array(["low", "high"])[class_indices], {("low", "high"): 0.25, ("high", "low"): 1.0}
    trace = PoolClassifier(distance=lambda y, y_pred: cost.get((y, y_pred), 0.0)).prequential(X, y)
    for pair, distance in cost.items():
        errors = trace.error[(y == pair[0]) & (trace.y_pred == pair[1])]
        assert len(errors) and (errors >= distance / 2).all() and (errors <= distance).all()
    assert not trace.error[y == trace.y_pred].any()


@pytest.mark.parametrize("learner", ["er", naive_bayes.GaussianNB()], ids=str)
def test_drop_deletes_data_from_concept_visits(make_recurring_stream, learner):
    X, y, concept = make_recurring_stream(visit_count=3, visit_length=600)
    rows = [{"a": a, "b": b, "c": c + 5 * k, "buyer": "Public Ltd"} for (a, b, c, _), k in zip(X, concept, strict=True)]
    for t in range(800, 1000):
        rows[t] |= {"buyer": f"Secret {t % 40}", "note": "secret words", f"secret key {t % 50}": 1}
    model, secret_value = PoolClassifier(learner=learner), 0.1234567
    model.learn_many(rows[:900], y[:900])
    model.prequential([rows[900] | {"a": secret_value}], ["secret class"], delay=5000, ids=["secret 1"])
    model.learn_many(rows[901:903], [None, 0], ids=["secret 2", "secret 3"])
    dropped_id = model.concept
    model.learn_many(rows[903:], y[903:])
    model.learn_one(rows[-1], None, id="public")
    assert model.concept != dropped_id and b"Secret" in pickle.dumps(model) and model.pending == 3
    model.drop(dropped_id)
    pickled = pickle.dumps(model)
    assert (
        b"secret" not in pickled.lower()
        and np.float64(secret_value).tobytes() not in pickled
        and b"Public Ltd" in pickled
    )
    assert model.feature_names[:4] == ["a", "b", "c", "buyer"]
    assert not model.label("secret 2", 0) and model.label("public", y[-1]) and model.pending == 0
    assert np.mean(model.predict_many(rows[-300:]) == y[-300:]) > 0.9


def test_erased_name_is_restored_when_value_recurs():
    model = PoolClassifier()
    model.learn_many([{"a": 1.0}, {"a": 2.0, "town": "OSLO", "b": 1.0}], [0, 1])
    model.drop(model.concept)
    assert model.feature_names == model.text_features == []
    model.learn_one({"a": 1.0, "town": "OSLO", "b": 2.0}, 0)
    assert model.feature_names == ["a", "town", "b"]
    assert [model._method.setup.format_column_name(column) for column in range(4)] == [
        "a",
        "b",
        "town = OSLO",
        "feature 3",
    ]


def test_model_is_thread_safe(make_recurring_stream, tmp_path):
    X, y, _ = make_recurring_stream(visit_count=2, visit_length=600)
    received_events = []
    model = PoolClassifier(on_event=lambda event: received_events.append((model.concept, model.predict_one(X[0]))))

    def handle_row(t):
        model.predict_proba_one(X[t])
        model.learn_one(X[t], None, id=t)
        assert model.label(t, y[t])
        if t % 150 == 0:
            model.save(tmp_path / str(t))
            for restored in load(tmp_path / str(t)), copy.deepcopy(model):
                restored.on_event = None
                restored.learn_many(X[:50], y[:50])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as workers:
            list(workers.map(handle_row, range(len(X))))
    finally:
        sys.setswitchinterval(interval)
    assert (model.rows_seen, model.pending) == (len(X), 0) and len(received_events) == len(model.events) > 0
    assert np.mean(model.predict_many(X[600:]) == y[600:]) > 0.9
