from itertools import count, islice

import numpy as np
import pandas as pd
import pytest

from ocl_recur import PoolClassifier, load
from ocl_recur.experiments import runner
from ocl_recur.experiments.results import score_run
from ocl_recur.metrics import probability_scores
from ocl_recur.streams import Scenario
from ocl_recur.streams.chunks import Chunk


def test_infinite_stream_is_predicted_row_by_row_with_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(runner, "MAX_CHECKPOINT_TIME_FRACTION", float("inf"))
    X = pd.DataFrame({"x": np.random.default_rng(0).normal(size=60)})
    y, requested_rows = (X["x"] > 0).to_numpy(), []

    def iter_infinite_chunks():
        for row in count():
            requested_rows.append(row)
            yield Chunk(X, y)[row % 60 : row % 60 + 1]

    traces = runner.Runner(PoolClassifier(), {"method": "pool"}, checkpoint_path=tmp_path / "model").process_chunks(
        iter_infinite_chunks()
    )
    predictions = [trace.y_pred[0] for trace in islice(traces, 60)]
    assert predictions == PoolClassifier().prequential(X, y).y_pred.tolist()
    assert len(requested_rows) == 60, "the runner must not read ahead of the row that it predicts"
    assert load(tmp_path / "model").rows_seen == 59


def test_probabilities_are_recorded_and_scored(monkeypatch):
    monkeypatch.setattr(runner, "MAX_CHUNK_ROWS", 100)
    schedule = {"rows": 400, "absent": [{"label": 0, "end": 150}]}
    scenario = Scenario(source={"generator": "clusters", "options": {"n_classes": 3}}, schedule=schedule)
    run = runner.Runner(PoolClassifier(), {}).run(scenario)
    X, y, _ = scenario.arrays()
    expected = PoolClassifier().prequential(X, y).probabilities
    np.testing.assert_allclose(run.trace.select([f"probability_{label}" for label in expected]), expected, atol=1e-5)
    scores = score_run(run)
    assert scores["log_loss"] == pytest.approx(probability_scores(y, expected).log_loss, abs=1e-4)
    assert scores["log_loss"] < scores["base_rate_log_loss"] / 2


def test_run_above_class_limit_has_no_probabilities(monkeypatch):
    monkeypatch.setattr(runner, "MAX_CHUNK_ROWS", 50)
    scenario = Scenario(source={"generator": "clusters", "options": {"n_classes": 300}}, schedule={"rows": 300})
    assert "log_loss" not in score_run(runner.Runner(PoolClassifier(method="finetune"), {}).run(scenario))
