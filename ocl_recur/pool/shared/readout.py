"""Class probabilities from a shared network's logits, which are for balanced classes, and the concepts' priors."""

import numpy as np
from scipy.special import softmax

from ocl_recur.concepts.store import Concept, ConceptStore
from ocl_recur.learners.base import get_sample_weights
from ocl_recur.pool.shared.contexts import CLASS_PSEUDOCOUNT, ContextTracker
from ocl_recur.pool.shared.labellings import RATIO_FLOOR, LabellingTracker
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

SWITCH_PROBABILITY = 0.002  # for each labelled row, in the fixed-share filters
ACTIVE_CONCEPT_ADVANTAGE = 3.0  # nats by which the images must favour another concept than the active one
LATEST_CONCEPT_VOTE = 1.25  # the other concepts of a context have a vote of 1, so its latest breaks a tie
ERROR_WINDOW_ROWS = 200  # labelled rows in a concept's running error rate


class Readout(Stateful, tag="readout"):
    """Mixes the heads, and the contexts' class frequencies, by the labels of earlier rows.

    The weights adapt within a block, and so before the tests switch concepts. Logits are rows × heads × classes.
    """

    def __init__(self, store: ConceptStore, contexts: ContextTracker, labellings: LabellingTracker) -> None:
        self.store, self.contexts, self.labellings = store, contexts, labellings
        self.label_counts, self.weight_sums = np.zeros((2, 0))
        """The number of rows of each class, and the sum of their sample weights."""
        self.reset_weights()

    def reset_weights(self) -> None:
        """Give the active head and the active context all weight."""
        self.head_weights = 1.0 * (np.arange(len(self.labellings.is_used)) == self.labellings.active_head)
        self.context_weights = 1.0 * np.equal(self.contexts.ids, self.contexts.active_id)

    def resize(self, class_count: int) -> None:
        padding = 0, class_count - len(self.label_counts)
        self.label_counts, self.weight_sums = np.pad(self.label_counts, padding), np.pad(self.weight_sums, padding)

    def count_labels(self, block: Rows) -> None:
        is_labelled = block.labelled
        np.add.at(self.label_counts, block.y[is_labelled], 1)
        np.add.at(self.weight_sums, block.y[is_labelled], get_sample_weights(block)[is_labelled])

    def predict_sequence(self, logits: np.ndarray, labels: np.ndarray, is_complete: bool = False) -> np.ndarray:
        """Return each row's probabilities given the `labels` before it, of which any may be `UNLABELLED`.

        If `is_complete`, the rows are a whole block: keep the final weights, and update the active concept's accuracy.
        """
        probabilities, frequencies = softmax(logits, axis=2), self.contexts.get_class_frequencies()
        is_known = (labels >= 0) & (labels < logits.shape[2])
        known_labels, positions = labels[is_known], np.cumsum(is_known) - is_known
        likelihoods = probabilities[np.flatnonzero(is_known), :, known_labels] + RATIO_FLOOR / logits.shape[2]
        head_weights = _run_filter(self.head_weights, likelihoods, self.labellings.is_used)
        context_weights = _run_filter(self.context_weights, frequencies[:, known_labels].T, np.ones(len(frequencies)))
        mixture = np.einsum("rh,rhk->rk", head_weights[positions], probabilities)
        predictions = self._apply_prior(mixture, context_weights[positions] @ frequencies)
        if is_complete and len(known_labels):
            self.head_weights, self.context_weights = head_weights[-1], context_weights[-1]
            concept, errors = self.store.active_concept, predictions[is_known].argmax(axis=1) != known_labels
            concept.tested_count += len(errors)
            rate = min(len(errors) / min(concept.tested_count, ERROR_WINDOW_ROWS), 1)
            concept.mean_error += rate * (float(errors.mean()) - concept.mean_error)
        return predictions

    def get_class_prior(self, concept: Concept) -> np.ndarray:
        frequencies = self.contexts.get_class_frequencies()[self.contexts.ids.index(concept.model.context_id)]
        return self._apply_prior(np.ones(1), frequencies)

    def predict_as_concept(self, logits: np.ndarray, concept: Concept) -> np.ndarray:
        return softmax(logits[:, concept.model.head] + np.log(self.get_class_prior(concept)), axis=1)

    def predict_any_concept(self, logits: np.ndarray, images: np.ndarray) -> np.ndarray:
        """Return probabilities under the whole stream's class frequencies, from the context that each image suggests.

        The concepts of one context differ only in their labels, so their heads vote.
        """
        concepts, probabilities = self._get_latest_concepts(), softmax(logits, axis=2)
        votes = np.zeros((len(concepts), logits.shape[1]))
        for concept in self.store.concepts:
            index = self.contexts.ids.index(concept.model.context_id)
            votes[index, concept.model.head] = LATEST_CONCEPT_VOTE if concept is concepts[index] else 1
        votes /= votes.sum(axis=1, keepdims=True)
        if (votes == votes[0]).all():
            mixture = votes[0] @ probabilities
        else:
            scores = self._score_concepts(probabilities, images, concepts) + self._get_advantages(concepts)
            mixture = np.einsum("rh,rhk->rk", softmax(scores, axis=1) @ votes, probabilities)
        return self._apply_prior(mixture, self.label_counts + CLASS_PSEUDOCOUNT / len(self.label_counts))

    def identify_concept(self, logits: np.ndarray, images: np.ndarray) -> int:
        concepts = self._get_latest_concepts()
        scores = self._score_concepts(softmax(logits, axis=2), images, concepts).sum(axis=0)
        return concepts[(scores + self._get_advantages(concepts)).argmax()].id

    def _get_latest_concepts(self) -> list[Concept]:
        """Return the latest concept of each context, in the contexts' order. Images cannot tell its others apart."""
        ordered = [*sorted(self.store.concepts, key=lambda concept: concept.last_active_row), self.store.active_concept]
        concepts_by_context = {concept.model.context_id: concept for concept in ordered}
        return [concepts_by_context[context_id] for context_id in self.contexts.ids]

    def _get_advantages(self, concepts: list[Concept]) -> np.ndarray:
        return ACTIVE_CONCEPT_ADVANTAGE * np.array([concept is self.store.active_concept for concept in concepts])

    def _score_concepts(self, probabilities: np.ndarray, images: np.ndarray, concepts: list[Concept]) -> np.ndarray:
        """Return rows × concepts: the log-likelihood of each image, by its appearance and by its predicted class."""
        by_head = probabilities[:, [concept.model.head for concept in concepts]]
        class_likelihoods = (by_head * self.contexts.get_class_frequencies()).sum(axis=2)
        return self.contexts.compute_log_likelihoods(images) + np.log(class_likelihoods)

    def _apply_prior(self, probabilities: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
        """Multiply by the class `frequencies` and by each class's mean sample weight, and normalize."""
        mean_weight = self.weight_sums.sum() / self.label_counts.sum() if self.label_counts.any() else 1.0
        class_weights = np.where(self.label_counts, self.weight_sums, mean_weight) / np.maximum(self.label_counts, 1)
        products = probabilities * frequencies * class_weights
        return products / products.sum(axis=-1, keepdims=True)


def _run_filter(weights: np.ndarray, likelihoods: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Return a fixed-share filter's weights before each row of `likelihoods`, and after the last."""
    history = np.tile(weights, (len(likelihoods) + 1, 1))
    shared_weights = SWITCH_PROBABILITY * is_used / is_used.sum()
    for index, likelihood in enumerate(likelihoods if len(weights) > 1 else ()):
        posterior = history[index] * likelihood
        history[index + 1] = posterior * ((1 - SWITCH_PROBABILITY) / posterior.sum()) + shared_weights
    return history
