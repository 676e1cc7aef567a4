"""CPRD, the change point recurrence distribution (Reich et al., 2019), on a `PlainPool`."""

import numpy as np

from ocl_recur.core.validation import check_integer, check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.detectors import Alarm
from ocl_recur.methods.parts.run_lengths import MAX_HAZARD, RunLengths
from ocl_recur.methods.parts.schedules import ChangeConfidence, IntervalHistogram
from ocl_recur.methods.parts.steering import SteeredPool
from ocl_recur.rows import Rows


class CPRD(SteeredPool, tag="cprd"):
    """A Bayesian change-point detector whose hazard comes from the empirical distribution of the past intervals.

    Each change's event has the hazard at its first row under the evidence key `hazard`. A small value marks an
    unexpected change.

    Based on the survey's description; all details are our own. The filter and the pool are those of `BLPA`.

    Parameters
    ----------
    confidence
        The posterior probability of an increased error rate above which a drift is signalled.
    period
        The length in rows of a known cycle of changes. If set, the hazard depends on the phase in that cycle.
    steer
        Whether drift predictions adjust the detector.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    detector: RunLengths

    def __init__(
        self, setup: Setup, confidence: float = 0.95, period: int | None = None, steer: bool = True, scout: bool = True
    ) -> None:
        super().__init__(setup, RunLengths(check_positive("confidence", confidence, exclusive_max=1)), steer, scout)
        self.interval_histogram = IntervalHistogram(
            None if period is None else check_integer("period", period, min_value=2)
        )

    def compute_hazard(self, row_index: int) -> float:
        """Return the empirical hazard at `row_index`, or the detector's current one while there is no prediction."""
        if not self.uses_drift_forecast or len(self.interval_histogram.change_points) < ChangeConfidence.MIN_INTERVALS:
            return self.detector.hazard
        return min(self.interval_histogram.compute_hazard(row_index - self.last_change_row, row_index), MAX_HAZARD)

    def detect_drift(self, new_rows: Rows, errors: np.ndarray) -> Alarm:
        self.detector.hazard = self.compute_hazard(int(new_rows.row.mean()))
        return super().detect_drift(new_rows, errors)

    def on_concept_change(self, warning_window: Rows, interval_rows: int) -> None:
        self.add_event_evidence(hazard=self.compute_hazard(int(warning_window.row[0])))
        self.interval_histogram.add_interval(interval_rows, int(warning_window.row[0]), self.detector.drift_probability)
