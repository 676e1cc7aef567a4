"""The arguments of a batch call that have one value per row, split into a data set's chunks or shuffled."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ocl_recur.estimators.validation import validate_delays, validate_ids, validate_weights
from ocl_recur.preprocessing.input_batch import InputBatch, is_torch_dataset
from ocl_recur.preprocessing.label_encoders import to_row_list
from ocl_recur.preprocessing.torch_datasets import LABEL_KEYS, is_map_style, iter_chunks


class RowArguments(NamedTuple):
    """The arguments of `prequential` or `learn_many`. Each but `X` is None, a scalar, or one value per row."""

    X: Any
    y: Any
    delay: Any
    w: Any
    ids: Any

    def iter_chunks(self) -> Iterator["RowArguments"]:
        """Yield the arguments of each chunk of the data set `X`. An explicit `y` overrides the items' labels."""
        row_count = self._count_rows()
        columns = self._validate_columns(row_count) if row_count is not None else self[1:]
        start = 0
        for X, labels in iter_chunks(self.X):
            if (end := start + len(X)) > (end if row_count is None else row_count):
                raise ValueError(f"X has more than the {row_count:,} rows of the other arguments")
            y, delay, w, ids = (column[start:end] if _is_per_row(column) else column for column in columns)
            if y is None and labels is None:
                raise ValueError(
                    f"y is None, so the items of the {type(self.X).__name__} must be (input, label) tuples, or dicts"
                    f" with the key {' or '.join(map(repr, LABEL_KEYS))}"
                )
            yield RowArguments(X, labels if y is None else y, delay, w, ids)
            start = end
        if row_count not in (None, start):
            raise ValueError(f"X has {start:,} rows and the other arguments have {row_count:,}")

    def shuffle(self, rng: np.random.Generator) -> tuple["RowArguments", np.ndarray]:
        """Return the arguments with their rows in random order, and the original index of each row."""
        if not is_torch_dataset(self.X):
            batch = InputBatch.from_rows(self.X)
            X: Any = batch.take(order := rng.permutation(len(batch)))
        elif is_map_style(self.X):
            from torch.utils.data import Subset

            X = Subset(self.X, (order := rng.permutation(len(self.X))).tolist())
        else:
            raise TypeError(f"this method shuffles X, so it needs rows by index; got a {type(self.X).__name__}")
        y, delay, w, ids = (
            None if column is None else [column[index] for index in order.tolist()]
            for column in self._validate_columns(len(order))
        )
        return RowArguments(X, y, delay, w, ids), order

    def _count_rows(self) -> int | None:
        """Return the length of the data set or else of another argument, or None if no argument is per row."""
        lengths = [len(value) for value in self[1:] if _is_per_row(value)]
        return (
            None if not lengths else len(self.X) if is_map_style(self.X) and hasattr(self.X, "__len__") else lengths[0]
        )

    def _validate_columns(self, row_count: int) -> tuple[Any, ...]:
        """Return `y`, `delay`, `w` and `ids`, each as None or as a sequence of `row_count` values."""
        y = None if self.y is None else to_row_list(self.y, row_count)
        return (
            y,
            validate_delays(self.delay, row_count),
            validate_weights(self.w, row_count),
            validate_ids(self.ids, row_count),
        )


def _is_per_row(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
