"""Plot of held-out accuracy over the stream."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import StrMethodFormatter

from ocl_recur.reporting.figure_layout import create_subplots
from ocl_recur.reporting.recurrence_plots import INTERVAL_ALPHA
from ocl_recur.reporting.style import COLORS
from ocl_recur.reporting.summary_tables import Metrics

INTERPOLATION_POINTS = 300


def plot_retention(runs_by_method: Mapping[str, Sequence[Metrics]]) -> Figure:
    """Plot each method's mean accuracy, with the range over its runs. A single run also gets a line per concept."""
    curves_by_label = {name: [_get_accuracy_curve(run) for run in runs] for name, runs in runs_by_method.items()}
    [first_run, *other_runs] = [run for runs in runs_by_method.values() for run in runs]
    if not other_runs:
        held_out = first_run["held_out"]
        curves_by_concept = {
            name: [_get_accuracy_curve(first_run, index)]
            for index, name in enumerate(held_out["concepts"][: len(COLORS) - 1])
        }
        curves_by_label = {"all concepts": [_get_accuracy_curve(first_run)]} | {
            f"concept {name}": curves for name, curves in curves_by_concept.items()
        }
    legend_entries = [(name, Line2D([], [], color=color)) for name, color in zip(curves_by_label, COLORS, strict=False)]
    figure, [axes] = create_subplots(["held-out accuracy"], "row", legend_entries)
    for index, (curves, color) in enumerate(zip(curves_by_label.values(), COLORS, strict=False)):
        # Visit lengths, and so the evaluation rows, differ between seeds. Interpolate to a common grid.
        rows = np.linspace(
            max(curve_rows[0] for curve_rows, _ in curves),
            min(curve_rows[-1] for curve_rows, _ in curves),
            INTERPOLATION_POINTS,
        )
        values = np.array([np.interp(rows, *curve) for curve in curves])
        axes.plot(rows, values.mean(axis=0), color=color, linewidth=1.3 if other_runs or not index else 0.6)
        if len(curves) > 1:
            axes.fill_between(
                rows, values.min(axis=0), values.max(axis=0), color=color, alpha=INTERVAL_ALPHA, linewidth=0
            )
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return figure


def _get_accuracy_curve(run: Metrics, concept_index: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the evaluation rows and the routed accuracy of one concept, or the mean over all visited concepts."""
    held_out = run["held_out"]
    visited_indices = [index for index, name in enumerate(held_out["concepts"]) if name in set(held_out["visited"])]
    evaluations = [evaluation for evaluation in held_out["evaluations"] if evaluation["routed"]]
    scores = np.array([evaluation["routed"] for evaluation in evaluations], float)
    rows = np.array([evaluation["row"] for evaluation in evaluations])
    return rows, scores[:, visited_indices if concept_index is None else [concept_index]].mean(axis=1)
