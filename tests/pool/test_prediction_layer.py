"""Properties of the row experts and the combiner, on an uninformative mixture. Also run with NUMBA_BOUNDSCHECK=1."""

import copy
import pickle

import numpy as np
import pytest

from ocl_recur import PoolClassifier, PoolRegressor
from ocl_recur.pool.combiner import stacking
from ocl_recur.pool.experts.registry import FIRST_EXTERNAL_COLUMN, ROW_EXPERTS
from ocl_recur.pool.layer import LAYOUT, PredictionLayer
from ocl_recur.pool.row_path import Block
from ocl_recur.pool.row_state.layout import SEQUENCE_AXIS, Sizes, iterate_arrays

ROW_COUNT = 1500


def create_stream(class_count, feature_count=5, row_count=ROW_COUNT):
    """With `class_count=0`, the target is numeric."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, feature_count))
    signal = X[:, 0] + X[:, 1] ** 2 + rng.normal(0, 0.2, row_count)
    return X, signal.argsort().argsort() * class_count // row_count if class_count else signal


def set_unit_scaler(layer):
    layer.state.context.pool.feature_scales[:] = 1
    layer.set_scaler(np.zeros(layer.sizes.feature_count), np.ones(layer.sizes.feature_count))
    return layer


def create_layer(X, class_count, expert_names=ROW_EXPERTS, **sizes):
    sizes = Sizes(class_count > 0, max(class_count, 1), X.shape[1], X.shape[1], **sizes)
    return set_unit_scaler(PredictionLayer(sizes, expert_names, 0))


def create_block(layer, X, sequence_indices=()):
    mixture = np.full((len(X), layer.sizes.output_count), 1 / layer.sizes.output_count)
    sparse, empty = np.column_stack([X[:, 0] > 0, np.ones(len(X))]), np.empty((0, 0, 0))
    return Block(X, X, sparse, mixture, np.ones((len(X), 1)), empty, empty, np.array(sequence_indices, np.int64))


def create_label_table(y, is_new=1, weight=1, slots=-1):
    return np.column_stack(np.broadcast_arrays(0, is_new, weight, slots, y)).astype(float)


def learn_rows(layer, X, y, sequence_indices=()):
    return layer.process(create_block(layer, X, sequence_indices), create_label_table(y))


@pytest.mark.parametrize("class_count", [0, 2, 13])
def test_predicting_changes_no_state_and_cached_rows_equal_one_block(class_count):
    X, y = create_stream(class_count, row_count=600)
    estimator_class = PoolClassifier if class_count else PoolRegressor
    by_row, in_block = estimator_class(), estimator_class()
    expected = in_block.prequential(X, y).y_pred
    actual = []
    for x, label in zip(X, y, strict=True):
        actual.append(by_row.predict_one(x))
        by_row.learn_one(x, label)
    np.testing.assert_allclose(np.array(actual[1:], float), expected[1:].astype(float), atol=1e-3)
    saved = pickle.dumps(by_row)
    by_row.predict_one(X[0]), by_row.predict_many(X[:50]), by_row.predict_many(X[:50], concept="any"), by_row.concept
    assert pickle.dumps(by_row) == saved


def test_predicted_row_is_not_evaluated_again(monkeypatch):
    X, y = create_stream(2, row_count=400)
    (model := PoolClassifier()).learn_many(X[:200], y[:200])
    policy, row_counts = model._method.trainer.forgetting_policy, []
    predict = policy.predict
    monkeypatch.setattr(
        policy, "predict", lambda states, X, *rest: row_counts.append(len(X)) or predict(states, X, *rest)
    )
    for x, label in zip(X[200:], y[200:], strict=True):
        model.predict_one(x)
        model.learn_one(x, label)
    assert row_counts == [1] * 200


def test_empty_expert_list_allocates_no_layer():
    X, y = create_stream(2, row_count=400)
    model = PoolClassifier(options={"experts": [], "mixing": False})
    model.learn_many(X, y)
    assert model._method.predictor.layer is None
    assert model.predict_proba_many(X).equals(model.predict_proba_many(X, concept=model.concept))


@pytest.mark.parametrize("class_count", [0, 3])
def test_restored_predictor_predicts_as_when_copied(class_count):
    X, y = create_stream(class_count, row_count=600)
    model = (PoolClassifier if class_count else PoolRegressor)()
    model.learn_many(X, y)
    method = model._method
    method.flush_block()
    state_outputs, snapshot = method._evaluate_states(X[:50]), method.predictor.copy_state()
    expected = method.predictor.predict(X[:50], None, None, state_outputs)
    model.learn_many(X[:10], y[10:20])
    assert abs(method.predictor.predict(X[:50], None, None, state_outputs) - expected).max() > 0.01
    method.predictor.restore_state(snapshot, has_challenger=True)
    np.testing.assert_allclose(method.predictor.predict(X[:50], None, None, state_outputs), expected)


@pytest.mark.parametrize("class_count", [0, 2, 11])
def test_copy_resumes_exactly(class_count):
    X, y = create_stream(class_count)
    learn_rows(layer := create_layer(X, class_count, window_capacity=256), X[:700], y[:700])
    copied = set_unit_scaler(copy.deepcopy(layer))
    np.testing.assert_array_equal(learn_rows(copied, X[700:], y[700:]), learn_rows(layer, X[700:], y[700:]))


@pytest.mark.parametrize(("class_count", "has_slots"), [(0, True), (3, True), (3, False)])
def test_delayed_labels_are_learned(class_count, has_slots):
    X, y = create_stream(class_count)
    layer, errors = create_layer(X, class_count), []
    for rows in np.arange(ROW_COUNT).reshape(-1, 50):
        block, slots = create_block(layer, X[rows]), np.arange(50) if has_slots else -1
        predictions = layer.process(block, create_label_table(0 * y[rows], weight=0, slots=slots))
        layer.process(block, create_label_table(y[rows], is_new=0, slots=slots))
        errors.append(predictions.argmax(1) != y[rows] if class_count else abs(predictions[:, 0] - y[rows]))
    assert np.mean(errors[15:]) < (0.25 if class_count else 0.4)


def test_features_and_classes_grow():
    X, y = create_stream(20, feature_count=30, row_count=4000)
    layer = create_layer(X[:, :3], 2)
    learn_rows(layer, X[:500, :3].copy(), y[:500] // 10)
    for class_count in range(3, 21):
        learn_rows(layer, X[:1, :3].copy(), np.array([class_count - 1]))
        layer.resize(output_count=class_count)
    layer.resize(feature_count=30, reduced_feature_count=30)
    predictions = learn_rows(set_unit_scaler(layer), X, y)
    np.testing.assert_allclose(predictions.sum(1), 1, atol=1e-4)
    assert (predictions.argmax(1) == y)[2000:].mean() > 0.2


@pytest.mark.parametrize("class_count", [0, 3])
def test_missing_and_extreme_features_give_finite_predictions(class_count):
    X, y = create_stream(class_count)
    rng = np.random.default_rng(1)
    is_corrupt = rng.random(X.shape) < 0.03
    X[is_corrupt] = rng.choice([np.nan, np.inf, -np.inf, 1e300, -1e38, 1e-320], is_corrupt.sum())
    predictions = learn_rows(create_layer(X, class_count), X, y)
    assert np.isfinite(predictions).all()
    errors = predictions.argmax(1) != y if class_count else abs(predictions[:, 0] - y)
    assert errors[700:].mean() < (0.25 if class_count else 0.5)


@pytest.mark.parametrize("seed", range(3))
def test_each_sequence_has_its_own_history(seed):
    rng = np.random.default_rng(seed)
    y, sequence_indices = (rng.random((100, 40)) < 0.05).cumsum(0).ravel() % 2, np.tile(np.arange(40), 100)
    X = rng.normal(size=(len(y), 3))
    errors = [
        (learn_rows(create_layer(X, 2, sequence_count=40), X, y, indices).argmax(1) != y)[2000:].mean()
        for indices in (sequence_indices, ())
    ]
    assert errors[0] < 0.07 and errors[1] > 0.3


def test_sequence_state_is_under_a_kilobyte():
    state = create_layer(np.empty((0, 100)), 10).state
    arrays = [array for _, layout, array in iterate_arrays(LAYOUT, state) if layout.axes[0] == SEQUENCE_AXIS]
    assert sum(array.nbytes for array in arrays) < 1024


def test_log_loss_is_within_the_regret_bound_of_a_member_that_becomes_perfect():
    X, y = create_stream(2, row_count=3000)
    layer, is_correct = create_layer(X, 2), np.arange(len(y)) >= 2000
    block = create_block(layer, X)._replace(external_outputs=np.eye(2)[np.where(is_correct, y, 1 - y)][None].copy())
    loss = -np.log(layer.process(block, create_label_table(y))[np.arange(len(y)), y])[is_correct].sum()
    switch, priors = stacking.SWITCH_PROBABILITY, stacking.BLEND_PRIOR[[FIRST_EXTERNAL_COLUMN, stacking.ANCHOR]]
    assert loss < (-np.log(switch * priors) - is_correct.sum() * np.log1p(-switch)).sum() / stacking.BLEND_LEARNING_RATE


@pytest.mark.parametrize("name", ["forest", "neighbours"])
def test_expert_finds_two_relevant_features_among_many(name):
    X = np.random.default_rng(0).normal(size=(4000, 20))
    y = (X[:, 3] ** 2 + X[:, 11] ** 2 > 1.4).astype(int)
    others = [other for other in ROW_EXPERTS if other not in ("forest", "neighbours")]
    errors = [(learn_rows(create_layer(X, 2, names), X, y).argmax(1) != y)[2000:].mean() for names in ([name], others)]
    assert errors[0] < 0.12 and errors[1] > 0.4


def test_block_that_does_not_fit_raises_value_error():
    X, y = create_stream(2)
    layer = create_layer(X, 2)
    for arguments in ((X[:, :3].copy(), y), (X, y, np.ones(len(y)))):
        with pytest.raises(ValueError, match="block must fit"):
            learn_rows(layer, *arguments)


@pytest.mark.parametrize("outlier", [9999.0, 9.97e36])
@pytest.mark.parametrize("position", [0, 1])
def test_early_outlier_target_has_no_lasting_effect(outlier, position):
    X = np.random.default_rng(0).normal(size=(2000, 4))
    y, model = 3 * X[:, 0] + X[:, 1] ** 2, PoolRegressor()
    y[position] = outlier
    assert abs(model.prequential(X, y).y_pred - y)[-500:].mean() < 0.2
    assert abs(model.predict_many(X[-500:], concept="any") - y[-500:]).mean() < 0.2


@pytest.mark.parametrize(("delay", "expected_error"), [(0, 0.45), (100, 0.0)])
def test_prediction_falls_back_on_the_mixture_after_a_recurrence_unless_labels_are_late(delay, expected_error):
    X, y = create_stream(2)
    learn_rows(layer := create_layer(X, 2), X, y)
    before = learn_rows(layer, X[:50], y[:0])
    layer.state.recovery_label_counts[0], layer.state.last_label_delay[0] = 1, delay
    assert np.median(abs(learn_rows(layer, X[:50], y[:0]) - before)) == pytest.approx(expected_error, abs=0.03)
