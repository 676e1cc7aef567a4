"""Nearest class mean."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ocl_recur.concepts.buffers import ReplayMemory
from ocl_recur.core.tasks import Task, compute_softmax
from ocl_recur.core.validation import check_integer
from ocl_recur.learners.base import get_sample_weights
from ocl_recur.learners.replay import ExperienceReplay
from ocl_recur.networks.base import ModelState, Network
from ocl_recur.rows import Rows, joined
from ocl_recur.state import Stateful

DEFAULT_EXEMPLARS_PER_CLASS = 32  # gives a stable mean, at a fraction of the cost of embedding the whole buffer
# Cosines differ by at most 2, so these give nearly uniform to nearly one-hot probabilities.
INVERSE_TEMPERATURES = 2.0 ** np.arange(7)
UNSEEN_CLASS_SIMILARITY = -3.0  # below any cosine; used for a class that has no mean yet


@dataclass(eq=False)
class NearestMeanState(Stateful, tag="class-means"):
    """A network state with its class means. The arrays are replaced, never modified in place."""

    network_state: ModelState
    class_means: np.ndarray = field(default_factory=lambda: np.zeros((0, 1)))
    """Classes × embedding units. The row of an unseen class is zero."""
    inverse_temperature: float = 1.0
    """The factor that converts cosine similarities to logits."""


class NearestMean(ExperienceReplay, tag="ncm"):
    """iCaRL's nearest class mean classifier (Rebuffi et al., 2017) on a network trained by experience replay.

    It predicts the class whose mean embedding is nearest, where an embedding is the normalized input of the last layer.
    That layer's outputs, which are biased towards recent and frequent classes, are not used. After each block, the
    means are recomputed from the block and at most `exemplars` replayed rows per class. Without a replay buffer, they
    are moving averages over about that many rows.

    Parameters
    ----------
    network
        The network to train, passed by the estimator.
    task
        Classification or regression, passed by the estimator.
    replayed
        The number of replayed rows added to the new rows in each step.
    exemplars
        The maximum number of replayed rows per class from which its mean is computed.
    """

    supports_regression = False

    def __init__(
        self,
        network: Network,
        task: Task,
        replayed: int | None = None,
        exemplars: int = DEFAULT_EXEMPLARS_PER_CLASS,
    ) -> None:
        super().__init__(network, task, replayed)
        self.exemplars_per_class = check_integer("exemplars", exemplars, max_value=None)
        self.class_count = 0

    def resize(self, feature_count: int, output_count: int) -> None:
        super().resize(feature_count, output_count)
        self.class_count = output_count

    def create_state(self, rng: np.random.Generator) -> NearestMeanState:
        return NearestMeanState(super().create_state(rng))

    def copy(self, state: NearestMeanState) -> NearestMeanState:
        return replace(state, network_state=super().copy(state.network_state))

    def set_schedule_position(self, state: NearestMeanState, row_count: int) -> None:
        super().set_schedule_position(state.network_state, row_count)

    def predict(self, states: Sequence[NearestMeanState], X: np.ndarray) -> np.ndarray:
        logits = [
            state.inverse_temperature * self._compute_cosine_similarities(state, self._compute_embeddings(state, X))
            for state in states
        ]
        return compute_softmax(np.stack(logits, axis=1))

    def export_module(self, state: NearestMeanState, is_assigned: np.ndarray | None, **arguments: Any) -> Any:
        class_means = state.inverse_temperature * _normalize_rows(state.class_means)
        return super().export_module(state, is_assigned, class_means=class_means, log_prior=np.zeros(1))

    def learn(
        self,
        state: NearestMeanState,
        new_rows: Rows,
        replay_buffer: ReplayMemory | None,
        rng: np.random.Generator,
        step_count: int = 2,
    ) -> None:
        super().learn(state.network_state, new_rows, replay_buffer, rng, step_count)
        rows = joined([new_rows, self._sample_exemplars(replay_buffer.get_rows(), rng)]) if replay_buffer else new_rows
        embeddings, sample_weights = self._compute_embeddings(state, rows.X), get_sample_weights(rows)
        class_masks = rows.y == np.arange(self.class_count)[:, None]
        class_counts = class_masks.sum(axis=1, keepdims=True)
        old_means = np.zeros((self.class_count, embeddings.shape[1]))
        old_means[: len(state.class_means)] = state.class_means
        update_rates = np.minimum(class_counts if replay_buffer else class_counts / self.exemplars_per_class, 1)
        weights_by_class = class_masks * sample_weights
        weight_sums = np.where(class_counts, weights_by_class.sum(axis=1, keepdims=True), 1)
        state.class_means = old_means + update_rates * (weights_by_class @ embeddings / weight_sums - old_means)
        # The error measure depends on confidence, so choose the temperature that maximizes these rows' likelihood.
        logits = INVERSE_TEMPERATURES[:, None, None] * self._compute_cosine_similarities(state, embeddings)
        label_probabilities = compute_softmax(logits)[:, np.arange(len(rows)), rows.y]
        log_likelihoods = (np.log(label_probabilities) * sample_weights).sum(axis=1)
        state.inverse_temperature = float(INVERSE_TEMPERATURES[log_likelihoods.argmax()])

    def _sample_exemplars(self, rows: Rows, rng: np.random.Generator) -> Rows:
        """Return a random sample of at most `exemplars_per_class` rows of each class."""
        order = np.argsort(rows.y + rng.random(len(rows)))
        labels = rows.y[order]
        rank_in_class = np.arange(len(rows)) - np.searchsorted(labels, labels)
        return rows[order[rank_in_class < self.exemplars_per_class]]

    def _compute_embeddings(self, state: NearestMeanState, X: np.ndarray) -> np.ndarray:
        return _normalize_rows(self.network.compute_embeddings(state.network_state, X).astype(float))

    def _compute_cosine_similarities(self, state: NearestMeanState, embeddings: np.ndarray) -> np.ndarray:
        """Return the cosine between each normalized embedding and each class mean, rows × classes."""
        cosines = np.full((len(embeddings), self.class_count), UNSEEN_CLASS_SIMILARITY)
        if len(seen_classes := np.flatnonzero(state.class_means.any(axis=1))):
            cosines[:, seen_classes] = embeddings @ _normalize_rows(state.class_means[seen_classes]).T
        return cosines


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.finfo(float).tiny)
