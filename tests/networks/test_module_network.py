"""A user's module through the `Network` interface."""

import copy
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from ocl_recur.networks.loss import LossSpec, QuadraticPenalty
from ocl_recur.networks.torch import network as module_network
from ocl_recur.networks.torch.executor import MAX_FORWARD_BATCH_SIZE
from ocl_recur.networks.torch.network import ModuleNetwork, ModuleSettings
from ocl_recur.networks.torch.optimizers import ADAM_BETA2
from ocl_recur.rows import Rows

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
Y = np.arange(16) % 3


def create_loss(rows):
    return LossSpec(Y[: len(rows)])


def create_batch_norm_mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))


def create_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def create_adamw(parameters):
    """Return torch's equivalent of the default optimizer, for layers with 4 and 8 inputs."""
    *first, weight, bias = parameters
    rate, decay = ModuleSettings.rate, ModuleSettings.decay
    groups = [{"params": first, "lr": rate / 4**0.5}, {"params": [weight, bias], "lr": rate / 8**0.5}]
    return torch.optim.AdamW(groups, betas=(0.0, ADAM_BETA2), weight_decay=decay)


def create_network_and_state(create_module, optimizer=None, output_count=3, **settings):
    network = ModuleNetwork(create_module, optimizer, settings=ModuleSettings(**settings))
    network.resize(X.shape[1], output_count)
    return network, network.create_state(np.random.default_rng(0))


def train_and_predict(network, state, step_count=3, rows=X):
    rng = np.random.default_rng(1)
    for _ in range(step_count):
        network.step(state, rows, create_loss(rows), rng)
    return network.forward([state], X)[:, 0]


@pytest.mark.parametrize(("optimizer_factory", "reference_factory"), [(None, create_adamw), (create_sgd, create_sgd)])
def test_steps_match_plain_training_loop(optimizer_factory, reference_factory):
    module = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    actual = train_and_predict(*create_network_and_state(lambda: module, optimizer_factory, averaging=1), step_count=10)
    optimizer = reference_factory(module.parameters())
    for _ in range(10):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(torch.tensor(X)), torch.tensor(Y)).backward()
        optimizer.step()
    np.testing.assert_allclose(actual, module.eval()(torch.tensor(X)).detach(), atol=1e-4)


@pytest.mark.parametrize("optimizer", [None, create_sgd, torch.optim.NAdam])
def test_snapshot_holds_weights_buffers_and_optimizer_state(optimizer):
    network, state = create_network_and_state(create_batch_norm_mlp, optimizer)
    before = train_and_predict(network, state)
    snapshots = [network.copy(state), pickle.loads(pickle.dumps(state))]
    after = train_and_predict(network, state)
    assert not np.allclose(before, after)
    for snapshot in snapshots:
        np.testing.assert_array_equal(network.forward([snapshot, state], X), np.stack([before, after], axis=1))
        np.testing.assert_array_equal(train_and_predict(network, snapshot), after)


