"""Change tests for blocks in which no recurrence CUSUM has fired.

A detected change is assigned to a stored concept if one fits the rows, and otherwise to a new concept. Thresholds are
in nats, and are multiplied by `DriftStatistics.threshold_multiplier`.
"""

import math
from dataclasses import replace

import numpy as np

from ocl_recur.drift.evidence import DetectedChange
from ocl_recur.drift.recurrence_cusum import CusumColumn, CusumTrack, is_within_expected_error
from ocl_recur.drift.statistics import DriftStatistics

MIN_EVIDENCE_NATS = 2.0  # the loss increase and the challenger advantage are summed only if both exceed this
MIN_CANDIDATE_CUSUM = 3.0  # CUSUM at which a stored concept is a candidate after a significant input shift
MIN_COVERAGE_FRACTION = 0.7  # fraction of the shifted rows that the candidate's CUSUM must span
LOSS_INCREASE_Z_THRESHOLD = 2.0  # z-score by which a stored concept must beat the active one after a loss increase
CLASS_CHANGE_Z_THRESHOLD = 0.5  # the same after a single-class change, which affects few rows
GRADUAL_DRIFT_WAIT_ROWS = 200  # a loss increase that fades, or looks like interleaved concepts, must last this long
SNAPSHOT_COMPARISON_ROWS = 500  # rows after a recurrence in which the challenger is compared with the snapshot
STABLE_VISIT_ROWS = 2000  # visit length after which an input shift must be a step change to create a concept
MIN_SHIFT_ROWS = 96  # rows that an input shift must last in a stable visit
LARGE_SHIFT_MULTIPLIER = 3.0  # multiple of the threshold from which `MIN_SHIFT_ROWS` does not apply
CLASS_TEST_WARMUP_ROWS = 400  # rows in which a new model may still lose a class without any drift


def detect_change(statistics: DriftStatistics) -> DetectedChange | None:
    """Run the built-in change tests, the most informative first, and return the first change found.

    After a recurrence with conflicting labels, the challenger has started from the stored state and trained only on
    this visit. Any advantage that it gains therefore shows that the visit differs from the concept.
    """
    settings = statistics.settings
    has_label_conflict = statistics.last_change.has_label_conflict
    multiplier = statistics.threshold_multiplier
    active_concept = statistics.active_concept
    visit_rows = statistics.next_row_index - statistics.visit_start_row
    loss_increase, increase_rows = _compute_loss_increase(statistics)
    test_statistics = {"rise": loss_increase, "patience": multiplier}
    is_conflicting_recurrence = has_label_conflict and active_concept.visit_count > 0
    min_evidence = MIN_EVIDENCE_NATS * multiplier
    if loss_increase > min_evidence or is_conflicting_recurrence:
        advantage, advantage_rows = statistics.loss_history.compute_challenger_advantage(
            against_snapshot=is_conflicting_recurrence and visit_rows < SNAPSHOT_COMPARISON_ROWS
        )
        test_statistics["lead"] = advantage
        is_lasting_advantage = advantage_rows >= settings.blip
        # Without a label conflict, the challenger has trained on more rows than this concept, so more is required.
        joint_threshold = (settings.rise_and_lead if has_label_conflict else settings.rise) * multiplier
        if (
            is_lasting_advantage
            and min(loss_increase, advantage) > min_evidence
            and loss_increase + advantage > joint_threshold
        ):
            changed_rows = max(increase_rows, advantage_rows if advantage > loss_increase else 0)
            return _match_concept_by_error(
                statistics, statistics.loss_history.get_start_row(changed_rows), test_statistics
            )
        if loss_increase > min_evidence and (
            change := _detect_loss_change(statistics, loss_increase, increase_rows, test_statistics)
        ):
            return change
        # Two concepts that were mistaken for one show no loss increase, since the mean loss is that of their mixture.
        if is_lasting_advantage and is_conflicting_recurrence and advantage > settings.lead * multiplier:
            start_row = max(statistics.loss_history.get_start_row(advantage_rows), statistics.visit_start_row)
            return DetectedChange(None, start_row, test_statistics)

    run_nats, start_row, changed_class = statistics.class_errors.find_strongest_error_run(statistics.next_row_index)
    is_warmed_up = start_row - statistics.visit_start_row > CLASS_TEST_WARMUP_ROWS or (
        len(statistics.concepts) > 1 and (active_concept.tested_count or visit_rows > CLASS_TEST_WARMUP_ROWS)
    )
    if (
        run_nats > settings.broken_class * multiplier
        and statistics.next_row_index - start_row > 2 * settings.blip
        and is_warmed_up
        and loss_increase < settings.rise * multiplier
    ):
        change = _match_concept_by_error(
            statistics, start_row, test_statistics | {"broken_class": run_nats}, CLASS_CHANGE_Z_THRESHOLD
        )
        return replace(change, changed_class=changed_class)

    shift_nats, start_row, shift_rows = statistics.input_models.compute_mean_shift(by_class=False)
    if shift_nats > settings.shift * multiplier and shift_rows >= settings.blip:
        return _resolve_input_shift(statistics, start_row, test_statistics | {"shift": shift_nats})
    return None


