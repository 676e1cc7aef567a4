"""The public loader of Avalanche checkpoints that release 0.1.0 wrote."""

import os
from types import SimpleNamespace
from typing import Any

import dill
import numpy as np
import torch
from avalanche.training.templates import SupervisedTemplate

from ocl_recur.avalanche.minibatch import prepare_drift_inputs
from ocl_recur.avalanche.plugin import ConceptPoolPlugin
from ocl_recur.avalanche.strategy_pool import StrategyPool
from ocl_recur.drift.input_density import InputDensityModels
from ocl_recur.storage.migrations.unpickling import find_legacy_class


def load_checkpoint(strategy: SupervisedTemplate, path: str | os.PathLike[str]) -> tuple[SupervisedTemplate, int]:
    """Load a checkpoint of release 0.1.0, or a later one, in place of Avalanche's `maybe_load_checkpoint`.

    Save the strategy again to store it in the current format. Like that function, this runs any code that the file
    names.

    Parameters
    ----------
    strategy
        A strategy of the saved one's class. Its attributes are replaced.
    path
        The file that `save_checkpoint` wrote.

    Returns
    -------
    The strategy, and the number of experiences that it has been trained on.
    """
    pickle_module = SimpleNamespace(__name__=__name__, Unpickler=_MigratingUnpickler)
    checkpoint = torch.load(path, pickle_module=pickle_module, weights_only=False)
    vars(strategy).update(vars(checkpoint["strategy"]))
    for plugin in strategy.plugins:
        pool = plugin.pool if isinstance(plugin, ConceptPoolPlugin) else None
        if isinstance(pool, StrategyPool) and _lacks_input_statistics(pool):
            _recompute_input_statistics(pool)
    return strategy, checkpoint["exp_counter"]


class _MigratingUnpickler(dill.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return find_legacy_class(module, name, super().find_class)


def _lacks_input_statistics(pool: StrategyPool) -> bool:
    return pool.controller.next_row_index > 0 and not any(
        concept.profile.input_statistics.row_count for concept in pool.store.concepts
    )


def _recompute_input_statistics(pool: StrategyPool) -> None:
    """Rebuild each concept's input statistics from its replay buffer, since format 1 hashed wide rows differently."""
    statistics = [concept.profile.input_statistics for concept in pool.store.concepts]
    density_models = InputDensityModels(pool.controller.sketch, statistics, 0)
    for index, concept in enumerate(pool.store.concepts):
        if rows := concept.model.buffer.get_rows():
            rows = rows.take(np.argsort(rows.row))
            density_models.set_concepts(statistics, index)
            inputs = prepare_drift_inputs(rows.X)
            density_models.update(
                inputs, density_models.compute_likelihoods(inputs).sketched_inputs, rows.row, rows.y + 1
            )
    pool.controller.reset_transient_state()
    pool.update_shared_replay()
