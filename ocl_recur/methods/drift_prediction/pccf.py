"""PCCF, the predictive change confidence function (Maslov et al., 2016), which gates a detector on a `PlainPool`."""

import math

import numpy as np

from ocl_recur.core.validation import check_integer, check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.backlog import MAX_LOOKBACK_ROWS
from ocl_recur.methods.parts.detectors import Alarm, PageHinkley
from ocl_recur.methods.parts.schedules import ChangeConfidence
from ocl_recur.methods.parts.steering import SteeredPool
from ocl_recur.rows import Rows

MAX_GATED_CUSUM_FRACTION = 0.5  # caps the cumulative sum, relative to the threshold, while alarms are suppressed


class PCCF(SteeredPool, tag="pccf"):
    """Learns the interval between changes, and accepts an alarm only in a window around a predicted change.

    The gate follows the first author's code (av-maslov/pccf). These choices are our own:

    - The detector is Page-Hinkley on the errors, and the pool is a `PlainPool`, since PCCF has no classifier.
    - The intervals are learned from the stream, and a window extends 2.5 of their standard deviations to each side.
    - A warning that lasts longer than `patience` rows can become a drift at any time. Otherwise a wrong interval
      estimate could never be corrected.

    Parameters
    ----------
    threshold
        The threshold of the Page-Hinkley test.
    patience
        The timeout, in rows of continuous warning, after which an alarm is accepted outside a predicted window.
    steer
        Whether drift predictions adjust the detector.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    detector: PageHinkley

    def __init__(
        self, setup: Setup, threshold: float = 7.0, patience: int = 64, steer: bool = True, scout: bool = True
    ) -> None:
        self.threshold = check_positive("threshold", threshold)
        super().__init__(setup, PageHinkley(threshold=self.threshold), steer, scout)
        self.alarm_timeout_rows = check_integer("patience", patience, max_value=MAX_LOOKBACK_ROWS)
        self.change_confidence = ChangeConfidence()

    def detect_drift(self, new_rows: Rows, errors: np.ndarray) -> Alarm:
        """Run the detector, with alarms suppressed unless a change is predicted or the warning has timed out."""
        warning_window = self.delay_buffer.get_recent_rows(self.alarm.suspects + len(new_rows))
        elapsed_rows = warning_window.row - self.last_change_row
        if (
            len(warning_window) > self.alarm_timeout_rows
            or self.change_confidence.is_change_expected(int(elapsed_rows[0]), int(elapsed_rows[-1]))
            or not self.uses_drift_forecast
        ):
            return super().detect_drift(new_rows, errors)
        self.detector.threshold = math.inf
        warning = super().detect_drift(new_rows, errors)
        self.detector.threshold = self.threshold
        self.detector.cumulative_sum = min(self.detector.cumulative_sum, MAX_GATED_CUSUM_FRACTION * self.threshold)
        return warning

    def on_concept_change(self, warning_window: Rows, interval_rows: int) -> None:
        self.change_confidence.add_interval(interval_rows)
