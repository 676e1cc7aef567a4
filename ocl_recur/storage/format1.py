"""The public loader of pickles that name classes which no longer exist."""

import os
from typing import Any

from ocl_recur.storage.migrations.unpickling import MigratingUnpickler


def load_pickle(path: str | os.PathLike[str]) -> Any:
    """Load a pickle that an earlier release wrote: a model, or any object that contains models.

    Pickle the result again to store it in the current format. Like `pickle.load`, this runs any code that the file
    names.

    Parameters
    ----------
    path
        The pickle file.
    """
    with open(path, "rb") as file:
        return MigratingUnpickler(file).load()
