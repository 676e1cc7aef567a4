"""The base class of methods that choose a concept after a drift detector's alarm."""

import numpy as np

from ocl_recur.core.validation import check_integer
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.backlog import MAX_LOOKBACK_ROWS, DelayBuffer
from ocl_recur.methods.parts.detectors import Alarm, Detector
from ocl_recur.methods.parts.pool import PoolMethod
from ocl_recur.rows import Rows

MAX_LAG_FRACTION = 0.2  # caps the delay relative to a model's row count, as in FiCSUM, so a new model trains early
ACCURACY_TOLERANCE = 0.12  # about two standard errors of the accuracy on a warning window of 32 rows


class Reactive[Profile](PoolMethod[Profile], tag="reactive-base"):
    """A concept pool driven by a drift detector. Subclasses implement `choose`.

    Rows in the warning window are withheld from training, so that they cannot corrupt the previous concept's model.
    After a drift, the window is extended to at least `zone` rows, `choose` selects a concept, and that concept trains
    on the window.

    Parameters
    ----------
    detector
        The drift detector, which monitors the prequential errors.
    zone
        The size of the warning window: the number of rows collected after a change before a concept is chosen.
    lag
        The number of rows by which all training is delayed, for a detector that raises no warnings.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    def __init__(self, setup: Setup, detector: Detector, zone: int = 32, lag: int = 0, scout: bool = False) -> None:
        super().__init__(setup, scout)
        self.detector = detector
        self.warning_window_size = check_integer("zone", zone, min_value=2, max_value=MAX_LOOKBACK_ROWS)
        self.lag_rows = lag
        self.delay_buffer = DelayBuffer()
        self.alarm = Alarm(False, 0)

    def choose(self, zone: Rows) -> None:
        """Respond to a drift: call `open_concept` or `return_to`, or neither to keep the active concept.

        Parameters
        ----------
        zone
            The warning window: the rows since the estimated change point.
        """
        raise NotImplementedError

    def observe_and_select_rows(self, block: Rows) -> Rows:
        """Update any input statistics with `block`, and return its rows that are used for detection and training."""
        return block[block.labelled]

    def detect_drift(self, new_rows: Rows, errors: np.ndarray) -> Alarm:
        """Update the detector with `new_rows` or their `errors`, and return its alarm."""
        return self.detector.update(errors)

    def train_active_concept(self, rows: Rows) -> None:
        """Train the active concept on `rows`."""
        self.active_concept.model.partial_fit(rows, self)

    def is_ready_to_choose(self, warning_row_count: int) -> bool:
        """Return whether a warning window of `warning_row_count` rows is long enough to call `choose`."""
        return warning_row_count >= self.warning_window_size

    def choose_concept_by_accuracy(self, warning_window: Rows, accuracies: np.ndarray) -> None:
        """Activate the concept with the highest of `accuracies` on `warning_window`, or else a new concept.

        A new one is created if that accuracy is more than `ACCURACY_TOLERANCE` below the concept's running accuracy.
        """
        best_concept, accuracy = self.pool[accuracies.argmax()], accuracies.max()
        if accuracy >= best_concept.accuracy - ACCURACY_TOLERANCE:
            self.return_to(best_concept, warning_window.row[0], accuracy=accuracy)
        else:
            self.open_concept(warning_window.row[0], accuracy=accuracy)

    def update(self, block: Rows, errors: np.ndarray) -> None:
        """Run the detector, train on the rows outside the warning window, and call `choose` after a drift."""
        if not len(new_rows := self.observe_and_select_rows(block)):
            return
        self.delay_buffer.append(new_rows)
        if self.alarm.drift:  # the warning window is still being filled
            self.alarm = Alarm(True, self.alarm.suspects + len(new_rows))
        else:
            self.alarm = self.detect_drift(new_rows, errors)
        is_drift, warning_row_count = self.alarm
        max_lag_rows = 0 if is_drift else int(MAX_LAG_FRACTION * self.count_assigned_rows(self.active_concept))
        delayed_row_count = max(warning_row_count, min(self.lag_rows, max_lag_rows))
        if len(released_rows := self.delay_buffer.pop_pending_rows(delayed_row_count)):
            self.train_active_concept(released_rows)
        if is_drift and self.is_ready_to_choose(warning_row_count):
            previous_concept = self.active_concept
            warning_window = self.delay_buffer.get_recent_rows(min(warning_row_count, MAX_LOOKBACK_ROWS))
            self.alarm = Alarm(False, 0)
            self.detector.reset()
            self.choose(warning_window)
            pending_rows = self.delay_buffer.pop_pending_rows(0)
            self.train_active_concept(pending_rows if self.active_concept is previous_concept else warning_window)


class PlainPool(Reactive[None], tag="plain-pool"):
    """A reactive pool that reuses the most accurate model on the warning window, if it is near its running accuracy.

    If that is the active model, the alarm is treated as false.
    """

    regresses = True

    def choose(self, zone: Rows) -> None:
        self.choose_concept_by_accuracy(zone, self.compute_accuracies(self.pool, zone))
