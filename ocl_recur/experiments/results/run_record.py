"""The record of a run: its trace as Arrow columns, and the other inputs of scoring."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from ocl_recur.events import Event
from ocl_recur.metrics.encoding import check_consistent_length
from ocl_recur.reporting.trace_columns import (
    PROBABILITY_PREFIX,
    dictionary_decode_column,
    format_class_label,
    is_string_type,
    to_string_array,
)

if TYPE_CHECKING:
    import pandas as pd

MAX_SAMPLE_ROWS = 6000  # feature rows for the report's concept comparison: several hundred per concept
MAX_SAMPLE_CELLS = 1_500_000  # reduces the sampled rows of wide data
INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2  # low-discrepancy step: avoids aliasing with periodic data


@dataclass
class Run:
    """The record of one pass of a model over a stream."""

    trace: pa.Table
    """The per-row results, created by `trace_table`."""
    regression: bool = False
    """Whether the labels are regression targets."""
    events: Sequence[Event] = ()
    """The model's decisions."""
    sample: "pd.DataFrame | None" = None
    """A sample of feature rows, indexed by their position in the trace: see `sample_rows`."""
    has_concepts: bool = True
    """False for a method without an active concept. C-F1 is then not computed from the `concept` column."""
    delay: int = 0
    """The label delay in rows, used if the trace has no `delay` column."""
    first_row: int = 0
    """The `Event.row` of the trace's first row: above 0 if the model had processed rows before."""
    held_out: Mapping[str, Any] | None = None
    """The held-out scores, from `ocl_recur.experiments.heldout`."""
    info: Mapping[str, Any] = field(default_factory=dict)
    """Stored under `run`. Reports group runs by `method` and `params`, and pair them by `scenario` and `seed`."""
    forecasts: Mapping[str, Any] | None = None
    """The scores by horizon, from `ocl_recur.experiments.horizon_backtest`."""


def trace_table(
    y: Any,
    y_pred: Any,
    concept: Any = None,
    error: Any = None,
    *,
    true_concept: Any = None,
    visit: Any = None,
    time: Any = None,
    delay: Any = None,
    alarm: Any = None,
    entity: Any = None,
    probabilities: Any = None,
) -> pa.Table:
    """Create a trace table from arrays, series or lists. None and NaN are missing values.

    Parameters
    ----------
    y
        The labels or targets.
    y_pred
        The predictions.
    concept
        The predicted concepts.
    error
        The error-based measure of each row.
    true_concept
        The true concepts.
    visit
        The concept of the visit that contains each row. It differs from `true_concept` during a gradual change.
    time
        Dates or numbers, for the report's time axis.
    delay
        The delay of each label, in rows.
    alarm
        True where a drift detector fired.
    entity
        The name of each row's entity, if the stream interleaves several.
    probabilities
        A column for each class, as a data frame or a mapping.
    """
    raw_columns = {"y": y, "y_pred": y_pred, "concept": concept, "error": error, "true_concept": true_concept}
    raw_columns |= {"visit": visit, "time": time, "delay": delay, "alarm": alarm, "entity": entity}
    if probabilities is not None:
        raw_columns |= {
            PROBABILITY_PREFIX + format_class_label(label): values for label, values in probabilities.items()
        }
    columns = {name: _to_arrow_array(values) for name, values in raw_columns.items() if values is not None}
    check_consistent_length(*columns.values())
    return pa.table(columns | _promote_to_strings({name: columns[name] for name in ("y", "y_pred")}))


def _to_arrow_array(values: Any) -> pa.Array | pa.ChunkedArray:
    """Convert `values` to Arrow. A matrix becomes a list array, and values of mixed types become strings."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, np.ndarray) and values.ndim == 2:
        if values.shape[1] == 1:
            return _to_arrow_array(values[:, 0])
        return pa.ListArray.from_arrays(np.arange(0, values.size + 1, values.shape[1]), values.astype(float).ravel())
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # values of several types
        return to_string_array(values)


def _promote_to_strings(columns: Mapping[Any, pa.Array | pa.ChunkedArray]) -> dict[Any, pa.Array]:
    """Return the non-string `columns` cast to strings if any other column is a string, so that they compare equal."""
    non_string = {key: column for key, column in columns.items() if not is_string_type(column.type)}
    return (
        {key: to_string_array(column.to_pylist()) for key, column in non_string.items()}
        if len(non_string) < len(columns)
        else {}
    )


def concatenate_traces(trace_chunks: Sequence[pa.Table]) -> pa.Table:
    """Concatenate consecutive trace chunks, whose column types may differ, as when the first has no predictions.

    A class's probability is null in the chunks before it first appears. If a chunk has predictions but no
    probabilities, as happens above the model's class limit, all probability columns are dropped because they would be
    incomplete.
    """
    names = dict.fromkeys(name for chunk in trace_chunks for name in chunk.column_names)
    probability_names = [name for name in names if name.startswith(PROBABILITY_PREFIX)]
    trace = trace_table(
        **{name: _concatenate_column(trace_chunks, name) for name in names if name not in probability_names}
    )
    if all(
        chunk["y_pred"].null_count == len(chunk) or set(probability_names) & set(chunk.column_names)
        for chunk in trace_chunks
    ):
        for name in probability_names:
            trace = trace.append_column(name, _concatenate_column(trace_chunks, name))
    return trace


def _concatenate_column(trace_chunks: Sequence[pa.Table], column_name: str) -> pa.ChunkedArray:
    """Concatenate one column, with nulls for chunks that lack it. Incompatible types are converted to strings."""
    arrays = [
        chunk[column_name] if column_name in chunk.column_names else pa.nulls(len(chunk)) for chunk in trace_chunks
    ]
    if len({array.type for array in arrays} - {pa.null()}) > 1:
        arrays = [dictionary_decode_column(array) for array in arrays]
    try:
        return pa.concat_tables([pa.table([array], [column_name]) for array in arrays], promote_options="permissive")[0]
    except pa.ArrowException:
        return pa.chunked_array([to_string_array(array.to_pylist()) for array in arrays])


def sample_rows(X: "pd.DataFrame", start_row: int, total_row_count: int) -> "pd.DataFrame":
    """Return the sampled rows of the chunk `X`, which begins at `start_row` of a stream of `total_row_count` rows.

    The selection depends only on the row indices, so it is independent of chunking and of resuming.
    """
    row_indices = np.arange(start_row, start_row + len(X))
    sample_size = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS / max(X.shape[1], 1))
    is_sampled = row_indices * INVERSE_GOLDEN_RATIO % 1 < sample_size / max(total_row_count, 1)
    return X.iloc[is_sampled].set_axis(row_indices[is_sampled])
