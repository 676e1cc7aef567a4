import os
from typing import NamedTuple

import numpy as np
import pytest

from ocl_recur import PoolClassifier
from ocl_recur.core.tasks import Classification
from ocl_recur.learners import make_learner
from ocl_recur.methods import find
from ocl_recur.methods.base import Setup
from ocl_recur.metrics.recognition import context_f1

DEFAULT_SEEDS = "0:3"  # a test module can define its own DEFAULT_SEEDS


class Stream(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    concept: np.ndarray
    seed: int


class RunResult(NamedTuple):
    model: PoolClassifier
    is_correct: np.ndarray
    predicted_concepts: np.ndarray
    events: list
    context_f1: float

    def get_events(self, *kinds):
        return [event for event in self.events if event.kind in kinds]

    @property
    def switch_events(self):
        return self.get_events("evolve", "devolve")

    @property
    def second_half_accuracy(self):
        return self.is_correct[len(self.is_correct) // 2 :].mean()

    def compute_accuracy(self, X, y, concept=None):
        return (np.asarray(self.model.predict_many(X, concept=concept)) == y).mean()


@pytest.fixture(scope="module")
def average_over_seeds(request):
    """Return a function that averages `measure(seed)` over a range of seeds, `seed_multiplier` times as long if given.

    An effect must hold on any seeds. Set OCL_RECUR_TEST_SEEDS=10:30 to test another range.
    """
    seeds = os.environ.get("OCL_RECUR_TEST_SEEDS", getattr(request.module, "DEFAULT_SEEDS", DEFAULT_SEEDS))
    start, stop = map(int, seeds.split(":"))

    def compute_average(measure, seed_multiplier=1, aggregate=np.mean):
        results = np.array([measure(seed) for seed in range(seed_multiplier * start, seed_multiplier * stop)], float)
        print("means", results.mean(axis=0).round(3).ravel(), "stds", results.std(axis=0).round(3).ravel())
        return aggregate(results, axis=0)

    return compute_average


@pytest.fixture(scope="session")
def make_stream():
    """Return a function that generates a `Stream` with one Gaussian blob per class, visiting the concepts in `order`.

    Each concept has its own blobs or, without `has_input_drift`, the same blobs with permuted labels.
    """

    def generate_stream(
        order, visit_rows=400, class_count=4, feature_count=8, std=0.5, has_input_drift=True, label_noise=0.05, seed=0
    ):
        rng = np.random.default_rng(seed)
        concept = np.repeat(order, visit_rows)
        centres = rng.normal(size=(max(order) + 1, class_count, feature_count))
        blob_indices = rng.integers(class_count, size=len(concept))
        X = centres[concept * has_input_drift, blob_indices] + std * rng.normal(size=(len(concept), feature_count))
        y = blob_indices if has_input_drift else (blob_indices + concept) % class_count
        noisy_y = np.where(rng.random(len(y)) < label_noise, rng.integers(class_count, size=len(y)), y)
        return Stream(X, noisy_y, concept, seed)

    return generate_stream


@pytest.fixture(scope="session")
def make_row_sampler():
    """Return a function that creates `sample_rows(y)`, which draws each label's row from its class's Gaussian blob."""

    def create_sampler(seed, feature_count=16, std=0.7):
        rng = np.random.default_rng(seed)
        centres = rng.normal(size=(10, feature_count))
        return lambda y: centres[y] + std * rng.normal(size=(len(y), feature_count))

    return create_sampler


@pytest.fixture(scope="session")
def create_method():
    """Return a function that creates a method without an estimator, for tests that inspect its state."""

    def create_classifier(name, seed=0, memory=2000, max_concepts=32, **options):
        task = Classification()
        setup = Setup(make_learner(task), task, seed, buffer_capacity=memory, max_concepts=max_concepts)
        return find(name)(setup, **options)

    return create_classifier


@pytest.fixture(scope="session")
def run_method():
    """Return a function that runs a method prequentially.

    `arguments` are the estimator's, and `options` the method's.
    """

    def run_prequential(method, stream, label_fraction=1.0, delay=0, arguments=None, **options):
        model = PoolClassifier(stream.seed, method=method, options=options, **(arguments or {}))
        is_labelled = np.random.default_rng([1, stream.seed]).random(len(stream.y)) < label_fraction
        trace = model.prequential(stream.X, np.where(is_labelled, stream.y, None), delay=delay)
        is_correct = np.array([prediction == label for prediction, label in zip(trace.y_pred, stream.y, strict=True)])
        concept_f1 = context_f1(stream.concept, trace.concept)
        return RunResult(model, is_correct, trace.concept, list(trace.events), concept_f1)

    return run_prequential
