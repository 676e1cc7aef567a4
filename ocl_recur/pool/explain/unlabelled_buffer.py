"""A buffer of the most recent unlabelled rows, which no replay buffer holds."""

from collections import deque
from typing import Any

from ocl_recur.concepts.buffers import EMPTY_ROWS
from ocl_recur.rows import Rows, joined
from ocl_recur.state import Stateful

MAX_BUFFER_ROWS = 768  # the window of the change tests, plus some rows before it
MAX_BUFFER_VALUES = 1_000_000  # input values in total, which limits the rows if they are wide


class UnlabelledBuffer(Stateful, tag="unlabelled"):
    """Recent unlabelled rows, kept only to explain a change that the inputs show before any label arrives."""

    def __init__(self, capacity: int) -> None:
        self.capacity = min(capacity, MAX_BUFFER_ROWS)
        self.chunks: deque[Rows] = deque()
        self.row_count = 0

    def add(self, block: Rows) -> None:
        """Append the unlabelled rows of `block`, and drop the oldest chunks beyond the capacity."""
        if len(indices := (~block.labelled).nonzero()[0]):
            self.capacity = min(self.capacity, max(MAX_BUFFER_VALUES // max(block.X[0].size, 1), 1))
            self.chunks.append(Rows(block.X, block.y, block.row).take(indices))
            self.row_count += len(indices)
            while self.row_count - len(self.chunks[0]) >= self.capacity:
                self.row_count -= len(self.chunks.popleft())

    def get_rows(self) -> Rows:
        return joined(self.chunks)[-self.capacity :] if self.chunks else EMPTY_ROWS

    def __getstate__(self) -> dict[str, Any]:
        rows = self.get_rows()
        return {"capacity": self.capacity, "chunks": deque([rows] if rows else []), "row_count": len(rows)}
