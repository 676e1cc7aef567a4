"""An online classifier that predicts the concept of a row from its inputs alone."""

from itertools import repeat

import numpy as np

from ocl_recur.concepts.store import ConceptStore
from ocl_recur.core.jit import kernel
from ocl_recur.core.tasks import Classification
from ocl_recur.networks.base import ModelState
from ocl_recur.networks.loss import LossSpec
from ocl_recur.networks.mlp.network import MLPNetwork
from ocl_recur.pool.combiner.routing import RoutingField
from ocl_recur.preprocessing.sketch import hash_features
from ocl_recur.rows import Rows, pad_columns
from ocl_recur.state import Stateful

MAX_CLASSES_PER_CONCEPT = 32  # with more classes, each concept has a single output
BATCH_ROWS = 64
STEPS_PER_UPDATE = 4  # steps run together, since sampling from several buffers costs more than a step
WARMUP_STEPS = 48  # after a new concept, before the router is used
INITIAL_PHASE_STEPS = 200  # after a new concept, during which `INITIAL_STEPS_PER_ROW` applies
INITIAL_STEPS_PER_ROW = 1 / 14
STEADY_STEPS_PER_ROW = 1 / 128
MAX_CONCEPTS_PER_BATCH = 8
MIXTURE_WEIGHT_FLOOR = 0.02  # added to each concept's mixture weight in regression
EMPTY_ROUTING = np.empty((0, 0, 0))


class ConceptRouter(Stateful, tag="router"):
    """A small network with one output per (concept, class) pair, trained equally on all replay buffers.

    It therefore also learns the classes from the rows of all concepts together, which no single concept does.
    """

    def __init__(self, store: ConceptStore, is_classification: bool, seed: int | None) -> None:
        self.store = store
        self.is_classification = is_classification
        self.rng = np.random.default_rng(seed)
        self.network = MLPNetwork(Classification())
        self.state: ModelState = None
        self.output_indices: dict[tuple[int, int], int] = {}
        """The output index of each (concept id, class) pair. The class -1 stands for all classes."""
        self.output_layout = np.empty((0, 2), np.int64)
        """Outputs × (concept index, class), or -1 for an unused output."""
        self.step_count, self.pending_steps = 0, 0.0
        """The steps taken since the last new concept, and the steps that are due."""
        self.concept_ids: list[int] = []

    def route_rows(
        self, X: np.ndarray, state_predictions: np.ndarray, mixture_weights: np.ndarray, active_index: int
    ) -> np.ndarray:
        """Return rows × `RoutingField` × outputs, or an empty array during the warm-up.

        In regression the in-distribution score is for the active concept alone: the experts follow that concept, so the
        mixture weight of another has no effect on the prediction.
        """
        if self.step_count < WARMUP_STEPS:
            return EMPTY_ROUTING
        logits = self.network.forward([self.state], pad_columns(X, self.network.shape[0]))
        return _compute_routing(
            logits,
            self.output_layout,
            len(self.concept_ids),
            state_predictions,
            mixture_weights,
            active_index,
            self.is_classification,
        )

    def sync_with_store(self) -> None:
        """Free the outputs of removed concepts, and restart the warm-up if the store has a new concept."""
        concept_ids = [concept.id for concept in self.store.concepts]
        if set(concept_ids) - set(self.concept_ids):
            self.step_count, self.pending_steps = 0, WARMUP_STEPS
        self.concept_ids = concept_ids
        self.output_indices = {
            pair: output_index for pair, output_index in self.output_indices.items() if pair[0] in concept_ids
        }
        self.output_layout = np.full((len(self.output_layout), 2), -1)
        for (concept_id, label), output_index in self.output_indices.items():
            self.output_layout[output_index] = concept_ids.index(concept_id), label

    def train(self, feature_count: int, output_count: int, row_count: int) -> None:
        """Add the steps due for `row_count` stream rows, and run them on batches balanced over the concepts."""
        self.pending_steps += row_count * (
            INITIAL_STEPS_PER_ROW if self.step_count < INITIAL_PHASE_STEPS else STEADY_STEPS_PER_ROW
        )
        concepts = [
            concept
            for concept in self.store.concepts
            if self.pending_steps >= STEPS_PER_UPDATE and concept.model.buffer
        ]
        while self.pending_steps >= STEPS_PER_UPDATE and len(concepts) > 1:
            batch_concepts = [concepts[k] for k in self.rng.permutation(len(concepts))[:MAX_CONCEPTS_PER_BATCH]]
            if self.step_count < WARMUP_STEPS and concepts[-1] not in batch_concepts:
                batch_concepts[0] = concepts[-1]
            rows_per_concept = BATCH_ROWS // len(batch_concepts)
            batches = np.empty((STEPS_PER_UPDATE, len(batch_concepts), rows_per_concept, feature_count))
            concept_class_pairs: list[tuple[int, int]] = []
            for k, concept in enumerate(batch_concepts):
                sampled_rows = concept.model.buffer.sample(STEPS_PER_UPDATE * rows_per_concept, self.rng)
                batches[:, k] = pad_columns(hash_features(sampled_rows.X), feature_count).reshape(
                    STEPS_PER_UPDATE, rows_per_concept, feature_count
                )
                labels = (
                    sampled_rows.y.tolist()
                    if self.is_classification and output_count <= MAX_CLASSES_PER_CONCEPT
                    else [-1] * len(sampled_rows)
                )
                concept_class_pairs += zip(repeat(concept.id), labels)
            output_indices = self._assign_output_indices(concept_class_pairs, feature_count)
            y = output_indices.reshape(len(batch_concepts), STEPS_PER_UPDATE, rows_per_concept).swapaxes(0, 1).ravel()
            X = batches.reshape(len(y), feature_count)
            self.network.update_scalers(self.state, Rows(X[:BATCH_ROWS], y[:BATCH_ROWS], y[:BATCH_ROWS]))
            self.network.set_schedule_position(self.state, 8 * self.step_count)
            self.network.step(self.state, X, LossSpec(y), self.rng, step_count=STEPS_PER_UPDATE)
            self.step_count = self.step_count + STEPS_PER_UPDATE
            self.pending_steps = self.pending_steps - STEPS_PER_UPDATE

    def _assign_output_indices(self, concept_class_pairs: list[tuple[int, int]], feature_count: int) -> np.ndarray:
        """Return the output index of each pair, and grow the network for new pairs or features."""
        if new_pairs := sorted(set(concept_class_pairs) - self.output_indices.keys()):
            free_indices = sorted(
                set(range(len(self.output_indices) + len(new_pairs))) - set(self.output_indices.values())
            )
            self.output_indices |= dict(zip(new_pairs, free_indices, strict=False))
            self.output_layout = np.empty(
                (max(len(self.output_layout), max(self.output_indices.values()) + 1), 2), np.int64
            )
            self.sync_with_store()
        if new_pairs or self.network.shape[0] != feature_count:
            self.network.resize(feature_count, len(self.output_layout))
            self.state = self.state or self.network.create_state(self.rng)
        return np.array([self.output_indices[pair] for pair in concept_class_pairs])


