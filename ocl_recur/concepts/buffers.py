"""Bounded replay buffers of labelled rows, which differ only in their replacement policy."""

from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from ocl_recur.concepts.byte_images import decode_pixels, encode_pixels, find_pixel_divisor
from ocl_recur.core.jit import as_kernel_array, entry_kernel
from ocl_recur.core.validation import check_integer
from ocl_recur.rows import Rows, joined, pad_columns
from ocl_recur.state import Stateful

EMPTY_ROWS = Rows(np.empty((0, 0)), np.empty(0, np.int64), np.empty(0, np.int64))


class ReplayMemory(Protocol):
    """The interface through which a learner reads stored rows."""

    def __len__(self) -> int: ...

    def sample(self, count: int, rng: np.random.Generator) -> Rows:
        """Return `count` rows, drawn with replacement. The memory must not be empty."""

    def get_rows(self) -> Rows:
        """Return all rows, as a view that a later write invalidates. The memory must not be empty."""


class ReplayBuffer(Stateful, tag="buffer-base"):
    """Base class of buffers that hold at most `capacity` rows. Storage is allocated as rows are added."""

    def __init__(self, capacity: int) -> None:
        self.capacity = check_integer("capacity", capacity, max_value=None)
        self.seen_count = 0
        """The number of rows passed to `add`, stored or not."""
        self.size = 0
        self.storage: Rows | None = None
        self.pixel_divisor: int | None = None
        """Set while `storage.X` holds images as bytes, which are divided by this on reading."""
        self.is_budgeted = False
        """Whether `allocate_budget` sets the capacity."""

    def __len__(self) -> int:
        return self.size

    def get_rows(self) -> Rows:
        return self._decode_rows(self.get_encoded_rows())

    def get_encoded_rows(self) -> Rows:
        """Return all rows like `get_rows`, but with images as they are stored. It is for reading the other columns."""
        return EMPTY_ROWS if self.storage is None else self.storage[: len(self)]

    def sample(self, count: int, rng: np.random.Generator) -> Rows:
        return self.take(self.sample_indices(count, rng))

    def sample_indices(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return the indices in `storage` of `count` rows, drawn with replacement."""
        return (rng.random(count) * self.size).astype(np.intp)

    def take(self, indices: np.ndarray) -> Rows:
        """Return a copy of the rows of `get_rows()` at `indices`."""
        assert self.storage is not None
        return self._decode_rows(self.storage.take(indices))

    def add(self, new_rows: Rows, rng: np.random.Generator) -> None:
        """Append `new_rows` until the buffer is full, and apply the replacement policy to the remaining ones."""
        free_count = self.capacity - len(self)
        new_rows = new_rows if new_rows.sparse is None else replace(new_rows, sparse=None)
        if 0 < free_count < len(new_rows):
            self.add(new_rows[:free_count], rng)
            self.add(new_rows[free_count:], rng)
        elif len(new_rows):
            new_rows = self._encode_rows(new_rows) if new_rows.X.ndim > 2 else new_rows
            storage = self._reserve_storage(new_rows)
            if free_count:
                indices = np.arange(self.size, self.size + len(new_rows))
                self.size += len(new_rows)
            else:
                indices = self._select_replacement_indices(new_rows, rng)
            self.seen_count += len(new_rows)
            _write_rows(storage, indices, new_rows)

    def resize(self, capacity: int) -> None:
        """Set the capacity. If more rows are stored, remove those with the lowest retention priority."""
        if self.size > capacity:
            delete_mask, seen_count = np.zeros(self.size, bool), self.seen_count
            # The seed depends on this buffer alone, so the order in which buffers are resized does not matter.
            priorities = self._compute_retention_priorities(np.random.default_rng([seen_count, capacity]))
            delete_mask[np.argsort(priorities)[:-capacity]] = True
            self.remove_rows(delete_mask)
            self.seen_count, self.storage = seen_count, self.get_encoded_rows().take(np.arange(capacity))
        self.capacity = capacity

    def _compute_retention_priorities(self, rng: np.random.Generator) -> np.ndarray:
        """Return a priority for each stored row. `resize` removes the lowest first."""
        return rng.random(self.size)

    def pad_features(self, feature_count: int) -> None:
        """Pad the stored rows with NaN to `feature_count` columns."""
        if self.storage is not None and self.storage.X.ndim == 2 and self.storage.X.shape[1] < feature_count:
            self.storage.X = pad_columns(self.storage.X, feature_count)

    def remove_since(self, start_row: int) -> None:
        """Remove the rows whose stream position is `start_row` or later."""
        self.remove_rows(self.get_encoded_rows().row >= start_row)

    def remove_rows(self, delete_mask: np.ndarray) -> None:
        """Remove the rows of `get_rows()` where `delete_mask` is true, and reduce `seen_count` in proportion."""
        if self.storage is None or not delete_mask.any():
            return
        size = self.size - int(delete_mask.sum())
        _write_rows(
            self.storage, np.flatnonzero(delete_mask[:size]), self.storage[size + np.flatnonzero(~delete_mask[size:])]
        )
        self.seen_count, self.size = self.seen_count * size // self.size, size

    def __getstate__(self) -> dict[str, Any]:
        # Omit the unused part of the storage, which may still contain removed rows.
        return super().__getstate__() | {"storage": None if self.storage is None else self.get_encoded_rows()}

    def _decode_rows(self, rows: Rows) -> Rows:
        return rows if self.pixel_divisor is None else replace(rows, X=decode_pixels(rows.X, self.pixel_divisor))

    def _encode_rows(self, new_rows: Rows) -> Rows:
        """Return `new_rows` as they are to be stored. If bytes cannot hold them, convert the storage to floats."""
        if self.storage is None:
            self.pixel_divisor = find_pixel_divisor(new_rows.X)
        if self.pixel_divisor is None:
            return new_rows
        if (pixels := encode_pixels(new_rows.X, self.pixel_divisor)) is not None:
            return replace(new_rows, X=pixels)
        assert self.storage is not None
        self.storage, self.pixel_divisor = self._decode_rows(self.storage), None
        return new_rows

    def _select_replacement_indices(self, new_rows: Rows, rng: np.random.Generator) -> np.ndarray:
        """Return the index in the full buffer that each new row overwrites, or -1 to discard the row."""
        raise NotImplementedError

    def _reserve_storage(self, new_rows: Rows) -> Rows:
        """Grow the storage to fit the count and the columns of `new_rows`, and return it."""
        storage = new_rows[:0] if self.storage is None else self.storage
        required_size = min(self.size + len(new_rows), self.capacity)
        extra_size = min(2 * required_size, self.capacity) - len(storage) if required_size > len(storage) else 0
        has_new_columns = (
            (new_rows.weight is not None and storage.weight is None)
            or _get_auxiliary_width(new_rows) > _get_auxiliary_width(storage)
            or new_rows.X.shape[1] > storage.X.shape[1]
        )
        if extra_size or has_new_columns:
            placeholder_rows = new_rows[np.zeros(extra_size, np.intp)]
            storage = joined([storage, placeholder_rows])
        self.storage = storage
        return storage


def _write_rows(storage: Rows, indices: np.ndarray, new_rows: Rows) -> None:
    """Overwrite `storage[indices]` with `new_rows`. A negative index discards its row.

    Missing columns become NaN, and missing weights 1.
    """
    X = new_rows.X
    if storage.weight is storage.note is None and X.ndim == 2 and X.dtype == storage.X.dtype == float:
        source = as_kernel_array(X), as_kernel_array(new_rows.y), as_kernel_array(new_rows.row)
        _copy_rows(*source, indices, storage.X, storage.y, storage.row)
        return
    if not (is_kept := indices >= 0).all():
        new_rows, indices = new_rows[is_kept], indices[is_kept]
    storage.X[indices] = pad_columns(new_rows.X, storage.X.shape[1])
    storage.y[indices], storage.row[indices] = new_rows.y, new_rows.row
    if storage.weight is not None:
        storage.weight[indices] = 1.0 if new_rows.weight is None else new_rows.weight
    if storage.note is not None:
        storage.note[indices] = np.nan if new_rows.note is None else pad_columns(new_rows.note, storage.note.shape[1])


@entry_kernel
def _copy_rows(
    X: np.ndarray,
    y: np.ndarray,
    row_indices: np.ndarray,
    indices: np.ndarray,
    stored_X: np.ndarray,
    stored_y: np.ndarray,
    stored_row_indices: np.ndarray,
) -> None:
    """`_write_rows` for a table, in one call instead of NumPy's seven."""
    y_width, labels, stored_labels = y.size // max(len(y), 1), y.flat, stored_y.flat
    for i, index in enumerate(indices):
        if index >= 0:
            for j in range(stored_X.shape[1]):
                stored_X[index, j] = X[i, j] if j < X.shape[1] else np.nan
            for j in range(y_width):
                stored_labels[index * y_width + j] = labels[i * y_width + j]
            stored_row_indices[index] = row_indices[i]


def _get_auxiliary_width(rows: Rows) -> int:
    return 0 if rows.note is None else rows.note.shape[1]


class ReservoirSamplingBuffer(ReplayBuffer, tag="reservoir"):
    """Keeps a uniform sample of all rows added (Vitter's algorithm R)."""

    def _select_replacement_indices(self, new_rows: Rows, rng: np.random.Generator) -> np.ndarray:
        seen_counts = np.arange(self.seen_count + 1, self.seen_count + len(new_rows) + 1)
        indices = (rng.random(len(new_rows)) * seen_counts).astype(np.intp)
        indices[indices >= self.capacity] = -1
        return indices


class FifoBuffer(ReplayBuffer, tag="most-recent"):
    """Keeps the latest rows."""

    def _select_replacement_indices(self, new_rows: Rows, rng: np.random.Generator) -> np.ndarray:
        oldest_first = np.argsort(self.get_encoded_rows().row, kind="stable")
        return oldest_first[np.arange(len(new_rows)) % self.capacity]

    def _compute_retention_priorities(self, rng: np.random.Generator) -> np.ndarray:
        return self.get_encoded_rows().row


class ClassBalancedBuffer(ReplayBuffer, tag="class-balanced"):
    """Class-balancing reservoir sampling (Chrysakis and Moens, 2020).

    The class counts are as equal as the stream allows, and the rows of each class are a uniform sample.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.class_seen_counts = np.zeros(0, np.int64)

    def _select_replacement_indices(self, new_rows: Rows, rng: np.random.Generator) -> np.ndarray:
        stored_labels = self.get_encoded_rows().y.copy()
        class_counts = np.bincount(stored_labels, minlength=max(new_rows.y.max() + 1, len(self.class_seen_counts)))
        if len(self.class_seen_counts) < len(class_counts):
            self.class_seen_counts = np.pad(
                self.class_seen_counts, (0, len(class_counts) - len(self.class_seen_counts))
            )
        # Rows that were appended before the buffer was full have not been counted.
        self.class_seen_counts = np.maximum(self.class_seen_counts, class_counts)
        indices = np.full(len(new_rows), -1)
        for i, label in enumerate(new_rows.y):
            self.class_seen_counts[label] += 1
            largest_class = class_counts.argmax()
            # Require a difference of two rows. With one, the classes would exchange a row indefinitely, and so would
            # hold only recent rows.
            is_minority = class_counts[label] + 1 < class_counts[largest_class] or not class_counts[label]
            replaced_class = largest_class if is_minority else label
            if replaced_class != label or rng.random() * self.class_seen_counts[label] < class_counts[label]:
                indices[i] = np.flatnonzero(stored_labels == replaced_class)[
                    int(rng.random() * class_counts[replaced_class])
                ]
                stored_labels[indices[i]] = label
                class_counts[replaced_class] -= 1
                class_counts[label] += 1
        return indices

    def _compute_retention_priorities(self, rng: np.random.Generator) -> np.ndarray:
        order, priorities = np.argsort(self.get_encoded_rows().y + rng.random(self.size)), np.empty(self.size)
        labels = self.get_encoded_rows().y[order]
        priorities[order] = np.searchsorted(labels, labels) - np.arange(self.size)  # -n for a class's n-th row
        return priorities


BUFFER_TYPES: dict[str, type[ReplayBuffer]] = {
    "reservoir": ReservoirSamplingBuffer,
    "balanced": ClassBalancedBuffer,
    "recent": FifoBuffer,
}
