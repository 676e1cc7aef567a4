"""Each kind of transition and recurrence has the property that defines it."""

from itertools import pairwise

import numpy as np
import pytest

from ocl_recur.streams import Scenario, load_scenario

FLIPPED_LABELS = {"relabel": {0: 1, 1: 0}}


def create_sine_scenario(concepts, **schedule):
    return Scenario(source={"generator": "sine"}, concepts=concepts, schedule=schedule)


def compute_flipped_mask(X, y):
    """Return a mask of the rows whose label is the opposite of sine variant 0."""
    return y != (X[:, 0] < np.sin(X[:, 1]))


def concatenate_chunk_field(scenario, name):
    return np.concatenate([getattr(chunk, name) for chunk in scenario.chunks()])


def compute_recurrence_intervals(scenario, concept):
    return set(np.diff([visit.start for visit in scenario.visits if visit.concept == concept]))


def test_abrupt_transition_switches_between_consecutive_rows():
    X, y, concept = create_sine_scenario([{}, FLIPPED_LABELS], order=[[0, 5000], [1, 300], [0, 10]]).arrays()
    assert concept.tolist() == [0] * 5000 + [1] * 300 + [0] * 10
    assert (compute_flipped_mask(X, y) == concept).all()


def test_gradual_transition_interleaves_concepts_with_rising_frequency():
    scenario = create_sine_scenario(
        [{}, FLIPPED_LABELS], order=[[0, 4000], [1, 4000]], transition="gradual", width=4000
    )
    X, y, concept = scenario.arrays()
    assert (compute_flipped_mask(X, y) == concept).all()
    assert not concept[:2000].any() and concept[6000:].all()
    assert concept[2000:6000].reshape(4, -1).mean(axis=1) == pytest.approx([0.125, 0.375, 0.625, 0.875], abs=0.05)
    assert concept.sum() == 4000
    assert concatenate_chunk_field(scenario, "visit").tolist() == [0] * 4000 + [1] * 4000


def test_incremental_transition_interpolates_rotation():
    """Each row has the interpolated angle of its step, whereas a gradual transition would mix the two end angles."""
    points = np.tile([[1.0, 0], [-1, 0], [0, 1], [0, -1]], (2000, 1))
    X, y, _ = Scenario(
        source={"data": (points, np.tile([0, 2, 1, 3], 2000))},
        concepts=[{"rotate": 300}, {"rotate": 20}],
        schedule={"order": [[0, 2000], [1, 2000]], "transition": "incremental", "width": 2000},
    ).arrays()
    angle = (np.angle(X[:, 0] + 1j * X[:, 1], deg=True) - 90 * y + 180) % 360 - 180
    assert angle == pytest.approx(np.interp(np.arange(4000), [1000, 3000], [-60, 20]), abs=2)


@pytest.mark.parametrize("new_concept", [FLIPPED_LABELS, {"variant": 1}])
def test_incremental_transition_moves_boundary_for_discrete_parameters(new_concept):
    X, y, _ = create_sine_scenario(
        [{}, new_concept], order=[[0, 10_000], [1, 10_000]], transition="incremental", width=10_000
    ).arrays()
    for start, progress in ((7000, 0.2), (10_000, 0.5), (13_000, 0.8)):
        x, is_new = X[start : start + 100, 0], compute_flipped_mask(X, y)[start : start + 100]
        assert x[is_new].max() <= x[~is_new].min() + 1e-3
        assert x[is_new].max() == pytest.approx(progress, abs=0.1)


def test_partial_recurrence_restricts_inputs_and_keeps_labelling_function():
    scenario = load_scenario("sine-partial")
    X, _, _ = scenario.arrays()
    max_inputs = [
        [X[visit.start : visit.start + visit.rows, 0].max() for visit in scenario.visits if visit.concept == concept_id]
        for concept_id in (0, 1)
    ]
    assert max_inputs[0] == pytest.approx([1, *[0.4] * 5], abs=0.04)
    assert max_inputs[1] == pytest.approx([1] * 6, abs=0.04)
    X, y, concept = create_sine_scenario([{"partial": 0.4}, FLIPPED_LABELS]).arrays()
    assert (compute_flipped_mask(X, y) == concept).all()


