"""The fine-tuning and replay baselines: the pool's learner with one state and no stored concepts."""

import numpy as np

from ocl_recur.concepts.buffers import ReplayBuffer
from ocl_recur.core.validation import check_choice, check_number
from ocl_recur.methods.base import BlockPredictions, Method, Setup
from ocl_recur.methods.parts.detectors import PageHinkley
from ocl_recur.methods.parts.kernel_ridge_router import KernelRidgeRouter
from ocl_recur.methods.parts.mistakes import ErrorMetric
from ocl_recur.networks.base import ModelState
from ocl_recur.rows import Rows

MAX_STEPS_PER_BLOCK = 1000  # far above real use; rejects a value that would stall training
SCHEDULES = ("restart", "decay", "constant")


class Finetune(Method, tag="finetune"):
    """One network that trains on each block, without a replay buffer.

    Parameters
    ----------
    steps
        Gradient steps per block. It may be fractional, to match the cost of another method.
    schedule
        `"restart"` uses the pool's decay of the learning rate and of the weight averaging rate. The pool starts that
        decay again for each concept, so here it starts again, with the same weights, when the error rises. `"decay"`
        never starts it again, and `"constant"` keeps the initial rates.
    """

    has_concepts = False
    regresses = True
    steps_per_block = 2.0

    def __init__(self, setup: Setup, steps: float = steps_per_block, schedule: str = "restart") -> None:
        super().__init__(setup)
        self.steps_per_block = check_number("steps", steps, 1, MAX_STEPS_PER_BLOCK)
        self.step_remainder = 0.0
        self.state: ModelState = None
        self.replay_buffer: ReplayBuffer | None = None
        self.schedule = check_choice("schedule", schedule, SCHEDULES)
        self.schedule_position = 0
        """The number of rows trained on since the schedule started."""
        self.detector = PageHinkley() if schedule == "restart" else None
        self.error_metric = ErrorMetric(self.task.is_classification) if schedule == "restart" else None

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        return self.learner.predict([self.state], X)[:, 0]

    def step(self, block: Rows) -> BlockPredictions:
        result = self.predict_pending_rows(block)
        if self.detector and self.error_metric and (is_labelled := block.labelled).any():
            self.error_metric.update(y := block.y[is_labelled])
            if self.outputs:
                errors = self.error_metric.compute_errors(result.predictions[is_labelled, None], y)
                if self.detector.update(errors[:, 0]).drift:
                    self.detector.reset()
                    self.schedule_position = 0
        self.train(self.resize_for_block(block))
        return result

    def train(self, block: Rows) -> None:
        if not len(new_rows := block[block.labelled]):
            return
        if self.state is None:
            self.state = self.learner.create_state(self.rng)
        if self.schedule != "constant":
            self.learner.set_schedule_position(self.state, self.schedule_position)
            self.schedule_position += len(new_rows)
        step_count, self.step_remainder = divmod(self.step_remainder + self.steps_per_block, 1)
        self.learner.learn(self.state, new_rows, self.replay_buffer, self.rng, int(step_count))
        if self.replay_buffer is not None:
            self.replay_buffer.add(self.learner.add_auxiliary_data(self.state, new_rows), self.rng)


class Replay(Finetune, tag="replay"):
    """One network with one replay buffer for the whole stream.

    Without a module, `concept="any"` has the pool's read-out: it blends in a kernel ridge regression on the buffer.

    Parameters
    ----------
    steps
        Gradient steps per block. It may be fractional, to match the cost of another method.
    schedule
        `"restart"`, `"decay"` or `"constant"`, as for `finetune`.
    """

    caches = ("kernel_ridge_router",)
    kernel_ridge_router: KernelRidgeRouter | None = None

    def __init__(self, setup: Setup, steps: float = Finetune.steps_per_block, schedule: str = "restart") -> None:
        super().__init__(setup, steps, schedule)
        self.replay_buffer = setup.create_buffer()

    def train(self, block: Rows) -> None:
        super().train(block)
        self.kernel_ridge_router = None

    def predict_any_concept(self, X: np.ndarray, sparse: np.ndarray | None = None) -> np.ndarray:
        predictions = self.predict(X)
        if self.setup.has_fixed_width or not (self.task.is_classification and self.replay_buffer and len(X)):
            return predictions
        if self.kernel_ridge_router is None:
            self.kernel_ridge_router = KernelRidgeRouter(
                [self.replay_buffer], 0, self.outputs, self.feature_count, self.setup.date_columns
            )
        # The blend needs the network's accuracy on all concepts, of which only an upper estimate is available.
        rows = self.replay_buffer.get_rows()
        accuracy = np.mean(self.predict(rows.X).argmax(axis=1) == rows.y)
        return self.kernel_ridge_router.predict(self.match_feature_count(X), predictions[:, None], np.array([accuracy]))
