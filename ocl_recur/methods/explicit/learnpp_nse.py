"""Learn++.NSE (Elwell and Polikar, 2011)."""

import numpy as np
from scipy.special import log_expit

from ocl_recur.core.validation import check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.ensemble import WeightedEnsemble, vote
from ocl_recur.rows import Rows


class LearnppNSE(WeightedEnsemble, tag="learnpp-nse"):
    """Trains a model on each batch, and weights the votes by recent errors, so a recurring concept reuses its models.

    Rows that the ensemble misclassified get a higher instance weight. A member's weighted error ε, at most ½, gives β =
    ε / (1 − ε). Its voting weight is log(1 / β̄), where β̄ averages its βs with the weights sigmoid(`slope` · (age −
    `crossing`)).

    Checked against MOA's `LearnNSE.java`. Differences:

    - The sigmoid's crossing point is later (MOA: 10). Beyond that point all batches have equal weight, so an old member
      would no longer respond when its concept recurs. The weights are normalized to sum to 1, which gives the last
      batch 39%.
    - With `online`, a new network is warm-started from the best one, and votes during its training (see
      `WeightedEnsemble`).
    - A correctly predicted row has weight E ** `focus`, where E is the ensemble's error rate. The original's `focus` of
      1 puts half the weight on the errors, so under label noise even a perfect member has ε = ½ and weight 0.
    - A batch has 128 rows instead of 250, and the oldest member is pruned. MOA keeps every member by default.
    - A new member with ε above ½ gets weight 0, and is not replaced. Until the first batch is full, its model predicts.

    Parameters
    ----------
    batch
        The number of rows in a batch.
    members
        The maximum number of ensemble members.
    slope
        The slope of the sigmoid over a member's age (a in the paper).
    crossing
        The age, in batches, at which the sigmoid is ½ (b in the paper).
    focus
        The exponent of the instance weights. Higher values put more weight on the ensemble's errors.
    online
        Whether each batch's model is warm-started from the best model so far, and votes during its training.
    """

    regresses = True

    def __init__(
        self,
        setup: Setup,
        batch: int = 128,
        members: int = 48,
        slope: float = 0.5,
        crossing: float = 48,
        focus: float = 0.5,
        online: bool = True,
    ) -> None:
        super().__init__(setup, batch, members, online)
        self.sigmoid_slope = check_positive("slope", slope)
        self.sigmoid_crossing_point = check_positive("crossing", crossing)
        self.sample_weight_exponent = check_positive("focus", focus)
        self.mean_betas = np.empty(0)
        """Each member's β̄."""
        self.log_weight_sums = np.empty(0)
        """The logarithm of the sum of each member's sigmoid weights."""

    def get_voting_weights(self) -> np.ndarray:
        weights = -np.log(self.mean_betas)
        return weights if weights.any() else np.ones(len(weights))

    def on_batch_end(self, rows: Rows) -> None:
        if len(self.members) == self.max_members:
            self.evict_member(0, rows)
            self.mean_betas, self.log_weight_sums = self.mean_betas[1:], self.log_weight_sums[1:]
        previous_size = len(self.members)
        self.members.append(self.candidate_model.state)
        predictions = self.learner.predict(self.members, rows.X)

        ensemble_errors = np.ones(len(rows))
        if previous_size:
            ensemble_prediction = vote(predictions[:, :previous_size], self.get_voting_weights())
            ensemble_errors = self.error_metric.compute_errors(ensemble_prediction[:, None], rows.y)[:, 0]
        min_error = 0.5 / len(rows)  # an error of 0 would give an infinite voting weight
        exponents = self.sample_weight_exponent * (1 - ensemble_errors)
        instance_weights = max(ensemble_errors.mean(), min_error) ** exponents
        member_errors = self.error_metric.compute_errors(predictions, rows.y)
        epsilons = (instance_weights @ member_errors / instance_weights.sum()).clip(min_error, 0.5)
        betas = epsilons / (1 - epsilons)

        ages = np.arange(previous_size, -1, -1)
        log_sigmoid_weights = log_expit(self.sigmoid_slope * (ages - self.sigmoid_crossing_point))
        self.log_weight_sums = np.logaddexp(np.r_[self.log_weight_sums, -np.inf], log_sigmoid_weights)
        step_sizes = np.exp(log_sigmoid_weights - self.log_weight_sums)
        previous_means = np.r_[self.mean_betas, 0]
        self.mean_betas = np.minimum(previous_means + step_sizes * (betas - previous_means), 1)
