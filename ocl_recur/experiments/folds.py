"""k-fold validation on a stream (Bifet et al., KDD 2015): k models are tested on every row and trained on subsets."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Fold:
    """One of k folds. Under the `cross` scheme its model trains on all other folds, and under `split` only on this one.

    >>> np.sum([Fold(number, 3, "split", seed=0).compute_training_mask(0, 6) for number in (1, 2, 3)], axis=0).tolist()
    [1, 1, 1, 1, 1, 1]
    """

    number: int
    """The 1-based fold number."""
    fold_count: int
    scheme: str
    seed: int

    @property
    def model_seed(self) -> int:
        """The seed of this fold's model. With one seed for all folds, a paired test would count its luck k times."""
        return int(np.random.SeedSequence([self.seed, self.number]).generate_state(1)[0])

    def compute_training_mask(self, start_row: int, end_row: int) -> np.ndarray:
        """Return a mask of the rows from `start_row` to `end_row` (exclusive) whose labels this fold's model receives.

        The mask depends only on the row indices and the seed, so a run can resume. Each group of k consecutive rows is
        assigned round-robin from a random offset. Without the offset, k = 7 on daily data would assign every Monday to
        the same fold.
        """
        group_indices, index_in_group = np.divmod(np.arange(start_row, end_row), self.fold_count)
        first_group = start_row // self.fold_count
        group_count = end_row // self.fold_count - first_group + 1
        offsets = np.random.PCG64(self.seed).advance(first_group).random_raw(group_count) % self.fold_count
        in_fold = (
            index_in_group + offsets.astype(int)[group_indices - first_group]
        ) % self.fold_count + 1 == self.number
        return in_fold if self.scheme == "split" else ~in_fold
