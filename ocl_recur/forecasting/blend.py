"""Convex combinations of forecasts that minimize the recent absolute error."""

import numpy as np

from ocl_recur.core.jit import kernel
from ocl_recur.state import Stateful

MIN_DECAY_RATE = 5e-4  # per example
MEMORY_FRACTION = 3.0  # before that, the statistics span about one in this many of the examples so far
MIN_ERROR_FRACTION = 0.3  # of the mean error; below it, an error counts quadratically
MAX_ERROR_RATIO = 1e3  # to the mean error, so that one outlier is soon forgotten
RIDGE_FRACTION = 0.01  # shrinks the weights towards a plain mean of the good forecasts
NEIGHBOUR_WEIGHT = 0.3  # of the examples of an adjacent group
SHARED_EXAMPLES = 8.0  # of any other group count in full, which matters only while all groups have few
MAX_MEAN_ERROR_STEP, MIN_MEAN_ERROR = 8.0, 1e-3  # in mean errors, and in the unit of the errors
SOLVER_ITERATIONS = 12


class Blend(Stateful, tag="blend"):
    """The weights of several forecasts in each of several ordered groups, such as horizons."""

    def __init__(self, group_count: int, initial_weights: np.ndarray) -> None:
        forecast_count = len(initial_weights)
        self.weights = np.tile(initial_weights / initial_weights.sum(), (group_count, 1))
        self.covariances = np.zeros((group_count, forecast_count, forecast_count))
        self.mean_errors = np.ones(group_count)
        self.example_counts = np.zeros(group_count)

    def update(self, groups: np.ndarray, errors: np.ndarray, sample_weights: np.ndarray) -> None:
        """Learn from `errors`, examples × forecasts. A group without examples copies the previous group."""
        arrays = self.weights, self.covariances, self.mean_errors, self.example_counts
        _update(*arrays, groups, np.ascontiguousarray(errors), sample_weights)


@kernel
def _solve(covariance: np.ndarray, weights: np.ndarray) -> None:
    """Reduce `weights @ covariance @ weights` on the simplex, by moving weight between pairs of forecasts."""
    size = len(weights)
    gradient = np.zeros(size)
    for a in range(size):
        for b in range(size):
            gradient[a] += covariance[a, b] * weights[b]
    for _ in range(SOLVER_ITERATIONS):
        best, worst = int(gradient.argmin()), int(weights.argmax())
        for a in range(size):
            worst = a if weights[a] > 0 and gradient[a] > gradient[worst] else worst
        curvature = covariance[best, best] + covariance[worst, worst] - 2 * covariance[best, worst]
        if not curvature > 0:
            return
        step = min(weights[worst], (gradient[worst] - gradient[best]) / curvature)
        weights[best], weights[worst] = weights[best] + step, weights[worst] - step
        for a in range(size):
            gradient[a] += step * (covariance[a, best] - covariance[a, worst])


@kernel
def _update(
    weights: np.ndarray,
    covariances: np.ndarray,
    mean_errors: np.ndarray,
    example_counts: np.ndarray,
    groups: np.ndarray,
    errors: np.ndarray,
    sample_weights: np.ndarray,
) -> None:
    group_count, size = weights.shape
    is_changed, row = np.zeros(group_count, np.bool_), np.empty(size)
    for i in range(len(groups)):
        group, error = groups[i], 0.0
        limit = MAX_ERROR_RATIO * mean_errors[group]
        for a in range(size):
            row[a] = min(max(errors[i, a], -limit), limit)
            error += weights[group, a] * row[a]
        example_counts[group], is_changed[group] = example_counts[group] + 1, True
        rate = max(MEMORY_FRACTION / (example_counts[group] + MEMORY_FRACTION), MIN_DECAY_RATE)
        mean_errors[group] += rate * (
            min(abs(error), MAX_MEAN_ERROR_STEP * mean_errors[group]) + MIN_MEAN_ERROR - mean_errors[group]
        )
        # Iteratively reweighted least squares turns the squared error into the absolute one.
        weight = sample_weights[i] / max(abs(error), MIN_ERROR_FRACTION * mean_errors[group])
        for a in range(size):
            for b in range(size):
                covariances[group, a, b] += rate * (weight * row[a] * row[b] - covariances[group, a, b])
    system = np.empty((size, size))
    for group in range(group_count):
        if is_changed[group]:
            system[:] = 0
            total = 0.0
            for other in range(group_count):
                count = min(example_counts[other], 1 / MIN_DECAY_RATE)
                if other != group:
                    count = max(NEIGHBOUR_WEIGHT * count * (abs(other - group) == 1), min(count, SHARED_EXAMPLES))
                total += count
                for a in range(size):
                    for b in range(size):
                        system[a, b] += count * covariances[other, a, b]
            for a in range(size):
                system[a, a] *= 1 + RIDGE_FRACTION + 1 / total
            _solve(system, weights[group])
        elif group and not example_counts[group]:
            for a in range(size):
                weights[group, a] = weights[group - 1, a]
            mean_errors[group] = mean_errors[group - 1]
