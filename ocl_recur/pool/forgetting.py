"""The two policies of induced forgetting: what is stored of a concept, and how its model is recovered."""

from collections.abc import Sequence

import numpy as np

from ocl_recur.concepts.buffers import ReplayBuffer
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE, Setup
from ocl_recur.networks.base import ModelState
from ocl_recur.rows import Rows, pad_columns
from ocl_recur.state import Stateful

NEIGHBOUR_COUNT = 9  # enough to outvote label noise
EVALUATION_ROWS = 256  # buffer rows on which a stored concept or a rehearsed model is evaluated
STEPS_PER_EVALUATION = 16
MAX_REHEARSAL_EVALUATIONS = 32
EARLY_STOPPING_LOSS_RATIO = 0.9  # rehearsal stops when the loss exceeds this fraction of the previous evaluation's


class RestorePolicy(Stateful, tag="restore"):
    """Store each concept's model state, and restore it when the concept recurs."""

    stores_weights = True

    def __init__(self, setup: Setup) -> None:
        self.learner, self.task = setup.learner, setup.task

    def store_state(self, state: ModelState, replay_buffer: ReplayBuffer) -> ModelState:
        """Return a snapshot of `state`, which for a large module is far smaller than a state in training."""
        return self.learner.copy(state)

    def restore_state(
        self, stored_state: ModelState, active_state: ModelState, replay_buffer: ReplayBuffer, rng: np.random.Generator
    ) -> ModelState:
        """Return the state with which a reactivated concept continues."""
        return stored_state

    def predict(self, states: Sequence[ModelState], X: np.ndarray, output_count: int) -> np.ndarray:
        """Return the predictions of `states` on `X`, as rows × states × outputs."""
        return self.learner.predict(states, X)

    def estimate_distances(self, stored_state: ModelState, output_count: int) -> np.ndarray | None:
        """Return a stored concept's distances on its own rows, or None if storing has not changed them."""
        return None


class KNeighboursState(Stateful, tag="nearest-rows"):
    """A k-nearest-neighbours model on a replay buffer, with each feature scaled by its 1% to 99% range."""

    caches = ("fit_cache",)

    def __init__(self, replay_buffer: ReplayBuffer) -> None:
        self.replay_buffer = replay_buffer
        self.fit_cache: tuple | None = None

    def predict(self, X: np.ndarray, output_count: int, skip_count: int = 0) -> np.ndarray:
        """Return the neighbours' mean label (rows × outputs), without the `skip_count` nearest.

        `skip_count=1` gives leave-one-out predictions for the buffer's own rows.
        """
        if len(self.replay_buffer) <= skip_count:
            return np.full((len(X), output_count), 1 / output_count)
        if self.fit_cache is None or self.fit_cache[0] != (self.replay_buffer.seen_count, len(self.replay_buffer)):
            self.fit_cache = self._fit(self.replay_buffer.get_rows())
        _, center, inverse_scale, points, half_squared_norms, y = self.fit_cache
        similarities = _scale_features(X, center, inverse_scale) @ points.T - half_squared_norms
        neighbour_count = min(NEIGHBOUR_COUNT + skip_count, len(y))
        neighbour_indices = np.argpartition(-similarities, neighbour_count - 1, axis=1)[:, :neighbour_count]
        order = np.argsort(-np.take_along_axis(similarities, neighbour_indices, 1), axis=1)
        neighbour_indices = np.take_along_axis(neighbour_indices, order, 1)[:, skip_count:]
        return (
            y[neighbour_indices][..., None] == np.arange(output_count) if y.ndim == 1 else y[neighbour_indices]
        ).mean(axis=1)

    def _fit(self, rows: Rows) -> tuple:
        """Return the cache key, centre, inverse scale, scaled points, their half squared norms, and the labels."""
        X = rows.X.reshape(len(rows), -1).astype(float)
        low, center, high = np.quantile(np.where(np.isfinite(X), X, 0), [0.01, 0.5, 0.99], axis=0)
        inverse_scale = 1 / np.where(high > low, high - low, np.inf)
        points = _scale_features(X, center, inverse_scale)
        return (
            (self.replay_buffer.seen_count, len(self.replay_buffer)),
            center,
            inverse_scale,
            points,
            np.square(points).sum(axis=1) / 2,
            rows.y.copy(),
        )


def _scale_features(X: np.ndarray, center: np.ndarray, inverse_scale: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.clip((pad_columns(X.reshape(len(X), -1), len(center)) - center) * inverse_scale, -2, 2))


class RehearsePolicy(RestorePolicy, tag="rehearse"):
    """The paper's policy: store no weights, and retrain the active model on a recurring concept's buffer."""

    stores_weights = False

    def store_state(self, state: ModelState, replay_buffer: ReplayBuffer) -> KNeighboursState:
        return KNeighboursState(replay_buffer)

    def restore_state(
        self, stored_state: ModelState, active_state: ModelState, replay_buffer: ReplayBuffer, rng: np.random.Generator
    ) -> ModelState:
        """Train `active_state` on `replay_buffer` until the loss stops falling, and return it."""
        previous_loss = np.inf
        for _ in range(MAX_REHEARSAL_EVALUATIONS if len(replay_buffer) else 0):
            self.learner.set_schedule_position(active_state, 0)
            for _ in range(STEPS_PER_EVALUATION):
                self.learner.learn(
                    active_state, replay_buffer.sample(DEFAULT_BLOCK_SIZE, rng), replay_buffer, rng, step_count=1
                )
            rows = replay_buffer.get_rows()[:EVALUATION_ROWS]
            loss = self.task.compute_losses(self.learner.predict([active_state], rows.X)[:, 0], rows.y).mean()
            if loss > EARLY_STOPPING_LOSS_RATIO * previous_loss:
                break
            previous_loss = loss
        return active_state

    def predict(self, states: Sequence[ModelState], X: np.ndarray, output_count: int) -> np.ndarray:
        is_stored = np.array([isinstance(state, KNeighboursState) for state in states])
        predictions = np.empty((len(X), len(states), output_count))
        if not is_stored.all():
            predictions[:, ~is_stored] = self.learner.predict(
                [states[k] for k in np.flatnonzero(~is_stored).tolist()], X
            )
        for k in np.flatnonzero(is_stored).tolist():
            predictions[:, k] = states[k].predict(X, output_count)
        return predictions

    def estimate_distances(self, stored_state: KNeighboursState, output_count: int) -> np.ndarray | None:
        if not len(stored_state.replay_buffer):
            return None
        rows = stored_state.replay_buffer.get_rows()[:EVALUATION_ROWS]
        predictions = stored_state.predict(rows.X, output_count, skip_count=1)
        _, distances = self.task.compute_errors(predictions[:, None], rows.y)
        return distances[:, 0]


FORGETTING_POLICIES = {"restore": RestorePolicy, "rehearse": RehearsePolicy}
