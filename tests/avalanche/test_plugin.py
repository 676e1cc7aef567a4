"""Accuracy, concept detection, routing and argument validation of the plugin."""

import importlib
import sys

import numpy as np
import pytest
import torch
from avalanche.benchmarks import split_online_stream, task_incremental_benchmark
from avalanche.benchmarks.scenarios import CLScenario
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import MTSimpleMLP
from river import drift
from torch import nn

from ocl_recur.avalanche import ConceptPoolPlugin, PrequentialAccuracy, as_benchmark
from ocl_recur.streams import Scenario

pytestmark = pytest.mark.filterwarnings("ignore:No loggers", "ignore:Call to deprecated")


def compute_prequential_accuracy(factory, stream, *plugins, **options):
    metric = PrequentialAccuracy()
    factory.create_strategy(*plugins, metrics=[metric], **options).train(stream, eval_streams=[])
    return metric.result()


@pytest.mark.parametrize("online", [False, True])
def test_plugin_outperforms_naive_and_replay_on_conflicting_labels(factory, online):
    stream = factory.create_visits((0, 1) * 3, row_count=300)
    stream = split_online_stream(stream, 10, seed=0) if online else stream
    plugin = ConceptPoolPlugin()
    baselines = (
        compute_prequential_accuracy(factory, stream),
        compute_prequential_accuracy(factory, stream, factory.create_replay_plugin()),
    )
    assert compute_prequential_accuracy(factory, stream, plugin) > max(baselines) + 0.1
    assert [event.kind for event in plugin.events] == ["evolve"] + ["devolve"] * 4
    assert all(abs(event.since - 300 * i) < 20 for i, event in enumerate(plugin.events, 1))


def test_plugin_loses_no_accuracy_on_compatible_labels(factory):
    concepts = [{}, {"rotate": 90}, {"rotate": 180}]
    scenario = Scenario(source={"generator": "digits"}, concepts=concepts, schedule={"visits": 3, "rows": 400})
    stream = as_benchmark(scenario, test_rows=0).train_stream

    def train_and_score(*plugins):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, 10))
        return compute_prequential_accuracy(factory, stream, *plugins, model=model)

    assert train_and_score(ConceptPoolPlugin()) >= train_and_score()
    assert train_and_score(ConceptPoolPlugin(), factory.create_replay_plugin(2000)) >= train_and_score(
        factory.create_replay_plugin(2000)
    )


def test_model_holds_predicted_concept_after_every_iteration(factory):
    plugin = ConceptPoolPlugin()
    test_sets = [factory.create_rows(concept, 100, seed=9) for concept in (0, 1)]
    scores = []

    class RecorderPlugin:
        def after_training_iteration(self, strategy, **kwargs):
            if any(event.kind == "devolve" for event in plugin.events):
                X, y = test_sets[plugin.concept]
                scores.append(factory.compute_accuracy(strategy.model(X), y))

    factory.create_strategy(plugin, RecorderPlugin()).train(factory.create_visits())
    assert len(scores) > 70 and min(scores) > 0.8


def test_each_buffer_holds_only_new_rows_of_its_concept(factory):
    plugin = ConceptPoolPlugin()
    factory.create_strategy(plugin, factory.create_replay_plugin()).train(factory.create_visits(input_shift=4.0))
    assert plugin.rows_seen == 1600 and len(plugin.concepts) == 2
    for concept, buffer in ((entry.id, entry.model.buffer) for entry in plugin.pool.store.concepts):
        rows = buffer.get_rows()
        assert len(set(rows.row)) == len(rows) > 600
        assert np.mean(rows.row // 400 % 2 == concept) > 0.98


def test_replay_retains_class_that_stops_occurring(factory):
    X, y = factory.create_rows(0, 3000)
    is_initial = np.arange(len(y)) < 400
    stream = factory.create_stream(
        [factory.create_dataset(X[is_initial | (y != 3).numpy()], y[is_initial | (y != 3).numpy()])]
    )
    model = nn.Linear(8, 4)

    def compute_class_probability(replay_batch_size):
        model.reset_parameters()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
        plugin = ConceptPoolPlugin(batch_size_mem=replay_batch_size, detector=drift.NoDrift())
        factory.create_strategy(plugin, model=model, optimizer=optimizer).train(stream, shuffle=False)
        return model(X[y == 3]).softmax(dim=1)[:, 3].mean().item()

    assert compute_class_probability(None) > 2 * compute_class_probability(0)


def test_replay_preserves_gradient_magnitude(factory):
    # All rows are identical, so the replayed rows have the same gradient as the minibatch.
    stream = factory.create_stream([factory.create_dataset(torch.ones(100, 8), torch.zeros(100, dtype=torch.long))])

    def train_weights(*plugins):
        torch.manual_seed(0)
        model = nn.Linear(8, 4)
        factory.create_strategy(*plugins, model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.01)).train(
            stream
        )
        return model.weight

    torch.testing.assert_close(train_weights(ConceptPoolPlugin(extra_steps=0)), train_weights())


