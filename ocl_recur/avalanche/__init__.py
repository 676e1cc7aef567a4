"""The concept pool, recurring benchmarks and test-then-train metrics for Avalanche."""

from importlib.util import find_spec

from ocl_recur.core.extras import get_install_command

if find_spec("avalanche") is None:
    raise ImportError(f"ocl_recur.avalanche needs Avalanche: {get_install_command('avalanche')}")

from ocl_recur.avalanche.benchmarks import as_benchmark, recur
from ocl_recur.avalanche.metrics import PrequentialAccuracy, RecurrenceMetrics
from ocl_recur.avalanche.pickling import expose_optimizer_modules, register_migrations
from ocl_recur.avalanche.plugin import ConceptPoolPlugin

expose_optimizer_modules()
register_migrations()

__all__ = ["ConceptPoolPlugin", "PrequentialAccuracy", "RecurrenceMetrics", "as_benchmark", "recur"]
