"""Summary tables of runs, shared by the terminal output and the HTML report."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ocl_recur.metrics import mean_interval
from ocl_recur.reporting.formatting import (
    COUNT_FORMAT,
    FRACTION_FORMAT,
    GENERAL_FORMAT,
    LOSS_FORMAT,
    ResultTable,
    Statistic,
    create_count_statistic,
    format_display_text,
)

Metrics = Mapping[str, Any]

VISIT_SOURCE_NOTES = {
    "true": "",
    "believed": "There are no true concepts, so these are visits of the predicted ones.",
    "none": "There are no true or predicted concepts of the whole stream, so it is one visit.",
}
FOLDS_NOTE = "Folds share their test rows, so their variance reflects training only. Baselines receive all labels."
BOUND_SUFFIX = " (bound)"
BOUNDS_NOTE = "A bound sees the stream shuffled or is told the true concepts, and is not an online learner."
RECURRENCE_METRIC_TITLES = ["forgetting", "return drop", "recovery"]
PROBABILITY_METRIC_TITLES = {
    "log_loss": "log-loss",
    "base_rate_log_loss": "base rate's log-loss",
    "average_precision": "average precision",
    "roc_auc": "ROC-AUC",
    "brier_score": "Brier score",
    "calibration_error": "calibration error",
}
# Shown with an extra digit, because they are small when classes are rare.
LOSS_METRICS = ("log_loss", "base_rate_log_loss", "brier_score", "calibration_error")
UNBOUNDED_METRICS = ("recovery", "mae", "log_loss")


def get_primary_metric(metrics: Metrics) -> tuple[str, str, str]:
    """Return the key, display name and number format of a run's primary metric: MAE or accuracy."""
    return (
        ("mae", "MAE", GENERAL_FORMAT) if metrics["task"] == "regression" else ("accuracy", "accuracy", FRACTION_FORMAT)
    )


def format_method_name(metrics: Metrics) -> str:
    """Return the method name with its sweep parameters, which identifies the method in a comparison."""
    run = metrics["run"]
    # The delay is part of the scenario name instead.
    method_params = {key: value for key, value in (run.get("params") or {}).items() if key != "delay"}
    params = ", ".join(f"{key}={value}" for key, value in sorted(method_params.items()))
    return str(run.get("method", "model")) + f" ({params})" * bool(params) + BOUND_SUFFIX * is_bound(metrics)


def is_bound(metrics: Metrics) -> bool:
    """Return whether the run's method had information that an online learner lacks."""
    return bool(metrics["run"].get("bound"))


def format_scenario_name(metrics: Metrics) -> str:
    """Return the stream name with its label delay and folds, which identifies the scenario in a comparison."""
    config = metrics["run"].get("config") or {}
    name = str(metrics["run"].get("scenario", "stream"))
    delay = config.get("delay") or metrics["settings"]["delay"]
    name += f", delay {delay}" if delay else ""
    return name + (f", {config['folds']}-fold {config.get('fold_scheme', 'cross')}" if "folds" in config else "")


def get_concept_name(metrics: Metrics, concept: Any) -> Any:
    """Return the name of the true concept id `concept`, or `concept` itself if `concept_names` has none."""
    names = metrics["run"].get("concept_names") or []
    return names[concept] if isinstance(concept, int) and 0 <= concept < len(names) else concept


def replace_concept_ids_with_names(metrics: Metrics) -> Metrics:
    """Return `metrics` for display, with the ids of true concepts replaced by their names."""
    if metrics["visits_from"] != "true" or not metrics["run"].get("concept_names"):
        return metrics
    get_name = partial(get_concept_name, metrics)
    return {
        **metrics,
        "recurrences": [visit | {"concept": get_name(visit["concept"])} for visit in metrics["recurrences"]],
        "transitions": [
            transition | {"source": get_name(transition["source"]), "target": get_name(transition["target"])}
            for transition in metrics["transitions"]
        ],
        "differences": [pair | {"concepts": list(map(get_name, pair["concepts"]))} for pair in metrics["differences"]],
    }


