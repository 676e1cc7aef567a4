import pickle
import warnings

import numpy as np
import pytest

from ocl_recur import PoolClassifier, load
from ocl_recur.streams import load_scenario


def get_delivery_order(model):
    """Return the (stream index, class index) of each entry that the recording method received."""
    return [(row, class_index) for row, _, class_index in model._method.entries]


def test_label_is_delivered_after_due_row(recording_method):
    model = PoolClassifier(method=recording_method)
    trace = model.prequential(np.ones((5, 1)), ["a", "b", None, "c", "a"], delay=[3, 2, 1, 0, 9])
    assert get_delivery_order(model) == [(0, -1), (1, -1), (2, -1), (3, 0), (0, 1), (1, 2), (4, -1)]
    assert trace.y_pred.tolist() == [None, None, None, None, "c"]
    np.testing.assert_allclose(trace.error, [np.nan] * 4 + [1 / 3])


def test_class_is_unknown_until_label_is_delivered():
    model = PoolClassifier()
    model.prequential(np.ones((3, 1)), ["a", "b", "b"], delay=[0, 2, 5])
    assert model.classes == ["a"]
    model.learn_one([1.0], None)
    assert model.classes == ["a", "b"]


def test_ids_and_delays_give_the_same_entries(recording_method):
    rows, y = [{"n": float(k), "c": f"c{k // 3}"} for k in range(12)], [k % 3 for k in range(12)]
    delayed, by_id = PoolClassifier(method=recording_method), PoolClassifier(method=recording_method)
    delayed.prequential(rows, y, delay=4)
    for k, x in enumerate(rows):
        by_id.learn_one(x, None, id=f"order {k}")
        if k >= 4:
            by_id.learn_one(rows[k - 4], y[k - 4], id=f"order {k - 4}")
    assert by_id._method.entries == delayed._method.entries
    assert by_id.rows_seen == 12


def test_pending_rows_are_saved(recording_method, tmp_path):
    model = PoolClassifier(method=recording_method)
    model.learn_one([1.0], None, id=("shop", 7))
    model.prequential([[2.0]], ["b"], delay=1)
    model.save(tmp_path / "model")
    model = load(tmp_path / "model")
    model.learn_one([1.0], "a", id=("shop", 7))
    model.learn_one([3.0], None)
    assert get_delivery_order(model) == [(0, -1), (1, -1), (0, 0), (2, -1), (1, 1)]


def test_oldest_pending_id_is_evicted_at_limit(recording_method):
    model = PoolClassifier(method=recording_method, max_pending=2)
    with pytest.warns(RuntimeWarning, match=r"max_pending=2 .*\(1 so far\)"):
        for k in range(3):
            model.learn_one([1.0], None, id=k)
    for k in range(3):
        model.learn_one([1.0], "a", id=k)
    assert get_delivery_order(model)[3:] == [(3, 0), (1, 0), (2, 0)]


def test_reschedule_changes_due_row(recording_method):
    model = PoolClassifier(method=recording_method)
    model.prequential(np.ones((2, 1)), ["a", "b"], delay=1000)
    model.reschedule({1: 2})
    model.learn_many(np.ones((2, 1)), [None, None])
    assert get_delivery_order(model)[2:] == [(2, -1), (1, 0), (3, -1)]


def test_delayed_labels_do_not_reactivate_previous_concept():
    """The concepts have different inputs. Many labels of the first are delivered while the second is active."""
    X = np.random.default_rng(0).normal(size=(2400, 3))
    X[1200:, 2] += 6
    y = (X[:, 0] > 0) ^ (np.arange(2400) >= 1200)
    delay = np.zeros(2400, int)
    delay[800:1100] = 2000 - np.arange(800, 1100)
    trace = PoolClassifier().prequential(X, y, delay)
    assert trace.concept[1999] != trace.concept[1000]
    assert set(trace.concept[1999:]) == {trace.concept[1999]}
    assert np.mean(trace.y_pred[2001:2100] == y[2001:2100]) > 0.9


@pytest.fixture(scope="module", params=["stagger", "sine"])
def scenario(request):
    return request.param, *(part[:18_000] for part in load_scenario(request.param).arrays()[:2])


@pytest.mark.parametrize("label_schedule", ["a tenth", "300 rows late", "in batches"])
def test_pool_outperforms_baselines_with_sparse_or_delayed_labels(scenario, label_schedule):
    name, X, y = scenario
    observed_y = np.where(np.random.default_rng(0).random(len(y)) < 0.1, y, None) if label_schedule == "a tenth" else y
    delay = {"a tenth": 0, "300 rows late": 300, "in batches": 199 - np.arange(len(y)) % 200}[label_schedule]
    accuracy = {
        method: np.mean(PoolClassifier(method=method).prequential(X, observed_y, delay).y_pred == y)
        for method in ("pool", "finetune", "replay")
    }
    assert accuracy["pool"] > max(accuracy["finetune"], accuracy["replay"]), accuracy
    if (name, label_schedule) == ("stagger", "a tenth"):
        assert accuracy["pool"] >= 0.88


@pytest.mark.parametrize("call", ["learn_many", "prequential"])
def test_expired_rows_are_counted_and_reported_after_the_call(call):
    model = PoolClassifier(max_pending=10)
    with pytest.raises(RuntimeWarning, match="90 so far"), warnings.catch_warnings(action="error"):
        getattr(model, call)(np.ones((100, 1)), [None] * 100, ids=range(100))
    model = pickle.loads(pickle.dumps(model))
    assert (model.rows_seen, model.pending, model.expired, model.max_pending) == (100, 10, 90, 10)
