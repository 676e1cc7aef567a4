"""Nacre (Wu, Koh, Dobbie and Lacombe, 2021)."""

import math

import numpy as np

from ocl_recur.core.validation import check_boolean, check_integer
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE, Setup
from ocl_recur.methods.meta_learning.pearl import PEARL
from ocl_recur.methods.parts.backlog import MAX_LOOKBACK_ROWS
from ocl_recur.methods.parts.committee import EnsembleMember
from ocl_recur.methods.parts.detectors import count_values_since_change
from ocl_recur.methods.parts.schedules import IntervalSequencePredictor
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

HOEFFDING_DELTA = 0.05  # can be large, since the bound is tested only at a predicted change
TIE_MARGIN = 0.05  # subtracted from each error difference, so that tied rows are placed before the change point
STABILIZATION_ROWS = 3 * DEFAULT_BLOCK_SIZE  # rows after a replacement before the new member is compared with the old


class MemberDriftHistory(Stateful, tag="nacre-seat"):
    """The change history of one member index in the ensemble. Positions are counted in labelled rows."""

    def __init__(self) -> None:
        self.interval_predictor = IntervalSequencePredictor()
        self.last_change_row = self.last_replacement_row = 0
        self.predicted_change_row = 0
        """The position of the next predicted change, or 0 if there is no prediction."""
        self.previous_member: EnsembleMember | None = None
        """The replaced member, kept until the change point between it and its successor has been estimated."""
        self.recent_errors = np.empty(0)


class Nacre(PEARL, tag="nacre"):
    """`PEARL` with a prediction of each member's next drift from the sequence of its drift intervals.

    Once a new member is stable, the change point is estimated by backtracking to where it began to outperform the old
    one. For `window` rows after a predicted change, a Hoeffding bound compares the member's errors with those before.
    If they have increased, the member is replaced without waiting for its detector, which remains active. With
    `steer=False`, this is PEARL.

    Checked against the authors' code (scikit-ika: `nacre.cpp`, `nacre_wrapper.py`). It has the differences of `PEARL`,
    and these:

    - The next interval is predicted by longest-suffix matching instead of a compact prediction tree.
    - The window has 48 rows instead of 100, and the bound is tested at each of its blocks instead of only at its end.
    - A member is considered stable after 48 rows, with no stability detector.
    - The authors' backtracking compares each earlier row's prediction with the latest row's label. Here each row's own
      label is used.

    Parameters
    ----------
    members
        The number of ensemble members.
    candidates
        The maximum number of stored models in the candidate queue.
    margin
        The amount by which a candidate's kappa must exceed that of the member it replaces.
    reuse_rate
        The fraction of recent drifts that must end in a reuse before the transition graph selects the candidates.
    risk
        The confidence parameter δ of the SEED detector, which bounds its false alarm probability.
    window
        The number of rows after a predicted change that are compared with those before it.
    steer
        Whether a predicted drift can trigger a replacement.
    """

    def __init__(
        self,
        setup: Setup,
        members: int = 5,
        candidates: int = 30,
        margin: float = 0.1,
        reuse_rate: float = 0.4,
        risk: float = 0.05,
        window: int = 48,
        steer: bool = True,
    ) -> None:
        super().__init__(setup, members, candidates, margin, reuse_rate, risk)
        self.window_size = check_integer(
            "window", window, min_value=DEFAULT_BLOCK_SIZE, max_value=MAX_LOOKBACK_ROWS // 2
        )
        self.uses_drift_forecast = check_boolean("steer", steer)
        self.drift_histories = [MemberDriftHistory() for _ in self.members]
        self.labelled_row_count = 0

    def find_drifted_members(self, warning_row_counts: dict[int, int], errors: np.ndarray) -> dict[int, int]:
        """Extend `warning_row_counts` with the members whose error has increased since their predicted change."""
        self.labelled_row_count += len(errors)
        predicted_drifts = {}
        for index, history in enumerate(self.drift_histories if self.uses_drift_forecast else ()):
            history.recent_errors = np.concatenate([history.recent_errors, errors[:, index]])[-MAX_LOOKBACK_ROWS:]
            if history.previous_member and self.labelled_row_count >= history.last_replacement_row + STABILIZATION_ROWS:
                self.backtrack_change_point(history, self.members[index])
            elapsed_rows = self.labelled_row_count - history.predicted_change_row
            if (
                history.predicted_change_row
                and DEFAULT_BLOCK_SIZE // 2 <= elapsed_rows < self.window_size + DEFAULT_BLOCK_SIZE
                and _has_error_increased(history.recent_errors[:-elapsed_rows], history.recent_errors[-elapsed_rows:])
            ):
                predicted_drifts[index] = elapsed_rows
        if predicted_drifts:
            self.select_candidates([self.members[index].id for index in predicted_drifts])
        return predicted_drifts | warning_row_counts

    def backtrack_change_point(self, drift_history: MemberDriftHistory, member: EnsembleMember) -> None:
        """Estimate where `member` began to outperform its predecessor, and predict the next change from that point."""
        assert drift_history.previous_member is not None
        lookback_rows = min(self.labelled_row_count - drift_history.last_change_row, MAX_LOOKBACK_ROWS)
        recent_rows = self.delay_buffer.get_recent_rows(lookback_rows)
        old_errors, new_errors = self.compute_errors([drift_history.previous_member, member], recent_rows).T
        change_row = self.labelled_row_count - count_values_since_change(old_errors - new_errors - TIE_MARGIN)
        drift_history.interval_predictor.add_interval(change_row - drift_history.last_change_row)
        interval = drift_history.interval_predictor.predict_interval()
        drift_history.last_change_row = change_row
        drift_history.predicted_change_row = change_row + round(interval) if interval else 0
        drift_history.previous_member = None

    def replace_member(self, member_index: int, warning_window: Rows) -> None:
        history = self.drift_histories[member_index]
        history.previous_member = history.previous_member or self.members[member_index]
        history.last_replacement_row = self.labelled_row_count
        history.predicted_change_row, history.recent_errors = 0, np.empty(0)
        super().replace_member(member_index, warning_window)


def _has_error_increased(errors_before: np.ndarray, errors_after: np.ndarray) -> bool:
    """Return whether the mean error has increased by more than the two-sample Hoeffding bound."""
    if not len(errors_before):
        return False
    bound = math.sqrt((1 / len(errors_before) + 1 / len(errors_after)) * math.log(1 / HOEFFDING_DELTA) / 2)
    return errors_after.mean() - errors_before.mean() > bound
