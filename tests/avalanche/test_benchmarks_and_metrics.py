import io
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from avalanche.benchmarks import nc_benchmark, split_online_stream
from avalanche.evaluation.metrics import accuracy_metrics, forgetting_metrics
from avalanche.logging import InteractiveLogger, TextLogger
from torch.utils.data import DataLoader, TensorDataset

from ocl_recur.avalanche import ConceptPoolPlugin, PrequentialAccuracy, RecurrenceMetrics, as_benchmark, recur
from ocl_recur.streams import Scenario, load_scenario

pytestmark = pytest.mark.filterwarnings("ignore:No loggers", "ignore:Call to deprecated")


def load_columns(experience):
    return next(iter(DataLoader(experience.dataset, len(experience.dataset))))


def test_as_benchmark_has_scenario_rows_and_one_test_experience_per_concept():
    scenario = Scenario(
        source={"generator": "digits"}, concepts=[{}, {"rotate": 90}], schedule={"visits": 2, "rows": [20, 40]}
    )
    benchmark = as_benchmark(scenario, test_rows=30, task_labels=True)
    X, y, tasks = map(torch.cat, zip(*map(load_columns, benchmark.train_stream), strict=True))
    flat_inputs, labels, concepts = scenario.arrays()
    assert X.shape[1:] == scenario.shape and np.allclose(X.flatten(1), flat_inputs)
    assert [scenario.classes[label] for label in y] == labels.tolist() and tasks.tolist() == concepts.tolist()
    assert [experience.task_label for experience in benchmark.train_stream] == [
        visit.concept for visit in scenario.visits
    ]
    for concept, experience in enumerate(benchmark.test_stream):
        assert np.allclose(load_columns(experience)[0].flatten(1), scenario.held_out(concept, 30)[0])
    assert not any(load_columns(experience)[2].any() for experience in as_benchmark(scenario).train_stream)


def test_as_benchmark_encodes_file_with_categories_and_missing_values(tmp_path):
    (tmp_path / "rows.csv").write_text("size,colour,y\n1,red,no\n,blue,yes\n3,red,\n4,,yes\n")
    source = {"file": "rows.csv", "label": "y", "shuffle": False}
    benchmark = as_benchmark(Scenario(folder=tmp_path, source=source))
    (experience,) = benchmark.train_stream
    X, y, _ = load_columns(experience)
    assert (X.tolist(), y.tolist()) == ([[1, 0, 1], [0, 1, 0], [4, 0, 0]], [0, 1, 1])
    assert experience.concept is None and list(benchmark.streams) == ["train"]


def test_as_benchmark_supports_regression():
    X, y, _ = load_columns(as_benchmark("friedman", test_rows=5).train_stream[0])
    assert y.shape == (len(X), 1) and np.allclose(y[:, 0], load_scenario("friedman").arrays()[1][: len(y)])


