"""Computation of all metrics of a run: the contents of `metrics.json`."""

import zlib
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ocl_recur import metrics
from ocl_recur.experiments.results import entity_scores
from ocl_recur.experiments.results.json_values import to_json_list, to_json_value
from ocl_recur.experiments.results.result_warnings import generate_data_warnings, generate_rare_class_warnings
from ocl_recur.experiments.results.run_record import Run
from ocl_recur.metrics import recurrence
from ocl_recur.metrics.concept_differences import QUANTILE_BIN_COUNT, bin_by_quantiles, compare_concepts
from ocl_recur.metrics.detection import MAX_DELAY
from ocl_recur.metrics.encoding import EncodedColumn, encode_column, encode_label_pair
from ocl_recur.metrics.intervals import Estimate
from ocl_recur.metrics.naive import compute_majority_fraction, compute_sortedness
from ocl_recur.metrics.overall import compute_nanmean, compute_skill_score
from ocl_recur.metrics.probabilities import find_rare_classes
from ocl_recur.metrics.routing_modes import get_scores_by_routing_mode
from ocl_recur.metrics.seasonality import concatenate_series, insert_missing_time_steps
from ocl_recur.reporting.trace_columns import (
    compute_row_scores,
    factorize_column,
    get_label_delays,
    get_probability_columns,
    to_float_array,
)
from ocl_recur.storage.results_directory import RESULTS_FORMAT_VERSION

MAX_CURVE_POINTS = 200  # points stored of the precision-recall curve: the resolution of its figure
MIN_MONOTONIC_TARGETS = 20  # fewer targets may be monotonic by chance
CHANGE_EVENT_KINDS = ("evolve", "devolve")
"""The kinds of events that count as drift alarms."""
EVENT_KEYS = ("kind", "row", "source", "target", "since", "evidence", "features", "classes")
HEADLINE_SCORE_KEYS = {
    "final_accuracy": "final",
    "held_out_forgetting": "forgetting",
    "anytime_accuracy": "anytime",
    "min_acc": "min_acc",
    "wc_acc": "wc_acc",
}
"""The top-level keys of `metrics.json` that repeat a held-out score, and the key of each score."""


