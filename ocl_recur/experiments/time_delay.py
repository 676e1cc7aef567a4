"""Conversion of a label delay given as a duration to per-row delays in rows."""

import re
from typing import TYPE_CHECKING

import numpy as np

from ocl_recur.core.text_parsing import UNIX_SECONDS_RANGE

if TYPE_CHECKING:
    from ocl_recur.streams.files import FileStream

SECONDS_PER_UNIT = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
DURATION_PATTERN = re.compile(rf"(\d{{1,9}}(?:\.\d+)?) ?({'|'.join(SECONDS_PER_UNIT)})")
MICROSECONDS_PER_SECOND = 1_000_000


def parse_delay(delay: int | str) -> int | str:
    """Validate `delay`, and return it as a number of rows or as a duration string.

    >>> parse_delay("48"), parse_delay("1d")
    (48, '1d')
    """
    if str(delay).isdecimal():
        return int(delay)
    if not DURATION_PATTERN.fullmatch(str(delay)):
        raise ValueError(f"delay must be a row count or a duration such as 30s, 5min, 2h, 1d or 1w; got {delay!r}")
    return delay


class TimeDelay:
    """A label delay with a fixed duration.

    A label is due at its row's timestamp plus the duration, and is delivered before the first row at or after that
    time.
    """

    def __init__(self, stream: "FileStream", duration_text: str) -> None:
        self.duration_text = duration_text
        self.carried_over_labels = np.empty((0, 2), np.int64)
        amount, unit = DURATION_PATTERN.findall(duration_text)[0]
        self.duration_microseconds = round(float(amount) * SECONDS_PER_UNIT[unit] * MICROSECONDS_PER_SECOND)
        times = np.concatenate([batch[0].to_numpy() for batch in stream.table.batches([str(stream.time_column)])])
        message_prefix = f"{stream.table.name}: the time column {stream.time_column!r}"
        if times.dtype.kind != "M":
            if not UNIX_SECONDS_RANGE[0] <= times.min() <= times.max() <= UNIX_SECONDS_RANGE[1]:
                raise ValueError(
                    f"{message_prefix} contains neither dates nor Unix seconds, so --delay must be in rows;"
                    f" got {duration_text}. Spreadsheet serial dates are recognized only in a column with a name"
                    " like 'date'"
                )
            times = np.rint(times * MICROSECONDS_PER_SECOND)
        self.timestamps = times.astype(np.int64)

    def _find_arrival_rows(self, due_timestamps: np.ndarray) -> np.ndarray:
        """Return the row after which each label arrives, or the row count if it is due after the file ends."""
        next_rows = np.searchsorted(self.timestamps, due_timestamps)
        return np.where(next_rows == len(self.timestamps), next_rows, next_rows - 1)

    def compute_row_delays(self, start_row: int, end_row: int) -> np.ndarray:
        """Return the label delay, in rows, of each row from `start_row` to `end_row` (exclusive)."""
        arrival_rows = self._find_arrival_rows(self.timestamps[start_row:end_row] + self.duration_microseconds)
        return np.maximum(arrival_rows - np.arange(start_row, end_row), 0)

    def schedule_pending_labels(self, pending_labels: np.ndarray) -> np.ndarray:
        """Return the arrival row in this file of each of the previous file's `pending_labels`.

        `pending_labels` is a result of `get_pending_labels`. Those due after this file ends are carried over.
        """
        arrival_rows = self._find_arrival_rows(pending_labels[:, 1])
        self.carried_over_labels = pending_labels[arrival_rows == len(self.timestamps)]
        return arrival_rows

    def get_pending_labels(self, row_offset: int, end_row: int) -> np.ndarray:
        """Return the labels that are due after the file ends, of earlier files and of the rows before `end_row`.

        The result has shape (n, 2): the model's row index, which is the file's plus `row_offset`, and the due
        timestamp.
        """
        start = np.searchsorted(self.timestamps, self.timestamps[-1] - self.duration_microseconds, "right")
        new_labels = np.column_stack(
            [row_offset + np.arange(start, end_row), self.timestamps[start:end_row] + self.duration_microseconds]
        )
        return np.concatenate([self.carried_over_labels, new_labels])
