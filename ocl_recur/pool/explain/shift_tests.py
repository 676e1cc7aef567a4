"""Two-sample tests for shifted columns and for relabelled classes."""

from enum import IntEnum
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import kernel

FAMILYWISE_ERROR_RATE = 0.01  # probability of reporting a location shift for any unchanged column
RARE_SHIFT_Z_PENALTY = 0.4  # subtracted from the z-score of scale and missingness shifts, which are rare
MIN_EFFECT_SIZE = 0.3  # standard deviations: a smaller shift is not reported, however significant
MAX_CONTRADICTION_NATS = 3.0  # a shift is dropped if the latest rows favour the old distribution by more
SLOW_COLUMN_AUTOCORRELATION = 0.5  # lag-1 autocorrelation above which a rank test misses even a large step
MIN_LAG_SUM_AUTOCORRELATION = 0.25  # lag-1 autocorrelation that is beyond chance, so that later lags are summed too
MAX_LAG_FRACTION = 0.25  # of the rows: estimates at longer lags are mostly noise
# The labels depend on the inputs, so they are at least as autocorrelated as this quantile of the input columns.
INHERITED_AUTOCORRELATION_QUANTILE = 0.75
MAX_STEP_Z_SCORE = 2.0  # assumed for the largest ordinary step: near 3 if normal, but real steps have heavier tails
MIN_RELABELLING_NATS = 1.5  # log-likelihood ratio of "the class has the new label" to "at most half its rows do"
EXPECTED_ACCURACY_BOUNDS = (0.75, 0.95)  # on the fraction of a relabelled class's rows expected to have the new label
MIN_CONFUSION_RATIO = 3.0  # factor by which the confusion of two classes must have increased
EPSILON = 1e-9


class ShiftKind(IntEnum):
    """The property of a column that has shifted. Also the row of its scores in `_compute_rank_scores`."""

    LOCATION = 0
    SCALE = 1
    MISSINGNESS = 2


class ColumnShift(NamedTuple):
    """A significant difference in one column between two sets of rows."""

    column: int
    kind: ShiftKind
    is_increase: bool


