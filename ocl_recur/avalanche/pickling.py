"""Global adjustments to torch and dill: Avalanche's `save_checkpoint` and `maybe_load_checkpoint` have no hooks."""

import sys
from functools import partial
from typing import Any

import dill
import torch

from ocl_recur.storage.migrations.unpickling import find_format2_class


def expose_optimizer_modules() -> None:
    """Restore the attributes that torch deletes, such as `torch.optim.adam`, where dill looks for an optimizer's class.

    Without them dill tries to pickle the class by value, with the globals of its methods, and fails.
    """
    for name, module in list(sys.modules.items()):
        package, _, submodule = name.rpartition(".")
        if package == torch.optim.__name__:
            vars(torch.optim).setdefault(submodule, module)


def register_migrations() -> None:
    """Make dill resolve the private classes that a checkpoint of format 2 names. No other lookup changes."""
    find_class = dill.Unpickler.find_class

    def find_migrated_class(unpickler: dill.Unpickler, module: str, name: str) -> Any:
        return find_format2_class(module, name, partial(find_class, unpickler))

    dill.Unpickler.find_class = find_migrated_class
