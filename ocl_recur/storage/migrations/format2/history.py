"""Conversion of format 2's expert `history`, whose models are trained again on the series that it stored."""

import numpy as np

from ocl_recur.storage.migrations.graph import Part
from ocl_recur.storage.schema.declaration import UNSET

TICK, ORIGIN, LABEL_WEIGHT, FIRST_TARGET = (
    0,
    1,
    3,
    4,
)  # columns of the old table, in which the inputs follow the targets


def create_history_expert(old_expert: Part, combiner: Part) -> Part:
    """Return the part `history-expert`. Its forecasts start with the weight that the old ones had in `combiner`."""
    series = old_expert["series"]
    expert = Part("history-expert", setup=old_expert["setup"], rng=old_expert["rng"], forecasters=[], stored_rows=None)
    expert.update(feature_count=0, input_columns=[], time_columns=[])
    row_ticks = series["ticks"][np.argsort(series["ticks"][:, 0])]
    row_indices, ticks = row_ticks[row_ticks[:, 0] >= 0].T
    if len(ticks):
        table = series["table"][ticks % len(series["table"])]
        table, row_indices = table[table[:, TICK] == ticks], row_indices[table[:, TICK] == ticks]
        y, X = np.hsplit(table[:, FIRST_TARGET:], [series["targets"]])
        ones = np.ones(len(table))
        label_table = np.column_stack([row_indices, ones, table[:, LABEL_WEIGHT], -ones, y])
        horizons = np.where(table[:, ORIGIN] >= 0, table[:, TICK] - table[:, ORIGIN], 0)
        is_forecast = [name.startswith("history: ") for name in combiner["names"]]
        weights = combiner["outputs"][:, 0, is_forecast].sum(axis=1).clip(0, 1).tolist()
        expert.update(forecasters=UNSET, stored_rows=(X.copy(), label_table, horizons, weights))
    return expert