def find_column_shifts(
    rows_before: np.ndarray,
    rows_after: np.ndarray,
    boundary_rows: np.ndarray,
    latest_rows: np.ndarray | None = None,
    class_count: int = 0,
) -> list[ColumnShift]:
    """Return the columns that differ between `rows_before` and `rows_after`, the most significant first.

    Each table is in stream order, with NaN for missing values. The tests use ranks, so units and outliers have no
    effect. `boundary_rows` are the rows on both sides of the change. If `rows_after` is from an earlier visit, even a
    few `latest_rows` can contradict a shift. The last `class_count` columns are class indicators.

    >>> before, after = np.random.default_rng(0).normal(size=(2, 100, 5))
    >>> shifts = find_column_shifts(before, after * [1, 1, 1, 4, 1] - [0, 2, 0, 0, 0], boundary_rows=before[:0])
    >>> [(shift.column, shift.kind.name, shift.is_increase) for shift in shifts]
    [(1, 'LOCATION', False), (3, 'SCALE', True)]
    """
    if min(len(rows_before), len(rows_after)) < 2:
        return []
    columns = np.concatenate([rows_before, rows_after] + ([] if latest_rows is None else [latest_rows])).T.copy()
    column_count = len(columns)
    split_indices = (len(rows_before), len(rows_before) + len(rows_after))
    moments, autocorrelation = _compute_rank_moments(columns, np.fmin(columns, np.inf).argsort(axis=1), split_indices)
    (
        (count_before, mean_before, variance_before),
        (count_after, mean_after, variance_after),
        (count_latest, mean_latest, _),
    ) = moments
    # Correct Kendall's bias: a short sample underestimates the autocorrelation.
    autocorrelation = np.clip(autocorrelation + (1 + 3 * autocorrelation) / len(rows_before), 0, 1)
    is_slow = autocorrelation > SLOW_COLUMN_AUTOCORRELATION
    # Near 1, an error of the estimate multiplies the effective sample size, so add a standard error.
    autocorrelation = np.minimum(autocorrelation + is_slow * np.sqrt((1 - autocorrelation**2) / len(rows_before)), 1)
    # A long run of one class has no autocorrelation of its own, and its end is no step change.
    input_count = column_count - class_count
    if class_count and (is_varying := variance_before[:input_count] > EPSILON).any():
        inherited = np.quantile(autocorrelation[:input_count][is_varying], INHERITED_AUTOCORRELATION_QUANTILE)
        autocorrelation[input_count:column_count] = np.maximum(autocorrelation[input_count:column_count], inherited)
    # An autocorrelated location implies an autocorrelated scale.
    autocorrelation[column_count : 2 * column_count] = np.maximum(
        autocorrelation[:column_count], autocorrelation[column_count : 2 * column_count]
    )
    count_before, count_after = (
        np.maximum(count * (1 - autocorrelation) / (1 + autocorrelation), count > 0)
        for count in (count_before, count_after)
    )
    pooled_mean = (mean_before * count_before + mean_after * count_after) / (count_before + count_after + EPSILON)
    squared_sum = (variance_before + (mean_before - pooled_mean) ** 2) * count_before + (
        variance_after + (mean_after - pooled_mean) ** 2
    ) * count_after
    variance = squared_sum / (count_before + count_after + EPSILON) + EPSILON

    # A quasi-binomial deviance. On ranks it matches the Mann-Whitney test, but it is also valid for a rare category.
    deviance = 2 * (
        count_before * _compute_bernoulli_kl(mean_before, pooled_mean)
        + count_after * _compute_bernoulli_kl(mean_after, pooled_mean)
    )
    z_scores = np.sqrt(np.maximum(deviance * pooled_mean * (1 - pooled_mean) / variance, 0))
    if len(boundary_rows) > 1 and len(slow_columns := np.flatnonzero(is_slow[:input_count])):
        z_scores[slow_columns] = np.maximum(
            z_scores[slow_columns],
            _compute_step_z_scores(
                rows_before[:, slow_columns], rows_after[:, slow_columns], boundary_rows[:, slow_columns]
            ),
        )
    z_scores[column_count:] -= RARE_SHIFT_Z_PENALTY
    latest_nats = count_latest * (mean_latest - (mean_before + mean_after) / 2) * (mean_after - mean_before) / variance
    is_significant = z_scores > NormalDist().inv_cdf(1 - FAMILYWISE_ERROR_RATE / 2 / column_count)
    is_significant &= ((mean_after - mean_before) ** 2 > MIN_EFFECT_SIZE**2 * variance) & (
        latest_nats > -MAX_CONTRADICTION_NATS
    )

    test_by_column: dict[int, int] = {}
    for test_index in np.flatnonzero(is_significant).tolist():
        test_by_column.setdefault(test_index % column_count, test_index)
    test_indices = sorted(test_by_column.values(), key=lambda test_index: -z_scores[test_index])
    return [
        ColumnShift(
            test_index % column_count,
            ShiftKind(test_index // column_count),
            bool(mean_after[test_index] > mean_before[test_index]),
        )
        for test_index in test_indices
    ]


class ClassPredictions(NamedTuple):
    """One state's predicted classes for some rows, and their labels."""

    y_pred: np.ndarray
    y_true: np.ndarray

    def compute_accuracy(self, label_mapping: dict[int, int] | None = None) -> float:
        """Return the accuracy after applying `label_mapping` to the predicted classes."""
        return float(
            np.mean(
                np.array([(label_mapping or {}).get(predicted, predicted) for predicted in self.y_pred.tolist()])
                == self.y_true
            )
        )


def find_label_mapping(baseline: ClassPredictions, current: ClassPredictions) -> dict[int, int]:
    """Return the new label of each relabelled class, the most significant first.

    `baseline` holds a state's predictions on its own concept's rows, and `current` those after the change.

    >>> classes = np.array([0, 1, 2] * 4)
    >>> find_label_mapping(ClassPredictions(classes, classes), ClassPredictions(classes, 2 - classes))
    {0: 2, 2: 0}
    """
    expected_accuracy = np.clip(baseline.compute_accuracy(), *EXPECTED_ACCURACY_BOUNDS)
    label_mapping = {}
    nats = {}
    for old_class in np.unique(current.y_pred[current.y_pred != current.y_true]).tolist():
        label_counts = np.bincount(current.y_true[current.y_pred == old_class])
        if (
            (new_class := int(label_counts.argmax())) != old_class
            and 2 * label_counts[new_class] > label_counts.sum()
            and _has_increased_confusion(baseline, current, old_class, new_class)
        ):
            other_count = label_counts.sum() - label_counts[new_class]
            label_mapping[old_class] = new_class
            nats[old_class] = label_counts[new_class] * np.log(2 * expected_accuracy) + other_count * np.log(
                2 * (1 - expected_accuracy)
            )
    # In a swap, each class is evidence for the other.
    total_nats = {
        old_class: nats[old_class] + (nats[new_class] if label_mapping.get(new_class) == old_class else 0)
        for old_class, new_class in label_mapping.items()
    }
    return {
        old_class: label_mapping[old_class]
        for old_class in sorted(label_mapping, key=lambda old_class: -total_nats[old_class])
        if total_nats[old_class] > MIN_RELABELLING_NATS
    }


def _has_increased_confusion(
    baseline: ClassPredictions, current: ClassPredictions, old_class: int, new_class: int
) -> bool:
    """Return whether rows labelled `new_class` are predicted as `old_class` far more often than in `baseline`.

    A class that has only become frequent may also dominate another class's predictions, but leaves this rate unchanged.
    """
    confused_before, confused_after = (
        sample.y_pred[sample.y_true == new_class] == old_class for sample in (baseline, current)
    )
    baseline_rate = (confused_before.sum() + np.mean(baseline.y_pred != baseline.y_true)) / (len(confused_before) + 1)
    return bool(confused_after.mean() > MIN_CONFUSION_RATIO * baseline_rate)


@kernel
def _compute_rank_moments(
    columns: np.ndarray, sorted_indices: np.ndarray, split_indices: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the moments of the rank scores in three row ranges, and their autocorrelation in the first.

    `split_indices` separates the ranges. The moments are ranges × (count, mean, variance) × tests, where the test index
    is `kind * column_count + column`.
    """
    column_count, row_count = columns.shape
    moments = np.zeros((3, 3, 3 * column_count))
    autocorrelation = np.zeros(3 * column_count)
    scores = np.empty((3, row_count))
    bounds = 0, split_indices[0], split_indices[1], row_count
    for j in range(column_count):
        _compute_rank_scores(columns[j], sorted_indices[j], scores)
        for kind in range(3):
            test_index = kind * column_count + j
            for part in range(3):
                count = total = squared_sum = 0.0
                for score in scores[kind, bounds[part] : bounds[part + 1]]:
                    if score == score:
                        count = count + 1
                        total = total + score
                        squared_sum = squared_sum + score * score
                mean = total / max(count, 1)
                variance = max(squared_sum / max(count, 1) - mean * mean, 0)
                moments[part, 0, test_index] = count
                moments[part, 1, test_index] = mean
                moments[part, 2, test_index] = variance
                if part == 0 and variance:
                    autocorrelation[test_index] = _estimate_autocorrelation(
                        scores[kind, : split_indices[0]], mean, count * variance + EPSILON
                    )
    return moments, autocorrelation


@kernel
def _estimate_autocorrelation(scores: np.ndarray, mean: float, squared_deviation_sum: float) -> float:
    """Return the lag-1 autocorrelation, or if greater, that of an AR(1) process with the same sum over the lags.

    Noise on a slow signal lowers the first lag far more than the sum, which determines the variance of the mean.
    """
    first_lag = lag_sum = 0.0
    for lag in range(1, max(int(MAX_LAG_FRACTION * len(scores)), 1) + 1):
        correlation = 0.0
        for i in range(lag, len(scores)):
            product = (scores[i] - mean) * (scores[i - lag] - mean)
            correlation += product / squared_deviation_sum if product == product else 0.0
        first_lag = correlation if lag == 1 else first_lag
        if first_lag < MIN_LAG_SUM_AUTOCORRELATION:
            return first_lag
        if correlation <= 0:
            break
        lag_sum += correlation
    return max(first_lag, lag_sum / (1 + lag_sum))


@kernel
def _compute_rank_scores(column: np.ndarray, sorted_indices: np.ndarray, scores: np.ndarray) -> None:
    """Write a score in [0, 1] per `ShiftKind` and row: the rank, its distance from the median, and missingness."""
    start, min_rank, max_rank = 0, np.inf, -np.inf
    for end in range(1, len(column) + 1):
        value = column[sorted_indices[start]]
        # Ties share their mean rank.
        if end == len(column) or column[sorted_indices[end]] != value:
            for position in range(start, end):
                scores[ShiftKind.LOCATION, sorted_indices[position]] = start + end if value == value else np.nan
            if value == value:
                min_rank, max_rank = min(min_rank, start + end), start + end
            start = end
    for i in range(len(column)):
        rank = (scores[ShiftKind.LOCATION, i] - min_rank) / (max_rank - min_rank + EPSILON)
        scores[ShiftKind.LOCATION, i] = rank
        scores[ShiftKind.SCALE, i] = abs(2 * rank - 1)
        scores[ShiftKind.MISSINGNESS, i] = rank != rank


def _compute_nanmean(table: np.ndarray) -> np.ndarray:
    is_observed = table == table
    return np.where(is_observed, table, 0).sum(axis=0) / np.maximum(is_observed.sum(axis=0), 1)


def _compute_bernoulli_kl(probability: np.ndarray, reference_probability: np.ndarray) -> np.ndarray:
    probability = probability.clip(EPSILON, 1 - EPSILON)
    reference_probability = reference_probability.clip(EPSILON, 1 - EPSILON)
    return probability * np.log(probability / reference_probability) + (1 - probability) * np.log(
        (1 - probability) / (1 - reference_probability)
    )


def _compute_step_z_scores(rows_before: np.ndarray, rows_after: np.ndarray, boundary_rows: np.ndarray) -> np.ndarray:
    """Return the z-score of a lasting jump between two consecutive rows, for strongly autocorrelated columns.

    The scale is set by taking the largest ordinary step as `MAX_STEP_Z_SCORE` standard errors.
    """
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        # Only the first half, since the second may contain the jump.
        max_ordinary_step = np.fmax.reduce(np.abs(np.diff(rows_before[: len(rows_before) // 2 + 1], axis=0)))
        mean_difference = _compute_nanmean(rows_after) - _compute_nanmean(rows_before)
        jump = np.fmax.reduce(np.diff(boundary_rows, axis=0) * np.sign(mean_difference))
        return np.nan_to_num(np.minimum(jump, np.abs(mean_difference)) / max_ordinary_step * MAX_STEP_Z_SCORE)
