import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ocl_recur import PoolClassifier, load
from ocl_recur.experiments import runner
from ocl_recur.experiments.journal import TraceJournal
from ocl_recur.streams import Scenario

NETWORKS_SOURCE = """
from torch import nn


class InputCheck(nn.Module):
    def forward(self, images):
        assert images.shape[1:] == (3, 6, 8) and 0 <= images.min() <= images.max() <= 1
        return images


def create_backbone():
    return nn.Sequential(InputCheck(), nn.AdaptiveAvgPool2d((1, 2)), nn.Flatten())


def create_cnn():
    return nn.Sequential(InputCheck(), nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(2))


def create_linear():
    return nn.Linear(1, 2)


def create_text_encoder():
    class LengthEncoder:
        def encode(self, texts):
            assert all(" " in text for text in texts)
            return [[float(len(text))] for text in texts]

    return LengthEncoder()
"""


@pytest.fixture
def networks_file(tmp_path):
    (tmp_path / "networks.py").write_text(NETWORKS_SOURCE)
    yield
    sys.modules.pop("networks", None)


@pytest.fixture
def image_directory(tmp_path, networks_file):
    """Write images with two domains (the colour) and two classes (the side that has the colour)."""
    rng = np.random.default_rng(0)
    for channel, domain in enumerate(["red", "green"]):
        for side, name in enumerate(["left", "right"]):
            (directory := tmp_path / "images" / domain / name).mkdir(parents=True)
            for number in range(100):
                image = rng.integers(60, size=(6, 8, 3), dtype=np.uint8)
                image[:, 4 * side : 4 * side + 4, channel] += 150
                Image.fromarray(image).save(directory / f"{number}.png")


def read_metrics_json(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


@pytest.mark.parametrize("network", ["", "--module networks.py:create_cnn", "--backbone networks.py:create_backbone"])
def test_run_continue_and_predict_on_image_directory(run_cli_ok, run_cli, image_directory, network):
    result = run_cli_ok(f"run images {network} --held-out --device cpu --out out", write_report=True)
    metrics = read_metrics_json("out")
    assert (metrics["concepts"], metrics["visits"], metrics["rows"]) == (2, 10, 360)
    assert metrics["final_accuracy"] > 0.9 and metrics["run"]["steps"] > 0 and metrics["run"]["stored_rows"] >= 300
    assert "final accuracy" in result.out and "final accuracy" in Path("out/report.html").read_text(encoding="utf-8")

    shutil.copytree("images/red", "more")
    with Image.open("more/left/0.png") as image:
        image.resize((40, 20)).save("more/left/0.png")
    run_cli_ok(f"run more --from out {network} --out later")
    run_cli_ok(f"predict later more {network} --out predictions.csv")
    predictions = pd.read_csv("predictions.csv")
    assert predictions["file"][0] == "left/0.png" and (predictions["y_pred"] == predictions["folder"]).mean() > 0.9
    run_cli_ok("export images --out pixels.parquet")
    run_cli_ok(f"predict out pixels.parquet {network} --any-time --out predictions.csv")
    assert pd.read_csv("predictions.csv").eval("y == y_pred").mean() > 0.9
    if network:
        assert f"pass {network.split()[0]}" in run_cli("predict out more --out predictions.csv").status


def test_module_run_resumes_and_matches_python_api(run_cli_ok, run_cli, image_directory, monkeypatch):
    monkeypatch.setattr(runner, "MAX_CHUNK_ROWS", 50)
    command_line = "run images --module networks.py:create_cnn --out out"
    original_append = TraceJournal.append
    appended = []

    def append_or_interrupt(*arguments):
        if len(appended) == 3:
            raise KeyboardInterrupt
        appended.append(original_append(*arguments))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TraceJournal, "append", append_or_interrupt)
        assert run_cli(command_line).status == 130
    assert "resuming" in run_cli_ok(command_line).err
    X, y, _ = Scenario(source={"images": "images"}).arrays()
    expected = PoolClassifier(module=sys.modules["networks"].create_cnn).prequential(X.reshape(-1, 3, 6, 8), y)
    assert pd.read_parquet("out/trace.parquet")["y_pred"][1:].tolist() == expected.y_pred[1:].tolist()
    Path("networks.py").write_text(NETWORKS_SOURCE + "# changed")
    assert "another module" in run_cli(command_line).status


