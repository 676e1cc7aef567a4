"""The pool's single-threaded CPU time against its peers', and its growth with rows and concepts.

python benchmarks/speed.py river|events|avalanche|module|backbone|predicting|held_out|growth|classes
python benchmarks/speed.py capymoa --python PYTHON   # the interpreter of an environment with CapyMOA
"""

import argparse
import pickle
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from public_files import load_file, run_river_linear
from tables import load_arrays, measure_seconds, print_table, run_river_forest, run_row_by_row
from threadpoolctl import threadpool_limits
from torch import nn

from ocl_recur import PoolClassifier
from ocl_recur.experiments.heldout import run_with_held_out
from ocl_recur.experiments.runner import Runner
from ocl_recur.learners.base import DEFAULT_REPLAY_BATCH_SIZE
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE
from ocl_recur.streams import Scenario, load_scenario

PREFIX_ROW_COUNT = 12_000  # the start of a stream costs most, because new concepts take extra steps
BUFFER_SIZE, STEPS_PER_BLOCK = 2000, 2
EVENT_ROW_COUNT = 8000
AVALANCHE_BUFFER_SIZE = 500  # Avalanche's online replay slows down as its reservoir grows
GROWTH_TIMED_ROW_COUNT = 50_000


def load_prefix(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the first rows of the scenario `name`, as float inputs and class indices."""
    X, y, _ = load_arrays(name)
    return X[:PREFIX_ROW_COUNT].astype(float), np.unique(y[:PREFIX_ROW_COUNT], return_inverse=True)[1]


def run_prequential(X: np.ndarray, y: np.ndarray, **arguments: object) -> np.ndarray:
    return PoolClassifier(**arguments).prequential(X, y).y_pred


def run_single_rows(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    return run_row_by_row(PoolClassifier(), X, y)


def run_batches(X: np.ndarray, y: np.ndarray, batch_size: int = 100) -> None:
    model = PoolClassifier()
    for start in range(0, len(y), batch_size):
        model.predict_many(X[start : start + batch_size])
        model.learn_many(X[start : start + batch_size], y[start : start + batch_size])


def compare_with_river_forest() -> Iterator[list[str]]:
    yield ["scenario", "River's forest, rows/s", "`prequential`", "batches of 100", "`predict_one`, `learn_one`"]
    for name in ("stagger", "sine", "agrawal", "rbf", "led", "demo"):
        X, y = load_prefix(name)
        runs = (partial(run, X, y) for run in (run_river_forest, run_prequential, run_batches, run_single_rows))
        river_seconds, *pool_seconds = measure_seconds(*runs)
        speedups = (f"{river_seconds / seconds:.1f}×" for seconds in pool_seconds)
        yield [f"`{name}`", f"{len(y) / river_seconds:,.0f}", *speedups]


def compare_with_river_linear() -> Iterator[list[str]]:
    yield ["table", "River's linear model, rows/s", "`prequential`"]
    for name in ("flights-late", "headlines"):
        X, y = (data[:EVENT_ROW_COUNT] for data in load_file(name))
        river_seconds, pool_seconds = measure_seconds(partial(run_river_linear, X, y), partial(run_prequential, X, y))
        yield [f"`{name}`", f"{len(y) / river_seconds:,.0f}", f"{river_seconds / pool_seconds:.2f}×"]


def compare_with_avalanche() -> Iterator[list[str]]:
    from avalanche_plugin import Method, create_reservoir_replay, run_strategy

    from ocl_recur.avalanche import as_benchmark

    yield ["scenario", "Avalanche's online replay, rows/s", "`prequential`"]
    method = Method([partial(create_reservoir_replay, AVALANCHE_BUFFER_SIZE)])
    for name in ("digits-rotated", "fashion-rotated"):
        X, y, _ = load_arrays(name)
        benchmark = as_benchmark(load_scenario(name), test_rows=0)
        run_avalanche = partial(run_strategy, benchmark, method, "sgd:0.05", is_online=True, seed=0)
        avalanche_seconds, pool_seconds = measure_seconds(run_avalanche, partial(run_prequential, X, y))
        yield [f"`{name}`", f"{len(y) / avalanche_seconds:,.0f}", f"{avalanche_seconds / pool_seconds:.1f}×"]


def compare_with_capymoa(interpreter: str) -> Iterator[list[str]]:
    yield ["scenario", "rows at a time", "CapyMOA's rows/s", "its accuracy", "the pool's speed", "its accuracy"]
    for name in ("agrawal", "rbf", "fashion-rotated"):
        X, y = load_prefix(name)
        with tempfile.TemporaryDirectory() as directory:
            np.savez(path := Path(directory, "rows.npz"), X=X, y=y)
            script = Path(__file__).with_name("capymoa_replay.py")
            output = subprocess.check_output([interpreter, script, path], text=True)
        pool_durations = measure_seconds(partial(run_single_rows, X, y), partial(run_prequential, X, y))
        pool_accuracy = np.mean(run_prequential(X, y) == y)
        for batch_size, pool_seconds, (capymoa_seconds, capymoa_accuracy) in zip(
            (1, DEFAULT_BLOCK_SIZE), pool_durations, np.loadtxt(output.splitlines()[-2:]), strict=True
        ):
            yield [
                f"`{name}`",
                str(batch_size),
                f"{len(y) / capymoa_seconds:,.0f}",
                f"{capymoa_accuracy:.1%}",
                f"{capymoa_seconds / pool_seconds:.1f}×",
                f"{pool_accuracy:.1%}",
            ]


def create_mlp(feature_count: int, class_count: int) -> nn.Module:
    return nn.Sequential(nn.Linear(feature_count, 100), nn.ReLU(), nn.Linear(100, class_count))


def run_plain_loop(X: np.ndarray, y: np.ndarray) -> None:
    """Run test-then-train in plain PyTorch, with the pool's step count, optimizer and reservoir replay."""
    network, rng = create_mlp(X.shape[1], y.max() + 1), np.random.default_rng(0)
    optimizer = torch.optim.AdamW(network.parameters(), 0.003)
    inputs, labels, reservoir = torch.tensor(X, dtype=torch.float32), torch.tensor(y), np.zeros(BUFFER_SIZE, int)
    for start in range(0, len(y), DEFAULT_BLOCK_SIZE):
        new_rows = np.arange(start, min(start + DEFAULT_BLOCK_SIZE, len(y)))
        with torch.no_grad():
            network(inputs[new_rows]).softmax(dim=1)
        for _ in range(STEPS_PER_BLOCK):
            replayed_rows = reservoir[rng.integers(max(min(start, BUFFER_SIZE), 1), size=DEFAULT_REPLAY_BATCH_SIZE)]
            batch = np.r_[new_rows, replayed_rows]
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(inputs[batch]), labels[batch]).backward()
            optimizer.step()
        slots = new_rows if start < BUFFER_SIZE else rng.integers(new_rows + 1)
        reservoir[slots[slots < BUFFER_SIZE]] = new_rows[slots < BUFFER_SIZE]


