"""The Avalanche plugin and its metrics."""

from ocl_recur.storage.migrations.format2.registry import migrates
from ocl_recur.storage.migrations.graph import Part

MOVED_FIELDS = ("epochs", "evaluation")  # from the plugin to its pool


@migrates("avalanche-plugin")
def move_parts_to_pool(plugin: Part) -> None:
    # Until its own step, a part may have only the fields of format 2.
    plugin["pool"].user_attributes |= {name: plugin.pop(name) for name in MOVED_FIELDS}


@migrates("strategy-pool")
def declare_moved_parts(pool: Part) -> None:
    pool.update({name: pool.user_attributes.pop(name) for name in MOVED_FIELDS})


@migrates("strategy-trainer")
def add_final_epoch_state(trainer: Part) -> None:
    trainer.add_missing(polished=None)


@migrates("restore-in-place")
def add_restore_flag(forgetting: Part) -> None:
    forgetting.add_missing(restores=True)


@migrates("routed-predictor")
def drop_router_cache(predictor: Part) -> None:
    predictor.discard("any_time", "fitted_to", "checked")


@migrates("strategy-learner")
def add_class_means(learner: Part) -> None:
    learner.add_missing(class_means=None)


@migrates("strategy-replay")
def add_penalty_filter_and_augmenter(replay_trainer: Part) -> None:
    replay_trainer.add_missing(penalty_filter=Part("penalty-filter", end_rows={}), augmenter=None)


@migrates("avalanche-metric-base")
def replace_pending_batch(metric: Part) -> None:
    metric.discard("loaded")  # it was set only during an iteration
    metric.add_missing(class_means=None)


@migrates("recurrence-metrics")
def add_evaluations(metric: Part) -> None:
    metric.add_missing(evaluations={})