def test_recur_uses_every_row_once_and_preserves_test_stream(factory):
    rows = TensorDataset(torch.arange(300.0)[:, None].repeat(1, 8), torch.arange(300) % 6)
    rows.targets = rows.tensors[1].tolist()
    original = nc_benchmark(rows, rows, 3, task_labels=True, shuffle=False)
    benchmark = recur(original, visits=3, seed=1)
    order = [experience.concept for experience in benchmark.train_stream]
    assert sorted(order) == [0, 0, 0, 1, 1, 1, 2, 2, 2] and 0 not in np.diff(order)
    assert [experience.task_label for experience in benchmark.train_stream] == order

    def get_row_indices(benchmark):
        return [load_columns(experience)[0][:, 0].tolist() for experience in benchmark.train_stream]

    assert sorted(np.concatenate(get_row_indices(benchmark))) == list(range(300))
    assert all(
        {row % 6 // 2 for row in row_indices} == {c}
        for row_indices, c in zip(get_row_indices(benchmark), order, strict=True)
    )
    assert (
        get_row_indices(benchmark) == get_row_indices(recur(original, 3, 1)) != get_row_indices(recur(original, 3, 2))
    )
    assert [(experience.concept, len(experience.dataset)) for experience in benchmark.test_stream] == [
        (0, 100),
        (1, 100),
        (2, 100),
    ]

    strategy = factory.create_strategy(
        factory.create_replay_plugin(), model=torch.nn.Linear(8, 6), loggers=[InteractiveLogger()]
    )
    strategy.train(benchmark.train_stream)
    strategy.eval(benchmark.test_stream)
    for visits in 0, 101, 2.5:
        with pytest.raises(ValueError, match="from 1 to 100"):
            recur(original, visits)
    with pytest.raises(ValueError, match="two training experiences"):
        recur(nc_benchmark(rows, rows, 1, task_labels=False), 2)


@pytest.mark.parametrize("online", [False, True])
def test_logged_metrics_match_result_without_plugin(factory, online):
    log_stream, metric, accuracy = io.StringIO(), RecurrenceMetrics(), PrequentialAccuracy()
    strategy = factory.create_strategy(metrics=[metric, accuracy], loggers=[TextLogger(log_stream)])
    stream = factory.create_visits((0, 1) * 4, row_count=300)
    for experience in split_online_stream(stream, 10, seed=0) if online else stream:
        strategy.train(experience)
    results, logged = metric.result(), strategy.evaluator.get_all_metrics()
    prefix = f"train_phase/train{'_online' * online}_stream"
    assert logged[f"Prequential_Acc_Stream/{prefix}"][1][-1] == results["accuracy"] == accuracy.result()
    assert np.mean(logged[f"Prequential_Acc_Exp/{prefix}"][1]) == pytest.approx(results["accuracy"])
    assert results["context_f1"] is None and results["return_drop"] > 0.2
    for concept in 0, 1:
        visits = [visit for visit in results["recurrences"] if visit["concept"] == concept]
        for name, key in {
            "Visit_Acc": "accuracy",
            "Visit_Forgetting": "forgetting",
            "Return_Drop": "return_drop",
        }.items():
            expected = [visit[key] for visit in visits if visit[key] is not None]
            assert logged[f"{name}/{prefix}/Concept{concept}"][1] == pytest.approx(expected)
        recovery = [visit["rows"] if visit["censored"] else visit["recovery"] for visit in visits[1:]]
        assert logged[f"Recovery_Rows/{prefix}/Concept{concept}"][1] == recovery
    assert "Return_Drop" in log_stream.getvalue() and "Prequential_Acc_Stream" in log_stream.getvalue()


def test_recurrence_metrics_detect_drop_that_avalanche_forgetting_misses(factory):
    metric = RecurrenceMetrics()
    strategy = factory.create_strategy(metrics=[metric, forgetting_metrics(experience=True)])
    for experience in factory.create_visits((1, 0, 1)):
        strategy.train(experience)
        logged = strategy.eval(factory.create_visits((0, 1), seed=50))
    # Concept 0 has just been forgotten. Avalanche misses that, because it pairs experiences by index.
    assert abs(logged["ExperienceForgetting/eval_phase/train_stream/Exp000"]) < 0.1
    assert [(visit["concept"], visit["visit"]) for visit in metric.result()["recurrences"]] == [(1, 1), (0, 1), (1, 2)]
    assert metric.result()["return_drop"] > 0.3


def test_write_creates_run_files(factory, tmp_path):
    metric = RecurrenceMetrics(concept_of=lambda experience: "ab"[experience.current_experience % 2])
    factory.create_strategy(ConceptPoolPlugin(), metrics=[metric]).train(factory.create_visits())
    metric.write(tmp_path, scenario="clusters", seed=0)
    results, trace = json.loads((tmp_path / "metrics.json").read_text()), pq.read_table(tmp_path / "trace.parquet")
    assert results["run"] == {"method": "avalanche-pool", "scenario": "clusters", "seed": 0}
    assert [(visit["concept"], visit["start"]) for visit in results["recurrences"]][-2:] == [("a", 800), ("b", 1200)]
    assert results["context_f1"] > 0.9 and results["decisions"] == {"evolve": 1, "devolve": 2}
    is_correct = trace["y"].to_numpy() == trace["y_pred"].to_numpy()
    assert is_correct.mean() == results["accuracy"] and ((trace["error"].to_numpy() == 0) == is_correct).all()
    assert "clusters" in (tmp_path / "report.html").read_text()


def test_visits_come_from_predicted_concepts_without_true_concepts(factory):
    metric = RecurrenceMetrics(concept_of=lambda experience: None)
    factory.create_strategy(ConceptPoolPlugin(), metrics=[metric]).train(factory.create_visits())
    assert (metric.result()["visits_from"], metric.result()["visits"]) == ("believed", 4)


@pytest.mark.parametrize("has_concepts", [True, False])
def test_write_includes_final_accuracy_of_test_stream(factory, tmp_path, has_concepts):
    concepts, schedule = [{}, {"rotate": 90}], {"visits": 2, "rows": 150}
    benchmark = as_benchmark(
        Scenario(source={"generator": "digits"}, concepts=concepts, schedule=schedule), test_rows=80
    )
    metric = RecurrenceMetrics() if has_concepts else RecurrenceMetrics(lambda experience: None)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 10))
    strategy = factory.create_strategy(metrics=[metric, accuracy_metrics(stream=True, experience=True)], model=model)
    accuracies = []
    for experience in benchmark.train_stream:
        strategy.train(experience)
        assert "final_accuracy" not in metric.result()  # the previous evaluation is outdated
        logged = strategy.eval(benchmark.test_stream)
        accuracies.append([logged[f"Top1_Acc_Exp/eval_phase/test_stream/Exp00{index}"] for index in (0, 1)])
    strategy.eval(benchmark.train_stream[0])
    results = metric.write(tmp_path)
    assert results["final_accuracy"] == pytest.approx(logged["Top1_Acc_Stream/eval_phase/test_stream"])
    expected_matrix = accuracies if has_concepts else [[np.mean(accuracies[-1])]]
    np.testing.assert_allclose(results["held_out"]["ways"]["routed"]["R"], expected_matrix, rtol=1e-6)
    assert "Held-out rows" in (tmp_path / "report.html").read_text()
