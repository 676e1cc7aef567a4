"""Forecasts from rolling origins during a run, which give the error and the intervals' coverage by horizon."""

from typing import Any

import numpy as np
import pandas as pd

from ocl_recur.estimators.entity_index import CLOCK_CHANGE_SECONDS
from ocl_recur.experiments.model_inputs import to_model_input
from ocl_recur.experiments.results.run_record import INVERSE_GOLDEN_RATIO
from ocl_recur.forecasting.time_grid import compute_tick, detect_step, get_calendar_periods
from ocl_recur.preprocessing.input_batch import InputBatch
from ocl_recur.preprocessing.value_parser import to_seconds
from ocl_recur.streams.chunks import Stream

INTERVAL_LEVELS = (0.1, 0.9)
MAX_ORIGINS = 24  # in the second half of the stream
DEFAULT_HORIZON = 12  # in steps: the minimum if the stream is long enough
MAX_HORIZON = 400
HISTORY_HORIZONS = 2  # the steps before an origin that the baseline and the plot use, in multiples of the horizon
MAX_STORED_ROWS, MAX_STORED_CELLS = 500_000, 5_000_000  # around all origins together
MAX_PLOTTED_SERIES = 3
SUMMED_COLUMNS = ["rows", "mae", "naive_mae", "coverage", "width"]


