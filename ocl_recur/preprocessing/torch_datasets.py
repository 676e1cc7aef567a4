"""Lazy reading of a torch `Dataset`, `IterableDataset` or `DataLoader`, in chunks of bounded size."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ocl_recur.preprocessing.input_batch import to_array

LABEL_KEYS = ("labels", "label")  # of a dict item; Hugging Face's data sets and collators use both
MAX_CHUNK_ROWS = 256  # amortizes the overhead of a call
MAX_CHUNK_CELLS = 2**21  # limits a chunk of large images to a few megabytes
NO_LABEL = object()  # of an item that is only an input; None would mean an unlabelled row


def is_map_style(dataset: Any) -> bool:
    """Return whether `dataset`, for which `is_torch_dataset` is true, gives its items by index."""
    data_module = sys.modules["torch.utils.data"]
    return not isinstance(dataset, data_module.IterableDataset | data_module.DataLoader)


def iter_chunks(dataset: Any) -> Iterator[tuple[Any, list[Any] | None]]:
    """Yield `(X, labels)` for consecutive rows. `labels` is None if the items are only inputs.

    An item is an input, a tuple that starts with an input and a label, or a dict whose label is under one of
    `LABEL_KEYS`. A `DataLoader`'s batch is one chunk, so no row is read before the previous batch has been processed.
    """
    if getattr(dataset, "batch_sampler", None) is None:
        if is_map_style(dataset) and not hasattr(dataset, "__len__"):
            raise TypeError(f"a map-style Dataset must have a length; got a {type(dataset).__name__} without __len__")
        yield from _group_items(map(dataset.__getitem__, range(len(dataset))) if is_map_style(dataset) else dataset)
        return
    has_default_collation = dataset.collate_fn is sys.modules["torch.utils.data"].default_collate
    for batch in dataset:
        is_item_list = isinstance(batch, list) and all(isinstance(item, tuple | Mapping) for item in batch)
        if is_item_list and not has_default_collation:
            yield from _group_items(batch)
            continue
        inputs, labels = _split_item(batch)
        yield (
            inputs if hasattr(inputs, "ndim") else _uncollate_values(inputs, has_default_collation),
            None if labels is NO_LABEL else _uncollate_values(labels, has_default_collation),
        )


def _group_items(items: Iterable[Any]) -> Iterator[tuple[list[Any], list[Any] | None]]:
    """Yield `(rows, labels)` for chunks of `items`."""
    rows, row_labels, cell_count = list[Any](), list[Any](), 0
    for x, label in map(_split_item, items):
        rows.append(
            row := {key: _copy_value(value) for key, value in x.items()} if isinstance(x, Mapping) else _copy_value(x)
        )
        row_labels.append(_copy_value(label))
        cell_count += sum(map(np.size, row.values())) if isinstance(row, dict) else np.size(row)
        if len(rows) == MAX_CHUNK_ROWS or cell_count >= MAX_CHUNK_CELLS:
            yield rows, _get_chunk_labels(row_labels)
            rows, row_labels, cell_count = [], [], 0
    if rows:
        yield rows, _get_chunk_labels(row_labels)


def _split_item(item: Any) -> tuple[Any, Any]:
    """Return the input and the label of an item or of a collated batch."""
    if isinstance(item, Mapping):
        label = next((item[key] for key in LABEL_KEYS if key in item), NO_LABEL)
        return {key: value for key, value in item.items() if key not in LABEL_KEYS}, label
    if isinstance(item, tuple | list) and item and not np.isscalar(item[0]):
        return item[0], item[1] if len(item) > 1 else NO_LABEL
    if not (isinstance(item, list) or getattr(item, "ndim", 0) > 0):
        type_name = (
            f"tuple that starts with a {type(item[0]).__name__}"
            if isinstance(item, tuple) and item
            else type(item).__name__
        )
        raise TypeError(f"an item of a Dataset must be a tensor, an array, a dict or (input, label); got a {type_name}")
    return item, NO_LABEL


def _get_chunk_labels(labels: list[Any]) -> list[Any] | None:
    if all(label is NO_LABEL for label in labels):
        return None
    return [None if label is NO_LABEL else label for label in labels]


def _copy_value(value: Any) -> Any:
    """Return a tensor or an array as a new array, or as a Python scalar, since a data set may reuse its memory."""
    if not hasattr(value, "ndim"):
        return value
    array = to_array(value)
    return array.copy() if array.ndim else array.item()


def _uncollate_values(values: Any, has_default_collation: bool) -> list[Any]:
    """Return one value per row. The default collation turns the rows' lists into one tensor for each list position."""
    if isinstance(values, Mapping):
        columns = (_uncollate_values(column, has_default_collation) for column in values.values())
        return [dict(zip(values, row, strict=True)) for row in zip(*columns, strict=True)]
    if hasattr(values, "ndim"):
        array = to_array(values)
    elif has_default_collation and hasattr(values[0], "ndim"):
        array = to_array(values).swapaxes(0, 1)
    else:
        return list(map(_copy_value, values))
    return list(array) if array.ndim > 1 else array.tolist()
