"""The recent values of every series, and the recent rows from which training examples are built."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import kernel, row_kernel
from ocl_recur.forecasting.lag_features import (
    LAG_FEATURE_COUNT,
    create_scratch,
    find_origin,
    get_value,
    write_lag_features,
)
from ocl_recur.forecasting.time_grid import compute_tick
from ocl_recur.rows import MAX_ENTITIES
from ocl_recur.state import Stateful

MAX_WINDOW_TICKS = 8192  # per series: almost a year of hourly rows
MAX_TOTAL_TICKS = 2**24  # of all series together, at 12 bytes each
MAX_ROWS = 2**17
INITIAL_CAPACITY = 32  # ticks and rows
INTERVAL_COUNT = 256  # recent intervals between timestamps, from which the grid is detected
INPUT_AVERAGE_ROWS = 8
INPUT_CHANGE_COUNT = 3  # features per lagged input: its change since the origin, the last cycle and its recent mean
MEAN_SCALE_RATE = 0.002  # per row of a series
MAX_SCALE_RATIO = 8.0  # between a series' long-run scale and its current one
NO_TICK = -(2**52)  # before any tick, and exact as a float
MAX_TICK = 2**50


class SeriesColumn(IntEnum):
    """Columns of `SeriesHistory.series`."""

    ENTITY = 0  # -1 for a free slot
    FIRST_TICK = 1
    LAST_TICK = 2
    LAST_LABELLED_TICK = 3
    LAST_TIME = 4
    LAST_ROW = 5
    MEAN_SCALE = 6
    SCALE_COUNT = 7


class RowColumn(IntEnum):
    """Columns of `SeriesHistory.rows`. A table of entries has those up to `TARGET`."""

    ROW_INDEX = 0  # -1 for a free slot
    ENTITY = 1
    TIME = 2  # seconds on the local clock, or NaN
    WEIGHT = 3  # 0 without a label
    TARGET = 4
    TICK = 5
    HORIZON = 6  # ticks since the series' last known value when the row arrived; 0 if there was none
    PREVIOUS_ROW = 7  # of the same series
    PREDICTION = 8  # the final one, when the row arrived
    MIXTURE = 9  # the prediction of the pool's concepts


class Counter(IntEnum):
    """Indices into `SeriesHistory.counters`."""

    STEP = 0  # seconds per tick, or 0 if each row of a series is a tick
    ANCHOR_TIME = 1
    FIRST_TIME = 2
    NEXT_ROW = 3
    INTERVAL_COUNT = 4
    INTERVAL_TIME = 5  # the timestamp at which the last interval ended


class Reference(IntEnum):
    """Columns that relate an example's features to the series' unit."""

    LAST_VALUE = 0  # NaN if the series has no value yet
    SCALE = 1
    MEAN_SCALE = 2
    HORIZON = 3


class InputKind(IntEnum):
    STATIC = 0  # it has not changed within a series, and is hidden: it would only let the model memorize each series
    VARYING = 1
    LAGGED = 2  # its changes are features too


class Shortage(IntEnum):
    """What must grow before an entry can be appended."""

    NONE = 0
    SERIES = 1
    WINDOW = 2
    ROWS = 3


ENTRY_WIDTH, REFERENCE_WIDTH = RowColumn.TARGET + 1, len(Reference)


class Examples(NamedTuple):
    features: np.ndarray
    """The lag features, and then each input followed by its changes if it is lagged."""
    references: np.ndarray


class SeriesHistory(Stateful, tag="series-history"):
    """Ring buffers of each series' values by tick, and of all series' rows by stream index.

    A tick is one step of the time grid, so that a gap shifts no season. The buffers grow on demand, and each series'
    window shrinks as the series multiply.
    """

    def __init__(self) -> None:
        self.series = np.full((1, len(SeriesColumn)), -1.0)
        self.values = np.full((1, INITIAL_CAPACITY), np.nan)
        self.tick_rows = np.zeros((1, INITIAL_CAPACITY), np.uint32)
        """The low bits of the stream index of each value's row."""
        self.rows = np.full((INITIAL_CAPACITY, len(RowColumn)), -1.0)
        self.inputs = np.empty((INITIAL_CAPACITY, 0))
        self.input_kinds = np.empty(0, np.int64)
        self.lagged_input_count = 0
        self.intervals = np.full(INTERVAL_COUNT, np.nan)
        self.counters = np.array([0, 0, np.nan, 0, 0, np.nan])
        self.periods = np.zeros(2, np.int64)
        """The seasonal periods in ticks; 0 for none."""

    @property
    def step(self) -> float:
        return float(self.counters[Counter.STEP])

    @property
    def feature_count(self) -> int:
        return LAG_FEATURE_COUNT + len(self.input_kinds) + INPUT_CHANGE_COUNT * self.lagged_input_count

    def add_inputs(self, is_lagged: np.ndarray) -> None:
        """Add input columns, which are missing in the stored rows."""
        self.input_kinds = np.append(self.input_kinds, np.where(is_lagged, InputKind.LAGGED, InputKind.STATIC))
        self.lagged_input_count += int(is_lagged.sum())
        self.inputs = np.pad(self.inputs, ((0, 0), (0, len(is_lagged))), constant_values=np.nan)

    def append_entries(self, entries: np.ndarray, inputs: np.ndarray, is_stream: bool) -> Examples:
        """Return the example of each new row, and if `is_stream` append each entry after that."""
        examples, start = self._allocate_examples(len(entries)), 0
        while True:
            start, shortage = _append_entries(self._get_arrays(), entries, inputs, is_stream, start, *examples)
            if shortage == Shortage.NONE:
                return examples
            if shortage == Shortage.ROWS:
                self._grow_rows()
            else:
                self._resize_values(
                    *(np.array(self.values.shape) * ((2, 1) if shortage == Shortage.SERIES else (1, 2)))
                )

    def build_examples(self, slots: np.ndarray, horizons: np.ndarray) -> Examples:
        """Return the examples of the stored rows in `slots`, each as it was known `horizons` ticks before."""
        examples = self._allocate_examples(len(slots))
        _build_examples(self._get_arrays(), slots, horizons, *examples)
        return examples

    def record_predictions(self, row_indices: np.ndarray, predictions: np.ndarray, mixture: np.ndarray) -> None:
        """Store the final and the mixture's prediction with each row, unless its index is -1."""
        _record_predictions(self.rows, row_indices, predictions.copy(), mixture.copy())

    def count_earlier_ticks(self, slots: np.ndarray) -> np.ndarray:
        """Return how many ticks of its series' window precede each of the rows in `slots`."""
        series = self.series[self.rows[slots, RowColumn.ENTITY].astype(np.int64) % MAX_ENTITIES]
        oldest_ticks = series[:, SeriesColumn.LAST_LABELLED_TICK] - self.values.shape[1] + 1
        return self.rows[slots, RowColumn.TICK] - np.maximum(series[:, SeriesColumn.FIRST_TICK], oldest_ticks)

    def find_slots(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the slot in `rows` of each row that is still stored."""
        slots = row_indices % len(self.rows)
        return slots[self.rows[slots, RowColumn.ROW_INDEX] == row_indices]

    def get_ordered_slots(self) -> np.ndarray:
        """Return the slots of all stored rows, oldest first."""
        order = np.argsort(self.rows[:, RowColumn.ROW_INDEX], kind="stable")
        return order[self.rows[order, RowColumn.ROW_INDEX] >= 0]

    def get_longest_series(self) -> np.ndarray:
        """Return the stored values of the series that spans the most ticks, with NaN for its gaps."""
        first_ticks, last_ticks = self.series[:, [SeriesColumn.FIRST_TICK, SeriesColumn.LAST_LABELLED_TICK]].T
        spans = np.where(self.series[:, SeriesColumn.ENTITY] >= 0, last_ticks - first_ticks + 1, 0)
        slot, width = spans.argmax(), self.values.shape[1]
        return self.values[
            slot, (int(last_ticks[slot]) + np.arange(1 - int(np.clip(spans[slot], 0, width)), 1)) % width
        ]

    def set_step(self, step: float) -> None:
        """Move the stored rows to a grid of `step` seconds."""
        slots = self.get_ordered_slots()
        rows, inputs, intervals, counters = self.rows[slots], self.inputs[slots], self.intervals, self.counters.copy()
        self.series[:], self.rows[:], self.intervals, self.periods = -1, -1, intervals.copy(), 0 * self.periods
        self.counters[[Counter.STEP, Counter.NEXT_ROW]] = step, 0
        self.counters[Counter.ANCHOR_TIME] = np.nan_to_num(counters[Counter.INTERVAL_TIME])
        self.append_entries(np.ascontiguousarray(rows[:, :ENTRY_WIDTH]), inputs, is_stream=True)
        self.intervals, self.counters[Counter.NEXT_ROW :] = intervals, counters[Counter.NEXT_ROW :]
        slots = rows[:, RowColumn.ROW_INDEX].astype(np.int64) % len(self.rows)
        for column in (RowColumn.HORIZON, RowColumn.PREDICTION, RowColumn.MIXTURE):
            self.rows[slots, column] = rows[:, column]

    def _get_arrays(self) -> tuple[np.ndarray, ...]:
        return (
            *(self.series, self.values, self.tick_rows, self.rows, self.inputs),
            *(self.input_kinds, self.intervals, self.counters, self.periods),
        )

    def _allocate_examples(self, count: int) -> Examples:
        return Examples(np.empty((count, self.feature_count)), np.full((count, REFERENCE_WIDTH), np.nan))

    def _grow_rows(self) -> None:
        slots = self.get_ordered_slots()
        rows, inputs = self.rows[slots], self.inputs[slots]
        self.rows = np.full((2 * len(self.rows), len(RowColumn)), -1.0)
        self.inputs = np.zeros((len(self.rows), inputs.shape[1]))
        slots = rows[:, RowColumn.ROW_INDEX].astype(np.int64) % len(self.rows)
        self.rows[slots], self.inputs[slots] = rows, inputs

    def _resize_values(self, series_capacity: int, width: int) -> None:
        """Keep each series' latest ticks in a window of `width`, or of less if `MAX_TOTAL_TICKS` requires it."""
        width = min(width, MAX_TOTAL_TICKS // series_capacity)
        values = np.full((series_capacity, width), np.nan)
        tick_rows = np.zeros((series_capacity, width), np.uint32)
        slots, old_width = np.arange(len(self.series)), self.values.shape[1]
        last_ticks = self.series[:, SeriesColumn.LAST_LABELLED_TICK].astype(np.int64)
        if width == old_width:
            values[slots], tick_rows[slots] = self.values, self.tick_rows
        for lag in range(0 if width == old_width else min(width, old_width)):
            source, target = (slots, (last_ticks - lag) % old_width), (slots, (last_ticks - lag) % width)
            values[target], tick_rows[target] = self.values[source], self.tick_rows[source]
        self.series = np.pad(self.series, ((0, series_capacity - len(slots)), (0, 0)), constant_values=-1)
        self.values, self.tick_rows = values, tick_rows


@kernel
def _record_predictions(
    rows: np.ndarray, row_indices: np.ndarray, predictions: np.ndarray, mixture: np.ndarray
) -> None:
    for i in range(len(row_indices)):
        row = rows[int(row_indices[i]) & (len(rows) - 1)]
        if row[RowColumn.ROW_INDEX] == row_indices[i]:
            row[RowColumn.PREDICTION], row[RowColumn.MIXTURE] = predictions[i], mixture[i]


@row_kernel
def _bound_mean_scale(mean_scale: float, scale: float) -> float:
    return min(max(mean_scale, scale / MAX_SCALE_RATIO), scale * MAX_SCALE_RATIO)


@row_kernel
def _find_tick_row(arrays: tuple, slot: int, tick: int) -> int:
    """Return the slot in `rows` of a series' labelled row at `tick`, or -1."""
    series, _, tick_rows, rows = arrays[:4]
    row_slot = tick_rows[slot, tick & (tick_rows.shape[1] - 1)] & (len(rows) - 1)
    is_stored = rows[row_slot, RowColumn.TICK] == tick and (
        rows[row_slot, RowColumn.ENTITY] == series[slot, SeriesColumn.ENTITY]
    )
    return row_slot if is_stored else -1


@row_kernel
def _write_example(
    arrays: tuple,
    slot: int,
    tick: int,
    origin: int,
    previous_row: int,
    time: float,
    x: np.ndarray,
    scratch: np.ndarray,
    features: np.ndarray,
    reference: np.ndarray,
) -> None:
    """Write the example of `tick` from the series' last value up to `origin`, or nothing if it has none.

    The inputs' recent mean ends at the row `previous_row`, or at the origin's if that is -1.
    """
    series, values, _, rows, inputs, input_kinds, _, counters, periods = arrays
    window, last_tick = values[slot], int(series[slot, SeriesColumn.LAST_LABELLED_TICK])
    oldest_tick, origin = last_tick - len(window) + 1, min(origin, last_tick)
    origin = find_origin(window, (oldest_tick, origin), series[slot, SeriesColumn.MEAN_SCALE])
    last_value = get_value(window, (oldest_tick, last_tick), origin)
    if last_value != last_value:
        return
    mean_scale, age = series[slot, SeriesColumn.MEAN_SCALE], time - counters[Counter.FIRST_TIME]
    scale = write_lag_features(window, (oldest_tick, origin), tick, time, age, periods, mean_scale, scratch, features)
    reference[Reference.LAST_VALUE], reference[Reference.SCALE] = last_value, scale
    reference[Reference.MEAN_SCALE] = _bound_mean_scale(mean_scale or scale, scale)
    reference[Reference.HORIZON] = tick - origin
    origin_slot = _find_tick_row(arrays, slot, origin)
    cycle_slot = _find_tick_row(arrays, slot, tick + (origin - tick) // periods[0] * periods[0]) if periods[0] else -1
    if previous_row < 0 <= origin_slot:
        previous_row = int(rows[origin_slot, RowColumn.ROW_INDEX])
    recent_slots, recent_count = scratch[0], 0
    while recent_count < INPUT_AVERAGE_ROWS and previous_row >= 0:
        row_slot = previous_row & (len(rows) - 1)
        if rows[row_slot, RowColumn.ROW_INDEX] != previous_row:
            break
        recent_slots[recent_count], recent_count = row_slot, recent_count + 1
        previous_row = int(rows[row_slot, RowColumn.PREVIOUS_ROW])
    offset = LAG_FEATURE_COUNT
    for j in range(len(x)):
        features[offset], offset = np.nan if input_kinds[j] == InputKind.STATIC else x[j], offset + 1
        if input_kinds[j] == InputKind.LAGGED:
            total, count = 0.0, 0
            for k in range(recent_count):
                value = inputs[int(recent_slots[k]), j]
                if value == value:
                    total, count = total + value, count + 1
            features[offset] = x[j] - inputs[origin_slot, j] if origin_slot >= 0 else np.nan
            features[offset + 1] = x[j] - inputs[cycle_slot, j] if cycle_slot >= 0 else np.nan
            features[offset + 2] = x[j] - total / count
            offset += INPUT_CHANGE_COUNT


@kernel
def _build_examples(
    arrays: tuple, row_slots: np.ndarray, horizons: np.ndarray, features: np.ndarray, references: np.ndarray
) -> None:
    series, _, _, rows, inputs = arrays[:5]
    scratch = create_scratch()
    for i in range(len(row_slots)):
        row = rows[row_slots[i]]
        slot, tick = int(row[RowColumn.ENTITY]) % MAX_ENTITIES, int(row[RowColumn.TICK])
        if row[RowColumn.WEIGHT] > 0 and horizons[i] and series[slot, SeriesColumn.ENTITY] == row[RowColumn.ENTITY]:
            previous_row = int(row[RowColumn.PREVIOUS_ROW]) if horizons[i] == row[RowColumn.HORIZON] else -1
            time, x = row[RowColumn.TIME], inputs[row_slots[i]]
            origin = tick - horizons[i]
            _write_example(arrays, slot, tick, origin, previous_row, time, x, scratch, features[i], references[i])


@row_kernel
def _find_shortage(arrays: tuple, entry: np.ndarray, tick: int, is_known_series: bool) -> int:
    series, values, _, rows = arrays[:4]
    slot, row_index = int(entry[RowColumn.ENTITY]) % MAX_ENTITIES, int(entry[RowColumn.ROW_INDEX])
    if slot >= len(series):
        return Shortage.SERIES.value
    max_width = min(MAX_WINDOW_TICKS, MAX_TOTAL_TICKS // len(series))
    if is_known_series and values.shape[1] < min(tick - series[slot, SeriesColumn.FIRST_TICK] + 1, max_width):
        return Shortage.WINDOW.value
    stored_index = rows[row_index & (len(rows) - 1), RowColumn.ROW_INDEX]
    if stored_index >= 0 and stored_index != row_index and len(rows) < min(MAX_WINDOW_TICKS * len(series), MAX_ROWS):
        return Shortage.ROWS.value
    return Shortage.NONE.value


@row_kernel
def _record_interval(intervals: np.ndarray, counters: np.ndarray, previous_time: float, time: float) -> None:
    """Record one interval per timestamp, so that a gap in many series at once counts once, and each irregular one."""
    if time <= previous_time or (time > previous_time and time != counters[Counter.INTERVAL_TIME]):
        intervals[int(counters[Counter.INTERVAL_COUNT]) % len(intervals)] = time - previous_time
        counters[Counter.INTERVAL_COUNT] += 1
        counters[Counter.INTERVAL_TIME] = time


@row_kernel
def _update_mean_scale(state: np.ndarray, scale: float) -> None:
    if scale > 0:
        state[SeriesColumn.SCALE_COUNT] += 1
        mean_scale = state[SeriesColumn.MEAN_SCALE]
        mean_scale += max(1 / state[SeriesColumn.SCALE_COUNT], MEAN_SCALE_RATE) * (scale - mean_scale)
        state[SeriesColumn.MEAN_SCALE] = _bound_mean_scale(mean_scale, scale)


@row_kernel
def _store_value(arrays: tuple, slot: int, tick: int, row_index: int, value: float) -> None:
    series, values, tick_rows = arrays[:3]
    last_tick, width = int(series[slot, SeriesColumn.LAST_LABELLED_TICK]), values.shape[1]
    for skipped_tick in range(max(last_tick + 1, tick - width), tick):
        values[slot, skipped_tick & (width - 1)] = np.nan
    if tick > last_tick - width:
        values[slot, tick & (width - 1)], tick_rows[slot, tick & (width - 1)] = value, row_index
        series[slot, SeriesColumn.LAST_LABELLED_TICK] = max(tick, last_tick)


@row_kernel
def _store_inputs(arrays: tuple, row_index: int, previous_row: int, x: np.ndarray) -> None:
    rows, inputs, input_kinds = arrays[3:6]
    slot, previous_slot = row_index & (len(rows) - 1), previous_row & (len(rows) - 1)
    has_previous_row = previous_row >= 0 and rows[previous_slot, RowColumn.ROW_INDEX] == previous_row
    for j in range(len(x)):
        if has_previous_row and input_kinds[j] == InputKind.STATIC and abs(x[j] - inputs[previous_slot, j]) > 0:
            input_kinds[j] = InputKind.VARYING.value
        inputs[slot, j] = x[j]


@kernel
def _append_entries(
    arrays: tuple,
    entries: np.ndarray,
    X: np.ndarray,
    is_stream: bool,
    start: int,
    features: np.ndarray,
    references: np.ndarray,
) -> tuple[int, int]:
    """Process the entries from `start` on, until one meets a `Shortage`. Return its index and that shortage."""
    series, _, _, rows, _, _, intervals, counters, _ = arrays
    scratch, step = create_scratch(), counters[Counter.STEP]
    for i in range(start, len(entries)):
        entry = entries[i]
        entity, time, row_index = entry[RowColumn.ENTITY], entry[RowColumn.TIME], int(entry[RowColumn.ROW_INDEX])
        slot, row = int(entity) % MAX_ENTITIES, rows[row_index & (len(rows) - 1)]
        is_known_series = entity >= 0 and slot < len(series) and series[slot, SeriesColumn.ENTITY] == entity
        is_new_row = not is_stream or row_index >= counters[Counter.NEXT_ROW]
        is_stored = not is_new_row and row[RowColumn.ROW_INDEX] == row_index
        has_time = step > 0 and abs(time) < step * MAX_TICK
        if not is_new_row and not (is_known_series and (is_stored or has_time)):
            continue
        if is_stored:
            tick = int(row[RowColumn.TICK])
        elif has_time:
            tick = compute_tick(time, step, counters[Counter.ANCHOR_TIME])
        else:
            tick = int(series[slot, SeriesColumn.LAST_TICK]) + 1 if is_known_series else 0
        if is_stream:
            shortage = _find_shortage(arrays, entry, tick, is_known_series)
            if shortage != Shortage.NONE.value:
                return i, shortage
        if is_known_series and not is_stored:
            is_next = is_new_row and tick > series[slot, SeriesColumn.LAST_TICK]
            previous_row = int(series[slot, SeriesColumn.LAST_ROW]) if is_next else -1
            _write_example(arrays, slot, tick, tick - 1, previous_row, time, X[i], scratch, features[i], references[i])
        if not is_stream:
            continue
        state = series[slot]
        if not is_known_series:
            state[SeriesColumn.ENTITY], state[SeriesColumn.FIRST_TICK] = entity, tick
            state[SeriesColumn.LAST_TICK] = state[SeriesColumn.LAST_LABELLED_TICK] = NO_TICK
            state[SeriesColumn.LAST_TIME], state[SeriesColumn.LAST_ROW] = np.nan, -1
            state[SeriesColumn.MEAN_SCALE] = state[SeriesColumn.SCALE_COUNT] = 0
        if not is_stored:  # a new row, or a label that was delayed for longer than its row was stored
            horizon = references[i, Reference.HORIZON]
            row[RowColumn.ROW_INDEX], row[RowColumn.ENTITY], row[RowColumn.TIME] = row_index, entity, time
            row[RowColumn.TICK], row[RowColumn.HORIZON] = tick, horizon if horizon == horizon else 0
            row[RowColumn.PREVIOUS_ROW] = state[SeriesColumn.LAST_ROW] if is_new_row else -1
            row[RowColumn.PREDICTION] = row[RowColumn.MIXTURE] = np.nan
            _store_inputs(arrays, row_index, int(state[SeriesColumn.LAST_ROW]), X[i])
            _update_mean_scale(state, references[i, Reference.SCALE])
        if is_new_row:
            _record_interval(intervals, counters, state[SeriesColumn.LAST_TIME], time)
            state[SeriesColumn.LAST_TICK] = max(tick, state[SeriesColumn.LAST_TICK])
            state[SeriesColumn.LAST_TIME], state[SeriesColumn.LAST_ROW] = time, row_index
            counters[Counter.NEXT_ROW] = row_index + 1
            if np.isnan(counters[Counter.FIRST_TIME]):
                counters[Counter.FIRST_TIME] = time
        else:
            references[i, Reference.LAST_VALUE] = np.nan
        row[RowColumn.WEIGHT], row[RowColumn.TARGET] = entry[RowColumn.WEIGHT], entry[RowColumn.TARGET]
        if entry[RowColumn.WEIGHT] > 0:
            _store_value(arrays, slot, tick, row_index, entry[RowColumn.TARGET])
    return len(entries), Shortage.NONE.value
