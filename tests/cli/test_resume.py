import json
import multiprocessing
import os
import signal
from pathlib import Path

import pandas as pd
import pytest

from ocl_recur import PoolClassifier
from ocl_recur.experiments import runner
from ocl_recur.experiments.journal import TraceJournal

RUN_COMMAND = "run sales.csv --label sold --concept season --time at --delay 1d --out"


def create_interrupt_patch(owner, name, call_number, interrupt, predicate=lambda *args: True):
    """Return `setattr` arguments that call `interrupt` before the `call_number`-th call that matches `predicate`."""
    original, calls = getattr(owner, name), []

    def patched(*args, **kwargs):
        calls.extend([None] * predicate(*args))
        if len(calls) == call_number:
            interrupt()
        return original(*args, **kwargs)

    return owner, name, patched


def match_target_name(name):
    return lambda temporary_path, target: Path(target).name == name


KILL_POINTS = {
    "before any checkpoint": (PoolClassifier, "prequential", 1),
    "with rows learned and not written": (TraceJournal, "append", 4),
    "with the trace ahead of the checkpoint": (PoolClassifier, "save", 7),
    "while a checkpoint is written": (Path, "replace", 9, match_target_name("checkpoint.safetensors")),
    "while the results are written": (Path, "replace", 1, match_target_name("metrics.json")),
}


@pytest.fixture
def reference_run(run_cli_ok, sales_frame, monkeypatch):
    monkeypatch.setattr(runner, "MAX_CHUNK_ROWS", 50)
    monkeypatch.setattr(runner, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(runner, "MAX_CHECKPOINT_TIME_FRACTION", float("inf"))
    run_cli_ok(f"{RUN_COMMAND} reference")


def assert_same_results(directory):
    pd.testing.assert_frame_equal(
        *(pd.read_parquet(f"{path}/trace.parquet") for path in (directory, "reference")), check_exact=True
    )
    actual, expected = (
        json.loads(Path(path, "metrics.json").read_text()) | {"run": None} for path in (directory, "reference")
    )
    assert actual == expected
    assert sorted(os.listdir(directory)) == sorted(os.listdir("reference"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_killed_run_resumes_with_identical_trace(run_cli_ok, reference_run):
    def run_until_killed(command_line, owner, name, call_number, *predicate):
        setattr(
            *create_interrupt_patch(owner, name, call_number, lambda: os.kill(os.getpid(), signal.SIGKILL), *predicate)
        )
        run_cli_ok(command_line)

    resume_rows = []
    for index, kill_point in enumerate(KILL_POINTS.values()):
        child = multiprocessing.get_context("fork").Process(
            target=run_until_killed, args=(f"{RUN_COMMAND} out{index}", *kill_point)
        )
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        resume_rows.append(run_cli_ok(f"{RUN_COMMAND} out{index}").err.partition("resuming after row ")[2].strip())
        assert_same_results(f"out{index}")
    assert resume_rows == ["", "150", "300", "400", "600"]


@pytest.fixture
def sigint_handler():
    """Install the default SIGINT handler, because a process that a shell starts in the background ignores SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_only_same_run_resumes_after_sigint(run_cli_ok, run_cli, reference_run, sigint_handler):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*create_interrupt_patch(TraceJournal, "append", 6, lambda: signal.raise_signal(signal.SIGINT)))
        assert run_cli(f"{RUN_COMMAND} out").status == 130
    assert "another delay" in run_cli(f"{RUN_COMMAND} out --delay 2d").status
    assert "resuming after row 250" in run_cli_ok(f"{RUN_COMMAND} out").err
    assert_same_results("out")


def test_held_out_evaluations_are_restored_on_resume(run_cli_ok, run_cli, reference_run, sigint_handler):
    Path("small.toml").write_text('concepts = 2\nsource = {generator = "sine"}\nschedule = {visits = 2, rows = 100}')
    command_line = "run small.toml --method finetune --held-out --overwrite --out"
    run_cli_ok(f"{command_line} reference")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*create_interrupt_patch(TraceJournal, "append", 9, lambda: signal.raise_signal(signal.SIGINT)))
        assert run_cli(f"{command_line} out").status == 130
    assert "resuming after row 140" in run_cli_ok(f"{command_line} out".replace("--overwrite", "")).err
    assert_same_results("out")
