"""Test-then-train accuracy of every classifier method, with and without the auxiliary model that its paper lacks.

python benchmarks/method_table.py [METHOD ...]
"""

import inspect
import sys
from collections.abc import Iterator

import numpy as np
from tables import load_arrays, print_table, score_scenario

from ocl_recur import methods

SCENARIOS, SEED = ("agrawal", "demo"), 0
AUXILIARY_OPTIONS = {"scout", "online"}


def score_method(scenario: str, method: str, options: dict) -> tuple[float, float]:
    if method == "oracle":
        options = {"concepts": load_arrays(scenario, SEED)[2]}
    return score_scenario(scenario, SEED, method=method, options=options)


def compute_table_rows(names: list[str]) -> Iterator[list[str]]:
    for name in names:
        method_class = methods.find(name)
        disabled = dict.fromkeys(AUXILIARY_OPTIONS & inspect.signature(method_class).parameters.keys(), False)
        cells, context_f1s = [], []
        for scenario in SCENARIOS:
            accuracy, context_f1 = score_method(scenario, name, {})
            cells += [f"{accuracy:.1f}", f"{score_method(scenario, name, disabled)[0]:.1f}" if disabled else ""]
            context_f1s.append(context_f1 if method_class.has_concepts else np.nan)
        yield [f"`{name}`" + " (bound)" * method_class.is_bound, *cells, f"{np.mean(context_f1s):.2f}"]


if __name__ == "__main__":
    classifiers = [name for name in methods.METHODS if getattr(methods.find(name), "supports_classification", True)]
    header = [title for scenario in SCENARIOS for title in (f"`{scenario}`", "alone")]
    print_table(["method", *header, "C-F1"], compute_table_rows(sys.argv[1:] or classifiers))
