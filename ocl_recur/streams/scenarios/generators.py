"""Synthetic sources: River's generators, and ours for images, many classes, autocorrelation and a building."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from river.datasets import synth

from ocl_recur.core.validation import check_boolean, check_integer, check_number
from ocl_recur.streams.scenarios import digits
from ocl_recur.streams.scenarios.samplers import BatchGenerator, SampledRows, SyntheticRowSampler
from ocl_recur.streams.scenarios.schema import SourceSchema, find_choice_index
from ocl_recur.streams.scenarios.spec import ConceptParameters, SourceSpec

REFERENCE_SAMPLE_ROWS = 2000  # rows from which a generator's quantiles, class counts and moments are estimated
# Upper bounds far above real use. A random tree has up to categories ** depth nodes.
MAX_OPTION_VALUES = {
    "n_features": 10_000,
    "size": 128,
    "max_tree_depth": 10,
    "n_categories_per_feature": 10,
    "memory": 10**6,
}
DEFAULT_MAX_OPTION_VALUE = 1000
MIN_INTEGER_OPTION_VALUES = {"n_classes": 2, "n_cat_features": 0}  # 1 for all others


class GeneratorSeeds(NamedTuple):
    variant: int
    model_seed: int
    """The seed of the parameters that define the concept, such as a tree or a hyperplane."""
    row_seed: int
    """The seed of the sampled rows."""


def _wrap_river_generator(generator: Iterable[tuple[dict, Any]]) -> BatchGenerator:
    """Adapt an iterable of River's `(x, y)` pairs to a `BatchGenerator`."""
    rows = iter(generator)

    def generate_batch(row_count: int) -> tuple[np.ndarray, np.ndarray]:
        xs, ys = zip(*itertools.islice(rows, row_count), strict=True)
        X = np.fromiter(itertools.chain.from_iterable(map(dict.values, xs)), float).reshape(row_count, -1)
        return X, np.array(ys, float if isinstance(ys[0], float) else int)

    return generate_batch


def _create_hyperplane_generator(seeds: GeneratorSeeds, n_features: int) -> BatchGenerator:
    generator = synth.Hyperplane(seeds.model_seed, n_features, n_drift_features=0, noise_percentage=0.0)
    generate_batch = _wrap_river_generator(generator)
    # River draws the hyperplane with the first row, from the same seed. Held-out rows need the same hyperplane with
    # different rows, so reseed after that.
    generate_batch(1)
    generator._rng.seed(seeds.row_seed)
    return generate_batch


def _create_agrawal_generator(seeds: GeneratorSeeds) -> BatchGenerator:
    """Apply River's Agrawal function to inputs sampled with NumPy, since River's loop calls `eval` 9 times a row."""
    classify = synth.Agrawal()._classification_functions[seeds.variant]
    rng = np.random.default_rng(seeds.row_seed)

    def generate_batch(row_count: int) -> tuple[np.ndarray, np.ndarray]:
        salary, commission, house, loan = rng.uniform([20e3, 10e3, 0.5, 0], [150e3, 85e3, 1.5, 500e3], (row_count, 4)).T
        age, level, car, zipcode, years = rng.integers(
            [20, 0, 1, 0, 1], [80, 4, 20, 8, 30], (row_count, 5), endpoint=True
        ).T
        commission, house = commission * (salary < 75e3), house * (8 - zipcode) * 100e3
        X = np.column_stack([salary, commission, age, level, car, zipcode, house, years, loan])
        return X, np.array([classify(*row) for row in X.tolist()])

    return generate_batch


def _create_cluster_generator(seeds: GeneratorSeeds, n_classes: int, n_features: int, spread: float) -> BatchGenerator:
    """Return a generator with one Gaussian cluster per class, of standard deviation `spread`, like text embeddings."""
    centres = np.random.default_rng(seeds.model_seed).normal(size=(n_classes, n_features))
    rng = np.random.default_rng(seeds.row_seed)

    def generate_batch(row_count: int) -> tuple[np.ndarray, np.ndarray]:
        y = rng.integers(n_classes, size=row_count)
        return centres[y] + rng.normal(0, spread, (row_count, n_features)), y

    return generate_batch


