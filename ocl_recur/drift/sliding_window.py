"""A sliding window over the rows of a table."""

from typing import Any

import numpy as np

from ocl_recur.state import Stateful

MAX_WINDOW_ROWS = 512  # limits how far back a change point is searched for


class SlidingWindow(Stateful, tag="window"):
    """The last `MAX_WINDOW_ROWS` rows as a contiguous array, which is moved only once per that many appended rows."""

    def __init__(self, column_count: int) -> None:
        self.buffer = np.zeros((2 * MAX_WINDOW_ROWS, column_count))
        self.start_index = self.end_index = 0

    def __len__(self) -> int:
        return self.end_index - self.start_index

    @property
    def rows(self) -> np.ndarray:
        return self.buffer[self.start_index : self.end_index]

    def reserve(self, row_count: int) -> np.ndarray:
        """Return the space for at most `MAX_WINDOW_ROWS` further rows, which a kernel fills before `extend`."""
        if self.end_index + row_count > len(self.buffer):
            self.buffer[: len(self)] = self.rows
            self.start_index, self.end_index = 0, len(self)
        return self.buffer[self.end_index : self.end_index + row_count]

    def extend(self, row_count: int) -> int:
        """Add the first `row_count` reserved rows. Return the number of evicted rows, which precede `start_index`."""
        self.end_index += row_count
        evicted_count = max(self.end_index - self.start_index - MAX_WINDOW_ROWS, 0)
        self.start_index += evicted_count
        return evicted_count

    def append(self, new_rows: np.ndarray) -> None:
        new_rows = new_rows[-MAX_WINDOW_ROWS:]
        self.reserve(len(new_rows))[:] = new_rows
        self.extend(len(new_rows))

    def remove(self, remove_mask: np.ndarray) -> np.ndarray:
        """Remove and return the rows selected by `remove_mask`."""
        retained_rows, removed_rows = self.rows[~remove_mask], self.rows[remove_mask]
        self.clear()
        self.append(retained_rows)
        return removed_rows

    def __getstate__(self) -> dict[str, Any]:
        return {"content": self.rows.copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SlidingWindow.__init__(self, state["content"].shape[1])
        self.append(state["content"])

    def clear(self) -> None:
        self.start_index = self.end_index = 0

    def pad_columns(self, column_count: int) -> None:
        self.buffer = np.pad(self.buffer, ((0, 0), (0, column_count - self.buffer.shape[1])))
