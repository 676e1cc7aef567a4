"""The mapping from tokens (features, categories and words) to the columns of `X`.

A token gets an immediate column at its first occurrence while capacity remains. Otherwise it is counted, and gets a
frequent-token column at a later allocation if it occurs often enough.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ocl_recur.core.hashing import (
    CALENDAR_KIND,
    CATEGORY_KIND,
    KIND_SHIFT,
    NUMBER_KIND,
    SINGLE_WORD_KIND,
    TIMESTAMP_KIND,
    WORD_KIND,
)
from ocl_recur.preprocessing.token_kernels import (
    MAX_UNCONDITIONAL_NUMERIC_COLUMNS,
    MAX_UNREPEATED_CATEGORIES,
    UNNAMED,
    ColumnField,
)
from ocl_recur.state import Stateful

MAX_COLUMNS = 50_000  # fits a flattened 128 × 128 colour image; a dense first layer is unsuitable for wider inputs
MAX_IMMEDIATE_COLUMNS = 256  # immediate columns for categories and date parts, over all features
MAX_FREQUENT_COLUMNS = 256  # each costs time in every row, and the other tokens remain in `Rows.sparse`
COUNT_TABLE_SIZE = 4093  # a prime, large enough for every token that occurs once in a few hundred rows
# The interval between allocations doubles from the first value to the second. Allocations are infrequent because each
# one resizes every model state and buffer.
FIRST_ALLOCATION_ROWS, ALLOCATION_INTERVAL_ROWS = 64, 512
# The count at which a token is frequent. Counts are halved every ALLOCATION_INTERVAL_ROWS, so this is about one
# occurrence in 200 rows.
MIN_TOKEN_COUNT = 5
# Rows without an occurrence after which a token's column can be reassigned, if no frequent-token column is free.
STALE_TOKEN_ROWS = 20_000
RESERVED_TOKEN = (SINGLE_WORD_KIND + 1) << KIND_SHIFT
"""The token of a column that no input value maps to."""

ColumnName = tuple[Hashable, str | None]
"""A column's feature name, and its category, word or date part (None for a numeric feature)."""


