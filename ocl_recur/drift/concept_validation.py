"""Validation of a new concept, which is merged into an older one unless it differs significantly."""

import numpy as np

from ocl_recur.drift.evidence import DetectedChange
from ocl_recur.drift.recurrence_cusum import FIT_ERROR_MARGIN, EvidenceKind, is_within_expected_error
from ocl_recur.drift.statistics import DriftStatistics

DUPLICATE_Z_THRESHOLD = 1.0  # z-score by which a new concept must differ from every older one when validation ends
CONFIRMATION_Z_THRESHOLD = 2.0  # z-score by which it must beat every older one to be kept after its first visit
MAX_TRANSITION_ROWS = 300  # a shorter first visit may be only a gradual change, and takes the two tests below
LABEL_Z_THRESHOLD = 1.0  # on the labels of the second half of the visit
INPUT_Z_THRESHOLD = 3.0  # on the inputs of the visit
RECENT_COMPARISON_ROWS = 48  # the most recent rows, which show the end state of a gradual change


def detect_transient_concept(statistics: DriftStatistics) -> DetectedChange | None:
    """Return a change back to a stored concept that has the same inputs as the new one and now has a lower error."""
    if (
        not (statistics.is_unconfirmed and statistics.last_change.is_loss_increase_only)
        or not RECENT_COMPARISON_ROWS <= len(statistics.loss_history.window) < statistics.settings.trial
    ):
        return None
    start_row = statistics.loss_history.get_start_row(RECENT_COMPARISON_ROWS)
    row_count, active_distance_sum, distance_sums = statistics.loss_history.sum_distances(start_row)
    distance_sums[statistics.active_index] = float("inf")
    best_index = int(distance_sums.argmin())
    max_distance_sum = min(
        active_distance_sum - statistics.threshold_multiplier**2,
        row_count * (statistics.mean_errors[best_index] + FIT_ERROR_MARGIN),
    )
    if (
        distance_sums[best_index] <= max_distance_sum
        and statistics.compute_separation()[best_index, EvidenceKind.INPUT] < 2 * DUPLICATE_Z_THRESHOLD
    ):
        return DetectedChange(
            statistics.concepts[best_index].id,
            start_row,
            {"distance": float(distance_sums[best_index]), "live_distance": active_distance_sum},
        )
    return None


def detect_duplicate_concept(statistics: DriftStatistics) -> DetectedChange | None:
    """Return a change back to a stored concept if validation has ended without separating the new one from it."""
    if (
        not statistics.is_unconfirmed
        or statistics.next_row_index - statistics.last_decision_row < statistics.settings.trial
    ):
        return None
    separation = statistics.compute_separation().max(axis=1)
    if separation[best_index := int(separation.argmin())] >= DUPLICATE_Z_THRESHOLD:
        return None
    row_count, _, distance_sums = statistics.loss_history.sum_distances(statistics.visit_start_row)
    is_match = row_count >= statistics.settings.blip and is_within_expected_error(
        distance_sums[best_index], float(row_count), statistics.mean_errors[best_index]
    )
    if not is_match:
        return None
    return DetectedChange(
        statistics.concepts[best_index].id, statistics.visit_start_row, {"separation": float(separation[best_index])}
    )


def is_distinct_concept(statistics: DriftStatistics, end_row: int) -> bool:
    """Return whether a first visit that ends at `end_row` was a distinct concept rather than a transition."""
    separation = statistics.compute_separation()
    if end_row - statistics.visit_start_row > MAX_TRANSITION_ROWS:
        return bool(separation.max(axis=1).min() > CONFIRMATION_Z_THRESHOLD)
    _, active_distance_sum, distance_sums = statistics.loss_history.sum_distances(
        (statistics.visit_start_row + end_row) // 2, end_row
    )
    is_better = distance_sums - active_distance_sum > LABEL_Z_THRESHOLD * np.sqrt(distance_sums + active_distance_sum)
    return bool((is_better | (separation[:, EvidenceKind.INPUT] > INPUT_Z_THRESHOLD)).all())
