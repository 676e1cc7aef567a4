"""Metrics per visit: forgetting, return drop and recovery (section 7.3 of the survey).

A visit is a maximal run of consecutive rows of one concept. A recurrence is any visit of a concept after its first.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ocl_recur.core.validation import check_integer
from ocl_recur.metrics.encoding import (
    ColumnLike,
    EncodedColumn,
    check_consistent_length,
    compute_cumulative_counts,
    divide_or_nan,
    encode_column,
)
from ocl_recur.metrics.intervals import Estimate, compute_segment_sums, estimate_segment_means, mean_interval

ENTRY_EXIT_ROWS = 100  # labelled rows scored at the start and at the end of a visit
RECOVERY_WINDOW = 50  # labelled rows: short enough for brief visits, long enough to make chance recoveries rare
RECOVERY_ACCURACY_MARGIN = 0.05  # about one standard error of the accuracy over RECOVERY_WINDOW rows
RECOVERY_ERROR_MARGIN = 0.1  # for regression, as a fraction of the error at the end of the previous visit
RECOVERY_RELATIVE_TOLERANCE = 1e-9  # so that a window exactly at the margin counts as recovered despite rounding
SEARCH_BLOCK_ROWS = 1 << 17  # rows searched at a time, to bound memory use


@dataclass
class Visits:
    """Arrays with one entry per visit (a maximal run of rows of one concept), in stream order."""

    concept: EncodedColumn
    """The concept of the visit."""
    visit: np.ndarray
    """The number of the visit among the visits of its concept, counted from 1."""
    start: np.ndarray
    """The index of the visit's first row."""
    rows: np.ndarray
    """The number of rows in the visit."""


@dataclass
class Recurrences(Visits):
    """Visits with their scores: accuracies, or mean errors for regression. NaN where undefined."""

    score: Estimate
    """The score over all labelled rows of the visit."""
    entry: Estimate
    """The score over the first 100 labelled rows."""
    exit: Estimate
    """The score over the last 100 labelled rows."""
    forgetting: Estimate
    """How much worse `score` is than in the concept's best earlier visit. Negative if it is better."""
    return_drop: Estimate
    """How much worse `entry` is than the `exit` of the concept's previous visit."""
    recovery: np.ndarray
    """The number of rows before the first window whose first row and mean are within the margin of that `exit`."""
    censored: np.ndarray
    """True for a recurrence that ended before it recovered. Its `recovery` is NaN."""

    @property
    def least_recovery(self) -> np.ndarray:
        """A lower bound on `recovery`, in which a censored recurrence counts with its full length.

        Omitting censored recurrences would bias the mean in favour of the worst learners.
        """
        return np.where(self.censored, self.rows, self.recovery)


def visits(concepts: ColumnLike) -> Visits:
    """Split a stream into visits: maximal runs of rows of one concept.

    A row with a missing concept belongs to the current visit.

    Parameters
    ----------
    concepts
        The concept of each row.

    Examples
    --------
    >>> visits("AAB" + "AA").visit.tolist()
    [1, 1, 2]
    """
    concepts = encode_column(concepts)
    starts = np.flatnonzero(np.diff(concepts.codes, prepend=np.int32(-1)).astype(bool) & concepts.valid_mask)
    starts = starts[np.diff(concepts.codes[starts], prepend=-1) != 0]
    visit_concepts = concepts[starts]
    starts[:1] = 0
    visit_numbers = compute_cumulative_counts(visit_concepts.codes)
    return Visits(visit_concepts, visit_numbers, starts, np.diff(starts, append=len(concepts)))


def recurrences(
    concepts: ColumnLike,
    values: ArrayLike,
    *,
    regression: bool = False,
    window: int = RECOVERY_WINDOW,
    margin: float | None = None,
) -> Recurrences:
    """Compute the score of every visit, and the forgetting, return drop and recovery of every recurrence.

    Parameters
    ----------
    concepts
        The concept of each row.
    values
        The per-row result of `hits`, or of `distances` for regression.
    regression
        Whether `values` are errors, so that lower is better.
    window
        The number of labelled rows in the window that tests for recovery.
    margin
        How much worse than the previous visit's `exit` that window may score. By default 0.05 in accuracy or, for
        regression, the fraction 0.1 of the error.

    Examples
    --------
    >>> result = recurrences("AAAABBAAAABBAA", [1, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 1, 1, 1])
    >>> result.score.value.tolist(), result.forgetting.value.tolist()
    ([0.75, 0.5, 0.5, 1.0, 1.0], [nan, nan, 0.25, -0.5, -0.25])
    """
    concepts, values = encode_column(concepts), np.asarray(values)
    values = values if values.dtype.kind == "f" else values.astype(float)
    check_consistent_length(concepts, values)
    check_integer("window", window, 1, None)
    all_visits, labelled_indices = visits(concepts), np.flatnonzero(~np.isnan(values))
    # From here on, indices refer to the labelled rows only.
    values = values[labelled_indices]
    starts = np.searchsorted(labelled_indices, all_visits.start)
    ends = np.searchsorted(labelled_indices, all_visits.start + all_visits.rows)
    entry_exit_lengths = np.minimum(ENTRY_EXIT_ROWS, ends - starts)
    score = estimate_segment_means(values, starts, ends, not regression)
    entry_score = estimate_segment_means(values, starts, starts + entry_exit_lengths, not regression)
    exit_score = estimate_segment_means(values, ends - entry_exit_lengths, ends, not regression)

    sign = -1 if regression else 1  # makes higher better
    previous_visits, best_visits = _find_previous_and_best_visits(all_visits.concept.codes, sign * score.value)
    previous_exit, best_score = exit_score.take(previous_visits), score.take(best_visits)
    if regression:
        thresholds = -previous_exit.value * (1 + (RECOVERY_ERROR_MARGIN if margin is None else margin))
    else:
        thresholds = previous_exit.value - (RECOVERY_ACCURACY_MARGIN if margin is None else margin)
    recovery_indices = _find_recovery_indices(sign * values, starts, ends, thresholds, window)
    is_recovered = recovery_indices >= 0
    return_drop = entry_score.subtract(previous_exit) if regression else previous_exit.subtract(entry_score)
    recovery = np.full(len(starts), np.nan)
    # Counted from the visit's first labelled row, since performance before that row is unobserved.
    recovery[is_recovered] = labelled_indices[recovery_indices[is_recovered]] - labelled_indices[starts[is_recovered]]
    return Recurrences(
        **vars(all_visits),
        score=score,
        entry=entry_score,
        exit=exit_score,
        forgetting=score.subtract(best_score) if regression else best_score.subtract(score),
        return_drop=return_drop,
        recovery=recovery,
        censored=~np.isnan(return_drop.value) & ~is_recovered,
    )


