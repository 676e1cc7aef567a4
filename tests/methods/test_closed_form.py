"""Tests of each closed-form method against its batch equivalent, and against an ablation of its mechanism."""

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression

from ocl_recur import PoolClassifier, PoolRegressor
from ocl_recur.methods.closed_form.yu_webb import compute_drift_map

DEFAULT_SEEDS = "0:4"  # read by the `average_over_seeds` fixture


def predict_prequentially(method, seed, X, y, estimator_class=PoolClassifier, **options):
    return estimator_class(seed, method=method, options=options).prequential(X, y).y_pred


def make_correlated_classes(seed, row_count):
    """Return three classes with a strong common factor, on which the nearest class mean is inaccurate."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=row_count)
    return np.eye(6)[y] + 0.3 * rng.normal(size=(row_count, 6)) + 3 * rng.normal(size=(row_count, 1)), y


def test_slda_outperforms_nearest_mean_on_correlated_features(average_over_seeds):
    def measure_accuracies(seed):
        X, y = make_correlated_classes(seed, 1000)
        return [
            np.mean((predict_prequentially("slda", seed, X, y, shrinkage=shrinkage) == y)[-500:])
            for shrinkage in (None, 1)
        ]

    lda_accuracy, nearest_mean_accuracy = average_over_seeds(measure_accuracies)
    assert lda_accuracy > nearest_mean_accuracy + 0.2


def test_slda_matches_batch_lda_on_class_incremental_stream():
    X, y = make_correlated_classes(0, 2000)
    order, model = np.argsort(y[:1500], kind="stable"), PoolClassifier(method="slda", options={"shrinkage": 0})
    model.learn_many(X[order], y[order])
    assert (
        np.mean(model.predict_many(X[1500:]) == LinearDiscriminantAnalysis().fit(X[order], y[order]).predict(X[1500:]))
        > 0.95
    )


def test_ranpac_random_features_learn_xor(average_over_seeds):
    def measure_accuracies(seed):
        X = np.random.default_rng(seed).normal(size=(1000, 4))
        y = (X[:, 0] > 0) ^ (X[:, 1] > 0)
        return [np.mean((predict_prequentially("ranpac", seed, X, y, units=units) == y)[-300:]) for units in (None, 0)]

    random_feature_accuracy, linear_accuracy = average_over_seeds(measure_accuracies)
    assert random_feature_accuracy > 0.85 and linear_accuracy < 0.65


@pytest.mark.parametrize("method", ["slda", "ranpac"])
def test_class_incremental_stream_is_retained_and_calibrated(method, make_row_sampler, average_over_seeds):
    def measure_forgetting_and_calibration(seed):
        sample_rows, y, mixed_y = make_row_sampler(seed, std=1.5), np.repeat(range(6), 150), np.arange(1200) % 6
        model = PoolClassifier(seed, method=method)
        model.learn_many(sample_rows(y), y)
        incremental_accuracy = np.mean(model.predict_many(sample_rows(mixed_y)) == mixed_y)
        trace = model.prequential(sample_rows(mixed_y), mixed_y)
        mixed_accuracy = np.mean((trace.y_pred == mixed_y)[-600:])
        return mixed_accuracy - incremental_accuracy, mixed_accuracy - trace.probabilities.max(axis=1)[-600:].mean()

    forgetting, underconfidence = average_over_seeds(measure_forgetting_and_calibration)
    assert abs(forgetting) < 0.08 and abs(underconfidence) < 0.08


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("yu-webb", {"least": 1, "units": 0, "ridge": 1e-6, "batch": 2}),
        ("ranpac", {"units": 0, "ridge": 1e-6, "batch": 1}),
        ("staff", {"factor": 1}),
    ],
)
def test_without_forgetting_equals_weighted_least_squares(method, options):
    rng = np.random.default_rng(0)
    X, weight = (
        rng.choice([-1.0, 1.0], size=(321, 3)),
        rng.uniform(0.1, 3, size=321),
    )  # on two values, the scaler is affine
    y = 1e6 + X @ rng.normal(size=(3, 2)) + rng.normal(size=(321, 2))
    model = PoolRegressor(method=method, options=options)
    model.learn_many(X, y, w=weight)
    np.testing.assert_allclose(
        model.predict_many(X), LinearRegression().fit(X, y, weight).predict(X), atol=1e-3, rtol=0
    )


def make_sign_flip_stream(seed, visit_rows=600, feature_count=3):
    """Return a linear regression stream whose coefficients change sign after `visit_rows` rows."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(2 * visit_rows, feature_count))
    return X, X[:, -2:].sum(axis=1) * np.repeat([1, -1], visit_rows) + 0.1 * rng.normal(size=2 * visit_rows)


