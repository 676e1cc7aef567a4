"""Functions shared by the benchmarks: scenario scoring, interleaved timing and Markdown output."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np
from river import forest

from ocl_recur import PoolClassifier
from ocl_recur.metrics import context_f1
from ocl_recur.streams import load_scenario

TIMED_ROUND_COUNT = 3
TEST_ROWS_PER_CONCEPT = 500
SCHEDULES = ("restart", "constant")  # of `finetune` and `replay`, which are reported with the better one


@cache
def load_arrays(name: str, seed: int = 0) -> tuple:
    """Return the inputs, the labels and the true concepts of the scenario `name`."""
    return load_scenario(name, seed).arrays()


def load_mixed_test_set(name: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated held-out inputs and labels of all concepts of the scenario `name`."""
    scenario = load_scenario(name, seed)
    test_sets = [scenario.held_out(concept, TEST_ROWS_PER_CONCEPT) for concept in range(len(scenario.concepts))]
    X, y = zip(*test_sets, strict=True)
    return np.concatenate(X), np.concatenate(y)


def score_scenario(name: str, seed: int, **arguments: object) -> tuple[float, float]:
    """Return the test-then-train accuracy in percent, and C-F1, which is NaN without several known concepts."""
    X, y, concepts = load_arrays(name, seed)
    trace = PoolClassifier(seed, **arguments).prequential(X, y)
    has_several_concepts = concepts is not None and len(set(concepts.tolist())) > 1
    return 100 * np.mean(trace.y_pred == y), context_f1(concepts, trace.concept) if has_several_concepts else np.nan


def run_row_by_row(model: object, X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the test-then-train predictions of `model`, through `predict_one` and `learn_one`."""
    feature_names, predictions = [f"x{j}" for j in range(X.shape[1])], []
    for values, label in zip(X.tolist(), y.tolist(), strict=True):
        x = dict(zip(feature_names, values, strict=True))
        predictions.append(model.predict_one(x))
        model.learn_one(x, label)
    return np.array(predictions, object)


def run_river_forest(X: np.ndarray, y: np.ndarray, seed: int = 0) -> np.ndarray:
    return run_row_by_row(forest.ARFClassifier(seed=seed), X, y)


def measure_seconds(*functions: Callable[[], object], clock: Callable[[], float] = time.process_time) -> np.ndarray:
    """Return each function's median duration over interleaved rounds, after one warm-up round."""
    durations = np.zeros((TIMED_ROUND_COUNT + 1, len(functions)))
    for round_durations in durations:
        for index, function in enumerate(functions):
            start_time = clock()
            function()
            round_durations[index] = clock() - start_time
    return np.median(durations[1:], axis=0)


def format_scores(scores: Sequence[float], select_best: Callable, format_spec: str) -> list[str]:
    """Format `scores`, with the best in bold. `select_best` is `min` or `max`."""
    best_score = select_best(score for score in scores if not np.isnan(score))
    return [f"**{score:{format_spec}}**" if score == best_score else f"{score:{format_spec}}" for score in scores]


def print_table(header: Sequence[str], table_rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is computed. NaN gives an empty cell."""
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for cells in table_rows:
        print(f"| {' | '.join('' if str(cell) == 'nan' else str(cell) for cell in cells)} |", flush=True)
    print()
