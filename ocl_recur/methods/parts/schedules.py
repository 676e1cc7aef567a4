"""Drift predictors, which estimate the time of the next change from the intervals between past changes."""

from collections import deque
from typing import Any

import numpy as np
from scipy.special import ndtr

from ocl_recur.methods.parts.chain import Chain
from ocl_recur.state import Stateful

MAX_HISTORY_LENGTH = 32  # the number of intervals, or of patterns, that a predictor stores
MAD_TO_STD = 1.4826  # the ratio of a normal distribution's standard deviation to its median absolute deviation


class ChangeConfidence(Stateful, tag="change-confidence"):
    """The predictive change confidence function Σₖ N(t; kμ, kσ²), where k counts the changes after the last known one.

    μ and σ are estimated from the median and the median absolute deviation of the intervals, so they are robust to
    false alarms.

    >>> confidence = ChangeConfidence()
    >>> for interval in (980, 1000, 1020):
    ...     confidence.add_interval(interval)
    >>> [round(confidence.compute_likelihood_ratio(rows)) for rows in (500, 1000, 1500, 2000)]
    [0, 8, 0, 6]
    """

    MIN_INTERVALS = 3  # intervals needed before any prediction
    MIN_RELATIVE_STD = 0.05  # floor on σ / μ, since change points are estimated with error
    WINDOW_Z_SCORE = 2.5  # the half-width of the window around a predicted change, in standard deviations

    def __init__(self) -> None:
        self.intervals: deque[int] = deque(maxlen=MAX_HISTORY_LENGTH)
        self.median_interval = self.interval_std = 0.0

    def add_interval(self, interval: int) -> None:
        """Record the number of rows between two changes, and update μ and σ."""
        self.intervals.append(max(interval, 1))
        self.median_interval = float(np.median(self.intervals))
        robust_std = MAD_TO_STD * float(np.median(np.abs(np.array(self.intervals) - self.median_interval)))
        self.interval_std = max(robust_std, self.MIN_RELATIVE_STD * self.median_interval)

    def compute_likelihood_ratio(self, elapsed_rows: int) -> float:
        """Return the density of a change `elapsed_rows` after the last one, relative to a constant rate of 1 / μ."""
        if len(self.intervals) < self.MIN_INTERVALS:
            return 1.0
        nearest_k = max(round(elapsed_rows / self.median_interval), 1)
        k = np.arange(max(nearest_k - MAX_HISTORY_LENGTH, 1), nearest_k + MAX_HISTORY_LENGTH)
        densities = _compute_normal_pdf(elapsed_rows - k * self.median_interval, np.sqrt(k) * self.interval_std)
        return float(self.median_interval * densities.sum())

    def is_change_expected(self, min_elapsed_rows: int, max_elapsed_rows: int) -> bool:
        """Return whether this range of rows since the last change overlaps the window of a predicted change.

        It is always True while there are fewer than `MIN_INTERVALS` intervals.
        """
        if len(self.intervals) < self.MIN_INTERVALS:
            return True
        k = max(round((min_elapsed_rows + max_elapsed_rows) / 2 / self.median_interval), 1)
        half_width = self.WINDOW_Z_SCORE * self.interval_std * k**0.5
        return min_elapsed_rows - half_width <= k * self.median_interval <= max_elapsed_rows + half_width


class IntervalHistogram(Stateful, tag="interval-histogram"):
    """A kernel density estimate of the intervals between changes, which can be multimodal.

    >>> histogram = IntervalHistogram()
    >>> for interval in (400, 1200, 400, 1200):
    ...     histogram.add_interval(interval)
    >>> [round(histogram.compute_hazard(elapsed), 4) for elapsed in (400, 800, 1200)]
    [0.0061, 0.0001, 0.0181]
    """

    RELATIVE_BANDWIDTH = 0.05  # the kernel's standard deviation, as a fraction of the median interval
    CONSTANT_HAZARD_FRACTION = 0.1  # the weight of a constant hazard, so that no change has probability 0

    def __init__(self, period: int | None = None) -> None:
        self.period_rows = period
        """If set, the density is over a change's phase in a cycle of this many rows, instead of its interval."""
        self.change_points: deque[tuple[int, int, float]] = deque(maxlen=MAX_HISTORY_LENGTH)
        """The interval, stream index and weight of each recorded change."""

    def add_interval(self, interval: int, row_index: int = 0, weight: float = 1.0) -> None:
        self.change_points.append((max(interval, 1), row_index, weight))

    def compute_hazard(self, elapsed_rows: int, row_index: int = 0) -> float:
        """Return the probability of a change at `row_index`, given none in the `elapsed_rows` since the last one."""
        intervals, change_rows, weights = np.array(self.change_points).T
        change_rate = weights.sum() / (weights @ intervals)
        bandwidth = self.RELATIVE_BANDWIDTH * np.median(intervals)
        if self.period_rows:
            offsets = (row_index - change_rows + self.period_rows / 2) % self.period_rows - self.period_rows / 2
            hazard = _compute_normal_pdf(offsets, bandwidth) @ weights / weights.sum() * change_rate * self.period_rows
        else:
            offsets = elapsed_rows - intervals
            # Without the floor, the hazard would diverge beyond the longest interval, where there is no data.
            survival = max(ndtr(-offsets / bandwidth) @ weights, self.CONSTANT_HAZARD_FRACTION)
            hazard = _compute_normal_pdf(offsets, bandwidth) @ weights / survival
        return float((1 - self.CONSTANT_HAZARD_FRACTION) * hazard + self.CONSTANT_HAZARD_FRACTION * change_rate)


