import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

NOISE = 5.0


@pytest.fixture
def future(tmp_path):
    """Write three shops' sales to `past.csv`, newest first, and return the next two weeks, which are in `ahead.csv`."""
    days = pd.date_range("2024-01-01", periods=134)
    table = pd.MultiIndex.from_product([days, [1, 2, 3]], names=["day", "shop"]).to_frame(index=False)
    noise = np.random.default_rng(0).normal(0, NOISE, len(table))
    table["sales"] = 100 * 3**table.shop * (1 + 0.3 * (table.day.dt.day_of_week >= 5)) + noise
    table[:-42][::-1].to_csv(tmp_path / "past.csv", index=False)
    table[-42:].drop(columns="sales").to_csv(tmp_path / "ahead.csv", index=False)
    return table[-42:].reset_index(drop=True)


@pytest.mark.parametrize(("options", "first_horizon"), [("", 1), ("--group-by shop --delay 3d", 3)])
def test_run_reports_horizons_and_predict_writes_quantiles(run_cli_ok, future, options, first_horizon):
    result = run_cli_ok(f"run past.csv --time day {options} --out run", write_report=not options)
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["season"] % 7 == 0 and metrics["no_change_mae"] < 400  # another shop's last value is off by 1,700
    horizons = pd.DataFrame(metrics["forecasts"]["horizons"])
    assert horizons.horizon.tolist() == list(range(first_horizon, first_horizon + 14)) and "By horizon" in result.out
    assert horizons.mae.mean() < horizons.naive_mae.mean() < 1.3 * NOISE and 0.65 < horizons.coverage.mean() < 0.95
    assert "grouped by shop" in result.out
    assert options or "80% interval" in Path("run/report.html").read_text()
    run_cli_ok("predict run ahead.csv --quantiles 0.1,0.9 --out forecast.csv")
    forecast = pd.read_csv("forecast.csv")
    assert abs(forecast.y_pred - future.sales).mean() < 1.2 * NOISE
    assert 0.6 < future.sales.between(forecast["y_pred_q0.1"], forecast["y_pred_q0.9"]).mean() < 1


def test_live_writes_quantiles(run_cli_ok, future, monkeypatch):
    run_cli_ok("run past.csv --time day --out run")
    lines = future.assign(day=future.day.astype(str)).to_json(orient="records", lines=True)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
    result = run_cli_ok("live --from run --label sales --quantiles 0.1,0.9 --out live")
    responses = pd.read_json(io.StringIO(result.out), lines=True)
    assert 0.6 < future.sales.between(responses["y_pred_q0.1"], responses["y_pred_q0.9"]).mean() < 1


def test_invalid_quantiles_are_rejected(run_cli, run_cli_ok, sales_frame):
    run_cli_ok("run sales.csv --label sold --method finetune --out run")
    for levels, message in [("10,90", "between 0 and 1"), ("0.5", "needs a regressor")]:
        assert message in run_cli(f"predict run sales.csv --quantiles {levels} --out forecast.csv").status
