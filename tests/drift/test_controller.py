"""The drift controller on synthetic evidence, without any model."""

from unittest.mock import Mock

import numpy as np
import pytest

from ocl_recur.concepts.store import ConceptStore
from ocl_recur.drift.controller import DriftController
from ocl_recur.drift.evidence import DriftEvidence
from ocl_recur.drift.profile import ConceptProfile
from ocl_recur.pool.settings import PoolSettings
from ocl_recur.pool.switching import switch_concept

LABEL_NOISE = 0.05


@pytest.fixture(autouse=True)
def disable_explanations(monkeypatch):
    monkeypatch.setattr("ocl_recur.pool.switching.EventExplainer", Mock())


def run_controller(
    visits,
    error_rate=lambda state_concept, true_concept: LABEL_NOISE if state_concept == true_concept else 0.5,
    block_size=16,
    confidence=None,
    capacity=32,
):
    """Run the controller, and return the concept ids and the events.

    Each state is trained on the true concept at its creation, and errs with `error_rate(state_concept, true_concept)`.
    """
    rng, true_concepts = np.random.default_rng(0), np.repeat(*zip(*visits, strict=True))
    store = ConceptStore(None, ConceptProfile(), capacity, [])
    trainer = Mock(**{"estimate_distances.return_value": None})
    controller, concept_by_id = DriftController(store, PoolSettings(), is_classification=True), {0: true_concepts[0]}
    for start in range(0, len(true_concepts), block_size):
        block_concepts = true_concepts[start : start + block_size]
        X = rng.normal(size=(len(block_concepts), 3))
        state_concepts = [concept_by_id[concept.id] for concept in store.concepts]
        error_rates = [[error_rate(state, concept) for state in state_concepts] for concept in block_concepts]
        distances = 1.0 * (rng.random((len(block_concepts), 1)) < error_rates)
        weighted_errors = distances * [confidence(state) if confidence else 0.9 for state in state_concepts]
        row_indices = start + np.arange(len(block_concepts))
        if decision := controller.observe(
            DriftEvidence(
                row_indices, X, 0 * row_indices, weighted_errors, distances, controller.compute_input_likelihoods(X)
            )
        ):
            switch_concept(decision, controller, trainer)
            concept_by_id.setdefault(store.active_concept.id, block_concepts[-1])
    return [concept.id for concept in store.concepts], store.events


def test_stationary_stream_causes_no_event():
    assert run_controller([("a", 20_000)])[1] == []


@pytest.mark.parametrize("block_size", [1, 16, 100])
def test_evolve_and_devolve_are_detected_at_any_block_size(block_size):
    _, events = run_controller([("a", 1000), ("b", 1000), ("a", 1000)], block_size=block_size)
    assert [(event.kind, event.source, event.target) for event in events] == [("evolve", 0, 1), ("devolve", 1, 0)]
    for event, change_point in zip(events, (1000, 2000), strict=True):
        assert abs(event.since - change_point) < 20 and change_point <= event.row < change_point + 60 + block_size
    assert events[0].evidence["rise"] > 10 and events[1].evidence["advantage"] > 8


@pytest.mark.parametrize("error", [0.99, 0.8])
def test_unconfident_inaccurate_state_is_never_reactivated(error):
    """With 100 classes, its weighted error is far below that of a confident state with 80% accuracy."""
    _, events = run_controller(
        [("good", 600), ("unconfident", 600), ("good", 3000), ("new", 1000)],
        error_rate=lambda state_concept, true_concept: (
            error if state_concept == "unconfident" else 0.2 if state_concept == true_concept else 0.99
        ),
        confidence=lambda state_concept: 0.01 if state_concept == "unconfident" else 0.9,
    )
    assert [event.target for event in events if event.kind == "devolve"] == [0]
    assert events[-1].kind == "evolve" and events[-1].row > 4200


def test_least_used_concept_is_evicted():
    ids, events = run_controller([("main", 5000), ("x", 300), ("y", 300), ("z", 300)], capacity=3)
    assert [event.source for event in events if event.kind == "evict"] == [1]
    assert ids == [0, 2, 3]
