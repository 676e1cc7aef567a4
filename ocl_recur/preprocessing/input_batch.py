"""A uniform interface to the supported input containers: arrays, tensors, data frames, dicts and sparse matrices."""

import math
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from ocl_recur.core.validation import InvalidParameterError
from ocl_recur.preprocessing.value_parser import (
    UnixTime,
    ValueParser,
    compute_date_features,
    create_feature_type_error,
    to_seconds,
)

NUMERIC_DTYPE_KINDS = "biuf"  # values of `numpy.dtype.kind`
MAX_SLICE_CELLS = 2**21  # limits the values encoded at once to 16 MB of float64
MAX_SLICE_ROWS = 8192  # amortizes the call overhead, and bounds the size of predictions with many classes
# A sparse matrix up to this width is converted to an array, since each feature gets a column anyway.
MAX_DENSIFIED_COLUMNS = 32
DEFAULT_PARSER = ValueParser()


class ParsedColumns(NamedTuple):
    """Parsed values, grouped by type. A feature may be numeric in some rows and categorical in others."""

    names: list[Hashable]
    numbers: np.ndarray
    """A new float64 array of shape (rows, len(names)), with NaN where the value is not a number."""
    categories: dict[Hashable, tuple[np.ndarray, list[Hashable]]]
    """For each feature, `(codes, categories)` as from `pandas.factorize`. The code is -1 where there is no category."""


