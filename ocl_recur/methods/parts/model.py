"""The base model of the published methods: a learner state with its replay buffer."""

import copy

from ocl_recur.concepts.buffers import ReplayBuffer
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE, Method
from ocl_recur.networks.base import ModelState
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

WARMUP_ROWS = 256  # below this, a network is limited more by its gradient steps than by its data
WARMUP_STEPS_PER_BLOCK, STEPS_PER_BLOCK = 8, 2


class Model(Stateful, tag="base-model"):
    """A learner state and its replay buffer. `state` is None until the model has trained on a labelled row."""

    def __init__(self, replay_buffer: ReplayBuffer, uses_learning_rate_decay: bool = True) -> None:
        self.state: ModelState = None
        self.replay_buffer = replay_buffer
        self.uses_learning_rate_decay = uses_learning_rate_decay
        self.row_count = 0

    def partial_fit(self, rows: Rows, method: Method) -> None:
        """Train on the labelled `rows` block by block, with the learner and the random generator of `method`."""
        learner, rng = method.learner, method.rng
        rows = rows[rows.labelled]
        rows.X = method.match_feature_count(rows.X)
        batch_size = method.setup.batch_size or DEFAULT_BLOCK_SIZE
        for start in range(0, len(rows), batch_size):
            block = rows[start : start + batch_size]
            if self.state is None:
                self.state = learner.create_state(rng)
            learner.set_schedule_position(self.state, self.row_count if self.uses_learning_rate_decay else 0)
            step_count = WARMUP_STEPS_PER_BLOCK if self.row_count < WARMUP_ROWS else STEPS_PER_BLOCK
            learner.learn(self.state, block, self.replay_buffer, rng, method.setup.steps_per_block or step_count)
            self.replay_buffer.add(learner.add_auxiliary_data(self.state, block), rng)
            self.row_count += len(block)

    def copy(self, method: Method) -> "Model":
        clone = Model(copy.deepcopy(self.replay_buffer), self.uses_learning_rate_decay)
        clone.state, clone.row_count = method.learner.copy(self.state), self.row_count
        return clone
