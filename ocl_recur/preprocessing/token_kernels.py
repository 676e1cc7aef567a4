"""Kernels that write tokenized rows to dense and sparse arrays, and detect tokens that need a column or a name."""

from enum import IntEnum

import numpy as np

from ocl_recur.core.hashing import (
    CATEGORY_KIND,
    KEY_MASK,
    KIND_SHIFT,
    NUMBER_KIND,
    SINGLE_WORD_KIND,
    TIMESTAMP_KIND,
    WORD_KIND,
)
from ocl_recur.core.jit import kernel


class ColumnField(IntEnum):
    """The rows of `column_table`, which has one column per column of `X`."""

    TOKEN = 0
    IS_FREQUENT = 1  # 1 if the column was allocated by frequency, 0 if at the token's first occurrence
    LAST_SEEN_ROW = 2  # the stream index of the token's last occurrence
    NAME_SOURCE_ROW = 3  # the stream index of the row that supplied the column name, or UNNAMED


UNNAMED = -2  # the NAME_SOURCE_ROW of a column without a name
PREDICTION_ROW_INDEX = -1  # replaces the stream index of rows that are only predicted, and must not change any state
DENSE_MARKER = -1  # ends an array of new tokens whose numeric tokens are dense features
MAX_UNCONDITIONAL_NUMERIC_COLUMNS = 32  # numeric features that get a column even if their row is sparse
MAX_IMMEDIATE_CATEGORIES = 16  # categories of one feature that get a column at first occurrence; enough for months
# The limit until one of the categories repeats, because columns for unique ids only add noise.
MAX_UNREPEATED_CATEGORIES = 4
SECONDS_PER_HOUR = 3600


