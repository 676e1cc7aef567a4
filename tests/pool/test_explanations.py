"""The explanation of an event: its sentence, features, classes and dates."""

import pickle
import re
import runpy
from collections import Counter
from datetime import datetime
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from river import naive_bayes

from ocl_recur import PoolClassifier, PoolRegressor, load
from ocl_recur.events import Event
from ocl_recur.streams import load_scenario

CASES = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "explanations.py"))["CASES"]
FAST_CASES = [
    "2 of 9 move (agrawal)",
    "1 of 10 moves by 1 sd, and the rule",
    "3 of 100 move",
    "a category takes over",
    "regression, 2 of 10 move",
    "2 of 5 classes swap",
    "2 of 16 move, 2 of 5 swap",
    "2 move, labels 1,000 rows late",
    "2 swap, labels 200 rows late",
]


def generate_weather_stream(visits=3, rows=600, seed=0):
    """Generate a row every four hours. Every other visit has lower pressure, higher wind and another labelling rule."""
    rng, is_stormy = np.random.default_rng(seed), np.arange(visits * rows) // rows % 2
    X = pd.DataFrame(rng.normal(size=(len(is_stormy), 4)), columns=["pressure", "wind", "heat", "cloud"])
    y = np.where(np.where(is_stormy, X.heat, X.cloud) > 0, "rain", "dry")
    X = X.assign(pressure=X.pressure - 4 * is_stormy, wind=X.wind + 2 * is_stormy)
    return X.assign(time=pd.date_range("2023-01-01", periods=len(X), freq="4h")), y, is_stormy


def collect_switch_events(model, X, y, **kwargs):
    return [event for event in model.prequential(X, y, **kwargs).events if event.kind in ("evolve", "devolve")]


def test_shifted_features_and_swapped_classes_are_named_in_90_percent_of_events():
    counts = {title: sum(map(CASES[title].count_explanations, (20, 21)), Counter()) for title in FAST_CASES}
    total = sum(counts.values(), Counter())
    assert total["events"] > 80 and total["named"] >= 0.9 * total["events"]
    assert total["wrong_feature"] + total["wrong_class"] <= 0.05 * total["events"]
    assert all(case_counts["first_named"] >= 0.7 * case_counts["first"] > 0 for case_counts in counts.values())


def test_label_only_drift_names_no_feature():
    total = sum(map(CASES["only the rule changes"].count_explanations, range(4)), Counter())
    assert total["events"] >= 16 and total["wrong_feature"] + total["wrong_class"] <= 2


def test_slow_sensors_seldom_name_unchanged_class():
    total = sum(map(CASES["2 of 6 slow sensors move by 5 sd"].count_explanations, range(12)), Counter())
    assert total["events"] >= 12 and total["wrong_class"] <= 0.1 * total["events"] < total["named"]


@pytest.mark.parametrize("title", ["2 of 10 move", "2 of 3 swap, slow sensors", "2 move, a tenth labelled"])
def test_quoted_evidence_supports_decision(title):
    streams = [CASES[title].generate_stream(seed)[:2] for seed in range(2)]
    events = [event for X, y in streams for event in collect_switch_events(PoolClassifier(), X, y)]
    assert len(events) >= 6
    for event in events:
        if match := re.search(r"oncept (\d+) was right on (\d+) of .* against (\d+) for concept (\d+)", event.reason):
            target, target_count, source_count, source = map(int, match.groups())
            assert (target, source) == (event.target, event.source) and target_count > source_count
        if event.evidence.get("by_inputs", 0) > event.evidence.get("advantage", 0) / 2:
            assert f"fit concept {event.target} better" in event.reason


def test_recurrence_event_is_formatted_as_sentence():
    X, y, _ = generate_weather_stream()
    evolve_event, devolve_event = collect_switch_events(PoolClassifier(), X, y)
    assert sorted(evolve_event.features) == sorted(devolve_event.features) == ["pressure", "wind"]
    assert "pressure is lower" in str(evolve_event) and "wind is higher" in str(evolve_event)
    assert devolve_event.date == X.time[devolve_event.row] and devolve_event.last_date == X.time[evolve_event.since - 1]
    assert re.fullmatch(
        r"Row 1,2\d\d \(2\d July 2023.*\): back to concept 0, last seen in April\. Now pressure is higher and wind is"
        r" lower; the inputs of the last \d+ rows fit concept 0 better than concept 1;"
        r" concept 0 was right on \d+ of the last \d+ rows, against \d+ for concept 1\.",
        str(devolve_event),
    )
    assert repr(devolve_event).endswith(f"since={devolve_event.since}, evidence={devolve_event.evidence})")


