import numpy as np
import pytest


@pytest.fixture(scope="session")
def generate_stream():
    """Return a function that generates a stream from (concept, row count) visits.

    Each concept is a random hyperplane, and all have the same input distribution.
    """

    def generate(*visits, feature_count=6, noise=0.02, seed=0):
        rng = np.random.default_rng(seed)
        concept = np.repeat(*zip(*visits, strict=True))
        X = rng.normal(size=(len(concept), feature_count))
        planes = np.linalg.qr(rng.normal(size=(feature_count, feature_count)))[0]
        y = ((X * planes[concept]).sum(axis=1) > 0) ^ (rng.random(len(X)) < noise)
        return X, y.astype(int), concept

    return generate


@pytest.fixture
def find_saved_rows(tmp_path):
    """Return a function that tells, for each row of `X`, whether a model's checkpoint contains it."""

    def find_rows(model, X):
        model.save(tmp_path / "model")
        saved = (tmp_path / "model").read_bytes()
        return np.array([x[:2].tobytes() in saved or x[:2].astype(np.float32).tobytes() in saved for x in X])

    return find_rows
