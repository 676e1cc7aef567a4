import dataclasses
import io
import json
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from rich.console import Console

from ocl_recur.experiments.results import Run, flatten_metrics, read_results, score_run, trace_table, write_results
from ocl_recur.experiments.results.run_record import concatenate_traces, sample_rows
from ocl_recur.reporting.html_report import write_report
from ocl_recur.reporting.terminal import print_comparison, print_results
from ocl_recur.reporting.trace_columns import dictionary_encode_trace
from ocl_recur.storage.results_directory import read_metrics

FORMAT_1_DIRECTORY = Path(__file__).parent / "format-1"


def capture_output(print_function, results, width=200):
    console = Console(file=io.StringIO(), width=width)
    print_function(results, console)
    return console.file.getvalue()


def test_result_files_have_documented_format(tmp_path):
    predictions = np.array([1, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 1, 1, 1])
    trace = trace_table(
        np.ones(14, int), predictions, np.zeros(14, int), 1.0 - predictions, true_concept=list("AAAABBAAAABBAA")
    )
    metrics = write_results(Run(trace), tmp_path, report=False)
    stored = json.loads((tmp_path / "metrics.json").read_text(), parse_constant=pytest.fail)
    assert stored == metrics and stored["format"] == 1
    keys = ["concept", "visit", "start", "rows", "accuracy", "forgetting", "return_drop", "recovery"]
    assert [[visit[key] for key in keys] for visit in stored["recurrences"][:4]] == [
        ["A", 1, 0, 4, 0.75, None, None, None],
        ["B", 1, 4, 2, 0.5, None, None, None],
        ["A", 2, 6, 4, 0.5, 0.25, 0.25, None],
        ["B", 2, 10, 2, 1.0, -0.5, -0.5, 0],
    ]
    assert (stored["returns"], stored["censored_returns"], stored["recovery"]) == (3, 1, approx(4 / 3))
    assert list(pd.read_parquet(tmp_path / "trace.parquet"))[:4] == ["y", "y_pred", "concept", "error"]
    assert read_results(tmp_path)[1].equals(trace)
    assert {path.name for path in tmp_path.iterdir()} == {"metrics.json", "trace.parquet"}


@pytest.mark.parametrize(
    "names",
    [("a", "b"), (True, False), (-1, 1), (0.5, 2), ((0, 1), (1, 0)), (1, "one"), (date(2024, 1, 1), date(2024, 1, 2))],
)
def test_any_label_type_is_scored_across_chunks(names, tmp_path):
    a, b = names
    rows = [(a, None), (None, a), (a, a), (b, a), (b, b), (b, b), (a, a)]
    chunks = [
        trace_table(*zip(*rows[row_slice], strict=True))
        for row_slice in (slice(1), slice(1, 3), slice(3, 4), slice(4, None))
    ]
    metrics = write_results(Run(concatenate_traces(chunks)), tmp_path, report=False)
    assert score_run(Run(concatenate_traces([dictionary_encode_trace(chunk) for chunk in chunks]))) == metrics
    assert (metrics["accuracy"], metrics["scored_rows"], metrics["unpredicted_rows"]) == (approx(4 / 6), 6, 1)
    assert metrics["accuracy_where_predicted"] == 0.8


def test_visits_use_best_available_concept_column(create_run):
    run = create_run()
    mixed_concepts = np.random.default_rng(0).choice(["day", "night"], 1200)
    gradual_trace = run.trace.rename_columns({"true_concept": "visit"}).append_column("true_concept", [mixed_concepts])
    metrics = score_run(dataclasses.replace(run, trace=gradual_trace))
    assert metrics["visits"] == 6 and metrics["context_f1"] < 0.6

    run_without_true_concepts = dataclasses.replace(run, trace=run.trace.drop_columns("true_concept"))
    metrics = score_run(run_without_true_concepts)
    assert (metrics["visits_from"], metrics["recurrences"][1]["start"], metrics["context_f1"]) == (
        "believed",
        205,
        None,
    )
    assert "visits of the predicted ones" in capture_output(print_results, metrics)
    assert score_run(dataclasses.replace(run_without_true_concepts, has_concepts=False))["visits"] == 1
    assert score_run(dataclasses.replace(run, has_concepts=False))["context_f1"] is None


