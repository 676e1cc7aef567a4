"""Logging of runs and sweeps to TensorBoard."""

import json
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ocl_recur.experiments import sweep_command

SCENARIO = 'concepts = 2\nsource = { generator = "sine" }\nschedule = { visits = 2, rows = 300 }\n'


def assert_log_matches_metrics(directory):
    log = EventAccumulator(str(directory / "tensorboard")).Reload()
    accuracy = json.loads((directory / "metrics.json").read_text())["accuracy"]
    points = log.Scalars("prequential/accuracy")
    row_counts = np.diff([0, *(point.step for point in points)])
    assert row_counts.sum() == 1200
    assert np.average([point.value for point in points], weights=row_counts) == pytest.approx(accuracy, abs=0.005)
    assert log.Scalars("final/accuracy")[0].value == pytest.approx(accuracy)
    return log


def test_run_logs_scores_and_events_and_overwrite_deletes_them(run_cli_ok):
    Path("sine.toml").write_text(SCENARIO)
    run_cli_ok("run sine.toml --held-out --tensorboard --out a")
    log = assert_log_matches_metrics(Path("a"))
    assert log.Scalars("held_out/hindsight")[-1].value > 0.8
    assert b"concept" in log.Tensors("events/text_summary")[0].tensor_proto.string_val[0]
    run_cli_ok("run sine.toml --overwrite --out a")
    assert not list(Path("a/tensorboard").iterdir())


def test_sweep_logs_each_cell(run_cli_ok, monkeypatch):
    monkeypatch.setattr(sweep_command, "map_jobs", lambda run, jobs, *_: ((key, run(jobs[key])) for key in jobs))
    Path("sine.toml").write_text(SCENARIO)
    Path("sweep.toml").write_text('seeds = 2\nmethods = ["replay"]\nscenarios = ["sine.toml"]\n')
    run_cli_ok("sweep sweep.toml --tensorboard --out a")
    for seed in range(2):
        assert_log_matches_metrics(Path(f"a/cells/sine/replay/seed-{seed}"))
