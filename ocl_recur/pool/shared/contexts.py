"""Tracking of a stream's context: its class frequencies and the appearance of its images. A context has no weights.

The test uses no network, so it works as well at 30% accuracy as at 90%.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from ocl_recur.preprocessing.thumbnails import get_pooling_matrix, pool_images
from ocl_recur.state import Stateful

MAX_WINDOW_LABELS, MAX_WINDOW_SEGMENTS = 480, 48  # how far back a change can be dated
MIN_SEGMENT_ROWS = 8  # smaller blocks are joined, because the cost of the test grows with the number of segments
NEW_THRESHOLD, RETURN_THRESHOLD = 10.0, 8.0  # nats
CLASS_PSEUDOCOUNT = 2.0  # Dirichlet prior, summed over the classes
OVERALL_PSEUDOCOUNT = (
    1000.0  # a second prior, on the overall frequencies: without it a new domain must learn them again
)
WARM_UP_ROWS = 100  # before this, the covariance of the descriptors is singular or too narrow
MEAN_PSEUDOCOUNT = 20.0  # rows of prior weight on the overall mean of the descriptors
INPUT_WEIGHT = 0.7  # tempers the Gaussian likelihood, because contexts also differ in covariance
COVARIANCE_RIDGE = 1e-4  # the variance of a constant column of the descriptors
ENERGY_FLOOR = 0.01  # keeps the logarithm finite on a flat or grey image
POOLED_SIDE, MAX_POOLED_CHANNELS = 3, 3
MAX_SAMPLED_SIDE = 64  # a larger image is subsampled
MAX_PIXEL_MAGNITUDE = 10.0  # in units of the first images' range: one outlier must not dominate the covariance
ENERGY_NAMES = ("vertical detail", "horizontal detail", "contrast", "saturation")
"""The last columns of a descriptor. The others are its coarse colour layout."""


class ContextChange(NamedTuple):
    start_row: int
    label_evidence: float
    input_evidence: float
    """The log Bayes factors against the previous context, in nats."""
    previous_id: int

    @property
    def is_input_driven(self) -> bool:
        return self.input_evidence > self.label_evidence


class ContextTracker(Stateful, tag="context-tracker"):
    """For each possible start of a change, compares the marginal likelihood of the later rows under every context.

    Statistics are additive vectors: the number of images, the sum of their descriptors, and a count for each class.
    """

    def __init__(self, channel_count: int) -> None:
        size = min(channel_count, MAX_POOLED_CHANNELS) * POOLED_SIDE**2 + len(ENERGY_NAMES)
        self.ids, self.active_id, self.next_id = [0], 0, 1
        self.statistics = np.zeros((1, 1 + size))
        """One vector for each of `ids`."""
        self.moments = np.zeros((1 + size, 1 + size))
        """The sum of the outer products of all (1, descriptor) vectors."""
        self.pixel_range = 0.0
        """The unit of the pixels: the range of the first images that are not constant."""
        self.clear_window()

    def clear_window(self) -> None:
        self.segments = self.statistics[:0].copy()
        """The statistics of the latest blocks, newest first."""
        self.segment_start_rows = np.zeros((0, 2), np.int64)
        """The first stream position of each segment's labels and of its images. They differ if labels are delayed."""

    def resize(self, class_count: int) -> None:
        padding = (0, 0), (0, len(self.moments) + class_count - self.statistics.shape[1])
        self.statistics, self.segments = np.pad(self.statistics, padding), np.pad(self.segments, padding)

    def create_context(self) -> int:
        self.ids.append(self.next_id)
        self.statistics, self.next_id = np.pad(self.statistics, ((0, 1), (0, 0))), self.next_id + 1
        return self.ids[-1]

    def retain_contexts(self, ids: set[int]) -> None:
        self.statistics = self.statistics[[context_id in ids for context_id in self.ids]]
        self.ids = [context_id for context_id in self.ids if context_id in ids]

    def get_class_counts(self) -> np.ndarray:
        """Return contexts × classes, as a view."""
        return self.statistics[:, len(self.moments) :]

    def get_class_frequencies(self) -> np.ndarray:
        counts = self.get_class_counts() + CLASS_PSEUDOCOUNT / self.get_class_counts().shape[1]
        return counts / counts.sum(axis=1, keepdims=True)

    def get_descriptor_shifts(self) -> np.ndarray:
        """Return contexts × descriptor columns: the difference of each context's mean from the overall mean."""
        row_counts, sums = self.statistics[:, :1], self.statistics[:, 1 : len(self.moments)]
        return (sums - row_counts * self.estimate_gaussian()[0]) / (row_counts + MEAN_PSEUDOCOUNT)

    def estimate_gaussian(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the covariance of all descriptors."""
        moments = self.moments / max(self.moments[0, 0], 1)
        mean = moments[0, 1:]
        return mean, moments[1:, 1:] - np.outer(mean, mean) + COVARIANCE_RIDGE * np.eye(len(mean))

    def compute_log_likelihoods(self, images: np.ndarray) -> np.ndarray:
        """Return rows × contexts: the tempered log-likelihood of each image, up to a constant for each row."""
        (mean, covariance), shifts = self.estimate_gaussian(), self.get_descriptor_shifts()
        directions = np.linalg.solve(covariance, shifts.T)
        return INPUT_WEIGHT * ((self._describe_images(images) - mean) @ directions - (shifts.T * directions).sum(0) / 2)

    def update(self, images: np.ndarray, labels: np.ndarray, start_rows: tuple[int, int]) -> ContextChange | None:
        """Add a block's new `images` and `labels`, which may be of different rows. Switch and report any change."""
        if not self.pixel_range and len(images):
            self.pixel_range = float(np.ptp(np.nan_to_num(images.astype(float))))
        vectors = np.column_stack([np.ones(len(images)), self._describe_images(images)])
        segment = np.append(vectors.sum(axis=0), np.bincount(labels, minlength=self.get_class_counts().shape[1]))
        active_index = self.ids.index(self.active_id)
        self.statistics[active_index] += segment
        self.moments += vectors.T @ vectors
        if self.moments[0, 0] - len(images) < WARM_UP_ROWS:
            return None
        self._extend_window(segment, start_rows)
        suffixes = np.cumsum(self.segments, axis=0)
        label_evidence, input_evidence = self._compute_evidence(suffixes, active_index)
        excesses = label_evidence + input_evidence - np.append(np.full(len(self.ids), RETURN_THRESHOLD), NEW_THRESHOLD)
        age, index = best = np.unravel_index(excesses.argmax(), excesses.shape)
        if not excesses[best] > 0:
            return None
        previous_id = self.active_id
        self.active_id = self.create_context() if index == len(self.ids) else self.ids[index]
        # The first block may straddle the change, so its rows of the previous context's usual classes stay there.
        is_usual = self.get_class_counts()[active_index] > 2 * suffixes[age, len(self.moments) :]
        self.segments[age, len(self.moments) :][is_usual] = 0
        moved = self.segments[: age + 1].sum(axis=0)
        self.statistics[active_index] -= moved
        self.statistics[index] += moved
        self.segments, self.segment_start_rows = self.segments[: age + 1], self.segment_start_rows[: age + 1]
        start_row = self.segment_start_rows[age, int(input_evidence[best] > label_evidence[best])]
        return ContextChange(int(start_row), float(label_evidence[best]), float(input_evidence[best]), previous_id)

    def _extend_window(self, segment: np.ndarray, start_rows: tuple[int, int]) -> None:
        size = len(self.moments)
        if len(self.segments) and max(self.segments[0, 0], self.segments[0, size:].sum()) < MIN_SEGMENT_ROWS:
            self.segments[0] += segment
            return
        count = min(np.searchsorted(np.cumsum(self.segments[:, size:].sum(1)), MAX_WINDOW_LABELS), MAX_WINDOW_SEGMENTS)
        self.segments = np.vstack([segment, self.segments[:count]])
        self.segment_start_rows = np.vstack([start_rows, self.segment_start_rows[:count]])

    def _compute_evidence(self, suffixes: np.ndarray, active_index: int) -> np.ndarray:
        """Return log Bayes factors against the active context: (labels, inputs) × starts × (contexts + 1 new)."""
        before = np.tile(np.pad(self.statistics, ((0, 1), (0, 0))), (len(suffixes), 1, 1))
        before[:, active_index] -= suffixes
        with_and_without = np.stack([before + suffixes[:, None], before])
        row_counts, sums, counts = np.split(with_and_without, [1, len(self.moments)], axis=3)
        overall_counts = self.get_class_counts().sum(axis=0)
        sparse_prior = np.full(len(overall_counts), CLASS_PSEUDOCOUNT / len(overall_counts))
        overall_prior = sparse_prior + OVERALL_PSEUDOCOUNT * overall_counts / max(overall_counts.sum(), 1)
        by_labels = np.logaddexp(
            *(_compute_dirichlet_evidence(counts, prior) for prior in (sparse_prior, overall_prior))
        )

        mean, covariance = self.estimate_gaussian()
        deviations, weights = sums - row_counts * mean, row_counts[..., 0] + MEAN_PSEUDOCOUNT
        distances = (deviations @ np.linalg.inv(covariance) * deviations).sum(axis=3)
        by_inputs = INPUT_WEIGHT * (distances / weights - len(mean) * np.log(weights)) / 2
        evidence = np.stack([by_labels[0] - by_labels[1], by_inputs[0] - by_inputs[1]])
        return evidence - evidence[:, :, active_index, None]

    def _describe_images(self, images: np.ndarray) -> np.ndarray:
        """Return each image's coarse colour layout and log energies. Unlike learned features, these never drift."""
        if not len(images):
            return np.zeros((0, len(self.moments) - 1))
        stride_y, stride_x = (-(-side // MAX_SAMPLED_SIDE) for side in images.shape[2:])
        with np.errstate(over="ignore"):
            X = images[:, :, ::stride_y, ::stride_x] / (self.pixel_range or 1.0)
        X[np.isnan(X)] = 0
        X = X.clip(-MAX_PIXEL_MAGNITUDE, MAX_PIXEL_MAGNITUDE, out=X)
        centered = (X - X.mean(axis=axes, keepdims=True) for axes in ((2, 3), 1))
        energies = [np.abs(part, out=part).mean(axis=(1, 2, 3)) for part in (np.diff(X, axis=2), np.diff(X), *centered)]
        layout = pool_images(X, POOLED_SIDE).swapaxes(1, 3) @ get_pooling_matrix(X.shape[1], MAX_POOLED_CHANNELS)
        return np.column_stack([layout.reshape(len(X), -1), np.log(np.transpose(energies) + ENERGY_FLOOR)]).astype(
            float
        )


def _compute_dirichlet_evidence(counts: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return the log marginal likelihood of a sequence of labels with these `counts` on the last axis."""
    terms, is_present = np.zeros(counts.shape), counts > 0  # most classes are absent from most contexts
    priors = np.broadcast_to(prior, counts.shape)[is_present]
    terms[is_present] = gammaln(counts[is_present] + priors) - np.broadcast_to(gammaln(prior), counts.shape)[is_present]
    return terms.sum(axis=-1) - gammaln(counts.sum(axis=-1) + prior.sum()) + gammaln(prior.sum())
