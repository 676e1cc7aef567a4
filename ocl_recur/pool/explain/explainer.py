"""Computation of `Event.reason` from the rows that the model holds at a decision.

A recurrence is detected within too few rows to show what differs, so the two concepts' buffers are compared too.
"""

from datetime import datetime
from typing import Any

import numpy as np

from ocl_recur.concepts.buffers import EMPTY_ROWS
from ocl_recur.concepts.store import Concept
from ocl_recur.drift.controller import CHANGE_MARGIN_ROWS, MIN_VISIT_ROWS
from ocl_recur.drift.evidence import SwitchDecision
from ocl_recur.events import Event
from ocl_recur.pool.explain import formatting
from ocl_recur.pool.explain.comparison_tables import (
    build_comparison_tables,
    has_numbered_features,
    has_uninterpretable_features,
    is_flattened_image,
    select_row_range,
)
from ocl_recur.pool.explain.shift_tests import (
    ClassPredictions,
    ColumnShift,
    ShiftKind,
    find_column_shifts,
    find_label_mapping,
)
from ocl_recur.pool.explain.unlabelled_buffer import UnlabelledBuffer
from ocl_recur.pool.trainer import PoolTrainer
from ocl_recur.rows import Rows, joined, pad_columns

MAX_COMPARISON_ROWS = 192  # on each side of a change: more would only find shifts too small to report
MAX_COMPARISON_VALUES = 500_000  # input values on each side, which limits the rows if they are wide
CHANGE_TOLERANCE_ROWS = 64  # uncertainty of the estimated change point
MIN_COMPARISON_ROWS = 32  # with fewer rows before a change, the previous concept's buffer replaces them
BASELINE_ROWS = 128  # buffer rows that give a concept's predictions without drift
BUFFER_ROWS_PER_CLASS = 24  # used to find relabelled classes, if prediction is cheap
# Of the baseline accuracy, which a label mapping must restore if the inputs have shifted too.
MIN_RECOVERED_ACCURACY_FRACTION = 0.75
MIN_QUOTED_INPUT_FRACTION = 0.25  # of a recurrence's CUSUM, from which the inputs are quoted as evidence
MAX_NUMBERED_FEATURES = 12  # with more shifted features that have only numbers as names, their count is reported


def get_recent_rows(trainer: PoolTrainer, unlabelled_buffer: UnlabelledBuffer | None) -> list[Rows]:
    """Return the non-empty sets of recent rows: the labelled ones, then the unlabelled ones."""
    return [
        rows for rows in (trainer.recent_buffer.get_rows(), unlabelled_buffer and unlabelled_buffer.get_rows()) if rows
    ]