def test_module_input_is_scaled_and_excludes_time_column(run_cli_ok, sales_frame, networks_file):
    sales_frame.assign(price=1e6 + 1e3 * sales_frame["price"])[["at", "price", "sold"]][:200].to_csv(
        "large.csv", index=False
    )
    for scale in ("", "--no-scale"):
        run_cli_ok(
            f"run large.csv --time at --method replay --module networks.py:create_linear {scale} --overwrite --out out"
        )
        assert (read_metrics_json("out")["accuracy"] > 0.7) != bool(scale)


def test_text_backbone_receives_only_free_text(run_cli_ok, networks_file):
    lengths = np.random.default_rng(0).integers(3, 40, 400)
    rows = {"text": ["so " * n + "on" for n in lengths], "shop": "web", "y": lengths > 20}
    pd.DataFrame(rows).to_csv("texts.csv", index=False)
    run_cli_ok("run texts.csv --backbone networks.py:create_text_encoder --out out")
    run_cli_ok("predict out texts.csv --backbone networks.py:create_text_encoder --out predictions.csv")
    assert pd.read_csv("predictions.csv").eval("y == y_pred").mean() > 0.85


def test_sweep_keys_apply_to_every_method(run_cli_ok, image_directory):
    shared_keys = 'backbone = "networks.py:create_backbone"\nbudget = 80\nheld_out = true\nseeds = 2'
    Path("sweep.toml").write_text(f'scenarios = ["images"]\nmethods = ["pool", "replay"]\n{shared_keys}')
    assert "held-out forgetting" in run_cli_ok("sweep sweep.toml --workers 1 --out out").out
    results = pd.read_parquet("out/results.parquet")
    assert (results["final_accuracy"] > 0.8).all() and results["stored_rows"].between(60, 80).all()


def test_large_images_are_downscaled_for_builtin_network(run_cli_ok):
    for name in ("cat", "dog"):
        (directory := Path("zoo", "unpacked", name)).mkdir(parents=True)
        for number in range(5):
            Image.new("RGBA", (900, 600)).save(directory / f"{number}.png")
    assert "3 × 32 × 32" in run_cli_ok("run zoo --out out").err
    assert load("out/checkpoint.safetensors").classes == ["cat", "dog"]
    assert "1 × 5 × 5" in run_cli_ok("run zoo --size 5 --grey --out small").err


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("run images --module networks.py:create_linear", "does not take"),
        ("run images --module networks.py:missing", "no function 'missing'"),
        ("run images --module missing.py:create_cnn", "file not found"),
        ("run images --module cnn", "FILE.py:FUNCTION"),
        ("run images --backbone networks.py:create_backbone --size 9", "does not take rows of shape (3, 9, 9)"),
        ("run images --module networks.py:create_cnn --device nowhere", "cannot be used"),
        ("run images --label x", "requires a data file"),
        ("run images/red/left", "there are no images"),
        ("run broken", "7.png cannot be read"),
        ("run splits", "such as splits/train"),
        ("run sales.csv --label sold --module networks.py:create_linear", "'shop' contains text"),
        (
            "run sales.csv --label shop --drop at --drop sold --drop season --module networks.py:create_linear",
            "has 4 classes",
        ),
    ],
)
def test_invalid_input_is_rejected_before_writing(
    run_cli, image_directory, sales_frame, command_line, expected_message
):
    shutil.copytree("images/red", "broken")
    Path("broken/left/7.png").write_text("no image")
    for split in ("train", "test"):
        Path("splits", split).mkdir(parents=True)
    assert expected_message in run_cli(f"{command_line} --out out").status.replace("\\", "/")
    assert not Path("out").exists()


def test_predict_uses_pixel_range_of_training_images(run_cli_ok):
    rng = np.random.default_rng(0)
    for name, level in (("dark", 900), ("bright", 3500)):
        (directory := Path("scans", name)).mkdir(parents=True)
        for number in range(40):
            Image.fromarray(rng.integers(level - 200, level, (3, 3), np.uint16)).save(directory / f"{number}.png")
    run_cli_ok("run scans --out first")
    run_cli_ok("run scans --from first --out second")
    run_cli_ok("predict second scans/dark --out predictions.csv")
    assert set(pd.read_csv("predictions.csv")["y_pred"]) == {"dark"}
