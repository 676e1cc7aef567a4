"""Record batches in a compressed temporary file."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from itertools import chain

import duckdb
import numpy as np
import pyarrow as pa

from ocl_recur.streams.files.reader import DUCKDB_CONFIG


class BatchSpool:
    """A sequence of batches with one schema, which can be iterated several times at once."""

    def __init__(self) -> None:
        self._file, self._byte_ranges = tempfile.TemporaryFile(), list[tuple[int, int]]()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, batch: pa.RecordBatch) -> None:
        buffer = pa.BufferOutputStream()
        with pa.ipc.new_stream(buffer, batch.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            writer.write(batch)
        self._byte_ranges.append((self._file.seek(0, os.SEEK_END), self._file.write(buffer.getvalue())))

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for offset, size in self._byte_ranges:
            self._file.seek(offset)
            yield pa.ipc.open_stream(self._file.read(size)).read_next_batch()

    def sort_by(self, compute_keys: Callable[[pa.RecordBatch], pa.Array]) -> "BatchSpool":
        """Return the rows in stable ascending order of their non-null keys, or this spool if they are in order."""
        last_key, result = None, BatchSpool()
        for keys in (compute_keys(batch).to_numpy(zero_copy_only=False) for batch in self):
            if (keys[1:] < keys[:-1]).any() or (last_key is not None and keys[0] < last_key):
                break
            last_key = keys[-1]
        else:
            return self

        def iter_keyed_batches(start: int = 0) -> Iterator[pa.RecordBatch]:
            for batch in self:
                columns = [compute_keys(batch), pa.array(np.arange(start, start := start + len(batch))), *batch.columns]
                yield pa.record_batch(columns, [f"c{index}" for index in range(len(columns))])

        schema, first = next(iter(self)).schema, next(batches := iter_keyed_batches())
        reader = pa.RecordBatchReader.from_batches(first.schema, chain([first], batches))
        # DuckDB's sort spills to `temp_directory` beyond its memory limit.
        with tempfile.TemporaryDirectory() as directory, duckdb.connect(config=DUCKDB_CONFIG) as database:
            database.execute("set enable_progress_bar = false; set temp_directory = ?", [directory])
            for batch in database.from_arrow(reader).order("c0, c1").to_arrow_reader(len(first)):
                result.append(pa.record_batch(batch.columns[2:], schema.names).cast(schema))
        return result
