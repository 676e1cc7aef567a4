"""Parsing of feature values into missing values, numbers, categories, dates and nested features."""

import math
import re
from collections.abc import Hashable, Mapping
from datetime import UTC, date, datetime, time, timedelta
from enum import Enum
from numbers import Integral, Real
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pandas as pd

from ocl_recur.core.hashing import DATE_PART_NAMES
from ocl_recur.core.jit import kernel
from ocl_recur.core.text_parsing import MISSING_MARKERS, NUMBER_PATTERN, parse_value

CATEGORY_TYPES = (str, bytes, Enum, UUID, pd.Interval, pd.Period)
DATE_TYPES = (date, np.datetime64)
SECONDS_PER_DAY = 86_400
UNIX_EPOCH = datetime(1970, 1, 1)
MAX_NESTING_DEPTH = 32  # far above any real schema; stops the recursion on a self-referencing dict or list
_CJK_RANGES = "\u3040-\u30ff\u3400-\u9fff"  # Japanese and Chinese, in which each character counts as a word
_COMBINING_MARK_RANGES = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # accents, and the vowel signs of Indian scripts
_find_unicode_words = re.compile(rf"[{_CJK_RANGES}]|(?:[^\W{_CJK_RANGES}]+|[{_COMBINING_MARK_RANGES}])+").findall
_match_number = re.compile(NUMBER_PATTERN, re.ASCII).match
_BOOLEAN_VALUES = {"false": 0.0, "true": 1.0}
_find_ascii_words = re.compile(r"\w+", re.ASCII).findall


class UnixTime(float):
    """A float that represents a date, in seconds since the Unix epoch."""

    utc_offset = 0.0
    """Of its local clock, in seconds."""


class ValueParser(NamedTuple):
    """Parses feature values by their type, with overrides for the listed features."""

    categorical_features: frozenset[Hashable] = frozenset()
    """Features whose values are all categories, regardless of type."""
    verbatim_features: frozenset[Hashable] = frozenset()
    """Features whose strings are categories, even if they can be parsed as numbers or dates."""
    numeric_features: frozenset[Hashable] = frozenset()
    """Features for which strings such as `"123"` and `"true"` are numbers, not categories."""
    code_features: frozenset[Hashable] = frozenset()
    """Features for which a number is a category if `known_codes` has it."""
    known_codes: frozenset[tuple[Hashable, float]] = frozenset()
    """`(feature, number)` for each category of `code_features` that is a string of digits."""
    uses_local_clock: bool = True
    """Whether a date with a time zone has the time of day and the weekday of that zone, rather than of UTC."""

    def may_convert_numbers(self, name: Hashable) -> bool:
        """Return whether a number of feature `name` may be parsed as a category."""
        return name in self.categorical_features or name in self.code_features

    def parse_feature(self, name: Hashable, value: Any) -> float | str | bytes:
        """Parse a scalar `value` of feature `name` into category text, a `UnixTime`, a finite float, or NaN."""
        if name in self.categorical_features or (
            name in self.code_features and isinstance(value, Real) and (name, value) in self.known_codes
        ):
            return to_category(name, value)
        if name in self.numeric_features and isinstance(value, str) and not isinstance(value, Enum):
            text = value.strip().lower()
            value = float(text) if _match_number(text) else _BOOLEAN_VALUES.get(text, value)
        if type(value) is int and abs(value) < 2**1023:
            return float(value)
        # Fast path for strings that `parse_value` would return unchanged.
        if type(value) is str and value[:1].isalpha() and value.rstrip() not in MISSING_MARKERS:
            return value
        if isinstance(value, str) and name not in self.verbatim_features and not isinstance(value, Enum):
            value = parse_value(value)
        if isinstance(value, CATEGORY_TYPES):
            return _to_text(value)
        number = to_float(name, value)
        if not isinstance(value, DATE_TYPES) or number != number:
            return number
        unix_time = UnixTime(number)
        if self.uses_local_clock and isinstance(value, datetime) and (utc_offset := value.utcoffset()):
            unix_time.utc_offset = utc_offset.total_seconds()
        return unix_time

    def parse_record(self, record: Mapping) -> dict[Hashable, float | str | bytes]:
        """Flatten `record`, apply `parse_feature` to each value, and expand dates into numeric features."""
        parsed: dict[Hashable, Any] = {}
        categorical, coded = self.categorical_features, self.code_features
        for name, value in record.items():
            value_type = type(value)
            if value_type is float and math.isfinite(value) and name not in categorical and name not in coded:
                parsed[name] = value
            elif value_type is not str and value_type is not int and is_nested(value):
                return self.parse_record(flatten_record(record))
            elif type(value := self.parse_feature(name, value)) is UnixTime:
                parsed |= compute_date_features(name, float(value), value + value.utc_offset)
            else:
                parsed[name] = value
        return parsed


def is_missing(value: Any) -> bool:
    if isinstance(value, (np.datetime64, np.timedelta64)):
        return bool(np.isnat(value))
    if isinstance(value, (float, np.floating)):
        return math.isnan(value)
    return value is None or value is pd.NA or value is pd.NaT or value is np.ma.masked


