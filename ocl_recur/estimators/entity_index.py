"""The entity of each row, from `group_by` or by inference, and the check that time increases within each series."""

import copy
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ocl_recur.estimators.entity_table import KEY_SEPARATOR, EntityTable, format_key, format_name
from ocl_recur.estimators.group_inference import GroupInference
from ocl_recur.preprocessing.input_batch import NUMERIC_DTYPE_KINDS, InputBatch, to_unix_seconds
from ocl_recur.preprocessing.tokenization import to_records
from ocl_recur.preprocessing.value_parser import (
    CATEGORY_TYPES,
    UnixTime,
    ValueParser,
    flatten_record,
    get_natural_sort_key,
    is_nested,
)
from ocl_recur.state import Stateful

TIME_SEARCH_ROWS = 16  # a stream with no date in these first rows has no time column
RECORD_SLICE_ROWS = 128  # converted to dicts at once
MIN_ORDERED_STEPS = 16  # regular steps forward that establish a series, and steps back that establish a reversed one
INTERVAL_TOLERANCE = 0.12  # relative, since months differ in length
# Where daylight saving time ends, a local clock without a time zone goes back by an hour, at night, in these months.
CLOCK_CHANGE_SECONDS, LAST_CLOCK_CHANGE_HOUR, CLOCK_CHANGE_MONTHS = 3600, 3, (3, 4, 9, 10, 11)


class TimeOrder(Stateful, tag="time-order"):
    """Tells a series whose time runs backwards from a table that merely has a date among its features."""

    def __init__(self, is_series: bool) -> None:
        self.is_series = is_series
        self.forward_count = self.regular_count = self.backward_count = 0
        self.interval = self.last_time = math.nan

    def accept_step(self, previous_time: float, time: float) -> bool:
        """Record the step between two rows of one series, and return False if it is an error."""
        interval = time - previous_time
        if interval > 0:
            self.forward_count += 1
            self.regular_count += abs(interval - self.interval) < INTERVAL_TOLERANCE * interval
            self.interval = interval
        elif interval < 0 and not _is_clock_change(previous_time, time):
            is_regular = not self.backward_count and self.regular_count >= max(
                MIN_ORDERED_STEPS, self.forward_count / 2
            )
            self.backward_count += 1
            is_reversed = not self.forward_count and self.backward_count >= MIN_ORDERED_STEPS
            return not (self.is_series or is_regular or is_reversed)
        return True


