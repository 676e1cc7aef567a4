"""The state of the drift controller's tests."""

import numpy as np

from ocl_recur.concepts.store import Concept, ConceptStore
from ocl_recur.drift.class_errors import ClassErrorDetector
from ocl_recur.drift.evidence import DetectedChange, SwitchDecision
from ocl_recur.drift.gaussians import InputStatistics
from ocl_recur.drift.input_density import InputDensityModels
from ocl_recur.drift.loss_history import LossHistory
from ocl_recur.drift.profile import ConceptProfile
from ocl_recur.drift.recurrence_cusum import EvidenceKind, RecurrenceCusum
from ocl_recur.drift.settings import DriftSettings
from ocl_recur.preprocessing.sketch import CountSketch
from ocl_recur.state import Stateful

# Nats by which the input means separate two concepts, even while the new model's likelihood is no higher.
MEAN_DIFFERENCE_THRESHOLD = 15.0
VISIT_MARGIN_ROWS = 16  # rows at each end of a visit that may belong to the adjacent visit
SLOW_DRIFT_THRESHOLD_MULTIPLIER = 2.0  # slow covariate drift makes the loss fluctuate
UNTESTED_ERROR = 0.7  # just below `MAX_ERROR_RATE`, so that the inputs alone can reactivate a concept
VISIT_LENGTH_DECAY_FACTOR = 0.8  # applied to `longest_visit_rows` after each valid visit


class DriftStatistics(Stateful, tag="ledger"):
    """The statistics of all change tests. Their arrays are ordered like `concepts`; see `sync_with_store`."""

    def __init__(
        self, store: ConceptStore[ConceptProfile], settings: DriftSettings, sketch: CountSketch, next_row_index: int
    ) -> None:
        self.store, self.settings = store, settings
        self.concepts = list(store.concepts)
        self.active_index = self.concepts.index(store.active_concept)
        self.next_row_index = self.last_decision_row = next_row_index

        self.last_change = DetectedChange(None, store.visit_start_row, {})
        """The change that started the current visit."""
        self.longest_visit_rows = 0.0
        self.recurrence_cusum = RecurrenceCusum(len(self.concepts))
        self.loss_history = LossHistory(len(self.concepts))
        self.class_errors = ClassErrorDetector()
        self.input_models = InputDensityModels(
            sketch, [concept.profile.input_statistics for concept in self.concepts], self.active_index
        )

    @property
    def visit_start_row(self) -> int:
        return self.last_change.start_row

    @property
    def active_concept(self) -> Concept[ConceptProfile]:
        return self.concepts[self.active_index]

    @property
    def is_unconfirmed(self) -> bool:
        """Whether the active concept may still be merged into an older one."""
        return (
            not (self.active_concept.profile.is_confirmed or self.active_concept.named_snapshots)
            and len(self.concepts) > 1
            and self.settings.trial > 0
        )

    @property
    def mean_errors(self) -> np.ndarray:
        """The running mean of each concept's normalized distance, or a lenient bound if it has had no label."""
        return np.array(
            [
                concept.mean_error if concept.tested_count or concept is self.active_concept else UNTESTED_ERROR
                for concept in self.concepts
            ]
        )

    @property
    def threshold_multiplier(self) -> float:
        """The factor on all thresholds: autocorrelated rows are less informative, and long visits allow a delay."""
        autocorrelation_factor = max(
            self.loss_history.autocorrelation_time**2,
            (self.input_models.autocorrelation_time / 2) ** 0.5,
            SLOW_DRIFT_THRESHOLD_MULTIPLIER * self.input_models.has_slow_drift,
        )
        visit_rows = max(self.longest_visit_rows, self.next_row_index - self.visit_start_row)
        visit_length_factor = max(1.0, visit_rows / max(self.settings.slow_visit, 1)) ** 0.5
        return min(autocorrelation_factor * visit_length_factor, max(self.settings.most_patience, 1.0))

    def compute_separation(self) -> np.ndarray:
        """Return the z-scores (concepts × `EvidenceKind`) of the active concept's advantage over each concept."""
        separation = self.recurrence_cusum.compute_separation(self.active_index)
        has_distinct_mean = self.input_models.mean_difference_nats > MEAN_DIFFERENCE_THRESHOLD
        separation[np.flatnonzero(has_distinct_mean), EvidenceKind.INPUT] = np.inf
        return separation

    def apply_decision(self, decision: SwitchDecision) -> None:
        """Reassign the statistics since the change point to the concept that the store has just activated."""
        change = decision.change
        source = self.active_concept
        target = self.store.active_concept
        target_index = None if change.target_id is None else self.concepts.index(target)
        self.input_models.update_slow_drift(
            self.visit_start_row + VISIT_MARGIN_ROWS, change.start_row - VISIT_MARGIN_ROWS
        )
        if decision.is_valid_visit:
            self.loss_history.commit_rows(change.start_row, source)
            source.profile.is_confirmed = True
            self.longest_visit_rows = max(
                change.start_row - self.visit_start_row, VISIT_LENGTH_DECAY_FACTOR * self.longest_visit_rows
            )
        if change.has_stale_input_statistics and target_index is not None:
            target.profile.input_statistics = InputStatistics()
            self.recurrence_cusum.reset_input_evidence(target_index)
        changed_class = change.changed_class if target_index is None else None
        target.profile.is_confirmed |= changed_class is not None
        self.input_models.transfer_rows(
            source.profile.input_statistics,
            decision.rollback_row,
            target.profile.input_statistics,
            change.start_row,
            has_same_inputs=changed_class is not None,
        )
        self.recurrence_cusum.restart(self.active_index, target_index if decision.kind == "devolve" else None)
        self.class_errors.restart(target_index is None and changed_class is None, changed_class)
        if target_index is not None:
            self.loss_history.reassign_rows(change.start_row, target_index)
            # The errors of a discarded concept are no evidence against the target.
            if self.is_unconfirmed and not decision.is_valid_visit:
                self.loss_history.discard_rows(self.visit_start_row, change.start_row)
        self.last_change, self.last_decision_row = change, self.next_row_index
        self.sync_with_store()

    def sync_with_store(self) -> None:
        """Reindex all statistics to the store's current concepts, of which the new ones must come last."""
        retained_indices = [self.concepts.index(concept) for concept in self.store.concepts if concept in self.concepts]
        self.concepts = list(self.store.concepts)
        self.active_index = self.concepts.index(self.store.active_concept)
        new_concept_count = len(self.concepts) - len(retained_indices)
        self.recurrence_cusum.reindex_concepts(retained_indices, new_concept_count)
        if new_concept_count:
            self.loss_history.reset(len(self.concepts))
        else:
            self.loss_history.select_concepts(retained_indices)
        self.input_models.set_concepts(
            [concept.profile.input_statistics for concept in self.concepts], self.active_index
        )

    def discard_evidence(self, start_row: int) -> None:
        """Discard the losses from `start_row` on, and all input residuals."""
        self.loss_history.discard_rows(start_row, self.next_row_index)
        self.input_models.residual_window.clear()

    def reset_recent_state(self) -> None:
        """Discard the statistics of the recent rows."""
        self.sync_with_store()
        self.loss_history.reset(len(self.concepts))
        self.recurrence_cusum.restart(self.active_index)
        self.class_errors.restart()
        self.input_models.reset_recent_state()
