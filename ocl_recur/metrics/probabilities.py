"""Metrics of predicted probabilities, with scikit-learn's definitions.

`probabilities` maps each class to a column, as a data frame does. NaN counts as probability 0. A row that has only NaN
gets the running class frequencies (the base rates), so that a system gains nothing by abstaining on hard rows.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ocl_recur.metrics.encoding import ColumnLike, EncodedColumn, check_consistent_length, divide_or_nan, encode_column
from ocl_recur.metrics.naive import compute_label_arrivals

MIN_PROBABILITY = float(np.finfo(float).eps)  # scikit-learn's clipping: probability 0 gives a log loss of 36
CALIBRATION_BIN_COUNT = 10  # equal-frequency bins: with equal widths, a rare class would fill only the first
MAX_BLOCK_CELLS = 1 << 18  # rows × classes processed at a time: a full copy may not fit in memory
RARE_CLASS_FREQUENCY_RATIO = 0.2  # relative to the uniform frequency: 10% of the rows for two classes
BOOLEAN_LABEL_PAIRS = ([0, 1], ["0", "1"], ["false", "true"], ["no", "yes"])


class Calibration(NamedTuple):
    """A calibration curve, with one entry per bin in ascending order of probability."""

    predicted: np.ndarray
    """The mean predicted probability."""
    observed: np.ndarray
    """The observed frequency of the event."""
    rows: np.ndarray
    """The number of rows."""

    @property
    def error(self) -> float:
        """The expected calibration error: the mean of `|predicted − observed|`, weighted by `rows`."""
        return float(divide_or_nan(abs(self.predicted - self.observed) @ self.rows, self.rows.sum()))


class PrecisionRecall(NamedTuple):
    """A precision-recall curve. Rows that score at least `threshold` are predicted positive.

    The thresholds are the distinct scores of the positive rows, in descending order.
    """

    threshold: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    @property
    def average(self) -> float:
        """The average precision."""
        return float(np.diff(self.recall, prepend=0) @ self.precision) if len(self.recall) else np.nan


@dataclass
class ProbabilityScores:
    """Scores of predicted probabilities, NaN where undefined. Fields from `positive` on are None unless binary."""

    log_loss: float
    """The mean of `−ln p` of the true class."""
    base_rate_log_loss: float
    """The log loss of a baseline that predicts the class frequencies among the labels that have arrived."""
    brier_score: float
    """The mean squared distance between the probabilities and the one-hot label, halved for two classes."""
    calibration: Calibration
    """The calibration curve of the positive class or, with more than two classes, of the most probable class."""
    positive: Any = None
    """The positive class: the minority class. For boolean labels it is 1, true or yes, unless the other is rare."""
    positive_share: float | None = None
    """The frequency of the positive class, which is the average precision of a random classifier."""
    roc_auc: float | None = None
    """The area under the ROC curve: the probability that a positive row scores above a negative one."""
    precision_recall: PrecisionRecall | None = None
    """The precision-recall curve, with its `average` precision."""


def probability_scores(
    y: ColumnLike, probabilities: Mapping[Hashable, ArrayLike], delay: ArrayLike = 0
) -> ProbabilityScores:
    """Compute log loss, Brier score, calibration and, for two classes, ranking metrics, over the labelled rows.

    Parameters
    ----------
    y
        The true labels. None or NaN marks an unlabelled row.
    probabilities
        A data frame or a mapping, with one column of probabilities per class.
    delay
        The label delay in rows, for the base rates: a single integer, or one per row.

    Examples
    --------
    >>> result = probability_scores("abba", {"a": [0.8, 0.4, 0.1, 0.3], "b": [0.2, 0.6, 0.9, 0.7]})
    >>> round(result.log_loss, 3), round(result.base_rate_log_loss, 3), result.positive, result.roc_auc
    (0.511, 0.85, 'b', 0.75)
    """
    y, columns = encode_column(y), {label: _to_sliceable(column) for label, column in probabilities.items()}
    check_consistent_length(y, *columns.values())
    # `y.categories` can include values that occur only as predictions, and those must not count as classes.
    observed_classes = [y.categories[code] for code in np.unique(y.codes[y.valid_mask])]
    y = y.set_categories(encode_column([*observed_classes, *columns]).categories)
    class_counts = np.bincount(y.codes[y.valid_mask], minlength=2)
    positive_code = select_positive_class(y.categories, class_counts.tolist()) if len(y.categories) == 2 else None
    labelled_count = np.count_nonzero(y.valid_mask)
    loss_sums, end = np.zeros(3), 0
    outcomes, scores = np.empty(labelled_count, bool), np.empty(labelled_count)
    for labels, predicted, base_rates, likelihoods in _iter_probability_blocks(y, columns, delay):
        row_indices, block = np.arange(len(labels)), slice(end, end := end + len(labels))
        scored_codes = predicted.argmax(axis=1) if positive_code is None else positive_code
        outcomes[block], scores[block] = labels == scored_codes, predicted[row_indices, scored_codes]
        predicted[row_indices, labels] -= 1  # now the difference from the one-hot labels
        loss_sums += (
            -np.log(likelihoods.clip(MIN_PROBABILITY, 1)).sum(),
            -np.log(base_rates).sum(),
            np.square(predicted).sum(),
        )
    log_loss, base_rate_log_loss, brier_score = divide_or_nan(loss_sums, labelled_count).tolist()
    positive_scores, negative_scores = _sort_scores_by_class(outcomes, scores)
    del scores
    calibration_result = _compute_calibration(positive_scores, negative_scores)
    if positive_code is None:
        return ProbabilityScores(log_loss, base_rate_log_loss, brier_score, calibration_result)
    return ProbabilityScores(
        log_loss,
        base_rate_log_loss,
        brier_score / 2,
        calibration_result,
        positive=y.categories[positive_code],
        positive_share=float(divide_or_nan(len(positive_scores), labelled_count)),
        roc_auc=_compute_roc_auc(positive_scores, negative_scores),
        precision_recall=_compute_precision_recall(positive_scores, negative_scores),
    )


def _to_sliceable(column: Any) -> Any:
    """Return `column` as an array that slices by position. An Arrow column is returned as it is, to avoid a copy."""
    return column if hasattr(column, "chunks") else np.asarray(column)


def _iter_probability_blocks(
    y: EncodedColumn, probability_columns: Mapping[Hashable, Any], delay: ArrayLike
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield four arrays for each block of labelled rows.

    They are the label codes, the probabilities of shape (rows, classes), the base rate of each row's true class, and
    the probability of the true class that enters the log loss.
    """
    arrival_order, arrived_counts = compute_label_arrivals(y.valid_mask, delay)
    arrived_codes, class_count = y.codes[arrival_order], len(y.categories)
    arrivals_by_class = [
        np.flatnonzero(arrived_codes == code).astype(arrived_counts.dtype) for code in range(class_count)
    ]
    block_size = MAX_BLOCK_CELLS // max(class_count, 1) + 1
    for start in range(0, len(y), block_size):
        block = slice(start, start + block_size)
        if not (is_labelled := y[block].valid_mask).any():
            continue
        labels, total_counts = y.codes[block][is_labelled], arrived_counts[block][is_labelled]
        nan_column = np.full(len(is_labelled), np.nan)
        predicted = np.column_stack(
            [
                np.asarray(probability_columns[label][block], float) if label in probability_columns else nan_column
                for label in y.categories
            ]
        )[is_labelled]
        class_counts = np.column_stack([np.searchsorted(arrivals, total_counts) for arrivals in arrivals_by_class])
        # Laplace smoothing: otherwise the first row of each class would have a base rate of 0.
        base_rates = (class_counts + 1) / (total_counts[:, None] + class_count)
        predicted = np.where(np.isnan(predicted).all(axis=1, keepdims=True), base_rates, predicted)
        # No system can predict a class before its first label arrives, so such rows get the base rate.
        true_class = (np.arange(len(labels)), labels)
        is_unseen_class = np.isnan(predicted[true_class]) & (class_counts[true_class] == 0)
        likelihoods = np.where(is_unseen_class, base_rates[true_class], np.nan_to_num(predicted[true_class]))
        yield labels, np.nan_to_num(predicted), base_rates[true_class], likelihoods


