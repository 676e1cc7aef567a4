"""Downsampling of a trace to curves, so that the size of a report does not grow with the row count."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ocl_recur.metrics import recognition, transitions
from ocl_recur.metrics.encoding import EncodedColumn
from ocl_recur.metrics.intervals import Estimate
from ocl_recur.metrics.recurrence import compute_recovery_curve, compute_segment_means
from ocl_recur.reporting.summary_tables import Metrics, get_concept_name
from ocl_recur.reporting.trace_columns import compute_row_scores, factorize_column, to_float_array

MAX_CURVE_POINTS = 600  # about one per typographic point of a figure's width
WINDOWS_PER_STREAM = 120  # the rolling window is about the stream length divided by this
MIN_WINDOW_ROWS = 50  # with fewer labelled rows, accuracy is dominated by noise
# The bins of a recovery curve grow geometrically, so the resolution is highest just after the change.
FIRST_OFFSET_ROWS = 10
OFFSET_GROWTH_FACTOR = 1.6
MIN_MONOTONIC_FRACTION = 0.9  # of timestamps that must be non-decreasing for time to be used as the x axis


@dataclass
class RunCurves:
    """The curves of one run. The time series have one value for each of `row_indices`."""

    row_indices: np.ndarray
    timestamps: np.ndarray | None
    window_size: int
    rolling_score: np.ndarray
    """Accuracy or MAE over the `window_size` rows that end at each index."""
    rolling_measure: np.ndarray | None
    true_concepts: EncodedColumn | None
    predicted_concepts: EncodedColumn | None
    predicted_to_true_concept: dict[Any, Any]
    """The true concept matched to each predicted one, in descending order of the predicted concept's row count."""
    predicted_transitions: list[tuple[Any, Any, int]]
    recovery_bin_edges: np.ndarray
    """The bin edges of the two recovery curves below, in rows since a change."""
    first_visit_curve: Estimate
    recurrence_curve: Estimate


def compute_curves(metrics: Metrics, trace: pa.Table, start_row: int = 0) -> RunCurves:
    """Compute the curves of a run. Time series begin at `start_row`; the other fields cover the entire run."""
    row_count = len(trace) - start_row
    column_names = trace.column_names
    row_indices = start_row + np.linspace(0, row_count - 1, min(MAX_CURVE_POINTS, row_count)).round().astype(int)
    target_window_size = max(
        MIN_WINDOW_ROWS * len(trace) / max(metrics["scored_rows"], 1), row_count / WINDOWS_PER_STREAM
    )
    window_size = min(int(float(f"{target_window_size:.1g}")), max(row_count // 4, 1))  # one significant digit
    delay = 0 if "delay" in column_names else metrics["settings"]["delay"]
    row_scores = compute_row_scores(trace, metrics["task"] == "regression", delay)

    def compute_rolling_mean(column: np.ndarray) -> np.ndarray:
        means = compute_segment_means(column, np.maximum(row_indices + 1 - window_size, 0), row_indices + 1)
        return np.where(row_indices + 1 >= window_size, means, np.nan)

    true_concepts = None
    predicted_concepts = factorize_column(trace["concept"]) if metrics["states"] else None
    if metrics["visits_from"] == "true":
        ids = factorize_column(trace["true_concept" if "true_concept" in column_names else "visit"])
        true_concepts = EncodedColumn(ids.codes, [get_concept_name(metrics, concept) for concept in ids.categories])
    predicted_to_true = {}
    if true_concepts is not None and predicted_concepts is not None:
        matches = recognition(true_concepts, predicted_concepts).context_of
        row_counts = np.bincount(predicted_concepts.codes[predicted_concepts.valid_mask])
        states = (predicted_concepts.categories[code] for code in np.argsort(-row_counts, kind="stable"))
        predicted_to_true = {state: matches[state] for state in states if state in matches}

    visit_starts, visit_lengths, visit_numbers = (
        np.array([visit[key] for visit in metrics["recurrences"]]) for key in ("start", "rows", "visit")
    )
    horizon = max(np.median(visit_lengths[visit_numbers > 1] if (visit_numbers > 1).any() else visit_lengths), 1)
    bin_count = max(round(np.log(horizon / FIRST_OFFSET_ROWS) / np.log(OFFSET_GROWTH_FACTOR)), 0)
    bin_edges = np.unique(
        np.append(0, np.geomspace(horizon, min(FIRST_OFFSET_ROWS, horizon), bin_count + 1).round().astype(int))
    )
    return RunCurves(
        row_indices=row_indices,
        timestamps=_create_time_axis(trace["time"].take(row_indices)) if "time" in column_names else None,
        window_size=window_size,
        rolling_score=compute_rolling_mean(row_scores),
        rolling_measure=None if metrics["mean_error"] is None else compute_rolling_mean(to_float_array(trace["error"])),
        true_concepts=None if true_concepts is None else true_concepts[row_indices],
        predicted_concepts=None if predicted_concepts is None else predicted_concepts[row_indices],
        predicted_to_true_concept=predicted_to_true,
        predicted_transitions=[] if predicted_concepts is None else transitions(predicted_concepts),
        recovery_bin_edges=bin_edges,
        first_visit_curve=compute_recovery_curve(
            row_scores, visit_starts[visit_numbers == 1], visit_lengths[visit_numbers == 1], bin_edges
        ),
        recurrence_curve=compute_recovery_curve(
            row_scores, visit_starts[visit_numbers > 1], visit_lengths[visit_numbers > 1], bin_edges
        ),
    )


def _create_time_axis(column: pa.ChunkedArray) -> np.ndarray | None:
    """Return the running maximum of the times in `column`, or None if they are unsuitable as an x axis."""
    times = column.to_numpy()
    if times.dtype.kind not in "iufM" or column.null_count or len(times) < 2:
        return None
    running_max = np.maximum.accumulate(times)
    return (
        running_max
        if np.mean(times == running_max) >= MIN_MONOTONIC_FRACTION and running_max[-1] > running_max[0]
        else None
    )