def _create_sensor_generator(seeds: GeneratorSeeds, n_classes: int, n_features: int, memory: int) -> BatchGenerator:
    """Return a generator of AR(1) features with a time constant of `memory` rows, and linearly separable classes."""
    from scipy.signal import lfilter  # takes half a second to import

    weights = np.random.default_rng(seeds.model_seed).normal(size=(n_features, n_classes))
    rng, decay = np.random.default_rng(seeds.row_seed), np.exp(-1 / memory)
    filter_state = decay * rng.normal(size=(1, n_features))

    def generate_batch(row_count: int) -> tuple[np.ndarray, np.ndarray]:
        nonlocal filter_state
        innovations = rng.normal(size=(row_count, n_features))
        X, filter_state = lfilter([np.sqrt(1 - decay**2)], [1, -decay], innovations, 0, filter_state)
        return X, (X @ weights).argmax(axis=1)

    return generate_batch


def _create_building_generator(seeds: GeneratorSeeds) -> BatchGenerator:
    from ocl_recur.streams.scenarios.building import create_building_generator  # also imports scipy.signal

    return create_building_generator(seeds.variant, seeds.row_seed)


@dataclass(frozen=True)
class GeneratorDefinition:
    """An entry of the registry `GENERATORS`."""

    create_generator: Callable[..., BatchGenerator]
    """Takes `GeneratorSeeds`, and the options as keyword arguments."""
    variant_count: int | None = None
    """The number of variants. None if it is unlimited, because each variant is a random model."""
    default_options: Mapping[str, Any] = field(default_factory=dict)
    class_count: int | None = 2
    """The number of classes, unless there is an option `n_classes`. None for regression."""
    get_feature_names: Callable[..., list[str]] = lambda **_: []
    """Takes the options as keyword arguments. An empty result selects the names `x0`, `x1` and so on."""


GENERATORS = {
    "sea": GeneratorDefinition(
        lambda seeds: _wrap_river_generator(synth.SEA(seeds.variant, seed=seeds.row_seed)), variant_count=4
    ),
    "sine": GeneratorDefinition(
        lambda seeds, **options: _wrap_river_generator(synth.Sine(seeds.variant, seeds.row_seed, **options)),
        variant_count=4,
        default_options={"has_noise": False},
    ),
    "stagger": GeneratorDefinition(
        lambda seeds: _wrap_river_generator(synth.STAGGER(seeds.variant, seeds.row_seed)),
        variant_count=3,
        get_feature_names=lambda: ["size", "color", "shape"],
    ),
    "agrawal": GeneratorDefinition(
        _create_agrawal_generator, variant_count=10, get_feature_names=lambda: synth.Agrawal().feature_names
    ),
    "hyperplane": GeneratorDefinition(_create_hyperplane_generator, default_options={"n_features": 10}),
    "random-tree": GeneratorDefinition(
        lambda seeds, **options: _wrap_river_generator(synth.RandomTree(seeds.model_seed, seeds.row_seed, **options)),
        default_options={
            "n_classes": 2,
            "n_num_features": 5,
            "n_cat_features": 5,
            "n_categories_per_feature": 5,
            "max_tree_depth": 5,
        },
        get_feature_names=lambda **options: synth.RandomTree(**options).feature_names,
    ),
    "rbf": GeneratorDefinition(
        lambda seeds, **options: _wrap_river_generator(synth.RandomRBF(seeds.model_seed, seeds.row_seed, **options)),
        default_options={"n_classes": 2, "n_features": 10, "n_centroids": 50},
    ),
    "led": GeneratorDefinition(
        lambda seeds, **options: _wrap_river_generator(synth.LED(seeds.row_seed, **options)),
        variant_count=1,
        default_options={"noise_percentage": 0.0, "irrelevant_features": False},
        class_count=10,
    ),
    "friedman": GeneratorDefinition(
        lambda seeds: _wrap_river_generator(synth.Friedman(seeds.row_seed)), variant_count=1, class_count=None
    ),
    "clusters": GeneratorDefinition(
        _create_cluster_generator, default_options={"n_classes": 10, "n_features": 16, "spread": 1.0}
    ),
    "sensors": GeneratorDefinition(
        _create_sensor_generator, default_options={"n_classes": 3, "n_features": 6, "memory": 20}
    ),
    "building": GeneratorDefinition(
        _create_building_generator,
        variant_count=6,
        class_count=None,
        get_feature_names=lambda: ["hour", "weekday", "temperature", "humidity"],
    ),
    "digits": GeneratorDefinition(
        lambda seeds, size: digits.create_digit_generator(seeds.row_seed, size),
        variant_count=1,
        default_options={"size": 16},
        class_count=10,
    ),
}


