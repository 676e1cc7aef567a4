"""Maximally interfered retrieval."""

import numpy as np

from ocl_recur.concepts.buffers import ReplayMemory
from ocl_recur.core.tasks import Task
from ocl_recur.core.validation import check_integer
from ocl_recur.learners.base import DEFAULT_REPLAY_BATCH_SIZE
from ocl_recur.learners.replay import ExperienceReplay
from ocl_recur.networks.base import ModelState, Network
from ocl_recur.rows import Rows, joined

# Enough for a selection, but each candidate costs two forward passes per step.
DEFAULT_CANDIDATE_COUNT = 5 * DEFAULT_REPLAY_BATCH_SIZE


class InterferedReplay(ExperienceReplay, tag="mir"):
    """MIR (Aljundi et al., 2019): replays the rows whose loss a step on the new rows would increase most.

    A virtual step on the new rows alone is taken on a copy of the state. Of `candidates` rows sampled from the replay
    buffer, the `replayed` rows with the largest loss increase are added to the real step.

    Parameters
    ----------
    network
        The network to train, passed by the estimator.
    task
        Classification or regression, passed by the estimator.
    replayed
        The number of replayed rows added to the new rows in each step.
    candidates
        The number of sampled rows from which the replayed rows are selected. At least `replayed`.
    """

    def __init__(
        self,
        network: Network,
        task: Task,
        replayed: int | None = None,
        candidates: int = DEFAULT_CANDIDATE_COUNT,
    ) -> None:
        super().__init__(network, task, replayed)
        self.candidate_count = check_integer("candidates", candidates, self.get_replay_batch_size(), max_value=None)

    def sample_replay_rows(
        self, state: ModelState, new: Rows, memory: ReplayMemory, count: int, rng: np.random.Generator
    ) -> Rows:
        """Return the sampled candidates whose loss increases most after a virtual step on `new`."""
        initial_state = self.network.copy(state)  # a copy may be quantized, so both sides of the comparison are copies
        updated_state = self.network.copy(initial_state)
        self.run_steps(updated_state, new, None, rng, 1)
        # Stored rows may lack the newest features. `joined` pads them to the width of `new`.
        candidates = joined([new[:0], memory.sample(max(self.candidate_count, count), rng)])
        before, after = self.predict([initial_state, updated_state], candidates.X).swapaxes(0, 1)
        loss_increases = self.task.compute_losses(after, candidates.y) - self.task.compute_losses(before, candidates.y)
        return candidates[np.argsort(-loss_increases, kind="stable")[:count]]
