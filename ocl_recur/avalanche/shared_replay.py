"""Replay across the buffers of compatible concepts, and the division of a memory budget among all buffers."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
from scipy.special import entr

from ocl_recur.avalanche.label_agreement import are_concepts_compatible, sample_buffer
from ocl_recur.concepts.budget import distribute_capacity
from ocl_recur.concepts.buffers import ReplayBuffer
from ocl_recur.concepts.store import Concept, ConceptStore
from ocl_recur.rows import Rows, joined
from ocl_recur.state import Stateful

RETEST_GROWTH_FACTOR = 3  # compatibility is tested again when the row count has grown by this factor
# The budget is reallocated when the active concept's effective class count has grown by this factor.
REALLOCATION_GROWTH_FACTOR = 1.25


def compute_effective_class_count(replay_buffer: ReplayBuffer) -> float:
    """Return the exponential of the label entropy of `replay_buffer`, to which rare classes add little.

    It weights a concept's capacity and replay rate, since rapid changes may be detected as one concept of many classes.
    """
    return float(np.exp(entr(np.bincount(replay_buffer.get_rows().y) / max(len(replay_buffer), 1)).sum()))


class SharedReplay(Stateful, tag="shared-replay"):
    """Samples rows from the buffers of the active concept and of the concepts compatible with it.

    `capacity` is the total capacity of all concepts' buffers, or None if there is no budget.
    """

    active_fraction: ClassVar[float] = 0.0  # `sample` already gives a new concept the same rate as an old one

    def __init__(self, store: ConceptStore, rng: np.random.Generator, capacity: int | None) -> None:
        self.store, self.rng, self.capacity = store, rng, capacity
        self.replay_buffers, self.sampling_probabilities = [store.active_concept.model.buffer], np.ones(1)
        """The active concept's buffer followed by the compatible concepts', and the probability of sampling each."""
        self.allocated_class_count = 0.0
        """The active concept's weight in the last `allocate_capacity`."""
        self.compatible_ids: list[int] = []
        """The ids of the stored concepts that are compatible with the active one."""
        self.compatibility_cache: dict[frozenset[int], tuple[bool, int]] = {}
        """For each pair of ids: whether they are compatible, and the smaller of their row counts at that test."""

    def __len__(self) -> int:
        return len(self.active_buffer)

    @property
    def active_buffer(self) -> ReplayBuffer:
        return self.store.active_concept.model.buffer

    @property
    def penalty_ids(self) -> list[int]:
        return [self.store.active_concept.id, *self.compatible_ids]

    def update_compatible_concepts(self, has_same_inputs: Callable[[Concept], bool]) -> None:
        """Update the set of concepts that are compatible with the active one, and the sampling probabilities.

        `has_same_inputs(concept)` returns whether the input distribution of `concept` equals the active concept's.
        """
        active_concept, self.compatible_ids = self.store.active_concept, []
        for concept in self.store.concepts:
            buffers = active_concept.model.buffer, concept.model.buffer
            if concept is not active_concept and all(buffers):
                pair = frozenset((active_concept.id, concept.id))
                is_compatible, tested_row_count = self.compatibility_cache.get(pair, (False, 0))
                row_count = min(buffer.seen_count for buffer in buffers)
                if row_count >= RETEST_GROWTH_FACTOR * tested_row_count:
                    first, second = (sample_buffer(buffer, self.rng) for buffer in buffers)
                    is_compatible = are_concepts_compatible(first, second, has_same_inputs(concept))
                    self.compatibility_cache[pair] = is_compatible, row_count
                if is_compatible:
                    self.compatible_ids.append(concept.id)
        replayed_ids = [active_concept.id, *self.compatible_ids]
        self.replay_buffers = [self.store[concept_id].model.buffer for concept_id in replayed_ids]
        class_counts = np.array([compute_effective_class_count(buffer) for buffer in self.replay_buffers])
        self.sampling_probabilities = class_counts / class_counts.sum()
        if class_counts[0] > REALLOCATION_GROWTH_FACTOR * self.allocated_class_count:
            self.allocate_capacity()

    def allocate_capacity(self) -> None:
        """Divide `capacity` among all buffers in proportion to their effective class counts.

        The active concept gets at least the median weight, because it may not have seen all its classes yet.
        """
        if self.capacity:
            buffers = [concept.model.buffer for concept in self.store.concepts]
            weights = np.array([compute_effective_class_count(buffer) for buffer in buffers])
            active_index = self.store.concepts.index(self.store.active_concept)
            weights[active_index] = max(weights[active_index], np.quantile(weights, 0.5, method="higher"))
            self.allocated_class_count = weights[active_index]
            distribute_capacity(buffers, self.capacity, weights)

    def sample(self, count: int, rng: np.random.Generator) -> Rows:
        """Return `count` rows drawn with replacement from the active and the compatible concepts' buffers."""
        active_buffer, buffers = self.active_buffer, self.replay_buffers
        # During a concept switch, `buffers` is outdated until `update_compatible_concepts` runs.
        if not self.compatible_ids or active_buffer is not buffers[0]:
            return active_buffer.sample(count, rng)
        sizes = rng.multinomial(count, self.sampling_probabilities).tolist()
        return joined([buffer.sample(size, rng) for buffer, size in zip(buffers, sizes, strict=True) if size])

    def sample_active_concept(self, count: int, rng: np.random.Generator) -> Rows:
        return self.active_buffer.sample(count, rng)

    def transfer_rows(self, removed_concept: Concept, previous_concept: Concept, change_row: int) -> None:
        """Preserve the rows of `removed_concept`, merged or evicted when `previous_concept` ended at `change_row`.

        If it was compatible with `previous_concept`, that concept gets its rows. If it is `previous_concept` itself, it
        may have been a mixture of two others, so the active concept gets only the classes that no other buffer has.
        """
        self.compatibility_cache = {
            pair: result for pair, result in self.compatibility_cache.items() if removed_concept.id not in pair
        }
        rows = removed_concept.model.buffer.get_rows()
        if removed_concept is previous_concept:
            stored_labels = np.concatenate([concept.model.buffer.get_rows().y for concept in self.store.concepts])
            self.store.active_concept.model.buffer.add(
                rows[~np.isin(rows.y, stored_labels) & (rows.row < change_row)], self.rng
            )
        elif removed_concept.id in self.compatible_ids:
            buffer, capacity = previous_concept.model.buffer, previous_concept.model.buffer.capacity
            buffer.resize(len(buffer) + len(rows))  # a full reservoir would discard most of the rows
            buffer.add(rows, self.rng)
            buffer.resize(self.capacity or capacity)
