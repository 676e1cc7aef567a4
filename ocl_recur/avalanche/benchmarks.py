"""Avalanche benchmarks with recurring concepts. An experience's `concept` attribute is read only by the metrics."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from avalanche.benchmarks import CLScenario, benchmark_from_datasets, with_classes_timeline
from avalanche.benchmarks.scenarios.task_aware import with_task_labels
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute, TaskLabels
from avalanche.benchmarks.utils.classification_dataset import TaskAwareClassificationDataset
from torch.utils.data import TensorDataset

from ocl_recur.core.validation import check_integer
from ocl_recur.streams import Scenario, load_scenario
from ocl_recur.streams.scenarios.scenario import HELD_OUT_ROWS
from ocl_recur.streams.scenarios.schedule import sample_visit_order
from ocl_recur.streams.scenarios.spec import ScheduleSpec, validate_config

ConceptDatasets = Sequence[tuple[int | None, AvalancheDataset]]
"""The concept id and the dataset of each experience."""


def as_benchmark(scenario: Scenario | str, *, test_rows: int = HELD_OUT_ROWS, task_labels: bool = False) -> CLScenario:
    """Convert a scenario to a benchmark with one training experience per visit and one test experience per concept.

    Rows are `(x, y, task label)`. Categories are one-hot encoded, missing values are 0, and unlabelled rows are
    omitted.

    Parameters
    ----------
    scenario
        A scenario, or the name or path of one. All its rows are loaded into memory.
    test_rows
        The maximum number of held-out rows per concept. With 0, there is no test stream.
    task_labels
        Whether a row's task label is its concept. Otherwise it is 0.

    Examples
    --------
    >>> benchmark = as_benchmark("sine", test_rows=100)
    >>> len(benchmark.train_stream), [experience.concept for experience in benchmark.test_stream]
    (24, [0, 1, 2, 3])
    """
    scenario = load_scenario(scenario) if isinstance(scenario, str) else scenario
    classes = scenario.classes
    test_sets = (
        [scenario.held_out(concept, test_rows) for concept in range(len(scenario.concepts))] if test_rows else []
    )
    frames, labels = zip(*((chunk.X, chunk.y) for chunk in scenario.chunks()), *test_sets, strict=True)
    # Encode all rows together, so that a category has the same column in every experience.
    X = torch.tensor(pd.get_dummies(pd.concat(frames)).to_numpy(np.float32, na_value=0))
    X = X.reshape(-1, *scenario.shape) if len(scenario.shape) > 1 else X
    y = np.concatenate(labels)
    is_labelled = ~pd.isna(y).reshape(len(y), -1).any(axis=1)
    y = y.astype(np.float32).reshape(len(y), -1) if classes is None else pd.Index(classes).get_indexer(y)

    def create_experience(concept: int | None, start: int, row_count: int) -> tuple[int | None, AvalancheDataset]:
        indices = start + np.flatnonzero(is_labelled[start : start + row_count])
        attributes = [TaskLabels([(concept or 0) * task_labels] * len(indices))]
        attributes += [] if classes is None else [DataAttribute(y[indices].tolist(), "targets")]
        dataset = TensorDataset(X[indices], torch.from_numpy(y[indices]))
        return concept, TaskAwareClassificationDataset([dataset], data_attributes=attributes)

    streams = {
        "train": [create_experience(*visit) for visit in scenario.visits] or [create_experience(None, 0, scenario.rows)]
    }
    if test_sizes := [len(frame) for frame, _ in test_sets]:
        streams["test"] = [
            create_experience(concept, scenario.rows + sum(test_sizes[:concept]), row_count)
            for concept, row_count in enumerate(test_sizes)
        ]
    benchmark = _build_benchmark(streams, task_labels)
    benchmark.n_classes = None if classes is None else len(classes)
    return benchmark


def recur(benchmark: CLScenario, visits: int, seed: int = 0) -> CLScenario:
    """Make a benchmark recurring: split each training experience, treated as a domain, into `visits` experiences.

    No row is repeated. Each round visits every domain once in random order, and no domain is visited twice in a row.
    The other streams are unchanged.

    Parameters
    ----------
    benchmark
        Any benchmark with two or more training experiences.
    visits
        The number of visits to each domain, at most the row count of the smallest one.
    seed
        The seed for the order of the visits and the assignment of rows to them.

    Examples
    --------
    >>> from avalanche.benchmarks import benchmark_from_datasets
    >>> domains = [AvalancheDataset([TensorDataset(torch.zeros(6, 2), torch.zeros(6))]) for _ in range(2)]
    >>> stream = recur(benchmark_from_datasets(train=domains), visits=2).train_stream
    >>> [(experience.concept, len(experience.dataset)) for experience in stream]
    [(0, 3), (1, 3), (0, 3), (1, 3)]
    """
    domains = list(benchmark.train_stream)
    if len(domains) < 2:
        raise ValueError(f"benchmark must have at least two training experiences; got {len(domains)}")
    visits = check_integer("visits", visits, max_value=min(len(domain.dataset) for domain in domains))
    rng = np.random.default_rng(seed)
    order = sample_visit_order(validate_config(ScheduleSpec, {"visits": visits}), [], range(len(domains)), rng)
    visit_indices = [np.array_split(rng.permutation(len(domain.dataset)), visits) for domain in domains]
    streams: dict[str, ConceptDatasets] = {
        "train": [
            (concept, domains[concept].dataset.subset(visit_indices[concept].pop().tolist())) for concept in order
        ]
    }
    for name, stream in benchmark.streams.items():
        if name != "train":
            datasets = [experience.dataset for experience in stream]
            streams[name] = [
                (concept if len(datasets) == len(domains) else None, dataset)
                for concept, dataset in enumerate(datasets)
            ]
    result = _build_benchmark(streams, hasattr(domains[0], "task_labels"))
    result.n_classes = getattr(benchmark, "n_classes", None)
    return result


def _build_benchmark(streams: Mapping[str, ConceptDatasets], use_task_labels: bool) -> CLScenario:
    """Create a benchmark from the datasets of each stream, and set each experience's `concept`."""
    datasets = {name: [dataset for _, dataset in experiences] for name, experiences in streams.items()}
    benchmark = benchmark_from_datasets(**datasets)
    if all(hasattr(dataset, "targets") for stream in datasets.values() for dataset in stream):
        benchmark = with_classes_timeline(benchmark)
    if use_task_labels:
        benchmark = with_task_labels(benchmark)
    for name, stream in benchmark.streams.items():
        stream.benchmark = benchmark
        for experience, (concept, _) in zip(stream, streams[name], strict=True):
            experience.concept = concept
            if classes := getattr(experience, "classes_in_this_experience", None):
                experience.classes_in_this_experience = sorted(classes)  # `MultiHeadClassifier` fails on a set
    return benchmark
