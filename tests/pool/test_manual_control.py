"""The manual operations `remember`, `recall` and `drop`."""

import numpy as np
import pandas as pd
import pytest

from ocl_recur import PoolClassifier, PoolRegressor, load

parametrize_forgetting = pytest.mark.parametrize("forgetting", ["restore", "rehearse"])


@parametrize_forgetting
def test_named_concept_is_not_evicted_and_is_recalled_immediately(generate_stream, forgetting):
    X, y, _ = generate_stream(*((concept, 600) for concept in range(6)), (0, 300))
    model = PoolClassifier(max_concepts=3, forgetting=forgetting)
    model.learn_many(X[:600], y[:600])
    named_id = model.remember("first")
    model.learn_many(X[600:3600], y[600:3600])
    assert "evict" in {event.kind for event in model.events} and model.concept != named_id
    model.recall("first")
    assert (model.concept, model.events[-1].kind) == (named_id, "recall")
    assert np.mean(model.predict_many(X[3600:]) == y[3600:]) > 0.88


def test_recall_undoes_undetected_change(generate_stream):
    X, y, _ = generate_stream((0, 1000), (1, 20))
    model = PoolClassifier()
    model.learn_many(X[:1000], y[:1000])
    expected = model.predict_proba_many(X[:50], concept=model.remember("clean"))
    model.learn_many(X[1000:], y[1000:])
    model.recall("clean")
    np.testing.assert_array_equal(model.predict_proba_many(X[:50], concept=model.concept), expected)


@parametrize_forgetting
@pytest.mark.parametrize("dropped_id", [0, 1], ids=["stored", "active"])
def test_drop_removes_concept_rows_from_checkpoint(generate_stream, find_saved_rows, forgetting, dropped_id):
    X, y, concept = generate_stream((0, 800), (1, 800), (2, 800))
    model = PoolClassifier(forgetting=forgetting)
    model.learn_many(X[:1600], y[:1600])
    model.drop(dropped_id)
    assert np.mean(find_saved_rows(model, X[concept == dropped_id])) < 0.01 and model.events[-1].kind == "drop"
    assert dropped_id not in [description.id for description in model.concepts]
    assert np.mean(model.prequential(X[1600:], y[1600:]).y_pred[-300:] == y[-300:]) > 0.9


def test_consecutive_manual_operations_need_no_rows_between(generate_stream):
    model = PoolClassifier()
    model.learn_many(*generate_stream((0, 600), (1, 600))[:2])
    for concept in (0, 1, 0):
        model.recall(concept)
    model.drop(0)
    assert [event.kind for event in model.events[-4:]] == ["recall"] * 3 + ["drop"]


@parametrize_forgetting
@pytest.mark.parametrize("concept", [0, "first"])
def test_recall_works_after_new_feature_appears(generate_stream, forgetting, concept):
    X, y, _ = generate_stream((0, 600), (1, 600))
    X = np.c_[X, np.where(np.arange(len(X)) < 900, np.nan, X[::-1, 0])]
    model = PoolClassifier(forgetting=forgetting)
    model.learn_many(X[:600], y[:600])
    model.remember("first")
    model.learn_many(X[600:], y[600:])
    model.recall(concept)
    assert np.mean(model.predict_many(X[:600]) == y[:600]) > 0.88


def test_unknown_concept_raises_value_error_with_its_name(generate_stream):
    model = PoolClassifier()
    model.learn_many(*generate_stream((0, 100))[:2])
    for operation in (model.recall, model.drop):
        with pytest.raises(ValueError, match="no concept 'winter'"):
            operation("winter")


def test_drop_deletes_no_other_name(generate_stream):
    X, y, _ = generate_stream((0, 300))
    model = PoolClassifier()
    model.learn_many(X, y)
    concept_id, _ = model.remember("first"), model.remember("second")
    with pytest.raises(ValueError, match="is remembered as 'second'"):
        model.drop(concept_id)
    model.learn_one(X[0], None, id="pending")
    model.drop("second")
    assert [info.name for info in model.concepts] == ["first"] and model.pending == 1
    assert "the snapshot second of concept 0 was dropped" in str(model.events[-1])
    model.drop("first")
    assert concept_id not in [info.id for info in model.concepts] and "with 1 pending row." in str(model.events[-1])


