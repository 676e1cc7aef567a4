"""Comparison of several runs: grouping, per-visit means, ranks and paired tests."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ocl_recur.metrics import mean_interval
from ocl_recur.metrics.overall import compute_nanmean
from ocl_recur.reporting.formatting import (
    FRACTION_FORMAT,
    LOSS_FORMAT,
    ResultTable,
    Statistic,
    create_count_statistic,
    format_display_text,
)
from ocl_recur.reporting.summary_tables import (
    RECURRENCE_METRIC_TITLES,
    Metrics,
    compute_mean_over_visits,
    create_clipped_statistic,
    format_method_name,
    format_scenario_name,
    get_primary_metric,
    get_visit_values,
    group_by,
    replace_concept_ids_with_names,
)
from ocl_recur.storage.results_directory import MANIFEST_FILENAME, METRICS_FILENAME, check_finished, read_metrics

SECONDARY_METRICS = {"log_loss": ("log-loss", LOSS_FORMAT), "final_accuracy": ("final accuracy", FRACTION_FORMAT)}
MAX_VISIT_BINS = 20  # bins of visit numbers in a table or figure


@dataclass
class ComparedRun:
    """A run's metrics, with the method, scenario and seed by which a comparison groups it."""

    directory: Path
    metrics: Metrics
    method: str
    scenario: str
    seed: Any

    @property
    def fold(self) -> int | None:
        return self.metrics["run"].get("fold")

    @property
    def stream_key(self) -> tuple[str, Any, int | None]:
        """The key on which runs of different methods are paired."""
        return self.scenario, self.seed, self.fold


def load_runs(directories: Iterable[str | Path]) -> list[ComparedRun]:
    """Load every run under `directories`, and disambiguate the names of runs that must not be averaged."""
    run_directories: dict[Path, Path] = {}
    for directory in map(Path, directories):
        if not directory.is_dir():
            raise FileNotFoundError(f"directory not found: {directory}")
        for manifest_path in sorted(directory.rglob(MANIFEST_FILENAME)):
            check_finished(manifest_path.parent)
        if not (matches := sorted(path.parent for path in directory.rglob(METRICS_FILENAME))):
            raise ValueError(f"{directory} contains no results: no {METRICS_FILENAME} was found under it")
        run_directories |= {match.resolve(): match for match in matches}
    if not run_directories:
        raise ValueError("directories must contain at least one results directory")
    runs = []
    for directory in run_directories.values():
        metrics = replace_concept_ids_with_names(read_metrics(directory))
        runs.append(
            ComparedRun(
                directory,
                metrics,
                format_method_name(metrics),
                format_scenario_name(metrics),
                metrics["run"].get("seed"),
            )
        )

    # Results of `score` have no seed and an arbitrary file name, so they are matched to a stream by their labels.
    run_by_stream: dict[Any, ComparedRun] = {}
    for run in sorted((run for run in runs if run.fold is None), key=lambda run: run.seed is None):
        fingerprint = run.metrics["rows"], run.metrics["labels_checksum"], run.metrics["settings"]["delay"]
        reference_run = run_by_stream.setdefault(fingerprint, run)
        if run.seed is None:
            run.scenario = reference_run.scenario
            run.seed = reference_run.seed
    # Streams that share a name, and runs that differ in something unknown, must not be averaged as if they were seeds.
    label_keys = [(run.metrics["task"], run.metrics["labels_checksum"]) for run in runs]
    task_counts = Counter(name for name, _ in {(run.scenario, run.metrics["task"]) for run in runs})
    distinct_streams = {(run.scenario, run.seed, label_key) for run, label_key in zip(runs, label_keys, strict=True)}
    label_key_counts = Counter(key[:2] for key in distinct_streams)
    for run, (task, checksum) in zip(runs, label_keys, strict=True):
        if label_key_counts[run.scenario, run.seed] > 1:
            run.scenario += f" ({task} of labels {checksum})"
        elif task_counts[run.scenario] > 1:
            run.scenario += f" ({task})"
    for duplicates in group_by(runs, lambda run: (run.method, run.stream_key)).values():
        for run in duplicates if len(duplicates) > 1 else ():
            run.method += f" in {run.directory}"
    return runs