class HorizonBacktest:
    """At each of `origin_rows`, forecasts the following steps with the model as it is then.

    A step is one of the time grid, or a row if the stream has no regular and sorted timestamps.
    """

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.results: list[dict[str, Any]] = []
        """For each origin so far, the sums by horizon. The last one also has the series to plot."""
        self.times = _read_times(stream)
        time_step = detect_step(np.diff(np.unique(self.times)), 0) if len(self.times) else 0
        self.steps = np.arange(stream.rows)
        if time_step:
            unique_times, inverse = np.unique(self.times, return_inverse=True)
            self.steps = np.array([compute_tick(time, time_step, self.times[0]) for time in unique_times])[inverse]
        self.has_time_grid = bool(time_step)
        self.period = next(iter(get_calendar_periods(time_step)), 1)
        self.origin_rows, self.windows = np.empty(0, int), list[tuple[pd.DataFrame, np.ndarray]]()
        self._select_origins()

    def evaluate(self, model: Any, origin_row: int) -> None:
        """Forecast the rows from `origin_row` on, which the model has not received yet."""
        self.windows = self.windows or self._read_windows()
        origin_index = int(np.searchsorted(self.origin_rows, origin_row))
        (X, y), (start, end) = self.windows[origin_index], self.window_bounds[origin_index]
        known_end = origin_row - len(model._pending_labels.delayed_labels)
        if known_end <= 0 or not model._method.outputs:
            return
        entities = model._entity_index.find_entities(InputBatch.from_rows(X), model._parser)
        table = pd.DataFrame({"y": y, "entity": 0 if entities is None else entities}, np.arange(start, end))
        table["horizon"] = self.steps[start:end] - self.steps[known_end - 1]
        table["phase"] = table.horizon % self.period
        inputs = to_model_input(model, X.iloc[origin_row - start :], ())
        predictions = np.c_[model.predict_many(inputs), model.predict_quantiles_many(inputs, INTERVAL_LEVELS)]
        table[["y_pred", "lower", "upper"]] = np.r_[np.full((origin_row - start, 3), np.nan), predictions]
        for result in self.results:
            result.pop("series", None)
        sums, series = _sum_by_horizon(table, known_end), self._select_series(model, table)
        self.results.append({"sums": sums, "series": series, "group_by": model._entity_index.table.columns})

    def summarize(self) -> dict[str, Any] | None:
        """Return the `forecasts` entry of `metrics.json`, or None if no row was forecast."""
        if not self.results or not len(sums := np.concatenate([result["sums"] for result in self.results])):
            return None
        table = pd.DataFrame(sums[:, 1:], sums[:, 0].astype(int), SUMMED_COLUMNS).groupby(level=0).sum()
        table = table.div(table.rows, axis=0).assign(rows=table.rows.astype(int))
        return {
            "unit": "steps" if self.has_time_grid else "rows",
            "group_by": self.results[-1]["group_by"],
            "origins": len(self.results),
            "season": self.period,
            "levels": INTERVAL_LEVELS,
            "horizons": table.reset_index(names="horizon").to_dict("records"),
            "series": self.results[-1]["series"],
        }

    def _select_origins(self) -> None:
        """Choose the horizon and the origins, so that the rows around them fit in memory."""
        steps, step_count = self.steps, int(self.steps[-1] - self.steps[0]) + 1
        max_rows = min(MAX_STORED_ROWS, MAX_STORED_CELLS // len(getattr(self.stream, "features", [0])))
        affordable_steps = int(max_rows * step_count / len(steps))
        horizon = min(self.period * -(-DEFAULT_HORIZON // self.period), MAX_HORIZON, step_count // 4)
        if horizon := min(horizon, affordable_steps // (1 + HISTORY_HORIZONS)):
            origin_count = min(MAX_ORIGINS, affordable_steps // ((1 + HISTORY_HORIZONS) * horizon))
            # Evenly spaced origins could all have the same phase in the season.
            fractions = np.arange(origin_count) * INVERSE_GOLDEN_RATIO % 1
            first_steps = steps[-1] - horizon + 1 - np.floor(fractions * (step_count // 2 - horizon + 1))
            self.origin_rows = np.unique(np.searchsorted(steps, first_steps))
            offsets = np.array([-HISTORY_HORIZONS * horizon, horizon])
            self.window_bounds = np.searchsorted(steps, steps[self.origin_rows, None] + offsets).tolist()

    def _read_windows(self) -> list[tuple[pd.DataFrame, np.ndarray]]:
        """Return the features and the targets of the rows around each origin."""
        parts: list[list] = [[] for _ in self.origin_rows]
        chunk_start = 0
        for chunk in self.stream.chunks():
            for window_parts, (start, end) in zip(parts, self.window_bounds, strict=True):
                if (row_slice := slice(max(start - chunk_start, 0), end - chunk_start)).start < min(
                    row_slice.stop, len(chunk.y)
                ):
                    window_parts.append((chunk.X.iloc[row_slice].copy(), chunk.y[row_slice].astype(float)))
            chunk_start += len(chunk.y)
        return [(pd.concat([X for X, _ in window]), np.concatenate([y for _, y in window])) for window in parts]

    def _select_series(self, model: Any, table: pd.DataFrame) -> list[dict[str, Any]]:
        """Return the targets and the forecasts of the largest series, the smallest, and some between them."""
        levels = (
            table[table.entity.isin(table.entity[table.y_pred.notna()]) & (table.entity >= 0)]
            .groupby("entity")
            .y.mean()
        )
        ranks = np.unique(np.linspace(0, len(levels) - 1, min(len(levels), MAX_PLOTTED_SERIES)).round().astype(int))
        return [
            {"name": model._entity_index.table.get_name(entity) if model._entity_index.table.columns else None}
            | table.loc[table.entity == entity, ["horizon", "y", "y_pred", "lower", "upper"]].to_dict("list")
            for entity in levels.sort_values(ascending=False).index[ranks].tolist()
        ]


def _read_times(stream: Stream) -> np.ndarray:
    """Return the local time of each row in seconds, from the first date feature. It is empty unless they are sorted."""
    parts = []
    for chunk in stream.chunks():
        if not len(dates := chunk.X.select_dtypes(["datetime", "datetimetz"]).columns):
            if chunk.time is None or chunk.time.dtype.kind != "M":
                return np.empty(0)
            parts.append(to_seconds(chunk.time))
        else:
            parts.append(to_seconds(chunk.X[dates[0]].dt.tz_localize(None).to_numpy()))
    times = np.concatenate(parts)
    sorted_times = np.maximum.accumulate(times)  # the local clock goes back where daylight saving time ends
    return sorted_times if (sorted_times - times < CLOCK_CHANGE_SECONDS).all() else np.empty(0)


def _sum_by_horizon(table: pd.DataFrame, known_end: int) -> np.ndarray:
    """Return each horizon with its `SUMMED_COLUMNS`. The baseline knows the rows before the index `known_end`."""
    known, scored = table[table.index < known_end].dropna(subset="y"), table.dropna(subset=["y", "y_pred", "lower"])
    seasonal_values = scored.join(
        known.groupby(["entity", "phase"]).y.last().rename("naive"), ["entity", "phase"]
    ).naive
    naive = seasonal_values.fillna(scored.entity.map(known.groupby("entity").y.last()))
    y, lower, upper = scored.y, scored.lower, scored.upper
    columns = 1, abs(y - scored.y_pred), abs(y - naive), (lower <= y) & (y <= upper), upper - lower
    sums = pd.DataFrame(dict(zip(SUMMED_COLUMNS, columns, strict=True)))[naive.notna()].groupby(scored.horizon).sum()
    return sums.reset_index().to_numpy(float)
