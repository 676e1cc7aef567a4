"""A user's module through the estimators."""

import copy
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from ocl_recur import PoolClassifier, PoolRegressor, load

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4))
Y = (X[:, 0] > 0).astype(int)


def create_mlp(hidden_size=16):
    return nn.Sequential(
        nn.Linear(4, hidden_size), nn.BatchNorm1d(hidden_size), nn.ReLU(), nn.Dropout(0.2), nn.Linear(hidden_size, 2)
    )


def create_lazy_cnn():
    layers = nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.LazyLinear(2)
    return nn.Sequential(*layers)


def create_frozen_mlp():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16)).requires_grad_(False), nn.Linear(16, 2))


def create_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


class NoisyLinear(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.bias.data += random.random() + np.random.rand()  # noqa: NPY002

    def forward(self, x):
        noise = torch.randn(2) + random.gauss(0, 1) * torch.tensor(np.random.randn(2)).float()  # noqa: NPY002
        return super().forward(x) + 0.1 * noise


def create_hooked_linear():
    layer = nn.Linear(4, 2)
    layer.register_forward_hook(lambda layer, inputs, outputs: outputs * (1 + random.random()))
    return layer


def serialize_global_rng_states():
    return pickle.dumps([torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()])  # noqa: NPY002


def create_images(row_count, seed=0):
    rng = np.random.default_rng(seed)
    y, images = rng.integers(2, size=row_count), rng.normal(size=(row_count, 1, 6, 6))
    images[y == 1, :, 2] += 2
    return torch.tensor(images), y


@pytest.mark.parametrize("seed", range(3))
def test_lazy_cnn_reactivates_concept_on_image_tensors(seed):
    images, y = create_images(1520, seed)
    y[700:1400] = 1 - y[700:1400]
    trace = PoolClassifier(seed, module=create_lazy_cnn).prequential(images, y)
    assert trace.concept[-1] == trace.concept[690] != trace.concept[1390]
    assert (trace.y_pred == y)[1420:].mean() > 0.85


def test_copy_before_first_label_retains_input_shape():
    images, y = create_images(40)
    model = PoolClassifier(module=create_lazy_cnn)
    model.learn_many(images[:5], [None] * 5)
    copied_model = copy.deepcopy(model)
    np.testing.assert_array_equal(copied_model.prequential(images, y).error, model.prequential(images, y).error)


@pytest.mark.parametrize("create_module", [create_mlp, NoisyLinear, create_hooked_linear])
def test_global_random_state_is_neither_read_nor_changed(create_module):
    errors = []
    for seed in (1, 2):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)  # noqa: NPY002
        np.random.randn()  # noqa: NPY002 (caches a second Gaussian value, which is part of the state)
        before = serialize_global_rng_states()
        errors.append(PoolClassifier(module=create_module).prequential(X, Y).error)
        assert serialize_global_rng_states() == before
    np.testing.assert_array_equal(*errors)
    assert not np.array_equal(
        PoolClassifier(seed=1, module=create_module).prequential(X, Y).error, errors[0], equal_nan=True
    )


def test_learn_one_matches_learn_many():
    batch_model, row_model = PoolClassifier(module=create_mlp), PoolClassifier(module=create_mlp)
    batch_model.learn_many(X[:100], Y[:100])
    for x, y in zip(X[:100], Y[:100], strict=True):
        row_model.predict_one(x)
        row_model.learn_one(x, y)
    np.testing.assert_array_equal(*(model.predict_proba_many(X, concept=0) for model in (row_model, batch_model)))
    # One model scored the pending block row by row and the other as a batch, which differs by rounding.
    np.testing.assert_allclose(row_model.predict_proba_many(X), batch_model.predict_proba_many(X), atol=1e-7)


