"""Plots of the study: the paper's figures 1 to 4 in one image, and its figure 5 in another."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ocl_recur.reporting.formatting import format_display_text
from ocl_recur.reporting.style import COLORS, FIGURE_WIDTH_INCHES, GRAY, use_report_style

# Similar to the paper's colours.
MEASURE_COLOR, KSWIN_COLOR, WINDOWED_KSWIN_COLOR, SHIFT_COLOR = (COLORS[index] for index in (0, 1, 2, 5))
SHIFT_TITLES = {"signed": "the signed shift", "size": "the size of the shift"}
CRITERION_STYLES = {
    "kswin": (KSWIN_COLOR, "OR of KSWIN tests"),
    "kswin_windowed": (WINDOWED_KSWIN_COLOR, "OR of KSWIN tests, windowed"),
    "measure": (MEASURE_COLOR, "measure"),
}
SUBPLOT_MOSAIC: Any = [
    ["time", "time"],
    ["signed by lag", "size by lag"],
    ["signed by window", "size by window"],
    ["ratio", "ratio"],
]
RATIO_TITLE = "Measure over model shift, on rows with a nonzero error"
SUBSET_HEIGHT_INCHES = 2.0
SHIFT_AXIS_QUANTILE = 0.998  # sets the axis limit, so that outliers do not compress the other values
RATIO_AXIS_QUANTILE = 0.85  # sets the axis limit, since the ratio is very large where the shift is near 0


def _plot_time_series(axes: Axes, windowed_measure: np.ndarray, shift: np.ndarray, alarms: np.ndarray) -> None:
    """Plot the model shift, the windowed measure on a second y axis, and KSWIN's alarms against the row index."""
    shift_limit = 2 * np.quantile(abs(shift), SHIFT_AXIS_QUANTILE) or 1
    axes.plot(shift, color=SHIFT_COLOR, linewidth=0.6)
    axes.set(
        title="Model shift and the measure (KSWIN's alarms below)", ylim=(-shift_limit, 3 * shift_limit), xlabel="row"
    )
    axes.set_ylabel("model shift (eq. 8)", color=SHIFT_COLOR)
    alarm_rows = np.flatnonzero(alarms)
    axes.vlines(alarm_rows, 0, 0.05, transform=axes.get_xaxis_transform(), color=KSWIN_COLOR, linewidth=0.8)
    measure_axes = axes.twinx()
    max_measure = windowed_measure.max() or 1
    measure_axes.grid(False)
    measure_axes.plot(windowed_measure, color=MEASURE_COLOR, linewidth=0.8)
    measure_axes.set_ylim(-max_measure, 1.05 * max_measure)
    measure_axes.set_yticks([tick for tick in measure_axes.get_yticks() if 0 <= tick <= max_measure])
    measure_axes.set_ylabel("windowed measure (eq. 7)", color=MEASURE_COLOR)


def _plot_correlations(
    axes: Axes, x: Any, correlations: dict[str, Any], color: str, label: str, marker: str = ""
) -> None:
    """Plot normalized correlations against `x`, with their permutation band."""
    axes.fill_between(x, correlations["low"], correlations["high"], color=color, alpha=0.1, linewidth=0)
    axes.plot(x, correlations["normalised"], color=color, label=label, marker=marker, markersize=3, linewidth=0.9)
    axes.axhline(0, color=GRAY, linewidth=0.6)
    axes.set_ylabel("centred correlation")


def _plot_ratios(axes: Axes, ratio: np.ndarray, split_rows: np.ndarray, title: str) -> None:
    """Plot the error / shift `ratio` of each row, with a vertical line at each tree split."""
    rows = np.flatnonzero(~np.isnan(ratio))
    axes.plot(rows, ratio[rows], ".", color=MEASURE_COLOR, markersize=1.5)
    axes.vlines(split_rows, 0, 1, transform=axes.get_xaxis_transform(), color=GRAY, linewidth=0.6)
    title_suffix = " (lines: tree splits)" if len(split_rows) else ""
    axes.set(title=title + title_suffix, xlabel="row", ylabel="ratio", xlim=(0, len(ratio)))
    if len(rows):
        y_limit = float(np.quantile(abs(ratio[rows]), RATIO_AXIS_QUANTILE))
        axes.set_ylim(-y_limit, y_limit)


@use_report_style()
def render_study_png(
    title: str,
    model_result: dict[str, Any],
    windowed_measure: np.ndarray,
    shift: np.ndarray,
    ratio: np.ndarray,
    alarms: np.ndarray,
) -> bytes:
    """Render one model's entry in the study result, and its series, as a PNG image."""
    figure = Figure((FIGURE_WIDTH_INCHES, 1.1 * FIGURE_WIDTH_INCHES), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    panels = figure.subplot_mosaic(SUBPLOT_MOSAIC)
    _plot_time_series(panels["time"], windowed_measure, shift, alarms)
    for kind, shift_title in SHIFT_TITLES.items():
        lag_axes = panels[f"{kind} by lag"]
        window_axes = panels[f"{kind} by window"]
        by_window = model_result[kind]["by_window"]
        for key, (color, label) in CRITERION_STYLES.items():
            _plot_correlations(
                lag_axes, model_result[kind]["by_lag"][key]["lags"], model_result[kind]["by_lag"][key], color, label
            )
        lag_axes.axvline(0, color=GRAY, linewidth=0.6)
        lag_axes.set(title=f"Against {shift_title}, by lag", xlabel="lag (negative: the criterion leads)")
        for key, correlations in (model_result[kind]["kswin_by_window"] | {"measure": by_window}).items():
            _plot_correlations(window_axes, correlations["sizes"], correlations, *CRITERION_STYLES[key], "o")
        window_axes.set(
            title=f"Against {shift_title}, at lag 0", xscale="log", xlabel="window size (shaded: 95% of chance)"
        )
        window_axes.set_xlim(0.9 * min(by_window["sizes"]), 1.1 * max(by_window["sizes"]))
        window_axes.xaxis.set_major_formatter("{x:g}")
    figure.legend(*lag_axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(CRITERION_STYLES))
    _plot_ratios(panels["ratio"], ratio, model_result["grew"], RATIO_TITLE)
    panels["time"].set_xlim(0, len(shift))
    return _encode_png(figure)


@use_report_style()
def render_subsets_png(title: str, subsets: list[dict[str, Any]], ratios: list[np.ndarray]) -> bytes:
    """Render the error / shift ratio for each feature subset as a PNG image."""
    figure = Figure((FIGURE_WIDTH_INCHES, SUBSET_HEIGHT_INCHES * len(subsets)), layout="constrained")
    figure.suptitle(f"{title}. {RATIO_TITLE}", fontweight="bold")
    for axes, subset, ratio in zip(figure.subplots(len(subsets), squeeze=False)[:, 0], subsets, ratios, strict=True):
        _plot_ratios(axes, ratio, subset["grew"], f"On {format_display_text(', '.join(subset['features']))}")
    return _encode_png(figure)


def _encode_png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=150)
    return buffer.getvalue()
