"""The `score` command: compute the metrics and the report for predictions from any system."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ocl_recur.core.validation import check_integer, check_number
from ocl_recur.experiments.probability_columns import (
    compute_argmax_indices,
    find_probability_columns,
    read_probabilities,
)
from ocl_recur.experiments.progress import print_status
from ocl_recur.experiments.results import write_results
from ocl_recur.experiments.results.run_record import Run, sample_rows, trace_table
from ocl_recur.metrics.detection import MAX_DELAY
from ocl_recur.metrics.encoding import encode_column
from ocl_recur.reporting.trace_columns import (
    PROBABILITY_PREFIX,
    dictionary_decode_column,
    dictionary_encode_trace,
    factorize_column,
    format_class_label,
    is_string_type,
)
from ocl_recur.storage import results_directory
from ocl_recur.storage.results_directory import METRICS_FILENAME, TRACE_FILENAME
from ocl_recur.streams.files import Table
from ocl_recur.streams.files.cell_parsing import TIMESTAMP_TYPE
from ocl_recur.streams.files.label_summary import LabelSummary, summarize_labels

SCORE_MANIFEST = {"command": "score"}  # rescoring is cheap, so `score` may overwrite any of its earlier results
MAX_CONCEPTS = 10_000  # true concepts; a column with more distinct values is an id or a continuous variable
BOOLEAN_WORDS = {"true": 1.0, "false": 0.0}
ALARM_WORDS = BOOLEAN_WORDS | {"yes": 1.0, "no": 0.0}


def score_file(
    file: str | Path,
    label: str,
    prediction: str | None = None,
    concept: str | None = None,
    believed: str | None = None,
    alarm: str | None = None,
    *,
    out: str | Path,
    time: str | None = None,
    probability: Sequence[str] = (),
    delay: int = 0,
    task: str | None = None,
    max_delay: int = MAX_DELAY,
    name: str | None = None,
    encoding: str | None = None,
    categorical: Sequence[str] = (),
    date_format: str | None = None,
    **file_options: Any,
) -> dict[str, Any]:
    """Score the rows of a file, in the order of `time` if given, write the result files, and return the metrics.

    `label`, `prediction`, `concept` (true concepts), `believed` (predicted concepts), `alarm` (true where a drift
    detector fired) and `time` are column names. Each item of `probability` is `CLASS=COL`; without `prediction`, the
    most probable class is the prediction. The report uses the remaining columns as features. `delay` is the system's
    label delay in rows, and also applies to the baselines. `name` is the system's name in reports. The other keyword
    arguments are the fields of `FileFormatSpec`.

    >>> directory = getfixture("tmp_path")
    >>> _ = (directory / "predictions.csv").write_text("y,y_pred\\n1,1.0\\n0,\\n0,0.0\\n1,0.0\\n")
    >>> score_file(directory / "predictions.csv", "y", "y_pred", out=directory / "scored")["accuracy"]
    0.5
    """
    delay = check_integer("delay", delay, min_value=0, max_value=None)
    check_number("max_delay", max_delay)
    out = Path(out)
    if Path(file).resolve() in [(out / name).resolve() for name in (TRACE_FILENAME, METRICS_FILENAME)]:
        raise ValueError(f"{file} would be overwritten; choose another --out")
    # Fail early, before reading a potentially large file.
    results_directory.check_manifest_matches(out, SCORE_MANIFEST, suggest_overwrite=False)
    table = Table(file, encoding, categorical, date_format, **file_options)
    requested_columns = {
        "y": label,
        "y_pred": prediction,
        "true_concept": concept,
        "concept": believed,
        "alarm": alarm,
        "time": time,
    }
    column_names = {role: table.find(column) for role, column in requested_columns.items() if column is not None}
    if column_names["y"] == column_names.get("y_pred"):
        raise ValueError(f"{table.name}: column {column_names['y']!r} is given as both the label and the prediction")
    label_summary, prediction_summary = _summarize_label_columns(table, column_names)
    if time and table.columns[column_names["time"]].non_missing_count == table.row_count:
        table.sort_rows(column_names["time"])
    columns = _read_columns(table, column_names)
    try:
        implies_classification = probability or prediction is None or column_names["y"] in table.categorical_columns
        is_regression = _validate_and_cast_columns(
            columns,
            column_names,
            label_summary,
            prediction_summary,
            task or ("classification" if implies_classification else None),
        )
        if is_regression and (probability or prediction is None):
            raise ValueError("regression requires --prediction, and has no probabilities")
        probability_columns = {} if is_regression else _add_probabilities(columns, table, probability)
    except ValueError as error:
        raise ValueError(f"{table.name}: {str(error).removeprefix(table.name).lstrip(': ')}") from None

    method = name or column_names.get("y_pred") or next(iter(probability_columns.values()))
    column_names |= {
        PROBABILITY_PREFIX + format_class_label(label): column for label, column in probability_columns.items()
    }
    info = {"method": method, "scenario": Path(table.name).name, "seed": None, "scored_columns": column_names}
    sample = _sample_features(table, set(column_names.values())) if concept or believed else None
    run = Run(trace_table(**columns), is_regression, sample=sample, delay=delay, info=info)
    with results_directory.acquire_directories({out: SCORE_MANIFEST}, overwrite=None):
        print_status(*table.describe_assumptions(dict.fromkeys(column_names.values())))
        return write_results(run, out, max_delay=max_delay)


def _summarize_label_columns(table: Table, column_names: dict[str, str]) -> tuple[LabelSummary, LabelSummary]:
    """Summarize the label and prediction columns, and normalize each class in both to its most frequent spelling."""
    label_summary = summarize_labels(table, column_names["y"])
    if "y_pred" not in column_names:
        return label_summary, label_summary
    classes = [label for label in label_summary.value_counts if isinstance(label, str)]
    if not table.has_native_nulls:  # "NA" is then a missing prediction, unless it is one of the classes
        table.columns[column_names["y_pred"]].text_missing_markers |= {"NA"}
    return label_summary, summarize_labels(table, column_names["y_pred"], classes)


def _read_columns(table: Table, column_names: dict[str, str]) -> dict[str, Any]:
    """Read the columns in `column_names`, which maps trace column names to file column names."""
    batches = table.batches(list(dict.fromkeys(column_names.values())))
    trace = pa.concat_tables(
        dictionary_encode_trace(pa.table({role: batch[name] for role, name in column_names.items()}))
        for batch in batches
    )
    return {role: trace[role] for role in column_names}


def _add_probabilities(columns: dict[str, Any], table: Table, column_specs: Sequence[str]) -> dict[Any, str]:
    """Add the probabilities to `columns`, and argmax predictions if it has none. Return each class's column name."""
    labels = factorize_column(columns["y"]).categories
    if probability_columns := find_probability_columns(
        table, column_specs, labels, partial(_normalize_label, word_values=ALARM_WORDS)
    ):
        columns["probabilities"] = read_probabilities(table, probability_columns, labels)
    if "y_pred" not in columns:
        if not probability_columns:
            raise ValueError("--prediction or --probability is required")
        # Sort by label, so that tie-breaking does not depend on the order of the options.
        sorted_probabilities = {
            label: columns["probabilities"][label] for label in encode_column(columns["probabilities"]).categories
        }
        columns["y_pred"] = _create_dictionary_array(
            compute_argmax_indices(sorted_probabilities), list(sorted_probabilities)
        )
    return probability_columns


