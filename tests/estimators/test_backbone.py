import copy
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from ocl_recur import PoolClassifier, PoolRegressor, load
from ocl_recur.networks.torch.feature_extractor import load_feature_extractor

forward_batch_sizes = []


class HalfBrightness(nn.Module):
    """Outputs the peak brightness of each image half. Has a large unused layer that checkpoints must not store."""

    def __init__(self):
        super().__init__()
        self.unused, self.norm = nn.Linear(1000, 1000), nn.BatchNorm1d(2)

    def forward(self, images):
        forward_batch_sizes.append(len(images))
        return self.norm(torch.stack([half.amax(dim=(1, 2, 3)) for half in images.chunk(2, dim=3)], dim=1))


rng = np.random.default_rng(0)
IMAGES = (rng.random((400, 3, 16, 16)) * rng.random((400, 1, 1, 2)).repeat(8, axis=3)).astype(np.float32)
FEATURES = HalfBrightness().eval()(torch.as_tensor(IMAGES)).detach().numpy()
Y = np.where(FEATURES[:, 0] > FEATURES[:, 1], "left", "right")


def test_backbone_matches_precomputed_features_and_runs_once_per_row():
    model, expected = PoolClassifier(backbone=HalfBrightness), PoolClassifier().prequential(FEATURES, Y).y_pred.tolist()
    forward_batch_sizes.clear()
    predictions = model.prequential(IMAGES[:300], Y[:300]).y_pred.tolist()
    assert sum(forward_batch_sizes) == 300 and 1 < max(forward_batch_sizes) < 300
    for image, label in zip(IMAGES[300:], Y[300:], strict=True):
        predictions.append(model.predict_one(image))
        model.learn_one(image, label)
    assert sum(forward_batch_sizes) == 400 and predictions == expected
    assert model.identify(IMAGES) == model.concept and len(model.predict_many(IMAGES[:0])) == 0


