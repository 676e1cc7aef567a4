"""Handling of the epochs after the first, which train the model but are excluded from drift detection."""

from typing import Any

import numpy as np
import torch
from avalanche.training.templates import SupervisedTemplate

from ocl_recur.avalanche.label_agreement import compute_nearest_neighbour_error, sample_buffer
from ocl_recur.avalanche.learner import ACTIVE_STATE
from ocl_recur.drift.controller import MIN_VISIT_ROWS
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

# Added to an error estimated from training rows: an underestimate would make normal errors look like drift.
ERROR_ESTIMATE_MARGIN = 0.1


class EpochPositions(Stateful, tag="epoch-positions"):
    """Finds the stream positions of the rows in a later epoch, if the experience has a concept change."""

    def __init__(self) -> None:
        self.start_experience(0)

    def start_experience(self, first_row: int) -> None:
        self.first_row = first_row
        self.first_epoch_batches: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
        """By first-epoch iteration: the new rows' minibatch indices, labels and stream positions."""

    def record_minibatch(self, strategy: SupervisedTemplate, new_row_indices: np.ndarray, rows: Rows) -> None:
        self.first_epoch_batches[strategy.clock.train_epoch_iterations] = new_row_indices, rows.y, rows.row

    def start_later_epoch(self, visit_start_row: int) -> None:
        if visit_start_row <= self.first_row:  # the experience has no concept change
            self.first_epoch_batches = {}

    def find_positions(self, strategy: SupervisedTemplate) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the indices of the minibatch's rows that were new in the first epoch, and their stream positions.

        Rows are identified by their order, since a change within an experience is detectable only without shuffling.
        """
        if (recorded_batch := self.first_epoch_batches.get(strategy.clock.train_epoch_iterations)) is None:
            return None
        indices, recorded_labels, positions = recorded_batch
        labels = strategy.mb_y.cpu().numpy()
        if indices.max() >= len(labels) or not np.array_equal(labels[indices], recorded_labels):  # shuffled
            self.first_epoch_batches = {}
            return None
        return indices, positions


class EpochTracker(EpochPositions, tag="later-epochs"):
    """Keeps the later epochs of an experience from mixing the separate states of two concepts."""

    def __init__(self, pool: Any) -> None:
        """`pool` is the `StrategyPool` that owns this object."""
        super().__init__()
        self.pool = pool

    def replace_conflicting_rows(self, strategy: SupervisedTemplate) -> None:
        """Replace the minibatch rows that the first epoch assigned to a conflicting concept with replayed rows."""
        if (known_positions := self.find_positions(strategy)) is None:
            return
        indices, positions = known_positions
        store, shared_replay = self.pool.store, self.pool.shared_replay
        allowed_ids = [store.active_concept.id, *shared_replay.compatible_ids]
        conflicting_indices = indices[~np.isin(store.get_concept_ids(positions), allowed_ids)]
        if len(conflicting_indices) and shared_replay:
            replay_rows = shared_replay.sample(len(conflicting_indices), shared_replay.rng)
            X, y, *other_columns = strategy.mbatch
            X, y = (
                column.index_put((torch.from_numpy(conflicting_indices),), torch.from_numpy(values).to(column))
                for column, values in ((X, replay_rows.X), (y, replay_rows.y))
            )
            strategy.mbatch = [X, y, *other_columns]

    def finish_experience(self) -> None:
        """Snapshot the model after the last epoch, as the state to store if the concept changes next."""
        pool, self.first_epoch_batches = self.pool, {}
        start_row = max(self.first_row, pool.store.visit_start_row)
        pool.trainer.final_epoch_state = start_row, pool.rows_seen, pool.learner.copy(ACTIVE_STATE)
        if (
            pool.rows_seen - start_row >= max(MIN_VISIT_ROWS, pool.trainer.active_model.buffer.seen_count / 2)
            and pool.shared_replay
        ):
            self._reestimate_mean_error()

    def _reestimate_mean_error(self) -> None:
        """Lower the active concept's reference error and loss to estimates for the model after the last epoch.

        The controller's references are from the first epoch. If later epochs improved the model greatly, a concept
        change would not exceed them, and a recurrence would not match them.

        No unseen rows remain for testing. The estimate is therefore the training error, bounded below by the
        nearest-neighbour error, which a model that fits its rows seldom exceeds on new ones.
        """
        pool, concept = self.pool, self.pool.store.active_concept
        accuracy = next(info.accuracy for info in pool.controller.describe_concepts() if info.id == concept.id)
        first_epoch_error = 1 - (accuracy or 0.0)
        sample = sample_buffer(concept.model.buffer, pool.shared_replay.rng)
        lower_bound = compute_nearest_neighbour_error(sample) + ERROR_ESTIMATE_MARGIN
        if lower_bound >= first_epoch_error:
            return
        training_scores = pool.evaluate_active_state(concept.model.buffer)
        loss, error = (max(lower_bound, score + ERROR_ESTIMATE_MARGIN) for score in training_scores)
        if error < first_epoch_error:
            pool.controller.commit_recent_losses()
            concept.mean_error = min(concept.mean_error, error)
            concept.profile.mean_loss = min(concept.profile.mean_loss, loss)
            concept.profile.is_confirmed = True  # its validation period also used first-epoch errors
