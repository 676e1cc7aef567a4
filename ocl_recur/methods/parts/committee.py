"""An online ensemble in which every member keeps training."""

from collections.abc import Sequence

import numpy as np

from ocl_recur.core.validation import check_integer
from ocl_recur.events import Event
from ocl_recur.methods.base import Method, Setup
from ocl_recur.methods.parts.backlog import DelayBuffer
from ocl_recur.methods.parts.mistakes import ErrorMetric
from ocl_recur.methods.parts.model import Model
from ocl_recur.methods.parts.pool import ERROR_WINDOW_ROWS
from ocl_recur.methods.parts.reactive import ACCURACY_TOLERANCE
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

ERROR_DECAY_FACTOR = 0.96  # per row, so that `recent_error` covers about the last two blocks


class EnsembleMember(Stateful, tag="member"):
    """A model with an id and its prequential error rates."""

    def __init__(self, member_id: int, model: Model) -> None:
        self.id = member_id
        self.model = model
        self.tested_row_count = 0
        self.mean_error = self.recent_error = 0.0
        """The error rate over the last few hundred rows, and over the last few dozen."""

    def update_error_rates(self, errors: np.ndarray) -> None:
        """Update both running error rates with the per-row `errors` of one block."""
        error = float(errors.mean())
        self.tested_row_count += len(errors)
        window_size = min(self.tested_row_count, max(ERROR_WINDOW_ROWS, len(errors)))
        self.mean_error += (error - self.mean_error) * len(errors) / window_size
        step_size = max(1 - ERROR_DECAY_FACTOR ** len(errors), len(errors) / self.tested_row_count)
        self.recent_error += (error - self.recent_error) * step_size

    def is_within_tolerance(self, error: float) -> bool:
        """Return whether `error` exceeds the member's mean error by at most `ACCURACY_TOLERANCE`."""
        return error <= self.mean_error + ACCURACY_TOLERANCE


class Committee(Method, tag="committee-base"):
    """Base class of ensembles whose members all train on every block, and whose predictions are averaged.

    Subclasses implement `update`. Networks differ in their initial weights and their replayed rows, and the `memory`
    capacity is divided among them. River models use online bagging: each trains on a row Poisson(1) times. There is no
    active member, so the method reports no concepts.
    """

    has_concepts = False
    regresses = has_steps_option = True

    def __init__(self, setup: Setup, members: int) -> None:
        super().__init__(setup)
        self.ensemble_size = check_integer("members", members)
        self.members: list[EnsembleMember] = []
        self.next_member_id = self.last_row_index = 0
        self.delay_buffer = DelayBuffer()
        self.error_metric = ErrorMetric(self.task.is_classification)

    def update(self, new_rows: Rows) -> None:
        """Train on the labelled `new_rows`, which are also the last rows of `delay_buffer`."""
        raise NotImplementedError

    def train(self, block: Rows) -> None:
        self.last_row_index = max(self.last_row_index, int(block.row.max()))
        if len(new_rows := block[block.labelled]):
            self.error_metric.update(new_rows.y)
            self.delay_buffer.append(new_rows)
            self.delay_buffer.pop_pending_rows(0)
            self.update(new_rows)

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        return self.predict_members(self.members, X).mean(axis=1)

    def create_member(self) -> EnsembleMember:
        self.next_member_id += 1
        return EnsembleMember(self.next_member_id - 1, Model(self.setup.create_buffer(buffer_count=self.ensemble_size)))

    def train_member(self, member: EnsembleMember, rows: Rows) -> None:
        """Train `member` on `rows`, with Poisson resampling for a River model after its first rows."""
        if member.model.row_count and not hasattr(self.learner, "network"):
            rows = rows.take(np.repeat(np.arange(len(rows)), self.rng.poisson(size=len(rows))))
        member.model.partial_fit(rows, self)

    def predict_members(self, members: Sequence[EnsembleMember], X: np.ndarray) -> np.ndarray:
        """Return the predictions of `members`, as rows × members × outputs."""
        return self.learner.predict([member.model.state for member in members], self.match_feature_count(X))

    def compute_errors(self, members: Sequence[EnsembleMember], rows: Rows) -> np.ndarray:
        """Return the errors of `members` on `rows`, as rows × members. All are 1 if the first member is untrained."""
        if not members[0].model.row_count:
            return np.ones((len(rows), len(members)))
        return self.error_metric.compute_errors(self.predict_members(members, rows.X), rows.y).astype(float)

    def evaluate_members(self, members: Sequence[EnsembleMember], new_rows: Rows) -> np.ndarray:
        """Return `compute_errors` on rows that no member has trained on, and update the members' error rates."""
        errors = self.compute_errors(members, new_rows)
        for member, member_errors in zip(members, errors.T, strict=True):
            member.update_error_rates(member_errors)
        return errors

    def record_event(
        self,
        kind: str,
        source_id: int,
        target_id: int | None = None,
        warning_window: Rows | None = None,
        **evidence: float,
    ) -> None:
        """Append an event whose source and target are member ids. The change is dated to `warning_window`'s start."""
        start_row = None if warning_window is None else int(warning_window.row[0])
        statistics: dict = {name: float(value) for name, value in evidence.items()}
        event = Event(kind, self.last_row_index, source_id, target_id, start_row, statistics, of_members=True)
        self.events.append(event)