def test_evolving_concept_changes_on_each_visit_while_other_is_constant():
    X, y, _ = create_sine_scenario(
        [{"evolves": FLIPPED_LABELS}, {}], recurrence="periodic", visits=5, rows=2000
    ).arrays()
    flipped_fractions = compute_flipped_mask(X, y).reshape(5, 2, -1).mean(axis=2)
    assert flipped_fractions[:, 0] == pytest.approx([0, 0.25, 0.5, 0.75, 1], abs=0.03)
    assert not flipped_fractions[:, 1].any()


def test_periodic_concepts_recur_at_one_interval():
    scenario = create_sine_scenario(4, recurrence="periodic", visits=8, rows=[50, 500])
    assert [visit.concept for visit in scenario.visits] == [0, 1, 2, 3] * 8
    assert len(set().union(*(compute_recurrence_intervals(scenario, concept) for concept in range(4)))) == 1


def test_semi_periodic_schedule_has_exactly_one_periodic_concept():
    scenario = create_sine_scenario(4, recurrence="semi-periodic", visits=12, rows=[50, 500])
    assert len(compute_recurrence_intervals(scenario, 0)) == 1
    assert all(len(compute_recurrence_intervals(scenario, concept)) > 3 for concept in (1, 2, 3))


def test_random_recurrence_has_no_period_and_no_fixed_successor():
    scenario = create_sine_scenario(4, visits=30, rows=100)
    order = [visit.concept for visit in scenario.visits]
    assert all(len(compute_recurrence_intervals(scenario, concept)) > 3 for concept in range(4))
    assert set(pairwise(order)) == {(a, b) for a in range(4) for b in range(4) if a != b}
    assert np.bincount(order).tolist() == [30] * 4


@pytest.mark.parametrize("is_transient_only", [True, False])
def test_transients_are_short_runs_of_another_concept_within_visit(is_transient_only):
    scenario = create_sine_scenario(
        [{}, {**FLIPPED_LABELS, "blip": is_transient_only}], rows=3000, blips=12, blip_rows=7
    )
    X, y, concept = scenario.arrays()
    edges = np.flatnonzero(np.diff(concept != concatenate_chunk_field(scenario, "visit"))).reshape(-1, 2)
    assert np.diff(edges).ravel().tolist() == [7] * 12
    assert (compute_flipped_mask(X, y) == concept).all()
    assert {visit.concept for visit in scenario.visits} == ({0} if is_transient_only else {0, 1})


def test_absent_class_does_not_occur_even_with_label_noise():
    _, y, _ = Scenario(
        source={"generator": "clusters", "options": {"n_classes": 3}},
        schedule={"rows": 6000, "absent": [{"label": 1, "start": 1000, "end": 5000}]},
        label_noise=0.3,
    ).arrays()
    assert set(y[1000:5000]) == {0, 2}
    assert 1 in y[970:1000] and 1 in y[5000:5030]


def test_transition_width_is_limited_by_visit_lengths():
    _, _, concept = create_sine_scenario(3, visits=20, rows=[1, 9], transition="gradual", width=1000).arrays()
    _, _, abrupt_concept = create_sine_scenario(3, visits=20, rows=[1, 9]).arrays()
    assert np.bincount(concept).tolist() == np.bincount(abrupt_concept).tolist()


def test_incremental_transition_falls_back_when_slice_has_no_allowed_class():
    _, y, _ = Scenario(
        source={"generator": "digits", "options": {"size": 4}},
        concepts=[{}, {"permute": True}],
        schedule={"visits": 1, "rows": 400, "transition": "incremental", "width": 400, "absent": [{"label": 0}]},
    ).arrays()
    assert set(y) == set(range(1, 10))
