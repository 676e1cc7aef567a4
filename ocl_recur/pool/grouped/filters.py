"""For each entity, a fixed-share filter over the shared concepts, and a CUSUM that tests whether its concept fits.

As in `pool.mixture`, no kernel uses `fastmath`.
"""

from enum import IntEnum

import numpy as np

from ocl_recur.core.jit import kernel
from ocl_recur.pool.grouped.window import NO_CONCEPT, Field, LabelWindow
from ocl_recur.pool.label_table import LabelColumn
from ocl_recur.pool.mixture import LIKELIHOOD_FLOOR
from ocl_recur.rows import MAX_ENTITIES
from ocl_recur.state import Stateful

NEW_SEQUENCE = 0  # the state in which every entity starts; no row updates it
EVICTED_SEQUENCE = 1  # receives the delayed labels of evicted entities
FIRST_SEQUENCE = 2
PREDICTED_WEIGHT = 0.1  # of the active concept relative to the best one, below which that is the predicted concept
MAX_LOSS_DIFFERENCE = 3.0  # nats of evidence from one label, which may be an outlier
MAX_SCALED_ERROR = 8.0  # in regression, so that one outlier cannot raise an alarm
MISFIT_SLACK = 0.2  # nats per label above the concept's mean loss, which the CUSUM tolerates
MAX_MISFIT = 16.0  # so that the CUSUM returns to 0 soon after the concept fits again
COHORT_MISFIT = 1.0  # from which an entity's rows train the cohort's challenger
EXCESS_LOSS_ROWS = 300  # the memory of `excess_losses`
WARNING_MISFIT = 3.0  # above the increment of one label. From here on, an entity's rows do not train its concept
INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples modulo 1 are uniform, and need no generator state


class EntityField(IntEnum):
    """The columns of `EntityFilters.records`."""

    ID = 0  # as in `Rows.entity`, or -1 for a free sequence
    CONCEPT = 1  # the index of the active concept
    IS_CONFIRMED = 2  # until the labels have identified its first concept, an entity follows the most probable one
    PREVIOUS_CONCEPT = 3
    VISIT_START_ROW = 4
    VISIT_START_POSITION = 5  # in the `LabelWindow`
    LABEL_COUNT = 6
    NEXT_CHALLENGE = 7  # the label count at which the entity gets a challenger even without an alarm


class ConceptField(IntEnum):
    """The columns of `EntityFilters.statistics`."""

    MEAN_LOSS = 0
    ERROR_SCALE = 1  # in regression
    USAGE = 2  # a decayed count of the rows that trained the concept


