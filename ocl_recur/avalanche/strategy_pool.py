"""The plugin's pool with a separate state for each concept: it scores new rows, and applies the drift decisions."""

from typing import Any, Literal

import numpy as np
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from ocl_recur.avalanche.base_pool import BaseStrategyPool
from ocl_recur.avalanche.epochs import EpochTracker
from ocl_recur.avalanche.learner import ACTIVE_STATE, InPlaceRestorePolicy, StrategyLearner, StrategyTrainer
from ocl_recur.avalanche.minibatch import (
    MISSING_FORWARD_HOOK_MESSAGE,
    extract_logits,
    predict_rows,
    prepare_drift_inputs,
)
from ocl_recur.avalanche.model_state import ModelSnapshot
from ocl_recur.avalanche.replay_trainer import ReplayTrainer
from ocl_recur.avalanche.routed_predictor import RoutedPredictor
from ocl_recur.avalanche.scoring_schedule import ScoringSchedule
from ocl_recur.avalanche.shared_replay import SharedReplay
from ocl_recur.concepts.buffers import ReplayBuffer
from ocl_recur.concepts.store import Concept
from ocl_recur.core.tasks import Classification
from ocl_recur.drift.controller import DriftController
from ocl_recur.drift.evidence import DriftEvidence, SwitchDecision
from ocl_recur.drift.sliding_window import MAX_WINDOW_ROWS
from ocl_recur.events import ConceptInfo
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.detectors import create_detector
from ocl_recur.pool.settings import PoolSettings
from ocl_recur.pool.switching import switch_concept
from ocl_recur.rows import Rows, joined

MAX_EVIDENCE_ROWS = MAX_WINDOW_ROWS // 3  # rows per call of the controller, which makes at most one decision per call
# The window of the latest rows gets budget // this value: it only supplies rows missed before a detection.
RECENT_BUDGET_DIVISOR = 12
EVALUATION_ROWS = 256  # buffer rows on which the active state is evaluated
# A stored concept is scored if its input likelihood reaches the active concept's over this many rows.
LIKELIHOOD_WINDOW_ROWS = 8


