"""With `group_by`, the entities share the concepts, and each has its own active concept."""

import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from ocl_recur import PoolClassifier, PoolRegressor, load, metrics
from ocl_recur.cli import app
from ocl_recur.estimators import entity_table
from ocl_recur.pool.grouped import filters

VISIT_ROWS = 300
SCHEDULES = ([0, 0, 1], [1, 2, 2], [2, 2, 0], [0, 1, 1])


def create_stream(schedules=SCHEDULES, visit_rows=VISIT_ROWS, seed=0):
    """Return interleaved rows, a value whose sign is the class, and the concepts. Concept k depends on feature k."""
    concepts = np.repeat(np.transpose(schedules), visit_rows, axis=0).ravel()
    values = np.random.default_rng(seed).normal(size=(len(concepts), 3))
    X = pd.DataFrame(values, columns=[*"abc"])
    X["machine"] = [f"m{row % len(schedules)}" for row in range(len(X))]
    return X, values[np.arange(len(X)), concepts], concepts


@pytest.mark.parametrize("seed", range(3))
def test_each_entity_has_its_own_concept(seed):
    X, values, concepts = create_stream(seed=seed)
    model = PoolClassifier(seed, group_by="machine")
    trace = model.prequential(X, values > 0)
    assert (trace.y_pred == (values > 0))[1200:].mean() > 0.93
    assert metrics.context_f1(concepts[1200:], trace.concept[1200:]) > 0.9
    assert trace.entity.tolist() == X["machine"].tolist()
    assert model.entity_concepts == dict(zip(trace.entity[-4:], trace.concept[-4:], strict=True))
    [event] = [event for event in trace.events if event.entity == "m2" and event.row > 2400]
    assert (event.kind, event.target) == ("devolve", trace.concept[1196])
    assert abs(event.since - 2400) < 40
    assert "m2 left concept" in str(event)


def test_new_entity_starts_from_the_pool():
    X, values, _ = create_stream()
    model = PoolClassifier(group_by="machine")
    model.prequential(X, values > 0)
    X, values, _ = create_stream([[2]], 60, seed=1)
    trace = model.prequential(X.assign(machine="new"), values > 0)
    assert (trace.y_pred == (values > 0))[15:].mean() > 0.9
    assert trace.concept[-1] == model.entity_concepts["m1"]
    assert not trace.events


def test_initial_mixture_of_concepts_is_evicted():
    X, _, _ = create_stream([[0], [1]], 200)
    model = PoolClassifier(group_by="machine")
    model.learn_many(X, np.where(X["machine"] == "m0", X["a"] > 0, X["a"] < 0))
    assert len(model.concepts) == 2
    assert "concept 0 was evicted, since its entities" in str(model.events[-1])


def test_entities_of_one_concept_create_no_other():
    X, values, _ = create_stream([[0]] * 5, 800)
    assert not PoolClassifier(group_by="machine").prequential(X, values > 0).events


def test_entities_with_few_rows_are_separated():
    X, values, concepts = create_stream([[0], [0], [1]] * 100, 40)
    trace = PoolClassifier(group_by="machine").prequential(X, values > 0)
    assert metrics.context_f1(concepts[-3000:], trace.concept[-3000:]) > 0.9


def test_regression_with_delayed_and_missing_labels():
    X, values, concepts = create_stream()
    targets = 500 + 100 * values
    trace = PoolRegressor(group_by="machine").prequential(X, np.where(X.index % 5, targets, np.nan), delay=20)
    assert np.median(abs(trace.y_pred - targets)[1200:]) < 10
    assert metrics.context_f1(concepts[1200:], trace.concept[1200:]) > 0.8


