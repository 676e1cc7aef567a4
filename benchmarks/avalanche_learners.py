"""The learners against Avalanche's strategies, on the same stream, network, memory and number of steps.

    python benchmarks/avalanche_learners.py [LEARNER ...] [--seeds N]

The stream is `fashion-split` with 1,000 images a task, in one pass. Each cell is the final accuracy on all ten classes.
Avalanche is given the task boundaries. In the same recipe, a learner has Avalanche's optimizer and augmentation, and no
weight averaging, pixel centring, label smoothing or logit adjustment.
"""

import argparse
import logging
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from avalanche.benchmarks import CLScenario
from avalanche.models import SCRModel
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from avalanche.training.supervised import DER, ER_ACE, SCR
from tables import print_table
from torch import Tensor, nn
from torch.nn import functional

from ocl_recur import PoolClassifier
from ocl_recur.avalanche import as_benchmark
from ocl_recur.streams import Scenario
from ocl_recur.streams.scenarios.catalog import read_toml, resolve_scenario_path

STRATEGIES = {"er": Naive, "er-ace": ER_ACE, "der++": DER, "scr": SCR}
ROWS_PER_TASK, TEST_ROWS_PER_TASK = 1000, 500
MEMORY, BATCH_SIZE, REPLAY_BATCH_SIZE = 500, 10, 32
EMBEDDING_SIZE, PROJECTION_SIZE, MAX_SHIFT = 64, 128, 2
PLAIN_NETWORK_OPTIONS = {"averaging": 1, "centering": False, "smoothing": 0, "logit_adjustment": 0}
create_optimizer = partial(torch.optim.Adam, lr=0.001)


def create_cnn() -> nn.Sequential:
    def create_stage(in_channels: int, out_channels: int) -> list[nn.Module]:
        return [nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1), nn.BatchNorm2d(out_channels), nn.ReLU()]

    hidden_layer = [nn.Flatten(), nn.Linear(32 * 7 * 7, EMBEDDING_SIZE), nn.ReLU()]
    return nn.Sequential(*create_stage(1, 16), *create_stage(16, 32), *hidden_layer, nn.Linear(EMBEDDING_SIZE, 10))


def shift_images(images: Tensor) -> Tensor:
    """Return SCR's second view: the batch at a random offset."""
    return images.roll(torch.randint(-MAX_SHIFT, MAX_SHIFT + 1, (2,)).tolist(), dims=(2, 3))


class Normalize(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return functional.normalize(features)


def load_benchmark(seed: int) -> CLScenario:
    config = read_toml(resolve_scenario_path("fashion-split"))
    config["schedule"]["rows"] = ROWS_PER_TASK
    return as_benchmark(Scenario.from_dict(config, seed=seed), test_rows=TEST_ROWS_PER_TASK)


def collect_tensors(stream: Iterable) -> tuple[Tensor, Tensor]:
    X, y, _ = zip(*(row for experience in stream for row in experience.dataset), strict=True)
    return torch.stack(X), torch.as_tensor(y)


def train_avalanche(learner: str, benchmark: CLScenario, seed: int) -> nn.Module:
    """Return the network, in evaluation mode, that Avalanche's strategy for `learner` has trained."""
    torch.manual_seed(seed)
    model: nn.Module = create_cnn()
    arguments = {"mem_size": MEMORY, "batch_size_mem": REPLAY_BATCH_SIZE}
    if learner == "er":
        arguments = {"plugins": [ReplayPlugin(**arguments)]}
    elif learner == "scr":
        hidden_layer = nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE), nn.ReLU()
        projection = nn.Sequential(*hidden_layer, nn.Linear(EMBEDDING_SIZE, PROJECTION_SIZE), Normalize())
        model, arguments = SCRModel(model[:-1], projection), arguments | {"augmentations": shift_images}
    strategy = STRATEGIES[learner](
        model=model,
        optimizer=create_optimizer(model.parameters()),
        train_mb_size=BATCH_SIZE,
        eval_mb_size=MEMORY,
        evaluator=EvaluationPlugin(),
        **arguments,
    )
    strategy.train(benchmark.train_stream, eval_streams=[], shuffle=False)
    return model.eval()


def measure_accuracies(learner: str, seed: int) -> list[float]:
    """Return the final accuracy in percent of Avalanche, of `learner` in the same recipe, and with its defaults."""
    benchmark = load_benchmark(seed)
    (X, y), (test_X, test_y) = collect_tensors(benchmark.train_stream), collect_tensors(benchmark.test_stream)
    predictions = [train_avalanche(learner, benchmark, seed)(test_X).argmax(dim=1).numpy()]
    same_recipe = {"optimizer": create_optimizer, "augmentation": shift_images if learner == "scr" else None}
    for arguments, network_options in ((same_recipe, PLAIN_NETWORK_OPTIONS), ({}, {})):
        model = PoolClassifier(
            seed,
            method="replay",
            learner=learner,
            module=create_cnn,
            memory=MEMORY,
            batch_size=BATCH_SIZE,
            replay_batch_size=REPLAY_BATCH_SIZE,
            options={"steps": 1, "network": network_options},
            **arguments,
        )
        model.learn_many(X, y)
        predictions.append(model.predict_many(test_X, concept="any"))
    return [100 * np.mean(labels == test_y.numpy()) for labels in predictions]


def compute_table_rows(learners: list[str], seed_count: int) -> Iterator[list[str]]:
    for learner in learners:
        accuracies = np.array([measure_accuracies(learner, seed) for seed in range(seed_count)])
        yield [f"`{learner}`", *(f"{column.mean():.1f} ± {column.std():.1f}" for column in accuracies.T)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("learners", nargs="*", default=list(STRATEGIES))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.captureWarnings(True)  # Avalanche warns at every experience, and resets the filters to do so
    print_table(
        ["learner", "Avalanche", "same recipe", "default recipe"], compute_table_rows(options.learners, options.seeds)
    )
