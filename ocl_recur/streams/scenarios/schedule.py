"""The schedule of a scenario: the order and lengths of the visits, the transitions between them, and transients.

A transient, or `blip` in a scenario file, is a short run of another concept inside a visit.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ocl_recur.streams.scenarios.schema import find_choice_index
from ocl_recur.streams.scenarios.spec import MAX_ROWS, MAX_VISITS, ScheduleSpec

# Long enough for a network to learn a simple concept, and variable so that a model cannot exploit a fixed period.
DEFAULT_VISIT_ROW_RANGE = (500, 1500)
# An incremental transition advances in discrete steps, since generating rows in batches is much faster.
MAX_TRANSITION_STEPS = 100
TRANSITION_STEP_ROWS = 10
NO_TRANSIENT = -1


class Visit(NamedTuple):
    """A run of rows of one concept: the concept id, the index of the first row, and the number of rows."""

    concept: int
    start: int
    rows: int


class RowGroup(NamedTuple):
    """Rows of a chunk that are sampled from the same distribution."""

    row_indices: np.ndarray
    """The indices of the rows within the chunk."""
    visit_index: int
    """The index, in the whole stream, of the visit whose concept generates the rows."""
    transition_progress: float
    """The progress, from 0 to 1, of an incremental transition from that visit's concept to the next visit's."""
    transient_concept: int
    """The concept of the transient that contains the rows, or `NO_TRANSIENT`."""
    absence_indices: list[int]
    """The indices of the entries of `schedule.absent` that apply to the rows."""


def sample_visit_order(
    spec: ScheduleSpec, concept_names: Sequence[str], regular_concepts: Sequence[int], rng: np.random.Generator
) -> list[int]:
    """Return the concept id of each visit: `spec.order` if it is set, and otherwise `spec.visits` cycles.

    A cycle has each of `regular_concepts` once, and consecutive visits always differ (figure 2 of the survey).
    """
    if spec.order:
        order = [
            find_choice_index(
                concept, concept_names if isinstance(concept, str) else range(len(concept_names)), "concept"
            )
            for concept, _ in spec.order
        ]
        if 0 in np.diff(order):
            raise ValueError("schedule.order has consecutive visits of the same concept: merge them")
        return order
    if not regular_concepts:
        raise ValueError("at least one concept must have blip = false")
    if len(regular_concepts) == 1:
        if spec.visits > 1 and "visits" in spec.model_fields_set:
            raise ValueError(f"schedule.visits must be 1 for a single concept; got {spec.visits}. Set schedule.rows")
        return list(regular_concepts)
    if (visit_count := spec.visits * len(regular_concepts)) > MAX_VISITS:
        raise ValueError(f"the schedule has {visit_count:,} visits, and the limit is {MAX_VISITS:,}")
    if spec.recurrence == "semi-periodic" and len(regular_concepts) < 3:
        raise ValueError(
            f"semi-periodic recurrence needs at least 3 concepts (1 periodic, 2 random); got {len(regular_concepts)}"
        )
    periodic_count = {"periodic": len(regular_concepts), "semi-periodic": 1, "random": 0}[spec.recurrence]
    order = []
    while len(order) < visit_count:
        cycle = [*regular_concepts[:periodic_count], *rng.permutation(regular_concepts[periodic_count:]).tolist()]
        if not order or cycle[0] != order[-1]:
            order += cycle
    return order


def sample_visit_lengths(spec: ScheduleSpec, visit_concepts: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """Return the number of rows of each visit, from `spec.order` or sampled uniformly from `spec.rows`."""
    if spec.order:
        return np.array([row_count for _, row_count in spec.order])
    min_rows, max_rows = (spec.rows, spec.rows) if isinstance(spec.rows, int) else spec.rows or DEFAULT_VISIT_ROW_RANGE
    if spec.recurrence == "random":
        return rng.integers(min_rows, max_rows, len(visit_concepts), endpoint=True)
    # All cycles have the same length, so that a concept that is periodic in visits is also periodic in rows.
    cycle_lengths = rng.integers(min_rows, max_rows, len(set(visit_concepts)), endpoint=True)
    lengths = np.tile(cycle_lengths, (len(visit_concepts) // len(cycle_lengths), 1))
    if spec.recurrence == "semi-periodic":
        lengths[:, 1:] = rng.permuted(lengths[:, 1:], axis=1)
    return lengths.ravel()


@lru_cache(maxsize=1)  # consecutive chunks request the mask of the same wide transition
def _sample_new_concept_mask(half_width: int, seed: tuple[int, ...]) -> np.ndarray:
    """Return a mask of the new concept's rows in a gradual transition: exactly half, with rising density."""
    scores = np.linspace(0, 1, 2 * half_width) - np.random.default_rng(seed).random(2 * half_width)
    return scores > np.median(scores)