def score_run(run: Run, max_delay: int = MAX_DELAY) -> dict[str, Any]:
    """Compute all metrics of a run, as strict JSON values. docs/metrics.md lists the keys.

    Parameters
    ----------
    run
        The record of one pass over a stream.
    max_delay
        The maximum number of rows after a change at which an alarm counts as detecting it.
    """
    pa.default_memory_pool().release_unused()  # NumPy cannot reuse the memory that Arrow kept after reading
    trace = run.trace
    if not len(trace):
        raise ValueError("there are no rows to score")
    true_concepts, visit_concepts, predicted_concepts = (
        factorize_column(trace[name]) if name in trace.column_names and trace[name].null_count < len(trace) else None
        for name in ("true_concept", "visit", "concept")
    )
    predicted_concepts = predicted_concepts if run.has_concepts else None
    true_concepts = true_concepts or visit_concepts
    visit_source = "true" if true_concepts else "believed" if predicted_concepts else "none"
    concepts = (
        visit_concepts or true_concepts or predicted_concepts or EncodedColumn(np.zeros(len(trace), np.int32), [0])
    )
    entities = factorize_column(trace["entity"]) if "entity" in trace.column_names else None
    visits = concepts
    if entities is not None and entity_scores.has_entity_concepts(concepts, entities):
        visits, visit_source = EncodedColumn(np.zeros(len(trace), np.int32), [0]), "none"
    row_scores = compute_row_scores(trace, run.regression, run.delay)
    visit_statistics = metrics.recurrences(visits, row_scores, regression=run.regression)
    score_task = _score_regression if run.regression else _score_classification
    overall, by_visit, labels, sortedness = score_task(run, row_scores, visit_statistics)
    recovery_margin = recurrence.RECOVERY_ERROR_MARGIN if run.regression else recurrence.RECOVERY_ACCURACY_MARGIN
    categorical_columns = {"labels": labels, "concepts": true_concepts, "predicted concepts": predicted_concepts}
    summary = {
        "format": RESULTS_FORMAT_VERSION,
        "run": run.info,
        "task": "regression" if run.regression else "classification",
        "rows": len(trace),
        "labels_checksum": f"{zlib.crc32(labels.codes.astype('<i4').data):08x}",
        "scored_rows": np.count_nonzero(~np.isnan(row_scores)),
        **overall,
        "mean_error": compute_nanmean(to_float_array(trace["error"])) if "error" in trace.column_names else None,
        "visits_from": visit_source,
        **_summarize_recurrences(visit_statistics),
        **_score_concept_recognition(run, true_concepts, predicted_concepts),
        "detection": _score_drift_detection(run, visit_statistics.start[1:], predicted_concepts, max_delay)
        if visit_source == "true"
        else None,
        "decisions": Counter(event.kind for event in run.events),
        **_summarize_retention(run),
        "held_out": run.held_out,
        **({"forecasts": run.forecasts} if run.forecasts else {}),
        **({} if entities is None else {"entities": entity_scores.summarize_entities(run, entities, row_scores)}),
        "settings": {
            "delay": "per row" if "delay" in trace.column_names else run.delay,
            "edge": recurrence.ENTRY_EXIT_ROWS,
            "recovery_window": recurrence.RECOVERY_WINDOW,
            "recovery_margin": recovery_margin,
            "max_delay": max_delay,
        },
        "warnings": [
            *generate_data_warnings(row_scores, sortedness, categorical_columns),
            *generate_rare_class_warnings(overall),
        ],
        "transitions": [
            {"source": source, "target": target, "count": count}
            for source, target, count in metrics.transitions(visits)
        ],
        "differences": _compute_concept_differences(run, true_concepts or concepts, labels),
        "events": _serialize_events(run),
    }
    return to_json_value(summary) | {"recurrences": _serialize_visits(trace, visit_statistics, by_visit)}


TaskScores = tuple[dict[str, Any], dict[str, list[Any]], EncodedColumn, float]
"""The task-specific results: overall metrics, per-visit metrics, discretized labels and label sortedness."""


def _score_classification(run: Run, correctness: np.ndarray, visit_statistics: recurrence.Recurrences) -> TaskScores:
    """Compute the classification metrics and baselines. `correctness` is 1, 0 or NaN for each row."""
    y, y_pred = encode_label_pair(factorize_column(run.trace["y"]), factorize_column(run.trace["y_pred"]))
    delay = get_label_delays(run.trace, run.delay)
    has_prediction = y_pred.valid_mask
    overall_agreement = metrics.agreement(y, y_pred)
    visit_agreement = metrics.agreement(y, y_pred, visit_statistics.start)
    agreement_where_predicted = (
        overall_agreement if has_prediction.all() else metrics.agreement(y[has_prediction], y_pred[has_prediction])
    )
    accuracy = overall_agreement.accuracy[0]
    previous_labels = metrics.no_change(y, delay)
    majority_fraction = compute_majority_fraction(y)
    no_change_accuracy = metrics.accuracy(y, previous_labels)
    if "entity" in run.trace.column_names:
        entities = factorize_column(run.trace["entity"])
        no_change_accuracy = entity_scores.compute_entity_no_change_accuracy(y, delay, entities)
    overall = {
        "unpredicted_rows": np.count_nonzero(y.valid_mask & ~has_prediction),
        "accuracy": accuracy,
        "accuracy_interval": metrics.series_interval(correctness)[1:],
        "kappa": overall_agreement.kappa[0],
        "balanced_accuracy": overall_agreement.balanced_accuracy[0],
        "recall": overall_agreement.recall[0],
        "accuracy_where_predicted": agreement_where_predicted.accuracy[0],
        "kappa_where_predicted": agreement_where_predicted.kappa[0],
        "majority_accuracy": metrics.accuracy(y, metrics.majority(y, delay)),
        "final_majority_accuracy": majority_fraction,
        "no_change_accuracy": no_change_accuracy,
        "kappa_m": compute_skill_score(accuracy, majority_fraction),
        "kappa_temporal": compute_skill_score(accuracy, no_change_accuracy),
        "rare_classes": find_rare_classes(y),
        **_score_probabilities(run.trace, y, delay),
    }
    json_keys = {name: str(to_json_value(name)) for name in y.categories}
    by_visit: dict[str, Any] = _serialize_estimate("accuracy", visit_statistics.score) | {
        "kappa": to_json_list(visit_agreement.kappa),
        "balanced_accuracy": to_json_list(visit_agreement.balanced_accuracy),
        "recall": [{json_keys[name]: value for name, value in recall.items()} for recall in visit_agreement.recall],
    }
    return overall, by_visit, y, compute_sortedness(y)


