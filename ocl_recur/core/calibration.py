"""Online calibration of quantiles from the residuals of a regressor's own predictions."""

import math
from enum import IntEnum

import numpy as np

from ocl_recur.core.jit import kernel
from ocl_recur.rows import MAX_ENTITIES, Rows
from ocl_recur.state import Stateful

TAIL_FRACTION = 0.1  # of the residuals, which exceed the width of their side
TAIL_RATE = 0.01  # the step of a side's log width, per residual
SCALE_RATE = 0.02
MAX_LOG_SCALE_STEP = 3.0  # bounds the effect of one residual on a settled scale
SETTLED_COUNT = 8  # residuals of an entity before its scale is trusted
INHERITED_COUNT = 2  # the weight with which a new entity starts from the scale of all entities
NORMAL_WIDTH_PER_SCALE = 2.42  # a normal distribution's 90% quantile over the geometric mean of its absolute values
NORMAL_QUANTILE = 1.2816  # at 1 - TAIL_FRACTION
BIN_COUNT = 161
BIN_WIDTH, LINEAR_RANGE = 0.1, 0.1  # bins are uniform in asinh(residual / LINEAR_RANGE), and reach 150 widths
BIN_EDGES = LINEAR_RANGE * np.sinh((np.arange(BIN_COUNT + 1) - BIN_COUNT / 2) * BIN_WIDTH)
PRIOR_COUNTS = 2 * np.diff([math.erf(edge * NORMAL_QUANTILE / 2**0.5) for edge in BIN_EDGES])  # 4 normal residuals
MIN_BIN_COUNT = 1e-12  # keeps the cumulative counts increasing
HISTOGRAM_MEMORY = 2000  # residuals
HISTOGRAM_MEMORY_PER_ENTITY = 50  # if that is more, so that a histogram spans many timestamps
MAX_CACHED_PREDICTIONS = 4096  # of rows whose labels are delayed


class EntityColumn(IntEnum):
    """Columns of `QuantileCalibrator.entities`."""

    ID = 0
    COUNT = 1  # of the residuals in LOG_SCALE
    LOG_SCALE = 2  # the running mean of the logarithm of the absolute residuals that are not 0
    LOG_LOWER_WIDTH = 3  # relative to the scale
    LOG_UPPER_WIDTH = 4


