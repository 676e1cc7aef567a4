import os
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

os.environ.setdefault("WANDB_MODE", "disabled")
collect_ignore_glob = [] if find_spec("avalanche") else ["test_*.py"]


class Factory:
    """Creates small benchmarks and strategies. Avalanche is imported lazily, because it is an optional dependency."""

    @staticmethod
    def create_rows(concept, row_count, seed=0, class_count=4, input_shift=0.0):
        """Return Gaussian clusters. Each concept rotates the labels by one, and adds `input_shift` to one feature."""
        generator = torch.Generator().manual_seed(seed)
        clusters = torch.randint(class_count, (row_count,), generator=generator)
        X = torch.randn(row_count, 8, generator=generator) * 0.6 + 2 * torch.eye(8)[clusters]
        X[:, -1] += input_shift * concept
        return X, (clusters + concept) % class_count

    @staticmethod
    def create_dataset(X, y, tasks=None):
        from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute, TaskLabels
        from avalanche.benchmarks.utils.classification_dataset import TaskAwareClassificationDataset

        attributes = [DataAttribute(y.tolist(), "targets"), *([] if tasks is None else [TaskLabels(tasks)])]
        dataset_class = AvalancheDataset if tasks is None else TaskAwareClassificationDataset
        return dataset_class([TensorDataset(X, y)], data_attributes=attributes)

    def create_stream(self, datasets, concepts=None):
        from avalanche.benchmarks import benchmark_from_datasets, with_classes_timeline

        stream = with_classes_timeline(benchmark_from_datasets(train=datasets)).train_stream
        for experience, concept in zip(stream, concepts or [], strict=False):
            experience.concept = concept
        return stream

    def create_visits(self, order=(0, 1, 0, 1), row_count=400, seed=0, **options):
        return self.create_stream(
            [
                self.create_dataset(*self.create_rows(concept, row_count, seed + index, **options))
                for index, concept in enumerate(order)
            ],
            order,
        )

    @staticmethod
    def create_strategy(*plugins, metrics=(), model=None, optimizer=None, loggers=(), strategy_class=None, **options):
        from avalanche.training import Naive
        from avalanche.training.plugins import EvaluationPlugin

        torch.manual_seed(0)
        model = model or nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
        return (strategy_class or Naive)(
            model=model,
            optimizer=optimizer or torch.optim.Adam(model.parameters(), lr=0.01),
            plugins=list(plugins),
            evaluator=EvaluationPlugin(*metrics, loggers=list(loggers)),
            **{"criterion": nn.CrossEntropyLoss(), "train_mb_size": 10, "eval_mb_size": 50} | options,
        )

    @staticmethod
    def create_replay_plugin(size=200):
        from avalanche.training.plugins import ReplayPlugin
        from avalanche.training.storage_policy import ReservoirSamplingBuffer

        return ReplayPlugin(size, storage_policy=ReservoirSamplingBuffer(size))

    @staticmethod
    def compute_accuracy(logits, y):
        return (logits.argmax(dim=1) == y).float().mean().item()


@pytest.fixture
def factory():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield Factory()
    torch.set_num_threads(thread_count)
