"""iCaRL, incremental classifier and representation learning (Rebuffi et al., 2017)."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ocl_recur.concepts.buffers import ReplayBuffer, ReplayMemory
from ocl_recur.core.tasks import Task
from ocl_recur.core.threads import limit_blas_threads
from ocl_recur.core.validation import check_boolean, check_fraction
from ocl_recur.learners.der import DarkReplay
from ocl_recur.learners.ncm import NearestMean
from ocl_recur.methods.base import Method, Setup
from ocl_recur.methods.neural.boundaries import is_boundary_before_new_class
from ocl_recur.methods.parts.model import STEPS_PER_BLOCK
from ocl_recur.methods.parts.setup_validation import check_default_learner
from ocl_recur.networks.base import ModelState, Network
from ocl_recur.rows import Rows, joined

PERIOD_CAPACITY_DIVISOR = (
    4  # 1 / this of the buffer holds the rows since the last task boundary, and the rest exemplars
)


class DistillationNearestMean(NearestMean, tag="distilling-means"):
    """A nearest-mean-of-exemplars classifier whose network also distils the logits stored with the exemplars."""

    def __init__(self, network: Network, task: Task, distillation: float) -> None:
        super().__init__(network, task)
        self.distillation_learner = DarkReplay(network, task, alpha=distillation)

    def step(
        self, state: ModelState, new: Rows, memory: ReplayMemory | None, rng: np.random.Generator, *_: Any, **__: Any
    ) -> None:
        # By default, the labels and the logits each get a whole replay batch.
        is_default = self.replay_batch_size is None
        self.distillation_learner.replay_batch_size = (2 if is_default else 1) * self.get_replay_batch_size()
        self.distillation_learner.step(state, new, memory, rng)


class ExemplarView(NamedTuple):
    """A view of `buffer` that samples from all rows, but lists only the first `exemplars_per_class` of each class."""

    buffer: ReplayBuffer
    exemplars_per_class: int

    def __len__(self) -> int:
        return len(self.buffer)

    def sample(self, count: int, rng: np.random.Generator) -> Rows:
        return self.buffer.sample(count, rng)

    def get_rows(self) -> Rows:
        rows = self.buffer.get_rows()
        order = np.argsort(rows.y, kind="stable")
        ranks_in_class = np.arange(len(rows)) - np.searchsorted(rows.y[order], rows.y[order])
        return rows.take(order[ranks_in_class < self.exemplars_per_class])


class ICaRL(Method, tag="icarl"):
    """Selects exemplars by herding, and predicts the class with the nearest mean of exemplars.

    The network trains on new rows and exemplars, with a distillation loss on its logits for the exemplars at the last
    task boundary.

    Based on a description of the paper. These choices are our own: a boundary occurs before a new class, and when the
    rows since the last one fill a quarter of `memory`. The exemplars may fill the rest. The loss is the cross-entropy
    plus `distillation` times the squared distance between the logits. A class's mean is computed from its first 32
    exemplars and the latest block.

    Parameters
    ----------
    distillation
        The weight of the distillation loss.
    herding
        Whether exemplars are selected by herding. If False, they are selected at random.
    """

    has_concepts = False
    has_steps_option = True
    learner: DistillationNearestMean

    def __init__(self, setup: Setup, distillation: float = 0.1, herding: bool = True) -> None:
        check_default_learner(setup, "icarl", DistillationNearestMean)
        default_learner: Any = setup.learner
        distillation = check_fraction("distillation", distillation)
        learner = DistillationNearestMean(default_learner.network, setup.task, distillation)
        learner.replay_batch_size = default_learner.replay_batch_size
        super().__init__(replace(setup, learner=learner))
        self.uses_herding = check_boolean("herding", herding)
        self.exemplar_buffer = self.setup.create_buffer()
        self.state: ModelState = None
        self.period_row_count = 0
        """The number of labelled rows since the last task boundary."""

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        return self.learner.predict([self.state], X)[:, 0]

    def train(self, block: Rows) -> None:
        if not len(new_rows := block[block.labelled]):
            return
        if self.state is None:
            self.state = self.learner.create_state(self.rng)
        buffer = self.exemplar_buffer
        if buffer and is_boundary_before_new_class(new_rows.y, buffer.get_rows().y, self.period_row_count):
            self._end_period(new_rows[:0])
        exemplars = ExemplarView(buffer, self.learner.exemplars_per_class)
        self.learner.learn(self.state, new_rows, exemplars, self.rng, self.setup.steps_per_block or STEPS_PER_BLOCK)
        self.period_row_count += len(new_rows)
        is_period_complete = self.period_row_count > buffer.capacity // PERIOD_CAPACITY_DIVISOR
        if is_period_complete or len(buffer) + len(new_rows) > buffer.capacity:
            self._end_period(new_rows)
        else:
            buffer.add(new_rows, self.rng)

    def _end_period(self, new_rows: Rows) -> None:
        """Refill the buffer with the exemplars selected from its rows and from `new_rows`."""
        buffer = self.exemplar_buffer
        exemplars = self._select_exemplars(joined([buffer.get_rows(), new_rows]) if buffer else new_rows)
        buffer.remove_since(start_row=0)
        buffer.add(exemplars, self.rng)
        self.period_row_count = 0

    def _select_exemplars(self, rows: Rows) -> Rows:
        """Return the exemplars to keep from `rows`, ordered by rank within their class, with their current logits.

        The capacity that a rare class does not use goes to the other classes.
        """
        embeddings = self.learner.network.compute_embeddings(self.state.network_state, rows.X).astype(float)
        embeddings /= np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), np.finfo(float).tiny)
        ranks = np.empty(len(rows))
        for label in np.unique(rows.y).tolist():
            indices = np.flatnonzero(rows.y == label)
            order = (
                compute_herding_order(embeddings[indices]) if self.uses_herding else self.rng.permutation(len(indices))
            )
            ranks[indices[order]] = np.arange(len(indices))
        exemplar_count = self.exemplar_buffer.capacity - self.exemplar_buffer.capacity // PERIOD_CAPACITY_DIVISOR
        exemplars = rows.take(np.argsort(ranks, kind="stable")[:exemplar_count])
        return self.learner.distillation_learner.add_auxiliary_data(self.state.network_state, exemplars)


def compute_herding_order(points: np.ndarray) -> np.ndarray:
    """Order `points` greedily, so that each one brings the mean of those selected closest to the mean of all.

    >>> compute_herding_order(np.array([[0.0], [9.0], [4.0], [7.0]]))
    array([2, 3, 0, 1])
    """
    deviations = points - points.mean(axis=0)
    half_squared_norms = np.square(deviations).sum(axis=1) / 2
    order, selected_sum = np.empty(len(points), np.intp), np.zeros(points.shape[1])
    with limit_blas_threads():
        for rank in range(len(points)):
            # This minimizes |selected_sum + deviation|².
            order[rank] = best_index = (deviations @ selected_sum + half_squared_norms).argmin()
            selected_sum = selected_sum + deviations[best_index]
            half_squared_norms[best_index] = np.inf  # excludes it from later steps
    return order
