import json
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ocl_recur import PoolClassifier
from ocl_recur.experiments.heldout import FEW_SHOT_ROWS, HeldOutEvaluator, run_with_held_out
from ocl_recur.experiments.results import flatten_metrics, read_results, score_run, write_results
from ocl_recur.reporting.html_report import write_report
from ocl_recur.streams import Scenario, load_scenario

# With forecasting, `live` predictions at the end of a periodic visit are biased towards the next concept.
NO_FORECAST = {"forecast": False}


@pytest.fixture(scope="module")
def scenario():
    return Scenario(
        source={"generator": "sine"},
        concepts=[{"name": "day"}, {"name": "night", "relabel": {0: 1, 1: 0}}],
        schedule={"recurrence": "periodic", "visits": 2, "rows": 700},
    )


@pytest.fixture(scope="module")
def run_and_events(scenario):
    events = []
    return run_with_held_out(
        PoolClassifier(on_event=events.append, options=NO_FORECAST), scenario, rows=200, every=1000
    ), events


def test_evaluation_does_not_change_run(scenario, run_and_events):
    run, events = run_and_events
    X, y, _ = scenario.arrays()
    expected = PoolClassifier(options=NO_FORECAST).prequential(X, y)
    assert run.trace["y_pred"].to_pylist() == expected.y_pred.tolist()
    assert run.trace["concept"].to_pylist() == expected.concept.tolist()
    assert [(event.kind, event.row) for event in events] == [(event.kind, event.row) for event in expected.events] != []


def test_only_informed_mode_is_accurate_when_concepts_share_inputs(run_and_events, tmp_path):
    metrics = write_results(run_and_events[0], tmp_path)
    scores_by_mode = metrics["held_out"]["ways"]
    informed, routed, live, hindsight = (np.array(scores["R"]) for scores in scores_by_mode.values())
    assert informed.shape == (4, 2) and informed[1:].min() > 0.85
    assert live[-1, 0] < 0.15 and routed[1:].mean() < 0.7
    assert (hindsight >= np.maximum(informed, np.maximum(routed, live))).all()
    assert abs(scores_by_mode["informed"]["forgetting"]) < 0.05 and scores_by_mode["live"]["forgetting"] > 0.7
    assert scores_by_mode["live"]["min_acc"] < scores_by_mode["live"]["worst_case"] < scores_by_mode["live"]["anytime"]
    assert scores_by_mode["informed"]["anytime"] is scores_by_mode["informed"]["worst_case"] is None
    assert "task-informed" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert flatten_metrics(metrics)["held_out_live_backward_transfer"] < -0.7
    assert "an upper bound" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_evaluation_rows_include_visit_ends_post_change_and_periodic_rows(run_and_events):
    rows = [evaluation["row"] for evaluation in run_and_events[0].held_out["evaluations"]]
    assert rows == [50, 700, 750, 1000, 1400, 1450, 2000, 2100, 2150, 2800]


def test_one_network_has_same_scores_when_routed_and_live(scenario):
    held_out = run_with_held_out(PoolClassifier(method="finetune"), scenario, rows=100, every=400).held_out
    routed, live = held_out["ways"]["routed"], held_out["ways"]["live"]
    assert all(routed[key] == live[key] for key in ("final", "anytime", "worst_case", "min_acc", "wc_acc"))
    accuracies = {evaluation["row"]: evaluation["live"] for evaluation in held_out["evaluations"]}
    expected = [accuracies[400][0], *(np.mean(accuracies[row]) for row in range(800, 2801, 400))]
    assert live["anytime"] == pytest.approx(np.mean(expected))
    assert live["min_acc"] == min(day for row, (day, _) in accuracies.items() if row > 700)


def test_forward_transfer_is_zero_for_classes_that_model_cannot_predict_yet():
    concepts = [{"shares": {0: 0.5, 1: 0.5}}, {"shares": {2: 0.5, 3: 0.5}}]
    schedule = {"visits": 1, "rows": 100, "recurrence": "periodic"}
    scenario = Scenario(source={"generator": "led"}, concepts=concepts, schedule=schedule)
    held_out = run_with_held_out(PoolClassifier(method="finetune"), scenario, rows=20, every=200).held_out
    assert held_out["ways"]["routed"]["forward_transfer"] == 0
    assert [evaluation["chance"] for evaluation in held_out["evaluations"][1::2]] == [[0.5, 0], [0.25, 0.25]]


