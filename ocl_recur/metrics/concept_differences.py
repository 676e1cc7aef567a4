"""Pairwise comparison of concepts: differences in P(y), in P(x) and in P(y | x)."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from math import ceil
from typing import Any

import numpy as np

from ocl_recur.metrics.encoding import MISSING_CODE, EncodedColumn, divide_or_nan

QUANTILE_BIN_COUNT = 5  # bins of a numeric feature; more would leave too few rows in each
MAX_CATEGORIES = 12  # the most frequent values get a bin each, and all others share one
MAX_COMPARED_CONCEPTS = 8  # only the most frequent concepts are compared, which gives at most 28 pairs
MIN_CONCEPT_ROWS = 30  # with fewer rows, sampling noise dominates a concept's frequencies
MAX_LISTED_DIFFERENCES = 3  # per kind of difference and pair of concepts
NULL_SAMPLE_COUNT = 60  # features × permutations from which the noise floor is estimated
NOISE_FLOOR_MULTIPLIER = 1.25  # the noise floor is this multiple of the largest distance under permutation
MIN_EFFECT_SIZE = 0.02  # smaller differences are not listed, even if they are significant
LABEL_Z_THRESHOLD = 3.5  # z-score for a difference in class frequency; high because every class is tested


@dataclass
class ConceptDifference:
    """The largest differences between two concepts. Each list holds those above the noise floor, largest first."""

    concepts: tuple[Any, Any]
    labels: list[tuple[Any, float, float]]
    """Tuples of a class and its relative frequency in each of the two concepts."""
    inputs: list[tuple[str, float]]
    """Tuples of a feature and the total variation distance, from 0 to 1, between its two distributions."""
    rule: list[tuple[str, float]]
    """Tuples of a feature x and the distance between the two P(y | x), minus the distance between the two P(y)."""


def bin_by_quantiles(values: np.ndarray) -> EncodedColumn:
    """Discretize `values` into at most `QUANTILE_BIN_COUNT` equal-frequency bins. Non-finite values become missing."""
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return EncodedColumn(np.full(len(values), MISSING_CODE), [])
    sorted_values = np.sort(values[is_finite])
    edges = np.unique(sorted_values[np.arange(1, QUANTILE_BIN_COUNT) * (len(sorted_values) - 1) // QUANTILE_BIN_COUNT])
    bin_names = [f"up to {edge:.6g}" for edge in edges] + [f"above {edges[-1]:.6g}"]
    return EncodedColumn(np.where(is_finite, np.searchsorted(edges, values), MISSING_CODE), bin_names)


def compare_concepts(
    concepts: EncodedColumn, y: EncodedColumn, features: Mapping[str, EncodedColumn], row_indices: np.ndarray
) -> list[ConceptDifference]:
    """Return a `ConceptDifference` for each pair of the most frequent concepts.

    `concepts` and `y` cover the whole stream, and `features` only the rows at `row_indices`. Discretize numeric
    features with `bin_by_quantiles`. The noise floor for features comes from random permutations of the concept ids.
    """
    concepts = _select_most_frequent(concepts, MAX_COMPARED_CONCEPTS, MIN_CONCEPT_ROWS)
    concept_count, class_count = len(concepts.categories), len(y.categories)
    is_valid = concepts.valid_mask & y.valid_mask
    flat_indices = concepts.codes[is_valid].astype(np.int64) * class_count + y.codes[is_valid]
    class_counts = np.bincount(flat_indices, minlength=concept_count * class_count).reshape(concept_count, class_count)
    pairs = list(combinations(range(concept_count), 2))
    differences = [
        ConceptDifference(
            concepts=(concepts.categories[a], concepts.categories[b]),
            labels=_compare_class_frequencies(class_counts[[a, b]], y.categories),
            inputs=[],
            rule=[],
        )
        for a, b in pairs
    ]
    has_concept = concepts.valid_mask[row_indices]
    if not (features and pairs and has_concept.any()):
        return differences

    def encode_bins(column: EncodedColumn) -> np.ndarray:
        return _select_most_frequent(column, MAX_CATEGORIES).codes[has_concept] + 1  # bin 0 is rare or missing

    concept_codes = concepts.codes[row_indices][has_concept].astype(int)
    label_codes = encode_bins(y[row_indices])
    feature_bins = np.stack([encode_bins(column) for column in features.values()])
    feature_names = list(features)
    has_enough_rows = np.bincount(concept_codes, minlength=concept_count) >= MIN_CONCEPT_ROWS
    observed_counts = _build_contingency_table(concept_codes, concept_count, feature_bins, label_codes)
    rng = np.random.default_rng(0)
    null_tables = [
        _build_contingency_table(rng.permutation(concept_codes), concept_count, feature_bins, label_codes)
        for _ in range(ceil(NULL_SAMPLE_COUNT / len(feature_bins)))
    ]
    null_counts = np.concatenate(null_tables, axis=1)
    for difference, (a, b) in zip(differences, pairs, strict=True):
        if has_enough_rows[a] and has_enough_rows[b]:
            observed_distances = _compute_distribution_distances(observed_counts[a], observed_counts[b])
            null_distances = _compute_distribution_distances(null_counts[a], null_counts[b])
            noise_floors = null_distances.max(axis=1) * NOISE_FLOOR_MULTIPLIER
            difference.inputs, difference.rule = (
                [(feature_names[i], float(distances[i])) for i in _select_largest_effects(distances, noise_floor)]
                for distances, noise_floor in zip(observed_distances, noise_floors, strict=True)
            )
    return differences


def _select_most_frequent(column: EncodedColumn, max_categories: int, min_rows: int = 1) -> EncodedColumn:
    """Keep the `max_categories` most frequent categories that have at least `min_rows` rows. Others become missing."""
    counts = np.bincount(column.codes[column.valid_mask], minlength=len(column.categories))
    top_codes = np.sort(np.argsort(-counts, kind="stable")[:max_categories])
    return column.set_categories([column.categories[code] for code in top_codes if counts[code] >= min_rows])


def _select_largest_effects(effect_sizes: np.ndarray, noise_floor: float | np.ndarray) -> list[int]:
    """Return the indices of the largest effects above `noise_floor` and `MIN_EFFECT_SIZE`, largest first."""
    indices = np.flatnonzero(effect_sizes > np.maximum(noise_floor, MIN_EFFECT_SIZE))
    return indices[np.argsort(-effect_sizes[indices], kind="stable")[:MAX_LISTED_DIFFERENCES]].tolist()


def _compare_class_frequencies(class_counts: np.ndarray, classes: list[Any]) -> list[tuple[Any, float, float]]:
    """Return the classes that differ most between two concepts by a two-proportion z-test, with both frequencies.

    `class_counts` has shape (2, classes).
    """
    row_counts = class_counts.sum(axis=1, keepdims=True)
    frequencies = divide_or_nan(class_counts, row_counts)
    pooled = divide_or_nan(class_counts.sum(axis=0), row_counts.sum())
    noise_floor = LABEL_Z_THRESHOLD * np.sqrt(pooled * (1 - pooled) * divide_or_nan(1, row_counts).sum())
    return [
        (classes[i], float(frequencies[0, i]), float(frequencies[1, i]))
        for i in _select_largest_effects(np.abs(frequencies[0] - frequencies[1]), noise_floor)
    ]


def _build_contingency_table(
    concept_codes: np.ndarray, concept_count: int, feature_bins: np.ndarray, label_codes: np.ndarray
) -> np.ndarray:
    """Return row counts of shape (concepts, features, bins, labels). `feature_bins` has shape (features, rows)."""
    feature_count, bin_count, label_count = len(feature_bins), int(feature_bins.max()) + 1, int(label_codes.max()) + 1
    shape = (concept_count, feature_count, bin_count, label_count)
    concept_feature_indices = concept_codes * feature_count + np.arange(feature_count)[:, None]
    flat_indices = (concept_feature_indices * bin_count + feature_bins) * label_count + label_codes
    return np.bincount(flat_indices.ravel(), minlength=np.prod(shape)).reshape(shape)


def _compute_distribution_distances(counts_a: np.ndarray, counts_b: np.ndarray) -> np.ndarray:
    """Return total variation distances between two count tables of shape (features, bins, labels).

    The result has shape (2, features). Row 0 compares P(x). Row 1 compares P(y | x), minus the distance in P(y),
    weighted by the overlap of the two P(x). It ignores label 0, which stands for a rare or missing label.
    """

    def normalize_counts(counts: np.ndarray) -> np.ndarray:
        return counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1)

    def compute_total_variation(p: np.ndarray, q: np.ndarray) -> np.ndarray:
        return np.abs(normalize_counts(p) - normalize_counts(q)).sum(axis=-1) / 2

    input_distances = compute_total_variation(counts_a.sum(axis=2), counts_b.sum(axis=2))
    counts_a, counts_b = counts_a[..., 1:], counts_b[..., 1:]
    overlap = np.minimum(normalize_counts(counts_a.sum(axis=2)), normalize_counts(counts_b.sum(axis=2)))
    prior_distances = compute_total_variation(counts_a.sum(axis=1), counts_b.sum(axis=1))
    excess_distances = compute_total_variation(counts_a, counts_b) - prior_distances[:, None]
    return np.stack([input_distances, (overlap * excess_distances).sum(axis=1)])
