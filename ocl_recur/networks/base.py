"""The interface between a learner and a network."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ocl_recur.networks.loss import LossSpec, QuadraticPenalty
from ocl_recur.rows import Rows

ModelState = Any
"""One concept's weights, scaler statistics and optimizer state. Only the object that created it reads its fields."""


class Network(Protocol):
    """One architecture that runs any number of states: the built-in MLP, or a user's module.

    Random numbers come from the `rng` argument, never from a global generator.
    """

    has_low_step_cost: bool
    """Whether an optimizer step is cheap compared with the rest of the processing of a block."""
    settings: Any
    step_count: int
    """The total number of optimizer steps on all states."""

    def resize(self, feature_count: int, output_count: int) -> None:
        """Set the number of input features and of outputs, for existing and new states."""

    def create_state(self, rng: np.random.Generator) -> ModelState:
        """Return an untrained state. `resize` must have been called."""

    def copy(self, state: ModelState) -> ModelState:
        """Return a snapshot of `state` that further training does not affect.

        For a large module, the snapshot is quantized and has no optimizer state. Copying a snapshot is exact.
        """

    def forward(self, states: Sequence[ModelState], X: np.ndarray) -> np.ndarray:
        """Return the raw outputs in evaluation mode, rows × states × outputs, without modifying the states."""

    def compute_embeddings(self, state: ModelState, X: np.ndarray) -> np.ndarray:
        """Return the inputs of the last layer, rows × units, without modifying `state`."""

    def update_scalers(self, state: ModelState, new_rows: Rows) -> None:
        """Update the input and target scalers of `state`. Call it once for each new row, before training on it."""

    def set_schedule_position(self, state: ModelState, row_count: int) -> None:
        """Set the position of the learning rate and averaging schedules: the number of rows seen of one concept."""

    def step(
        self,
        state: ModelState,
        X: np.ndarray,
        loss: LossSpec,
        rng: np.random.Generator,
        penalty: np.ndarray | QuadraticPenalty | None = None,
        step_count: int = 1,
    ) -> None:
        """Split the rows into `step_count` equal batches, and take one optimizer step on each, in order.

        `penalty` is added to the gradient. It is a gradient in the layout of `get_flat_weights`, or a
        `QuadraticPenalty`.
        """

    def compute_gradient(self, state: ModelState, X: np.ndarray, loss: LossSpec) -> np.ndarray:
        """Return the gradient of `loss` in the layout of `get_flat_weights`, without modifying `state`."""

    def get_flat_weights(self, state: ModelState) -> np.ndarray:
        """Return a copy of the trainable weights as one vector."""

    def pad_flat_weights(self, flat_weights: np.ndarray, feature_count: int, output_count: int) -> np.ndarray:
        """Convert `flat_weights` from an earlier `feature_count` and `output_count` to the current layout.

        The entries of the added weights are zero.
        """
