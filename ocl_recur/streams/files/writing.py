"""Writing record batches to CSV or Parquet files that the readers restore to the same values."""

import gzip
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from ocl_recur.core.atomic_write import replace_atomically
from ocl_recur.core.text_parsing import NUMBER_PATTERN

OUTPUT_SUFFIXES = (".csv", ".csv.gz", ".parquet")
FORMULA_PATTERN = r"'*[=+\-@\t\r][\s\S]"
"""The start of a cell that a spreadsheet would evaluate as a formula. CSV output escapes it with an apostrophe."""


def check_target(path: Path, input_paths: Iterable[str | Path]) -> None:
    """Raise `ValueError` if the output `path` has an unsupported suffix or is one of `input_paths`."""
    if not path.name.lower().endswith(OUTPUT_SUFFIXES):
        raise ValueError(f"the output file name must end in {', '.join(OUTPUT_SUFFIXES)}; got {path}")
    if any(path.exists() and Path(source).exists() and path.samefile(source) for source in input_paths):
        raise ValueError(f"{path} is also the input; pass a different path to --out")


def write_batches(path: Path, batches: Iterable[pa.RecordBatch]) -> int:
    """Write `batches` atomically as CSV or Parquet, and return the number of rows. `batches` must not be empty."""
    is_parquet, row_count = path.suffix.lower() == ".parquet", 0
    prepared_batches = iter(batches if is_parquet else map(_prepare_csv_batch, batches))
    first_batch = next(prepared_batches)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        # The gzip header has no file name or timestamp, so that the same rows give the same bytes.
        sink = gzip.GzipFile("", "wb", fileobj=file, mtime=0) if path.suffix.lower() == ".gz" else file
        with sink, (pq.ParquetWriter if is_parquet else pyarrow.csv.CSVWriter)(sink, first_batch.schema) as writer:
            for batch in chain([first_batch], prepared_batches):
                writer.write(batch.cast(first_batch.schema))
                row_count += len(batch)
    return row_count


def _prepare_csv_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    names = _prepare_csv_column(pa.array(batch.schema.names)).to_pylist()
    return pa.record_batch([_prepare_csv_column(cells) for cells in batch.columns], names=names)


def _prepare_csv_column(cells: pa.Array) -> pa.Array:
    """Widen float32 to float64, and escape formula-like text with an apostrophe, which the readers remove."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if cells.type == pa.float32():
        return cells.cast(pa.float64())  # the shortest float32 representation would parse to a different float64
    if cells.type not in (pa.string(), pa.large_string()):
        return cells
    escaped = pc.replace_substring_regex(cells, f"^({FORMULA_PATTERN})", r"'\1")
    return pc.if_else(pc.match_substring_regex(cells, NUMBER_PATTERN), cells, escaped)
