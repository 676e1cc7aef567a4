"""A fixed-share filter that weights the states by their likelihood on the recent rows.

It adapts within a few rows of a change, long before the drift controller decides. No kernel here uses `fastmath`: with
it, the process that compiles a kernel differs in the last bit from one that loads it from the cache.
"""

from enum import IntEnum

import numpy as np

from ocl_recur.core.jit import entry_kernel, row_kernel
from ocl_recur.pool.label_table import LabelColumn
from ocl_recur.state import Stateful

CHALLENGER_ID = -1
"""The challenger's entry in `FixedShareFilter.state_ids`."""
MIN_CLASSES_FOR_CLASS_FILTERS = 12  # with this many, a change to one class is diluted, so each class gets a filter
CLASS_SWITCH_PROBABILITY = 0.2  # the switch probability of those filters, per row of the class
CLASS_FILTER_WEIGHT_THRESHOLD = 0.4  # a class's filter is used once it gives the active state less weight than this
MIN_TRAINING_STATE_WEIGHT = 0.1  # but not if the main filter gives the active state and the challenger less than this
LIKELIHOOD_FLOOR = 0.08  # added to the likelihood of a label, which may be noisy
MAX_INPUT_NATS = 2.0  # limit on the evidence from one row's inputs
ERROR_DECAY_RATE = 0.01  # of the running mean error in regression
ERROR_CLIP_RATIO = 4.0  # errors are clipped to this multiple of the mean error
ERROR_RESET_RATIO = 1000.0  # an error this many times below the mean shows that an outlier set the mean


class VisitField(IntEnum):
    """Indices into `FixedShareFilter.visit_state`."""

    START_ROW = 0
    FORECAST_STATE_INDEX = 1  # the state that is expected next
    FORECAST_PROBABILITY = 2  # 0 without a forecast
    FORECAST_ROW = 3  # location of the logistic distribution of the change point
    FORECAST_SCALE = 4  # scale of that distribution, in rows


