"""The regular grid of a stream's timestamps, and its seasonal periods."""

import numpy as np

from ocl_recur.core.jit import kernel
from ocl_recur.metrics.seasonality import season_of

SECONDS_PER_DAY = 86_400
DAYS_PER_YEAR = 365.2425
SECONDS_PER_MONTH = DAYS_PER_YEAR / 12 * SECONDS_PER_DAY
WEEKDAY_YEAR_DAYS = 364  # the multiple of a week that is nearest to a year
MAX_PERIOD_TICKS = 2048  # several cycles must fit in a series' window
PERIOD_TOLERANCE = 0.1  # relative change of a period that counts as the same one
STEP_TOLERANCE = 0.12  # in steps; covers jitter, and months of unequal length
MIN_SINGLE_STEP_FRACTION = 0.2  # of the intervals; the others may be gaps
MIN_ON_GRID_FRACTION = 0.85  # of the intervals, which must be a positive multiple of the step


def detect_step(intervals: np.ndarray, current_step: float) -> float:
    """Return the grid step in seconds that explains `intervals`, or 0 if they are irregular.

    `current_step` is kept while it fits. A step of whole months is returned as a multiple of `SECONDS_PER_MONTH`.

    >>> detect_step(np.array([60.0, 60, 180, 60]), 0), detect_step(np.array([3.0, 40, 0, 11, 7]), 0)
    (60.0, 0.0)
    """
    positive = intervals[intervals > 0]
    if not len(positive):
        return 0.0
    is_short = positive <= np.quantile(positive, MIN_SINGLE_STEP_FRACTION, method="lower") * (1 + 2 * STEP_TOLERANCE)
    step = float(np.quantile(positive[is_short], 0.5, method="lower"))
    month_count = round(step / SECONDS_PER_MONTH)
    is_weekly = len(positive) > 1 and not (positive % (7 * SECONDS_PER_DAY)).any()
    if month_count and abs(step / SECONDS_PER_MONTH - month_count) < STEP_TOLERANCE and not is_weekly:
        step = month_count * SECONDS_PER_MONTH
    is_similar = abs(step - current_step) < STEP_TOLERANCE / 4 * step and is_monthly(step) == is_monthly(current_step)
    step = current_step if is_similar else step
    step_counts = intervals / step
    is_on_grid = (abs(step_counts - step_counts.round()) < STEP_TOLERANCE) & (step_counts > 0.5)
    return step if is_on_grid.mean() >= MIN_ON_GRID_FRACTION else 0.0


@kernel
def is_monthly(step: float) -> bool:
    return (
        step > 0
        and abs(step / SECONDS_PER_MONTH - np.rint(step / SECONDS_PER_MONTH)) < 1e-12 * step / SECONDS_PER_MONTH
    )


@kernel
def compute_tick(time: float, step: float, anchor_time: float) -> int:
    """Return the index of the grid point nearest to `time`. `anchor_time` is any point of the grid."""
    return int(np.floor((time - anchor_time % step) / step + 0.5))


def get_calendar_periods(step: float) -> list[int]:
    """Return the two shortest of the day, the week and the year that span several steps, in ticks.

    >>> get_calendar_periods(1800), get_calendar_periods(SECONDS_PER_DAY), get_calendar_periods(SECONDS_PER_MONTH)
    ([48, 336], [7, 364], [12])
    """
    durations = np.array([1, 7, WEEKDAY_YEAR_DAYS]) * SECONDS_PER_DAY
    periods = np.rint(durations / step).astype(int).tolist() if step else []
    return [period for period in periods if 1 < period <= MAX_PERIOD_TICKS][:2]


def detect_periods(values: np.ndarray, calendar_periods: list[int], known_periods: list[int]) -> list[int]:
    """Return up to two seasonal periods in ticks, in increasing order.

    They are `calendar_periods`, unless `values`, one series with NaN for its gaps, shows a different one.
    """
    periods, strongest_period = calendar_periods, season_of(values)
    if strongest_period and strongest_period <= MAX_PERIOD_TICKS:
        is_explained = any(abs(strongest_period - period) <= 0.02 * period for period in periods) or (
            bool(periods) and strongest_period % periods[0] == 0
        )
        periods = periods if is_explained else sorted({strongest_period, *periods[:1]})
    if len(periods) == 1 and len(values) >= periods[0]:
        cycles = values[len(values) % periods[0] :].reshape(-1, periods[0])
        period_in_cycles = season_of(np.nansum(cycles, axis=1) / np.isfinite(cycles).sum(axis=1).clip(1))
        second_period = period_in_cycles * periods[0] if period_in_cycles else season_of(values[-3 * periods[0] :])
        periods = sorted({*periods, second_period} if second_period and second_period <= MAX_PERIOD_TICKS else periods)
    is_known = all(np.isclose(known_periods, period, rtol=PERIOD_TOLERANCE).any() for period in periods)
    return known_periods if is_known and len(periods) < len(known_periods) else periods
