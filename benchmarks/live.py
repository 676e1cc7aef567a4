"""Latency and resident memory of `ocl-recur live`, with every label delayed by a thousand rows.

    python benchmarks/live.py --rows 1000000

Each row is sent with one delayed label, once the previous prediction has been read. So its latency includes the pipes,
training on that label, and any save. The first rows load the compiled kernels, and are reported separately. It fails if
memory in the last tenth of the rows is over 10% above that in the third, by which the replay buffers are full.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np
import psutil
from flat_memory import check_memory_growth, generate_batches

WARM_UP_ROWS = 5000
POLL_ROWS = 100


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--delay", type=int, default=1000, help="the label delay, in rows")
    options = parser.parse_args()
    latencies, megabytes, pending_labels, correct_count = [], [], deque(), 0
    rows = (row for batch in generate_batches(options.rows) for row in batch.to_pylist())
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "ocl_recur", "live", "--label", "label", "--id", "id", "--out", directory]
        with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            for row_id, row in enumerate(rows):
                pending_labels.append({"id": row_id, "label": row.pop("label")})
                records = [pending_labels.popleft()] if len(pending_labels) > options.delay + 1 else []
                request = "".join(json.dumps(record) + "\n" for record in [*records, row | {"id": row_id}]).encode()
                start_time = time.perf_counter()
                process.stdin.write(request)
                process.stdin.flush()
                response = process.stdout.readline()
                latencies.append(time.perf_counter() - start_time)
                correct_count += json.loads(response)["y_pred"] == pending_labels[-1]["label"]
                if row_id % POLL_ROWS == 0:
                    megabytes.append(process.memory_info().rss / 1e6)
        disk_megabytes = sum(path.stat().st_size for path in Path(directory).iterdir()) / 1e6
    median_ms, p99_ms, max_ms = np.percentile(latencies[WARM_UP_ROWS:], [50, 99, 100]) * 1000
    peaks = [samples.max() for samples in np.array_split(megabytes, 10)]
    print(f"{options.rows:,} rows, label delay {options.delay:,}, accuracy {correct_count / options.rows:.3f}")
    print(f"ms a row: median {median_ms:.2f}, 99th percentile {p99_ms:.2f}, maximum {max_ms:.0f}")
    print(f"the first {WARM_UP_ROWS:,} rows, including start-up: {sum(latencies[:WARM_UP_ROWS]):.1f} s")
    print(f"memory, by tenth: {', '.join(f'{peak:,.0f}' for peak in peaks)} MB; on disk: {disk_megabytes:.1f} MB")
    check_memory_growth(peaks)


if __name__ == "__main__":
    main()
