"""SELeCT (Halstead et al., 2022)."""

from collections import deque

import numpy as np
from scipy.special import ndtr

from ocl_recur.concepts.store import Concept
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.backlog import DelayBuffer
from ocl_recur.methods.parts.chain import Chain
from ocl_recur.methods.parts.detectors import Seed, compute_adwin_bound
from ocl_recur.methods.parts.fingerprints import FINGERPRINT_LAG_ROWS, Fingerprint, Fingerprinter
from ocl_recur.methods.parts.pool import PoolMethod
from ocl_recur.methods.parts.reactive import MAX_LAG_FRACTION
from ocl_recur.rows import Rows

# The authors' settings.
MIN_PRIOR = 0.7
MULTIHOP_PENALTY = 0.75
MIN_LIKELIHOOD = 0.005
LOW_LIKELIHOOD_THRESHOLD = 0.2  # a state with a lower likelihood does not fit the window
ESTIMATOR_DELTA, TRANSITION_DELTA = 0.5, 0.75
MERGE_CORRELATION_THRESHOLD = 0.9

Z_SCORE_MARGIN = 1.0  # the z-score of the distance up to which a state has likelihood 1
MIN_LOW_LIKELIHOOD_ROWS = 48  # rows of low likelihood needed before a new state is created
CORRELATION_WINDOW_BLOCKS = 128  # blocks over which the correlation of two states' likelihoods is computed


class StateProfile(Fingerprint, tag="select-profile"):
    """A state's fingerprint, with adaptive windows over its posterior and its likelihood."""

    def __init__(self) -> None:
        super().__init__()
        self.posterior_window, self.likelihood_window = Seed(ESTIMATOR_DELTA), Seed(ESTIMATOR_DELTA)
        self.likelihood_history: deque[float] = deque(maxlen=CORRELATION_WINDOW_BLOCKS)


