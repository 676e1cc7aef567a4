"""Drift detection."""

from ocl_recur.storage.migrations.format2.registry import migrates
from ocl_recur.storage.migrations.graph import Part
from ocl_recur.storage.schema.declaration import UNSET


@migrates("manager")
def rename_statistics(controller: Part) -> None:
    """A model of format 1 has none, so its controller rebuilds them."""
    controller["statistics"] = controller.pop("_ledger", UNSET)
