"""Task boundaries for the class-incremental methods, whose papers assume that the boundaries are given."""

import numpy as np

MIN_PERIOD_ROWS = 100  # rows that a period needs before a new class can end it, since a task has several new classes


def is_boundary_before_new_class(y: np.ndarray, known_labels: np.ndarray, period_row_count: int) -> bool:
    """Return whether a label of `y` that is not in `known_labels` ends a period of `period_row_count` rows."""
    return period_row_count >= MIN_PERIOD_ROWS and not np.isin(y, known_labels).all()
