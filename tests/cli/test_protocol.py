"""Tests of the options that define an experiment's protocol."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ocl_recur import load
from ocl_recur.estimators import checkpoint
from ocl_recur.experiments.config import RunConfig, read_config
from ocl_recur.experiments.model_factory import create_model
from ocl_recur.experiments.stream_source import hash_path

RUN_COMMAND = "run sales.csv --label sold --drop at --drop shop --method finetune"


def read_metrics_json(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def test_test_file_is_scored_by_concept_at_requested_interval(run_cli_ok, run_cli, sales_frame):
    test_frame = sales_frame[150:350].assign(price=lambda frame: 2 * frame["price"])
    test_frame.to_csv("test.csv", index=False)
    command_line = f"{RUN_COMMAND} --concept season --test test.csv --eval-every 130 --out out"
    assert "WC-ACC" in run_cli_ok(command_line).out
    held_out = read_metrics_json("out")["held_out"]
    assert [evaluation["row"] for evaluation in held_out["evaluations"]] == [
        *(50, 130, 200, 250, 260, 390, 400, 450, 520, 600)
    ]
    is_correct = load("out/checkpoint.safetensors").predict_many(test_frame[["price"]]) == test_frame["sold"]
    assert held_out["ways"]["routed"]["R"][-1] == pytest.approx(
        is_correct.groupby(test_frame["season"]).mean().tolist()
    )
    test_frame[1:].to_csv("test.csv", index=False)
    assert "another test" in run_cli(command_line).status


def test_test_file_without_concepts_is_one_test_set(run_cli_ok, run_cli, sales_frame):
    sales_frame[:100].drop(columns="season").to_csv("test.csv", index=False)
    run_cli_ok(f"{RUN_COMMAND} --concept season --test test.csv --out out")
    assert read_metrics_json("out")["held_out"]["concepts"] == ["all"]
    sales_frame[:100].to_csv("test.csv", index=False)
    assert "no row of the concept '1'" in run_cli(f"{RUN_COMMAND} --concept season --test test.csv --out other").status


def test_seeds_are_summarized_and_overwrite_removes_old_exports(run_cli_ok):
    Path("short.toml").write_text('source = { generator = "sine" }\nschedule = { visits = 1, rows = 100 }')
    run_cli_ok("run short.toml --method finetune --seed 3 --seeds 2 --out out")
    runs = [read_metrics_json(f"out/finetune-seed-{seed}") for seed in (3, 4)]
    assert runs[0]["labels_checksum"] != runs[1]["labels_checksum"]
    table = pd.read_csv("out/tables/short-by-method.csv")
    assert table["accuracy"][0] == pytest.approx(np.mean([run["accuracy"] for run in runs]))
    Path("out/tables/mine.csv").write_text("a")
    run_cli_ok("run short.toml --method finetune --overwrite --out out")
    assert [path.name for path in [*Path("out/tables").iterdir(), *Path("out/figures").iterdir()]] == ["mine.csv"]


def test_directory_fingerprint_depends_on_file_contents(tmp_path):
    (tmp_path / "a.png").write_bytes(b"one")
    fingerprint = hash_path(tmp_path)
    (tmp_path / "a.png").write_bytes(b"two")
    assert hash_path(tmp_path) != fingerprint


def test_bounds_are_labelled_and_not_ranked(run_cli_ok, run_cli, sales_frame):
    options = "--method joint --method oracle --method cpf --out out"
    assert "needs true concepts" in run_cli(f"{RUN_COMMAND} {options}").status
    output = run_cli_ok(f"{RUN_COMMAND} --concept season --test sales.csv --eval-every 600 {options}").out
    assert "joint (bound)" in output and "oracle (bound)" in output and "predictions of cpf" in output
    assert sorted(pd.read_csv("out/tables/ranks-by-accuracy.csv")["method"]) == ["cpf", "finetune"]
    assert read_metrics_json("out/oracle")["final_accuracy"] > 0.9
    trace = pd.read_parquet("out/joint/trace.parquet")
    assert trace["y"].tolist() == sales_frame["sold"].tolist()
    assert (trace["y"] == trace["y_pred"])[200:400].mean() < 0.4  # the minority concept's labels are outvoted


IMAGE_SCENARIO = """
source = { generator = "digits" }
concepts = [{ shares = { 0 = 0.5, 1 = 0.5 } }, { shares = { 2 = 0.5, 3 = 0.5 } }]
schedule = { visits = 1, rows = 40 }
"""
RECIPE_SOURCE = """
from ocl_recur.learners import TorchLearner

BATCH_SIZES, AUGMENTED_COUNTS = [], []


class Recording(TorchLearner):
    def compute_loss(self, module, batch):
        BATCH_SIZES.append((batch.new_count, len(batch.labels) - batch.new_count))
        return super().compute_loss(module, batch)


def darken(images):
    AUGMENTED_COUNTS.append(len(images))
    return images / 2
"""


@pytest.fixture
def image_scenario(tmp_path):
    (tmp_path / "images.toml").write_text(IMAGE_SCENARIO)
    (tmp_path / "recipe.py").write_text(RECIPE_SOURCE)
    yield
    sys.modules.pop("recipe", None)


@pytest.mark.parametrize("method", ["pool", "replay", "oracle"])
def test_training_options_reach_method_and_its_checkpoint(method, run_cli_ok, run_cli, image_scenario):
    user_code = "--learner recipe.py:Recording --augmentation recipe.py:darken"
    protocol = "--batch-size 10 --replay-batch-size 7 --steps 3 --optimizer sgd --learning-rate 0.02"
    run_cli_ok(f"run images.toml --method {method} --module small-cnn {user_code} {protocol} --out out")
    recipe, costs = sys.modules["recipe"], read_metrics_json("out")["run"]
    assert recipe.BATCH_SIZES.count((10, 7)) >= 9 and np.max(recipe.BATCH_SIZES, axis=0).tolist() == [10, 7]
    assert len(recipe.BATCH_SIZES) == costs["steps"] and costs["steps"] % 3 == 0
    assert np.sum(recipe.BATCH_SIZES) == sum(recipe.AUGMENTED_COUNTS[1:]) == costs["backward_rows"]  # after one probe
    assert costs["forward_rows"] == costs["backward_rows"]
    assert "--augmentation" in run_cli("run images.toml --from out --learner recipe.py:Recording --out next").status
    run_cli_ok(f"run images.toml --from out --method {method} {user_code} --out next")
    _, extra = checkpoint.read("next/checkpoint.safetensors")
    assert extra["run"]["factories"]["optimizer"] == {"name": "sgd", "options": {"lr": 0.02}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("images.toml --module resnet", "module must be resnet18, "),
        ("sine --module resnet18", "takes images"),
        ("images.toml --module small-cnn --optimizer sdg", "optimizer must be"),
        ("images.toml --module small-cnn --learning-rate 0.1", "need an optimizer"),
        ("images.toml --augmentation strong", "augmentation must be auto, none or"),
        ("images.toml --batch-size 0", "batch_size must be"),
    ],
)
def test_invalid_training_option_is_rejected_before_run(arguments, message, run_cli, image_scenario):
    assert message in run_cli(f"run {arguments} --out out").status and not Path("out").exists()


def test_published_protocol_config_is_valid():
    config = read_config(RunConfig, Path(__file__).parents[2] / "configs" / "split-cifar100.toml")
    for spec in config.methods:
        assert create_model(config.merge_into(spec), 0, False, True, 100).replay_batch_size == 64