def test_own_test_set_is_scored_whole_and_never_streamed():
    rng = np.random.default_rng(0)
    X, test_X = rng.normal(size=(400, 2)), rng.normal(size=(701, 2))
    source = {"data": (X, X[:, 0] > 0), "test": (test_X, test_X[:, 1] > 0), "shuffle": False}
    run = run_with_held_out(model := PoolClassifier(method="finetune"), Scenario(source=source), every=200)
    assert run.trace["y"].to_pylist() == (X[:, 0] > 0).tolist()
    assert score_run(run)["final_accuracy"] == np.mean(model.predict_many(test_X) == (test_X[:, 1] > 0))


def test_final_accuracy_matches_shuffled_test_set(tmp_path):
    concepts = [{"name": "near"}, {"name": "far", "shift": 4, "relabel": {0: 1, 1: 0}}]
    scenario = Scenario(source={"generator": "sine"}, concepts=concepts, schedule={"visits": 2, "rows": 500})
    metrics = score_run(run_with_held_out(model := PoolClassifier(), scenario, rows=100))
    X, y = map(
        np.concatenate, zip(*(scenario.held_out(name, 100 + FEW_SHOT_ROWS) for name in ("near", "far")), strict=True)
    )
    order = np.random.default_rng(0).permutation(len(y))
    assert metrics["final_accuracy"] == pytest.approx(np.mean(model.predict_many(X[order], concept="any") == y[order]))
    assert metrics["held_out_forgetting"] == metrics["held_out"]["ways"]["routed"]["forgetting"]


def test_report_averages_each_method_over_seeds(tmp_path):
    final_accuracies = {"replay": [], "finetune": []}
    for method, seed in product(final_accuracies, range(3)):
        concepts = [{"shares": {0: 1}}, {"shares": {1: 1}}]
        config = {"concepts": concepts, "schedule": {"visits": 2, "rows": 300, "recurrence": "periodic"}}
        scenario = Scenario(source={"generator": "sine"}, seed=seed, **config)
        run = run_with_held_out(PoolClassifier(seed, method=method), scenario, rows=100)
        final_accuracies[method].append(
            write_results(run, tmp_path / f"runs/{method}{seed}", report=False)["final_accuracy"]
        )
    write_report(tmp_path / "runs", tmp_path / "out")
    table = pd.read_csv(tmp_path / "out/tables/scenario-held-out-accuracy-and-cost.csv", index_col="method")
    assert table["final accuracy"].to_dict() == pytest.approx(
        {name: np.mean(accuracies) for name, accuracies in final_accuracies.items()}
    )
    assert (table["runs"] == 3).all() and (table[["MB", "CPU s"]] > 0).all(axis=None)
    assert table["held-out forgetting"]["finetune"] > table["held-out forgetting"]["replay"] + 0.3
    stability = pd.read_csv(tmp_path / "out/tables/scenario-held-out-accuracy-during-the-stream.csv", index_col=0)
    assert stability.loc["finetune", "min-ACC"] < 0.1 and (stability["WC-ACC high"] > stability["WC-ACC"]).any()
    ranks = pd.read_csv(tmp_path / "out/tables/ranks-by-final-accuracy.csv")
    assert ranks["method"].tolist() == sorted(final_accuracies, key=lambda name: -np.mean(final_accuracies[name]))
    assert ranks["difference"][1] == pytest.approx(
        -np.ptp([np.mean(accuracies) for accuracies in final_accuracies.values()])
    )
    assert (tmp_path / "out/figures/scenario-held-out-accuracy-over-the-stream.svg").exists()


def test_legacy_batch_routed_scores_are_marked(tmp_path):
    directory = Path(__file__).parent / "results" / "format-1-held-out"
    metrics = read_results(directory)[0]
    assert metrics == json.loads((directory / "metrics.json").read_text())
    flat_metrics = flatten_metrics(metrics)
    assert flat_metrics["held_out_batch_routed_anytime"] == metrics["held_out"]["ways"]["routed"]["anytime"]
    assert not {"held_out_routed_anytime", "final_accuracy"} & set(flat_metrics)
    assert "a batch contained one concept" in write_report(directory, tmp_path).read_text(encoding="utf-8")


def test_regression_scenario_raises():
    with pytest.raises(ValueError, match="requires classes"):
        HeldOutEvaluator(load_scenario("friedman"))
