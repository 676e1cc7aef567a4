"""The operations that differ between classification and regression, so that learners and methods are task-agnostic."""

import math
from collections.abc import Callable

import numpy as np

from ocl_recur import measure
from ocl_recur.core.jit import as_kernel_array, entry_kernel, kernel
from ocl_recur.state import Stateful

Distance = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""`dist(y, ŷ)` on encoded labels. It broadcasts its arguments like the distances in `ocl_recur.measure`."""


@kernel(fastmath={"reassoc", "contract", "arcp"})
def compute_row_softmax(logits: np.ndarray, probabilities: np.ndarray) -> None:
    """Write the softmax of the 1-D array `logits` to `probabilities`, which may be the same array."""
    max_logit, total = logits[0], 0.0
    for logit in logits:
        max_logit = max(max_logit, logit)
    for index in range(len(logits)):
        probabilities[index] = np.exp(logits[index] - max_logit)
        total += probabilities[index]
    for index in range(len(logits)):
        probabilities[index] /= total


@entry_kernel
def _compute_softmax_rows(logits: np.ndarray, probabilities: np.ndarray) -> None:
    for i in range(len(logits)):
        for k in range(logits.shape[1] if logits.shape[2] else 0):
            compute_row_softmax(logits[i, k], probabilities[i, k])


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of `logits` along the last axis, as float64."""
    if logits.ndim != 3:
        return compute_softmax(logits.reshape(1, math.prod(logits.shape[:-1]), logits.shape[-1])).reshape(logits.shape)
    _compute_softmax_rows(as_kernel_array(logits), probabilities := np.empty(logits.shape))
    return probabilities


@kernel
def find_top_classes(predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the argmax and the maximum of the last of three axes, which NumPy is slow to reduce if it is short."""
    classes, confidences = np.empty(predictions.shape[:2], np.int64), np.empty(predictions.shape[:2])
    for i in range(len(predictions)):
        for k in range(predictions.shape[1]):
            best = 0
            for c in range(predictions.shape[2]):
                best = c if predictions[i, k, c] > predictions[i, k, best] else best
            classes[i, k], confidences[i, k] = best, predictions[i, k, best]
    return classes, confidences


class Classification(Stateful, tag="classification"):
    """A task whose outputs are class probabilities. `distance` overrides the 0/1 distance in the error measure."""

    is_classification = True

    def __init__(self, distance: Distance | None = None) -> None:
        self.distance = distance

    def count_required_outputs(self, y: np.ndarray) -> list[int]:
        """Return the number of outputs needed to represent each label, which is 0 for an unlabelled row."""
        return [class_index + 1 for class_index in y.tolist()]

    def apply_output_activation(self, logits: np.ndarray) -> np.ndarray:
        """Convert a network's raw outputs to predictions."""
        return compute_softmax(logits)

    def compute_losses(self, predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the cross-entropy of each row."""
        return -np.log(np.maximum(predictions[np.arange(len(y)), y], np.finfo(float).tiny))

    def compute_errors(self, predictions: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the error measure and the distance for labelled rows, each of shape (rows, states).

        `predictions` has shape (rows, states, outputs).
        """
        classes, confidences = find_top_classes(as_kernel_array(predictions))
        distance = (self.distance or measure.zero_one)(y[:, None], classes)
        return measure.err(confidences, distance), distance


class Regression(Stateful, tag="regression"):
    """A task whose outputs are real values or vectors, with confidence 1. `distance` overrides the Euclidean one."""

    is_classification = False

    def __init__(self, distance: Distance | None = None) -> None:
        self.distance = distance

    def count_required_outputs(self, y: np.ndarray) -> list[int]:
        return [0 if math.isnan(sum(target)) else len(target) for target in y.tolist()]

    def apply_output_activation(self, logits: np.ndarray) -> np.ndarray:
        return logits.astype(float)

    def compute_losses(self, predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the Euclidean distance between each row's prediction and target."""
        return measure.norm(y, predictions)

    def compute_errors(self, predictions: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distance = (self.distance or measure.norm)(y[:, None], predictions)
        return measure.err(1.0, distance), distance


Task = Classification | Regression
