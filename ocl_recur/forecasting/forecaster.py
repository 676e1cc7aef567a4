"""The forecaster of one target: it stores the series, finds their grid and seasons, and trains the shared model."""

from typing import NamedTuple

import numpy as np

from ocl_recur.core.calibration import QuantileCalibrator
from ocl_recur.forecasting.blend import Blend
from ocl_recur.forecasting.history import Counter, Examples, Reference, RowColumn, SeriesHistory
from ocl_recur.forecasting.lag_features import MAX_DEVIATION, RECENT_TICK_COUNT
from ocl_recur.forecasting.model import HORIZON_GROUP_COUNT, Output, SharedModel, TrainingSet
from ocl_recur.forecasting.network import BATCH_ROWS
from ocl_recur.forecasting.time_grid import PERIOD_TOLERANCE, detect_periods, detect_step, get_calendar_periods
from ocl_recur.state import Stateful

FIRST_SEARCH_LABELS = 48  # before the first search for periods that the calendar does not give
SEARCH_GROWTH_FACTOR = 1.4  # of the intervals between searches, for periods and for the grid
MAX_SEARCH_INTERVAL_LABELS, MAX_GRID_CHECK_INTERVAL = 4096, 128
RETRAINING_ROWS, RETRAINING_BLOCK_ROWS = 2048, 32  # after the grid or the periods have changed
BACKTESTS_PER_ROW = 2  # at random horizons, beside the one at which the row arrived
EARLY_BACKTESTS_PER_ROW, EARLY_ROWS = 6, 256  # a short series needs more to cover each group of horizons
PRIOR_LABELS = 32  # on a time grid, the forecast starts with the full weight, as if from this many labels
MAX_SNAPSHOT_INTERVAL, SNAPSHOT_AGE_FRACTION = 8, 1 / 8  # in timestamps, and of those so far
MAX_SCALE_WEIGHT = 4.0  # an example's weight is its scale over its series' long-run scale
# Replayed examples per new row: a base number, and an extra one that has halved after this many rows.
BASE_EXAMPLES, EXTRA_EXAMPLES, EXTRA_HALVING_ROWS = 5.0, 25.0, 3000
MIN_LEADING_WEIGHT = 0.5  # against the pool; with less, the forecast is only one of the pool's experts
# With less weight against the pool after this many labels, a forecaster is idle, and trains on only some blocks.
MIN_USEFUL_WEIGHT, MIN_IDLE_LABELS, IDLE_TRAINING_FRACTION = 0.08, 512, 0.2
RECENCY_EXPONENT = 2.5  # a replayed row's age is the buffer's length times a uniform number to this power
ARRIVAL_FRACTION = 0.4  # of the replayed examples, which keep the horizon at which their row arrived
HORIZON_EXPONENT = 1.5  # above 1, it favours short horizons over a log-uniform draw


class Forecasts(NamedTuple):
    """A forecaster's results for some rows, in the target's unit. They are NaN for a series that has no value yet."""

    values: np.ndarray
    """Rows × `Output`, then the series' last value."""
    horizon_groups: np.ndarray


