"""Argument checks for methods that define their own network or training procedure."""

from ocl_recur.learners.replay import ExperienceReplay
from ocl_recur.methods.base import Setup


def check_default_learner(setup: Setup, method_name: str, own_learner_class: type | None = None) -> None:
    """Raise `ValueError` if the user set `learner=`.

    A method that is created again for images finds its own learner, of `own_learner_class`, in `setup`.
    """
    if type(setup.learner) not in (ExperienceReplay, own_learner_class):
        raise ValueError(
            f"method {method_name} defines its own training procedure and accepts no learner=; "
            f"got {type(setup.learner).__name__}"
        )


def check_default_learner_and_network(setup: Setup, method_name: str) -> None:
    """Raise `ValueError` if the user set `learner=` or `module=`."""
    check_default_learner(setup, method_name)
    if setup.has_fixed_width:
        raise ValueError(
            f"method {method_name} defines its own model and accepts no module=; "
            "pass backbone= to use the features of a pretrained network"
        )
