"""The `export` command: write the rows of a stream as the learner receives them."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from ocl_recur.experiments.config import RunConfig
from ocl_recur.experiments.progress import print_status
from ocl_recur.experiments.stream_source import StreamSource
from ocl_recur.storage.results_directory import check_not_result_file
from ocl_recur.streams.chunks import Stream
from ocl_recur.streams.files import FileStream
from ocl_recur.streams.files.stream import EXPORT_TRAILING_COLUMNS
from ocl_recur.streams.files.writing import check_target, write_batches


def export_stream(config: RunConfig, base_directory: Path, output_path: Path) -> int:
    """Write the features, then the label, then the true concept, and return the number of rows."""
    source = StreamSource(config, base_directory)
    check_target(output_path, source.input_paths)
    check_not_result_file(output_path)
    stream = source.open(config.seed)
    if not isinstance(stream, FileStream):
        return write_batches(output_path, _iter_record_batches(stream))
    print_status(*stream.assumed)
    return write_batches(output_path, stream.iter_batches())


def _iter_record_batches(stream: Stream) -> Iterator[pa.RecordBatch]:
    for chunk in stream.chunks():
        names = [str(name) for name in chunk.X.columns]
        if reserved_names := set(names) & set(EXPORT_TRAILING_COLUMNS):
            raise ValueError(f"{stream.name} has a feature named {min(reserved_names)!r}, which is reserved in exports")
        concept = pa.nulls(len(chunk.y), pa.int64()) if chunk.concept is None else chunk.concept
        columns = [*(values for _, values in chunk.X.items()), chunk.y, concept]
        arrays = [pa.array(values, from_pandas=True) for values in columns]
        yield from pa.table(arrays, names + EXPORT_TRAILING_COLUMNS).to_batches()