def get_baseline_scores(metrics: Metrics) -> dict[str, float | None]:
    """Return the primary metric of each naive baseline, by display name."""
    if metrics["task"] == "regression":
        seasonal = {"seasonal naive": metrics["seasonal_naive_mae"]} if metrics.get("season") else {}
        return {"mean target": metrics["mean_target_mae"], "last value": metrics["no_change_mae"], **seasonal}
    return {"majority": metrics["majority_accuracy"], "no-change": metrics["no_change_accuracy"]}


def create_clipped_statistic(
    metric_key: str,
    value: float | None,
    confidence_interval: Sequence[Any] | None,
    format_spec: str,
    is_censored: bool = False,
) -> Statistic:
    """Create a `Statistic` whose confidence interval is clipped to the valid range of the metric `metric_key`."""
    statistic = Statistic(
        value,
        confidence_interval,
        COUNT_FORMAT if metric_key == "recovery" else format_spec,
        is_censored and metric_key == "recovery",
    )
    if statistic.confidence_interval is None or metric_key in ("forgetting", "return_drop", "kappa"):
        return statistic
    max_value = np.inf if metric_key in UNBOUNDED_METRICS else 1
    clipped_interval = np.clip(np.array(statistic.confidence_interval, float), 0, max_value).tolist()
    return replace(statistic, confidence_interval=clipped_interval)


def get_run_statistic(metrics: Metrics, metric_key: str) -> Statistic:
    """Return one metric of a run, with its within-run confidence interval."""
    if metric_key in ("mae", "rmse", "forgetting", "return_drop"):
        format_spec = get_primary_metric(metrics)[2]
    else:
        format_spec = LOSS_FORMAT if metric_key in LOSS_METRICS else FRACTION_FORMAT
    return create_clipped_statistic(
        metric_key,
        metrics.get(metric_key),
        metrics.get(f"{metric_key}_interval"),
        format_spec,
        metrics["censored_returns"] > 0,
    )


def get_visit_values(visits: Sequence[Metrics], metric_key: str) -> np.ndarray:
    """Return a metric of each visit, for averaging. A censored recovery counts as the full length of the visit."""
    return np.array(
        [visit["rows"] if metric_key == "recovery" and visit["censored"] else visit[metric_key] for visit in visits],
        float,
    )


def compute_mean_over_visits(visits: Sequence[Metrics], metric_key: str, format_spec: str) -> Statistic:
    mean, *bounds = mean_interval(get_visit_values(visits, metric_key))
    return create_clipped_statistic(metric_key, mean, bounds, format_spec, any(visit["censored"] for visit in visits))


def build_overall_table(metrics: Metrics) -> ResultTable:
    """Tabulate a run's overall metrics and baselines. With rare classes, the probability metrics come first."""
    primary_key, name, format_spec = get_primary_metric(metrics)
    rows: list[list[str | Statistic]] = [[name, get_run_statistic(metrics, primary_key)]]
    rows += [
        [f"{title} baseline", Statistic(value, format_spec=format_spec)]
        for title, value in get_baseline_scores(metrics).items()
    ]
    metric_titles = {
        "rmse": "RMSE",
        "kappa": "kappa",
        "kappa_temporal": "kappa-temporal",
        "balanced_accuracy": "balanced accuracy",
        "context_f1": "C-F1",
        "forgetting": "forgetting",
        "return_drop": "return drop",
        "recovery": "recovery, rows",
    }
    rows += [
        [title, get_run_statistic(metrics, metric_key)]
        for metric_key, title in metric_titles.items()
        if metrics.get(metric_key) is not None
    ]
    probability_rows: list[list[str | Statistic]] = [
        [title, get_run_statistic(metrics, metric_key)]
        for metric_key, title in PROBABILITY_METRIC_TITLES.items()
        if metrics.get(metric_key) is not None
    ]
    rows = probability_rows + rows if metrics.get("rare_classes") else rows + probability_rows
    scored_count = metrics["scored_rows"]
    unpredicted_count = metrics["unpredicted_rows"]
    note = f"{scored_count:,} of {metrics['rows']:,} rows scored, {unpredicted_count:,} without a prediction."
    if metrics["returns"]:
        note += f" Returns: {metrics['returns']:,}, of which {metrics['censored_returns']:,} never recovered."
    if metrics.get("average_precision") is not None:
        positive_class = format_display_text(metrics["positive_class"])
        positive_fraction = metrics["positive_share"]
        note += f" The positive class is {positive_class}, with {positive_fraction:.1%} of the rows."
    if metrics.get("season"):
        note += f" The season is {metrics['season']:,} rows."
    return ResultTable("Overall", ["metric", "value [95% interval]"], rows, note)


