"""A fixed-size feature space for distances between rows of any width and scale, with or without missing values."""

import numpy as np
from scipy.spatial.distance import cdist

from ocl_recur.preprocessing.sketch import CountSketch
from ocl_recur.state import Stateful

DIMENSION_COUNT = 32  # few enough for a covariance matrix to be estimated from a few hundred rows


class Space(Stateful, tag="space"):
    """Maps rows to points: a `CountSketch`, summed or zero-padded to `DIMENSION_COUNT` columns.

    The width is fixed, so stored points never need resizing when new features appear.

    >>> space, X = Space(), np.array([[1e9, np.nan], [2e9, 5e-9], [3e9, 7e-9]])
    >>> space.update(X)
    >>> space(X).shape, space.used_dimension_count, bool(np.abs(space(X)).max() < 3)
    ((3, 32), 2, True)
    """

    def __init__(self) -> None:
        self.sketch = CountSketch()
        self.used_dimension_count = 0
        """The number of leading coordinates that can be non-zero."""

    def update(self, X: np.ndarray) -> None:
        """Update the scaling statistics with the rows `X`."""
        self.sketch.update_statistics(flatten_rows(X))
        self.used_dimension_count = max(self.used_dimension_count, min(X[0].size, DIMENSION_COUNT))

    def __call__(self, X: np.ndarray) -> np.ndarray:
        sketch, points = self.sketch(flatten_rows(X)), np.zeros((len(X), DIMENSION_COUNT))
        for start in range(0, sketch.shape[1], DIMENSION_COUNT):
            column_block = sketch[:, start : start + DIMENSION_COUNT]
            points[:, : column_block.shape[1]] += column_block
        return points


def compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the pairwise squared Euclidean distances.

    `cdist` computes each pair separately, so a row's distances do not depend on the other rows in the call.
    """
    return cdist(first, second, "sqeuclidean")


def flatten_rows(X: np.ndarray) -> np.ndarray:
    """Return `X` as a contiguous float64 array of rows × features."""
    table = np.ascontiguousarray(X.reshape(len(X), X[:1].size), float)
    # Rows of another dtype are a module's inputs, which have not been checked for infinities.
    return table if X.dtype == float else np.where(np.isinf(table), np.nan, table)
