"""The plugin against `ReplayPlugin` in an ordinary experiment: several epochs, and `eval` after each experience.

    python benchmarks/avalanche_plugin.py [SCENARIO ...] [--seeds N] [--optimizer sgd:0.1] [--epochs N] [--online]
                                          [--model cnn]

Each cell is the test-then-train accuracy and the final accuracy on the test stream, as means over the seeds.
"""

import argparse
import logging
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from avalanche.benchmarks import CLScenario, split_online_stream
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import StreamAccuracy
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from avalanche.training.storage_policy import ReservoirSamplingBuffer
from avalanche.training.templates import SupervisedTemplate
from torch import nn

from ocl_recur.avalanche import ConceptPoolPlugin, PrequentialAccuracy, as_benchmark
from ocl_recur.avalanche.augmenter import ImageAugmenter
from ocl_recur.avalanche.averaged_weights import AveragedWeights
from ocl_recur.avalanche.minibatch import find_new_row_indices
from ocl_recur.avalanche.model_state import StrategyModel
from ocl_recur.rows import Rows
from ocl_recur.streams import load_scenario

SCENARIOS = ["fashion-split", "fashion-split-repeating", "fashion-rotated", "fashion-corrupted", "fashion-relabelled"]
BATCH_SIZE = 32
ONLINE_BATCH_SIZE = 10  # rows of an online experience, which is one minibatch
TEST_ROWS_PER_CONCEPT, TEST_BATCH_SIZE = 500, 250
HIDDEN_SIZE = 100  # small, so that each method's overhead dominates the time
CNN_CHANNELS = 16, 32
BUFFER_SIZE = 2000  # stored rows in total
OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}


class Method(NamedTuple):
    plugin_factories: list[Callable[[], SupervisedPlugin]]
    epoch_count: int = 1
    model_name: str = "mlp"


class Result(NamedTuple):
    """The accuracies and CPU times of one run."""

    online_accuracy: float
    final_accuracy: float
    training_seconds: float
    evaluation_seconds: float


def create_reservoir_replay(buffer_size: int = BUFFER_SIZE) -> ReplayPlugin:
    """Create a `ReplayPlugin` with reservoir sampling.

    Its default buffer is split equally among the experiences, so new ones get no rows once they outnumber its slots.
    """
    return ReplayPlugin(buffer_size, storage_policy=ReservoirSamplingBuffer(buffer_size))


