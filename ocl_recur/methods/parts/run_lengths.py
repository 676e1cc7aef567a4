"""Bayesian online change-point detection (Adams and MacKay, 2007) on a series of errors."""

from enum import IntEnum

import numpy as np

from ocl_recur.core.jit import kernel
from ocl_recur.methods.parts.detectors import Alarm
from ocl_recur.state import Stateful

MAX_RUNS = 128  # run-length hypotheses; the most probable ones are kept
MIN_ERROR_INCREASE = 0.15  # larger than the fluctuations of a network's error rate on a stationary stream
WARNING_PROBABILITY = 0.1  # the drift probability above which a warning is raised
WARMUP_VALUE_COUNT = 30  # values needed before the reference error rate is used
MEAN_WINDOW_SIZE = 200  # values in the running reference error rate
DEFAULT_HAZARD = 1e-3  # one change per thousand rows, until intervals have been observed
MAX_HAZARD = 0.1  # above this, no run would last long enough to estimate its error rate


class RunStatistic(IntEnum):
    """The rows of `RunLengths.run_statistics`, which has one column per run-length hypothesis."""

    PROBABILITY = 0
    LENGTH = 1
    ERROR_COUNT = 2


class RunLengths(Stateful, tag="run-lengths"):
    """A posterior over the run length, the number of values since the last change, used as a drift detector.

    Each run has a Bernoulli error rate with a uniform prior. A drift is signalled when the runs whose rate exceeds the
    reference by `MIN_ERROR_INCREASE` have a total probability above `confidence`. The reference is the mean of the last
    few hundred values outside warnings.

    >>> detector = RunLengths()
    >>> detector.update(np.arange(300) % 10 == 0), detector.update(np.ones(12))
    (Alarm(drift=False, suspects=0), Alarm(drift=True, suspects=12))
    """

    def __init__(self, confidence: float = 0.95) -> None:
        self.confidence = confidence
        self.hazard = DEFAULT_HAZARD
        """The prior probability that a new run starts at any given value."""
        self.drift_probability = 0.0
        """The posterior probability that the error rate has increased."""
        self.reset()

    def reset(self) -> None:
        self.run_statistics = np.zeros((len(RunStatistic), MAX_RUNS))
        self.run_statistics[RunStatistic.PROBABILITY, 0] = 1
        self.value_count, self.mean_error = 0, 0.0

    def update(self, values: np.ndarray) -> Alarm:
        _update_run_length_posterior(self.run_statistics, values.astype(float), self.hazard)
        probabilities, lengths, error_counts = self.run_statistics
        error_rates = (error_counts + 1) / (lengths + 2)
        drift_probabilities = probabilities * (error_rates > self.mean_error + MIN_ERROR_INCREASE)
        self.drift_probability = float(drift_probabilities.sum()) if self.value_count >= WARMUP_VALUE_COUNT else 0.0
        if self.drift_probability > min(WARNING_PROBABILITY, self.confidence):
            return Alarm(self.drift_probability > self.confidence, int(lengths[drift_probabilities.argmax()]))
        self.value_count += len(values)
        step_size = min(len(values) / min(self.value_count, MEAN_WINDOW_SIZE), 1)
        self.mean_error += (float(values.mean()) - self.mean_error) * step_size
        return Alarm(False, 0)


@kernel(fastmath={"reassoc"})
def _update_run_length_posterior(run_statistics: np.ndarray, values: np.ndarray, hazard: float) -> None:
    """Apply the BOCPD recursion in place for each of `values`. A new run replaces the least probable one."""
    probabilities = run_statistics[RunStatistic.PROBABILITY]
    lengths = run_statistics[RunStatistic.LENGTH]
    error_counts = run_statistics[RunStatistic.ERROR_COUNT]
    for value in values:
        probabilities *= 1 - hazard
        new_index, total = probabilities.argmin(), 0.0
        probabilities[new_index], lengths[new_index], error_counts[new_index] = hazard, 0, 0
        for k in range(len(probabilities)):
            error_rate = (error_counts[k] + 1) / (lengths[k] + 2)
            probabilities[k] *= value * error_rate + (1 - value) * (1 - error_rate)
            lengths[k] += 1
            error_counts[k] += value
            total += probabilities[k]
        probabilities /= total
