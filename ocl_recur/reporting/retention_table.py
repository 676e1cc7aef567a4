"""Table of each method's held-out accuracy and its memory and compute costs."""

from collections.abc import Mapping, Sequence

import numpy as np

from ocl_recur.metrics import mean_interval
from ocl_recur.metrics.overall import compute_nanmean
from ocl_recur.metrics.routing_modes import BATCH_ROUTED_MODE, get_scores_by_routing_mode
from ocl_recur.reporting.formatting import (
    COUNT_FORMAT,
    GENERAL_FORMAT,
    ResultTable,
    Statistic,
    create_count_statistic,
    format_display_text,
)
from ocl_recur.reporting.summary_tables import Metrics, compute_mean_over_runs, create_clipped_statistic

RETENTION_METRIC_TITLES = {
    "final": "final accuracy",
    "forgetting": "held-out forgetting",
    "backward_transfer": "backward transfer",
}
STABILITY_METRIC_TITLES = {"anytime_accuracy": "average anytime accuracy", "min_acc": "min-ACC", "wc_acc": "WC-ACC"}
COST_COLUMNS = {
    "stored_rows": ("stored rows", 1, COUNT_FORMAT),
    "model_bytes": ("MB", 1e6, GENERAL_FORMAT),
    "steps": ("steps", 1, COUNT_FORMAT),
    "forward_rows": ("forward", 1, COUNT_FORMAT),
    "backward_rows": ("backward", 1, COUNT_FORMAT),
    "cpu_seconds": ("CPU s", 1, GENERAL_FORMAT),
}
MIN_FEW_SHOT_GAIN = 0.1  # a note is added if few-shot routing improves final accuracy by more than this


def select_routed_runs(runs: Sequence[Metrics]) -> list[Metrics]:
    """Return the runs that have held-out scores with per-row routing."""
    return [run for run in runs if "routed" in get_scores_by_routing_mode(run)]


def build_retention_table(runs_by_method: Mapping[str, Sequence[Metrics]]) -> ResultTable:
    """Tabulate each method's means over its runs on one scenario. The table is empty without held-out scores."""
    rows: list[list[str | Statistic]] = []
    informed_accuracies, has_few_shot_gain = [], False
    runs = [run for method_runs in runs_by_method.values() for run in method_runs]
    cost_columns = {key: column for key, column in COST_COLUMNS.items() if any(key in run["run"] for run in runs)}
    for method, method_runs in runs_by_method.items():
        if method_runs := select_routed_runs(method_runs):
            scores = [
                _compute_mean_statistic(
                    [get_scores_by_routing_mode(run)["routed"].get(key) for run in method_runs], key
                )
                for key in RETENTION_METRIC_TITLES
            ]
            costs = [
                Statistic(
                    compute_nanmean(np.array([run["run"].get(key) for run in method_runs], float)) / unit,
                    format_spec=format_spec,
                )
                for key, (_, unit, format_spec) in cost_columns.items()
            ]
            rows.append(
                [
                    format_display_text(method),
                    create_count_statistic(len(method_runs)),
                    *scores,
                    compute_mean_over_runs(method_runs, "accuracy"),
                    *costs,
                ]
            )
            informed_scores = [get_scores_by_routing_mode(run).get("informed") for run in method_runs]
            if all(informed_scores):  # the results of an Avalanche strategy have none
                informed_accuracy = np.mean([mode_scores["final"] for mode_scores in filter(None, informed_scores)])
                informed_accuracies.append(f"{format_display_text(method)} {informed_accuracy:.3f}")
                has_few_shot_gain |= informed_accuracy > (scores[0].value or 0) + MIN_FEW_SHOT_GAIN
    note = "Each held-out row is routed by its own inputs. Forgetting requires a recurring concept."
    if has_few_shot_gain:
        note += (
            " Concepts with the same input distribution can be distinguished only by labels. With the test rows grouped"
            " by concept, and a few labelled rows of each from which a method may select a stored state, this"
            f" task-informed accuracy is: {', '.join(informed_accuracies)}."
        )
    if "forward_rows" in cost_columns:
        note += " Forward and backward count the rows passed through the module in training."
    if any("backbone" in spec for run in runs for spec in run["run"].get("config", {}).get("methods", ())):
        note += " The costs exclude the backbone."
    if batch_routed_count := sum(BATCH_ROUTED_MODE in get_scores_by_routing_mode(run) for run in runs):
        note += (
            f" {batch_routed_count:,} of the runs are excluded: they routed whole batches, which leaked the concept."
        )
    header = [
        "method",
        "runs",
        *RETENTION_METRIC_TITLES.values(),
        "online accuracy",
        *(title for title, _, _ in cost_columns.values()),
    ]
    return ResultTable("Held-out accuracy and cost", header, rows, note)


def build_stability_table(runs_by_method: Mapping[str, Sequence[Metrics]]) -> ResultTable:
    """Tabulate each method's held-out accuracy during the stream. The table is empty if no run has these scores."""
    rows: list[list[str | Statistic]] = [
        [
            format_display_text(method),
            create_count_statistic(len(scored_runs)),
            *(compute_mean_over_runs(scored_runs, key) for key in STABILITY_METRIC_TITLES),
        ]
        for method, method_runs in runs_by_method.items()
        if (scored_runs := [run for run in method_runs if run.get("anytime_accuracy") is not None])
    ]
    note = "min-ACC is the mean of each earlier concept's lowest accuracy; WC-ACC also counts the last concept."
    return ResultTable(
        "Held-out accuracy during the stream", ["method", "runs", *STABILITY_METRIC_TITLES.values()], rows, note
    )


def _compute_mean_statistic(values: list[float | None], metric_key: str) -> Statistic:
    """Return the mean of `values` with its confidence interval, which is clipped to [0, 1] for final accuracy."""
    mean, *bounds = mean_interval(np.array(values, float))
    return (
        create_clipped_statistic("accuracy", mean, bounds, Statistic.format_spec)
        if metric_key == "final"
        else Statistic(mean, bounds)
    )