class EntityFilters(Stateful, tag="entity-filters"):
    """Arrays with a row for each sequence, which is an entity's slot plus `FIRST_SEQUENCE`, or for each concept."""

    def __init__(self, first_challenge: int) -> None:
        self.records = np.array([[-1, 0, 0, NO_CONCEPT, 0, 0, 0, first_challenge]] * FIRST_SEQUENCE)
        self.weights = np.ones((FIRST_SEQUENCE, 1))
        self.misfits = np.zeros(FIRST_SEQUENCE)
        self.statistics = np.array([[MAX_LOSS_DIFFERENCE, 1.0, 0.0]])
        self.excess_losses = np.zeros((2, 1, 1))
        """At [:, a, b]: a count of the rows of concept a, and the mean loss of b minus that of a on them."""
        self.label_count = 0

    def find_sequences(self, entities: np.ndarray) -> np.ndarray:
        """Return the sequence of each entity, or `NEW_SEQUENCE` for one that has none."""
        sequences = np.minimum(entities % MAX_ENTITIES + FIRST_SEQUENCE, len(self.records) - 1)
        return sequences * ((self.records[sequences, 0] == entities) & (entities >= 0))

    def add_entity(self, entity: int) -> tuple[int, bool]:
        """Return the sequence of `entity`, and whether it has just taken that over from an evicted entity."""
        sequence = entity % MAX_ENTITIES + FIRST_SEQUENCE
        if sequence >= len(self.records):
            new_rows = [NEW_SEQUENCE] * (min(2 * sequence, MAX_ENTITIES + FIRST_SEQUENCE) - len(self.records))
            self.records, self.weights, self.misfits = (
                np.concatenate([array, array[new_rows]]) for array in (self.records, self.weights, self.misfits)
            )
        if (previous_entity := self.records[sequence, EntityField.ID]) >= entity:
            return sequence if previous_entity == entity else EVICTED_SEQUENCE, False
        for array in (self.records, self.weights, self.misfits):
            array[sequence] = array[NEW_SEQUENCE]
        self.records[sequence, [EntityField.ID, EntityField.VISIT_START_POSITION]] = entity, self.label_count
        return sequence, bool(previous_entity >= 0)

    def add_concept(self, statistics: np.ndarray, weights: np.ndarray) -> None:
        """Append a concept, which has the given weight in each sequence."""
        self.weights = np.column_stack([self.weights * (1 - weights[:, None]), weights])
        self.statistics = np.vstack([self.statistics, statistics])
        self.excess_losses = np.pad(self.excess_losses, ((0, 0), (0, 1), (0, 1)))

    def remove_concept(self, index: int, successor_index: int) -> np.ndarray:
        """Give a concept's entities and weights to its successor. Return the new index for each old one, and for -1."""
        new_indices = np.append(np.arange(len(self.statistics)), NO_CONCEPT)
        new_indices[index] = successor_index
        new_indices -= new_indices > index
        for field in (EntityField.CONCEPT, EntityField.PREVIOUS_CONCEPT):
            self.records[:, field] = new_indices[self.records[:, field]]
        self.weights[:, successor_index] += self.weights[:, index]
        self.weights, self.statistics = np.delete(self.weights, index, 1), np.delete(self.statistics, index, 0)
        self.excess_losses = np.delete(np.delete(self.excess_losses, index, 1), index, 2)
        # `np.delete` may return another memory layout, for which the kernel would be compiled again.
        self.weights, self.excess_losses = np.ascontiguousarray(self.weights), np.ascontiguousarray(self.excess_losses)
        return new_indices

    def predict_and_update(
        self,
        sequences: np.ndarray,
        concept_predictions: np.ndarray,
        label_table: np.ndarray,
        window: LabelWindow,
        parameters: tuple[bool, float],
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's mixed prediction, mixture weights and predicted concept index, from before its label.

        `concept_predictions` is rows × concepts × outputs, and `parameters` is (is_classification, switch
        probability). Only the rows that have an entry in `label_table` update the filters and `window`.
        """
        row_count, concept_count, output_count = concept_predictions.shape
        results = np.zeros((row_count, output_count)), np.empty((row_count, concept_count)), np.empty(row_count, int)
        state = self.records, self.weights, self.misfits, self.statistics, self.excess_losses
        self.label_count = _predict_and_update(
            *(*state, window.fields, window.errors, self.label_count),
            *(sequences, concept_predictions, label_table, *parameters, *results),
        )
        return results


@kernel
def compute_error(prediction: np.ndarray, y: np.ndarray, is_classification: bool) -> float:
    """Return the negative log-likelihood of a class, with a floor for label noise, or the L1 distance of targets."""
    if is_classification:
        probability = prediction[int(y[0])] if y[0] < len(prediction) else 0.0
        return -np.log(probability + LIKELIHOOD_FLOOR * np.sqrt(2 / len(prediction)))
    distance = 0.0
    for target in range(len(prediction)):
        distance += abs(y[target] - prediction[target])
    return distance


@kernel
def compute_errors(predictions: np.ndarray, y: np.ndarray, is_classification: bool) -> np.ndarray:
    errors = np.empty(len(y))
    for i in range(len(y)):
        errors[i] = compute_error(predictions[i], y[i], is_classification)
    return errors


@kernel
def compute_losses(errors: np.ndarray, error_scale: float, is_classification: bool) -> np.ndarray:
    """Convert errors to nats. In regression, the likelihood has heavy tails, so it also ranks poor predictions."""
    losses = np.empty(len(errors))
    for i in range(len(errors)):
        losses[i] = errors[i] if is_classification else 2 * np.log1p(errors[i] / error_scale)
    return losses


@kernel
def _predict_and_update(
    records: np.ndarray,
    filter_weights: np.ndarray,
    misfits: np.ndarray,
    statistics: np.ndarray,
    excess_losses: np.ndarray,
    window_fields: np.ndarray,
    window_errors: np.ndarray,
    label_count: int,
    sequences: np.ndarray,
    concept_predictions: np.ndarray,
    label_table: np.ndarray,
    is_classification: bool,
    switch_probability: float,
    mixture: np.ndarray,
    mixture_weights: np.ndarray,
    predicted_indices: np.ndarray,
) -> int:
    """Fill the last three arrays, and return the new `label_count`; see `EntityFilters.predict_and_update`."""
    _, concept_count, output_count = concept_predictions.shape
    errors = np.empty(concept_count)
    for i, sequence in enumerate(sequences):
        record, weights, best = records[sequence], filter_weights[sequence], 0
        for k in range(concept_count):
            mixture_weights[i, k], best = weights[k], k if weights[k] > weights[best] else best
            for output in range(output_count):
                mixture[i, output] += weights[k] * concept_predictions[i, k, output]
        active = record[EntityField.CONCEPT] if record[EntityField.IS_CONFIRMED] else best
        predicted_indices[i] = best if weights[active] < PREDICTED_WEIGHT * weights[best] else active
        if i >= len(label_table) or not label_table[i, LabelColumn.SAMPLE_WEIGHT]:
            continue
        for k in range(concept_count):
            errors[k] = compute_error(
                concept_predictions[i, k], label_table[i, LabelColumn.FIRST_LABEL :], is_classification
            )
        index, label_count = label_count % len(window_errors), label_count + 1
        window_fields[Field.SEQUENCE, index] = sequence
        window_fields[Field.IS_MISFIT, index] = misfits[sequence] > COHORT_MISFIT
        if label_table[i, LabelColumn.ROW_INDEX] < record[EntityField.VISIT_START_ROW]:
            active = record[EntityField.PREVIOUS_CONCEPT]
            window_fields[Field.SEQUENCE, index], window_fields[Field.IS_MISFIT, index] = EVICTED_SEQUENCE, False
            window_fields[Field.CONCEPT, index], window_errors[index] = active, errors[active]
            continue
        losses = compute_losses(errors, statistics[active, ConceptField.ERROR_SCALE], is_classification)
        max_loss, total = losses[0], 0.0
        for k in range(concept_count):
            max_loss = min(max_loss, losses[k])
        max_loss += np.inf if is_classification else MAX_LOSS_DIFFERENCE
        is_stable = misfits[sequence] < WARNING_MISFIT and predicted_indices[i] == active
        for k in range(concept_count):
            if is_stable:
                count = excess_losses[0, active, k] = min(excess_losses[0, active, k] + 1, EXCESS_LOSS_ROWS)
                difference = min(losses[k], max_loss) - min(losses[active], max_loss)
                excess_losses[1, active, k] += (difference - excess_losses[1, active, k]) / count
            weights[k] *= np.exp(-losses[k] if is_classification else max_loss - min(losses[k], max_loss))
            total += weights[k]
        loss = min(losses[active], 2 * np.log1p(MAX_SCALED_ERROR)) - statistics[active, ConceptField.MEAN_LOSS]
        misfits[sequence] = min(max(misfits[sequence] + loss - MISFIT_SLACK, 0.0), MAX_MISFIT)
        # The row of an unconfirmed entity goes to a concept drawn from the posterior. Always choosing the most
        # probable one would sort the rows of short-lived entities by their labels.
        remainder = total * (label_count * INVERSE_GOLDEN_RATIO % 1)
        for k in range(concept_count):
            if remainder >= 0 and not record[EntityField.IS_CONFIRMED]:
                active, remainder = k, remainder - weights[k]
            weights[k] = (1 - switch_probability) * weights[k] / total + switch_probability / concept_count
        window_fields[Field.CONCEPT, index], window_errors[index] = active, errors[active]
        record[EntityField.LABEL_COUNT] += 1
    return label_count
