"""Integer encoding of labels and concept ids of any hashable type, and array helpers that the metrics share."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MISSING_CODE = -1
SORT_BLOCK_ROWS = 1 << 18  # rows sorted at a time, to bound memory use


@dataclass(frozen=True)
class EncodedColumn:
    """A categorical column. Row `t` has the value `categories[codes[t]]`, or none if its code is `MISSING_CODE`."""

    codes: np.ndarray
    categories: list[Any]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row_indices: slice | np.ndarray) -> "EncodedColumn":
        return EncodedColumn(self.codes[row_indices], self.categories)

    @property
    def valid_mask(self) -> np.ndarray:
        return self.codes != MISSING_CODE

    def tolist(self) -> list[Any]:
        """Return the decoded values, with None for missing ones."""
        values = [*self.categories, None]
        return [values[code] for code in self.codes.tolist()]

    def set_categories(self, categories: list[Any]) -> "EncodedColumn":
        """Return the column encoded with `categories`. Values that are not in `categories` become missing."""
        if categories == self.categories:
            return self
        code_by_category = {category: code for code, category in enumerate(categories)}
        new_codes = np.array(
            [*(code_by_category.get(category, MISSING_CODE) for category in self.categories), MISSING_CODE],
            get_code_dtype(len(categories)),
        )
        return EncodedColumn(new_codes[self.codes], categories)

    def sort_categories(self) -> "EncodedColumn":
        """Return the column with its categories sorted and deduplicated. None and NaN become missing."""
        categories = dict.fromkeys(category for category in self.categories if not is_missing(category))
        try:
            return self.set_categories(sorted(categories))
        except TypeError:
            return self.set_categories(sorted(categories, key=repr))


ColumnLike = EncodedColumn | np.ndarray | Iterable[Hashable]
"""One value per row. None and NaN are missing values."""


def get_code_dtype(category_count: int) -> np.dtype:
    """Return the narrowest signed dtype for `category_count` + 1 codes. Cast to a wider one before multiplying."""
    return np.min_scalar_type(-category_count - 2)


def is_missing(value: Any) -> bool:
    try:
        return value is None or bool(value != value)
    except TypeError:  # pandas.NA has no truth value
        return True


def encode_column(values: ColumnLike) -> EncodedColumn:
    """Encode `values` as integer codes, in the sorted order of the distinct values.

    >>> encode_column(["up", None, "down", "up"]).codes.tolist()
    [1, -1, 0, 1]
    """
    if isinstance(values, EncodedColumn):
        return values
    if hasattr(values, "dtype"):
        values = np.asarray(values)
        if values.ndim != 1:
            raise ValueError(f"a column must be one-dimensional; got an array of shape {values.shape}")
        if values.dtype != object:
            categories, codes = np.unique(values, return_inverse=True)
            return EncodedColumn(codes.astype(np.int32), categories.tolist()).sort_categories()
    code_by_category: dict[Hashable, int] = {}
    codes = np.fromiter((code_by_category.setdefault(value, len(code_by_category)) for value in values), np.int32)
    return EncodedColumn(codes, list(code_by_category)).sort_categories()


def encode_label_pair(y: ColumnLike, y_pred: ColumnLike) -> tuple[EncodedColumn, EncodedColumn]:
    """Encode labels and predictions with the same categories. Values that occur only in `y_pred` come last."""
    y, y_pred = encode_column(y), encode_column(y_pred)
    check_consistent_length(y, y_pred)
    categories = list(dict.fromkeys([*y.categories, *y_pred.categories]))
    return EncodedColumn(y.codes, categories), y_pred.set_categories(categories)


def check_consistent_length(*columns: EncodedColumn | np.ndarray | Sequence[Any]) -> None:
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise ValueError(f"the columns must have the same length; got {' and '.join(map(str, lengths))} rows")


def compute_cumulative_counts(codes: np.ndarray) -> np.ndarray:
    """Return, for each row, the number of occurrences of its code up to and including that row.

    >>> compute_cumulative_counts(np.array([4, 2, 4, 4])).tolist()
    [1, 1, 2, 3]
    """
    cumulative_counts, previous_counts = np.empty(len(codes), np.int32), np.zeros(int(codes.max(initial=0)) + 1, int)
    for start in range(0, len(codes), SORT_BLOCK_ROWS):
        block = codes[start : start + SORT_BLOCK_ROWS]
        counts = np.bincount(block, minlength=len(previous_counts))
        # NumPy's stable sort takes linear time on narrow integers.
        order = np.argsort(block.astype(np.min_scalar_type(len(counts))), kind="stable")
        group_starts = counts.cumsum() - counts
        offsets = (previous_counts - group_starts).repeat(counts)
        cumulative_counts[start + order] = np.arange(1, len(block) + 1) + offsets
        previous_counts += counts
    return cumulative_counts


def divide_or_nan(numerator: Any, denominator: Any) -> np.ndarray:
    """Return `numerator / denominator`, with NaN where `denominator` is 0."""
    return np.divide(numerator, np.where(denominator == 0, np.nan, denominator))
