"""Saving and loading strategies that contain the plugin."""

import pickle
from pathlib import Path

import pytest
import torch
from avalanche.checkpointing import maybe_load_checkpoint, save_checkpoint
from avalanche.evaluation.metrics import accuracy_metrics

from ocl_recur.avalanche import ConceptPoolPlugin, RecurrenceMetrics
from ocl_recur.avalanche.format1 import load_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:No loggers", "ignore:Call to deprecated")
FORMAT_1_CHECKPOINT = Path(__file__).with_name("format-1.pkl")
"""Saved by 0.1.0 after two epochs on each experience of `factory.create_visits((0, 1, 0), 305, input_shift=4.0)`."""
FORMAT_1_PREDICTIONS = Path(__file__).with_name("format-1-predictions.pt")
"""That plugin's logits under each concept for `factory.create_rows(0, 20, seed=9)`, and its metric's accuracy."""


def create_pool_strategy(factory, **options):
    metrics = [RecurrenceMetrics(), accuracy_metrics(experience=True)]
    return factory.create_strategy(ConceptPoolPlugin(), metrics=metrics, **options)


def get_decisions(plugin):
    return [(event.kind, event.target) for event in plugin.events]


@pytest.mark.parametrize("serializer", ["pickle", "checkpoint"])
def test_resumed_run_matches_uninterrupted_run(factory, serializer, tmp_path):
    stream, original = factory.create_visits(row_count=405), create_pool_strategy(factory)
    original.train(stream[:2])
    original.eval(stream[0])
    if serializer == "pickle":
        restored = create_pool_strategy(factory)
        restored.model, restored.optimizer, restored.plugins[0] = pickle.loads(
            pickle.dumps((original.model, original.optimizer, original.plugins[0]))
        )
    else:
        save_checkpoint(original, tmp_path / "run.pkl")
        restored, experience_count = maybe_load_checkpoint(create_pool_strategy(factory), tmp_path / "run.pkl")
        assert experience_count == 2 and restored.evaluator.metrics[0].pool_plugin is restored.plugins[0]
        assert type(restored.optimizer) is torch.optim.Adam
    for strategy in original, restored:
        strategy.train(stream[2:], shuffle=False)
    assert get_decisions(restored.plugins[0]) == [("evolve", 1), ("devolve", 0), ("devolve", 1)]
    assert original.plugins[0].events == restored.plugins[0].events
    torch.testing.assert_close(original.model.state_dict(), restored.model.state_dict(), rtol=0, atol=0)


def test_format_1_checkpoint_loads_resumes_and_saves_again(factory, tmp_path):
    strategy, experience_count = load_checkpoint(create_pool_strategy(factory), FORMAT_1_CHECKPOINT)
    plugin = strategy.plugins[0]
    metric = strategy.evaluator.metrics[0]
    expected_logits, accuracy = torch.load(FORMAT_1_PREDICTIONS)
    assert (
        type(plugin) is ConceptPoolPlugin and metric.pool_plugin is plugin and metric.result()["accuracy"] == accuracy
    )
    assert (experience_count, plugin.rows_seen, plugin.concept) == (3, 915, 0) and get_decisions(plugin) == [
        ("evolve", 1),
        ("devolve", 0),
    ]
    assert [concept.visits for concept in plugin.concepts] == [2, 1] and str(plugin.events[0])
    torch.testing.assert_close(
        [plugin.predict(strategy, factory.create_rows(0, 20, seed=9)[0], concept) for concept in (0, 1)],
        expected_logits,
    )
    assert [plugin.identify(factory.create_rows(concept, 20, input_shift=4.0)[0]) for concept in (0, 1)] == [0, 1]
    scores = strategy.eval(factory.create_visits((0, 1), seed=50, input_shift=4.0))
    assert min(score for name, score in scores.items() if name.startswith("Top1")) > 0.9

    save_checkpoint(strategy, tmp_path / "run.pkl")
    strategy, _ = maybe_load_checkpoint(create_pool_strategy(factory), tmp_path / "run.pkl")
    strategy.train(factory.create_visits((0, 1, 0), seed=20, input_shift=4.0))
    assert get_decisions(strategy.plugins[0])[2:] == [("devolve", 1), ("devolve", 0)]
