"""Data streams: scenarios, which combine concepts with a schedule, and readers of data files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ocl_recur.streams.scenarios.catalog import load_scenario, shipped

if TYPE_CHECKING:
    from ocl_recur.streams.scenarios.scenario import Scenario

__all__ = ["Scenario", "load_scenario", "shipped"]


def __getattr__(name: str) -> Any:
    # Imported lazily, so that listing the scenarios loads neither pandas nor pydantic.
    if name == "Scenario":
        return import_module("ocl_recur.streams.scenarios.scenario").Scenario
    raise AttributeError(f"module 'ocl_recur.streams' has no attribute {name!r}")
