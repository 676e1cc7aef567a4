"""FearNet (Kemker and Kanan, 2018)."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from ocl_recur.core.tasks import compute_softmax
from ocl_recur.core.threads import limit_blas_threads
from ocl_recur.core.validation import check_boolean, check_integer
from ocl_recur.learners.base import get_sample_weights
from ocl_recur.methods.base import Method, Setup
from ocl_recur.methods.neural.autoencoder import Autoencoder, LatentClassGaussians
from ocl_recur.methods.neural.layers import (
    Dense,
    compute_cross_entropy,
    compute_outputs,
    forward,
    set_autograd_mode,
    step_layers,
    to_tensor,
)
from ocl_recur.methods.parts.setup_validation import check_default_learner_and_network
from ocl_recur.methods.parts.standard_scaler import FixedStandardScaler
from ocl_recur.rows import Rows, pad_columns

CONSOLIDATION_EPOCHS, CONSOLIDATION_BATCH_SIZE = 12, 64
RECONSTRUCTION_LOSS_WEIGHT = 10.0  # the weight of the per-feature reconstruction loss, relative to the cross-entropy
MAX_PSEUDO_EXAMPLE_RATIO = 3  # pseudo-examples per row of the recent memory
GATE_HIDDEN_UNIT_COUNT, GATE_STEPS_PER_BLOCK, GATE_ROWS_PER_CLASS = 32, 2, 16
INVERSE_DISTANCE_POWER = 4.0  # with a power of 1, the probabilities over ten classes would be nearly uniform
SQUARED_DISTANCE_EPSILON = 1e-9  # avoids a division by zero for a row that is in the recent memory


class FearNet(Method, tag="fearnet"):
    """A dual-memory model: a recent memory, a long-term network, and a gate that selects between them for each row.

    The recent memory (HC in the paper) predicts by the inverse distance to each class's nearest row. The long-term
    network (mPFC) is an autoencoder with a classifier and a Gaussian for each class in its latent space. Every `sleep`
    rows, a consolidation phase trains it on the recent rows and on pseudo-examples decoded from those Gaussians, and
    empties the recent memory. The gate (BLA) estimates A, the probability that a row's latent vector comes from the
    recent memory. The recent memory predicts if its top probability times A / (1 − A) exceeds the network's.

    Based on a description of the paper; all details are our own.

    Parameters
    ----------
    sleep
        The number of rows between two consolidation (sleep) phases.
    code
        The dimension of the autoencoder's latent space.
    recall
        Whether consolidation also trains on pseudo-examples (pseudorehearsal).
    """

    has_concepts = False

    def __init__(self, setup: Setup, sleep: int = 500, code: int = 16, recall: bool = True) -> None:
        check_default_learner_and_network(setup, "fearnet")
        super().__init__(setup)
        self.consolidation_interval_rows = check_integer("sleep", sleep)
        self.latent_size = check_integer("code", code, max_value=1024)
        self.uses_pseudorehearsal = check_boolean("recall", recall)
        self.scaler = FixedStandardScaler()
        self.recent_memory = setup.create_buffer()
        """The standardized rows since the last consolidation."""
        self.autoencoder: Any = None
        self.classifier_head = Dense(self.latent_size, 0, None)
        self.latent_gaussians = LatentClassGaussians(self.latent_size, np.inf)
        self.class_counts = np.zeros(0)
        self.gate_layers: list[Dense] = []

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        points = self.scaler(X)
        with limit_blas_threads():
            recent_probabilities = self._predict_from_recent_memory(points)
            if self.autoencoder is None:
                return recent_probabilities
            latents = self.autoencoder.encode(points)
            long_term_probabilities = compute_softmax(compute_outputs([self.classifier_head], latents))
            long_term_probabilities = np.nan_to_num(pad_columns(long_term_probabilities, self.outputs))
            long_term_gate, recent_gate = compute_softmax(compute_outputs(self.gate_layers, latents)).T
        is_recent = (
            recent_probabilities.max(axis=1) * recent_gate > long_term_probabilities.max(axis=1) * long_term_gate
        )
        return np.where(is_recent[:, None], recent_probabilities, long_term_probabilities)

    def train(self, block: Rows) -> None:
        if not len(rows := block[block.labelled]):
            return
        if calibration_rows := self.scaler.update(rows, self.setup.indicator_columns):
            rows = calibration_rows  # the scaling has changed, so the memory is refilled with all rows so far
            self.recent_memory.remove_since(start_row=0)
        rows = replace(rows, X=self.scaler(rows.X).astype(np.float32))
        with limit_blas_threads():
            capacity = min(self.consolidation_interval_rows, self.recent_memory.capacity)
            if self.recent_memory and len(self.recent_memory) + len(rows) > capacity:
                self._consolidate_memory(self.recent_memory.get_rows())
                self.recent_memory.remove_since(start_row=0)
            self.recent_memory.add(rows, self.rng)
            if self.autoencoder is not None:
                self._train_gate()

    def _pad_features(self, points: np.ndarray) -> np.ndarray:
        """Pad `points` with zeros for the features that appeared later."""
        return np.nan_to_num(pad_columns(points, len(self.scaler.inverse_scale)))

    def _predict_from_recent_memory(self, points: np.ndarray) -> np.ndarray:
        """Return class probabilities proportional to a power of the inverse distance to each class's nearest row."""
        rows = self.recent_memory.get_rows()
        squared_distances = cdist(points, self._pad_features(rows.X), "sqeuclidean")
        scores = np.zeros((len(points), self.outputs))
        for label in np.unique(rows.y).tolist():
            min_squared_distances = squared_distances[:, rows.y == label].min(axis=1)
            scores[:, label] = (min_squared_distances + SQUARED_DISTANCE_EPSILON) ** (-INVERSE_DISTANCE_POWER / 2)
        return scores / scores.sum(axis=1, keepdims=True)

    def _sample_latents(self, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Sample latent vectors from long-term memory, and return them with their classes, drawn by frequency."""
        y = self.rng.choice(len(self.class_counts), sample_count, p=self.class_counts / self.class_counts.sum())
        return self.latent_gaussians.sample(y, self.rng), y

    def _consolidate_memory(self, rows: Rows) -> None:
        """Train the long-term network on `rows` and pseudo-examples, refit the latent Gaussians, and reset the gate."""
        points, y = self._pad_features(rows.X), rows.y
        weights = get_sample_weights(rows) / get_sample_weights(rows).mean()
        if self.autoencoder is None:
            self.autoencoder = Autoencoder(self.feature_count, self.latent_size, self.latent_size, self.rng)
        elif self.uses_pseudorehearsal:
            sample_count = int(min(self.class_counts.sum(), MAX_PSEUDO_EXAMPLE_RATIO * len(rows)))
            latents, labels = self._sample_latents(sample_count)
            pseudo_examples = self._pad_features(self.autoencoder.decode(latents))
            points, y = np.vstack([points, pseudo_examples]), np.r_[y, labels]
            weights = np.r_[weights, np.ones(len(labels))]
        self.autoencoder.resize(self.feature_count)
        self.classifier_head.resize(0, self.outputs)
        step_count = 1 + CONSOLIDATION_EPOCHS * len(y) // CONSOLIDATION_BATCH_SIZE
        for batch in self.rng.integers(len(y), size=(step_count, CONSOLIDATION_BATCH_SIZE)):
            self._train_long_term_network(points[batch], y[batch], weights[batch] / weights[batch].sum())
        self.latent_gaussians = LatentClassGaussians(self.latent_size, np.inf)
        self.latent_gaussians.update(self.autoencoder.encode(points), y)
        previous_counts = np.pad(self.class_counts, (0, self.outputs - len(self.class_counts)))
        counts = previous_counts + np.bincount(rows.y, minlength=self.outputs)
        self.class_counts = counts * np.isin(np.arange(self.outputs), y)  # a class absent from `y` has no Gaussian
        self.gate_layers = [
            Dense(self.latent_size, GATE_HIDDEN_UNIT_COUNT, self.rng),
            Dense(GATE_HIDDEN_UNIT_COUNT, 2, None),
        ]
        self.learner.network.step_count += step_count  # type: ignore[attr-defined]

    def _train_long_term_network(self, points: np.ndarray, y: np.ndarray, sample_weights: np.ndarray) -> None:
        """Take one gradient step on the cross-entropy plus the weighted reconstruction loss."""
        with set_autograd_mode(is_training=True):
            latents = forward(self.autoencoder.encoder, inputs := to_tensor(points))
            classification_loss = compute_cross_entropy(self.classifier_head(latents), y, sample_weights)
            reconstruction_loss = self.autoencoder.compute_reconstruction_loss(latents, inputs, sample_weights)
            reconstruction_weight = RECONSTRUCTION_LOSS_WEIGHT / max(self.feature_count, 1)
            (classification_loss + reconstruction_weight * reconstruction_loss).backward()
        self.autoencoder.step()
        step_layers([self.classifier_head])

    def _train_gate(self) -> None:
        """Train the gate to separate long-term latent vectors (class 0) from those of recent rows (class 1).

        In input space, it would only learn to separate real rows from decoded ones.
        """
        labels = np.repeat([0, 1], GATE_ROWS_PER_CLASS)
        for _ in range(GATE_STEPS_PER_BLOCK):
            recent_points = self._pad_features(self.recent_memory.sample(GATE_ROWS_PER_CLASS, self.rng).X)
            recent_latents = self.autoencoder.encode(recent_points)
            long_term_latents, _ = self._sample_latents(GATE_ROWS_PER_CLASS)
            with set_autograd_mode(is_training=True):
                logits = forward(self.gate_layers, to_tensor(np.vstack([long_term_latents, recent_latents])))
                compute_cross_entropy(logits, labels, np.ones(len(labels))).backward()
            step_layers(self.gate_layers)
        self.learner.network.step_count += GATE_STEPS_PER_BLOCK  # type: ignore[attr-defined]
