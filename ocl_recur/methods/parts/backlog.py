"""A buffer of recent rows that delays training on the newest ones."""

from ocl_recur.rows import Rows, joined
from ocl_recur.state import Stateful

MAX_LOOKBACK_ROWS = 256  # bounds both the age of an estimated change point and the delay before a row is trained on


class DelayBuffer(Stateful, tag="backlog"):
    """The most recent rows, of which the last `pending_count` have not been trained on.

    Drift detection lags the change, so the delay lets a row still be assigned to the correct concept.

    >>> import numpy as np
    >>> buffer = DelayBuffer()
    >>> buffer.append(Rows(np.zeros((5, 1)), np.zeros(5, int), np.arange(5)))
    >>> buffer.pop_pending_rows(retained_count=2).row, buffer.pop_pending_rows(retained_count=0).row
    (array([0, 1, 2]), array([3, 4]))
    """

    def __init__(self) -> None:
        self.rows: Rows | None = None
        self.pending_count = 0

    def append(self, new_rows: Rows) -> None:
        """Add `new_rows` as pending, and drop the non-pending rows beyond `MAX_LOOKBACK_ROWS`."""
        retained_rows = [] if self.rows is None else [self.get_recent_rows(max(MAX_LOOKBACK_ROWS, self.pending_count))]
        self.rows = joined([*retained_rows, new_rows])
        self.pending_count += len(new_rows)

    def get_recent_rows(self, row_count: int) -> Rows:
        assert self.rows is not None
        return self.rows[max(len(self.rows) - row_count, 0) :]

    def requeue_recent_rows(self, row_count: int) -> None:
        """Mark the last `row_count` rows as pending again, so that another concept trains on them."""
        self.pending_count = row_count

    def pop_pending_rows(self, retained_count: int) -> Rows:
        """Return the pending rows except the last `retained_count`, and mark them as no longer pending."""
        previous_pending_count = self.pending_count
        self.pending_count = min(self.pending_count, retained_count, MAX_LOOKBACK_ROWS)
        return self.get_recent_rows(previous_pending_count)[: previous_pending_count - self.pending_count]
