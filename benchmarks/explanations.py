"""Measure how often an event names the features that shifted and the classes that swapped, and how often others.

python benchmarks/explanations.py [SEEDS]
"""

import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ocl_recur import PoolClassifier, PoolRegressor
from ocl_recur.events import Event
from ocl_recur.streams.scenarios.generators import GENERATORS, GeneratorSeeds

VISIT_CONCEPTS = (0, 1, 0, 1, 0, 1)
VISIT_LENGTH_RANGE = (500, 900)  # minimum and maximum, in rows
CHANGE_TOLERANCE_ROWS = 64  # an event's change point may be this many rows early, and still match the change
SHOPS = ["store", "phone", "web", "kiosk", "post"]


@dataclass
class Case:
    """Two alternating concepts. In the second, some features are shifted, or two classes swap their labels."""

    generator: str = "clusters"
    feature_count: int | None = None
    class_count: int | None = None
    shifted_count: int = 0
    shift_size: float = 2.0
    """The size of a location shift in standard deviations, or the factor of a scale shift."""
    shift_kind: str = "location"
    swap: bool = False
    delay: int = 0
    labelled_fraction: float = 1.0
    changes_rule: bool = False

    def generate_stream(self, seed: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray, set[str], set]:
        """Return the inputs, the labels, the change points, the shifted features and the swapped classes."""
        rng = np.random.default_rng(seed)
        lengths = rng.integers(*VISIT_LENGTH_RANGE, len(VISIT_CONCEPTS))
        is_second_concept = np.repeat(VISIT_CONCEPTS, lengths) == 1
        X, y = self._generate_rows(0, seed, len(is_second_concept))
        if self.changes_rule:
            X[is_second_concept], y[is_second_concept] = self._generate_rows(1, seed, int(is_second_concept.sum()))
        X = pd.DataFrame(X).add_prefix("f")
        shifted_features = rng.choice(X.columns, self.shifted_count, replace=False).tolist()
        for name in shifted_features:
            X[name] = self._shift_feature(X[name].to_numpy(), is_second_concept, rng)
        if self.shift_kind == "category":
            X["till"] = rng.choice(list("ABCDEFGH"), len(X))
        swapped_classes = rng.choice(np.unique(y), 2, replace=False).tolist() if self.swap else []
        if swapped_classes:
            y = np.where(is_second_concept & np.isin(y, swapped_classes), sum(swapped_classes) - y, y)
        if y.dtype.kind == "i":
            y = np.where(rng.random(len(y)) < 0.03, rng.permutation(y), y)  # label noise
        y = np.where(rng.random(len(y)) < self.labelled_fraction, y, None)
        return X, y, lengths.cumsum()[:-1], set(shifted_features), set(swapped_classes)

    def _generate_rows(self, variant: int, seed: int, row_count: int) -> tuple[np.ndarray, np.ndarray]:
        generator = GENERATORS[self.generator]
        overrides = {"n_features": self.feature_count, "n_classes": self.class_count}
        options = {**generator.default_options, **{key: value for key, value in overrides.items() if value}}
        return generator.create_generator(
            GeneratorSeeds(variant, 2 * seed + variant, 1000 + 2 * seed + variant), **options
        )(row_count)

    def _shift_feature(self, values: np.ndarray, is_second_concept: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.shift_kind == "category":
            return np.where(is_second_concept & (rng.random(len(values)) < 0.8), "web", rng.choice(SHOPS, len(values)))
        if self.shift_kind == "scale":
            return np.where(is_second_concept, values.mean() + self.shift_size * (values - values.mean()), values)
        if self.shift_kind == "missing":
            return np.where(is_second_concept & (rng.random(len(values)) < 0.7), np.nan, values)
        return values + is_second_concept * self.shift_size * values.std() * rng.choice([-1, 1])

    def count_explanations(self, seed: int) -> Counter:
        """Count the events of one stream, the correct explanations, and those that name a wrong feature or class."""
        X, y, change_points, shifted_features, swapped_classes = self.generate_stream(seed)
        model = PoolRegressor(seed) if GENERATORS[self.generator].class_count is None else PoolClassifier(seed)
        counts, explained_changes = Counter(), set()
        for event in model.prequential(X, y, self.delay).events:
            if event.kind in ("evolve", "devolve"):
                change_index = np.searchsorted(
                    change_points, min(event.since + CHANGE_TOLERANCE_ROWS, event.row), side="right"
                )
                is_correct = (
                    shifted_features <= set(event.features)
                    and swapped_classes <= set(event.classes)
                    and _is_named_in_reason(event, shifted_features, swapped_classes)
                )
                is_first = change_index > 0 and change_index not in explained_changes
                explained_changes.add(change_index)
                counts.update(events=1, named=is_correct, first=is_first, first_named=is_first and is_correct)
                counts.update(wrong_feature=bool(set(event.features) - shifted_features))
                counts.update(wrong_class=bool(set(event.classes) - swapped_classes))
        return counts


def _is_named_in_reason(event: Event, shifted_features: set[str], swapped_classes: set) -> bool:
    return all(f"{name} " in event.reason for name in shifted_features) and (
        not swapped_classes or "have swapped" in event.reason
    )


CASES = {
    "2 of 10 move": Case("hyperplane", shifted_count=2),
    "1 of 10 moves by 1 sd, and the rule": Case("hyperplane", shifted_count=1, shift_size=1.0, changes_rule=True),
    "2 of 9 move (agrawal)": Case("agrawal", shifted_count=2),
    "1 of 3 moves (sea)": Case("sea", shifted_count=1),
    "3 of 10 move (rbf)": Case("rbf", shifted_count=3),
    "3 of 100 move": Case(feature_count=100, class_count=4, shifted_count=3, shift_size=3.0),
    "3 of 500 move, 2 classes swap": Case(feature_count=500, class_count=4, shifted_count=3, swap=True),
    "2 of 6 slow sensors move by 5 sd": Case("sensors", shifted_count=2, shift_size=5.0),
    "a spread triples, and the rule": Case(
        "hyperplane", shifted_count=1, shift_size=3.0, shift_kind="scale", changes_rule=True
    ),
    "a feature goes missing, and the rule": Case(
        "hyperplane", shifted_count=1, shift_kind="missing", changes_rule=True
    ),
    "a category takes over": Case(class_count=3, feature_count=6, shifted_count=1, shift_kind="category"),
    "regression, 2 of 10 move": Case("friedman", shifted_count=2),
    "2 of 2 classes swap": Case("sine", swap=True),
    "2 of 5 classes swap": Case(class_count=5, swap=True),
    "2 of 20 classes swap": Case(class_count=20, feature_count=32, swap=True),
    "2 of 10 swap (led)": Case("led", swap=True),
    "2 of 3 swap, slow sensors": Case("sensors", swap=True),
    "2 of 16 move, 2 of 5 swap": Case(class_count=5, shifted_count=2, swap=True),
    "2 move, labels 50 rows late": Case("hyperplane", shifted_count=2, delay=50),
    "2 move, labels 1,000 rows late": Case("hyperplane", shifted_count=2, delay=1000),
    "2 swap, labels 200 rows late": Case(class_count=5, swap=True, delay=200),
    "2 move, a tenth labelled": Case("hyperplane", shifted_count=2, labelled_fraction=0.1),
    "only the rule changes": Case("hyperplane", changes_rule=True),
}

if __name__ == "__main__":
    seeds, total = range(int(sys.argv[1]) if sys.argv[1:] else 10), Counter()
    print("| change | events | named | of the first for each change | another feature | another class |")
    print("|---|---|---|---|---|---|")
    for title, case in [*CASES.items(), ("all", None)]:
        counts = total if case is None else sum(map(case.count_explanations, seeds), Counter())
        has_ground_truth = case is None or case.shifted_count or case.swap
        total = total + counts if case and has_ground_truth else total
        fractions = [counts[key] / max(counts["events"], 1) for key in ("named", "wrong_feature", "wrong_class")]
        fractions.insert(1, counts["first_named"] / max(counts["first"], 1))
        cells = [
            f"{fraction:.0%}" if has_ground_truth or column > 1 else "" for column, fraction in enumerate(fractions)
        ]
        print(f"| {title} | {counts['events']} | {' | '.join(cells)} |", flush=True)
