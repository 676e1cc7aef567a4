"""Predictions for test rows from any concept. Each row is routed independently of the rest of its batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ocl_recur.avalanche.base_pool import MIN_PROBABILITY
from ocl_recur.avalanche.learner import ACTIVE_STATE
from ocl_recur.avalanche.minibatch import extract_logits, prepare_drift_inputs
from ocl_recur.avalanche.model_state import StrategyModel
from ocl_recur.core.tasks import compute_softmax
from ocl_recur.methods.parts.kernel_ridge_router import KernelRidgeRouter
from ocl_recur.preprocessing.sketch import hash_features
from ocl_recur.state import Stateful

MAX_EMBEDDING_FEATURES, MAX_INPUT_FEATURES = 512, 128  # wider embeddings and inputs are hashed to these widths
# Relative to the estimators' router; takes a quarter of the time, and the embeddings compensate.
LANDMARK_FRACTION = 0.5
# Weight of the active state, which also knows later classes, in the prediction of a concept that it replays.
ACTIVE_PREDICTION_WEIGHT = 0.3
# Weight of the input density models, which are coarse but fitted to all rows. They help most with small buffers.
INPUT_LIKELIHOOD_WEIGHT = 0.5
FINGERPRINT_ROWS = 4  # rows whose logits are compared to detect a change of the model


class RoutedPredictor(Stateful, tag="routed-predictor"):
    """Applies the estimators' router to each row's inputs and its embedding under the active state.

    The active state has replayed every compatible concept, so its embeddings separate classes better than pixels do.
    The inputs retain information that it has learned to ignore, such as the domain.
    """

    caches = ("router", "fit_fingerprint", "is_router_current", "accuracies")

    def __init__(self, pool: Any) -> None:
        """`pool` is the `StrategyPool` that owns this object."""
        self.pool, self.controller, self.store = pool, pool.controller, pool.store
        self.router: KernelRidgeRouter | None = None
        self.fit_fingerprint: tuple[int, bytes] | None = None
        self.is_router_current = False

    def invalidate_router(self) -> None:
        """Make the next prediction check whether the model or the buffers have changed since the router was fitted."""
        self.is_router_current = False

    def predict_logits(self, model: StrategyModel, X: Tensor) -> Tensor:
        """Return the model's logits if there is one concept, and otherwise the routed log-probabilities."""
        concepts = self.store.concepts
        if len(concepts) == 1 or not len(X):
            return model.forward_with_states([ACTIVE_STATE], X)[0]
        if not self.is_router_current:
            self._refit_router_if_stale(model, X)
        assert self.router is not None
        stored_states = [concept.model.state for concept in concepts if concept is not self.store.active_concept]
        outputs = model.forward_with_states(stored_states, X)
        active_output, features = _extract_router_features(model, X)
        outputs.insert(active_index := concepts.index(self.store.active_concept), active_output)
        predictions = compute_softmax(np.stack([extract_logits(output) for output in outputs], axis=1))
        is_replayed = [concept.id in self.pool.shared_replay.compatible_ids for concept in concepts]
        differences = predictions[:, [active_index]] - predictions[:, is_replayed]
        predictions[:, is_replayed] += ACTIVE_PREDICTION_WEIGHT * differences
        drift_inputs = prepare_drift_inputs(X.detach().cpu().numpy())
        log_likelihoods = self.controller.compute_input_likelihoods(drift_inputs).log_likelihoods
        probabilities = self.router.predict(
            features, predictions, self.accuracies, INPUT_LIKELIHOOD_WEIGHT * log_likelihoods
        )
        return torch.from_numpy(np.log(probabilities.clip(MIN_PROBABILITY))).to(active_output)

    def _refit_router_if_stale(self, model: StrategyModel, X: Tensor) -> None:
        """Fit the router, unless the stream position and the model's logits are the same as at the last fit.

        `X` only provides the device and the dtype.
        """

        def transform_rows(rows: np.ndarray) -> np.ndarray:
            batches = torch.from_numpy(rows).split(model.compute_batch_size(rows))
            return np.concatenate([_extract_router_features(model, batch.to(X))[1] for batch in batches])

        largest_buffer = max((concept.model.buffer for concept in self.store.concepts), key=len)
        probe_inputs = largest_buffer.get_rows().X[:FINGERPRINT_ROWS]
        output, features = _extract_router_features(model, torch.from_numpy(probe_inputs).to(X))
        fingerprint = self.controller.next_row_index, extract_logits(output).tobytes()
        if fingerprint != self.fit_fingerprint:
            self.router = KernelRidgeRouter(
                [concept.model.buffer for concept in self.store.concepts],
                self.store.concepts.index(self.store.active_concept),
                output.shape[1],
                features.shape[1],
                transform=transform_rows,
                landmark_fraction=LANDMARK_FRACTION,
            )
            self.accuracies = np.array([info.accuracy or 0.0 for info in self.controller.describe_concepts()])
        self.fit_fingerprint, self.is_router_current = fingerprint, True


def _extract_router_features(model: StrategyModel, X: Tensor) -> tuple[Tensor, np.ndarray]:
    """Return the active state's output for `X`, and the router's features: the hashed embeddings and inputs."""
    output, embeddings = model.forward_with_features(X)
    groups = (embeddings.float(), MAX_EMBEDDING_FEATURES), (X.float(), MAX_INPUT_FEATURES)
    return output, np.hstack([hash_features(values.detach().cpu().numpy(), width) for values, width in groups])
