"""Fresh augmentation of a strategy's image minibatches, by the transforms that keep their labels."""

import numpy as np
import torch
from torch import Tensor

from ocl_recur.networks.torch.augmentation import flip_and_shift
from ocl_recur.networks.torch.randomness import SEED_LIMIT, fork_global_rngs
from ocl_recur.preprocessing.invariance import InvarianceTest
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

# Augmentation is reduced while the error rate on new rows exceeds that on replayed rows by less than this. A model that
# does not memorize its buffer lacks the capacity or the steps to gain from it.
TARGET_ERROR_GAP = 0.15
ADAPTATION_ROWS = 200  # new rows over which the probability changes by the gap's distance from its target


class ImageAugmenter(Stateful, tag="image-augmenter"):
    """Augments each image with a probability that adapts to overfitting, as in Karras et al. (2020)."""

    def __init__(self, class_count: int, rng: np.random.Generator) -> None:
        self.invariance_test, self.rng = InvarianceTest(class_count), rng
        self.probability = 0.0

    def adapt_probability(self, is_new_row_wrong: Tensor, is_replayed_row_wrong: Tensor) -> None:
        """Update `probability` from the errors of one training step."""
        if len(is_new_row_wrong) and len(is_replayed_row_wrong):
            gap = float(is_new_row_wrong.float().mean() - is_replayed_row_wrong.float().mean())
            change = (gap - TARGET_ERROR_GAP) * len(is_new_row_wrong) / ADAPTATION_ROWS
            self.probability = min(max(self.probability + change, 0.0), 1.0)

    def update(self, new_rows: Rows) -> None:
        self.invariance_test.resize(int(new_rows.y.max()) + 1)
        self.invariance_test.update(new_rows.X, new_rows.y)

    def augment_images(self, images: Tensor, labels: Tensor) -> Tensor:
        if not self.probability:
            return images
        label_array = labels.cpu().numpy()
        self.invariance_test.resize(int(label_array.max()) + 1)  # a strategy's own buffer may have a class first
        is_selected = self.rng.random((len(images), 1)) < self.probability
        is_allowed = torch.from_numpy(self.invariance_test.is_allowed[label_array] & is_selected).to(images.device)
        with fork_global_rngs(int(self.rng.integers(SEED_LIMIT)), images.device, torch_only=True):
            return flip_and_shift(images, is_allowed)
