"""ECPF, the enhanced concept profiling framework (Anderson, Koh, Dobbie and Bifet, 2019)."""

import numpy as np

from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.detectors import Alarm
from ocl_recur.methods.parts.equivalence import ProfilingPool
from ocl_recur.methods.parts.model import Model
from ocl_recur.rows import Rows

MIN_VALIDATION_ROWS = 64  # rows needed to decide that the leader is not equivalent to the stored model


class ECPF(ProfilingPool, tag="ecpf"):
    """After a drift, trains a copy of the best stored model and a new model in parallel. The more accurate predicts.

    Both train on every row, and the stored model stays unchanged. The more accurate of the two, the leader, is kept at
    the next drift. Equivalent models merge into the more accurate one, and rarely reused ones are evicted by fading.

    Checked against the authors' code (rand079/CPF: `ECPF.java`, `AbstractCPF.java`). Differences:

    - The original gives the copy a new id at every drift, and merges later. Here the leader keeps the stored concept's
      id while the two are equivalent, and replaces its model at the next drift. A recurrence is therefore reported when
      it happens.
    - `similarity` is 0.8 instead of 0.95, and fading is enabled. The leader changes between blocks instead of rows.
    - Two models agree when they predict the same class, not whenever both are wrong.
    - The warning window is extended to `zone` rows, and the default detector is Page-Hinkley.
    - The rows of a false warning are trained on instead of dropped, and the copy also trains on the warning window.

    Parameters
    ----------
    detector
        The drift detector: `"page-hinkley"`, `"ddm"`, `"seed"`, or a River drift detector.
    zone
        The size of the warning window: the number of rows collected after a change before a concept is chosen.
    similarity
        The fraction of rows on which two models must agree to be equivalent.
    fade
        The fade points that the chosen concept gains at a drift. Every other concept loses 1, and is evicted at 0.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    regresses = True

    def __init__(
        self,
        setup: Setup,
        detector: object = "page-hinkley",
        zone: int = 32,
        similarity: float = 0.8,
        fade: int = 15,
        scout: bool = True,
    ) -> None:
        super().__init__(setup, detector, zone, similarity, fade, scout)
        self.challenger: Model | None = None
        self.leader_advantage = 0.0
        """The challenger's errors minus the active model's, summed since the last drift."""
        self.stored_model: Model | None = None
        """The active concept's model from before the drift. None once the leader has become a concept of its own."""
        self.drift_start_row = self.compared_row_count = 0
        self.agreed_row_count = 0.0

    def choose(self, zone: Rows) -> None:
        """Activate the most accurate concept on `zone`, with a copy of its model and an untrained challenger."""
        accuracies = dict(zip(self.pool, self.evaluate_concepts(zone), strict=True))
        self.merge_equivalent_concepts(keep_best_model=True)
        best_concept = max(self.pool, key=accuracies.__getitem__)
        self.return_to(best_concept, zone.row[0], accuracy=accuracies[best_concept])
        self.fade_inactive_concepts()
        self.stored_model, best_concept.model = best_concept.model, best_concept.model.copy(self)
        self.challenger = self.create_model()
        self.drift_start_row = int(zone.row[0])
        self.leader_advantage = self.agreed_row_count = self.compared_row_count = 0

    def train_active_concept(self, rows: Rows) -> None:
        super().train_active_concept(rows)
        if self.challenger:
            self.challenger.partial_fit(rows, self)

    def detect_drift(self, new_rows: Rows, errors: np.ndarray) -> Alarm:
        """Run the detector and update the leader, which becomes a new concept if it differs from the stored model."""
        alarm = super().detect_drift(new_rows, errors)
        if not self.challenger:
            return alarm
        concept = self.active_concept
        models = [concept.model, self.challenger, *([self.stored_model] if self.stored_model else [])]
        predictions = self.probabilities(models, new_rows.X)
        error_sums = self.error_metric.compute_errors(predictions[:, :2], new_rows.y).sum(axis=0)
        leader_errors, challenger_errors = error_sums.tolist()
        self.leader_advantage += challenger_errors - leader_errors
        if self.leader_advantage < 0:
            concept.model, self.challenger = self.challenger, concept.model
            self.leader_advantage = -self.leader_advantage
        if self.stored_model:
            disagreement = float(self.error_metric.compute_disagreement(predictions)[0, 2])
            self.agreed_row_count += len(new_rows) * (1 - disagreement)
            self.compared_row_count += len(new_rows)
            agreement = self.agreed_row_count / self.compared_row_count
            if self.compared_row_count >= MIN_VALIDATION_ROWS and agreement < self.similarity_threshold:
                leader, concept.model, self.stored_model = concept.model, self.stored_model, None
                self.fade_points[concept.id] -= self.fade_points_per_reuse + 1  # count the drift as one without reuse
                self.open_concept(self.drift_start_row, leader, agreement=agreement)
        return alarm