def compare_with_plain_loop() -> Iterator[list[str]]:
    yield ["scenario", "plain loop, rows/s", "the pool's time"]
    options = {"fewest_steps": STEPS_PER_BLOCK, "most_steps": STEPS_PER_BLOCK}
    for name in ("sine", "digits-relabelled", "fashion-rotated"):
        X, y = load_prefix(name)
        run_pool = partial(run_prequential, X, y, module=partial(create_mlp, X.shape[1], y.max() + 1), options=options)
        loop_seconds, pool_seconds = measure_seconds(partial(run_plain_loop, X, y), run_pool)
        yield [f"`{name}`", f"{len(y) / loop_seconds:,.0f}", f"{pool_seconds / loop_seconds:.2f}×"]


def time_backbone() -> Iterator[list[str]]:
    import timm

    def run_backbone() -> None:
        with torch.inference_mode():
            for batch in images.split(16):
                network(batch)

    yield ["the backbone alone, images/s", "the pool's time"]
    network, images = timm.create_model("resnet18", num_classes=0).eval(), torch.rand(480, 3, 112, 112)
    run_pool = partial(run_prequential, images, np.arange(len(images)) % 5, backbone=lambda: network)
    backbone_seconds, pool_seconds = measure_seconds(run_backbone, run_pool)
    yield [f"{len(images) / backbone_seconds:,.0f}", f"{pool_seconds / backbone_seconds:.2f}×"]


