"""Robustness tests for every neural and closed-form method."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from river.naive_bayes import GaussianNB
from torch import nn

from ocl_recur import PoolClassifier, PoolRegressor, load
from ocl_recur.methods import METHODS

TESTED_METHODS = [
    name for name, (import_path, _) in METHODS.items() if import_path.startswith((".neural", ".closed_form"))
]
REGRESSORS, MODULE_METHODS = ["staff", "yu-webb", "ranpac"], ["dgr", "icarl", "sdr"]
AUTOGRAD_METHODS = ["dgr", "fearnet", "sdr", "learn-to-grow", "ternary-masks"]
CLASSIFIERS = [name for name in TESTED_METHODS if name != "staff"]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def corrupt_features(X):
    """Return `X` with extreme scales, a constant column, outliers, missing values and late-appearing features."""
    X = X * np.logspace(-9, 9, X.shape[1])
    X[:, 3], X[:, 4], X[50, 5], X[300, 6] = 7, X[:, 4] + 1e9, 1e300, -1e300
    X[np.random.default_rng(0).random(X.shape) < 0.05] = np.nan
    X[:5], X[:200, -6:], X[:550, -3:] = np.nan, np.nan, np.nan
    return X


@pytest.mark.parametrize("method", CLASSIFIERS)
def test_corrupted_features_and_new_classes_across_checkpoints(method, make_row_sampler, tmp_path):
    y = np.r_[np.arange(600) % 3, np.arange(600) % 5]
    X = corrupt_features(make_row_sampler(0, 20, std=0.5)(y))
    partial_y = np.where(np.arange(1200) % 7, y, None)
    expected = PoolClassifier(method=method).prequential(X, partial_y, delay=9)
    model, predictions = PoolClassifier(method=method), []
    for indices in np.array_split(np.arange(len(y)), [3, 70, 580]):
        predictions += model.prequential(X[indices], partial_y[indices], delay=9).y_pred.tolist()
        model.save(tmp_path / "model")
        model = load(tmp_path / "model")
    assert predictions == expected.y_pred.tolist() and np.mean((expected.y_pred == y)[-200:]) > 0.8
    np.testing.assert_allclose(model.predict_proba_many(X[::50]).sum(axis=1), 1)


@pytest.mark.parametrize("method", REGRESSORS)
def test_regression_with_corrupted_features_and_large_targets(method):
    X = np.random.default_rng(0).normal(size=(1200, 12))
    y = 3e5 + 1e4 * (X[:, 0] + X[:, -4])
    error = np.abs(PoolRegressor(method=method).prequential(corrupt_features(X), y).y_pred - y)
    assert np.median(error[-200:]) < 5000


@pytest.mark.parametrize("method", CLASSIFIERS)
def test_categories_and_images(method, make_row_sampler):
    y = np.random.default_rng(0).integers(3, size=300)
    table = pd.DataFrame({"town": np.array(["Oslo", "Rome", "Lima"])[y], "noise": np.sin(np.arange(300.0) ** 2)})
    for X in (table, make_row_sampler(0, 48)(y).reshape(-1, 3, 4, 4)):
        assert np.mean((PoolClassifier(method=method).prequential(X, y).y_pred == y)[-100:]) > 0.85


@pytest.mark.parametrize("method", CLASSIFIERS)
def test_all_missing_and_constant_features(method):
    model = PoolClassifier(method=method, memory=50)
    assert model.prequential(np.full((150, 1), np.nan), ["a"] * 150).y_pred[-1] == "a"
    trace = model.prequential(np.ones((600, 1)), ["b"] * 600)
    assert trace.probabilities.iloc[-1].sum() == pytest.approx(1)
    # On identical inputs, dgr keeps replaying the first label, and icarl's class means are tied.
    assert trace.y_pred[-1] == "b" or method in ("dgr", "icarl")


@pytest.mark.parametrize("method", CLASSIFIERS)
def test_memory_is_bounded_with_unlimited_new_concepts(method, make_row_sampler):
    options, sizes = {"total": 64} if method == "ternary-masks" else {}, []
    model, y = PoolClassifier(method=method, memory=50, max_concepts=2, options=options), np.arange(300) % 3
    for concept in range(10):
        model.learn_many(make_row_sampler(concept, 4, std=0.2)(y), y)
        sizes.append(len(pickle.dumps(model)))
    assert max(sizes[5:]) < 1.3 * max(sizes[:5])


def test_features_beyond_max_features_are_hashed(make_row_sampler):
    y = np.arange(40) % 2
    X = np.c_[np.zeros((40, 2500)), make_row_sampler(0, 50)(y)]
    assert np.mean((PoolClassifier(method="yu-webb").prequential(X, y).y_pred == y)[-16:]) > 0.9


@pytest.mark.parametrize("method", MODULE_METHODS)
def test_module_on_images_follows_protocol_arguments(method, make_row_sampler):
    batch_sizes = []

    class RecordingConvolution(nn.Conv2d):
        def forward(self, inputs):
            batch_sizes.extend([len(inputs)] * torch.is_grad_enabled())
            return super().forward(inputs)

    def create_module():
        return nn.Sequential(RecordingConvolution(1, 4, 8), nn.ReLU(), nn.Flatten(), nn.Linear(4, 2))

    y, options = np.arange(202) % 2, {"steps": 1} | ({"period": 50} if method == "dgr" else {})
    model = PoolClassifier(method=method, module=create_module, batch_size=10, replay_batch_size=6, options=options)
    model.learn_many(make_row_sampler(0, 64)(y).reshape(-1, 1, 8, 8), y)
    assert 20 <= model.steps <= 23 and batch_sizes[-1] == (26 if method == "dgr" else 16)  # dgr adds reconstructions


@pytest.mark.parametrize("method", ["dgr", "icarl"])
def test_module_on_images_retains_earlier_classes(method, make_row_sampler, tmp_path):
    def create_module():
        return nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4))

    sample_rows, y, test_y = (
        make_row_sampler(0, 48),
        np.r_[np.arange(300) % 2, np.arange(300) % 2 + 2],
        np.arange(200) % 4,
    )
    model = PoolClassifier(method=method, module=create_module, memory=100)
    model.learn_many(sample_rows(y).reshape(-1, 3, 4, 4), y)
    model.save(tmp_path / "model")
    assert (
        np.mean(
            load(tmp_path / "model", create_module).predict_many(sample_rows(test_y).reshape(-1, 3, 4, 4)) == test_y
        )
        > 0.85
    )


@pytest.mark.parametrize("method", TESTED_METHODS)
def test_unsupported_argument_raises_error_with_method_name(method):
    estimator_class = PoolRegressor if method == "staff" else PoolClassifier
    for learner in ("der++", GaussianNB())[: 1 if method == "staff" else 2]:
        with pytest.raises(ValueError, match=f"{method} .* no learner="):
            estimator_class(method=method, learner=learner)
    if method not in MODULE_METHODS:
        with pytest.raises(ValueError, match=f"{method} .* no module="):
            estimator_class(method=method, module=lambda: nn.Linear(2, 2))
    if method == "staff" or method not in REGRESSORS:
        with pytest.raises(ValueError, match=f"{method} is for (classification|regression) only"):
            (PoolClassifier if method == "staff" else PoolRegressor)(method=method)


@pytest.mark.parametrize("method", AUTOGRAD_METHODS)
def test_training_ignores_autograd_mode_and_autocast_of_caller(method, make_row_sampler):
    y = np.arange(150) % 3
    X, options = make_row_sampler(0)(y), {"sleep": 50} if method == "fearnet" else {}
    expected = PoolClassifier(method=method, options=options).prequential(X, y).probabilities
    with torch.inference_mode(), torch.autocast("cpu"):
        assert PoolClassifier(method=method, options=options).prequential(X, y).probabilities.equals(expected)


def test_methods_without_autograd_do_not_import_torch():
    names = [name for name in METHODS if name not in AUTOGRAD_METHODS]
    code = f"import sys; from ocl_recur import methods; [*map(methods.find, {names})]"
    code += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
