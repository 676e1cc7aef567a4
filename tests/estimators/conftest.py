import dataclasses

import numpy as np
import pytest
import safetensors.numpy

from ocl_recur.methods.base import Method


@pytest.fixture(scope="session")
def make_recurring_stream():
    """Return a factory for `(X, y, concept)` with two alternating concepts, `X[:, 0] > 0` and `X[:, 1] < 0`."""

    def make_stream(visit_count=4, visit_length=400, feature_count=4, seed=0):
        X = np.random.default_rng(seed).normal(size=(visit_count * visit_length, feature_count))
        concept = np.arange(len(X)) // visit_length % 2
        return X, np.where(concept, X[:, 1] < 0, X[:, 0] > 0).astype(int), concept

    return make_stream


@pytest.fixture(scope="session")
def serialize_model(tmp_path_factory):
    """Return a function that maps a model to the bytes of each tensor in its checkpoint, for comparison."""
    path = tmp_path_factory.mktemp("state") / "model"

    def serialize(model):
        model.save(path)
        return {name: tensor.tobytes() for name, tensor in safetensors.numpy.load_file(path).items()}

    return serialize


@pytest.fixture(scope="session")
def assert_same_model():
    """Return a function that asserts that two models have the same events, position and predictions on `X`."""

    def assert_equivalent(first, second, X):
        np.testing.assert_equal(*([dataclasses.asdict(event) for event in model.events] for model in (first, second)))
        assert (first.concept, first.rows_seen) == (second.concept, second.rows_seen)
        predictions = [getattr(model, "predict_proba_many", model.predict_many)(X) for model in (first, second)]
        np.testing.assert_allclose(*predictions, atol=1e-5)

    return assert_equivalent


class RecordingMethod(Method):
    """A method that records each entry that it receives, and predicts a uniform distribution."""

    regresses = True

    def __init__(self, setup):
        super().__init__(setup)
        self.entries = []

    def predict_known(self, X):
        return np.full((len(X), self.outputs), 1 / self.outputs)

    def train(self, block):
        pass

    def _append_rows(self, rows, return_predictions):
        for x, y, row in zip(rows.X.reshape(len(rows), -1).tolist(), rows.y.tolist(), rows.row.tolist(), strict=True):
            self.entries.append((row, {column: value for column, value in enumerate(x) if value == value}, y))
        return super()._append_rows(rows, return_predictions)


@pytest.fixture(scope="session")
def recording_method():
    """Return a method class whose `entries` are (row index, {column: value}, encoded label)."""
    return RecordingMethod