def build_recurrence_table(metrics: Metrics, max_rows: int) -> ResultTable:
    """Tabulate each visit or, with more than `max_rows` visits, the means for the `max_rows` largest concepts."""
    visits = metrics["recurrences"]
    source_note = VISIT_SOURCE_NOTES[metrics["visits_from"]]
    primary_key, name, format_spec = get_primary_metric(metrics)
    rows: list[list[str | Statistic]]
    if len(visits) <= max_rows:
        rows = [
            [
                format_display_text(visit["concept"]),
                *(create_count_statistic(visit[field]) for field in ("visit", "start", "rows")),
                *(
                    create_clipped_statistic(
                        metric_key, visit[metric_key], visit[f"{metric_key}_interval"], format_spec
                    )
                    for metric_key in (primary_key, "forgetting", "return_drop")
                ),
                Statistic(visit["rows"], None, COUNT_FORMAT, True)
                if visit["censored"]
                else create_count_statistic(visit["recovery"]),
            ]
            for visit in visits
        ]
        note = source_note + " ≥ marks a return that ended before it recovered." * bool(metrics["censored_returns"])
        return ResultTable(
            "Each recurrence",
            ["concept", "visit", "start", "rows", name, *RECURRENCE_METRIC_TITLES],
            rows,
            note.strip(),
        )

    visits_by_concept = group_visits_by_concept(visits)
    rows = [
        [
            format_display_text(concept),
            create_count_statistic(len(concept_visits)),
            create_count_statistic(sum(visit["rows"] for visit in concept_visits)),
            *(
                compute_mean_over_visits(concept_visits, score_key, format_spec)
                for score_key in (primary_key, "forgetting", "return_drop", "recovery")
            ),
        ]
        for concept, concept_visits in list(visits_by_concept.items())[:max_rows]
    ]
    scope = (
        f"the {max_rows} largest of {len(visits_by_concept):,} concepts"
        if len(visits_by_concept) > max_rows
        else "each concept"
    )
    note = f"{source_note} Means over the visits of {scope}. metrics.json lists all {len(visits):,} visits."
    return ResultTable(
        "Recurrences by concept", ["concept", "visits", "rows", name, *RECURRENCE_METRIC_TITLES], rows, note.strip()
    )


def group_visits_by_concept(visits: Sequence[Metrics]) -> dict[Any, list[Metrics]]:
    """Group `visits` by concept, in descending order of total row count."""
    visits_by_concept = group_by(visits, lambda visit: visit["concept"])
    return dict(sorted(visits_by_concept.items(), key=lambda item: -sum(visit["rows"] for visit in item[1])))


def compute_mean_over_runs(runs: Sequence[Metrics], metric_key: str) -> Statistic:
    """Return the mean of a metric over `runs` with its confidence interval, or a single run's own statistic."""
    first_statistic = get_run_statistic(runs[0], metric_key)
    if len(runs) == 1:
        return first_statistic
    mean, *bounds = mean_interval(np.array([run.get(metric_key) for run in runs], float))
    return create_clipped_statistic(
        metric_key, mean, bounds, first_statistic.format_spec, any(run["censored_returns"] for run in runs)
    )


