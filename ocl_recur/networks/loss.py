"""Losses and penalties as plain data, which both the numba kernels and the torch backend evaluate."""

from typing import NamedTuple

import numpy as np

MIN_NOISY_LABEL_WEIGHT = 0.1  # lower bound on a label's weight, so that a confidently wrong state can still learn
# Huber's delta, in upper quartiles of a batch's absolute errors: clips only outliers, at any target scale.
HUBER_DELTA_FACTOR = 2.0


class LossSpec(NamedTuple):
    """A weighted sum of per-row losses: cross-entropy for classification, and Huber loss for regression."""

    y: np.ndarray
    sample_weights: np.ndarray | None = None
    """The weight of each row's loss. The default is 1 / batch size."""
    label_noise: float = 0.0
    """Changes a row's loss to `-log(p + label_noise * f)`, where p is the predicted probability of its class, and f is
    that class's frequency in the batch: a rare label is seldom noise.
    """
    distillation_targets: np.ndarray | None = None
    """Earlier outputs. Their mean squared difference from the current outputs is added to the loss, weighted per row by
    `distillation_weights`. An output with a missing or NaN target is penalized only above the row's lowest target.
    """
    distillation_weights: np.ndarray | None = None


class QuadraticPenalty(NamedTuple):
    """The penalty `strength` / 2 · Σ `importance` · (θ − `anchor`)² on the flat weights θ.

    The arrays must not be modified in place, because their device copies are cached by array identity.
    """

    anchor: np.ndarray
    importance: np.ndarray
    strength: float