def _resolve_options(definition: GeneratorDefinition, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the default options of `definition`, updated with the validated `overrides`."""
    for key, value in overrides.items():
        if not definition.default_options:
            raise ValueError(f"this generator has no options; got {key!r}")
        find_choice_index(key, list(definition.default_options), "option")
        name, default = f"source.options.{key}", definition.default_options[key]
        max_value = MAX_OPTION_VALUES.get(key, DEFAULT_MAX_OPTION_VALUE)
        if isinstance(default, bool):
            check_boolean(name, value)
        elif isinstance(default, int):
            check_integer(name, value, MIN_INTEGER_OPTION_VALUES.get(key, 1), max_value)
        else:
            check_number(name, value, 0, max_value)
    return {**definition.default_options, **overrides}


class SyntheticSource:
    """An infinite data source with one partition per variant of a generator."""

    is_finite = False
    contexts = None

    def __init__(self, spec: SourceSpec, rng: np.random.Generator) -> None:
        self.name = list(GENERATORS)[find_choice_index(spec.generator, list(GENERATORS), "generator")]
        self.definition = GENERATORS[self.name]
        self.options = _resolve_options(self.definition, spec.options)
        self.seed = int(rng.integers(2**63))
        self.reference_samples: dict[int, SampledRows] = {}
        image_size = self.options.get("size")
        class_count = self.options.get("n_classes", self.definition.class_count)
        self.schema = SourceSchema(
            (1, image_size, image_size) if image_size else self.get_reference_sample(0).rows.shape[1:],
            list(range(class_count)) if class_count else None,
            self.definition.get_feature_names(**self.options),
        )
        self.sort_column_index = self.schema.find_sort_column(spec.along)

    def _create_generator(self, variant: int, row_seed: int) -> BatchGenerator:
        model_seed = int(np.random.default_rng([self.seed, variant]).integers(2**63))
        return self.definition.create_generator(GeneratorSeeds(variant, model_seed, row_seed), **self.options)

    def find_partition_index(self, parameters: ConceptParameters) -> int:
        """Return the variant that `parameters` names, which is 0 by default."""
        if parameters.context is not None:
            raise ValueError("context cannot be set for a generator; use variant")
        variant, variant_count = parameters.variant or 0, self.definition.variant_count
        if variant_count is not None and variant >= variant_count:
            raise ValueError(f"variant must be at most {variant_count - 1} for {self.name}; got {variant}")
        return variant

    def get_reference_sample(self, partition_index: int) -> SampledRows:
        """Return a fixed sample of `REFERENCE_SAMPLE_ROWS` rows of the variant, generated on first use."""
        if partition_index not in self.reference_samples:
            self.reference_samples[partition_index] = SampledRows(
                *self._create_generator(partition_index, self.seed)(REFERENCE_SAMPLE_ROWS)
            )
        return self.reference_samples[partition_index]

    def count_rows(self, partition_index: int, is_held_out: bool) -> None:
        """Return None, since the number of rows is unlimited."""
        return None

    def create_sampler(self, partition_index: int, rng: np.random.Generator, is_held_out: bool) -> SyntheticRowSampler:
        return SyntheticRowSampler(
            self._create_generator(partition_index, int(rng.integers(2**63))),
            self.get_reference_sample(partition_index),
            self.sort_column_index,
            rng,
        )

    def load_features(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` unchanged, since generated rows are already feature vectors."""
        return rows
