"""Atomic file writes: write a temporary file, then rename it to the destination."""

import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

TEMPORARY_FILE_PATTERN = re.compile(r"(\..+\.[0-9a-f]{8}\.draft)(\.lock)?")
STALE_LOCK_SECONDS = 60  # a newer lock file without a temporary file may belong to a writer that is about to acquire it


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the `with` block succeeds. Until then `path` is unchanged.

    If the process is killed, the next write to the same directory removes the leftover temporary file.

    >>> path = getfixture("tmp_path") / "note.txt"
    >>> with replace_atomically(path) as temporary_path:
    ...     temporary_path.write_text("hello"), path.exists()
    (5, False)
    >>> path.read_text()
    'hello'
    """
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the directory {path.parent} does not exist")
    _remove_stale_temporary_files(path.parent)
    with _lock_temporary_file(path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")) as temporary_path:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())  # otherwise a power failure could persist the rename without the data
        if path.exists():
            temporary_path.chmod(path.stat().st_mode)
        temporary_path.replace(path)


def write_bytes_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, creating missing parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def _lock_temporary_file(temporary_path: Path, timeout_seconds: float = -1) -> Iterator[Path]:
    """Yield `temporary_path` while holding its file lock, then delete the file and the lock.

    The lock shows other processes that the writer is still running. A negative `timeout_seconds` waits indefinitely.
    """
    lock_path = Path(f"{temporary_path}.lock")
    acquired_lock = filelock.FileLock(lock_path).acquire(timeout_seconds)
    try:
        with acquired_lock:
            try:
                yield temporary_path
            finally:
                temporary_path.unlink(missing_ok=True)
    finally:
        with suppress(PermissionError):  # on Windows, while another process has the lock file open
            lock_path.unlink(missing_ok=True)


def _remove_stale_temporary_files(directory: Path) -> None:
    """Delete the temporary files and lock files in `directory` whose writers have exited."""
    for match in filter(None, map(TEMPORARY_FILE_PATTERN.fullmatch, os.listdir(directory))):
        with suppress(OSError):  # the file is locked, already deleted, or owned by another user
            file_name, temporary_name, lock_suffix = match.group(0, 1, 2)
            if not lock_suffix or time.time() - (directory / file_name).stat().st_mtime > STALE_LOCK_SECONDS:
                with _lock_temporary_file(directory / temporary_name, timeout_seconds=0):
                    pass  # leaving the context deletes both files
