"""Timeline plot of a stream: true and predicted concepts, decisions, the score and the measure."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from ocl_recur.metrics import visits
from ocl_recur.metrics.encoding import EncodedColumn, encode_column
from ocl_recur.reporting.curves import RunCurves
from ocl_recur.reporting.figure_layout import (
    CHARACTER_WIDTH_INCHES,
    LEFT_MARGIN_INCHES,
    RIGHT_MARGIN_INCHES,
    add_axes,
    create_figure,
)
from ocl_recur.reporting.formatting import format_display_text
from ocl_recur.reporting.style import COLORS, FIGURE_WIDTH_INCHES, FOREGROUND_COLOR, GRAY, LIGHT_GRAY, PALE_COLORS
from ocl_recur.reporting.summary_tables import Metrics, get_baseline_scores, get_primary_metric, group_visits_by_concept

TRACK_HEIGHT_INCHES = 0.26
SCORE_HEIGHT_INCHES = 1.35
MEASURE_HEIGHT_INCHES = 0.8
PANEL_GAP_INCHES = 0.12
BAR_HEIGHT_FRACTION = 0.6  # of a track's height; the remainder contains the event markers
# The marker shape and fill colour of each event kind.
EVENT_MARKERS = {"evolve": ("^", "white"), "devolve": ("v", FOREGROUND_COLOR), "recall": ("D", FOREGROUND_COLOR)}
MAX_MARKERS = 120  # per event kind; more would overlap
TINT_FRACTIONS = (0.5, 0.72)  # white mixed into additional predicted concepts that match the same true concept
BASELINE_LINESTYLES = ((0, (4, 2)), (0, (1, 1.5)), (0, (5, 1.5, 1, 1.5)))
MAX_TICKS = 7
MAX_CHANGE_LINES = 60  # with more concept changes, their vertical lines are omitted
MAX_TRACK_NAME_LENGTH = 24  # characters
LUMA_WEIGHTS = (0.3, 0.59, 0.11)  # convert RGB to perceived brightness
DARK_TEXT_LUMA_THRESHOLD = 0.55  # brighter backgrounds get dark text


class ConceptTrack(NamedTuple):
    """A horizontal bar that shows the concept at each point of the stream."""

    name: str
    concepts: EncodedColumn
    colors: Mapping[str, str]
    curves: RunCurves
    events: Sequence[Metrics]


def assign_concept_colors(metrics: Metrics, palette: Sequence[str] = COLORS) -> dict[str, str]:
    """Assign a colour to each of the concepts with the most rows, in order of their names."""
    largest_concepts = encode_column(list(group_visits_by_concept(metrics["recurrences"]))[: len(palette)]).categories
    return dict(zip(map(str, largest_concepts), palette, strict=False))


def format_concept_label(name: str) -> str:
    return f"concept {name}" if name.isdecimal() else name


def plot_timeline(runs: Mapping[str, tuple[Metrics, RunCurves]]) -> Figure:
    """Plot the concept tracks, rolling score and rolling measure of one run, or of several methods on one stream."""
    metrics, curves = next(iter(runs.values()))
    is_single_run = len(runs) == 1
    line_colors = [FOREGROUND_COLOR] if is_single_run else COLORS
    tracks = _build_concept_tracks(runs)
    baselines = get_baseline_scores(metrics)
    baseline_styles: list[dict[str, Any]] = [
        {"color": GRAY, "linestyle": linestyle, "linewidth": 0.9} for linestyle in BASELINE_LINESTYLES[: len(baselines)]
    ]
    legend_entries = (
        []
        if is_single_run
        else [(name, Line2D([], [], color=line_color)) for name, line_color in zip(runs, line_colors, strict=False)]
    )
    legend_entries += [
        (title, Line2D([], [], **style)) for title, style in zip(baselines, baseline_styles, strict=True)
    ]
    event_kinds = {event["kind"] for track in tracks for event in track.events}
    legend_entries += [
        (kind, Line2D([], [], **_get_marker_style(kind))) for kind in EVENT_MARKERS if kind in event_kinds
    ]
    true_colors = {} if curves.true_concepts is None else tracks[0].colors
    concept_entries = [(format_concept_label(name), Patch(facecolor=color)) for name, color in true_colors.items()]
    concept_entries += [("others", Patch(facecolor=LIGHT_GRAY))] * (0 < len(true_colors) < metrics["concepts"])

    # For regression the measure is the error itself.
    shows_measure = (
        any(run_curves.rolling_measure is not None for _, run_curves in runs.values())
        and metrics["task"] != "regression"
    )
    left = max([LEFT_MARGIN_INCHES, *(0.12 + CHARACTER_WIDTH_INCHES * len(track.name) for track in tracks)])
    width = FIGURE_WIDTH_INCHES - left - RIGHT_MARGIN_INCHES
    score_bottom = (MEASURE_HEIGHT_INCHES + PANEL_GAP_INCHES) * shows_measure
    tracks_height = (
        PANEL_GAP_INCHES + TRACK_HEIGHT_INCHES * (len(tracks) - (0 if tracks[0].events else 1 - BAR_HEIGHT_FRACTION))
        if tracks
        else 0
    )
    figure = create_figure(score_bottom + SCORE_HEIGHT_INCHES + tracks_height, left, legend_entries, concept_entries)
    score_axes = add_axes(figure, left, score_bottom, width, SCORE_HEIGHT_INCHES, get_primary_metric(metrics)[1])
    panels = (
        [score_axes, add_axes(figure, left, 0, width, MEASURE_HEIGHT_INCHES, "measure")]
        if shows_measure
        else [score_axes]
    )
    for (_, run_curves), line_color in reversed(
        list(zip(runs.values(), line_colors, strict=False))
    ):  # the first on top
        for axes, values in zip(panels, (run_curves.rolling_score, run_curves.rolling_measure), strict=False):
            if values is not None:
                axes.plot(
                    _compute_x_coordinates(run_curves, run_curves.row_indices), values, color=line_color, linewidth=0.9
                )
    x_limits = _compute_x_coordinates(curves, np.array([curves.row_indices[0], max(curves.row_indices[-1], 1)]))
    change_rows = np.array(
        [visit["start"] for visit in metrics["recurrences"] if visit["start"] > curves.row_indices[0]], int
    )
    for value, style in zip(baselines.values(), baseline_styles, strict=True):
        score_axes.plot(x_limits, np.full(2, value, float), **style)
    for axes in panels:
        axes.set(xlim=x_limits, xticks=[])
        if curves.true_concepts is not None and len(change_rows) <= MAX_CHANGE_LINES:
            axes.vlines(
                _compute_x_coordinates(curves, change_rows),
                0,
                1,
                LIGHT_GRAY,
                transform=axes.get_xaxis_transform(),
                linewidth=0.5,
                zorder=1,
            )
    _format_x_axis(panels[-1], curves)
    if tracks:
        axes = add_axes(
            figure,
            left,
            score_bottom + SCORE_HEIGHT_INCHES + PANEL_GAP_INCHES,
            width,
            TRACK_HEIGHT_INCHES * len(tracks),
        )
        axes.set(xlim=x_limits, ylim=(0, len(tracks)))
        axes.set_axis_off()
        for track_index, track in enumerate(reversed(tracks)):
            _plot_concept_track(axes, track_index, track, inches_per_unit=width / np.ptp(x_limits))
    return figure


def _build_concept_tracks(runs: Mapping[str, tuple[Metrics, RunCurves]]) -> list[ConceptTrack]:
    """Return a track of the true concepts, if known, and a track of the predicted concepts of each run."""
    metrics, curves = next(iter(runs.values()))
    is_single_run = len(runs) == 1
    palette = COLORS if is_single_run else PALE_COLORS
    true_colors = assign_concept_colors(metrics, palette)
    tracks = (
        []
        if curves.true_concepts is None
        else [ConceptTrack("true concept", curves.true_concepts, true_colors, curves, [])]
    )
    for name, (run_metrics, curves) in runs.items():
        if curves.predicted_concepts is not None:
            colors = (
                assign_concept_colors(run_metrics, palette)
                if curves.true_concepts is None
                else _assign_predicted_concept_colors(curves.predicted_to_true_concept, true_colors)
            )
            title = "predicted" if is_single_run else format_display_text(name, MAX_TRACK_NAME_LENGTH)
            events = [event for event in run_metrics["events"] if event["row"] >= curves.row_indices[0]]
            tracks.append(ConceptTrack(title, curves.predicted_concepts, colors, curves, events))
    return tracks


def _compute_x_coordinates(curves: RunCurves, row_indices: np.ndarray) -> np.ndarray:
    """Map `row_indices` to the x axis: interpolated times if the run has timestamps, and otherwise the indices."""
    if curves.timestamps is None:
        return row_indices
    return np.interp(
        row_indices,
        curves.row_indices,
        dates.date2num(curves.timestamps) if curves.timestamps.dtype.kind == "M" else curves.timestamps,
    )


def _format_x_axis(axes: Axes, curves: RunCurves) -> None:
    axes.set_xlabel("row" if curves.timestamps is None else "time")
    if curves.timestamps is not None and curves.timestamps.dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=3, maxticks=MAX_TICKS + 2)
        axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    else:
        ticks = MaxNLocator(MAX_TICKS, steps=[1, 2, 2.5, 5, 10], integer=curves.timestamps is None)
        axes.xaxis.set(major_locator=ticks, major_formatter=StrMethodFormatter("{x:,.10g}"))


def _assign_predicted_concept_colors(
    predicted_to_true_concept: Mapping[Any, Any], palette: Mapping[str, str]
) -> dict[str, str]:
    """Assign each predicted concept the colour of its true concept, lightened for all but the largest match."""
    colors = {}
    for true_concept, states in groupby(
        sorted(predicted_to_true_concept, key=lambda state: str(predicted_to_true_concept[state])),
        predicted_to_true_concept.get,
    ):
        base_color = np.array(to_rgb(palette.get(str(true_concept), LIGHT_GRAY)))
        for rank, state in enumerate(states):
            tint = TINT_FRACTIONS[(rank - 1) % len(TINT_FRACTIONS)] if rank else 0
            colors[str(state)] = to_hex(base_color + (1 - base_color) * tint)
    return colors


def _plot_concept_track(axes: Axes, track_index: int, track: ConceptTrack, inches_per_unit: float) -> None:
    """Draw the bars, labels and event markers of `track`. `inches_per_unit` is the width of one x-axis unit."""
    x = _compute_x_coordinates(track.curves, track.curves.row_indices)
    segments = visits(track.concepts)
    center_y = track_index + BAR_HEIGHT_FRACTION / 2
    axes.text(
        axes.get_xlim()[0] - CHARACTER_WIDTH_INCHES / inches_per_unit,
        center_y,
        track.name,
        ha="right",
        va="center_baseline",
    )
    edges = x[np.minimum(np.append(segments.start, len(x)), len(x) - 1)]
    rectangles_by_color: dict[str, list[Any]] = {}
    for concept, left, right in zip(segments.concept.tolist(), edges[:-1], edges[1:], strict=False):
        color = track.colors.get(str(concept), LIGHT_GRAY)
        text = format_display_text(concept)
        rectangles_by_color.setdefault(color, []).append(
            [
                (left, track_index),
                (right, track_index),
                (right, track_index + BAR_HEIGHT_FRACTION),
                (left, track_index + BAR_HEIGHT_FRACTION),
            ]
        )
        if (right - left) * inches_per_unit > CHARACTER_WIDTH_INCHES * (len(text) + 1):
            text_color = FOREGROUND_COLOR if np.dot(to_rgb(color), LUMA_WEIGHTS) > DARK_TEXT_LUMA_THRESHOLD else "white"
            axes.text(
                (left + right) / 2, center_y, text, ha="center", va="center_baseline", fontsize=6.5, color=text_color
            )
    for color, rectangles in rectangles_by_color.items():
        path = Path.make_compound_path_from_polys(np.array(rectangles, float))
        axes.add_artist(PathPatch(path, facecolor=color, linewidth=0))
    for kind in EVENT_MARKERS:
        rows = np.array([event["row"] for event in track.events if event["kind"] == kind], int)
        if len(rows) > MAX_MARKERS:
            rows = rows[np.unique(rows * MAX_MARKERS // (np.ptp(track.curves.row_indices) + 1), return_index=True)[1]]
        axes.plot(
            _compute_x_coordinates(track.curves, rows),
            np.full(len(rows), track_index + (1 + BAR_HEIGHT_FRACTION) / 2),
            clip_on=False,
            **_get_marker_style(kind),
        )


def _get_marker_style(event_kind: str) -> dict[str, Any]:
    shape, fill = EVENT_MARKERS[event_kind]
    return {"linestyle": "", "marker": shape, "markersize": 3.6, "color": FOREGROUND_COLOR, "mfc": fill, "mew": 0.6}
