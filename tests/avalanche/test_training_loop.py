"""Behaviour of Avalanche's training loop and of torch that could silently corrupt the plugin's state or metrics."""

import copy

import pytest
import torch
from avalanche.benchmarks import split_online_stream, with_classes_timeline
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import IncrementalClassifier
from avalanche.training import DER, MER, Cumulative
from avalanche.training.plugins import LRSchedulerPlugin, ReplayPlugin
from torch import nn

from ocl_recur.avalanche import ConceptPoolPlugin, PrequentialAccuracy, RecurrenceMetrics

pytestmark = pytest.mark.filterwarnings("ignore:No loggers", "ignore:Call to deprecated")


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def get_event_kinds(plugin):
    return [event.kind for event in plugin.events]


def create_batch_norm_model():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))


def test_weights_change_only_after_update(factory):
    is_unchanged = []

    class RecorderPlugin:
        def before_forward(self, strategy, **kwargs):
            self.before = strategy.model[0].weight.clone()

        def before_update(self, strategy, **kwargs):
            is_unchanged.append(torch.equal(self.before, strategy.model[0].weight))

    factory.create_strategy(RecorderPlugin(), plugin := ConceptPoolPlugin()).train(factory.create_visits())
    assert "devolve" in get_event_kinds(plugin) and len(is_unchanged) >= 160 and all(is_unchanged)


def test_state_is_restored_in_place_and_stored_outside_module(factory):
    strategy = factory.create_strategy(plugin := ConceptPoolPlugin())
    model, weights, names = strategy.model, list(strategy.model.parameters()), list(strategy.model.state_dict())
    stream = factory.create_visits((0, 1, 0, 0))
    strategy.train(stream[:3])
    assert (
        get_event_kinds(plugin) == ["evolve", "devolve"]
        and strategy.model is model
        and list(model.state_dict()) == names
    )
    assert list(map(id, strategy.optimizer.param_groups[0]["params"])) == list(map(id, weights))
    assert list(map(id, model.parameters())) == list(map(id, weights))
    before = weights[0].clone()
    strategy.train(stream[3])
    assert not torch.equal(before, weights[0])


def test_buffers_and_optimizer_state_are_restored_without_modifying_snapshot(factory):
    strategy = factory.create_strategy(plugin := ConceptPoolPlugin(extra_steps=0), model=create_batch_norm_model())
    stream = factory.create_visits((0, 1, 0), input_shift=4.0)
    strategy.train(stream[:2])
    stored = plugin.pool.store[0].model.state
    expected = copy.deepcopy(stored)
    strategy.train(stream[2])
    assert plugin.concept == 0
    assert_identical(vars(stored), vars(expected))
    # Restoring the state discards the other concept's 40 steps out of 120.
    assert 70 < strategy.optimizer.state[strategy.model[0].weight]["step"] <= 82
    assert 70 < strategy.model[1].num_batches_tracked <= 82


def test_restoring_preserves_scheduled_learning_rate(factory):
    model = nn.Linear(8, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = LRSchedulerPlugin(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), False, False)
    factory.create_strategy(plugin := ConceptPoolPlugin(), scheduler, model=model, optimizer=optimizer).train(
        factory.create_visits()
    )
    assert "devolve" in get_event_kinds(plugin) and optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.9**4)


def test_frozen_backbone_is_not_stored(factory):
    model = nn.Sequential(nn.Linear(8, 32).requires_grad_(False), nn.Linear(32, 4))
    factory.create_strategy(plugin := ConceptPoolPlugin(), model=model).train(factory.create_visits())
    assert list(plugin.pool.store[0].model.state.tensors) == ["1.weight", "1.bias"]


@pytest.mark.parametrize("is_frozen_first", [True, False])
def test_stored_concepts_survive_freezing_or_unfreezing_a_layer(factory, is_frozen_first):
    model = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 4))
    strategy = factory.create_strategy(plugin := ConceptPoolPlugin(), model=model)
    for index, experience in enumerate(factory.create_visits((0, 1, 2, 2, 3, 0))):
        model[0].requires_grad_((index >= 2) == is_frozen_first)
        strategy.train(experience)
        for concept in plugin.concepts:
            X, y = factory.create_rows(concept.id, 200, seed=9)
            assert factory.compute_accuracy(plugin.predict(strategy, X, concept.id), y) > 0.9
    assert len(plugin.concepts) == 4


