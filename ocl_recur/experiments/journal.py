"""An append-only trace file, which keeps memory use constant and lets a run resume."""

import json
import os
from datetime import datetime
from typing import Any, BinaryIO

import pyarrow as pa

from ocl_recur.events import Event
from ocl_recur.experiments.results.json_values import to_json_value
from ocl_recur.experiments.results.run_record import concatenate_traces
from ocl_recur.reporting.trace_columns import dictionary_encode_trace


class TraceJournal:
    """A file of consecutive trace chunks with their events. On opening, it is truncated to `committed_bytes`."""

    def __init__(self, file: BinaryIO, committed_bytes: int = 0) -> None:
        self.file = file
        file.truncate(committed_bytes)  # rows after the last checkpoint are recomputed
        file.seek(committed_bytes)

    def append(self, trace_chunk: pa.Table, events: list[Event]) -> None:
        trace_chunk = trace_chunk.replace_schema_metadata(
            {"events": json.dumps([to_json_value(vars(event)) for event in events])}
        )
        with pa.ipc.new_stream(
            self.file, trace_chunk.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")
        ) as writer:
            writer.write(trace_chunk)

    def commit(self) -> int:
        """Flush the appended chunks to disk, and return the file size in bytes."""
        self.file.flush()
        os.fsync(self.file.fileno())
        return self.file.tell()

    def read(self) -> tuple[pa.Table, list[Event]]:
        """Return the full trace, dictionary-encoded, and its events."""
        chunks = []
        events = list[Event]()
        byte_count = self.file.tell()
        self.file.seek(0)
        while self.file.tell() < byte_count:
            chunk = pa.ipc.open_stream(self.file).read_all()
            events += [_deserialize_event(fields) for fields in json.loads(chunk.schema.metadata[b"events"])]
            chunks.append(dictionary_encode_trace(chunk))
        return concatenate_traces(chunks), events


def _deserialize_event(fields: dict[str, Any]) -> Event:
    fields |= {name: datetime.fromisoformat(fields[name]) for name in ("date", "last_date") if fields.get(name)}
    return Event(**fields)
