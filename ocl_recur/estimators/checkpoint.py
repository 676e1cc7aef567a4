"""Loading of estimators from the checkpoints of any release."""

import os
from collections.abc import Callable
from typing import Any

from ocl_recur import methods
from ocl_recur.events import Event
from ocl_recur.storage.file import read_checkpoint


def load(
    path: str | os.PathLike[str],
    module: Callable[[], Any] | None = None,
    optimizer: Callable[..., Any] | None = None,
    device: Any = None,
    on_event: Callable[[Event], object] | None = None,
    backbone: Callable[[], Any] | None = None,
    augmentation: Callable[[Any], Any] | None = None,
) -> Any:
    """Load a model written by `save`. It resumes with exactly the behaviour of the saved model.

    Parameters
    ----------
    path
        The checkpoint file.
    module, optimizer, on_event, augmentation
        The arguments that the model was created with. A checkpoint does not store code.
    device
        The device for the module or backbone, if it should differ from the saved one.
    backbone
        The factory function that the model was created with. A timm backbone is loaded by its stored name, and is
        downloaded if necessary.
    """
    model, _ = read(path)
    model._attach_module(module, optimizer, device, augmentation)
    model._attach_backbone(backbone, device)
    model.on_event = on_event
    return model


def read(path: str | os.PathLike[str]) -> tuple[Any, Any]:
    """Return the model and the `extra` data that was passed to `save`. For a model with a module, use `load`.

    Parameters
    ----------
    path
        The checkpoint file.
    """
    model, extra = read_checkpoint(path, import_tagged_class)
    model._finish_loading()
    return model, extra


def import_tagged_class(tag: str) -> None:
    """Import the lazily loaded module that defines `tag`: one of this package's, or that of an installed method."""
    if tag == "module-network":
        from ocl_recur.networks.torch.network import ModuleNetwork  # noqa: F401
    elif tag == "shared-pool":
        from ocl_recur.pool.shared.method import SharedNetworkPool  # noqa: F401
    elif tag == "perceptron":
        from ocl_recur.networks.mlp.network import MLPNetwork  # noqa: F401
    elif tag == "river-learner":
        from ocl_recur.learners.river_learner import RiverLearner  # noqa: F401
    else:
        for name in [tag] if tag in methods.METHODS else methods.describe():
            methods.find(name)
