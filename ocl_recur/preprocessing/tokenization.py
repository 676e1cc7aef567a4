"""Conversion of rows to tokens and values, with time and memory proportional to the number of stored values."""

from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ocl_recur.core.hashing import (
    CATEGORY_KIND,
    FEATURE_MASK,
    KEY_MASK,
    KIND_SHIFT,
    SINGLE_WORD_KIND,
    WORD_KIND,
    hash_category,
    hash_feature_name,
    hash_words,
)
from ocl_recur.preprocessing.input_batch import InputBatch, ParsedColumns
from ocl_recur.preprocessing.value_parser import ValueParser, split_words

# Numbers, categories and distinct words in one row; enough for a flattened 128 × 128 colour image or a novel.
MAX_ROW_VALUES = 50_000
TEXT_CACHE_SIZE = 512  # texts whose tokens are cached, which speeds up row-by-row input
EMPTY_NUMBERS, UNIT_VALUE = np.empty((0, 0)), array("d", [1.0])


class TokenizedBatch(NamedTuple):
    """A batch as a dense array of numeric columns, and each row's remaining tokens in CSR layout."""

    names: Sequence[Hashable]
    numbers: np.ndarray
    """Shape (rows, len(names)), with NaN where the value is not a number."""
    row_offsets: np.ndarray
    """Row i has `tokens[row_offsets[i] : row_offsets[i + 1]]`. The word tokens of a text follow its category token."""
    tokens: np.ndarray
    values: np.ndarray
    """The value of each token: 1 for a category or word, and NaN for a missing number."""
    get_record: Callable[[int], Mapping]
    """Returns the row with a given index, in the format of `ValueParser.parse_record`."""
    parser: ValueParser

    def is_stale(self, parser: ValueParser) -> bool:
        """Return whether `parser`, a later version of `self.parser`, may give some value of this batch another type."""
        if parser is self.parser:
            return False
        # A new code affects the numbers of its feature. A new numeric column affects its categories.
        may_become_categories = {name for name, _ in parser.known_codes - self.parser.known_codes}
        may_become_numbers = parser.numeric_features ^ self.parser.numeric_features
        may_become_numbers |= {name for name, _ in self.parser.known_codes - parser.known_codes}
        if not (may_become_categories or may_become_numbers):
            return False
        category_prefixes = [
            CATEGORY_KIND << KIND_SHIFT | hash_feature_name(name) & FEATURE_MASK for name in may_become_numbers
        ]
        return bool(
            not may_become_categories.isdisjoint(self.names)
            or np.isin(self.tokens[self.values == self.values], [*map(hash_feature_name, may_become_categories)]).any()
            or np.isin(self.tokens & ~KEY_MASK, category_prefixes).any()
        )


def tokenize_batch(batch: InputBatch, names: Sequence[Hashable], parser: ValueParser) -> TokenizedBatch:
    """Parse and tokenize `batch`. `names` are the column names, and are ignored for a list of dicts."""
    if isinstance(batch.data, list):
        return _tokenize_records(batch.data, parser)
    if batch.is_sparse:
        return _tokenize_records(to_records(batch, names), parser)
    try:
        return _tokenize_columns(batch.parse_columns(list(names), parser), parser)
    except TypeError:  # a cell holds a nested value; any other unsupported value raises again below
        return _tokenize_records(to_records(batch, names), parser)


def to_records(batch: InputBatch, names: Sequence[Hashable]) -> list[Mapping]:
    """Return each row of `batch` as a dict, with `names` as the column names."""
    if isinstance(batch.data, list):
        return batch.data
    if not batch.is_sparse:
        frame = batch.data if isinstance(batch.data, pd.DataFrame) else pd.DataFrame(batch.data.reshape(len(batch), -1))
        return [dict(zip(names, row, strict=True)) for row in frame.itertuples(index=False, name=None)]
    matrix = batch.sparse_matrix.copy()
    matrix.sum_duplicates()
    keys, values, offsets = (
        [names[column] for column in matrix.indices.tolist()],
        matrix.data.tolist(),
        matrix.indptr.tolist(),
    )
    return [dict(zip(keys[span], values[span], strict=True)) for span in map(slice, offsets, offsets[1:])]


