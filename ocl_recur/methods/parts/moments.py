"""Class-conditional moments, and a pool that assigns each batch to a concept by them."""

from dataclasses import dataclass

import numpy as np

from ocl_recur.core.validation import check_integer
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.pool import PoolMethod
from ocl_recur.methods.parts.space import Space
from ocl_recur.rows import Rows, joined
from ocl_recur.state import Stateful


@dataclass
class Moments(Stateful, tag="moments"):
    """The count, mean and scatter matrix of one class's rows. Adding two gives the moments of the union."""

    row_count: int
    mean: np.ndarray
    scatter: np.ndarray
    """The sum of the outer products of the deviations from the mean."""

    def __add__(self, other: "Moments") -> "Moments":
        total_count, difference = self.row_count + other.row_count, other.mean - self.mean
        between_scatter = np.outer(difference, difference) * self.row_count * other.row_count / total_count
        mean = self.mean + difference * other.row_count / total_count
        return Moments(total_count, mean, self.scatter + other.scatter + between_scatter)


ClassMoments = dict[int, Moments]


def compute_class_moments(points: np.ndarray, y: np.ndarray) -> ClassMoments:
    moments = {}
    for label in np.unique(y).tolist():
        class_points = points[y == label]
        mean = class_points.mean(axis=0)
        moments[label] = Moments(len(class_points), mean, (class_points - mean).T @ (class_points - mean))
    return moments


def merge_class_moments(target: ClassMoments, source: ClassMoments) -> None:
    """Add the moments of `source` to `target` in place, class by class."""
    for label, moments in source.items():
        target[label] = target[label] + moments if label in target else moments


def compute_hellinger_distance(first_counts: np.ndarray, second_counts: np.ndarray) -> float:
    """Return the Hellinger distance, in [0, 1], between two histograms of counts.

    >>> compute_hellinger_distance(np.array([2, 2]), np.array([5, 5]))
    0.0
    >>> compute_hellinger_distance(np.array([1, 0]), np.array([0, 1]))
    1.0
    """
    roots = [np.sqrt(counts / max(counts.sum(), 1)) for counts in (first_counts, second_counts)]
    return float(np.sqrt(np.square(roots[0] - roots[1]).sum() / 2))


class BatchPool(PoolMethod[ClassMoments], tag="batch-pool-base"):
    """A pool that assigns each batch of labelled rows to a concept by its class moments, then trains that model.

    Subclasses implement `assign_batch`. The first batch always belongs to the first concept, which trains on it without
    delay.
    """

    uses_learning_rate_decay = False

    def __init__(self, setup: Setup, batch: int, scout: bool = False) -> None:
        super().__init__(setup, scout)
        self.rows_per_batch = check_integer("batch", batch, min_value=2)
        self.feature_space = Space()
        self.batch_blocks: list[Rows] = []

    def create_profile(self) -> ClassMoments:
        return {}

    def assign_batch(self, batch_moments: ClassMoments, start_row: int) -> None:
        """Activate the concept of the batch that starts at stream index `start_row`, creating one if none matches."""
        raise NotImplementedError

    def update(self, block: Rows, errors: np.ndarray) -> None:
        if not len(new_rows := block[block.labelled]):
            return
        self.feature_space.update(new_rows.X)
        self.batch_blocks.append(new_rows)
        if is_first_batch := not self.active_concept.profile:
            self.active_concept.model.partial_fit(new_rows, self)
        if sum(map(len, self.batch_blocks)) >= self.rows_per_batch:
            rows, self.batch_blocks = joined(self.batch_blocks), []
            classes = self.error_metric.discretize_targets(rows.y)
            batch_moments = compute_class_moments(self.feature_space(rows.X), classes)
            if not is_first_batch:
                self.assign_batch(batch_moments, rows.row[0])
                self.active_concept.model.partial_fit(rows, self)
            merge_class_moments(self.active_concept.profile, batch_moments)
