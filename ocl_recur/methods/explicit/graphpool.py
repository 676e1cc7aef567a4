"""GraphPool (Ahmadi and Kramer, 2018)."""

import numpy as np
from scipy.special import fdtrc

from ocl_recur.concepts.store import Concept
from ocl_recur.core.validation import check_boolean, check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.chain import Chain
from ocl_recur.methods.parts.ensemble import vote
from ocl_recur.methods.parts.moments import BatchPool, ClassMoments, merge_class_moments

COVARIANCE_RIDGE = 1e-3  # keeps a covariance invertible if a feature is constant in a class or duplicates another


class GraphPool(BatchPool, tag="graphpool"):
    """Represents concepts by class means and covariances, merges equal ones, and links them in a Markov chain.

    A batch matches a concept unless a likelihood-ratio test separates the two in some class. Concepts that match the
    same batch are merged. The successors of the active concept vote on the next batch, weighted by their transition
    probabilities.

    Checked against the authors' code (kramerlab/GraphPool: `Graph.java`, `nonIIDConceptualRepr.java`). Differences:

    - Of their two tests, only the test of equal means under a common covariance is used, with its exact F distribution.
      The other needs more rows of each class in a batch than there are features.
    - Concepts that match a batch merge only if they also match each other. Otherwise one mixed batch would merge two
      concepts permanently.
    - A merge keeps the model with the most training rows. The authors add up naive Bayes models.

    Parameters
    ----------
    batch
        The number of rows in a batch.
    significance
        The p-value at or below which a batch does not match a concept.
    voting
        Whether the active concept's successors vote. If False, the active concept predicts alone.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    regresses = True

    def __init__(
        self, setup: Setup, batch: int = 64, significance: float = 1e-4, voting: bool = True, scout: bool = True
    ) -> None:
        super().__init__(setup, batch, scout)
        self.significance_level = check_positive("significance", significance, exclusive_max=1)
        self.uses_voting = check_boolean("voting", voting)
        self.markov_chain = Chain()

    def assign_batch(self, batch_moments: ClassMoments, start_row: int) -> None:
        """Activate the matching concept with the most rows, or a new one, and merge the other matches into it."""
        previous_concept = self.active_concept
        p_values = {concept: self.compute_p_value(batch_moments, concept.profile) for concept in self.pool}
        matches = [concept for concept, p_value in p_values.items() if p_value > self.significance_level]
        if not matches:
            self.open_concept(start_row, p_value=max(p_values.values()))
        else:
            largest_match = max(matches, key=lambda concept: concept.model.row_count)
            self.return_to(largest_match, start_row, p_value=p_values[largest_match])
        if previous_concept in self.pool:
            self.markov_chain.add_transition(previous_concept.id, self.active_concept.id)
        for concept in matches:
            if concept is self.active_concept:
                continue
            p_value = self.compute_p_value(concept.profile, self.active_concept.profile)
            if p_value > self.significance_level:
                merge_class_moments(self.active_concept.profile, concept.profile)
                self.merge(concept, self.active_concept, p_value=p_value)

    def compute_p_value(self, first: ClassMoments, second: ClassMoments) -> float:
        """Return the smallest p-value of Hotelling's T² test over the shared classes that have enough rows.

        It is 0 if no class is shared, and 1 if no shared class has enough rows.
        """
        width = self.feature_space.used_dimension_count
        pairs = [(first[label], second[label]) for label in first if label in second]
        if not pairs:
            return 0.0
        if not width or not (pairs := [(a, b) for a, b in pairs if a.row_count + b.row_count > width + 1]):
            return 1.0
        sizes = np.array([(a.row_count, b.row_count) for a, b in pairs])
        differences = np.array([a.mean - b.mean for a, b in pairs])[:, :width, None]
        total_sizes = sizes.sum(axis=1)
        scatter = np.array([a.scatter + b.scatter for a, b in pairs])[:, :width, :width]
        scatter += COVARIANCE_RIDGE * total_sizes[:, None, None] * np.eye(width)
        quadratic_forms = (differences * np.linalg.solve(scatter, differences)).sum(axis=(1, 2))
        denominator_degrees = total_sizes - width - 1
        f_statistics = sizes.prod(axis=1) / total_sizes * quadratic_forms * denominator_degrees / width
        return float(fdtrc(width, denominator_degrees, f_statistics).min())

    def on_concept_removed(self, concept: Concept, merge_target: Concept | None) -> None:
        self.markov_chain.remove_state(concept.id, merge_target.id if merge_target else None)

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        weights = self.markov_chain.compute_transition_probabilities(self.active_concept.id) if self.uses_voting else {}
        if not weights:
            return super().predict_known(X)
        successors = [concept for concept in self.pool if concept.id in weights]
        predictions = self.probabilities([concept.model for concept in successors], X)
        return vote(predictions, np.array([weights[concept.id] for concept in successors]))
