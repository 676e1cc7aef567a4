"""A small hidden Markov model for short sequences."""

import numpy as np

from ocl_recur.state import Stateful

HIDDEN_STATE_COUNT = 3
BAUM_WELCH_ITERATIONS = 3  # enough, since the initial uniform segmentation is nearly right for a left-to-right model
MEAN_PRIOR_WEIGHT = 1.0  # pseudo-observations at the overall mean, which regularize a rarely occupied state


class HiddenMarkov(Stateful, tag="hidden-markov"):
    """A left-to-right HMM with unit-variance Gaussian emissions.

    The constructor fits it by Baum-Welch to `sequences`, of shape sequences × steps × features.

    >>> rising = np.linspace(0, 9, 6)[None, :, None]
    >>> model = HiddenMarkov(rising)
    >>> model.compute_log_likelihood(rising[0]) > model.compute_log_likelihood(rising[0, ::-1])
    True
    """

    def __init__(self, sequences: np.ndarray) -> None:
        step_count, overall_mean = sequences.shape[1], sequences.mean(axis=(0, 1))
        allowed_transitions = np.eye(HIDDEN_STATE_COUNT) + np.eye(HIDDEN_STATE_COUNT, k=1)
        initial_states = np.arange(step_count) * HIDDEN_STATE_COUNT // step_count
        state_posteriors = np.eye(HIDDEN_STATE_COUNT)[np.tile(initial_states, (len(sequences), 1))]
        transition_counts = np.zeros((HIDDEN_STATE_COUNT, HIDDEN_STATE_COUNT))
        for _ in range(BAUM_WELCH_ITERATIONS):
            # M-step
            weights = state_posteriors.reshape(-1, HIDDEN_STATE_COUNT).T
            sums = weights @ sequences.reshape(weights.shape[1], -1) + MEAN_PRIOR_WEIGHT * overall_mean
            self.emission_means = sums / (weights.sum(axis=1, keepdims=True) + MEAN_PRIOR_WEIGHT)
            smoothed_counts = transition_counts + allowed_transitions
            self.transition_matrix = smoothed_counts / smoothed_counts.sum(axis=1, keepdims=True)
            # E-step
            log_emissions, log_alpha = self._run_forward_algorithm(sequences)
            log_beta, transition_counts = np.zeros_like(log_alpha), np.zeros((HIDDEN_STATE_COUNT, HIDDEN_STATE_COUNT))
            log_likelihoods = np.logaddexp.reduce(log_alpha[:, -1], axis=-1)[:, None, None]
            for t in range(step_count - 2, -1, -1):
                log_continuations = self._compute_log_transitions() + (log_emissions + log_beta)[:, t + 1, None]
                log_beta[:, t] = np.logaddexp.reduce(log_continuations, axis=-1)
                transition_counts += np.exp(log_alpha[:, t, :, None] + log_continuations - log_likelihoods).sum(axis=0)
            state_posteriors = np.exp(log_alpha + log_beta - log_likelihoods)

    def compute_log_likelihood(self, sequence: np.ndarray) -> float:
        """Return the log-likelihood of `sequence` (steps × features), up to an additive constant."""
        return float(np.logaddexp.reduce(self._run_forward_algorithm(sequence[None])[1][0, -1]))

    def _compute_log_transitions(self) -> np.ndarray:
        return np.log(np.maximum(self.transition_matrix, np.finfo(float).tiny))

    def _run_forward_algorithm(self, sequences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log emission densities and the log forward variables α, each as sequences × steps × states."""
        log_emissions = -((sequences[:, :, None] - self.emission_means) ** 2).sum(axis=-1) / 2
        log_alpha, log_transitions = log_emissions - np.log(HIDDEN_STATE_COUNT), self._compute_log_transitions()
        for t in range(1, sequences.shape[1]):
            log_priors = np.logaddexp.reduce(log_alpha[:, t - 1, :, None] + log_transitions, axis=1)
            log_alpha[:, t] = log_emissions[:, t] + log_priors
        return log_emissions, log_alpha