def test_user_module_instance_is_not_modified():
    module = create_mlp()
    before = copy.deepcopy(module.state_dict())
    assert (PoolClassifier(module=lambda: module).prequential(X, Y).y_pred == Y)[-100:].mean() > 0.85
    assert module.training and all(torch.equal(before[name], tensor) for name, tensor in module.state_dict().items())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_works_under_no_grad_and_inference_mode(mode, tmp_path):
    expected = PoolClassifier(module=create_mlp).prequential(X, Y).error[150:]
    with mode():
        model = PoolClassifier(module=create_mlp)
        model.learn_many(X[:150], Y[:150])
        model.save(tmp_path / "model")
        loaded = load(tmp_path / "model", module=create_mlp)
        loaded.predict_many(X)
    for instance in (model, loaded):
        np.testing.assert_allclose(instance.prequential(X[150:], Y[150:]).error, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("create_module", "optimizer"), [(create_mlp, None), (create_mlp, create_sgd), (create_frozen_mlp, None)]
)
def test_copies_resume_exactly(create_module, optimizer, tmp_path):
    model = PoolClassifier(seed=3, module=create_module, optimizer=optimizer)
    model.learn_many(X[:150], Y[:150])
    model.save(tmp_path / "model")
    copies = [
        load(tmp_path / "model", create_module, optimizer),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ]
    expected = model.prequential(X[150:], Y[150:]).error
    for copied_model in copies:
        np.testing.assert_array_equal(copied_model.prequential(X[150:], Y[150:]).error, expected)


def test_model_with_lambda_factories_can_be_deep_copied():
    model = PoolClassifier(module=lambda: create_mlp(), optimizer=lambda parameters: create_sgd(parameters))
    model.learn_many(X[:50], Y[:50])
    np.testing.assert_array_equal(copy.deepcopy(model).prequential(X, Y).error, model.prequential(X, Y).error)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "module="),
        (
            {"module": lambda: create_mlp(hidden_size=8), "optimizer": create_sgd},
            r"0.weight is \[8, 4\], not \[16, 4\]",
        ),
        ({"module": create_frozen_mlp, "optimizer": create_sgd}, "does not match"),
        ({"module": create_mlp}, "optimizer must match the saved one, SGD"),
        ({"module": create_mlp, "optimizer": torch.optim.Adam}, "optimizer must match the saved one, SGD"),
    ],
)
def test_loading_with_mismatched_factories_raises(arguments, message, tmp_path):
    model = PoolClassifier(module=create_mlp, optimizer=create_sgd)
    model.learn_many(X[:20], Y[:20])
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "model", **arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"module": create_mlp()}, TypeError, "lambda: net"),
        ({"module": "resnet"}, TypeError, "got str"),
        ({"module": lambda: None}, TypeError, "must return a torch.nn.Module"),
        ({"module": lambda: nn.Linear(5, 2)}, ValueError, r"rows of shape \(4,\)"),
        ({"module": lambda: nn.Linear(4, 1)}, ValueError, "1 output"),
        ({"module": lambda: nn.GRU(4, 2)}, TypeError, "one tensor"),
        ({"module": lambda: nn.Unflatten(1, (2, 2))}, ValueError, "rows × outputs"),
        ({"module": lambda: create_mlp().requires_grad_(False)}, ValueError, "no parameter to train"),
        ({"module": lambda: nn.BatchNorm1d(4, track_running_stats=False)}, ValueError, "track_running_stats"),
        (
            {"module": create_mlp, "optimizer": create_sgd(create_mlp().parameters())},
            TypeError,
            "function of the parameters",
        ),
        ({"module": create_mlp, "optimizer": list}, TypeError, "must return a torch optimizer"),
        (
            {"module": create_mlp, "optimizer": lambda _: create_sgd(create_mlp().parameters())},
            ValueError,
            "must create a new optimizer",
        ),
        ({"module": create_mlp, "optimizer": torch.optim.LBFGS}, ValueError, "training step .* failed"),
        ({"module": create_mlp, "device": "cuda:99"}, ValueError, "cuda:99"),
        ({"module": create_mlp, "device": "abacus"}, ValueError, "abacus"),
    ],
)
def test_invalid_module_optimizer_or_device_raises(arguments, error, message):
    with pytest.raises(error, match=message) as caught:
        PoolClassifier(**arguments).learn_many(X, Y)
    assert "\n" not in str(caught.value)


def test_failed_first_call_has_no_side_effects():
    images, y = create_images(40)
    model = PoolClassifier(module=create_lazy_cnn)
    with pytest.raises(ValueError, match="outputs"):
        model.learn_many(torch.zeros(3, 1, 9, 9), [0, 1, 2])
    expected = PoolClassifier(module=create_lazy_cnn).prequential(images, y).error
    np.testing.assert_array_equal(model.prequential(images, y).error, expected)


