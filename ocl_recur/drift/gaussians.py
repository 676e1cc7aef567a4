"""Kernels for the input models: Gaussian mixtures with one mean per group of rows and a shared covariance."""

from enum import IntEnum

import numpy as np

from ocl_recur.core.jit import kernel
from ocl_recur.state import Stateful

MEAN_PRIOR_ROWS = 0.1  # pseudo-count that shrinks a group's mean towards the concept's mean
MIN_GROUP_ROWS = 4  # rows that a group needs before residuals from its mean are computed
MAX_SQUARED_RESIDUAL_RATIO = 1.5  # clips the squared norm of a residual, so that a few outliers do not count as a shift
STUDENT_T_DEGREES_OF_FREEDOM = 8.0  # heavy tails, so that one outlier cannot decide a likelihood ratio


class InputColumn(IntEnum):
    """Columns of the table from `add_rows`."""

    ROW_INDEX = 0
    GROUP_INDEX = 1  # the class index plus 1, or 0 for a row without a class
    FIRST_FEATURE = 2  # then a pair per feature: its value, and its squared difference from the previous row


class InputStatistics(Stateful, tag="signature"):
    """Sufficient statistics of one concept's inputs. They are sums, so rows can be subtracted exactly."""

    def __init__(self) -> None:
        self.group_counts = np.zeros(1)
        self.group_sums = np.zeros((1, 0))
        self.outer_product_sum = np.zeros((0, 0))
        self.squared_difference_sums = np.zeros(0)
        """Squared differences between successive rows, which measure autocorrelation."""

    @property
    def row_count(self) -> float:
        return sum(self.group_counts.tolist())

    def resize(self, group_count: int, feature_count: int) -> None:
        """Pad the sums with zeros to `group_count` groups and `feature_count` features."""
        group_padding = (0, group_count - len(self.group_counts))
        feature_padding = (0, feature_count - len(self.squared_difference_sums))
        if group_padding[1] or feature_padding[1]:
            self.group_counts = np.pad(self.group_counts, group_padding)
            self.group_sums = np.pad(self.group_sums, (group_padding, feature_padding))
            self.outer_product_sum = np.pad(self.outer_product_sum, (feature_padding, feature_padding))
            self.squared_difference_sums = np.pad(self.squared_difference_sums, feature_padding)

    def add(self, table: np.ndarray, sign: float = 1.0) -> None:
        """Add the rows of an `InputColumn` table to the sums, or subtract them with `sign=-1`."""
        _accumulate_sums(
            self.group_counts, self.group_sums, self.outer_product_sum, self.squared_difference_sums, table, sign
        )

    def get_sums(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.group_counts, self.group_sums, self.outer_product_sum


@kernel
def add_rows(
    sketched_inputs: np.ndarray,
    row_indices: np.ndarray,
    group_indices: np.ndarray,
    previous_rows: np.ndarray,
    table: np.ndarray,
    statistics: tuple,
    squared_difference_sums: np.ndarray,
) -> None:
    """Write the rows to the `InputColumn` `table`, and add them to the sums of an `InputStatistics`.

    `previous_rows` is the table before them, and may be empty.
    """
    for i in range(len(sketched_inputs)):
        table[i, InputColumn.ROW_INDEX] = row_indices[i]
        table[i, InputColumn.GROUP_INDEX] = group_indices[i]
        for j in range(sketched_inputs.shape[1]):
            column = InputColumn.FIRST_FEATURE + 2 * j
            if i:
                previous_value = sketched_inputs[i - 1, j]
            else:
                previous_value = previous_rows[-1, column] if len(previous_rows) else sketched_inputs[i, j]
            table[i, column] = sketched_inputs[i, j]
            table[i, column + 1] = (sketched_inputs[i, j] - previous_value) ** 2
    _accumulate_sums(statistics[0], statistics[1], statistics[2], squared_difference_sums, table, 1.0)


@kernel(fastmath=True)
def _accumulate_sums(
    group_counts: np.ndarray,
    group_sums: np.ndarray,
    outer_product_sum: np.ndarray,
    squared_difference_sums: np.ndarray,
    table: np.ndarray,
    sign: float,
) -> None:
    values = np.empty(len(squared_difference_sums))
    for i in range(len(table)):
        group = int(table[i, InputColumn.GROUP_INDEX])
        group_counts[group] += sign
        for j in range(len(squared_difference_sums)):
            values[j] = table[i, InputColumn.FIRST_FEATURE + 2 * j]
            group_sums[group, j] += sign * values[j]
            squared_difference_sums[j] += sign * table[i, InputColumn.FIRST_FEATURE + 2 * j + 1]
        for j in range(len(squared_difference_sums)):
            factor, product_row = sign * values[j], outer_product_sum[j]
            for k in range(len(squared_difference_sums)):
                product_row[k] += factor * values[k]


@kernel(fastmath=True)
def _whiten_vector(vector: np.ndarray, whitening_matrix: np.ndarray, out: np.ndarray) -> None:
    """Write `whitening_matrix @ vector` to `out`."""
    for j in range(len(out)):
        total = 0.0
        for k in range(min(len(vector), len(out))):
            total += whitening_matrix[j, k] * vector[k]
        out[j] = total


@kernel
def compute_group_means(
    group_counts: np.ndarray,
    group_sums: np.ndarray,
    whitening_matrix: np.ndarray,
    whitened_means: np.ndarray,
    group_weights: np.ndarray,
    changed_groups: np.ndarray,
) -> None:
    """Write every group's row fraction to `group_weights`, and the shrunk, whitened means of `changed_groups`."""
    row_count = 0.0
    feature_sums = np.zeros(group_sums.shape[1])
    group_mean = np.empty(group_sums.shape[1])
    for group in range(len(group_counts)):
        row_count += group_counts[group]
        for j in range(len(feature_sums)):
            feature_sums[j] += group_sums[group, j]
    is_changed = np.zeros(len(group_counts), np.bool_)
    for group in changed_groups:
        is_changed[group] = True
    for group in range(len(group_counts)):
        group_weights[group] = group_counts[group] / row_count if row_count else 1 / len(group_counts)
        if not is_changed[group]:
            continue
        for j in range(len(feature_sums)):
            group_mean[j] = (group_sums[group, j] + MEAN_PRIOR_ROWS * feature_sums[j] / max(row_count, 1.0)) / (
                group_counts[group] + MEAN_PRIOR_ROWS
            )
        _whiten_vector(group_mean, whitening_matrix, whitened_means[group])


@kernel(fastmath={"reassoc", "contract", "arcp", "nsz"})
def compute_log_likelihood_ratios(
    sketched_inputs: np.ndarray,
    whitening_matrices: np.ndarray,
    whitened_means: np.ndarray,
    log_normalizers: np.ndarray,
    group_weights: np.ndarray,
    distinct_mask: np.ndarray,
    active_index: int,
) -> np.ndarray:
    """Return the log-likelihood ratios (rows × concepts) against the active concept; 0 outside `distinct_mask`.

    Each row is scored under the mixture of all groups and not under its own class, because the network's loss already
    accounts for the label.
    """
    concept_count, group_count, feature_count = whitened_means.shape
    log_likelihoods = np.zeros((len(sketched_inputs), concept_count))
    whitened_row = np.empty(feature_count)
    squared_distances = np.empty(group_count)
    for k in range(concept_count if distinct_mask.any() else 0):
        for i in range(len(sketched_inputs) if distinct_mask[k] or k == active_index else 0):
            _whiten_vector(sketched_inputs[i], whitening_matrices[k], whitened_row)
            min_distance, mixture_density = np.inf, 0.0
            for group in range(group_count):
                squared_distance = 0.0
                for j in range(feature_count):
                    squared_distance += (whitened_row[j] - whitened_means[k, group, j]) ** 2
                squared_distances[group] = squared_distance
                min_distance = min(min_distance, squared_distance) if group_weights[k, group] else min_distance
            for group in range(group_count):
                if group_weights[k, group] and squared_distances[group] < min_distance + 30:
                    mixture_density += group_weights[k, group] * np.exp((min_distance - squared_distances[group]) / 2)
            log_likelihoods[i, k] = log_normalizers[k] - (STUDENT_T_DEGREES_OF_FREEDOM + feature_count) / 2 * np.log1p(
                (min_distance - 2 * np.log(mixture_density)) / STUDENT_T_DEGREES_OF_FREEDOM
            )
    for i in range(len(sketched_inputs)):
        active_log_likelihood = log_likelihoods[i, active_index]
        for k in range(concept_count):
            log_likelihoods[i, k] = log_likelihoods[i, k] - active_log_likelihood if distinct_mask[k] else 0.0
    return log_likelihoods


@kernel
def compute_residuals(
    sketched_inputs: np.ndarray,
    group_indices: np.ndarray,
    whitening_matrix: np.ndarray,
    whitened_means: np.ndarray,
    group_counts: np.ndarray,
    residuals: np.ndarray,
) -> None:
    """Write each row's whitened, clipped residual from its group's mean, which is standard normal without drift."""
    feature_count = whitened_means.shape[1]
    for i in range(len(sketched_inputs)):
        for j in range(feature_count):
            residuals[i, j] = 0
        if group_indices[i] < len(whitened_means) and group_counts[group_indices[i]] >= MIN_GROUP_ROWS:
            _whiten_vector(sketched_inputs[i], whitening_matrix, residuals[i])
            squared_norm = 1e-12
            for j in range(feature_count):
                residuals[i, j] -= whitened_means[group_indices[i], j]
                squared_norm += residuals[i, j] ** 2
            clip_factor = min(1.0, np.sqrt((MAX_SQUARED_RESIDUAL_RATIO * feature_count + 8) / squared_norm))
            for j in range(feature_count):
                residuals[i, j] *= clip_factor


@kernel(fastmath=True)
def find_max_mean_shift(residuals: np.ndarray, table: np.ndarray, alternate_signs: bool) -> tuple[float, int]:
    """Return the maximum over n of the χ² statistic of the mean of the last n residuals, and that n.

    The statistic is divided by the residuals' variance if that exceeds 1. Two classes that swap their inputs leave the
    overall mean unchanged; `alternate_signs` negates the residuals of every other group to detect this. The groups
    are in the `InputColumn` `table`, which ends with the same rows.
    """
    feature_count = residuals.shape[1]
    residual_sum = np.zeros(feature_count)
    squared_sum = 0.0
    max_chi2 = 0.0
    best_length = 1
    row_count = 0
    for length in range(1, len(residuals) + 1):
        residual = residuals[len(residuals) - length]
        group = int(table[len(table) - length, InputColumn.GROUP_INDEX]) if alternate_signs else 0
        if alternate_signs and group == 0:
            continue
        row_count = row_count + 1
        sign = -1.0 if alternate_signs and group & 1 else 1.0
        chi2 = 0.0
        for j in range(feature_count):
            residual_sum[j] += sign * residual[j]
            chi2 = chi2 + residual_sum[j] ** 2
            squared_sum = squared_sum + residual[j] ** 2
        if chi2 > max_chi2 * row_count:
            chi2 /= row_count * max(1.0, (squared_sum - chi2 / row_count) / (max(row_count - 1, 1) * feature_count))
            if chi2 > max_chi2:
                max_chi2, best_length = chi2, length
    return max_chi2, best_length


@kernel
def compute_chi2_surprisal(chi2: float, degrees_of_freedom: int) -> float:
    """Return the negative log of the χ² tail probability, approximated by its large-deviation bound."""
    ratio = max(chi2 / max(degrees_of_freedom, 1), 1.0)
    return float(degrees_of_freedom / 2 * (ratio - 1 - np.log(ratio)))