def compute_visit_means(
    visits_by_run: Sequence[Sequence[Metrics]], metrics: Metrics, max_visit_number: int
) -> dict[range, list[Statistic]]:
    """Return the mean score, forgetting, return drop and recovery for each bin of visit numbers.

    Confidence intervals are over runs; with one run, over its visits; and with one visit, over its rows.
    """
    key, _, format_spec = get_primary_metric(metrics)
    bin_size = -(-max_visit_number // MAX_VISIT_BINS)
    visits_by_bin: dict[int, dict[int, list[Metrics]]] = {}
    for run_index, visits in enumerate(visits_by_run):
        for visit in visits:
            visits_by_bin.setdefault((visit["visit"] - 1) // bin_size, {}).setdefault(run_index, []).append(visit)

    def compute_mean(groups: list[list[Metrics]], metric_key: str) -> Statistic:
        visits = [visit for group in groups for visit in group]
        pooled = compute_mean_over_visits(visits, metric_key, format_spec)
        if len(visits) == 1:
            return create_clipped_statistic(
                metric_key, pooled.value, visits[0].get(f"{metric_key}_interval"), format_spec, pooled.is_censored
            )
        if len(groups) == 1:
            return pooled
        value, *bounds = mean_interval([compute_nanmean(get_visit_values(group, metric_key)) for group in groups])
        return create_clipped_statistic(metric_key, value, bounds, format_spec, pooled.is_censored)

    metric_keys = (key, "forgetting", "return_drop", "recovery")
    return {
        range(bin_index * bin_size + 1, min((bin_index + 1) * bin_size, max_visit_number) + 1): [
            compute_mean(list(bin_visits.values()), metric_key) for metric_key in metric_keys
        ]
        for bin_index, bin_visits in sorted(visits_by_bin.items())
    }


def get_max_visit_number(runs: Iterable[Metrics]) -> int:
    return max(visit["visit"] for run in runs for visit in run["recurrences"])


def build_visits_table(means_by_method: Mapping[str, Mapping[range, list[Statistic]]], metrics: Metrics) -> ResultTable:
    rows: list[list[str | Statistic]] = [
        [
            format_display_text(method),
            str(visit_range[0]) if len(visit_range) == 1 else f"{visit_range[0]} to {visit_range[-1]}",
            *statistics,
        ]
        for method, means in means_by_method.items()
        for visit_range, statistics in means.items()
    ]
    return ResultTable("By visit", ["method", "visit", get_primary_metric(metrics)[1], *RECURRENCE_METRIC_TITLES], rows)


def build_folds_table(runs_by_method: Mapping[str, Sequence[ComparedRun]]) -> ResultTable:
    """Tabulate each method's primary metric in each fold, averaged over seeds. The table is empty without folds."""
    runs = [run for method_runs in runs_by_method.values() for run in method_runs]
    metric_key, name, format_spec = get_primary_metric(runs[0].metrics)
    rows: list[list[str | Statistic]] = []
    for fold in sorted({run.fold for run in runs if run.fold is not None}):
        scores = (
            np.array([run.metrics[metric_key] for run in method_runs if run.fold == fold], float)
            for method_runs in runs_by_method.values()
        )
        rows.append([str(fold), *(Statistic(compute_nanmean(values), format_spec=format_spec) for values in scores)])
    return ResultTable(f"By fold: {name}", ["fold", *map(format_display_text, runs_by_method)], rows)


def _group_scores_by_stream(runs: Iterable[ComparedRun], metric_key: str | None = None) -> list[dict[str, float]]:
    """Return a `{method: score}` dict for each stream, by default of the primary metric.

    Losses are negated, so that higher is always better.
    """
    scores_by_stream: dict[Any, dict[str, float]] = {}
    for run in runs:
        key = metric_key or get_primary_metric(run.metrics)[0]
        if (score := run.metrics.get(key)) is not None:
            scores_by_stream.setdefault(run.stream_key, {})[run.method] = score if key.endswith("accuracy") else -score
    return list(scores_by_stream.values())


def select_ranking_metrics(runs: Sequence[ComparedRun]) -> list[str]:
    """Return the metrics to rank runs of one task by: the primary one, and the `SECONDARY_METRICS` that all runs have.

    Log-loss comes first if there are rare classes.
    """
    keys = [get_primary_metric(runs[0].metrics)[0], *["log_loss"] * all("log_loss" in run.metrics for run in runs)]
    keys = keys[::-1] if any(run.metrics.get("rare_classes") for run in runs) else keys
    return keys + ["final_accuracy"] * all("final_accuracy" in run.metrics for run in runs)


def sort_methods_by_wins(runs: Sequence[ComparedRun]) -> list[str]:
    """Return the methods, best first, by their mean pairwise outcome (win 1, tie 0, loss -1) on shared streams."""
    outcomes: dict[str, list[float]] = {run.method: [] for run in runs}
    for scores in _group_scores_by_stream(runs):
        for method, score in scores.items():
            outcomes[method] += [np.sign(score - other_score) for other_score in scores.values()]
    return sorted(outcomes, key=lambda method: -np.mean(outcomes[method] or [-1]))


def build_ranking_table(runs: Sequence[ComparedRun], metric_key: str) -> ResultTable:
    """Tabulate the mean rank of each method and a paired test against the best one. All `runs` must have one task."""
    from scipy import stats  # slow to import, and not needed for a single run

    name, format_spec = SECONDARY_METRICS.get(metric_key) or get_primary_metric(runs[0].metrics)[1:]
    methods = sort_methods_by_wins(runs)
    is_relative = not metric_key.endswith("accuracy")  # the scale of a loss differs between streams
    scores = np.array(
        [
            [stream_scores.get(method, np.nan) for method in methods]
            for stream_scores in _group_scores_by_stream(runs, metric_key)
        ]
    )
    scores = scores.reshape(-1, len(methods))  # keeps two dimensions if no run has a score
    # Use only streams that every method completed. Otherwise, failing on a hard stream would improve a rank.
    complete_scores = scores[~np.isnan(scores).any(axis=1)]
    ranks = np.array([compute_nanmean(column) for column in stats.rankdata(-complete_scores, axis=1).T])
    best_index, *other_indices = np.argsort(ranks, kind="stable")
    differences = scores - scores[:, [best_index]]
    if is_relative:
        differences = -differences / np.maximum(-(scores + scores[:, [best_index]]) / 2, np.finfo(float).tiny)
    paired_differences = {i: differences[~np.isnan(differences[:, i]), i] for i in other_indices}
    tested_indices = [i for i in other_indices if len(paired_differences[i]) > 1]
    raw_p_values = np.array(
        [stats.wilcoxon(paired_differences[i]).pvalue if paired_differences[i].any() else 1 for i in tested_indices]
    )
    p_values = dict(zip(tested_indices, apply_holm_correction(raw_p_values), strict=True))
    rows: list[list[str | Statistic]] = []
    for i in (best_index, *other_indices):
        mean, *bounds = mean_interval(np.abs(complete_scores[:, i]))
        mean_difference, *difference_bounds = mean_interval(paired_differences.get(i, []))
        comparison_cells = [
            Statistic(mean_difference, difference_bounds),
            Statistic(p_values.get(i), format_spec=".2g"),
            create_count_statistic(len(paired_differences[i]) if i in paired_differences else None),
        ]
        rows.append(
            [
                format_display_text(methods[i]),
                Statistic(ranks[i], format_spec=".2f"),
                create_clipped_statistic(metric_key, mean, bounds, format_spec),
                *comparison_cells,
            ]
        )
    note = (
        f"A stream is a scenario with a seed{' and a fold' * any(run.fold for run in runs)}."
        " Ranks and means are over the streams that every method ran:"
        f" {len(complete_scores):,} of {len(scores):,}. Differences are from the first method, on the streams that"
        " both ran. p is from Wilcoxon's signed-rank test with Holm's correction; p < 0.05 requires at least six pairs."
    )
    header = ["method", "mean rank", name, "relative difference" if is_relative else "difference", "p", "pairs"]
    return ResultTable(f"Ranks by {name}", header, rows, note)


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return `p_values` adjusted for multiple comparisons by Holm's method.

    >>> apply_holm_correction(np.array([0.04, 0.01, 0.03])).round(3).tolist()
    [0.06, 0.03, 0.06]
    """
    order = np.argsort(p_values)
    corrected = np.empty(len(p_values))
    corrected[order] = np.minimum(np.maximum.accumulate(p_values[order] * np.arange(len(p_values), 0, -1)), 1)
    return corrected