def test_checkpoint_excludes_weights_and_images_and_rejects_different_backbone(tmp_path):
    (model := PoolClassifier(backbone=HalfBrightness, options={"experts": ["linear"]})).learn_many(IMAGES, Y)
    model.learn_one(IMAGES[0], None, id="pending")
    model.save(path := tmp_path / "model")
    assert path.stat().st_size < IMAGES.nbytes
    for restored in (load(path, backbone=HalfBrightness), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(restored.predict_proba_many(IMAGES), model.predict_proba_many(IMAGES))
        assert restored.label("pending", "left")
    with pytest.raises(ValueError, match="pass it to load as backbone="):
        load(path)
    with pytest.raises(ValueError, match="different weights"):
        load(path, backbone=lambda: nn.Sequential(nn.Flatten(), nn.Linear(768, 2)))


def test_tabular_backbone_with_module_is_independent_of_user_instance():
    network, frame = nn.Sequential(nn.Linear(2, 8), nn.Dropout()), pd.DataFrame(FEATURES, columns=["a", "b"])
    model = PoolRegressor(backbone=lambda: network, module=lambda: nn.Linear(8, 1))
    model.learn_many(frame, FEATURES[:, 0])
    before = model.predict_many(frame[:5] + 1)
    nn.init.zeros_(network[0].weight)
    assert network.training and model.feature_names == ["a", "b"]
    assert model.predict_many(frame[["b", "a"]][:5] + 1).tolist() == pytest.approx(before.tolist())
    assert model.predict_one({"b": 0.0, "a": 3.0}) != model.predict_one({"b": 3.0, "a": 0.0})


@pytest.mark.parametrize(
    ("backbone", "X", "message"),
    [
        (nn.Identity(), IMAGES, "write backbone=lambda"),
        ("resnet18", IMAGES, "like 'timm:"),
        (lambda: 3, IMAGES, "must return a torch module"),
        (HalfBrightness, FEATURES, r"does not take rows of shape \(2,\)"),
        (nn.Identity, [{"a": "text"}] * 400, "accepts only numbers"),
    ],
)
def test_invalid_backbone_or_input_raises(backbone, X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PoolClassifier(backbone=backbone).learn_many(X, Y)


@pytest.fixture
def timm(monkeypatch):
    """Install a fake timm with two models that resize images to 4 × 4, and return the names of the created models."""
    created_names = []

    def create_model(name, pretrained, num_classes):
        created_names.append(name)
        return nn.Flatten()

    data = SimpleNamespace(
        resolve_model_data_config=lambda _: {"size": 4},
        create_transform=lambda size: lambda images: nn.functional.adaptive_avg_pool2d(images, size),
    )
    fake_timm = SimpleNamespace(create_model=create_model, data=data, list_models=lambda **_: [])
    fake_timm.list_pretrained = lambda: ["tiny.a", "tiny.b"]
    monkeypatch.setitem(sys.modules, "timm", fake_timm)
    return created_names


def test_timm_accepts_common_image_formats_and_loads_by_name(timm, tmp_path):
    pixels = (IMAGES[:, :1] * 255).astype(np.uint8).repeat(3, axis=1)
    (model := PoolClassifier(backbone="timm:tiny.a")).learn_many(pixels, Y)
    model.save(tmp_path / "model")
    model, expected = load(tmp_path / "model"), model.predict_proba_many(pixels)
    for images in (pixels / 255, pixels.transpose(0, 2, 3, 1), pixels[:, 0], pixels.repeat(2, axis=2)):
        np.testing.assert_allclose(model.predict_proba_many(images), expected, atol=1e-3)
    with pytest.raises(ValueError, match="from 0 to 1"):
        model.predict_many(pixels.astype(float))


@pytest.mark.parametrize("name", ["timm:hf-hub:someone/model", "timm:local-dir:.", "os:getcwd"])
def test_checkpoint_can_reference_only_builtin_timm_models(timm, name, tmp_path):
    model = PoolClassifier(backbone="timm:tiny.b")
    model.backbone = name
    model.save(tmp_path / "model")
    timm.clear()
    with pytest.raises(ValueError, match=r"no pretrained model|like 'timm:"):
        load(tmp_path / "model")
    assert not timm


class LengthEncoder:
    def encode(self, texts):
        return np.array([[len(text), text.count(" ")] for text in texts], np.float32)


def test_sentence_model_appends_text_embeddings():
    lengths = rng.integers(5, 60, 600)
    rows = [{"text": "".join(rng.choice(list("abcdef"), length)), "shop": "web", "n": 1.5} for length in lengths]
    rows[3]["text"] = None
    y, predictions = lengths > 30, []
    for X in (rows, pd.DataFrame(rows)):
        model = PoolClassifier(backbone=LengthEncoder, categorical=["shop"])
        predictions.append(model.prequential(X, y).y_pred.tolist())
        assert sorted(model.feature_names) == ["n", "shop", "text"]
    assert predictions[0] == predictions[1] and np.mean(predictions[0][200:] == y[200:]) > 0.85
    assert model.predict_one({"text": "z" * 55})


@pytest.mark.parametrize(
    "nest", [lambda text: {"body": text}, lambda text: [text, text], lambda text: [{"body": text}]]
)
def test_sentence_model_embeds_nested_text(nest):
    lengths = rng.integers(5, 60, 400)
    rows = [{"mail": nest("".join(rng.choice(list("abcdef"), length)))} for length in lengths]
    for X in (rows, pd.DataFrame(rows)):
        y_pred = PoolClassifier(backbone=LengthEncoder).prequential(X, lengths > 30).y_pred
        assert np.mean(y_pred[200:] == (lengths > 30)[200:]) > 0.85


class EncoderWithoutPooler(nn.Module):
    """Adds the mean embedding of the attended tokens to each token's embedding."""

    config = SimpleNamespace(pad_token_id=0)

    def __init__(self, wrap_output):
        super().__init__()
        self.embedding, self.wrap_output = nn.Embedding(10, 4), wrap_output

    def forward(self, input_ids, attention_mask=None):
        states = self.embedding(input_ids)
        mask = (torch.ones_like(input_ids) if attention_mask is None else attention_mask)[..., None]
        return self.wrap_output(states + (states * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True))


@pytest.mark.parametrize(
    "wrap_output",
    [
        lambda states: {"last_hidden_state": states},
        lambda states: SimpleNamespace(last_hidden_state=states, pooler_output=None),
        lambda states: (states, None),
    ],
)
def test_transformer_without_pooler_gives_mean_of_unpadded_tokens(wrap_output):
    extractor = load_feature_extractor(lambda: EncoderWithoutPooler(wrap_output), "cpu")
    expected = 2 * extractor.network.embedding.weight[[3, 5]].mean(0, keepdim=True).detach()
    for input_ids in ([[3, 5]], [[3, 5, 0, 0]]):
        np.testing.assert_allclose(extractor.extract_features(np.array(input_ids)), expected, atol=1e-6)


def test_timm_border_crop_matches_transform_of_pil_image(monkeypatch):
    timm = pytest.importorskip("timm")
    network = nn.Identity()
    network.pretrained_cfg = {"crop_mode": "border", "input_size": (3, 16, 16), "crop_pct": 1.0}
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: network)
    pixels = rng.integers(256, size=(8, 16, 3), dtype=np.uint8)
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(Image.fromarray(pixels))
    features = load_feature_extractor("timm:test_vit.r160_in1k", "cpu").extract_features(pixels[None])
    np.testing.assert_allclose(features[0], expected.ravel(), atol=0.01)
