"""The table of a regression run's errors by horizon."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from ocl_recur.reporting.formatting import (
    GENERAL_FORMAT,
    ResultTable,
    Statistic,
    create_count_statistic,
    format_display_text,
)

MAX_UNGROUPED_HORIZONS = 14  # with more, the table merges them into about half as many rows


def build_horizon_table(forecasts: Mapping[str, Any]) -> ResultTable:
    """Build the table of `metrics["forecasts"]`."""
    table = pd.DataFrame(forecasts["horizons"])
    group_size = 1 if len(table) <= MAX_UNGROUPED_HORIZONS else -(-2 * len(table) // MAX_UNGROUPED_HORIZONS)
    rows: list[list[str | Statistic]] = []
    for _, group in table.groupby(table.index // group_size):
        means = group.mul(group.rows, axis=0).sum() / group.rows.sum()
        rows.append(
            [
                " to ".join(map(str, dict.fromkeys(group.horizon.iloc[[0, -1]].tolist()))),
                create_count_statistic(group.rows.sum()),
                *(Statistic(means[key], format_spec=GENERAL_FORMAT) for key in ("mae", "naive_mae", "width")),
                Statistic(means["coverage"]),
            ]
        )
    baseline = "seasonal naive" if forecasts["season"] > 1 else "last value"
    header = [f"{forecasts['unit']} ahead", "rows", "MAE", f"{baseline} MAE", "interval width", "coverage"]
    note = (
        f"Forecasts from {forecasts['origins']} origins in the second half of the stream, with their"
        f" {format_interval_name(forecasts)}. The horizon counts from the last target that had arrived."
    )
    if forecasts["group_by"]:
        note += f" The series are grouped by {format_display_text(', '.join(map(str, forecasts['group_by'])))}."
    return ResultTable("By horizon", header, rows, note)


def format_interval_name(forecasts: Mapping[str, Any]) -> str:
    lower_level, upper_level = forecasts["levels"]
    return f"{upper_level - lower_level:.0%} interval"
