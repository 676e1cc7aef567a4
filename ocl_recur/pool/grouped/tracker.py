"""The shared concepts: which rows train each of them, which entities are in them, and when they merge."""

from typing import Any

import numpy as np

from ocl_recur.concepts.store import Concept, ConceptStore
from ocl_recur.events import Event
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE, Setup
from ocl_recur.pool.grouped import filters
from ocl_recur.pool.grouped.filters import FIRST_SEQUENCE, NEW_SEQUENCE, WARNING_MISFIT, ConceptField, EntityField
from ocl_recur.pool.grouped.window import NO_CONCEPT, Field, LabelWindow
from ocl_recur.pool.settings import PoolSettings
from ocl_recur.pool.trainer import MAX_BATCH_ROWS, ConceptModel
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

MAX_WINDOW_ROWS, MIN_WINDOW_ROWS = 4096, 256
MAX_WAIT_FRACTION = 0.25  # of the window: the longest that a row waits before it trains its concept
FIRST_CHALLENGE_LABELS = 24  # an entity gets its first challenger after this many labels
SWITCH_WEIGHT = 0.01  # of its concept, below which an entity switches: by default after about 12 nats of evidence
MIN_CONFIRMATION_LABELS, MAX_CONFIRMATION_LABELS = 8, 64  # until an entity has a first concept
RECALL_ROWS = 96  # on which the stored concepts are tested before a challenger becomes a new one
MAX_CHANGE_ROWS = 400  # an entity's latest rows, among which its change point is sought
SMALL_BATCH_ROWS = 1000  # a concept that has seen fewer rows trains on batches of half the size
STATISTICS_ROWS = 200  # the memory of a concept's mean loss and error scale
USAGE_DECAY_FACTOR, MIN_USAGE = 0.98, 1.0  # per block; the minimum keeps every concept in a new entity's prior
MIN_MERGE_ROWS, MAX_MERGE_EXCESS_LOSS = 200, 0.01  # a concept is redundant if another is this close on so many rows
MAX_REVERSE_EXCESS_LOSS = 0.06  # of the redundant concept, on the rows of the other
MIN_CONCEPT_ROWS = 64  # a concept that is left with fewer rows and no entity was a mixture of others
MAX_STEPS = 6


