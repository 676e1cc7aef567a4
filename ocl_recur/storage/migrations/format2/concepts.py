"""The concept store, its events and the replay buffers."""

from ocl_recur.storage.migrations.format2.registry import migrates
from ocl_recur.storage.migrations.graph import Part


@migrates("buffer-base")
def add_budget_flag(buffer: Part) -> None:
    buffer.add_missing(budgeted=False)


@migrates("buffer-base")
def add_pixel_divisor(buffer: Part) -> None:
    buffer.add_missing(pixel_divisor=None)


@migrates("event")
def add_entity(event: Part) -> None:
    event.add_missing(entity=None)
