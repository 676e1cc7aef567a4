"""Plots of the performance on recurring concepts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator, StrMethodFormatter

from ocl_recur.reporting.curves import RunCurves
from ocl_recur.reporting.figure_layout import create_subplots
from ocl_recur.reporting.formatting import Statistic
from ocl_recur.reporting.style import COLORS, GRAY
from ocl_recur.reporting.summary_tables import Metrics, get_primary_metric

SERIES_OFFSET_FRACTION = 0.3  # of the visit spacing: offsets the series so that their error bars do not overlap
INTERVAL_ALPHA = 0.15  # opacity of a confidence band
RECOVERY_CURVE_POINTS = 200  # resolution of the curve of the recovered fraction

VisitSeries = Mapping[range, Sequence[Statistic]]
"""The score, forgetting, return drop and recovery for each range of visit numbers."""


def plot_scores_by_visit(series_by_name: Mapping[str, VisitSeries], metrics: Metrics) -> Figure:
    """Plot the score, forgetting and return drop against the visit number, with a series per concept or method."""
    legend_entries = [
        (name, Line2D([], [], color=color, marker="o")) for name, color in zip(series_by_name, COLORS, strict=False)
    ]
    figure, panels = create_subplots(
        [get_primary_metric(metrics)[1], "forgetting", "return drop"], "visit", legend_entries
    )
    max_visit_number = max(visit_range[-1] for series in series_by_name.values() for visit_range in series)
    for panel_index, axes in enumerate(panels):
        for i, (series, color) in enumerate(zip(series_by_name.values(), COLORS, strict=False)):
            bin_size = max(map(len, series))
            offset = (i - (len(series_by_name) - 1) / 2) / len(series_by_name)
            x = (
                np.array([(visit_range[0] + visit_range[-1]) / 2 for visit_range in series])
                + SERIES_OFFSET_FRACTION * bin_size * offset
            )
            statistics = [scores[panel_index] for scores in series.values()]
            value, low, high = np.array(
                [(statistic.value, *(statistic.confidence_interval or (None, None))) for statistic in statistics], float
            ).T
            axes.plot(x, value, color=color, marker="o", linewidth=1)
            # One NaN-separated line is several times cheaper than a collection of error bars.
            error_bars = np.column_stack([low, high, np.full(len(x), np.nan)]).ravel()
            axes.plot(x.repeat(3), error_bars, color=color, linewidth=0.7, alpha=0.55)
        axes.set_xlim(0.5, max_visit_number + 0.5)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        if panel_index:
            axes.axhline(0, color=GRAY, linewidth=0.6, zorder=1)
    return figure


def plot_recovery(runs: Mapping[str, tuple[Metrics, RunCurves]]) -> Figure:
    """Plot the score, and the fraction of returns that have recovered, against the rows since a concept returned."""
    metrics = next(iter(runs.values()))[0]
    is_single_run = len(runs) == 1
    names = ["returns"] if is_single_run else list(runs)
    legend_entries = [(name, Line2D([], [], color=color)) for name, color in zip(names, COLORS, strict=False)]
    first_visit_style: dict[str, Any] = {"color": GRAY, "linestyle": (0, (4, 2))}
    if is_single_run:
        legend_entries.append(("first visits", Line2D([], [], **first_visit_style)))
    figure, (score_axes, fraction_axes) = create_subplots(
        [get_primary_metric(metrics)[1], "fraction of returns recovered"], "rows since the change", legend_entries
    )
    horizon = max(max(curves.recovery_bin_edges[-1] for _, curves in runs.values()), 2)
    for (run_metrics, curves), color in zip(runs.values(), COLORS, strict=False):
        bin_centers = (curves.recovery_bin_edges[:-1] + curves.recovery_bin_edges[1:]) / 2
        max_score = np.inf if run_metrics["task"] == "regression" else 1
        value, low, high = curves.recurrence_curve
        score_axes.plot(bin_centers, value, color=color, marker="o", markersize=2.2)
        score_axes.fill_between(
            bin_centers, low.clip(0, max_score), high.clip(0, max_score), color=color, alpha=INTERVAL_ALPHA, linewidth=0
        )
        if is_single_run:
            score_axes.plot(bin_centers, curves.first_visit_curve.value, **first_visit_style)
        recovery_rows = [
            np.inf if visit["censored"] else visit["recovery"]
            for visit in run_metrics["recurrences"]
            if visit["return_drop"] is not None
        ]
        offsets = np.unique(np.geomspace(1, horizon, RECOVERY_CURVE_POINTS).round())
        recovered_fractions = np.searchsorted(np.sort(recovery_rows), offsets, "right") / (len(recovery_rows) or np.nan)
        fraction_axes.step(offsets, recovered_fractions, where="post", color=color)
    fraction_axes.set_ylim(-0.02, 1.02)
    for axes in (score_axes, fraction_axes):
        _set_log_x_axis(axes)
    fraction_axes.set_xlim(1, horizon)
    score_axes.set_xlim(min(4, horizon / 4), horizon)
    return figure


def _set_log_x_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    axes.xaxis.set(major_formatter=StrMethodFormatter("{x:,.10g}"), minor_locator=NullLocator())
