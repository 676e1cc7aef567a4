"""Row samplers with constraints on class priors and input range, for generators and for finite data sets."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

BatchGenerator = Callable[[int], tuple[np.ndarray, np.ndarray]]
"""Takes a row count, and returns the features and labels of a generator's next rows."""
QuantileRange = tuple[float, float]
"""A subset of the input space: the lower and upper quantile of the source's sort column (`source.along`)."""

FULL_QUANTILE_RANGE = (0.0, 1.0)
MIN_REJECTION_BATCH_ROWS = 64  # in rejection sampling; the overhead of a call equals about this many rows
SEARCH_GROWTH_FACTOR = 4  # by which the number of candidate rows grows while too few of them match


class RowsExhaustedError(ValueError):
    """A sampler has too few rows that satisfy the request."""


class SampledRows(NamedTuple):
    rows: np.ndarray
    """The argument of the source's `load_features`: features for a generator, and row indices for a data set."""
    y: np.ndarray


def compute_quantile_ranks(values: np.ndarray, sorted_reference: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the quantile, in [0, 1), of each of `values` in `sorted_reference`. Ties are broken at random."""
    low, high = np.searchsorted(sorted_reference, values, "left"), np.searchsorted(sorted_reference, values, "right")
    return (low + rng.random(len(values)) * (high - low + 1)) / (len(sorted_reference) + 1)


def _is_in_range(quantile_ranks: np.ndarray, quantile_range: QuantileRange) -> np.ndarray:
    return (quantile_range[0] <= quantile_ranks) & (quantile_ranks < quantile_range[1])


def _count_classes(y: np.ndarray, class_count: int) -> np.ndarray:
    return np.bincount(y[y >= 0], minlength=class_count)


def _sample_class_counts(
    row_count: int, class_priors: np.ndarray, source_class_counts: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return a multinomial sample of the number of rows per class.

    Classes whose prior is NaN divide the remaining probability in proportion to `source_class_counts`.
    """
    fixed_priors = np.nan_to_num(class_priors) * (source_class_counts > 0)
    free_counts = source_class_counts * np.isnan(class_priors)
    weights = fixed_priors + free_counts / max(free_counts.sum(), 1) * max(1 - fixed_priors.sum(), 0)
    if not weights.any():
        raise RowsExhaustedError("it has no rows of the classes that shares and absent allow")
    return rng.multinomial(row_count, weights / weights.sum())


class SyntheticRowSampler:
    """Samples rows from `generate_batch` by rejection sampling.

    `reference_sample` is a separate sample of the same generator, from which quantiles and class counts are estimated.
    Quantiles refer to the column `sort_column_index`, or to the labels if it is None.
    """

    def __init__(
        self,
        generate_batch: BatchGenerator,
        reference_sample: SampledRows,
        sort_column_index: int | None,
        rng: np.random.Generator,
    ) -> None:
        self.generate_batch, self.sort_column_index, self.rng = generate_batch, sort_column_index, rng
        reference_values = self._get_sort_values(reference_sample)
        self.sorted_reference, self.reference_labels = np.sort(reference_values), reference_sample.y
        self.reference_ranks = compute_quantile_ranks(reference_values, self.sorted_reference, rng)

    def _get_sort_values(self, sampled_rows: SampledRows) -> np.ndarray:
        return sampled_rows.y if self.sort_column_index is None else sampled_rows.rows[:, self.sort_column_index]

    def count_classes(self, quantile_range: QuantileRange, class_count: int) -> np.ndarray:
        """Return the number of rows of each class that the reference sample has in `quantile_range`."""
        return _count_classes(self.reference_labels[_is_in_range(self.reference_ranks, quantile_range)], class_count)

    def sample_rows(
        self, row_count: int, quantile_range: QuantileRange, class_priors: np.ndarray | None
    ) -> SampledRows:
        """Return `row_count` rows in `quantile_range`, with `class_priors` as in `_sample_class_counts`."""
        if quantile_range == FULL_QUANTILE_RANGE and class_priors is None:
            return SampledRows(*self.generate_batch(row_count))
        # Without priors, all rows count as one class with code 0.
        needed_counts = np.array([row_count])
        if class_priors is not None:
            source_class_counts = self.count_classes(quantile_range, len(class_priors))
            needed_counts = _sample_class_counts(row_count, class_priors, source_class_counts, self.rng)
        accepted_batches = []
        while needed_counts.any():
            batch = SampledRows(*self.generate_batch(max(row_count, MIN_REJECTION_BATCH_ROWS)))
            candidates = np.arange(len(batch.y))
            if quantile_range != FULL_QUANTILE_RANGE:
                ranks = compute_quantile_ranks(self._get_sort_values(batch), self.sorted_reference, self.rng)
                candidates = candidates[_is_in_range(ranks, quantile_range)]
            codes = np.zeros(len(candidates), int) if class_priors is None else batch.y[candidates]
            accepted = [candidates[codes == code][: needed_counts[code]] for code in np.flatnonzero(needed_counts)]
            needed_counts[needed_counts > 0] -= [len(indices) for indices in accepted]
            accepted_batches.append(SampledRows(*(array[np.concatenate(accepted)] for array in batch)))
        # The accepted rows are grouped by class. Shuffle them, or a model could learn from their order.
        order = slice(None) if class_priors is None else self.rng.permutation(row_count)
        return SampledRows(*(np.concatenate(arrays)[order] for arrays in zip(*accepted_batches, strict=True)))


class DatasetRowSampler:
    """Samples from `row_indices`, without replacement unless `reuses_rows`.

    An unconstrained request takes the next rows in order. `y` and `quantile_ranks` cover the whole data set.
    """

    def __init__(
        self,
        row_indices: np.ndarray,
        y: np.ndarray,
        quantile_ranks: np.ndarray | None,
        reuses_rows: bool,
        rng: np.random.Generator,
    ) -> None:
        self.row_indices, self.remaining_indices = row_indices, row_indices.copy()
        self.class_counts_by_range: dict[QuantileRange, np.ndarray] = {}
        self.y, self.quantile_ranks, self.reuses_rows, self.rng = y, quantile_ranks, reuses_rows, rng

    def sample_rows(
        self, row_count: int, quantile_range: QuantileRange, class_priors: np.ndarray | None
    ) -> SampledRows:
        """Return the indices and labels of `row_count` rows in `quantile_range`, or raise `RowsExhaustedError`."""
        if quantile_range == FULL_QUANTILE_RANGE and class_priors is None:
            indices = self._take_next_indices(row_count)
        else:
            indices = self._sample_matching_indices(row_count, quantile_range, class_priors)
        return SampledRows(indices, self.y[indices])

    def select_all_rows(self, quantile_range: QuantileRange, class_priors: np.ndarray | None) -> SampledRows:
        """Return every row in `quantile_range` whose class has a positive probability under `class_priors`."""
        indices = self.row_indices
        if quantile_range != FULL_QUANTILE_RANGE:
            indices = indices[self._compute_range_mask(indices, quantile_range)]
        if class_priors is not None:
            remaining_probability = round(1 - np.nansum(class_priors), 9)
            allowed_classes = np.flatnonzero(np.nan_to_num(class_priors, nan=remaining_probability) > 0)
            indices = indices[np.isin(self.y[indices], allowed_classes)]
        if not len(indices):
            raise RowsExhaustedError("it has no rows of the requested classes and quantile range")
        return SampledRows(indices, self.y[indices])

    def count_classes(self, quantile_range: QuantileRange, class_count: int) -> np.ndarray:
        """Return the number of rows of each class in `quantile_range`, including rows that were already sampled."""
        if quantile_range not in self.class_counts_by_range:
            indices = self.row_indices[self._compute_range_mask(self.row_indices, quantile_range)]
            self.class_counts_by_range[quantile_range] = _count_classes(self.y[indices], class_count)
        return self.class_counts_by_range[quantile_range]

    def _compute_range_mask(self, row_indices: np.ndarray, quantile_range: QuantileRange) -> np.ndarray:
        if self.quantile_ranks is None:
            raise ValueError("selecting rows by class or by quantile range requires source.shuffle = true")
        return _is_in_range(self.quantile_ranks[row_indices], quantile_range)

    def _take_next_indices(self, row_count: int) -> np.ndarray:
        """Pop the next `row_count` indices. With `reuses_rows`, start again from the first when none remain."""
        while len(self.remaining_indices) < row_count:
            if not self.reuses_rows or not len(self.row_indices):
                raise RowsExhaustedError(f"its {len(self.row_indices):,} rows are exhausted")
            self.remaining_indices = np.concatenate([self.remaining_indices, self.row_indices])
        indices, self.remaining_indices = self.remaining_indices[:row_count], self.remaining_indices[row_count:]
        return indices

    def _sample_matching_indices(
        self, row_count: int, quantile_range: QuantileRange, class_priors: np.ndarray | None
    ) -> np.ndarray:
        """Return `row_count` random indices that satisfy the constraints, by searching ever larger random subsets."""
        # Without priors, all rows count as one class with code 0.
        needed_counts = np.array([row_count])
        if class_priors is not None:
            source_class_counts = self.count_classes(quantile_range, len(class_priors))
            needed_counts = _sample_class_counts(row_count, class_priors, source_class_counts, self.rng)
        available, search_size = self.row_indices if self.reuses_rows else self.remaining_indices, row_count
        while True:
            # A random subset, not a prefix: otherwise the next request would start with all the rejected rows.
            search_size = min(search_size * SEARCH_GROWTH_FACTOR, len(available))
            positions = self.rng.choice(len(available), search_size, replace=False)
            positions = positions[self._compute_range_mask(available[positions], quantile_range)]
            codes = np.zeros(len(positions), int) if class_priors is None else self.y[available[positions]]
            class_matches = [(positions[codes == code], needed_counts[code]) for code in np.flatnonzero(needed_counts)]
            if search_size == len(available) or all(len(matches) >= count for matches, count in class_matches):
                break
        if any(len(matches) < (1 if self.reuses_rows else count) for matches, count in class_matches):
            raise RowsExhaustedError(
                f"of its {len(self.row_indices):,} rows, those of the requested class or quantile range are exhausted"
            )
        selected = np.concatenate([np.resize(matches, count) for matches, count in class_matches])
        indices = available[self.rng.permutation(selected)]
        if not self.reuses_rows:
            # Overwrite the selected entries with the unselected ones among the first `row_count`, and drop that
            # prefix. This takes O(row_count) time, where deleting them would copy the whole array.
            available[selected[selected >= row_count]] = available[np.setdiff1d(np.arange(row_count), selected)]
            self.remaining_indices = available[row_count:]
        return indices
