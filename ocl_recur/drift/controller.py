"""The drift controller, which decides after each block to stay, evolve or devolve. It holds no model."""

from dataclasses import replace

import numpy as np

from ocl_recur.concepts.store import ConceptStore
from ocl_recur.drift import change_detection, concept_validation, unseen_classes
from ocl_recur.drift.evidence import DetectedChange, DriftEvidence, ErrorScaler, NormalizedScores, SwitchDecision
from ocl_recur.drift.input_density import InputLikelihoods
from ocl_recur.drift.profile import ConceptProfile
from ocl_recur.drift.recurrence_cusum import CusumColumn
from ocl_recur.drift.settings import DriftSettings
from ocl_recur.drift.statistics import DriftStatistics
from ocl_recur.events import ConceptInfo
from ocl_recur.methods.parts.detectors import Detector
from ocl_recur.preprocessing.sketch import CountSketch
from ocl_recur.state import Stateful

# If the inputs contributed a larger fraction of the winning CUSUM, the two concepts' labels need not conflict.
MAX_CONFLICT_INPUT_FRACTION = 0.6
MIN_VISIT_ROWS = 48  # a shorter visit is a transient or a false alarm, and is rolled back
CHANGE_MARGIN_ROWS = 16  # rows before a change point that are also rolled back, since it is only an estimate


