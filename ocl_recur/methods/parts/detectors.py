"""Detectors of an increase in the mean of a series. They process a block per call, and their state can be saved."""

import copy
import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from ocl_recur.core.validation import check_parameter
from ocl_recur.state import Stateful, tag_named_tuple

WARM_START_VALUE_COUNT = 96  # the length of the synthetic error series in `warm_start_detector`


@tag_named_tuple("alarm")
class Alarm(NamedTuple):
    """A detector's output for one block."""

    drift: bool
    """Whether a drift was detected."""
    suspects: int
    """The length of the warning window: the number of most recent values that may follow a change."""


class Detector(Protocol):
    def update(self, values: np.ndarray) -> Alarm:
        """Process the next `values` of the series. The caller must call `reset` after a drift."""

    def reset(self) -> None: ...


class DDM(Stateful, tag="ddm"):
    """Drift Detection Method (Gama et al., 2004) on a series of errors.

    The error rate includes `prior` pseudo-errors. With `prior=0` this equals River's DDM, which signals a drift at the
    first error after 30 correct predictions. That sequence is typical of a reused model.

    >>> DDM().update(np.r_[np.tile([0, 0, 0, 0, 1], 60), np.ones(40)])
    Alarm(drift=True, suspects=33)
    """

    WARMUP_VALUE_COUNT, WARNING_LEVEL, DRIFT_LEVEL = 30, 2.0, 3.0  # the paper's settings

    def __init__(self, prior: int = 3) -> None:
        self.prior_error_count = prior
        self.reset()

    def reset(self) -> None:
        self.value_count, self.error_count, self.warning_count = 0, float(self.prior_error_count), 0
        self.min_rate_and_std = (math.inf, math.inf)

    def update(self, values: np.ndarray) -> Alarm:
        for processed_count, value in enumerate(values.tolist(), 1):
            self.value_count += 1
            self.error_count += value
            if self.value_count > self.WARMUP_VALUE_COUNT:
                error_rate = self.error_count / (self.value_count + self.prior_error_count)
                std = math.sqrt(error_rate * (1 - error_rate) / self.value_count)
                if error_rate + std <= sum(self.min_rate_and_std):
                    self.min_rate_and_std = (error_rate, std)
                min_rate, min_std = self.min_rate_and_std
                excess = error_rate + std - min_rate
                self.warning_count = self.warning_count + 1 if excess > self.WARNING_LEVEL * min_std else 0
                if excess > self.DRIFT_LEVEL * min_std:
                    return Alarm(True, self.warning_count + len(values) - processed_count)
        return Alarm(False, self.warning_count)


class PageHinkley(Stateful, tag="page-hinkley"):
    """Page-Hinkley test (Page, 1954): a one-sided CUSUM of the values' deviations from a reference mean.

    The reference is a running mean of the last few hundred values. It is frozen while the cumulative sum is positive,
    and otherwise tracks a model that improves.

    Parameters
    ----------
    slack
        The deviation above the reference mean that is tolerated, and subtracted from each value.
    threshold
        The cumulative sum above which a drift is signalled.

    Examples
    --------
    >>> PageHinkley(slack=0.2, threshold=6).update(np.r_[np.zeros(100), np.ones(10)])
    Alarm(drift=True, suspects=10)
    """

    WARMUP_VALUE_COUNT = 30  # values needed before the reference mean is used
    MEAN_WINDOW_SIZE = 200  # values in the running mean

    def __init__(self, slack: float = 0.15, threshold: float = 7.0) -> None:
        self.slack = slack
        self.threshold = threshold
        self.reset()

    def reset(self) -> None:
        self.value_count = self.warning_count = 0
        self.running_mean = self.reference_mean = self.cumulative_sum = 0.0

    def update(self, values: np.ndarray) -> Alarm:
        for processed_count, value in enumerate(values.tolist(), 1):
            self.value_count += 1
            if self.value_count > self.WARMUP_VALUE_COUNT:
                self.cumulative_sum = max(0.0, self.cumulative_sum + value - self.reference_mean - self.slack)
            self.running_mean += (value - self.running_mean) / min(self.value_count, self.MEAN_WINDOW_SIZE)
            if not self.cumulative_sum:
                self.reference_mean, self.warning_count = self.running_mean, 0
                continue
            self.warning_count += 1
            if self.cumulative_sum > self.threshold:
                return Alarm(True, self.warning_count + len(values) - processed_count)
        return Alarm(False, self.warning_count)


def count_values_since_change(deviations: np.ndarray) -> int:
    """Return the length of the suffix of `deviations` with the largest sum.

    This estimates the number of values since a change from mostly negative to mostly positive deviations.

    >>> count_values_since_change(np.array([-1, 1, -1, -1, 1, -0.5, 1]))
    3
    """
    return len(deviations) - int(deviations[::-1].cumsum()[::-1].argmax())


def count_values_since_increase(values: np.ndarray, reference_mean: float) -> int:
    """Estimate how many of the last `values` follow an increase from `reference_mean`.

    This refines the change point of a detector that resolves it only to a block.
    """
    return count_values_since_change(values - (reference_mean + values.mean()) / 2)


def warm_start_detector(detector: Detector, error_rate: float) -> None:
    """Update `detector` with a synthetic series at `error_rate`, so that it can detect a wrongly reused model."""
    detector.update(np.diff(np.floor(error_rate * np.arange(WARM_START_VALUE_COUNT + 1))))


