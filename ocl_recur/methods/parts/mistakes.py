"""A bounded error and discrete classes for both tasks, so that one method serves classification and regression."""

import numpy as np

from ocl_recur import measure
from ocl_recur.preprocessing import scaling
from ocl_recur.preprocessing.sketch import CountSketch
from ocl_recur.state import Stateful

MAX_NEAR_MISS_ERROR = 0.5  # a regression prediction with a smaller error is assigned the target's class
TERCILE_EDGES = (-0.35, 0.35)  # of a normal distribution, after the soft clipping of `CountSketch`


class ErrorMetric(Stateful, tag="mistakes"):
    """A per-row error in [0, 1]: the 0/1 loss, or the squared error over the target variance, clipped at 1.

    A regressor's accuracy is therefore close to its R², and thresholds tuned for classifiers apply to it too.

    >>> metric, y = ErrorMetric(is_classification=False), np.tile([[90.0], [110.0]], (8, 1))
    >>> metric.update(y)
    >>> metric.compute_errors(np.array([[[90.0], [95.0], [500.0]]]), y[:1]).round(1)
    array([[0. , 0.1, 1. ]])
    """

    def __init__(self, is_classification: bool) -> None:
        self.is_classification = is_classification
        self.target_scaler_state = np.empty(0)
        self.target_sketch = None if is_classification else CountSketch()

    def update(self, y: np.ndarray) -> None:
        """Update the scale of regression targets with `y`. Each target must be passed only once."""
        if self.target_sketch and len(y):
            if not self.target_scaler_state.size:
                self.target_scaler_state = scaling.create_scaler_state(y.shape[1])
            scaling.update_scaler_state(self.target_scaler_state, np.ascontiguousarray(y), False, np.inf)
            self.target_sketch.update_statistics(np.ascontiguousarray(y))

    def compute_errors(self, predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the errors, as rows × models, of `predictions` with shape rows × models × outputs."""
        if self.is_classification:
            return predictions.argmax(axis=-1) != y[:, None]
        return self._normalize_errors(measure.norm(y[:, None], predictions))

    def compute_disagreement(self, predictions: np.ndarray) -> np.ndarray:
        """Return, as models × models, the mean error of each model with the other's predictions as the targets."""
        if self.is_classification:
            classes = predictions.argmax(axis=-1)
            return (classes[:, :, None] != classes[:, None]).mean(axis=0)
        return self._normalize_errors(measure.norm(predictions[:, :, None], predictions[:, None])).mean(axis=0)

    def discretize_targets(self, y: np.ndarray) -> np.ndarray:
        """Return class labels unchanged, and regression targets as their tercile (0, 1 or 2) on a fixed scale."""
        if self.target_sketch is None:
            return y
        levels = self.target_sketch(np.ascontiguousarray(y.reshape(-1, y.shape[-1]))).sum(axis=1) / np.sqrt(y.shape[-1])
        return np.digitize(levels, TERCILE_EDGES).reshape(y.shape[:-1])

    def discretize_predictions(self, predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the predicted classes, as rows × models.

        A regression prediction gets its tercile, or the target's if its error is below `MAX_NEAR_MISS_ERROR`.
        """
        if self.is_classification:
            return predictions.argmax(axis=-1)
        return np.where(
            self.compute_errors(predictions, y) < MAX_NEAR_MISS_ERROR,
            self.discretize_targets(y)[:, None],
            self.discretize_targets(predictions),
        )

    def _normalize_errors(self, distances: np.ndarray) -> np.ndarray:
        """Return the squared ratio of `distances` to the scale of the targets, clipped at 1."""
        target_scale = max(
            float(np.hypot.reduce(self.target_scaler_state[scaling.SCALE], initial=0.0)), scaling.EPSILON
        )
        return (np.minimum(distances, target_scale) / target_scale) ** 2
