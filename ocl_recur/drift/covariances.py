"""Kernels that fit the input models' covariances, and compare two concepts by them.

The matrices have at most 64 rows, for which a call to LAPACK costs more than its arithmetic.
"""

import numpy as np

from ocl_recur.core.jit import kernel
from ocl_recur.drift.gaussians import compute_chi2_surprisal

POOLED_PRIOR_ROWS_PER_COLUMN = 8.0  # pseudo-count that shrinks a concept's covariance towards the pooled covariance
TOTAL_COVARIANCE_FRACTION = 0.02  # added to the within-class covariance, since a class may be a single point
VARIANCE_FLOOR = 1e-3  # the variance of a constant column, which must be equal in all concepts
MIN_DISTINCT_NATS = 5.0  # significance of the difference of two concepts' means, for their inputs to count as evidence
# The squared Mahalanobis distance that the means must also have. Alternatively, the covariances must diverge by three
# times this, in nats per row.
MIN_DISTINCT_SQUARED_DISTANCE = 0.1


@kernel
def _add_multiple(destination: np.ndarray, factor: float, source: np.ndarray) -> None:
    for j in range(len(source)):
        destination[j] += factor * source[j]


@kernel
def add_scatters(
    group_counts: np.ndarray, group_sums: np.ndarray, outer_product_sum: np.ndarray, scatters: np.ndarray
) -> float:
    """Add the within-group and the total scatter matrix of an `InputStatistics` to `scatters`. Return its row count."""
    feature_sums, row_count = np.zeros(len(outer_product_sum)), 0.0
    for group in range(len(group_counts)):
        sums, row_count = group_sums[group], row_count + group_counts[group]
        _add_multiple(feature_sums, 1.0, sums)
        for j in range(len(sums) if group_counts[group] else 0):
            _add_multiple(scatters[0, j], -sums[j] / max(group_counts[group], 1), sums)
    for j in range(len(feature_sums)):
        _add_multiple(scatters[0, j], 1.0, outer_product_sum[j])
        _add_multiple(scatters[1, j], 1.0, outer_product_sum[j])
        _add_multiple(scatters[1, j], -feature_sums[j] / max(row_count, 1), feature_sums)
    return row_count


@kernel
def _invert_cholesky_factor(matrix: np.ndarray, inverse: np.ndarray) -> float:
    """Write the inverse of the lower Cholesky factor of `matrix` to `inverse`, and return its log determinant.

    This is Gaussian elimination on the upper triangle of `matrix`, which is overwritten.
    """
    log_determinant = 0.0
    for i in range(len(matrix)):
        for j in range(len(matrix)):
            inverse[i, j] = i == j
    for i in range(len(matrix)):
        pivot = max(matrix[i, i], VARIANCE_FLOOR / 2)  # at least the floor, but for rounding
        for row in range(i + 1, len(matrix)):
            _add_multiple(matrix[row, row:], -matrix[i, row] / pivot, matrix[i, row:])
            _add_multiple(inverse[row], -matrix[i, row] / pivot, inverse[i, : i + 1])
        for j in range(i + 1):
            inverse[i, j] /= np.sqrt(pivot)
        log_determinant -= np.log(pivot) / 2
    return log_determinant


@kernel
def fit_covariances(
    statistics: tuple, pooled_covariances: tuple, noise_variance: np.ndarray, fitted_matrices: tuple
) -> float:
    """Fit one concept, and return the logarithm of its density's normalizer.

    `statistics` holds the first three arguments of `add_scatters`, and `pooled_covariances` the within-group and the
    total covariance of all concepts. `fitted_matrices` receives the matrix that whitens the shrunk within-group
    covariance, the shrunk total covariance, and its inverse.
    """
    (pooled_within, pooled_total), (whitening_matrix, covariance, precision) = pooled_covariances, fitted_matrices
    size = len(noise_variance)
    scatters, prior_rows = np.zeros((3, size, size)), POOLED_PRIOR_ROWS_PER_COLUMN * size
    total_rows = add_scatters(statistics[0], statistics[1], statistics[2], scatters) + prior_rows
    within, total, total_whitening = scatters[0], scatters[1], scatters[2]
    for i in range(size):
        for j in range(size):
            noise = (noise_variance[i] + VARIANCE_FLOOR) * (i == j)
            within[i, j] = (within[i, j] + prior_rows * pooled_within[i, j]) / total_rows + noise
            within[i, j] += TOTAL_COVARIANCE_FRACTION * pooled_total[i, j]
            covariance[i, j] = total[i, j] = (total[i, j] + prior_rows * pooled_total[i, j]) / total_rows + noise
            precision[i, j] = 0
    _invert_cholesky_factor(total, total_whitening)
    for i in range(size):
        for j in range(i + 1):
            _add_multiple(precision[j], total_whitening[i, j], total_whitening[i, : i + 1])
    return _invert_cholesky_factor(within, whitening_matrix)


@kernel
def compare_with_active_concept(
    row_counts: np.ndarray, feature_sums: np.ndarray, covariances: np.ndarray, precisions: np.ndarray, active_index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nats by which each mean differs from the active concept's, and the mask of distinct concepts."""
    concept_count, size = feature_sums.shape
    nats, is_distinct, difference = np.zeros(concept_count), np.zeros(concept_count, np.bool_), np.empty(size)
    active_rows, prior_rows = row_counts[active_index], POOLED_PRIOR_ROWS_PER_COLUMN * size
    for k in range(concept_count):
        squared_distance = trace = 0.0
        for i in range(size):
            difference[i] = feature_sums[k, i] / row_counts[k] - feature_sums[active_index, i] / active_rows
        for i in range(size):
            for j in range(size):
                precision, active_precision = precisions[k, i, j], precisions[active_index, i, j]
                squared_distance += difference[i] * difference[j] * (precision + active_precision) / 2
                trace += precision * covariances[active_index, i, j] + covariances[k, i, j] * active_precision
        sampling_variance = 1 / row_counts[k] + 1 / active_rows
        nats[k] = compute_chi2_surprisal(squared_distance / sampling_variance, size)
        has_distinct_mean = (
            nats[k] > MIN_DISTINCT_NATS and squared_distance > MIN_DISTINCT_SQUARED_DISTANCE + size * sampling_variance
        )
        uncertainty = 1 / (row_counts[k] + prior_rows) + 1 / (active_rows + prior_rows)
        has_distinct_covariance = (trace - 2 * size) / 4 > 3 * MIN_DISTINCT_SQUARED_DISTANCE + size**2 * uncertainty / 2
        is_distinct[k] = k != active_index and (has_distinct_mean or has_distinct_covariance)
    return nats, is_distinct
