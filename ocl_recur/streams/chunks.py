"""The `Stream` protocol, which scenarios and files implement, and the chunks of rows that a stream yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


@dataclass
class Chunk:
    """Consecutive rows of a stream."""

    X: "pd.DataFrame"
    """The features."""
    y: np.ndarray
    """The labels, not encoded. None or NaN marks an unlabelled row."""
    concept: np.ndarray | None = None
    """The true concept of each row, if known. Used only for scoring."""
    visit: np.ndarray | None = None
    """The concept of the visit that contains each row. It differs from `concept` in gradual changes and transients."""
    time: np.ndarray | None = None
    """The timestamp or numeric time of each row, if the stream has a time column."""
    weight: np.ndarray | None = None
    """The sample weight of each row, or None for uniform weights."""

    def __getitem__(self, row_slice: slice) -> "Chunk":
        columns = {name: column[row_slice] for name, column in vars(self).items() if name != "X" and column is not None}
        return Chunk(self.X.iloc[row_slice], **columns)


class Stream(Protocol):
    name: str
    regression: bool

    @property
    def rows(self) -> int:
        """The total number of rows."""

    def chunks(self) -> Iterator[Chunk]:
        """Yield the rows in chunks, from the first row. Every call yields the same rows."""
