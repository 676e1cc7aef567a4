"""A cache that maps encoded rows back to the user's original dicts, for River learners."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from ocl_recur.core.hashing import KIND_SHIFT, NUMBER_KIND, is_date_part
from ocl_recur.preprocessing.token_kernels import ColumnField
from ocl_recur.preprocessing.value_parser import is_missing
from ocl_recur.state import Stateful

# A row reference is a quiet NaN whose high bits are a tag, and whose low bits are a row index.
STREAM_ROW_TAG = 0x7FFD << 48  # a training row, by stream index
QUERY_ROW_TAG = 0x7FFE << 48  # a row that is only predicted, by index in `query_rows`
ROW_INDEX_MASK = 2**48 - 1
PRUNE_SLACK_ROWS = 4096  # extra rows that are cached before pruning, to amortize the search for references
MAX_CACHED_FORMATS = 1024  # feature signatures for which the accepted row format is cached


class RawRowCache(Stateful, tag="originals"):
    """Stores each row that has sparse values for as long as any component of the model holds its encoded row.

    Methods pass only `X` to a learner, so column 0 of `X` references the original row in the payload of a NaN. Copying
    preserves the payload, and all other code treats the value as missing.
    """

    caches = ("query_rows", "format_cache")

    def __init__(self, encoder: Any) -> None:
        self.encoder = encoder
        self.rows: dict[int, Mapping] = {}
        """The original rows, by stream index."""
        self.referenced_count = 0
        """The number of rows that were still referenced at the last pruning."""
        self.reset_transient_state()

    def __setstate__(self, state: dict) -> None:
        super().__setstate__(state)
        self.reset_transient_state()

    def reset_transient_state(self) -> None:
        self.query_rows: list[Mapping] = []
        self.format_cache: dict[frozenset, int] = {}

    @property
    def needs_pruning(self) -> bool:
        return len(self.rows) > 2 * self.referenced_count + PRUNE_SLACK_ROWS

    def add_rows(self, raw_rows: list[Mapping], X: np.ndarray, sparse: np.ndarray, start_row: int | None) -> None:
        """Cache the `raw_rows` that have sparse values, and write their references to column 0 of `X`.

        `start_row` is the stream index of the first row. If it is None, the rows are only predicted, and are cached
        until the next such call.
        """
        rows = np.flatnonzero(~np.isnan(sparse[:, 0]))
        if start_row is None:
            self.query_rows = raw_rows
        else:
            self.rows |= {start_row + row: copy.deepcopy(dict(raw_rows[row])) for row in rows.tolist()}
        X.view(np.int64)[rows, 0] = rows + (QUERY_ROW_TAG if start_row is None else STREAM_ROW_TAG + start_row)

    def prune_unreferenced(self, arrays: Iterable[np.ndarray]) -> None:
        """Delete the rows that no element of `arrays` references."""
        bit_arrays = [array.reshape(-1).view(np.int64) for array in arrays if array.nbytes % 8 == 0]
        referenced = {
            row
            for bits in bit_arrays
            for row in (bits[bits & ~ROW_INDEX_MASK == STREAM_ROW_TAG] & ROW_INDEX_MASK).tolist()
        }
        self.rows = {row_index: row for row_index, row in self.rows.items() if row_index in referenced}
        self.referenced_count = len(self.rows)
        self.reset_transient_state()

    def decode_rows(self, X: np.ndarray, accepts_row: Callable[[dict], bool]) -> Iterator[dict]:
        """Yield each row of `X` as a dict without missing values, in the first format that `accepts_row` accepts.

        1. Numbers and text by feature name, with nested values flattened and dates expanded to numeric features.
        2. The original row.
        3. Only numbers, with a 0/1 indicator for each category that has a column.
        """
        vocabulary = self.encoder.vocabulary
        kinds = (vocabulary.column_table[ColumnField.TOKEN] >> KIND_SHIFT).tolist()
        is_frequent = vocabulary.column_table[ColumnField.IS_FREQUENT].tolist()
        names = [
            name and name[0] if kind == NUMBER_KIND else None
            for name, kind in zip(vocabulary.names, kinds, strict=True)
        ]
        numeric_columns = [
            (column, name) for column, name in enumerate(names) if name is not None and not is_frequent[column]
        ]
        encoded_columns = [(column, f"<column {column}>") for column, kind in enumerate(kinds) if kind != NUMBER_KIND]
        references = X[:, :1].view(np.int64).ravel().tolist() if X.size else [0] * len(X)
        for values, reference in zip(X.tolist(), references, strict=True):
            raw_row = (
                self.query_rows[reference & ROW_INDEX_MASK]
                if reference & ~ROW_INDEX_MASK == QUERY_ROW_TAG
                else self.rows.get(reference - STREAM_ROW_TAG)
            )
            if raw_row is None:
                yield _select_present_values(values, numeric_columns)
                continue
            parsed_row = {
                _format_feature_name(name): value
                for name, value in self.encoder.parser.parse_record(raw_row).items()
                if value == value
            }
            formatters = (
                lambda parsed_row=parsed_row: parsed_row,
                lambda raw_row=raw_row: {name: value for name, value in raw_row.items() if not is_missing(value)},
                lambda parsed_row=parsed_row, values=values: (
                    _select_numeric_values(parsed_row) | _select_present_values(values, encoded_columns)
                ),
            )
            signature = frozenset((name, type(value)) for name, value in raw_row.items() if not isinstance(value, Real))
            if signature not in self.format_cache:
                self.format_cache = self.format_cache if len(self.format_cache) < MAX_CACHED_FORMATS else {}
                self.format_cache[signature] = next(
                    (index for index, formatter in enumerate(formatters) if accepts_row(formatter())), 0
                )
            yield formatters[self.format_cache[signature]]()


def _select_present_values(values: list[float], names: list[tuple[int, Any]]) -> dict:
    """Return `{name: values[column]}` for each `(column, name)` in `names` whose value exists and is not NaN."""
    return {name: values[column] for column, name in names if column < len(values) and values[column] == values[column]}


def _select_numeric_values(row: dict) -> dict:
    return {name: value for name, value in row.items() if isinstance(value, float)}


def _format_feature_name(name: Any) -> Hashable:
    """Convert a date part's tuple name to a string, because some River models sort the feature names."""
    return f"{name[0]} {name[1]}" if is_date_part(name) else name
