"""ProChange (Koh, Huang, Pearce and Dobbie, 2018), with a learner for each concept."""

import numpy as np

from ocl_recur.concepts.store import Concept
from ocl_recur.core.validation import check_boolean, check_integer
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE, Setup
from ocl_recur.methods.parts.association import AssociationRuleDetector, AssociationRules
from ocl_recur.methods.parts.backlog import MAX_LOOKBACK_ROWS
from ocl_recur.methods.parts.detectors import Alarm
from ocl_recur.methods.parts.schedules import VolatilityNetwork
from ocl_recur.methods.parts.unsupervised import InputPool
from ocl_recur.rows import Rows

DRIFT_Z_SCORE = 2.5  # the authors' threshold, from which the drift probability γ is subtracted


class ProChange(InputPool[AssociationRules], tag="prochange"):
    """An unsupervised method that detects drift from the match frequencies of a concept's association rules.

    The rules are mined from the concept's first rows. A virtual drift is a Hellinger distance of their frequencies that
    is more than 2.5 − γ standard deviations above its mean. γ lies in [0, 1], and peaks where the volatility patterns
    predict a change; with `steer=False` it is 0. A real drift is an increase in the fraction of rows that match no
    rule. Each change's event has the threshold that applied under the evidence key `threshold`.

    Checked against the authors' code (cpearce/prochange). Differences:

    - A row's items are its features' terciles, and a rule has two items. The window has 64 rows instead of 2,500, and
      is tested at every block. The test is one-sided.
    - The volatility patterns are those of `ProSeed`, with the three most probable successors instead of ten.
    - The pool is our own, since ProChange has no classifier. It selects the concept whose rules match the next window
      within `tolerance` standard deviations. That may be the active concept, which is penalized if its z-score was also
      high at the previous alarm. Rules are mined only for a new concept.

    Parameters
    ----------
    window
        The number of recent rows on which the rules are matched.
    tolerance
        The maximum z-score of the Hellinger distance at which a stored concept matches.
    steer
        Whether drift predictions adjust the detector.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    regresses = True
    detector: AssociationRuleDetector

    def __init__(
        self, setup: Setup, window: int = 64, tolerance: float = 5.0, steer: bool = True, scout: bool = True
    ) -> None:
        self.window_size = check_integer(
            "window", window, min_value=DEFAULT_BLOCK_SIZE, max_value=MAX_LOOKBACK_ROWS // 2
        )
        super().__init__(setup, AssociationRuleDetector(self.window_size), self.window_size, tolerance, scout)
        self.uses_drift_forecast = check_boolean("steer", steer)
        self.volatility_network = VolatilityNetwork()
        self.active_concept_penalty = 0.0
        """The active concept's z-score at the last alarm, if it stayed active despite exceeding `DRIFT_Z_SCORE`. Else
        0.
        """

    def create_profile(self) -> AssociationRules:
        return AssociationRules(self.window_size)

    def is_profile_ready(self, concept: Concept[AssociationRules]) -> bool:
        return concept.profile.is_ready

    def compute_dissimilarity(
        self, concept: Concept[AssociationRules], points: np.ndarray, y: np.ndarray | None
    ) -> float:
        penalty = self.active_concept_penalty if concept is self.active_concept else 0
        return concept.profile.compute_z_score(points) + penalty

    def estimate_drift_probability(self) -> float:
        """Return γ: the larger Gaussian density of the two nearest predicted changes, over the larger peak density.

        It is 1 while no change is predicted.
        """
        elapsed_rows = self.last_row_index - self.store.visit_start_row
        intervals = self.volatility_network.predict_intervals()
        if not intervals:
            return 1.0
        nearest_intervals = np.array(sorted(intervals, key=lambda interval: abs(interval - elapsed_rows))[:2])
        stds = nearest_intervals / 2
        densities = np.exp(-(((elapsed_rows - nearest_intervals) / stds) ** 2) / 2) / stds
        return float(densities.max() * stds.min())

    def detect_drift(self, new_rows: Rows, errors: np.ndarray) -> Alarm:
        self.detector.rules = self.active_concept.profile
        self.detector.threshold = DRIFT_Z_SCORE - self.uses_drift_forecast * self.estimate_drift_probability()
        return self.detector.update(self.feature_space(new_rows.X))

    def choose(self, zone: Rows) -> None:
        previous_concept, previous_start_row = self.active_concept, self.store.visit_start_row
        super().choose(zone)
        if self.active_concept is previous_concept:
            z_score = previous_concept.profile.compute_z_score(self.feature_space(zone.X))
            self.active_concept_penalty = z_score if z_score > DRIFT_Z_SCORE else 0.0
        else:
            self.active_concept_penalty = 0.0
            self.add_event_evidence(threshold=self.detector.threshold)
            self.volatility_network.add_interval(int(zone.row[0]) - previous_start_row)
