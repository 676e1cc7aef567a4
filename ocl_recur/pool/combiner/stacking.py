"""The combiner for classes, in three stages.

1. Fixed share (Herbster and Warmuth, 1998) averages the outputs that are distributions. That is the anchor.
2. Two log-linear stackers add weighted outputs to the anchor's logits, with the same weights for every class. An
   extended Kalman filter learns them. One assumes that the best weights are constant, and the other that they drift.
3. Fixed share averages the anchor and the stackers. The experts reflect the recent rows, and so mislead when a concept
   recurs. Such uncertain rows therefore have separate weights, which also include the mixture and at first favour it.

With immediate labels of weight 1, the log loss of a fixed-share stage over any n consecutive rows exceeds that of any
one of its members by at most

    (ln(1 / (SWITCH_PROBABILITY * prior)) + n * ln(1 / (1 - SWITCH_PROBABILITY))) / BLEND_LEARNING_RATE

nats, where `prior` is the member's initial weight and PROBABILITY_FLOOR is added to each probability. The bound against
an expert is the sum of the two stages'. It holds before routing, on the rows whose class was known.
"""

from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import row_kernel
from ocl_recur.core.simd import LANES, broadcast, exp, load, log, maximum, reduce_sum, select_greater, store
from ocl_recur.pool.experts.diagonal_kalman import apply_softmax
from ocl_recur.pool.experts.registry import (
    COLUMN_COUNT,
    IS_PROBABILITY,
    MIXTURE_COLUMN,
    PRIOR_COLUMN,
    TEMPERATURE_COLUMN,
)
from ocl_recur.pool.row_state.layout import declare, declare_scratch

STACKER_COUNT = 2
PROCESS_NOISE = (0.0, 3e-4)  # the variance that each stacker's weights gain at a row that it predicts wrongly
PRIOR_VARIANCES = (0.02, 0.1)  # of each stacker's weights
CURVATURE_FLOOR = 0.1  # keeps the Kalman update's curvature above 0 when the true class has probability near 0
PROBABILITY_FLOOR = 1e-4
INPUT_FLOOR = 0.003  # added to an expert's probability before its logarithm is taken
CLASS_PRIOR_DECAY_ROWS = 5000.0
BLEND_LEARNING_RATE = 0.25
DELAY_EXPONENT = 1 / 3  # theory asks for 1/2 in the worst case; that is too slow for a rare class
SWITCH_PROBABILITY = 2e-4
MEMBER_COUNT = COLUMN_COUNT + LANES
ANCHOR = COLUMN_COUNT + STACKER_COUNT
FALLBACK = ANCHOR + 1
"""The members of the first stage are the output columns, of which the scores have no weight. Those of the last stage
follow: the stackers, the anchor, and the mixture as a fallback."""
FALLBACK_PRIOR = 0.9  # on uncertain rows
BLEND_PRIOR = np.zeros(MEMBER_COUNT + LANES, np.float32)
"""The initial weight of each member, followed by those of the last stage on uncertain rows."""
BLEND_PRIOR[:COLUMN_COUNT] = IS_PROBABILITY / IS_PROBABILITY.sum()
BLEND_PRIOR[COLUMN_COUNT : ANCHOR + 1] = 1 / (STACKER_COUNT + 1)
BLEND_PRIOR[MEMBER_COUNT:] = (1 - FALLBACK_PRIOR) * BLEND_PRIOR[COLUMN_COUNT:MEMBER_COUNT]
BLEND_PRIOR[FALLBACK + LANES] = FALLBACK_PRIOR
PRIOR_COVARIANCES = np.multiply.outer(PRIOR_VARIANCES, np.eye(COLUMN_COUNT))