def test_extra_steps_speed_up_new_concept_and_then_stop(factory):
    def train_and_count_steps(row_count, **options):
        torch.manual_seed(0)
        model = nn.Linear(8, 4)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
        plugin = ConceptPoolPlugin(detector=drift.NoDrift(), **options)
        accuracy = compute_prequential_accuracy(
            factory, factory.create_visits((0,), row_count), plugin, model=model, optimizer=optimizer, train_mb_size=50
        )
        return accuracy, optimizer.state[model.weight]["step"].item() - row_count // 50

    accuracy_with_steps, extra_step_count = train_and_count_steps(2000)
    baseline_accuracy, baseline_step_count = train_and_count_steps(2000, extra_steps=0)
    assert accuracy_with_steps > baseline_accuracy + 0.15 and baseline_step_count == 0
    assert train_and_count_steps(3000)[1] == extra_step_count > 0


def test_sparse_pixels_create_no_concept(factory):
    for seed in range(3):
        generator = torch.Generator().manual_seed(seed)
        y = torch.randint(4, (1000,), generator=generator)
        X = torch.rand(1000, 500, generator=generator) * (
            torch.rand(1000, 500, generator=generator) < torch.logspace(0, -3, 500)
        )
        X[:, :4] += 3 * torch.eye(4)[y]
        plugin = ConceptPoolPlugin()
        factory.create_strategy(plugin, model=nn.Linear(500, 4), train_mb_size=32).train(
            factory.create_stream([factory.create_dataset(X, y)])
        )
        assert plugin.events == []


@pytest.mark.parametrize("online", [False, True])
def test_task_labels_have_no_effect_with_replay_plugin(factory, online):
    concepts = [{}, {"rotate": 90}]
    scenario = Scenario(source={"generator": "digits"}, concepts=concepts, schedule={"visits": 2, "rows": 300})
    results = []
    for task_labels in False, True:
        stream = as_benchmark(scenario, test_rows=0, task_labels=task_labels).train_stream
        torch.manual_seed(0)
        plugin, model = ConceptPoolPlugin(), nn.Sequential(nn.Flatten(), nn.Linear(256, 10))
        stream = split_online_stream(stream, 10, seed=0) if online else stream
        results.append(
            (
                compute_prequential_accuracy(factory, stream, plugin, factory.create_replay_plugin(), model=model),
                plugin.events,
            )
        )
        assert plugin.rows_seen == 1200 and len(plugin.concepts) == 2
    assert results[0] == results[1]


@pytest.mark.parametrize(("input_shift", "is_routed"), [(4.0, True), (0.0, False)])
def test_eval_routes_by_inputs_or_uses_active_state(factory, input_shift, is_routed):
    strategy = factory.create_strategy(ConceptPoolPlugin(), metrics=[accuracy_metrics(experience=True)])
    strategy.train(factory.create_visits(input_shift=input_shift))
    stored_accuracy, active_accuracy = strategy.eval(
        factory.create_visits((0, 1), seed=50, input_shift=input_shift)
    ).values()
    assert active_accuracy > 0.9
    assert stored_accuracy > 0.9 if is_routed else stored_accuracy < 0.1


