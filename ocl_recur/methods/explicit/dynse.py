"""Dynse, dynamic classifier selection for concept drift (Almeida et al., 2018)."""

import numpy as np

from ocl_recur.core.validation import check_integer
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.ensemble import BatchEnsemble, vote
from ocl_recur.methods.parts.space import DIMENSION_COUNT, Space, compute_squared_distances
from ocl_recur.networks.base import ModelState
from ocl_recur.rows import Rows, joined


class Dynse(BatchEnsemble, tag="dynse"):
    """Trains a model on each batch, and predicts each row with the models that are accurate on its nearest neighbours.

    The selection rule is KNORA-Eliminate: a model votes if it makes at most `slack` errors on the row's `neighbours`
    nearest rows in the accuracy estimation window. If no model qualifies, those with the fewest errors vote.

    Checked against the authors' code (paulorla/dynse: `StreamDynse`, `KnoraEliminateClassificationEngine` and the
    factories), which gives the 9 neighbours, the slack of 2 and pruning by age. Differences:

    - The window is shorter than one batch, instead of four batches long, so that it soon holds only the new concept.
    - The selected models' probabilities are averaged, instead of combined by majority vote.
    - Neighbours are searched in the shared `Space`.

    Parameters
    ----------
    batch
        The number of rows in a batch.
    members
        The maximum number of ensemble members.
    window
        The size of the accuracy estimation window: the number of recent labelled rows searched for neighbours.
    neighbours
        The number of nearest neighbours on which the models are evaluated for each row.
    slack
        The number of errors on those neighbours that a model may make and still vote.
    """

    regresses = True

    def __init__(
        self, setup: Setup, batch: int = 256, members: int = 25, window: int = 96, neighbours: int = 9, slack: int = 2
    ) -> None:
        super().__init__(setup, batch, members)
        self.window_size = check_integer("window", window)
        self.neighbour_count = check_integer("neighbours", neighbours)
        self.slack = check_integer("slack", slack, min_value=0)
        self.feature_space = Space()
        self.window_rows: list[Rows] = []
        self.window_points = np.empty((0, DIMENSION_COUNT))
        self.window_errors = np.empty((0, 0))
        """The errors on the window, as rows × voting states."""
        self.first_member_id = 0

    def get_voting_states(self) -> list[ModelState]:
        """Return the states of the members, followed by the candidate's if it has been trained."""
        return [*self.members, self.candidate_model.state] if self.candidate_model.row_count else self.members

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        distances = compute_squared_distances(self.feature_space(X), self.window_points)
        neighbour_indices = distances.argsort(axis=1, kind="stable")[:, : self.neighbour_count]
        error_counts = self.window_errors[neighbour_indices].sum(axis=1)
        is_selected = error_counts <= np.maximum(error_counts.min(axis=1, keepdims=True), self.slack)
        return vote(self.learner.predict(self.get_voting_states(), X), is_selected)

    def update(self, new_rows: Rows, is_batch_full: bool) -> None:
        """Slide the accuracy estimation window over `new_rows`, and update every model's errors on it."""
        self.feature_space.update(new_rows.X)
        window = joined([*self.window_rows, new_rows])[-self.window_size :]
        self.window_rows = [window]
        states = self.get_voting_states()
        # Only the last state has been trained since the previous call, so the others keep their earlier errors.
        errors = np.empty((len(self.window_errors) + len(new_rows), len(states)))
        evicted_since = self.evicted_count - self.first_member_id
        errors[: -len(new_rows), :-1] = self.window_errors[:, evicted_since : evicted_since + len(states) - 1]
        errors[-len(new_rows) :] = self.error_metric.compute_errors(
            self.learner.predict(states, new_rows.X), new_rows.y
        )
        self.window_errors, self.first_member_id = errors[-self.window_size :].copy(), self.evicted_count
        last_predictions = self.learner.predict(states[-1:], window.X)
        self.window_errors[:, -1] = self.error_metric.compute_errors(last_predictions, window.y)[:, 0]
        self.window_points = self.feature_space(window.X)
