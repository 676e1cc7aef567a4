"""Results directories: file names, locking, and the manifest checks that prevent accidental overwrites."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock
import pyarrow as pa
import pyarrow.parquet as pq

from ocl_recur.core.atomic_write import write_bytes_atomically

RESULTS_FORMAT_VERSION = 1
"""The format of `metrics.json` and `trace.parquet`. Increment it for any change other than a new key or column."""
METRICS_FILENAME = "metrics.json"
TRACE_FILENAME = "trace.parquet"
REPORT_FILENAME = "report.html"
SWEEP_RESULTS_FILENAME = "results.parquet"
CHECKPOINT_FILENAME = "checkpoint.safetensors"
MANIFEST_FILENAME = "run.json"
STUDY_FILENAME = "study.json"
OUTPUT_FILENAMES = (
    METRICS_FILENAME,
    REPORT_FILENAME,
    TRACE_FILENAME,
    SWEEP_RESULTS_FILENAME,
    CHECKPOINT_FILENAME,
    STUDY_FILENAME,
)
JOURNAL_FILENAME = "trace.partial"  # exists until the run has finished
SWEEP_MARKER_FILENAME = "sweep.partial"  # exists until the sweep has finished
CELLS_DIRECTORY_NAME = "cells"
LOG_DIRECTORY_NAME = "tensorboard"
LOG_FILE_PATTERN = f"{LOG_DIRECTORY_NAME}/events.out.tfevents.*"
EXPORT_INDEX_FILENAME = ".exports"  # lists a report's files in tables/ and figures/, to tell them from the user's
EXPORT_PATH_PATTERN = re.compile(r"(tables|figures)/[a-z0-9-]*\.(csv|tex|svg)")
RECORD_LOG_FILENAME = "records.partial"  # the records that `live` has received since its last checkpoint
HISTORY_DIRECTORY_NAME = "history"  # the older checkpoints of `live`
HISTORY_FILENAME_PATTERN = re.compile(r"(\d+)-(\d{8}T\d{6}\+0000)-(\d+)-rows\.safetensors")  # number, time, row count
Manifest = dict[str, Any]
"""The contents of `run.json`: every input that determines the results. A single run has no `command` key."""
LOCK_TIMEOUT_SECONDS = 2  # long enough for the lock of a killed process to be released
MAX_DIRECTORY_NAME_LENGTH = 60


def lock_directory(directory: Path) -> AbstractContextManager[object]:
    """Create `directory` if needed and lock it exclusively. The lock is released if the process dies."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(directory / ".lock").acquire(LOCK_TIMEOUT_SECONDS)
    except filelock.Timeout:
        raise ValueError(f"another command is writing to {directory}") from None


