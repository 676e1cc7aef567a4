"""The built-in network's kernels give the same results as PyTorch."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ocl_recur.core.tasks import Classification, Regression
from ocl_recur.networks.loss import LossSpec
from ocl_recur.networks.mlp import kernels, training
from ocl_recur.networks.mlp.network import MLPNetwork, MLPSettings
from ocl_recur.networks.torch.device_loss import DeviceLoss
from ocl_recur.rows import Rows

fast_settings = settings(derandomize=True, database=None, deadline=None, max_examples=25)
seeds = st.integers(0, 2**16)


def compute_output_gradients(outputs, loss):
    return DeviceLoss.from_spec(loss, outputs.shape[1], outputs).compute_output_gradients(outputs.detach(), slice(None))


def forward_in_torch(network, state, X):
    """Return the parameters of `state` as tensors, and the outputs for `X` that torch computes from them."""
    parameters = [
        torch.tensor(layer, requires_grad=True)
        for layer in kernels.get_layer_views(state.parameter_state[0], network.shape)
    ]
    w1, b1, w2, b2, w3, b3 = parameters
    inputs = torch.tensor(network.compute_activations([state], X, 0, len(w1))[:, 0])
    return parameters, ((inputs @ w1 + b1).relu() @ w2 + b2).relu() @ w3 + b3


@fast_settings
@given(seeds, st.integers(1, 130), st.integers(1, 12), st.integers(1, 40), st.booleans(), st.booleans())
def test_outputs_and_gradients_match_autograd(
    seed, feature_count, output_count, row_count, is_classification, use_default_loss
):
    rng, network = np.random.default_rng(seed), MLPNetwork(Classification() if is_classification else Regression())
    network.resize(feature_count, output_count)
    state = network.create_state(rng)
    y = rng.integers(output_count, size=row_count) if is_classification else rng.normal(size=(row_count, output_count))
    X = np.where(
        rng.random((row_count, feature_count)) < 0.1, np.nan, 100 + 10 * rng.normal(size=(row_count, feature_count))
    )
    network.update_scalers(state, Rows(X, y, np.arange(row_count)))
    state.parameter_state[:2] = rng.normal(scale=0.2, size=state.parameter_state.shape[1])
    state.target_scaler_state[0], state.target_scaler_state[1:3] = 0, 1  # center 0 and scale 1
    distillation_targets = rng.normal(size=(row_count, max(output_count - 1, 1)))
    loss = (
        LossSpec(y)
        if use_default_loss
        else LossSpec(y, rng.random(row_count), 0.3, distillation_targets, rng.random(row_count))
    )

    parameters, outputs = forward_in_torch(network, state, X)
    np.testing.assert_allclose(network.forward([state], X)[:, 0], outputs.detach(), atol=1e-4)
    gradients = torch.autograd.grad(outputs, parameters, compute_output_gradients(outputs, loss))
    expected = torch.cat([gradient.ravel() for gradient in gradients])
    np.testing.assert_allclose(network.compute_gradient(state, X, loss), expected, atol=1e-3, rtol=1e-3)


def test_inputs_are_encoded_as_ramps_and_clipped_features():
    network = MLPNetwork(Classification(), MLPSettings(ramps=9))
    network.resize(3, 2)
    state, X = network.create_state(np.random.default_rng(0)), np.array([[0.1, np.nan, 7.0]])
    state.input_scaler_state[1] = 1  # the inverse scales
    ramps = (np.nan_to_num(X).T - np.linspace(-1.6, 1.6, 9)) / 0.4
    expected = [*ramps.clip(-0.5, 0.5).ravel(), 0.1, 0, 5]
    np.testing.assert_allclose(network.compute_activations([state], X, 0, 30)[0, 0], expected, atol=1e-6)


def test_row_outputs_do_not_depend_on_the_batch():
    rng, network = np.random.default_rng(0), MLPNetwork(Classification())
    network.resize(7, 3)
    state, X = network.create_state(rng), rng.normal(size=(35, 7))
    network.update_scalers(state, Rows(X, np.zeros(35, int), np.arange(35)))
    state.parameter_state[1] = rng.normal(size=state.parameter_state.shape[1])
    np.testing.assert_array_equal(network.forward([state], X), [network.forward([state], x[None])[0] for x in X])


@fast_settings
@given(seeds)
def test_optimizer_matches_torch_adamw(seed):
    rng, parameter_state = np.random.default_rng(seed), np.zeros((4, 50), np.float32)
    parameter_state[0] = rng.normal(size=50)
    weights = torch.tensor(parameter_state[0], requires_grad=True)
    optimizer = torch.optim.AdamW([weights], lr=0.01, betas=(0.6, 0.99), weight_decay=0.05, eps=1e-8)
    for step, gradient in enumerate(rng.normal(size=(5, 50)).astype(np.float32), 1):
        training.apply_adamw_step(parameter_state, gradient, step, (0.01, 0.6, 0.99, 0.05, 1e-8, 0.5))
        weights.grad = torch.tensor(gradient)
        optimizer.step()
    np.testing.assert_allclose(parameter_state[0], weights.detach(), atol=1e-5)


@fast_settings
@given(seeds, st.integers(2, 9))
def test_loss_gradient_matches_cross_entropy(seed, class_count):
    rng = np.random.default_rng(seed)
    logits, y = torch.tensor(rng.normal(size=(7, class_count)), requires_grad=True), rng.integers(class_count, size=7)
    torch.nn.functional.cross_entropy(logits, torch.tensor(y)).backward()
    np.testing.assert_allclose(compute_output_gradients(logits, LossSpec(y)), logits.grad, atol=1e-6)