@kernel
def encode_tokens(
    token_arrays: tuple,
    column_table: np.ndarray,
    token_index: np.ndarray,
    token_counts: np.ndarray,
    row_range: tuple,
    column_capacity: tuple,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Encode rows until one has a token that needs a column or a name.

    Return `X` and `sparse` for the rows before that row, and its new tokens (empty if all rows were encoded).

    Parameters
    ----------
    token_arrays
        The tokens of the numeric column names, then `numbers`, `row_offsets`, `tokens` and `values` of a
        `TokenizedBatch`.
    column_table, token_counts
        The arrays of a `ColumnVocabulary`. They are updated in place, unless the rows are only predicted.
    token_index
        Shape (2, columns): the sorted tokens of `column_table`, and their column indices.
    row_range
        The first row, the exclusive end row, the stream index of row 0 (or `PREDICTION_ROW_INDEX`), and a row whose new
        tokens were already handled (or -1).
    column_capacity
        The number of dense numeric columns, of free columns, and of free immediate columns for categories and dates.
    """
    header_tokens, numbers, row_offsets, row_tokens, row_values = token_arrays
    start, stop, start_row, resolved_row = row_range
    header_columns = np.empty(len(header_tokens), np.int64)
    for j in range(len(header_tokens)):
        header_columns[j] = _find_column(token_index, header_tokens[j])
    max_token_count = len(header_tokens) + (row_offsets[start + 1 : stop + 1] - row_offsets[start:stop]).max()
    tokens, columns, values = (
        np.empty(max_token_count, np.int64),
        np.empty(max_token_count, np.int64),
        np.empty(max_token_count),
    )
    X, new_tokens = np.empty((stop - start, column_table.shape[1])), tokens[:0]
    sparse_pairs = np.empty(4 * (len(header_tokens) * len(X) + row_offsets[stop] - row_offsets[start]))
    pair_offsets, encoded_count = np.zeros(len(X) + 1, np.int64), 0
    for row in range(start, stop):
        count = 0
        for j in range(len(header_tokens)):
            tokens[count], columns[count], values[count] = header_tokens[j], header_columns[j], numbers[row, j]
            count += numbers[row, j] == numbers[row, j]
        for index in range(row_offsets[row], row_offsets[row + 1]):
            tokens[count], columns[count], values[count] = (
                row_tokens[index],
                _find_column(token_index, _normalize_word_token(row_tokens[index])),
                row_values[index],
            )
            count += row_values[index] == row_values[index]
        if start_row != PREDICTION_ROW_INDEX:
            if row != resolved_row:
                new_tokens = _find_new_tokens(
                    tokens[:count], columns, values, column_table, token_index, column_capacity, len(header_tokens) > 0
                )
                if len(new_tokens):
                    break
            _update_token_counts(tokens[:count], columns, values, column_table, token_counts, start_row + row)
        pair_offsets[encoded_count + 1] = _write_row(
            tokens[:count],
            columns,
            values,
            column_table,
            token_index,
            X[encoded_count],
            sparse_pairs,
            pair_offsets[encoded_count],
        )
        encoded_count += 1
    sparse_width = 0
    for row in range(encoded_count):
        sparse_width = max(sparse_width, pair_offsets[row + 1] - pair_offsets[row])
    sparse = np.full((encoded_count, sparse_width), np.nan)
    for row in range(encoded_count):
        for index in range(pair_offsets[row], pair_offsets[row + 1]):
            sparse[row, index - pair_offsets[row]] = sparse_pairs[index]
    return X[:encoded_count], sparse, new_tokens


@kernel
def _write_row(
    tokens: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    column_table: np.ndarray,
    token_index: np.ndarray,
    x: np.ndarray,
    sparse_pairs: np.ndarray,
    end: int,
) -> int:
    """Write one row's dense values to `x`, and its (key, value) pairs to `sparse_pairs[end:]`. Return the new end."""
    for column in range(len(x)):
        x[column] = 0.0 if column_table[ColumnField.IS_FREQUENT, column] else np.nan
    for index in range(len(tokens)):
        token, column, value = tokens[index], columns[index], values[index]
        kind, key = token >> KIND_SHIFT, token & KEY_MASK
        if kind == CATEGORY_KIND:
            for category_column in _find_category_columns(token_index, token):
                x[category_column] = 0.0
        if column >= 0:
            x[column] = value
        if kind == TIMESTAMP_KIND:  # one-hot keys for the hour and the day of the week
            hour, weekday = int(value // SECONDS_PER_HOUR % 24), int(value // (24 * SECONDS_PER_HOUR) % 7)
            sparse_pairs[end], sparse_pairs[end + 1] = (key + 1 + hour) & KEY_MASK, 1.0
            sparse_pairs[end + 2], sparse_pairs[end + 3] = (key + 25 + weekday) & KEY_MASK, 1.0
            end += 4
        elif kind >= CATEGORY_KIND or (
            kind == NUMBER_KIND and value != 0 and (column < 0 or column_table[ColumnField.IS_FREQUENT, column])
        ):
            sparse_pairs[end], sparse_pairs[end + 1] = key, value
            end += 2
    return end


@kernel
def _find_new_tokens(
    tokens: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    column_table: np.ndarray,
    token_index: np.ndarray,
    column_capacity: tuple,
    is_tabular: bool,
) -> np.ndarray:
    """Return the tokens of one row that need an immediate column, or whose column has no name.

    New numeric tokens are dense features, rather than sparse keys, if the row has at least half of the known numeric
    features and the new values do not resemble word counts (mostly 1 and never 0). In that case the result ends with
    `DENSE_MARKER`.
    """
    numeric_count, free_count, free_immediate_count = column_capacity
    known_count = new_count = one_count = zero_count = 0
    for index in range(len(tokens)):
        if tokens[index] >> KIND_SHIFT == NUMBER_KIND:
            if columns[index] < 0:
                new_count += 1
                one_count += values[index] == 1
                zero_count += values[index] == 0
            else:
                known_count += not column_table[ColumnField.IS_FREQUENT, columns[index]]
    has_dense_values = is_tabular or zero_count > 0 or 2 * one_count < new_count
    is_dense = 0 < new_count <= free_count and 2 * known_count >= numeric_count and has_dense_values
    new_tokens, count = np.empty(len(tokens) + 1, np.int64), 0
    for index in range(len(tokens)):
        token, kind = tokens[index], tokens[index] >> KIND_SHIFT
        if columns[index] >= 0:
            is_selected = column_table[ColumnField.NAME_SOURCE_ROW, columns[index]] == UNNAMED
        elif kind == CATEGORY_KIND:
            is_selected = free_immediate_count > 0 and _can_add_category(
                _find_category_columns(token_index, token), column_table
            )
        elif kind == NUMBER_KIND:
            is_selected = is_dense or numeric_count < MAX_UNCONDITIONAL_NUMERIC_COLUMNS
        else:
            is_selected = kind <= TIMESTAMP_KIND and free_immediate_count > 0
        new_tokens[count] = _normalize_word_token(token)
        count += is_selected
    new_tokens[count] = DENSE_MARKER
    return new_tokens[: count + is_dense]


@kernel
def _can_add_category(category_columns: np.ndarray, column_table: np.ndarray) -> bool:
    """Return whether a feature whose categories have `category_columns` may get another immediate column."""
    if len(category_columns) >= MAX_IMMEDIATE_CATEGORIES:
        return False
    has_repeated = False
    for column in category_columns:
        has_repeated |= (
            column_table[ColumnField.LAST_SEEN_ROW, column] > column_table[ColumnField.NAME_SOURCE_ROW, column]
        )
    return has_repeated or len(category_columns) < MAX_UNREPEATED_CATEGORIES


@kernel
def _update_token_counts(
    tokens: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    column_table: np.ndarray,
    token_counts: np.ndarray,
    row_index: int,
) -> None:
    """Update `LAST_SEEN_ROW` for the tokens of one row that have a column, and count those that have none.

    Each slot of the hash table `token_counts` runs the Boyer-Moore majority vote: it holds one token, and the margin of
    its count over the colliding tokens.
    """
    category_lacks_column = False  # the words of a text are counted only if its category has no column
    for index in range(len(tokens)):
        token, kind = tokens[index], tokens[index] >> KIND_SHIFT
        if kind == CATEGORY_KIND:
            category_lacks_column = columns[index] < 0
        if columns[index] >= 0:
            column_table[ColumnField.LAST_SEEN_ROW, columns[index]] = row_index
        elif (
            kind == CATEGORY_KIND
            or (kind == WORD_KIND and category_lacks_column)
            or (kind == NUMBER_KIND and values[index] != 0)
        ):
            slot = token % token_counts.shape[1]
            if token_counts[1, slot] == 0:
                token_counts[0, slot] = token
            token_counts[1, slot] += 1 if token_counts[0, slot] == token else -1


@kernel
def _normalize_word_token(token: int) -> int:
    """Convert a `SINGLE_WORD_KIND` token to the `WORD_KIND` token whose column it shares. Return others unchanged.

    Single-word tokens are not counted for a column, because their category token is.
    """
    return token - ((SINGLE_WORD_KIND - WORD_KIND) << KIND_SHIFT) if token >> KIND_SHIFT == SINGLE_WORD_KIND else token


@kernel
def _find_category_columns(token_index: np.ndarray, category_token: int) -> np.ndarray:
    """Return the columns of all categories of the feature that `category_token` belongs to."""
    start = _search_sorted(token_index, category_token & ~KEY_MASK)
    stop = _search_sorted(token_index, (category_token | KEY_MASK) + 1)
    return token_index[1, start:stop]


@kernel
def _search_sorted(token_index: np.ndarray, token: int) -> int:
    """Return the leftmost insertion index of `token` in `token_index[0]`, by binary search."""
    low, high = 0, token_index.shape[1]
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if token_index[0, middle] < token else (low, middle)
    return low


@kernel
def _find_column(token_index: np.ndarray, token: int) -> int:
    """Return the column index of `token`, or -1 if it has no column."""
    index = _search_sorted(token_index, token)
    return token_index[1, index] if index < token_index.shape[1] and token_index[0, index] == token else -1