@pytest.mark.parametrize("difference", ["domains", "classes"])
def test_prediction_is_independent_of_rest_of_batch(factory, difference):
    def create_rows(index, seed):
        X, y = factory.create_rows(index if difference == "domains" else 0, 600, seed, input_shift=4.0)
        return (X, y) if difference == "domains" else (X[y // 2 == index], y[y // 2 == index])

    outputs = []

    class RecorderPlugin:
        def after_eval_iteration(self, strategy, **kwargs):
            outputs.append(strategy.mb_output)

    def predict_in_order(order, size):
        outputs.clear()
        strategy.eval_mb_size = size
        strategy.eval(factory.create_stream([factory.create_dataset(X[order], y[order])]))
        return torch.cat(outputs).softmax(dim=1)[order.argsort()]

    strategy = factory.create_strategy(plugin := ConceptPoolPlugin(), RecorderPlugin())
    strategy.train(factory.create_stream([factory.create_dataset(*create_rows(index, index)) for index in (0, 1)]))
    X, y = (
        torch.cat([part[:100] for part in column]) for column in zip(create_rows(0, 8), create_rows(1, 9), strict=True)
    )
    expected = predict_in_order(torch.arange(200), 50)
    assert len(plugin.concepts) == 2 and factory.compute_accuracy(expected, y) > 0.9
    for probabilities in (
        predict_in_order(torch.randperm(200), 50),
        predict_in_order(torch.arange(200), 1),
        plugin.predict(strategy, X).exp(),
    ):
        torch.testing.assert_close(probabilities, expected, rtol=0, atol=1e-3)


def test_experience_boundaries_and_task_labels_do_not_affect_decisions(factory):
    X, y = map(
        torch.cat,
        zip(*(factory.create_rows(concept, 400, seed) for seed, concept in enumerate((0, 1, 0, 1))), strict=True),
    )
    single_experience = factory.create_stream([factory.create_dataset(X, y)])
    split_experiences = factory.create_stream(
        [factory.create_dataset(X[start : start + 250], y[start : start + 250]) for start in range(0, len(y), 250)]
    )
    results = []
    for stream in (
        single_experience,
        split_experiences,
        task_incremental_benchmark(CLScenario([split_experiences])).train_stream,
    ):
        strategy = factory.create_strategy(plugin := ConceptPoolPlugin())
        strategy.train(stream, shuffle=False)
        results.append((plugin.events, strategy.model[0].weight.tolist()))
    assert len(results[0][0]) == 3 and results[0] == results[1] == results[2]


@pytest.mark.parametrize("size", [1, 700])
def test_decisions_are_correct_at_extreme_minibatch_sizes(factory, size):
    plugin, model = ConceptPoolPlugin(), nn.Linear(8, 4)
    with torch.no_grad():
        model.weight.copy_(torch.eye(8)[:4])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02 if size == 1 else 3.0)
    stream = factory.create_visits((0, 1, 0), row_count=300 if size == 1 else 2100)
    factory.create_strategy(plugin, model=model, optimizer=optimizer, train_mb_size=size).train(stream)
    assert [(event.kind, event.target) for event in plugin.events] == [("evolve", 1), ("devolve", 0)]


def test_eviction_and_mem_size_bound_stored_rows(factory):
    plugin = ConceptPoolPlugin(max_concepts=2, mem_size=50)
    factory.create_strategy(plugin).train(factory.create_visits((0, 1, 2, 3)))
    assert sum(event.kind == "evict" for event in plugin.events) == 2
    assert [len(concept.model.buffer) <= 50 for concept in plugin.pool.store.concepts] == [True, True]


def test_budget_is_respected_and_filled(factory):
    plugin, stored_row_counts = ConceptPoolPlugin(budget=240), []

    class RecorderPlugin:
        def after_training_iteration(self, strategy, **kwargs):
            stored_row_counts.append(plugin.stored_rows)

    factory.create_strategy(plugin, RecorderPlugin()).train(factory.create_visits((0, 1, 2, 0)))
    assert len(plugin.concepts) == 3 and max(stored_row_counts) <= 240 and stored_row_counts[-1] > 200


@pytest.mark.parametrize("difference", ["labels", "classes"])
def test_only_compatible_concepts_are_replayed(factory, difference):
    parts = [factory.create_rows(index * (difference == "labels"), 800, seed=index) for index in (0, 1)]
    if difference == "classes":
        parts = [(X[y // 2 == index], y[y // 2 == index]) for index, (X, y) in enumerate(parts)]
    strategy = factory.create_strategy(plugin := ConceptPoolPlugin())
    strategy.train(factory.create_stream([factory.create_dataset(*part) for part in parts]))
    previous_accuracy, active_accuracy = (factory.compute_accuracy(strategy.model(X), y) for X, y in parts)
    assert plugin.concept == 1 and active_accuracy > 0.9
    assert (
        (plugin.shares_with == [0] and previous_accuracy > 0.9) if difference == "classes" else not plugin.shares_with
    )


def test_river_detector_controls_concept_creation(factory):
    without_detection = ConceptPoolPlugin(detector=drift.NoDrift())
    with_adwin = ConceptPoolPlugin(detector=drift.ADWIN())
    for plugin in without_detection, with_adwin:
        factory.create_strategy(plugin).train(factory.create_visits((0, 1), row_count=800))
    assert (len(without_detection.concepts), len(with_adwin.concepts)) == (1, 2)


def test_invalid_arguments_and_inputs_raise(factory):
    invalid_options = (
        ("mem_size", 0),
        ("mem_size", 2.5),
        ("batch_size_mem", -1),
        ("extra_steps", -1),
        ("max_concepts", 1),
    )
    for option, value in (*invalid_options, ("budget", 3)):
        with pytest.raises(ValueError, match=option):
            ConceptPoolPlugin(**{option: value})
    tasks = as_benchmark("sine", test_rows=0, task_labels=True).train_stream
    with pytest.raises(TypeError, match="single-head"):
        factory.create_strategy(ConceptPoolPlugin(), model=MTSimpleMLP(8, 8)).train(tasks)
    X, y = factory.create_rows(0, 20)
    with pytest.raises(ValueError, match="one class index per row"):
        factory.create_strategy(ConceptPoolPlugin()).train(
            factory.create_stream([factory.create_dataset(X, y.float())])
        )
    with pytest.raises(ValueError, match="shape of the first"):
        factory.create_strategy(ConceptPoolPlugin()).train(
            factory.create_stream([factory.create_dataset(X, y), factory.create_dataset(X[:, None], y)])
        )
    with pytest.raises(ValueError, match="no concept 7"):
        ConceptPoolPlugin().predict(factory.create_strategy(), X, 7)


def test_missing_extra_raises_with_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "ocl_recur.avalanche")
    monkeypatch.setitem(sys.modules, "avalanche", None)
    with pytest.raises(ImportError, match=r"pip install .*\[avalanche\]"):
        importlib.import_module("ocl_recur.avalanche")
