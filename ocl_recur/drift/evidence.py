"""The inputs and outputs of the drift controller, and the normalization of errors."""

import math
import sys
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import kernel
from ocl_recur.drift.input_density import InputLikelihoods
from ocl_recur.state import Stateful

SCALE_CALIBRATION_ROWS = 256  # non-zero errors from which the scale of an unbounded distance is estimated
OUTLIER_SCALE_RATIO = 30.0  # calibration restarts if the scale exceeds every error of a block by this factor
REGRESSION_HALF_SATURATION = 2.0  # regression error, in multiples of the scale, that is normalized to 0.5


class DriftEvidence(NamedTuple):
    """The scores of a block of any length, computed before training on any of its rows."""

    row_indices: np.ndarray
    """The stream index of each entry. An entry that does not advance the stream is a delayed label."""
    X: np.ndarray
    """Rows × features, in float64."""
    class_indices: np.ndarray
    """The class index of each row, or -1 for an unlabelled row and throughout in regression."""
    weighted_errors: np.ndarray
    """Confidence × distance, rows × states; NaN if unlabelled. The store's concepts are the first states."""
    distances: np.ndarray
    """The distances alone, in the same shape."""
    input_likelihoods: InputLikelihoods
    """The result of `DriftController.compute_input_likelihoods(X)`."""
    predicted_classes: np.ndarray | None = None
    """The active concept's predicted classes, or None in regression."""
    challenger_index: int | None = None
    """The challenger's column among the states, if there is a challenger."""
    current_state_index: int | None = None
    """The column of the up-to-date active state, if the active concept's column holds a snapshot."""


class NormalizedScores(NamedTuple):
    """`DriftEvidence` with its errors normalized to [0, 1], which is the input of the change tests."""

    row_indices: np.ndarray
    losses: np.ndarray
    """The mean of the weighted error and the distance, in [0, 1]. NaN if unlabelled or from an earlier visit."""
    distances: np.ndarray
    log_likelihoods: np.ndarray
    is_new_row: np.ndarray
    """False for a delayed label, whose inputs have already been counted."""


@dataclass(frozen=True)
class DetectedChange(Stateful, tag="change"):
    """The result of a change test."""

    target_id: int | None
    """The id of the stored concept to reactivate, or None for a new concept."""
    start_row: int
    """The estimated change point: the first row of the target concept."""
    test_statistics: dict
    has_label_conflict: bool = True
    """False if the inputs separated the two concepts, so that their labels may agree."""
    changed_class: int | None = None
    """The class that is now misclassified, if nothing else changed."""
    is_loss_increase_only: bool = False
    """Whether the change rests on a loss increase, which a transient or a gradual recurrence also causes."""
    has_stale_input_statistics: bool = False
    """Whether the labels selected a concept whose input model no longer fits the inputs."""


class SwitchDecision(NamedTuple):
    """A concept switch, to be applied by `ocl_recur.pool.switching.switch_concept`."""

    kind: str
    change: DetectedChange
    row_index: int
    """The stream index of the last row that the decision used."""
    is_valid_visit: bool
    """False if the ending visit was a transient or a false alarm."""
    rollback_row: int
    """The previous concept keeps only what it learned from rows before this one."""
    entry_index: int = sys.maxsize - 1
    """The last entry of the block that is still assigned to the previous concept."""
    remaining_scores: NormalizedScores | None = None
    """The scores of the block's entries after `entry_index`, which are the first evidence of the new visit."""


@dataclass
class ErrorScaler(Stateful, tag="error-unit"):
    """Normalize distances to [0, 1], by a scale that is frozen after calibration so that stored means stay valid."""

    is_classification: bool
    log_error_sum: float = 0.0
    error_count: int = 0

    @property
    def needs_calibration(self) -> bool:
        is_zero_one_distance = self.error_count >= 16 and self.log_error_sum == 0
        return self.error_count < SCALE_CALIBRATION_ROWS and not is_zero_one_distance

    def update(self, distances: np.ndarray) -> None:
        """Update the scale, which is the geometric mean of the finite, non-zero distances."""
        errors = distances[(distances > 0) & (distances < np.inf)]
        if not self.is_classification and len(errors) > 3:
            scale, _ = self._get_scale_parameters()
            if self.error_count and OUTLIER_SCALE_RATIO * errors.max() < scale:
                self.log_error_sum, self.error_count = 0.0, 0
        self.log_error_sum = self.log_error_sum + float(np.log(errors).sum())
        self.error_count = self.error_count + len(errors)

    def normalize_evidence(
        self, evidence: DriftEvidence, next_row_index: int, visit_start_row: int
    ) -> NormalizedScores:
        """Return the normalized scores of a block. Rows from before `visit_start_row` get a NaN loss."""
        losses, distances, is_new_row = _compute_losses(
            evidence.row_indices,
            evidence.weighted_errors,
            evidence.distances,
            *self._get_scale_parameters(),
            next_row_index,
            visit_start_row,
        )
        return NormalizedScores(
            evidence.row_indices, losses, distances, evidence.input_likelihoods.log_likelihoods, is_new_row
        )

    def compute_mean_error(self, distances: np.ndarray) -> float:
        """Return the mean of the normalized `distances`."""
        return float(
            np.mean([_normalize_distance(distance, *self._get_scale_parameters()) for distance in distances.tolist()])
        )

    def _get_scale_parameters(self) -> tuple[float, float]:
        scale = math.exp(self.log_error_sum / max(self.error_count, 1))
        return scale, 0.0 if self.is_classification else REGRESSION_HALF_SATURATION


@kernel
def _normalize_distance(distance: float, scale: float, half_saturation: float) -> float:
    """Map a distance to [0, 1]: by a saturating curve, or by clipping if `half_saturation` is 0."""
    return 1 - half_saturation / (distance / scale + half_saturation) if half_saturation else min(distance / scale, 1.0)


@kernel
def _compute_losses(
    row_indices: np.ndarray,
    weighted_errors: np.ndarray,
    distances: np.ndarray,
    scale: float,
    half_saturation: float,
    next_row_index: int,
    visit_start_row: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the losses and the normalized distances (both rows × states), and the mask of new rows."""
    losses = np.full(weighted_errors.shape, np.nan)
    normalized_distances = np.zeros(weighted_errors.shape)
    is_new_row = np.empty(len(row_indices), np.bool_)
    for i in range(len(row_indices)):
        is_new_row[i] = row_indices[i] >= next_row_index
        next_row_index = max(next_row_index, row_indices[i] + 1)
        for k in range(weighted_errors.shape[1]):
            if row_indices[i] >= visit_start_row and not np.isnan(weighted_errors[i, k]):
                confidence = weighted_errors[i, k] / distances[i, k] if 0 < distances[i, k] < np.inf else 1.0
                normalized_distances[i, k] = _normalize_distance(distances[i, k], scale, half_saturation)
                losses[i, k] = normalized_distances[i, k] * (1 + confidence) / 2
    return losses, normalized_distances, is_new_row