def test_reported_scores_match_stored_concepts_on_latest_rows():
    X, y, _ = generate_weather_stream()
    devolve_event = collect_switch_events(PoolClassifier(), X, y)[-1]
    correct_count, row_count = map(
        int, re.search(r"right on (\d+) of the last (\d+) rows", devolve_event.reason).groups()
    )
    model, latest = PoolClassifier(), slice(devolve_event.row + 1 - row_count, devolve_event.row + 1)
    model.learn_many(X[:1000], y[:1000])
    assert correct_count == np.sum(model.predict_many(X[latest], concept=0) == y[latest])


@pytest.mark.parametrize("delay", [0, 300])
def test_explanations_do_not_depend_on_later_rows_or_batching(delay, tmp_path):
    X, y, _ = generate_weather_stream()
    expected_events, model = collect_switch_events(PoolClassifier(), X, y, delay=delay), PoolClassifier()
    for start in range(0, 1300, 50):
        model.prequential(X[start : start + 50], y[start : start + 50], delay)
        if start in (550, 1150):
            model.save(tmp_path / "model")
            model = load(tmp_path / "model")
    assert model.events == expected_events and all(event.features for event in expected_events)


@pytest.mark.parametrize("kwargs", [{}, {"forgetting": "rehearse"}, {"learner": naive_bayes.GaussianNB()}], ids=str)
def test_explaining_changes_no_prediction(kwargs, monkeypatch):
    X, y, _ = generate_weather_stream(visits=4, rows=300)
    explained = PoolClassifier(**kwargs).prequential(X, y, delay=5)
    monkeypatch.setattr("ocl_recur.pool.switching.EventExplainer", Mock())
    unexplained = PoolClassifier(**kwargs).prequential(X, y, delay=5)
    assert explained.probabilities.equals(unexplained.probabilities) and repr(explained.events) == repr(
        unexplained.events
    )
    assert "pressure" in explained.events[0].features and not unexplained.events[0].features


def test_explanation_uses_original_class_category_and_word_names():
    X, _, is_stormy = generate_weather_stream(visits=2, rows=1200)
    rng = np.random.default_rng(0)
    y = np.array(["cat", "dog", "owl"])[np.where(X.heat > 0.5, 2, (X.cloud > 0) ^ is_stormy)]
    shop = np.where(is_stormy & (rng.random(len(X)) < 0.8), "web", rng.choice(["store", "phone"], len(X)))
    has_refund = rng.random(len(X)) < np.where(is_stormy, 0.9, 0.05)
    note = [f"order {row} {'refund' if refund else ''}" for row, refund in enumerate(has_refund)]
    event = collect_switch_events(PoolClassifier(), X[["heat", "cloud"]].assign(shop=shop, note=note), y)[0]
    assert "shop is more often web" in str(event) and "note more often has the word 'refund'" in str(event)
    assert re.search("Classes (cat and dog|dog and cat) have swapped", str(event))
    assert (sorted(event.features), sorted(event.classes)) == (["note", "shop"], ["cat", "dog"])


def test_class_frequency_increase_is_not_reported_as_relabelling():
    X, y, _ = load_scenario("class-shares").arrays()
    event = collect_switch_events(PoolClassifier(), X[:1500], y[:1500])[0]
    assert "class 0 is more common" in str(event) and "has become" not in str(event)


def test_regression_event_reports_target_shift_and_errors_in_target_units():
    X, _, is_stormy = generate_weather_stream()
    evolve_event, devolve_event = collect_switch_events(PoolRegressor(), X, 100 * X.heat + 1000 * is_stormy)
    assert "the target is higher" in str(evolve_event) and "the target is lower" in str(devolve_event)
    target_error, source_error = re.search(
        r"off by ([\d.,]+) on average .* against ([\d.,]+) for", str(devolve_event)
    ).groups()
    assert float(target_error) < 50 and 500 < float(source_error.replace(",", "")) < 1500


def create_linear_module():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 10))


@pytest.mark.parametrize(
    "kwargs",
    [{}, {"module": create_linear_module}, {"backbone": torch.nn.Flatten}],
    ids=lambda arguments: "".join(arguments),
)
def test_image_event_lists_no_pixels(kwargs):
    X, y, concept = load_scenario("digits-rotated").arrays()
    end = np.flatnonzero(np.diff(concept))[0] + 300
    event = collect_switch_events(
        PoolClassifier(**kwargs), X[end - 900 : end].reshape(-1, 1, 16, 16), y[end - 900 : end]
    )[0]
    assert "inputs look different" in str(event) and event.features == []


