"""Each row is routed by its own inputs."""

import numpy as np
import pytest

from ocl_recur import PoolClassifier, PoolRegressor

SEEDS = range(3)


def train_class_incremental_model(seed):
    rng = np.random.default_rng(seed)
    class_means, test_y = 1.5 * rng.normal(size=(10, 16)), rng.integers(10, size=1000)
    y = np.concatenate([first_class + rng.integers(2, size=800) for first_class in range(0, 10, 2)])
    model = PoolClassifier(seed)
    model.learn_many(class_means[y] + rng.normal(size=(len(y), 16)), y)
    return model, class_means[test_y] + rng.normal(size=(1000, 16)), test_y


@pytest.fixture(scope="module")
def trained_models():
    return [train_class_incremental_model(seed) for seed in SEEDS]


@pytest.mark.parametrize("concept", [None, "any"])
def test_all_classes_are_retained(trained_models, concept):
    assert np.mean([np.mean(model.predict_many(X, concept) == y) for model, X, y in trained_models]) > 0.93


@pytest.mark.parametrize("concept", [None, "any"])
def test_prediction_does_not_depend_on_other_rows_of_batch(trained_models, concept):
    model, X, y = trained_models[0]
    expected = model.predict_proba_many(X, concept).to_numpy()
    for indices in (np.argsort(y), np.flatnonzero(y == 3), np.array([5])):
        np.testing.assert_allclose(model.predict_proba_many(X[indices], concept), expected[indices], atol=5e-3)


@pytest.mark.parametrize("estimator_class", [PoolClassifier, PoolRegressor])
@pytest.mark.parametrize("seed", SEEDS)
def test_domains_with_conflicting_labels_are_routed_to_their_concepts(estimator_class, seed):
    rng = np.random.default_rng(seed)
    domain = np.r_[np.repeat([0, 1, 0, 1], 700), rng.integers(2, size=500)]
    X = rng.normal(size=(len(domain), 4)) + 8 * domain[:, None] * [0, 0, 0, 1]
    y = (X[:, 0] > 0) ^ domain if estimator_class is PoolClassifier else X[:, 0] * (1 - 2 * domain)
    model = estimator_class(seed)
    model.learn_many(X[:-500], y[:-500])
    for concept in (None, "any"):
        assert abs(model.predict_many(X[-500:], concept) - y[-500:]).mean() < 0.1


def test_active_concept_breaks_tie_between_concepts_with_same_inputs(generate_stream):
    X, y, _ = generate_stream((0, 1000), (1, 1500))
    model = PoolClassifier()
    model.learn_many(X[:2000], y[:2000])
    assert np.mean(model.predict_many(X[2000:], concept="any") == y[2000:]) > 0.88
