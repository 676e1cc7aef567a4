"""The base class of all methods, the baselines and the published methods."""

from ocl_recur.storage.migrations.format2.registry import migrates
from ocl_recur.storage.migrations.graph import Part


@migrates("setup")
def add_budget_and_column_metadata(setup: Part) -> None:
    """A model that format 2 had loaded from format 1 lacks these."""
    setup.add_missing(budget=None, buffers_made=0, clock=None, opaque=False)
    setup.add_missing(indicators=(), quiet=(), names=(), words=(), embedded=(), classes=())


@migrates("finetune")
def add_fractional_steps_and_schedule(method: Part) -> None:
    method.add_missing(steps=2.0, owed=0.0, schedule="constant", schedule_position=0, detector=None, error_metric=None)


@migrates("icarl")
def add_period_row_count(method: Part) -> None:
    method["period_rows"] = 0


@migrates("setup")
def add_training_protocol(setup: Part) -> None:
    setup.add_missing(batch_size=None, steps=None)


@migrates("method-base")
def add_calibrator(method: Part) -> None:
    method["calibrator"] = None


@migrates("layer-learner")
def add_replay_batch_size(learner: Part) -> None:
    learner["replayed"] = None


@migrates("distilling-means")
def unset_replay_batch_size(learner: Part) -> None:
    """Format 2 stored the default, of which a step replays twice as many rows as of a user's value."""
    learner["replayed"] = None