def confirm_detector_alarm(statistics: DriftStatistics) -> DetectedChange | None:
    """Return the change behind an alarm of the user's detector, or None if the loss has not increased.

    Some detectors also fire when the error falls, which is ordinary learning.
    """
    loss_increase, row_count = _compute_loss_increase(statistics)
    if loss_increase > MIN_EVIDENCE_NATS:
        return _match_concept_by_error(
            statistics, statistics.loss_history.get_start_row(row_count), {"rise": loss_increase}
        )
    return None


def _compute_loss_increase(statistics: DriftStatistics) -> tuple[float, int]:
    """Return the log-likelihood ratio of a loss increase, and the number of labelled rows that it spans.

    The log of the rows per label is added: with sparse labels, a change is that much more likely at each label.
    """
    loss_increase, row_count = statistics.loss_history.compute_loss_increase(statistics.active_concept)
    return loss_increase + math.log(statistics.loss_history.rows_per_label) if loss_increase else 0.0, row_count


def _detect_loss_change(
    statistics: DriftStatistics, loss_increase_llr: float, row_count: int, test_statistics: dict[str, float]
) -> DetectedChange | None:
    """Detect a large loss increase, or a small one together with a swap of the class-conditional input means."""
    loss_history = statistics.loss_history
    settings = statistics.settings
    multiplier = test_statistics["patience"]
    shift_nats, start_row, shift_rows = statistics.input_models.compute_mean_shift(by_class=True)
    has_class_swap = (
        shift_nats > settings.shift * multiplier
        and settings.blip <= shift_rows < 2 * row_count * loss_history.rows_per_label
    )
    if not has_class_swap and (loss_increase_llr <= settings.rise * multiplier or row_count < settings.blip):
        return None
    start_row = (
        start_row if has_class_swap and shift_nats > loss_increase_llr else loss_history.get_start_row(row_count)
    )
    change = _match_concept_by_error(statistics, start_row, test_statistics | {"class_shift": shift_nats})
    may_be_gradual = row_count < GRADUAL_DRIFT_WAIT_ROWS and (
        not loss_history.is_increase_sustained(row_count, settings.blip // 2) or _is_interleaved(statistics, start_row)
    )
    if change.target_id is None:
        return None if may_be_gradual else replace(change, is_loss_increase_only=True)
    target_index = statistics.concepts.index(statistics.store[change.target_id])
    return replace(
        change,
        is_loss_increase_only=True,
        has_stale_input_statistics=statistics.input_models.rejects_concept(target_index, start_row),
    )


def _is_interleaved(statistics: DriftStatistics, start_row: int) -> bool:
    """Return whether the rows from `start_row` fit a mix of the active and a stored concept (gradual drift)."""
    mean_errors = statistics.mean_errors
    row_count, pair_distance_sums = statistics.loss_history.sum_pairwise_min_distances(start_row)
    pair_distance_sums[statistics.active_index] = np.inf
    return bool(
        (pair_distance_sums < row_count * np.minimum(mean_errors, mean_errors[statistics.active_index]) + 1).any()
    )


def _match_concept_by_error(
    statistics: DriftStatistics,
    start_row: int,
    test_statistics: dict[str, float],
    z_threshold: float = LOSS_INCREASE_Z_THRESHOLD,
) -> DetectedChange:
    """Return a change at `start_row` whose target is the best-fitting stored concept, or None for a new concept.

    The stored concept must beat the active one by `z_threshold` standard errors, and be within its expected error. Its
    CUSUM need not have reached the threshold.
    """
    row_count, active_distance_sum, distance_sums = statistics.loss_history.sum_distances(start_row)
    best_index = int(distance_sums.argmin())
    is_better = (
        active_distance_sum - distance_sums[best_index] > z_threshold * np.sqrt(active_distance_sum)
        and best_index != statistics.active_index
    )
    is_match = is_better and is_within_expected_error(
        distance_sums[best_index], float(row_count), statistics.mean_errors[best_index]
    )
    return DetectedChange(statistics.concepts[best_index].id if is_match else None, start_row, test_statistics)


def _resolve_input_shift(
    statistics: DriftStatistics, start_row: int, test_statistics: dict[str, float]
) -> DetectedChange | None:
    """Assign an input shift to a stored concept whose CUSUM has grown over those rows, or else to a new concept.

    Return None if the shift is only slow covariate drift.
    """
    cusum_states = statistics.recurrence_cusum.cusum_state[CusumTrack.NEW_ROW]
    for concept_index in np.argsort(-cusum_states[:, CusumColumn.CUSUM]).tolist():
        cusum, cusum_start_row, label_count, distance_sum = cusum_states[
            concept_index, : CusumColumn.ACTIVE_DISTANCE_SUM
        ].tolist()
        covers_shift = statistics.next_row_index - cusum_start_row > MIN_COVERAGE_FRACTION * (
            statistics.next_row_index - start_row
        )
        if (
            cusum > MIN_CANDIDATE_CUSUM
            and covers_shift
            and is_within_expected_error(distance_sum, label_count, statistics.mean_errors[concept_index])
        ):
            return DetectedChange(
                statistics.concepts[concept_index].id, int(cusum_start_row), test_statistics, has_label_conflict=False
            )
    if _confirm_abrupt_shift(statistics, start_row, test_statistics):
        return DetectedChange(None, start_row, test_statistics, has_label_conflict=False)
    return None


def _confirm_abrupt_shift(statistics: DriftStatistics, start_row: int, test_statistics: dict[str, float]) -> bool:
    """Return whether the input shift at `start_row` is an abrupt change rather than slow covariate drift.

    Also update the slow-drift statistics, and clear the residual window if the shift is rejected.
    """
    input_models = statistics.input_models
    visit_start_row = statistics.visit_start_row
    # Early in a visit, the last decision may itself be the cause of the shift.
    is_stable_visit = len(statistics.concepts) == 1 or statistics.next_row_index - visit_start_row > STABLE_VISIT_ROWS
    if (
        is_stable_visit
        and statistics.next_row_index - start_row < MIN_SHIFT_ROWS
        and test_statistics["shift"] < LARGE_SHIFT_MULTIPLIER * statistics.settings.shift
    ):
        return False
    input_models.update_slow_drift(visit_start_row, start_row)
    if is_stable_visit:
        input_models.update_slow_drift(start_row + MIN_SHIFT_ROWS // 4, statistics.next_row_index)
    is_covariate_drift = test_statistics["rise"] < MIN_EVIDENCE_NATS and (
        input_models.has_slow_drift or input_models.has_single_step_column(visit_start_row, start_row)
    )
    if is_covariate_drift or (is_stable_visit and not input_models.has_step_change(visit_start_row, start_row)):
        input_models.residual_window.clear()
        return False
    return True
