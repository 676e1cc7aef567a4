"""Categories, words and sparse keys: the method receives all as sparse values, and a bounded number as columns."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from river import feature_extraction

from ocl_recur import PoolClassifier
from ocl_recur.methods.base import Method
from ocl_recur.preprocessing import column_vocabulary


class BatchRecorder(Method):
    """Records the batches that it receives, without training."""

    def __init__(self, setup):
        super().__init__(setup)
        self.batches, self.query_values = [], None

    def learn(self, rows):
        self.batches.append(rows)

    def predict(self, X, sparse=None):
        self.query_values = to_sparse_dict(sparse[0])
        return np.empty((len(X), 0))

    @property
    def sparse(self):
        return [
            to_sparse_dict([] if rows.sparse is None else rows.sparse[index])
            for rows in self.batches
            for index in range(len(rows))
        ]

    @property
    def dense(self):
        return [{j: value for j, value in enumerate(x) if value == value} for rows in self.batches for x in rows.X]

    @property
    def names(self):
        return [self.setup.format_column_name(column) for column in range(self.batches[-1].X.shape[1])]


def to_sparse_dict(row):
    return {key: value for key, value in np.reshape(row, (-1, 2)).tolist() if key == key}


def record_batches(*batches, **arguments):
    """Train on each of `batches` (a dict is one row), and return the model's `BatchRecorder`."""
    model = PoolClassifier(method=BatchRecorder, **arguments)
    for X in batches:
        model.learn_one(X, 0) if isinstance(X, dict) else model.learn_many(X, [0] * np.shape(X)[0])
    return model._method


def compute_second_half_accuracy(X, y, model=None):
    return np.mean(((model or PoolClassifier(method="replay")).prequential(X, y).y_pred == y)[len(y) // 2 :])


def make_event_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)
    word, item = (rng.zipf(1.3, size) % 5000 for size in ((row_count, 4), row_count))
    return [
        {
            "text": " ".join(f"W{k}x" for k in word[row]),
            "item": f"i{item[row]}",
            "price": rng.normal(),
            f"k{word[row, 0]}": 2,
        }
        | ({"at": f"2024-01-{1 + row % 28:02}T08:30"} if row % 3 else {})
        for row in range(row_count)
    ]


def test_numeric_features_have_no_sparse_values():
    assert all(rows.sparse is None for rows in record_batches(np.ones((3, 2)), {0: 1.0}, {0: 1.0, "new": 2}).batches)


def test_categories_words_hours_and_weekdays_have_distinct_keys():
    monday = {"at": pd.Timestamp("2024-01-01 08:05")}
    rows = [{"a": "RED"}, {"b": "RED"}, {"a": "Red red, WINE!"}, {"a": "wine"}, monday]
    rows += [{"at": "2024-01-08T08:55"}, {"at": "2024-01-08T09:00"}]
    code, other, text, word, date, next_week, later = record_batches(rows).sparse
    assert [len(row) for row in (code, other, text, word, date)] == [1, 1, 3, 2, 2]
    assert code != other and len(text.keys() & word.keys()) == 1
    assert date == next_week and len(date.keys() & later.keys()) == 1
    assert all(0 <= key < 2**32 and value == 1 for row in (code, text, date) for key, value in row.items())


def test_sparse_keys_are_stable_across_processes_and_releases():
    assert record_batches({"town": "New York"}).sparse == [{2227207678: 1, 2195819713: 1, 1504533058: 1}]


def test_predicted_row_has_same_sparse_keys_as_training_row():
    model = PoolClassifier(method=BatchRecorder)
    model.predict_one(row := {"text": "never seen before"})
    assert [model._method.query_values] == record_batches(row).sparse


def test_encoding_is_independent_of_batching_and_container(monkeypatch):
    monkeypatch.setattr(column_vocabulary, "MAX_FREQUENT_COLUMNS", 12)
    monkeypatch.setattr(column_vocabulary, "STALE_TOKEN_ROWS", 60)
    rows = make_event_rows(1100)
    reference = record_batches(rows)
    assert len(reference.setup.drift_excluded_columns) == 12 + 5
    for other in (
        record_batches(*rows),
        record_batches(rows[:64], rows[64:511], rows[511:]),
        record_batches(pd.DataFrame(rows)),
    ):
        assert (other.dense, other.sparse, other.names) == (reference.dense, reference.sparse, reference.names)
    assert record_batches(rows[:700]).dense == reference.dense[:700]


def test_frequent_category_gets_drift_excluded_column_but_unique_id_does_not():
    method = record_batches([{"id": f"u{t}", "town": f"T{t // 2 if t < 40 else 20 + t % 2}"} for t in range(3000)])
    assert len(method.names) == 4 + 16 + 2 == len(method.setup.indicator_columns)
    assert sorted(method.names[column] for column in method.setup.drift_excluded_columns) == [
        "town = T20",
        "town = T21",
    ]
    assert [method.dense[-1][column] for column in method.setup.drift_excluded_columns] in ([0, 1], [1, 0])
    assert method.setup.get_feature_name(21) == "town"


def test_new_token_replaces_stale_column_at_capacity(monkeypatch):
    monkeypatch.setattr(column_vocabulary, "MAX_FREQUENT_COLUMNS", 4)
    monkeypatch.setattr(column_vocabulary, "STALE_TOKEN_ROWS", 1000)
    items = [f"FIRST{t // 2}" for t in range(32)] + ["OLD1", "OLD2", "OLD3", "KEPT"] * 100
    early, late = (
        record_batches([{"item": item} for item in items + ["NEW", "KEPT"] * count]) for count in (300, 1000)
    )
    assert "item = NEW" not in early.names
    assert {"item = NEW", "item = KEPT"} < set(late.names) and len(late.names) == len(early.names) == 20


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, lambda X: [dict(enumerate(x)) for x in X.tolist()]])
def test_wide_table_with_missing_values_stays_dense(container):
    rng = np.random.default_rng(0)
    X = np.where(rng.random((20, 784)) < 0.1, np.nan, rng.integers(3, size=(20, 784)))
    method = record_batches(container(X))
    assert len(method.names) == 784 and not any(method.sparse) and not method.setup.indicator_columns


