"""Input encoding for the built-in network: a dense array whose width grows up to a limit, and sparse values."""

import math
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from ocl_recur.core.hashing import FEATURE_MASK, hash_category, hash_feature_name, hash_words, is_date_part
from ocl_recur.preprocessing.column_vocabulary import (
    MAX_COLUMNS,
    RESERVED_TOKEN,
    ColumnName,
    ColumnVocabulary,
    get_next_allocation_row,
)
from ocl_recur.preprocessing.input_batch import (
    MAX_SLICE_CELLS,
    NUMERIC_DTYPE_KINDS,
    InputBatch,
    iter_bounded_slices,
    replace_inf_with_nan,
)
from ocl_recur.preprocessing.raw_row_cache import RawRowCache
from ocl_recur.preprocessing.token_kernels import DENSE_MARKER, PREDICTION_ROW_INDEX, encode_tokens
from ocl_recur.preprocessing.tokenization import TokenizedBatch, to_records, tokenize_batch
from ocl_recur.preprocessing.value_parser import ValueParser, get_natural_sort_key, split_words
from ocl_recur.state import Stateful

SCHEMA_ROW_INDEX = -1
"""Replaces the stream index of a feature's first occurrence for the columns of a data frame or an array."""
MAX_NAME_LENGTH = 80  # characters of a category or word that are stored as its column name
NUMERIC_TYPES = (float, int, bool)
EMPTY_HEADER_TOKENS = np.empty(0, np.int64)

EncodedInputs = tuple[np.ndarray, np.ndarray | None]
"""`Rows.X` and `Rows.sparse`."""


