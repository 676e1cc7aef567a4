"""Conversion between the Arrow columns of a trace and the arrays that the metrics accept."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocl_recur.metrics import distances, hits, mean_target
from ocl_recur.metrics.encoding import MISSING_CODE, EncodedColumn, get_code_dtype, is_missing

LOW_CARDINALITY_COLUMNS = ("y", "y_pred", "concept", "true_concept", "visit", "alarm", "entity")
DECODE_BATCH_ROWS = 1 << 18  # rows that are dictionary-decoded at a time
PROBABILITY_PREFIX = "probability_"
"""The prefix of a class's probability column, in a trace and in the output of `predict`."""


def format_class_label(label: Any) -> str:
    """Format `label` for use in a column name.

    >>> format_class_label(1.0), format_class_label("up")
    ('1', 'up')
    """
    return str(int(label) if isinstance(label, float | np.floating) and label.is_integer() else label)


def get_probability_columns(trace: pa.Table, classes: Iterable[Any]) -> dict[Any, pa.ChunkedArray]:
    """Return the probability columns, keyed by the matching label in `classes`, or else by the name's suffix."""
    label_by_text = {format_class_label(label): label for label in classes}
    texts = [
        name.removeprefix(PROBABILITY_PREFIX) for name in trace.column_names if name.startswith(PROBABILITY_PREFIX)
    ]
    return {label_by_text.get(text, text): trace[PROBABILITY_PREFIX + text] for text in texts}


def to_string_array(values: Iterable[Any]) -> pa.Array:
    return pa.array([None if is_missing(value) else str(value) for value in values], pa.string())


def is_string_type(data_type: pa.DataType) -> bool:
    data_type = get_value_type(data_type)
    return pa.types.is_string(data_type) or pa.types.is_large_string(data_type) or pa.types.is_string_view(data_type)


def dictionary_encode_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Dictionary-encode integers or strings with 16-bit indices. Floats rarely repeat, and are returned unchanged."""
    if not (pa.types.is_integer(column.type) or pa.types.is_string(column.type)):
        return column
    dictionary_type = pa.dictionary(pa.int16(), column.type)
    max_chunk_rows = np.iinfo(np.int16).max
    chunks = (
        column[start : start + max_chunk_rows].combine_chunks() for start in range(0, len(column), max_chunk_rows)
    )
    return pa.chunked_array([chunk.dictionary_encode().cast(dictionary_type) for chunk in chunks], dictionary_type)


def dictionary_encode_trace(trace: pa.Table) -> pa.Table:
    return pa.table(
        {
            name: dictionary_encode_column(trace[name]) if name in LOW_CARDINALITY_COLUMNS else trace[name]
            for name in trace.column_names
        }
    )


def get_value_type(data_type: pa.DataType) -> pa.DataType:
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def dictionary_decode_column(column: Any) -> Any:
    """Cast a dictionary-encoded column to its value type: the inverse of `dictionary_encode_column`."""
    return column.cast(get_value_type(column.type))


def factorize_column(column: pa.ChunkedArray | pa.Array) -> EncodedColumn:
    """Encode a column of labels or ids as integer codes with sorted categories."""
    if pa.types.is_nested(column.type):  # tuples, which Arrow stores as lists and cannot hash
        column = to_string_array(tuple(value) if isinstance(value, list) else value for value in column.to_pylist())
    if column.null_count == len(column):
        return EncodedColumn(np.full(len(column), MISSING_CODE, get_code_dtype(0)), [])
    starts = range(0, len(column), DECODE_BATCH_ROWS)
    unique_by_batch = [
        pc.unique(dictionary_decode_column(column[start : start + DECODE_BATCH_ROWS])) for start in starts
    ]
    categories = pc.unique(pa.chunked_array(unique_by_batch)).drop_null()
    codes = np.empty(len(column), get_code_dtype(len(categories)))
    for start in starts:
        block = dictionary_decode_column(column[start : start + DECODE_BATCH_ROWS])
        codes[start : start + DECODE_BATCH_ROWS] = pc.index_in(block, categories).fill_null(MISSING_CODE).to_numpy()
    return EncodedColumn(codes, categories.to_pylist()).sort_categories()


def to_float_array(column: pa.ChunkedArray, like: np.ndarray | None = None) -> np.ndarray:
    """Convert a column of numbers or vectors to floats, with NaN for nulls. An all-null column gets `like`'s shape."""
    if column.null_count == len(column):
        return np.full(len(column) if like is None else like.shape, np.nan)
    if not pa.types.is_nested(column.type):
        return column.cast(pa.float64(), safe=False).to_numpy()
    is_valid = column.is_valid().to_numpy()
    valid_vectors = to_float_array(pc.list_flatten(column)).reshape(is_valid.sum(), -1)
    vectors = np.full((len(column), valid_vectors.shape[1]), np.nan)
    vectors[is_valid] = valid_vectors
    return vectors


def get_label_delays(trace: pa.Table, default_delay: int) -> np.ndarray | int:
    """Return the per-row label delays of `trace`, or `default_delay` if it has no `delay` column."""
    return trace["delay"].fill_null(0).cast(pa.int64()).to_numpy() if "delay" in trace.column_names else default_delay


def compute_row_scores(trace: pa.Table, is_regression: bool, delay: int) -> np.ndarray:
    """Return each row's correctness (1 or 0) or, for regression, its absolute error. Unscored rows are NaN."""
    if not is_regression:
        return hits(factorize_column(trace["y"]), factorize_column(trace["y_pred"]))
    y = to_float_array(trace["y"])
    errors = distances(y, to_float_array(trace["y_pred"], like=y))
    # A row without a prediction gets the error of the running mean, so that skipping hard rows gains nothing.
    return np.where(np.isnan(errors), distances(y, mean_target(y, get_label_delays(trace, delay))), errors)
