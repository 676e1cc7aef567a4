"""The concept pool for published methods that define only a detector, adjusted by a prediction of the next drift."""

import numpy as np

from ocl_recur.core.validation import check_boolean
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE, Setup
from ocl_recur.methods.parts.backlog import MAX_LOOKBACK_ROWS
from ocl_recur.methods.parts.detectors import Alarm, Detector, count_values_since_increase, warm_start_detector
from ocl_recur.methods.parts.reactive import PlainPool
from ocl_recur.rows import Rows


class SteeredPool(PlainPool, tag="steered-pool-base"):
    """A `PlainPool` that reports the intervals between concept changes to a drift predictor.

    Subclasses implement `on_concept_change`, and adjust the detector in `detect_drift` only if `uses_drift_forecast`.
    """

    def __init__(self, setup: Setup, detector: Detector, steer: bool, scout: bool, lag: int = 0) -> None:
        super().__init__(setup, detector, DEFAULT_BLOCK_SIZE, lag, scout)
        self.uses_drift_forecast = check_boolean("steer", steer)
        self.last_change_row = 0

    def on_concept_change(self, warning_window: Rows, interval_rows: int) -> None:
        """Record a change at the first row of `warning_window`, `interval_rows` rows after the previous change."""
        raise NotImplementedError

    def detect_drift(self, new_rows: Rows, errors: np.ndarray) -> Alarm:
        """Run the detector and, at a drift, refine the change point from the active model's per-row errors."""
        if not (alarm := super().detect_drift(new_rows, errors)).drift:
            return alarm
        warning_window = self.delay_buffer.get_recent_rows(min(alarm.suspects, MAX_LOOKBACK_ROWS))
        predictions = self.probabilities([self.active_concept.model], warning_window.X)
        window_errors = self.error_metric.compute_errors(predictions, warning_window.y)[:, 0]
        return Alarm(True, count_values_since_increase(window_errors, self.active_concept.mean_error))

    def choose(self, zone: Rows) -> None:
        """Choose a concept by accuracy, record any change, and warm-start the detector at the concept's error rate."""
        previous_concept = self.active_concept
        super().choose(zone)
        if self.active_concept is not previous_concept:
            self.on_concept_change(zone, int(zone.row[0]) - self.last_change_row)
            self.last_change_row = int(zone.row[0])
        if self.active_concept.tested_count:
            warm_start_detector(self.detector, self.active_concept.mean_error)
