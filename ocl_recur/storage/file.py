"""The checkpoint file: a record in safetensors, with its format version and a checksum."""

import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ocl_recur.core.atomic_write import replace_atomically
from ocl_recur.storage.migrations import migrate_checkpoint
from ocl_recur.storage.packing import Record, Unpacker
from ocl_recur.storage.tags import TagImporter
from ocl_recur.storage.version import FORMAT_VERSION, check_format_version

VERSION_KEY = "ocl_recur_format"
MANIFEST_KEY = "manifest"


def write_checkpoint(path: str | os.PathLike[str], record: Record) -> None:
    """Replace the file at `path` atomically."""
    tensors = record.arrays | {MANIFEST_KEY: np.frombuffer(record.manifest.encode(), np.uint8)}
    content = safetensors.numpy.save(tensors, {VERSION_KEY: str(FORMAT_VERSION), "crc32": _compute_checksum(tensors)})
    with replace_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(content)


def read_checkpoint(path: str | os.PathLike[str], import_tag: TagImporter) -> tuple[Any, Any]:
    """Return the model and the `extra` in a checkpoint of any format up to the current one."""
    version, record = read_record(path)
    try:
        return Unpacker(migrate_checkpoint(version, record, import_tag), import_tag).unpack_record()
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"the checkpoint {path} is damaged: {error}") from error


def read_record(path: str | os.PathLike[str]) -> tuple[int, Record]:
    """Return a checkpoint's format version and its record as stored, after verifying the checksum."""
    Path(path).open("rb").close()  # raises the standard `OSError` for a missing file or a directory
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            header = file.metadata() or {}
            if not header.get(VERSION_KEY, "").isdecimal():
                raise ValueError(f"{path} is a safetensors file, but not an ocl_recur checkpoint")
            check_format_version(path, version := int(header[VERSION_KEY]))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError:
        raise ValueError(f"{path} is truncated, or is not an ocl_recur checkpoint") from None
    if header.get("crc32") != _compute_checksum(tensors):
        raise ValueError(f"the checkpoint {path} is damaged: its checksum does not match")
    return version, Record(bytes(tensors.pop(MANIFEST_KEY, b"")).decode(), tensors, [])


def _compute_checksum(tensors: dict[str, np.ndarray]) -> str:
    checksum = 0
    for name in sorted(tensors, reverse=True):  # every format uses this order
        checksum = zlib.crc32(tensors[name].reshape(-1).data, checksum)
    return f"{checksum:08x}"
