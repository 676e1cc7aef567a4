"""ProSeed (Chen, Koh and Riddle, 2016), on a `PlainPool`."""

import numpy as np

from ocl_recur.core.validation import check_positive
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE, Setup
from ocl_recur.methods.parts.detectors import Alarm, Seed
from ocl_recur.methods.parts.schedules import VolatilityNetwork
from ocl_recur.methods.parts.steering import SteeredPool
from ocl_recur.rows import Rows

CHANGE_POINT_MARGIN_ROWS = 3 * DEFAULT_BLOCK_SIZE  # block boundaries this close to a predicted change are kept
RETAINED_BOUNDARY_COUNT = 2  # the newest boundaries are always kept, so that a large change is detected at any time


class ProSeed(SteeredPool, tag="proseed"):
    """Predicts the next change from volatility patterns, and restricts SEED's cut points to the predicted positions.

    SEED tests for a change at every block boundary. ProSeed compresses the blocks before the last predicted change,
    except near a predicted change. Testing fewer cut points gives fewer false alarms.

    Checked against the paper's abstract, and a public copy of the authors' Java classes `SeedDetector`,
    `DriftPrediction`, `RelativeVolatilityDetector` and part of `SeedWindow`. Differences:

    - The original finds a pattern when the variance of 32 intervals changes, so it predicts nothing for about 64
      changes. Here each interval joins a pattern with a similar mean, and there are no gradual transitions.
    - Blocks have 16 rows instead of 32, and only an increase in the error is a drift.
    - The pool is our own, since ProSeed has no classifier.

    Parameters
    ----------
    risk
        The confidence parameter δ of the SEED detector, which bounds its false alarm probability.
    steer
        Whether drift predictions adjust the detector.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    detector: Seed

    def __init__(self, setup: Setup, risk: float = 0.05, steer: bool = True, scout: bool = True) -> None:
        super().__init__(
            setup, Seed(check_positive("risk", risk, exclusive_max=1)), steer, scout, lag=2 * DEFAULT_BLOCK_SIZE
        )
        self.volatility_network = VolatilityNetwork()
        self.rows_since_change = 0
        """The number of labelled rows since the last change."""

    def observe_and_select_rows(self, block: Rows) -> Rows:
        self.rows_since_change += len(new_rows := super().observe_and_select_rows(block))
        return new_rows

    def detect_drift(self, new_rows: Rows, errors: np.ndarray) -> Alarm:
        """Run SEED, then remove the block boundaries at which no change is predicted."""
        alarm = super().detect_drift(new_rows, errors)
        if self.uses_drift_forecast and (intervals := self.volatility_network.predict_intervals()):
            counts = self.detector.prefix_sums[:, 0]
            positions = (self.rows_since_change - counts[-1] + counts)[1:-1]  # in rows since the last change
            is_near_prediction = (np.abs(positions[:, None] - intervals) <= CHANGE_POINT_MARGIN_ROWS).any(axis=1)
            boundary_mask = (positions >= max(intervals)) | is_near_prediction
            boundary_mask[-RETAINED_BOUNDARY_COUNT:] = True
            self.detector.compress_blocks(boundary_mask)
        return alarm

    def on_concept_change(self, warning_window: Rows, interval_rows: int) -> None:
        self.volatility_network.add_interval(self.rows_since_change - len(warning_window))
        self.rows_since_change = len(warning_window)
