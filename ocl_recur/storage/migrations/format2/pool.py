"""The default method and its experts."""

from ocl_recur.storage.migrations.format2.history import create_history_expert
from ocl_recur.storage.migrations.format2.prediction_layer import create_layer
from ocl_recur.storage.migrations.format2.registry import migrates
from ocl_recur.storage.migrations.graph import Part
from ocl_recur.storage.schema.declaration import UNSET
from ocl_recur.storage.schema.pool import EXPERT_NAMES


@migrates("trainer")
def add_challenger_and_snapshots(trainer: Part) -> None:
    """A model of format 1 has none, so its trainer rebuilds them."""
    trainer.add_missing(learner=UNSET, recent=UNSET, challenger=UNSET, snapshots=UNSET)


@migrates("pool")
def migrate_pool(pool: Part) -> None:
    """A name of format 2 has only its concept's state, so recalling it resets the experts."""
    pool.add_missing(prediction_snapshots={}, masked_classes=[], max_block_entries=64)
    pool.discard("kinship", "unlabelled", "dated")


@migrates("predictor")
def migrate_predictor(predictor: Part) -> None:
    """Merge the combiner and the experts into one layer. Only `history` remains a part."""
    expert_names, experts = predictor["settings"].get("experts", UNSET), predictor.pop("experts")
    expert_names = EXPERT_NAMES if expert_names is None or expert_names is UNSET else expert_names
    combiner = predictor.pop("combiner")
    predictor["layer"] = create_layer(predictor, list(expert_names), experts, combiner) if expert_names else None
    # A model of format 1 has no experts, so its predictor creates this one.
    predictor["history"] = create_history_expert(experts["history"], combiner) if "history" in experts else UNSET
    predictor.discard("tabulator", "sleep", "router", "routes", "stale", "rules", "asked")


@migrates("belief")
def drop_transient_filter_state(belief: Part) -> None:
    belief.discard("by_class", "visit")
