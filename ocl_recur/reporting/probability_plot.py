"""Plot of a run's predicted probabilities: calibration and, for two classes, the precision-recall curve."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ocl_recur.reporting.figure_layout import create_subplots
from ocl_recur.reporting.style import COLORS, GRAY
from ocl_recur.reporting.summary_tables import Metrics

PERFECT_CALIBRATION_STYLE: dict[str, Any] = {"color": GRAY, "linestyle": (0, (4, 2)), "linewidth": 0.9}
CHANCE_LEVEL_STYLE: dict[str, Any] = PERFECT_CALIBRATION_STYLE | {"linestyle": (0, (1, 1.5))}


def plot_calibration_and_precision_recall(runs: Mapping[str, Metrics]) -> Figure:
    """Plot a line for each run that has probabilities, coloured by its index in `runs`."""
    plotted_runs = [
        (name, metrics, color)
        for (name, metrics), color in zip(runs.items(), COLORS, strict=False)
        if metrics.get("calibration")
    ]
    binary_runs = [(metrics, color) for _, metrics, color in plotted_runs if metrics.get("precision_recall")]
    legend_entries = [(name, Line2D([], [], color=color)) for name, _, color in plotted_runs if len(runs) > 1]
    legend_entries += [
        ("perfect calibration", Line2D([], [], **PERFECT_CALIBRATION_STYLE)),
        *[("chance level", Line2D([], [], **CHANCE_LEVEL_STYLE))] * bool(binary_runs),
    ]
    figure, (calibration_axes, precision_axes) = create_subplots(
        ["observed frequency", "precision"], "", legend_entries
    )
    values = [
        value
        for _, metrics, _ in plotted_runs
        for key in ("predicted", "observed")
        for value in metrics["calibration"][key]
    ]
    low = min(values, default=0)
    high = max(values, default=1)
    calibration_axes.plot([low, high], [low, high], **PERFECT_CALIBRATION_STYLE)
    for _, metrics, color in plotted_runs:
        calibration_axes.plot(
            metrics["calibration"]["predicted"], metrics["calibration"]["observed"], color=color, marker="o"
        )
    calibration_axes.set_xlabel(f"probability of the {'positive class' if binary_runs else 'predicted class'}")
    if not binary_runs:
        precision_axes.remove()
        return figure
    precision_axes.axhline(binary_runs[0][0]["positive_share"], **CHANCE_LEVEL_STYLE)
    for metrics, color in binary_runs:
        curve = metrics["precision_recall"]
        precision_axes.step([0, *curve["recall"]], [*(curve["precision"][:1] or [0]), *curve["precision"]], color=color)
    precision_axes.set(xlabel="recall", xlim=(0, 1), ylim=(0, None))
    return figure
