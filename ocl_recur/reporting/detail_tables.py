"""Detail tables of one run: transitions, decisions, held-out scores and differences between concepts."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from ocl_recur.events import Event
from ocl_recur.metrics.encoding import encode_column
from ocl_recur.metrics.routing_modes import BATCH_ROUTED_MODE, get_scores_by_routing_mode
from ocl_recur.reporting.formatting import ResultTable, Statistic, create_count_statistic, format_display_text
from ocl_recur.reporting.summary_tables import Metrics

MAX_MATRIX_CONCEPTS = 12  # rows or columns of a matrix
MAX_TABLE_ROWS = 200  # events, classes or held-out visits
MAX_HEADING_LENGTH, MAX_SETTING_LENGTH = 20, 400  # characters
ROUTING_MODE_DESCRIPTIONS = {
    "routed": "each row routed by its own inputs",
    "informed": "the state inferred from a few labelled rows",
    BATCH_ROUTED_MODE: "one state for each batch (too high: a batch contained one concept)",
    "live": "the live state",
    "hindsight": "the best state with hindsight (an upper bound)",
}


def build_transition_table(title: str, transitions: Iterable[tuple[Any, Any, int]]) -> ResultTable:
    """Tabulate `(source, target, count)` transitions as a matrix of the concepts with the most transitions."""
    counts = {(source, target): count for source, target, count in transitions}
    concept_counts: Counter[Any] = Counter()
    for (source, target), count in counts.items():
        concept_counts.update({source: count, target: count})
    top_concepts = {concept for concept, _ in concept_counts.most_common(MAX_MATRIX_CONCEPTS)}
    names = encode_column(top_concepts).categories
    rows: list[list[str | Statistic]] = [
        [
            format_display_text(source_name),
            *(create_count_statistic(counts.get((source_name, target_name))) for target_name in names),
        ]
        for source_name in names
    ]
    note = (
        f"The {len(top_concepts)} most frequent of {len(concept_counts):,} concepts."
        if len(concept_counts) > len(top_concepts)
        else ""
    )
    return ResultTable(
        title,
        ["from \\ to", *(format_display_text(name, MAX_HEADING_LENGTH) for name in names)],
        rows,
        note,
        is_heatmap=True,
    )


def build_differences_table(metrics: Metrics) -> ResultTable:
    """Tabulate the labels and features that differ most between each pair of concepts."""

    def format_distances(distances: list[list[Any]]) -> str:
        return ", ".join(f"{format_display_text(name)} ({distance:.2f})" for name, distance in distances) or "–"

    rows = [
        [
            *map(format_display_text, pair["concepts"]),
            "\n".join(
                f"{format_display_text(name)}: {before:.0%} → {after:.0%}" for name, before, after in pair["labels"]
            )
            or "–",
            format_distances(pair["inputs"]),
            format_distances(pair["rule"]),
        ]
        for pair in metrics["differences"]
    ]
    note = (
        "Labels: their proportions in the two concepts. Inputs: features whose distribution differs. Rule: features"
        " whose relation to the label differs, after adjusting for the label proportions. Values are total variation"
        " distances from 0 to 1, computed per feature on a sample of the rows. A dash means no significant difference."
    )
    subject = "believed concepts" if metrics["visits_from"] == "believed" else "concepts"
    return ResultTable(f"Why the {subject} differ", ["from", "to", "labels", "inputs", "rule"], rows, note)


def build_recognition_table(metrics: Metrics) -> ResultTable:
    """Tabulate the concept recognition and drift detection metrics that are defined for the run."""
    has_merges = "merge" in metrics["decisions"]
    statistics = {
        "C-F1 with hindsight (merged ids rewritten)": Statistic(
            metrics["context_f1_hindsight"] if has_merges else None
        ),
        "F1 of states": Statistic(metrics["state_f1"]),
        "states that match a concept": create_count_statistic(metrics["matched_states"]),
        "believed concepts": create_count_statistic(metrics["states"]),
    }
    statistics |= {
        f"decisions to {format_display_text(kind)}": create_count_statistic(count)
        for kind, count in metrics["decisions"].items()
    }
    if detection := metrics["detection"]:
        statistics |= {
            f"changes detected within {metrics['settings']['max_delay']:,} rows": create_count_statistic(
                detection["true_positives"]
            ),
            "changes missed": create_count_statistic(detection["misses"]),
            "other alarms": create_count_statistic(detection["false_positives"]),
            "F1 of detection": Statistic(detection["f1"]),
            "mean delay, rows": create_count_statistic(detection["delay"]),
        }
    rows: list[list[str | Statistic]] = [[title, cell] for title, cell in statistics.items() if cell.value is not None]
    return ResultTable("Recognition and detection", ["metric", "value"], rows)


def build_recall_table(metrics: Metrics) -> ResultTable:
    sorted_recalls = sorted(metrics.get("recall", {}).items(), key=lambda item: item[1])
    rows: list[list[str | Statistic]] = [
        [format_display_text(name), Statistic(value)] for name, value in sorted_recalls[:MAX_TABLE_ROWS]
    ]
    return ResultTable(
        "Recall by class", ["class", "recall"], rows, _format_truncation_note(len(sorted_recalls), "lowest")
    )


def build_latest_decisions_table(metrics: Metrics, max_rows: int) -> ResultTable:
    events = metrics["events"]
    note = f"The last {max_rows} of {len(events):,}." if len(events) > max_rows else ""
    return ResultTable(
        "Latest decisions", ["what the model knew"], [[_format_event(event)] for event in events[-max_rows:]], note
    )


def build_decisions_table(metrics: Metrics) -> ResultTable:
    events = metrics["events"]
    has_time = bool(events) and "time" in events[0]
    rows: list[list[str | Statistic]] = [
        [
            create_count_statistic(event["row"]),
            *[format_display_text(event.get("time"))] * has_time,
            format_display_text(event["kind"]),
            _format_event(event).partition(": ")[2],
            create_count_statistic(event["since"]),
            ", ".join(f"{format_display_text(key)} {_format_value(value)}" for key, value in event["evidence"].items()),
        ]
        for event in events[:MAX_TABLE_ROWS]
    ]
    header = ["row", *["time"] * has_time, "decision", "account", "change at", "evidence"]
    return ResultTable("Decisions", header, rows, _format_truncation_note(len(events), "first"))


def build_held_out_tables(metrics: Metrics) -> list[ResultTable]:
    """Return a summary table of all routing modes, followed by the accuracy matrices. Empty without held-out scores."""
    if not (held_out := metrics["held_out"]):
        return []
    scores_by_mode = get_scores_by_routing_mode(metrics)
    metric_keys = ["final", "anytime", "worst_case", "min_acc", "wc_acc"]
    metric_keys += ["forgetting", "backward_transfer", "forward_transfer"]
    scores_by_title = {
        title: scores_by_mode[mode_name]
        for mode_name, title in ROUTING_MODE_DESCRIPTIONS.items()
        if mode_name in scores_by_mode
    }
    summary: list[list[str | Statistic]] = [
        [title, *(Statistic(scores.get(key)) for key in metric_keys)] for title, scores in scores_by_title.items()
    ]
    tables = [ResultTable("Held-out rows", ["scored under", *(key.replace("_", " ") for key in metric_keys)], summary)]
    header = ["after visit", *map(format_display_text, held_out["concepts"][:MAX_MATRIX_CONCEPTS])]
    for mode in [mode for mode in ("routed", "informed") if mode in scores_by_mode]:
        matrix: list[list[str | Statistic]] = [
            [f"{i}: {format_display_text(concept)}", *map(Statistic, row[:MAX_MATRIX_CONCEPTS])]
            for i, (concept, row) in enumerate(
                zip(held_out["visited"][:MAX_TABLE_ROWS], scores_by_mode[mode]["R"], strict=False), 1
            )
        ]
        tables.append(
            ResultTable(
                f"Held-out accuracy, {mode}",
                header,
                matrix,
                f"Under {ROUTING_MODE_DESCRIPTIONS[mode]}.",
                is_heatmap=True,
            )
        )
    return tables


def build_settings_table(metrics: Metrics) -> ResultTable:
    rows = [
        [format_display_text(key), _format_value(value)]
        for key, value in {**metrics["run"], **metrics["settings"]}.items()
    ]
    return ResultTable("Settings", ["setting", "value"], rows)


def _format_event(event: Metrics) -> str:
    """Return the description of `event`. Results of release 0.1.0 have no `text`, so it is generated here."""
    text = event.get("text") or str(Event(**{key: value for key, value in event.items() if key != "time"}))
    return format_display_text(text, len(text))


def _format_value(value: Any) -> str:
    if isinstance(value, Mapping):
        value = ", ".join(f"{key}: {_format_value(item)}" for key, item in value.items() if item not in (None, [], {}))
    return f"{value:.4g}" if isinstance(value, float) else format_display_text(value, MAX_SETTING_LENGTH)


def _format_truncation_note(row_count: int, selection_name: str) -> str:
    return (
        f"The {selection_name} {MAX_TABLE_ROWS} of {row_count:,}; metrics.json lists all."
        if row_count > MAX_TABLE_ROWS
        else ""
    )