def read_manifest(directory: Path) -> Manifest | None:
    """Return the contents of `run.json`, or None if it is missing or invalid."""
    try:
        manifest = json.loads((directory / MANIFEST_FILENAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        # Release 0.1.0 wrote no manifest for `score`.
        return {"command": "score"} if _has_score_results(directory) else None
    return manifest if isinstance(manifest, dict) else None


def _has_score_results(directory: Path) -> bool:
    return (directory / METRICS_FILENAME).is_file() and "scored_columns" in read_metrics(directory)["run"]


def find_unfinished_command(directory: Path) -> str | None:
    """Return the name of the command that was interrupted or is still running in `directory`, or None.

    A command that runs indefinitely (`live`) counts as finished, because its latest checkpoint is always usable.
    """
    if (directory / JOURNAL_FILENAME).exists():
        return "run"
    if not (directory / MANIFEST_FILENAME).exists() or (manifest := read_manifest(directory)) is None:
        return None
    match command := manifest.get("command", "run"):
        case "run":  # release 0.1.0 let `score` write into the directory of an interrupted run
            has_foreign_metrics = (directory / CHECKPOINT_FILENAME).exists() and _has_score_results(directory)
            is_finished = (directory / METRICS_FILENAME).exists() and not has_foreign_metrics
        case "sweep":
            has_marker = (directory / SWEEP_MARKER_FILENAME).exists()
            is_finished = (directory / SWEEP_RESULTS_FILENAME).exists() and not has_marker
        case "score" | "study":
            is_finished = (directory / (STUDY_FILENAME if command == "study" else METRICS_FILENAME)).exists()
        case _:
            is_finished = True
    return None if is_finished else command


def check_finished(directory: Path) -> None:
    """Raise `ValueError` if `directory` contains the results of an unfinished command."""
    if command := find_unfinished_command(directory):
        cells_hint = f". To use only its finished cells, pass {directory / CELLS_DIRECTORY_NAME}" * (command == "sweep")
        raise ValueError(
            f"{directory} contains an unfinished {command}; if it is no longer running, repeat the same"
            f" `ocl-recur {command}` command to finish it{cells_hint}"
        )


def check_manifest_matches(directory: Path, manifest: Manifest, suggest_overwrite: bool = True) -> None:
    """Raise `ValueError` if `directory` contains finished or unfinished results that do not match `manifest`."""
    stored = read_manifest(directory)
    requested = json.loads(json.dumps(manifest, default=str))
    journal_path = directory / JOURNAL_FILENAME
    has_output = any((directory / name).exists() for name in OUTPUT_FILENAMES) or (
        journal_path.exists() and journal_path.stat().st_size > 0
    )
    if stored is not None and stored.get("command") == requested.get("command"):
        # A key that an earlier release did not write counts as None.
        changed_keys = [key for key in stored | requested if stored.get(key) != requested.get(key)]
        if not (
            changed_keys and has_output
        ):  # a command that failed before writing output may be rerun with other options
            return
        owner = f"a {stored.get('command', 'run')} with another {changed_keys[0]}"
    elif stored is not None or has_output:
        owner = "an unknown command" if stored is None else f"a {stored.get('command', 'run')}"
    else:
        return
    qualifier = "unfinished " if find_unfinished_command(directory) else ""
    overwrite_hint = ", or pass --overwrite" if suggest_overwrite else ""
    raise ValueError(f"{directory} contains the {qualifier}results of {owner}; choose another --out{overwrite_hint}")


def check_not_result_file(path: Path) -> None:
    """Raise `ValueError` if writing to `path` would overwrite a result file of a run."""
    if path.name in OUTPUT_FILENAMES and any(
        (path.parent / name).exists() for name in (MANIFEST_FILENAME, METRICS_FILENAME)
    ):
        raise ValueError(f"{path} belongs to the results in {path.parent}; choose another --out")


@contextmanager
def acquire_directories(manifests: dict[Path, Manifest], overwrite: bool | None) -> Iterator[None]:
    """Lock each directory and write its manifest. No results are modified unless all directories pass the checks.

    With `overwrite=True`, existing results are deleted. Pass None for a command that has no `--overwrite` option.
    """
    with ExitStack() as locks:
        for directory, manifest in reversed(manifests.items()):
            locks.enter_context(lock_directory(directory))
            if not overwrite:
                check_manifest_matches(directory, manifest, overwrite is not None)
        for directory, manifest in manifests.items():
            if overwrite:
                delete_results(directory)
            write_manifest(directory, manifest)
        yield


def delete_results(directory: Path) -> None:
    """Delete the result files in `directory`, and keep all other files."""
    for name in (*OUTPUT_FILENAMES, JOURNAL_FILENAME, SWEEP_MARKER_FILENAME, RECORD_LOG_FILENAME, MANIFEST_FILENAME):
        (directory / name).unlink(missing_ok=True)
    for path in (directory / HISTORY_DIRECTORY_NAME).glob("*"):
        if HISTORY_FILENAME_PATTERN.fullmatch(path.name):
            path.unlink()
    for path in directory.glob(LOG_FILE_PATTERN):
        path.unlink()
    delete_report_exports(directory)


def delete_report_exports(directory: Path) -> None:
    """Delete the tables and figures that the last report exported to `directory`."""
    if (index_path := directory / EXPORT_INDEX_FILENAME).is_file():
        for name in filter(EXPORT_PATH_PATTERN.fullmatch, index_path.read_text(errors="replace").splitlines()):
            (directory / name).unlink(missing_ok=True)
        index_path.unlink()


def get_checkpoint_path(path: Path) -> Path:
    """Return the checkpoint file in `path` if it is a run directory, and otherwise `path` itself."""
    return path / CHECKPOINT_FILENAME if path.is_dir() else path


def get_finished_checkpoint_path(path: Path) -> Path:
    """Return `get_checkpoint_path(path)`. Raise `ValueError` if its run is unfinished or has no checkpoint."""
    checkpoint_path = get_checkpoint_path(path)
    for candidate in (checkpoint_path, checkpoint_path.resolve()):
        if candidate.name == CHECKPOINT_FILENAME:
            check_finished(candidate.parent)
    if path.is_dir() and not checkpoint_path.exists():
        nested_checkpoint = (
            next(iter(sorted(path.rglob(CHECKPOINT_FILENAME))), None) if (path / MANIFEST_FILENAME).exists() else None
        )
        raise ValueError(
            f"{path} contains no checkpoint"
            + (f"; pass one of its runs, such as {nested_checkpoint.parent}" if nested_checkpoint else "")
        )
    return checkpoint_path


def read_metrics(directory: str | Path) -> dict[str, Any]:
    """Read and validate `metrics.json` in a run directory written by this or an earlier release."""
    path = Path(directory) / METRICS_FILENAME
    try:
        metrics = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not (isinstance(metrics, dict) and isinstance(metrics.get("format"), int) and "recurrences" in metrics):
        raise ValueError(f"{path} was not written by ocl-recur")
    if metrics["format"] > RESULTS_FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {metrics['format']}, but this release supports formats up to"
            f" {RESULTS_FORMAT_VERSION}; upgrade ocl-recur"
        )
    return metrics


def read_trace(directory: str | Path) -> pa.Table:
    path = Path(directory) / TRACE_FILENAME
    with path.open("rb") as file:
        try:
            return pq.ParquetFile(file).read()
        except pa.ArrowException as error:
            raise ValueError(f"{path} is not a valid Parquet file: {error}") from None


def sanitize_directory_name(text: str) -> str:
    """Convert `text` to a safe path component that is unique even on a case-insensitive file system.

    >>> sanitize_directory_name("pool"), sanitize_directory_name("../My pool")
    ('pool', 'my-pool-6639e13b')
    """
    slug = re.sub(r"[^a-z0-9_=]+", "-", text.lower()).strip("-")[:MAX_DIRECTORY_NAME_LENGTH]
    return text if slug == text != "" else f"{slug}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def write_manifest(directory: Path, manifest: Manifest) -> None:
    write_bytes_atomically(directory / MANIFEST_FILENAME, (json.dumps(manifest, indent=2, default=str) + "\n").encode())