class ColumnVocabulary(Stateful, tag="columns"):
    """Assigns columns of `X` to tokens.

    Column names are only for display. A name can be erased, and is restored when its token occurs again.
    """

    caches = (
        "token_index",
        "column_capacity",
        "numeric_columns",
        "date_columns",
        "timestamp_column",
        "indicator_columns",
        "drift_excluded_columns",
        "word_columns",
    )

    def __init__(self) -> None:
        self.column_table = np.empty((len(ColumnField), 0), np.int64)
        """Shape (fields, columns). `ColumnField` indexes the first axis."""
        self.names: list[ColumnName | None] = []
        self.token_counts = np.zeros((2, COUNT_TABLE_SIZE), np.int64)
        """A hash table of recurring tokens that have no column: row 0 holds the tokens, and row 1 their counts."""
        self.reset_transient_state()

    def __len__(self) -> int:
        return len(self.names)

    def __getstate__(self) -> dict:
        return super().__getstate__() | {"token_counts": self.token_counts if self.token_counts.any() else None}

    def __setstate__(self, state: dict) -> None:
        super().__setstate__(state)
        if self.token_counts is None:
            self.token_counts = np.zeros((2, COUNT_TABLE_SIZE), np.int64)
        self.reset_transient_state()

    def reset_transient_state(self) -> None:
        """Rebuild the token index, the capacities and the column groups from `column_table`."""
        order = np.argsort(self.column_table[ColumnField.TOKEN])
        self.token_index = np.array([self.column_table[ColumnField.TOKEN, order], order])
        kinds = self.column_table[ColumnField.TOKEN] >> KIND_SHIFT
        is_frequent = self.column_table[ColumnField.IS_FREQUENT] > 0
        is_date = (kinds == CALENDAR_KIND) | (kinds == TIMESTAMP_KIND)
        numeric_count = len(_get_true_indices((kinds == NUMBER_KIND) & ~is_frequent))
        immediate_count = len(_get_true_indices(~is_frequent)) - numeric_count
        self.column_capacity = numeric_count, MAX_COLUMNS - len(self), MAX_IMMEDIATE_COLUMNS - immediate_count
        # `methods.base.Setup` documents these column groups.
        self.date_columns = _get_true_indices(is_date)
        self.timestamp_column = next(iter(_get_true_indices(kinds == TIMESTAMP_KIND)), None)
        self.word_columns = _get_true_indices(kinds == WORD_KIND)
        self.indicator_columns = _get_true_indices((kinds == CATEGORY_KIND) | is_frequent)
        self.drift_excluded_columns = _get_true_indices(is_date | is_frequent | (kinds > SINGLE_WORD_KIND))
        self.numeric_columns: dict[Hashable, int] | None = None
        """The column index of each feature if all rows so far had only dense numeric features, and otherwise None."""
        if numeric_count == len(self) and not self.token_counts.any() and None not in self.names:
            self.numeric_columns = {name[0]: column for column, name in enumerate(self.names) if name}

    def add_columns(self, names: dict[int, ColumnName], is_dense: bool, row_index: int) -> list[int]:
        """Name the columns of the tokens in `names`, and create the missing columns as far as capacity allows.

        If `is_dense`, all numeric tokens get a column. Return the tokens in `names` that now have an immediate column.
        """
        numeric_count, _, free_immediate_count = self.column_capacity
        free_counts = {
            True: len(names) if is_dense else MAX_UNCONDITIONAL_NUMERIC_COLUMNS - numeric_count,
            False: free_immediate_count,
        }
        named_tokens, new_tokens = [], []
        for (token, name), column in zip(names.items(), self._find_columns(list(names)).tolist(), strict=True):
            if column >= 0:
                self.names[column], self.column_table[ColumnField.NAME_SOURCE_ROW, column] = name, row_index
                named_tokens += [] if self.column_table[ColumnField.IS_FREQUENT, column] else [token]
            elif free_counts[is_numeric := token >> KIND_SHIFT == NUMBER_KIND] > 0:
                free_counts[is_numeric] -= 1
                new_tokens.append(token)
        if new_tokens or not self.token_counts.any():
            self.append(new_tokens, [names[token] for token in new_tokens], row_index)
        return named_tokens + new_tokens

    def append(
        self, tokens: list[int], names: list[ColumnName | None], row_index: int, is_frequent: bool = False
    ) -> None:
        """Append a column for each of `tokens`, which occurred at stream index `row_index`."""
        self.column_table = np.hstack([self.column_table, _create_table_entries(tokens, row_index, is_frequent)])
        self.names += names
        self.reset_transient_state()

    def allocate_frequent_tokens(self, row_index: int) -> None:
        """Assign the free frequent-token columns, and then the stale ones, to the tokens with the highest counts."""
        slots = np.flatnonzero(self.token_counts[1] >= MIN_TOKEN_COUNT)
        slots = slots[np.argsort(-self.token_counts[1, slots], kind="stable")]
        slots = slots[self._find_columns(self.token_counts[0, slots]) < 0]
        frequent_columns = np.flatnonzero(self.column_table[ColumnField.IS_FREQUENT])
        stale_columns = frequent_columns[
            self.column_table[ColumnField.LAST_SEEN_ROW, frequent_columns] < row_index - STALE_TOKEN_ROWS
        ]
        stale_columns = stale_columns[
            np.argsort(self.column_table[ColumnField.LAST_SEEN_ROW, stale_columns], kind="stable")
        ]
        free_count = MAX_FREQUENT_COLUMNS - len(frequent_columns)
        slots = slots[: free_count + len(stale_columns)]
        tokens, self.token_counts[1, slots] = self.token_counts[0, slots].tolist(), 0
        if row_index % ALLOCATION_INTERVAL_ROWS == 0:
            self.token_counts[1] //= 2
        for column, token in zip(stale_columns.tolist(), tokens[free_count:], strict=False):
            self.column_table[:, [column]] = _create_table_entries([token], row_index, is_frequent=True)
            self.names[column] = None
        if tokens:
            self.append(tokens[:free_count], [None] * len(tokens[:free_count]), row_index, is_frequent=True)

    def erase_names(self, get_delete_mask: Callable[[np.ndarray], np.ndarray], feature_names: set[Hashable]) -> None:
        """Erase the token counts, the names of all columns of `feature_names`, and the names taken from deleted rows.

        `get_delete_mask` maps stream indices to a boolean mask of the deleted rows.
        """
        self.token_counts[:] = 0
        indicator_columns = np.array(self.indicator_columns, np.intp)
        is_erased = get_delete_mask(self.column_table[ColumnField.NAME_SOURCE_ROW, indicator_columns])
        erased_columns = set(indicator_columns[is_erased].tolist())
        for column, name in enumerate(self.names):
            if name and (column in erased_columns or name[0] in feature_names):
                self.names[column], self.column_table[ColumnField.NAME_SOURCE_ROW, column] = None, UNNAMED
        self.reset_transient_state()

    def infer_feature_types(self) -> tuple[frozenset, frozenset, frozenset]:
        """Return `numeric_features`, `code_features` and `known_codes` of a `ValueParser`.

        A feature is numeric if it had a number before its categories were established, so that one stray number does
        not convert a feature of postcodes.
        """
        category_counts, is_numeric, codes = Counter[Hashable](), dict[Hashable, bool](), set()
        for name, kind in zip(self.names, (self.column_table[ColumnField.TOKEN] >> KIND_SHIFT).tolist(), strict=True):
            if name and kind == NUMBER_KIND:
                is_numeric[name[0]] = category_counts[name[0]] <= MAX_UNREPEATED_CATEGORIES
            elif name and kind == CATEGORY_KIND:
                category_counts[name[0]] += 1
                if name[1] and name[1].isdecimal() and name[1] == str(int(name[1])):
                    codes.add((name[0], int(name[1])))
        known_codes = frozenset(code for code in codes if code[0] not in is_numeric)
        numeric_features = frozenset(feature for feature in is_numeric if is_numeric[feature])
        return numeric_features, frozenset(feature for feature, _ in known_codes), known_codes

    def _find_columns(self, tokens: Any) -> np.ndarray:
        """Return the column index of each token, or -1 for a token without a column."""
        padded_index = np.hstack([self.token_index, [[-1], [-1]]])
        nearest_tokens, columns = padded_index[:, np.searchsorted(self.token_index[0], tokens)]
        return np.where(nearest_tokens == tokens, columns, -1)


def get_next_allocation_row(row_index: int) -> int:
    """Return the first stream index after `row_index` at which frequent tokens are allocated columns."""
    next_power_of_two = max(1 << row_index.bit_length(), FIRST_ALLOCATION_ROWS)
    next_multiple = row_index - row_index % ALLOCATION_INTERVAL_ROWS + ALLOCATION_INTERVAL_ROWS
    return min(next_power_of_two, next_multiple)


def _create_table_entries(tokens: list[int], row_index: int, is_frequent: bool) -> np.ndarray:
    """Return the `column_table` entries of new columns. A frequent token has no name until it occurs again."""
    entries = np.empty((len(ColumnField), len(tokens)), np.int64)
    entries[ColumnField.TOKEN] = tokens
    entries[ColumnField.IS_FREQUENT] = is_frequent
    entries[ColumnField.LAST_SEEN_ROW] = row_index
    entries[ColumnField.NAME_SOURCE_ROW] = UNNAMED if is_frequent else row_index
    return entries


def _get_true_indices(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(np.flatnonzero(mask).tolist())