class CallCountingLinear(nn.Linear):
    """Modifies its buffer and its input in place, in both training and evaluation mode."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x.mul_(2)) + self.calls


@pytest.mark.parametrize("create_module", [create_batch_norm_mlp, CallCountingLinear])
def test_read_only_methods_have_no_side_effects(create_module):
    network, state = create_network_and_state(create_module)
    before, rows = train_and_predict(network, state), X.copy()
    network.compute_embeddings(state, rows)
    network.compute_gradient(state, rows, create_loss(rows))
    network.forward([state, state], rows)
    np.testing.assert_array_equal(rows, X)
    np.testing.assert_array_equal(network.forward([state], X)[:, 0], before)


def test_forward_returns_only_known_classes():
    network, state = create_network_and_state(lambda: nn.Linear(4, 10))
    assert network.validate_input_spec((4,), has_integer_inputs=False) == ("float32", 10)
    assert network.forward([state], X).shape == (16, 1, 3)


def test_embedding_is_input_of_last_layer():
    module = create_batch_norm_mlp().eval()
    network, state = create_network_and_state(lambda: module)
    np.testing.assert_allclose(network.compute_embeddings(state, X), module[:-1](torch.tensor(X)).detach(), atol=1e-6)


def test_penalty_is_added_to_gradient():
    network, state = create_network_and_state(
        lambda: nn.Linear(4, 3), lambda parameters: torch.optim.SGD(parameters, lr=1)
    )
    weights, gradient = network.get_flat_weights(state), network.compute_gradient(state, X, create_loss(X))
    penalty = np.linspace(-1, 1, len(weights))
    network.step(state, X, create_loss(X), np.random.default_rng(0), penalty)
    np.testing.assert_allclose(network.get_flat_weights(state), weights - gradient - penalty, atol=1e-6)


def test_batch_norm_uses_running_statistics_for_single_row():
    network, state = create_network_and_state(create_batch_norm_mlp)
    before = network.get_flat_weights(state)
    train_and_predict(network, state, rows=X[:1])
    assert not np.allclose(network.get_flat_weights(state), before)
    assert state.buffers[0].count_nonzero() == 0
    train_and_predict(network, state)
    assert state.buffers[0].count_nonzero() == 8


def test_quadratic_penalty_matches_its_formula():
    network, state = create_network_and_state(lambda: nn.Linear(4, 3), create_sgd)
    copied_state, importance = network.copy(state), np.linspace(0, 1, 15)
    for anchor in (np.zeros(15), np.ones(15)):
        penalty = 3 * importance * (network.get_flat_weights(state) - anchor)
        network.step(state, X, create_loss(X), np.random.default_rng(0), penalty)
        network.step(
            copied_state, X, create_loss(X), np.random.default_rng(0), QuadraticPenalty(anchor, importance, 3.0)
        )
    np.testing.assert_allclose(network.get_flat_weights(copied_state), network.get_flat_weights(state), atol=1e-6)


def test_overflowing_gradient_is_zeroed_with_warning():
    network, state = create_network_and_state(create_batch_norm_mlp, create_sgd)
    before = network.get_flat_weights(state), network.forward([state], X)[:, 0]
    with pytest.warns(RuntimeWarning, match="set to zero"):
        after = train_and_predict(network, state, rows=X * 1e30)
    np.testing.assert_array_equal(network.get_flat_weights(state), before[0])
    np.testing.assert_array_equal(after, before[1])


@pytest.mark.parametrize("optimizer", [None, create_sgd, torch.optim.AdamW])
@pytest.mark.parametrize("is_classification", [True, False])
@pytest.mark.parametrize("exact_weights", [0, 10**6])
def test_steps_read_nothing_from_device(optimizer, is_classification, exact_weights, monkeypatch):
    """A tensor on the meta device has no values: reading one fails, as does mixing it with one on the CPU."""

    def create_module():
        return nn.Sequential(nn.Linear(4, 1024), nn.BatchNorm1d(1024), nn.Dropout(0.3), nn.Linear(1024, 3)).bfloat16()

    network, state = create_network_and_state(create_module, optimizer, scale=True, exact_weights=exact_weights)
    y, sample_weights = Y if is_classification else 1e4 * X[:, :3].astype(float), np.full(16, 1 / 8)
    network.update_scalers(state, Rows(X, y, np.arange(16)))
    penalty = QuadraticPenalty(network.get_flat_weights(state), np.abs(network.get_flat_weights(state)), 1.0)
    monkeypatch.setattr(module_network, "validate_device", torch.device)
    monkeypatch.setattr(module_network, "fork_global_rngs", lambda *_: nullcontext())
    network.attach_factories(create_module, optimizer, "meta")
    for _ in range(2):
        network.step(
            state,
            X,
            LossSpec(y, sample_weights, 0.3, X[:, :2], sample_weights),
            np.random.default_rng(0),
            penalty,
            step_count=2,
        )
        state = network.copy(state)
    with pytest.raises(NotImplementedError, match="meta"):
        network.forward([state], X)


def test_predictions_use_averaged_weights():
    network, state = create_network_and_state(lambda: nn.Linear(4, 3, bias=False), create_sgd, averaging=0.5)
    average = network.get_flat_weights(state)
    for step in range(12):
        outputs = train_and_predict(network, state, step_count=1)
        average += max(0.5, 3 / (step + 3)) * (network.get_flat_weights(state) - average)
    np.testing.assert_allclose(outputs, X @ average.reshape(3, 4).T, atol=1e-5)


def test_buffer_with_infinities_is_not_averaged():
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))

        def forward(self, x):
            return super().forward((x + self.mask).softmax(dim=1))

    assert train_and_predict(*create_network_and_state(Masked)).all()


def test_learning_rate_decays_with_schedule_position():
    network, state = create_network_and_state(lambda: nn.Linear(4, 3))
    decayed_state, before = network.copy(state), network.get_flat_weights(state)
    network.set_schedule_position(decayed_state, 6000)
    train_and_predict(network, state, step_count=1), train_and_predict(network, decayed_state, step_count=1)
    np.testing.assert_allclose(
        network.get_flat_weights(decayed_state) - before, (network.get_flat_weights(state) - before) / 2, atol=1e-6
    )


def correlate_units(layer):
    """Add a common direction to the units of `layer`, as training does."""
    layer.weight.data += 0.5 * layer.weight.data[:1].clone()
    return layer


@pytest.mark.parametrize("seed", range(3))
def test_pretrained_layers_get_smaller_updates(seed):
    def compute_update_sizes(initialize_layer):
        torch.manual_seed(seed)
        module = nn.Sequential(nn.Linear(4, 64), *(initialize_layer(nn.Linear(64, n)) for n in (64, 64, 32)))
        network, state = create_network_and_state(lambda: module, output_count=32)
        before = network.get_flat_weights(state)
        train_and_predict(network, state, step_count=1)
        parts = np.split(np.abs(network.get_flat_weights(state) - before), np.cumsum([64 * 5, 64 * 65, 64 * 65]))
        return np.array([np.median(part) for part in parts])

    with torch.random.fork_rng():
        first, lower, upper, head = compute_update_sizes(correlate_units) / compute_update_sizes(lambda layer: layer)
    assert lower < upper < 0.2 and (first, head) == pytest.approx((1, 1), abs=0.02)


@pytest.mark.parametrize(("initialize_layer", "max_size_ratio"), [(lambda layer: layer, 0.3), (correlate_units, 0.18)])
def test_quantized_snapshot_is_small_and_accurate(initialize_layer, max_size_ratio):
    def create_module():
        return nn.Sequential(nn.Linear(4, 256), initialize_layer(nn.Linear(256, 1001)), nn.Tanh(), nn.Linear(1001, 3))

    network, state = create_network_and_state(create_module, exact_weights=100_000)
    untrained, outputs = network.forward([state], X)[:, 0], train_and_predict(network, state, step_count=10)
    snapshot = network.copy(state)
    assert len(pickle.dumps(snapshot)) < max_size_ratio * network.get_flat_weights(state).nbytes
    quantized, copied = network.forward([snapshot, network.copy(snapshot)], X).swapaxes(0, 1)
    assert np.abs(quantized - outputs).mean() < 0.03 * np.abs(outputs - untrained).mean()
    np.testing.assert_array_equal(copied, quantized)
    copied_state = pickle.loads(pickle.dumps(snapshot))
    np.testing.assert_array_equal(train_and_predict(network, copied_state), train_and_predict(network, snapshot))


def test_updates_below_bfloat16_precision_accumulate():
    module = nn.Linear(4, 3).bfloat16()
    updates = []
    for create_module in (lambda: module, lambda: copy.deepcopy(module).float()):
        network, state = create_network_and_state(
            create_module, lambda parameters: torch.optim.SGD(parameters, lr=1e-3)
        )
        before = network.get_flat_weights(state)
        train_and_predict(network, state, step_count=100)
        updates.append(network.get_flat_weights(state) - before)
    np.testing.assert_allclose(*updates, atol=0.02 * np.abs(updates[1]).max())


def test_large_input_is_processed_in_batches():
    module, sizes = create_batch_norm_mlp(), []
    module.register_forward_pre_hook(lambda layer, inputs: sizes.append(len(inputs[0])))
    network, state = create_network_and_state(lambda: module)
    many_rows = np.tile(X, (50, 1))
    np.testing.assert_allclose(network.forward([state], many_rows)[-16:], network.forward([state], X), atol=1e-6)
    np.testing.assert_allclose(
        network.compute_embeddings(state, many_rows)[-16:], network.compute_embeddings(state, X), atol=1e-6
    )
    assert max(sizes) <= MAX_FORWARD_BATCH_SIZE < len(many_rows)


@pytest.mark.filterwarnings("ignore:the module's gradient")
@pytest.mark.parametrize("extreme_value", [np.nan, np.inf, -np.inf, 1e15, 1e25, 3e38])
@pytest.mark.parametrize(
    "create_module", [create_batch_norm_mlp, lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))]
)
def test_extreme_value_leaves_state_finite(create_module, extreme_value):
    network, state = create_network_and_state(create_module)
    rows = X.copy()
    rows[0] = extreme_value
    train_and_predict(network, state, rows=rows)
    assert np.isfinite(network.forward([state], rows)).all()
    assert all(tensor.isfinite().all() for tensor in [*state.weights, *state.buffers])


class Backbone(nn.Sequential):
    call_count = 0

    def forward(self, x):
        Backbone.call_count += 1
        return super().forward(x)


def create_frozen_mlp(width=64):
    backbone = Backbone(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.5), nn.Linear(width, 8))
    return nn.Sequential(backbone.requires_grad_(False), nn.ReLU(inplace=True), nn.Linear(8, 3))


def test_frozen_backbone_keeps_weights_and_statistics():
    network, state = create_network_and_state(create_frozen_mlp)
    before = network.compute_embeddings(state, X)
    train_and_predict(network, state)
    np.testing.assert_array_equal(network.compute_embeddings(state, X), before)
    np.testing.assert_array_equal(network.compute_embeddings(network.create_state(np.random.default_rng(5)), X), before)


def test_frozen_backbone_is_stored_once():
    network, state = create_network_and_state(lambda: create_frozen_mlp(width=5000))
    train_and_predict(network, state)
    assert len(pickle.dumps(state)) < len(pickle.dumps(network.__getstate__())) / 100


def test_frozen_backbone_runs_once_for_all_states():
    network, state = create_network_and_state(create_frozen_mlp)
    states = [state, network.create_state(np.random.default_rng(1)), network.create_state(np.random.default_rng(2))]
    expected = np.concatenate([network.forward([single_state], X) for single_state in states], axis=1)
    Backbone.call_count = 0
    np.testing.assert_array_equal(network.forward(states, X), expected)
    assert Backbone.call_count == 1


def test_frozen_layer_after_trainable_layer_runs_for_each_state():
    network, state = create_network_and_state(
        lambda: nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3).requires_grad_(False))
    )
    other = network.create_state(np.random.default_rng(1))
    np.testing.assert_array_equal(network.forward([state, other], X)[:, 1:], network.forward([other], X))


class HalfPrecision(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Linear(4, 8).bfloat16(), nn.Linear(8, 3)

    def forward(self, x):
        with torch.no_grad():
            x = self.backbone(x.bfloat16()).float()
        return self.head(x)


def test_weight_without_gradient_does_not_decay_and_bfloat16_is_copied():
    network, state = create_network_and_state(HalfPrecision)
    before = network.compute_embeddings(state, X)
    train_and_predict(network, state, step_count=20)
    np.testing.assert_array_equal(network.compute_embeddings(state, X), before)
    np.testing.assert_array_equal(train_and_predict(network, copy.deepcopy(state)), train_and_predict(network, state))
