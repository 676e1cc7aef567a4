"""What the image recipe learns from the stream: the scale of the pixels, and the transforms that keep the labels."""

import numpy as np

from ocl_recur.preprocessing.invariance import FLIP, InvarianceTest
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

PIXEL_STATISTICS_ROWS = 64  # then the scale is fixed, because stored states depend on it
# New and replayed rows per step, by device type. A GPU is idle in a small step, so it takes fewer and larger ones.
CPU_BATCH_SIZES, ACCELERATOR_BATCH_SIZES = (10, 50), (32, 128)


class ImageRecipe(Stateful, tag="image-recipe"):
    """The part of the image recipe that all states of a network share."""

    caches = ("is_frozen",)
    is_frozen = False
    """Whether `update` does nothing, for a method that passes stored rows as new ones."""

    def __init__(self, channel_count: int, class_count: int, device_type: str) -> None:
        self.batch_size, self.replay_batch_size = CPU_BATCH_SIZES if device_type == "cpu" else ACCELERATOR_BATCH_SIZES
        """The defaults. They stay when a loaded model moves to another device."""
        self.invariance_test = InvarianceTest(class_count)
        self.is_from_scratch = True
        """False for a pretrained module, which gets unscaled pixels and the optimizer for pretrained layers."""
        self.pixel_moments = np.zeros((2, channel_count))
        """The mean of each channel's pixels and of their squares."""
        self.row_count = 0

    def update(self, new_rows: Rows, tests_transforms: bool) -> None:
        if self.is_frozen:
            return
        if tests_transforms:
            self.invariance_test.update(new_rows.X, new_rows.y)
        if self.row_count < PIXEL_STATISTICS_ROWS:
            pixels = np.nan_to_num(new_rows.X.astype(float))
            moments = np.stack([pixels.mean(axis=(0, 2, 3)), np.square(pixels).mean(axis=(0, 2, 3))])
            self.row_count += len(new_rows)
            self.pixel_moments = self.pixel_moments + (moments - self.pixel_moments) * len(new_rows) / self.row_count

    @property
    def is_flip_invariant(self) -> bool:
        return bool(self.invariance_test.is_allowed[:, FLIP].all())

    def get_pixel_scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each channel's mean, and one inverse standard deviation for all channels."""
        means, mean_squares = self.pixel_moments
        variance = mean_squares.mean() - means.mean() ** 2
        is_constant = variance <= np.finfo(np.float32).eps * mean_squares.mean()
        return means[:, None, None], np.array([1.0 if is_constant else variance**-0.5])
