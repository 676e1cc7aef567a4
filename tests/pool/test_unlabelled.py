"""Concepts from the inputs alone."""

import numpy as np
import pytest

from ocl_recur import PoolClassifier, PoolRegressor, load

VISIT_ROWS = 300


def generate_shifted_stream(seed, visits=(0, 1, 2, 0, 2, 1)):
    """Return inputs, labels and concepts. Each concept has its own input mean and its own labelling feature."""
    rng = np.random.default_rng(seed)
    concept = np.repeat(visits, VISIT_ROWS)
    noise = rng.normal(size=(len(concept), 6))
    y = (noise[np.arange(len(concept)), concept] > 0).astype(int)
    return noise + 2.5 * np.eye(6)[concept + 3] + 3 * y[:, None] * np.eye(6)[concept], y, concept


def hide_labels(y, is_visible):
    return np.where(is_visible, y, None)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("model_class", "label_count"), [(PoolClassifier, 0), (PoolClassifier, 450), (PoolRegressor, 0)]
)
def test_concepts_are_opened_and_recalled_without_labels(model_class, label_count, seed):
    X, y, concept = generate_shifted_stream(seed)
    trace = model_class(seed).prequential(X, hide_labels(y, np.arange(len(y)) < label_count))
    assert trace.concept[VISIT_ROWS - 1 :: VISIT_ROWS].tolist() == [0, 1, 2, 0, 2, 1]
    assert np.mean(trace.concept == concept) > 0.9


@pytest.mark.parametrize("forgetting", ["restore", "rehearse"])
def test_labels_that_start_late_train_the_concepts_found_without_them(forgetting):
    X, y, _ = generate_shifted_stream(0, (0, 1, 2, 0, 2, 1, 0))
    trace = PoolClassifier(forgetting=forgetting).prequential(X, hide_labels(y, np.arange(len(y)) >= 800))
    assert trace.concept[VISIT_ROWS - 1 :: VISIT_ROWS].tolist() == [0, 1, 2, 0, 2, 1, 0]
    assert np.mean(trace.y_pred[-VISIT_ROWS:] == y[-VISIT_ROWS:]) > 0.9


def test_unlabelled_trace_does_not_depend_on_calls_or_checkpoints(tmp_path):
    X = generate_shifted_stream(0, (0, 1, 0))[0]
    model, parts = PoolClassifier(), []
    for rows in np.array_split(X, 41):
        parts.append(model.prequential(rows, [None] * len(rows)).concept)
        model.save(tmp_path / "model")
        model = load(tmp_path / "model")
    np.testing.assert_array_equal(np.concatenate(parts), PoolClassifier().prequential(X, [None] * len(X)).concept)
    assert [event.kind for event in model.events] == ["evolve", "devolve"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("has_labels", [False, True])
def test_identify_returns_none_for_rows_of_no_stored_concept(has_labels, seed):
    X, y, _ = generate_shifted_stream(seed, (0, 1, 0, 0, 1, 2))
    model = PoolClassifier(seed)
    model.learn_many(X[:900], hide_labels(y[:900], has_labels))
    assert [model.identify(X[start : start + 100]) for start in (900, 1200, 1500)] == [0, 1, None]


def test_concepts_without_labels_can_be_recalled_and_dropped():
    X = generate_shifted_stream(0, (0, 1))[0]
    model = PoolClassifier()
    model.learn_many(X, [None] * len(X))
    model.recall(0)
    assert model.concept == 0
    model.drop(1)
    assert [concept.id for concept in model.concepts] == [0]
