"""Ablations of the default pool.

python benchmarks/ablation.py parts|experts|experts-alone|sale|forecast|forgetting|labels
"""

import argparse
import pickle
from collections.abc import Iterator
from functools import partial

import numpy as np
from public_files import SERIES, STREAMS, compute_accuracy, compute_mae
from tables import load_arrays, print_table, score_scenario

from ocl_recur import PoolClassifier
from ocl_recur.pool.predictor import EXPERT_NAMES
from ocl_recur.streams import Scenario

SEEDS = range(3)
GENERATED = ["stagger", "sea", "sine", "sine-gradual", "agrawal", "rbf", "short-visits"]
REAL = ["aedes-culex", "arabic-digit", "handwritten-qg", "wine", "cmc"]
NATURAL = ["electricity", "weather"]
VARIANTS = {
    "the default": {},
    "no pool: one buffer of all rows": {"method": "replay"},
    "no pool: the latest 500 rows": {"method": "replay", "buffer": "recent", "memory": 500},
    "no experts": {"options": {"experts": []}},
    "no experts, and only the active state predicts": {"options": {"mixing": False, "routing": False, "experts": []}},
    "no challenger": {"options": {"challenger": False}},
    "no input density models": {"options": {"signatures": False}},
    "no snapshot scores the active concept": {"options": {"snapshot_speaks": False}},
    "no validation of a new concept": {"options": {"trial": 0}},
    "no threshold multiplier": {"options": {"most_patience": 1.0}},
    "two steps a block at any age": {"options": {"fewest_steps": 2, "most_steps": 2}},
    "no ramp features": {"options": {"network": {"ramps": 0}}},
    "no lasso": {"options": {"network": {"lasso": 0.0}}},
    "no label-noise correction": {"options": {"network": {"doubt": 0.0}}},
}
SINGLE_CONCEPT_OPTIONS = {"blip": 10**9, "challenger": False}  # no change lasts long enough to create a second concept


def ablate_components() -> Iterator[list[str]]:
    for title, arguments in VARIANTS.items():
        generated, real, natural = (
            np.mean([score_scenario(name, seed, **arguments) for name in names for seed in SEEDS], axis=0)
            for names in (GENERATED, REAL, NATURAL)
        )
        pool_cells = [""] * 4
        if "method" not in arguments:
            pool_cells = [f"{generated[1]:.3f}", f"{real[1]:.3f}", *count_concepts_and_events(arguments)]
        yield [title, *(f"{scores[0]:.2f}" for scores in (generated, real, natural)), *pool_cells]


def count_concepts_and_events(arguments: dict) -> tuple[str, str]:
    """Return the mean number of concepts after the scenario `blips`, and the number of events on `seasons`."""
    models = [PoolClassifier(seed, **arguments) for seed in SEEDS]
    for seed, model in enumerate(models):
        model.learn_many(*load_arrays("blips", seed)[:2])
    events = PoolClassifier(**arguments).prequential(*load_arrays("seasons")[:2]).events
    return f"{np.mean([len(model.concepts) for model in models]):.1f}", str(len(events))


def ablate_experts(**options: object) -> Iterator[list[str]]:
    """Yield the scores with all experts, without each one, and with none. MAEs are relative to the default pool's."""
    subsets = {"all experts": None} | {f"without `{name}`": sorted(set(EXPERT_NAMES) - {name}) for name in EXPERT_NAMES}
    default_errors = [compute_mae(name, delay, 0) for name, delay in SERIES]
    for title, expert_names in (subsets | {"no experts": []}).items():
        arguments = {"options": options | {"experts": expert_names}}
        accuracies = [[score_scenario(name, 0, **arguments)[0] for name in group] for group in (GENERATED, REAL)]
        accuracies.append([compute_accuracy(name, 0, **arguments) for name in STREAMS])
        error_ratios = np.divide([compute_mae(name, delay, 0, **arguments) for name, delay in SERIES], default_errors)
        yield [title, *(f"{np.mean(group):.2f}" for group in accuracies), f"{np.exp(np.log(error_ratios).mean()):.3f}"]


