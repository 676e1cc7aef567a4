"""Final accuracy on a mixed test set of all concepts. Every method has the same budget of stored rows.

python benchmarks/retention.py [SCENARIO ...]
"""

import sys
from collections.abc import Iterator

import numpy as np
from tables import format_scores, load_arrays, load_mixed_test_set, print_table

from ocl_recur import PoolClassifier

SEEDS, BUDGET = range(3), 4000
SCENARIOS = "fashion-split fashion-split-repeating fashion-rotated fashion-permuted fashion-corrupted"
RIDGE_METHODS, OTHER_METHODS = ("pool", "replay"), ("finetune", "slda", "ranpac")


def compute_final_accuracies(name: str, seed: int, method: str) -> list[float]:
    """Return the accuracy with `concept="any"`, followed by that without the kernel ridge read-out if there is one."""
    options = {"schedule": "decay"} if method in ("replay", "finetune") else None  # no change of labels to adapt to
    model = PoolClassifier(seed, method=method, budget=BUDGET, options=options)
    model.learn_many(*load_arrays(name, seed)[:2])
    test_X, test_y = load_mixed_test_set(name, seed)
    predictions = [model.predict_many(test_X, concept="any")]
    if method in RIDGE_METHODS:
        model._method.kernel_ridge_router.predicts_classes = False
        predictions.append(model.predict_many(test_X, concept="any"))
    return [100 * np.mean(y_pred == test_y) for y_pred in predictions]


def compute_table_rows(names: list[str]) -> Iterator[list[str]]:
    for name in names:
        accuracies = [
            accuracy
            for method in (*RIDGE_METHODS, *OTHER_METHODS)
            for accuracy in np.mean([compute_final_accuracies(name, seed, method) for seed in SEEDS], axis=0)
        ]
        yield [f"`{name}`", *format_scores(accuracies, max, ".1f")]
        load_arrays.cache_clear()


if __name__ == "__main__":
    header = [title for method in RIDGE_METHODS for title in (f"`{method}`", "without the ridge")]
    header = ["scenario", *header, *(f"`{method}`" for method in OTHER_METHODS)]
    print_table(header, compute_table_rows(sys.argv[1:] or SCENARIOS.split()))
