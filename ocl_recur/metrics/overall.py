"""Classification and regression metrics. Unlabelled rows are not scored, and a missing predicted class is an error."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ocl_recur import measure
from ocl_recur.metrics.encoding import ColumnLike, check_consistent_length, divide_or_nan, encode_label_pair


@dataclass
class Agreement:
    """Classification scores with one entry per segment of rows. NaN where undefined."""

    accuracy: np.ndarray
    """The fraction of labelled rows that are predicted correctly."""
    kappa: np.ndarray
    """Cohen's kappa, `(accuracy − chance) / (1 − chance)`, with `chance` from the class frequencies."""
    balanced_accuracy: np.ndarray
    """The mean recall of the classes that occur."""
    recall: list[dict[Any, float]]
    """The recall of each class that occurs."""


def agreement(y: ColumnLike, y_pred: ColumnLike, starts: ArrayLike = (0,)) -> Agreement:
    """Compute accuracy, kappa, balanced accuracy and recall for each segment of rows.

    Parameters
    ----------
    y
        The true labels. None or NaN marks an unlabelled row.
    y_pred
        The predicted labels. None or NaN marks a missing prediction.
    starts
        The index of the first row of each segment, starting with 0.

    Examples
    --------
    >>> agreement("aabb", "abbb", starts=[0, 2]).recall
    [{'a': 0.5}, {'b': 1.0}]
    """
    y, y_pred = encode_label_pair(y, y_pred)
    bounds, class_count = np.append(np.asarray(starts, int), len(y)), max(len(y.categories), 1)
    segment_count = len(bounds) - 1
    # A key encodes a segment and a class. Only keys that occur are counted, since segments × classes can far exceed
    # the number of rows.
    key_dtype = np.min_scalar_type(-segment_count * class_count)
    key_offsets = (np.arange(segment_count) * class_count).astype(key_dtype).repeat(np.diff(bounds))
    keys, support = np.unique((key_offsets + y.codes)[y.valid_mask], return_counts=True)

    def count_predictions_by_key(row_mask: np.ndarray) -> np.ndarray:
        predicted_keys = np.sort((key_offsets + y_pred.codes)[row_mask & y.valid_mask])
        return np.searchsorted(predicted_keys, keys, "right") - np.searchsorted(predicted_keys, keys)

    def sum_by_segment(values_by_key: np.ndarray | None) -> np.ndarray:
        return np.bincount(keys // class_count, values_by_key, segment_count)

    correct_counts, labelled_counts = count_predictions_by_key(y.codes == y_pred.codes), sum_by_segment(support)
    accuracies = divide_or_nan(sum_by_segment(correct_counts), labelled_counts)
    chance = divide_or_nan(sum_by_segment(support * count_predictions_by_key(y_pred.valid_mask)), labelled_counts**2)
    recall_by_key = correct_counts / support
    recalls: list[dict[Any, float]] = [{} for _ in range(segment_count)]
    for key, value in zip(keys.tolist(), recall_by_key.tolist(), strict=True):
        recalls[key // class_count][y.categories[key % class_count]] = value
    balanced_accuracies = divide_or_nan(sum_by_segment(recall_by_key), sum_by_segment(None))
    return Agreement(accuracies, compute_skill_score(accuracies, chance), balanced_accuracies, recalls)


def compute_skill_score(score: ArrayLike, baseline: ArrayLike) -> np.ndarray:
    """Return `(score − baseline) / (1 − baseline)`, the formula of every kappa statistic."""
    return divide_or_nan(np.subtract(score, baseline), np.subtract(1, baseline))


def hits(y: ColumnLike, y_pred: ColumnLike) -> np.ndarray:
    """Return, for each row, 1 if the prediction is correct, 0 if it is incorrect or missing, and NaN if unlabelled.

    Parameters
    ----------
    y
        The true labels. None or NaN marks an unlabelled row.
    y_pred
        The predicted labels. None or NaN marks a missing prediction.

    Examples
    --------
    >>> hits(["a", "b", None, "a"], [None, "b", "b", "b"]).tolist()
    [0.0, 1.0, nan, 0.0]
    """
    y, y_pred = encode_label_pair(y, y_pred)
    return np.where(y.valid_mask, y.codes == y_pred.codes, np.float32("nan"))


def compute_nanmean(values: np.ndarray) -> float:
    """Return the mean of `values`, ignoring NaN. Unlike `np.nanmean`, return NaN without a warning if none remain."""
    is_valid = ~np.isnan(values)
    return float(divide_or_nan(values.sum(where=is_valid, dtype=float), is_valid.sum()))


def accuracy(y: ColumnLike, y_pred: ColumnLike) -> float:
    """Return the fraction of labelled rows that are predicted correctly.

    Parameters
    ----------
    y
        The true labels. None or NaN marks an unlabelled row.
    y_pred
        The predicted labels. None or NaN marks a missing prediction.

    Examples
    --------
    >>> accuracy([0, 0, 1, 1, 1, 0, 1, 1, 2, 1], [0, 1, 1, 1, 0, 0, 1, 1, 1, 1])
    0.7
    """
    return compute_nanmean(hits(y, y_pred))


def kappa(y: ColumnLike, y_pred: ColumnLike) -> float:
    """Return Cohen's kappa, or NaN if all labels and predictions are the same class.

    Parameters
    ----------
    y
        The true labels. None or NaN marks an unlabelled row.
    y_pred
        The predicted labels. None or NaN marks a missing prediction.

    Examples
    --------
    >>> round(kappa([0, 0, 1, 1, 1, 0, 1, 1, 2, 1], [0, 1, 1, 1, 0, 0, 1, 1, 1, 1]), 4)
    0.3878
    """
    return float(agreement(y, y_pred).kappa[0])


def balanced_accuracy(y: ColumnLike, y_pred: ColumnLike) -> float:
    """Return the mean of the per-class recalls.

    Parameters
    ----------
    y
        The true labels. None or NaN marks an unlabelled row.
    y_pred
        The predicted labels. None or NaN marks a missing prediction.

    Examples
    --------
    >>> balanced_accuracy("aaab", "aaaa")
    0.5
    """
    return float(agreement(y, y_pred).balanced_accuracy[0])


def recall(y: ColumnLike, y_pred: ColumnLike) -> dict[Any, float]:
    """Return, for each class, the fraction of its rows that are predicted correctly.

    Parameters
    ----------
    y
        The true labels. None or NaN marks an unlabelled row.
    y_pred
        The predicted labels. None or NaN marks a missing prediction.

    Examples
    --------
    >>> recall("aaab", "aaaa")
    {'a': 1.0, 'b': 0.0}
    """
    return agreement(y, y_pred).recall[0]


def distances(y: ArrayLike, y_pred: ArrayLike) -> np.ndarray:
    """Return each row's absolute error, or its Euclidean error for vector targets.

    The error is NaN unless both the target and the prediction are finite.

    Parameters
    ----------
    y
        The regression targets: a scalar or a vector per row. NaN marks an unlabelled row.
    y_pred
        The predictions, with the shape of `y`.
    """
    targets, predictions = np.asarray(y, float), np.asarray(y_pred, float)
    check_consistent_length(targets, predictions)
    if targets.shape != predictions.shape:
        raise ValueError(f"y and y_pred must have the same shape; got {targets.shape} and {predictions.shape}")
    with np.errstate(invalid="ignore", over="ignore"):
        errors = (measure.absolute if targets.ndim == 1 else measure.norm)(targets, predictions)
    errors[np.isinf(errors)] = np.nan
    return errors


def mae(y: ArrayLike, y_pred: ArrayLike) -> float:
    """Return the mean absolute error: the mean of `distances`.

    Parameters
    ----------
    y
        The regression targets: a scalar or a vector per row. NaN marks an unlabelled row.
    y_pred
        The predictions, with the shape of `y`.

    Examples
    --------
    >>> mae([1, 2, None], [2, 5, 0])
    2.0
    """
    return compute_nanmean(distances(y, y_pred))


def rmse(y: ArrayLike, y_pred: ArrayLike) -> float:
    """Return the root mean squared error: the root mean square of `distances`.

    Parameters
    ----------
    y
        The regression targets: a scalar or a vector per row. NaN marks an unlabelled row.
    y_pred
        The predictions, with the shape of `y`.

    Examples
    --------
    >>> rmse([0, 0], [1, 7])
    5.0
    """
    return compute_nanmean(distances(y, y_pred) ** 2) ** 0.5
