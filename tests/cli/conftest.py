import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from ocl_recur.cli import main
from ocl_recur.reporting import html_report

CUSTOM_METHOD_SOURCE = """
import os
import signal
from pathlib import Path

from ocl_recur.methods.baselines import Finetune


class Custom(Finetune):
    def __init__(self, setup, failure=None):
        super().__init__(setup)
        if failure == "raise":
            raise RuntimeError("injected failure")
        if failure == "kill once" and not (marker := Path(__file__).with_name("killed")).exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs `ocl-recur` in this process, in an empty directory.

    Rendering a run's report is slow, so it is skipped unless `write_report=True`.
    """
    monkeypatch.chdir(tmp_path)

    def run_cli(command_line, write_report=False):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
            patch.setattr(sys, "argv", ["ocl-recur", *command_line.split()])
            if not write_report:
                patch.setattr(html_report, "write_run_report", lambda *_: None)
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code or 0, out=out, err=err)

    return run_cli


@pytest.fixture
def run_cli_ok(run_cli):
    """Return a function like `run_cli` that also asserts a zero exit status."""

    def run_cli_ok(command_line, **options):
        result = run_cli(command_line, **options)
        assert result.status == 0
        return result

    return run_cli_ok


@pytest.fixture
def sales_frame(tmp_path):
    """Return 600 hourly rows whose label rule is inverted every 200 rows, and write them to `sales.csv`."""
    rng, hours = np.random.default_rng(0), np.arange(600)
    price = rng.normal(size=len(hours)).round(3)
    season = hours // 200 % 2
    frame = pd.DataFrame(
        {
            "at": pd.date_range("2024-01-01", periods=len(hours), freq="h"),
            "price": price,
            "shop": np.where(hours < 300, rng.choice(["1", "2", "web", "app"], len(hours)), "2"),
            "sold": np.where((price > 0) ^ season, "yes", "no"),
            "season": season,
        }
    )
    frame.to_csv(tmp_path / "sales.csv", index=False)
    return frame


@pytest.fixture
def custom_method(tmp_path):
    """Write the method `custom/custom_method.py:Custom`."""
    (tmp_path / "custom").mkdir()
    (tmp_path / "custom" / "custom_method.py").write_text(CUSTOM_METHOD_SOURCE)
    yield
    sys.modules.pop("custom_method", None)