def time_prediction() -> Iterator[list[str]]:
    yield ["scenario", "rows", "`predict_many`, µs a row", 'with `concept="any"`', "its first call, s"]
    for name, row_count in (
        ("sine", 1_000_000),
        ("rbf", 1_000_000),
        ("many-concepts", 100_000),
        ("fashion-rotated", 10_000),
    ):
        X, y, _ = load_arrays(name)
        (model := PoolClassifier()).learn_many(X, y)
        queries, durations = X[np.arange(row_count) % len(X)], []
        for batch, concept in ((queries[:1], None), (queries, None), (queries[:1], "any"), (queries, "any")):
            start_time = time.process_time()
            model.predict_many(batch, concept)
            durations.append(time.process_time() - start_time)
        microseconds_per_row = (f"{1e6 * seconds / row_count:.1f}" for seconds in durations[1::2])
        yield [f"`{name}`", f"{row_count:,}", *microseconds_per_row, f"{durations[2]:.2f}"]


def time_held_out_evaluation() -> Iterator[list[str]]:
    def run_scenario(scenario: Scenario, with_held_out: bool) -> None:
        if with_held_out:
            run_with_held_out(PoolClassifier(), scenario)
        else:
            Runner(PoolClassifier(), {}).run(scenario)

    yield ["scenario", "a run, s", "with held-out evaluation"]
    for name in ("sine", "rbf", "digits-split"):
        runs = (partial(run_scenario, load_scenario(name), with_held_out) for with_held_out in (False, True))
        plain_seconds, held_out_seconds = measure_seconds(*runs)
        yield [f"`{name}`", f"{plain_seconds:.1f}", f"{held_out_seconds / plain_seconds:.1f}×"]


def measure_growth() -> Iterator[list[str]]:
    yield ["true concepts", "stored", "rows so far", f"µs a row, over the last {GROWTH_TIMED_ROW_COUNT:,}", "model, MB"]
    run_prequential(*load_prefix("rbf"))  # loads the kernels
    for concept_count, end_rows in ((4, (100_000, 1_000_000)), (2, (200_000,)), (20, (200_000,)), (100, (200_000,))):
        schedule = {"visits": end_rows[-1] // (1000 * concept_count), "rows": 1000}
        scenario = Scenario(source={"generator": "rbf"}, concepts=concept_count, schedule=schedule, label_noise=0.05)
        X, y, _ = scenario.arrays()
        model = PoolClassifier(max_concepts=128)
        for end_row in end_rows:
            start_row = end_row - GROWTH_TIMED_ROW_COUNT
            model.learn_many(X[model.rows_seen : start_row], y[model.rows_seen : start_row])
            start_time = time.process_time()
            model.prequential(X[start_row:end_row], y[start_row:end_row])
            microseconds_per_row = 1e6 * (time.process_time() - start_time) / GROWTH_TIMED_ROW_COUNT
            megabytes = len(pickle.dumps(model)) / 1e6
            counts = (f"{count:,}" for count in (concept_count, len(model.concepts), end_row))
            yield [*counts, f"{microseconds_per_row:.1f}", f"{megabytes:.1f}"]


def measure_class_scaling() -> Iterator[list[str]]:
    yield ["classes", f"µs a row, over the first {PREFIX_ROW_COUNT:,}"]
    for class_count in (10, 100, 1000):
        rng = np.random.default_rng(0)
        y = rng.integers(class_count, size=PREFIX_ROW_COUNT)
        X = rng.normal(size=(class_count, 32))[y] + rng.normal(0, 0.5, (len(y), 32))
        (seconds,) = measure_seconds(partial(run_prequential, X, y))
        yield [f"{class_count:,}", f"{1e6 * seconds / len(y):.0f}"]


TABLES = {
    "river": compare_with_river_forest,
    "events": compare_with_river_linear,
    "avalanche": compare_with_avalanche,
    "module": compare_with_plain_loop,
    "backbone": time_backbone,
    "predicting": time_prediction,
    "held_out": time_held_out_evaluation,
    "growth": measure_growth,
    "classes": measure_class_scaling,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=[*TABLES, "capymoa"])
    parser.add_argument("--python", default="python")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        table_rows = (
            compare_with_capymoa(arguments.python) if arguments.table == "capymoa" else TABLES[arguments.table]()
        )
        print_table(next(table_rows), table_rows)