class ReplayWithRecipe(ReplayPlugin):
    """Reservoir replay with the augmentation and the averaged weights that the pool gives a convolutional model."""

    def __init__(self) -> None:
        super().__init__(BUFFER_SIZE, storage_policy=ReservoirSamplingBuffer(BUFFER_SIZE))
        self.augmenter, self.average = ImageAugmenter(0, np.random.default_rng(0)), AveragedWeights()
        self.correct_count = self.row_count = 0

    def before_training_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if len(indices := find_new_row_indices(strategy)):
            X, y = strategy.mb_x[indices], strategy.mb_y[indices]
            self.correct_count += int((self._predict_logits(strategy, X).argmax(dim=1) == y).sum())
            self.row_count += len(y)
            self.augmenter.update(Rows(X.numpy(), y.numpy(), indices))
        strategy.mbatch[0] = self.augmenter.augment_images(strategy.mb_x, strategy.mb_y)

    def after_forward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        is_wrong, new_count = strategy.mb_output.argmax(dim=1) != strategy.mb_y, len(find_new_row_indices(strategy))
        self.augmenter.adapt_probability(is_wrong[:new_count], is_wrong[new_count:])

    def after_update(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self.average.update(StrategyModel(strategy.model), self.row_count)

    def after_eval_forward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        strategy.mb_output = self._predict_logits(strategy, strategy.mb_x)

    def _predict_logits(self, strategy: SupervisedTemplate, X: torch.Tensor) -> torch.Tensor:
        return StrategyModel(strategy.model).forward_with_states([self.average.state], X)[0]


BASELINE, CNN_BASELINE = "replay, reservoir", "replay, same recipe"
PLUGINS: dict[str, Callable[[], SupervisedPlugin]] = {
    "replay": partial(ReplayPlugin, BUFFER_SIZE),
    BASELINE: create_reservoir_replay,
    CNN_BASELINE: ReplayWithRecipe,
    "pool, same memory": partial(ConceptPoolPlugin, budget=BUFFER_SIZE),
    "pool": ConceptPoolPlugin,
}


def create_model(name: str, row: torch.Tensor, class_count: int) -> nn.Module:
    layers: list[nn.Module] = []
    for input_count, channel_count in pairwise((len(row), *CNN_CHANNELS)) if name == "cnn" else ():
        layers += [nn.Conv2d(input_count, channel_count, 3, 2, 1), nn.BatchNorm2d(channel_count), nn.ReLU()]
    trunk = nn.Sequential(*layers, nn.Flatten())
    feature_count = trunk.eval()(row[None]).shape[1]
    return nn.Sequential(*trunk, nn.Linear(feature_count, HIDDEN_SIZE), nn.ReLU(), nn.Linear(HIDDEN_SIZE, class_count))


def run_strategy(benchmark: CLScenario, method: Method, optimizer_spec: str, is_online: bool, seed: int) -> Result:
    """Train `Naive` with the plugins of `method`, and evaluate it on any test stream after each visit."""
    torch.manual_seed(seed)
    model = create_model(method.model_name, benchmark.train_stream[0].dataset[0][0], benchmark.n_classes)
    optimizer_name, learning_rate = optimizer_spec.split(":")
    online_metric, final_metric = PrequentialAccuracy(), StreamAccuracy()
    strategy = Naive(
        model=model,
        optimizer=OPTIMIZERS[optimizer_name](model.parameters(), lr=float(learning_rate)),
        train_mb_size=ONLINE_BATCH_SIZE if is_online else BATCH_SIZE,
        train_epochs=method.epoch_count,
        eval_mb_size=TEST_BATCH_SIZE,
        plugins=[create_plugin() for create_plugin in method.plugin_factories],
        evaluator=EvaluationPlugin(online_metric, final_metric, collect_all=False),
    )
    training_seconds = evaluation_seconds = 0.0
    for visit in benchmark.train_stream:
        start_time = time.process_time()
        experiences = split_online_stream([visit], ONLINE_BATCH_SIZE, seed=seed) if is_online else visit
        strategy.train(experiences, eval_streams=[])
        training_end_time = time.process_time()
        if "test" in benchmark.streams:
            strategy.eval(benchmark.test_stream)
        training_seconds += training_end_time - start_time
        evaluation_seconds += time.process_time() - training_end_time
    scorer = next((plugin for plugin in strategy.plugins if isinstance(plugin, ReplayWithRecipe)), online_metric)
    online_accuracy = scorer.correct_count / scorer.row_count
    return Result(online_accuracy, final_metric.result(), training_seconds, evaluation_seconds)


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", default=SCENARIOS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--optimizer", default="adam:0.001", help="adam or sgd, and the learning rate")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument(
        "--online", action="store_true", help=f"split visits into experiences of {ONLINE_BATCH_SIZE} rows"
    )
    parser.add_argument("--methods", nargs="+", choices=PLUGINS)
    parser.add_argument("--model", choices=["mlp", "cnn"], default="mlp")
    options = parser.parse_args()
    options.methods = options.methods or [name for name in PLUGINS if options.model == "cnn" or name != CNN_BASELINE]
    torch.set_num_threads(1)
    logging.captureWarnings(True)  # ReplayPlugin warns at every experience, and resets the filters to do so
    warm_up_benchmark = as_benchmark("sine", test_rows=10)
    run_strategy(warm_up_benchmark, Method([ConceptPoolPlugin]), "sgd:0.1", False, 0)  # loads the kernels

    methods = [Method([PLUGINS[name]], options.epochs, options.model) for name in options.methods]
    print_row("scenario", *options.methods)
    print_row(*["---"] * (len(methods) + 1))
    results = np.zeros((len(options.scenarios), options.seeds, len(methods), len(Result._fields)))
    for name, scenario_results in zip(options.scenarios, results, strict=True):
        for seed in range(options.seeds):
            benchmark = as_benchmark(load_scenario(name, seed), test_rows=TEST_ROWS_PER_CONCEPT)
            scenario_results[seed] = [
                run_strategy(benchmark, method, options.optimizer, options.online, seed) for method in methods
            ]
        accuracies = 100 * scenario_results.mean(axis=0)[:, :2]
        print_row(f"`{name}`", *(f"{online:.1f} / {final:.1f}" for online, final in accuracies))
    deviations = 100 * results[..., :2].std(axis=1).mean(axis=0)
    print_row("standard deviation over seeds", *(f"{online:.1f} / {final:.1f}" for online, final in deviations))

    seconds = results[..., 2:].sum(axis=(0, 1))
    baseline_seconds = seconds[options.methods.index(BASELINE) if BASELINE in options.methods else 0]
    print(f"\n{'CPU seconds':20}{'train':>8}{'eval':>8}")
    for name, (training_seconds, evaluation_seconds) in zip(options.methods, seconds, strict=True):
        training_ratio = training_seconds / baseline_seconds[0]
        total_ratio = (training_seconds + evaluation_seconds) / baseline_seconds.sum()
        ratios = f"{training_ratio:.2f}× in training, {total_ratio:.2f}× with eval"
        print(f"{name:20}{training_seconds:8.1f}{evaluation_seconds:8.1f}   {ratios}")


if __name__ == "__main__":
    main()