def test_events_have_trace_row_and_timestamp(create_run):
    run = create_run(time=np.datetime64("2024-01-01T00", "us") + np.arange(1200) * np.timedelta64(1, "h"))
    run.events = [dataclasses.replace(event, row=event.row + 5000, since=event.since + 5000) for event in run.events]
    metrics = score_run(dataclasses.replace(run, first_row=5000))
    assert [metrics["events"][0][key] for key in ("row", "since", "time")] == [204, 200, "2024-01-09T12:00:00"]
    assert (metrics["detection"]["f1"], metrics["detection"]["delay"]) == (1, 4)


def test_hindsight_f1_is_separate_metric(create_run):
    run = create_run()
    predicted_concepts = np.repeat([0, 1, 2, 1, 0, 1], 200)
    run.trace = run.trace.set_column(2, "concept", [predicted_concepts])
    run.events = [dataclasses.replace(run.events[2], kind="merge", source=2, target=0)]
    row = flatten_metrics(score_run(run))
    assert (row["context_f1"], row["context_f1_hindsight"], row["method"]) == (approx(0.9), 1, "model")


def test_baselines_use_label_delay():
    y = np.arange(1000) // 10 % 2
    immediate, delayed = (score_run(Run(trace_table(y, y), delay=delay)) for delay in (0, 9))
    by_row = score_run(Run(trace_table(y, y, delay=np.full(1000, 9))))
    assert (immediate["no_change_accuracy"], delayed["no_change_accuracy"], by_row["no_change_accuracy"]) == (
        0.901,
        0.01,
        0.01,
    )


def test_regression_scores_unpredicted_rows_with_running_mean():
    y = np.array([1.0, 3, 2, 102])
    metrics = score_run(Run(trace_table(y, [np.nan, 2, 2, np.nan]), regression=True))
    assert (metrics["mae"], metrics["rmse"]) == approx((101 / 3, (10001 / 3) ** 0.5))
    assert (metrics["accuracy"], metrics["no_change_mae"]) == (None, approx(103 / 3))
    vectors = trace_table(np.zeros((3, 2)), np.array([[np.nan, np.nan], [3, 4], [0, 1]]))
    assert score_run(Run(vectors, regression=True))["mae"] == 3


@pytest.mark.parametrize("regression", [False, True])
def test_rows_sorted_by_label_get_warning(regression):
    y = np.random.default_rng(0).integers(3, size=150)
    shuffled, ordered = (score_run(Run(trace_table(labels, labels), regression)) for labels in (y, np.sort(y)))
    assert not shuffled["warnings"]
    assert "sorted by label, so this score means nothing" in capture_output(print_results, ordered)


def test_sample_is_bounded_and_independent_of_chunking():
    X = pd.DataFrame({"x": np.arange(100_000)})
    sample = sample_rows(X, 0, len(X))
    assert sample.equals(
        pd.concat(sample_rows(X[start : start + 30_001], start, len(X)) for start in range(0, len(X), 30_001))
    )
    assert 5900 < len(sample) < 6100 and (sample.index == sample.x).all() and np.bincount(sample.x % 50).min() > 100


def test_terminal_escapes_names_and_shows_baselines(create_run):
    metrics = score_run(create_run("[/bold]", names=(0, 1), concept_names=["[red]day", "\x1b[2Jnight"]))
    text = capture_output(print_results, metrics, width=80)
    assert all(word in text for word in ("[red]day", "[2Jnight", "return drop", "recovery", "majority", "no-change"))
    assert "\x1b" not in text and "…" not in text
    assert "[/bold]" in capture_output(print_comparison, [metrics])