class FeatureEncoder(Stateful, tag="features"):
    """Encodes rows in stream order. A row's encoding depends neither on later rows nor on the batch boundaries."""

    caches = ("parser", "dict_packer")
    output_count = None
    """None, because the built-in network supports any number of outputs."""

    def __init__(self, categorical: Iterable[Hashable] = (), cache_raw_rows: bool = False) -> None:
        self.categorical_features, self.verbatim_features = list(categorical), list[Hashable]()
        self.uses_local_clock = True
        """See `ValueParser`."""
        self.names: dict[Hashable, int] = {}
        """The stream index of each feature's first occurrence. The key order is the column order of array inputs."""
        self.text_features: dict[Hashable, None] = {}
        """An ordered set of the features that have had categorical values."""
        self.has_positional_names = False
        """Whether the first batch was an array or a sparse matrix, so that feature names are column indices."""
        self.sparse_matrix_width = 0
        """The width of the first batch if it was a sparse matrix, or 0. `names` omits most columns of such a matrix."""
        self.vocabulary = ColumnVocabulary()
        self.raw_row_cache = RawRowCache(self) if cache_raw_rows else None
        if cache_raw_rows:
            self.vocabulary.append([RESERVED_TOKEN], [(None, None)], SCHEMA_ROW_INDEX)
        self.reset_transient_state()

    def __setstate__(self, state: dict) -> None:
        super().__setstate__(state)
        self.reset_transient_state()

    def reset_transient_state(self) -> None:
        self.parser = ValueParser()
        self._update_parser()
        self.dict_packer: Any = None
        """For `try_encode_one`: the `numeric_columns` that it was built for, a value getter and a struct packer."""

    def _update_parser(self) -> None:
        """Rebuild `parser`, so that `"123"` and `123` are both parsed as the type that their feature has had."""
        categorical, verbatim = frozenset(self.categorical_features), frozenset(self.verbatim_features)
        numeric_features, code_features, known_codes = self.vocabulary.infer_feature_types()
        parser = ValueParser(
            categorical, verbatim, numeric_features - verbatim, code_features, known_codes, self.uses_local_clock
        )
        if parser != self.parser:  # caches compare parsers fastest by identity
            self.parser = parser

    @property
    def width(self) -> int:
        return len(self.vocabulary)

    def try_encode_one(self, x: Any) -> np.ndarray | None:
        """Fast path: encode a dict or an array that holds only known numeric features, with shape (1, width).

        Return None for any other row, which must be encoded with `encode`.
        """
        numeric_columns = self.vocabulary.numeric_columns
        if numeric_columns is None or self.categorical_features:
            return None
        if type(x) is not dict:
            is_compatible = (
                type(x) is np.ndarray
                and x.dtype.kind in NUMERIC_DTYPE_KINDS
                and 0 < x.size == len(numeric_columns)
                and x.ndim
            )
            is_ordered = is_compatible and not self.sparse_matrix_width and list(numeric_columns) == list(self.names)
            return replace_inf_with_nan(x.astype(float, order="C").reshape(1, -1)) if is_ordered else None
        if len(x) == len(numeric_columns) > 1:
            if self.dict_packer is None or self.dict_packer[0] is not numeric_columns:
                self.dict_packer = (
                    numeric_columns,
                    itemgetter(*numeric_columns),
                    struct.Struct(f"{len(numeric_columns)}d").pack_into,
                )
            try:
                values, row = self.dict_packer[1](x), np.empty((1, len(numeric_columns)))
                self.dict_packer[2](row, 0, *values)  # unlike NumPy, struct rejects numeric strings
                if math.isfinite(sum(values)):
                    return row
            except (KeyError, struct.error, TypeError, ValueError, OverflowError):
                pass
        cells = [math.nan] * len(numeric_columns)
        try:
            for name, value in x.items():
                if type(value) in NUMERIC_TYPES and math.isfinite(value):
                    cells[numeric_columns[name]] = value
                elif value is not None or name not in self.names:
                    return None
        except (KeyError, OverflowError):
            return None
        return np.array([cells], float)

    def validate_batch(self, batch: InputBatch) -> "FeatureEncoder":
        """Raise an error if `batch` cannot be encoded, and otherwise return this encoder unchanged."""
        self._tokenize_batch(batch)
        return self

    def encode(self, batch: InputBatch, start_row: int = PREDICTION_ROW_INDEX) -> Iterator[EncodedInputs]:
        """Yield `(X, sparse)` for consecutive slices of `batch`.

        For training, `start_row` is the stream index of the first row, and new columns may be added. With the default
        `start_row`, the vocabulary is unchanged.
        """
        if is_training := start_row != PREDICTION_ROW_INDEX:
            self._declare_coded_columns(batch)
        tokenized = self._tokenize_batch(batch)
        if not is_training:
            self._check_has_known_feature(batch)
        if is_training and not self.has_positional_names and not self.names:
            self.has_positional_names = not isinstance(batch.data, list) and batch.names is None
            self.sparse_matrix_width = batch.width if self.has_positional_names and batch.is_sparse else 0
        if is_training and not isinstance(batch.data, list) and not batch.is_sparse:
            self.names |= dict.fromkeys(self._resolve_column_names(batch), SCHEMA_ROW_INDEX)
        if (X := self._try_encode_numeric(tokenized)) is not None:
            yield X, None
            return
        fits_one_slice = len(batch) * len(tokenized.tokens) <= MAX_SLICE_CELLS
        for row_slice in (
            [slice(0, len(batch))] if fits_one_slice else iter_bounded_slices(np.diff(tokenized.row_offsets))
        ):
            X, sparse = self._encode_token_rows(batch, row_slice, start_row)
            if self.raw_row_cache is not None and sparse is not None:
                raw_rows = to_records(batch[row_slice], self._resolve_column_names(batch))
                self.raw_row_cache.add_rows(raw_rows, X, sparse, start_row + row_slice.start if is_training else None)
            yield X, sparse

    def erase_names(self, get_delete_mask: Callable[[np.ndarray], np.ndarray]) -> None:
        """Erase the names that first occurred in deleted rows. A name is restored when it occurs again.

        `get_delete_mask` maps stream indices to a boolean mask of the deleted rows. Column names of tabular inputs are
        retained, and so are dict keys if all of them occurred in the first row of the stream.
        """
        first_rows = np.array(list(self.names.values()), np.int64)
        erase_mask = (first_rows != SCHEMA_ROW_INDEX) & get_delete_mask(first_rows) & (first_rows > 0).any()
        erased_features = {name for name, is_erased in zip(self.names, erase_mask.tolist(), strict=True) if is_erased}
        for name in erased_features:
            del self.names[name]
            self.text_features.pop(name, None)
        self.vocabulary.erase_names(get_delete_mask, erased_features)
        self._update_parser()

    def _declare_coded_columns(self, batch: InputBatch) -> None:
        """Add each new column whose dtype is an unordered pandas category of numbers to `categorical_features`."""
        if not isinstance(batch.data, pd.DataFrame) or self.names.keys() >= set(batch.names or ()):
            return
        coded_names = [
            name
            for name, dtype in batch.data.dtypes.items()
            if isinstance(dtype, pd.CategoricalDtype) and not dtype.ordered and dtype.categories.dtype.kind in "iuf"
            if name not in self.names and name not in self.categorical_features
        ]
        if coded_names:
            self.categorical_features, batch.cached_tokens = [*self.categorical_features, *coded_names], None
            self._update_parser()

    def _check_has_known_feature(self, batch: InputBatch) -> None:
        """Raise `ValueError` if no column of `batch` is a feature, since its predictions would ignore the inputs.

        Dicts are checked only if the model was trained on a table, because sparse keys, such as words, may all be new.
        """
        if not (self.names and batch.names and self.names.keys().isdisjoint(batch.names)) or batch.is_sparse:
            return
        if isinstance(batch.data, list) and SCHEMA_ROW_INDEX not in self.names.values():
            return
        nested_prefixes = tuple(f"{name}." for name in batch.names)
        if not self.sparse_matrix_width and not any(str(name).startswith(nested_prefixes) for name in self.names):
            raise ValueError(
                f"X has none of the model's features, such as {next(iter(self.names))!r}; "
                f"its first column is {batch.names[0]!r}"
            )

    def _tokenize_batch(self, batch: InputBatch) -> TokenizedBatch:
        if batch.cached_tokens is None or batch.cached_tokens.is_stale(self.parser):
            batch.cached_tokens = tokenize_batch(batch, self._resolve_column_names(batch), self.parser)
        elif batch.cached_tokens.parser is not self.parser:
            batch.cached_tokens = batch.cached_tokens._replace(parser=self.parser)
        return batch.cached_tokens

    def _resolve_column_names(self, batch: InputBatch) -> Sequence[Hashable]:
        """Validate the columns of `batch` and return their feature names. A list of dicts has no columns."""
        if (
            self.has_positional_names
            and not self.sparse_matrix_width
            and batch.names
            and self.names.keys().isdisjoint(batch.names)
        ):
            raise ValueError(
                f"the model was trained on arrays, so its features are named 0 to {len(self.names) - 1}, "
                f"not {batch.names[0]!r}: pass arrays, or use those names"
            )
        if isinstance(batch.data, list):
            return ()
        if batch.width > MAX_COLUMNS and not batch.is_sparse:
            raise ValueError(
                f"X has {batch.width:,} columns, and the built-in network supports at most {MAX_COLUMNS:,}: "
                "pass a sparse matrix or dicts if most values are zero, and otherwise pass module="
            )
        if batch.names is not None:
            return batch.names
        if batch.width != (feature_count := self.sparse_matrix_width or len(self.names) or batch.width):
            raise ValueError(f"X has {batch.width} columns, and the model has {feature_count} features")
        return list(self.names) if self.names and not self.sparse_matrix_width else range(batch.width)

    def _try_encode_numeric(self, tokenized: TokenizedBatch) -> np.ndarray | None:
        """Fast path: return `X` for tabular input with only known numeric features, and None for any other input."""
        numeric_columns = self.vocabulary.numeric_columns
        if numeric_columns is None or len(tokenized.tokens) or not tokenized.names:
            return None
        if tokenized.names == list(numeric_columns):
            return tokenized.numbers
        if not all(map(numeric_columns.__contains__, tokenized.names)):
            return None
        X = np.full((len(tokenized.numbers), len(numeric_columns)), np.nan)
        X[:, [numeric_columns[name] for name in tokenized.names]] = tokenized.numbers
        return X

    def _encode_token_rows(self, batch: InputBatch, row_slice: slice, start_row: int) -> EncodedInputs:
        """Encode the rows in `row_slice`. In training, pause at each row where the vocabulary must be updated."""
        vocabulary, is_training = self.vocabulary, start_row != PREDICTION_ROW_INDEX
        token_arrays = _get_token_arrays(tokenized := batch.cached_tokens)
        parts, row, resolved_row = [], row_slice.start, -1
        while row < row_slice.stop:
            allocation_row = get_next_allocation_row(start_row + row) - start_row if is_training else row_slice.stop
            row_range = row, min(allocation_row, row_slice.stop), start_row, resolved_row
            X, sparse, new_tokens = encode_tokens(
                token_arrays,
                vocabulary.column_table,
                vocabulary.token_index,
                vocabulary.token_counts,
                row_range,
                vocabulary.column_capacity,
            )
            if len(X):
                parts.append((X, sparse))
                row += len(X)
            if len(new_tokens):
                self._add_columns(tokenized.get_record(row), set(new_tokens.tolist()), start_row + row)
                resolved_row = row
            elif is_training and row == allocation_row:
                vocabulary.allocate_frequent_tokens(start_row + row)
            else:
                continue
            self._update_parser()
            token_arrays = _get_token_arrays(tokenized := self._tokenize_batch(batch))
        X, sparse = parts[0] if len(parts) == 1 else map(_concatenate_ragged, zip(*parts, strict=True))
        if is_training and sparse.size:
            vocabulary.numeric_columns = None
        return X, sparse if sparse.size else None

    def _add_columns(self, row: Mapping, new_tokens: set[int], row_index: int) -> None:
        """Add or name the columns of `new_tokens`, which occur in the parsed `row`, and register the row's features.

        `new_tokens` includes `DENSE_MARKER` if the new numeric tokens are dense features.
        """
        feature_hashes = {token & FEATURE_MASK for token in new_tokens}
        names: dict[int, ColumnName] = {}
        affected_features = (name for name in row if hash_feature_name(name) & FEATURE_MASK in feature_hashes)
        for name in sorted(affected_features, key=get_natural_sort_key):
            names |= {
                token: column_name for token, column_name in _iter_named_tokens(name, row[name]) if token in new_tokens
            }
        added_tokens = self.vocabulary.add_columns(names, DENSE_MARKER in new_tokens, row_index)
        added_features = {names[token][0] for token in added_tokens}
        for name, value in row.items():
            feature = name[0] if is_date_part(name) else name
            # Sparse keys are not registered, because their number is unbounded.
            if (
                feature in added_features
                or value != value
                or (isinstance(value, str | bytes) and feature in self.names)
            ):
                if len(self.names) < MAX_COLUMNS:
                    self.names.setdefault(feature, row_index)
                if not isinstance(value, float):
                    self.text_features[feature] = None


