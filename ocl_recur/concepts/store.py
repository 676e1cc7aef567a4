"""Creation, activation and removal of concepts, shared by the pool, the published methods and the Avalanche plugin.

A visit is a contiguous range of rows during which one concept is active.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np

from ocl_recur.concepts.transitions import TransitionModel
from ocl_recur.events import ConceptInfo, Event, Forecast
from ocl_recur.state import Stateful

MAX_VISIT_HISTORY = 4096  # visits retained for finding the concept of a delayed label's row


@dataclass(eq=False)
class Concept[ProfileT](Stateful, tag="concept"):
    """A concept's model and usage statistics."""

    id: int
    model: Any
    """The learner's `state` and the replay `buffer`."""
    profile: ProfileT
    """Method-specific statistics by which the concept is recognised."""
    row_count: int = 0
    visit_count: int = 0
    """The number of completed visits. `row_count` is their total length."""
    last_active_row: int = 0
    tested_count: int = 0
    mean_error: float = 0.0
    """The mean distance between prediction and label, from 0 to 1. Valid if `tested_count` is positive."""
    named_snapshots: dict[str, Any] = field(default_factory=dict)
    """For each name given by `remember`, a copy of the concept at that time."""
    last_active_date: datetime | None = None
    """The date of `last_active_row`, if known."""

    @property
    def accuracy(self) -> float:
        return 1 - self.mean_error if self.tested_count else 0.0


class ConceptStore[ProfileT](Stateful, tag="store"):
    """The concepts in order of creation, of which one is active. Each switch or removal is appended to `events`."""

    def __init__(self, model: Any, profile: ProfileT, capacity: int, events: list[Event]) -> None:
        self.active_concept = Concept(0, model, profile)
        self.concepts = [self.active_concept]
        self.capacity, self.events = capacity, events
        self.next_id = 1
        self.visit_history = deque([(0, 0)], MAX_VISIT_HISTORY)
        """The start row and the concept id of each visit."""
        self.transitions = TransitionModel()

    def __getitem__(self, id_or_name: int | str) -> Concept[ProfileT]:
        """Return the concept with this id or name, or raise `ValueError`."""
        for concept in self.concepts:
            if id_or_name == concept.id or id_or_name in concept.named_snapshots:
                return concept
        valid_keys = [repr(key) for concept in self.concepts for key in (concept.id, *concept.named_snapshots)]
        raise ValueError(f"there is no concept {id_or_name!r}; the valid ids and names are: {', '.join(valid_keys)}")

    @property
    def visit_start_row(self) -> int:
        """The first row of the current visit."""
        return self.visit_history[-1][0]

    def create_concept(self, model: Any, profile: ProfileT) -> Concept[ProfileT]:
        self.concepts.append(Concept(self.next_id, model, profile))
        self.next_id += 1
        return self.concepts[-1]

    def activate_concept(self, target: Concept[ProfileT], event: Event, is_valid_visit: bool = True) -> None:
        """End the current visit at row `event.since`, start a visit to `target`, and record `event`.

        If `is_valid_visit` is false, the ended visit was a false detection: it is not counted, and the transition that
        started it is redirected to `target`.
        """
        assert event.since is not None
        source, visit_length = self.active_concept, event.since - self.visit_start_row
        if target.visit_count:
            event.away, event.last_date = event.row - target.last_active_row, target.last_active_date
        if is_valid_visit:
            source.row_count, source.visit_count = source.row_count + visit_length, source.visit_count + 1
            source.last_active_row = max(source.last_active_row, event.since - 1)
            self.transitions.record_transition(source.id, target.id, visit_length)
        else:
            self.transitions.correct_last_transition(target.id)
        while self.visit_history and self.visit_history[-1][0] >= event.since:
            self.visit_history.pop()
        self.visit_history.append((event.since, target.id))
        self.active_concept = target
        self.events.append(event)

    def remove_concept(self, concept: Concept[ProfileT], event: Event) -> None:
        """Remove `concept`, and record `event`. If it was active, `event.target` becomes active."""
        self.concepts.remove(concept)
        self.transitions.remove_concept(concept.id)
        if concept is self.active_concept and event.target is not None:
            self.active_concept = self[event.target]
        self.events.append(event)

    def select_eviction_candidate(self, priority: Callable[[Concept[ProfileT]], float]) -> Concept[ProfileT] | None:
        """Return the inactive, unnamed concept of lowest `priority` if the store exceeds its capacity, or else None."""
        candidates = [
            concept for concept in self.concepts if concept is not self.active_concept and not concept.named_snapshots
        ]
        return min(candidates, key=priority, default=None) if len(self.concepts) > self.capacity else None

    def get_concept_ids(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the id of the active concept at each stream position, or -1 before the oldest retained visit."""
        start_rows, concept_ids = np.array([(-1, -1), *self.visit_history]).T
        return concept_ids[np.searchsorted(start_rows, row_indices, side="right") - 1]

    def describe_concept(self, concept: Concept[ProfileT], next_row_index: int) -> ConceptInfo:
        """Return the statistics of `concept`, including the current visit up to `next_row_index`."""
        row_count, visit_count, last_active_row = concept.row_count, concept.visit_count, concept.last_active_row
        if concept is self.active_concept:
            row_count += next_row_index - self.visit_start_row
            visit_count, last_active_row = visit_count + 1, max(next_row_index - 1, 0)
        accuracy = concept.accuracy if concept.tested_count else None
        name = ", ".join(concept.named_snapshots) or None
        return ConceptInfo(concept.id, row_count, visit_count, last_active_row, accuracy, name)

    def forecast_next_concept(self, next_row_index: int) -> Forecast | None:
        return self.transitions.forecast_next_concept(self.active_concept.id, next_row_index - self.visit_start_row)
