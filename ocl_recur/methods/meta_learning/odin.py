"""ODIN, online domain-incremental networks (Gunasekara, Gomes, Bifet and Pfahringer, 2022)."""

import numpy as np

from ocl_recur.core.validation import check_boolean
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE, Setup
from ocl_recur.methods.parts.detectors import Alarm, create_detector
from ocl_recur.methods.parts.ensemble import compute_relative_weights, vote
from ocl_recur.methods.parts.naive_bayes import NaiveBayes
from ocl_recur.methods.parts.reactive import Reactive
from ocl_recur.methods.parts.space import Space
from ocl_recur.rows import Rows

EARLIER_TASK_PRIOR = 0.01  # the prior probability that the stream's next row belongs to an earlier task


class ODIN(Reactive[NaiveBayes], tag="odin"):
    """Freezes the network at each drift and starts a new one. A task predictor routes each row among the networks.

    A recurring task is treated as a new one, and concepts that differ only in their labels cannot be distinguished. The
    task prior strongly favours the current task; with `concept="any"`, it is uniform.

    Checked against the authors' code (nuwangunasekara/avalanche: `MultiMLP.py`). Differences:

    - One network trains at a time, instead of 6 to 30 with different learning rates. It skips no step, and replays its
      own task's rows.
    - The detector monitors the errors instead of the loss, and is Page-Hinkley by default.
    - The task predictor is naive Bayes with weighted votes, on the shared `Space` instead of a fixed network's
      features. It has a Gaussian for each class of a task.

    Parameters
    ----------
    detector
        The drift detector: `"page-hinkley"`, `"ddm"`, `"seed"`, or a River drift detector.
    route
        Whether each row is routed among the frozen networks. If False, the current network predicts every row.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    regresses = True

    def __init__(self, setup: Setup, detector: object = "page-hinkley", route: bool = True, scout: bool = True) -> None:
        super().__init__(setup, create_detector(detector), DEFAULT_BLOCK_SIZE, scout=scout)
        self.uses_routing = check_boolean("route", route)
        self.feature_space = Space()

    def create_profile(self) -> NaiveBayes:
        return NaiveBayes()

    def observe_and_select_rows(self, block: Rows) -> Rows:
        self.feature_space.update(block.X)
        return super().observe_and_select_rows(block)

    def detect_drift(self, new_rows: Rows, errors: np.ndarray) -> Alarm:
        if len(self.pool) > 1:  # monitor the current network's own errors, not those of the routed prediction
            predictions = self.probabilities([self.active_concept.model], new_rows.X)
            errors = self.error_metric.compute_errors(predictions, new_rows.y)[:, 0]
        return super().detect_drift(new_rows, errors)

    def choose(self, zone: Rows) -> None:
        self.open_concept(zone.row[0])

    def train_active_concept(self, rows: Rows) -> None:
        super().train_active_concept(rows)
        self.active_concept.profile.update(self.feature_space(rows.X), self.error_metric.discretize_targets(rows.y))

    def predict_with_routing(self, X: np.ndarray, earlier_task_prior: float) -> np.ndarray:
        """Weight the networks' predictions by each row's task posterior.

        `earlier_task_prior` is the total prior probability of the frozen tasks, which is divided equally among them.
        """
        if not self.uses_routing or len(self.pool) < 2:
            return super().predict_known(X)
        priors = np.r_[np.full(len(self.pool) - 1, earlier_task_prior / (len(self.pool) - 1)), 1 - earlier_task_prior]
        points = self.feature_space(X)
        log_densities = np.column_stack([task.profile.compute_log_density(points) for task in self.pool])
        weights = compute_relative_weights(log_densities + np.log(priors))
        voter_indices = np.flatnonzero(weights.any(axis=0))
        return vote(self.probabilities([self.pool[k].model for k in voter_indices], X), weights[:, voter_indices])

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        return self.predict_with_routing(X, EARLIER_TASK_PRIOR)

    def predict_any_concept(self, X: np.ndarray, sparse: np.ndarray | None = None) -> np.ndarray:
        if len(self.pool) < 2 or not len(X):
            return self.predict(X)
        return self.predict_with_routing(self.match_feature_count(X), 1 - 1 / len(self.pool))