def count_errors_after_sale() -> Iterator[list[str]]:
    """Yield each method's errors in the first 30 rows after the sale, for the discounted and the new product."""
    for method in ("finetune", "replay", "pool"):
        error_counts = []
        for X, y, concepts in (load_arrays("sale", seed) for seed in range(8)):
            after_sale = slice(np.flatnonzero(concepts != concepts[-1])[-1] + 1, None)
            is_error = (PoolClassifier(method=method).prequential(X, y).y_pred != y)[after_sale]
            error_counts.append([is_error[y[after_sale] == product][:30].sum() for product in (0, 48)])
        yield [f"`{method}`", *(f"{mean:.1f}" for mean in np.mean(error_counts, axis=0))]


def ablate_forecast() -> Iterator[list[str]]:
    def measure_errors(streams: list[tuple], use_forecast: bool) -> np.ndarray:
        """Return the errors in the 50 rows after a return, from the third round on, and the error rate in percent."""
        scores = []
        for X, y, concepts in streams:
            is_error = PoolClassifier(options={"forecast": use_forecast}).prequential(X, y).y_pred != y
            return_rows = np.flatnonzero(concepts[1:] != concepts[:-1])[2 * len(set(concepts)) - 1 :] + 1
            scores.append((np.mean([is_error[row : row + 50].sum() for row in return_rows]), 100 * is_error.mean()))
        return np.mean(scores, axis=0)

    for recurrence, visit_rows in (("periodic", 500), ("random", [250, 750])):
        for label_noise in (0.0, 0.05):
            schedule = {"recurrence": recurrence, "visits": 8, "rows": visit_rows}
            streams = [
                Scenario(
                    source={"generator": name}, concepts=3, schedule=schedule, label_noise=label_noise, seed=seed
                ).arrays()
                for name in ("stagger", "sine", "agrawal", "rbf")
                for seed in SEEDS
            ]
            score_pairs = zip(measure_errors(streams, False), measure_errors(streams, True), strict=True)
            yield [recurrence, f"{label_noise:.0%}", *(f"{off:.2f} → {on:.2f}" for off, on in score_pairs)]


def compare_forgetting_modes() -> Iterator[list[str]]:
    for name in ("sine", "agrawal", "rbf", "digits-relabelled"):
        X, y, _ = load_arrays(name)
        cells = [f"`{name}`"]
        for mode in ("restore", "rehearse"):
            model = PoolClassifier(forgetting=mode)
            accuracy = 100 * np.mean(model.prequential(X, y).y_pred == y)
            cells += [f"{accuracy:.1f}", f"{len(pickle.dumps(model)) / 1e6:.1f}"]
        yield cells


def compare_label_availability() -> Iterator[list[str]]:
    """Yield the accuracies with 10% of the labels, with delayed labels, and with labels that arrive in batches."""
    for name in GENERATED[:-1]:
        X, y, _ = load_arrays(name)
        partial_labels = np.where(np.random.default_rng(0).random(len(y)) < 0.1, y, None)
        yield [f"`{name}`"] + [
            " / ".join(
                f"{100 * np.mean(PoolClassifier(method=method).prequential(X, labels, delay).y_pred == y):.1f}"
                for method in ("pool", "finetune", "replay")
            )
            for labels, delay in ((partial_labels, 0), (y, 300), (y, 199 - np.arange(len(y)) % 200))
        ]


TABLES = {
    "parts": (
        ablate_components,
        ["", "generated", "real", "natural", "C-F1, generated", "C-F1, real", "`blips`", "`seasons`"],
    ),
    "experts": (ablate_experts, ["", "generated", "real", "natural", "series"]),
    "experts-alone": (
        partial(ablate_experts, **SINGLE_CONCEPT_OPTIONS),
        ["without the pool", "generated", "real", "natural", "series"],
    ),
    "sale": (
        count_errors_after_sale,
        ["method", "errors in the product's first 30 questions after the sale", "in the new product's"],
    ),
    "forecast": (ablate_forecast, ["schedule", "label noise", "errors in the 50 rows after a return", "all errors, %"]),
    "forgetting": (compare_forgetting_modes, ["scenario", "`restore`", "MB", "`rehearse`", "MB"]),
    "labels": (compare_label_availability, ["scenario", "10% of the labels", "delay of 300 rows", "in batches of 200"]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    compute_table_rows, header = TABLES[parser.parse_args().table]
    print_table(header, compute_table_rows())