def test_sparse_keys_use_bounded_memory_in_any_container():
    rng = np.random.default_rng(0)
    y, rare = rng.integers(2, size=3000), rng.integers(2, 100_000, size=(3000, 20))
    keys = np.c_[np.where(np.arange(3000) < 100, 99, y), rare]
    matrix = scipy.sparse.csr_array((np.ones(keys.size), keys.ravel(), np.arange(0, keys.size + 1, 21)), (3000, 10**5))
    for X in matrix, matrix.tocoo(), [dict.fromkeys(row, 1) for row in keys.tolist()]:
        model = PoolClassifier(method="replay")
        assert compute_second_half_accuracy(X, y, model) > 0.98
        assert len(model.feature_names) <= 32 and len(pickle.dumps(model)) < 2e6
        assert model.predict_one(matrix[[2999]]) == y[-1] if X is matrix else model.predict_one({1: 1}) == 1


def test_word_counts_in_first_row_are_not_dense_features():
    assert len(record_batches({f"word{k}": 1 + (k % 5 == 0) for k in range(3000)}).names) == 32


def test_large_row_does_not_pad_all_other_rows():
    texts = ["two words"] * 3000
    texts[1500] = " ".join(map(str, range(40_000)))
    assert sum(rows.sparse.size for rows in record_batches(pd.DataFrame({"text": texts})).batches) < 100 * 80_000


def make_reviews(row_count=2000):
    rng = np.random.default_rng(0)
    y, words = rng.integers(3, size=row_count), np.array(["refund", "Delivery", "登录"])
    noise = rng.integers(3000, size=(row_count, 4))
    return [f"w{a} w{b}, {word}: w{c} w{d}" for word, (a, b, c, d) in zip(words[y], noise, strict=True)], y


def test_free_text_is_learned_and_single_word_matches_its_token():
    (texts, y), model = make_reviews(), PoolClassifier(method="replay")
    assert compute_second_half_accuracy(pd.DataFrame({"text": texts}), y, model) > 0.98
    assert [model.predict_one({"text": text}) for text in ("Refund!", "delivery", "我不能登录")] == [0, 1, 2]


def test_river_bag_of_words_by_row_and_by_batch():
    texts, y = make_reviews()
    row_model, batch_model = (feature_extraction.BagOfWords() | PoolClassifier(method="replay") for _ in range(2))
    for text, label in zip(texts[:1500], y, strict=False):
        row_model.learn_one(text, label)
    batch_model.learn_many(pd.Series(texts[:1500]), pd.Series(y[:1500]))
    for model in row_model, batch_model:
        assert np.mean([model.predict_one(text) for text in texts[1500:]] == y[1500:]) > 0.98


@pytest.mark.parametrize("present_fraction", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("mean", [0, 3], ids=["a flag", "a count"])
def test_presence_of_value_is_learned(present_fraction, mean):
    rng = np.random.default_rng(0)
    is_present = rng.random(3000) < present_fraction
    assert (
        compute_second_half_accuracy(
            np.c_[rng.normal(size=3000), np.where(is_present, 1 + rng.poisson(mean, 3000), np.nan)], is_present
        )
        > 0.98
    )


def test_sensor_with_missing_values_retains_resolution():
    rng = np.random.default_rng(0)
    level, is_present = rng.normal(size=4000), rng.random(4000) < 0.7
    y = np.sin(3 * level) > 0
    is_correct = (
        PoolClassifier(method="replay").prequential(np.c_[np.where(is_present, 1000 + level, np.nan)], y).y_pred == y
    )
    assert is_correct[2000:][is_present[2000:]].mean() > 0.92


def test_nested_values_are_flattened():
    nested = {"user": {"age": 30, "home": {"town": "OSLO"}}, "at": [48.1, "11.6"], "tags": ["new"]}
    flat = {"user.age": 30, "user.home.town": "OSLO", "at.0": 48.1, "at.1": 11.6, "tags.new": 1}
    for other in record_batches(nested), record_batches(pd.DataFrame([nested])):
        assert (other.dense, other.sparse, other.names) == (
            record_batches(flat).dense,
            record_batches(flat).sparse,
            record_batches(flat).names,
        )


def test_decimal_and_timestamp_strings_are_parsed():
    text = {"price": "12.5", "at": "2024-01-31T08:00+01:00", "opens": "08:30", "note": "n/a", "zip": "10115"}
    typed = text | {"price": 12.5, "at": pd.Timestamp("2024-01-31 08:00+01:00"), "opens": 30_600, "note": None}
    assert record_batches(text).dense == record_batches(pd.DataFrame([text])).dense == record_batches(typed).dense
    assert "zip = 10115" in record_batches(text).names


def test_categorical_feature_ignores_value_type():
    values = [10115, 10115.0, "10115", "1.10", "1.1", None]
    rows = [{"zip": value, "size": 1.0} for value in values]
    for method in record_batches(*rows, categorical=["zip"]), record_batches(pd.DataFrame(rows), categorical=("zip",)):
        assert method.names == ["size", "zip = 10115", "zip = 1.10", "zip = 1.1"]
        assert method.sparse[0] == method.sparse[1] == method.sparse[2] and not method.sparse[5]
    assert record_batches(np.array([[7, 8]]), categorical=[1]).names == ["feature 0", "feature 1 = 8"]