class StackingState(NamedTuple):
    class_counts: np.ndarray = declare(np.float64, "output_capacity")
    weights: np.ndarray = declare(np.float32, STACKER_COUNT, COLUMN_COUNT)
    covariances: np.ndarray = declare(np.float32, STACKER_COUNT, COLUMN_COUNT, COLUMN_COUNT, fill=PRIOR_COVARIANCES)
    blend_weights: np.ndarray = declare(np.float32, len(BLEND_PRIOR), fill=BLEND_PRIOR)
    members: np.ndarray = declare_scratch(np.float32, "class_count", MEMBER_COUNT)
    inputs: np.ndarray = declare_scratch(np.float32, "class_count", COLUMN_COUNT)
    probabilities: np.ndarray = declare_scratch(np.float32, STACKER_COUNT, "padded_output_count")
    gradient: np.ndarray = declare_scratch(np.float32, COLUMN_COUNT)
    direction: np.ndarray = declare_scratch(np.float32, COLUMN_COUNT)


@row_kernel
def _compute_blend(state: StackingState, label: int, first: int, end: int, offset: int) -> float:
    """Return the weighted sum of the members from `first` to `end`, whose weights are `offset` further on."""
    total = broadcast(0)
    for start in range(first, end, LANES):
        total += load(state.blend_weights, start + offset) * load(state.members, (label, start))
    return reduce_sum(total)


@row_kernel
def _predict_stackers(state: StackingState) -> None:
    """Compute `inputs` and `probabilities` from `members`. A distribution enters as its log ratio to the anchor."""
    for label in range(len(state.members)):
        anchor = state.members[label, ANCHOR]
        inverse = np.float32(1) / (anchor + np.float32(INPUT_FLOOR))
        for start in range(0, COLUMN_COUNT, LANES):
            values = load(state.members, (label, start))
            log_ratios = log((values + INPUT_FLOOR) * inverse)
            store(state.inputs, (label, start), select_greater(load(IS_PROBABILITY, start), 0, log_ratios, values))
        state.inputs[label, TEMPERATURE_COLUMN] = np.log(anchor + np.float32(PROBABILITY_FLOOR))
    for stacker in range(STACKER_COUNT):
        for label in range(len(state.members)):
            total = broadcast(0)
            for start in range(0, COLUMN_COUNT, LANES):
                total += load(state.weights, (stacker, start)) * load(state.inputs, (label, start))
            state.probabilities[stacker, label] = state.inputs[label, TEMPERATURE_COLUMN] + reduce_sum(total)
        apply_softmax(state.probabilities[stacker], len(state.members))


@row_kernel
def predict_row(state: StackingState, outputs: np.ndarray, is_uncertain: bool, prediction: np.ndarray) -> None:
    """Write the class probabilities. An output that abstains counts as the mixture, or as a score of 0."""
    total_count = 0.0
    for label in range(len(outputs)):
        total_count += state.class_counts[label] + 0.5
    for label in range(len(outputs)):
        for start in range(0, COLUMN_COUNT, LANES):
            values, default = (
                load(outputs, (label, start)),
                load(IS_PROBABILITY, start) * outputs[label, MIXTURE_COLUMN],
            )
            store(state.members, (label, start), select_greater(values, -np.inf, values, default))
        state.members[label, PRIOR_COLUMN] = (state.class_counts[label] + 0.5) / total_count
    for label in range(len(outputs)):
        state.members[label, ANCHOR] = _compute_blend(state, label, 0, COLUMN_COUNT, 0)
        state.members[label, FALLBACK] = outputs[label, MIXTURE_COLUMN]
    _predict_stackers(state)
    for stacker in range(STACKER_COUNT):
        for label in range(len(outputs)):
            state.members[label, COLUMN_COUNT + stacker] = state.probabilities[stacker, label]
    total = 0.0
    for label in range(len(outputs)):
        prediction[label] = _compute_blend(state, label, COLUMN_COUNT, MEMBER_COUNT, LANES * is_uncertain)
        total += prediction[label]
    for label in range(len(outputs)):
        prediction[label] /= total  # removes float32 rounding