class EventExplainer:
    """Explain one concept switch.

    Construct it before the switch, while the target is still as stored. Call `explain_event` afterwards, when the
    source has been rolled back. Neither state has then trained on the rows on which they are evaluated.
    """

    def __init__(
        self, decision: SwitchDecision, trainer: PoolTrainer, unlabelled_buffer: UnlabelledBuffer | None
    ) -> None:
        self.decision, self.trainer, self.setup = decision, trainer, trainer.setup
        self.recent_rows = get_recent_rows(trainer, unlabelled_buffer)
        self.start_row = decision.change.start_row
        self.end_row = decision.row_index + 1
        values_per_row = max([1, *(rows.X[0].size for rows in self.recent_rows)])
        self.max_rows = max(min(MAX_COMPARISON_ROWS, MAX_COMPARISON_VALUES // values_per_row), MIN_VISIT_ROWS)
        self.labelled_rows = select_row_range(
            [trainer.recent_buffer.get_rows()], self.start_row, self.end_row, slice(-self.max_rows, None)
        )
        self.target_concept = None if decision.change.target_id is None else trainer.store[decision.change.target_id]
        self.source_concept = trainer.store.active_concept
        self.target_buffer_rows, self.target_score = EMPTY_ROWS, None
        if self.target_concept is not None:
            is_cheap_to_predict = self.setup.learner.has_low_step_cost and self.max_rows == MAX_COMPARISON_ROWS
            self.target_buffer_rows = self._get_buffer_rows(
                self.target_concept,
                max(BUFFER_ROWS_PER_CLASS * trainer.output_count * is_cheap_to_predict, self.max_rows),
            )
            if not self._has_decisive_counts:
                self.target_score = self._compute_score(self.target_concept, self.labelled_rows)

    def get_row_date(self, row_index: int) -> datetime | None:
        return self.setup.find_row_date(row_index, self.recent_rows)

    def explain_event(self, event: Event) -> None:
        """Set the reason of `event`, and the features, categories and classes that it names."""
        if "separation" in event.evidence:
            event.reason = f"Concept {event.source} was no different from it."
            return
        start_row, end_row, previous_concept = self._find_previous_visit()
        clauses = []
        if self.target_concept is not None and previous_concept in (None, self.target_concept):
            clauses = [f"concept {event.source} did not last"]
        elif previous_concept is not None:
            rows_before = select_row_range(
                self.recent_rows, start_row, end_row - CHANGE_MARGIN_ROWS, slice(-self.max_rows, None)
            )
            clauses = list(filter(None, self._describe_differences(event, previous_concept, rows_before)))
            if clauses and previous_concept.id != event.source:
                clauses[0] = f"set against concept {previous_concept.id}: {clauses[0]}"
        reason = "; ".join([*clauses, *self._describe_evidence(event)])
        event.reason = f"{reason[0].upper()}{reason[1:]}."

    def _find_previous_visit(self) -> tuple[int, int, Concept | None]:
        """Return the start row, end row and concept of the last valid visit before the change, or (0, 0, None)."""
        store, end_row = self.trainer.store, self.start_row
        concepts_by_id = {concept.id: concept for concept in store.concepts}
        for start_row, concept_id in reversed(store.visit_history):
            if concept_id in concepts_by_id and end_row - start_row >= MIN_VISIT_ROWS:
                return start_row, end_row, concepts_by_id[concept_id]
            end_row = min(start_row, end_row)
        return 0, 0, None

    def _describe_differences(self, event: Event, previous_concept: Concept, rows_before: Rows) -> list[str]:
        """Return the clauses on labels and inputs, any of which may be empty. Set `event.classes`."""
        buffer_rows = self._get_buffer_rows(previous_concept, self.max_rows)
        rows_before, buffer_rows = (
            rows_before if len(rows_before) >= MIN_COMPARISON_ROWS else buffer_rows,
            buffer_rows if len(buffer_rows) >= MIN_VISIT_ROWS else rows_before,
        )
        input_shifts, label_shifts = self._find_shifts(rows_before, buffer_rows)
        input_clause = self._describe_inputs(event, input_shifts, rows_before)
        if not self.setup.task.is_classification:
            return [input_clause, formatting.format_target_shifts(label_shifts, self.trainer.output_count)]

        baseline_rows = buffer_rows[buffer_rows.labelled][-BASELINE_ROWS:]
        baseline_predictions = self._predict(previous_concept, baseline_rows)
        label_mapping = (
            {}
            if baseline_predictions is None
            else self._find_label_mapping(
                previous_concept,
                baseline_rows,
                ClassPredictions(baseline_predictions.argmax(axis=1), baseline_rows.y),
                input_shifts,
            )
        )
        relabelled_classes = list(dict.fromkeys(class_index for pair in label_mapping.items() for class_index in pair))
        frequency_shifts = [
            shift
            for shift in label_shifts
            if shift.column not in relabelled_classes and shift.kind == ShiftKind.LOCATION
        ]
        frequency_shifts = [shift for shift in frequency_shifts if shift.is_increase or self.trainer.output_count > 2]
        event.classes = [
            self.setup.get_class_label(class_index)
            for class_index in (*relabelled_classes, *(shift.column for shift in frequency_shifts))
        ]
        return [
            formatting.format_label_mapping(label_mapping, self.setup),
            input_clause,
            formatting.format_class_frequency_shifts(frequency_shifts, self.setup),
        ]

    def _find_shifts(self, rows_before: Rows, buffer_rows: Rows) -> tuple[list[ColumnShift], list[ColumnShift]]:
        """Return the input shifts and the label shifts, between the two concepts' buffers and since `rows_before`."""
        if not rows_before:
            return [], []
        rows_after = select_row_range(self.recent_rows, self.start_row, self.end_row, slice(self.max_rows))
        boundary_rows = select_row_range(
            self.recent_rows,
            self.start_row - CHANGE_TOLERANCE_ROWS,
            min(self.start_row + CHANGE_TOLERANCE_ROWS, self.end_row),
            slice(self.max_rows),
        )
        row_groups = rows_before, rows_after, buffer_rows, self.target_buffer_rows[-self.max_rows :], boundary_rows
        before_table, after_table, source_table, target_table, boundary_table = build_comparison_tables(
            row_groups, self.setup, self.trainer.output_count
        )
        class_count = self.trainer.output_count * self.setup.task.is_classification
        shifts = find_column_shifts(source_table, target_table, boundary_table, after_table, class_count)
        if len(after_table) >= MIN_COMPARISON_ROWS // 2 or len(target_table) < MIN_VISIT_ROWS:
            shifted_columns = {shift.column for shift in shifts}
            shifts += [
                shift
                for shift in find_column_shifts(before_table, after_table, boundary_table, None, class_count)
                if shift.column not in shifted_columns
            ]
        feature_count = before_table.shape[1] - self.trainer.output_count
        # A word or rare category is NaN in the rows before its column existed, and a label may be delayed.
        ignored_missing_columns = {*self.setup.drift_excluded_columns, *range(feature_count, before_table.shape[1])}
        shifts = [
            shift
            for shift in shifts
            if shift.kind != ShiftKind.MISSINGNESS or shift.column not in ignored_missing_columns
        ]
        label_shifts = [
            shift._replace(column=shift.column - feature_count) for shift in shifts if shift.column >= feature_count
        ]
        return [shift for shift in shifts if shift.column < feature_count], label_shifts

    def _find_label_mapping(
        self,
        previous_concept: Concept,
        baseline_rows: Rows,
        baseline_predictions: ClassPredictions,
        shifts: list[ColumnShift],
    ) -> dict[int, int]:
        """Return the new label of each relabelled class.

        Shifted inputs also cause errors, so the previous concept is evaluated with and without the shifts undone.
        """
        if not (parts := [rows for rows in (self.target_buffer_rows, self.labelled_rows) if rows]):
            return {}
        rows = joined(parts)
        views = [rows]
        columns = [shift.column for shift in shifts if shift.kind == ShiftKind.LOCATION]
        if columns and not has_uninterpretable_features(rows, self.setup):
            X, X_baseline = (
                pad_columns(part.X, max(rows.X.shape[1], max(columns) + 1)) for part in (rows, baseline_rows)
            )
            views.append(Rows(X := X.copy(), rows.y, rows.row))
            with np.errstate(over="ignore", invalid="ignore"):
                X[:, columns] += np.nan_to_num(X_baseline[:, columns].mean(axis=0) - X[:, columns].mean(axis=0))
        predictions = [self._predict(previous_concept, view) for view in views]
        candidates = [ClassPredictions(scores.argmax(axis=1), rows.y) for scores in predictions if scores is not None]
        label_mapping, current = max(
            ((find_label_mapping(baseline_predictions, current), current) for current in candidates),
            key=lambda pair: pair[1].compute_accuracy(pair[0]),
        )
        if not shifts:
            return label_mapping
        # Shifted inputs may belong to classes that the previous state never saw, or may only mislead it.
        known_classes = previous_concept.model.buffer.get_rows().y
        restores_accuracy = (
            current.compute_accuracy(label_mapping)
            > MIN_RECOVERED_ACCURACY_FRACTION * baseline_predictions.compute_accuracy()
        )
        return {
            old_class: new_class
            for old_class, new_class in label_mapping.items()
            if restores_accuracy and new_class in known_classes
        }

    def _describe_inputs(self, event: Event, shifts: list[ColumnShift], rows_before: Rows) -> str:
        """Return the clause on the inputs, and set `event.features` and `event.categories`."""
        if not (shifts_by_feature := formatting.select_shift_per_feature(shifts, self.setup)):
            return ""
        if has_uninterpretable_features(rows_before, self.setup) or is_flattened_image(rows_before, self.setup):
            return "the inputs look different"
        event.features = list(shifts_by_feature)
        if len(shifts_by_feature) > MAX_NUMBERED_FEATURES and has_numbered_features(rows_before, self.setup):
            return f"{len(shifts_by_feature):,} of the {rows_before.X.shape[1]:,} features have moved"
        listed_shifts = list(shifts_by_feature.values())[: formatting.MAX_LISTED_ITEMS]
        event.categories = [
            category for shift in listed_shifts if (category := formatting.get_category(shift, self.setup)) is not None
        ]
        return f"now {formatting.format_feature_shifts(shifts_by_feature, self.setup)}"

    @property
    def _has_decisive_counts(self) -> bool:
        """Whether the test statistics hold both concepts' numbers of misclassified rows."""
        task = self.setup.task
        return task.is_classification and task.distance is None and "labels" in self.decision.change.test_statistics

    def _describe_evidence(self, event: Event) -> list[str]:
        """Return at least one clause on the test that decided. Evidence that did not contribute is not quoted."""
        evidence = self.decision.change.test_statistics
        rows_phrase = formatting.format_latest_rows(self.end_row - self.start_row)
        input_clause = f"the inputs of {rows_phrase} fit concept {event.target} better than concept {event.source}"
        if "shift" in evidence:
            return [
                f"the mean of the inputs has shifted over {rows_phrase}"
                if self.target_concept is None
                else input_clause
            ]
        if "broken_class" in evidence:
            return [f"concept {event.source} has lost its accuracy on one class over {rows_phrase}"]
        clauses = []
        if "advantage" in evidence and evidence["by_inputs"] >= MIN_QUOTED_INPUT_FRACTION * evidence["advantage"]:
            clauses.append(input_clause)
        if evidence.get("distance", 0) < evidence.get("live_distance", np.inf):
            clauses += self._describe_scores()
        if clauses:
            return clauses
        if self.target_concept is not None:
            return [f"concept {event.target} fits {rows_phrase} better than concept {event.source}"]
        if evidence.get("lead", 0) > evidence.get("rise", 0):
            return [f"a model of the latest rows has beaten concept {event.source} over {rows_phrase}"]
        return [f"the loss of concept {event.source} has risen over {rows_phrase}"]

    def _describe_scores(self) -> list[str]:
        """Return a clause with the scores on the labelled rows since the change, or none unless they show a change."""
        evidence, rows = self.decision.change.test_statistics, self.labelled_rows
        source, target = self.source_concept, self.target_concept
        is_classification, row_count, baseline = self.setup.task.is_classification, len(rows), None
        if target is not None and self._has_decisive_counts:
            row_count = int(evidence["labels"])
            scores: dict[int, Any] = {
                target.id: max(row_count - evidence["distance"], 0),
                source.id: max(row_count - evidence["live_distance"], 0),
            }
            expected_score = scores[target.id]
        elif source not in self.trainer.store.concepts or (score := self._compute_score(source, rows)) is None:
            return []  # a merged concept is not rolled back, so it has trained on these rows
        elif target is not None:
            scores, expected_score = {target.id: self.target_score, source.id: score}, self.target_score
        elif is_classification:
            baseline = source.accuracy if self.setup.task.distance is None else 0.0
            scores, expected_score = {source.id: score}, round(baseline * row_count)
        else:
            expected_score = baseline = self._compute_score(source, self._get_buffer_rows(source, BASELINE_ROWS))
            scores = {source.id: score}
        if expected_score is None or (expected_score - scores[source.id]) * (1 if is_classification else -1) <= 0:
            return []
        are_latest_rows = bool(rows) and rows.row[0] + len(rows) == self.end_row
        rows_phrase = formatting.format_latest_rows(row_count, are_latest_rows)
        return [formatting.format_scores(scores, baseline, rows_phrase, is_classification)]

    def _get_buffer_rows(self, concept: Concept, max_rows: int) -> Rows:
        return select_row_range([concept.model.buffer.get_rows()], 0, self.start_row, slice(-max_rows, None))

    def _predict(self, concept: Concept, rows: Rows) -> np.ndarray | None:
        """Return the predictions of `concept` (rows × outputs), or None if there are no rows or it has no state."""
        if not rows or concept.model.state is None:
            return None
        trainer = self.trainer
        X = (
            pad_columns(rows.X, trainer.feature_count)
            if trainer.feature_count and not self.setup.has_fixed_width
            else rows.X
        )
        return trainer.forgetting_policy.predict([concept.model.state], X, trainer.output_count)[:, 0]

    def _compute_score(self, concept: Concept, rows: Rows) -> float | None:
        """Return the number of correct rows, or in regression the mean error in the target's units."""
        if (predictions := self._predict(concept, rows)) is None:
            return None
        if self.setup.task.is_classification:
            return float(np.sum(predictions.argmax(axis=1) == rows.y))
        return float(self.setup.task.compute_losses(predictions, rows.y).mean())