class StrategyPool(BaseStrategyPool, tag="strategy-pool"):
    """Detects concept changes for a strategy that learns each row immediately.

    Rows are scored later, in blocks, under states that have not been trained on them.
    """

    caches = ("new_row_columns", "new_row_logits")
    shared_replay: SharedReplay
    epoch_tracker: EpochTracker

    def __init__(
        self, replay_trainer: ReplayTrainer, mem_size: int, budget: int | None, max_concepts: int, detector: Any
    ) -> None:
        super().__init__(replay_trainer)
        self.learner = StrategyLearner(replay_trainer)
        buffer_capacity = budget // RECENT_BUDGET_DIVISOR if budget else mem_size
        settings = PoolSettings(challenger=False)
        self.setup = Setup(self.learner, Classification(), buffer_capacity=buffer_capacity, max_concepts=max_concepts)
        self.forgetting_policy = InPlaceRestorePolicy(self.setup)
        self.trainer = StrategyTrainer(self.setup, settings, self.forgetting_policy, replay_trainer.rng, [])
        self.store = self.trainer.store
        self.controller = DriftController(self.store, settings, True, detector and create_detector(detector))
        self.shared_replay = self.learner.shared_replay = SharedReplay(
            self.store, replay_trainer.rng, budget and budget - self.trainer.recent_buffer.capacity
        )
        self.epoch_tracker, self.routed_predictor = EpochTracker(self), RoutedPredictor(self)
        self.new_row_columns: list[Tensor] = []
        self.new_row_logits: np.ndarray | None = None
        self.pending_batches: list[Rows] = []
        self.scoring_schedule = ScoringSchedule()
        self.pre_update_state: ModelSnapshot | None = None
        """The active state before it was trained on any pending row."""
        self.shared_replay.allocate_capacity()

    @property
    def budget(self) -> int | None:
        return self.shared_replay.capacity and self.shared_replay.capacity + self.trainer.recent_buffer.capacity

    @property
    def stored_rows(self) -> int:
        return len(self.trainer.recent_buffer) + sum(len(concept.model.buffer) for concept in self.store.concepts)

    @property
    def replaces_eval_output(self) -> bool:
        return len(self.store.concepts) > 1

    def describe_concepts(self) -> list[ConceptInfo]:
        return self.controller.describe_concepts()

    def identify_concept(self, X: Tensor) -> int:
        return self.controller.identify_concept(prepare_drift_inputs(X.detach().cpu().numpy()))

    def predict_logits(self, X: Tensor, concept: int | Literal["any"]) -> Tensor:
        if concept == "any":
            return self.routed_predictor.predict_logits(self.learner.model, X)
        return self.learner.model.forward_with_states([self.store[concept].model.state or ACTIVE_STATE], X)[0]

    def attach_strategy(self, strategy: SupervisedTemplate) -> None:
        self.learner.attach_strategy(strategy)
        self.routed_predictor.invalidate_router()

    def start_later_epoch(self) -> None:
        """Score the pending rows, so that the correct concept is active before the next epoch trains on them."""
        if self.pending_batches:
            self.process_pending_rows()
        super().start_later_epoch()

    def start_iteration(self, indices: np.ndarray, new_rows: Rows | None) -> None:
        strategy, self.new_row_logits = self.learner.strategy, None
        if new_rows is not None:
            self.pending_batches.append(new_rows)
            self.new_row_columns = [column[indices] for column in strategy.mbatch]
            if self.learner.class_means is not None:  # the strategy's output will have no logits
                self.predict_new_rows()
        elif strategy.clock.train_exp_epochs:
            self.epoch_tracker.replace_conflicting_rows(strategy)

    def predict_new_rows(self) -> np.ndarray:
        if self.new_row_logits is None:
            self.new_row_logits = predict_rows(self.learner.strategy, self.learner.model, self.new_row_columns)
        return self.new_row_logits

    def after_forward(self, strategy: SupervisedTemplate, new_row_indices: np.ndarray) -> None:
        self.prepare_update()
        trainer, has_logits = self.replay_trainer, self.learner.class_means is None
        indices = new_row_indices + trainer.count_prepended_rows(strategy)
        # The class means exclude the strategy's own replayed rows, which may be from a conflicting concept.
        if not has_logits and len(concept_indices := np.r_[indices, trainer.get_replay_slice(strategy)]):
            self.learner.model.update_class_means(strategy.mb_x[concept_indices], strategy.mb_y[concept_indices])
        if len(indices):
            self._record_logits(extract_logits(strategy.mb_output)[indices] if has_logits else self.predict_new_rows())
        trainer.balance_gradients(strategy)

    def finish_iteration(self) -> None:
        if (batches := self.pending_batches) and self.scoring_schedule.should_score(
            self.rows_seen - batches[0].row[0], self.trainer.active_model.buffer.seen_count
        ):
            self.process_pending_rows()

    def finish_later_epochs(self) -> None:
        self.epoch_tracker.finish_experience()

    def prepare_update(self) -> None:
        """Complete the snapshots before a step changes the model, and keep the state that scores the pending rows."""
        self.learner.track_trainable_weights(self._get_snapshots)
        if self.pending_batches:
            self.pre_update_state = self.pre_update_state or self.learner.create_snapshot()

    def _record_logits(self, logits: np.ndarray) -> None:
        """Record the strategy's logits for the rows last added, before it trains on them."""
        self.scoring_schedule.update(
            int(np.count_nonzero(logits.argmax(axis=1) != self.pending_batches[-1].y)), len(logits)
        )
        self.trainer.resize(0, logits.shape[1])

    def process_pending_rows(self) -> None:
        """Score the pending rows, apply the controller's decisions, and take the extra training steps."""
        if self.pre_update_state is None:
            raise TypeError(MISSING_FORWARD_HOOK_MESSAGE)
        self.prepare_update()
        rows, store = joined(self.pending_batches), self.store
        inputs = prepare_drift_inputs(rows.X)
        likelihoods = self.controller.compute_input_likelihoods(inputs)
        candidate_states = self._select_candidate_states(likelihoods.log_likelihoods)
        states = {store.active_concept.id: self.pre_update_state} | candidate_states
        self.pending_batches, self.pre_update_state = [], None
        predictions = self.learner.predict(list(states.values()), rows.X)
        losses, distances = self.setup.task.compute_errors(predictions, rows.y)
        state_indices = {concept_id: index for index, concept_id in enumerate(states)}

        self.trainer.train_challenger(rows)
        self.trainer.add_to_buffer(rows)
        for start in range(0, len(rows), MAX_EVIDENCE_ROWS):
            block, active_index = slice(start, start + MAX_EVIDENCE_ROWS), state_indices.get(store.active_concept.id, 0)
            # A concept that was not scored gets the active concept's scores, which are no evidence for a switch.
            order = [state_indices.get(concept.id, active_index) for concept in store.concepts]
            scores = losses[block].take(order, axis=1), distances[block].take(order, axis=1)
            if len(rows) > MAX_EVIDENCE_ROWS:
                likelihoods = self.controller.compute_input_likelihoods(inputs[block])
            y_pred = predictions[block, active_index].argmax(axis=1)
            evidence = DriftEvidence(rows.row[block], inputs[block], rows.y[block], *scores, likelihoods, y_pred)
            if decision := self.controller.observe(evidence):
                self._apply_decision(decision, rows)
                state_indices.setdefault(store.active_concept.id, active_index)
        self.update_shared_replay()
        self.replay_trainer.run_extra_steps(
            self.learner.strategy, self.shared_replay, len(rows), self.trainer.active_model.buffer.seen_count
        )

    def update_shared_replay(self) -> None:
        self.shared_replay.update_compatible_concepts(self._matches_active_inputs)

    def evaluate_active_state(self, replay_buffer: ReplayBuffer) -> tuple[float, float]:
        """Return the active state's mean loss (the error measure) and error rate on a sample of `replay_buffer`."""
        rows = replay_buffer.sample(EVALUATION_ROWS, self.replay_trainer.rng)
        loss, error = self.setup.task.compute_errors(self.learner.predict([ACTIVE_STATE], rows.X), rows.y)
        return float(loss.mean()), float(error.mean())

    def _get_snapshots(self) -> list[ModelSnapshot]:
        snapshots = [concept.model.state for concept in self.store.concepts]
        snapshots += [entry[-1] for entry in (*self.trainer.snapshots.entries, self.trainer.final_epoch_state) if entry]
        return [snapshot for snapshot in (*snapshots, self.pre_update_state) if snapshot and snapshot.tensors]

    def _matches_active_inputs(self, concept: Concept) -> bool:
        """Return whether the input distribution of `concept` is indistinguishable from the active concept's.

        The controller gives such a concept exactly the active concept's likelihood, so one row suffices as a test.
        """
        inputs = prepare_drift_inputs(concept.model.buffer.get_rows().X[:1])
        log_likelihoods = self.controller.compute_input_likelihoods(inputs).log_likelihoods[0]
        get_index = self.store.concepts.index
        return bool(log_likelihoods[get_index(concept)] == log_likelihoods[get_index(self.store.active_concept)])

    def _select_candidate_states(self, log_likelihoods: np.ndarray) -> dict[int, ModelSnapshot]:
        """Return the stored states to score, by concept id, given the input `log_likelihoods` (rows × concepts).

        These are the concepts that match the inputs in some window of rows. After an error spike, or while a new
        concept is being validated, they are all stored concepts.
        """
        store = self.store
        log_ratios = log_likelihoods - log_likelihoods[:, [store.concepts.index(store.active_concept)]]
        window_starts = np.arange(0, len(log_ratios), LIKELIHOOD_WINDOW_ROWS)
        input_matches = np.add.reduceat(log_ratios, window_starts).max(axis=0) >= 0
        should_score_all = self.scoring_schedule.has_error_spike or (
            not store.active_concept.visit_count
            and self.controller.rows_since_decision <= self.controller.settings.trial
        )
        return {
            concept.id: concept.model.state
            for concept, matches_inputs in zip(store.concepts, input_matches, strict=True)
            if concept is not store.active_concept and (matches_inputs or should_score_all)
        }

    def _apply_decision(self, decision: SwitchDecision, latest_rows: Rows) -> None:
        """Switch concepts, redistribute the buffers' rows and capacity, and train on the rows since the change."""
        source, previous_concepts = self.store.active_concept, list(self.store.concepts)
        overflow_rows = self._collect_overflow_rows(decision.change.start_row, latest_rows)
        self.forgetting_policy.should_restore = not self._can_reuse_active_state(decision.change.target_id)
        switch_concept(decision, self.controller, self.trainer)
        for removed_concept in (concept for concept in previous_concepts if concept not in self.store.concepts):
            self.shared_replay.transfer_rows(removed_concept, source, decision.change.start_row)
        self.shared_replay.allocate_capacity()
        self.trainer.active_model.buffer.add(overflow_rows, self.replay_trainer.rng)
        self.update_shared_replay()
        self.trainer.train_on_missed_rows(decision)

    def _collect_overflow_rows(self, start_row: int, latest_rows: Rows) -> Rows:
        """Return the available rows from `start_row` on that have left the recent buffer, which a budget makes small.

        They are removed from the previous concept's buffer, so a class that occurs only in them would otherwise be
        lost.
        """
        buffered_rows = self.trainer.active_model.buffer.get_rows()
        window_start = self.rows_seen - len(self.trainer.recent_buffer)
        sources = (buffered_rows, min(window_start, latest_rows.row[0])), (latest_rows, window_start)
        return joined([rows[(rows.row >= start_row) & (rows.row < end_row)] for rows, end_row in sources if len(rows)])

    def _can_reuse_active_state(self, target_id: int | None) -> bool:
        """Return whether the active state has learned concept `target_id` through replay as well as its stored state.

        If so, it is preferable, because the stored state lacks everything that was learned since.
        """
        if target_id is None or target_id not in self.shared_replay.compatible_ids:
            return False
        return self.evaluate_active_state(self.store[target_id].model.buffer)[1] <= self.store[target_id].mean_error
