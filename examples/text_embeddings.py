"""Replace a column of free text with sentence embeddings that `ocl-recur run` can learn from.

    pip install sentence-transformers
    python examples/text_embeddings.py tickets.csv --column message --out tickets.parquet
    ocl-recur run tickets.parquet --label team --out runs/tickets

The first use downloads the sentence model (about 90 MB). It is frozen and sees one row at a time, so no row's features
depend on a later row.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from ocl_recur.streams.files import Table
from ocl_recur.streams.files.writing import check_target, write_batches

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def embed_column(table: Table, column: str, encode: Callable[[list[str]], np.ndarray]) -> Iterator[pa.RecordBatch]:
    """Yield the table's batches, with `column` replaced in place by one column per embedding dimension."""
    column = table.find(column)
    for batch in table.batches(table.names):
        texts = batch[column]
        embeddings = encode(texts.fill_null("").to_pylist())
        is_missing = texts.is_null().to_numpy(zero_copy_only=False)
        embedding_columns = {
            f"{column}_{i}": pa.array(values, mask=is_missing) for i, values in enumerate(embeddings.T)
        }
        column_groups = [embedding_columns if name == column else {name: batch[name]} for name in table.names]
        yield pa.record_batch({name: values for group in column_groups for name, values in group.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--column", required=True, help="the column of text")
    parser.add_argument("--out", required=True, type=Path, help="a .parquet or .csv file")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name or a directory (default: %(default)s)")
    parser.add_argument("--encoding")
    arguments = parser.parse_args()
    try:
        check_target(arguments.out, [arguments.file])
        table = Table(arguments.file, arguments.encoding, categorical=[arguments.column])
        table.find(arguments.column)  # fails on an unknown column before the slow import
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(arguments.model)
        row_count = write_batches(arguments.out, embed_column(table, arguments.column, model.encode))
    except (ValueError, OSError, ImportError) as error:
        raise SystemExit(f"Error: {error}") from None
    print(f"{arguments.out}: {row_count:,} rows")


if __name__ == "__main__":
    main()
