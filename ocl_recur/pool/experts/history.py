"""The expert `history`, which passes the stream to one forecaster for each regression target."""

import numpy as np

from ocl_recur.core.hashing import DATE_PART_NAMES
from ocl_recur.forecasting.forecaster import Forecaster, Forecasts
from ocl_recur.forecasting.history import ENTRY_WIDTH, RowColumn
from ocl_recur.forecasting.model import Output
from ocl_recur.forecasting.time_grid import SECONDS_PER_DAY
from ocl_recur.methods.base import Setup
from ocl_recur.pool.label_table import LabelColumn
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

MAX_TARGETS = 16  # each has its own model; further targets are predicted without their history
MAX_INPUTS = 64  # the first columns of `X`, which are stored with each row
MAX_LAGGED_INPUTS = 12
SECONDS_PER_WEEK = 7 * SECONDS_PER_DAY
COMBINED_OUTPUTS = np.array([Output.LAST_VALUE, Output.RIDGE, Output.NETWORK, Output.CLASSICAL])
"""What the combiner weights, in the order of its external columns."""
NO_OUTPUTS = np.empty((0, 0, 0))


class HistoryExpert(Stateful, tag="history-expert"):
    """Unlike the row experts, it runs on a block of rows, and has the last word where the combiner's weights fail."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.rng = np.random.default_rng(setup.seed)
        self.forecasters: list[Forecaster] = []
        self.feature_count = 0
        self.input_columns: list[int] = []
        self.time_columns: list[int] = []
        """The timestamp's column, and if they exist those of the sine and the cosine of its local week."""
        self.stored_rows: tuple | None = None
        """Set by a migration: `X`, a label table, the horizons at arrival, and each target's `Forecaster.weight`."""

    def reset_transient_state(self) -> None:
        """Train the forecasters on `stored_rows`."""
        if self.stored_rows is not None:
            (X, label_table, horizons, weights), self.stored_rows = self.stored_rows, None
            self.forecasters = [Forecaster(self.rng, weight) for weight in weights[:MAX_TARGETS]]
            self._add_columns(X.shape[1])
            entries, inputs = self._build_entries(X, None, label_table), X.take(self.input_columns, axis=1)
            for target, forecaster in enumerate(self.forecasters):
                entries[:, RowColumn.TARGET] = label_table[:, LabelColumn.FIRST_LABEL + target]
                forecaster.restore(entries, inputs, horizons)

    def forecast(
        self, X: np.ndarray, entities: np.ndarray | None, label_table: np.ndarray, is_cached: bool = False
    ) -> dict[int, Forecasts]:
        """Return the forecasts by target, except those of idle forecasters, and none if `is_cached`.

        Unless `label_table` is empty, the rows are the stream's next entries, and are appended.
        """
        is_stream, results = bool(len(label_table)), dict[int, Forecasts]()
        if not is_stream and all(forecaster.is_idle for forecaster in self.forecasters):
            return results
        entries, inputs = self._build_entries(X, entities, label_table), X.take(self.input_columns, axis=1)
        for target, forecaster in enumerate(self.forecasters):
            if is_stream:
                entries[:, RowColumn.TARGET] = label_table[:, LabelColumn.FIRST_LABEL + target]
            examples = forecaster.history.append_entries(entries, inputs, is_stream)
            if not (is_cached or forecaster.is_idle):
                results[target] = Forecasts(*forecaster.model.predict(examples))
        return results

    def get_combiner_inputs(self, forecasts: dict[int, Forecasts], shape: tuple[int, ...]) -> np.ndarray:
        """Return `COMBINED_OUTPUTS` × rows × targets. At an unusual horizon, each is the blended forecast."""
        if not forecasts:
            return NO_OUTPUTS
        outputs = np.full((len(COMBINED_OUTPUTS), *shape), np.nan)
        for target, results in forecasts.items():
            values, is_usual = results.values.T, self.forecasters[target].find_usual_rows(results)
            outputs[:, :, target] = np.where(is_usual, values[COMBINED_OUTPUTS], values[Output.FORECAST])
        return outputs

    def blend_with_pool(self, forecasts: dict[int, Forecasts], combined: np.ndarray, mixture: np.ndarray) -> None:
        """Replace the combiner's predictions in `combined` by the final ones."""
        for target, results in forecasts.items():
            combined[:, target] = self.forecasters[target].blend_with_pool(
                results, combined[:, target], mixture[:, target]
            )

    def record_predictions(self, label_table: np.ndarray, predictions: np.ndarray, mixture: np.ndarray) -> None:
        """Store the predictions for the new rows among the entries that `forecast` has just appended."""
        row_indices = np.where(label_table[:, LabelColumn.IS_NEW_ROW], label_table[:, LabelColumn.ROW_INDEX], -1)
        for target, forecaster in enumerate(self.forecasters):
            forecaster.history.record_predictions(row_indices, predictions[:, target], mixture[:, target])

    def replace_offsets(
        self, X: np.ndarray, entities: np.ndarray | None, levels: np.ndarray, offsets: np.ndarray
    ) -> None:
        """Write each quantile minus the prediction to `offsets` (rows × levels × targets), where a forecast has one."""
        forecasts = self.forecast(X, entities, np.empty((0, 0)))
        entities = np.zeros(len(X), np.int64) if entities is None else entities
        for target, results in forecasts.items():
            values = self.forecasters[target].compute_offsets(results, entities, levels)
            np.copyto(offsets[:, :, target], values, where=~np.isnan(values))

    def train(self, block: Rows, labelled_rows: Rows, X: np.ndarray) -> None:
        """Train at the end of `block`, whose inputs are `X`, and adopt its new columns."""
        is_first_block = not self.forecasters
        if is_first_block:
            self.forecasters = [Forecaster(self.rng) for _ in range(min(block.y.shape[1], MAX_TARGETS))]
        self._add_columns(X.shape[1])
        if is_first_block:  # no prediction has passed its rows to the forecasters
            label_table = np.column_stack([block.row, np.ones(len(X)), block.labelled, np.zeros(len(X)), block.y])
            self.forecast(X, block.entity, label_table)
        for forecaster in self.forecasters:
            forecaster.train(labelled_rows.row)

    def _add_columns(self, feature_count: int) -> None:
        """Make the new columns of `X` inputs, except the timestamp."""
        setup, names = self.setup, list(self.setup.column_names[:feature_count])
        if feature_count <= self.feature_count:
            return
        if not self.time_columns and setup.timestamp_column is not None and setup.timestamp_column < feature_count:
            week_names = [(setup.get_feature_name(setup.timestamp_column), part) for part in DATE_PART_NAMES[-2:]]
            self.time_columns = [setup.timestamp_column, *(names.index(name) for name in week_names if name in names)]
        new_columns = [
            column for column in range(self.feature_count, feature_count) if column != setup.timestamp_column
        ][: MAX_INPUTS - len(self.input_columns)]
        self.feature_count, self.input_columns = feature_count, self.input_columns + new_columns
        is_numeric = ~np.isin(self.input_columns, [*setup.date_columns, *setup.indicator_columns])
        is_lagged = is_numeric & (is_numeric.cumsum() <= MAX_LAGGED_INPUTS)
        for forecaster in self.forecasters if new_columns else ():
            forecaster.add_inputs(is_lagged[-len(new_columns) :])

    def _build_entries(self, X: np.ndarray, entities: np.ndarray | None, label_table: np.ndarray) -> np.ndarray:
        entries = np.zeros((len(X), ENTRY_WIDTH))
        if entities is not None:
            entries[:, RowColumn.ENTITY] = entities
        entries[:, RowColumn.TIME] = compute_local_times(*X.T[self.time_columns]) if self.time_columns else np.nan
        if len(label_table):
            entries[:, RowColumn.ROW_INDEX] = label_table[:, LabelColumn.ROW_INDEX]
            entries[:, RowColumn.WEIGHT] = label_table[:, LabelColumn.SAMPLE_WEIGHT]
        return entries


def compute_local_times(unix_seconds: np.ndarray, *week_phase: np.ndarray) -> np.ndarray:
    """Return the seconds on the local clock, whose offset from UTC is implied by the local week's sine and cosine."""
    if len(week_phase) < 2:
        return unix_seconds
    week_seconds = np.arctan2(*week_phase) * (SECONDS_PER_WEEK / (2 * np.pi))
    offsets = (week_seconds - unix_seconds + SECONDS_PER_WEEK / 2) % SECONDS_PER_WEEK - SECONDS_PER_WEEK / 2
    return unix_seconds + offsets.round()
