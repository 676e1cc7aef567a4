"""The encoded rows and labels that a method receives for each supported input format."""

import datetime as dt
import enum
import pickle
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ocl_recur import PoolClassifier
from ocl_recur.preprocessing import input_batch


@pytest.fixture
def encode_rows(recording_method):
    """Return a function that trains on `batches` and returns each encoded row as {column: value}."""

    def encode(*batches, one_by_one=False):
        model = PoolClassifier(method=recording_method)
        for X in batches:
            if one_by_one:
                model.learn_one(X, 0)
            else:
                model.learn_many(X, [0] * len(X))
        return [x for _, x, _ in model._method.entries]

    return encode


def test_all_containers_give_same_columns(encode_rows):
    X = np.random.default_rng(0).integers(9, size=(5, 12))
    frame = pd.DataFrame(X, columns=[f"x{j}" for j in range(12)])
    expected = [dict(enumerate(row)) for row in X.tolist()]
    containers = [X, X.tolist(), np.asfortranarray(X), X.reshape(5, 3, 4), frame, frame[frame.columns[::-1]]]
    containers += [frame.to_dict("records"), frame.to_records(index=False), pa.table(frame), frame.astype("Int64")]
    for container in containers:
        assert encode_rows(container) == expected
    for rows in (X, frame.to_dict("records"), [row for _, row in frame.iterrows()]):
        assert encode_rows(*rows, one_by_one=True) == expected


def test_column_is_created_at_first_value(encode_rows):
    rows = [{"z": 1.0, "a": None}, {"z": 2.0, "colour": "red"}, {"a": 3.0, "colour": "blue"}, {"colour": "red"}]
    expected = [{0: 1}, {0: 2, 1: 1}, {1: 0, 2: 3, 3: 1}, {1: 1, 3: 0}]
    assert encode_rows(rows) == encode_rows(*rows, one_by_one=True) == encode_rows(pd.DataFrame(rows)) == expected
    assert encode_rows(pd.DataFrame(rows).astype({"colour": "category"})) == expected


@pytest.mark.parametrize("missing", [None, np.nan, np.inf, -np.inf, np.float32("nan"), pd.NA, pd.NaT, 10**400])
def test_missing_values(encode_rows, missing):
    rows = [{"a": 1.0, "b": 2.0}, {"a": missing, "b": 3.0}]
    assert encode_rows(rows) == encode_rows(*rows, one_by_one=True) == [{0: 1, 1: 2}, {1: 3}]


def test_masked_cells_are_missing(encode_rows):
    assert encode_rows(np.ma.masked_equal([[1, 2], [-999, 3]], -999)) == [{0: 1, 1: 2}, {1: 3}]


@pytest.mark.parametrize(
    ("values", "expected_last_row"),
    [
        ([5.0, "7"], {0: 7}),
        ([5, "oops", " -12 "], {0: -12}),
        ([5, "1E3"], {0: 1000}),
        ([True, "False"], {0: 0}),
        (["12", "12.5", "13"], {1: 13}),
        (["10115", "10117", 10115], {0: 1, 1: 0}),
        (["10115", "10117", 10117.0], {0: 0, 1: 1}),
        ([*"1123456", 9, "2"], {0: 0, 1: 1, 2: 0, 3: 0, 4: 0, 5: 0}),
    ],
)
def test_value_has_type_of_earlier_values_of_its_feature(encode_rows, values, expected_last_row):
    rows = [{"a": value} for value in values]
    encoded = encode_rows(*rows, one_by_one=True)
    assert encoded == encode_rows(rows) == encode_rows(pd.DataFrame(rows))
    assert encoded == encode_rows(pd.DataFrame(rows[:-1]), pd.DataFrame(rows[-1:]))
    assert encoded[-1] == expected_last_row


def test_prediction_parses_digit_strings_and_requires_known_column():
    X = pd.DataFrame(np.random.default_rng(0).integers(1000, size=(200, 2)), columns=["amount", "age"])
    (model := PoolClassifier()).learn_many(X, X.amount > 500)
    expected = model.predict_proba_many(X)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(model)).predict_proba_many(X.astype(str)), expected)
    renamed = X.rename(columns=str.upper)
    for rows in (renamed, renamed.to_dict("records")):
        with pytest.raises(ValueError, match="none of the model's features, such as 'amount'"):
            model.predict_many(rows)


def test_integer_arrow_labels_with_nulls_stay_integers():
    labels = pa.array([2**60 + 1, None, 2])
    for y in (labels, pa.chunked_array([labels]), pa.table({"y": labels}), labels.dictionary_encode(), list(labels)):
        (model := PoolClassifier()).learn_many(np.eye(3), y)
        assert repr(model.classes) == repr([2, 2**60 + 1])


