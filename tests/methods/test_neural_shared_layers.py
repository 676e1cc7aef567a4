"""Tests of the methods whose concepts share layers, each against an ablation without sharing or without masks."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from ocl_recur import PoolClassifier, load
from ocl_recur.rows import Rows

DEFAULT_SEEDS = "0:4"  # read by the `average_over_seeds` fixture
VISIT_ROWS = 500


def make_permuted_stream(sample_rows, seed, *changes):
    """Return a stream of one base visit, and one visit for each of `changes`, which permutes "labels" or "inputs"."""
    rng = np.random.default_rng(seed)
    y = rng.integers(6, size=(1 + len(changes), VISIT_ROWS))
    X = [sample_rows(labels) for labels in y]
    for index, change in enumerate(changes, 1):
        if change == "labels":
            y[index] = (y[index] + index) % 6
        else:
            X[index] = np.roll(X[index], index, axis=1)
    return np.concatenate(X), y.ravel()


@pytest.fixture(scope="module")
def train_method(create_method):
    """Return a function that returns a trained method, and its prequential accuracy on the last 100 rows."""

    def train_and_score(name, seed, X, y, **options):
        method = create_method(name, seed, **options)
        predictions = method.predict_and_learn(Rows(X, y, np.arange(len(y)))).predictions
        return method, np.mean(predictions[-100:].argmax(axis=1) == y[-100:])

    return train_and_score


def measure_state_bytes(method):
    return len(pickle.dumps([concept.model.state for concept in method.pool]))


@pytest.mark.parametrize(("change", "expects_reuse"), [("labels", True), ("inputs", False)])
def test_sdr_adds_head_for_label_drift_and_encoder_for_input_drift(
    change, expects_reuse, train_method, make_row_sampler, average_over_seeds
):
    def measure_reuse(seed):
        X, y = make_permuted_stream(make_row_sampler(seed, std=0.4), seed, change)
        (method, accuracy), (ablated_method, _) = (
            train_method("sdr", seed, X, y, share=share) for share in (True, False)
        )
        return (
            method.events[0].evidence["reused"],
            measure_state_bytes(method) / measure_state_bytes(ablated_method),
            accuracy,
        )

    reuse_rate, relative_size, accuracy = average_over_seeds(measure_reuse)
    assert reuse_rate == expects_reuse and (relative_size < 0.6) == expects_reuse and accuracy > 0.9


@pytest.mark.parametrize("failed_test", ["complexity", "distance"])
def test_sdr_adds_encoder_if_only_one_similarity_test_fails(
    failed_test, train_method, make_row_sampler, average_over_seeds
):
    """The labels become random while the inputs stay, or the inputs shrink and the labels are only permuted."""

    def measure_evidence(seed):
        X, y = make_permuted_stream(make_row_sampler(seed, std=0.4), seed, "labels")
        if failed_test == "complexity":
            y[VISIT_ROWS:] = np.random.default_rng(seed).permutation(y[VISIT_ROWS:])
        else:
            X[VISIT_ROWS:] *= 0.5
        evidence = train_method("sdr", seed, X[:700], y[:700])[0].events[0].evidence
        return evidence["reused"], evidence["complexity"], evidence["distance"]

    reuse_rate, complexity, distance = average_over_seeds(measure_evidence)
    assert reuse_rate == 0
    assert (complexity > 0.5, distance > 0.1) == (failed_test == "complexity", failed_test == "distance")


@pytest.mark.parametrize("source_index", [0, 1])
def test_sdr_reuses_the_encoder_that_both_tests_select(source_index, train_method, make_row_sampler):
    for seed in range(3):
        X, y = make_permuted_stream(make_row_sampler(seed, std=0.4), seed, "inputs")
        source_rows = slice(source_index * VISIT_ROWS + 200, source_index * VISIT_ROWS + 400)
        new_rows = Rows(X[source_rows], (y[source_rows] + 1) % 6, np.arange(len(y), len(y) + 200))
        method, _ = train_method("sdr", seed, X, y)
        method.max_complexity = method.max_distance = np.inf  # only the agreement of the tests decides
        conflicting_method = copy.deepcopy(method)
        first, second = (concept.model for concept in conflicting_method.pool)
        first.replay_buffer, second.replay_buffer = second.replay_buffer, first.replay_buffer  # swaps the densities
        for model in (method, conflicting_method):
            model.learn(new_rows)
        assert method.active_concept.model.state[0] is method.pool[source_index].model.state[0]
        assert method.events[-1].evidence["reused"] and not conflicting_method.events[-1].evidence["reused"]


@pytest.mark.parametrize("shape", [(64,), (1, 8, 8)], ids=["table", "images"])
def test_sdr_shares_encoder_of_module(shape, make_row_sampler, tmp_path):
    def create_module():
        first_layer = nn.Linear(64, 64) if len(shape) == 1 else nn.Conv2d(1, 64, 8)
        return nn.Sequential(first_layer, nn.Flatten(), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 6))

    X, y = make_permuted_stream(make_row_sampler(0, 64, std=0.4), 0, "labels")
    X, first_rows, last_rows = X.reshape(-1, *shape), slice(100), slice(-100, None)
    model = PoolClassifier(method="sdr", module=create_module, augmentation=None)
    model.learn_many(X[: VISIT_ROWS + 55], y[: VISIT_ROWS + 55])  # the warning window is still being filled
    first_probabilities = model.predict_proba_many(X[first_rows], concept=0)
    model.learn_many(X[VISIT_ROWS + 55 : 700], y[VISIT_ROWS + 55 : 700])
    model.save(tmp_path / "model")
    loaded_model = load(tmp_path / "model", create_module)
    trace = model.prequential(X[700:], y[700:])
    np.testing.assert_allclose(loaded_model.prequential(X[700:], y[700:]).probabilities, trace.probabilities, atol=1e-5)
    assert model.events[0].evidence["reused"] and np.mean(trace.y_pred == y[700:]) > 0.95
    np.testing.assert_allclose(model.predict_proba_many(X[first_rows], concept=0), first_probabilities, atol=1e-4)
    first_concept, second_concept = loaded_model._method.pool
    assert first_concept.model.state.encoder is second_concept.model.state.encoder
    predictions = model.get_module(1)(torch.tensor(X[last_rows], dtype=torch.float32)).argmax(dim=1)
    assert np.mean(np.array(model.get_module(1).class_labels)[predictions] == y[last_rows]) > 0.95


def test_sdr_warns_and_shares_nothing_if_module_has_no_linear_head(make_row_sampler):
    X, y = make_permuted_stream(make_row_sampler(0, std=0.4), 0, "labels")
    model = PoolClassifier(method="sdr", module=lambda: nn.Linear(16, 6, bias=False))
    with pytest.warns(UserWarning, match="cannot share"):
        trace = model.prequential(X, y)
    assert not model.events[0].evidence["reused"] and np.mean((trace.y_pred == y)[-100:]) > 0.95


@pytest.mark.parametrize(("change", "changed_layer", "reused_layer"), [("labels", 2, 0), ("inputs", 0, 2)])
def test_learn_to_grow_replaces_only_affected_layer(
    change, changed_layer, reused_layer, train_method, make_row_sampler, average_over_seeds
):
    def measure_architecture(seed):
        X, y = make_permuted_stream(make_row_sampler(seed, std=0.4), seed, change)
        (method, accuracy), (ablated_method, _) = (
            train_method("learn-to-grow", seed, X, y, share=share) for share in (True, False)
        )
        architecture = method.active_concept.profile
        return (
            architecture[changed_layer] != "reuse" and architecture[reused_layer] == "reuse",
            measure_state_bytes(method) / measure_state_bytes(ablated_method),
            accuracy,
        )

    expected_rate, relative_size, accuracy = average_over_seeds(measure_architecture, seed_multiplier=2)
    assert expected_rate > 0.6 and relative_size < 0.8 and accuracy > 0.9


@pytest.mark.parametrize("name", ["ternary-masks", "learn-to-grow", "sdr"])
def test_later_concepts_do_not_change_earlier_concept_outputs(name, make_row_sampler):
    for seed in range(3):
        X, y = make_permuted_stream(make_row_sampler(seed, std=0.4), seed, "labels", "inputs")
        model = PoolClassifier(seed, method=name)
        model.learn_many(X[: VISIT_ROWS + 150], y[: VISIT_ROWS + 150])
        before = model.predict_proba_many(X[:50], concept=0)
        model.learn_many(X[VISIT_ROWS + 150 :], y[VISIT_ROWS + 150 :])
        assert len(model.concepts) >= 3
        np.testing.assert_allclose(model.predict_proba_many(X[:50], concept=0), before, atol=1e-6)


def test_earlier_concept_outputs_change_without_masks(make_row_sampler, average_over_seeds):
    def measure_output_change(seed):
        X, y = make_permuted_stream(make_row_sampler(seed, std=0.4), seed, "labels", "inputs")
        model = PoolClassifier(seed, method="ternary-masks", options={"masks": False})
        model.learn_many(X[: VISIT_ROWS + 150], y[: VISIT_ROWS + 150])
        before = np.log(model.predict_proba_many(X[:50], concept=0))
        model.learn_many(X[VISIT_ROWS + 150 :], y[VISIT_ROWS + 150 :])
        return np.abs(np.log(model.predict_proba_many(X[:50], concept=0)) - before).to_numpy().mean()

    assert average_over_seeds(measure_output_change) > 0.5


def test_concepts_train_head_after_unit_limit_is_reached(train_method, make_row_sampler, average_over_seeds):
    def measure_accuracy(seed):
        return train_method(
            "ternary-masks",
            seed,
            *make_permuted_stream(make_row_sampler(seed, std=0.4), seed, "labels", "labels"),
            total=32,
        )[1]

    assert average_over_seeds(measure_accuracy) > 0.9
