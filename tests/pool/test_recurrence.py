"""The default pool on recurring concepts, compared with both baselines."""

import pickle

import numpy as np
import pandas as pd
import pytest

from ocl_recur import PoolClassifier
from ocl_recur.metrics import context_f1
from ocl_recur.streams import load_scenario

BASELINES = ("finetune", "replay")


def compute_recovery_rows(is_correct, baseline_accuracy, window=50):
    return int(
        np.argmax(np.r_[np.convolve(is_correct, np.ones(window), "valid") / window >= baseline_accuracy - 0.05, True])
    )


def run_interrupted_stream(generate_stream, seed, **kwargs):
    X, y, _ = generate_stream((0, 2000), (1, 2000), (0, 600), feature_count=20, seed=seed)
    trace = PoolClassifier(**kwargs).prequential(X, y)
    return trace.y_pred == y, trace.concept


def test_recovery_after_recurrence_is_four_times_faster_than_baselines(generate_stream):
    recovery_rows = {}
    for method in ("pool", *BASELINES):
        runs = [run_interrupted_stream(generate_stream, seed, method=method) for seed in range(8)]
        recovery_rows[method] = np.mean(
            [compute_recovery_rows(is_correct[4000:], is_correct[1500:2000].mean()) for is_correct, _ in runs]
        )
        assert method != "pool" or all(concept[1999] == concept[4100] != concept[3999] for _, concept in runs)
    assert 4 * recovery_rows["pool"] < min(recovery_rows[method] for method in BASELINES), recovery_rows


def test_stale_experts_do_not_add_errors_after_recurrence(generate_stream):
    errors_with, errors_without = (
        np.mean(
            [
                np.sum(~run_interrupted_stream(generate_stream, seed, options={"experts": experts})[0][4020:4100])
                for seed in range(16)
            ]
        )
        for experts in (None, [])
    )
    assert errors_with < errors_without + 1, (errors_with, errors_without)


def test_rows_of_new_concept_do_not_leak_into_previous_concept(generate_stream, find_saved_rows):
    X, y, _ = generate_stream((0, 1500), (1, 600))
    model, reference_model = PoolClassifier(), PoolClassifier()
    model.learn_many(X, y)
    reference_model.learn_many(X[:1500], y[:1500])
    actual, expected = (estimator.predict_many(X[1500:], concept=0) for estimator in (model, reference_model))
    assert model.concept == 1 and np.mean(actual == expected) > 0.97
    model.recall(0)
    model.drop(1)
    assert find_saved_rows(model, X[:1400]).all() and not find_saved_rows(model, X[1500:]).any()


def test_classes_of_new_concept_do_not_leak_into_stored_weights(generate_stream):
    X, y, concept = generate_stream((0, 1500), (1, 600))
    model = PoolClassifier()
    model.learn_many(X, y + 2 * concept)
    assert model.predict_proba_many(X[1500:], concept=0)[[2, 3]].sum(axis=1).mean() < 0.05
    assert set(model.predict_many(X[1500:], concept=0)) == {0, 1}


def test_undertrained_state_is_not_reactivated_with_100_classes():
    rng = np.random.default_rng(0)
    concept, y = np.repeat([0, 1, 0, 2], [5000, 100, 3000, 2000]), rng.integers(100, size=10_100)
    X = rng.normal(size=(100, 16))[y] + 0.7 * rng.normal(size=(len(y), 16))
    trace = PoolClassifier().prequential(X, (y + 7 * concept) % 100)
    assert {event.target for event in trace.events if event.kind == "devolve"} == {0}
    assert set(trace.concept[5200:8100]) == {0} and trace.concept[-1] not in trace.concept[:8100]


def test_concept_count_and_buffers_are_bounded(generate_stream, find_saved_rows):
    X, y, _ = generate_stream(*((concept, 600) for concept in range(8)), feature_count=8)
    model = PoolClassifier(max_concepts=3, memory=200, options={"experts": []})
    events = model.prequential(X, y).events
    assert len(model.concepts) == 3 and sum(event.kind == "evict" for event in events) >= 4
    # Three replay buffers, plus the recent buffer.
    assert 3 * 200 <= find_saved_rows(model, X).sum() <= 4 * 200


@pytest.mark.parametrize("seed", range(3))
def test_stationary_stream_has_one_concept(generate_stream, seed):
    assert PoolClassifier().prequential(*generate_stream((0, 10_000), noise=0.1, seed=seed)[:2]).events == []


