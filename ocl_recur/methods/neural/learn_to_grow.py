"""Learn-to-Grow (Li, Zhou, Wu, Socher and Xiong, 2019)."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from ocl_recur.core.validation import check_boolean, check_fraction, check_integer
from ocl_recur.methods.base import Setup
from ocl_recur.methods.neural.layers import Dense, step_layers
from ocl_recur.methods.neural.shared_layer_pool import SequentialLearner, SharedLayerPool
from ocl_recur.methods.parts.setup_validation import check_default_learner_and_network
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

REUSE, ADAPT, NEW = "reuse", "adapt", "new"
CANDIDATE_ARCHITECTURES = [
    *((first, REUSE, REUSE) for first in (ADAPT, NEW)),
    *((REUSE, second, REUSE) for second in (ADAPT, NEW)),
    *((REUSE, second, NEW) for second in (REUSE, ADAPT, NEW)),
]
"""The choices for the three layers of a stored concept that are searched, in addition to an entirely new network."""
MAX_SOURCE_CONCEPTS = 3  # only the most recently active concepts are searched
ADAPTER_RANK = 4
VALIDATION_SPLIT_DIVISOR = 4  # 1 / this of the rows are held out to compare the architectures
SEARCH_STEPS, SEARCH_BATCH_SIZE = 64, 48  # the training budget of each candidate architecture


class LowRankAdapter(Stateful, tag="adapted-layer"):
    """A stored layer plus a trainable low-rank residual, which is the product of two linear layers."""

    def __init__(self, base_layer: "Dense | LowRankAdapter", rng: np.random.Generator) -> None:
        input_count, unit_count = base_layer.shape
        self.base_layer = base_layer
        self.low_rank_layers = [Dense(input_count, ADAPTER_RANK, rng), Dense(ADAPTER_RANK, unit_count, None)]

    @property
    def shape(self) -> tuple[int, int]:
        return self.base_layer.shape

    def resize(self, input_count: int, unit_count: int, bias: float = 0.0) -> None:
        self.base_layer.resize(input_count, unit_count, bias=bias)
        self.low_rank_layers[0].resize(self.shape[0], 0)

    def freeze(self) -> None:
        for layer in (self.base_layer, *self.low_rank_layers):
            layer.freeze()

    def __call__(self, X: Tensor) -> Tensor:
        down_projection, up_projection = self.low_rank_layers
        return self.base_layer(X) + up_projection(down_projection(X))

    def step(self, learning_rate_scale: float) -> None:
        step_layers([self.base_layer, *self.low_rank_layers], learning_rate_scale)


class LearnToGrow(SharedLayerPool, tag="learn-to-grow"):
    """Searches an architecture for each new concept, in which every layer is reused, adapted or new.

    The selected architecture minimizes the error on held-out rows plus `penalty` times its added parameters, as a
    fraction of a whole network. A layer that is reused or adapted is frozen permanently. A concept's profile is its
    architecture.

    Based on a description of the paper; all details are our own. With only three layers, the architectures are
    evaluated one by one, where the paper mixes them with a softmax. A concept trains its own network until it has
    `search` rows.

    Parameters
    ----------
    search
        The number of rows of a new concept after which its architecture is searched.
    penalty
        The reduction in error that an entirely new network must achieve.
    share
        Whether a new concept may reuse stored layers.
    detector
        The drift detector: `"page-hinkley"`, `"ddm"`, `"seed"`, or a River drift detector.
    zone
        The size of the warning window: the number of rows collected after a change before a concept is chosen.
    """

    def __init__(
        self,
        setup: Setup,
        search: int = 256,
        penalty: float = 0.05,
        share: bool = True,
        detector: object = "page-hinkley",
        zone: int = 32,
    ) -> None:
        check_default_learner_and_network(setup, "learn-to-grow")
        super().__init__(setup, SequentialLearner(), detector, zone)
        self.min_search_rows = check_integer("search", search, min_value=VALIDATION_SPLIT_DIVISOR)
        self.parameter_penalty = check_fraction("penalty", penalty)
        self.uses_layer_sharing = check_boolean("share", share)

    def train_active_concept(self, rows: Rows) -> None:
        super().train_active_concept(rows)
        model = self.active_concept.model
        if self.active_concept.profile is None and model.row_count >= self.min_search_rows:
            self.active_concept.profile = (NEW,) * len(model.state)
            if (
                self.uses_layer_sharing
                and self.get_inactive_concepts()
                and len(model.replay_buffer) >= VALIDATION_SPLIT_DIVISOR
            ):
                self._search_architecture(model.replay_buffer.get_rows())

    def _search_architecture(self, rows: Rows) -> None:
        """Evaluate each candidate architecture on a split of `rows`, and retrain the best for the active concept."""
        concept = self.active_concept
        order, validation_size = self.rng.permutation(len(rows)), len(rows) // VALIDATION_SPLIT_DIVISOR
        validation_rows, training_rows = rows.take(order[:validation_size]), rows.take(order[validation_size:])
        batch_indices = self.rng.integers(len(training_rows), size=(SEARCH_STEPS, SEARCH_BATCH_SIZE))
        full_parameter_count = _count_added_parameters(concept.model.state)
        results = []
        for source_layers, architecture in self._iterate_architectures():
            state = self._build_architecture(copy.deepcopy(source_layers), architecture)
            penalty = self.parameter_penalty * _count_added_parameters(state, architecture) / full_parameter_count
            self.learner.fit(state, training_rows, batch_indices)
            probabilities = self.learner.predict([state], validation_rows.X)
            error = 1 - probabilities[np.arange(validation_size), 0, validation_rows.y].mean()
            results.append((error + penalty, source_layers, architecture))
        _, source_layers, architecture = min(results, key=lambda result: result[0])
        if set(architecture) != {NEW}:
            concept.profile, concept.model.state = architecture, self._build_architecture(source_layers, architecture)
            batch_indices = self.rng.integers(len(rows), size=(2 * SEARCH_STEPS, SEARCH_BATCH_SIZE))
            self.learner.fit(concept.model.state, rows, batch_indices)

    def _iterate_architectures(self) -> Iterator[tuple[list, tuple[str, ...]]]:
        """Yield (source layers, architecture): first the entirely new network, then the candidates of each source."""
        yield self.active_concept.model.state, self.active_concept.profile
        source_concepts = [concept for concept in self.get_inactive_concepts() if concept.profile]
        source_concepts.sort(key=lambda concept: -concept.last_active_row)
        for concept in source_concepts[:MAX_SOURCE_CONCEPTS]:
            for architecture in CANDIDATE_ARCHITECTURES:
                yield concept.model.state, architecture

    def _build_architecture(self, source_layers: list, architecture: tuple[str, ...]) -> list:
        """Return the layers of `architecture`. The `source_layers` that it reuses or adapts are frozen in place."""
        self.learner.resize_state(source_layers)
        layers = self.learner.create_state(self.rng)
        for index, (layer, choice) in enumerate(zip(source_layers, architecture, strict=True)):
            if choice != NEW:
                layer.freeze()
                layers[index] = layer if choice == REUSE else LowRankAdapter(layer, self.rng)
        return layers


def _count_added_parameters(layers: list[Any], architecture: tuple[str, ...] = (NEW, NEW, NEW)) -> int:
    """Return the number of weights that `architecture` adds to the stored `layers`."""
    sizes = [
        {REUSE: 0, ADAPT: ADAPTER_RANK * sum(layer.shape), NEW: layer.shape[0] * layer.shape[1]} for layer in layers
    ]
    return sum(size[choice] for size, choice in zip(sizes, architecture, strict=True))
