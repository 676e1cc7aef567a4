"""The pool with a shared network, through the estimator."""

import copy
import pickle

import numpy as np
import pytest
import torch
from image_streams import CLASS_COUNT, create_cnn, create_images, create_stream
from torch import nn
from torch.nn.functional import cross_entropy

from ocl_recur import PoolClassifier, load
from ocl_recur.learners import TorchLearner

ARGUMENTS = {
    "module": create_cnn,
    "batch_size": 20,
    "replay_batch_size": 20,
}
VISIT_STARTS = 600, 1000


class CrossEntropyLearner(TorchLearner):
    def compute_loss(self, module, batch):
        return cross_entropy(module(batch.inputs), batch.labels)


def create_model(seed=0, **arguments):
    return PoolClassifier(seed, **ARGUMENTS | arguments)


def rotate_labels(classes):
    return np.where(classes < 3, (classes + 1) % 3, classes)


def create_relabelled_stream(seed=0, relabel=rotate_labels):
    X, y = create_stream(1200, seed)
    y[slice(*VISIT_STARTS)] = relabel(y[slice(*VISIT_STARTS)])
    return X, y


@pytest.fixture(scope="module")
def trained_model():
    """A model in the second concept of the relabelled stream, with an open block."""
    (X, y), model = create_relabelled_stream(), create_model()
    model.learn_many(X[:905], y[:905])
    return model


@pytest.mark.parametrize(
    ("seed", "learner"), [(0, "er"), (1, "er"), (2, CrossEntropyLearner), (3, "der++"), (4, "mir")]
)
def test_conflicting_labelling_gets_a_head_and_recurs(seed, learner):
    (X, y), (test_X, classes) = create_relabelled_stream(seed), create_stream(200, seed=9)
    model = create_model(seed, learner=learner)
    trace = model.prequential(X, y)
    assert [(event.kind, event.target) for event in trace.events] == [("evolve", 1), ("devolve", 0)]
    np.testing.assert_allclose([event.since for event in trace.events], VISIT_STARTS, atol=20)
    assert (trace.y_pred == y)[700:1000].mean() > 0.9 and (trace.y_pred == y)[1020:].mean() > 0.9
    assert (model.predict_many(test_X, concept=0) == classes).mean() > 0.9
    assert (model.predict_many(test_X, concept=1) == rotate_labels(classes)).mean() > 0.9
    assert "has become" in trace.events[1].reason and sorted(trace.events[1].classes) == [0, 1, 2]


def test_head_learns_a_rule_that_is_no_renaming():
    X, classes = create_stream(2000)
    y = np.where(np.arange(2000) < 600, classes < 3, classes % 3 == 0).astype(int)
    model = create_model()
    trace = model.prequential(X, y)
    assert len(model.concepts) == 2 and (trace.y_pred == y)[-200:].mean() > 0.8  # a renaming gets at most 0.67
    assert (model.predict_many(X[-200:], concept=0) == (classes < 3)[-200:]).mean() > 0.8


