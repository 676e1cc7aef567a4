"""Printing of results to a terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ocl_recur.reporting import detail_tables, summary_tables
from ocl_recur.reporting.entity_table import build_entity_table
from ocl_recur.reporting.formatting import ResultTable, Statistic, format_display_text
from ocl_recur.reporting.horizon_table import build_horizon_table
from ocl_recur.reporting.retention_table import build_retention_table, build_stability_table
from ocl_recur.reporting.summary_tables import Metrics

MAX_LISTED_VISITS = 40  # about one screen
MAX_LISTED_PREDICTED_VISITS = 5  # the limit if visits come from predicted concepts instead of true ones
MAX_LISTED_ENTITIES = 5  # the report has more
LATEST_DECISION_COUNT = 3  # each takes about two lines
PIPED_OUTPUT_WIDTH = 200  # columns; wide enough that no value is truncated in a log


def print_results(metrics: Metrics, console: Console | None = None) -> None:
    """Print a run's recurrences, latest decisions, overall metrics with baselines, and warnings."""
    console = console or _create_console()
    if metrics["visits_from"] != "none":
        max_rows = MAX_LISTED_VISITS if metrics["visits_from"] == "true" else MAX_LISTED_PREDICTED_VISITS
        _print_table(
            summary_tables.build_recurrence_table(summary_tables.replace_concept_ids_with_names(metrics), max_rows),
            console,
        )
    if (decisions_table := detail_tables.build_latest_decisions_table(metrics, LATEST_DECISION_COUNT)).rows:
        sentences = [Text(str(sentence)) for (sentence,) in decisions_table.rows]
        console.print(Text(decisions_table.title, "bold"), *sentences, "", sep="\n")
    if "entities" in metrics:
        _print_table(build_entity_table(metrics, MAX_LISTED_ENTITIES), console)
    _print_table(summary_tables.build_overall_table(metrics), console)
    if forecasts := metrics.get("forecasts"):
        _print_table(build_horizon_table(forecasts), console)
    _print_warnings(metrics["warnings"], console)


def print_comparison(runs: Sequence[Metrics], console: Console | None = None) -> None:
    """Print a row for each method. All `runs` must be on the same scenario."""
    console = console or _create_console()
    runs_by_method = summary_tables.group_by(runs, summary_tables.format_method_name)
    for table in summary_tables.build_comparison_tables(
        format_display_text(summary_tables.format_scenario_name(runs[0])), runs_by_method
    ):
        _print_table(table, console)
    _print_warnings(summary_tables.collect_warnings(runs_by_method), console)


def print_retention(runs: Sequence[Metrics], console: Console | None = None) -> None:
    """Print each method's held-out accuracy and cost, for each scenario that has held-out scores."""
    for scenario, scenario_runs in summary_tables.group_by(runs, summary_tables.format_scenario_name).items():
        runs_by_method = summary_tables.group_by(scenario_runs, summary_tables.format_method_name)
        for table in (build_retention_table(runs_by_method), build_stability_table(runs_by_method)):
            if table.rows:
                table.title = f"{format_display_text(scenario)}: {table.title.lower()}"
                _print_table(table, console or _create_console())


def _create_console() -> Console:
    console = Console()
    return console if console.is_terminal else Console(width=PIPED_OUTPUT_WIDTH)


def _print_warnings(warnings: Iterable[str], console: Console) -> None:
    for warning in warnings:
        console.print(Text(f"Warning: {format_display_text(warning, len(warning))}", "bold yellow"), soft_wrap=True)


def _print_table(table: ResultTable, console: Console) -> None:
    """Print `table`, omitting the confidence intervals if it is too wide for the console."""
    rich_table = _to_rich_table(table, include_intervals=True)
    if console.measure(rich_table, options=console.options.update_width(PIPED_OUTPUT_WIDTH)).maximum > console.width:
        rich_table = _to_rich_table(table, include_intervals=False)
    console.print(Text(table.title, "bold"), rich_table)
    if table.note:
        console.print(Text(table.note, "dim"))
    console.print()


def _to_rich_table(table: ResultTable, include_intervals: bool) -> Table:
    columns = (
        Column(title, justify="right", no_wrap=True) if is_numeric else Column(title, overflow="fold")
        for title, is_numeric in zip(table.header, table.numeric_column_mask, strict=True)
    )
    rich_table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    # Intervals are padded to one width, so that the values before them are aligned.
    widths = [
        max(
            (
                len(cell.interval_text)
                for row in table.rows
                if include_intervals and isinstance(cell := row[i], Statistic)
            ),
            default=0,
        )
        for i in range(len(table.header))
    ]
    for row in table.rows:
        rich_table.add_row(*map(_to_rich_text, row, widths))
    return rich_table


def _to_rich_text(cell: str | Statistic, interval_width: int) -> Text:
    """Convert `cell` to `Text`, so that brackets in user text are not parsed as markup."""
    if isinstance(cell, str):
        return Text(cell)
    return Text.assemble(
        cell.value_text, (f" {cell.interval_text:\u00a0<{interval_width}}" if interval_width else "", "dim")
    )
