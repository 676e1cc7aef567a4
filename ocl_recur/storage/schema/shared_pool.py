"""The pool with a shared network."""

from numbers import Integral, Real

import numpy as np

from ocl_recur.state import Stateful
from ocl_recur.storage.schema.declaration import Field, Schema, declare_fields

SCHEMAS = (
    Schema("shared-pool", **declare_fields(Stateful, "replay_buffer", "tracker", "store"), state="state"),
    Schema("concept-key", **declare_fields(Integral, "context_id", "head")),
    Schema(
        "concept-tracker",
        **declare_fields(Stateful, "store", "contexts", "labellings", "readout"),
        **declare_fields(np.ndarray, "visit_start_rows", "visit_heads"),
        next_row_index=Field("next_row_index", Integral),
    ),
    Schema(
        "context-tracker",
        **declare_fields(Integral, "active_id", "next_id"),
        **declare_fields(np.ndarray, "statistics", "moments", "segments", "segment_start_rows"),
        ids=Field("ids", list),
        pixel_range=Field("pixel_range", Real),
    ),
    Schema(
        "labelling-tracker",
        **declare_fields(Integral, "active_head", "parent_head", "row_count"),
        **declare_fields(np.ndarray, "is_used", "is_seen", "log_posteriors", "mappings", "margins"),
        **declare_fields(np.ndarray, "row_indices", "labels", "shared_logits", "log_ratios"),
        is_first_visit=Field("is_first_visit", bool),
    ),
    Schema(
        "readout",
        **declare_fields(Stateful, "store", "contexts", "labellings"),
        **declare_fields(np.ndarray, "label_counts", "weight_sums", "head_weights", "context_weights"),
    ),
)
