"""A sequential test of which image transforms keep each class's label.

A transform merges two classes if a nearest-neighbour classifier gets worse on new rows once it may also match their
transformed views. A view that merely looks unnatural is no row's neighbour, and does no harm. No network takes part,
because one that was trained on the transform could not tell the classes apart.
"""

import numpy as np

from ocl_recur.preprocessing.thumbnails import pool_images
from ocl_recur.state import Stateful

FLIP, SHIFT_X, SHIFT_Y = TRANSFORMS = range(3)
MAX_SHIFT_FRACTION = 0.125  # of the image's side: 4 pixels in 32, as in the standard CIFAR augmentation
TESTED_SHIFT_FRACTIONS = (-1, -0.5, 0.5, 1)  # of the largest shift
THUMBNAIL_SIDE = 8
NEIGHBOUR_WEIGHTS = np.array([0.1, 0.2, 0.3, 0.4])  # nearest last; four votes have less noise than one
TOLERATED_VOTE_LOSS = 0.05  # for each row
ALARM_THRESHOLD = 4.0  # the CUSUM of a class's vote losses; about ten rows where two classes merge completely
MAX_THUMBNAILS = 1024  # divided equally among the classes, within the next two limits
MIN_THUMBNAILS_PER_CLASS, MAX_THUMBNAILS_PER_CLASS = 8, 128


class InvarianceTest(Stateful, tag="invariance-test"):
    """A CUSUM for each class and transform. A transform is allowed until its alarm, and never after it."""

    seen_counts: np.ndarray

    def __init__(self, class_count: int) -> None:
        self.is_allowed = np.ones((class_count, len(TRANSFORMS)), bool)
        """Classes × transforms."""
        self.loss_sums = np.zeros(self.is_allowed.shape)
        self.clear_thumbnails()

    def resize(self, class_count: int) -> None:
        """Add classes up to `class_count`, with every transform allowed."""
        if (added_count := class_count - len(self.is_allowed)) > 0:
            padding = (0, added_count), (0, 0)
            self.is_allowed = np.pad(self.is_allowed, padding, constant_values=True)
            self.loss_sums, self.seen_counts = np.pad(self.loss_sums, padding), np.pad(self.seen_counts, padding[0])

    def clear_thumbnails(self) -> None:
        """Delete the stored thumbnails, which are the latest of each class."""
        self.thumbnails = np.empty((0, 0), np.float32)
        self.labels = np.empty(0, np.int64)
        self.seen_counts = np.zeros(len(self.is_allowed), np.int64)

    def update(self, images: np.ndarray, labels: np.ndarray) -> None:
        """Test the transforms on new `images` (rows × channels × height × width), and store their thumbnails."""
        views = _embed_views(images)
        if len(self.labels) >= len(NEIGHBOUR_WEIGHTS):
            self._test_transforms(views, labels)
        self._store_thumbnails(views[0], labels)

    def _test_transforms(self, views: np.ndarray, labels: np.ndarray) -> None:
        similarities = (views.reshape(-1, views.shape[2]) @ self.thumbnails.T).reshape(*views.shape[:2], -1)
        by_shift = similarities[2:].reshape(2, -1, *similarities.shape[1:]).max(axis=1)
        # Each stored row votes once, by its closest view.
        closest = np.maximum(np.concatenate([similarities[:2], by_shift]), similarities[0])
        neighbour_labels = np.empty((*closest.shape[:2], len(NEIGHBOUR_WEIGHTS)), np.int64)
        for rank in reversed(range(len(NEIGHBOUR_WEIGHTS))):
            nearest = closest.argmax(axis=2)
            neighbour_labels[..., rank] = self.labels[nearest]
            np.put_along_axis(closest, nearest[..., None], -np.inf, axis=2)
        votes = (neighbour_labels == labels[:, None]) @ NEIGHBOUR_WEIGHTS
        vote_losses = (votes[0] - votes[1:]).T
        np.add.at(self.loss_sums, labels, vote_losses - TOLERATED_VOTE_LOSS)
        np.maximum(self.loss_sums, 0, out=self.loss_sums)
        is_alarm = self.is_allowed & (self.loss_sums >= ALARM_THRESHOLD)
        self.is_allowed &= ~is_alarm
        # The class that took the votes may no longer be in the stream, but its replayed rows would be merged too.
        for row, transform in np.argwhere(is_alarm[labels] & (vote_losses > 0)):
            self.is_allowed[neighbour_labels[transform + 1, row], transform] = False

    def _store_thumbnails(self, thumbnails: np.ndarray, labels: np.ndarray) -> None:
        capacity = min(max(MAX_THUMBNAILS // len(self.is_allowed), MIN_THUMBNAILS_PER_CLASS), MAX_THUMBNAILS_PER_CLASS)
        for thumbnail, label in zip(thumbnails, labels.tolist(), strict=True):
            if self.seen_counts[label] < capacity:
                self.thumbnails = np.vstack([self.thumbnails.reshape(-1, len(thumbnail)), thumbnail])
                self.labels = np.append(self.labels, label)
            else:
                self.thumbnails[np.flatnonzero(self.labels == label)[self.seen_counts[label] % capacity]] = thumbnail
            self.seen_counts[label] += 1


def _embed_views(images: np.ndarray) -> np.ndarray:
    """Return views × rows × values: the original, the flip, the shifts in x and the shifts in y.

    The dot product of two views is the correlation of their thumbnails.
    """
    shifts_y, shifts_x = (
        [round(fraction * int(MAX_SHIFT_FRACTION * side)) for fraction in TESTED_SHIFT_FRACTIONS]
        for side in images.shape[2:]
    )
    with np.errstate(all="ignore"):  # an image with a non-finite or a constant value gets a zero thumbnail
        thumbnails = [pool_images(images, THUMBNAIL_SIDE), pool_images(images[..., ::-1], THUMBNAIL_SIDE)]
        thumbnails += [pool_images(images, THUMBNAIL_SIDE, shift_x=shift) for shift in shifts_x]
        thumbnails += [pool_images(images, THUMBNAIL_SIDE, shift_y=shift) for shift in shifts_y]
        views = np.stack(thumbnails, dtype=np.float32).reshape(len(thumbnails), len(images), -1)
        views -= views.mean(axis=2, keepdims=True)
        views /= np.linalg.norm(views, axis=2, keepdims=True)
    return np.where(np.isfinite(views), views, 0)