@row_kernel
def _update_blend(state: StackingState, label: int, first: int, end: int, offset: int, learning_rate: float) -> None:
    weights, total = state.blend_weights, broadcast(0)
    for start in range(first, end, LANES):
        log_likelihoods = log(maximum(load(state.members, (label, start)), 0) + PROBABILITY_FLOOR)
        posterior = load(weights, start + offset) * exp(learning_rate * log_likelihoods)
        store(weights, start + offset, posterior)
        total += posterior
    switch_probability = SWITCH_PROBABILITY * learning_rate / BLEND_LEARNING_RATE
    normalizer = (1 - switch_probability) / reduce_sum(total)
    for start in range(first + offset, end + offset, LANES):
        store(weights, start, normalizer * load(weights, start) + switch_probability * load(BLEND_PRIOR, start))


@row_kernel
def _update_stacker(state: StackingState, stacker: int, label: int, weight: float, delay: int) -> None:
    """Take a Kalman step on the log odds of `label` against all other classes, so that the update has rank 1."""
    probability, covariance = state.probabilities[stacker, label], state.covariances[stacker]
    if probability > 1 - PROBABILITY_FLOOR:
        return
    gradient, direction, weights, variance = state.gradient, state.direction, state.weights[stacker], broadcast(0)
    for start in range(0, COLUMN_COUNT, LANES):
        total = load(state.inputs, (label, start))
        for other in range(len(state.inputs)):
            total -= state.probabilities[stacker, other] * load(state.inputs, (other, start))
        store(gradient, start, total)
    for start in range(0, COLUMN_COUNT, LANES):
        total = broadcast(0)
        for column in range(COLUMN_COUNT):
            total += gradient[column] * load(covariance, (column, start))
        store(direction, start, total)
        variance += total * load(gradient, start)
    curvature = weight * (probability / (1 - probability) + CURVATURE_FLOOR)
    damping = 1 / (1 + curvature * max(reduce_sum(variance), 0))
    for start in range(0, COLUMN_COUNT, LANES):
        store(weights, start, load(weights, start) + weight * damping * load(direction, start))
        store(direction, start, np.sqrt(curvature * damping) * load(direction, start))
    for column in range(COLUMN_COUNT):
        factor = direction[column]
        for start in range(0, COLUMN_COUNT, LANES):
            store(covariance, (column, start), load(covariance, (column, start)) - factor * load(direction, start))
    noise = np.float32(PROCESS_NOISE[stacker] * (1 - probability) / (1 + delay))
    for column in range(COLUMN_COUNT if noise else 0):
        covariance[column, column] += noise * (covariance[column, column] < PRIOR_VARIANCES[stacker])


@row_kernel
def update_row(state: StackingState, label: int, weight: float, delay: int, is_uncertain: bool) -> None:
    """Learn `label` from `members`, which must be those of the row's own prediction.

    `delay` is the number of rows that were predicted while the label was pending. They all had the same weights and
    so tend to make the same errors. So the label counts less, and the drifting stacker drifts less.
    """
    if delay:
        weight /= (1 + delay) ** DELAY_EXPONENT
        _predict_stackers(state)
    learning_rate = min(weight * BLEND_LEARNING_RATE, 1.0)
    for first, end, offset in ((0, COLUMN_COUNT, 0), (COLUMN_COUNT, MEMBER_COUNT, LANES * is_uncertain)):
        _update_blend(state, label, first, end, offset, learning_rate)
    for stacker in range(STACKER_COUNT):
        _update_stacker(state, stacker, label, weight, delay)


@row_kernel
def update_class_prior(state: StackingState, label: int, weight: float) -> None:
    for other in range(len(state.class_counts)):
        state.class_counts[other] += weight * ((other == label) - state.class_counts[other] / CLASS_PRIOR_DECAY_ROWS)


def reset_to_mixture(state: StackingState) -> None:
    """Give the mixture the first stage's whole weight, apart from the share that every member always keeps."""
    state.blend_weights[:COLUMN_COUNT] = SWITCH_PROBABILITY * BLEND_PRIOR[:COLUMN_COUNT]
    state.blend_weights[MIXTURE_COLUMN] += 1 - SWITCH_PROBABILITY
