"""Metrics of drift detection: alarms against true change points (section 4.3 of the survey)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ocl_recur.core.validation import check_number
from ocl_recur.metrics.encoding import divide_or_nan
from ocl_recur.metrics.overall import compute_nanmean

MAX_DELAY = 200  # rows: a fifth of a typical visit


@dataclass
class Detection:
    """Scores of a drift detector, NaN where undefined. A change is detected by the first alarm before the next one."""

    true_positives: int
    """The number of changes detected within `max_delay` rows. Each change counts at most once."""
    false_positives: int
    """The number of alarms that are not true positives."""
    misses: int
    """The number of changes not detected within `max_delay` rows."""
    precision: float
    """True positives divided by alarms."""
    recall: float
    """True positives divided by changes."""
    f1: float
    """The harmonic mean of precision and recall."""
    delay: float
    """The mean delay of the true positives, in rows."""
    false_positive_share: float
    """The survey's FP, which ignores `max_delay`: the fraction of alarms with no change since the previous alarm."""
    false_negative_share: float
    """The survey's FN: the fraction of changes with no alarm before the next change or the end of the stream."""
    mean_delay: float
    """The survey's delay: the mean over all detected changes, in rows."""


def detection(changes: ArrayLike, alarms: ArrayLike, max_delay: int = MAX_DELAY) -> Detection:
    """Score a drift detector's alarms against the true change points.

    Parameters
    ----------
    changes
        The indices of the rows at which the concept changed.
    alarms
        The indices of the rows at which the detector raised an alarm.
    max_delay
        The largest number of rows between a change and an alarm that counts as a true positive.

    Examples
    --------
    >>> result = detection([1000, 2000], [500, 1050, 1100, 2300, 2900], max_delay=200)
    >>> result.true_positives, result.false_positives, result.misses, result.delay
    (1, 4, 1, 50.0)
    """
    check_number("max_delay", max_delay)
    change_rows, alarm_rows = np.unique(np.asarray(changes, float)), np.unique(np.asarray(alarms, float))
    next_alarm_rows = np.append(alarm_rows, np.inf)[np.searchsorted(alarm_rows, change_rows)]
    is_detected = next_alarm_rows < np.append(change_rows[1:], np.inf)
    delays = (next_alarm_rows - change_rows)[is_detected]
    true_positive_delays = delays[delays <= max_delay]
    true_positives, alarm_count, change_count = len(true_positive_delays), len(alarm_rows), len(change_rows)
    return Detection(
        true_positives=true_positives,
        false_positives=alarm_count - true_positives,
        misses=change_count - true_positives,
        precision=float(divide_or_nan(true_positives, alarm_count)),
        recall=float(divide_or_nan(true_positives, change_count)),
        f1=float(divide_or_nan(2 * true_positives, alarm_count + change_count)),
        delay=compute_nanmean(true_positive_delays),
        false_positive_share=float(divide_or_nan(alarm_count - len(delays), alarm_count)),
        false_negative_share=float(divide_or_nan(change_count - len(delays), change_count)),
        mean_delay=compute_nanmean(delays),
    )