def _score_probabilities(trace: pa.Table, y: EncodedColumn, delay: np.ndarray | int) -> dict[str, Any]:
    """Compute log-loss, Brier score, calibration and, for two classes, ranking metrics. Empty without probabilities."""
    if not (columns := get_probability_columns(trace, y.categories)):
        return {}
    result = metrics.probability_scores(y, columns, delay)
    scores = {
        "log_loss": result.log_loss,
        "base_rate_log_loss": result.base_rate_log_loss,
        "brier_score": result.brier_score,
        "calibration_error": result.calibration.error,
        "calibration": result.calibration._asdict(),
    }
    if (curve := result.precision_recall) is None:
        return scores
    point_indices = np.unique(
        np.linspace(0, len(curve.recall) - 1, min(len(curve.recall), MAX_CURVE_POINTS)).round().astype(int)
    )
    return scores | {
        "positive_class": str(to_json_value(result.positive)),
        "positive_share": result.positive_share,
        "roc_auc": result.roc_auc,
        "average_precision": curve.average,
        "precision_recall": {name: values[point_indices] for name, values in curve._asdict().items()},
    }


def _score_seasonal_baseline(trace: pa.Table, y: np.ndarray, delay: np.ndarray | int) -> dict[str, Any]:
    """Return the season length and MAE of the seasonal naive forecast.

    The season is measured in rows and, if there is a time column, in time steps. The variant with the lower MAE is
    used.
    """
    series_variants, candidates = [(y, delay)], []
    time_type = trace["time"].type if "time" in trace.column_names and not trace["time"].null_count else pa.null()
    is_numeric = pa.types.is_timestamp(time_type) or pa.types.is_integer(time_type) or pa.types.is_floating(time_type)
    if is_numeric and "entity" not in trace.column_names:
        times = trace["time"].to_numpy()
        series_variants += filter(None, [insert_missing_time_steps(y, delay, (times - times[0]).astype(float))])
    for series, series_delay in series_variants:
        if season := metrics.season_of(series):
            candidates.append((metrics.mae(series, metrics.seasonal_naive(series, season, series_delay)), season))
    mae, season = min(candidates, default=(None, None))
    return {"season": season, "seasonal_naive_mae": mae}


def _score_regression(run: Run, errors: np.ndarray, visit_statistics: recurrence.Recurrences) -> TaskScores:
    """Compute the regression metrics and baselines. `errors` is the absolute error of each row."""
    y = to_float_array(run.trace["y"])
    delay = get_label_delays(run.trace, run.delay)
    unpredicted = np.isnan(metrics.distances(y, to_float_array(run.trace["y_pred"], like=y)))
    first_target = y if y.ndim == 1 else y[:, 0]
    series, series_delay = y, delay
    if "entity" in run.trace.column_names:
        series, series_delay = concatenate_series(y, delay, factorize_column(run.trace["entity"]).codes)
    overall = {
        "unpredicted_rows": np.count_nonzero(unpredicted & np.isfinite(first_target)),
        "accuracy": None,
        "kappa": None,
        "mae": compute_nanmean(errors),
        "mae_interval": metrics.series_interval(errors)[1:],
        "rmse": compute_nanmean(errors**2) ** 0.5,
        "mean_target_mae": metrics.mae(y, metrics.mean_target(y, delay)),
        "no_change_mae": metrics.mae(series, metrics.last_target(series, series_delay)),
        **_score_seasonal_baseline(run.trace, series, series_delay),
    }
    visit_ends = visit_statistics.start + visit_statistics.rows
    rmse = recurrence.compute_segment_means(errors**2, visit_statistics.start, visit_ends) ** 0.5
    by_visit: dict[str, Any] = (
        {"accuracy": [None] * len(rmse)}
        | _serialize_estimate("mae", visit_statistics.score)
        | {"rmse": to_json_list(rmse)}
    )
    differences = np.diff(first_target[np.isfinite(first_target)])
    is_monotonic = len(differences) >= MIN_MONOTONIC_TARGETS and (differences > 0).any() != (differences < 0).any()
    return overall, by_visit, bin_by_quantiles(first_target), float(is_monotonic)