@pytest.mark.parametrize("with_pool", [False, True])
def test_metrics_score_in_evaluation_mode(factory, with_pool):
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4, momentum=0.0), nn.Dropout(0.9))
    metric, (X, y) = RecurrenceMetrics(), factory.create_rows(0, 100)
    plugins, optimizer = [ConceptPoolPlugin()] * with_pool, torch.optim.SGD(model.parameters(), lr=0.0)
    strategy = factory.create_strategy(*plugins, metrics=[metric], model=model, optimizer=optimizer)
    strategy.train(factory.create_stream([factory.create_dataset(X, y)]), shuffle=False)
    assert metric.trace_columns["y_pred"] == model.eval()(X).argmax(dim=1).tolist()


@pytest.mark.parametrize(
    ("variant", "options", "arguments", "row_count"),
    [
        ("replay", {}, {}, 45),
        ("replay", {"train_epochs": 3}, {}, 45),
        ("replay", {}, {"drop_last": True}, 40),
        ("replay", {}, {"shuffle": False}, 45),
        ("other sizes", {}, {}, 45),
        ("tasks", {}, {}, 45),
        ("online", {"train_epochs": 2}, {}, 45),
    ],
)
def test_only_first_occurrence_of_row_is_counted(factory, variant, options, arguments, row_count):
    # Each row has a unique label, so the trace's labels show which rows were counted.
    tasks = [0] * 33 + [1] * 12 if variant == "tasks" else None
    stream = factory.create_stream(
        [factory.create_dataset(torch.randn(45, 8), torch.arange(45) + 45 * i, tasks) for i in range(3)]
    )
    for experience in stream if tasks else ():
        experience.task_labels = [0, 1]
    replay = {"tasks": [], "other sizes": [ReplayPlugin(30, batch_size=7, batch_size_mem=3)]}.get(
        variant, [factory.create_replay_plugin()]
    )
    plugin, metric = ConceptPoolPlugin(), RecurrenceMetrics()
    strategy = factory.create_strategy(plugin, *replay, metrics=[metric], model=nn.Linear(8, 135), **options)
    strategy.train(split_online_stream(stream, 10) if variant == "online" else stream, **arguments)
    counted_labels = metric.trace_columns["y"]
    assert len(set(counted_labels)) == len(counted_labels) == plugin.rows_seen == 3 * row_count
    assert [label // 45 for label in counted_labels] == sorted([0, 1, 2] * row_count)


def test_prediction_is_recorded_before_row_is_learned(factory):
    stream = factory.create_stream([factory.create_dataset(5 * torch.eye(100), torch.randint(10, (100,)))])
    metric, model = PrequentialAccuracy(), nn.Linear(100, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    factory.create_strategy(
        ConceptPoolPlugin(), metrics=[metric], model=model, optimizer=optimizer, train_epochs=2
    ).train(stream)
    X, y = next(iter(torch.utils.data.DataLoader(stream[0].dataset, 100)))
    assert metric.result() < 0.25 and factory.compute_accuracy(model(X), y) > 0.95


def test_avalanche_metrics_exclude_replayed_rows(factory):
    metric = PrequentialAccuracy()
    strategy = factory.create_strategy(ConceptPoolPlugin(), metrics=[metric, accuracy_metrics(epoch=True)])
    logged = strategy.train(factory.create_visits((0,)))
    assert logged["Top1_Acc_Epoch/train_phase/train_stream"] == pytest.approx(metric.result())


def test_default_replay_buffer_stops_updating_on_online_experiences(factory):
    stream = split_online_stream(
        factory.create_stream([factory.create_dataset(torch.randn(400, 8), torch.arange(400))]), 10, shuffle=False
    )
    newest_labels = []
    for replay in ReplayPlugin(10), factory.create_replay_plugin(10):
        factory.create_strategy(replay, model=nn.Linear(8, 400)).train(stream)
        newest_labels.append(max(replay.storage_policy.buffer.targets))
    assert newest_labels[0] < 100 < newest_labels[1]


@pytest.mark.parametrize("online", [False, True])
def test_stored_states_support_head_growing_in_training_or_eval(factory, online):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), IncrementalClassifier(16))
    strategy = factory.create_strategy(plugin := ConceptPoolPlugin(), model=model)
    stream = factory.create_visits((0, 1), input_shift=4.0)
    strategy.train(with_classes_timeline(split_online_stream(stream, 10, seed=0)) if online else stream)
    X, y = factory.create_rows(0, 200, seed=9)
    before = plugin.predict(strategy, X, 0)
    strategy.eval(factory.create_visits((0,), class_count=6))
    assert_identical(plugin.predict(strategy, X, 0)[:, :4].argmax(dim=1), before.argmax(dim=1))

    # The old concept returns with one row of a new class, whose output unit must then be enabled.
    X, y = factory.create_rows(0, 400, seed=7)
    y[-1] = 6
    strategy.train(factory.create_stream([factory.create_dataset(X, y)]), shuffle=False)
    assert plugin.concept == 0 and factory.compute_accuracy(model(X), y) > 0.9
    assert model[2].active_units.tolist() == [1, 1, 1, 1, 0, 0, 1]