def to_float(name: Hashable, value: Any) -> float:
    """Convert a non-categorical value to a finite float or NaN. Dates, durations and times of day become seconds."""
    if is_missing(value):
        return math.nan
    if isinstance(value, datetime):
        value = value.to_pydatetime(warn=False) if isinstance(value, pd.Timestamp) else value
        return (value - (UNIX_EPOCH if value.tzinfo is None else UNIX_EPOCH.replace(tzinfo=UTC))).total_seconds()
    if isinstance(value, DATE_TYPES):
        return float(to_seconds(np.array(value, "datetime64[us]")))
    if isinstance(value, (timedelta, np.timedelta64)):
        return float(to_seconds(np.array(value, "timedelta64[us]")))
    if isinstance(value, time):
        return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    try:
        result = float(value)
    except OverflowError:
        return math.nan
    except (TypeError, ValueError):
        raise create_feature_type_error(name, value) from None
    return result if math.isfinite(result) else math.nan


def create_feature_type_error(name: Hashable, value: Any) -> TypeError:
    return TypeError(f"feature {name!r} must be a number, text, boolean or date; got a {type(value).__name__}")


def split_words(text: str) -> list[str]:
    """Return the distinct lowercase words of `text`. A single code, such as `EWR` or `n142`, has no words."""
    if text.isascii() and text.isalnum():
        return [text.lower()] if text.isalpha() and not text.isupper() else []
    words = (_find_ascii_words if text.isascii() else _find_unicode_words)(text.lower())
    if len(words) == 1:
        return [] if text.isupper() or not words[0].isalpha() else words
    return list(dict.fromkeys(words)) if text.split(maxsplit=1)[1:] or not text.isascii() else []


def flatten_record(record: Mapping, depth: int = 0) -> dict[Hashable, Any]:
    """Return a copy of `record` in which nested dicts, lists and sets are expanded into dotted keys.

    >>> flatten_record({"user": {"age": 30}, "at": [48.1, 11.6], "tags": ["new", "sale"]})
    {'user.age': 30, 'at.0': 48.1, 'at.1': 11.6, 'tags.new': 1, 'tags.sale': 1}
    """
    flattened: dict[Hashable, Any] = {}
    for name, value in record.items():
        if not is_nested(value):
            entries = {name: value}
        elif depth == MAX_NESTING_DEPTH:
            raise ValueError(f"feature {name!r} is nested in more than {MAX_NESTING_DEPTH} dicts or lists")
        else:
            entries = {
                f"{name}.{key}": nested_value
                for key, nested_value in flatten_record(_to_mapping(value), depth + 1).items()
            }
        if not flattened.keys().isdisjoint(entries):
            duplicate = min(flattened.keys() & entries.keys(), key=get_natural_sort_key)
            raise ValueError(f"the row has two features named {duplicate!r}")
        flattened |= entries
    return flattened


def is_nested(value: Any) -> bool:
    return isinstance(value, (list, tuple, set, frozenset, Mapping)) or bool(getattr(value, "ndim", 0))


def to_seconds(times: np.ndarray) -> np.ndarray:
    """Convert datetime64 values to Unix time, or timedelta64 values to seconds, with microsecond precision."""
    return np.where(np.isnat(times), np.nan, times.astype(f"{times.dtype.kind}8[us]").astype(np.int64) / 1e6)


def compute_date_features(
    name: Hashable, unix_seconds: float | np.ndarray, local_seconds: float | np.ndarray
) -> dict[Hashable, Any]:
    """Return the numeric features of a date: its Unix time, and the sine and cosine of its local day and week."""
    values = unix_seconds, *_compute_date_encoding(local_seconds)
    return {(name, part): column for part, column in zip(DATE_PART_NAMES, values, strict=True)}


@kernel
def _compute_date_encoding(local_seconds: Any) -> tuple:
    day_angle = local_seconds % SECONDS_PER_DAY * (2 * np.pi / SECONDS_PER_DAY)
    week_angle = local_seconds % (7 * SECONDS_PER_DAY) * (2 * np.pi / (7 * SECONDS_PER_DAY))
    return np.sin(day_angle), np.cos(day_angle), np.sin(week_angle), np.cos(week_angle)


def get_natural_sort_key(name: Hashable) -> tuple[Any, ...]:
    """Return a natural sort key for names of mixed types. "x2" sorts before "x10", matching array column order."""
    if isinstance(name, (int, float, np.number, np.bool_)):
        return 0, float(name)
    if isinstance(name, str):
        return 1, [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d{1,18})", name))], str(name)
    if isinstance(name, tuple):
        return 2, [get_natural_sort_key(part) for part in name]
    return 3, repr(name)


def _to_text(value: Any) -> str | bytes:
    return value if type(value) in (str, bytes) else str(value.value if isinstance(value, Enum) else value)


def to_category(name: Hashable, value: Any) -> float | str | bytes:
    """Return `value` as category text, or NaN if it is missing.

    10115, 10115.0 and "10115" are the same category, because an integer column with missing values is stored as floats.
    """
    if isinstance(value, CATEGORY_TYPES):
        return math.nan if isinstance(value, str) and value.strip() in MISSING_MARKERS else _to_text(value)
    if math.isnan(number := to_float(name, value)):
        return number
    return str(int(value) if isinstance(value, Integral) else int(number) if number.is_integer() else number)


def _to_mapping(values: Any) -> Mapping:
    """Convert a nested value to a mapping.

    Set elements and non-numeric strings in a list become keys with the value 1. Other list items are keyed by index.
    """
    if isinstance(values, Mapping):
        return values
    if isinstance(values, (set, frozenset)):
        return dict.fromkeys(sorted(map(_to_text, values), key=get_natural_sort_key), 1)
    items = enumerate(values.tolist() if hasattr(values, "tolist") else values)
    return dict(
        (item, 1) if isinstance(item, str) and parse_value(item) is item else (index, item) for index, item in items
    )
