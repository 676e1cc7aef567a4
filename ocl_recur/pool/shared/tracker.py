"""The concepts of a shared network. Each is a context with a labelling. This module holds no network."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ocl_recur.concepts.buffers import ReplayBuffer
from ocl_recur.concepts.store import MAX_VISIT_HISTORY, Concept, ConceptStore
from ocl_recur.events import Event
from ocl_recur.methods.base import Setup
from ocl_recur.pool.shared.contexts import ContextChange, ContextTracker
from ocl_recur.pool.shared.explanation import explain_switch
from ocl_recur.pool.shared.labellings import MIN_VISIT_ROWS, LabellingTracker
from ocl_recur.pool.shared.readout import Readout
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

if TYPE_CHECKING:
    from ocl_recur.networks.torch.labelling_heads import LabellingHeads

DELETED_HEAD = -1
RARE_CLASS_RATIO = 0.1  # of the uniform frequency: a network may have forgotten a rarer class, which is no conflict


@dataclass
class ConceptKey(Stateful, tag="concept-key"):
    """What a shared network stores for a concept, in place of a model."""

    context_id: int
    head: int


class ConceptTracker(Stateful, tag="concept-tracker"):
    """Runs the context and labelling tests, and keeps the store of concepts in step with them."""

    def __init__(self, channel_count: int, max_concepts: int, events: list[Event]) -> None:
        self.store: ConceptStore[None] = ConceptStore(ConceptKey(0, 0), None, max_concepts, events)
        self.contexts, self.labellings = ContextTracker(channel_count), LabellingTracker()
        self.readout = Readout(self.store, self.contexts, self.labellings)
        self.next_row_index = 0
        self.visit_start_rows, self.visit_heads = np.zeros((2, 1), np.int64)
        """The head of the rows from each start on, or `DELETED_HEAD`."""

    def resize(self, class_count: int) -> None:
        if class_count > len(self.labellings.is_seen):
            for part in (self.contexts, self.labellings, self.readout):
                part.resize(class_count)

    def get_row_heads(self, row_indices: np.ndarray) -> np.ndarray:
        return self.visit_heads[np.searchsorted(self.visit_start_rows[1:], row_indices, side="right")]

    def update(self, block: Rows, logits: np.ndarray | None, setup: Setup | None = None) -> int | None:
        """Test `block` for a change, and switch concepts. Return the index of a head that has just been created.

        `logits` is rows × heads × classes, from before the block was trained on. `setup` names the classes in events.
        """
        is_new_row = block.row > np.maximum.accumulate(np.append(self.next_row_index - 1, block.row[:-1]))
        first_new_row, self.next_row_index = self.next_row_index, max(self.next_row_index, int(block.row.max()) + 1)
        if not len(self.labellings.is_seen):
            return None
        self.readout.count_labels(block)
        # A delayed label of an earlier visit is no evidence about the present.
        is_current = block.labelled & (block.row >= self.store.visit_start_row)
        self._credit_delayed_labels(block, block.labelled & ~is_current)
        start_rows = int(block.row[is_current].min(initial=first_new_row)), first_new_row
        evidence: dict[str, float | int | str] = {}
        start_row = created_head = None
        if context_change := self.contexts.update(block.X[is_new_row], block.y[is_current], start_rows):
            start_row = context_change.start_row
            evidence |= {
                "class_frequencies": context_change.label_evidence,
                "appearance": context_change.input_evidence,
            }
            self._apply_context_change(context_change)
        if logits is not None and is_current.any():
            change = self.labellings.update(block.row[is_current], block.y[is_current], logits[is_current])
            if change:
                start_row = change.start_row if start_row is None else min(start_row, change.start_row)
                evidence["labelling"] = change.evidence
                created_head = self.labellings.active_head if change.is_new else None
                self._record_head(change.start_row)
        if start_row is not None:
            self._switch_concept(start_row, evidence, setup)
        return created_head

    def sync_heads(self, heads: "LabellingHeads", created_head: int | None = None) -> bool:
        """Give `heads` a delta for each labelling, and the current mappings. Return whether a delta was reset."""
        reset_heads = [
            *range(heads.count, len(self.labellings.is_used)),
            *([] if created_head is None else [created_head]),
        ]
        for head in reset_heads:
            heads.reset_head(head)
        heads.mappings, heads.active_index = self.labellings.mappings.copy(), self.labellings.active_head
        heads.visit_start_rows, heads.visit_heads = self.visit_start_rows, self.visit_heads
        return bool(reset_heads)

    def sync_buffer(self, buffer: ReplayBuffer, capacity_per_concept: int | None) -> None:
        """Remove the rows of deleted labellings, and resize `buffer` unless `capacity_per_concept` is None."""
        buffer.remove_rows(self.get_row_heads(buffer.get_encoded_rows().row) == DELETED_HEAD)
        if capacity_per_concept is not None:
            buffer.resize(capacity_per_concept * len(self.store.concepts))

    def recall_concept(self, target: Concept[None], requested: int | str) -> None:
        """Activate `target` from the next row on."""
        source = self.store.active_concept
        event = Event(
            "recall", self.next_row_index - 1, source.id, target.id, self.next_row_index, {"asked": requested}
        )
        if target is source:
            self.store.events.append(event)
        else:
            self.store.activate_concept(target, event)
        self._restart_tests()

    def drop_concept(self, concept: Concept[None]) -> None:
        """Remove `concept`. If it is active, a new context with the latest other labelling replaces it."""
        store, event = self.store, Event("drop", self.next_row_index - 1, concept.id)
        if concept is store.active_concept:
            others = sorted(
                (other for other in store.concepts if other is not concept), key=lambda c: c.last_active_row
            )
            key = ConceptKey(self.contexts.create_context(), others[-1].model.head if others else 0)
            event.target, event.since = store.create_concept(key, None).id, self.next_row_index
            store.activate_concept(store.concepts[-1], event)
            store.events.pop()
        store.remove_concept(concept, event)
        self._release_unused_parts()
        self._restart_tests()

    def _restart_tests(self) -> None:
        """Make the tests and the read-out start from the active concept."""
        key = self.store.active_concept.model
        self.contexts.active_id = key.context_id
        self.contexts.clear_window()
        self.labellings.activate_head(key.head)
        self._record_head(self.next_row_index)
        self.readout.reset_weights()

    def _credit_delayed_labels(self, block: Rows, is_delayed: np.ndarray) -> None:
        if is_delayed.any():
            concept_ids, labels = self.store.get_concept_ids(block.row[is_delayed]), block.y[is_delayed]
            for concept in self.store.concepts:
                counts = self.contexts.get_class_counts()[self.contexts.ids.index(concept.model.context_id)]
                np.add.at(counts, labels[concept_ids == concept.id], 1)

    def _apply_context_change(self, change: ContextChange) -> None:
        """Tell the labelling test which errors the change explains, and restore a returning context's labelling."""
        contexts, labellings = self.contexts, self.labellings
        frequencies = contexts.get_class_frequencies()[contexts.ids.index(change.previous_id)]
        if change.is_input_driven:
            labellings.clear_window()
        labellings.reset_margins(change.is_input_driven | (frequencies < RARE_CLASS_RATIO / len(frequencies)))
        concepts = [concept for concept in self.store.concepts if concept.model.context_id == contexts.active_id]
        if concepts and all(concept.model.head != labellings.active_head for concept in concepts):
            labellings.activate_head(max(concepts, key=lambda concept: concept.last_active_row).model.head)
            self._record_head(change.start_row)

    def _record_head(self, start_row: int) -> None:
        """Assign the rows from `start_row` on to the active head. This also repairs a late detection."""
        count = max(int(np.searchsorted(self.visit_start_rows, start_row)), 1)
        self.visit_start_rows = np.append(self.visit_start_rows[:count], start_row)[-MAX_VISIT_HISTORY:]
        self.visit_heads = np.append(self.visit_heads[:count], self.labellings.active_head)[-MAX_VISIT_HISTORY:]
        if count == MAX_VISIT_HISTORY:  # the first entry now stands for rows of unknown heads
            self.visit_heads[0] = DELETED_HEAD

    def _switch_concept(self, start_row: int, evidence: dict[str, float | int | str], setup: Setup | None) -> None:
        """Activate the concept of the active context and head: devolve to a stored one, or evolve a new one."""
        store, row_index = self.store, self.next_row_index - 1
        source, key = store.active_concept, ConceptKey(self.contexts.active_id, self.labellings.active_head)
        target = next((concept for concept in store.concepts if concept.model == key), None)
        if target is not source:
            kind, target = ("devolve", target) if target else ("evolve", store.create_concept(key, None))
            event = Event(kind, row_index, source.id, target.id, max(start_row, store.visit_start_row), evidence)
            is_valid_visit = start_row - store.visit_start_row >= MIN_VISIT_ROWS
            if setup is not None:
                explain_switch(event, source.model, key, self.contexts, self.labellings, setup)
            store.activate_concept(target, event, is_valid_visit)
        for concept in list(store.concepts):
            is_distinct = (concept.visit_count or concept.named_snapshots) and self.labellings.is_used[
                concept.model.head
            ]
            if concept is not store.active_concept and not is_distinct:
                store.remove_concept(concept, Event("merge", row_index, concept.id, store.active_concept.id))
        if evicted := store.select_eviction_candidate(lambda concept: concept.last_active_row):
            statistics: dict = {"rows": evicted.row_count, "last_visit": evicted.last_active_row}
            store.remove_concept(evicted, Event("evict", row_index, evicted.id, evidence=statistics))
        self._release_unused_parts()
        self.readout.reset_weights()

    def _release_unused_parts(self) -> None:
        """Free the contexts and the heads that no concept has. Head 0 is the network itself, and stays available."""
        keys, is_used = [concept.model for concept in self.store.concepts], self.labellings.is_used
        self.contexts.retain_contexts({key.context_id for key in keys})
        is_used[1:] = np.isin(np.arange(1, len(is_used)), [key.head for key in keys])
        self.visit_heads = np.where(
            np.isin(self.visit_heads, [key.head for key in keys]), self.visit_heads, DELETED_HEAD
        )