def _compute_normal_pdf(deviations: np.ndarray, std: Any) -> np.ndarray:
    return np.exp(-((deviations / std) ** 2) / 2) / (std * np.sqrt(2 * np.pi))


class VolatilityNetwork(Stateful, tag="volatility-network"):
    """Clusters the intervals between changes into volatility patterns, with a Markov chain over the patterns.

    >>> network = VolatilityNetwork()
    >>> for interval in (300, 900, 310, 880, 290):
    ...     _ = network.add_interval(interval)
    >>> network.predict_intervals()
    [890.0]
    """

    PATTERN_TOLERANCE = 0.2  # the maximum relative distance of an interval from its pattern's mean
    MAX_PREDICTED_PATTERNS = 3

    def __init__(self) -> None:
        self.patterns: dict[int, deque[int]] = {}
        """Maps each pattern id to its intervals. The most recently seen pattern is last."""
        self.markov_chain = Chain()
        self.interval_count = 0

    def add_interval(self, interval: int) -> int:
        """Assign `interval` to the nearest pattern within tolerance, or to a new one, and return the pattern's id."""
        distances = {key: abs(interval / np.mean(intervals) - 1) for key, intervals in self.patterns.items()}
        has_match = distances and min(distances.values()) <= self.PATTERN_TOLERANCE
        pattern_id = min(distances, key=distances.__getitem__) if has_match else self.interval_count
        if self.patterns:
            self.markov_chain.add_transition(next(reversed(self.patterns)), pattern_id)
        self.patterns[pattern_id] = self.patterns.pop(pattern_id, deque(maxlen=MAX_HISTORY_LENGTH))
        self.patterns[pattern_id].append(max(interval, 1))
        self.interval_count += 1
        if len(self.patterns) > MAX_HISTORY_LENGTH:
            del self.patterns[oldest_id := next(iter(self.patterns))]
            self.markov_chain.remove_state(oldest_id)
        return pattern_id

    def predict_intervals(self) -> list[float]:
        """Return the mean intervals of the most probable next patterns, in descending order of probability."""
        if not self.patterns:
            return []
        probabilities = self.markov_chain.compute_transition_probabilities(next(reversed(self.patterns)))
        pattern_ids = sorted(probabilities, key=probabilities.__getitem__, reverse=True)[: self.MAX_PREDICTED_PATTERNS]
        return [self.compute_mean_interval(pattern_id) for pattern_id in pattern_ids]

    def compute_mean_interval(self, pattern_id: int) -> float:
        return sum(self.patterns[pattern_id]) / len(self.patterns[pattern_id])


class IntervalSequencePredictor(Stateful, tag="interval-sequence"):
    """Predicts the next interval by longest-suffix matching on the sequence of volatility patterns.

    >>> predictor = IntervalSequencePredictor()
    >>> for interval in (400, 400, 1200, 400, 400):
    ...     predictor.add_interval(interval)
    >>> predictor.predict_interval()
    1200.0
    """

    MAX_SEQUENCE_LENGTH = 8  # the length of Nacre's interval sequences

    def __init__(self) -> None:
        self.volatility_network = VolatilityNetwork()
        self.pattern_ids: deque[int] = deque(maxlen=MAX_HISTORY_LENGTH)

    def add_interval(self, interval: int) -> None:
        self.pattern_ids.append(self.volatility_network.add_interval(interval))

    def predict_interval(self) -> float | None:
        """Return the mean interval of the pattern after the longest matching suffix, or None if no suffix matches."""
        history = list(self.pattern_ids)
        for length in range(min(self.MAX_SEQUENCE_LENGTH, len(history) - 1), 0, -1):
            for end in range(len(history) - 1, length - 1, -1):
                if history[end - length : end] == history[-length:]:
                    return self.volatility_network.compute_mean_interval(history[end])
        return None
