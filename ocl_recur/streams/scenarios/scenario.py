"""`Scenario`: a seeded stream that is generated lazily from concepts and a schedule."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ocl_recur.core.validation import check_integer
from ocl_recur.streams.chunks import Chunk
from ocl_recur.streams.scenarios import dataset_source
from ocl_recur.streams.scenarios.concepts import ConceptSampler, ConceptSet, DataSource, MixtureComponent
from ocl_recur.streams.scenarios.datasets import load_named_dataset
from ocl_recur.streams.scenarios.samplers import RowsExhaustedError
from ocl_recur.streams.scenarios.schedule import (
    NO_TRANSIENT,
    ConceptSchedule,
    RowGroup,
    Visit,
    sample_visit_lengths,
    sample_visit_order,
)
from ocl_recur.streams.scenarios.schema import find_choice_index
from ocl_recur.streams.scenarios.spec import ConceptSpec, ScenarioSpec, SourceSpec, validate_config

MAX_CHUNK_ROWS = 4096
MAX_CHUNK_CELLS = 2**21  # limits a chunk of large images to a few megabytes
HELD_OUT_ROWS = 1000  # estimates an accuracy to within about 3 percentage points
ROW_COUNT_SHRINK_FACTOR = 0.9  # a request is shrunk by this factor until a finite source can satisfy it

# Each component has its own random stream, so that changing one part of a scenario does not affect the others.
SOURCE_SEED_KEY, CONCEPTS_SEED_KEY, VISITS_SEED_KEY, SCHEDULE_SEED_KEY, STREAM_SEED_KEY, HELD_OUT_SEED_KEY = range(6)


class Scenario:
    """A stream that is generated from concepts and a schedule, with the true concept of every row.

    Parameters
    ----------
    seed
        The random seed of the schedule and the rows.
    folder
        The directory against which relative paths are resolved.
    **keys
        The keys of a scenario's TOML file: `source`, `concepts`, `schedule`, `shares`, `label_noise`, `name` and
        `description`.

    Examples
    --------
    >>> scenario = Scenario(
    ...     source={"generator": "sine"},
    ...     concepts=[{"name": "day"}, {"name": "night", "relabel": {0: 1, 1: 0}}],
    ...     schedule={"recurrence": "periodic", "visits": 2, "rows": 100},
    ... )
    >>> scenario.visits[2]
    Visit(concept=0, start=200, rows=100)
    >>> X, y, concept = scenario.arrays()
    >>> X.shape, scenario.concepts[concept[-1]]
    ((400, 2), 'night')
    """

    def __init__(self, *, seed: int = 0, folder: str | Path = ".", **keys: Any) -> None:
        self.seed = check_integer("seed", seed, 0, None)
        self.spec = spec = validate_config(ScenarioSpec, keys)
        self.name, self.description = spec.name, spec.description
        self._source = _open_source(spec.source, Path(folder), self._create_rng(SOURCE_SEED_KEY))
        self._schema = self._source.schema
        self.regression = self._schema.classes is None
        if self.regression and spec.label_noise:
            raise ValueError("label_noise cannot be set, since a regression has no classes")
        specs = self._resolve_concept_specs()
        self._concept_set = ConceptSet(specs, self._source, spec.shares, self._create_rng(CONCEPTS_SEED_KEY))
        self._absent_classes = [
            self._concept_set.encode_source_label(absence.label) for absence in spec.schedule.absent
        ]
        # A data set in its original order can contain unknown drift, so it is not labelled as a single concept.
        self._has_known_concepts = spec.source.shuffle or len(specs) > 1
        self._build_schedule(specs)

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any], base_folder: str | Path = ".", seed: int = 0) -> "Scenario":
        """Create a scenario from the parsed contents of a TOML file.

        Parameters
        ----------
        mapping
            The keys and values of the file.
        base_folder
            The directory against which relative paths are resolved.
        seed
            The random seed of the schedule and the rows.
        """
        if reserved_keys := {"seed", "folder"} & set(mapping):
            raise ValueError(f"unknown key {min(reserved_keys)!r}: it belongs to a run, not to a scenario")
        return cls(seed=seed, folder=base_folder, **mapping)

    def __repr__(self) -> str:
        return f"<Scenario {self.name}: {self.rows:,} rows, {len(self.concepts)} concepts, seed {self.seed}>"

    @property
    def rows(self) -> int:
        """The total number of rows."""
        return self._schedule.row_count

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a row before flattening, such as (channels, height, width). The stream yields flat rows."""
        return self._schema.shape

    @property
    def classes(self) -> list[Any] | None:
        """Every label that can occur; None for regression."""
        return self._schema.classes

    @property
    def concepts(self) -> list[str]:
        """The concept names, indexed by concept id. Empty for a data set with unknown concepts."""
        return self._concept_set.names if self._has_known_concepts else []

    @property
    def visits(self) -> list[Visit]:
        """The visits in stream order. A gradual or incremental transition is centred on the start of a visit."""
        return self._schedule.visits if self._has_known_concepts else []

    @property
    def has_test_set(self) -> bool:
        """Whether the held-out rows are a separate test set, instead of a split of the source."""
        return isinstance(self._source, dataset_source.DatasetSource) and self._source.has_test_set

    def chunks(self) -> Iterator[Chunk]:
        """Yield the rows in chunks, from the first row. Every call yields the same rows."""
        sampler = ConceptSampler(self._concept_set, [self.seed, STREAM_SEED_KEY], label_noise=self.spec.label_noise)
        for concepts, visit_concepts, row_groups in self._iter_chunk_assignments():
            batches = [sampler.generate_rows(*self._create_sampling_arguments(group)) for group in row_groups]
            order = np.argsort(np.concatenate([group.row_indices for group in row_groups]), kind="stable")
            X, y = (np.concatenate(arrays)[order] for arrays in zip(*batches, strict=True))
            ground_truth = (concepts, visit_concepts) if self._has_known_concepts else (None, None)
            yield Chunk(self._schema.decode_features(X), self._schema.decode_labels(y), *ground_truth)

    def __iter__(self) -> Iterator[tuple[dict[str, Any], Any]]:
        """Yield the rows as `(x, y)` pairs, so that a scenario can be used as a River data set."""
        for chunk in self.chunks():
            yield from zip(chunk.X.to_dict("records"), chunk.y.tolist(), strict=True)

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return the whole stream as arrays: features, labels, and true concepts (None if they are unknown)."""
        X, y, concept = zip(*((chunk.X.to_numpy(), chunk.y, chunk.concept) for chunk in self.chunks()), strict=True)
        return np.concatenate(X), np.concatenate(y), np.concatenate(concept) if self._has_known_concepts else None

    def held_out(self, concept: int | str, rows: int | None = HELD_OUT_ROWS) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the features and labels of a test set for `concept`, which is disjoint from the stream.

        The rows follow the concept's distribution at its first visit, with no absent classes and no label noise.

        Parameters
        ----------
        concept
            The id or the name of the concept.
        rows
            The number of rows. A finite source can return fewer, and for None returns all that belong to the concept.
        """
        if not (self._has_known_concepts or self.has_test_set):
            raise ValueError(f"{self.name} has no known concepts, and so no held-out rows")
        names = self._concept_set.names
        choices = names if isinstance(concept, str) else range(len(names))
        index = find_choice_index(concept, choices, "concept")
        definition = self._concept_set.trajectories[index].initial_definition
        available_count = self._source.count_rows(definition.discrete_parameters.partition_index, is_held_out=True)
        row_count = 1 if rows is None else check_integer("rows", rows, 1, None)
        row_count = row_count if available_count is None else min(row_count, available_count)
        while row_count:
            sampler = ConceptSampler(self._concept_set, [self.seed, HELD_OUT_SEED_KEY, index], is_held_out=True)
            try:
                mixture = [MixtureComponent(definition, 1.0)]
                X, y = (
                    sampler.generate_all_rows(definition) if rows is None else sampler.generate_rows(row_count, mixture)
                )
                return self._schema.decode_features(X), self._schema.decode_labels(y)
            except RowsExhaustedError:
                row_count = int(row_count * ROW_COUNT_SHRINK_FACTOR)
        remedy = "add some to source.test" if self.has_test_set else "increase source.held_out"
        raise ValueError(f"concept {definition.name!r} has no held-out rows: {remedy}")

    def _create_rng(self, seed_key: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, seed_key])

    def _resolve_concept_specs(self) -> list[ConceptSpec]:
        """Expand the key `concepts` to a list. A number selects variants, and None gives one concept per context."""
        requested, contexts = self.spec.concepts, self._source.contexts
        if isinstance(requested, list):
            return requested
        if requested is None:
            return [ConceptSpec(context=context) for context in contexts] if contexts else [ConceptSpec()]
        if self.spec.source.generator is None:
            raise ValueError(f"concepts must be a list unless the source is a generator; got {requested}")
        return [ConceptSpec(variant=variant) for variant in range(requested)]

    def _build_schedule(self, specs: list[ConceptSpec]) -> None:
        """Sample the order and lengths of the visits, and check that a finite source has enough rows for them.

        Lengths that the user specified raise `ValueError` if it has not. Automatic lengths are shrunk until it has.
        """
        schedule, rng = self.spec.schedule, self._create_rng(VISITS_SEED_KEY)
        transient_concepts = [index for index, spec in enumerate(specs) if spec.blip]
        regular_concepts = [index for index, spec in enumerate(specs) if not spec.blip]
        visit_concepts = sample_visit_order(schedule, self._concept_set.names, regular_concepts, rng)
        self._visit_counts: Counter[int] = Counter()
        self._recurrence_indices = []  # for each visit, the number of earlier visits of its concept
        for concept in visit_concepts:
            self._recurrence_indices.append(self._visit_counts[concept])
            self._visit_counts[concept] += 1
        has_automatic_lengths = self.spec.source.generator is None and schedule.rows is None and schedule.order is None
        if has_automatic_lengths:
            lengths = self._allocate_visit_lengths(visit_concepts)
        else:
            lengths = sample_visit_lengths(schedule, visit_concepts, rng)
        schedule_seed = [self.seed, SCHEDULE_SEED_KEY]
        while lengths.all():
            self._schedule = ConceptSchedule(schedule, visit_concepts, lengths, transient_concepts, schedule_seed)
            try:
                return self._check_row_availability() if self._source.is_finite else None
            except RowsExhaustedError as error:
                if not has_automatic_lengths:
                    raise ValueError(f"{error}: request fewer rows, or set source.reuse = true") from None
                lengths = (lengths * ROW_COUNT_SHRINK_FACTOR).astype(int)
        raise ValueError("the source has too few rows for at least one per visit: decrease schedule.visits")

    def _allocate_visit_lengths(self, visit_concepts: list[int]) -> np.ndarray:
        """Divide each partition's rows evenly among its visits. With `source.reuse`, each visit gets all of them."""
        definitions = [trajectory.initial_definition for trajectory in self._concept_set.trajectories]
        concept_partitions = np.array([definition.discrete_parameters.partition_index for definition in definitions])
        visit_partitions = concept_partitions[visit_concepts]
        lengths = np.empty(len(visit_concepts), int)
        for partition_index in np.unique(visit_partitions):
            visit_indices = np.flatnonzero(visit_partitions == partition_index)
            row_count = self._source.count_rows(partition_index, is_held_out=False) or 0
            length, remainder = divmod(row_count, len(visit_indices) if self._source.is_finite else 1)
            lengths[visit_indices] = length
            if self.spec.schedule.recurrence == "random":  # in a periodic schedule, extra rows would shift the period
                lengths[visit_indices[:remainder]] += 1
        return lengths

    def _check_row_availability(self) -> None:
        """Sample the whole stream without loading features, to raise any `RowsExhaustedError` before a run starts."""
        sampler = ConceptSampler(self._concept_set, [self.seed, STREAM_SEED_KEY])
        for _, _, row_groups in self._iter_chunk_assignments():
            for row_group in row_groups:
                list(sampler.sample_components(*self._create_sampling_arguments(row_group)))

    def _iter_chunk_assignments(self) -> Iterator[tuple[np.ndarray, np.ndarray, list[RowGroup]]]:
        """Yield the result of `ConceptSchedule.assign_rows` for each chunk of the stream."""
        chunk_size = min(MAX_CHUNK_ROWS, MAX_CHUNK_CELLS // len(self._schema.feature_names) + 1)
        for start in range(0, self.rows, chunk_size):
            yield self._schedule.assign_rows(start, min(start + chunk_size, self.rows))

    def _create_sampling_arguments(self, row_group: RowGroup) -> tuple[int, list[MixtureComponent], list[int]]:
        """Return the row count, the mixture (newest definition first) and the absent class codes of `row_group`."""
        trajectories = self._concept_set.trajectories
        if row_group.transient_concept != NO_TRANSIENT:
            mixture = [MixtureComponent(trajectories[row_group.transient_concept].initial_definition, 1.0)]
        else:
            mixture = []
            for visit_index, weight in (
                (row_group.visit_index + 1, row_group.transition_progress),
                (row_group.visit_index, 1 - row_group.transition_progress),
            ):
                if weight:
                    concept = self._schedule.visit_concepts[visit_index]
                    recurrence_index, visit_count = self._recurrence_indices[visit_index], self._visit_counts[concept]
                    mixture += trajectories[concept].compute_components(recurrence_index, visit_count, weight)
        return (
            len(row_group.row_indices),
            [component for component in mixture if component.weight],
            [self._absent_classes[index] for index in row_group.absence_indices],
        )


def _open_source(spec: SourceSpec, base_directory: Path, rng: np.random.Generator) -> DataSource:
    # The imports are local because River and DuckDB are slow to import.
    if spec.generator is not None:
        from ocl_recur.streams.scenarios.generators import SyntheticSource

        return SyntheticSource(spec, rng)
    if spec.dataset is not None:
        dataset = load_named_dataset(spec)
    elif spec.file is not None:
        from ocl_recur.streams.files import read_frame

        frame, test_frame = (
            None if path is None else read_frame(base_directory / Path(path).expanduser(), **spec.file_options)
            for path in (spec.file, spec.test)
        )
        dataset = dataset_source.from_frame(frame, spec, test_frame)
    elif spec.images is not None:
        dataset = dataset_source.from_image_directory(base_directory / spec.images.expanduser(), spec)
        if spec.test is not None:
            test_spec = spec.model_copy(update={"size": dataset.shape[1:]})
            test_set = dataset_source.from_image_directory(base_directory / Path(spec.test).expanduser(), test_spec)
            dataset = dataset_source.append_test_set(dataset, test_set)
    else:
        dataset = dataset_source.from_data(spec)
    return dataset_source.DatasetSource(dataset, spec, rng)
