"""The versions that a record carries: the format of its persistent state, and the source of its transient state."""

import hashlib
from pathlib import Path

FORMAT_VERSION = 3

_source_paths = sorted(Path(__file__).parents[1].rglob("*.py"))
SOURCE_HASH = hashlib.sha256(b"".join(path.read_bytes() for path in _source_paths)).hexdigest()[:16]
"""Transient state has no schema, and any line of the package may change its meaning, so this covers every file."""


def check_format_version(description: object, version: int) -> None:
    """Raise `ValueError` if `version` is newer than `FORMAT_VERSION`."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{description} has format {version}, newer than this ocl_recur's {FORMAT_VERSION}: upgrade to read it"
        )