class SELeCT(PoolMethod[StateProfile], tag="select"):
    """Tracks a posterior for every stored state, and switches when one is significantly above the active state's.

    The likelihood comes from the distance between the last `window` rows and a state's fingerprint, as in FiCSUM. The
    prior comes from the observed transitions, one and two hops ahead. Each posterior is averaged over an adaptive
    window, and two are compared by ADWIN's bound. A new state is created when the active likelihood is low and no other
    state is better. If it is left before it has a fingerprint, it is merged into its successor. States with correlated
    likelihoods are merged too.

    Checked against the authors' code (BenHals/SELeCT: `select_classifier.py`), whose thresholds it keeps. The
    fingerprints differ as in `FiCSUM`. Other differences:

    - There is no background state, and no second detector on the active likelihood, since the adaptive window's cut has
      the same effect. A new state trains on the rows since the change instead.
    - The likelihood is one-sided, and starts to fall one standard deviation above the mean distance.
    - The window has 80 rows instead of 100.
    - The authors' code gives every row a weight of 6, which makes a tree split sooner. Here the weight is 1.

    Parameters
    ----------
    window
        The number of recent rows from which the meta-features are computed.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    regresses = True

    def __init__(self, setup: Setup, window: int = 80, scout: bool = True) -> None:
        super().__init__(setup, scout)
        self.fingerprinter = Fingerprinter(window)
        self.delay_buffer = DelayBuffer()
        self.markov_chain = Chain()
        self.last_confirmed_id = self.active_concept.id
        """The last active state that had a fingerprint. Transitions are counted only between such states."""

    def create_profile(self) -> StateProfile:
        return StateProfile()

    def compute_priors(self) -> dict[int, float]:
        """Map each state id to a prior in [`MIN_PRIOR`, 1], from its one-hop and two-hop transition probabilities."""
        max_probabilities = {self.active_concept.id: 1.0}
        hop_probabilities = {self.last_confirmed_id: 1.0}
        for _ in range(2):
            previous_hop, hop_probabilities = hop_probabilities, {}
            for source, source_probability in previous_hop.items():
                for target, probability in self.markov_chain.compute_transition_probabilities(source).items():
                    path_probability = MULTIHOP_PENALTY * source_probability * probability
                    hop_probabilities[target] = hop_probabilities.get(target, 0) + path_probability
            max_probabilities = {
                key: max(max_probabilities.get(key, 0), hop_probabilities.get(key, 0))
                for key in (*max_probabilities, *hop_probabilities)
            }
        return {concept.id: MIN_PRIOR + (1 - MIN_PRIOR) * max_probabilities.get(concept.id, 0) for concept in self.pool}

    def update(self, block: Rows, errors: np.ndarray) -> None:
        if not len(new_rows := block[block.labelled]):
            return
        self.delay_buffer.append(new_rows)
        self.fingerprinter.update_window(new_rows)
        if self.active_concept.model.row_count:
            self.update_posteriors(len(new_rows))
            self.select_state()
            self.record_transition()
            self.fingerprinter.commit_pending_vectors(self)
            self.merge_correlated_states()
        model = self.active_concept.model
        lag_rows = min(FINGERPRINT_LAG_ROWS, int(MAX_LAG_FRACTION * model.row_count))
        model.partial_fit(self.delay_buffer.pop_pending_rows(lag_rows), self)

    def update_posteriors(self, row_count: int) -> None:
        """Append each state's likelihood and unnormalized posterior to its windows, once for each of the new rows."""
        priors = self.compute_priors()
        z_scores = self.fingerprinter.compute_z_scores(self, self.pool)
        likelihoods = (2 * ndtr(Z_SCORE_MARGIN - z_scores)).clip(MIN_LIKELIHOOD, 1)
        for concept, likelihood in zip(self.pool, likelihoods.tolist(), strict=True):
            if (profile := concept.profile).distance_statistics:
                profile.likelihood_history.append(likelihood)
                profile.posterior_window.update(np.full(row_count, likelihood * priors[concept.id]))
                if concept is self.active_concept:
                    profile.likelihood_window.update(np.full(row_count, likelihood))

    def select_state(self) -> None:
        """Switch to a state with a significantly higher posterior, or to a new one if the active likelihood is low."""
        previous_concept, profile = self.active_concept, self.active_concept.profile
        has_fingerprint = profile.distance_statistics is not None
        window_size, visit_row_count = self.fingerprinter.window_size, self.fingerprinter.visit_row_count
        size, posterior, variance = (
            profile.posterior_window.compute_window_statistics()
            if has_fingerprint
            else (window_size, LOW_LIKELIHOOD_THRESHOLD, 0.0)
        )
        better_posteriors = {}
        for concept in self.get_inactive_concepts():
            other_size, other_posterior, _ = concept.profile.posterior_window.compute_window_statistics()
            if (
                size
                and other_size
                and other_posterior - posterior > compute_adwin_bound(size, other_size, variance, TRANSITION_DELTA)
            ):
                better_posteriors[concept] = other_posterior
        likelihood_row_count, likelihood, _ = profile.likelihood_window.compute_window_statistics()
        is_likelihood_low = likelihood_row_count >= MIN_LOW_LIKELIHOOD_ROWS and likelihood < LOW_LIKELIHOOD_THRESHOLD
        # A change is detected when it covers about half the window. A state that is left before it has a fingerprint
        # is assumed to have been wrong since its creation.
        lookback_rows = window_size // 2 if has_fingerprint else window_size
        warning_window = self.delay_buffer.get_recent_rows(min(lookback_rows, visit_row_count))
        if better_posteriors:
            best_concept = max(better_posteriors, key=better_posteriors.__getitem__)
            best_posterior = better_posteriors[best_concept]
            self.return_to(best_concept, warning_window.row[0], posterior=best_posterior, active_posterior=posterior)
            if not has_fingerprint:
                self.merge(previous_concept, best_concept)
        elif is_likelihood_low and visit_row_count >= window_size:
            self.open_concept(warning_window.row[0], likelihood=likelihood)
        if self.active_concept is not previous_concept:
            if previous_concept in self.pool:
                previous_concept.model.partial_fit(self.delay_buffer.pop_pending_rows(len(warning_window)), self)
            self.delay_buffer.requeue_recent_rows(len(warning_window))
            self.fingerprinter.start_visit(len(warning_window) // 2 if has_fingerprint else len(warning_window))
            self.active_concept.profile.likelihood_window.reset()

    def record_transition(self) -> None:
        """Count the transition to the active state, once that state has a fingerprint."""
        if self.active_concept.profile.distance_statistics and self.active_concept.id != self.last_confirmed_id:
            if any(concept.id == self.last_confirmed_id for concept in self.pool):
                self.markov_chain.add_transition(self.last_confirmed_id, self.active_concept.id)
            self.last_confirmed_id = self.active_concept.id

    def merge_correlated_states(self) -> None:
        """Merge the two states whose likelihoods are most correlated, if that exceeds `MERGE_CORRELATION_THRESHOLD`."""
        concepts = [
            concept for concept in self.pool if len(concept.profile.likelihood_history) == CORRELATION_WINDOW_BLOCKS
        ]
        if len(concepts) < 2:
            return
        histories = np.array([concept.profile.likelihood_history for concept in concepts])
        histories -= histories.mean(axis=1, keepdims=True)
        scatter = histories @ histories.T
        # The floor keeps two states whose likelihoods are always near 0 from appearing correlated.
        norms = np.sqrt(np.maximum(scatter.diagonal(), CORRELATION_WINDOW_BLOCKS * LOW_LIKELIHOOD_THRESHOLD**2))
        correlations = np.triu(scatter / np.outer(norms, norms), 1)
        if correlations.max() > MERGE_CORRELATION_THRESHOLD:
            pair = [concepts[k] for k in np.unravel_index(correlations.argmax(), correlations.shape)]
            less_trained, more_trained = sorted(pair, key=lambda concept: concept.model.row_count)
            self.merge(less_trained, more_trained, correlation=correlations.max())

    def on_concept_removed(self, concept: Concept, merge_target: Concept | None) -> None:
        self.markov_chain.remove_state(concept.id, merge_target.id if merge_target else None)
        if merge_target and self.last_confirmed_id == concept.id:
            self.last_confirmed_id = merge_target.id
