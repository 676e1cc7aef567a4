import numpy as np
from pytest import approx

from ocl_recur import metrics
from ocl_recur.events import Event


def test_recognition_matches_worked_example():
    result = metrics.recognition([0, 0, 0, 0, 1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 0, 1, 1, 1, 1, 2])
    assert (result.context_f1, result.state_f1, result.matched_states) == approx((0.7386363636, 0.6922077922, 0))
    assert metrics.context_f1(np.arange(6).repeat(50), np.zeros(300)) == approx(0.2857142857)


def test_recognition_allows_different_id_types():
    result = metrics.recognition("aabbaa", [7, 7, 3, 3, 7, 7])
    assert (result.context_f1, result.matched_states, result.context_of) == (1, 2, {7: "a", 3: "b"})


def test_with_hindsight_applies_only_merge_events():
    contexts, states = "aabbaaaa", [0, 0, 1, 1, 2, 2, 3, 3]
    events = [Event("devolve", 1, 1, 0), Event("merge", 6, 3, 2), Event("merge", 7, 2, 0)]
    assert metrics.context_f1(contexts, states) == 0.75
    assert metrics.context_f1(contexts, metrics.with_hindsight(states, events)) == 1
