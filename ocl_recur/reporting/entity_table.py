"""The table of a run's scores by entity."""

from ocl_recur.reporting.formatting import (
    GENERAL_FORMAT,
    ResultTable,
    Statistic,
    create_count_statistic,
    format_display_text,
)
from ocl_recur.reporting.summary_tables import Metrics


def build_entity_table(metrics: Metrics, max_rows: int | None = None) -> ResultTable:
    """Build the table of `metrics["entities"]`."""
    is_regression = metrics["task"] == "regression"
    rows: list[list[str | Statistic]] = [
        [
            format_display_text(entity["name"]),
            create_count_statistic(entity["rows"]),
            Statistic(entity["mae"], format_spec=GENERAL_FORMAT) if is_regression else Statistic(entity["accuracy"]),
            create_count_statistic(entity["changes"]),
            "" if entity["concept"] is None else str(entity["concept"]),
        ]
        for entity in metrics["entities"]["worst"][:max_rows]
    ]
    header = ["entity", "rows", "MAE" if is_regression else "accuracy", "changes", "last concept"]
    return ResultTable("By entity", header, rows, f"{len(rows)} of {metrics['entities']['count']:,}, the worst first.")