def _serialize_estimate(name: str, estimate: Estimate) -> dict[str, list[Any]]:
    """Return the values of `estimate` under `name`, and their confidence intervals under `{name}_interval`."""
    bounds = zip(to_json_list(estimate.low), to_json_list(estimate.high), strict=True)
    return {
        name: to_json_list(estimate.value),
        f"{name}_interval": [None if low is None else [low, high] for low, high in bounds],
    }


def _serialize_visits(
    trace: pa.Table, visit_statistics: recurrence.Recurrences, scores: dict[str, list[Any]]
) -> list[dict[str, Any]]:
    """Return a JSON object for each visit, with its position, its recurrence metrics and its entry of `scores`."""
    recovery = to_json_list(visit_statistics.recovery)
    columns = {
        "concept": EncodedColumn(
            visit_statistics.concept.codes, to_json_value(visit_statistics.concept.categories)
        ).tolist(),
        "visit": visit_statistics.visit.tolist(),
        "start": visit_statistics.start.tolist(),
        "rows": visit_statistics.rows.tolist(),
        **(
            {"time": to_json_value(trace["time"].take(visit_statistics.start).to_pylist())}
            if "time" in trace.column_names
            else {}
        ),
        **scores,
        "entry": to_json_list(visit_statistics.entry.value),
        "exit": to_json_list(visit_statistics.exit.value),
        **_serialize_estimate("forgetting", visit_statistics.forgetting),
        **_serialize_estimate("return_drop", visit_statistics.return_drop),
        "recovery": [None if rows is None else int(rows) for rows in recovery],
        "censored": visit_statistics.censored.tolist(),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _summarize_recurrences(visit_statistics: recurrence.Recurrences) -> dict[str, Any]:
    """Return the concept and visit counts, and the mean and interval of forgetting, return drop and recovery."""
    scores: dict[str, Any] = {
        "concepts": np.count_nonzero(visit_statistics.visit == 1),
        "visits": len(visit_statistics.visit),
    }
    recovery = visit_statistics.least_recovery
    for name, values in {
        "forgetting": visit_statistics.forgetting.value,
        "return_drop": visit_statistics.return_drop.value,
        "recovery": recovery,
    }.items():
        scores[name], *bounds = metrics.mean_interval(values)
        scores[f"{name}_interval"] = bounds
    return scores | {
        "returns": np.count_nonzero(~np.isnan(recovery)),
        "censored_returns": visit_statistics.censored.sum(),
    }


def _summarize_retention(run: Run) -> dict[str, Any]:
    """Return the `HEADLINE_SCORE_KEYS` of the `routed` mode, or an empty dict without held-out scores."""
    routed = get_scores_by_routing_mode({"held_out": run.held_out}).get("routed")
    return {} if routed is None else {name: routed.get(key) for name, key in HEADLINE_SCORE_KEYS.items()}


def _score_concept_recognition(
    run: Run, true_concepts: EncodedColumn | None, predicted_concepts: EncodedColumn | None
) -> dict[str, Any]:
    """Compute how well the predicted concepts match the true ones. The scores are None if either is missing."""
    state_count = None if predicted_concepts is None else len(predicted_concepts.categories)
    if true_concepts is None or predicted_concepts is None:
        return dict.fromkeys(["context_f1", "state_f1", "matched_states", "context_f1_hindsight"]) | {
            "states": state_count
        }
    recognition = metrics.recognition(true_concepts, predicted_concepts)
    has_merges = any(event.kind == "merge" for event in run.events)
    hindsight_f1 = (
        metrics.context_f1(true_concepts, metrics.with_hindsight(predicted_concepts, run.events))
        if has_merges
        else recognition.context_f1
    )
    return {
        "context_f1": recognition.context_f1,
        "state_f1": recognition.state_f1,
        "matched_states": recognition.matched_states,
        "context_f1_hindsight": hindsight_f1,
        "states": state_count,
    }


def _score_drift_detection(
    run: Run, change_rows: np.ndarray, predicted_concepts: EncodedColumn | None, max_delay: int
) -> dict[str, Any] | None:
    """Score the drift alarms against `change_rows`, or return None if the run has no source of alarms.

    The source is the `alarm` column, otherwise the run's events, otherwise the changes of the predicted concept.
    """
    alarms: Any = [row - run.first_row for row in _find_alarm_rows(run)]
    if "alarm" in run.trace.column_names:
        alarm_source = "alarm"
        alarms = np.flatnonzero(run.trace["alarm"].fill_null(False).to_numpy())
    elif alarms:
        alarm_source = "events"
    elif predicted_concepts is not None:
        alarm_source = "believed"
        alarms = metrics.visits(predicted_concepts).start[1:]
    else:
        return None
    return {"alarms_from": alarm_source} | asdict(metrics.detection(change_rows, alarms, max_delay))


def _find_alarm_rows(run: Run) -> list[int]:
    """Return the rows of the events that count as drift alarms.

    The members of an ensemble report the same change separately, so a member's event counts only if its estimated
    change point is after the previous alarm.
    """
    rows: list[int] = []
    for event in run.events:
        is_duplicate = event.of_members and rows and event.since is not None and event.since <= rows[-1]
        if event.kind in CHANGE_EVENT_KINDS and not is_duplicate:
            rows.append(event.row)
    return rows


def _compute_concept_differences(run: Run, concepts: EncodedColumn, labels: EncodedColumn) -> list[dict[str, Any]]:
    """Discretize the sampled features, and return how the labels and features differ between pairs of concepts."""
    features, rows = {}, np.zeros(0, int)
    if run.sample is not None and len(concepts.categories) > 1:
        rows = run.sample.index.to_numpy(int)
        for name, column in run.sample.items():
            if column.dtype.kind in "iuf":
                numbers = column.to_numpy(float, na_value=np.nan)
                is_low_cardinality = len(np.unique(numbers)) <= QUANTILE_BIN_COUNT
                features[str(name)] = encode_column(numbers) if is_low_cardinality else bin_by_quantiles(numbers)
            elif not pd.api.types.infer_dtype(column).startswith(("datetime", "timedelta")):  # these differ trivially
                features[str(name)] = encode_column(column.astype(str).to_numpy(object))
    return [asdict(difference) for difference in compare_concepts(concepts, labels, features, rows)]


def _serialize_events(run: Run) -> list[dict[str, Any]]:
    """Return the events as dicts, with row indices relative to the start of the trace."""
    events = []
    for event in run.events:
        change_row = None if event.since is None else event.since - run.first_row
        shifted_event = replace(event, row=event.row - run.first_row, since=change_row)
        events.append({name: getattr(shifted_event, name) for name in EVENT_KEYS} | {"text": str(shifted_event)})
        events[-1] |= {} if event.entity is None else {"entity": event.entity}
    if events and "time" in run.trace.column_names:
        rows = np.clip([event["row"] for event in events], 0, len(run.trace) - 1)
        for fields, time in zip(events, run.trace["time"].take(rows).to_pylist(), strict=True):
            fields["time"] = time
    return events
