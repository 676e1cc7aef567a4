"""Online continual learning on streams with recurring concepts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ocl_recur.estimators import PoolClassifier, PoolRegressor, load

__all__ = ["PoolClassifier", "PoolRegressor", "load"]


def __getattr__(name: str) -> Any:
    # Import lazily, so that commands which train no model start quickly.
    if name in __all__:
        return getattr(import_module("ocl_recur.estimators"), name)
    raise AttributeError(f"module 'ocl_recur' has no attribute {name!r}")