def build_comparison_tables(title: str, runs_by_method: Mapping[str, Sequence[Metrics]]) -> list[ResultTable]:
    """Tabulate each method's means over its runs on one scenario. Probability metrics, if any, get a second table."""
    runs = [run for method_runs in runs_by_method.values() for run in method_runs]
    key, name, format_spec = get_primary_metric(runs[0])
    columns = dict(zip([key, "forgetting", "return_drop", "recovery"], [name, *RECURRENCE_METRIC_TITLES], strict=True))
    table = _build_method_table(title, runs_by_method, columns | {"context_f1": "C-F1"})
    visit_sources = {run["visits_from"] for run in runs}
    table.note = next((VISIT_SOURCE_NOTES[source] for source in ("believed", "none") if source in visit_sources), "")
    if "fold" in runs[0]["run"]:
        table.note = f"{table.note} {FOLDS_NOTE}".strip()
    if any(map(is_bound, runs)):
        table.note = f"{table.note} {BOUNDS_NOTE}".strip()
    if names := [name for name, (run, *_) in runs_by_method.items() if run["run"].get("auxiliary_model")]:
        table.note = (
            f"{table.note} A fine-tuned auxiliary model, which the papers lack, is mixed into the predictions of"
            f" {', '.join(map(format_display_text, names))}; the option scout = false removes it."
        ).strip()
    _append_baseline_rows(table, runs, get_baseline_scores, format_spec)
    if not (runs := [run for run in runs if run.get("log_loss") is not None]):
        return [table]
    columns = {
        key: name for key, name in PROBABILITY_METRIC_TITLES.items() if key != "base_rate_log_loss" and key in runs[0]
    }
    probability_table = _build_method_table(f"{title}: probabilities", runs_by_method, columns)
    _append_baseline_rows(probability_table, runs, lambda run: {"base rate": run["base_rate_log_loss"]}, LOSS_FORMAT)
    return [probability_table, table] if runs[0]["rare_classes"] else [table, probability_table]


def _build_method_table(
    title: str, runs_by_method: Mapping[str, Sequence[Metrics]], column_titles: Mapping[str, str]
) -> ResultTable:
    rows: list[list[str | Statistic]] = [
        [
            format_display_text(method),
            create_count_statistic(len(method_runs)),
            *(compute_mean_over_runs(method_runs, key) for key in column_titles),
        ]
        for method, method_runs in runs_by_method.items()
    ]
    return ResultTable(title, ["method", "runs", *column_titles.values()], rows)


def _append_baseline_rows(
    table: ResultTable, runs: Sequence[Metrics], get_baselines: Callable[[Metrics], Metrics], format_spec: str
) -> None:
    """Append a row for each baseline, with its mean score in the first metric column.

    Baselines depend only on the labels, so each distinct stream counts once.
    """
    baselines_by_stream = [get_baselines(run) for run in {run["labels_checksum"]: run for run in runs}.values()]
    for baseline in dict.fromkeys(name for baselines in baselines_by_stream for name in baselines):
        mean = mean_interval(np.array([baselines.get(baseline) for baselines in baselines_by_stream], float))[0]
        row: list[str | Statistic] = [f"{baseline} baseline", "", Statistic(mean, format_spec=format_spec)]
        table.rows = [*table.rows, row + [""] * (len(table.header) - len(row))]


def collect_warnings(runs_by_method: Mapping[str, Sequence[Metrics]]) -> list[str]:
    """Return the warnings of each method's run with the most warnings, prefixed by the methods unless all have them."""
    warnings_by_method = {
        method: max((run["warnings"] for run in runs), key=len) for method, runs in runs_by_method.items()
    }
    methods_by_warning = {
        text: [method for method in warnings_by_method if text in warnings_by_method[method]]
        for texts in warnings_by_method.values()
        for text in texts
    }
    return [
        text if len(methods) == len(warnings_by_method) else f"{', '.join(map(format_display_text, methods))}: {text}"
        for text, methods in methods_by_warning.items()
    ]


def group_by[T](items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
