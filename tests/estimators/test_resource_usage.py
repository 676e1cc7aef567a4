import pickle

import numpy as np
import pytest
from river import naive_bayes
from torch import nn, optim

from ocl_recur import PoolClassifier, PoolRegressor, load, methods
from ocl_recur.concepts.buffers import BUFFER_TYPES
from ocl_recur.rows import Rows

X = np.random.default_rng(0).normal(size=(2400, 2))
Y = (np.arctan2(*X.T) + np.pi + np.arange(2400) // 400 % 3 * 2) % (2 * np.pi) > np.pi


@pytest.mark.parametrize("method", methods.METHODS)
def test_stored_rows_stay_within_budget(method):
    estimator_class = (
        PoolClassifier if getattr(methods.find(method), "supports_classification", True) else PoolRegressor
    )
    options = {"concepts": np.arange(1000) // 400} if method == "oracle" else None
    model = estimator_class(method=method, budget=300, options=options)
    for rows in np.split(np.arange(1000), 5):
        model.learn_many(X[rows], Y[rows])
        assert model.stored_rows <= 300
    assert model.steps is not None


@pytest.mark.parametrize("method", ["pool", "replay"])
def test_budget_is_filled_and_restored_from_checkpoint(method, tmp_path):
    reference, model = (PoolClassifier(method=method, budget=400) for _ in range(2))
    expected = reference.prequential(X, Y).y_pred.tolist()
    predictions = model.prequential(X[:700], Y[:700]).y_pred.tolist()
    model.save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert predictions + model.prequential(X[700:], Y[700:]).y_pred.tolist() == expected
    assert 350 < model.stored_rows <= 400 and model.steps == reference.steps > 0
    if method == "pool":
        model.remember("now")
        assert len(model.concepts) > 2 and model.stored_rows <= 400


@pytest.mark.parametrize("buffer_name", BUFFER_TYPES)
def test_shrinking_buffer_follows_replacement_policy(buffer_name):
    buffer, rows, rng = BUFFER_TYPES[buffer_name](400), np.arange(400), np.random.default_rng(0)
    buffer.add(Rows(X[:400], (rows % 10 == 0) * 1, rows), rng)
    buffer.resize(60)
    retained = buffer.get_rows()
    policy_holds = {
        "reservoir": 150 < retained.row.mean() < 250,
        "recent": retained.row.min() == 340,
        "balanced": retained.y.sum() == 30,
    }
    assert len(buffer) == 60 and policy_holds[buffer_name]
    buffer.add(Rows(X[:400], rows % 2, rows + 400), rng)
    assert len(buffer) == 60


def test_steps_equals_optimizer_step_count():
    step_calls = []

    def create_counting_optimizer(parameters):
        optimizer = optim.SGD(parameters, 0.1)
        optimizer.register_step_post_hook(lambda *_: step_calls.append(1))
        return optimizer

    model = PoolClassifier(module=lambda: nn.Linear(2, 2), optimizer=create_counting_optimizer)
    assert model.steps == 0
    model.learn_many(X[:50], Y[:50])
    validation_steps = len(step_calls) - model.steps  # taken on a temporary state to validate the optimizer
    model.learn_many(X[50:800], Y[50:800])
    assert model.steps == len(step_calls) - validation_steps > 50 and validation_steps < 5
    assert PoolClassifier(learner=naive_bayes.GaussianNB()).steps is None


def test_neighbours_expert_stores_no_extra_rows_under_budget():
    wide_X = np.random.default_rng(0).normal(size=(3000, 100))
    sizes = []
    for experts in ([], ["neighbours"]):
        model = PoolClassifier(budget=400, options={"experts": experts})
        model.learn_many(wide_X, wide_X[:, 0] > 0)
        sizes.append(len(pickle.dumps(model)))
    assert sizes[1] - sizes[0] < wide_X[:100].nbytes
