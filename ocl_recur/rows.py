"""`Rows`, the batch of encoded rows that methods, learners and buffers exchange, and functions to concatenate them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from ocl_recur.state import Stateful

UNLABELLED = -1
MAX_ENTITIES = 2**17  # stored at once; beyond that, the one that has been idle for longest is evicted
_get_fields = attrgetter("X", "y", "row", "note", "weight", "sparse", "entity")
_get_optional_fields = attrgetter("note", "weight", "sparse", "entity")


@dataclass
class Rows(Stateful, tag="rows"):
    """A batch of encoded rows, in arrival order. The arrays must be treated as read-only."""

    X: np.ndarray
    """The unscaled inputs.

    For the built-in network: float64 of shape (rows, features), with NaN for missing values, including those before a
    feature's first occurrence. For a user's module: the original row shape, and the dtype that the module accepts.
    """
    y: np.ndarray
    """The labels.

    For classification: int64 class indices in order of first occurrence, or `UNLABELLED`. For regression: float64 of
    shape (rows, targets), with NaN for a missing target.
    """
    row: np.ndarray
    """The stream index of each row. A delayed label is a second entry with the index of its original row."""
    note: np.ndarray | None = None
    """Auxiliary values that a learner stores with each row, such as the logits of DER++. Shape (rows, any width)."""
    weight: np.ndarray | None = None
    """The sample weights, or None if all are 1."""
    sparse: np.ndarray | None = None
    """Categories, words and rare features, whether or not they have a column in `X`.

    Each row holds (key, value) pairs followed by NaN padding. A key is an integer below 2³². Replay buffers do not
    store this field.
    """
    entity: np.ndarray | None = None
    """The int64 id of each row's entity, such as its shop or machine. None is equivalent to all 0.

    Ids count from 0 in order of first occurrence. `id % MAX_ENTITIES` is a dense slot for the entity's state. An entity
    that takes over the slot of an evicted one has a different id. Replay buffers do not store this field.
    """

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, index: slice | np.ndarray) -> "Rows":
        optional = [None if column is None else column[index] for column in _get_optional_fields(self)]
        return Rows(self.X[index], self.y[index], self.row[index], *optional)

    def take(self, indices: np.ndarray) -> "Rows":
        """Return the rows at the integer `indices`. Equivalent to `self[indices]`, and about three times as fast."""
        optional = [None if column is None else column.take(indices, 0) for column in _get_optional_fields(self)]
        return Rows(self.X.take(indices, 0), self.y.take(indices, 0), self.row.take(indices), *optional)

    @property
    def labelled(self) -> np.ndarray:
        """A boolean mask of the rows that have a label."""
        return self.y >= 0 if self.y.ndim == 1 else ~np.isnan(self.y).any(axis=1)


def pad_columns(array: np.ndarray, width: int) -> np.ndarray:
    """Return `array` truncated or padded with NaN to `width` columns. An array of that width is not copied."""
    if array.shape[1] == width:
        return array
    padded = np.full((len(array), width), np.nan, array.dtype)
    padded[:, : array.shape[1]] = array[:, :width]
    return padded


def concatenate_padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate `arrays` along the first axis, padding narrower ones with NaN columns."""
    try:
        return np.concatenate(arrays)
    except ValueError:  # rare, and comparing the widths first would cost more than the copy
        width = max(array.shape[1] for array in arrays)
        return np.concatenate([pad_columns(array, width) for array in arrays])


def joined(parts: Sequence[Rows]) -> Rows:
    """Concatenate batches of rows into a new `Rows`.

    Parameters
    ----------
    parts
        The batches, in order. Narrower ones are padded with NaN columns.
    """
    X, y, row_indices, auxiliary, weights, sparse, entities = zip(*map(_get_fields, parts), strict=True)
    return Rows(
        concatenate_padded(X),
        concatenate_padded(y),
        np.concatenate(row_indices),
        _concatenate_optional(auxiliary, row_indices, lambda row_count: np.empty((row_count, 0), np.float32)),
        _concatenate_optional(weights, row_indices, np.ones),
        concatenate_sparse(sparse, row_indices),
        _concatenate_optional(entities, row_indices, lambda row_count: np.zeros(row_count, np.int64)),
    )


def concatenate_sparse(arrays: Sequence[np.ndarray | None], row_indices: Sequence[np.ndarray]) -> np.ndarray | None:
    """Concatenate the `Rows.sparse` arrays of several batches, or return None if all are None.

    `row_indices` holds each batch's `Rows.row`, which gives the length of a batch whose array is None.
    """
    return _concatenate_optional(arrays, row_indices, lambda row_count: np.empty((row_count, 0)))


def _concatenate_optional(
    arrays: Sequence, row_indices: Sequence[np.ndarray], create_default: Callable[[int], np.ndarray]
) -> np.ndarray | None:
    """Concatenate `arrays`, replacing each None with `create_default(row_count)`. Return None if all are None."""
    for candidate in arrays:
        if candidate is not None:
            pairs = zip(arrays, row_indices, strict=True)
            return concatenate_padded([create_default(len(rows)) if array is None else array for array, rows in pairs])
    return None