def _get_token_arrays(tokenized: TokenizedBatch) -> tuple[np.ndarray, ...]:
    """Return the `token_arrays` argument of `encode_tokens`."""
    header_tokens = (
        np.fromiter(map(hash_feature_name, tokenized.names), np.int64) if tokenized.names else EMPTY_HEADER_TOKENS
    )
    return header_tokens, tokenized.numbers, tokenized.row_offsets, tokenized.tokens, tokenized.values


def _concatenate_ragged(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Equivalent to `rows.concatenate_padded`, with one copy instead of three when most widths differ."""
    result, start = np.empty((sum(map(len, arrays)), max(array.shape[1] for array in arrays))), 0
    for array in arrays:
        part, start = result[start : start + len(array)], start + len(array)
        part[:, : array.shape[1]], part[:, array.shape[1] :] = array, np.nan
    return result


def _iter_named_tokens(name: Any, value: float | str | bytes) -> Iterator[tuple[int, ColumnName]]:
    """Yield `(token, column name)` for each token of one feature value."""
    if isinstance(value, float):
        yield hash_feature_name(name), name if is_date_part(name) else (name, None)
        return
    yield hash_category(name, value), (name, str(value)[:MAX_NAME_LENGTH])
    words = split_words(value) if isinstance(value, str) else []
    yield from zip(hash_words(name, words), ((name, word[:MAX_NAME_LENGTH]) for word in words), strict=True)
