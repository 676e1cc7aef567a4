"""A concept is created only for an abrupt change, and eviction keeps the concepts that will recur."""

import numpy as np
from scipy.signal import lfilter

from ocl_recur import PoolClassifier
from ocl_recur.streams import Scenario


def test_slow_covariate_drift_creates_no_concept():
    concept_counts = []
    for seed in range(6):
        rng, rows = np.random.default_rng(seed), np.arange(8000)
        weather = lfilter([0.1], [1, -0.995], rng.normal(size=(len(rows), 3)), axis=0)
        X = np.c_[rng.normal(size=(len(rows), 3)), weather, np.sin(rows / 500) + 0.1 * rng.normal(size=len(rows))]
        model = PoolClassifier(seed)
        model.learn_many(X, X[:, 0] + X[:, 1] + 0.3 * rng.normal(size=len(rows)) > 0)
        concept_counts.append(len(model.concepts))
    assert np.mean(concept_counts) < 1.6, concept_counts


def test_cycle_longer_than_capacity_still_reuses_concepts():
    def compute_recurrence_accuracy(max_concepts, seed):
        schedule = {"recurrence": "periodic", "visits": 3, "rows": 400}
        X, y, _ = Scenario(source={"generator": "rbf"}, concepts=10, schedule=schedule, seed=seed).arrays()
        return np.mean((PoolClassifier(seed, max_concepts=max_concepts).prequential(X, y).y_pred == y)[4000:])

    accuracy_2, accuracy_8, accuracy_32 = (
        np.mean([compute_recurrence_accuracy(max_concepts, seed) for seed in range(3)]) for max_concepts in (2, 8, 32)
    )
    assert accuracy_8 - accuracy_2 > (accuracy_32 - accuracy_2) / 2, (accuracy_2, accuracy_8, accuracy_32)
