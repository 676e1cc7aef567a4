"""A nearest-neighbour test of whether one network should learn two concepts together, based on their replay buffers."""

from typing import NamedTuple

import numpy as np

from ocl_recur.concepts.buffers import ReplayBuffer
from ocl_recur.core.threads import limit_blas_threads
from ocl_recur.preprocessing.sketch import hash_features

MAX_SAMPLE_ROWS = 400  # rows sampled from each buffer
MAX_FEATURES = 256  # wider rows are hashed to this width, which approximately preserves distances and is fast
MIN_COMMON_CLASS_ROWS = 12  # with fewer rows of common classes in each sample, the labels cannot conflict
Z_THRESHOLD = 2.0  # standard errors at which an accuracy difference is significant
# Fraction of correct predictions that must be lost for a conflict; overlapping domains lose up to a tenth.
MIN_ACCURACY_LOSS_FRACTION = 0.12
# Concepts are related if one's rows give this fraction of the other's accuracy above chance.
MIN_TRANSFER_FRACTION = 0.3
# Routing is unreliable if more rows than this have their nearest neighbour in the other concept.
MIN_OVERLAP_FRACTION = 0.15
OVERLAP_MARGIN_ROWS = 8  # added to that limit, because nearest neighbours are distant in a small sample
ABSENT_CLASS_FREQUENCY_RATIO = 0.1  # a class is absent if its count is below this fraction of the expected count
MIN_EXPECTED_CLASS_ROWS = 3.0  # a class with a lower expected count is never considered absent
MIN_ABSENT_ROW_FRACTION = 0.1  # two class sets differ if this fraction of one's rows has classes absent from the other


class BufferSample(NamedTuple):
    """Distinct rows of a replay buffer, in random order."""

    X: np.ndarray
    y: np.ndarray


def sample_buffer(replay_buffer: ReplayBuffer, rng: np.random.Generator) -> BufferSample:
    rows = replay_buffer.get_rows().take(rng.permutation(len(replay_buffer))[:MAX_SAMPLE_ROWS])
    return BufferSample(np.nan_to_num(hash_features(rows.X, MAX_FEATURES)), rows.y)


def are_concepts_compatible(first: BufferSample, second: BufferSample, has_same_inputs: bool) -> bool:
    """Return whether one network should learn both concepts: true unless their labels conflict or they are unrelated.

    - Concepts with the same input distribution (`has_same_inputs`) and the same classes must differ in their labels.
    - Concepts with no class in common are compatible: only joint training can separate their classes.
    - Others conflict if the nearest-neighbour accuracy of both drops when the other's rows are added. A drop in only
      one may be incidental: low-contrast images, for example, are near to all others.
    - They are unrelated if their inputs are separable, and neither's rows predict the other's labels. Routing is then
      accurate, whereas one network would have to divide its capacity.
    """
    class_count = max(first.y.max(), second.y.max()) + 1
    class_counts = np.array([np.bincount(sample.y, minlength=class_count) for sample in (first, second)])
    has_same_classes = not (_has_missing_classes(*class_counts) or _has_missing_classes(*class_counts[::-1]))
    if has_same_inputs and has_same_classes:
        return False
    common_counts = class_counts.min(axis=0)
    if (size := int(common_counts.sum())) < MIN_COMMON_CLASS_ROWS:
        return not has_same_classes

    subsamples = (_subsample_by_class(sample, common_counts) for sample in (first, second))
    X, y = map(np.concatenate, zip(*subsamples, strict=True))
    distances = _compute_pairwise_distances(X).reshape(2, size, 2, size)
    # The next three arrays are the row's concept × row × the neighbour's concept.
    nearest_indices, nearest_distances = distances.argmin(axis=3), distances.min(axis=3)
    is_correct = y[nearest_indices + np.array([0, size])] == y.reshape(2, size, 1)
    is_correct_within, is_correct_across = is_correct[[0, 1], :, [0, 1]], is_correct[[0, 1], :, [1, 0]]
    is_other_nearer = nearest_distances[[0, 1], :, [1, 0]] <= nearest_distances[[0, 1], :, [0, 1]]

    # McNemar's test, for each concept, on the predictions that the other concept's rows change.
    lost_counts = (is_other_nearer & is_correct_within & ~is_correct_across).sum(axis=1)
    gained_counts = (is_other_nearer & ~is_correct_within & is_correct_across).sum(axis=1)
    conflict_thresholds = np.maximum(
        Z_THRESHOLD * np.sqrt(lost_counts + gained_counts), MIN_ACCURACY_LOSS_FRACTION * is_correct_within.sum(axis=1)
    )
    if (lost_counts - gained_counts > conflict_thresholds).all():
        return False

    chance_accuracy = np.square(common_counts / size).sum()
    standard_error = np.sqrt(chance_accuracy * (1 - chance_accuracy) / is_correct_across.size)
    min_transfer = MIN_TRANSFER_FRACTION * (is_correct_within.mean() - chance_accuracy) + Z_THRESHOLD * standard_error
    is_related = is_correct_across.mean() - chance_accuracy > min_transfer
    has_overlap = is_other_nearer.mean() > MIN_OVERLAP_FRACTION + OVERLAP_MARGIN_ROWS / size
    return bool(is_related or has_overlap or not has_same_classes)


def compute_nearest_neighbour_error(sample: BufferSample) -> float:
    """Return the leave-one-out error rate of the 1-nearest-neighbour classifier on `sample`."""
    return float(np.mean(sample.y[_compute_pairwise_distances(sample.X).argmin(axis=1)] != sample.y))


def _has_missing_classes(class_counts: np.ndarray, reference_counts: np.ndarray) -> bool:
    """Return whether classes that make up a substantial part of `reference_counts` are absent from `class_counts`."""
    expected_counts = reference_counts / reference_counts.sum() * class_counts.sum()
    is_rare = class_counts < ABSENT_CLASS_FREQUENCY_RATIO * expected_counts
    is_absent = is_rare & (expected_counts >= MIN_EXPECTED_CLASS_ROWS)
    return bool(reference_counts[is_absent].sum() > MIN_ABSENT_ROW_FRACTION * reference_counts.sum())


def _subsample_by_class(sample: BufferSample, class_counts: np.ndarray) -> BufferSample:
    """Return `class_counts[c]` rows of each class c, so that different class priors do not look like a conflict."""
    indices = np.concatenate([np.flatnonzero(sample.y == c)[: class_counts[c]] for c in np.flatnonzero(class_counts)])
    return BufferSample(sample.X[indices], sample.y[indices])


def _compute_pairwise_distances(X: np.ndarray) -> np.ndarray:
    """Return the squared Euclidean distances up to a constant per row, with infinity on the diagonal."""
    X = (X - X.mean(axis=0)).astype(np.float32)
    with limit_blas_threads():
        distances = np.square(X).sum(axis=1) - 2 * X @ X.T
    np.fill_diagonal(distances, np.inf)
    return distances
