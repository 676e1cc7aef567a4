"""Models that train on the rows of one entity, and become concepts if they predict those better than its concept."""

from dataclasses import dataclass

import numpy as np

from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE
from ocl_recur.pool.grouped.filters import MISFIT_SLACK, ConceptField, EntityField
from ocl_recur.pool.grouped.tracker import GroupedTracker, find_change_point
from ocl_recur.pool.grouped.window import Field
from ocl_recur.pool.trainer import REINITIALIZATION_ERROR_RATIO, ConceptModel
from ocl_recur.state import Stateful

COHORT = -1
"""The key of the challenger that trains on all entities that fit badly, when each has too few rows for its own."""
MAX_CHALLENGERS = 12
MAX_ROUTINE_CHALLENGERS = 8  # of which no alarm has asked for
ALARM_MISFIT = 6.0  # of an entity's CUSUM, at which it gets a challenger
MAX_INITIAL_ROWS = 64  # on which a routine challenger trains before its first test
PROMOTION_ADVANTAGE = 8.0  # nats
RECALL_FRACTION = 0.75  # a stored concept with this much of the advantage is preferred to a new one
ADVANTAGE_SLACK = 0.02  # nats per row: a smaller gain is not worth a concept
MIN_TEST_ROWS, MAX_TEST_ROWS = 192, 768  # a challenger ends between these, as soon as it has no advantage
MAX_CHALLENGE_INTERVAL = 800  # labels of an entity between routine challengers; the interval doubles up to this
MIN_COHORT_ENTITIES = 48  # of a block of 64 labels: with fewer, the entities have enough rows in the window


@dataclass(eq=False)
class Challenger(Stateful, tag="entity-challenger"):
    """A model with a CUSUM of its advantage on each batch, before it trains on that batch."""

    model: ConceptModel
    next_position: int
    """The window position from which it has not seen its rows."""
    next_label_count: int
    """The entity's label count at which it has the next batch."""
    is_routine: bool
    advantage: float = 0.0