class EntityIndex(Stateful, tag="entity-index"):
    """Assigns `Rows.entity`. If `uses_time`, as in regression, it also infers the group and checks the time order."""

    def __init__(self, group_by: Any, uses_time: bool) -> None:
        self.group_columns = parse_group_by(group_by)
        """The columns that the user named."""
        self.table = EntityTable(self.group_columns)
        self.infers_group = group_by is None
        self.inference: GroupInference | None = None
        self.time_column: Hashable = None
        self.remaining_search_rows = TIME_SEARCH_ROWS * uses_time
        self.time_order: TimeOrder | None = None

    @property
    def is_active(self) -> bool:
        return bool(self.group_columns or self.remaining_search_rows or self.time_order)

    @property
    def has_groups(self) -> bool:
        return bool(self.table.columns or self.inference)

    def add_group_columns(self, feature_names: list[Any]) -> list[Hashable]:
        """Return the names of all input columns, given those that `drop_group_columns` leaves."""
        names: list[Any] = list(dict.fromkeys([*self.group_columns, *feature_names])) if feature_names else []
        return sorted(names) if self.group_columns and all(isinstance(name, int) for name in names) else names

    def drop_group_columns(self, batch: InputBatch) -> InputBatch:
        """Return `batch` without the columns of `group_by`, which are no features unless there is no other one."""
        if not self.group_columns:
            return batch
        if isinstance(batch.data, list):
            return InputBatch([self.drop_group_values(record) for record in batch.data])
        if not isinstance(batch.data, pd.DataFrame) and (batch.is_sparse or batch.data.ndim != 2):
            raise ValueError("with group_by, X must be a data frame, a list of dicts or an array with two dimensions")
        frame = pd.DataFrame(batch.data)
        self._check_group_columns(frame.columns)
        return InputBatch.from_rows(
            frame.drop(columns=[*self.group_columns]) if batch.width > len(self.group_columns) else frame
        )

    def drop_group_values(self, x: Any) -> Mapping:
        """Like `drop_group_columns`, for one row."""
        record = x if type(x) is dict else next(_iter_records(InputBatch.from_row(x)))
        if not all(name in record for name in self.group_columns) and record:
            self._check_group_columns(record := flatten_record(record))
        return {name: value for name, value in record.items() if name not in self.group_columns} or record

    def find_entities(self, batch: InputBatch, parser: ValueParser) -> np.ndarray | None:
        """Return the id of each row's entity, or `UNKNOWN_ENTITY`. Return None if the stream has no groups."""
        if self.inference is None:
            return (
                np.array([*map(self.table.get_entity, self._read_keys(batch))], np.int64)
                if self.table.columns
                else None
            )
        entities = []
        for record in _iter_records(batch):
            time = _parse_time(self.time_column, record.get(self.time_column), parser)
            table = self.inference.decide(time) or self.inference.select_candidates(record, time)[1]
            entities.append(table.get_entity(table.get_key(record)) if table and table.columns else 0)
        return np.array(entities, np.int64)

    def add_rows(self, batch: InputBatch, parser: ValueParser, start_row: int) -> np.ndarray | None:
        """Record the new rows of the stream, and return their entities like `find_entities`.

        Raise `ValueError`, and record nothing, if time runs backwards in a series or if the group is ambiguous.
        """
        if not len(batch):
            return None
        is_undecided = self.remaining_search_rows or self.inference
        index = copy.deepcopy(self) if is_undecided and len(batch) > 1 else self
        entities = index._add_undecided_rows(batch, parser, start_row) if is_undecided else []
        if len(entities) < len(batch):
            entities += index._add_decided_rows(batch[len(entities) : len(batch)], parser, start_row + len(entities))
        vars(self).update(vars(index))
        return np.array(entities, np.int64) if self.has_groups or any(entities) else None

    def clear_times(self) -> None:
        """Accept rows of any time again, such as corrected ones after a rollback."""
        self.table.clear_times()
        if self.time_order is not None:
            self.time_order.last_time = math.nan

    def erase_keys(self, get_delete_mask: Callable[[np.ndarray], np.ndarray]) -> None:
        """Erase the values of deleted rows. An inference that is under way starts again."""
        self.table.erase_keys(get_delete_mask)
        if self.inference is not None:
            self.inference, self.time_order, self.remaining_search_rows = None, None, TIME_SEARCH_ROWS

    def _add_undecided_rows(self, batch: InputBatch, parser: ValueParser, start_row: int) -> list[int]:
        """Add rows until the time column and the group are known, and return their entities."""
        entities: list[int] = []
        if (isinstance(batch.data, np.ndarray) and batch.data.dtype.kind in NUMERIC_DTYPE_KINDS) or batch.is_sparse:
            self.remaining_search_rows = 0
        for row_index, record in enumerate(
            _iter_records(batch) if self.remaining_search_rows or self.inference else (), start_row
        ):
            if self.remaining_search_rows:
                self._search_time_column(record, parser)
            if self.inference is None:
                if not self.remaining_search_rows:
                    break
                entities.append(self.table.add_row(self.table.get_key(record), math.nan, row_index))
                continue
            time = _parse_time(self.time_column, record.get(self.time_column), parser)
            if table := self.inference.decide(time):
                self.table, self.inference = table, None
                self.time_order = TimeOrder(is_series=True) if table.columns else self.time_order
                break
            candidates, table = self.inference.select_candidates(record, time)
            if not (table or (candidates and time <= self.inference.max_time)):
                self.time_order = self._check_time_order([""], [time])
            if time == time:
                self.inference.add_row(candidates, record, time, row_index)
            entities.append(max(table.get_entity(table.get_key(record)), 0) if table else 0)
        return entities

    def _search_time_column(self, record: Mapping, parser: ValueParser) -> None:
        """Take the first of the record's dates as the time, as the feature encoder does."""
        self.remaining_search_rows -= 1
        if names := [name for name, value in record.items() if not math.isnan(_parse_time(name, value, parser))]:
            self.time_column, self.remaining_search_rows = min(names, key=get_natural_sort_key), 0
            others = [value for name, value in record.items() if name != self.time_column]
            has_only_series = not others or (len(others) == 1 and isinstance(others[0], CATEGORY_TYPES))
            self.time_order = TimeOrder(bool(self.group_columns) or (has_only_series and self.infers_group))
            self.inference = GroupInference(record, self.time_column) if self.infers_group else None

    def _add_decided_rows(self, batch: InputBatch, parser: ValueParser, start_row: int) -> list[int]:
        keys = self._read_keys(batch) if self.table.columns else [""] * len(batch)
        times = [math.nan] * len(batch)
        if self.time_order is not None:
            times = _read_times(batch, self.time_column, parser)
            self.time_order = self._check_time_order(keys, times)
        if not self.table.columns:
            return [0] * len(batch)
        return list(map(self.table.add_row, keys, times, range(start_row, start_row + len(batch))))

    def _check_time_order(self, keys: Sequence[str], times: Sequence[float]) -> TimeOrder:
        """Return `time_order` as it is after these rows, or raise `ValueError`."""
        order: Any = copy.copy(self.time_order)
        last_times = {} if self.table.columns else {"": order.last_time}
        for key, time in zip(keys, times, strict=True):
            if time == time:
                previous_time = last_times[key] if key in last_times else self.table.get_last_time(key)
                if not order.accept_step(previous_time, time):
                    series = f" in the series {format_name(key)!r}" if self.table.columns else ""
                    raise ValueError(
                        f"time runs backwards{series}: {self.time_column!r} is {_to_datetime(time)} after "
                        f"{_to_datetime(previous_time)}. Sort the rows by time (--time sorts a file), or set group_by "
                        "(--group-by) to the columns that tell the series apart"
                    )
                last_times[key] = order.last_time = time
        return order

    def _read_keys(self, batch: InputBatch) -> list[str]:
        if isinstance(batch.data, list):
            return [self.table.get_key(_flatten_if_lacking(record, self.table.columns)) for record in batch.data]
        frame, columns = pd.DataFrame(batch.data), []
        self._check_group_columns(frame.columns)
        for name in self.table.columns:
            codes, values = pd.factorize(frame[name], use_na_sentinel=False)
            columns.append(np.array([format_key(name, value) for value in values.tolist()], object)[codes])
        return list(map(KEY_SEPARATOR.join, zip(*columns, strict=True)))

    def _check_group_columns(self, names: Collection[Hashable]) -> None:
        if missing_names := [name for name in self.table.columns if name not in names]:
            raise ValueError(f"X has no column {missing_names[0]!r}, which tells the entities apart (group_by)")