def test_eval_within_epoch_does_not_change_training_state(factory):
    test_stream, results = factory.create_visits((0, 1), row_count=50, seed=50, input_shift=4.0), []

    class PeriodicEvalPlugin:
        def after_training_iteration(self, strategy, **kwargs):
            if strategy.clock.train_iterations % 7 == 0:
                with torch.random.fork_rng():  # Avalanche's loaders use the global generator
                    strategy.eval(test_stream)

    for other_plugins in [], [PeriodicEvalPlugin()]:
        torch.manual_seed(0)
        strategy = factory.create_strategy(
            *other_plugins, plugin := ConceptPoolPlugin(), model=create_batch_norm_model()
        )
        strategy.train(factory.create_visits(input_shift=4.0))
        results.append((plugin.events, strategy.model.state_dict(), strategy.optimizer.state_dict()["state"]))
    assert len(results[0][0]) == 3 and results[0][0] == results[1][0]
    assert_identical(results[0][1:], results[1][1:])


def test_stored_states_predict_correctly_under_autocast(factory):
    strategy, (X, y) = factory.create_strategy(plugin := ConceptPoolPlugin()), factory.create_rows(0, 100, seed=9)
    strategy.train(factory.create_visits())
    with torch.autocast("cpu"):
        outputs = strategy.model(X), plugin.predict(strategy, X, 0), strategy.model(X)
    assert [round(factory.compute_accuracy(logits, y)) for logits in outputs] == [0, 1, 0]


def test_plugin_does_not_change_global_rng_state(factory):
    states = []
    for plugins in [], [ConceptPoolPlugin()]:
        factory.create_strategy(*plugins).train(factory.create_visits())
        states.append(torch.get_rng_state())
    assert_identical(*states)


def test_routing_ignores_test_labels_and_task_labels(factory):
    outputs = []

    class RecorderPlugin:
        def after_eval_iteration(self, strategy, **kwargs):
            outputs.append(strategy.mb_output)

    strategy = factory.create_strategy(ConceptPoolPlugin(), RecorderPlugin())
    strategy.train(factory.create_visits(input_shift=4.0))
    X, y = factory.create_rows(0, 50, seed=9)
    strategy.eval(
        factory.create_stream(
            [factory.create_dataset(X, y, [0] * 50), factory.create_dataset(X, (y + 1) % 4, [1] * 50)]
        )
    )
    assert_identical(*outputs)
    assert factory.compute_accuracy(outputs[0], y) > 0.8  # the active state misclassifies nearly all


def test_callbacks_accept_loader_arguments_and_generator_needs_eval_streams(factory):
    strategy = factory.create_strategy(plugin := ConceptPoolPlugin())
    strategy.train(iter(factory.create_visits(row_count=50)))
    assert plugin.rows_seen == 0
    strategy.train(iter(factory.create_visits(row_count=50)), eval_streams=[], num_workers=0, pin_memory=False)
    strategy.eval(factory.create_visits(row_count=50), num_workers=0)
    assert plugin.rows_seen == 200


def test_metrics_handle_rows_prepended_by_der(factory):
    def predictions_match_model(*plugins):
        X, y = factory.create_rows(0, 200)
        stream = factory.create_stream(
            [factory.create_dataset(X, y, [0] * 200), factory.create_dataset(X, torch.full_like(y, 3), [0] * 200)]
        )
        metric, model = RecurrenceMetrics(), nn.Linear(8, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        factory.create_strategy(*plugins, metrics=[metric], strategy_class=DER, model=model, optimizer=optimizer).train(
            stream, shuffle=False
        )
        return metric.trace_columns["y_pred"] == 2 * model(X).argmax(dim=1).tolist()

    assert (
        predictions_match_model()
        and predictions_match_model(ConceptPoolPlugin(batch_size_mem=0))
        and predictions_match_model(ConceptPoolPlugin())
    )


def test_strategy_that_mixes_old_rows_into_dataset_raises(factory):
    with pytest.raises(ValueError, match="mixes old rows"):
        factory.create_strategy(metrics=[PrequentialAccuracy()], strategy_class=Cumulative).train(
            factory.create_visits(row_count=20)
        )


def test_strategy_without_after_forward_is_scored_but_rejects_the_plugin(factory):
    stream = factory.create_stream([factory.create_dataset(*factory.create_rows(0, 40), [0] * 40)])
    with pytest.raises(TypeError, match="after_forward"):
        factory.create_strategy(ConceptPoolPlugin(), strategy_class=MER).train(stream)
    factory.create_strategy(metrics=[metric := PrequentialAccuracy()], strategy_class=MER).train(stream)
    assert metric.row_count == 40
