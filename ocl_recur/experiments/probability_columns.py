"""Probability columns of a scored file: matching them to classes, parsing and validation."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ocl_recur.reporting.trace_columns import format_class_label
from ocl_recur.streams.files import Table

# The names that `predict` writes, also after a spreadsheet has changed their case or separator.
PROBABILITY_COLUMN_PATTERN = re.compile(r"probability[_ ](.+)", re.IGNORECASE | re.DOTALL)
PROBABILITY_SUM_TOLERANCE = 0.05  # allows rounding errors over many classes, but not an omitted class

LabelNormalizer = Callable[[Any], Any]
"""Maps all spellings of a class to one canonical value."""


def find_probability_columns(
    table: Table, column_specs: Sequence[str], labels: list[Any], normalize_label: LabelNormalizer
) -> dict[Any, str]:
    """Return the name of the probability column of each class.

    Each item of `column_specs` is `CLASS=COL`, or `COL` alone for class 1 of binary labels. If there are none, columns
    are detected by the names that `predict` writes.
    """
    label_by_text = {format_class_label(label): label for label in labels}
    label_by_normalized = {normalize_label(label): label for label in labels}
    label_by_casefold = {text.casefold(): label for text, label in label_by_text.items()}

    def resolve_label(text: str) -> Any:
        return label_by_text.get(
            text, label_by_normalized.get(normalize_label(text), label_by_casefold.get(text.casefold(), text))
        )

    if not column_specs:
        detected_columns = {
            resolve_label(match[1]): name
            for name in table.names
            if (match := PROBABILITY_COLUMN_PATTERN.fullmatch(name))
        }
        return detected_columns if len(detected_columns) > 1 and not detected_columns.keys().isdisjoint(labels) else {}
    columns: dict[Any, str] = {}
    for spec in column_specs:
        # Both the class (such as >=50K) and the column name may contain an equals sign.
        separator_indices = [
            index for index, character in enumerate(spec) if character == "=" and spec not in table.names
        ]
        if separator_indices:
            index = next(
                (index for index in separator_indices if resolve_label(spec[:index]) in labels), separator_indices[-1]
            )
            label = resolve_label(spec[:index])
            column = spec[index + 1 :]
        elif len(column_specs) == 1 and set(label_by_normalized) == {0, 1}:
            label, column = label_by_normalized[1], spec
        else:
            raise ValueError(
                f"--probability {spec!r} must specify a class, as in {format_class_label(labels[-1])}={spec}"
            )
        if label in columns:
            raise ValueError(f"the class {label!r} has two columns in --probability")
        columns[label] = table.find(column)
    if columns.keys().isdisjoint(labels):
        raise ValueError(f"no row has the label {next(iter(columns))!r}; an example label is {labels[0]!r}")
    return columns


def read_probabilities(table: Table, columns: Mapping[Any, str], labels: list[Any]) -> dict[Any, np.ndarray]:
    """Read and validate each class's probabilities. With two classes, an omitted one gets the complement."""
    probabilities = {label: np.empty(table.row_count) for label in columns}
    start = 0
    for batch in table.batches(list(dict.fromkeys(columns.values()))):
        for label, name in columns.items():
            probabilities[label][start : start + len(batch)] = _parse_probabilities(batch[name], name, start)
        start += len(batch)
    if len(probabilities) == 1 and len(labels) == 2:
        [(label, column)] = probabilities.items()
        return probabilities | {labels[1 - labels.index(label)]: 1 - column}
    row_sums = np.zeros(table.row_count)
    has_probability = np.zeros(table.row_count, bool)
    for column in probabilities.values():
        row_sums += np.nan_to_num(column)
        has_probability |= ~np.isnan(column)
    if len(invalid_rows := np.flatnonzero(has_probability & (abs(row_sums - 1) > PROBABILITY_SUM_TOLERANCE))):
        hint = next((f"; the class {label!r} has no column" for label in labels if label not in probabilities), "")
        raise ValueError(
            f"the probabilities in row {invalid_rows[0] + 1:,} sum to {row_sums[invalid_rows[0]]:.3g}, not to 1{hint}"
        )
    return probabilities


def _parse_probabilities(cells: pa.Array, column_name: str, start_row: int) -> np.ndarray:
    """Convert `cells` to floats from 0 to 1. `start_row` is the offset of the row numbers in error messages."""
    if cells.null_count < len(cells) and not (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)):
        raise ValueError(f"the probability column {column_name!r} must be numeric; got {cells.type}")
    values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if len(invalid_rows := np.flatnonzero((values < 0) | (values > 1 + np.finfo(np.float32).eps))):
        row_number = start_row + invalid_rows[0] + 1
        raise ValueError(
            f"column {column_name!r} contains {values[invalid_rows[0]]:g} in row {row_number:,};"
            " probabilities must be from 0 to 1"
        )
    return values


def compute_argmax_indices(probabilities: Mapping[Any, np.ndarray]) -> pa.Array:
    """Return the index of each row's most probable class: the first in a tie, and null without probabilities."""
    row_count = len(next(iter(probabilities.values())))
    max_probabilities = np.full(row_count, -1.0)
    indices = np.zeros(row_count, np.int32)
    for class_index, column in enumerate(probabilities.values()):
        indices[column > max_probabilities] = class_index
        np.fmax(max_probabilities, column, out=max_probabilities)
    return pa.array(indices, mask=max_probabilities < 0)
