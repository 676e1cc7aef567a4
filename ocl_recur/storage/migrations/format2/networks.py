"""Networks and learners."""

from ocl_recur.storage.migrations.format2.registry import migrates
from ocl_recur.storage.migrations.graph import Part
from ocl_recur.storage.schema.declaration import UNSET


@migrates("perceptron")
def add_step_count(network: Part) -> None:
    network.add_missing(steps=0)
    network.discard("widest")


@migrates("perceptron-state")
def add_untrained_classes(state: Part) -> None:
    state.add_missing(unmet=[])


@migrates("module-state")
def drop_first_moments(state: Part) -> None:
    """The default optimizer of format 1 had momentum."""
    (state["moments"] or {}).pop("first", None)


@migrates("module-state")
def add_class_statistics(state: Part) -> None:
    state.add_missing(class_counts=None, training_prior=None, labelling_heads=None)


@migrates("module-network")
def add_image_recipe(network: Part) -> None:
    """A trained model keeps the way in which it was trained, so it has no image recipe."""
    network.add_missing(is_classification=network["output_size"] is None, augmentation="auto", image_recipe=None)
    network.add_missing(forward_rows=0, backward_rows=0)


@migrates("module-settings")
def add_image_settings(settings: Part) -> None:
    names = (
        "muon_rate",
        "pull_rate",
        "centering",
        "mixing",
        "smoothing",
        "logit_adjustment",
        "flip_averaging",
    )
    settings.add_missing(**dict.fromkeys(names, UNSET))


@migrates("learner-base")
def add_replay_batch_size(learner: Part) -> None:
    learner.add_missing(replayed=learner.user_attributes.pop("replay_batch_size", UNSET))
