"""The Avalanche strategies behind the fixtures. Like `stored_models`, this uses only the documented interface."""

import torch
from avalanche.benchmarks import benchmark_from_datasets, with_classes_timeline
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from river import drift
from torch import nn
from torch.utils.data import TensorDataset

from ocl_recur.avalanche import ConceptPoolPlugin, PrequentialAccuracy, RecurrenceMetrics
from ocl_recur.methods.parts.detectors import PageHinkley

RESUMED_CONCEPTS = (0, 1, 0)
STRATEGIES = {
    # Name: the plugin's arguments, the number of epochs, and the concepts of the experiences before the checkpoint.
    "default": ({"mem_size": 150}, 2, (0, 1, 0)),
    "options": ({"budget": 400, "batch_size_mem": 16, "extra_steps": 2, "detector": PageHinkley()}, 1, (0, 1)),
    "river-detector": ({"mem_size": 100, "detector": drift.ADWIN(), "seed": 3}, 1, (0, 1)),
    "untrained": ({}, 1, ()),
}


def create_rows(concept, row_count, seed):
    """Return four clusters. Each concept rotates the labels by one, and shifts the last feature."""
    generator = torch.Generator().manual_seed(seed)
    clusters = torch.randint(4, (row_count,), generator=generator)
    X = torch.randn(row_count, 8, generator=generator) * 0.6 + 2 * torch.eye(8)[clusters]
    X[:, -1] += 4.0 * concept
    return X, (clusters + concept) % 4


def create_experiences(concepts, seed):
    visits = [create_rows(concept, 305, seed + index) for index, concept in enumerate(concepts)]
    datasets = [
        AvalancheDataset([TensorDataset(X, y)], data_attributes=[DataAttribute(y.tolist(), "targets")])
        for X, y in visits
    ]
    experiences = with_classes_timeline(benchmark_from_datasets(train=datasets)).train_stream
    for experience, concept in zip(experiences, concepts, strict=True):
        experience.concept = concept
    return experiences


def create_strategy(name):
    arguments, epoch_count, _ = STRATEGIES[name]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    return Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=0.01),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=10,
        train_epochs=epoch_count,
        plugins=[ConceptPoolPlugin(**arguments)],
        evaluator=EvaluationPlugin(RecurrenceMetrics(), PrequentialAccuracy(), loggers=[]),
    )


def create_trained_strategy(name):
    strategy, concepts = create_strategy(name), STRATEGIES[name][2]
    if concepts:
        strategy.train(create_experiences(concepts, seed=0), shuffle=False)
    return strategy


def query_strategy(strategy):
    """Return, as JSON data, what the documented interface reports about the plugin and the metrics."""
    plugin, (recurrence_metrics, accuracy) = strategy.plugins[0], strategy.evaluator.metrics
    X = torch.cat([create_rows(concept, 6, seed=9)[0] for concept in (0, 1)])
    return {
        "rows_seen": plugin.rows_seen,
        "stored_rows": plugin.stored_rows,
        "concept": plugin.concept,
        "shares_with": plugin.shares_with,
        "concepts": [[info.id, info.rows, info.visits, info.last_visit, info.accuracy] for info in plugin.concepts],
        "events": [[event.kind, event.row, event.source, event.target] for event in plugin.events],
        "identified": [plugin.identify(rows) for rows in X.chunk(2)],
        "accuracies": [accuracy.result(), (recurrence_metrics.result() or {}).get("accuracy")],
        "predictions": plugin.predict(strategy, X).softmax(dim=1).tolist(),
        "predictions_by_concept": [plugin.predict(strategy, X, info.id).tolist() for info in plugin.concepts],
    }


def resume_strategy(strategy):
    """Train on further experiences. Return the accuracy on all rows, and the last concept's id."""
    strategy.train(create_experiences(RESUMED_CONCEPTS, seed=20), shuffle=False)
    return strategy.evaluator.metrics[1].result(), strategy.plugins[0].concept
