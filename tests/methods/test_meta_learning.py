"""Tests of each meta-learning method's defining mechanism, compared with an ablation where there is one."""

import numpy as np
import pytest
from river.drift import DummyDriftDetector


@pytest.mark.parametrize("detector", ["page-hinkley", "ddm", "seed"])
def test_rcd_recognizes_recurring_concepts_that_differ_only_in_labels(
    detector, make_stream, run_method, average_over_seeds
):
    def measure_context_f1(seed):
        stream = make_stream([0, 1, 2] * 2, visit_rows=300, has_input_drift=False, seed=seed)
        return run_method("rcd", stream, detector=detector, scout=False).context_f1

    assert average_over_seeds(measure_context_f1) > 0.75  # a new concept at every change scores at most 0.67


def test_cpf_merges_equivalent_models(make_stream, run_method, average_over_seeds):
    """All alarms are false, and the labels are too noisy for any model to be reused for its accuracy."""

    def count_concepts(seed):
        stream = make_stream([0], visit_rows=2000, class_count=2, feature_count=8, std=0.1, label_noise=0.7, seed=seed)
        options = {"detector": DummyDriftDetector(t_0=200), "zone": 120, "scout": False}
        return [
            len(run_method("cpf", stream, similarity=threshold, **options).model.concepts)
            for threshold in (0.75, 0.9999)
        ]

    concept_count, ablated_concept_count = average_over_seeds(count_concepts)
    assert concept_count < ablated_concept_count - 1


@pytest.mark.parametrize("method", ["cpf", "ecpf"])
def test_fading_evicts_concept_that_does_not_recur(method, make_stream, run_method, average_over_seeds):
    def is_first_concept_retained(seed):
        stream = make_stream([0] + [1, 2] * 2, visit_rows=250, has_input_drift=False, seed=seed)
        runs = (run_method(method, stream, fade=fade, scout=False) for fade in (3, 15))
        return [0 in [concept.id for concept in run.model.concepts] for run in runs]

    fast_fade_retention, slow_fade_retention = average_over_seeds(is_first_concept_retained)
    assert fast_fade_retention < 0.5 < slow_fade_retention


def test_ecpf_preserves_stored_model_and_promotes_better_new_model(make_stream, run_method, average_over_seeds):
    def measure_models(seed):
        run = run_method(
            "ecpf", stream := make_stream([0, 1], visit_rows=[1000, 300], has_input_drift=False, seed=seed), scout=False
        )
        return (
            run.compute_accuracy(stream.X[:300], stream.y[:300], 0),
            run.is_correct[-200:].mean(),
            run.model.concepts[-1].rows,
        )

    stored_accuracy, leader_accuracy, leader_row_count = average_over_seeds(measure_models)
    assert stored_accuracy > 0.9 and leader_accuracy > 0.85 and leader_row_count < 700


@pytest.mark.parametrize("has_input_drift", [True, False])
def test_odin_routes_shuffled_rows_only_if_inputs_differ(has_input_drift, make_stream, run_method, average_over_seeds):
    def measure_accuracies(seed):
        X, y, *_ = stream = make_stream(
            [0, 1, 2], visit_rows=300, has_input_drift=has_input_drift, label_noise=0, seed=seed
        )
        indices = np.random.default_rng(seed).permutation(len(y))[:300]
        return [
            run_method("odin", stream, route=route).compute_accuracy(X[indices], y[indices], "any")
            for route in (True, False)
        ]

    routed_accuracy, unrouted_accuracy = average_over_seeds(measure_accuracies)
    assert unrouted_accuracy < 0.7 and (routed_accuracy > 0.85 if has_input_drift else routed_accuracy < 0.5)