class Forecaster(Stateful, tag="forecaster"):
    """Forecasts each row from its series' past, and decides how far to trust that against the pool's prediction.

    The buffers advance with each entry. Everything else changes only in `train`.
    """

    def __init__(self, rng: np.random.Generator, initial_weight: float = MIN_LEADING_WEIGHT) -> None:
        self.rng, self.history = rng, SeriesHistory()
        self.pool_blend = Blend(1, np.array([initial_weight, 1 - initial_weight]))
        """Of the forecast and the mixture of the pool's concepts, which unlike the experts has no horizon."""
        self.has_several_series = False
        self.label_count = 0
        self.next_search_label_count, self.next_grid_check = FIRST_SEARCH_LABELS, 1
        self._reset_model()

    @property
    def weight(self) -> float:
        """The weight of the forecast against the mixture.

        The mixture is scored just after it has learned the previous rows, which flatters it. So a clear lead of the
        forecast is widened.
        """
        weight = float(self.pool_blend.weights[0, 0])
        weight += (1 - weight) * PRIOR_LABELS / (PRIOR_LABELS + self.label_count) * (self.history.step > 0)
        return min(weight + max(weight - MIN_LEADING_WEIGHT, 0), 1)

    @property
    def is_idle(self) -> bool:
        """Whether the series' past has proved useless, as for independent rows. It then makes no forecasts."""
        return self.label_count > MIN_IDLE_LABELS and self.pool_blend.weights.item(0) < MIN_USEFUL_WEIGHT

    def add_inputs(self, is_lagged: np.ndarray) -> None:
        """Add input columns. The changes of those that `is_lagged` selects are features too."""
        feature_count = self.history.feature_count
        self.history.add_inputs(is_lagged)
        self.model.add_features(self.history.feature_count - feature_count)

    def find_usual_rows(self, forecasts: Forecasts) -> np.ndarray:
        """Return a mask of the rows at a horizon at which the stream's rows arrive, and so the experts are scored."""
        return self.model.is_usual_group[forecasts.horizon_groups]

    def blend_with_pool(self, forecasts: Forecasts, combined: np.ndarray, mixture: np.ndarray) -> np.ndarray:
        """Return the final predictions. `combined` is the pool's, which includes the forecasts among its experts.

        The combiner's weights hold for one series at its usual horizon. Among several series they would follow the
        largest ones, and rely on other series' values at the same timestamp.
        """
        if (weight := self.weight) < MIN_LEADING_WEIGHT:
            return combined
        forecast = forecasts.values[:, Output.FORECAST]
        uses_combined = np.isnan(forecast) | (False if self.has_several_series else self.find_usual_rows(forecasts))
        return np.where(uses_combined, combined, weight * forecast + (1 - weight) * mixture)

    def compute_offsets(self, forecasts: Forecasts, entities: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return each quantile minus the prediction, as rows × levels. It is NaN where the forecast plays no part."""
        ratios = self.calibrator.compute_quantiles(entities, forecasts.horizon_groups, levels)
        widths = np.where(ratios < 0, *forecasts.values.T[[Output.LOWER_WIDTH, Output.UPPER_WIDTH], :, None])
        return ratios * widths * (1 if self.weight >= MIN_LEADING_WEIGHT else np.nan)

    def train(self, row_indices: np.ndarray) -> None:
        """Learn from the rows that have just been labelled, or start again if the grid or the seasons have changed."""
        history = self.history
        self.label_count += len(row_indices)
        step, periods = history.step, history.periods
        self._update_grid()
        has_same_periods = periods is history.periods or np.allclose(periods, history.periods, rtol=PERIOD_TOLERANCE)
        if step != history.step or not has_same_periods:
            self._retrain()
        elif not self.is_idle or self.rng.random() < IDLE_TRAINING_FRACTION:
            self._train_on_slots(history.find_slots(row_indices))

    def restore(self, entries: np.ndarray, inputs: np.ndarray, horizons: np.ndarray) -> None:
        """Learn the stored rows of one series at once. `horizons` are those at which they arrived."""
        self.history.append_entries(entries, inputs, is_stream=True)
        slots = entries[:, RowColumn.ROW_INDEX].astype(np.int64) % len(self.history.rows)
        self.history.rows[slots, RowColumn.HORIZON] = horizons
        self.label_count = self.next_search_label_count = len(entries)
        self._update_grid()
        self._retrain()

    def _retrain(self) -> None:
        """Discard the model, and train a new one on the latest stored rows."""
        self._reset_model()
        slots = self.history.get_ordered_slots()[-RETRAINING_ROWS:]
        for start in range(0, len(slots), RETRAINING_BLOCK_ROWS):
            self._train_on_slots(slots[start : start + RETRAINING_BLOCK_ROWS])

    def _reset_model(self) -> None:
        self.model = SharedModel(self.history.feature_count, self.rng)
        self.calibrator = QuantileCalibrator(HORIZON_GROUP_COUNT, learns_scale=False)
        self.trained_row_count = self.snapshot_row_count = 0
        self.snapshot_tick = -np.inf

    def _update_grid(self) -> None:
        """Check the time step and search for seasonal periods, each at growing intervals."""
        history, interval_count = self.history, int(self.history.counters[Counter.INTERVAL_COUNT])
        if interval_count >= self.next_grid_check:
            self.next_grid_check = _schedule_next(interval_count, MAX_GRID_CHECK_INTERVAL)
            if (step := detect_step(history.intervals[:interval_count], history.step)) != history.step:
                history.set_step(step)
                self.next_search_label_count = 0
        if self.label_count >= self.next_search_label_count:
            self.next_search_label_count = _schedule_next(self.label_count, MAX_SEARCH_INTERVAL_LABELS)
            known_periods = [period for period in history.periods.tolist() if period]
            periods = detect_periods(history.get_longest_series(), get_calendar_periods(history.step), known_periods)
            history.periods = np.array([*periods, 0, 0][:2])

    def _train_on_slots(self, slots: np.ndarray) -> None:
        """Score the model on the rows in `slots`, which are new to it, and then train on them and on earlier ones."""
        history, model = self.history, self.model
        arrivals, slots = self._build_training_set(slots, self._draw_horizons(slots, 1.0))
        if not len(slots):
            return
        self.has_several_series = bool(history.rows[slots, RowColumn.ENTITY].any())
        self._score_backtests(arrivals, slots, is_arrival=True)
        if history.step:
            repeated_slots = slots.repeat(
                BACKTESTS_PER_ROW if self.trained_row_count > EARLY_ROWS else EARLY_BACKTESTS_PER_ROW
            )
            self._score_backtests(*self._build_training_set(repeated_slots, self._draw_horizons(repeated_slots, 0.0)))
        model.fit_arrivals(arrivals)
        examples_per_row = BASE_EXAMPLES + EXTRA_EXAMPLES / (1 + self.trained_row_count / EXTRA_HALVING_ROWS)
        ages = self.rng.random(BATCH_ROWS * max(round(len(slots) * examples_per_row / BATCH_ROWS), 1))
        end_row = int(history.rows[slots, RowColumn.ROW_INDEX].max()) + 1
        ages = (ages**RECENCY_EXPONENT * min(end_row, len(history.rows))).astype(np.int64)
        replayed_slots = history.find_slots(end_row - 1 - ages)
        horizons = self._draw_horizons(replayed_slots, ARRIVAL_FRACTION)
        model.train_network(self._build_training_set(replayed_slots, horizons)[0])
        self.trained_row_count += len(slots)
        self._update_snapshots(float(history.rows[slots[-1], RowColumn.TICK]))

    def _update_snapshots(self, tick: float) -> None:
        """Take a snapshot every few ticks, and more often while the model is young and improves quickly."""
        is_young = self.trained_row_count - self.snapshot_row_count > SNAPSHOT_AGE_FRACTION * self.trained_row_count
        if abs(tick - self.snapshot_tick) >= (1 if is_young else MAX_SNAPSHOT_INTERVAL):
            self.model.take_snapshot()
            self.snapshot_tick, self.snapshot_row_count = tick, self.trained_row_count

    def _score_backtests(self, training_set: TrainingSet, slots: np.ndarray, is_arrival: bool = False) -> None:
        """Update the blends and the calibration with forecasts of rows that the model's snapshot has not seen."""
        outputs, groups = self.model.score_backtests(training_set)
        references, rows = training_set.examples.references, self.history.rows[slots]
        mixture, prediction = (
            (rows[:, column] - references[:, Reference.LAST_VALUE]) / references[:, Reference.SCALE]
            for column in (RowColumn.MIXTURE, RowColumn.PREDICTION)
        )
        errors = np.column_stack([outputs[:, Output.FORECAST], mixture]) - training_set.targets[:, None]
        has_mixture = np.isfinite(mixture)
        residuals = -np.where(has_mixture, errors @ (self.weight, 1 - self.weight), errors[:, 0])
        if is_arrival:
            pool_errors = errors[has_mixture]
            self.pool_blend.update(np.zeros(len(pool_errors), np.int64), pool_errors, training_set.weights[has_mixture])
            if not self.has_several_series:
                residuals = np.where(has_mixture, training_set.targets - prediction, residuals)
        widths = np.where(residuals < 0, outputs[:, Output.LOWER_WIDTH], outputs[:, Output.UPPER_WIDTH])
        self.calibrator.update(rows[:, RowColumn.ENTITY].astype(np.int64), groups, residuals / widths)

    def _build_training_set(self, slots: np.ndarray, horizons: np.ndarray) -> tuple[TrainingSet, np.ndarray]:
        """Return the examples of the labelled rows whose series had varied before, and their slots."""
        features, references = self.history.build_examples(slots, horizons)
        if not (is_usable := references[:, Reference.SCALE] > 0).all():
            features, references, slots = features[is_usable], references[is_usable], slots[is_usable]
        last_values, scales, mean_scales, _ = references.T
        values, weights = (self.history.rows[slots, column] for column in (RowColumn.TARGET, RowColumn.WEIGHT))
        targets = ((values - last_values) / scales).clip(-MAX_DEVIATION, MAX_DEVIATION)
        weights *= np.minimum(scales / mean_scales, MAX_SCALE_WEIGHT)
        return TrainingSet(Examples(features, references), targets, weights), slots

    def _draw_horizons(self, slots: np.ndarray, arrival_fraction: float) -> np.ndarray:
        """Return each row's horizon at arrival with probability `arrival_fraction`, and otherwise a random one.

        Without a time grid, every row is the next one, and so has only the horizon at which it arrived.
        """
        history = self.history
        arrival_horizons = history.rows[slots, RowColumn.HORIZON].astype(np.int64)
        if arrival_fraction == 1 or not history.step:
            return arrival_horizons
        max_horizons = history.count_earlier_ticks(slots).clip(
            1, max(RECENT_TICK_COUNT, 2 * int(history.periods.max()))
        )
        draws = (self.rng.random(len(slots)) - arrival_fraction) / (1 - arrival_fraction)
        random_horizons = ((max_horizons + 1.0) ** abs(draws) ** HORIZON_EXPONENT).astype(np.int64)
        return np.where(draws < 0, arrival_horizons, random_horizons)


def _schedule_next(count: int, max_interval: int) -> int:
    return min(int(SEARCH_GROWTH_FACTOR * count) + 1, count + max_interval)
