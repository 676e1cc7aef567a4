import csv

import numpy as np
import pyarrow as pa
import pytest

from ocl_recur.streams.files import read_frame
from ocl_recur.streams.files.writing import write_batches


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.parquet"])
def test_written_rows_round_trip(tmp_path, name):
    text = ["=1+1", "'=kept", "@home", "-", "-x", 'a,"b";\nc', "'); drop table t; --", None]
    batch = pa.record_batch({"=name": text, "number": np.linspace(-1, 1, 8, dtype=np.float32)})
    write_batches(tmp_path / name, [batch])
    assert pa.Table.from_pandas(read_frame(tmp_path / name)).to_pydict() == batch.to_pydict()


def test_written_csv_escapes_formulas(tmp_path):
    write_batches(tmp_path / "out.csv", [pa.record_batch({"=a": ["=1+1", "+x", "-2+3", "@x", "-1"]})])
    cells = [cell for (cell,) in csv.reader((tmp_path / "out.csv").read_text().splitlines())]
    assert cells == ["'=a", "'=1+1", "'+x", "'-2+3", "'@x", "-1"]


def test_failed_write_keeps_existing_file(tmp_path):
    def iter_failing_batches():
        yield pa.record_batch({"a": [1]})
        raise OSError("the disk is full")

    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(OSError, match="full"):
        write_batches(tmp_path / "out.csv", iter_failing_batches())
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.csv", "old")]
