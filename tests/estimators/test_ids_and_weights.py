"""Labels supplied by row id, and sample weights."""

import uuid

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from ocl_recur import PoolClassifier, PoolRegressor, load
from ocl_recur.estimators import pending_labels
from ocl_recur.learners import LEARNERS
from ocl_recur.methods.base import Method


class EntryRecorder(Method):
    """Records each entry's stream index, label, inputs, sparse value count and weight."""

    regresses = True

    def __init__(self, setup):
        super().__init__(setup)
        self.entries = []

    def learn(self, rows):
        for index in range(len(rows)):
            sparse_count = 0 if rows.sparse is None else int(np.isfinite(rows.sparse[index]).sum()) // 2
            x = {column: value for column, value in enumerate(rows.X[index].tolist()) if value == value}
            weight = 1.0 if rows.weight is None else float(rows.weight[index])
            self.entries.append((int(rows.row[index]), rows.y[index].tolist(), x, sparse_count, weight))

    def predict_and_learn(self, rows):
        self.learn(rows)
        return np.empty((len(rows), 0)), np.zeros(len(rows))


def test_label_requires_only_row_id(serialize_model):
    model = PoolClassifier(method=EntryRecorder)
    model.learn_one({"a": 2.0, "town": "New York"}, None, id="first", w=3)
    model.learn_one({"b": 1.0}, None, id="second")
    assert model.pending == 2
    assert model.label("first", "yes") is True
    assert model._method.entries[-1] == (0, 0, {0: 2.0, 1: 1.0}, 3, 3.0)
    before = serialize_model(model)
    assert [model.label(*call) for call in (("first", "no"), ("unknown", "no"), ("second", None))] == [False] * 3
    assert serialize_model(model) == before and (model.pending, model.rows_seen) == (1, 2)


@pytest.mark.parametrize("x", [{}, {"a": 2.0}, {"a": 9.0, "later": 1.0}])
def test_learn_one_with_known_id_labels_pending_row_once(x):
    model = PoolClassifier(method=EntryRecorder)
    model.learn_one({"a": 2.0}, None, id=1)
    model.learn_one({"a": 3.0}, "no", id=2)
    for _ in range(2):
        model.learn_one(x, "yes", id=1, w=2)
        model.learn_one(x, "no", id=2)
    assert model._method.entries[2:] == [(0, 1, {0: 2.0}, 0, 2.0)] and model.rows_seen == 2


def test_id_can_be_reused_and_expires(monkeypatch):
    monkeypatch.setattr(pending_labels, "MAX_LABELLED_IDS", 2)
    model = PoolClassifier(method=EntryRecorder)
    model.learn_many(np.ones((3, 1)), ["a"] * 3, ids=[0, 1, 2])
    model.learn_one([1.0], None, id=2)
    assert model.label(2, "b")
    model.learn_one([1.0], "a", id=0)
    assert [entry[:2] for entry in model._method.entries[3:]] == [(3, -1), (3, 1), (4, 0)]


@pytest.mark.parametrize("estimator_class", [PoolClassifier, PoolRegressor])
@pytest.mark.parametrize("container", [list, pd.DataFrame])
def test_learn_many_matches_learn_one(estimator_class, container):
    rng = np.random.default_rng(0)
    rows = [{"n": rng.normal(), "town": f"T{rng.integers(30)}"} for _ in range(200)]
    y = [None if k == 2 else float(k) for k in rng.integers(3, size=200)]
    ids, w = [None if k < 5 else int(k) for k in rng.integers(60, size=200)], rng.integers(4, size=200)
    batch_model, row_model = estimator_class(method=EntryRecorder), estimator_class(method=EntryRecorder)
    batch_model.learn_many(container(rows), y, w=w, ids=pd.Series(ids))
    for x, label, id, weight in zip(rows, y, ids, w, strict=True):
        row_model.learn_one(x, label, id, w=weight)
    np.testing.assert_equal(batch_model._method.entries, row_model._method.entries)
    assert 0 < batch_model.pending == row_model.pending and batch_model.rows_seen < 200


def test_delayed_label_is_pending_and_retains_weight_and_sparse_values():
    model, rows = PoolClassifier(method=EntryRecorder), [{"t": "one two"}, {"t": "A"}, {"t": "B"}]
    model.prequential(rows, ["a", "b", None], delay=[3, 1, 0], w=[2, 5, 1], ids=["x", "y", "z"])
    assert model.pending == 2 and not model.label("x", "c")
    model.learn_one({"t": "C"}, None)
    assert [
        (row, sparse_count, w) for row, class_index, _, sparse_count, w in model._method.entries if class_index >= 0
    ] == [(1, 1, 5), (0, 3, 2)]


def test_pending_rows_are_saved_in_few_arrays(tmp_path):
    model, ids = PoolClassifier(method="finetune"), [uuid.UUID(int=k) for k in range(3000)]
    frame = pd.DataFrame({"a": np.arange(3000.0), "town": [f"T{k % 100}" for k in range(3000)]})
    model.prequential(frame, [None, "a"] * 1500, delay=5000, ids=ids)
    model.save(path := tmp_path / "model")
    assert len(safetensors.numpy.load_file(path)) < 40 and path.stat().st_size < 3000 * 300
    loaded = load(path)
    assert loaded.pending == 3000
    for estimator in model, loaded:
        assert all(estimator.label(id, k % 3) for k, id in enumerate(ids[::2]))
    np.testing.assert_array_equal(*(estimator.predict_proba_many(frame) for estimator in (model, loaded)))


def test_zero_weight_row_is_unlabelled(make_recurring_stream, assert_same_model):
    X, y, _ = make_recurring_stream(visit_count=1, visit_length=300)
    ignored, weighted, unlabelled = np.arange(300) % 3 == 0, PoolClassifier(), PoolClassifier()
    trace = weighted.prequential(X, np.where(ignored, 7, y), w=~ignored)
    unlabelled.learn_many(X, np.where(ignored, None, y))
    assert_same_model(weighted, unlabelled, X)
    assert weighted.classes == [0, 1] and not np.isnan(trace.error[3:]).any()


def test_unit_weights_match_no_weights(make_recurring_stream, assert_same_model):
    X, y, _ = make_recurring_stream(visit_count=1, visit_length=300)
    unweighted, weighted = PoolClassifier(), PoolClassifier()
    unweighted.learn_many(X, y)
    weighted.learn_many(X, y, w=1)
    assert_same_model(unweighted, weighted, X)


@pytest.mark.parametrize("learner", LEARNERS)
def test_learner_fits_upweighted_rows(learner):
    """One third of the rows follow the opposite rule, and are upweighted once the buffer is full."""
    rng = np.random.default_rng(0)
    X, is_upweighted = rng.normal(size=(3000, 2)), rng.random(3000) < 1 / 3
    y, model = (X[:, 0] > 0) == is_upweighted, PoolClassifier(method="replay", learner=learner, memory=100)
    model.learn_many(X[:100], y[:100])
    model.learn_many(X[100:], y[100:], w=np.where(is_upweighted, 30, 1)[100:])
    assert np.mean(model.predict_many(X) == (X[:, 0] > 0)) > 0.8