def test_thousands_of_visits_fit_on_one_screen():
    row_indices = np.arange(20_000)
    text = capture_output(
        print_results, score_run(Run(trace_table(row_indices % 2, row_indices % 3, true_concept=row_indices // 5 % 3)))
    )
    assert len(text.splitlines()) < 30 and "all 4,000 visits" in text


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [('{"format": 1', "not valid JSON"), ("[]", "not written by"), ('{"format": 2, "recurrences": []}', "upgrade")],
)
def test_invalid_and_newer_results_raise(text, expected_message, tmp_path):
    (tmp_path / "metrics.json").write_text(text)
    with pytest.raises(ValueError, match=expected_message):
        read_metrics(tmp_path)


def test_format_1_results_load(tmp_path):
    metrics, trace = read_results(FORMAT_1_DIRECTORY)
    assert (metrics["format"], len(trace), flatten_metrics(metrics)["visits"]) == (1, 360, 6)
    assert "night" in capture_output(print_results, metrics)
    assert "model on shifts" in write_report([FORMAT_1_DIRECTORY], tmp_path).read_text()


def test_predicted_visits_get_short_summary():
    row_indices = np.arange(4000)
    text = capture_output(
        print_results, score_run(Run(trace_table(row_indices % 2, row_indices % 3, row_indices // 100 % 12)))
    )
    assert len(text.splitlines()) < 28 and "the 5 largest of 12 concepts" in text


def test_new_classes_may_appear_in_any_chunk():
    def create_chunk(y, y_pred, **probabilities):
        return trace_table(y, y_pred, probabilities=pd.DataFrame(probabilities, dtype=np.float32))

    chunks = [
        create_chunk(["b"], [None]),
        create_chunk(["a"], ["b"], b=[1]),
        create_chunk(["a"], ["a"], a=[0.75], b=[0.25]),
    ]
    trace = concatenate_traces(chunks)
    assert trace["probability_a"].to_pylist() == [None, None, 0.75]
    assert score_run(Run(trace))["log_loss"] == approx(np.log([2, 3, 4 / 3]).mean())
    assert "log_loss" not in score_run(Run(concatenate_traces([*chunks, trace_table(["c"], ["a"])])))


def test_rare_class_puts_probabilities_first_and_warns_on_low_recall(tmp_path):
    rng = np.random.default_rng(0)
    true_probabilities = rng.beta(1, 30, 3000)
    y = np.where(rng.random(3000) < true_probabilities, "<b>fraud", "fine")
    probabilities = {"<b>fraud": true_probabilities, "fine": 1 - true_probabilities}
    metrics = write_results(Run(trace_table(y, ["fine"] * 3000, probabilities=probabilities)), tmp_path)
    assert metrics["log_loss"] < metrics["base_rate_log_loss"] and metrics["positive_class"] == "<b>fraud"
    warning = f"found none of the {np.sum(y != 'fine')} rows of the rare class"
    for text in (
        capture_output(print_results, metrics),
        (page := (tmp_path / "report.html").read_text(encoding="utf-8")),
    ):
        assert warning in text and text.index("average precision") < text.index("majority baseline")
    assert page.index("<h3>Probabilities") < page.index("<h3>Over time") and "<b>" not in page
    assert "base rate" in capture_output(print_comparison, [metrics, read_metrics(FORMAT_1_DIRECTORY)])
    assert not score_run(Run(trace_table(y, y)))["warnings"]
    assert warning in score_run(Run(trace_table(y, ["fine"] * 3000)))["warnings"][0], "without probabilities too"


def test_series_is_compared_with_last_value_and_seasonal_baselines(tmp_path):
    y = np.tile([3.0, 1, 4, 1, 5, 9, 2], 100) + np.arange(700) / 100
    metrics = write_results(Run(trace_table(y, y), regression=True, delay=7), tmp_path)
    assert metrics["season"] == 7
    assert metrics["seasonal_naive_mae"] == approx((686 * 0.14 + abs(y[8:14] - y[:6]).sum()) / 692)
    for text in (capture_output(print_results, metrics), (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert all(expected_text in text for expected_text in ("last value", "seasonal naive", "season is 7 rows"))


@pytest.mark.parametrize("delay", [0, 3])
@pytest.mark.parametrize("unit", ["datetime64[us]", float])
def test_missing_days_do_not_shift_season(unit, delay):
    days = np.flatnonzero(np.random.default_rng(0).random(700) > 0.1)
    y = np.array([3.0, 1, 4, 1, 5, 9, 2])[days % 7]
    time = (days * 86_400 * 10**6).astype(unit)
    metrics = score_run(Run(trace_table(y, y, time=time), regression=True, delay=delay))
    assert metrics["season"] == 7
    assert metrics["seasonal_naive_mae"] < 0.1, "only the first of each weekday can be wrong"


def test_ensemble_events_for_one_change_count_as_one_alarm(create_run):
    run = create_run()
    delayed = [dataclasses.replace(event, row=event.row + 16) for event in run.events]
    unrelated_event = dataclasses.replace(run.events[-1], row=1150, since=1100)
    events = sorted([*run.events, *delayed, unrelated_event], key=lambda event: event.row)
    for of_members, false_positives in ((True, 1), (False, 6)):
        run.events = [dataclasses.replace(event, of_members=of_members) for event in events]
        assert [score_run(run)["detection"][key] for key in ("true_positives", "false_positives")] == [
            5,
            false_positives,
        ]
