"""Test-then-train accuracy of the default pool, of River's forest, and of the same network without the pool.

python benchmarks/accuracy.py [SCENARIO ...] [--seeds N]
"""

import argparse
from collections.abc import Iterator

import numpy as np
from tables import SCHEDULES, format_scores, load_arrays, print_table, run_river_forest, score_scenario

GENERATED = "stagger sea sine sine-gradual agrawal rbf led short-visits many-concepts stationary demo"
REAL = "aedes-sex aedes-culex arabic-digit arabic-sex handwritten-qg wine cmc"
IMAGES = "fashion-rotated fashion-permuted fashion-relabelled"
WINDOW_SIZES = (150, 500, 1500)  # buffer sizes of recent replay, which is reported with its best one
MAX_FOREST_FEATURES = 100  # the forest is skipped on wider streams


def compute_table_rows(names: list[str], seeds: range) -> Iterator[list[str]]:
    def average_scores(name: str, **arguments: object) -> np.ndarray:
        return np.mean([score_scenario(name, seed, **arguments) for seed in seeds], axis=0)

    def score_baseline(name: str, **arguments: object) -> float:
        return max(average_scores(name, options={"schedule": schedule}, **arguments)[0] for schedule in SCHEDULES)

    for name in names:
        streams = [
            load_arrays(name, seed)[:2] for seed in seeds if load_arrays(name)[0].shape[1] <= MAX_FOREST_FEATURES
        ]
        forest_accuracies = [100 * np.mean(run_river_forest(X, y, seed) == y) for seed, (X, y) in enumerate(streams)]
        pool_accuracy, context_f1 = average_scores(name)
        accuracies = [
            pool_accuracy,
            np.mean(forest_accuracies or [np.nan]),
            score_baseline(name, method="finetune"),
            score_baseline(name, method="replay"),
            max(score_baseline(name, method="replay", buffer="recent", memory=size) for size in WINDOW_SIZES),
            average_scores(name, method="restart")[0],
        ]
        yield [f"`{name}`", *format_scores(accuracies, max, ".1f"), f"{context_f1:.2f}"]
        load_arrays.cache_clear()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", default=f"{GENERATED} {REAL} {IMAGES}".split())
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    header = [
        "scenario",
        "pool",
        "River's forest",
        "`finetune`",
        "`replay`",
        "recent replay",
        "`restart`",
        "the pool's C-F1",
    ]
    print_table(header, compute_table_rows(options.scenarios, range(options.seeds)))
