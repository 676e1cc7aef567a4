"""BLPA, Bayesian learn-predict-adjust (Maslov et al., 2017), on a `PlainPool`."""

import numpy as np

from ocl_recur.core.validation import check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.detectors import Alarm
from ocl_recur.methods.parts.run_lengths import MAX_HAZARD, RunLengths
from ocl_recur.methods.parts.schedules import ChangeConfidence
from ocl_recur.methods.parts.steering import SteeredPool
from ocl_recur.rows import Rows

MIN_LIKELIHOOD_RATIO = 0.01  # keeps the hazard positive, so that an unexpected change is still detected


class BLPA(SteeredPool, tag="blpa"):
    """A Bayesian change-point detector that learns the interval between changes, and adjusts its hazard to the next.

    Based on the paper's abstract, which gives the run-length filter and a hazard from PCCF's confidence function; no
    code was found. These choices are our own: the filter monitors the errors, and signals a drift when the posterior
    probability of an increase exceeds `confidence`. The hazard depends on the rows since the last concept change, since
    a run also ends when a model improves. The pool is a `PlainPool`, since BLPA has no classifier.

    Parameters
    ----------
    confidence
        The posterior probability of an increased error rate above which a drift is signalled.
    steer
        Whether drift predictions adjust the detector.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    detector: RunLengths

    def __init__(self, setup: Setup, confidence: float = 0.95, steer: bool = True, scout: bool = True) -> None:
        super().__init__(setup, RunLengths(check_positive("confidence", confidence, exclusive_max=1)), steer, scout)
        self.change_confidence = ChangeConfidence()

    def detect_drift(self, new_rows: Rows, errors: np.ndarray) -> Alarm:
        """Set the hazard from the change confidence function at `new_rows`, and run the detector."""
        if self.uses_drift_forecast and len(self.change_confidence.intervals) >= ChangeConfidence.MIN_INTERVALS:
            elapsed_rows = int(new_rows.row.mean()) - self.last_change_row
            likelihood_ratio = max(self.change_confidence.compute_likelihood_ratio(elapsed_rows), MIN_LIKELIHOOD_RATIO)
            self.detector.hazard = min(likelihood_ratio / self.change_confidence.median_interval, MAX_HAZARD)
        return super().detect_drift(new_rows, errors)

    def on_concept_change(self, warning_window: Rows, interval_rows: int) -> None:
        self.change_confidence.add_interval(interval_rows)