class InputBatch:
    """A batch of input rows that is converted lazily. `data` is an array, data frame, list of dicts or CSR array.

    It may also be a torch data set, which `torch_datasets.iter_chunks` must first split into such batches.
    """

    def __init__(self, data: Any, names: list[Hashable] | None = None) -> None:
        self.data, self._names = data, names
        self.cached_tokens: Any = None
        """The encoder's `TokenizedBatch`, cached so that validation and encoding parse the data only once."""

    @classmethod
    def from_rows(cls, X: Any) -> "InputBatch":
        """Create a batch from any supported container of rows."""
        if isinstance(X, InputBatch):
            return type(X)(X.data, X._names)  # without `cached_tokens`
        if is_torch_dataset(X):
            return cls(X)
        if hasattr(X, "to_pandas"):
            X = X.to_pandas()
        if isinstance(X, Mapping):  # a column of vectors, as from a tokenizer, becomes one vector for each cell
            X = {
                name: list(to_array(column)) if getattr(column, "ndim", 0) > 1 else column for name, column in X.items()
            }
        if isinstance(X, Mapping) or (isinstance(X, np.ndarray) and X.dtype.names):
            X = pd.DataFrame(X)
        if isinstance(X, pd.DataFrame):
            if X.columns.has_duplicates:
                raise ValueError(f"X has two columns named {X.columns[X.columns.duplicated()][0]!r}")
            return cls(X, X.columns.tolist())
        if isinstance(X, (list, tuple)) and all(isinstance(x, Mapping) for x in X):
            return cls(list(X))
        if scipy.sparse.issparse(X) and X.ndim == 2:
            return cls(X.toarray() if X.shape[1] <= MAX_DENSIFIED_COLUMNS else scipy.sparse.csr_array(X))
        if isinstance(X, str | bytes) or not (isinstance(X, Sequence) or hasattr(X, "__array__")):
            raise InvalidParameterError(
                "X must be an array, a tensor, a data frame, a sparse matrix, a list of rows, or a torch Dataset or"
                f" DataLoader; got a {type(X).__name__}"
            )
        array = to_array(X)
        if array.ndim < 2 and array.shape != (0,):
            raise ValueError(f"X must have the shape (rows, features); got a {type(X).__name__} of shape {array.shape}")
        return cls(array)

    @classmethod
    def from_row(cls, x: Any) -> "InputBatch":
        """Create a batch of one row from a dict, series, array, tensor or sparse vector."""
        if isinstance(x, (dict, Mapping, pd.Series)):
            return cls([dict(x)])
        if scipy.sparse.issparse(x) and (x.ndim == 1 or x.shape[0] == 1):
            return cls.from_rows(x.reshape(1, -1))
        array = to_array(x)
        if not array.ndim:
            raise TypeError(f"x must be a dict of features or an array; got a {type(x).__name__}")
        return cls(array[None])

    def __len__(self) -> int:
        return len(self.data) if isinstance(self.data, list) else self.data.shape[0]

    def __getitem__(self, index: slice) -> "InputBatch":
        if index.start == 0 and index.stop >= len(self):
            return self
        return InputBatch(
            self.data.iloc[index] if isinstance(self.data, pd.DataFrame) else self.data[index], self._names
        )

    def take(self, indices: np.ndarray) -> "InputBatch":
        """Return the rows at the integer `indices`."""
        if isinstance(self.data, list):
            return type(self)([self.data[index] for index in indices.tolist()])
        return type(self)(
            self.data.iloc[indices] if isinstance(self.data, pd.DataFrame) else self.data[indices], self._names
        )

    @cached_property
    def names(self) -> list[Hashable] | None:
        """The feature names, or None for an array or a sparse matrix."""
        if isinstance(self.data, list):
            return list(dict.fromkeys(name for x in self.data for name in x))
        return self._names

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (len(self.names or ()),) if isinstance(self.data, list) else self.data.shape[1:]

    @cached_property
    def width(self) -> int:
        return math.prod(self.row_shape)

    @cached_property
    def is_sparse(self) -> bool:
        """Whether `data` is a sparse matrix, or a zero-filled sparse data frame such as River's `BagOfWords` output."""
        if not isinstance(self.data, pd.DataFrame):
            return isinstance(self.data, scipy.sparse.csr_array)
        return bool(self.width) and all(_is_zero_filled_sparse(dtype) for dtype in self.data.dtypes)

    @cached_property
    def sparse_matrix(self) -> scipy.sparse.csr_array:
        """The data as a CSR array. Requires `is_sparse`."""
        if not isinstance(self.data, pd.DataFrame):
            return self.data
        columns = [column.array for _, column in self.data.items()]
        values, row_indices = zip(*((column.sp_values, column.sp_index.indices) for column in columns), strict=True)
        column_offsets = np.cumsum([0, *map(len, values)])
        return scipy.sparse.csc_array(
            (np.concatenate(values), np.concatenate(row_indices), column_offsets), self.data.shape
        ).tocsr()

    def count_row_values(self) -> np.ndarray:
        """Return the number of stored values in each row."""
        if isinstance(self.data, list):
            return np.fromiter(map(len, self.data), np.int64)
        return np.diff(self.sparse_matrix.indptr) if self.is_sparse else np.broadcast_to(self.width, len(self))

    def iter_slices(self, min_width: int = 0) -> Iterator["InputBatch"]:
        """Yield consecutive sub-batches of bounded size, counting at least `min_width` encoded values for each row."""
        return (self[row_slice] for row_slice in iter_bounded_slices(self.count_row_values(), min_width))

    def parse_columns(self, names: list[Hashable], parser: ValueParser = DEFAULT_PARSER) -> ParsedColumns:
        """Parse the values into numbers and categories. `names` are the column names, and are ignored for dicts."""
        data = self.data
        if isinstance(data, list):
            values = ((row, name, value) for row, x in enumerate(data) for name, value in x.items())
            return _parse_values(len(data), values, parser)
        if isinstance(data, scipy.sparse.csr_array):
            data = data.toarray()
        may_convert_numbers = bool(parser.categorical_features or parser.code_features) and any(
            map(parser.may_convert_numbers, names)
        )
        if isinstance(data, np.ndarray):
            data = data.reshape(len(data), -1)
            if data.dtype.kind in NUMERIC_DTYPE_KINDS and not may_convert_numbers:
                return ParsedColumns(names, replace_inf_with_nan(data.astype(float, order="C")), {})
            data = pd.DataFrame(data)
        if all(dtype.kind in NUMERIC_DTYPE_KINDS for dtype in data.dtypes) and not may_convert_numbers:
            return ParsedColumns(
                names, replace_inf_with_nan(np.array(data.to_numpy(float, na_value=np.nan), order="C")), {}
            )
        numbers: dict[Hashable, np.ndarray] = {}
        categories: dict[Hashable, tuple[np.ndarray, list[Hashable]]] = {}
        for name, (_, column) in zip(names, data.items(), strict=True):
            parsed = _parse_series(name, column, parser)
            numbers.update(zip(parsed.names, parsed.numbers.T, strict=True))
            categories.update(parsed.categories)
        return _stack_columns(len(data), numbers, categories)


def is_torch_dataset(X: Any) -> bool:
    """Return whether `X` is a torch `Dataset`, `IterableDataset` or `DataLoader`, without importing torch."""
    data_module = sys.modules.get("torch.utils.data")
    return data_module is not None and isinstance(X, (data_module.Dataset, data_module.DataLoader))


def iter_bounded_slices(row_sizes: np.ndarray, min_width: int = 0) -> Iterator[slice]:
    """Yield consecutive slices of at most `MAX_SLICE_ROWS` rows and `MAX_SLICE_CELLS` cells, and at least one row.

    `row_sizes` is the number of values in each row. Cells are counted with every row padded to the widest row of its
    slice, and to at least `min_width`.
    """
    start = 0
    while start < len(row_sizes):
        padded_widths = np.maximum.accumulate(np.maximum(row_sizes[start : start + MAX_SLICE_ROWS], min_width))
        cell_counts = padded_widths * np.arange(1, len(padded_widths) + 1)
        row_count = max(int(np.count_nonzero(cell_counts <= MAX_SLICE_CELLS)), 1)
        yield slice(start, start := start + row_count)


