"""Tests of each explicit-handling method's defining mechanism, compared with an ablation where there is one."""

import numpy as np
from river.naive_bayes import GaussianNB


def test_learnpp_nse_upweights_old_members_when_their_concept_recurs(make_stream, run_method, average_over_seeds):
    def measure_gain(seed):
        stream = make_stream([0, 1, 0], visit_rows=[1536, 512, 384], class_count=8, feature_count=32, std=2, seed=seed)
        large_run, small_run = (run_method("learnpp-nse", stream, members=members, online=False) for members in (48, 3))
        return (large_run.is_correct.astype(int) - small_run.is_correct)[-256:].mean()

    assert average_over_seeds(measure_gain) > 0.015


def test_learnpp_nse_adapts_within_batch_only_if_online(make_stream, run_method, average_over_seeds):
    def measure_gain(seed):
        stream = make_stream([0, 1, 0, 1], has_input_drift=False, seed=seed)
        return (
            run_method("learnpp-nse", stream).is_correct.mean()
            - run_method("learnpp-nse", stream, online=False).is_correct.mean()
        )

    assert average_over_seeds(measure_gain) > 0.1


def test_dynse_selects_different_models_in_different_regions(make_stream, run_method, average_over_seeds):
    """The third concept equals the first in one half-plane and the second in the other, so it is not linear."""

    def measure_accuracies(seed):
        stream = make_stream(
            [0, 1, 0],
            visit_rows=[260, 260, 200],
            class_count=2,
            feature_count=2,
            has_input_drift=False,
            label_noise=0,
            seed=seed,
        )
        stream.X[:] = np.random.default_rng(seed).normal(size=stream.X.shape)
        is_flipped = (stream.concept == 1) | ((np.arange(len(stream.y)) >= 520) & (stream.X[:, 1] > 0))
        stream.y[:] = (stream.X[:, 0] > 0) ^ is_flipped
        runs = (run_method("dynse", stream, arguments={"learner": GaussianNB()}, neighbours=count) for count in (9, 96))
        return [run.is_correct[-100:].mean() for run in runs]

    local_accuracy, global_accuracy = average_over_seeds(measure_accuracies)
    assert local_accuracy > global_accuracy + 0.15


def test_graphpool_markov_chain_predicts_next_concept(make_stream, run_method, average_over_seeds):
    def measure_accuracies(seed):
        stream = make_stream(
            [0, 0, 1] + [0, 1] * 6,
            visit_rows=[2] + [64] * 14,
            class_count=2,
            has_input_drift=False,
            label_noise=0,
            seed=seed,
        )
        stream.y[:2] = 0, 1  # each new class ends a block, so the batches then coincide with the visits
        return [
            run_method("graphpool", stream, voting=voting, scout=False).second_half_accuracy for voting in (True, False)
        ]

    accuracy, ablated_accuracy = average_over_seeds(measure_accuracies)
    assert accuracy > 0.7 and ablated_accuracy < 0.3


def test_graphpool_merges_concepts_that_match_one_batch(make_stream, run_method, average_over_seeds):
    """At this high significance level, sampling noise alone creates concepts."""

    def count_merges(seed):
        return len(
            run_method(
                "graphpool", make_stream([0], visit_rows=3000, seed=seed), significance=0.1, scout=False
            ).get_events("merge")
        )

    assert average_over_seeds(count_merges, seed_multiplier=2) > 0.5


def test_pmrcd_splits_conflated_concepts(make_stream, run_method, average_over_seeds):
    """With `tolerance=1`, every batch is assigned to an existing concept. The replay buffer holds one batch."""

    def measure_context_f1(seed):
        stream = make_stream([0, 1] * 3, visit_rows=384, has_input_drift=False, seed=seed)
        return [
            run_method("pmrcd", stream, tolerance=1, split=split, scout=False, arguments={"memory": 64}).context_f1
            for split in (0.4, 1)
        ]

    context_f1, ablated_f1 = average_over_seeds(measure_context_f1)
    assert context_f1 > ablated_f1 + 0.04


def test_pmrcd_merges_nearest_concepts_at_max_concepts(make_stream, run_method):
    run = run_method("pmrcd", make_stream(range(5), visit_rows=256), arguments={"max_concepts": 3})
    assert len(run.model.concepts) == 3 and run.get_events("merge") and not run.get_events("evict")


def test_ase_stops_growing_without_new_concepts(make_stream, run_method, average_over_seeds):
    """With `members=4`, each admission after the fourth causes an eviction."""

    def count_evictions(seed):
        stream = make_stream([0, 1, 0, 1], visit_rows=640, seed=seed)
        return [len(run_method("ase", stream, members=4, sized=sized).get_events("evict")) for sized in (True, False)]

    eviction_count, ablated_eviction_count = average_over_seeds(count_evictions)
    assert eviction_count < 5 and ablated_eviction_count > 14


def test_ase_admits_model_of_new_concept_and_weights_it_by_divergence(make_stream, run_method, average_over_seeds):
    def measure_accuracies(seed):
        stream = make_stream([0, 1, 2, 0], visit_rows=[256, 512, 512, 384], has_input_drift=False, seed=seed)
        runs = (
            run_method("ase", stream, online=False),
            run_method("ase", stream, online=False, sized=False, temperature=1e6),
        )
        return [run.is_correct[-200:].mean() for run in runs]

    weighted_accuracy, uniform_accuracy = average_over_seeds(measure_accuracies)
    assert weighted_accuracy > 0.85 and uniform_accuracy < 0.6
