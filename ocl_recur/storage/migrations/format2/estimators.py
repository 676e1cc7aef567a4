"""Estimators, preprocessing and the River metrics."""

import numpy as np

from ocl_recur.storage.migrations.format2.registry import migrates
from ocl_recur.storage.migrations.graph import Part


@migrates("manifest")
def restart_batch_routed_run(manifest: Part) -> None:
    """The held-out scores of release 0.1.0 are another metric. Without its journal's size, a run starts again."""
    metadata = manifest["extra"].get("run") if isinstance(manifest["extra"], dict) else None
    if isinstance(metadata, dict) and metadata.get("held_out"):
        metadata.pop("journal", None)


@migrates("rows")
def add_optional_columns(rows: Part) -> None:
    rows.add_missing(weight=None, sparse=None, entity=None)


@migrates("waiting")
def add_pending_limit(queue: Part) -> None:
    queue.add_missing(max_pending=100_000, expired_count=0)


@migrates("waiting")
def drop_rows_without_inputs(queue: Part) -> None:
    """Format 1 did not store the inputs of a row that was pending under an id. Its label now arrives as a new row."""
    arrays = queue["rows"]
    has_inputs = np.array([bool(dtype) for dtype, _ in arrays["forms"]], bool)[arrays["form"]]
    queue["ids"] = [id for id, is_kept in zip(queue["ids"], has_inputs[len(queue["due"]) :], strict=True) if is_kept]
    for name in ("row", "weight", "form", "values lengths", "filled lengths", "sparse lengths"):
        arrays[name] = arrays[name][has_inputs]
    arrays["entity"] = np.zeros_like(arrays["row"])


@migrates("regressor")
def add_lower_bounds(regressor: Part) -> None:
    """The regressor derives them from its stored targets."""
    regressor["lower_bounds"] = None


@migrates("module-inputs")
def add_dict_layout(encoder: Part) -> None:
    encoder.add_missing(layout=None)


@migrates("estimator-base")
def add_training_protocol(estimator: Part) -> None:
    estimator.add_missing(batch_size=None, replay_batch_size=None, augmentation="auto")


@migrates("estimator-base")
def add_entity_index(estimator: Part) -> None:
    """The stored history is that of one series, so no group is inferred. The time order is checked from now on."""
    table = Part("entity-table", columns=(), keys=[], numbers=np.empty((3, 0)))
    search_rows = 16 * (estimator["label_encoder"].tag == "targets")
    index = Part("entity-index", group_columns=(), table=table, infers_group=False, remaining_search_rows=search_rows)
    index.update(inference=None, time_column=None, time_order=None)
    estimator.update(group_by=None, entity_index=index)


@migrates("features")
def keep_utc_clock(encoder: Part) -> None:
    """A model that has learned the time of day of dates in UTC continues to do so."""
    encoder["uses_local_clock"] = not any(name and name[1] == "<seconds>" for name in encoder["columns"]["names"])