def test_missing_values_are_replaced_with_zero():
    missing = RNG.random(X.shape) < 0.1
    traces = [
        PoolClassifier(module=create_mlp, method="replay").prequential(np.where(missing, fill_value, X), Y)
        for fill_value in (np.nan, 0)
    ]
    np.testing.assert_array_equal(traces[0].error, traces[1].error)


class SqueezedLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


def test_regression_accepts_one_dimensional_outputs():
    rows, y = np.tile(X, (4, 1)), np.tile(0.5 * X[:, 0], 4)
    model = PoolRegressor(module=lambda: SqueezedLinear(4, 1))
    assert np.abs(model.prequential(rows, y).y_pred - y)[-100:].mean() < 0.05
    assert model.predict_one([2, 0, 0, 0]) == pytest.approx(1, abs=0.1)


def create_seeded_inputs(row_count=400, seed_count=5):
    return [(seed, np.random.default_rng(seed).normal(size=(row_count, 4))) for seed in range(seed_count)]


def compute_final_accuracy(compute_labels, transform=lambda rows: rows, **arguments):
    """Return the prequential accuracy on the last 100 of 400 rows, averaged over five seeds."""
    traces = [
        (PoolClassifier(seed, **arguments).prequential(transform(rows), compute_labels(rows)), rows)
        for seed, rows in create_seeded_inputs()
    ]
    return np.mean([(trace.y_pred == compute_labels(rows))[-100:] for trace, rows in traces])


def compute_linear_labels(rows):
    return (rows[:, 0] + rows[:, 1] > rows[:, 2]).astype(int)


def create_plain_mlp(output_count=2):
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, output_count))


@pytest.mark.parametrize("method", ["pool", "replay", "finetune"])
def test_linear_boundary_is_learned_within_400_rows(method):
    assert compute_final_accuracy(compute_linear_labels, module=lambda: nn.Linear(4, 2), method=method) > 0.93


def test_scaling_makes_accuracy_independent_of_feature_units():
    def rescale_features(rows):
        return rows * [1e5, 1e-4, 1, 30] + [1e6, 0, 2000, 0]

    assert (
        compute_final_accuracy(
            compute_linear_labels, rescale_features, module=create_plain_mlp, method="replay", scale=True
        )
        > 0.9
    )
    assert (
        compute_final_accuracy(compute_linear_labels, rescale_features, module=create_plain_mlp, method="replay") < 0.75
    )


class InputRecorder(nn.Module):
    """Records the last batch that it received."""

    last_inputs = None

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        InputRecorder.last_inputs = x.clone()
        return self.module(x)


def test_images_are_scaled_per_channel():
    images = np.random.default_rng(0).normal(size=(64, 2, 6, 6)) + np.arange(6)
    images[:, 1] = 100 * images[:, 1] + 500
    model = PoolClassifier(module=lambda: InputRecorder(create_lazy_cnn()), scale=True, method="finetune")
    model.learn_many(images, np.arange(64) % 2)
    model.predict_many(images)
    np.testing.assert_allclose(InputRecorder.last_inputs.std(dim=(0, 2, 3)), 1, atol=0.25)
    np.testing.assert_allclose(InputRecorder.last_inputs.mean(dim=(0, 2)), [(np.arange(6) - 2.5) / 2] * 2, atol=0.3)


@pytest.mark.parametrize("learner", ["er", "der++"])
@pytest.mark.parametrize(("center", "scale"), [(3e5, 8e4), (0, 1e-4), (1.08, 0.005), (50, 10), (0, 1)])
def test_regression_is_accurate_at_any_target_scale(center, scale, learner):
    errors = []
    for seed, rows in create_seeded_inputs():
        y = center + scale * rows[:, 0]
        trace = PoolRegressor(seed, module=lambda: create_plain_mlp(1), learner=learner).prequential(rows, y)
        errors.append(np.abs(trace.y_pred - y)[-100:].mean() / scale)
    assert np.mean(errors) < 0.2


class RescalingLinear(nn.Linear):
    def __init__(self, center, scale):
        super().__init__(4, 1)
        self.load_state_dict({"weight": torch.eye(4)[:1], "bias": torch.zeros(1)})
        self.center, self.scale = center, scale

    def forward(self, x):
        return self.center + self.scale * super().forward(x)


