"""Application of a drift controller's decision, shared by the pool and the Avalanche plugin."""

import numpy as np

from ocl_recur.concepts.store import Concept, ConceptStore
from ocl_recur.drift.controller import DriftController
from ocl_recur.drift.evidence import SwitchDecision
from ocl_recur.drift.profile import ConceptProfile
from ocl_recur.events import Event
from ocl_recur.pool.explain.explainer import EventExplainer
from ocl_recur.pool.explain.unlabelled_buffer import UnlabelledBuffer
from ocl_recur.pool.trainer import PoolTrainer

# Times the store's capacity: an absence of this many of a concept's own visit lengths is too long for a cycle.
MAX_ABSENCE_MULTIPLIER = 3
PROTECTED_CONCEPT_DIVISOR = 8  # the most recent capacity / 8 concepts are never evicted as non-recurring


def switch_concept(
    decision: SwitchDecision,
    controller: DriftController,
    trainer: PoolTrainer,
    unlabelled_buffer: UnlabelledBuffer | None = None,
) -> None:
    """Apply `decision` to the store, the drift statistics, and the models and buffers, in that order.

    Then date the new events, and explain an evolve or a devolve.
    """
    store = controller.store
    change = decision.change
    row_index = decision.row_index
    source, class_masks = store.active_concept, controller.compute_class_masks()
    explainer = EventExplainer(decision, trainer, unlabelled_buffer)
    first_event_index = len(store.events)
    target = (
        store.create_concept(trainer.create_untrained_model(), ConceptProfile())
        if change.target_id is None
        else store[change.target_id]
    )
    inherited_classes = None
    if change.target_id is not None and class_masks is not None:
        inherited_classes = np.flatnonzero(class_masks.unseen_mask[store.concepts.index(target)])

    store.activate_concept(
        target,
        Event(decision.kind, row_index, source.id, target.id, change.start_row, change.test_statistics),
        decision.is_valid_visit,
    )
    if decision.kind == "drop":
        store.remove_concept(source, store.events.pop())
    elif not source.visit_count and not source.named_snapshots and source is not target:
        # The source has had no valid visit, so it was never a distinct concept.
        row_count = max(change.start_row - decision.rollback_row, 0)
        store.remove_concept(source, Event("merge", row_index, source.id, target.id, evidence={"rows": row_count}))
    elif evicted := _select_concept_to_evict(store, controller.next_row_index):
        store.remove_concept(
            evicted,
            Event(
                "evict",
                row_index,
                evicted.id,
                evidence={"rows": evicted.row_count, "last_visit": evicted.last_active_row},
            ),
        )

    controller.apply_decision(decision)
    if inherited_classes is not None:
        controller.reset_class_errors(inherited_classes.tolist())
    trainer.apply_decision(decision, source, inherited_classes)
    if source in store.concepts and (distances := trainer.estimate_distances(source)) is not None:
        source.mean_error = controller.error_scaler.compute_mean_error(distances)

    if decision.is_valid_visit:
        source.last_active_date = explainer.get_row_date(source.last_active_row)
    for event in store.events[first_event_index:]:
        event.date = explainer.get_row_date(row_index)
    if decision.kind in ("evolve", "devolve"):
        explainer.explain_event(store.events[first_event_index])


def _select_concept_to_evict(store: ConceptStore, next_row_index: int) -> Concept | None:
    """Return the concept to evict, or None if there is none.

    The default is the concept with the longest absence relative to its row count, so a long season outlasts a short
    trend. In a cycle of more concepts than the capacity, however, that concept is the next to recur. So unless it is
    long overdue, a recent concept that has never recurred is evicted instead.
    """

    def compute_retention_score(concept: Concept) -> float:
        return concept.row_count / (concept.row_count + next_row_index - concept.last_active_row + 1)

    candidate = store.select_eviction_candidate(compute_retention_score)
    if candidate is None or compute_retention_score(candidate) * MAX_ABSENCE_MULTIPLIER * store.capacity < 1:
        return candidate
    evictable = sorted(
        (concept for concept in store.concepts if concept is not store.active_concept and not concept.named_snapshots),
        key=lambda concept: concept.last_active_row,
    )
    single_visit_concepts = [
        concept
        for concept in evictable[: -max(store.capacity // PROTECTED_CONCEPT_DIVISOR, 1)]
        if concept.visit_count == 1
    ]
    median_row_count = np.median([concept.row_count for concept in single_visit_concepts] or 0)
    return next(
        (concept for concept in reversed(single_visit_concepts) if concept.row_count <= 2 * median_row_count), candidate
    )
