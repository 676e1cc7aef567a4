"""Scenario sources backed by a finite data set: a table, arrays, a torch `Dataset` or a directory of images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ocl_recur.streams.scenarios.dataset_transforms import load_input, remove_augmentation
from ocl_recur.streams.scenarios.samplers import DatasetRowSampler, SampledRows, compute_quantile_ranks
from ocl_recur.streams.scenarios.schema import SourceSchema, find_choice_index
from ocl_recur.streams.scenarios.spec import MAX_CONCEPTS, ConceptParameters, SourceSpec

DEFAULT_HELD_OUT_FRACTION = 0.1  # of each context's rows; 0 if the source is not shuffled
REFERENCE_SAMPLE_ROWS = 5000  # rows from which feature means and standard deviations are estimated
MAX_PIXEL_VALUE = 255  # of a uint8 image


@dataclass
class IndexedDataset:
    """A data set with random access to its rows."""

    load_features: Callable[[np.ndarray], np.ndarray]
    """Maps row indices to a newly allocated float matrix of shape (rows, features)."""
    shape: tuple[int, ...]
    """The shape of one row before flattening."""
    labels: Any
    row_contexts: Any = None
    """The context of each row: a group, such as a site or a speaker, from which a concept samples."""
    feature_names: list[str] | None = None
    categories: dict[int, pd.Index] | None = None
    """The categories of each non-numeric column, by column index."""
    test_row_count: int = 0
    """The number of rows at the end that are a separate test set. They are the held-out rows, and never streamed."""
    create_test_loader: Callable[[], Callable[[np.ndarray], np.ndarray]] | None = None
    """Returns the `load_features` of held-out rows, if it differs by having no random augmentation."""


def append_test_set(dataset: IndexedDataset, test_set: IndexedDataset) -> IndexedDataset:
    """Return `dataset` followed by the numeric rows of `test_set`, which become its held-out rows."""
    if test_set.shape != dataset.shape or test_set.feature_names != dataset.feature_names:
        raise ValueError(
            f"source.test must have the features of the source, of shape {dataset.shape}; got shape {test_set.shape}"
        )
    if (dataset.row_contexts is None) != (test_set.row_contexts is None):
        raise ValueError("either both the source and source.test must have contexts (domains), or neither")
    stream_row_count = len(dataset.labels)
    load_test_features = test_set.create_test_loader() if test_set.create_test_loader else test_set.load_features

    def load_features(indices: np.ndarray) -> np.ndarray:
        # One call never mixes stream rows and held-out rows.
        is_test = len(indices) and indices[0] >= stream_row_count
        return load_test_features(indices - stream_row_count) if is_test else dataset.load_features(indices)

    contexts = None if dataset.row_contexts is None else [*dataset.row_contexts, *test_set.row_contexts]
    labels = [*dataset.labels, *test_set.labels]
    return IndexedDataset(
        load_features, dataset.shape, labels, contexts, dataset.feature_names, test_row_count=len(test_set.labels)
    )


def _factorize_values(values: Any) -> tuple[np.ndarray, list[Any]]:
    """Return integer codes for `values`, with -1 for a missing value, and the sorted distinct values."""
    codes, unique = pd.factorize(pd.Series(values).convert_dtypes(), sort=True)
    return codes, unique.tolist()


def _flatten_to_floats(X: np.ndarray) -> np.ndarray:
    """Return `X` as a float matrix of shape (rows, features), with uint8 images scaled to [0, 1]."""
    flat = X.reshape(len(X), -1)
    if X.ndim <= 2:
        return flat.astype(float)
    return flat.astype(np.float32) / (MAX_PIXEL_VALUE if X.dtype == np.uint8 else 1)


def from_frame(frame: pd.DataFrame, spec: SourceSpec, test_frame: pd.DataFrame | None = None) -> IndexedDataset:
    """Split `frame` into label, context and features as `spec` names them, and encode non-numeric features."""
    if test_frame is not None:
        if not isinstance(test_frame, pd.DataFrame) or not len(test_frame):
            raise ValueError("source.test must be a table with at least one row, like the source")
        if missing_names := [name for name in frame if name not in test_frame and name not in spec.drop]:
            raise ValueError(f"source.test has no column {missing_names[0]!r}")
        combined_frame = pd.concat([frame, test_frame.filter(frame.columns)], ignore_index=True)
        return replace(from_frame(combined_frame, spec), test_row_count=len(test_frame))
    if spec.label is None:
        raise ValueError("source.label is required for a table, and must name the label column")
    frame = frame.rename(columns=str)
    if not frame.columns.is_unique:
        raise ValueError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]!r}")
    requested_names = [spec.label, *([] if spec.context is None else [spec.context]), *spec.drop]
    if not all(isinstance(name, str | int) for name in requested_names):
        raise ValueError("for a table, source.label and source.context must be column names")
    non_features = [frame.columns[find_choice_index(name, list(frame.columns), "column")] for name in requested_names]
    if len(set(non_features)) < len(non_features):
        raise ValueError("source.label, source.context and source.drop must name different columns")
    features = frame.drop(columns=non_features)
    X, categories = np.empty(features.shape), {}
    for index, (_, column) in enumerate(features.items()):
        if column.dtype.kind in "iuf":
            X[:, index] = column.to_numpy(float, na_value=np.nan)
        else:
            codes, categories[index] = pd.factorize(column)
            X[:, index] = np.where(codes < 0, np.nan, codes)
    labels, row_contexts = frame[non_features[0]], None if spec.context is None else frame[non_features[1]]
    return IndexedDataset(X.__getitem__, X.shape[1:], labels, row_contexts, list(features.columns), categories)


def from_arrays(X: Any, y: Any, context: Any = None) -> IndexedDataset:
    """Wrap the numeric array `X` and the labels `y`. `context` has one value per row."""
    feature_names = [str(name) for name in X.columns] if isinstance(X, pd.DataFrame) else None
    X = np.asarray(X)
    if X.ndim < 2 or X.dtype.kind not in "biuf" or np.shape(y) != X.shape[:1]:
        raise ValueError(
            "source.data = (X, y) must have one numeric row in X for each label in y;"
            f" got X of shape {X.shape} and dtype {X.dtype}, and y of shape {np.shape(y)}"
        )
    return IndexedDataset(
        lambda indices: _flatten_to_floats(X[indices]), X.shape[1:], np.asarray(y), context, feature_names
    )


def from_dataset(dataset: Any, context: Any) -> IndexedDataset:
    """Wrap a map-style data set whose items start with an input and a label. Only the labels are held in memory."""

    def load_features(source: Any, indices: np.ndarray) -> np.ndarray:
        return _flatten_to_floats(np.stack([load_input(source, index) for index in indices.tolist()]))

    if not len(dataset) or not isinstance(dataset[0], tuple | list) or len(dataset[0]) < 2:
        raise ValueError("source.data must be a non-empty Dataset of (input, label) pairs")
    # A `targets` attribute would be faster, but ignores any `target_transform`.
    labels = [np.asarray(dataset[index][1]).item() for index in range(len(dataset))]
    return IndexedDataset(
        partial(load_features, dataset),
        load_input(dataset, 0).shape,
        labels,
        context,
        create_test_loader=lambda: partial(load_features, remove_augmentation(dataset)),
    )


def from_image_directory(root: Path, spec: SourceSpec) -> IndexedDataset:
    """Index the images at `root/DOMAIN/CLASS/NAME` or `root/CLASS/NAME`. Pixels are read on demand."""
    from ocl_recur.streams.images import check_images, find_labelled_images, read_image

    paths, has_domains = find_labelled_images(root)
    check_images(paths, ranges := spec.pixel_ranges)
    size = (spec.size, spec.size) if isinstance(spec.size, int) else spec.size
    shape = read_image(paths[0], size, spec.grey, ranges).shape
    return IndexedDataset(
        lambda indices: np.stack([read_image(paths[i], shape[1:], spec.grey, ranges).ravel() for i in indices]),
        shape,
        [path.parts[-2] for path in paths],
        [path.parts[-3] for path in paths] if has_domains else None,
    )


def from_data(spec: SourceSpec) -> IndexedDataset:
    """Wrap `spec.data`, which is a data frame, a pair `(X, y)` or a map-style data set."""
    if isinstance(spec.data, pd.DataFrame):
        return from_frame(spec.data, spec, spec.test)
    if spec.label is not None or spec.drop or isinstance(spec.context, str):
        raise ValueError(
            "only a table has named columns: omit source.label and source.drop, and pass one source.context per row"
        )
    dataset = _from_arrays_or_dataset(spec.data, spec.context, "data")
    if spec.test is None:
        return dataset
    return append_test_set(dataset, _from_arrays_or_dataset(spec.test, spec.test_context, "test"))


def _from_arrays_or_dataset(data: Any, context: Any, key: str) -> IndexedDataset:
    if isinstance(data, tuple) and len(data) == 2:
        return from_arrays(data[0], data[1], context)
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, pd.DataFrame):
        return from_dataset(data, context)
    allowed_types = "a DataFrame, " * (key == "data") + "(X, y) or a Dataset with a length"
    raise ValueError(f"source.{key} must be {allowed_types}; got {type(data).__name__}")


class DatasetSource:
    """A data source with one partition per context. Each partition is split once into stream and held-out rows."""

    def __init__(self, dataset: IndexedDataset, spec: SourceSpec, rng: np.random.Generator) -> None:
        if not len(dataset.labels) or 0 in dataset.shape:
            raise ValueError("the source must have at least one row and one feature")
        self.load_features, self.reuses_rows, self.is_finite = dataset.load_features, spec.reuse, not spec.reuse
        self.create_test_loader, self.has_test_set = dataset.create_test_loader, dataset.test_row_count > 0
        if spec.regression:
            self.y, classes = pd.to_numeric(pd.Series(dataset.labels)).to_numpy(float, na_value=np.nan), None
        else:
            self.y, classes = _factorize_values(dataset.labels)
            if any(isinstance(label, float) and not label.is_integer() for label in classes):
                raise ValueError("the labels are not integers: set source.regression = true")
        self.schema = SourceSchema(dataset.shape, classes, dataset.feature_names or [], dataset.categories or {})

        context_codes, self.contexts = np.zeros(len(self.y), int), None
        if dataset.row_contexts is not None:
            context_codes, self.contexts = _factorize_values(np.asarray(dataset.row_contexts))
            if len(context_codes) != len(self.y) or (context_codes < 0).any():
                missing_count = len(self.y) - (context_codes >= 0).sum()
                raise ValueError(f"{missing_count:,} of {len(self.y):,} rows have no context")
            if len(self.contexts) > MAX_CONCEPTS:
                raise ValueError(f"source.context has {len(self.contexts):,} values, and the limit is {MAX_CONCEPTS:,}")

        if spec.tasks is not None:
            context_codes, self.contexts = self._split_classes_into_tasks(spec.tasks, rng)

        sort_column_index = self.schema.find_sort_column(spec.along)
        sort_values = (
            self.y if sort_column_index is None else self._load_column(sort_column_index, dataset.test_row_count)
        )
        held_out_fraction = DEFAULT_HELD_OUT_FRACTION * spec.shuffle if spec.held_out is None else spec.held_out
        self.quantile_ranks = np.empty(len(self.y)) if spec.shuffle else None
        self.split_indices = []
        """For each partition, the indices of its stream rows and the indices of its held-out rows."""
        for code in range(context_codes.max() + 1):
            indices = np.flatnonzero(context_codes == code)
            if self.quantile_ranks is not None:
                indices = rng.permutation(indices)
                values = sort_values[indices]
                self.quantile_ranks[indices] = compute_quantile_ranks(values, np.sort(values), rng)
            if self.has_test_set:
                is_test = indices >= len(self.y) - dataset.test_row_count
                self.split_indices.append([indices[~is_test], rng.permutation(indices[is_test])])
            else:
                self.split_indices.append(np.split(indices, [len(indices) - int(len(indices) * held_out_fraction)]))

    def _split_classes_into_tasks(self, task_count: int, rng: np.random.Generator) -> tuple[np.ndarray, list[str]]:
        """Return each row's task and the tasks' names, for a random partition of the classes into equal groups."""
        class_count = len(self.schema.classes or ())
        if self.contexts is not None or (self.y < 0).any() or not class_count:
            raise ValueError("source.tasks needs a class for every row, and a source without contexts")
        if task_count > class_count:
            raise ValueError(f"source.tasks must be at most the number of classes, {class_count}; got {task_count}")
        task_by_class = rng.permutation(class_count) * task_count // class_count
        return task_by_class[self.y], [f"task {number}" for number in range(1, task_count + 1)]

    @cached_property
    def load_held_out_features(self) -> Callable[[np.ndarray], np.ndarray]:
        return self.create_test_loader() if self.create_test_loader else self.load_features

    def _load_column(self, column_index: int, test_row_count: int) -> np.ndarray:
        """Return one feature of all rows, loading them in batches to bound memory use."""
        bounds = {*range(0, len(self.y), REFERENCE_SAMPLE_ROWS), len(self.y) - test_row_count, len(self.y)}
        batches = (np.arange(start, end) for start, end in pairwise(sorted(bounds)))
        return np.concatenate([self.load_features(indices)[:, column_index].copy() for indices in batches])

    def find_partition_index(self, parameters: ConceptParameters) -> int:
        """Return the index of the context that `parameters` names, or 0 if the source has no contexts."""
        if parameters.variant is not None:
            raise ValueError("variant can be set only if the source is a generator")
        if self.contexts is None:
            if parameters.context is not None:
                raise ValueError("context can be set only if source.context is set")
            return 0
        if parameters.context is None:
            raise ValueError("context is required, since the source has contexts")
        return find_choice_index(parameters.context, self.contexts, "context")

    def get_reference_sample(self, partition_index: int) -> SampledRows:
        """Return the partition's first `REFERENCE_SAMPLE_ROWS` stream rows, with their features loaded."""
        indices = self.split_indices[partition_index][0][:REFERENCE_SAMPLE_ROWS]
        return SampledRows(self.load_features(indices), self.y[indices])

    def count_rows(self, partition_index: int, is_held_out: bool) -> int:
        return len(self.split_indices[partition_index][is_held_out])

    def create_sampler(self, partition_index: int, rng: np.random.Generator, is_held_out: bool) -> DatasetRowSampler:
        return DatasetRowSampler(
            self.split_indices[partition_index][is_held_out],
            self.y,
            self.quantile_ranks,
            self.reuses_rows and not is_held_out,
            rng,
        )