def to_array(values: Any) -> np.ndarray:
    """Convert an array, tensor or nested list to a NumPy array, which may share memory with `values`."""
    if hasattr(values, "detach"):  # detects a tensor without importing torch
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() and values.element_size() < 4 else values).numpy()
    if np.ma.isMaskedArray(values):
        return np.ma.filled(values.astype(float if values.dtype.kind in NUMERIC_DTYPE_KINDS else object), np.nan)
    if isinstance(values, (list, tuple)) and values and hasattr(values[0], "detach"):
        values = [to_array(value) for value in values]
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError("the rows have unequal lengths") from None
    # If a list contains any string, NumPy converts its numbers to strings too.
    return np.array(values, object) if array.dtype.kind in "US" else array


def to_unix_seconds(dates: pd.Series) -> np.ndarray:
    return to_seconds(pd.to_datetime(dates, utc=True, cache=False).dt.tz_localize(None).to_numpy())


def replace_inf_with_nan(array: np.ndarray) -> np.ndarray:
    """Replace infinite values with NaN in place, and return `array`."""
    array[np.isinf(array)] = np.nan
    return array


def _stack_columns(row_count: int, numbers: dict[Hashable, np.ndarray], categories: dict) -> ParsedColumns:
    table = np.column_stack(list(numbers.values())) if numbers else np.empty((row_count, 0))
    return ParsedColumns(list(numbers), table, categories)


def _is_zero_filled_sparse(dtype: Any) -> bool:
    return isinstance(dtype, pd.SparseDtype) and dtype.kind in NUMERIC_DTYPE_KINDS and not abs(dtype.fill_value) > 0


def _parse_series(name: Hashable, column: pd.Series, parser: ValueParser) -> ParsedColumns:
    """Parse the column of feature `name`. A date column produces several numeric features."""
    kind = "O" if parser.may_convert_numbers(name) else column.dtype.kind
    if kind in NUMERIC_DTYPE_KINDS:
        return ParsedColumns(
            [name], replace_inf_with_nan(column.to_numpy(float, na_value=np.nan, copy=True))[:, None], {}
        )
    if kind == "M":
        unix_seconds = local_seconds = to_unix_seconds(column)
        if parser.uses_local_clock and column.dt.tz is not None:
            local_seconds = to_unix_seconds(column.dt.tz_localize(None))
        return _stack_columns(len(column), compute_date_features(name, unix_seconds, local_seconds), {})
    try:
        codes, unique_values = pd.factorize(column)
    except (TypeError, NotImplementedError):
        raise create_feature_type_error(
            name, next(value for value in column if not isinstance(value, Hashable))
        ) from None
    # Parse each unique value once. The code of a missing value, -1, selects the extra empty row at the end.
    values = ((row, name, value) for row, value in enumerate(unique_values.tolist()))
    names, numbers, categories = _parse_values(len(unique_values) + 1, values, parser)
    row_categories = {key: (unique_codes[codes], levels) for key, (unique_codes, levels) in categories.items()}
    return ParsedColumns(names, numbers[codes], row_categories)


def _parse_values(row_count: int, values: Iterable[tuple[int, Hashable, Any]], parser: ValueParser) -> ParsedColumns:
    """Parse `(row index, feature name, value)` triples into columns of `row_count` rows."""
    numbers: dict[Hashable, np.ndarray] = {}
    dates: dict[Hashable, np.ndarray] = {}
    categories: dict[Hashable, tuple[np.ndarray, dict[Hashable, int]]] = {}
    for row, name, raw_value in values:
        value = parser.parse_feature(name, raw_value)
        if isinstance(value, UnixTime):
            if name not in dates:
                dates[name] = np.full((2, row_count), np.nan)
            dates[name][:, row] = value, value + value.utc_offset
        elif isinstance(value, float):
            if name not in numbers:
                numbers[name] = np.full(row_count, np.nan)
            numbers[name][row] = value
        else:
            if name not in categories:
                categories[name] = np.full(row_count, -1), {}
            codes, code_by_value = categories[name]
            codes[row] = code_by_value.setdefault(value, len(code_by_value))
    for name, (unix_seconds, local_seconds) in dates.items():
        numbers.update(compute_date_features(name, unix_seconds, local_seconds))
    return _stack_columns(
        row_count, numbers, {name: (codes, list(code_by_value)) for name, (codes, code_by_value) in categories.items()}
    )
