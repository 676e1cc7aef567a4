"""A small autoencoder and class-conditional latent densities, for generative replay."""

import numpy as np
from torch import Tensor

from ocl_recur.methods.neural.layers import Dense, compute_outputs, forward, step_layers, to_tensor
from ocl_recur.state import Stateful

LEARNING_RATE_SCALE = 0.2  # the base rate suits a streaming classifier, but causes dead ReLUs in an autoencoder
HIDDEN_UNIT_COUNT = 96  # in the encoder, and in the decoder
VARIANCE_DECAY_RATE = 0.05  # the weight of each step in the running residual variance
MIN_VARIANCE = 0.01  # floor on the variances of the residuals and of the latents


class Autoencoder(Stateful, tag="autoencoder"):
    """An encoder and a decoder with one hidden layer each, and a Gaussian likelihood on standardized rows.

    The encoder has `encoder_output_size` outputs, and the decoder has `latent_size` inputs.
    """

    def __init__(
        self, feature_count: int, encoder_output_size: int, latent_size: int, rng: np.random.Generator
    ) -> None:
        self.encoder = [
            Dense(feature_count, HIDDEN_UNIT_COUNT, rng),
            Dense(HIDDEN_UNIT_COUNT, encoder_output_size, rng),
        ]
        self.decoder = [Dense(latent_size, HIDDEN_UNIT_COUNT, rng), Dense(HIDDEN_UNIT_COUNT, feature_count, rng)]
        self.residual_variance = 1.0
        """The running mean squared reconstruction error per feature."""

    def resize(self, feature_count: int, latent_size: int = 0) -> None:
        """Grow the network to at least `feature_count` features and `latent_size` decoder inputs."""
        self.decoder[0].resize(latent_size, 0)
        self.encoder[0].resize(feature_count, 0)
        self.decoder[-1].resize(0, feature_count)

    def encode(self, points: np.ndarray) -> np.ndarray:
        return compute_outputs(self.encoder, points)

    def decode(self, latents: np.ndarray) -> np.ndarray:
        return compute_outputs(self.decoder, latents)

    def compute_reconstruction_loss(self, latents: Tensor, points: Tensor, sample_weights: np.ndarray) -> Tensor:
        """Update `residual_variance`, and return the negative log-likelihood of `points`, up to a constant.

        `sample_weights` must sum to 1.
        """
        squared_error = (forward(self.decoder, latents) - points).square().sum(dim=1) @ to_tensor(sample_weights)
        batch_variance = squared_error.item() / max(points.shape[1], 1)
        self.residual_variance += VARIANCE_DECAY_RATE * (batch_variance - self.residual_variance)
        return squared_error / (2 * max(self.residual_variance, MIN_VARIANCE))

    def step(self) -> None:
        """Update the encoder and the decoder from the last backward pass."""
        step_layers([*self.encoder, *self.decoder], LEARNING_RATE_SCALE)


class LatentClassGaussians(Stateful, tag="code-gaussians"):
    """A full-covariance Gaussian for each class, fitted to about its last `window_size` latent vectors."""

    def __init__(self, latent_size: int, window_size: float) -> None:
        self.window_size = window_size
        self.outer_product_sums = np.zeros((0, 1 + latent_size, 1 + latent_size))
        """For each class, the exponentially decayed sum of z zᵀ, where z is a latent vector with a leading 1."""

    def update(self, latents: np.ndarray, y: np.ndarray) -> None:
        if (new_class_count := y.max() + 1 - len(self.outer_product_sums)) > 0:
            self.outer_product_sums = np.pad(self.outer_product_sums, ((0, new_class_count), (0, 0), (0, 0)))
        for label in np.unique(y).tolist():
            vectors = np.c_[np.ones(len(y)), latents][y == label]
            decay_factor = np.exp(-len(vectors) / self.window_size)
            self.outer_product_sums[label] = decay_factor * self.outer_product_sums[label] + vectors.T @ vectors

    def sample(self, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sample one latent vector for each label in `y`."""
        labels, class_indices = np.unique(y, return_inverse=True)
        moments = self.outer_product_sums[labels] / self.outer_product_sums[labels, :1, :1]
        means = moments[:, 0, 1:]
        covariances = moments[:, 1:, 1:] - means[:, :, None] * means[:, None] + MIN_VARIANCE * np.eye(means.shape[1])
        noise = rng.normal(size=(len(y), means.shape[1]))
        return means[class_indices] + np.einsum("nij,nj->ni", np.linalg.cholesky(covariances)[class_indices], noise)
