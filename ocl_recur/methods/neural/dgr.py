"""DGR, deep generative replay (Shin et al., 2017)."""

import copy
from typing import Any

import numpy as np
import torch

from ocl_recur.core.threads import limit_blas_threads
from ocl_recur.core.validation import check_integer
from ocl_recur.learners.base import get_sample_weights
from ocl_recur.methods.base import Method, Setup
from ocl_recur.methods.neural.autoencoder import Autoencoder, LatentClassGaussians
from ocl_recur.methods.neural.boundaries import is_boundary_before_new_class
from ocl_recur.methods.neural.layers import forward, set_autograd_mode, to_tensor
from ocl_recur.methods.parts.setup_validation import check_default_learner
from ocl_recur.methods.parts.standard_scaler import FixedStandardScaler
from ocl_recur.networks.base import ModelState
from ocl_recur.networks.loss import LossSpec
from ocl_recur.rows import Rows, pad_columns
from ocl_recur.state import Stateful

STEPS_PER_BLOCK = 3  # for both the solver and the generator
MIN_NEW_DATA_WEIGHT = 0.2  # floor on r, the weight of the new rows in the loss
# The rest of a new row's loss is computed on its reconstruction. If only old classes appeared as generated inputs, the
# solver would learn to assign every real input to a new class.
REAL_INPUT_LOSS_FRACTION = 0.1
LATENT_WINDOW_SIZE = 200.0  # recent latent vectors of a class to which its Gaussian is fitted
LOG_VARIANCE_CLIP_LIMIT = 8.0  # the maximum absolute log variance of the approximate posterior


