"""Commands reject unfinished runs, and never overwrite the results of another command."""

import json
import shutil
from pathlib import Path

import pytest

from ocl_recur.experiments import runner
from ocl_recur.experiments.journal import TraceJournal
from ocl_recur.storage import results_directory

RUN_COMMAND = "run sales.csv --label sold --method finetune"
SCORE_COMMAND = "score predictions.csv --label y --prediction p"
STUDY_COMMAND = "study sine --rows 1000 --model tree"


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture
def run_interrupted(run_cli, sales_frame, monkeypatch):
    """Return a function that runs a command and interrupts it after `chunk_count` journal chunks."""
    monkeypatch.setattr(runner, "MAX_CHUNK_ROWS", 100)
    Path("predictions.csv").write_text("y,p\n1,1\n0,1\n")

    def run_interrupted(command_line, chunk_count=2):
        appended, original_append = [], TraceJournal.append

        def append_or_interrupt(*arguments):
            if len(appended) == chunk_count:
                raise KeyboardInterrupt
            appended.append(original_append(*arguments))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(TraceJournal, "append", append_or_interrupt)
            assert run_cli(command_line).status == 130

    return run_interrupted


@pytest.mark.parametrize(
    "command_line",
    [
        "predict interrupted sales.csv --out new.csv",
        "predict interrupted/checkpoint.safetensors sales.csv --out new.csv",
        "run sales.csv --from interrupted --out new",
        "run sales.csv --from interrupted/../interrupted/checkpoint.safetensors --out new",
        "report interrupted --out new",
        "report . --out new",
        "report finished --out interrupted",
        f"{SCORE_COMMAND} --out interrupted",
        f"{STUDY_COMMAND} --out interrupted",
        f"{RUN_COMMAND} --seed 1 --out interrupted",
        "sweep sweep-quick --out interrupted",
    ],
)
def test_unfinished_run_is_rejected_and_can_resume(command_line, run_cli_ok, run_cli, run_interrupted):
    run_cli_ok(f"{RUN_COMMAND} --out finished")
    run_interrupted(f"{RUN_COMMAND} --out interrupted")
    files_before = read_files("interrupted")
    status = run_cli(command_line).status
    assert "unfinished" in status and ("the same `ocl-recur run`" in status or "another --out" in status)
    assert read_files("interrupted") == files_before and not list(Path().glob("new*"))
    assert "resuming" in run_cli_ok(f"{RUN_COMMAND} --out interrupted").err
    run_cli_ok("predict interrupted sales.csv --out new.csv")


def test_unfinished_run_without_checkpoint_is_not_overwritten(run_cli, run_interrupted):
    run_interrupted(f"{RUN_COMMAND} --learner river.tree.HoeffdingTreeClassifier --out interrupted")
    for command_line in (RUN_COMMAND, SCORE_COMMAND):
        assert "unfinished" in run_cli(f"{command_line} --out interrupted").status


def test_finished_method_of_interrupted_comparison_is_usable(run_cli_ok, run_cli, run_interrupted):
    run_interrupted(f"{RUN_COMMAND} --method replay --out both", chunk_count=8)
    assert "both/replay contains an unfinished run" in run_cli("report both --out new").status
    assert "such as both/finetune" in run_cli("predict both sales.csv --out new.csv").status
    assert "another --out" in run_cli(f"{SCORE_COMMAND} --out both").status
    run_cli_ok("predict both/finetune sales.csv --out new.csv")


@pytest.mark.parametrize("command_line", [SCORE_COMMAND, STUDY_COMMAND, "report other", "report other finished"])
def test_finished_run_is_not_overwritten(command_line, run_cli_ok, run_cli, run_interrupted):
    run_cli_ok(f"{RUN_COMMAND} --out finished")
    run_cli_ok(f"{SCORE_COMMAND} --out other")
    files_before = read_files("finished")
    assert "choose another --out" in run_cli(f"{command_line} --out finished").status
    for export_command in ("export sine", "predict finished sales.csv"):
        assert "belongs to the results" in run_cli(f"{export_command} --out finished/trace.parquet").status
    assert read_files("finished") == files_before


def test_score_rejects_locked_directory(run_cli_ok, run_cli, run_interrupted, monkeypatch):
    monkeypatch.setattr(results_directory, "LOCK_TIMEOUT_SECONDS", 0)
    with results_directory.lock_directory(Path("out")):
        assert "another command" in run_cli(f"{SCORE_COMMAND} --out out").status
    run_cli_ok(f"{SCORE_COMMAND} --out out")


@pytest.mark.parametrize("has_journal", [True, False])
def test_metrics_from_legacy_score_do_not_mark_run_finished(has_journal, run_cli_ok, run_cli, run_interrupted):
    run_interrupted(f"{RUN_COMMAND} --out interrupted")
    run_cli_ok(f"{SCORE_COMMAND} --out scored")
    shutil.copy("scored/metrics.json", "interrupted")
    if not has_journal:
        Path("interrupted/trace.partial").unlink()
    assert "unfinished" in run_cli("predict interrupted sales.csv --out new.csv").status
    run_cli_ok(f"{RUN_COMMAND} --out interrupted")
    assert json.loads(Path("interrupted/metrics.json").read_text())["rows"] == 600


def test_live_checkpoint_is_always_usable(run_cli_ok, run_interrupted):
    run_cli_ok(f"{RUN_COMMAND} --out finished")
    results_directory.write_manifest(Path("live"), {"command": "live"})
    shutil.copy("finished/checkpoint.safetensors", "live")
    run_cli_ok("predict live sales.csv --out new.csv")
