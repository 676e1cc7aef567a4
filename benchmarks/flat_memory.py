"""Resident memory while `ocl-recur run` learns from a large file.

    python benchmarks/flat_memory.py --rows 5000000

It prints the peak in each tenth of the training time, and fails if the last is over 10% above the third, by which the
replay buffers are full. The peaks while reading the file and while scoring the trace are printed separately.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from ocl_recur.storage.results_directory import JOURNAL_FILENAME
from ocl_recur.streams.files.writing import write_batches

FEATURE_COUNT, CONCEPT_COUNT, ROWS_PER_VISIT = 8, 4, 10_000
MAX_MEMORY_RATIO = 1.1
POLL_SECONDS = 0.1


def generate_batches(row_count):
    """Yield one record batch per visit. Each concept labels the rows by its own hyperplane."""
    rng = np.random.default_rng(0)
    hyperplanes = rng.normal(size=(CONCEPT_COUNT, FEATURE_COUNT))
    for visit, start in enumerate(range(0, row_count, ROWS_PER_VISIT)):
        X = rng.normal(size=(min(ROWS_PER_VISIT, row_count - start), FEATURE_COUNT)).round(4)
        columns = {f"x{i}": column for i, column in enumerate(X.T)}
        yield pa.record_batch(columns | {"label": np.where(X @ hyperplanes[visit % CONCEPT_COUNT] > 0, "up", "down")})


def monitor_run(path, output_directory):
    """Run the command on `path`. Return its resident megabytes and its journal's size, sampled every `POLL_SECONDS`."""
    command = [sys.executable, "-m", "ocl_recur", "run", path, "--out", output_directory]
    journal_path, journal_size, samples = output_directory / JOURNAL_FILENAME, 0, []
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if journal_path.exists():
                journal_size = journal_path.stat().st_size
            samples.append((process.memory_info().rss / 1e6, journal_size))
            time.sleep(POLL_SECONDS)
    if process.returncode:
        sys.exit(process.returncode)
    return np.array(samples).T


def check_memory_growth(peaks):
    """Exit with an error if the last of the ten `peaks`, in MB, exceeds `MAX_MEMORY_RATIO` times the third."""
    if peaks[-1] > MAX_MEMORY_RATIO * peaks[2]:
        sys.exit(f"resident memory grew from {peaks[2]:,.0f} MB to {peaks[-1]:,.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=5_000_000)
    row_count = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "stream.csv")
        write_batches(path, generate_batches(row_count))
        print(f"{row_count:,} rows, {path.stat().st_size / 1e6:,.0f} MB")
        megabytes, journal_sizes = monitor_run(path, Path(directory, "run"))
    is_training = (journal_sizes > 0) & (journal_sizes < journal_sizes[-1])
    peaks = [samples.max() for samples in np.array_split(megabytes[is_training], 10)]
    print(f"reading: at most {megabytes[journal_sizes == 0].max():,.0f} MB")
    print(f"learning, by tenth: {', '.join(f'{peak:,.0f}' for peak in peaks)} MB")
    print(f"scoring and the report: at most {megabytes[journal_sizes == journal_sizes[-1]].max():,.0f} MB")
    check_memory_growth(peaks)


if __name__ == "__main__":
    main()