def test_yu_webb_lowers_error_after_drift_at_little_cost_before(average_over_seeds):
    def measure_errors(seed):
        X, y = make_sign_flip_stream(seed)
        errors = [
            np.abs(predict_prequentially("yu-webb", seed, X, y, PoolRegressor, least=least) - y) for least in (0.05, 1)
        ]
        return [[error[400:600].mean(), error[-300:].mean()] for error in errors]

    (error_before, error_after), (ablated_error_before, ablated_error_after) = average_over_seeds(
        measure_errors, seed_multiplier=2
    )
    assert error_after < 0.7 * ablated_error_after and error_before < 1.3 * ablated_error_before


def test_yu_webb_adapts_to_swapped_labels(average_over_seeds):
    def measure_accuracies(seed):
        X, y = make_sign_flip_stream(seed)
        return [
            np.mean((predict_prequentially("yu-webb", seed, X, y > 0, least=least) == (y > 0))[-300:])
            for least in (0.05, 1)
        ]

    accuracy, ablated_accuracy = average_over_seeds(measure_accuracies)
    assert accuracy > ablated_accuracy + 0.2


def test_drift_map_identifies_shifted_class_and_feature(average_over_seeds):
    def sample_drift_map(seed):
        (before, after), y = np.random.default_rng(seed).normal(size=(2, 200, 4)), np.arange(200) % 2
        after[y == 1, 2] += 2
        return compute_drift_map(before, y, after, y)

    drift_map = average_over_seeds(sample_drift_map)
    assert drift_map[1, 2] > 0.4 and np.abs(np.delete(drift_map, 6)).max() < 0.1


def test_staff_recovers_from_abrupt_drift_faster_with_forgetting(average_over_seeds):
    def measure_errors(seed):
        X, y = make_sign_flip_stream(seed, visit_rows=400)
        return [
            np.abs(predict_prequentially("staff", seed, X, y, PoolRegressor, factor=factor) - y)[500:600].mean()
            for factor in (None, 1)
        ]

    error, ablated_error = average_over_seeds(measure_errors)
    assert error < 0.2 and ablated_error > 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the unstabilized model overflows
def test_staff_is_stable_after_constant_inputs(average_over_seeds):
    def measure_errors(seed):
        X, _ = make_sign_flip_stream(seed, visit_rows=600)
        X[150:-50] = X[150]
        y = X.sum(axis=1) + 0.1 * np.random.default_rng([1, seed]).normal(size=len(X))
        predictions = [
            predict_prequentially("staff", seed, X, y, PoolRegressor, factor=0.95, stabilise=stabilise)
            for stabilise in (True, False)
        ]
        return [np.fmin(np.abs(y_pred - y)[-50:].mean(), 10) for y_pred in predictions]

    error, ablated_error = average_over_seeds(measure_errors)
    assert error < 0.3 and ablated_error > 2 * error


def test_staff_selects_relevant_features(average_over_seeds):
    def measure_error(seed):
        X, y = (array[:400] for array in make_sign_flip_stream(seed, visit_rows=400, feature_count=60))
        return np.abs(predict_prequentially("staff", seed, X, y, PoolRegressor, features=4) - y)[-100:].mean()

    assert average_over_seeds(measure_error) < 0.15  # the noise alone gives 0.08, and an omitted feature 0.8
