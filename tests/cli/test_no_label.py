"""`run` and `live` on data that has no label column."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def frame():
    regime = np.repeat([0, 1, 0, 1], 250)
    X = np.random.default_rng(0).normal(size=(1000, 3)) + 3 * regime[:, None]
    return pd.DataFrame(X, columns=["a", "b", "c"]).assign(regime=regime)


def test_run_finds_concepts_and_uses_the_last_column_as_a_feature(run_cli_ok, frame):
    frame.to_csv("sensors.csv", index=False)
    result = run_cli_ok("run sensors.csv --no-label --concept regime --out a", write_report=True)
    assert "3 features, no label" in result.err
    assert json.loads(Path("a/metrics.json").read_text())["context_f1"] > 0.9
    assert "back to concept 0" in Path("a/report.html").read_text()


def test_run_continues_a_labelled_model_without_using_its_label_column(run_cli_ok, frame):
    frame.to_csv("sensors.csv", index=False)
    run_cli_ok("run sensors.csv --out a")
    assert "3 features, no label" in run_cli_ok("run sensors.csv --no-label --from a --out b").err
    trace = pd.read_parquet("b/trace.parquet")
    assert trace["y"].isna().all()
    assert np.mean(trace["y_pred"] == frame["regime"]) > 0.9


@pytest.mark.parametrize("command", ["run x.csv --label a --no-label", "live --label a --no-label", "live"])
def test_label_options_are_exclusive(run_cli, command, frame):
    frame.to_csv("x.csv", index=False)
    assert "label" in run_cli(f"{command} --out a").status


def test_live_reports_the_concept_of_each_record(frame, tmp_path):
    lines = frame.drop(columns="regime").reset_index().to_json(orient="records", lines=True)
    command = [sys.executable, "-m", "ocl_recur", "live", "--no-label", "--id", "index", "--out", tmp_path / "a"]
    process = subprocess.run(command, input=lines, capture_output=True, text=True, check=True)
    concepts = [json.loads(line)["concept"] for line in process.stdout.splitlines()]
    assert np.mean(concepts == frame["regime"]) > 0.9
    assert "Pending labels: 0. Of 1,000 lines" in process.stderr
