"""Ternary feature masks (Masana, Tuytelaars and van de Weijer, 2021)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ocl_recur.core.validation import check_boolean, check_integer
from ocl_recur.methods.base import Setup
from ocl_recur.methods.neural.layers import UNBOUNDED_SIZE, Dense, Layer, Parameter, step_layers
from ocl_recur.methods.neural.shared_layer_pool import SequentialLearner, SharedLayerPool
from ocl_recur.methods.parts.setup_validation import check_default_learner_and_network
from ocl_recur.networks.mlp.network import NEW_CLASS_BIAS_OFFSET
from ocl_recur.state import Stateful

NORMALIZATION_LEARNING_RATE = 0.03  # for the scales and shifts, whose magnitude is about 1
MAX_LAYER_UNITS = 4096


class FeatureNormalization(Stateful, tag="unit-norm"):
    """Task-specific feature normalization: a trainable scale and shift for each unit."""

    def __init__(self, unit_count: int) -> None:
        self.scale_and_shift = Parameter(np.array([np.ones(unit_count), np.zeros(unit_count)]))

    def __call__(self, X: Tensor) -> Tensor:
        scales, shifts = self.scale_and_shift.get_tensors()
        return shifts.addcmul(X, scales)

    def step(self, learning_rate_scale: float) -> None:
        self.scale_and_shift.step(learning_rate_scale * NORMALIZATION_LEARNING_RATE)


class MaskedLayer(NamedTuple):
    """One concept's view of a shared layer: its first `unit_count` units, which are frozen once the layer has more."""

    layer: Dense
    unit_count: int
    normalization: FeatureNormalization

    def __call__(self, X: Tensor) -> Tensor:
        return self.normalization(self.layer(X, self.unit_count))

    def step(self, learning_rate_scale: float) -> None:
        step_layers([self.layer, self.normalization], learning_rate_scale)


@dataclass
class TaskParameters(Stateful, tag="masked-state"):
    """One concept's state: the number of shared units that it uses, its feature normalizations and its head."""

    unit_count: int
    normalizations: list[FeatureNormalization]
    head: Dense


class MaskedLearner(SequentialLearner, tag="masked-learner"):
    """A learner whose concepts share two growing hidden layers, and have their own `TaskParameters`."""

    def __init__(self, units_per_concept: int, max_units: int, uses_masks: bool) -> None:
        super().__init__()
        self.units_per_concept, self.max_units, self.uses_masks = units_per_concept, max_units, uses_masks
        self.shared_layers = [Dense(0, 0, None), Dense(0, 0, None)]

    def create_state(self, rng: np.random.Generator) -> TaskParameters:
        """Add units for a new concept to the shared layers, freeze the earlier weights, and return its parameters."""
        first_layer, second_layer = self.shared_layers
        previous_count = unit_count = first_layer.shape[1]
        if self.uses_masks or not previous_count:
            unit_count = min(previous_count + self.units_per_concept, self.max_units)
        if self.uses_masks:
            first_layer.frozen_shape = (UNBOUNDED_SIZE, previous_count)
            second_layer.frozen_shape = (previous_count, previous_count)
        first_layer.resize(self.feature_count, unit_count, rng)
        second_layer.resize(unit_count, unit_count, rng)
        normalizations = [FeatureNormalization(unit_count), FeatureNormalization(unit_count)]
        return TaskParameters(unit_count, normalizations, Dense(unit_count, self.output_count, None))

    def resize_state(self, state: TaskParameters) -> None:
        self.shared_layers[0].resize(self.feature_count, 0)
        state.head.resize(0, self.output_count, bias=NEW_CLASS_BIAS_OFFSET)

    def build_layers(self, state: TaskParameters) -> list[Layer]:
        hidden_layers = zip(self.shared_layers, state.normalizations, strict=True)
        return [*(MaskedLayer(layer, state.unit_count, norm) for layer, norm in hidden_layers), state.head]


class TernaryMasks(SharedLayerPool, tag="ternary-masks"):
    """Each concept adds `units` to both hidden layers of one network, uses the earlier units, and masks the later ones.

    A concept trains only the weights connected to its own units, and its own head, scales and shifts, so it cannot
    change an earlier concept's outputs. It trains no shared weight once a later concept has added units, or if the
    layers already had `total` units when it was created.

    Based on a description of the paper; no code was found, and all details are our own.

    Parameters
    ----------
    units
        The number of units that each concept adds to each hidden layer.
    total
        The maximum number of units in a hidden layer.
    masks
        Whether the units of other concepts are frozen. If False, all concepts train the same units.
    detector
        The drift detector: `"page-hinkley"`, `"ddm"`, `"seed"`, or a River drift detector.
    zone
        The size of the warning window: the number of rows collected after a change before a concept is chosen.
    """

    def __init__(
        self,
        setup: Setup,
        units: int = 32,
        total: int = 320,
        masks: bool = True,
        detector: object = "page-hinkley",
        zone: int = 32,
    ) -> None:
        total = check_integer("total", total, max_value=MAX_LAYER_UNITS)
        learner = MaskedLearner(check_integer("units", units, max_value=total), total, check_boolean("masks", masks))
        check_default_learner_and_network(setup, "ternary-masks")
        super().__init__(setup, learner, detector, zone)