@pytest.mark.parametrize(("center", "scale"), [(3e5, 8e4), (0, 1e-4), (0.5, 2)])
def test_targets_are_not_scaled_if_module_outputs_match_them(center, scale):
    model = PoolRegressor(module=lambda: RescalingLinear(center, scale), optimizer=lambda p: torch.optim.SGD(p, 0))
    y = center + scale * X[:, 0]
    # Row 1 may have the first negative target, which is predicted as 0.
    np.testing.assert_allclose(model.prequential(X, y).y_pred[2:], y[2:], atol=1e-4 * scale)


def test_target_scaling_is_decided_once(tmp_path):
    model = PoolRegressor(
        module=lambda: RescalingLinear(0, 1), optimizer=lambda p: torch.optim.SGD(p, 0), method="replay"
    )
    model.learn_many(X, X[:, 0])
    model.save(tmp_path / "model")
    model = load(tmp_path / "model", model.module, model.optimizer)
    model.learn_many(np.tile(X, (3, 1)), np.tile(1e5 * X[:, 0], 3))
    np.testing.assert_allclose(model.predict_many(X), X[:, 0], atol=1e-5)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_concept_uses_its_own_weights_under_autocast(dtype, seed):
    rows = np.random.default_rng(seed).normal(size=(1400, 4))
    y = compute_linear_labels(rows) ^ (np.arange(1400) >= 700)
    with torch.autocast("cpu", dtype):
        model = PoolClassifier(seed, module=create_plain_mlp)
        trace = model.prequential(rows, y)
        first, second = (model.predict_many(X, concept=trace.concept[row_index]) for row_index in (690, -1))
    assert np.mean(first == compute_linear_labels(X)) > 0.9 and np.mean(second == compute_linear_labels(X)) < 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("optimizer", [None, create_sgd])
def test_module_of_other_precision_trains_and_saves(dtype, optimizer, tmp_path):
    arguments = {"module": lambda: create_mlp().to(dtype), "optimizer": optimizer}
    model = PoolClassifier(**arguments)
    model.learn_many(X[:150], Y[:150])
    model.save(tmp_path / "model")
    trace, loaded_trace = (
        instance.prequential(X[150:], Y[150:]) for instance in (model, load(tmp_path / "model", **arguments))
    )
    np.testing.assert_array_equal(trace.error, loaded_trace.error)
    assert np.mean(trace.y_pred == Y[150:]) > 0.85


def test_float64_module_receives_full_precision_inputs():
    model = PoolClassifier(module=lambda: InputRecorder(nn.Linear(4, 2).double()))
    model.learn_one(X[0], 0)
    model.predict_one(1e9 + X[1])
    np.testing.assert_array_equal(InputRecorder.last_inputs[-1], 1e9 + X[1])


@pytest.mark.parametrize(
    "wrap_logits", [lambda logits: SimpleNamespace(logits=logits), lambda logits: {"logits": logits}]
)
def test_outputs_can_wrap_logits(wrap_logits):
    class WrappingLinear(nn.Linear):
        def forward(self, x):
            return wrap_logits(super().forward(x))

    factories = lambda: WrappingLinear(4, 2), lambda: nn.Linear(4, 2)
    np.testing.assert_array_equal(
        *(PoolClassifier(module=create_module).prequential(X, Y).error for create_module in factories)
    )


@pytest.mark.parametrize("exact_weights", [0, 10**6])
def test_scaled_model_with_stored_concepts_resumes_exactly(exact_weights, tmp_path):
    def create_wide_mlp():
        return nn.Sequential(nn.Linear(4, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Linear(1024, 1))

    rows = 50 * np.random.default_rng(0).normal(size=(1600, 4))
    y = 1e4 + 100 * rows[:, 0] * np.repeat([1, -1, 1], [700, 700, 200])
    model = PoolRegressor(module=create_wide_mlp, scale=True, options={"network": {"exact_weights": exact_weights}})
    model.learn_many(rows[:1390], y[:1390])
    model.save(tmp_path / "model")
    trace, loaded_trace = (
        instance.prequential(rows[1390:], y[1390:]) for instance in (model, load(tmp_path / "model", create_wide_mlp))
    )
    np.testing.assert_array_equal(trace.y_pred, loaded_trace.y_pred)
    assert "devolve" in [event.kind for event in trace.events] and trace.error[-100:].mean() < 1500