class QuantileCalibrator(Stateful, tag="quantile-calibrator"):
    """Quantiles of one target's residuals, for each entity and each group of horizons.

    Each entity's two widths track its 10% and 90% quantiles, as in adaptive conformal inference (Gibbs and Candès,
    2021). The other quantiles come from each group's histogram of the residuals over those widths. Unless
    `learns_scale`, the residuals must already be divided by an estimate of the widths.
    """

    def __init__(self, group_count: int, learns_scale: bool) -> None:
        self.learns_scale = learns_scale
        self.histograms = np.tile(PRIOR_COUNTS + MIN_BIN_COUNT, (group_count, 1))
        log_width = math.log(NORMAL_WIDTH_PER_SCALE) * learns_scale
        self.entities = np.array([[-1, 0, 0, log_width, log_width]], float)
        """A row for all entities, and then one for each slot."""

    def update(self, entities: np.ndarray, groups: np.ndarray, residuals: np.ndarray) -> None:
        """Learn from `residuals`, target minus prediction. Those that are not finite are skipped."""
        if (slot_count := int((entities % MAX_ENTITIES).max(initial=0)) + 1) >= len(self.entities):
            added_count = 2 ** (slot_count - 1).bit_length() + 1 - len(self.entities)
            self.entities = np.pad(self.entities, ((0, added_count), (0, 0)), constant_values=-1)
        _update(self.histograms, self.entities, self.learns_scale, entities, groups, residuals)

    def compute_quantiles(self, entities: np.ndarray, groups: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return the residuals' quantiles as rows × levels, or NaN if there has been none to learn the scale from."""
        slots = np.minimum(entities % MAX_ENTITIES + 1, len(self.entities) - 1)
        table = self.entities[np.where(self.entities[slots, EntityColumn.ID] == entities, slots, 0)]
        quantiles = np.empty((len(entities), len(levels)))
        for group in set(groups.tolist()):
            cumulative_counts = np.append(0, self.histograms[group].cumsum())
            quantiles[groups == group] = np.interp(levels * cumulative_counts[-1], cumulative_counts, BIN_EDGES)
        _, counts, log_scales, *log_widths = table.T[:, :, None]
        quantiles *= np.exp(log_scales + np.where(quantiles < 0, *log_widths))
        if self.learns_scale:
            quantiles *= np.where(counts > 0, 1, 0 if len(self.entities) > 1 else np.nan)
        return quantiles


class ResidualCalibrator(Stateful, tag="residual-calibrator"):
    """Quantiles for any regression method, around its predictions. They do not depend on the horizon."""

    def __init__(self, target_count: int) -> None:
        self.calibrators = [QuantileCalibrator(1, learns_scale=True) for _ in range(target_count)]
        self.cached_predictions: dict[int, list[float]] = {}
        """By stream index, oldest first: a delayed label is compared with the prediction made when its row arrived."""

    def update(self, rows: Rows, predictions: np.ndarray) -> None:
        """Learn from the stream's next entries, and the `predictions` made for each before its label."""
        is_labelled = rows.labelled
        if self.cached_predictions or not is_labelled.all():
            predictions = self._exchange_predictions(rows.row.tolist(), is_labelled.tolist(), predictions.tolist())
        groups = np.zeros(len(rows), np.int64)
        for calibrator, residuals in zip(self.calibrators, (rows.y - predictions).T.copy(), strict=True):
            if is_labelled.any():
                calibrator.update(groups if rows.entity is None else rows.entity, groups, residuals)

    def compute_offsets(self, row_count: int, entities: np.ndarray | None, levels: np.ndarray) -> np.ndarray:
        """Return each quantile minus the prediction, as rows × levels × targets."""
        groups = np.zeros(row_count, np.int64)
        entities = groups if entities is None else entities
        return np.stack([calibrator.compute_quantiles(entities, groups, levels) for calibrator in self.calibrators], -1)

    def _exchange_predictions(self, row_indices: list[int], is_labelled: list[bool], predictions: list) -> np.ndarray:
        """Cache the predictions of unlabelled rows, and return `predictions` with the cached ones of delayed labels."""
        cache = self.cached_predictions
        for index, row_index in enumerate(row_indices):
            if is_labelled[index]:
                predictions[index] = cache.pop(row_index, predictions[index])
            else:
                cache[row_index] = predictions[index]
        for row_index in list(cache)[:-MAX_CACHED_PREDICTIONS] if len(cache) > 2 * MAX_CACHED_PREDICTIONS else ():
            del cache[row_index]
        return np.array(predictions)

    def __getstate__(self) -> dict:
        cache = np.array([[row_index, *values] for row_index, values in self.cached_predictions.items()])
        return {"calibrators": self.calibrators, "cached_predictions": cache}

    def __setstate__(self, state: dict) -> None:
        self.calibrators = state["calibrators"]
        self.cached_predictions = {int(row[0]): row[1:] for row in state["cached_predictions"].tolist()}


@kernel
def _update_scale(entity: np.ndarray, residual: float) -> None:
    entity[EntityColumn.COUNT] += 1
    step = np.log(abs(residual)) - entity[EntityColumn.LOG_SCALE]
    if entity[EntityColumn.COUNT] > SETTLED_COUNT:
        step = min(max(step, -MAX_LOG_SCALE_STEP), MAX_LOG_SCALE_STEP)
    entity[EntityColumn.LOG_SCALE] += max(SCALE_RATE, 1 / entity[EntityColumn.COUNT]) * step


@kernel
def _update(
    histograms: np.ndarray,
    table: np.ndarray,
    learns_scale: bool,
    entities: np.ndarray,
    groups: np.ndarray,
    residuals: np.ndarray,
) -> None:
    decay_factor = 1 - 1 / max(HISTOGRAM_MEMORY, HISTOGRAM_MEMORY_PER_ENTITY * len(table))
    for i in range(len(residuals)):
        residual, entity, histogram = residuals[i], table[entities[i] % MAX_ENTITIES + 1], histograms[groups[i]]
        if not np.isfinite(residual):
            continue
        if entity[EntityColumn.ID] != entities[i]:
            for column in range(len(entity)):
                entity[column] = table[0, column]
            entity[EntityColumn.ID], entity[EntityColumn.COUNT] = (
                entities[i],
                min(entity[EntityColumn.COUNT], INHERITED_COUNT),
            )
        if not learns_scale or entity[EntityColumn.COUNT] >= SETTLED_COUNT or not residual:
            log_width = entity[EntityColumn.LOG_LOWER_WIDTH] if residual < 0 else entity[EntityColumn.LOG_UPPER_WIDTH]
            ratio = residual * np.exp(-entity[EntityColumn.LOG_SCALE] - log_width) if residual else 0.0
            for k in range(BIN_COUNT):
                histogram[k] = decay_factor * histogram[k] + MIN_BIN_COUNT
            position = np.arcsinh(ratio / LINEAR_RANGE) / BIN_WIDTH + BIN_COUNT / 2
            histogram[int(min(max(position, 0), BIN_COUNT - 1))] += 1
            for column, is_beyond in (
                (EntityColumn.LOG_LOWER_WIDTH, ratio < -1),
                (EntityColumn.LOG_UPPER_WIDTH, ratio > 1),
            ):
                entity[column] = max(entity[column] + TAIL_RATE * (is_beyond - TAIL_FRACTION), -MAX_LOG_SCALE_STEP)
        if learns_scale and residual:
            _update_scale(entity, residual)
            _update_scale(table[0], residual)