@pytest.mark.parametrize("seed", range(2))
def test_class_pairs_share_one_network_and_get_their_own_priors(seed):
    y = np.random.default_rng(seed).integers(2, size=1200) + np.repeat([0, 2, 4, 0], 300)
    model, (test_X, classes) = create_model(seed, budget=120), create_stream(300, seed=9)
    trace = model.prequential(create_images(y, seed), y)
    assert trace.concept[290::300].tolist() == [0, 1, 2, 0] and model.stored_rows == 120
    assert set() < set(trace.events[0].classes) <= {2, 3} and [info.visits for info in model.concepts] == [2, 1, 1]
    assert (model.predict_many(test_X, concept="any") == classes).mean() > 0.9
    assert [model.identify(test_X[classes // 2 == pair]) for pair in range(3)] == [0, 1, 2]


def test_domain_is_recognised_without_labels():
    X, y = create_stream(1000)
    X[400:700], X[850:] = (create_images(y[rows], 1, noise=90) for rows in (slice(400, 700), slice(850, None)))
    trace = create_model().prequential(X, [*y[:700], *[None] * 300])
    assert trace.concept[[390, 690, 840, 999]].tolist() == [0, 1, 0, 1]
    assert "the images have more" in trace.events[0].reason.lower()


def test_delayed_labels_train_the_head_of_their_row():
    (X, y), model = create_relabelled_stream(), create_model()
    trace = model.prequential(X, y, delay=np.where(np.arange(1200) % 5 == 0, 300, 20))
    assert [event.kind for event in trace.events] == ["evolve", "devolve"]
    assert (model.predict_many(X[:600], concept=0) == y[:600]).mean() > 0.9
    assert (model.predict_many(X[600:1000], concept=1) == y[600:1000]).mean() > 0.9


def test_copies_and_any_chunking_give_the_same_results(trained_model, tmp_path):
    X, y = (column[905:1060] for column in create_relabelled_stream())
    trained_model.save(tmp_path / "model")
    batch_model, row_model = load(tmp_path / "model", create_cnn), pickle.loads(pickle.dumps(trained_model))
    trace, probabilities = batch_model.prequential(X, y), []
    for x, label in zip(X, y, strict=True):
        probabilities.append([*row_model.predict_proba_one(x).values()])
        row_model.learn_one(x, label)
    np.testing.assert_allclose(probabilities, trace.shares, atol=1e-5)
    np.testing.assert_array_equal(*(model.predict_proba_many(X, concept=1) for model in (batch_model, row_model)))
    assert batch_model.events == row_model.events and batch_model.concept == 0


def test_later_labels_do_not_change_earlier_predictions(trained_model):
    X, y = (column[905:935] for column in create_relabelled_stream())
    labels = y, np.r_[y[:10], (y[10:] + 1) % CLASS_COUNT]
    first, second = (copy.deepcopy(trained_model).prequential(X, column).shares for column in labels)
    np.testing.assert_array_equal(first[:11], second[:11])
    assert not np.array_equal(first[11:], second[11:])


@pytest.mark.parametrize("concept", [0, 1])
def test_exported_module_predicts_as_its_concept(trained_model, concept):
    X, module = create_stream(50, seed=9)[0], trained_model.get_module(concept)
    with torch.no_grad():
        probabilities = module(torch.from_numpy(X)).softmax(dim=1)
    np.testing.assert_allclose(probabilities, trained_model.predict_proba_many(X, concept=concept), atol=1e-4)


def test_recall_restores_a_remembered_state(trained_model):
    model, (X, classes) = copy.deepcopy(trained_model), create_stream(200, seed=9)
    assert model.remember("rotated") == 1
    expected = model.predict_many(X, concept=1)
    model.learn_many(X, (classes + 3) % CLASS_COUNT)
    model.recall(0)
    assert (model.predict_many(X) == classes).mean() > 0.9
    model.recall("rotated")
    assert model.concept == 1 and (model.predict_many(X) == expected).all()


@pytest.mark.parametrize(("concept", "remaining_rows"), [(0, 305), (1, 600)])
def test_drop_deletes_the_rows_of_a_concept(trained_model, concept, remaining_rows):
    model, (X, classes) = copy.deepcopy(trained_model), create_stream(300, seed=9)
    model.drop(concept)
    assert concept not in [info.id for info in model.concepts]
    assert model.stored_rows == pytest.approx(remaining_rows, abs=20)
    y = classes if concept else rotate_labels(classes)
    assert (model.prequential(X, y).y_pred == y).mean() > 0.9


def test_full_store_evicts_a_labelling_with_its_rows():
    (X, y), model = create_relabelled_stream(), create_model(max_concepts=1)
    model.learn_many(X[:900], y[:900])
    assert [event.kind for event in model.events] == ["evolve", "evict"] and model.stored_rows < 320


def test_sample_weights_shift_the_predictions():
    y = np.random.default_rng(0).integers(2, size=400)
    X, rates = create_images(y, noise=400), []
    for weights in (None, np.where(y, 10, 1)):
        (model := create_model()).learn_many(X, y, w=weights)
        rates.append([model.predict_proba_many(X, concept=concept)[1].mean() for concept in (None, "any")])
    assert (np.diff(rates, axis=0) > 0.25).all()


def create_shallow_cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 2, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(128, CLASS_COUNT))


class HeadlessModule(nn.Conv2d):
    """Has no linear layer, and fails on channels-last activations."""

    def __init__(self):
        super().__init__(3, CLASS_COUNT * 2, 3)

    def forward(self, x):
        return super().forward(x).view(len(x), CLASS_COUNT, -1).mean(dim=2)


@pytest.mark.parametrize(
    "arguments",
    [
        {"module": HeadlessModule, "options": {"sharing": True}},
        {"module": lambda: create_cnn().bfloat16()},
        {"module": lambda: create_cnn().double(), "scale": True},
        {"optimizer": lambda parameters: torch.optim.Adam(parameters, 0.03), "augmentation": None},
    ],
)
def test_other_modules_and_optimizers_learn_both_labellings(arguments):
    X, y = create_relabelled_stream()
    trace = create_model(**arguments).prequential(X[:900] / 255, y[:900])
    assert trace.concept[-1] == 1 and (trace.y_pred == y[:900])[800:].mean() > 0.85


def test_module_that_cannot_learn_scores_chance():
    class ConstantModule(nn.Linear):
        def forward(self, x):
            return 0 * self.bias.expand(len(x), -1)

    (X, y), model = create_stream(600), PoolClassifier(module=lambda: ConstantModule(1, CLASS_COUNT))
    assert (model.prequential(X, y).y_pred == y).mean() < 0.25
    assert (model.predict_many(X, concept="any") == y).mean() < 0.25


@pytest.mark.parametrize(
    "arguments",
    [
        {"module": create_shallow_cnn},
        {"options": {"sharing": False}},
        {"options": {"experts": ["linear"]}},
        {"learner": "ncm"},
        {"learner": "ewc"},
    ],
)
def test_separate_networks_get_the_image_recipe_too(arguments):
    (X, y), model = create_stream(600), create_model(**arguments)
    assert (model.prequential(X, y).y_pred == y)[-100:].mean() > 0.85
    assert type(model._method).__name__ == "ManualControlPool" and model._network.image_recipe is not None