def compute_adwin_bound(first_size: Any, second_size: Any, variance: Any, delta: float) -> Any:
    """Return ADWIN's bound on the difference between two sample means at confidence `delta`, for values in [0, 1]."""
    scale = (1 / first_size + 1 / second_size) * np.log(2 * np.log(first_size + second_size) / delta)
    return np.sqrt(2 * variance * scale) + 2 / 3 * scale


class Seed(Stateful, tag="seed"):
    """SEED (Huang et al., 2014): an adaptive window of blocks, cut at a boundary whose two sides differ in mean.

    Each call to `update` adds one block. A decrease also cuts the window but signals no drift, so the window estimates
    the current mean, as ADWIN's does. `risk` is the confidence parameter δ of the bound.

    >>> detector = Seed()
    >>> [detector.update(np.full(16, value)).drift for value in (0, 0, 0, 0, 1)]
    [False, False, False, False, True]
    """

    MAX_BLOCKS = 64  # above this, the two adjacent older blocks with the closest means are merged

    def __init__(self, risk: float = 0.05) -> None:
        self.delta = risk
        self.reset()

    def reset(self) -> None:
        self.prefix_sums = np.zeros((1, 3))
        """For each block boundary, the count, sum and sum of squares of the values before it."""

    def compute_window_statistics(self) -> tuple[float, float, float]:
        """Return the size, mean and variance of the window."""
        size, total, sum_of_squares = self.prefix_sums[-1].tolist()
        return (size, total / size, max(sum_of_squares / size - (total / size) ** 2, 0.0)) if size else (0.0, 0.0, 0.0)

    def update(self, values: np.ndarray) -> Alarm:
        """Append `values` as one block, and cut the window at the most significant boundary if it exceeds the bound."""
        values = values.astype(float)
        block_sums = np.array([len(values), values.sum(), values @ values])
        self.prefix_sums = np.concatenate([self.prefix_sums, self.prefix_sums[-1:] + block_sums])
        if len(self.prefix_sums) < 3:  # there is no inner boundary
            return Alarm(False, 0)
        size, mean, variance = self.compute_window_statistics()
        left_sizes, left_sums = self.prefix_sums[1:-1, 0], self.prefix_sums[1:-1, 1]
        right_sizes = size - left_sizes
        mean_increases = (mean * size - left_sums) / right_sizes - left_sums / left_sizes
        bound_ratios = np.abs(mean_increases) / compute_adwin_bound(left_sizes, right_sizes, variance, self.delta)
        if bound_ratios[cut_index := int(bound_ratios.argmax())] > 1:
            self.prefix_sums = self.prefix_sums[cut_index + 1 :] - self.prefix_sums[cut_index + 1]
            return Alarm(True, int(right_sizes[cut_index])) if mean_increases[cut_index] > 0 else Alarm(False, 0)
        if len(self.prefix_sums) > self.MAX_BLOCKS:
            older_blocks = np.diff(self.prefix_sums[: self.MAX_BLOCKS // 2], axis=0)
            block_means = older_blocks[:, 1] / older_blocks[:, 0]
            self.prefix_sums = np.delete(self.prefix_sums, np.abs(np.diff(block_means)).argmin() + 1, axis=0)
        return Alarm(False, 0)

    def compress_blocks(self, boundary_mask: np.ndarray) -> None:
        """Merge the blocks at each inner boundary where `boundary_mask` is False, which removes it as a cut point."""
        self.prefix_sums = self.prefix_sums[np.r_[True, boundary_mask, True]]


class RiverDetector(Stateful, tag="river-detector"):
    """Adapter for a River drift detector. It supports `pickle` but not `save`."""

    DEFAULT_WARNING_COUNT = 32  # the length of the warning window if the detector raised no warning

    def __init__(self, detector: Any) -> None:
        self.detector = detector
        self.reset()

    def reset(self) -> None:
        self.detector, self.warning_count = self.detector.clone(), 0

    def update(self, values: np.ndarray) -> Alarm:
        if type(self.detector).__name__ == "FHDDM":  # documented to take errors, but detects a drop in accuracy
            values = 1.0 - values
        for index, value in enumerate(values.astype(float).tolist()):
            self.detector.update(value)
            if self.detector.drift_detected:
                return Alarm(True, (self.warning_count or self.DEFAULT_WARNING_COUNT) + len(values) - index)
            self.warning_count = self.warning_count + 1 if getattr(self.detector, "warning_detected", False) else 0
        return Alarm(False, self.warning_count)


def create_detector(detector: Any) -> Detector:
    """Create a detector from a method's `detector` option: a name, a built-in detector to copy, or a River detector."""
    detector_classes: dict[str, type[Detector]] = {"ddm": DDM, "page-hinkley": PageHinkley, "seed": Seed}
    if isinstance(detector, str) and detector in detector_classes:
        return detector_classes[detector]()
    if isinstance(detector, DDM | PageHinkley | Seed):
        return copy.deepcopy(detector)
    is_river_detector = hasattr(detector, "drift_detected") and not isinstance(detector, type)
    allowed = f"{', '.join(detector_classes)} or a River drift detector"
    return RiverDetector(check_parameter("detector", detector, is_river_detector, allowed))
