"""A change test for a single class, which hardly moves the mean loss if the class is rare or one of many."""

from enum import IntEnum

import numpy as np

from ocl_recur.core.jit import kernel
from ocl_recur.state import Stateful

# Expected occurrences of the class during an error run. A shorter run may only show a new neighbouring class.
MIN_EXPECTED_OCCURRENCES = 4.5
PRIOR_ERROR_COUNT = 4.0  # pseudo-count of errors for each class
ERROR_DECAY_ROWS = 100.0  # time constant of a class's error rate, in rows of that class
MAX_BASELINE_ERROR_RATE = 0.6  # a class with a higher error rate is not tested
MAX_CLASS_FREQUENCY = 0.08  # a more frequent class moves the mean loss, and needs no separate test
FREQUENCY_DECAY_ROWS = 2000.0  # time constant of the class frequencies


class ClassColumn(IntEnum):
    """Columns of `class_statistics`, over the rows on which the class was predicted or was the label."""

    RUN_NATS = 0  # negative log-probability of the current run of errors
    RUN_START_ROW = 1
    RUN_LENGTH = 2
    ROW_COUNT = 3  # decayed over `ERROR_DECAY_ROWS`
    ERROR_COUNT = 4  # errors before the current run, decayed likewise
    RECENT_ROW_COUNT = 5  # decayed over `FREQUENCY_DECAY_ROWS`


class ClassErrorDetector(Stateful, tag="class-errors"):
    """Detect a class that used to be predicted correctly and is now always misclassified."""

    def __init__(self) -> None:
        self.class_statistics = np.zeros((0, len(ClassColumn)))

    def update(
        self, row_indices: np.ndarray, y_true: np.ndarray, y_pred: np.ndarray, losses: np.ndarray, active_index: int
    ) -> None:
        """Update the statistics with the rows whose loss under the active concept is not NaN."""
        while class_count := _update_class_statistics(
            self.class_statistics, row_indices, y_true, y_pred, losses, active_index
        ):
            self.class_statistics = np.pad(
                self.class_statistics, ((0, class_count - len(self.class_statistics)), (0, 0))
            )

    def find_strongest_error_run(self, next_row_index: int) -> tuple[float, int, int]:
        """Return the nats, start row and class of the most significant error run, or zeros if there is none.

        The nats are corrected for multiple testing: a rare class has fewer chances of a false alarm.
        """
        return _find_strongest_error_run(self.class_statistics, next_row_index)

    def restart(self, is_untrained: bool = False, changed_class: int | None = None) -> None:
        """Clear the error runs after a concept switch, and discount the baseline counts.

        The counts are halved for a trained model, which probably predicts much as the previous one did. They are
        cleared if `is_untrained`, and for `changed_class`.
        """
        self.class_statistics[:, : ClassColumn.ROW_COUNT] = 0
        self.class_statistics[:, ClassColumn.ROW_COUNT : ClassColumn.RECENT_ROW_COUNT] *= 0.0 if is_untrained else 0.5
        self.reset_classes([] if changed_class is None else [changed_class])

    def reset_classes(self, class_indices: list[int]) -> None:
        """Clear the error runs and the baseline counts of these classes."""
        tracked_indices = [index for index in class_indices if index < len(self.class_statistics)]
        self.class_statistics[tracked_indices, : ClassColumn.RECENT_ROW_COUNT] = 0


@kernel
def _find_strongest_error_run(class_statistics: np.ndarray, next_row_index: int) -> tuple[float, int, int]:
    total_count, max_nats, result = 0.0, 0.0, (0.0, 0, 0)
    for state in class_statistics:
        total_count += state[ClassColumn.RECENT_ROW_COUNT]
    for class_index, state in enumerate(class_statistics):
        frequency, start_row = (
            state[ClassColumn.RECENT_ROW_COUNT] / max(total_count, 1),
            state[ClassColumn.RUN_START_ROW],
        )
        is_testable = (
            frequency < MAX_CLASS_FREQUENCY and frequency * (next_row_index - start_row) > MIN_EXPECTED_OCCURRENCES
        )
        if is_testable and state[ClassColumn.RUN_NATS] > max_nats:
            max_nats = state[ClassColumn.RUN_NATS]
            result = max_nats - np.log(len(class_statistics) * frequency), int(start_row), class_index
    return result


@kernel
def _update_class_statistics(
    class_statistics: np.ndarray,
    row_indices: np.ndarray,
    y_true: np.ndarray,
    y_pred: np.ndarray,
    losses: np.ndarray,
    active_index: int,
) -> int:
    """Update `class_statistics` in place and return 0, or return the required class count if it is too small."""
    for i in range(len(row_indices)):
        if max(y_true[i], y_pred[i]) >= len(class_statistics):
            return max(y_true[i], y_pred[i]) + 1
    for class_state in class_statistics:
        class_state[ClassColumn.RECENT_ROW_COUNT] *= max(1 - len(row_indices) / FREQUENCY_DECAY_ROWS, 0.0)
    for i in range(len(row_indices)):
        if not np.isnan(losses[i, active_index]):
            _update_error_run(class_statistics[y_true[i]], row_indices[i], y_true[i] != y_pred[i])
            if y_true[i] != y_pred[i]:
                _update_error_run(class_statistics[y_pred[i]], row_indices[i], True)
    return 0


@kernel
def _update_error_run(class_state: np.ndarray, row_index: int, is_error: bool) -> None:
    """Extend or end one class's error run with one row, and update its baseline counts."""
    error_rate = (class_state[ClassColumn.ERROR_COUNT] + PRIOR_ERROR_COUNT) / (
        class_state[ClassColumn.ROW_COUNT] + PRIOR_ERROR_COUNT + 1
    )
    if class_state[ClassColumn.RUN_NATS] == 0:
        class_state[ClassColumn.RUN_START_ROW] = row_index
        class_state[ClassColumn.RUN_LENGTH] = 0
    class_state[ClassColumn.RUN_NATS] = (
        class_state[ClassColumn.RUN_NATS] - np.log(error_rate)
        if is_error and error_rate < MAX_BASELINE_ERROR_RATE
        else 0.0
    )
    class_state[ClassColumn.RUN_LENGTH] += is_error
    class_state[ClassColumn.RECENT_ROW_COUNT] += 1
    class_state[ClassColumn.ROW_COUNT] += 1 - class_state[ClassColumn.ROW_COUNT] / ERROR_DECAY_ROWS
    class_state[ClassColumn.ERROR_COUNT] *= 1 - 1 / ERROR_DECAY_ROWS
    # A run that has ended counts towards the baseline error rate.
    if class_state[ClassColumn.RUN_NATS] == 0:
        class_state[ClassColumn.ERROR_COUNT] = min(
            class_state[ClassColumn.ERROR_COUNT] + class_state[ClassColumn.RUN_LENGTH],
            class_state[ClassColumn.ROW_COUNT],
        )
