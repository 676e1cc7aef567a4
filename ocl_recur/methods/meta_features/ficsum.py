"""FiCSUM, fingerprinting with combined supervised and unsupervised meta-information (Halstead et al., 2023)."""

import numpy as np

from ocl_recur.concepts.store import Concept
from ocl_recur.core.validation import check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.detectors import Alarm, Seed
from ocl_recur.methods.parts.fingerprints import FINGERPRINT_LAG_ROWS, Fingerprint, Fingerprinter
from ocl_recur.methods.parts.reactive import Reactive
from ocl_recur.rows import Rows


class FiCSUM(Reactive[Fingerprint], tag="ficsum"):
    """Represents a concept by a fingerprint of weighted meta-features of its inputs, labels, predictions and errors.

    An adaptive window detects when the last `window` rows move away from the active fingerprint. The nearest stored
    concept becomes active if the z-score of its distance is at most `deviations`; otherwise a new concept does. The
    window still holds rows of the previous concept at that point, so the selection is repeated one window later.

    Checked against the authors' code (BenHals/SELeCT: `FiCSUM.py`, `online_feature_selection.py`). Differences:

    - The meta-features omit intrinsic mode functions, mutual information, partial autocorrelation and SHAP values, and
      are computed once per block. SEED replaces ADWIN.
    - The original resets a fingerprint's model-dependent features when its tree splits. A network changes continuously,
      so here a fingerprint covers only recent windows, and a decrease in error adds no distance.
    - Meta-features are weighted by Fisher's score by default, since the histograms of `mutual-information` need longer
      visits. One score covers the windows of both active and stored models, where the original takes the larger of two.
      Distances are modelled as log-normal.
    - A concept matches within 3.5 standard deviations instead of 3.

    Parameters
    ----------
    window
        The number of recent rows from which the meta-features are computed.
    deviations
        The maximum z-score of the distance at which a stored concept matches.
    risk
        The confidence parameter δ of the SEED detector, which bounds its false alarm probability.
    selection
        The score that weights the meta-features: `"fisher"`, `"mutual-information"` or `"none"`.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    regresses = True

    def __init__(
        self,
        setup: Setup,
        window: int = 80,
        deviations: float = 3.5,
        risk: float = 0.05,
        selection: str = "fisher",
        scout: bool = True,
    ) -> None:
        detector = Seed(check_positive("risk", risk, exclusive_max=1))
        super().__init__(setup, detector, zone=2, lag=FINGERPRINT_LAG_ROWS, scout=scout)
        self.fingerprinter = Fingerprinter(window, selection)
        self.max_z_score = check_positive("deviations", deviations)
        self.needs_confirmation = False
        """Whether the last concept selection has yet to be repeated by `recheck_active_concept`."""
        self.has_pending_alarm = False
        """Whether the detector signalled a drift while the active concept was still within `max_z_score`."""

    def create_profile(self) -> Fingerprint:
        return Fingerprint()

    def detect_drift(self, new_rows: Rows, errors: np.ndarray) -> Alarm:
        """Signal a drift once the detector has fired and the window's z-score exceeds `max_z_score`."""
        self.fingerprinter.update_window(new_rows)
        if not self.active_concept.model.row_count:
            return Alarm(False, 0)
        z_score = self.fingerprinter.compute_z_scores(self, [self.active_concept])[0]
        if self.needs_confirmation:
            if self.fingerprinter.visit_row_count >= self.fingerprinter.window_size:
                self.recheck_active_concept()
            return Alarm(False, 0)
        if not np.isnan(z_score):
            # The z-score is repeated for each row, and scaled to [0, 1], which the detector's bound assumes.
            alarm = self.detector.update(np.full(len(new_rows), np.clip(z_score / (2 * self.max_z_score), 0, 1)))
            if z_score > self.max_z_score and (alarm.drift or self.has_pending_alarm):
                return Alarm(True, max(alarm.suspects, self.fingerprinter.window_size // 2))
            self.has_pending_alarm = (alarm.drift or self.has_pending_alarm) and z_score > 0
        self.fingerprinter.commit_pending_vectors(self)
        return Alarm(False, 0)

    def find_matching_concept(self, concepts: list[Concept[Fingerprint]]) -> tuple[Concept[Fingerprint] | None, float]:
        """Return the concept nearest to the window, or None if it exceeds `max_z_score`, and its z-score."""
        if not (ready_concepts := [concept for concept in concepts if concept.profile.distance_statistics]):
            return None, 2 * self.max_z_score
        z_scores = self.fingerprinter.compute_z_scores(self, ready_concepts)
        return ready_concepts[z_scores.argmin()] if z_scores.min() <= self.max_z_score else None, z_scores.min()

    def choose(self, zone: Rows) -> None:
        best_concept, z_score = self.find_matching_concept(self.get_inactive_concepts())
        if best_concept:
            self.return_to(best_concept, zone.row[0], deviation=z_score)
        else:
            self.open_concept(zone.row[0], deviation=z_score)
        self.fingerprinter.start_visit(len(zone) // 2)  # the first half may belong to the previous concept
        self.needs_confirmation, self.has_pending_alarm = True, False

    def recheck_active_concept(self) -> None:
        """Repeat the concept selection on a window that lies entirely after the change, and switch if it differs."""
        previous_concept = self.active_concept
        best_concept, z_score = self.find_matching_concept(self.pool)
        self.detector.update(np.zeros(self.fingerprinter.window_size))  # a baseline for the following windows
        self.needs_confirmation = False
        visit_rows = self.delay_buffer.get_recent_rows(self.fingerprinter.visit_row_count)
        has_fingerprint = previous_concept.profile.distance_statistics is not None
        if best_concept is previous_concept or (best_concept is None and not has_fingerprint):
            return
        if best_concept is None:
            self.open_concept(visit_rows.row[0], deviation=z_score)
        else:
            self.return_to(best_concept, visit_rows.row[0], deviation=z_score)
            if not has_fingerprint:
                self.merge(previous_concept, best_concept, deviation=z_score)
        self.fingerprinter.start_visit(len(visit_rows))
        self.delay_buffer.requeue_recent_rows(len(visit_rows))