def find_rare_classes(y: ColumnLike) -> dict[Any, int]:
    """Return the row count of each class below `RARE_CLASS_FREQUENCY_RATIO` of the uniform frequency, rarest first.

    >>> find_rare_classes("a" * 19 + "b")
    {'b': 1}
    """
    y = encode_column(y)
    counts = np.bincount(y.codes[y.valid_mask])
    is_rare = (counts > 0) & (counts * np.count_nonzero(counts) < RARE_CLASS_FREQUENCY_RATIO * counts.sum())
    rare_codes = np.flatnonzero(is_rare)
    return {y.categories[code]: int(counts[code]) for code in rare_codes[np.argsort(counts[rare_codes], kind="stable")]}


def select_positive_class(classes: Sequence[Any], counts: Sequence[int]) -> int:
    """Return the index of the least frequent class. For boolean labels, return that of true unless a class is rare.

    >>> select_positive_class(["yes", "no"], [7, 3]), select_positive_class(["yes", "no"], [97, 3])
    (0, 1)
    """
    lowercase_classes = [label.lower() if isinstance(label, str) else label for label in classes]
    has_rare_class = 0 < 2 * min(counts) < RARE_CLASS_FREQUENCY_RATIO * sum(counts)
    for false_label, true_label in () if has_rare_class else BOOLEAN_LABEL_PAIRS:
        if {*lowercase_classes} == {false_label, true_label}:
            return lowercase_classes.index(true_label)
    return min(reversed(range(len(counts))), key=counts.__getitem__)