class FixedShareFilter(Stateful, tag="belief"):
    """The mixture weights of the concepts and the challenger, updated by Bayes' rule with a switch probability."""

    def __init__(self) -> None:
        self.state_ids = [0]
        self.weights = np.ones(1)
        self.mean_error = np.zeros(1)
        """The running mean of the absolute error, in regression."""
        self.reset_transient_state()

    def reset_transient_state(self) -> None:
        self.class_weights = np.zeros((0, len(self.state_ids)))
        """Classes × states: one filter per class, updated on the rows for which the active state predicts it."""
        self.visit_state = np.zeros(len(VisitField))

    def restart(self, weights_by_id: dict[int, float], visit_start_row: int) -> None:
        """Start a visit with these states and unnormalized weights. Labels before `visit_start_row` are ignored."""
        self.state_ids = list(weights_by_id)
        self.weights = np.array([*weights_by_id.values()]) / sum(weights_by_id.values())
        self.reset_transient_state()
        self.visit_state[VisitField.START_ROW] = visit_start_row

    def set_forecast(self, concept_id: int, probability: float, expected_row: float, scale: float) -> None:
        """Expect a switch to `concept_id` with `probability`, within about `scale` rows of `expected_row`."""
        self.visit_state[VisitField.FORECAST_STATE_INDEX :] = (
            self.state_ids.index(concept_id),
            probability,
            expected_row,
            scale,
        )

    def predict_and_update(
        self,
        state_predictions: np.ndarray,
        log_likelihoods: np.ndarray,
        label_table: np.ndarray,
        active_index: int,
        parameters: tuple[bool, float, float],
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mixed predictions (rows × outputs) and their weights (rows × states), updating after each row.

        `state_predictions` is rows × states × outputs. `parameters` is (is_classification, switch probability, inverse
        temperature of `log_likelihoods`). Only the rows that have an entry in `label_table` update the filter.
        """
        row_count, _, output_count = state_predictions.shape
        if (
            output_count >= MIN_CLASSES_FOR_CLASS_FILTERS
            and parameters[0]
            and len(label_table)
            and len(self.class_weights) != output_count
        ):
            self.class_weights = np.tile(np.eye(len(self.state_ids))[active_index], (output_count, 1))
        state_count = len(self.weights)
        predictions, weights = np.empty((row_count, output_count)), np.empty((row_count, state_count))
        _predict_and_update(
            self.weights,
            self.class_weights,
            self.mean_error,
            self.visit_state,
            state_predictions,
            log_likelihoods,
            label_table,
            active_index,
            *parameters,
            predictions,
            weights,
            np.empty(state_count),
        )
        return predictions, weights


@row_kernel
def _apply_fixed_share(weights: np.ndarray, switch_probability: float) -> None:
    """Normalize `weights` in place, and redistribute the fraction `switch_probability` uniformly."""
    total = 0.0
    for weight in weights:
        total += weight
    for k in range(len(weights)):
        weights[k] = (1 - switch_probability) * weights[k] / total + switch_probability / len(weights)


@row_kernel
def _compute_l1_distance(first: np.ndarray, second: np.ndarray) -> float:
    total = 0.0
    for c in range(len(first)):
        total += abs(first[c] - second[c])
    return total


@entry_kernel
def _predict_and_update(
    filter_weights: np.ndarray,
    class_weights: np.ndarray,
    mean_error: np.ndarray,
    visit_state: np.ndarray,
    state_predictions: np.ndarray,
    log_likelihoods: np.ndarray,
    label_table: np.ndarray,
    active_index: int,
    is_classification: bool,
    switch_probability: float,
    inverse_temperature: float,
    mixture_predictions: np.ndarray,
    mixture_weights: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Write `mixture_predictions` and `mixture_weights`; see `predict_and_update`. `weights` is a workspace."""
    row_count, _, output_count = state_predictions.shape
    state_count = len(filter_weights)
    for i in range(row_count):
        is_new_row = i >= len(label_table) or label_table[i, LabelColumn.IS_NEW_ROW]
        training_state_weight = 0.0
        # The challenger has no input model, and uses the active concept's likelihood.
        for k in range(state_count):
            input_nats = (
                inverse_temperature * (log_likelihoods[i, k] - log_likelihoods[i, active_index])
                if is_new_row and k < log_likelihoods.shape[1]
                else 0.0
            )
            weights[k] = (
                filter_weights[k] * np.exp(min(max(input_nats, -MAX_INPUT_NATS), MAX_INPUT_NATS))
                if input_nats
                else filter_weights[k]
            )
        _apply_fixed_share(weights, 0.0)
        for k in range(state_count):
            training_state_weight += weights[k] * (k == active_index or k >= log_likelihoods.shape[1])
        has_class_filters = len(class_weights) == output_count
        active_prediction, top_class = state_predictions[i, active_index], 0
        for c in range(output_count):
            mixture_predictions[i, c] = 0
            top_class = c if active_prediction[c] > active_prediction[top_class] else top_class
        class_filter = class_weights[top_class] if has_class_filters else weights
        uses_main_filter = (
            not has_class_filters
            or class_filter[active_index] > CLASS_FILTER_WEIGHT_THRESHOLD
            or training_state_weight < MIN_TRAINING_STATE_WEIGHT
        )
        for k in range(state_count):
            mixture_weights[i, k] = weights[k] if uses_main_filter else class_filter[k]
            for c in range(output_count):
                mixture_predictions[i, c] += mixture_weights[i, k] * state_predictions[i, k, c]
        if i >= len(label_table):
            continue
        y = label_table[i, LabelColumn.FIRST_LABEL :]
        has_valid_label = (
            label_table[i, LabelColumn.SAMPLE_WEIGHT] > 0
            and label_table[i, LabelColumn.ROW_INDEX] >= visit_state[VisitField.START_ROW]
        )
        if has_valid_label and is_classification and y[0] < output_count:
            for k in range(state_count):
                weights[k] *= state_predictions[i, k, int(y[0])] + LIKELIHOOD_FLOOR * np.sqrt(2 / output_count)
                if has_class_filters:
                    class_filter[k] *= state_predictions[i, k, int(y[0])] + LIKELIHOOD_FLOOR * 2 / output_count
            if has_class_filters:
                _apply_fixed_share(class_filter, CLASS_SWITCH_PROBABILITY)
        elif has_valid_label and not is_classification:
            error = _compute_l1_distance(y, mixture_predictions[i])
            error_scale = mean_error[0] or error
            mean_error[0] = (
                error_scale + ERROR_DECAY_RATE * (min(error, ERROR_CLIP_RATIO * error_scale) - error_scale)
            ) / (2 if error * ERROR_RESET_RATIO < error_scale else 1)
            for k in range(state_count):
                weights[k] *= (
                    np.exp(-_compute_l1_distance(y, state_predictions[i, k]) / max(error_scale, 1e-300))
                    + LIKELIHOOD_FLOOR
                )
        _apply_fixed_share(weights, switch_probability)
        hazard = 0.0
        if visit_state[VisitField.FORECAST_PROBABILITY] and is_new_row:
            probability = visit_state[VisitField.FORECAST_PROBABILITY]
            scale = visit_state[VisitField.FORECAST_SCALE]
            offset = label_table[i, LabelColumn.ROW_INDEX] + 1 - visit_state[VisitField.FORECAST_ROW]
            logistic_cdf = (1 + np.tanh(offset / (2 * scale))) / 2
            hazard = probability * logistic_cdf * (1 - logistic_cdf) / scale / (1 - probability * logistic_cdf)
        for k in range(state_count):
            filter_weights[k] = (1 - hazard) * weights[k] + hazard * (k == visit_state[VisitField.FORECAST_STATE_INDEX])
