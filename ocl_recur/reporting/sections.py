"""The content and order of the sections of a report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from ocl_recur.reporting import comparison, detail_tables, recurrence_plots, summary_tables
from ocl_recur.reporting.comparison import ComparedRun
from ocl_recur.reporting.curves import RunCurves, compute_curves
from ocl_recur.reporting.entity_table import build_entity_table
from ocl_recur.reporting.forecast_plot import plot_forecasts
from ocl_recur.reporting.formatting import ResultTable, format_display_text
from ocl_recur.reporting.horizon_table import build_horizon_table
from ocl_recur.reporting.probability_plot import plot_calibration_and_precision_recall
from ocl_recur.reporting.retention_plot import plot_retention
from ocl_recur.reporting.retention_table import build_retention_table, build_stability_table, select_routed_runs
from ocl_recur.reporting.style import COLORS, render_svg
from ocl_recur.reporting.summary_tables import Metrics, group_by
from ocl_recur.reporting.timeline_plot import assign_concept_colors, format_concept_label, plot_timeline
from ocl_recur.storage.results_directory import TRACE_FILENAME, read_trace

MAX_LISTED_VISITS = 100  # with more visits, the table is aggregated by concept and a close-up timeline is added
ZOOM_VISIT_COUNT = 24  # visits in the close-up timeline
LATEST_DECISION_COUNT = 8  # decisions shown by default; the full table is collapsed
MAX_COMPARISON_VISITS = 40  # replaces MAX_LISTED_VISITS in a comparison of several runs
MAX_PAGE_BYTES = 3_500_000  # above this size, only the first table of each further scenario is shown
ESTIMATED_CELL_BYTES = 60  # approximate HTML size of a table cell


@dataclass
class SvgFigure:
    title: str
    svg: str
    caption: str


@dataclass
class Section:
    """A report section. The items of each group are laid out side by side, and empty tables are omitted."""

    title: str = ""
    warnings: Sequence[str] = ()
    item_groups: list[Sequence[ResultTable | SvgFigure]] = field(default_factory=list)
    collapsed_tables: list[ResultTable] = field(default_factory=list)
    """Tables that are collapsed by default."""
    is_truncated: bool = False
    """Whether the page shows only the first group. The other items are still exported to files."""

    @property
    def items(self) -> list[ResultTable | SvgFigure]:
        return [*(item for group in self.item_groups for item in group), *self.collapsed_tables]


def build_run_section(metrics: Metrics, trace: pa.Table) -> Section:
    """Build the tables and figures of a single run."""
    runs = {"": (metrics, compute_curves(metrics, trace))}
    item_groups: list[Sequence[ResultTable | SvgFigure]] = [
        [summary_tables.build_overall_table(metrics), detail_tables.build_recognition_table(metrics)],
        [_build_timeline_figure(runs)],
    ]
    if metrics.get("calibration"):
        item_groups.insert(1 if metrics["rare_classes"] else 2, [_build_probability_figure(runs)])
    if forecasts := metrics.get("forecasts"):
        caption = "From the last origin, which is at 0. Of several series, the largest, the median and the smallest."
        figures = (
            [[SvgFigure("Forecast", render_svg(plot_forecasts(forecasts)), caption)]] if forecasts["series"] else []
        )
        item_groups[1:1] = [*figures, [build_horizon_table(forecasts)]]
    item_groups[1:1] = _build_retention_items({summary_tables.format_method_name(metrics): [metrics]})
    if "entities" in metrics:
        item_groups.append([build_entity_table(metrics)])
    if metrics["visits"] > MAX_LISTED_VISITS:
        zoomed_curves = compute_curves(metrics, trace, start_row=metrics["recurrences"][-ZOOM_VISIT_COUNT]["start"])
        caption = (
            f"The last {ZOOM_VISIT_COUNT} of {metrics['visits']:,} visits,"
            f" with a window of {zoomed_curves.window_size:,} rows."
        )
        item_groups.append([SvgFigure("Close-up", render_svg(plot_timeline({"": (metrics, zoomed_curves)})), caption)])
    item_groups.append([detail_tables.build_latest_decisions_table(metrics, LATEST_DECISION_COUNT)])
    if metrics["returns"]:
        colors = assign_concept_colors(metrics)
        visits_by_concept = summary_tables.group_visits_by_concept(metrics["recurrences"])
        visits_by_name = {str(name): visits for name, visits in visits_by_concept.items()}
        max_visit_number = comparison.get_max_visit_number([metrics])
        series_by_name = {
            format_concept_label(name): comparison.compute_visit_means(
                [visits_by_name[name]], metrics, max_visit_number
            )
            for name in colors
        }
        truncation_note = (
            f" The {len(series_by_name)} largest of {len(visits_by_concept):,} concepts."
            if len(visits_by_concept) > len(series_by_name)
            else ""
        )
        item_groups += [
            [_build_visit_figure("By concept and visit", series_by_name, metrics, truncation_note)],
            [_build_recovery_figure(runs)],
        ]
    item_groups += [
        [summary_tables.build_recurrence_table(metrics, MAX_LISTED_VISITS)],
        _build_transition_tables(runs),
        [detail_tables.build_differences_table(metrics)],
    ]
    item_groups += (
        [held_out_tables[:1], held_out_tables[1:]]
        if (held_out_tables := detail_tables.build_held_out_tables(metrics))
        else []
    )
    return Section(
        "",
        metrics["warnings"],
        item_groups,
        [
            detail_tables.build_decisions_table(metrics),
            detail_tables.build_recall_table(metrics),
            detail_tables.build_settings_table(metrics),
        ],
    )


def build_comparison_sections(runs: Sequence[ComparedRun]) -> list[Section]:
    """Build a section of ranking tables, followed by a section for each scenario."""
    sections = [Section()]
    ranked_runs = [run for run in runs if not summary_tables.is_bound(run.metrics)]
    for group_runs in group_by(ranked_runs, lambda run: run.metrics["task"]).values():
        if len({run.method for run in group_runs}) > 1:
            sections[0].item_groups += [
                [comparison.build_ranking_table(group_runs, key)]
                for key in comparison.select_ranking_metrics(group_runs)
            ]
    # Use the same method order in all scenarios, so that each method keeps its colour.
    method_order = comparison.sort_methods_by_wins(runs)
    remaining_bytes = MAX_PAGE_BYTES
    for scenario, group_runs in group_by(runs, lambda run: run.scenario).items():
        group_runs.sort(key=lambda run: method_order.index(run.method))
        sections.append(_build_scenario_section(scenario, group_by(group_runs, lambda run: run.method)))
        for item in sections[-1].items:
            remaining_bytes -= (
                len(item.svg)
                if isinstance(item, SvgFigure)
                else ESTIMATED_CELL_BYTES * len(item.rows) * len(item.header)
            )
        sections[-1].is_truncated = remaining_bytes < 0
    return sections


def _build_scenario_section(scenario: str, runs_by_method: Mapping[str, list[ComparedRun]]) -> Section:
    """Build the comparison of all methods on one scenario.

    Figures that require a trace use the seed and fold for which the most methods have one.
    """
    metrics_by_method = {method: [run.metrics for run in method_runs] for method, method_runs in runs_by_method.items()}
    all_metrics = [metrics for method_runs in metrics_by_method.values() for metrics in method_runs]
    first_metrics = all_metrics[0]
    max_visit_number = comparison.get_max_visit_number(all_metrics)
    tables = summary_tables.build_comparison_tables("By method", metrics_by_method)
    tables[-1].note += " Means with 95% intervals over the runs, or within the run where there is only one."
    series_by_name = {
        name: comparison.compute_visit_means(
            [metrics["recurrences"] for metrics in method_runs], first_metrics, max_visit_number
        )
        for name, method_runs in metrics_by_method.items()
    }
    item_groups: list[Sequence[ResultTable | SvgFigure]] = [[table] for table in tables]
    section = Section(format_display_text(scenario), summary_tables.collect_warnings(metrics_by_method), item_groups)
    section.collapsed_tables = [
        comparison.build_folds_table(runs_by_method),
        comparison.build_visits_table(series_by_name, first_metrics),
    ]

    ranked_methods = comparison.sort_methods_by_wins(
        [run for method_runs in runs_by_method.values() for run in method_runs]
    )
    plotted_methods = [name for name in metrics_by_method if name in ranked_methods[: len(COLORS)]]
    truncation_note = (
        f" The best {len(plotted_methods)} of {len(metrics_by_method)} methods."
        if len(metrics_by_method) > len(plotted_methods)
        else ""
    )
    runs_with_trace = [
        run for name in plotted_methods for run in runs_by_method[name] if (run.directory / TRACE_FILENAME).exists()
    ]
    runs_by_stream = group_by(runs_with_trace, lambda run: run.stream_key)
    plotted_runs = max(runs_by_stream.values(), key=len, default=[])
    runs = {run.method: (run.metrics, compute_curves(run.metrics, read_trace(run.directory))) for run in plotted_runs}
    caption_suffix = truncation_note
    if len(runs_by_stream) > 1:
        fold_suffix = f", fold {plotted_runs[0].fold}" if plotted_runs[0].fold else ""
        caption_suffix += f" Seed {format_display_text(plotted_runs[0].seed)}{fold_suffix}."
    # Put the methods with a trace first, so that a method has one colour in all three figures.
    series_by_name = {name: series_by_name[name] for name in dict.fromkeys([*runs, *plotted_methods])}
    if runs:
        section.item_groups.append([_build_timeline_figure(runs, caption_suffix)])
    if any(metrics.get("calibration") for metrics, _ in runs.values()):
        section.item_groups.insert(
            len(tables) + (not first_metrics.get("rare_classes")), [_build_probability_figure(runs, caption_suffix)]
        )
    if any(metrics["returns"] for metrics in all_metrics):
        visit_suffix = f" Means over the concepts.{truncation_note}"
        section.item_groups.append([_build_visit_figure("By visit", series_by_name, first_metrics, visit_suffix)])
    if any(metrics["returns"] for metrics, _ in runs.values()):
        section.item_groups.append([_build_recovery_figure(runs, caption_suffix)])
    if runs:
        # Results of `score` may have no features, so use the run with the most detailed differences.
        most_detailed = max(
            (metrics for metrics, _ in runs.values()), key=lambda metrics: len(str(metrics["differences"]))
        )
        explanation_tables = [*_build_transition_tables(runs), detail_tables.build_differences_table(most_detailed)]
        for table in explanation_tables:
            table.note = f"{table.note}{caption_suffix.removeprefix(truncation_note)}".strip()
        section.item_groups += [explanation_tables[:-1], explanation_tables[-1:]]
    section.item_groups[:0] = _build_retention_items(metrics_by_method, list(series_by_name))
    for name, (metrics, _) in runs.items():
        for table in (
            summary_tables.build_recurrence_table(metrics, MAX_COMPARISON_VISITS),
            *detail_tables.build_held_out_tables(metrics)[:1],
        ):
            seed_suffix = f", seed {format_display_text(plotted_runs[0].seed)}" if len(runs_by_stream) > 1 else ""
            table.title += f": {format_display_text(name)}{seed_suffix}"
            section.collapsed_tables.append(table)
    return section


def _build_retention_items(
    runs_by_method: Mapping[str, Sequence[Metrics]], plotted_methods: Sequence[str] = ()
) -> list[Sequence[ResultTable | SvgFigure]]:
    """Return item groups with the retention table and the plot of `plotted_methods`. Empty without held-out scores."""
    if not (table := build_retention_table(runs_by_method)).rows:
        return []
    routed_runs = {
        name: method_runs
        for name in plotted_methods or runs_by_method
        if (method_runs := select_routed_runs(runs_by_method[name]))
    }
    caption = "On equally weighted held-out rows of all concepts, including future ones, with per-row routing."
    if any(len(method_runs) > 1 for method_runs in routed_runs.values()):
        table.note += " Means with 95% intervals over the runs."
        caption += " Lines are means over the runs, and bands their range."
    table_groups: list[Sequence[ResultTable | SvgFigure]] = [[table], [build_stability_table(runs_by_method)]]
    if not routed_runs:
        return table_groups
    return [
        *table_groups,
        [SvgFigure("Held-out accuracy over the stream", render_svg(plot_retention(routed_runs)), caption)],
    ]


def _build_timeline_figure(runs: Mapping[str, tuple[Metrics, RunCurves]], caption_suffix: str = "") -> SvgFigure:
    metrics, curves = next(iter(runs.values()))
    metric_name = summary_tables.get_primary_metric(metrics)[1]
    caption = (
        f"Test-then-train {metric_name} over the last {curves.window_size:,} rows;"
        " the baselines are over the whole stream."
    )
    if any(run_curves.predicted_to_true_concept for _, run_curves in runs.values()):
        caption += " A predicted concept has the colour of its true concept; additional matches are paler."
    if curves.rolling_measure is not None and metrics["task"] != "regression":
        caption += (
            " The measure is confidence times distance: it is low for correct and for low-confidence predictions."
        )
    return SvgFigure("Over time", render_svg(plot_timeline(runs)), caption + caption_suffix)


def _build_probability_figure(runs: Mapping[str, tuple[Metrics, RunCurves]], caption_suffix: str = "") -> SvgFigure:
    positive_class = next(
        (metrics["positive_class"] for metrics, _ in runs.values() if "positive_class" in metrics), None
    )
    caption = "Calibration: rows are grouped by predicted probability into ten bins of equal size."
    if positive_class is not None:
        caption += (
            f" The positive class is {format_display_text(positive_class)}; its precision and recall are shown for each"
            " probability threshold."
        )
    return SvgFigure(
        "Probabilities",
        render_svg(plot_calibration_and_precision_recall({name: metrics for name, (metrics, _) in runs.items()})),
        caption + caption_suffix,
    )


def _build_visit_figure(
    title: str, series_by_name: Mapping[str, recurrence_plots.VisitSeries], metrics: Metrics, caption_suffix: str
) -> SvgFigure:
    caption = (
        "Forgetting is the decline from the concept's best earlier visit; it does not capture what is quickly"
        f" relearned. Return drop is the decline from the last {metrics['settings']['edge']} rows of one visit to the"
        " first rows of the next. Bars are 95% intervals."
    )
    return SvgFigure(
        title, render_svg(recurrence_plots.plot_scores_by_visit(series_by_name, metrics)), caption + caption_suffix
    )


def _build_recovery_figure(runs: Mapping[str, tuple[Metrics, RunCurves]], caption_suffix: str = "") -> SvgFigure:
    metrics = next(iter(runs.values()))[0]
    window, margin = (metrics["settings"][f"recovery_{key}"] for key in ("window", "margin"))
    margin_text = f"{margin:.0%}" if metrics["task"] == "regression" else margin
    caption = (
        "Left: the mean over returns, with its 95% interval. Right: a return has recovered where the next"
        f" {window} rows score within {margin_text} of the end of the concept's previous visit."
    )
    return SvgFigure("Recovery", render_svg(recurrence_plots.plot_recovery(runs)), caption + caption_suffix)


def _build_transition_tables(runs: Mapping[str, tuple[Metrics, RunCurves]]) -> list[ResultTable]:
    """Return the table of true transitions, followed by a table of predicted transitions for each run."""
    metrics = next(iter(runs.values()))[0]
    true_transitions = [
        (transition["source"], transition["target"], transition["count"])
        for transition in metrics["transitions"]
        if metrics["visits_from"] == "true"
    ]
    return [detail_tables.build_transition_table("True transitions", true_transitions)] + [
        detail_tables.build_transition_table(
            "Believed transitions" + f": {format_display_text(name)}" * bool(name), curves.predicted_transitions
        )
        for name, (_, curves) in runs.items()
    ]
