"""Batch-incremental ensembles, which train one new member on each batch."""

import numpy as np

from ocl_recur.core.validation import check_boolean, check_integer
from ocl_recur.events import Event
from ocl_recur.methods.base import Method, Setup
from ocl_recur.methods.parts.lead import ChallengerMixer
from ocl_recur.methods.parts.mistakes import ErrorMetric
from ocl_recur.methods.parts.model import Model
from ocl_recur.networks.base import ModelState
from ocl_recur.rows import Rows, joined

MIN_RELATIVE_WEIGHT = 0.01  # a member below this fraction of the largest weight is skipped in prediction
WARM_START_VALIDATION_ROWS = 32  # recent rows used to select the model that initializes the next candidate


class Ensemble(Method, tag="ensemble-base"):
    """Base class of batch-incremental ensembles. `candidate_model` trains online on the current batch.

    There is no active member, so the method reports no concepts.
    """

    has_concepts = False
    has_steps_option = True

    def __init__(self, setup: Setup, batch: int, members: int) -> None:
        super().__init__(setup)
        self.rows_per_batch = check_integer("batch", batch)
        self.max_members = check_integer("members", members)
        self.members: list[ModelState] = []
        self.candidate_model = Model(setup.create_buffer())
        self.evicted_count = 0
        self.error_metric = ErrorMetric(self.task.is_classification)

    def evict_member(self, member_index: int, block: Rows) -> None:
        """Remove a member, and record an `evict` event whose source is the number of earlier evictions."""
        del self.members[member_index]
        row_index = max(self.processed_row_count - 1, int(block.row.max()))
        self.events.append(Event("evict", row_index, self.evicted_count, of_members=True))
        self.evicted_count += 1


class BatchEnsemble(Ensemble):
    """An ensemble that adds the candidate after every full batch, and evicts its oldest member when over capacity.

    Subclasses implement `predict_known` and `update`.
    """

    def update(self, new_rows: Rows, is_batch_full: bool) -> None:
        """Run after the candidate has trained on `new_rows`. If `is_batch_full`, it has become the last member."""
        raise NotImplementedError

    def train(self, block: Rows) -> None:
        if not len(new_rows := block[block.labelled]):
            return
        self.error_metric.update(new_rows.y)
        self.candidate_model.partial_fit(new_rows, self)
        if is_batch_full := self.candidate_model.row_count >= self.rows_per_batch:
            self.members.append(self.candidate_model.state)
            self.candidate_model = Model(self.setup.create_buffer())
            if len(self.members) > self.max_members:
                self.evict_member(0, block)
        self.update(new_rows, is_batch_full)


class WeightedEnsemble(Ensemble, tag="weighted-ensemble-base"):
    """An ensemble whose voting weights are updated once per batch.

    Subclasses implement `get_voting_weights` and `on_batch_end`.

    The papers fit each base model to one batch, which is too few rows for a network. With `online`, the candidate is
    therefore warm-started from the network with the lowest error on recent rows, and is mixed into the prediction
    according to its recent advantage over the vote. A River model always starts untrained.
    """

    def __init__(self, setup: Setup, batch: int, members: int, online: bool) -> None:
        super().__init__(setup, batch, members)
        self.is_online = check_boolean("online", online)
        self.candidate_mixer = ChallengerMixer()
        self.batch_blocks: list[Rows] = []
        self.candidate_errors: list[np.ndarray] = []
        """The candidate's prequential errors on the labelled rows of the current batch, one array per block."""

    def get_voting_weights(self) -> np.ndarray:
        """Return one weight per member, at least one of which is positive."""
        raise NotImplementedError

    def on_batch_end(self, rows: Rows) -> None:
        """Process the full batch `rows`: admit or reject the candidate, evict members, and update the weights."""
        raise NotImplementedError

    def observe_and_select_rows(self, block: Rows) -> Rows:
        """Update any input statistics with `block`, and return its rows that count towards the batch."""
        return block[block.labelled]

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        predictions = self._predict_ensemble_and_candidate(X)
        return self.candidate_mixer.mix_predictions(predictions) if self.is_online else predictions[:, 0]

    def train(self, block: Rows) -> None:
        if len(new_rows := block[block.labelled]):
            self.error_metric.update(new_rows.y)
            if self.members or self.candidate_model.state is not None:
                errors = self.error_metric.compute_errors(self._predict_ensemble_and_candidate(new_rows.X), new_rows.y)
                self.candidate_mixer.update(errors)
                self.candidate_errors.append(errors[:, 1])
            self.candidate_model.partial_fit(new_rows, self)
        if len(selected_rows := self.observe_and_select_rows(block)):
            self.batch_blocks.append(selected_rows)
        if sum(map(len, self.batch_blocks)) >= self.rows_per_batch:
            batch, self.batch_blocks = joined(self.batch_blocks), []
            if len(labelled_rows := batch[batch.labelled]):
                self.on_batch_end(batch)
                self.candidate_model = self.create_next_candidate(labelled_rows[-WARM_START_VALIDATION_ROWS:])
                self.candidate_errors = []

    def _predict_ensemble_and_candidate(self, X: np.ndarray) -> np.ndarray:
        """Return the weighted vote and the candidate's prediction, as rows × 2 × outputs.

        While one of the two is untrained, the other's prediction is used for both.
        """
        weights = self.get_voting_weights() if self.members else np.empty(0)
        voter_indices = np.flatnonzero(weights)
        candidate_states = [] if self.candidate_model.state is None else [self.candidate_model.state]
        predictions = self.learner.predict([*(self.members[k] for k in voter_indices), *candidate_states], X)
        member_predictions, last_prediction = predictions[:, : len(voter_indices)], predictions[:, -1]
        ensemble_prediction = vote(member_predictions, weights[voter_indices]) if self.members else last_prediction
        return np.stack([ensemble_prediction, last_prediction if candidate_states else ensemble_prediction], axis=1)

    def create_next_candidate(self, recent_rows: Rows) -> Model:
        """Create the next batch's model. If `is_online`, a network starts from the best state on `recent_rows`."""
        model = Model(self.setup.create_buffer())
        if self.is_online and hasattr(self.learner, "network"):
            candidate_state = self.candidate_model.state
            states = [*(state for state in self.members if state is not candidate_state), candidate_state]
            predictions = self.learner.predict(states, self.match_feature_count(recent_rows.X))
            errors = self.error_metric.compute_errors(predictions, recent_rows.y).sum(axis=0)
            # The candidate has trained on these rows, so it is scored by its prequential errors.
            errors[-1] = np.concatenate([[0], *self.candidate_errors])[-len(recent_rows) :].sum()
            best_index = len(states) - 1 - errors[::-1].argmin()  # the newest state wins a tie
            model.state = self.learner.copy(states[best_index])
        return model


def compute_relative_weights(log_weights: np.ndarray) -> np.ndarray:
    """Exponentiate `log_weights` so that the maximum of the last axis is 1, and set negligible weights to 0.

    >>> compute_relative_weights(np.log([4, 2, 0.01]))
    array([1. , 0.5, 0. ])
    """
    weights = np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
    return np.where(weights < MIN_RELATIVE_WEIGHT, 0, weights)


def vote(predictions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Average `predictions` (rows × members × outputs) with `weights` of shape members, or rows × members.

    >>> vote(np.array([[[1.0, 0.0], [0.0, 1.0]]]), np.array([3, 1]))
    array([[0.75, 0.25]])
    """
    return (predictions * weights[..., None]).sum(axis=1) / weights.sum(axis=-1, keepdims=True)
