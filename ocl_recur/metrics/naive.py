"""Baseline predictors that use only past labels, and scores relative to a baseline (section 4.1 of the survey).

With `delay=d`, the label of row `t` arrives after row `t + d` has been predicted, as in `prequential`.
"""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ocl_recur.core.validation import check_choice, check_number, check_parameter
from ocl_recur.metrics.encoding import (
    MISSING_CODE,
    ColumnLike,
    EncodedColumn,
    compute_cumulative_counts,
    divide_or_nan,
    encode_column,
)
from ocl_recur.metrics.overall import accuracy, agreement, compute_skill_score, hits


def compute_label_arrivals(labelled_mask: np.ndarray, delay: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the labelled rows' indices in order of label arrival, and the number of labels arrived before each row."""
    delays = np.asarray(delay)
    is_valid = delays.dtype.kind in "iu" and delays.shape in ((), labelled_mask.shape) and not (delays < 0).any()
    check_parameter("delay", delay, is_valid, "an integer of at least 0, or one such integer per row")
    row_count = len(labelled_mask)
    labelled_indices = np.arange(row_count, dtype=np.int32)[labelled_mask]
    if not delays.ndim:  # a constant delay needs no sort, and a third of the memory
        lag = min(int(delays) + 1, row_count)
        later_counts = labelled_mask[: row_count - lag].cumsum(dtype=np.int32)
        return labelled_indices, np.concatenate([np.zeros(lag, np.int32), later_counts])
    arrival_rows = labelled_indices + 1 + np.minimum(delays.astype(np.int64), row_count)[labelled_indices]
    arrival_order = labelled_indices[np.argsort(arrival_rows, kind="stable")]
    return arrival_order, np.bincount(arrival_rows, minlength=row_count)[:row_count].cumsum(dtype=np.int32)


def _compute_latest_values(
    values: np.ndarray, labelled_mask: np.ndarray, delay: ArrayLike, initial_value: float
) -> np.ndarray:
    """Return, for each row, the value of the latest row whose label has arrived, or `initial_value` if none has."""
    arrival_order, arrived_counts = compute_label_arrivals(labelled_mask, delay)
    return np.insert(values[np.maximum.accumulate(arrival_order)], 0, initial_value, axis=0)[arrived_counts]


def no_change(y: ColumnLike, delay: ArrayLike = 0) -> EncodedColumn:
    """Predict the label of the latest row whose label has arrived, or the lowest class if none has.

    Parameters
    ----------
    y
        The true labels. None or NaN marks an unlabelled row.
    delay
        The label delay in rows: a single integer, or one per row.

    Examples
    --------
    >>> no_change([0, 1, 1, 2, 2], delay=1).tolist()
    [0, 0, 0, 1, 1]
    """
    y = encode_column(y)
    initial_code = 0 if y.categories else MISSING_CODE
    return EncodedColumn(_compute_latest_values(y.codes, y.valid_mask, delay, initial_code), y.categories)


def majority(y: ColumnLike, delay: ArrayLike = 0) -> EncodedColumn:
    """Predict the most frequent label that has arrived, or the lowest class if none has.

    In a tie, the class that reached the count first is predicted.

    Parameters
    ----------
    y
        The true labels. None or NaN marks an unlabelled row.
    delay
        The label delay in rows: a single integer, or one per row.

    Examples
    --------
    >>> majority([0, 1, 1, 2, 2]).tolist()
    [0, 0, 0, 1, 1]
    """
    y = encode_column(y)
    arrival_order, arrived_counts = compute_label_arrivals(y.valid_mask, delay)
    labels = y.codes[arrival_order]
    max_counts = np.maximum.accumulate(compute_cumulative_counts(labels))
    # The class that first reaches a count is the majority until some class reaches the next count.
    is_new_maximum = np.diff(max_counts, prepend=np.int32(0)) > 0
    majority_by_count = np.insert(labels[is_new_maximum], 0, 0 if y.categories else MISSING_CODE)
    return EncodedColumn(majority_by_count[np.insert(max_counts, 0, 0)[arrived_counts]], y.categories)


def _compute_labelled_mask(y: np.ndarray) -> np.ndarray:
    return np.isfinite(y).all(axis=tuple(range(1, y.ndim)))


def last_target(y: ArrayLike, delay: ArrayLike = 0) -> np.ndarray:
    """Predict the target of the latest row whose target has arrived: `no_change` for regression.

    Parameters
    ----------
    y
        The regression targets: a scalar or a vector per row. NaN marks an unlabelled row.
    delay
        The label delay in rows: a single integer, or one per row.

    Examples
    --------
    >>> last_target([1, 3, 8]).tolist()
    [nan, 1.0, 3.0]
    """
    targets = np.asarray(y, float)
    return _compute_latest_values(targets, _compute_labelled_mask(targets), delay, np.nan)


def mean_target(y: ArrayLike, delay: ArrayLike = 0) -> np.ndarray:
    """Predict the mean of the targets that have arrived: `majority` for regression.

    Parameters
    ----------
    y
        The regression targets: a scalar or a vector per row. NaN marks an unlabelled row.
    delay
        The label delay in rows: a single integer, or one per row.

    Examples
    --------
    >>> mean_target([1, 3, 8]).tolist()
    [nan, 1.0, 2.0]
    """
    targets = np.asarray(y, float)
    arrival_order, arrived_counts = compute_label_arrivals(_compute_labelled_mask(targets), delay)
    running_means = (targets[arrival_order].cumsum(axis=0).T / np.arange(1, len(arrival_order) + 1)).T
    return np.insert(running_means, 0, np.nan, axis=0)[arrived_counts]


def compute_majority_fraction(y: ColumnLike) -> float:
    """Return the frequency of the majority class in all of `y`: the accuracy of the best constant prediction."""
    y = encode_column(y)
    return float(divide_or_nan(np.bincount(y.codes[y.valid_mask]).max(initial=0), y.valid_mask.sum()))


def kappa_temporal(y: ColumnLike, y_pred: ColumnLike, delay: ArrayLike = 0) -> float:
    """Return `(accuracy − b) / (1 − b)`, where `b` is the accuracy of the `no_change` baseline.

    Parameters
    ----------
    y
        The true labels. None or NaN marks an unlabelled row.
    y_pred
        The predicted labels. None or NaN marks a missing prediction.
    delay
        The label delay in rows: a single integer, or one per row.

    Examples
    --------
    >>> round(kappa_temporal([0, 0, 1, 1, 1, 0, 1, 1, 2, 1], [0, 1, 1, 1, 0, 0, 1, 1, 1, 1]), 4)
    0.4
    """
    y = encode_column(y)
    return float(compute_skill_score(accuracy(y, y_pred), accuracy(y, no_change(y, delay))))


def kappa_m(y: ColumnLike, y_pred: ColumnLike) -> float:
    """Return `(accuracy − b) / (1 − b)`, where `b` is the frequency of the majority class in all of `y`.

    MOA's Kappa M uses the running majority instead.

    Parameters
    ----------
    y
        The true labels. None or NaN marks an unlabelled row.
    y_pred
        The predicted labels. None or NaN marks a missing prediction.

    Examples
    --------
    >>> round(kappa_m([0, 0, 1, 1, 1, 0, 1, 1, 2, 1], [0, 1, 1, 1, 0, 0, 1, 1, 1, 1]), 4)
    0.25
    """
    y = encode_column(y)
    return float(compute_skill_score(accuracy(y, y_pred), compute_majority_fraction(y)))


def q_statistic(y: ColumnLike, a: ColumnLike, b: ColumnLike) -> np.ndarray:
    """Return, for each row, `log(B_err / A_err)` of the cumulative error counts of two systems.

    It is positive where A is better, and NaN until both systems have made an error.

    Parameters
    ----------
    y
        The true labels. None or NaN marks an unlabelled row.
    a
        The predictions of system A.
    b
        The predictions of the baseline B.

    Examples
    --------
    >>> q_statistic([0, 0, 0], a=[0, 1, 0], b=[1, 1, 1]).round(3).tolist()
    [nan, 0.693, 1.099]
    """
    y = encode_column(y)
    a_errors, b_errors = (np.cumsum(hits(y, predictions) == 0) for predictions in (a, b))
    return np.log(divide_or_nan(np.where(b_errors, b_errors, np.nan), a_errors))


def cumulative_gain(
    y: ColumnLike, a: ColumnLike, b: ColumnLike, every: int = 1000, score: Literal["accuracy", "kappa"] = "accuracy"
) -> float:
    """Return the sum of `score(A) − score(B)` over consecutive segments of `every` rows.

    A shorter last segment is weighted by its length. A segment with an undefined score contributes 0.

    Parameters
    ----------
    y
        The true labels. None or NaN marks an unlabelled row.
    a
        The predictions of system A.
    b
        The predictions of the baseline B.
    every
        The number of rows in a segment.
    score
        `"accuracy"` or `"kappa"`.

    Examples
    --------
    >>> cumulative_gain([0, 1, 0, 1], a=[0, 1, 0, 1], b=[0, 0, 1, 0], every=2)
    1.5
    """
    check_number("every", every, 1)
    check_choice("score", score, ("accuracy", "kappa"))
    y = encode_column(y)
    starts = np.arange(0, max(len(y), 1), every)
    a_scores, b_scores = (getattr(agreement(y, predictions, starts), score) for predictions in (a, b))
    return float(np.nansum((a_scores - b_scores) * np.diff(starts, append=len(y)) / every))


def compute_sortedness(y: ColumnLike) -> float:
    """Return 1 for rows sorted by label and about 0 for shuffled rows, from the number of label changes.

    The result is NaN if there are too few rows to distinguish the two.

    >>> compute_sortedness("aaaabbbbcccc")
    1.0
    """
    y = encode_column(y)
    labels = y.codes[y.valid_mask]
    counts = np.bincount(labels).astype(float)
    sorted_changes = np.count_nonzero(counts) - 1
    shuffled_changes = len(labels) - (counts**2).sum() / max(len(labels), 1)  # expected in a random order
    if shuffled_changes < 2 * (sorted_changes + 1):
        return np.nan
    return float((shuffled_changes - np.count_nonzero(np.diff(labels))) / (shuffled_changes - sorted_changes))
