"""Scoring of a run, and writing and reading of `metrics.json`, `trace.parquet` and `report.html`.

>>> run = Run(trace_table(y=["a", "b", "b", "a"], y_pred=[None, "b", "b", "b"], true_concept=[0, 0, 1, 1]))
>>> metrics = score_run(run)
>>> metrics["accuracy"], [visit["start"] for visit in metrics["recurrences"]]
(0.5, [0, 2])
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ocl_recur.core.atomic_write import replace_atomically
from ocl_recur.experiments.results.run_record import Run, trace_table
from ocl_recur.experiments.results.scores import score_run
from ocl_recur.metrics.detection import MAX_DELAY
from ocl_recur.metrics.routing_modes import get_scores_by_routing_mode
from ocl_recur.reporting.trace_columns import DECODE_BATCH_ROWS, get_value_type
from ocl_recur.storage.results_directory import (
    METRICS_FILENAME,
    REPORT_FILENAME,
    RESULTS_FORMAT_VERSION,
    TRACE_FILENAME,
    read_metrics,
    read_trace,
)

__all__ = ["Run", "flatten_metrics", "read_results", "score_run", "trace_table", "write_results"]


def write_results(run: Run, out: str | Path, *, report: bool = True, max_delay: int = MAX_DELAY) -> dict[str, Any]:
    """Score a run, write its files to `out`, and return its metrics.

    `metrics.json` is written last, so its presence marks the results as complete.

    Parameters
    ----------
    run
        The record of one pass over a stream.
    out
        The output directory, which is created if needed.
    report
        Whether to write `report.html` too.
    max_delay
        The maximum number of rows after a change at which an alarm counts as detecting it.
    """
    metrics, out = score_run(run, max_delay), Path(out)
    out.mkdir(parents=True, exist_ok=True)
    for stale_name in (METRICS_FILENAME, REPORT_FILENAME):
        (out / stale_name).unlink(missing_ok=True)
    types = {field.name: get_value_type(field.type) for field in run.trace.schema}
    schema = pa.schema(types, {"ocl_recur.format": str(RESULTS_FORMAT_VERSION)})
    with (
        replace_atomically(out / TRACE_FILENAME) as temporary_path,
        temporary_path.open("wb") as file,
        pq.ParquetWriter(file, schema) as writer,
    ):
        for start in range(0, len(run.trace), DECODE_BATCH_ROWS):
            writer.write(run.trace[start : start + DECODE_BATCH_ROWS].cast(schema))
    with replace_atomically(out / METRICS_FILENAME) as temporary_path:
        with temporary_path.open("w", encoding="utf-8") as text_file:
            text_file.writelines(_iter_json_lines(metrics))
        if report:
            from ocl_recur.reporting.html_report import write_run_report  # matplotlib is slow to load

            write_run_report(metrics, run.trace, out)
    return metrics


def _iter_json_lines(metrics: Mapping[str, Any]) -> Iterator[str]:
    """Yield `metrics` as JSON with one key, visit or event per line.

    `indent=` would produce ten times as many lines, and use the Python encoder instead of the C one.
    """
    encode = json.JSONEncoder(allow_nan=False, ensure_ascii=False).encode
    for i, (key, value) in enumerate(metrics.items()):
        yield f"{',' if i else '{'}\n  {encode(key)}: "
        if value and isinstance(value, list) and isinstance(value[0], dict):
            yield from (f"{',' if j else '['}\n    {encode(item)}" for j, item in enumerate(value))
            yield "\n  ]"
        else:
            yield encode(value)
    yield "\n}\n"


def read_results(folder: str | Path) -> tuple[dict[str, Any], pa.Table]:
    """Return the metrics and the trace stored in a run directory.

    Parameters
    ----------
    folder
        A directory written by a command or by `write_results`.
    """
    return read_metrics(folder), read_trace(folder)


def flatten_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scalar values of `metrics` as a flat dict, for one row of a table of runs.

    >>> run = {"seed": 0, "config": {}}
    >>> flatten_metrics({"run": run, "accuracy": 0.5, "detection": {"f1": 1.0}, "recurrences": []})
    {'seed': 0, 'accuracy': 0.5, 'detection_f1': 1.0}
    """
    nested = {f"detection_{key}": value for key, value in (metrics.get("detection") or {}).items()}
    for mode, scores in get_scores_by_routing_mode(metrics).items():
        nested |= {f"held_out_{mode}_{key}": value for key, value in scores.items()}
    flat = {**metrics["run"], **metrics, **nested}
    skipped_keys = ("format", "detection", "held_out")
    return {key: value for key, value in flat.items() if key not in skipped_keys and not isinstance(value, dict | list)}
