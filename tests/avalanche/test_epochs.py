"""Training for several epochs on each experience."""

import numpy as np
import pytest
import torch
from avalanche.evaluation.metrics import StreamAccuracy
from avalanche.training.plugins import ReplayPlugin
from torch import nn

from ocl_recur.avalanche import ConceptPoolPlugin, PrequentialAccuracy, as_benchmark
from ocl_recur.streams import Scenario

pytestmark = pytest.mark.filterwarnings("ignore:No loggers", "ignore:Call to deprecated")
SEEDS = range(3)
MEMORY_SIZE = 400
INCREMENTS = {
    "domains": [{}, {"rotate": 90}, {"rotate": 180}],
    "classes": [{"shares": {first: 0.5, first + 1: 0.5}} for first in range(0, 10, 2)],
}


def run_experiment(factory, increments, seed, plugin):
    """Return the prequential and the final accuracy of a small CNN, with `eval` after each experience."""
    concepts = INCREMENTS[increments]
    schedule = {"visits": 1, "rows": 1800 // len(concepts)}
    scenario = Scenario(source={"generator": "digits"}, concepts=concepts, schedule=schedule, seed=seed)
    benchmark, metrics = as_benchmark(scenario, test_rows=150), [PrequentialAccuracy(), StreamAccuracy()]
    torch.manual_seed(seed)
    layers = nn.Conv2d(1, 8, 5, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.LazyLinear(10)
    sizes = {"train_epochs": 3, "train_mb_size": 32, "eval_mb_size": 150}
    strategy = factory.create_strategy(plugin, model=nn.Sequential(*layers), metrics=metrics, **sizes)
    for experience in benchmark.train_stream:
        strategy.train(experience)
        strategy.eval(benchmark.test_stream)
    return np.array([metric.result() for metric in metrics])


@pytest.mark.parametrize(("increments", "min_final_gain"), [("domains", 0.03), ("classes", 0.0)])
def test_plugin_outperforms_replay_at_equal_memory(factory, increments, min_final_gain):
    """The CNN has one hidden layer, so each concept has its own state. On classes, replay already has about 0.95."""
    gains = [
        run_experiment(factory, increments, seed, ConceptPoolPlugin(budget=MEMORY_SIZE, seed=seed))
        - run_experiment(factory, increments, seed, ReplayPlugin(MEMORY_SIZE))
        for seed in range(4)
    ]
    prequential_gain, final_gain = np.mean(gains, axis=0)
    assert prequential_gain > 0.15 and final_gain > min_final_gain


def test_stored_state_is_that_of_last_epoch(factory):
    strategy = factory.create_strategy(plugin := ConceptPoolPlugin(), train_epochs=3)
    (first, second), (X, _) = factory.create_visits((0, 1)), factory.create_rows(0, 50, seed=9)
    strategy.train(first)
    expected_logits = strategy.model(X)
    strategy.train(second)
    assert plugin.concept == 1
    torch.testing.assert_close(plugin.predict(strategy, X, 0), expected_logits)


@pytest.mark.parametrize("seed", SEEDS)
def test_concept_learned_only_in_later_epochs_is_reactivated(factory, seed):
    def create_rows(concept, generator):
        y = torch.randint(20, (200,), generator=generator)
        return 3 * torch.eye(20)[y] + 0.3 * torch.randn(200, 20, generator=generator), (y + concept) % 20

    generator = torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)
    plugin, model = ConceptPoolPlugin(seed=seed), nn.Linear(20, 20)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03)
    strategy = factory.create_strategy(plugin, model=model, optimizer=optimizer, train_epochs=60, train_mb_size=50)
    strategy.train(
        factory.create_stream([factory.create_dataset(*create_rows(concept, generator)) for concept in (0, 1, 0, 1)])
    )
    assert [(event.kind, event.target) for event in plugin.events] == [("evolve", 1), ("devolve", 0), ("devolve", 1)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_later_epochs_do_not_mix_two_concepts_of_one_experience(factory, seed, shuffle):
    visits = [
        factory.create_rows(concept, row_count, seed + concept, input_shift=4.0 * shuffle)
        for concept, row_count in ((0, 600), (1, 300))
    ]
    strategy = factory.create_strategy(plugin := ConceptPoolPlugin(seed=seed), train_epochs=4)
    strategy.train(
        factory.create_stream([factory.create_dataset(*map(torch.cat, zip(*visits, strict=True)))]), shuffle=shuffle
    )
    assert len(plugin.concepts) == 2 - shuffle
    for concept in 0, 1:
        X, y = factory.create_rows(concept, 200, seed=9, input_shift=4.0 * shuffle)
        assert factory.compute_accuracy(plugin.predict(strategy, X, "any" if shuffle else concept), y) > 0.9


@pytest.mark.parametrize(("rows_per_class", "max_concepts"), [(15, 32), (100, 4)], ids=["undetected", "evicted"])
def test_classes_without_their_own_concept_are_retained(factory, rows_per_class, max_concepts):
    """Each experience has 2 of 30 classes. Either most are too short for detection, or `max_concepts` is too low."""

    def create_class_rows(classes, row_count):
        y = classes.repeat(row_count)
        return 3 * torch.eye(30)[y] + 0.5 * torch.randn(len(y), 30), y

    def compute_final_accuracy(seed):
        torch.manual_seed(seed)
        parts = zip(torch.arange(30).split(2), [100] * 3 + [rows_per_class] * 12, strict=True)
        stream = factory.create_stream([factory.create_dataset(*create_class_rows(*part)) for part in parts])
        X, y = create_class_rows(torch.arange(30), 20)
        plugin = ConceptPoolPlugin(budget=240, max_concepts=max_concepts, seed=seed)
        strategy = factory.create_strategy(plugin, model=nn.Linear(30, 30), train_epochs=2, train_mb_size=32)
        strategy.train(stream)
        assert len(plugin.concepts) < 10
        return factory.compute_accuracy(plugin.predict(strategy, X), y)

    assert np.mean([compute_final_accuracy(seed) for seed in range(5)]) > 0.8