def test_concept_with_distant_inputs_and_own_categories_is_recognised():
    concept, concept_counts = np.repeat([0, 1] * 3, 1500), []
    for rng in map(np.random.default_rng, range(5)):
        noise, model = rng.normal(size=(len(concept), 3)), PoolClassifier(options={"experts": []})
        X = pd.DataFrame(noise + 6 * concept[:, None]).assign(kind=[f"{'ab'[c]}{rng.integers(5)}" for c in concept])
        model.learn_many(X, (noise[:, 0] > 0) != concept)
        concept_counts.append(len(model.concepts))
    assert concept_counts.count(2) >= 4, concept_counts


def test_stationary_image_stream_has_one_concept():
    X, y, concept = load_scenario("digits-rotated").arrays()
    assert PoolClassifier().prequential(X[concept == concept[0]], y[concept == concept[0]]).events == []


def test_transients_create_no_lasting_concept(generate_stream):
    X, y, _ = generate_stream(*[(0, 500), (1, 10)] * 12, (0, 500))
    model = PoolClassifier()
    trace = model.prequential(X, y)
    assert [concept.id for concept in model.concepts] == [0] and np.mean(trace.concept == 0) > 0.95


def test_seasonal_concept_is_reused_every_year():
    X, y, season = load_scenario("seasons").arrays()
    trace = PoolClassifier().prequential(X, y)
    winters = [np.bincount(trace.concept[start + 8000 : start + 22_000]).argmax() for start in (0, 120_000, 240_000)]
    assert len(set(winters)) == 1 and len(set(season[[15_000, 135_000, 255_000]])) == 1
    assert len(trace.events) < 100 and "evict" not in {event.kind for event in trace.events}


def test_concepts_with_only_covariate_shift_are_separated(generate_stream):
    X, y, _ = generate_stream((0, 4800))
    concept = np.arange(len(y)) // 600 % 2
    assert (
        context_f1(concept, PoolClassifier().prequential(np.c_[X, X[::-1, :3] + 2 * concept[:, None]], y).concept)
        > 0.95
    )


def test_rehearse_policy_recovers_concepts_without_storing_weights(generate_stream):
    X, y, concept = generate_stream(*[(0, 800), (1, 800), (2, 800)] * 3)
    model = PoolClassifier(forgetting="rehearse")
    trace, replay = model.prequential(X, y), PoolClassifier(method="replay").prequential(X, y)
    assert context_f1(concept, trace.concept) > 0.9
    assert np.mean(trace.y_pred == y) > np.mean(replay.y_pred == y) + 0.1
    models = [
        PoolClassifier(forgetting=policy, memory=200, options={"experts": []}) for policy in ("rehearse", "restore")
    ]
    for estimator in models:
        estimator.learn_many(X, y)
    assert 2 * len(pickle.dumps(models[0])) < len(pickle.dumps(models[1]))


def test_forecast_reduces_errors_on_periodic_recurrence(generate_stream):
    """Compare visits of a fixed length and order with visits of random lengths and order."""
    rng, order = np.random.default_rng(0), [0, 1, 2, 3] * 12
    irregular_visits = zip(np.cumsum(rng.integers(1, 4, 48)) % 4, rng.integers(250, 750, 48), strict=True)
    error_counts = []
    for visits in ([(concept, 500) for concept in order], irregular_visits):
        X, y, concept = generate_stream(*visits)
        is_error = PoolClassifier().prequential(X, y).y_pred != y
        error_counts.append(
            np.mean(
                [
                    is_error[change_point : change_point + 50].sum()
                    for change_point in np.flatnonzero(np.diff(concept))[16:] + 1
                ]
            )
        )
    assert error_counts[0] < 0.8 * error_counts[1], error_counts


def test_delayed_labels_do_not_reactivate_previous_concept():
    X, y, concept = load_scenario("rbf").arrays()
    traces = {method: PoolClassifier(method=method).prequential(X, y, delay=300) for method in ("pool", *BASELINES)}
    pool_accuracy, *baseline_accuracies = (np.mean(trace.y_pred == y) for trace in traces.values())
    assert pool_accuracy > max(baseline_accuracies) and len(traces["pool"].events) < 2 * np.count_nonzero(
        np.diff(concept)
    )
