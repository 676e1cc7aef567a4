"""The result of a prequential (test-then-train) evaluation."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from ocl_recur.events import Event


@dataclass
class Trace:
    """A model's outputs for each row, recorded before it saw that row's label and never revised."""

    y_pred: np.ndarray
    """The predictions.

    For classification, an object array with None before the first label. For regression, floats of shape (rows,) or
    (rows, targets), with NaN before the first target.
    """
    concept: np.ndarray
    """The id of the predicted concept. With `group_by`, it is that of the row's own entity."""
    error: np.ndarray
    """The error measure `p · dist(y, ŷ)`. NaN for a row with no label or no prediction."""
    events: list[Event]
    """The events emitted during the call. Their row indices count from the start of the model's stream."""
    shares: np.ndarray | None = field(default=None, repr=False)
    """The class probabilities, as an array of shape (rows, classes)."""
    classes: list | None = field(default=None, repr=False)
    """The class of each column of `shares`."""
    entity: np.ndarray | None = field(default=None, repr=False)
    """The name of each row's entity: the values of its group columns, as text. None if the stream has no groups."""

    @cached_property
    def probabilities(self) -> pd.DataFrame | None:
        """The class probabilities as a data frame, with NaN before a class's first label.

        None for regression, and for more than 100 classes.
        """
        if self.shares is None:
            return None
        return pd.DataFrame(self.shares, columns=pd.Index(self.classes, tupleize_cols=False))

    def __len__(self) -> int:
        return len(self.concept)
