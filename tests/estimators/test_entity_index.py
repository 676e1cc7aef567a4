"""The entity that travels with each row, its inference, and the order of time."""

import pickle

import numpy as np
import pandas as pd
import pytest

from ocl_recur import PoolClassifier, PoolRegressor
from ocl_recur.estimators import entity_table
from ocl_recur.methods.base import Method
from ocl_recur.preprocessing.input_batch import InputBatch

DAYS = pd.date_range("2024-01-01", periods=60)


class EntityRecorder(Method):
    """Predicts each row's entity id, and records the id of each labelled row."""

    regresses = True

    def __init__(self, setup):
        super().__init__(setup)
        self.block_size, self.entities = 1, {}

    def predict_known(self, X):
        return np.zeros((len(X), self.outputs))

    def predict_entities(self, X, sparse, entities):
        return np.zeros((len(X), 1)) + (0 if entities is None else entities[:, None]) + 1

    def train(self, block):
        entities = np.zeros(len(block), int) if block.entity is None else block.entity
        self.entities |= dict(zip(block.row[block.labelled].tolist(), entities[block.labelled].tolist(), strict=True))


def create_panel(**columns):
    return pd.MultiIndex.from_product([DAYS, *columns.values()], names=["day", *columns]).to_frame(index=False)


def learn_entities(X, call_size=None, **arguments):
    """Return the entity id with which each row was learned."""
    model, call_size = PoolRegressor(method=EntityRecorder, **arguments), call_size or len(X)
    for start in range(0, len(X), call_size):
        model.learn_many(X[start : start + call_size], np.ones(len(X[start : start + call_size])))
    return list(model._method.entities.values())


def factorize(values):
    return pd.factorize(values)[0].tolist()


@pytest.mark.parametrize("shops", [["a", "b", "c"], [7, 8, 9]])
@pytest.mark.parametrize("order", ["day", "shop"])
@pytest.mark.parametrize("call_size", [None, 1, 7])
def test_group_is_inferred(shops, order, call_size):
    X = create_panel(shop=shops).sort_values(order, kind="stable")
    X = X.assign(visitors=np.random.default_rng(0).integers(1000, size=len(X)), country="no", order=range(len(X)))
    assert learn_entities(X, call_size) == factorize(X.shop)


def test_group_is_inferred_with_late_starts_and_gaps():
    X = create_panel(shop=["a", "b", "c"])
    X = X[((X.shop == "a") | (X.day >= DAYS[40])) & (np.arange(len(X)) % 11 > 0)]
    assert learn_entities(X) == factorize(X.shop)


def test_group_is_inferred_despite_a_duplicate_row():
    X = create_panel(shop=["a", "b", "c"]).iloc[np.insert(np.arange(180), 5, 4)]
    assert learn_entities(X) == factorize(X.shop)


def test_duplicate_timestamps_and_event_streams_have_no_group():
    rng = np.random.default_rng(0)
    duplicated = pd.DataFrame({"day": DAYS.insert(45, DAYS[45]), "humidity": rng.integers(30, size=61)})
    assert not any(learn_entities(duplicated))
    events = pd.DataFrame({"day": DAYS.repeat(8), "kind": rng.choice(list("abcd"), 480), "order": range(480)})
    assert not any(learn_entities(events)[50:])


@pytest.mark.parametrize(
    "X",
    [
        create_panel(shop=["a", "b"], item=["x", "y"]),
        create_panel(shop=[1, 2, 3]).assign(price=lambda frame: 10 * frame.shop),
    ],
)
def test_ambiguous_group_is_an_error_that_names_group_by(X):
    model = PoolRegressor(method=EntityRecorder)
    with pytest.raises(ValueError, match=r"timestamps repeat.*group_by"):
        model.learn_many(X, np.ones(len(X)))
    assert model.rows_seen == 0 and not model._entity_index.has_groups
    assert learn_entities(X, group_by=list(X)[1:]) == factorize(X.iloc[:, 1].astype(str) + X.iloc[:, 2].astype(str))
    assert not any(learn_entities(X, group_by=[]))


@pytest.mark.parametrize(
    "X",
    [
        pd.DataFrame({"day": DAYS[::-1]}),
        pd.DataFrame({"day": DAYS[::-1], "price": np.linspace(0.1, 0.9, 60)}),
        pd.DataFrame({"day": DAYS.append(DAYS), "price": np.linspace(0.1, 0.9, 120)}),
        create_panel(shop=["a", "b"])[::-1],
        create_panel(shop=["a", "b"]).sample(frac=1, random_state=0),
        pd.concat([create_panel(shop=["a", "b"]).assign(price=0.5)] * 2),
    ],
)
def test_time_that_runs_backwards_is_an_error(X):
    with pytest.raises(ValueError, match="time runs backwards"):
        learn_entities(X)


def test_unordered_dates_and_the_end_of_daylight_saving_time_are_accepted():
    rng = np.random.default_rng(0)
    learn_entities(pd.DataFrame({"born": rng.permutation(DAYS), "height": rng.random(60), "town": "Oslo"}))
    times = pd.date_range("2024-10-26", periods=200, freq="15min", tz="Europe/Berlin")
    learn_entities(pd.DataFrame({"at": times.tz_localize(None)}))


def test_entity_travels_with_delayed_labels_through_a_checkpoint():
    X, model = create_panel(shop=["a", "b", "c"]), PoolRegressor(method=EntityRecorder, group_by="shop")
    model.prequential(X[:100], np.ones(100), delay=5)
    model = pickle.loads(pickle.dumps(model))
    for x in X[100:].to_dict("records"):
        model.learn_one(x, 1.0)
    assert [entity for _, entity in sorted(model._method.entities.items())] == factorize(X.shop)
    future = pd.DataFrame({"day": DAYS[-1], "shop": ["c", "new", "a"]})
    assert (model.predict_many(future) - 1).tolist() == [2, -1, 0]
    assert model.predict_one({"day": DAYS[-1], "shop": "b"}) - 1 == 1


def test_group_column_is_required_and_is_no_feature():
    X = np.c_[np.random.default_rng(0).normal(size=40), np.arange(40) % 2]
    model = PoolClassifier(group_by=1)
    model.learn_many(X, X[:, 0] > 0)
    model.learn_one(X[0], True)
    assert model.feature_names == [0, 1] and model._method.feature_count == 1
    with pytest.raises(ValueError, match=r"no column 1.*group_by"):
        model.predict_one({0: 1.0})


def test_idle_entity_is_evicted_and_its_slot_gets_a_new_id(monkeypatch):
    monkeypatch.setattr(entity_table, "MAX_ENTITIES", 3)
    X = pd.DataFrame({"machine": list("abcadab"), "load": 0.5})
    assert learn_entities(X, group_by="machine") == [0, 1, 2, 0, 4, 0, 5]


def test_time_of_day_follows_the_local_clock():
    times = pd.date_range("2024-03-30 09:00", periods=3, freq="D", tz="Europe/Berlin")
    model = PoolRegressor()
    model.learn_many(pd.DataFrame({"at": times}), np.ones(3))
    column = model._method.setup.column_names.index(("at", "<day, sine>"))
    for values in (times, times.astype(object), times.strftime("%Y-%m-%dT%H:%M%z")):
        for X in (pd.DataFrame({"at": values}), [{"at": value} for value in values]):
            encoded = next(model._iter_prediction_inputs(InputBatch.from_rows(X)))[0]
            np.testing.assert_allclose(encoded[:, column], np.sin(2 * np.pi * 9 / 24))