def _validate_and_cast_columns(
    columns: dict[str, pa.ChunkedArray],
    column_names: dict[str, str],
    label_summary: LabelSummary,
    prediction_summary: LabelSummary,
    task: str | None,
) -> bool:
    """Validate `columns`, cast them in place to the types of a trace, and return whether the task is regression."""
    for role in ("y", "y_pred", "true_concept", "concept"):
        if role in columns and columns[role].null_count == len(columns[role]):
            raise ValueError(f"column {column_names[role]!r} has no values")
    concept_count = len(factorize_column(columns["true_concept"]).categories) if "true_concept" in columns else 0
    if concept_count > MAX_CONCEPTS:
        raise ValueError(
            f"column {column_names['true_concept']!r} must have at most {MAX_CONCEPTS:,} concepts;"
            f" got {concept_count:,}"
        )
    if "time" in columns and not (columns["time"].type == TIMESTAMP_TYPE or _is_numeric(columns["time"])):
        raise ValueError(f"the time column {column_names['time']!r} contains neither dates nor numbers")
    if "alarm" in columns:
        columns["alarm"] = _parse_alarms(columns["alarm"], column_names["alarm"])

    if (
        task is None
        and label_summary.is_numeric
        and prediction_summary.has_fractions
        and not label_summary.is_regression_target
    ):
        if set(label_summary.value_counts) <= {0, 1}:
            raise ValueError(
                f"column {column_names['y_pred']!r} contains scores or probabilities, not predicted labels; pass it as"
                " --probability, or pass --task regression"
            )
        task = "regression"  # counts or grades, predicted as real numbers
    if task == "regression" or (task is None and label_summary.is_regression_target):
        for role in [role for role in ("y", "y_pred") if role in columns]:
            columns[role] = dictionary_decode_column(columns[role])
            if not _is_numeric(columns[role]):
                raise ValueError(f"column {column_names[role]!r} must be numeric for regression")
            columns[role] = columns[role].cast(pa.float64(), safe=False)
        return True
    label_summary.check_not_identifier(f"the label {column_names['y']!r}")
    if "y_pred" in columns:
        columns["y_pred"] = _match_predictions_to_labels(columns["y"], columns["y_pred"], column_names)
    return False


