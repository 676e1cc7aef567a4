"""An invalid call raises an error that names the cause, and leaves the model unchanged."""

import numpy as np
import pandas as pd
import pytest

from ocl_recur import PoolClassifier, PoolRegressor
from ocl_recur.preprocessing import input_batch
from ocl_recur.preprocessing.column_vocabulary import MAX_COLUMNS
from ocl_recur.preprocessing.label_encoders import MAX_CLASSES

X, y = np.ones((3, 2)), ["new", "newer", "newest"]
VALID_ROW = {"a": 1.0, "fresh": "value"}
CYCLIC_LIST = []
CYCLIC_LIST.append(CYCLIC_LIST)
INVALID_CALLS_BY_MESSAGE = {
    "3 rows and y has 2": lambda model: model.learn_many(X, y[:2]),
    "3 columns, and the model has 2": lambda model: model.prequential(np.ones((3, 3)), y),
    "1 columns, and the model has 2": lambda model: model.predict_many(np.ones((3, 1))),
    "X must have the shape": lambda model: model.learn_many(np.ones(3), y),
    "unequal length": lambda model: model.learn_many([[1, 2], [1], [1, 2]], y),
    "one label per row": lambda model: model.learn_many(X, "abc"),
    "hashable": lambda model: model.learn_many([VALID_ROW] * 2, ["new", [1, 2]]),
    "unhashable": lambda model: model.learn_one(VALID_ROW, "new", id=[]),
    "'b' must be .*; got a range": lambda model: model.learn_one(VALID_ROW | {"b": range(2)}, "new"),
    "'b.c' must be .*; got a slice": lambda model: model.learn_many(
        pd.DataFrame([VALID_ROW, VALID_ROW, {"b": {"c": slice(1)}}]), y
    ),
    "two features named 'b.c'": lambda model: model.learn_one({"b.c": 1, "b": {"c": 2}}, "new"),
    "more than 32 dicts or lists": lambda model: model.learn_one({"b": CYCLIC_LIST}, "new"),
    "'b' must be .*; got a complex": lambda model: model.learn_many(pd.DataFrame({"b": [1j] * 3}), y),
    "two columns named 'a'": lambda model: model.learn_many(pd.DataFrame(X, columns=["a", "a"]), y),
    "got a NoneType": lambda model: model.learn_one(None, "new"),
    "from 0 to": lambda model: model.prequential([VALID_ROW] * 3, y, delay=[0, 1, -1]),
    "1,000,000 rows": lambda model: model.prequential(X, y, delay=10**7),
    "delay must be an integer": lambda model: model.prequential(X, y, delay=1.5),
    "delay has the shape": lambda model: model.prequential(X, y, delay=[1, 2]),
    "'order id' has more than 2,000 classes": lambda model: model.learn_many(
        np.ones((MAX_CLASSES, 2)), pd.Series(range(10, MAX_CLASSES + 10), name="order id")
    ),
    "50,002 numbers, categories and words": lambda model: model.learn_many(
        pd.DataFrame({"note": ["short"] * 600 + [" ".join(map(str, range(50_001)))]}), ["new"] * 601
    ),
    "50,001 numbers, categories and words": lambda model: model.learn_one(dict.fromkeys(range(50_001), 1), "new"),
    "50,001 columns": lambda model: model.learn_many(pd.DataFrame(np.ones((1, MAX_COLUMNS + 1))), ["new"]),
    "w must be from 0 to 1e.15; got -1": lambda model: model.learn_many([VALID_ROW] * 3, y, w=[1, 1, -1]),
    "w must be from 0 to 1e.15; got nan": lambda model: model.prequential(X, y, w=[1, None, 1]),
    "w must be from 0 to 1e.15; got inf": lambda model: model.learn_one(VALID_ROW, "new", w=np.inf),
    "w must be a number": lambda model: model.learn_one(VALID_ROW, "new", w="2"),
    "w has the shape": lambda model: model.learn_many(X, y, w=[1, 2]),
    "3 rows and ids has 2": lambda model: model.learn_many(X, y, ids=[1, 2]),
    "no row is pending under the id 7": lambda model: model.learn_one({}, "new", id=7),
    "no row is pending under the id 8": lambda model: model.learn_many([VALID_ROW, {}], y[:2], ids=[7, 8]),
    "the id 7 belongs to an earlier row": lambda model: model.prequential(X, y, ids=[7, 8, 7]),
    "id must be an integer": lambda model: model.predict_many(X, concept=0.5),
    "99": lambda model: model.predict_many(X, concept=99),
    "never stored": lambda model: model.recall("never stored"),
    "77": lambda model: model.drop(77),
    "name must be a string": lambda model: model.remember(3),
}


@pytest.mark.parametrize("message", INVALID_CALLS_BY_MESSAGE)
def test_rejected_call_leaves_state_unchanged(message, make_recurring_stream, serialize_model, monkeypatch):
    rows, labels, _ = make_recurring_stream(visit_count=1, visit_length=40, feature_count=2)
    model = PoolClassifier()
    model.learn_many(pd.DataFrame(rows, columns=["a", "b"]), labels)
    before = serialize_model(model)
    monkeypatch.setattr(input_batch, "MAX_SLICE_ROWS", 500)  # so that the invalid value can be in a later slice
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_CALLS_BY_MESSAGE[message](model)
    assert serialize_model(model) == before


def test_named_features_are_rejected_after_array_training():
    model = PoolClassifier()
    model.learn_many(X, y)
    with pytest.raises(ValueError, match="named 0 to 1, not 'a'"):
        model.predict_one({"a": 1.0, "b": 2.0})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": -1}, "seed"),
        ({"seed": "0"}, "seed"),
        ({"method": "magic"}, "no method 'magic'"),
        ({"method": dict}, "subclass of Method"),
        ({"categorical": "town"}, "list of feature names"),
        ({"buffer": "heap"}, "reservoir"),
        ({"memory": 0}, "memory"),
        ({"max_concepts": 2.5}, "max_concepts"),
        ({"forgetting": "never"}, "rehearse"),
        ({"detector": "adwin"}, "River drift detector"),
        ({"distance": 1}, "distance"),
        ({"on_event": []}, "on_event"),
        ({"options": {"speed": 1}}, "no option 'speed'"),
        ({"method": "replay", "forgetting": "rehearse"}, "replay has no option 'forgetting'"),
    ],
)
def test_invalid_constructor_argument_raises(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PoolClassifier(**arguments)


def test_manual_control_requires_pool_method():
    with pytest.raises(ValueError, match="cannot remember"):
        PoolClassifier(method="replay").remember("now")


@pytest.mark.parametrize("targets", [[1.0, "2", 3.0], [[1, 2], [1, 2], [1, 2]], [1.0, 2.0, {}.keys()]])
def test_invalid_targets_leave_state_unchanged(serialize_model, targets):
    model = PoolRegressor()
    model.learn_many(X, [1, 2, 3])
    before = serialize_model(model)
    with pytest.raises((ValueError, TypeError), match="target"):
        model.learn_many([{0: 1.0, "new": 2.0}] * 3, targets)
    assert serialize_model(model) == before