def compute_segment_means(values: np.ndarray, start_indices: np.ndarray, end_indices: np.ndarray) -> np.ndarray:
    """Return the mean of `values[start:end]` for each pair of indices, ignoring NaN."""
    is_valid = ~np.isnan(values)
    return divide_or_nan(
        compute_segment_sums(np.where(is_valid, values, 0), start_indices, end_indices),
        compute_segment_sums(is_valid, start_indices, end_indices),
    )


def _find_previous_and_best_visits(
    concept_codes: np.ndarray, visit_scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each visit, the indices of its concept's previous and best-scoring earlier visits, or -1."""
    previous_visits, best_visits = np.full(len(concept_codes), -1), np.full(len(concept_codes), -1)
    for concept_visits in np.split(np.argsort(concept_codes, kind="stable"), np.bincount(concept_codes).cumsum()):
        if len(concept_visits) > 1:
            earlier_visits, later_visits = concept_visits[:-1], concept_visits[1:]
            is_running_best = visit_scores[earlier_visits] == np.fmax.accumulate(visit_scores[earlier_visits])
            previous_visits[later_visits] = earlier_visits
            best_visits[later_visits] = np.maximum.accumulate(np.where(is_running_best, earlier_visits, -1))
    return previous_visits, best_visits


def _find_recovery_indices(
    values: np.ndarray, start_indices: np.ndarray, end_indices: np.ndarray, thresholds: np.ndarray, window_size: int
) -> np.ndarray:
    """Return, for each visit, the first index at which the model has recovered, or -1.

    At that index, both the value and the mean of the window that starts there reach the visit's threshold. The window
    lies within the visit, and is shortened to the visit's length if necessary.
    """
    recovery_indices = np.full(len(start_indices), -1)
    window_sizes = np.clip(end_indices - start_indices, 1, window_size)
    thresholds = thresholds - RECOVERY_RELATIVE_TOLERANCE * np.abs(thresholds)
    for block_start in range(0, len(values) if len(start_indices) else 0, SEARCH_BLOCK_ROWS):
        indices = np.arange(block_start, min(block_start + SEARCH_BLOCK_ROWS, len(values)))
        visit_indices = np.searchsorted(end_indices, indices, "right")
        is_candidate = (
            (recovery_indices[visit_indices] < 0)
            & (indices + window_sizes[visit_indices] <= end_indices[visit_indices])
            & (values[indices] >= thresholds[visit_indices])
        )
        indices, visit_indices = indices[is_candidate], visit_indices[is_candidate]
        block = values[block_start : block_start + SEARCH_BLOCK_ROWS + window_size]
        prefix_sums = np.append(0, block.cumsum(dtype=float))
        offsets, sizes = indices - block_start, window_sizes[visit_indices]
        is_recovered = (prefix_sums[offsets + sizes] - prefix_sums[offsets]) / sizes >= thresholds[visit_indices]
        recovered_visits, first_occurrences = np.unique(visit_indices[is_recovered], return_index=True)
        recovery_indices[recovered_visits] = indices[is_recovered][first_occurrences]
    return recovery_indices


def compute_recovery_curve(
    values: np.ndarray, visit_starts: np.ndarray, visit_lengths: np.ndarray, offsets: np.ndarray
) -> Estimate:
    """Return the mean of `values` between consecutive `offsets` from the visits' starts, with intervals over visits.

    >>> values = np.array([0, 1, 1, 1, 1, 1.0])
    >>> compute_recovery_curve(values, np.array([0, 3]), np.array([3, 3]), np.array([0, 1, 3])).value
    array([0.5, 1. ])
    """
    bounds = visit_starts[:, None] + np.minimum(offsets, visit_lengths[:, None])
    means = compute_segment_means(values, bounds[:, :-1].ravel(), bounds[:, 1:].ravel())
    means = means.reshape(len(visit_starts), len(offsets) - 1)
    return Estimate(*np.array([mean_interval(column) for column in means.T]).T)


def transitions(concepts: ColumnLike) -> list[tuple[object, object, int]]:
    """Count the transitions between concepts, and return tuples of source, target and count.

    Parameters
    ----------
    concepts
        The concept of each row.

    Examples
    --------
    >>> transitions("AABABC")
    [('A', 'B', 2), ('B', 'A', 1), ('B', 'C', 1)]
    """
    visit_concepts = visits(concepts).concept
    codes, concept_ids = visit_concepts.codes, visit_concepts.categories
    concept_count = len(concept_ids)
    pairs, counts = np.unique(codes[:-1].astype(np.int64) * concept_count + codes[1:], return_counts=True)
    return [
        (concept_ids[pair // concept_count], concept_ids[pair % concept_count], count)
        for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True)
    ]
