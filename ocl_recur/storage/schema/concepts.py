"""The concept store and the replay buffers."""

from collections import deque
from datetime import datetime
from numbers import Integral, Real

from ocl_recur.state import Stateful
from ocl_recur.storage.schema.declaration import Field, Schema

SCHEMAS = (
    Schema(
        "buffer-base",
        capacity="capacity",
        seen_count="seen",
        size="size",
        storage="store",
        is_budgeted="budgeted",
        pixel_divisor="pixel_divisor",
    ),
    Schema("reservoir"),
    Schema("most-recent"),
    Schema("class-balanced", class_seen_counts="offered"),
    Schema("latest-rows", expired_count="passed"),
    Schema(
        "concept",
        id=Field("id", Integral),
        model=Field("model", Stateful),
        profile="profile",
        row_count=Field("rows", Integral),
        visit_count=Field("visits", Integral),
        last_active_row=Field("last_visit", Integral),
        tested_count=Field("tested", Integral),
        mean_error=Field("error", Real),
        named_snapshots=Field("names", dict),
        last_active_date=Field("last_date", datetime | None),
    ),
    Schema(
        "store",
        active_concept=Field("active", Stateful),
        concepts=Field("concepts", list),
        capacity=Field("capacity", Integral),
        events=Field("events", list),
        next_id=Field("opened", Integral),
        visit_history=Field("timeline", deque),
        transitions=Field("transitions", Stateful),
    ),
    Schema("transitions", visits="visits", last_source_id="last"),
)
