"""The tables on which rows are compared, and tests of whether their features are interpretable."""

import math
import re
from collections.abc import Hashable, Sequence

import numpy as np

from ocl_recur.concepts.buffers import EMPTY_ROWS
from ocl_recur.methods.base import Setup
from ocl_recur.rows import Rows, joined

MAX_SAMPLED_FEATURES = 256  # evenly spaced values of an image or an embedding that are tested for a shift
MIN_IMAGE_FEATURES = 64  # numbered columns from which rows may be a flattened image
MIN_ADJACENT_PIXEL_CORRELATION = 0.4  # between adjacent columns of such an image
NUMBERED_NAME_PATTERN = re.compile(r"(\D*)\d+\D?")


def select_row_range(sources: Sequence[Rows], start_row: int, end_row: int, row_slice: slice) -> Rows:
    """Return `row_slice` of the rows in [`start_row`, `end_row`), sorted. The first source wins for a duplicate."""
    parts = []
    for rows in filter(None, sources):
        indices = np.flatnonzero((rows.row >= start_row) & (rows.row < end_row))
        parts.append(
            Rows(rows.X, rows.y, rows.row).take(indices[np.argsort(rows.row[indices], kind="stable")][row_slice])
        )
    if len(parts) < 2:
        return parts[0] if parts else EMPTY_ROWS
    all_rows = joined(parts)
    return all_rows.take(np.unique(all_rows.row, return_index=True)[1][row_slice])


def build_comparison_tables(row_groups: Sequence[Rows], setup: Setup, output_count: int) -> list[np.ndarray]:
    """Return one table per group: the inputs, then a column per class or target. Not all groups may be empty.

    Date columns, which always shift, and unnamed columns are set to NaN.
    """
    sampled_groups = [Rows(_subsample_features(rows, setup), rows.y, rows.row) for rows in row_groups if rows]
    rows = joined(sampled_groups)
    X, y = rows.X.astype(float, copy=False), rows.y
    unnamed_columns = [column for column, name in enumerate(setup.column_names) if name in (None, (None, None))]
    X[:, [column for column in (*setup.date_columns, *unnamed_columns) if column < X.shape[1]]] = np.nan
    for columns in _group_indicator_columns(setup, X.shape[1]):
        # A category has no column before its first occurrence, so NaN in earlier rows means 0.
        is_observed = ~np.isnan(X[:, columns]).all(axis=1, keepdims=True)
        X[:, columns] = np.where(is_observed, np.nan_to_num(X[:, columns]), np.nan)
    if setup.task.is_classification:
        y = np.where(y[:, None] >= 0, y[:, None] == np.arange(output_count), np.nan)
    return np.split(np.hstack([X, y]), np.cumsum([len(group) for group in row_groups])[:-1])


def has_uninterpretable_features(rows: Rows, setup: Setup) -> bool:
    """Return whether the features are pixels, tokens or the outputs of a backbone."""
    return setup.has_only_backbone_features or rows.X.ndim != 2 or rows.X.dtype.kind != "f"


def has_numbered_features(rows: Rows, setup: Setup) -> bool:
    """Return whether the features are unnamed, or named like `x0` to `x255`."""
    matches = [
        NUMBERED_NAME_PATTERN.fullmatch(str(setup.get_feature_name(column))) for column in range(rows.X.shape[1])
    ]
    return all(matches) and len({match[1] for match in matches if match}) == 1


def is_flattened_image(rows: Rows, setup: Setup) -> bool:
    """Return whether the rows have many numbered features, of which adjacent ones are correlated."""
    if rows.X.shape[1] < MIN_IMAGE_FEATURES or not has_numbered_features(rows, setup):
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        centered = rows.X - rows.X.mean(axis=0)
        scaled = np.nan_to_num(centered / np.abs(centered).max(axis=0))
    return bool((scaled[:, 1:] * scaled[:, :-1]).sum() > MIN_ADJACENT_PIXEL_CORRELATION * np.square(scaled).sum())


def _subsample_features(rows: Rows, setup: Setup) -> np.ndarray:
    X = rows.X.reshape(len(rows), -1)
    return X[:, :: math.ceil(X.shape[1] / MAX_SAMPLED_FEATURES)] if has_uninterpretable_features(rows, setup) else X


def _group_indicator_columns(setup: Setup, feature_count: int) -> list[list[int]]:
    """Return, per categorical feature, the one-hot columns that exist since their category's first occurrence."""
    columns: dict[Hashable, list[int]] = {}
    for column in sorted(set(setup.indicator_columns).difference(setup.drift_excluded_columns)):
        if column < feature_count:
            columns.setdefault(setup.get_feature_name(column), []).append(column)
    return list(columns.values())
