"""GDumb: the baseline that learns nothing from the stream but a class-balanced sample."""

import math
from typing import Any

import numpy as np

from ocl_recur.core.validation import check_integer
from ocl_recur.learners.base import DEFAULT_REPLAY_BATCH_SIZE
from ocl_recur.methods.base import Method, Setup
from ocl_recur.networks.base import ModelState
from ocl_recur.rows import Rows

MAX_EPOCHS = 10_000  # the paper trains for 256


class GDumb(Method, tag="gdumb"):
    """Stores a class-balanced sample of the stream, and trains a new network on it alone (Prabhu et al., 2020).

    The paper trains only when it tests. So does `predict_many(X, concept="any")`, and with it every held-out
    evaluation. The stream's own rows are predicted by the latest of the networks that are trained periodically.

    Parameters
    ----------
    epochs
        The number of passes over the stored rows.
    period
        The number of labelled rows between two periodic trainings; by default the buffer's capacity. Early in the
        stream, a network is also trained whenever the number of rows has doubled.
    """

    has_concepts = False
    caches = ("test_state",)

    def __init__(self, setup: Setup, epochs: int = 20, period: int | None = None) -> None:
        super().__init__(setup)
        self.epoch_count = check_integer("epochs", epochs, max_value=MAX_EPOCHS)
        self.period_rows = None if period is None else check_integer("period", period, max_value=None)
        setup.buffer_type = "balanced"
        self.replay_buffer = setup.create_buffer()
        self.training_seed = int(self.rng.integers(2**63))
        self.state: ModelState = None
        self.trained_row_count = 0
        """The number of labelled rows that had arrived when `state` was trained."""
        self.test_state: ModelState = None
        """A network trained on the current buffer, or None if none has been needed yet."""

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        return self.learner.predict([self.state], X)[:, 0]

    def predict_any_concept(self, X: np.ndarray, sparse: np.ndarray | None = None) -> np.ndarray:
        if not (self.outputs and len(X)) or self.trained_row_count == self.replay_buffer.seen_count:
            return self.predict(X)
        if self.test_state is None:
            self.test_state = self._train_new_state()
        return self.learner.predict([self.test_state], self.match_feature_count(X))[:, 0]

    def train(self, block: Rows) -> None:
        if not len(new_rows := block[block.labelled]):
            return
        # The image recipe learns from the stream's rows, once each. In a training, a row would count many times.
        network: Any = getattr(self.learner, "network", None)
        if (recipe := getattr(network, "image_recipe", None)) is not None:
            recipe.is_frozen = False
            recipe.update(new_rows, tests_transforms=network.augmentation_kind == "auto")
        self.replay_buffer.add(new_rows, self.rng)
        self.replay_buffer.pad_features(self.feature_count)
        self.test_state = None
        new_row_count = self.replay_buffer.seen_count - self.trained_row_count
        if new_row_count >= max(min(self.period_rows or self.replay_buffer.capacity, self.trained_row_count), 1):
            self.state, self.trained_row_count = self._train_new_state(), self.replay_buffer.seen_count

    def _train_new_state(self) -> ModelState:
        """Train a network from scratch, with a generator of its own, so that a test does not change the run."""
        rng, rows = (
            np.random.default_rng([self.training_seed, self.replay_buffer.seen_count]),
            self.replay_buffer.get_rows(),
        )
        batch_size = getattr(self.learner, "get_replay_batch_size", int)() or DEFAULT_REPLAY_BATCH_SIZE
        if (recipe := getattr(getattr(self.learner, "network", None), "image_recipe", None)) is not None:
            recipe.is_frozen = True
        state, trained_row_count = self.learner.create_state(rng), 0
        for _ in range(self.epoch_count):
            for indices in np.array_split(rng.permutation(len(rows)), math.ceil(len(rows) / batch_size)):
                self.learner.set_schedule_position(state, trained_row_count)
                self.learner.learn(state, rows.take(indices), None, rng, 1)
                trained_row_count += len(indices)
        return state