class DriftController(Stateful, tag="manager"):
    """Decide from the scores of each block whether to keep the active concept, create one or reactivate one.

    Score each block under all concepts of `store`, pass the result to `observe`, and pass any decision to
    `ocl_recur.pool.switching.switch_concept`. `detector` replaces the built-in tests for a new concept.
    """

    def __init__(
        self,
        store: ConceptStore[ConceptProfile],
        settings: DriftSettings,
        is_classification: bool,
        detector: Detector | None = None,
    ) -> None:
        self.store, self.settings, self.detector = store, settings, detector
        self.error_scaler, self.sketch = ErrorScaler(is_classification), CountSketch()
        self.next_row_index = 0

        self.reset_transient_state()

    def reset_transient_state(self) -> None:
        self._statistics = DriftStatistics(self.store, self.settings, self.sketch, self.next_row_index)

    def observe(self, evidence: DriftEvidence) -> SwitchDecision | None:
        """Update the statistics with one block, and return a decision to switch, or None to keep the active concept."""
        statistics = self._statistics
        scores = self.error_scaler.normalize_evidence(evidence, self.next_row_index, statistics.visit_start_row)
        entry_index, track_index, winner_index = self._run_recurrence_cusum(scores, commit=True)
        self._update_statistics(evidence, scores)

        # Devolve: a stored concept fits the rows better.
        if winner_index >= 0:
            return self._create_recurrence_decision(scores, entry_index, track_index, winner_index)
        change = (
            self._detect_change(scores)
            or concept_validation.detect_transient_concept(statistics)
            or concept_validation.detect_duplicate_concept(statistics)
        )
        if (
            change
            and change.target_id is None
            and change.changed_class is None
            and statistics.input_models.is_single_class_run(change.start_row)
        ):
            statistics.discard_evidence(change.start_row)
        elif change:
            # Evolve if no stored concept fits the change, and otherwise devolve.
            return self._create_decision(
                "evolve" if change.target_id is None else "devolve", change, self.next_row_index - 1
            )
        return None  # stay

    def force_decision(self, kind: str, target_id: int | None, test_statistics: dict) -> SwitchDecision:
        """Return a manual decision to switch at the next row to `target_id`, or to a new concept if that is None."""
        return self._create_decision(
            kind, DetectedChange(target_id, self.next_row_index, test_statistics), self.next_row_index - 1
        )

    def apply_decision(self, decision: SwitchDecision) -> None:
        """Update the statistics after the store has applied `decision`."""
        statistics, previous_concepts = self._statistics, self._statistics.concepts
        statistics.apply_decision(decision)
        if decision.remaining_scores is not None and statistics.concepts == previous_concepts:
            statistics.recurrence_cusum.detect_recurrence(
                decision.remaining_scores, statistics.mean_errors, np.inf, statistics.active_index, commit=True
            )

    def reset_class_errors(self, class_indices: list[int]) -> None:
        """Discard the error rates of classes that the newly active concept has yet to learn."""
        self._statistics.class_errors.reset_classes(class_indices)

    def commit_recent_losses(self) -> None:
        """Add all losses in the sliding window to the running means of the active concept."""
        self._statistics.loss_history.commit_rows(self.next_row_index, self.store.active_concept)

    def reset_recent_state(self) -> None:
        """Discard the statistics of the recent rows after a manual change to the store."""
        self._statistics.reset_recent_state()

    def predict_concept_ids(self, evidence: DriftEvidence) -> np.ndarray:
        """Return the predicted concept id before each row of an open block, and after the last. Change no state."""
        scores = self.error_scaler.normalize_evidence(evidence, self.next_row_index, self._statistics.visit_start_row)
        entry_index, _, winner_index = self._run_recurrence_cusum(scores, commit=False)
        concept_ids = np.full(len(evidence.row_indices) + 1, self.store.active_concept.id)
        if winner_index >= 0:
            concept_ids[entry_index + 1 :] = self.store.concepts[winner_index].id
        return concept_ids

    def compute_input_likelihoods(self, X: np.ndarray) -> InputLikelihoods:
        """Return the log-likelihoods of `X` (rows × features, float64) under each concept. Change no state."""
        return self._statistics.input_models.compute_likelihoods(X)

    def identify_concept(self, X: np.ndarray) -> int:
        """Return the id of the most likely concept of the unlabelled rows `X`, or the active one's if inconclusive."""
        return self.store.concepts[self._statistics.input_models.identify_concept(X)].id

    def matches_any_concept(self, X: np.ndarray) -> bool:
        """Return whether the unlabelled rows `X` may belong to a stored concept."""
        return self._statistics.input_models.matches_any_concept(X)

    def compute_class_masks(self) -> unseen_classes.ClassMasks | None:
        """Return the classes for which each stored concept copies the active prediction, or None if there are none."""
        return unseen_classes.compute_class_masks(self._statistics.input_models)

    @property
    def has_input_evidence(self) -> bool:
        """Whether any concept's input distribution differs from the active one's. Otherwise all likelihoods are 0."""
        return self._statistics.input_models.has_distinct_concepts

    @property
    def has_distinct_inputs(self) -> bool:
        """Whether any stored concept's input distribution differs from the active one's, beyond slow drift."""
        return self._statistics.input_models.has_distinct_concepts and not self._statistics.input_models.has_slow_drift

    @property
    def rows_since_decision(self) -> int:

        return self.next_row_index - self._statistics.last_decision_row

    def describe_concepts(self) -> list[ConceptInfo]:
        """Return a summary of each concept, with the active one's accuracy taken from its recent rows if possible."""
        descriptions = [self.store.describe_concept(concept, self.next_row_index) for concept in self.store.concepts]
        recent_row_count, distance_sum, _ = self._statistics.loss_history.sum_distances(self.store.visit_start_row)
        if recent_row_count >= MIN_VISIT_ROWS or (recent_row_count and not self.store.active_concept.tested_count):
            descriptions[self._statistics.active_index].accuracy = 1 - distance_sum / recent_row_count
        return (
            descriptions
            if self.error_scaler.is_classification
            else [replace(description, accuracy=None) for description in descriptions]
        )

    def _run_recurrence_cusum(self, scores: NormalizedScores, commit: bool) -> tuple[int, int, int]:
        statistics = self._statistics
        return statistics.recurrence_cusum.detect_recurrence(
            scores,
            statistics.mean_errors,
            self.settings.devolve * statistics.threshold_multiplier,
            statistics.active_index,
            commit,
        )

    def _create_recurrence_decision(
        self, scores: NormalizedScores, entry_index: int, track_index: int, winner_index: int
    ) -> SwitchDecision:
        """Return the devolve decision for the concept whose CUSUM fired at `entry_index` of the block."""
        cusum = self._statistics.recurrence_cusum
        start_row = int(cusum.cusum_state[track_index, winner_index, CusumColumn.START_ROW])
        test_statistics = cusum.get_test_statistics(track_index, winner_index)
        has_label_conflict = test_statistics["by_inputs"] <= MAX_CONFLICT_INPUT_FRACTION * test_statistics["advantage"]
        change = DetectedChange(self.store.concepts[winner_index].id, start_row, test_statistics, has_label_conflict)
        remaining_mask = (np.arange(len(scores.row_indices)) > entry_index) & (scores.row_indices >= start_row)
        decision = self._create_decision("devolve", change, int(scores.row_indices[: entry_index + 1].max()))
        return decision._replace(
            entry_index=entry_index, remaining_scores=NormalizedScores(*(column[remaining_mask] for column in scores))
        )

    def _detect_change(self, scores: NormalizedScores) -> DetectedChange | None:
        """Run the user's detector on the active concept's distances, or the built-in tests if there is none."""
        statistics = self._statistics
        if self.detector is None:
            return change_detection.detect_change(statistics)
        distances = scores.distances[~np.isnan(scores.losses[:, statistics.active_index]), statistics.active_index]
        if not (len(distances) and self.detector.update(distances).drift):
            return None
        self.detector.reset()
        return change_detection.confirm_detector_alarm(statistics)

    def _create_decision(self, kind: str, change: DetectedChange, row_index: int) -> SwitchDecision:
        """Return the decision for `change`, with the validity of the ending visit and the row to roll back to."""
        statistics = self._statistics
        is_soon_after_decision = (
            change.start_row
            < statistics.last_decision_row + CHANGE_MARGIN_ROWS
            < statistics.visit_start_row + concept_validation.MAX_TRANSITION_ROWS
        )
        # A concept that is left this soon was reactivated in error, so the whole visit belongs to the new one.
        if kind == "evolve" and statistics.active_concept.visit_count and is_soon_after_decision:
            change = replace(change, start_row=min(change.start_row, statistics.visit_start_row))
        is_valid_visit = change.start_row - statistics.visit_start_row >= MIN_VISIT_ROWS
        if is_valid_visit and statistics.is_unconfirmed and kind in ("evolve", "devolve"):
            is_valid_visit = concept_validation.is_distinct_concept(statistics, change.start_row)
        rollback_row = change.start_row - CHANGE_MARGIN_ROWS if is_valid_visit else statistics.visit_start_row
        return SwitchDecision(kind, change, row_index, is_valid_visit, rollback_row)

    def _update_statistics(self, evidence: DriftEvidence, scores: NormalizedScores) -> None:
        """Add a block to the loss history, the class statistics, the input models and the error scaler."""
        statistics = self._statistics
        active_index = self._statistics.active_index
        is_new_row = scores.is_new_row
        challenger_index, current_state_index = (
            active_index if index is None else index
            for index in (evidence.challenger_index, evidence.current_state_index)
        )
        statistics.loss_history.add(
            scores, (active_index, challenger_index, current_state_index), statistics.active_concept
        )
        if evidence.predicted_classes is not None:
            statistics.class_errors.update(
                evidence.row_indices, evidence.class_indices, evidence.predicted_classes, scores.losses, active_index
            )
        X, sketched_inputs = evidence.X, evidence.input_likelihoods.sketched_inputs
        row_indices, group_indices = evidence.row_indices, evidence.class_indices + 1
        if not all(is_new_row.tolist()):
            X, sketched_inputs = X[is_new_row], sketched_inputs[is_new_row]
            row_indices = row_indices[is_new_row]
            group_indices = group_indices[is_new_row]
        if len(row_indices):
            statistics.input_models.update(X, sketched_inputs, row_indices, group_indices)
            self.next_row_index = statistics.next_row_index = int(row_indices[-1]) + 1
        if self.error_scaler.needs_calibration:
            self.error_scaler.update(evidence.distances[~np.isnan(scores.losses[:, active_index]), active_index])
