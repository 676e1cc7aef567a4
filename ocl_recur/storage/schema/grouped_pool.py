"""The pool with `group_by`."""

from numbers import Integral, Real

import numpy as np

from ocl_recur.state import Stateful
from ocl_recur.storage.schema.declaration import Field, Schema, declare_fields

SCHEMAS = (
    Schema(
        "grouped-pool",
        **declare_fields(Stateful, "settings", "tracker", "store", "challengers", "predictor"),
        **declare_fields(Integral, "predicted_entry_count", "last_sequence"),
        pending_results=Field("pending_results", list),
    ),
    Schema(
        "grouped-tracker",
        **declare_fields(Stateful, "setup", "settings", "store", "filters", "window"),
        rng=Field("rng", np.random.Generator),
        waiting_positions=Field("waiting_positions", np.ndarray),
        last_row_index=Field("last_row_index", Integral),
    ),
    Schema("grouped-predictor", **declare_fields(Stateful, "filters", "sketch")),
    Schema(
        "entity-filters",
        records=Field("records", np.ndarray, shape=(None, 8)),
        statistics=Field("statistics", np.ndarray, shape=(None, 3)),
        **declare_fields(np.ndarray, "weights", "misfits", "excess_losses"),
        label_count=Field("label_count", Integral),
    ),
    Schema("label-window", fields=Field("fields", np.ndarray, shape=(3, None)), errors=Field("errors", np.ndarray)),
    Schema(
        "challenger-set",
        tracker=Field("tracker", Stateful),
        challengers=Field("challengers", dict),
        next_cohort_position=Field("next_cohort_position", Integral),
    ),
    Schema(
        "entity-challenger",
        **declare_fields(Integral, "next_position", "next_label_count"),
        model=Field("model", Stateful),
        is_routine=Field("is_routine", bool),
        advantage=Field("advantage", Real),
    ),
)
