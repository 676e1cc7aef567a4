"""Concept definitions resolved from their specs, and sampling of rows from a concept or a mixture of concepts."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ocl_recur.rows import UNLABELLED
from ocl_recur.streams.scenarios.dataset_source import DatasetSource
from ocl_recur.streams.scenarios.samplers import (
    DatasetRowSampler,
    QuantileRange,
    RowsExhaustedError,
    SampledRows,
    SyntheticRowSampler,
)
from ocl_recur.streams.scenarios.spec import ConceptParameters, ConceptSpec
from ocl_recur.streams.scenarios.transforms import DomainTransform, apply_transform

if TYPE_CHECKING:
    from ocl_recur.streams.scenarios.generators import SyntheticSource

type DataSource = SyntheticSource | DatasetSource
"""Provides rows in numbered partitions: the variants of a generator, or the contexts of a data set."""
MAX_PERMUTATION_ATTEMPTS = 100  # random draws to find a permutation that no other concept has
PRIOR_SUM_TOLERANCE = 1e-6  # class priors that are written as decimals need not sum to exactly 1


class DiscreteParameters(NamedTuple):
    """The parameters of a concept that cannot be interpolated."""

    partition_index: int
    feature_permutation: tuple[int, ...] | None
    label_mapping: tuple[int, ...] | None
    """The new class code for each class code of the source."""
    region: tuple[int, float, float] | None
    """A column index, and the exclusive lower and upper bounds within which the concept's changes apply."""


@dataclass(frozen=True, eq=False)
class ConceptDefinition:
    """A fixed distribution: which rows are sampled from the source, and how they are transformed."""

    name: str
    discrete_parameters: DiscreteParameters
    quantile_range: QuantileRange
    class_priors: np.ndarray | None
    """The probability of each class, or NaN for classes that divide the remainder. None keeps the source's priors."""
    transform: DomainTransform
    transformed_columns: np.ndarray

    def select_region_rows(self, X: np.ndarray) -> np.ndarray | slice:
        """Return an index (a mask or a slice) of the rows of `X` to which the concept's changes apply."""
        if self.discrete_parameters.region is None:
            return slice(None)
        column_index, lower_bound, upper_bound = self.discrete_parameters.region
        return (lower_bound < X[:, column_index]) & (X[:, column_index] < upper_bound)


class MixtureComponent(NamedTuple):
    """A definition with its mixture weight. Only the lower `range_fraction` of its quantile range is sampled."""

    definition: ConceptDefinition
    weight: float
    range_fraction: float = 1.0


class ConceptTrajectory(NamedTuple):
    """A concept's definitions at its first and its last visit, which are the same object unless it evolves."""

    initial_definition: ConceptDefinition
    final_definition: ConceptDefinition
    recurrence_fraction: float
    """The fraction of the quantile range that is sampled after the first visit."""

    def compute_components(self, visit_index: int, visit_count: int, weight: float = 1.0) -> list[MixtureComponent]:
        """Return the final and initial definitions, with `weight` split linearly by `visit_index` (counted from 0)."""
        is_evolving = self.final_definition is not self.initial_definition
        progress = visit_index / max(visit_count - 1, 1) if is_evolving else 0.0
        range_fraction = self.recurrence_fraction if visit_index else 1.0
        return [
            MixtureComponent(self.final_definition, weight * progress, range_fraction),
            MixtureComponent(self.initial_definition, weight * (1 - progress), range_fraction),
        ]


