"""Learners: the algorithms that train a network on new rows and a replay buffer."""

from collections.abc import Callable, Mapping
from typing import Any

from ocl_recur.core.tasks import Task
from ocl_recur.core.validation import check_choice, check_integer, check_parameter
from ocl_recur.learners.base import Learner, NetworkLearner
from ocl_recur.learners.der import DarkReplay
from ocl_recur.learners.er_ace import AsymmetricReplay
from ocl_recur.learners.ewc import ElasticWeights
from ocl_recur.learners.mir import InterferedReplay
from ocl_recur.learners.mkd import MomentumDistillation
from ocl_recur.learners.ncm import NearestMean
from ocl_recur.learners.replay import ExperienceReplay
from ocl_recur.learners.scr import ContrastiveReplay
from ocl_recur.learners.torch_learner import TorchLearner
from ocl_recur.networks.base import Network

__all__ = [
    "LEARNERS",
    "AsymmetricReplay",
    "ContrastiveReplay",
    "DarkReplay",
    "ElasticWeights",
    "ExperienceReplay",
    "InterferedReplay",
    "Learner",
    "MomentumDistillation",
    "NearestMean",
    "Network",
    "NetworkLearner",
    "TorchLearner",
    "make_learner",
]

LEARNERS: dict[str, Callable[[Network, Task], Learner]] = {
    "er": ExperienceReplay,
    "der++": DarkReplay,
    "mir": InterferedReplay,
    "ewc": ElasticWeights,
    "ncm": NearestMean,
    "er-ace": AsymmetricReplay,
    "scr": ContrastiveReplay,
    "mkd": MomentumDistillation,
}


def make_learner(
    task: Task,
    learner: Any = "er",
    module: Callable[[], Any] | None = None,
    optimizer: Callable[..., Any] | None = None,
    device: Any = "cpu",
    settings: Mapping[str, Any] | None = None,
    augmentation: Any = "auto",
    replay_batch_size: int | None = None,
) -> Learner:
    """Create a learner on the built-in network, or on the module that `module()` returns.

    `learner` is a name in `LEARNERS`, a function of a network and a task, or a River classifier. `settings` overrides
    fields of `MLPSettings` or `ModuleSettings`.

    >>> from functools import partial
    >>> from ocl_recur.core.tasks import Classification
    >>> make_learner(Classification(), partial(ExperienceReplay, replayed=16)).replay_batch_size
    16
    """
    if optimizer is not None and module is None:
        raise ValueError("optimizer= needs module=: the built-in network has its own optimizer")
    is_valid = (
        augmentation is None or callable(augmentation) or (isinstance(augmentation, str) and augmentation == "auto")
    )
    check_parameter("augmentation", augmentation, is_valid, '"auto", None or a function of a batch tensor')
    if callable(augmentation) and module is None:
        raise ValueError("a function as augmentation= needs module=: the built-in network takes no tensors")
    if hasattr(learner, "learn_one"):
        return _create_river_learner(learner, task, module)
    if isinstance(learner, str):
        learner = LEARNERS[check_choice("learner", learner, LEARNERS)]
    if not callable(learner):
        raise TypeError(f"learner must be a name, a function of (network, task), or a River model; got {learner!r}")
    instance = learner(_create_network(task, module, optimizer, device, settings or {}, augmentation), task)
    if not hasattr(instance, "learn"):
        raise TypeError(f"learner(network, task) must return a learner; got {type(instance).__name__}")
    if replay_batch_size is not None:
        instance.replay_batch_size = check_integer("replay_batch_size", replay_batch_size, min_value=0)
    return instance


def _create_network(
    task: Task, module: Any, optimizer: Any, device: Any, settings: Mapping[str, Any], augmentation: Any
) -> Network:
    # Imported lazily: torch takes over a second to load, and the built-in network does not need it.
    if module is None:
        from ocl_recur.networks.mlp.network import MLPNetwork, MLPSettings

        return MLPNetwork(task, MLPSettings.of(settings, "the network"))
    from ocl_recur.networks.torch.network import ModuleNetwork
    from ocl_recur.networks.torch.settings import ModuleSettings

    return ModuleNetwork(
        module, optimizer, device, ModuleSettings.of(settings, "the network"), augmentation, task.is_classification
    )


def _create_river_learner(model: Any, task: Task, module: Any) -> Learner:
    from ocl_recur.learners.river_learner import RiverLearner

    if isinstance(model, type):
        raise TypeError(f"learner must be a River model instance, not a class: write {model.__name__}()")
    if module is not None:
        raise ValueError("pass a River model as learner= or a module as module=, not both")
    if not task.is_classification:
        raise ValueError("learner can be a River model only in classification, not in regression")
    return RiverLearner(model)
