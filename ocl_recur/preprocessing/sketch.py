"""Feature hashing: projections of rows with any width and scale onto a small, fixed feature space."""

import math
from functools import lru_cache

import numpy as np

from ocl_recur.core.jit import kernel
from ocl_recur.preprocessing import scaling
from ocl_recur.state import Stateful

SKETCH_WIDTH = 64  # wider rows are summed into this many columns with random signs
MAX_HASHED_FEATURES = 2048  # the maximum input width of the experts and the router
SLOW_DRIFT_FRACTION = 0.35  # a column that drifted in more than this fraction of batches has slow covariate drift
# Multiplies the drift variance, so that even the mean of an entire window is uninformative.
SLOW_DRIFT_NOISE_FACTOR = 1000.0
MIN_CONFIRMATION_BATCHES, CONFIRMED_SLOW_DRIFT_FRACTION = 30, 0.55  # stricter thresholds that confirm slow drift
SLOW_DRIFT_DECAY_RATE = 0.1  # the fraction of the slow drift statistics that each update discards
SCALER_FREEZE_BLOCKS = 4  # the scaler is then fixed, because a later update would resemble concept drift
MIN_ABSENT_ROWS = 16  # a feature without a value in a block of at least this many rows is considered absent
SOFT_CLIP_LIMIT = 2.0  # the bound of the softsign clipping; heavy tails would distort the covariance estimates


class CountSketch(Stateful, tag="sketch"):
    """Scales and soft-clips rows, and projects them onto at most `SKETCH_WIDTH` columns for drift detection."""

    def __init__(self) -> None:
        self.scaler_state = scaling.create_scaler_state(0)
        self.signs = np.ones(0)
        self.drift_excluded_mask = np.zeros(SKETCH_WIDTH, bool)
        """Columns that depend on time rather than on the concept, and would make every stored concept mismatch."""
        self.slow_drift_statistics = np.zeros((3, SKETCH_WIDTH))
        """Three decayed sums for each column: batches observed, batches with slow drift, and drift variance."""

    @property
    def slow_drift_noise(self) -> np.ndarray:
        """The noise variance that makes each slowly drifting column uninformative. It is 0 for other columns."""
        batch_counts, drift_counts, variance_sums = self.slow_drift_statistics
        has_slow_drift = drift_counts > SLOW_DRIFT_FRACTION * batch_counts
        return np.where(has_slow_drift, SLOW_DRIFT_NOISE_FACTOR * variance_sums / np.maximum(drift_counts, 1), 0)

    @property
    def confirmed_slow_drift_count(self) -> int:
        """The number of columns whose slow drift passes the confirmation thresholds."""
        batch_counts, drift_counts, _ = self.slow_drift_statistics
        is_mostly_drifting = drift_counts > CONFIRMED_SLOW_DRIFT_FRACTION * batch_counts
        return int(np.count_nonzero((batch_counts > MIN_CONFIRMATION_BATCHES) & is_mostly_drifting))

    def update_slow_drift(self, drift_estimate: tuple[int, np.ndarray]) -> bool:
        """Add `drift_estimate`, a batch count and each column's drift variance, to the slow drift statistics.

        Return whether the set of slowly drifting columns or the number of confirmed ones changed.
        """
        batch_count, variance = drift_estimate
        previous_mask, previous_count = self.slow_drift_noise > 0, self.confirmed_slow_drift_count
        self.slow_drift_statistics[:, : len(variance)] += (
            batch_count * np.array([np.ones(len(variance)), variance > 0, variance])
            - SLOW_DRIFT_DECAY_RATE * (batch_count > 0) * self.slow_drift_statistics[:, : len(variance)]
        )
        return (
            bool((previous_mask != (self.slow_drift_noise > 0)).any())
            or previous_count != self.confirmed_slow_drift_count
        )

    def update_statistics(self, X: np.ndarray, has_stored_concepts: bool = False) -> bool:
        """Update the scaler with the block `X`, and return whether a column was added to `drift_excluded_mask`.

        Columns are excluded only if `X` has at most `SKETCH_WIDTH` features, so that each has its own column.
        """
        if (new_feature_count := X.shape[1] - len(self.signs)) > 0:
            self.scaler_state = scaling.resize_scaler_state(
                self.scaler_state, self.scaler_state.shape[1] + new_feature_count
            )
            self.signs = np.sign(np.random.default_rng(0).random(X.shape[1]) - 0.5)
        return _update_statistics(self.scaler_state, self.drift_excluded_mask, X, has_stored_concepts)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        """Return the sketch of `X`, of shape (rows, at most `SKETCH_WIDTH`). Missing values contribute 0."""
        return _compute_sketch(
            X, self.scaler_state[scaling.CENTER], self.scaler_state[scaling.INVERSE_SCALE], self.signs
        )