def test_boolean_decimal_duration_time_enum_and_interval_values(encode_rows):
    size = enum.Enum("Size", ["S", "M"])
    frame = pd.DataFrame(
        {
            "a": [True, False],
            "b": [Decimal("1.5"), Decimal("NaN")],
            "c": pd.to_timedelta([90, None], "s"),
            "d": [dt.time(1, 0, 5), None],
            "e": [size.S, size.M],
            "f": pd.cut([1, 1], [0, 5, 10]),
        }
    )
    expected = [{0: 1, 1: 1.5, 2: 90, 3: 3605, 4: 1, 5: 1}, {0: 0, 4: 0, 5: 1, 6: 1}]
    assert encode_rows(frame) == encode_rows(*frame.to_dict("records"), one_by_one=True) == expected


def test_date_is_encoded_as_timestamp_and_cyclic_features(encode_rows):
    noon = dt.datetime(1970, 1, 8, 12)
    (expected,) = encode_rows([{"t": noon}])
    week_angle = 2 * np.pi / 14
    np.testing.assert_allclose(
        sorted(expected.values()), [-1, 0, np.sin(week_angle), np.cos(week_angle), 7.5 * 86_400], atol=1e-12
    )
    for equivalent in (noon, np.datetime64(noon, "ns"), pd.Timestamp(noon), pd.Timestamp(noon, tz="UTC")):
        assert (
            encode_rows(pd.DataFrame({"t": [equivalent] * 2}))
            == encode_rows(*[{"t": equivalent}] * 2, one_by_one=True)
            == [expected] * 2
        )


def test_array_uses_column_order_of_earlier_frame(encode_rows):
    assert encode_rows(pd.DataFrame({"z": [1], "a": [2]}), np.array([[1, 2]])) == [{0: 2, 1: 1}] * 2


def test_encoding_is_independent_of_slice_size(encode_rows, monkeypatch):
    frame = pd.DataFrame({"a": [None] * 5 + [1.0] * 5, "b": list("xxyxzzxwww")})
    unsliced = encode_rows(frame)
    monkeypatch.setattr(input_batch, "MAX_SLICE_ROWS", 3)
    assert encode_rows(frame) == encode_rows(frame.to_dict("records")) == unsliced


def test_large_array_is_encoded_in_slices(recording_method):
    class NoOpMethod(recording_method):
        def learn(self, rows):
            pass

    X = np.broadcast_to(np.uint8(1), (20_000, 1000))
    tracemalloc.start()
    PoolClassifier(method=NoOpMethod).learn_many(X, [0] * len(X))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * X.size / 2


@pytest.mark.parametrize("wrap", [np.asarray, pd.DataFrame])
def test_model_does_not_share_memory_with_input(serialize_model, wrap):
    X, model = np.ones((5, 2)), PoolClassifier()
    model.prequential(wrap(X, copy=False), [0] * 5, delay=[0, 0, 0, 9, 9])
    model.learn_one(X[0], 0)
    before = serialize_model(model)
    X[:] = 7
    assert serialize_model(model) == before


@pytest.mark.parametrize(
    "labels",
    [["no", "yes"], [False, True], [(0, "a"), (1, "b")], [-1, 7], [0.5, 1.5], [dt.date(2020, 1, 1), 3], ["", "nan"]],
)
def test_predicted_labels_preserve_value_and_type(make_recurring_stream, labels):
    X, class_indices, _ = make_recurring_stream(visit_count=1, visit_length=200)
    y, model = [labels[k] for k in class_indices], PoolClassifier()
    predictions = model.prequential(X, y).y_pred.tolist()
    assert np.mean([a == b for a, b in zip(predictions, y, strict=True)][100:]) > 0.85
    for returned_labels in (
        predictions[1:],
        model.predict_many(X).tolist(),
        model.predict_proba_one(X[0]),
        model.classes,
    ):
        assert {(type(label), label) for label in returned_labels} == {(type(label), label) for label in labels}
    assert set(model.predict_proba_many(X).columns) == set(labels)


def test_labels_in_any_container(recording_method):
    y = [3.0, np.nan, 5.0, 3.0]
    containers = [y, np.array(y), np.c_[y], pd.Series([3, None, 5, 3], dtype="Int64"), pd.DataFrame(y), iter(y)]
    for container in [*containers, pd.Categorical(y), pa.array([3, None, 5, 3]), [np.array(label) for label in y]]:
        model = PoolClassifier(method=recording_method)
        trace = model.prequential(np.ones((4, 1)), container)
        assert [class_index for _, _, class_index in model._method.entries] == [0, -1, 1, 0]
        np.testing.assert_array_equal(trace.error, [np.nan, np.nan, 1, 0])


def test_numbers_in_unordered_category_column_are_categories():
    codes = np.random.default_rng(0).integers(12, size=300)
    frame, y = pd.DataFrame({"code": codes, "grade": pd.Categorical(codes // 4, ordered=True)}), codes % 2
    declared, inferred = PoolClassifier(categorical=["code"]), PoolClassifier()
    expected = declared.prequential(frame, y).probabilities
    assert inferred.prequential(frame.astype({"code": "category"}), y).probabilities.equals(expected)
    assert inferred.predict_proba_one(x := {"code": 3, "grade": 0}) == declared.predict_proba_one(x)
    assert inferred.text_features == ["code"]
