"""Wall time of the commands including start-up, of each file format, and of saving and loading.

python benchmarks/commands.py [--rows N]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd
from tables import measure_seconds, print_table

from ocl_recur import PoolClassifier, load
from ocl_recur.streams import Scenario

STARTUP_ROW_COUNT = 200  # so few that start-up dominates a command's time
SCORED_ROW_COUNT = 1_000_000
measure_wall_seconds = partial(measure_seconds, clock=time.perf_counter)


def create_command(*arguments: object) -> partial:
    """Return a function that runs `ocl-recur` with `arguments` in a subprocess."""
    return partial(
        subprocess.run, [sys.executable, "-m", "ocl_recur", *map(str, arguments)], check=True, capture_output=True
    )


def time_command(*arguments: object) -> float:
    return measure_wall_seconds(create_command(*arguments))[0]


def compute_table_rows(directory: Path, row_count: int) -> Iterator[list[str]]:
    run_directory = directory / "run"
    schedule = {"visits": row_count // 8000, "rows": 2000}
    scenario = Scenario(source={"generator": "rbf"}, concepts=4, schedule=schedule)
    X, y, concepts = scenario.arrays()
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y)
    writers = {
        "csv": partial(pd.DataFrame.to_csv, index=False),
        "csv.gz": partial(pd.DataFrame.to_csv, index=False),
        "jsonl": partial(pd.DataFrame.to_json, orient="records", lines=True),
        "parquet": pd.DataFrame.to_parquet,
    }
    yield ["`--help`", f"{time_command('--help'):.2f} s"]
    yield ["`list scenarios`", f"{time_command('list', 'scenarios'):.2f} s"]
    yield [f"generating {len(y):,} rows of a scenario", f"{measure_wall_seconds(scenario.arrays)[0]:.2f} s"]
    for suffix, write_frame in writers.items():
        write_frame(frame, large_path := directory / f"large.{suffix}")
        write_frame(frame[:STARTUP_ROW_COUNT], small_path := directory / f"small.{suffix}")
        runs = (create_command("run", path, "--out", run_directory, "--overwrite") for path in (small_path, large_path))
        startup_seconds, total_seconds, library_seconds = measure_wall_seconds(
            *runs, lambda: PoolClassifier().prequential(X, y)
        )
        ratio = (total_seconds - startup_seconds) / library_seconds
        yield [f"`run` on them as `.{suffix}`", f"{startup_seconds:.1f} s to start, then {ratio:.2f}× `prequential`"]
    yield ["`report` on that run", f"{time_command('report', run_directory, '--out', directory / 'report'):.1f} s"]

    model, checkpoint_path = PoolClassifier(), directory / "model.safetensors"
    predictions = frame[["y"]].assign(y_pred=model.prequential(X, y).y_pred, concept=concepts)[1:]
    predictions = pd.concat([predictions] * (SCORED_ROW_COUNT // len(predictions) + 1))[:SCORED_ROW_COUNT]
    predictions.to_csv(predictions_path := directory / "predictions.csv", index=False)
    column_options = ("--label", "y", "--prediction", "y_pred", "--concept", "concept")
    score_seconds = time_command("score", predictions_path, *column_options, "--out", directory / "scores")
    yield [f"`score` on {SCORED_ROW_COUNT:,} rows, with its report", f"{score_seconds:.1f} s"]
    save_ms, load_ms = 1000 * measure_wall_seconds(partial(model.save, checkpoint_path), partial(load, checkpoint_path))
    megabytes = checkpoint_path.stat().st_size / 1e6
    yield [f"`save` and `load` of {megabytes:.1f} MB", f"{save_ms:.0f} ms and {load_ms:.0f} ms"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000)
    with tempfile.TemporaryDirectory() as directory:
        print_table(["operation", "wall time"], compute_table_rows(Path(directory), parser.parse_args().rows))
