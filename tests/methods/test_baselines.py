"""Tests of the baselines' training recipe, of GDumb, and of the bounds."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from torch import nn

from ocl_recur import PoolClassifier, PoolRegressor, load
from ocl_recur.experiments.heldout import run_with_held_out
from ocl_recur.experiments.results import score_run
from ocl_recur.networks.torch.architectures import small_cnn
from ocl_recur.streams import Scenario

SEEDS = range(3)


def create_flipping_scenario(seed, visits=3, rows=300):
    concepts = [{}, {"relabel": {0: 1, 1: 0}}]
    schedule = {"recurrence": "periodic", "visits": visits, "rows": rows}
    return Scenario(source={"generator": "sine"}, concepts=concepts, schedule=schedule, seed=seed)


def sample_sorted_classes(seed, row_count=600):
    """Return four overlapping Gaussian classes, one after another."""
    y = np.arange(row_count) * 4 // row_count
    return 2.5 * np.eye(4)[y] + np.random.default_rng(seed).normal(size=(row_count, 4)), y


def compute_mean_accuracy(streams, **arguments):
    return np.mean([PoolClassifier(i, **arguments).prequential(X, y).y_pred == y for i, (X, y) in enumerate(streams)])


def test_schedule_gains_on_stationary_stream_and_restarts_after_change():
    stationary = [
        Scenario(source={"generator": "rbf"}, schedule={"visits": 1, "rows": 8000}, seed=seed).arrays()[:2]
        for seed in SEEDS
    ]
    drifting = [create_flipping_scenario(seed, visits=2, rows=1500).arrays()[:2] for seed in SEEDS]
    for streams, schedule, margin in ((stationary, "constant", 0.01), (drifting, "decay", 0.05)):
        accuracy = compute_mean_accuracy(streams, method="finetune", options={"schedule": schedule})
        assert compute_mean_accuracy(streams, method="finetune") > accuracy + margin


@pytest.mark.parametrize("method", ["gdumb", "joint"])
def test_class_order_causes_no_forgetting(method):
    def compute_final_accuracy(method, seed):
        model, (X, y) = PoolClassifier(seed, method=method, memory=100), sample_sorted_classes(seed)
        model.learn_many(X, y)
        return np.mean(model.predict_many(sample_sorted_classes(seed + 10)[0], concept="any") == y)

    accuracy, finetune_accuracy = (
        np.mean([compute_final_accuracy(name, seed) for seed in SEEDS]) for name in (method, "finetune")
    )
    assert accuracy > 0.8 and accuracy > finetune_accuracy + 0.2


def test_gdumb_trains_on_balanced_buffer_at_test_time_without_changing_run():
    X, y = sample_sorted_classes(0, 800)  # the last periodic training precedes the last class
    tested, untested = (PoolClassifier(method="gdumb", memory=40, options={"period": 10_000}) for _ in range(2))
    for model in (tested, untested):
        model.learn_many(X, y)
    assert np.bincount(tested._method.replay_buffer.get_rows().y).tolist() == [10] * 4
    assert np.mean(tested.predict_many(X[600:], concept="any") == 3) > 0.7 > np.mean(tested.predict_many(X[600:]) == 3)
    assert tested.prequential(X, y).probabilities.equals(untested.prequential(X, y).probabilities)


def test_joint_learns_shuffled_rows_and_returns_trace_in_original_order(tmp_path):
    X, y = sample_sorted_classes(0)
    model = PoolClassifier(method="joint", memory=1)
    trace = model.prequential(pd.DataFrame(X), y, w=1 + y)
    assert np.mean(trace.y_pred == y) > 0.75 and trace.y_pred[0] is not None
    model.save(tmp_path / "model")
    assert np.mean(load(tmp_path / "model").predict_many(X) == y) > 0.8


def test_oracle_switches_at_true_boundaries_and_is_tested_with_true_concept():
    for seed in SEEDS:
        metrics = score_run(
            run_with_held_out(PoolClassifier(seed, method="oracle"), create_flipping_scenario(seed), 50, 900)
        )
        assert metrics["context_f1"] == 1 and metrics["final_accuracy"] > 0.9 and metrics["run"]["bound"]
        assert min(visit["entry"] for visit in metrics["recurrences"][2:]) > 0.85


def test_oracle_takes_concepts_as_option_and_rejects_rows_without_one():
    X = np.random.default_rng(0).normal(size=(600, 1))
    signs = np.where(np.arange(600) % 3, 1, -1)
    model = PoolRegressor(method="oracle", options={"concepts": signs})
    assert np.abs(model.prequential(X, signs * X[:, 0]).y_pred - signs * X[:, 0])[400:].mean() < 0.2
    assert [info.visits for info in model.concepts] == [198, 198]
    with pytest.raises(ValueError, match="no true concept for row 600"):
        model.learn_one([0.0], 0.0)


def test_replay_has_ridge_read_out_of_pool_unless_it_has_module():
    for seed in SEEDS:
        (X, y), (test_X, _) = sample_sorted_classes(seed), sample_sorted_classes(seed + 10)
        model = PoolClassifier(
            seed, method="replay", replay_batch_size=0
        )  # the network forgets, but the ridge does not
        model.learn_many(X, y)
        assert np.mean(model.predict_many(test_X, concept="any") == y) > np.mean(model.predict_many(test_X) == y) + 0.1
    model = PoolClassifier(method="replay", module=lambda: nn.Linear(4, 4))
    model.learn_many(X, y)
    assert model.predict_proba_many(test_X, concept="any").equals(model.predict_proba_many(test_X))


def test_testing_gdumb_on_images_does_not_change_run():
    X, y = np.random.default_rng(0).random((60, 1, 8, 8)), np.arange(60) % 2
    tested, untested = (
        PoolClassifier(method="gdumb", module=partial(small_cnn, 2), options={"epochs": 2}) for _ in range(2)
    )
    for model in (tested, untested):
        model.learn_many(X[:33], y[:33])
    tested.predict_many(X, concept="any")
    assert tested.prequential(X, y).probabilities.equals(untested.prequential(X, y).probabilities)