class ChallengerSet(Stateful, tag="challenger-set"):
    """A bounded number of challengers, by sequence.

    An alarm of the misfit CUSUM finds a change to a new concept. Routine challengers find what raises no alarm: a
    concept that has been a mixture of two from its start, because its entities differ.
    """

    def __init__(self, tracker: GroupedTracker) -> None:
        self.tracker = tracker
        self.challengers: dict[int, Challenger] = {}
        self.next_cohort_position = 0

    def discard_challenger(self, sequence: int) -> None:
        self.challengers.pop(sequence, None)

    def update(self, sequences: np.ndarray) -> None:
        """Test and train the challengers that have a batch, and start those that are due for `sequences`."""
        state, position = self.tracker.filters, self.tracker.window.seen_count
        for sequence, challenger in list(self.challengers.items()):
            label_count = position if sequence == COHORT else state.records[sequence, EntityField.LABEL_COUNT]
            is_overdue = position > challenger.next_position + self.tracker.max_wait
            if is_overdue or label_count >= challenger.next_label_count:
                self._test_challenger(sequence, challenger)
        records, has_alarm = state.records[sequences], state.misfits[sequences] > ALARM_MISFIT
        is_due = has_alarm | (records[:, EntityField.LABEL_COUNT] >= records[:, EntityField.NEXT_CHALLENGE])
        for sequence, is_alarm in zip(sequences[is_due].tolist(), has_alarm[is_due].tolist(), strict=True):
            if (running := self.challengers.get(sequence)) is None:
                if len(self.challengers) < (MAX_CHALLENGERS if is_alarm else MAX_ROUTINE_CHALLENGERS):
                    self._start_challenger(sequence, is_alarm)
            elif is_alarm and running.is_routine and not running.advantage:
                self._start_challenger(sequence, is_alarm)
        if len(sequences) >= MIN_COHORT_ENTITIES and position >= self.next_cohort_position:
            self._start_cohort_challenger()

    def _start_challenger(self, sequence: int, is_alarm: bool) -> None:
        tracker, record = self.tracker, self.tracker.filters.records[sequence]
        positions, index = tracker.find_visit_positions(sequence), record[EntityField.CONCEPT]
        if len(positions) < DEFAULT_BLOCK_SIZE // 2:
            return
        start = -MAX_INITIAL_ROWS
        if is_alarm:
            mean_loss = tracker.filters.statistics[index, ConceptField.MEAN_LOSS]
            losses = tracker.compute_losses(tracker.window.get_errors(positions), index)
            start = find_change_point(losses - mean_loss - MISFIT_SLACK)
        next_label_count = int(record[EntityField.LABEL_COUNT]) + DEFAULT_BLOCK_SIZE
        model = self._create_model(index, positions[start:])
        self.challengers[sequence] = Challenger(model, tracker.window.seen_count, next_label_count, not is_alarm)

    def _start_cohort_challenger(self) -> None:
        tracker, position = self.tracker, self.tracker.window.seen_count
        if COHORT in self.challengers:
            return
        positions = tracker.window.find_positions(Field.IS_MISFIT, True, position - tracker.max_wait)
        if len(positions) >= DEFAULT_BLOCK_SIZE:
            index = int(tracker.filters.statistics[:, ConceptField.USAGE].argmax())
            model = self._create_model(index, positions[-MAX_INITIAL_ROWS:])
            self.challengers[COHORT] = Challenger(model, position, position, is_routine=True)

    def _create_model(self, concept_index: int, positions: np.ndarray) -> ConceptModel:
        """Return a copy of a concept, trained on `positions`. Targets on another level get an untrained model."""
        tracker, learner = self.tracker, self.tracker.setup.learner
        rows, state = tracker.window.get_rows_at(positions), tracker.store.concepts[concept_index].model.state
        is_distant = (
            not tracker.setup.task.is_classification
            and learner.has_low_step_cost
            and np.median(tracker.window.get_errors(positions))
            > REINITIALIZATION_ERROR_RATIO * np.median(abs(rows.y - np.median(rows.y, axis=0)).sum(axis=1))
        )
        state = learner.create_state(tracker.rng) if is_distant else learner.copy(state)
        tracker.train_model(model := ConceptModel(state, tracker.setup.create_buffer()), rows, DEFAULT_BLOCK_SIZE)
        return model

    def _test_challenger(self, sequence: int, challenger: Challenger) -> None:
        """Score and train a challenger on its new rows. Then promote it, end it, or wait for the next batch."""
        tracker, window, model = self.tracker, self.tracker.window, challenger.model
        if sequence == COHORT:
            positions = window.find_positions(Field.IS_MISFIT, True, challenger.next_position)
            if len(positions) < DEFAULT_BLOCK_SIZE and window.seen_count <= challenger.next_position + tracker.max_wait:
                return
            index = int(tracker.filters.statistics[:, ConceptField.USAGE].argmax())
        else:
            positions, record = (
                window.find_positions(Field.SEQUENCE, sequence, challenger.next_position),
                tracker.filters.records[sequence],
            )
            index = record[EntityField.CONCEPT]
            challenger.next_label_count = int(record[EntityField.LABEL_COUNT]) + DEFAULT_BLOCK_SIZE
        if not len(positions):
            return self._end_challenger(sequence)
        rows, challenger.next_position = window.get_rows_at(positions), window.seen_count
        errors = tracker.compute_errors(model, rows)
        gains = tracker.compute_losses(window.get_errors(positions), index) - tracker.compute_losses(errors, index)
        challenger.advantage = max(challenger.advantage + float(gains.sum()) - ADVANTAGE_SLACK * len(rows), 0.0)
        tracker.train_model(model, rows, DEFAULT_BLOCK_SIZE)
        if challenger.advantage > PROMOTION_ADVANTAGE and model.buffer.seen_count >= 3 * DEFAULT_BLOCK_SIZE:
            self._end_challenger(sequence)
            if sequence == COHORT or not tracker.recall_concept(sequence, RECALL_FRACTION * challenger.advantage):
                tracker.create_concept(model, errors, None if sequence == COHORT else sequence, challenger.advantage)
        elif model.buffer.seen_count >= (MAX_TEST_ROWS if challenger.advantage else MIN_TEST_ROWS):
            self._end_challenger(sequence)
        return None

    def _end_challenger(self, sequence: int) -> None:
        del self.challengers[sequence]
        state = self.tracker.filters
        if sequence == COHORT:
            self.next_cohort_position = self.tracker.window.seen_count + self.tracker.max_wait
        else:
            label_count, state.misfits[sequence] = state.records[sequence, EntityField.LABEL_COUNT], 0
            state.records[sequence, EntityField.NEXT_CHALLENGE] = label_count + min(label_count, MAX_CHALLENGE_INTERVAL)
