"""Snapshots of the active state. Detection lags a change, and a stored state must predate it."""

from typing import Any

from ocl_recur.state import Stateful

SNAPSHOT_INTERVAL_ROWS = 64  # labelled rows between snapshots
REFERENCE_LAG_ROWS = 512  # labelled rows by which the reference snapshot lags the active state
REFERENCE_LAG_FRACTION = 0.5  # the lag as a fraction of all the concept's rows, if that is smaller
MIN_REFERENCE_ROWS = 96  # rows that the reference snapshot must have trained on
MAX_SNAPSHOT_COUNT = 5  # snapshots are thinned so that the intervals grow with age
MAX_SNAPSHOT_AGE_ROWS = 1024  # only one snapshot older than this many labelled rows is kept


class SnapshotHistory(Stateful, tag="snapshots"):
    """The snapshots of one visit.

    Each entry is (rows trained in this visit, row index, state). The state has trained only on rows before that index.
    """

    def __init__(self, row_index: int, state: Any) -> None:
        self.trained_row_count = 0
        self.entries = [(0, row_index, state)]
        self.next_row_index = row_index

    def record_training(self, row_count: int, last_row_index: int) -> bool:
        """Count `row_count` more trained rows, and return whether a new snapshot is due."""
        self.trained_row_count = self.trained_row_count + row_count
        self.next_row_index = max(self.next_row_index, last_row_index + 1)
        return self.trained_row_count - self.entries[-1][0] >= SNAPSHOT_INTERVAL_ROWS

    def add(self, state: Any) -> None:
        """Append a snapshot. Remove an expired one, or if there are too many, the one that leaves the smallest gap."""
        self.entries.append((self.trained_row_count, self.next_row_index, state))
        ages = [self.trained_row_count - trained_count for trained_count, _, _ in self.entries]
        if ages[1] >= MAX_SNAPSHOT_AGE_ROWS:
            del self.entries[0]
        elif len(ages) > MAX_SNAPSHOT_COUNT:
            del self.entries[min(range(1, MAX_SNAPSHOT_COUNT), key=lambda i: (ages[i - 1] - ages[i + 1]) / ages[i])]

    def get_reference_state(self, total_row_count: int) -> Any:
        """Return the snapshot that scores the active concept, or None if it has trained on too few rows.

        The active state adapts to a change while the evidence accumulates, and would hide it. `total_row_count` counts
        the concept's rows over all visits.
        """
        min_lag = min(REFERENCE_LAG_ROWS, total_row_count * REFERENCE_LAG_FRACTION)
        candidates = [entry for entry in self.entries if self.trained_row_count - entry[0] >= min_lag]
        trained_count, _, state = candidates[-1] if candidates else self.entries[0]
        snapshot_row_count = total_row_count - self.trained_row_count + trained_count
        return state if self.trained_row_count and snapshot_row_count >= MIN_REFERENCE_ROWS else None

    def get_latest_before(self, row_index: int) -> tuple[int, Any]:
        """Return the row index and state of the latest snapshot that predates `row_index`, or else of the oldest."""
        candidates = [entry for entry in self.entries if entry[1] <= row_index]
        return (candidates[-1] if candidates else self.entries[0])[1:]