def test_drop_retains_pending_rows_of_other_and_evicted_concepts(generate_stream):
    X, y, _ = generate_stream(*((concept, 600) for concept in range(5)))
    pending_rows = range(300, 3000, 600)
    model, y = PoolClassifier(max_concepts=3), [None if row in pending_rows else label for row, label in enumerate(y)]
    model.learn_many(X, y, ids=range(len(X)))
    assert "evict" in {event.kind for event in model.events}
    model.drop(model.concept)
    assert [model.label(row, 0) for row in pending_rows] == [True] * 4 + [False]


def generate_site_table(seed, row_count=1400):
    """Return rows with a category of 40 values, whose effect mainly the experts learn, and a real-valued score."""
    rng = np.random.default_rng(seed)
    site = rng.integers(40, size=row_count)
    X = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=list("abc")).assign(site=[f"s{code}" for code in site])
    return X, X.a.to_numpy() + rng.normal(size=40)[site] + rng.logistic(0, 0.5, row_count)


CORRUPTIONS = {
    "few inverted labels": lambda X, y: (X[:30], 1 - y[:30]),
    "inverted labels": lambda X, y: (X, 1 - y),
    "shifted inputs and new feature": lambda X, y: (X.assign(a=X.a + 9, d=X.b, site="other"), y),
    "new class": lambda X, y: (X, np.full(len(y), 7)),
}


@pytest.mark.parametrize(
    ("estimator", "corruption"),
    [
        *((PoolClassifier(), name) for name in CORRUPTIONS),
        (PoolClassifier(forgetting="rehearse"), "inverted labels"),
        (PoolRegressor(), "inverted labels"),
        (PoolRegressor(), "shifted inputs and new feature"),
    ],
)
def test_recall_restores_predictions_also_after_loading_and_drop(estimator, corruption, tmp_path):
    (X, score), model = generate_site_table(0), estimator.clone()
    is_classifier = isinstance(model, PoolClassifier)
    y = (score > 0).astype(int) if is_classifier else score

    def predict():
        return model.predict_proba_many(X[1300:])[1] if is_classifier else model.predict_many(X[1300:])

    model.learn_many(X[:1000], y[:1000])
    expected, good_id = predict(), model.remember("good")
    assert predict().equals(expected)
    model.learn_many(*CORRUPTIONS[corruption](X[1000:1300], y[1000:1300]))
    assert (predict() - expected).abs().mean() > 0.05
    model.save(tmp_path / "model")
    model = load(tmp_path / "model")
    model.recall("good")
    tolerance = 0.02 if corruption == "new class" else 1e-4
    assert (predict() - expected).abs().mean() < tolerance
    for concept_id in [info.id for info in model.concepts if info.id > good_id]:
        model.drop(concept_id)
    assert (predict() - expected).abs().mean() < tolerance
    y_pred = model.prequential(X[1300:], y[1300:]).y_pred
    assert np.mean(y_pred == y[1300:]) > 0.7 if is_classifier else np.abs(y_pred - y[1300:]).mean() < 1


def test_class_newer_than_recalled_name_is_predicted_once_it_is_learned_again(generate_stream):
    X, y, _ = generate_stream((0, 400))
    model = PoolClassifier()
    model.learn_many(X[:200], y[:200])
    model.remember("good")
    model.learn_many(X[200:210], [9] * 10)
    model.recall("good")
    assert not model.predict_proba_many(X)[9].any()
    model.learn_many(X[210:], np.where(X[210:, 0] > np.median(X[:, 0]), 9, y[210:]))
    assert (model.predict_many(X) == 9).mean() > 0.3


def test_drop_removes_concept_rows_from_later_names(generate_stream, find_saved_rows):
    X, y, concept = generate_stream((0, 600), (1, 600), (0, 300))
    model = PoolClassifier()
    model.learn_many(X, y)
    model.remember("after")
    model.drop(1)
    model.recall("after")
    assert np.mean(find_saved_rows(model, X[concept == 1])) < 0.01
    assert np.mean(model.predict_many(X[:600]) == y[:600]) > 0.88