@kernel
def _update_statistics(
    scaler_state: np.ndarray, excluded_mask: np.ndarray, X: np.ndarray, has_stored_concepts: bool
) -> bool:
    """Update the scaler, and exclude each feature that has become absent or first varies after concepts were stored.

    Return whether `excluded_mask` changed.
    """
    inverse_scale = scaler_state[scaling.INVERSE_SCALE]
    varying_mask = inverse_scale > 0
    scaling.update_scaler_state(scaler_state, X, False, float(SCALER_FREEZE_BLOCKS))
    has_changed = False
    for j in range(X.shape[1] if X.shape[1] <= SKETCH_WIDTH else 0):
        is_absent = varying_mask[j] and len(X) >= MIN_ABSENT_ROWS and np.isnan(X[0, j]) and np.isnan(X[:, j]).all()
        if not excluded_mask[j] and (
            is_absent or (has_stored_concepts and inverse_scale[j] > 0 and not varying_mask[j])
        ):
            excluded_mask[j] = has_changed = True
    return has_changed


@kernel(fastmath={"contract", "nsz", "arcp"})
def _compute_sketch(X: np.ndarray, center: np.ndarray, inverse_scale: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Scale, soft-clip and sign each value, and add feature j to column `j % SKETCH_WIDTH`."""
    feature_count = min(X.shape[1], len(signs))
    sketch, clipped = np.zeros((len(X), min(len(signs), SKETCH_WIDTH))), np.empty(feature_count)
    for i in range(len(X)):
        row, sketch_row = X[i], sketch[i]
        for j in range(feature_count):
            z = (row[j] - center[j]) * inverse_scale[j]
            z /= 1 + abs(z) / SOFT_CLIP_LIMIT
            clipped[j] = signs[j] * z if z == z else 0.0
        for start in range(0, feature_count, SKETCH_WIDTH):
            part = clipped[start : start + SKETCH_WIDTH]
            for j in range(len(part)):
                sketch_row[j] += part[j]
    return sketch


def hash_features(X: np.ndarray, max_width: int = MAX_HASHED_FEATURES) -> np.ndarray:
    """Flatten the rows of `X` to float64. Wider rows are summed into `max_width` columns with random signs."""
    if X.ndim == 2 and X.shape[1] <= max_width:
        return X.astype(float, copy=False)
    X = X.reshape(len(X), math.prod(X.shape[1:]))
    if X.shape[1] <= max_width:
        return X.astype(float)
    signed, remainder = np.where(X == X, X, 0) * _get_random_signs(X.shape[1]), X.shape[1] % max_width
    hashed = signed[:, : X.shape[1] - remainder].reshape(len(X), -1, max_width).sum(axis=1, dtype=float)
    hashed[:, :remainder] += signed[:, X.shape[1] - remainder :]
    return hashed


@lru_cache(maxsize=8)
def _get_random_signs(count: int) -> np.ndarray:
    return np.where(np.random.default_rng(0).random(count) < 0.5, np.float32(-1), np.float32(1))