@pytest.mark.parametrize("estimator_class", [PoolClassifier, PoolRegressor])
def test_results_depend_neither_on_chunks_nor_on_checkpoints(estimator_class, tmp_path):
    X, values, _ = create_stream(visit_rows=130)
    y = np.where(X.index % 7, values > 0 if estimator_class is PoolClassifier else values, None)
    expected = estimator_class(group_by="machine").prequential(X, y, delay=5)
    model, traces = estimator_class(group_by="machine"), []
    for rows in np.split(np.arange(len(X)), [1, 2, 9, 333, 334, 601, 1111]):
        model.predict_one(X.iloc[rows[0]].to_dict())
        traces.append(model.prequential(X.iloc[rows], y[rows], delay=5))
        model.save(tmp_path / "model")
        model = load(tmp_path / "model") if len(rows) > 1 else copy.deepcopy(model)
    assert expected.events
    assert [event for trace in traces for event in trace.events] == expected.events
    np.testing.assert_array_equal(np.concatenate([trace.concept for trace in traces]), expected.concept)
    np.testing.assert_array_equal(np.concatenate([trace.error for trace in traces]), expected.error)


def test_single_rows_give_the_predictions_of_a_batch():
    X, values, _ = create_stream(visit_rows=50)
    expected = PoolClassifier(group_by="machine").prequential(X, values > 0).y_pred.tolist()
    model, predictions = PoolClassifier(group_by="machine"), []
    for x, value in zip(X.to_dict("records"), values, strict=True):
        predictions.append(model.predict_one(x))
        model.learn_one(x, value > 0)
    assert predictions == expected


def test_idle_entities_are_evicted(monkeypatch):
    for module in (entity_table, filters):
        monkeypatch.setattr(module, "MAX_ENTITIES", 100)
    X, values, _ = create_stream([[0]], 3000)
    model = PoolClassifier(group_by="machine", memory=128)
    model.prequential(X.assign(machine=X.index // 2), values > 0, delay=300)
    assert sorted(map(int, model.entity_concepts)) == list(range(1400, 1500))
    assert len(model._method.tracker.filters.records) == 102


def test_entity_costs_under_a_kilobyte():
    X, values, _ = create_stream([[0]], 2000)
    sizes = []
    for entities in (0, X.index):
        model = PoolClassifier(group_by="machine")
        model.learn_many(X.assign(machine=entities), values > 0)
        sizes.append(len(pickle.dumps(model)))
    assert sizes[1] - sizes[0] < 1000 * len(X)


def test_max_concepts_and_budget_hold():
    X, values, _ = create_stream()
    model = PoolClassifier(group_by="machine", max_concepts=2, budget=1024)
    model.prequential(X, values > 0)
    assert len(model.concepts) <= 2
    assert model.stored_rows <= 1024


@pytest.mark.parametrize("arguments", [{"detector": "ddm"}, {"options": {"rise": 5}}, {"budget": 100}])
def test_argument_that_cannot_apply_is_an_error(arguments):
    with pytest.raises(ValueError, match="with group_by"):
        PoolClassifier(group_by="machine", **arguments)


def test_run_names_entities_in_metrics_and_report(tmp_path):
    X, values, concepts = create_stream()
    X.assign(y=values > 0, regime=concepts).to_csv(tmp_path / "rows.csv", index=False)
    arguments = ["--label", "y", "--concept", "regime", "--group-by", "machine", "--out", str(tmp_path / "run")]
    result = CliRunner().invoke(app, ["run", str(tmp_path / "rows.csv"), *arguments])
    assert result.exit_code == 0, result.output
    scores = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert (scores["entities"]["count"], scores["visits"]) == (4, 1)
    assert {entity["name"] for entity in scores["entities"]["worst"] if entity["changes"]} == set(X["machine"])
    assert {event.get("entity") for event in scores["events"]} >= set(X["machine"])
    labels = pd.Series(values > 0)
    assert scores["no_change_accuracy"] == pytest.approx((labels == labels.shift(4)).mean(), abs=0.002)
    assert "By entity" in (tmp_path / "run" / "report.html").read_text()
