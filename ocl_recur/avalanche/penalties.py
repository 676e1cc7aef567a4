"""Suspension of other plugins' penalties that would pull the model towards a conflicting concept."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack

import numpy as np
from avalanche.training import plugins
from avalanche.training.templates import SupervisedTemplate

from ocl_recur.avalanche.overrides import override_attributes
from ocl_recur.concepts.store import ConceptStore
from ocl_recur.state import Stateful

PENALTY_PLUGIN_TYPES = (
    plugins.EWCPlugin,
    plugins.FeatureDistillationPlugin,
    plugins.LFLPlugin,
    plugins.LwFPlugin,
    plugins.MASPlugin,
    plugins.RWalkPlugin,
    plugins.SynapticIntelligencePlugin,
)
"""The plugins whose `before_backward` penalizes a difference from the model at the end of an earlier experience."""


class PenaltyFilter(Stateful, tag="penalty-filter"):
    """Records the stream position at which each experience ended, and so the concept that its penalty protects."""

    caches = ("overrides",)

    def __init__(self) -> None:
        self.end_rows: dict[int, int] = {}
        """By Avalanche's experience counter. It stays empty unless the strategy has a penalty plugin."""
        self.overrides: ExitStack | None = None

    def record_experience(self, strategy: SupervisedTemplate, end_row: int) -> None:
        if any(isinstance(plugin, PENALTY_PLUGIN_TYPES) for plugin in strategy.plugins):
            self.end_rows[strategy.clock.train_exp_counter] = end_row

    def suspend_conflicting_penalties(
        self, strategy: SupervisedTemplate, store: ConceptStore, concept_ids: Collection[int]
    ) -> None:
        """Disable the penalties of all concepts but `concept_ids`, until `resume_penalties`."""
        self.resume_penalties()
        if not self.end_rows:
            return
        stack = self.overrides = ExitStack()
        protected_ids = store.get_concept_ids(np.fromiter(self.end_rows.values(), int) - 1)
        is_conflicting = ~np.isin(protected_ids, list(concept_ids))
        conflicting_experiences = set(np.fromiter(self.end_rows, int)[is_conflicting].tolist())
        for plugin in strategy.plugins if conflicting_experiences else ():
            if isinstance(plugin, plugins.EWCPlugin):  # it has a separate term for each experience
                anchors = {
                    key: value for key, value in plugin.saved_params.items() if key not in conflicting_experiences
                }
                stack.enter_context(override_attributes(plugin, saved_params=defaultdict(dict, anchors)))
            elif isinstance(plugin, PENALTY_PLUGIN_TYPES) and is_conflicting[-1]:
                stack.enter_context(override_attributes(plugin, before_backward=lambda *args, **kwargs: None))

    def resume_penalties(self) -> None:
        if self.overrides is not None:
            self.overrides.close()
