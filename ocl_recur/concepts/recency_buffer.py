"""A buffer of the stream's latest labelled rows, regardless of their concept."""

import numpy as np

from ocl_recur.concepts.buffers import ReplayBuffer
from ocl_recur.rows import Rows

RECENCY_EXPONENT = 3.0  # half of the sampled rows come from the newest eighth of the buffer


class RecencyWeightedBuffer(ReplayBuffer, tag="latest-rows"):
    """A ring buffer that samples newer rows more often, so that one network adapts to visits of any length."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.expired_count = 0
        """The number of oldest rows, out of `seen_count`, that `sample` excludes."""

    def restrict_to_latest(self, row_count: int) -> None:
        """Restrict sampling to the latest `row_count` rows and the rows added afterwards."""
        self.expired_count = self.seen_count - max(row_count, 1)

    def _select_replacement_indices(self, new_rows: Rows, rng: np.random.Generator) -> np.ndarray:
        return np.arange(self.seen_count, self.seen_count + len(new_rows)) % self.capacity

    def sample_indices(self, count: int, rng: np.random.Generator) -> np.ndarray:
        window_size = min(self.size, self.seen_count - self.expired_count)
        ages = (rng.random(count) ** RECENCY_EXPONENT * window_size).astype(np.intp)
        return (self.seen_count - 1 - ages) % self.capacity

    def get_rows_between(self, start_row: int, end_row: float = np.inf) -> Rows:
        """Return the rows with stream positions in `[start_row, end_row)`, sorted by position."""
        rows = self.get_encoded_rows()
        indices = np.flatnonzero((rows.row >= start_row) & (rows.row < end_row))
        return self._decode_rows(rows[indices[np.argsort(rows.row[indices])]])