class ConceptSchedule:
    """Maps row indices to concepts. Its memory grows with the number of visits, not of rows.

    Transients use `transient_only_concepts` if there are any, and otherwise the visited concepts.
    """

    def __init__(
        self,
        spec: ScheduleSpec,
        visit_concepts: Sequence[int],
        visit_lengths: np.ndarray,
        transient_only_concepts: Sequence[int],
        seed: list[int],
    ) -> None:
        self.spec, self.visit_concepts, self.seed = spec, np.array(visit_concepts), seed
        self.visit_starts = np.concatenate([[0], visit_lengths.cumsum()])
        self.row_count = int(self.visit_starts[-1])
        if self.row_count > MAX_ROWS:
            raise ValueError(f"the schedule has {self.row_count:,} rows, and the limit is {MAX_ROWS:,}")
        # A transition is centred on the boundary between two visits, and covers at most half of each.
        max_widths = np.minimum(visit_lengths[1:], visit_lengths[:-1])
        half_widths = np.minimum(max_widths, 0 if spec.transition == "abrupt" else spec.width) // 2
        self.transition_half_widths = np.concatenate([[0], half_widths, [0]])  # aligned with `visit_starts`
        self.absence_ranges = [(absence.start, absence.end or self.row_count) for absence in spec.absent]
        self.transient_starts, self.transient_concepts = self._sample_transients(visit_lengths, transient_only_concepts)

    @property
    def visits(self) -> list[Visit]:
        return list(
            map(Visit, self.visit_concepts.tolist(), self.visit_starts.tolist(), np.diff(self.visit_starts).tolist())
        )

    def _sample_transients(
        self, visit_lengths: np.ndarray, transient_only_concepts: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the first row and the concept of each transient, in stream order.

        A transient is at least its own length away from transitions and other transients. The first entry is a
        sentinel that ends before row 0, so that every row has a preceding entry.
        """
        rng, length = np.random.default_rng(self.seed), self.spec.blip_rows
        stable_lengths = visit_lengths - self.transition_half_widths[:-1] - self.transition_half_widths[1:]
        slot_counts = np.maximum(stable_lengths - length, 0) // (2 * length)
        if self.spec.blips > (max_count := slot_counts.sum()):
            raise ValueError(f"schedule.blips must be at most {max_count:,} for these visits; got {self.spec.blips:,}")
        slots = np.sort(rng.choice(max_count, self.spec.blips, replace=False))
        visit_indices = np.searchsorted(slot_counts.cumsum(), slots, "right")
        slots_in_visit = slots - (slot_counts.cumsum() - slot_counts)[visit_indices]
        candidates = list(transient_only_concepts) or np.unique(self.visit_concepts).tolist()
        concepts = [NO_TRANSIENT]
        for visit_concept in self.visit_concepts[visit_indices]:
            if candidates == [visit_concept]:
                raise ValueError("schedule.blips requires a second concept")
            concepts.append(rng.choice([candidate for candidate in candidates if candidate != visit_concept]))
        stable_starts = self.visit_starts[visit_indices] + self.transition_half_widths[visit_indices]
        starts = stable_starts + length * (2 * slots_in_visit + 1)
        return np.concatenate([[-length], starts]), np.array(concepts)

    def assign_rows(self, start_row: int, end_row: int) -> tuple[np.ndarray, np.ndarray, list[RowGroup]]:
        """Assign the rows from `start_row` up to `end_row` (exclusive) to concepts.

        Return the true concept of each row, the concept of the visit that contains each row, and the rows grouped by
        the distribution from which they are sampled.
        """
        rows, half_widths = np.arange(start_row, end_row), self.transition_half_widths
        enclosing_visits = np.searchsorted(self.visit_starts, rows, "right") - 1
        # The boundary whose transition can contain the row: the start of its visit, or else the start of the next.
        boundaries = enclosing_visits + (rows - self.visit_starts[enclosing_visits] >= half_widths[enclosing_visits])
        offsets, widths = rows - self.visit_starts[boundaries] + half_widths[boundaries], 2 * half_widths[boundaries]
        is_in_transition = (offsets >= 0) & (offsets < widths)
        source_visits, progress = np.where(is_in_transition, boundaries - 1, enclosing_visits), np.zeros(len(rows))
        if self.spec.transition == "gradual":
            for boundary in np.unique(boundaries[is_in_transition]).tolist():
                row_mask = is_in_transition & (boundaries == boundary)
                is_new_concept = _sample_new_concept_mask(int(half_widths[boundary]), (*self.seed, boundary))
                source_visits[row_mask] += is_new_concept[offsets[row_mask]]
        elif is_in_transition.any():
            offsets, widths = offsets[is_in_transition], widths[is_in_transition]
            step_counts = np.clip(widths // TRANSITION_STEP_ROWS, 1, MAX_TRANSITION_STEPS)
            progress[is_in_transition] = (offsets * step_counts // widths + 0.5) / step_counts
        latest_transients = np.searchsorted(self.transient_starts, rows, "right") - 1
        is_in_transient = rows < self.transient_starts[latest_transients] + self.spec.blip_rows
        transient_concepts = np.where(is_in_transient, self.transient_concepts[latest_transients], NO_TRANSIENT)
        # The set of absent classes is constant between consecutive bounds of the absences.
        absence_periods = np.searchsorted(np.unique(self.absence_ranges), rows, "right")

        keys = np.stack([transient_concepts, absence_periods, progress, source_visits])
        order = np.lexsort(keys)
        row_groups = []
        for indices in np.split(order, np.flatnonzero(np.diff(keys[:, order]).any(axis=0)) + 1):
            first = indices[0]
            absences = [index for index, (start, end) in enumerate(self.absence_ranges) if start <= rows[first] < end]
            row_groups.append(
                RowGroup(
                    indices, int(source_visits[first]), float(progress[first]), int(transient_concepts[first]), absences
                )
            )
        concepts = self.visit_concepts[source_visits if self.spec.transition == "gradual" else enclosing_visits]
        true_concepts = np.where(transient_concepts == NO_TRANSIENT, concepts, transient_concepts)
        return true_concepts, self.visit_concepts[enclosing_visits], row_groups
