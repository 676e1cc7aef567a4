"""The default training recipe for images, which the baselines get too."""

import numpy as np
import pytest
import torch
from image_streams import create_cnn, create_images, create_stream
from torch import nn

from ocl_recur import PoolClassifier, load
from ocl_recur.concepts.buffers import ReservoirSamplingBuffer
from ocl_recur.networks.torch.augmentation import flip_and_shift, mix_images
from ocl_recur.preprocessing.invariance import FLIP, SHIFT_X, InvarianceTest
from ocl_recur.rows import Rows

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def create_shapes(difference, y, seed=0):
    """Return 16 × 16 images of a triangle, whose classes differ only in its `difference`."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 0.2, (len(y), 3, 16, 16)).astype(np.float32)
    for image, label, (top, left) in zip(X, y, rng.integers(2, 6, size=(len(y), 2)), strict=True):
        left = 3 + 2 * label if difference == "position" else left
        shape = np.tri(8)[:, :: -1 if difference == "mirror" and label else 1]
        image[label if difference == "colour" else slice(None), top : top + 8, left : left + 8] += 0.7 * shape
    return X


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("difference", "forbidden"), [("mirror", [FLIP]), ("position", [SHIFT_X]), ("colour", [])])
def test_only_transforms_that_merge_classes_are_forbidden(difference, forbidden, is_sorted, seed):
    y = np.random.default_rng(seed).integers(2, size=400)
    y = np.sort(y) if is_sorted else y
    X, test = create_shapes(difference, y, seed), InvarianceTest(2)
    for start in range(0, len(y), 10):
        test.update(X[start : start + 10], y[start : start + 10])
    assert [np.flatnonzero(~is_allowed).tolist() for is_allowed in test.is_allowed] == [forbidden] * 2


def test_default_augmentation_keeps_mirror_images_apart():
    def create_module():
        return nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(196, 2))

    y = np.random.default_rng(0).integers(2, size=700)
    X, accuracies = create_shapes("mirror", y), []
    for augmentation in ("auto", lambda images: images.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(3))):
        model = PoolClassifier(module=create_module, augmentation=augmentation, replay_batch_size=10)
        model.learn_many(X[:600], y[:600])
        accuracies.append((model.predict_many(X[600:]) == y[600:]).mean())
    assert accuracies[0] > 0.95 and accuracies[1] < 0.75


def test_flip_and_shift_moves_whole_pixels_where_allowed():
    images = torch.zeros(400, 1, 16, 32).index_fill(3, torch.tensor([10]), 1) * (torch.arange(16) == 8)[:, None]
    is_allowed = torch.tensor([[False] * 3, [True, False, False], [False, True, False], [False, False, True]])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        positions = flip_and_shift(images, is_allowed.repeat_interleave(100, 0)).nonzero()[:, 2:].view(4, 100, 2)
    assert [{*map(tuple, group.tolist())} for group in positions] == [
        {(8, 10)},
        {(8, 10), (8, 21)},
        {(8, x) for x in range(6, 15)},
        {(y, 10) for y in range(6, 11)},
    ]


def test_mixed_target_is_the_fraction_of_each_image():
    targets = (torch.arange(200) >= 100).float()[:, None]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        images, mixed_targets = mix_images(
            targets.view(-1, 1, 1, 1).expand(-1, 3, 8, 8), targets, torch.arange(200) >= 50, 100
        )
    torch.testing.assert_close(images.mean(dim=(1, 2, 3)), mixed_targets[:, 0])
    assert not mixed_targets[:50].any() and mixed_targets[50:100].mean() > 0.15


@pytest.mark.parametrize("seed", range(3))
def test_logit_adjustment_protects_old_classes(seed):
    y = np.random.default_rng(seed).integers(2, size=600) + np.repeat([0, 2], 300)
    X, probabilities = create_images(y, seed, noise=300), []
    for adjustment in (1.0, 0.0):
        options = {"network": {"logit_adjustment": adjustment}}
        model = PoolClassifier(seed, module=create_cnn, method="replay", replay_batch_size=4, options=options)
        model.learn_many(X, y)
        probabilities.append(model.predict_proba_many(X, concept="any")[[0, 1]].sum(axis=1).mean())
    assert probabilities[0] > probabilities[1] + 0.05


def test_logit_of_a_class_that_has_not_appeared_is_not_trained():
    module, y = create_cnn(), np.arange(60) % 2 * 2
    model = PoolClassifier(module=lambda: module, optimizer=torch.optim.Adam)
    model.learn_many(create_images(y), y)
    assert (model.get_module().module[-1].bias != module[-1].bias)[:3].tolist() == [True, False, True]


@pytest.mark.parametrize("method", ["finetune", "replay", "restart", "pool"])
def test_every_method_learns_bytes_and_floats_alike(method):
    X, y = create_stream(300)
    byte_trace, float_trace = (
        PoolClassifier(module=create_cnn, method=method, replay_batch_size=10).prequential(images, y)
        for images in (X, X / 255)
    )
    assert (byte_trace.y_pred == y)[-100:].mean() > 0.9 and (byte_trace.y_pred == float_trace.y_pred).mean() > 0.95


@pytest.mark.parametrize("divisor", [1, 255])
def test_buffer_holds_bytes_until_they_would_lose_something(divisor):
    (X, y), rng, buffer = create_stream(20), np.random.default_rng(0), ReservoirSamplingBuffer(20)
    X = X / np.float32(divisor)
    X[15] += 1e-4
    for start, dtype in ((0, np.uint8), (10, np.float32)):
        buffer.add(Rows(X, y, np.arange(20))[start : start + 10], rng)
        assert buffer.storage.X.dtype == dtype
        np.testing.assert_array_equal(buffer.get_rows().X, X[: start + 10])


@requires_cuda
@pytest.mark.parametrize("learner", ["er", "der++"])
def test_cuda_graphs_train_like_eager_steps(learner, monkeypatch, tmp_path):
    (X, y), traces = create_stream(2400), []
    y[1200:] = (y[1200:] + 1) % 6
    for warm_up_calls in (10**9, 3):
        monkeypatch.setattr("ocl_recur.networks.torch.cuda_graphs.WARM_UP_CALLS", warm_up_calls)
        traces.append((model := PoolClassifier(module=create_cnn, learner=learner, device="cuda")).prequential(X, y))
    graph_kinds = {key[0][0] for key, entry in model._method.state.graphs.entries.items() if entry.graph}
    assert graph_kinds == {"score", "step"} and model.concept == 1
    assert (traces[0].y_pred == traces[1].y_pred).mean() > 0.97 and (traces[1].y_pred == y)[-500:].mean() > 0.95
    model.save(tmp_path / "model")
    for device in ("cpu", "cuda"):
        loaded = load(tmp_path / "model", create_cnn, device=device)
        assert (loaded.prequential(X[-300:], y[-300:]).y_pred == y[-300:]).mean() > 0.95
    assert (model.get_module()(torch.from_numpy(X[-300:]).cuda()).argmax(dim=1).cpu().numpy() == y[-300:]).mean() > 0.95


@requires_cuda
@pytest.mark.parametrize("get_factor", [lambda x: float(x.abs().max() >= 0), lambda x: 1 + 0.01 * np.random.rand()])  # noqa: NPY002
def test_module_with_host_logic_trains_eagerly_on_cuda(get_factor):
    class HostLogic(nn.Sequential):
        def forward(self, x):
            return get_factor(x) * super().forward(x)

    (X, y), model = create_stream(1200), PoolClassifier(module=lambda: HostLogic(create_cnn()), device="cuda")
    assert (model.prequential(X, y).y_pred == y)[-300:].mean() > 0.95
    assert not model._method.state.graphs.is_capturable