def parse_group_by(group_by: Any) -> tuple[Hashable, ...]:
    """Return the argument `group_by` as a tuple of column names, or raise `TypeError`."""
    names = () if group_by is None else tuple(group_by) if isinstance(group_by, list | tuple) else (group_by,)
    if not all(isinstance(name, str | int) for name in names):
        raise TypeError(f"group_by must be a column name or a list of column names; got {group_by!r:.60}")
    return tuple(dict.fromkeys(names))


def _flatten_if_lacking(record: Mapping, names: Collection[Hashable]) -> Mapping:
    return record if all(name in record for name in names) else flatten_record(record)


def _iter_records(batch: InputBatch) -> Iterator[Mapping]:
    """Yield each row as a flat dict. Rows are converted in slices, because the caller may need only the first few."""
    names = range(batch.width) if isinstance(batch.data, np.ndarray) else batch.names or ()
    for start in range(0, len(batch), RECORD_SLICE_ROWS):
        for record in to_records(batch[start : start + RECORD_SLICE_ROWS], names):
            yield flatten_record(record) if any(map(is_nested, record.values())) else record


def _parse_time(name: Hashable, value: Any, parser: ValueParser) -> float:
    """Return `value` in Unix seconds, or NaN if it is no date."""
    time = parser.parse_feature(name, value)
    return float(time) if isinstance(time, UnixTime) else math.nan


def _read_times(batch: InputBatch, name: Any, parser: ValueParser) -> list[float]:
    if isinstance(batch.data, pd.DataFrame) and name in batch.data:
        if (column := batch.data[name]).dtype.kind == "M":
            return to_unix_seconds(column).tolist()
        return [_parse_time(name, value, parser) for value in column.tolist()]
    records = batch.data if isinstance(batch.data, list) else _iter_records(batch)
    return [_parse_time(name, _flatten_if_lacking(record, [name]).get(name), parser) for record in records]


def _to_datetime(time: float) -> Any:
    return np.datetime64(int(time), "s").item()


def _is_clock_change(previous_time: float, time: float) -> bool:
    date = _to_datetime(time)
    return (
        previous_time - time < CLOCK_CHANGE_SECONDS
        and getattr(date, "month", None) in CLOCK_CHANGE_MONTHS
        and date.hour <= LAST_CLOCK_CHANGE_HOUR
    )
