"""Tests of PEARL's model reuse, and of its two ways to select candidates.

With the default queue, every stored model of a short stream is a candidate, so the selection is tested directly.
"""

import numpy as np
import pytest

from ocl_recur.methods.meta_learning.pearl import LOSSY_COUNTING_INTERVAL, REUSE_WINDOW_SIZE


@pytest.fixture
def method(create_method):
    """Return a PEARL with the members 0, 1 and 2, the stored models 3 to 8, and a queue of one candidate."""
    pearl = create_method("pearl", members=3, candidates=1)
    pearl.stored_members = {member.id: member for member in [pearl.create_member() for _ in range(6)]}
    return pearl


def select_candidate(method, warning_member_id=0):
    method.select_candidates([warning_member_id])
    return [*method.candidate_ids]


def test_stored_models_are_reused_and_then_enable_transition_graph(make_stream, run_method, average_over_seeds):
    def measure_reuse(seed):
        stream = make_stream([0, 1] * 5, visit_rows=256, class_count=12, feature_count=16, std=0.9, seed=seed)
        run, ablated_run = (run_method("pearl", stream, members=3, candidates=candidates) for candidates in (30, 0))
        is_reuse = [event.kind == "devolve" for event in run.switch_events if event.row > 512]
        uses_graph = [event.evidence["by_graph"] for event in run.switch_events]
        assert not ablated_run.get_events("devolve") and not any(uses_graph[:6])
        return np.mean(is_reuse), np.mean(uses_graph[-3:]), run.second_half_accuracy - ablated_run.second_half_accuracy

    reuse_rate, graph_rate, gain = average_over_seeds(measure_reuse)
    assert reuse_rate > 0.8 and graph_rate > 0.5 and gain > 0.04


def test_pattern_matching_prefers_nearest_then_most_frequent_pattern_without_warning_member(method):
    method.pattern_counts = {(0, 1, 3): 9, (4, 5, 6): 9, (1, 2, 7): 1, (1, 2, 8): 2}
    assert select_candidate(method) == [8]
    method.pattern_counts[1, 2, 7] = 3
    assert select_candidate(method) == [7]
    assert select_candidate(method, warning_member_id=2) == [3]


def test_transition_graph_selects_most_frequent_successor_while_reuse_rate_is_high(method):
    method.pattern_counts = {(1, 2, 8): 1, (0, 2, 7): 1}
    method.transition_graph.add_transition(0, 4)
    method.transition_graph.add_transition(0, 5, count=2)
    assert select_candidate(method) == [8]
    method.reuse_history.extend([True] * REUSE_WINDOW_SIZE)
    assert select_candidate(method) == [5]
    assert select_candidate(method, warning_member_id=1) == [7]  # it has no successor
    method.reuse_history.extend([False] * REUSE_WINDOW_SIZE)
    assert select_candidate(method) == [8]


def test_lossy_counting_drops_rare_transitions(method):
    method.transition_graph.add_transition(0, 4)
    method.transition_graph.add_transition(0, 5, count=2)
    for _ in range(LOSSY_COUNTING_INTERVAL):
        select_candidate(method)
    assert method.transition_graph.compute_transition_probabilities(0) == {5: 1}


def test_candidate_must_exceed_kappa_of_member_by_margin(make_stream, run_method):
    stream = make_stream([0, 1, 0], visit_rows=300, class_count=12, feature_count=16, label_noise=0.2)
    run, strict_run = (run_method("pearl", stream, members=3, margin=margin) for margin in (0.1, 1))
    assert run.get_events("devolve") and not strict_run.get_events("devolve")
