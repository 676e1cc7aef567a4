"""Elastic weight consolidation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ocl_recur.concepts.buffers import ReplayMemory
from ocl_recur.core.tasks import Task
from ocl_recur.core.validation import check_fraction, check_number
from ocl_recur.learners.base import get_sample_weights
from ocl_recur.learners.replay import ExperienceReplay
from ocl_recur.networks.base import ModelState, Network
from ocl_recur.networks.loss import LossSpec, QuadraticPenalty
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

# Low, because streams drift: ten times this forgets less, but loses points of accuracy on new rows.
DEFAULT_PENALTY_STRENGTH = 10.0
DEFAULT_CONSOLIDATION_ROWS = 500  # about half a visit, so that the anchor is seldom set during a concept change
DEFAULT_FISHER_DECAY_FACTOR = 0.9  # per period; below 1, so that no weight is fixed permanently


@dataclass(eq=False)
class EWCState(Stateful, tag="anchored-state"):
    """A network state with its EWC penalty. The arrays are replaced, never modified in place."""

    network_state: ModelState
    dimensions: tuple[int, int]
    """The feature count and output count that determine the arrays' layout."""
    anchor_weights: np.ndarray
    fisher_diagonal: np.ndarray
    squared_gradient_sum: np.ndarray
    """The sum of the squared gradients of the `row_count` rows since the anchor was set."""
    row_count: int = 0


class ElasticWeights(ExperienceReplay, tag="ewc"):
    """Online EWC (Kirkpatrick et al., 2017; Schwarz et al., 2018): penalizes changes to important weights.

    The penalty `strength` / 2 · Σ F (θ − θ*)² is added to the loss. A stream has no task boundaries, so every `period`
    rows θ* is set to the current weights, and F to `decay` · F plus the empirical Fisher diagonal of those rows. It
    needs no replay buffer, but replays from one if the method provides it.

    Parameters
    ----------
    network
        The network to train, passed by the estimator.
    task
        Classification or regression, passed by the estimator.
    strength
        The weight of the penalty. A larger value reduces forgetting, and slows learning.
    period
        The number of rows between updates of θ* and F.
    decay
        The fraction of the previous Fisher diagonal that each update retains, from 0 to 1.
    """

    def __init__(
        self,
        network: Network,
        task: Task,
        strength: float = DEFAULT_PENALTY_STRENGTH,
        period: int = DEFAULT_CONSOLIDATION_ROWS,
        decay: float = DEFAULT_FISHER_DECAY_FACTOR,
    ) -> None:
        super().__init__(network, task)
        self.penalty_strength = check_number("strength", strength)
        self.consolidation_rows = check_number("period", period, min_value=1)
        self.fisher_decay_factor = check_fraction("decay", decay)
        self.dimensions = (0, 0)

    def resize(self, feature_count: int, output_count: int) -> None:
        super().resize(feature_count, output_count)
        self.dimensions = (feature_count, output_count)

    def create_state(self, rng: np.random.Generator) -> EWCState:
        network_state = super().create_state(rng)
        weights = self.network.get_flat_weights(network_state)
        return EWCState(network_state, self.dimensions, weights, np.zeros_like(weights), np.zeros_like(weights))

    def copy(self, state: EWCState) -> EWCState:
        return replace(state, network_state=super().copy(state.network_state))

    def predict(self, states: Sequence[EWCState], X: np.ndarray) -> np.ndarray:
        return super().predict([state.network_state for state in states], X)

    def set_schedule_position(self, state: EWCState, row_count: int) -> None:
        super().set_schedule_position(state.network_state, row_count)

    def learn(
        self,
        state: EWCState,
        new_rows: Rows,
        replay_buffer: ReplayMemory | None,
        rng: np.random.Generator,
        step_count: int = 2,
    ) -> None:
        if state.dimensions != self.dimensions:
            state.anchor_weights, state.fisher_diagonal, state.squared_gradient_sum = (
                self.network.pad_flat_weights(vector, *state.dimensions)
                for vector in (state.anchor_weights, state.fisher_diagonal, state.squared_gradient_sum)
            )
            state.dimensions = self.dimensions
        self.network.update_scalers(state.network_state, new_rows)
        penalty = QuadraticPenalty(state.anchor_weights, state.fisher_diagonal, self.penalty_strength)
        self.run_steps(state.network_state, new_rows, replay_buffer or None, rng, step_count, penalty)
        self._consolidate_weights(state, new_rows, rng)

    def _consolidate_weights(self, state: EWCState, new_rows: Rows, rng: np.random.Generator) -> None:
        """Accumulate the squared gradients of `new_rows`, and update the anchor and the Fisher diagonal when due."""
        # With a random sign per row, the squared batch gradient estimates the sum of the rows' squared gradients.
        weights = get_sample_weights(new_rows)
        signed_weights = np.sign(rng.random(len(new_rows)) - 0.5) * np.sqrt(weights / weights.mean())
        gradient = self.network.compute_gradient(state.network_state, new_rows.X, LossSpec(new_rows.y, signed_weights))
        state.squared_gradient_sum = state.squared_gradient_sum + gradient**2
        state.row_count += len(new_rows)
        if state.row_count >= self.consolidation_rows:
            state.anchor_weights = self.network.get_flat_weights(state.network_state)
            state.fisher_diagonal = (
                self.fisher_decay_factor * state.fisher_diagonal + state.squared_gradient_sum / state.row_count
            )
            state.squared_gradient_sum, state.row_count = np.zeros_like(gradient), 0