@kernel
def _compute_routing(
    logits: np.ndarray,
    output_layout: np.ndarray,
    concept_count: int,
    state_predictions: np.ndarray,
    mixture_weights: np.ndarray,
    active_index: int,
    is_classification: bool,
) -> np.ndarray:
    """Return rows × `RoutingField` × outputs from the router's `logits` (rows × 1 × router outputs)."""
    row_count, output_count = len(logits), state_predictions.shape[2]
    routing = np.zeros((row_count, 3, output_count))
    concept_scores = np.empty(concept_count)
    for i in range(row_count):
        max_logit, total, class_total = -np.inf, 0.0, 0.0
        for output_index in range(len(output_layout)):
            max_logit = max(max_logit, logits[i, 0, output_index]) if output_layout[output_index, 0] >= 0 else max_logit
        concept_scores[:] = 0
        for output_index in range(len(output_layout)):
            k, label = output_layout[output_index]
            if k >= 0:
                score = np.exp(logits[i, 0, output_index] - max_logit)
                concept_scores[k], total = concept_scores[k] + score, total + score
                if 0 <= label < output_count:
                    routing[i, RoutingField.ROUTER_PREDICTION, label] = (
                        routing[i, RoutingField.ROUTER_PREDICTION, label] + score
                    )
                    class_total = class_total + score
        if is_classification:
            weight_sum = 0.0
            for weight in mixture_weights[i]:
                weight_sum += weight**3
            # The challenger counts as the active concept.
            for k in range(mixture_weights.shape[1]):
                routing[i, RoutingField.IN_DISTRIBUTION_SCORE, 0] += (
                    concept_count
                    * mixture_weights[i, k] ** 3
                    * concept_scores[k if k < concept_count else active_index]
                    / total
                    / weight_sum
                )
        else:
            routing[i, RoutingField.IN_DISTRIBUTION_SCORE, 0] = concept_count * concept_scores[active_index] / total
            # Only the mixture weights can separate concepts that have the same inputs.
            for k in range(concept_count):
                concept_scores[k] *= mixture_weights[i, k] + MIXTURE_WEIGHT_FLOOR
            total = concept_scores.sum()
        for c in range(output_count):
            for k in range(concept_count):
                routing[i, RoutingField.ROUTED_PREDICTION, c] += concept_scores[k] / total * state_predictions[i, k, c]
            routing[i, RoutingField.ROUTER_PREDICTION, c] = (
                routing[i, RoutingField.ROUTER_PREDICTION, c] / class_total
                if class_total
                else routing[i, RoutingField.ROUTED_PREDICTION, c]
            )
    return routing
