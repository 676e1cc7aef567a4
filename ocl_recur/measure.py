"""The error-based measure of Bugnicourt, Mokadem, Morvan and Bebeshina, computed before training on a row."""

import numpy as np
from numpy.typing import ArrayLike


def zero_one(y: ArrayLike, y_pred: ArrayLike) -> np.ndarray:
    """Return the 0/1 distance between class labels (eq. 4).

    Parameters
    ----------
    y
        The true values.
    y_pred
        The predictions.
    """
    return np.not_equal(y, y_pred).astype(float)


def absolute(y: ArrayLike, y_pred: ArrayLike) -> np.ndarray:
    """Return the absolute difference between real numbers (eq. 3).

    Parameters
    ----------
    y
        The true values.
    y_pred
        The predictions.
    """
    return np.abs(np.subtract(y, y_pred))


def norm(y: ArrayLike, y_pred: ArrayLike) -> np.ndarray:
    """Return the Euclidean distance between vectors along the last axis (eq. 3).

    Parameters
    ----------
    y
        The true values.
    y_pred
        The predictions.
    """
    return np.sqrt(np.square(absolute(y, y_pred)).sum(axis=-1))


def err(confidence: ArrayLike, distance: ArrayLike) -> np.ndarray:
    """Return the confidence-weighted error `p · dist(y, ŷ)` (eq. 6).

    It is 0 for a correct prediction, and largest for an incorrect prediction with high confidence.

    Parameters
    ----------
    confidence
        The probability `p` of each prediction; 1 in regression.
    distance
        The distance between each prediction and its label.

    Examples
    --------
    >>> err(0.7, zero_one([0, 1], [0, 0]))
    array([0. , 0.7])
    """
    return np.multiply(confidence, distance)


def window_weights(size: int) -> np.ndarray:
    """Return the window weights for eq. 7, oldest row first.

    The paper does not specify them. These increase linearly towards the newest row and sum to 1.

    Parameters
    ----------
    size
        The number of rows in the window.
    """
    if size < 1:
        raise ValueError(f"size must be at least 1; got {size}")
    return np.arange(1, size + 1) / (size * (size + 1) / 2)


def weighted_window(errors: ArrayLike, weights: ArrayLike) -> np.ndarray:
    """Return `Err(S, W)` (eq. 7) for the window that ends at each row. Rows before the first have an error of 0.

    Parameters
    ----------
    errors
        Each row's `err`.
    weights
        One weight for each row of the window, oldest first.

    Examples
    --------
    >>> weighted_window([0.9, 0, 0, 0.3], window_weights(2))
    array([0.6, 0.3, 0. , 0.2])
    """
    values = np.asarray(errors, float)
    return np.convolve(values, np.asarray(weights, float)[::-1])[: len(values)] if len(values) else values


def model_shift(before: ArrayLike, after: ArrayLike) -> float:
    """Return the model shift (eq. 8): the signed sum over a test set of `err` after training minus `err` before.

    Parameters
    ----------
    before
        Each test row's `err` before training.
    after
        Each test row's `err` after training.

    Examples
    --------
    >>> model_shift(before=[0.75, 0.5], after=[0.0, 0.75])
    -0.5
    """
    return float(np.subtract(after, before).sum())