def tokenize_text(name: Hashable, text: str | bytes, parser: ValueParser) -> list[int]:
    """Return the category token of the entire `text`, followed by its word tokens."""
    category_token = hash_category(name, text)
    if isinstance(text, bytes) or name in parser.categorical_features or not (words := split_words(text)):
        return [category_token]
    return [category_token, *hash_words(name, words, WORD_KIND if len(words) > 1 else SINGLE_WORD_KIND)]


@lru_cache(maxsize=TEXT_CACHE_SIZE)
def _tokenize_text_cached(name: Hashable, text: str | bytes, parser: ValueParser) -> array:
    return array("q", tokenize_text(name, text, parser))


def _tokenize_records(rows: list[Mapping], parser: ValueParser) -> TokenizedBatch:
    """Tokenize a list of dicts. All values become tokens, so the dense array is empty."""
    tokens, values, row_offsets = array("q"), array("d"), array("q", [0])
    for record in rows:
        parsed: dict[Hashable, Any] = parser.parse_record(record)
        for name in [name for name, value in parsed.items() if type(value) is not float]:
            tokens.extend(text_tokens := _tokenize_text_cached(name, parsed.pop(name), parser))
            values.extend(UNIT_VALUE * len(text_tokens))
        tokens.fromlist(list(map(hash_feature_name, parsed)))
        values.fromlist(list(parsed.values()))
        _check_value_count(len(tokens) - row_offsets[-1])
        row_offsets.append(len(tokens))
    arrays = np.frombuffer(row_offsets, np.int64), np.frombuffer(tokens, np.int64), np.frombuffer(values)
    return TokenizedBatch((), EMPTY_NUMBERS, *arrays, lambda row: parser.parse_record(rows[row]), parser)


def _tokenize_columns(parsed_columns: ParsedColumns, parser: ValueParser) -> TokenizedBatch:
    """Tokenize each distinct category once, and scatter its tokens to the rows that have it."""
    row_offsets, columns = np.zeros(len(parsed_columns.numbers) + 1, np.int64), []
    for name, (codes, categories) in parsed_columns.categories.items():
        category_tokens, category_offsets = array("q"), [0]
        for category in categories:
            category_tokens.extend(tokenize_text(name, category, parser))  # type: ignore[arg-type]
            category_offsets.append(len(category_tokens))
        token_counts = np.append(np.diff(category_offsets), 0)[codes]
        columns.append((np.frombuffer(category_tokens, np.int64), np.array(category_offsets)[codes], token_counts))
        row_offsets[1:] += token_counts
    _check_value_count(int(row_offsets.max()))
    row_offsets = row_offsets.cumsum()
    tokens, write_offsets = np.empty(row_offsets[-1], np.int64), row_offsets[:-1].copy()
    for source_tokens, source_offsets, token_counts in columns:
        # The index of each token among the tokens that this column contributes to its row.
        ranks = np.arange(token_counts.sum()) - np.repeat(token_counts.cumsum() - token_counts, token_counts)
        tokens[np.repeat(write_offsets, token_counts) + ranks] = source_tokens[
            np.repeat(source_offsets, token_counts) + ranks
        ]
        write_offsets += token_counts

    def get_record(row_index: int) -> dict[Hashable, Any]:
        texts = {
            name: categories[codes[row_index]]
            for name, (codes, categories) in parsed_columns.categories.items()
            if codes[row_index] >= 0
        }
        return dict(zip(parsed_columns.names, parsed_columns.numbers[row_index].tolist(), strict=True)) | texts

    return TokenizedBatch(
        parsed_columns.names, parsed_columns.numbers, row_offsets, tokens, np.ones(len(tokens)), get_record, parser
    )


def _check_value_count(value_count: int) -> None:
    if value_count > MAX_ROW_VALUES:
        raise ValueError(
            f"a row has {value_count:,} numbers, categories and words, and the limit is {MAX_ROW_VALUES:,}"
        )