class ConditionalVAE(Stateful, tag="row-generator"):
    """A variational autoencoder (VAE) of each row's deviation from its class mean, with a class-conditional decoder."""

    def __init__(self, feature_count: int, latent_size: int, rng: np.random.Generator) -> None:
        self.autoencoder, self.latent_size = Autoencoder(feature_count, 2 * latent_size, latent_size, rng), latent_size
        self.latent_gaussians = LatentClassGaussians(latent_size, LATENT_WINDOW_SIZE)
        """The sampling distribution. After so little training, the latents are still far from the VAE's prior."""
        self.class_counts, self.class_means = np.zeros(0), np.zeros((0, feature_count))
        """The total weight and the mean of each class's real rows."""

    def update_class_statistics(
        self, points: np.ndarray, y: np.ndarray, sample_weights: np.ndarray, class_count: int
    ) -> None:
        """Grow the model to any new features and classes, and update the class counts and means with real `points`."""
        new_class_count = class_count - len(self.class_counts)
        new_feature_count = points.shape[1] - self.class_means.shape[1]
        if new_class_count or new_feature_count:
            self.class_counts = np.pad(self.class_counts, (0, new_class_count))
            self.class_means = np.pad(self.class_means, ((0, new_class_count), (0, new_feature_count)))
            self.autoencoder.resize(points.shape[1], self.latent_size + class_count)
        class_weights = (y == np.arange(class_count)[:, None]) * sample_weights
        self.class_counts += class_weights.sum(axis=1)
        deviation_sums = class_weights @ (points - self.class_means[y])
        self.class_means += deviation_sums / np.where(self.class_counts > 0, self.class_counts, 1)[:, None]

    def sample(self, sample_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Generate standardized rows, and return them with their classes, which are sampled by frequency."""
        y = rng.choice(len(self.class_counts), sample_count, p=self.class_counts / self.class_counts.sum())
        return self._decode_latents(self.latent_gaussians.sample(y, rng), y), y

    def reconstruct_inputs(self, points: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the reconstruction of `points` from their posterior means."""
        return self._decode_latents(self.autoencoder.encode(points - self.class_means[y])[:, : self.latent_size], y)

    def step(self, points: np.ndarray, y: np.ndarray, sample_weights: np.ndarray, rng: np.random.Generator) -> None:
        """Take a gradient step on the negative evidence lower bound, using the reparameterization trick."""
        with set_autograd_mode(is_training=True):
            deviations = to_tensor(points - self.class_means[y])
            mean, log_variance = forward(self.autoencoder.encoder, deviations).chunk(2, dim=1)
            # The gradient passes straight through the clipping, so that a log variance can return from beyond it.
            clipped = log_variance.detach().clamp(-LOG_VARIANCE_CLIP_LIMIT, LOG_VARIANCE_CLIP_LIMIT)
            log_variance = log_variance + (clipped - log_variance.detach())
            latents = mean + (log_variance / 2).exp() * to_tensor(rng.standard_normal(mean.shape))
            decoder_inputs = torch.hstack([latents, to_tensor(self._encode_labels(y))])
            kl_divergences = (mean.square() + log_variance.exp() - log_variance - 1).sum(dim=1) / 2
            reconstruction_loss = self.autoencoder.compute_reconstruction_loss(
                decoder_inputs, deviations, sample_weights
            )
            (reconstruction_loss + kl_divergences @ to_tensor(sample_weights)).backward()
        self.autoencoder.step()
        self.latent_gaussians.update(latents.detach().numpy(), y)

    def _decode_latents(self, latents: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.class_means[y] + self.autoencoder.decode(np.hstack([latents, self._encode_labels(y)]))

    def _encode_labels(self, y: np.ndarray) -> np.ndarray:
        """Return `y` one-hot encoded, as rows × classes."""
        return y[:, None] == np.arange(len(self.class_counts))


class DGR(Method, tag="dgr"):
    """Replays generated rows and stores none: a frozen generator samples inputs, and a frozen solver labels them.

    The current solver (the classifier) and generator train on the new rows with loss weight r, and on `replayed`
    generated rows with weight 1 − r. At each task boundary, both are copied to replace the frozen models, and r becomes
    1 / the number of periods so far.

    Based on a description of the paper; all details are our own. The generator is a small VAE instead of a GAN. A
    boundary occurs every `period` rows, and before a new class. r is at least 0.2, and the solver computes most of the
    new rows' loss on their reconstructions.

    Parameters
    ----------
    period
        The number of rows between two task boundaries.
    replayed
        The number of generated rows in each gradient step. The default is `replay_batch_size`.
    code
        The dimension of the generator's latent space.
    """

    has_concepts = False
    has_steps_option = True

    def __init__(self, setup: Setup, period: int = 500, replayed: int | None = None, code: int = 16) -> None:
        check_default_learner(setup, "dgr")
        super().__init__(setup)
        self.period_rows = check_integer("period", period)
        replayed = setup.learner.get_replay_batch_size() if replayed is None else replayed  # type: ignore[attr-defined]
        self.replay_batch_size = check_integer("replayed", replayed, min_value=0)
        self.latent_size = check_integer("code", code, max_value=1024)
        self.scaler = FixedStandardScaler()
        self.state: ModelState = None
        self.generator: Any = None
        self.frozen_models: tuple[ConditionalVAE, ModelState] | None = None
        self.period_count, self.period_row_count = 1, 0
        """The number of periods including the current one, and the number of rows in the current one."""
        self.feature_bounds = np.zeros((2, 0))
        """The minimum and the maximum of each feature, as 2 × features."""

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        return self.learner.predict([self.state], X)[:, 0]

    def train(self, block: Rows) -> None:
        if not len(new_rows := block[block.labelled]):
            return
        if self.state is None:
            self.state = self.learner.create_state(self.rng)
            self.generator = ConditionalVAE(self.feature_count, self.latent_size, self.rng)
        is_boundary = self.period_row_count >= self.period_rows or is_boundary_before_new_class(
            new_rows.y, np.flatnonzero(self.generator.class_counts), self.period_row_count
        )
        if self.replay_batch_size and is_boundary:
            self.frozen_models = copy.deepcopy(self.generator), self.learner.copy(self.state)
            self.period_count, self.period_row_count = self.period_count + 1, 0
        points = self._update_statistics_and_scale(new_rows)
        sample_weights = get_sample_weights(new_rows) / get_sample_weights(new_rows).sum()
        for _ in range(self.setup.steps_per_block or STEPS_PER_BLOCK):
            if self.frozen_models:
                self._step_with_replay(new_rows, points, sample_weights, *self.frozen_models)
            else:
                with limit_blas_threads():
                    self.generator.step(points, new_rows.y, sample_weights, self.rng)
                self._solver_network.step(self.state, new_rows.X, LossSpec(new_rows.y, sample_weights), self.rng)

    def _step_with_replay(
        self,
        new_rows: Rows,
        points: np.ndarray,
        sample_weights: np.ndarray,
        frozen_generator: ConditionalVAE,
        frozen_solver: ModelState,
    ) -> None:
        """Train the generator and the solver for one step on `new_rows` (standardized: `points`) and generated rows."""
        new_data_weight = max(1 / self.period_count, MIN_NEW_DATA_WEIGHT)
        new_weights = new_data_weight * sample_weights
        replay_weights = np.full(self.replay_batch_size, (1 - new_data_weight) / self.replay_batch_size)
        with limit_blas_threads():
            replay_points, replay_classes = frozen_generator.sample(self.replay_batch_size, self.rng)
            replay_points = np.nan_to_num(pad_columns(replay_points, self.feature_count))
            all_points, all_classes = np.vstack([points, replay_points]), np.r_[new_rows.y, replay_classes]
            self.generator.step(all_points, all_classes, np.r_[new_weights, replay_weights], self.rng)
            reconstructed_points = self.generator.reconstruct_inputs(points, new_rows.y)
            reconstructed_X = self._convert_to_input_format(new_rows.X, reconstructed_points)
            replay_X = self._convert_to_input_format(new_rows.X, replay_points)
        replay_y = self.learner.predict([frozen_solver], replay_X)[:, 0].argmax(axis=1)
        loss = LossSpec(
            np.r_[new_rows.y, new_rows.y, replay_y],
            np.r_[REAL_INPUT_LOSS_FRACTION * new_weights, (1 - REAL_INPUT_LOSS_FRACTION) * new_weights, replay_weights],
        )
        self._solver_network.step(self.state, np.concatenate([new_rows.X, reconstructed_X, replay_X]), loss, self.rng)

    @property
    def _solver_network(self) -> Any:
        return self.learner.network  # type: ignore[attr-defined]

    def _update_statistics_and_scale(self, new_rows: Rows) -> np.ndarray:
        """Update the scalers, the feature bounds and the class statistics, and return `new_rows` standardized."""
        self.period_row_count += len(new_rows)
        self._solver_network.update_scalers(self.state, new_rows)
        bounds = pad_columns(self.feature_bounds, self.feature_count)
        bounds_and_rows = np.vstack([bounds, new_rows.X.reshape(len(new_rows), -1)])
        self.feature_bounds = np.array([np.fmin.reduce(bounds_and_rows), np.fmax.reduce(bounds_and_rows)])
        self.scaler.update(new_rows, self.setup.indicator_columns)
        points = self.scaler(new_rows.X)
        self.generator.update_class_statistics(points, new_rows.y, get_sample_weights(new_rows), self.outputs)
        return points

    def _convert_to_input_format(self, X: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Convert standardized `points` to the original units and range, with the row shape and dtype of `X`."""
        rows = self.scaler.inverse_transform(points).clip(*self.feature_bounds)
        return (rows if X.dtype.kind == "f" else rows.round()).astype(X.dtype).reshape(len(rows), *X.shape[1:])
