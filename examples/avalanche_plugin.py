"""The pool in an Avalanche strategy: three domains of digits recur, with five labels permuted in two of them."""

import sys
import warnings

import torch
from avalanche.benchmarks import split_online_stream
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from ocl_recur.avalanche import ConceptPoolPlugin, RecurrenceMetrics, as_benchmark
from ocl_recur.streams import Scenario

warnings.filterwarnings("ignore", "No loggers specified")
scenario = Scenario(
    source={"generator": "digits"},
    concepts=[{}, {"relabel": 5}, {"relabel": 5}],
    schedule={"visits": 2 if "--quick" in sys.argv else 6, "rows": 800},
)
benchmark = as_benchmark(scenario, test_rows=0)

for name, plugins in {"Naive": [], "with the pool": [ConceptPoolPlugin()]}.items():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.LazyLinear(100), nn.ReLU(), nn.Linear(100, benchmark.n_classes))
    metrics = RecurrenceMetrics()
    strategy = Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=3e-3),
        train_mb_size=10,
        plugins=plugins,
        evaluator=EvaluationPlugin(metrics),
    )
    for experience in split_online_stream(benchmark.train_stream, experience_size=10, seed=0):
        strategy.train(experience)
    scores = metrics.result()
    print(f"{name:14} accuracy {scores['accuracy']:.3f}, drop on a concept's return {scores['return_drop']:.3f}")
