"""Conversion to strict JSON values, in which undefined numbers are null instead of NaN."""

import math
from collections.abc import Mapping
from datetime import date, time
from typing import Any

import numpy as np


def to_json_value(value: Any) -> Any:
    """Convert `value` recursively to dicts, lists, strings, finite numbers, booleans and None.

    >>> to_json_value({1: (np.float32("nan"), date(2024, 2, 1))})
    {'1': [None, '2024-02-01']}
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(to_json_value(key)): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return value.isoformat() if isinstance(value, date | time) else str(value)


def to_json_list(values: np.ndarray) -> list[float | None]:
    """Convert a numeric array to a list with None for non-finite values: a vectorized `to_json_value`."""
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()
