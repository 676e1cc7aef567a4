"""The older checkpoints of `live`: a bounded set whose spacing grows with age, and the rollback to one of them."""

import os
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from ocl_recur.core.atomic_write import replace_atomically
from ocl_recur.storage.file import read_record
from ocl_recur.storage.results_directory import (
    CHECKPOINT_FILENAME,
    HISTORY_DIRECTORY_NAME,
    HISTORY_FILENAME_PATTERN,
    RECORD_LOG_FILENAME,
    lock_directory,
)

MAX_HISTORY_SPAN = timedelta(days=30)  # only one older checkpoint is retained, because each holds rows of the stream
TIME_FORMAT = "%Y%m%dT%H%M%S%z"


class HistoryEntry(NamedTuple):
    number: int
    saved_at: datetime
    row_count: int
    path: Path


def list_checkpoints(directory: Path) -> list[HistoryEntry]:
    """Return the history of the `live` directory `directory`, oldest first."""
    return sorted(
        HistoryEntry(int(match[1]), datetime.strptime(match[2], TIME_FORMAT), int(match[3]), path)
        for path in (directory / HISTORY_DIRECTORY_NAME).glob("*")
        if (match := HISTORY_FILENAME_PATTERN.fullmatch(path.name))
    )


def archive_checkpoint(directory: Path, max_older_count: int, row_count: int, protected_number: int = 0) -> int:
    """Add the latest checkpoint of `directory` to its history, and return its number.

    At most `max_older_count` other entries remain. The entry `protected_number` is not evicted to thin the history.
    """
    source, entries = directory / CHECKPOINT_FILENAME, list_checkpoints(directory)
    number = entries[-1].number + 1 if entries else 1
    saved_at = datetime.fromtimestamp(int(source.stat().st_mtime), UTC)
    path = directory / HISTORY_DIRECTORY_NAME / f"{number}-{saved_at:{TIME_FORMAT}}-{row_count}-rows.safetensors"
    path.parent.mkdir(exist_ok=True)
    try:
        os.link(source, path)  # a save replaces the file, so the link retains this content
    except OSError:  # the file system has no hard links
        _copy_atomically(source, path)
    entries.append(HistoryEntry(number, saved_at, row_count, path))
    while len(entries) > max_older_count + 1 or _is_oldest_expired(entries):
        entries.pop(_select_evicted_index(entries, protected_number)).path.unlink()
    return number


def restore_checkpoint(directory: Path, number: int) -> HistoryEntry:
    """Make the entry `number` the latest checkpoint of `directory`. The history is unchanged, so this can be undone."""
    entries = {entry.number: entry for entry in list_checkpoints(directory)}
    if number not in entries:
        raise ValueError(f"--to must be one of the checkpoints {', '.join(map(str, entries))}; got {number}")
    with lock_directory(directory):
        read_record(entries[number].path)  # verifies the checksum
        (directory / RECORD_LOG_FILENAME).unlink(missing_ok=True)
        _copy_atomically(entries[number].path, directory / CHECKPOINT_FILENAME)
    return entries[number]


def _is_oldest_expired(entries: list[HistoryEntry]) -> bool:
    return len(entries) > 2 and entries[-1].saved_at - entries[1].saved_at > MAX_HISTORY_SPAN


def _select_evicted_index(entries: list[HistoryEntry], protected_number: int) -> int:
    """Return the index of the entry whose removal leaves the smallest gap relative to the age of its successor."""
    ages = [abs((entries[-1].saved_at - entry.saved_at).total_seconds()) + 1 for entry in entries]
    candidates = [index for index in range(1, len(entries) - 1) if entries[index].number != protected_number]
    if _is_oldest_expired(entries) or not candidates:
        return 0
    return min(candidates, key=lambda index: ages[index - 1] / ages[index + 1])


def _copy_atomically(source: Path, destination: Path) -> None:
    with replace_atomically(destination) as temporary_path:
        shutil.copy(source, temporary_path)