class GroupedTracker(Stateful, tag="grouped-tracker"):
    """Train each concept on the rows of its entities, and move entities and their rows between concepts.

    A row waits in the window until its concept has a batch, and while its entity's misfit CUSUM is raised. A switch
    moves the rows after the change point out of the previous concept's buffer, so that they train the next concept.
    """

    def __init__(self, setup: Setup, settings: PoolSettings, rng: np.random.Generator, events: list[Event]) -> None:
        self.setup, self.settings, self.rng = setup, settings, rng
        self.store = ConceptStore(ConceptModel(None, setup.create_buffer()), None, setup.max_concepts, events)
        self.filters = filters.EntityFilters(FIRST_CHALLENGE_LABELS)
        capacity = setup.buffer_capacity if setup.budget is not None else 2 * setup.buffer_capacity
        self.window = LabelWindow(max(min(capacity, MAX_WINDOW_ROWS), get_min_window_rows(setup.batch_size)))
        self.waiting_positions = np.empty(0, int)
        """The positions of the window's rows that have not trained their concept yet."""
        self.last_row_index = 0

    @property
    def max_wait(self) -> int:
        return int(MAX_WAIT_FRACTION * self.window.capacity)

    def add_rows(self, labelled_rows: Rows) -> np.ndarray:
        """Add the labelled rows of a block, which the filters have seen. Return the sequences of their entities."""
        positions = np.arange(self.window.seen_count, self.filters.label_count)
        self.window.add(labelled_rows, self.rng)
        self.waiting_positions = np.concatenate([self.waiting_positions, positions])
        sequences = np.unique(self.window.get_field(Field.SEQUENCE, positions))
        return sequences[sequences >= FIRST_SEQUENCE]

    def switch_entities(self, sequences: np.ndarray) -> list[int]:
        """Activate the concept that each entity's filter has identified. Return the sequences that switched."""
        records, weights = self.filters.records[sequences], self.filters.weights[sequences]
        best_indices, is_confirmed = weights.argmax(axis=1), records[:, EntityField.IS_CONFIRMED] > 0
        if not is_confirmed.all():
            self.filters.records[sequences[~is_confirmed], EntityField.CONCEPT] = best_indices[~is_confirmed]
            is_identified = weights.max(axis=1) > 1 - SWITCH_WEIGHT
            min_label_counts = np.where(is_identified, MIN_CONFIRMATION_LABELS, MAX_CONFIRMATION_LABELS)
            is_ready = ~is_confirmed & (records[:, EntityField.LABEL_COUNT] >= min_label_counts)
            self.filters.records[sequences[is_ready], EntityField.IS_CONFIRMED] = True
            for index in best_indices[is_ready].tolist():
                self.store.concepts[index].visit_count += 1
        # The test is on the active concept's weight, because two similar concepts may share the rest.
        active_weights = weights[np.arange(len(sequences)), records[:, EntityField.CONCEPT]]
        is_switching = is_confirmed & (active_weights < SWITCH_WEIGHT * weights.max(axis=1))
        switching_sequences = sequences[is_switching].tolist()
        for sequence, index in zip(switching_sequences, best_indices[is_switching].tolist(), strict=True):
            weight = float(self.filters.weights[sequence, index])
            self._move_entity(sequence, index, "devolve", {"probability": weight}, self.window.seen_count)
        return switching_sequences

    def recall_concept(self, sequence: int, min_advantage: float) -> bool:
        """Move an entity to a concept that predicts its latest rows better by `min_advantage` nats, if there is one.

        The filter may not know that yet: the concept can be newer than these rows.
        """
        concepts, active_index = self.store.concepts, self.filters.records[sequence, EntityField.CONCEPT]
        positions = self.find_visit_positions(sequence)[-RECALL_ROWS:]
        rows = self.window.get_rows_at(positions)
        losses = self.compute_losses(self.window.get_errors(positions), active_index)
        advantages = np.zeros(len(concepts))
        for index, concept in enumerate(concepts):
            if index != active_index:
                gains = losses - self.compute_losses(self.compute_errors(concept.model, rows), active_index)
                advantages[index] = gains[find_change_point(gains) :].sum()
        if advantages[index := int(advantages.argmax())] < min_advantage:
            return False
        self.filters.weights[sequence] *= self.settings.switch
        self.filters.weights[sequence, index] += 1 - self.settings.switch
        self._move_entity(sequence, index, "devolve", {"lead": float(advantages[index])}, self.window.seen_count)
        return True

    def create_concept(self, model: ConceptModel, errors: np.ndarray, sequence: int | None, advantage: float) -> None:
        """Store a challenger's `model`, whose latest `errors` are given, and move its entity, if any, there."""
        concept, state = self.store.create_concept(model, None), self.filters
        concept.last_active_row, concept.row_count = self.last_row_index, model.buffer.seen_count
        switch_probability = self.settings.switch
        weights = np.full(len(state.records), switch_probability)
        if sequence is None:  # the entities that fit their concept badly have trained it
            weights[state.misfits > filters.COHORT_MISFIT] = 0.5
        else:
            weights[sequence] = 1 - switch_probability
        state.add_concept(np.array([0.0, 1.0, 0.0]), weights)
        self._update_statistics(len(self.store.concepts) - 1, errors, 1.0)
        trained_row_indices = model.buffer.get_encoded_rows().row
        waiting_rows = self.window.get_encoded_rows().row[self.waiting_positions % self.window.capacity]
        self.waiting_positions = self.waiting_positions[~np.isin(waiting_rows, trained_row_indices)]
        if sequence is None:
            source = self.store.concepts[state.statistics[:-1, ConceptField.USAGE].argmax()]
            since = int(trained_row_indices.min())
            self.store.events.append(
                Event("evolve", self.last_row_index, source.id, concept.id, since, {"lead": advantage})
            )
        else:
            trained_positions = self.window.find_positions(Field.SEQUENCE, sequence, 0)[-model.buffer.seen_count :]
            self._move_entity(
                sequence, len(self.store.concepts) - 1, "evolve", {"lead": advantage}, int(trained_positions[0])
            )

    def train_concepts(self) -> None:
        """Train each concept that has a batch of waiting rows, and update the prior of new entities."""
        window, positions, statistics = self.window, self.waiting_positions, self.filters.statistics
        is_overdue = positions < window.seen_count - self.max_wait
        is_ready = is_overdue | (self.filters.misfits[window.get_field(Field.SEQUENCE, positions)] < WARNING_MISFIT)
        indices = window.get_field(Field.CONCEPT, positions)
        is_waiting = indices != NO_CONCEPT
        is_ready &= is_waiting
        overdue_indices = indices[is_overdue].tolist()
        for index, row_count in enumerate(np.bincount(indices[is_ready]).tolist()):
            seen_count = self.store.concepts[index].model.buffer.seen_count
            batch_size = self.setup.batch_size or (
                MAX_BATCH_ROWS if seen_count > SMALL_BATCH_ROWS else DEFAULT_BLOCK_SIZE
            )
            if row_count >= min(batch_size, max(seen_count // 2, 1)) or (row_count and index in overdue_indices):
                is_selected = is_ready & (indices == index)
                self._train_concept(index, positions[is_selected], batch_size)
                is_waiting &= ~is_selected
        self.waiting_positions = positions[is_waiting]
        statistics[:, ConceptField.USAGE] *= USAGE_DECAY_FACTOR
        prior = statistics[:, ConceptField.USAGE] + MIN_USAGE
        self.filters.weights[NEW_SEQUENCE] = prior / prior.sum()
        self.filters.records[NEW_SEQUENCE, EntityField.CONCEPT] = prior.argmax()

    def train_model(self, model: ConceptModel, rows: Rows, batch_size: int) -> None:
        """Train `model` on `rows`, in equal batches of at least `batch_size` rows, and add them to its buffer."""
        learner, settings, batch_count = self.setup.learner, self.settings, max(len(rows) // batch_size, 1)
        for index in range(batch_count):
            batch = rows[index::batch_count] if batch_count > 1 else rows
            seen_count = model.buffer.seen_count
            step_count = min(1 + settings.young // (seen_count + 1), settings.most_steps or MAX_STEPS)
            model.buffer.pad_features(rows.X.shape[1])
            learner.set_schedule_position(model.state, seen_count)
            learner.learn(model.state, batch, model.buffer, self.rng, max(step_count, settings.fewest_steps or 1))
            model.buffer.add(learner.add_auxiliary_data(model.state, batch), self.rng)

    def remove_concepts(self) -> None:
        """Merge a concept whose rows another predicts as well, and evict one if there are too many."""
        counts, excess_losses = self.filters.excess_losses
        is_redundant = (counts >= MIN_MERGE_ROWS) & (excess_losses < MAX_MERGE_EXCESS_LOSS)
        # A mixture of two concepts may match a young one of them, which in turn fails on the mixture's other rows.
        is_redundant &= excess_losses.T < MAX_REVERSE_EXCESS_LOSS
        np.fill_diagonal(is_redundant, False)
        if is_redundant.any():
            pair = np.unravel_index(np.where(is_redundant, excess_losses, np.inf).argmin(), counts.shape)
            self._merge_concepts(int(pair[0]), int(pair[1]))
        while len(concepts := self.store.concepts) > self.store.capacity:
            self._evict_concept(int(np.argmin([concept.last_active_row for concept in concepts[:-1]])))

    def compute_errors(self, model: ConceptModel, rows: Rows) -> np.ndarray:
        predictions = np.ascontiguousarray(self.setup.learner.predict([model.state], rows.X)[:, 0])
        y = rows.y.reshape(len(rows), -1).astype(float)
        return filters.compute_errors(predictions, y, self.setup.task.is_classification)

    def compute_losses(self, errors: np.ndarray, concept_index: int) -> np.ndarray:
        error_scale = self.filters.statistics[concept_index, ConceptField.ERROR_SCALE]
        return filters.compute_losses(errors, error_scale, self.setup.task.is_classification)

    def find_visit_positions(self, sequence: int) -> np.ndarray:
        """Return the positions of the entity's latest rows in its current visit."""
        start = self.filters.records[sequence, EntityField.VISIT_START_POSITION]
        return self.window.find_positions(Field.SEQUENCE, sequence, start)[-MAX_CHANGE_ROWS:]

    def _move_entity(self, sequence: int, target_index: int, kind: str, evidence: dict, trained_position: int) -> None:
        """Move an entity and its rows since the change point. The target has trained from `trained_position` on."""
        window, record = self.window, self.filters.records[sequence]
        source_index = int(record[EntityField.CONCEPT])
        source, target = self.store.concepts[source_index], self.store.concepts[target_index]
        positions = self.find_visit_positions(sequence)
        rows = window.get_rows_at(positions)
        errors = self.compute_errors(target.model, rows)
        advantages = self.compute_losses(window.get_errors(positions), source_index)
        start = find_change_point(advantages - self.compute_losses(errors, source_index))
        start = min(start, int(np.searchsorted(positions, trained_position)))
        positions, row_indices = positions[start:], rows.row[start:]
        for index in set(window.get_field(Field.CONCEPT, positions).tolist()) - {target_index, NO_CONCEPT}:
            concept = self.store.concepts[index]
            is_moved = np.isin(concept.model.buffer.get_encoded_rows().row, row_indices)
            seen_count = concept.model.buffer.seen_count
            concept.model.buffer.remove_rows(is_moved)
            concept.row_count = max(concept.row_count - seen_count + concept.model.buffer.seen_count, 0)
        is_untrained = (window.get_field(Field.CONCEPT, positions) != target_index) & (positions < trained_position)
        self.waiting_positions = np.union1d(self.waiting_positions, positions[is_untrained])
        window.assign_concept(positions, target_index, errors[start:])
        since, self.filters.misfits[sequence] = int(row_indices.min()), 0
        record[EntityField.CONCEPT : EntityField.LABEL_COUNT] = target_index, True, source_index, since, positions[0]
        target.visit_count += 1
        entity = int(record[EntityField.ID])
        self.store.events.append(Event(kind, self.last_row_index, source.id, target.id, since, evidence, entity=entity))

    def evict_abandoned_concepts(self) -> None:
        """Evict the concepts that have lost their entities and nearly all their rows."""
        for index in reversed(range(len(self.store.concepts))):
            if self.store.concepts[index].row_count < MIN_CONCEPT_ROWS and len(self.store.concepts) > 1:
                records = self.filters.records
                if not (records[records[:, EntityField.ID] >= 0, EntityField.CONCEPT] == index).any():
                    self._evict_concept(index, rows_left=self.store.concepts[index].row_count)

    def _train_concept(self, index: int, positions: np.ndarray, batch_size: int) -> None:
        concept, rows = self.store.concepts[index], self.window.get_rows_at(positions)
        seen_count = min(concept.model.buffer.seen_count, STATISTICS_ROWS)
        self._update_statistics(index, self.window.get_errors(positions), len(rows) / (len(rows) + seen_count))
        self.train_model(concept.model, rows, batch_size)
        concept.row_count, concept.last_active_row = concept.row_count + len(rows), self.last_row_index

    def _update_statistics(self, index: int, errors: np.ndarray, update_rate: float) -> None:
        statistics = self.filters.statistics[index]
        if not self.setup.task.is_classification and (mean_error := errors.sum() / len(errors)) > 0:
            # A geometric mean soon forgets the large errors of an untrained model.
            statistics[ConceptField.ERROR_SCALE] *= (mean_error / statistics[ConceptField.ERROR_SCALE]) ** update_rate
        mean_loss = self.compute_losses(errors, index).sum() / len(errors)
        statistics[ConceptField.MEAN_LOSS] += update_rate * (mean_loss - statistics[ConceptField.MEAN_LOSS])
        statistics[ConceptField.USAGE] += len(errors)

    def _merge_concepts(self, redundant_index: int, better_index: int) -> None:
        """Keep the model of `better_index`, with the rows of both, under the older id."""
        concepts, state = self.store.concepts, self.filters
        model, buffer = concepts[better_index].model, concepts[redundant_index].model.buffer
        if buffer:
            model.buffer.add(buffer.get_rows(), self.rng)
        evidence: dict[str, float | str] = {"excess_loss": float(state.excess_losses[1, redundant_index, better_index])}
        older_index, newer_index = sorted((redundant_index, better_index))
        older, newer = concepts[older_index], concepts[newer_index]
        older.model, older.last_active_row = model, self.last_row_index
        older.row_count, older.visit_count = older.row_count + newer.row_count, older.visit_count + newer.visit_count
        usage = state.statistics[[older_index, newer_index], ConceptField.USAGE].sum()
        state.statistics[older_index] = *state.statistics[better_index, : ConceptField.USAGE], usage
        state.excess_losses[:, older_index] = state.excess_losses[:, :, older_index] = 0
        event = Event("merge", self.last_row_index, newer.id, older.id, evidence=evidence)
        self.window.fields[Field.CONCEPT] = self._remove_concept(newer, older_index, event)

    def _evict_concept(self, index: int, **evidence: Any) -> None:
        """Remove a concept. Its entities become unconfirmed, and its waiting rows are discarded."""
        state, concept = self.filters, self.store.concepts[index]
        state.records[state.records[:, EntityField.CONCEPT] == index, EntityField.IS_CONFIRMED] = False
        previous_indices = state.records[:, EntityField.PREVIOUS_CONCEPT]
        previous_indices[previous_indices == index] = NO_CONCEPT
        state.weights += state.weights[:, [index]] / (len(self.store.concepts) - 1)
        state.weights[:, index] = 0
        indices = self.window.fields[Field.CONCEPT]
        indices[indices == index] = NO_CONCEPT
        event = Event("evict", self.last_row_index, concept.id, evidence=evidence)
        indices[:] = self._remove_concept(concept, int(index == 0), event)

    def _remove_concept(self, concept: Concept, successor_index: int, event: Event) -> np.ndarray:
        """Remove `concept` from the store and the filters, and return the window's new concept indices."""
        new_indices = self.filters.remove_concept(self.store.concepts.index(concept), successor_index)
        self.store.remove_concept(concept, event)
        self.store.active_concept = self.store.concepts[0]
        return new_indices[self.window.fields[Field.CONCEPT]]


def get_min_window_rows(batch_size: int | None) -> int:
    """Return the capacity from which a row trains its concept before the window overwrites it."""
    return max(MIN_WINDOW_ROWS, int((batch_size or 0) / MAX_WAIT_FRACTION))


def find_change_point(advantages: np.ndarray) -> int:
    """Return the index from which the sum of `advantages` is largest."""
    return len(advantages) - 1 - int(advantages[::-1].cumsum().argmax())