def test_unordered_date_column_is_not_used_as_timestamp():
    X, y, _ = generate_weather_stream(visits=2)
    X.insert(
        0, "born", pd.Timestamp("1950-01-01") + pd.to_timedelta(np.random.default_rng(0).random(len(X)) * 1e4, "D")
    )
    event = collect_switch_events(PoolClassifier(), X, y)[0]
    assert (
        event.date == X.time[event.row]
        and collect_switch_events(PoolClassifier(), X.drop(columns="time"), y)[0].date is None
    )


@pytest.mark.parametrize(("method", "noun"), [("cpf", "concept"), ("pearl", "member"), ("learnpp-nse", "member")])
def test_events_of_other_methods_have_date_and_id_noun(method, noun):
    X, y, _ = generate_weather_stream()
    options = {"members": 2} if noun == "member" else {}
    events = PoolClassifier(method=method, options=options).prequential(X, y).events
    assert events and all(event.date == X.time[event.row] and f" {noun} " in str(event) for event in events)


def test_manual_operations_produce_dated_events():
    X, y, _ = generate_weather_stream(visits=2)
    model = PoolClassifier()
    model.learn_many(X[:600], y[:600])
    model.remember("calm")
    model.learn_many(X[600:], y[600:])
    model.recall("calm")
    model.drop(1)
    assert [str(event) for event in model.events if event.kind != "evolve"] == [
        "Row 599 (10 April 2023, 20:00): concept 0 was remembered as calm.",
        "Row 1,199 (19 July 2023, 20:00): concept 0 was recalled as calm, last seen in April.",
        "Row 1,199 (19 July 2023, 20:00): concept 1 was dropped.",
    ]


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (Event("merge", 5, 2, 0), "concept 2 was merged into concept 0"),
        (Event("evict", 5, 2), "concept 2 was evicted to make room"),
        (Event("novel", 5, 0, evidence={"outliers": 9}), "9 rows are like each other and like no known class"),
        (Event("split", 5, 0, 1), "split, concept 0 to 1"),
        (Event("remember", 5, 0, evidence={"name": "{row}\x1b[2J"}), r"concept 0 was remembered as '{row}\x1b[2J'"),
        (Event("devolve", 5, 1, 0, away=1200), "back to concept 0, last seen 1,200 rows ago"),
    ],
)
def test_each_event_kind_is_formatted_as_sentence(event, expected):
    assert str(event) == f"Row 5: {expected}."


@pytest.mark.parametrize(
    ("last_date", "expected"),
    [((2024, 3, 3, 6), "at 06:00"), ((2024, 2, 9), "on 9 February"), ((2023, 3, 1), "in March 2023")],
)
def test_last_visit_date_precision_depends_on_elapsed_time(last_date, expected):
    event = Event("devolve", 5, 1, 0, date=datetime(2024, 3, 3, 12), last_date=datetime(*last_date))
    assert str(event).endswith(f"last seen {expected}.")


def test_drop_erases_row_values_quoted_in_events():
    X, y, is_stormy = generate_weather_stream(visits=4)
    is_last_visit = np.arange(len(X)) >= 1800
    X.loc[is_last_visit, ["pressure", "wind"]] += [4, -2]
    X = X.assign(shop=np.where(is_stormy & ~is_last_visit, "Secret", "Public"), heat=X.heat + 9 * is_last_visit)
    model = PoolClassifier()
    events = collect_switch_events(model, X, y)
    assert "shop is more often Secret" in str(events[0])
    model.drop(events[0].target)
    assert b"secret" not in pickle.dumps(model).lower()
    assert str(model.events[0]).endswith("for the new concept 1.") and "heat" in model.events[-2].features


def test_drop_clears_unlabelled_buffer(find_saved_rows):
    X, model = generate_weather_stream()[0].to_numpy()[:, :4].astype(float), PoolClassifier()
    model.learn_many(X[:300], [0, 1] * 50 + [None] * 200)
    assert find_saved_rows(model, X[100:250]).all()
    model.drop(model.concept)
    assert not find_saved_rows(model, X[:300]).any()


class StubSentenceEncoder:
    """A stub sentence encoder."""

    def encode(self, texts):
        return np.array([[len(text), text.count("a"), text.count("b")] for text in texts], np.float32)


def test_embedded_text_is_reported_as_one_feature():
    X, y, is_stormy = generate_weather_stream(visits=2)
    rng = np.random.default_rng(0)
    X = X[["heat", "cloud"]].assign(note=["".join(rng.choice(list("abc"), 20 + 20 * is_long)) for is_long in is_stormy])
    event = collect_switch_events(PoolClassifier(backbone=StubSentenceEncoder), X, y)[0]
    assert event.features == ["note"] and "Now note reads differently;" in str(event)
