"""The meta-features of a window of rows, with which FiCSUM and SELeCT represent a concept."""

from enum import IntEnum

import numpy as np

from ocl_recur.core.jit import kernel


class Statistic(IntEnum):
    """The meta-features computed for each series."""

    MEAN = 0
    STD = 1
    SKEWNESS = 2
    KURTOSIS = 3
    TURNING_POINT_RATE = 4
    LAG_1_AUTOCORRELATION = 5
    LAG_2_AUTOCORRELATION = 6


class BehaviourSource(IntEnum):
    """The series that a meta-feature vector describes, in order. One series for each input feature follows."""

    ERRORS = 0
    ERROR_DISTANCES = 1  # the log number of rows between consecutive errors
    PREDICTIONS = 2
    LABELS = 3


STATISTIC_COUNT, BEHAVIOUR_SOURCE_COUNT = len(Statistic), len(BehaviourSource)
ERROR_FEATURE_SLICE = slice(0, BehaviourSource.PREDICTIONS * STATISTIC_COUNT)
"""The entries of a vector that describe the errors and the error distances."""
HISTOGRAM_BIN_COUNT = 5  # few, since a fingerprint's overlapping windows amount to about a dozen independent values
MIN_SUM_OF_SQUARES = 1e-12  # below this, a series is constant up to rounding error


@kernel
def _compute_series_statistics(series: np.ndarray, out: np.ndarray) -> None:
    """Write each `Statistic` of `series` into `out`, which must be filled with zeros."""
    size = len(series)
    if not size:
        return
    out[Statistic.MEAN] = mean = series.mean()
    square_sum = cube_sum = fourth_power_sum = 0.0
    for i in range(size):
        deviation = series[i] - mean
        square_sum += deviation**2
        cube_sum += deviation**3
        fourth_power_sum += deviation**4
        if i >= 1:
            out[Statistic.LAG_1_AUTOCORRELATION] += deviation * (series[i - 1] - mean)
        if i >= 2:
            out[Statistic.LAG_2_AUTOCORRELATION] += deviation * (series[i - 2] - mean)
            is_turning_point = (series[i] - series[i - 1]) * (series[i - 1] - series[i - 2]) < 0
            out[Statistic.TURNING_POINT_RATE] += is_turning_point / size
    if square_sum < MIN_SUM_OF_SQUARES:
        out[Statistic.STD :] = 0
        return
    out[Statistic.STD] = std = np.sqrt(square_sum / size)
    # The higher moments are compressed, since a single outlier inflates them.
    out[Statistic.SKEWNESS] = np.arcsinh(cube_sum / size / std**3)
    out[Statistic.KURTOSIS] = np.log(fourth_power_sum / size / std**4)
    out[Statistic.LAG_1_AUTOCORRELATION :] /= square_sum


@kernel
def compute_metafeatures(points: np.ndarray, y: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return one meta-feature vector per model for a window of rows.

    `points` has shape rows × features, `y` holds the labels, and `predictions` has shape models × rows.

    >>> y = np.array([0, 1, 0, 1])
    >>> compute_metafeatures(np.zeros((4, 1)), y, np.array([y, [0, 1, 1, 0]]))[:, 0]  # the error rates
    array([0. , 0.5])
    """
    vectors = np.zeros((len(predictions), BEHAVIOUR_SOURCE_COUNT + points.shape[1], STATISTIC_COUNT))
    _compute_series_statistics(y.astype(np.float64), vectors[0, BehaviourSource.LABELS])
    for j in range(points.shape[1]):
        _compute_series_statistics(points[:, j].copy(), vectors[0, BEHAVIOUR_SOURCE_COUNT + j])
    for k in range(len(predictions)):
        is_error = predictions[k] != y
        error_indices = np.flatnonzero(is_error)
        log_error_distances = np.log(error_indices[1:] - error_indices[:-1])
        _compute_series_statistics(is_error.astype(np.float64), vectors[k, BehaviourSource.ERRORS])
        _compute_series_statistics(log_error_distances, vectors[k, BehaviourSource.ERROR_DISTANCES])
        _compute_series_statistics(predictions[k].astype(np.float64), vectors[k, BehaviourSource.PREDICTIONS])
        vectors[k, BehaviourSource.LABELS :] = vectors[0, BehaviourSource.LABELS :]  # the same for every model
    return vectors.reshape(len(predictions), -1)


@kernel
def compute_mutual_information(values: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """Estimate by histograms the mutual information, in nats, between each column of `values` and the row's group.

    `group_indices` start at 0. All groups get the same prior probability, whatever their size.

    >>> compute_mutual_information(np.array([[0.0, 5], [0, 6], [-1, 5], [1, 6]]), np.array([0, 0, 1, 1])).round(2)
    array([0.69, 0.  ])
    """
    group_sizes, information = np.bincount(group_indices), np.zeros(values.shape[1])
    for j in range(len(information)):
        min_value = values[:, j].min()
        value_range = values[:, j].max() - min_value
        histograms = np.zeros((HISTOGRAM_BIN_COUNT, len(group_sizes)))  # P(bin | group)
        if value_range > 0:
            for i, group in enumerate(group_indices):
                bin_index = int((values[i, j] - min_value) / value_range * HISTOGRAM_BIN_COUNT)
                histograms[min(bin_index, HISTOGRAM_BIN_COUNT - 1), group] += 1 / group_sizes[group]
        for bin_probabilities in histograms:
            for probability in bin_probabilities:
                if probability:
                    information[j] += probability * np.log(probability / bin_probabilities.mean()) / len(group_sizes)
    return information
