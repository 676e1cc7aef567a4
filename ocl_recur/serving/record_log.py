"""A write-ahead log of the records since the last checkpoint, so that a killed service loses none."""

import json
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ocl_recur.core.atomic_write import write_bytes_atomically
from ocl_recur.serving.records import Record


class RecordLog:
    """A file with a header line that identifies the checkpoint which it continues, and then one record per line.

    Records are parsed, so they have no dropped key. The file is not synced, so a power failure may truncate it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint_id = ""
        self._file: BinaryIO | None = None

    def recover_records(self, checkpoint_id: str | None) -> Iterator[Record]:
        """Yield the records that follow the checkpoint `checkpoint_id`, up to the first incomplete line."""
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        if lines[:1] != [f"{checkpoint_id}\n".encode()]:
            return
        # The last record may have crashed the process. If it does so again, the next start omits it.
        write_bytes_atomically(self.path, b"".join(lines[:-1]))
        with suppress(ValueError, TypeError):
            for line in lines[1:]:
                yield Record(*json.loads(line))

    def append_record(self, record: Record) -> None:
        if self._file is None:
            self._file = self.path.open("wb")
            self._file.write(f"{self.checkpoint_id}\n".encode())
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()

    def renew_checkpoint_id(self) -> str:
        """Return the id to store in the next checkpoint. Call `clear` once that has been saved."""
        self.checkpoint_id = secrets.token_hex()
        return self.checkpoint_id

    def clear(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
        self.path.unlink(missing_ok=True)
