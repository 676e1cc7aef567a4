"""Shared figure layout. It is fixed in inches, because automatic layout draws each figure twice."""

from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ocl_recur.reporting.formatting import format_display_text
from ocl_recur.reporting.style import FIGURE_WIDTH_INCHES

MAX_LEGEND_LABEL_LENGTH = 44  # characters
CHARACTER_WIDTH_INCHES, LINE_HEIGHT_INCHES = 0.058, 0.16  # of legend text
LEGEND_HANDLE_INCHES = 0.33  # width of a legend entry, excluding its text
BOTTOM_MARGIN_INCHES, RIGHT_MARGIN_INCHES = 0.42, 0.14
PANEL_HEIGHT_INCHES = 1.5  # of each panel in a row of subplots
LEFT_MARGIN_INCHES = 0.54  # space for the y axis


LegendEntries = Sequence[tuple[object, Artist]]
"""The `(label, handle)` pairs of one legend."""


def create_figure(height: float, left_margin: float, *legends: LegendEntries) -> Figure:
    """Create a figure with `height` inches of plot area above the bottom margin, and `legends` stacked above that."""
    figure = Figure()
    top = BOTTOM_MARGIN_INCHES + height + LINE_HEIGHT_INCHES / 2
    for entries in filter(None, reversed(legends)):
        # Labels are passed explicitly, because matplotlib otherwise omits those that begin with an underscore.
        names = [format_display_text(name, MAX_LEGEND_LABEL_LENGTH) for name, _ in entries]
        available_width = FIGURE_WIDTH_INCHES - left_margin - RIGHT_MARGIN_INCHES
        widths = [LEGEND_HANDLE_INCHES + CHARACTER_WIDTH_INCHES * len(name) for name in names]
        column_count = len(entries) if sum(widths) <= available_width else max(int(available_width // max(widths)), 1)
        line_count = -(-len(entries) // column_count)
        anchor: dict[str, Any] = {"bbox_to_anchor": (left_margin, top), "bbox_transform": figure.dpi_scale_trans}
        figure.legend(
            [artist for _, artist in entries], names, loc="lower left", ncols=-(-len(entries) // line_count), **anchor
        )
        top += LINE_HEIGHT_INCHES * line_count
    figure.set_size_inches(FIGURE_WIDTH_INCHES, top + LINE_HEIGHT_INCHES / 4)
    return figure


def add_axes(figure: Figure, left: float, bottom: float, width: float, height: float, y_label: str = "") -> Axes:
    """Add axes with a position and size in inches. `bottom` is measured from the top of the bottom margin."""
    figure_height = figure.get_figheight()
    axes = figure.add_axes(
        (
            left / FIGURE_WIDTH_INCHES,
            (BOTTOM_MARGIN_INCHES + bottom) / figure_height,
            width / FIGURE_WIDTH_INCHES,
            height / figure_height,
        )
    )
    axes.yaxis.set_major_locator(MaxNLocator(6 if height > 1 else 4, steps=[1, 2, 5, 10]))
    axes.set_ylabel(y_label)
    axes.yaxis.set_label_coords(-0.4 / width, 0.5)
    axes.xaxis.set_label_coords(0.5, -0.23 / height)
    return axes


def create_subplots(y_labels: list[str], x_label: str, legend_entries: LegendEntries) -> tuple[Figure, list[Axes]]:
    """Create a row of panels, one for each of `y_labels`, under a shared legend."""
    figure = create_figure(PANEL_HEIGHT_INCHES, LEFT_MARGIN_INCHES, legend_entries)
    panel_pitch = FIGURE_WIDTH_INCHES / len(y_labels)
    width = panel_pitch - LEFT_MARGIN_INCHES - RIGHT_MARGIN_INCHES
    panels = [
        add_axes(figure, i * panel_pitch + LEFT_MARGIN_INCHES, 0, width, PANEL_HEIGHT_INCHES, y_label)
        for i, y_label in enumerate(y_labels)
    ]
    for axes in panels:
        axes.set_xlabel(x_label)
    return figure, panels