class ConceptSet:
    """The resolved concepts of a scenario. `default_class_priors` applies to each spec that has no `shares`."""

    def __init__(
        self, specs: Sequence[ConceptSpec], source: DataSource, default_class_priors: Any, rng: np.random.Generator
    ) -> None:
        self.source, self.schema, self.default_class_priors, self.rng = source, source.schema, default_class_priors, rng
        self.source_class_count = len(self.schema.classes or ())
        self.sampled_permutations: dict[Hashable, tuple[int, ...]] = {}
        self.names = [
            spec.name or str(index if spec.context is None else spec.context) for index, spec in enumerate(specs)
        ]
        self.trajectories = []
        for index, spec in enumerate(specs):
            try:
                initial_definition = final_definition = self._create_definition(index, spec)
                if spec.evolves is not None:
                    overrides = {key: getattr(spec.evolves, key) for key in spec.evolves.model_fields_set}
                    final_definition = self._create_definition(index, spec.model_copy(update=overrides))
            except ValueError as error:
                raise ValueError(f"concepts[{index}]: {error}") from None
            self.trajectories.append(ConceptTrajectory(initial_definition, final_definition, spec.partial))
        if len(set(self.names)) < len(self.names):
            duplicate = max(self.names, key=self.names.count)
            raise ValueError(f"two concepts are named {duplicate!r}: names must be unique")

    def _create_definition(self, concept_index: int, parameters: ConceptParameters) -> ConceptDefinition:
        """Validate `parameters` against the source, resolve names to indices, and sample any random permutations."""
        schema, partition_index = self.schema, self.source.find_partition_index(parameters)
        transform = DomainTransform(*(getattr(parameters, key) for key in DomainTransform._fields))
        if parameters.features is None:
            columns = np.setdiff1d(np.arange(len(schema.feature_names)), list(schema.categories))
        elif schema.is_image:
            raise ValueError("features cannot be set for images, which are transformed as a whole")
        else:
            columns = np.array(list(dict.fromkeys(schema.find_numeric_column(name) for name in parameters.features)))
        needs_two_columns = transform.rotate or transform.blur or parameters.permute
        min_column_count = 2 if needs_two_columns else int(transform != DomainTransform())
        if len(columns) < min_column_count:
            raise ValueError(f"its transforms need at least {min_column_count} numeric features; got {len(columns)}")
        permutation = None
        if parameters.permute:
            permutation = self._sample_unique_permutation(
                ("permute", concept_index, *columns),
                len(schema.feature_names),
                lambda: (columns, self.rng.permutation(columns)),
            )
        where = parameters.where
        region = None if where is None else (schema.find_numeric_column(where.feature), where.above, where.below)
        label_mapping = self._create_label_mapping(concept_index, parameters.relabel)
        discrete_parameters = DiscreteParameters(partition_index, permutation, label_mapping, region)
        requested_priors = self.default_class_priors if parameters.shares is None else parameters.shares
        class_priors = self._resolve_class_priors(requested_priors, partition_index, parameters.within)
        return ConceptDefinition(
            self.names[concept_index], discrete_parameters, parameters.within, class_priors, transform, columns
        )

    def _sample_unique_permutation(
        self, cache_key: tuple, size: int, sample_mapping: Callable[[], tuple]
    ) -> tuple[int, ...]:
        """Return a random permutation of `range(size)` that differs from the identity and from all earlier ones.

        `sample_mapping` returns the indices to permute and their new values. The result is cached under `cache_key`,
        whose first item names the operation.
        """
        for _ in range(MAX_PERMUTATION_ATTEMPTS):
            if cache_key in self.sampled_permutations:
                return self.sampled_permutations[cache_key]
            permutation, (indices, values) = np.arange(size), sample_mapping()
            permutation[indices] = values
            if (indices != values).any() and tuple(permutation.tolist()) not in self.sampled_permutations.values():
                self.sampled_permutations[cache_key] = tuple(permutation.tolist())
        raise ValueError(f"there are too few ways to {cache_key[0]} for each concept to have a distinct one")

    def _create_label_mapping(self, concept_index: int, relabel: int | dict | None) -> tuple[int, ...] | None:
        """Return the new code of each source class. New target labels are appended to `schema.classes`.

        `relabel` is a mapping of labels, or the number of random classes to permute cyclically.
        """
        if relabel is None:
            return None
        classes, class_count = self.schema.classes, self.source_class_count
        if classes is None:
            raise ValueError("relabel cannot be set, since a regression has no classes")
        if isinstance(relabel, int):
            if relabel > class_count:
                raise ValueError(f"relabel must be at most the number of classes, {class_count}; got {relabel}")

            def sample_cycle() -> tuple[np.ndarray, np.ndarray]:
                cycle = self.rng.choice(class_count, relabel, replace=False)
                return cycle, np.roll(cycle, 1)

            return self._sample_unique_permutation(("relabel", concept_index, relabel), class_count, sample_cycle)
        codes = list(range(class_count))
        for old_label, new_label in relabel.items():
            if type(new_label) is type(classes[0]) and new_label not in classes:
                classes.append(new_label)
            codes[self.encode_source_label(old_label)] = self.schema.encode_label(new_label)
        return tuple(codes)

    def encode_source_label(self, label: Any) -> int:
        """Return the code of `label`, which must be a class of the source and not one that `relabel` added."""
        if (code := self.schema.encode_label(label)) >= self.source_class_count:
            raise ValueError(f"the class {label!r} is created by relabel: specify the source class that it replaces")
        return code

    def _resolve_class_priors(
        self, requested_priors: str | dict | None, partition_index: int, quantile_range: QuantileRange
    ) -> np.ndarray | None:
        """Convert a `shares` setting to one prior per class code, with NaN for classes that it does not mention."""
        if requested_priors is None:
            return None
        if self.schema.classes is None:
            raise ValueError("shares cannot be set, since a regression has no classes")
        if isinstance(requested_priors, str):  # "equal"
            return np.full(self.source_class_count, 1 / self.source_class_count)
        priors = np.full(self.source_class_count, np.nan)
        for label, prior in requested_priors.items():
            priors[self.encode_source_label(label)] = prior
        total = np.nansum(priors)
        if total > 1 + PRIOR_SUM_TOLERANCE or (total < 1 - PRIOR_SUM_TOLERANCE and not np.isnan(priors).any()):
            raise ValueError(f"shares must sum to 1; got {total:g}")
        # This sampler only counts rows, so its seed is arbitrary.
        sampler = self.source.create_sampler(partition_index, np.random.default_rng(0), is_held_out=False)
        has_rows = sampler.count_classes(quantile_range, len(priors)) > 0
        if (is_unavailable := (priors > 0) & ~has_rows).any():
            label = self.schema.classes[is_unavailable.argmax()]
            raise ValueError(f"there are no rows of the class {label!r}, so its value in shares must be 0")
        if not has_rows[priors != 0].any():
            raise ValueError("shares must not be 0 for every class that has rows")
        return priors

    @cached_property
    def feature_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of each feature in the first concept's partition.

        Tabular features are standardized with these before a transform.
        """
        partition_index = self.trajectories[0].initial_definition.discrete_parameters.partition_index
        sample = pd.DataFrame(self.source.get_reference_sample(partition_index).rows)
        sample = sample.where(np.isfinite(sample))
        return sample.mean().fillna(0).to_numpy(), sample.std().fillna(1).replace(0, 1).to_numpy()


class ConceptSampler:
    """Samples rows from mixtures of concepts. It holds all the mutable state of one pass over a stream."""

    def __init__(
        self, concept_set: ConceptSet, seed: list[int], is_held_out: bool = False, label_noise: float = 0.0
    ) -> None:
        self.concept_set, self.source = concept_set, concept_set.source
        self.is_held_out, self.label_noise = is_held_out, label_noise
        # Separate generators, so that transforms and label noise do not change which rows are sampled.
        self.sampling_rng, self.transform_rng, self.noise_rng = np.random.default_rng(seed).spawn(3)
        self.row_samplers: dict[int, SyntheticRowSampler | DatasetRowSampler] = {}

    def sample_components(
        self, row_count: int, mixture: Sequence[MixtureComponent], absent_classes: Sequence[int]
    ) -> Iterator[tuple[ConceptDefinition, Any, SampledRows]]:
        """Divide `row_count` rows among `mixture`, and yield each component's definition, priors and unloaded rows.

        If the components differ in discrete parameters, each samples from its own slice of the quantile range, with a
        width proportional to its weight. So an input has only one label at a time, which distinguishes an incremental
        change from a gradual one.
        """
        # Components that differ only in their transforms sample the same rows, so they are merged.
        merged: dict[Hashable, MixtureComponent] = {}
        for component in mixture:
            definition = component.definition
            key = (
                definition.discrete_parameters,
                definition.quantile_range,
                component.range_fraction,
                None if definition.class_priors is None else definition.class_priors.tobytes(),
            )
            merged[key] = component._replace(weight=component.weight + (merged[key].weight if key in merged else 0))
        components = list(merged.values())
        weights = np.array([component.weight for component in components])
        edges = np.concatenate([[0], weights.cumsum()]) / weights.sum()
        splits_range = len({component.definition.discrete_parameters for component in mixture}) > 1
        counts = self.sampling_rng.multinomial(row_count, np.diff(edges))
        for index in np.flatnonzero(counts):
            definition, _, range_fraction = components[index]
            priors, (low, high) = definition.class_priors, definition.quantile_range
            high = low + (high - low) * range_fraction
            range_slice = tuple((low + (high - low) * edges[index : index + 2]).tolist())
            quantile_ranges = [range_slice, (low, high)] if splits_range else [(low, high)]
            if absent_classes:
                priors = np.full(self.concept_set.source_class_count, np.nan) if priors is None else priors.copy()
                priors[list(absent_classes)] = 0
            yield definition, priors, self._sample_from_ranges(definition, int(counts[index]), quantile_ranges, priors)

    def _sample_from_ranges(
        self,
        definition: ConceptDefinition,
        row_count: int,
        quantile_ranges: list[QuantileRange],
        class_priors: np.ndarray | None,
    ) -> SampledRows:
        """Sample from `quantile_ranges[0]`. If it has no eligible rows, an infinite source tries the next range."""
        partition_index = definition.discrete_parameters.partition_index
        if partition_index not in self.row_samplers:
            rng = self.sampling_rng.spawn(1)[0]
            self.row_samplers[partition_index] = self.source.create_sampler(partition_index, rng, self.is_held_out)
        try:
            return self.row_samplers[partition_index].sample_rows(row_count, quantile_ranges[0], class_priors)
        except RowsExhaustedError as error:
            if self.source.is_finite or len(quantile_ranges) == 1:
                raise RowsExhaustedError(f"concept {definition.name!r}: {error}") from None
        return self._sample_from_ranges(definition, row_count, quantile_ranges[1:], class_priors)

    def generate_rows(
        self, row_count: int, mixture: Sequence[MixtureComponent], absent_classes: Sequence[int] = ()
    ) -> SampledRows:
        """Return `row_count` loaded and transformed rows of `mixture`, without the class codes `absent_classes`."""
        batches = [
            self._load_and_transform(definition, priors, sampled_rows, mixture)
            for definition, priors, sampled_rows in self.sample_components(row_count, mixture, absent_classes)
        ]
        if len(batches) == 1:
            return batches[0]
        order = self.transform_rng.permutation(row_count)
        return SampledRows(*(np.concatenate(arrays)[order] for arrays in zip(*batches, strict=True)))

    def generate_all_rows(self, definition: ConceptDefinition) -> SampledRows:
        """Return every row of a finite source that the concept `definition` can sample, loaded and transformed."""
        partition_index = definition.discrete_parameters.partition_index
        sampler = self.source.create_sampler(partition_index, self.sampling_rng, self.is_held_out)
        if not isinstance(sampler, DatasetRowSampler):
            raise ValueError("rows must be an integer, since a generator has infinitely many; got None")
        rows = sampler.select_all_rows(definition.quantile_range, definition.class_priors)
        return self._load_and_transform(definition, None, rows, [MixtureComponent(definition, 1.0)])

    def _load_and_transform(
        self,
        definition: ConceptDefinition,
        class_priors: np.ndarray | None,
        sampled_rows: SampledRows,
        mixture: Sequence[MixtureComponent],
    ) -> SampledRows:
        """Load the features of `sampled_rows`, and apply label noise, transforms, permutation and relabelling.

        The transform of every component of `mixture` is applied, scaled by its weight. The permutation and the label
        mapping are those of `definition`.
        """
        load_features = self.source.load_features
        if self.is_held_out:
            load_features = getattr(self.source, "load_held_out_features", load_features)
        X, y = load_features(sampled_rows.rows), sampled_rows.y
        # Regions refer to the untransformed features.
        region_rows = definition.select_region_rows(X)
        rows_by_component = [component.definition.select_region_rows(X) for component in mixture]
        if self.label_noise:
            y = self._add_label_noise(y, class_priors)
        reference = mixture[0].definition
        for (component_definition, weight, _), rows in zip(mixture, rows_by_component, strict=True):
            transform, columns = component_definition.transform, component_definition.transformed_columns
            if (
                np.array_equal(columns, reference.transformed_columns)
                and component_definition.discrete_parameters.region == reference.discrete_parameters.region
            ):
                # Interpolate angles along the shorter arc: from 270° to 0° is +90°, not -270°.
                full_turns = round((transform.rotate - reference.transform.rotate) / 360)
                transform = transform._replace(rotate=transform.rotate - 360 * full_turns)
            if transform != DomainTransform() and len(X[rows]):
                X[rows] = self._transform_features(X[rows], transform.scale_strength(weight), columns)
        if (permutation := definition.discrete_parameters.feature_permutation) is not None:
            X[region_rows] = X[region_rows].take(permutation, axis=1)
        if (label_mapping := definition.discrete_parameters.label_mapping) is not None:
            y[region_rows] = np.array([*label_mapping, UNLABELLED])[y[region_rows]]
        return SampledRows(X, y)

    def _transform_features(self, X: np.ndarray, transform: DomainTransform, column_indices: np.ndarray) -> np.ndarray:
        """Apply `transform` to whole images, or to the standardized columns `column_indices` of a table."""
        schema = self.source.schema
        if schema.is_image:
            return apply_transform(X.reshape(-1, *schema.shape), transform, self.transform_rng).reshape(X.shape)
        mean, std = (statistic[column_indices] for statistic in self.concept_set.feature_statistics)
        values = X[:, column_indices]
        is_finite = np.isfinite(values)
        transformed = apply_transform(np.where(is_finite, (values - mean) / std, 0), transform, self.transform_rng)
        X[:, column_indices] = np.where(is_finite, transformed * std + mean, values)
        return X

    def _add_label_noise(self, y: np.ndarray, class_priors: np.ndarray | None) -> np.ndarray:
        """Replace each label, with probability `label_noise`, by a random other class whose prior is not 0."""
        class_count = self.concept_set.source_class_count
        classes = np.arange(class_count) if class_priors is None else np.flatnonzero(class_priors != 0)
        is_noisy = (self.noise_rng.random(len(y)) < self.label_noise) & (y != UNLABELLED)
        if len(classes) > 1:
            offsets = self.noise_rng.integers(1, len(classes), is_noisy.sum())
            y[is_noisy] = classes[(np.searchsorted(classes, y[is_noisy]) + offsets) % len(classes)]
        return y