def _is_numeric(column: pa.ChunkedArray) -> bool:
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type)


def _normalize_label(value: Any, word_values: dict[str, float] = BOOLEAN_WORDS) -> Any:
    """Parse a string as a number if possible, so that 1, 1.0, "1" and "true" compare equal."""
    if not isinstance(value, str):
        return value
    try:
        return int(value) if value.isdecimal() else float(value)
    except ValueError:
        return word_values.get(value.lower(), value)


def _match_predictions_to_labels(
    y: pa.ChunkedArray, y_pred: pa.ChunkedArray, column_names: dict[str, str]
) -> pa.Array | pa.ChunkedArray:
    """Return `y_pred` with each value replaced by the equivalent label in `y`, such as 1.0 by "1"."""
    labels = factorize_column(y).categories
    predictions = factorize_column(y_pred)
    labels_by_normalized: dict[Any, list[Any]] = {}
    for label in labels:
        labels_by_normalized.setdefault(_normalize_label(label), []).append(label)
    label_set, matched_labels = set(labels), []
    for prediction in predictions.categories:
        candidates = (
            [prediction]
            if is_string_type(y.type) and prediction in label_set
            else labels_by_normalized.get(_normalize_label(prediction), [prediction])
        )
        if len(candidates) > 1:
            raise ValueError(f"the prediction {prediction!r} could be the label {candidates[0]!r} or {candidates[1]!r}")
        matched_labels.append(candidates[0])
    if label_set.isdisjoint(matched_labels) and len(labels) > 1:
        raise ValueError(
            f"no prediction in {column_names['y_pred']!r} (such as {matched_labels[0]!r}) is a label in"
            f" {column_names['y']!r} (such as {labels[0]!r}); use the same encoding in both columns"
        )
    return _create_dictionary_array(pa.array(predictions.codes, mask=~predictions.valid_mask), matched_labels)


def _create_dictionary_array(codes: pa.Array, labels: list[Any]) -> pa.Array:
    """Return a dictionary array in which `codes` index `labels`, typed as `trace_table` types labels."""
    return pa.DictionaryArray.from_arrays(codes, trace_table(labels, labels)["y"].chunk(0))


def _parse_alarms(column: pa.ChunkedArray, column_name: str) -> np.ndarray:
    """Convert a column of true/false, yes/no or 1/0 to a boolean array. A missing value is False."""
    alarms = factorize_column(column)
    flags = [_normalize_label(value, ALARM_WORDS) for value in alarms.categories]
    for value, flag in zip(alarms.categories, flags, strict=True):
        if flag not in (0, 1):
            raise ValueError(f"the alarm column {column_name!r} must contain true, false, 1 or 0; got {value!r}")
    return np.array([*flags, 0], bool)[alarms.codes]


def _sample_features(table: Table, excluded_columns: set[str]) -> pd.DataFrame | None:
    """Sample rows of the remaining columns. They serve only the report, so unreadable columns are skipped."""
    features = [name for name in table.names if name not in excluded_columns and not table.columns[name].find_error()]
    if not features:
        return None
    samples, start = [], 0
    for batch in table.batches(features):
        samples.append(sample_rows(batch.to_pandas(), start, table.row_count))
        start += len(batch)
    return pd.concat(samples)
