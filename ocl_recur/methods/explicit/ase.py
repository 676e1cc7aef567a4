"""ASE, the automatically sized ensemble (Duda, Jaworski and Rutkowski, 2017)."""

import numpy as np
from scipy.special import ndtri

from ocl_recur.core.validation import check_boolean, check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.ensemble import WeightedEnsemble, compute_relative_weights, vote
from ocl_recur.methods.parts.naive_bayes import NaiveBayes
from ocl_recur.methods.parts.space import Space
from ocl_recur.rows import Rows

CANDIDATE_WARMUP_FRACTION = 1 / 3  # the initial part of a batch on which the candidate's errors are ignored
MIN_REMOVAL_TEST_WEIGHT = 0.1  # a member with a lower relative weight belongs to another concept, so is not tested
DISJOINT_CLASS_DIVERGENCE = 1e6  # replaces the infinite divergence of two batches with no class in common


class ASE(WeightedEnsemble, tag="ase"):
    """An ensemble of variable size, which admits a batch's model only if it significantly lowers the test error.

    Each member stores the class-conditional Gaussians of its batch. Its voting weight is exp(−KL / `temperature`),
    where KL is their divergence from those of the latest batch. A member is removed if leaving it out significantly
    lowers the error on a batch where it has a high weight, or if it is the oldest and there are more than `members`.

    Based on the survey's description, which gives the significance test and the divergence. All details are our own:
    both tests are paired, at level `risk`, and the candidate is evaluated prequentially on the last two thirds of its
    batch.

    Parameters
    ----------
    batch
        The number of rows in a batch.
    members
        The maximum number of ensemble members.
    risk
        The significance level of the admission and removal tests.
    temperature
        The divergence that reduces a member's weight by a factor of e.
    sized
        Whether the admission and removal tests are used. If False, every model is admitted.
    online
        Whether each batch's model is warm-started from the best model so far, and votes during its training.
    """

    regresses = True

    def __init__(
        self,
        setup: Setup,
        batch: int = 128,
        members: int = 64,
        risk: float = 0.05,
        temperature: float = 0.5,
        sized: bool = True,
        online: bool = True,
    ) -> None:
        super().__init__(setup, batch, members, online)
        self.significance_level = check_positive("risk", risk, exclusive_max=1)
        self.temperature = check_positive("temperature", temperature)
        self.uses_automatic_sizing = check_boolean("sized", sized)
        self.feature_space = Space()
        self.member_densities: list[NaiveBayes] = []
        self.voting_weights = np.empty(0)
        """Each member's weight on the latest batch, relative to the largest."""

    def get_voting_weights(self) -> np.ndarray:
        return self.voting_weights

    def observe_and_select_rows(self, block: Rows) -> Rows:
        self.feature_space.update(block.X)
        return super().observe_and_select_rows(block)

    def on_batch_end(self, rows: Rows) -> None:
        batch_density = NaiveBayes()
        batch_density.update(self.feature_space(rows.X), self.error_metric.discretize_targets(rows.y))
        is_admitted = True
        if self.members and self.uses_automatic_sizing:
            self.update_voting_weights(batch_density)
            voter_indices = np.flatnonzero(self.voting_weights)
            weights = self.voting_weights[voter_indices]
            predictions = self.learner.predict([self.members[k] for k in voter_indices], rows.X)
            ensemble_errors = self.error_metric.compute_errors(vote(predictions, weights)[:, None], rows.y).astype(
                float
            )
            warmup_rows = int(CANDIDATE_WARMUP_FRACTION * len(rows))
            candidate_errors = np.concatenate(self.candidate_errors)[warmup_rows:, None]
            gains = ensemble_errors[-len(candidate_errors) :] - candidate_errors
            is_admitted = bool(self.is_significant_gain(gains)[0])
            if len(voter_indices) > 1:
                # Row k holds the weights of the ensemble without voter k.
                leave_one_out_weights = weights * (1 - np.eye(len(voter_indices)))
                votes = leave_one_out_weights @ predictions / leave_one_out_weights.sum(axis=1, keepdims=True)
                removal_gains = ensemble_errors - self.error_metric.compute_errors(votes, rows.y)
                is_harmful = self.is_significant_gain(removal_gains) & (weights >= MIN_REMOVAL_TEST_WEIGHT)
                if is_harmful.any():
                    self.remove_member(voter_indices[is_harmful.argmax()], rows)
        if is_admitted:
            self.members.append(self.candidate_model.state)
            self.member_densities.append(batch_density)
        if len(self.members) > self.max_members:
            self.remove_member(0, rows)
        self.update_voting_weights(batch_density)

    def is_significant_gain(self, error_differences: np.ndarray) -> np.ndarray:
        """Return, for each column of `error_differences`, whether a one-sided z-test finds its mean above 0."""
        critical_z = -ndtri(self.significance_level)
        thresholds = critical_z * error_differences.std(axis=0) / np.sqrt(len(error_differences))
        return error_differences.mean(axis=0) > thresholds

    def update_voting_weights(self, batch_density: NaiveBayes) -> None:
        """Set each member's weight from the KL divergence between `batch_density` and the member's own density."""
        divergences = np.nan_to_num(
            [batch_density.compute_kl_divergence(density) for density in self.member_densities],
            posinf=DISJOINT_CLASS_DIVERGENCE,
        )
        self.voting_weights = compute_relative_weights(-divergences / self.temperature)

    def remove_member(self, member_index: int, rows: Rows) -> None:
        self.evict_member(member_index, rows)
        del self.member_densities[member_index]
