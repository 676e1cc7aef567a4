"""SDR, similar-task detection and repurposing (Wang, Choi, Chen, El-Khamy and Henao, 2022)."""

from typing import Any

import numpy as np

from ocl_recur.core.threads import limit_blas_threads
from ocl_recur.core.validation import check_boolean, check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.neural.module_encoder import ModuleEncoderLearner
from ocl_recur.methods.neural.shared_layer_pool import SequentialLearner, SharedLayerPool
from ocl_recur.methods.parts.setup_validation import check_default_learner
from ocl_recur.rows import Rows

KERNEL_RIDGE = 0.1  # added to the kernel's diagonal of ½; with much less, one wrong label would dominate the complexity
MIN_VARIANCE = 0.05  # added to the variances of the standardized features
MIN_SOURCE_ROWS = 64  # training rows that a stored concept needs before its encoder can be reused


class SDR(SharedLayerPool, tag="sdr"):
    """A new concept reuses a stored encoder, and trains only a new head, if two similarity tests select that encoder.

    The first test finds the encoder under which the labels have the lowest complexity: the trace of Yᵀ H⁻¹ Y, where H
    is the arc-cosine kernel of the encoded rows. The second finds the concept whose density best fits the inputs. A
    reused encoder is frozen permanently. The encoder of a module is all of it but the last layer.

    Based on the paper's abstract; all details are our own. The density is a diagonal Gaussian instead of a VAE. With
    one stored encoder the two tests always agree, so each also has a threshold.

    Parameters
    ----------
    complexity
        The maximum label complexity, as a fraction of that of randomly permuted labels.
    distance
        The maximum difference in log-likelihood, in nats per feature, between the new inputs and the stored concept's.
    share
        Whether a new concept may reuse stored layers.
    detector
        The drift detector: `"page-hinkley"`, `"ddm"`, `"seed"`, or a River drift detector.
    zone
        The size of the warning window: the number of rows collected after a change before a concept is chosen.
    """

    def __init__(
        self,
        setup: Setup,
        complexity: float = 0.5,
        distance: float = 0.1,
        share: bool = True,
        detector: object = "page-hinkley",
        zone: int = 64,
    ) -> None:
        check_default_learner(setup, "sdr", ModuleEncoderLearner)
        module_learner: Any = getattr(setup.learner, "module_learner", setup.learner)
        learner = ModuleEncoderLearner(module_learner) if setup.has_fixed_width else SequentialLearner()
        super().__init__(setup, learner, detector, zone)
        self.max_complexity = check_positive("complexity", complexity)
        self.max_distance = check_positive("distance", distance)
        self.uses_layer_sharing = check_boolean("share", share)

    def export_module(self, concept_id: int, is_assigned: np.ndarray | None) -> Any:
        state = self.get_concept_state(concept_id)
        if state is None or not isinstance(self.learner, ModuleEncoderLearner):
            return super().export_module(concept_id, is_assigned)
        return self.learner.export_module(state, is_assigned)

    def on_concept_opened(self, warning_window: Rows) -> None:
        """Give the new concept a stored encoder if both similarity tests on `warning_window` select it and pass."""
        models = [
            concept.model for concept in self.get_inactive_concepts() if concept.model.row_count >= MIN_SOURCE_ROWS
        ]
        if not (self.uses_layer_sharing and models):
            return
        points = self.learner.scale_features(warning_window.X)
        embeddings = [self.learner.compute_embeddings(model.state, warning_window.X) for model in models]
        with limit_blas_threads():
            complexities = [_compute_label_complexity(array.astype(float), warning_window.y) for array in embeddings]
        distances = [
            _compute_log_likelihood_gap(self.learner.scale_features(model.replay_buffer.get_rows().X), points)
            for model in models
        ]
        simplest_state, nearest_state = models[np.argmin(complexities)].state, models[np.argmin(distances)].state
        is_similar = (
            self.learner.get_encoder(simplest_state) is self.learner.get_encoder(nearest_state)
            and min(complexities) <= self.max_complexity
            and min(distances) <= self.max_distance
        )
        state = self.learner.share_encoder(simplest_state, self.rng) if is_similar else None
        self.active_concept.model.state = state
        self.add_event_evidence(complexity=min(complexities), distance=min(distances), reused=state is not None)


def _compute_label_complexity(embeddings: np.ndarray, y: np.ndarray) -> float:
    """Return trace(Yᵀ H⁻¹ Y) for the centred one-hot labels Y, over its expectation under permutations of `y`."""
    unit_vectors = embeddings / np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), np.finfo(float).tiny)
    cosines = (unit_vectors @ unit_vectors.T).clip(-1, 1)
    inverse_kernel = np.linalg.inv(cosines * (np.pi - np.arccos(cosines)) / (2 * np.pi) + KERNEL_RIDGE * np.eye(len(y)))
    labels = (y[:, None] == np.unique(y)).astype(float)
    labels -= labels.mean(axis=0)
    expectation = np.square(labels).sum() * (np.trace(inverse_kernel) - inverse_kernel.sum() / len(y)) / (len(y) - 1)
    return float((labels * (inverse_kernel @ labels)).sum() / expectation) if expectation else 0.0


def _compute_log_likelihood_gap(reference_points: np.ndarray, points: np.ndarray) -> float:
    """Return the absolute difference in mean log-likelihood between the two samples, in nats per feature.

    The density is a diagonal Gaussian fitted to `reference_points`.
    """
    mean, variance = reference_points.mean(axis=0), reference_points.var(axis=0) + MIN_VARIANCE
    squared_z_scores = np.square(points - mean).mean(axis=0) / variance
    reference_squared_z_scores = np.square(reference_points - mean).mean(axis=0) / variance
    return float(np.abs((squared_z_scores - reference_squared_z_scores).sum()) / (2 * max(len(mean), 1)))