def _sort_scores_by_class(is_positive: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of the positive rows and those of the negative rows, each in ascending order."""
    positive_mask, all_scores = np.asarray(is_positive, bool), np.asarray(scores)
    check_consistent_length(positive_mask, all_scores)
    positive_scores, negative_scores = all_scores[positive_mask], all_scores[~positive_mask]
    positive_scores.sort()
    negative_scores.sort()
    return positive_scores, negative_scores


def roc_auc(positive: ArrayLike, scores: ArrayLike) -> float:
    """Return the area under the ROC curve: the probability that a positive row scores above a negative one.

    A tie counts as one half.

    Parameters
    ----------
    positive
        For each row, whether it belongs to the positive class.
    scores
        A score per row. Higher scores indicate the positive class.

    Examples
    --------
    >>> roc_auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    0.75
    """
    return _compute_roc_auc(*_sort_scores_by_class(positive, scores))


def _compute_roc_auc(positive_scores: np.ndarray, negative_scores: np.ndarray) -> float:
    """Compute the ROC AUC from sorted scores, as the normalized Mann-Whitney U statistic."""
    rank_sums = (int(np.searchsorted(negative_scores, positive_scores, side).sum()) for side in ("left", "right"))
    return float(divide_or_nan(sum(rank_sums) / 2, len(positive_scores) * len(negative_scores)))


def precision_recall(positive: ArrayLike, scores: ArrayLike) -> PrecisionRecall:
    """Compute the precision-recall curve. Its `average` is the average precision.

    Parameters
    ----------
    positive
        For each row, whether it belongs to the positive class.
    scores
        A score per row. Higher scores indicate the positive class.

    Examples
    --------
    >>> round(precision_recall([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]).average, 3)
    0.833
    """
    return _compute_precision_recall(*_sort_scores_by_class(positive, scores))


def _compute_precision_recall(positive_scores: np.ndarray, negative_scores: np.ndarray) -> PrecisionRecall:
    """Compute the precision-recall curve from scores in ascending order."""
    thresholds = np.unique(positive_scores)[::-1]
    true_positives, false_positives = (
        len(scores) - np.searchsorted(scores, thresholds) for scores in (positive_scores, negative_scores)
    )
    precision = true_positives / (true_positives + false_positives)
    return PrecisionRecall(thresholds, precision, true_positives / max(len(positive_scores), 1))


def calibration(came_true: ArrayLike, probability: ArrayLike) -> Calibration:
    """Compute the calibration curve: predicted probability against observed frequency, in ten equal-frequency bins.

    Parameters
    ----------
    came_true
        For each row, whether the event occurred.
    probability
        For each row, the predicted probability of the event.

    Examples
    --------
    >>> calibration([1, 0, 0, 0], [0.5] * 4).error
    0.25
    """
    return _compute_calibration(*_sort_scores_by_class(came_true, np.asarray(probability, float)))


def _compute_calibration(positive_scores: np.ndarray, negative_scores: np.ndarray) -> Calibration:
    """Compute the calibration curve from probabilities in ascending order. Empty bins are omitted."""
    if not len(positive_scores) + len(negative_scores):
        return Calibration(*np.empty((3, 0)))
    edges = np.percentile(
        np.append(positive_scores, negative_scores),
        np.linspace(0, 1, CALIBRATION_BIN_COUNT + 1)[1:-1] * 100,
        overwrite_input=True,
    )
    bins = zip(
        *(np.split(scores, np.searchsorted(scores, edges, "right")) for scores in (positive_scores, negative_scores)),
        strict=True,
    )
    score_sums, positive_counts, row_counts = np.array(
        [
            (positives.sum() + negatives.sum(), len(positives), len(positives) + len(negatives))
            for positives, negatives in bins
            if len(positives) + len(negatives)
        ]
    ).T
    return Calibration(score_sums / row_counts, positive_counts / row_counts, row_counts.astype(int))
