"""Packing of dict rows, such as a tokenizer's output, into the flat rows of fixed width that buffers store."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ocl_recur.preprocessing.input_batch import NUMERIC_DTYPE_KINDS, InputBatch, to_array
from ocl_recur.preprocessing.torch_datasets import LABEL_KEYS

MIN_SEQUENCE_CAPACITY = 512  # the position limit of BERT and its successors
MAX_SEQUENCE_CAPACITY = 32_768  # a stored row then takes 256 kB for each field
MAX_EXACT_FLOAT32_INTEGER = 2**24
MASK_KEY = "attention_mask"

DictLayout = dict[str, tuple[str, tuple[int, ...]]]
"""The kind and the shape of each field, in packing order.

The kind is `"float"` or `"integer"` for a fixed shape. A `"sequence"` is an integer vector of varying length, which is
packed as that length followed by the values, padded with 0 to the shape.
"""


def iter_field_columns(layout: DictLayout) -> Iterator[tuple[str, slice]]:
    """Yield each field's name and the columns of its values. A sequence's length is in the column before them."""
    end = 0
    for name, (kind, shape) in layout.items():
        start = end + (kind == "sequence")
        yield name, slice(start, end := start + math.prod(shape))


def count_packed_columns(layout: DictLayout) -> int:
    return max(columns.stop for _, columns in iter_field_columns(layout))


def infer_layout(batch: InputBatch) -> DictLayout | None:
    """Return the layout of the rows of `batch`, or None unless they have named fields of which one is an array."""
    if batch.names is None or not len(batch) or not any(map(_is_array, _to_records(batch[0:1])[0].values())):
        return None
    rows = [_convert_fields(record) for record in _to_records(batch)]
    longest = max((len(value) for row in rows for value in row.values() if _is_sequence(value)), default=0)
    if longest > MAX_SEQUENCE_CAPACITY:
        raise ValueError(f"a sequence must have at most {MAX_SEQUENCE_CAPACITY:,} values; got {longest:,}")
    capacity = max(MIN_SEQUENCE_CAPACITY, longest)
    return {
        name: ("sequence", (capacity,))
        if _is_sequence(value)
        else ("float" if value.dtype.kind == "f" else "integer", value.shape)
        for name, value in rows[0].items()
    }


def pack_rows(batch: InputBatch, layout: DictLayout, dtype: str) -> np.ndarray:
    """Return the rows of `batch` as an array of shape (rows, `count_packed_columns(layout)`)."""
    if batch.names is None:
        raise ValueError(f"rows must be dicts with the keys {list(layout)} of the module's first batch; got an array")
    X = np.zeros((len(batch), count_packed_columns(layout)), dtype)
    for packed_row, row in zip(X, map(_convert_fields, _to_records(batch)), strict=True):
        if row.keys() != layout.keys():
            raise ValueError(f"a row must have the keys {list(layout)} of the module's first row; got {list(row)}")
        for name, columns in iter_field_columns(layout):
            (kind, shape), value = layout[name], row[name]
            _check_field(name, value, kind, shape, dtype)
            packed_row[columns][: value.size] = value.ravel()
            if kind == "sequence":
                packed_row[columns.start - 1] = len(value)
    return X


def _check_field(name: str, value: np.ndarray, kind: str, shape: tuple[int, ...], dtype: str) -> None:
    if kind != "float" and value.dtype.kind == "f" and (value % 1).any():
        raise ValueError(f"the field {name!r} must hold integers, as in the module's first row; got fractions")
    if kind != "float" and dtype == "float32" and abs(value.astype(float)).max(initial=0) > MAX_EXACT_FLOAT32_INTEGER:
        raise ValueError(f"beside float fields, the integers of {name!r} must be at most {MAX_EXACT_FLOAT32_INTEGER:,}")
    if kind != "sequence" and value.shape != shape:
        raise ValueError(f"the field {name!r} must have the shape {shape} of the module's first row; got {value.shape}")
    if kind == "sequence" and not (value.ndim == 1 and 0 < len(value) <= shape[0]):
        raise ValueError(
            f"the field {name!r} must be a sequence of 1 to {shape[0]:,} values; got the shape {value.shape}. To raise"
            " the limit, include a row of the maximum length in the first batch"
        )


def _to_records(batch: InputBatch) -> Sequence[Mapping]:
    return batch.data.to_dict("records") if isinstance(batch.data, pd.DataFrame) else batch.data


def _is_array(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _is_sequence(value: np.ndarray) -> bool:
    return value.ndim == 1 and value.dtype.kind != "f"


def _convert_fields(record: Mapping) -> dict[str, np.ndarray]:
    """Return the fields of `record` as arrays, without a label, and without the padding that its mask indicates."""
    row = {}
    for name, value in record.items():
        if name in LABEL_KEYS:
            continue
        if (array := to_array(value)).dtype.kind not in NUMERIC_DTYPE_KINDS:
            raise TypeError(f"the field {name!r} must hold numbers for a module; got a {type(value).__name__}")
        # A tokenizer that returns tensors gives even one text a batch axis.
        row[name] = array[0] if array.ndim == 2 and len(array) == 1 and array.dtype.kind != "f" else array
    mask = row.get(MASK_KEY)
    if mask is None or not _is_sequence(mask) or not len(positions := np.flatnonzero(mask)):
        return row
    return {
        name: value[positions[0] : positions[-1] + 1] if _is_sequence(value) and len(value) == len(mask) else value
        for name, value in row.items()
    }
