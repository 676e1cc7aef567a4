"""Validation of the arguments of an estimator's methods: delays, sample weights, quantiles and ids."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ocl_recur.preprocessing.input_batch import to_array
from ocl_recur.preprocessing.label_encoders import to_row_list
from ocl_recur.preprocessing.value_parser import is_missing

MAX_DELAY_ROWS = 1_000_000  # also bounds the number of rows that can be pending because of `delay`
MAX_SAMPLE_WEIGHT = 1e15  # above any monetary amount or count, and far below float32 overflow


def validate_delays(delay: Any, row_count: int) -> np.ndarray | None:
    """Return `delay` as an int64 array of length `row_count`, or None if it is None."""
    if delay is None:
        return None
    array = to_array(delay)
    if array.dtype.kind not in "iuf" or not (np.isfinite(array).all() and (array % 1 == 0).all()):
        raise TypeError(f"delay must be an integer, or one integer per row; got {delay!r:.60}")
    if len(out_of_range := array[(array < 0) | (array > MAX_DELAY_ROWS)]):
        raise ValueError(f"delay must be from 0 to {MAX_DELAY_ROWS:,} rows; got {out_of_range[0]}")
    return _broadcast_to_rows("delay", array.astype(np.int64), row_count)


def validate_weights(w: Any, row_count: int) -> np.ndarray | None:
    """Return `w` as a new float64 array of length `row_count`, or None if it is None."""
    if w is None:
        return None
    array = to_array(w)
    try:
        if array.dtype.kind not in "biufO" or any(
            isinstance(value, str | bytes) for value in _get_object_elements(array)
        ):
            raise TypeError
        array = array.astype(float)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"w must be a number, or one number per row; got {w!r:.60}") from None
    if len(out_of_range := array[~((array >= 0) & (array <= MAX_SAMPLE_WEIGHT))]):
        raise ValueError(f"w must be from 0 to {MAX_SAMPLE_WEIGHT:g}; got {out_of_range[0]}")
    return _broadcast_to_rows("w", array, row_count).copy()


def validate_quantiles(quantiles: Any) -> np.ndarray:
    """Return `quantiles` as a float64 vector."""
    levels = np.atleast_1d(to_array(quantiles))
    if levels.dtype.kind != "f" or levels.ndim > 1 or not (len(levels) and ((levels > 0) & (levels < 1)).all()):
        raise ValueError(f"quantiles must be numbers between 0 and 1, such as [0.1, 0.9]; got {quantiles!r:.60}")
    return levels.astype(float)


def validate_ids(ids: Any, row_count: int) -> list[Hashable] | None:
    return None if ids is None else [validate_id(id) for id in to_row_list(ids, row_count, "ids", "id")]


def validate_id(id: Any) -> Hashable:
    """Return `id` with NumPy integers and strings converted to Python values, or None if it is a missing value."""
    try:
        hash(id)
    except TypeError:
        raise TypeError(f"id must be hashable; got an unhashable {type(id).__name__}") from None
    return None if is_missing(id) else id.item() if isinstance(id, np.integer | np.str_) else id


def _get_object_elements(array: np.ndarray) -> Any:
    return array.flat if array.dtype.kind == "O" else ()


def _broadcast_to_rows(name: str, array: np.ndarray, row_count: int) -> np.ndarray:
    if array.shape not in ((), (row_count,)):
        raise ValueError(f"X has {row_count} rows and {name} has the shape {array.shape}")
    return np.broadcast_to(array, row_count)
