"""The last stage in classification: a row that is out of distribution gets the routed prediction."""

from enum import IntEnum

import numpy as np

from ocl_recur.core.jit import row_kernel

OUT_OF_DISTRIBUTION_PRIOR = 0.04  # the probability that a row is not the stream's next one
ROUTING_EXPONENT = 1.55  # on the in-distribution score, because a small router is underconfident
MAX_ROUTING_PENALTY = 3.0  # nats by which the exponent can fall, by up to 1 for each prediction that routing worsens
PENALTY_DECAY_RATE, PENALTY_DECAY_OFFSET = 0.01, 0.03  # at each label
DELAYED_PENALTY_DECAY_DIVISOR = 30.0  # with delayed labels, routing worsens many predictions before one label arrives
MIN_CLASS_ROWS_FOR_ROUTING = 64  # a rarer class may look out of distribution only because no state has learned it
PROBABILITY_FLOOR = 1e-4
OUT_OF_DISTRIBUTION_THRESHOLD = 0.02  # in regression, the in-distribution score below which a row is routed


class RoutingField(IntEnum):
    """Second axis of the result of `ConceptRouter.route_rows`."""

    ROUTED_PREDICTION = 0  # the concepts' predictions, weighted by the router's concept probabilities
    ROUTER_PREDICTION = 1  # the router's own class probabilities
    IN_DISTRIBUTION_SCORE = 2  # in output 0: how well the row fits the mixture's concepts, where 1 is chance level


class EffectColumn(IntEnum):
    """Columns of `effect`, which holds each class's probability."""

    BEFORE_ROUTING = 0
    AFTER_ROUTING = 1


@row_kernel
def apply_routing(
    probabilities: np.ndarray,
    routed: np.ndarray,
    in_distribution_score: float,
    class_counts: np.ndarray,
    penalty: float,
    effect: np.ndarray,
) -> None:
    """Move `probabilities` towards `routed` as far as the row is unlikely under the current concepts or classes."""
    agreement, best = 0.0, 0
    for label in range(len(probabilities)):
        agreement += probabilities[label] * routed[label] * len(probabilities)
        effect[label, EffectColumn.BEFORE_ROUTING] = effect[label, EffectColumn.AFTER_ROUTING] = probabilities[label]
        best = label if probabilities[label] > probabilities[best] else best
    score = min(in_distribution_score, agreement)
    if score < 1 and class_counts[best] > MIN_CLASS_ROWS_FOR_ROUTING:
        odds = (
            OUT_OF_DISTRIBUTION_PRIOR
            / (1 - OUT_OF_DISTRIBUTION_PRIOR)
            / (score + 1e-12) ** (ROUTING_EXPONENT * np.exp(-penalty))
        )
        fraction = odds**3 / (1 + odds**3)  # steeper than the posterior, so that it does not blur ordinary predictions
        for label in range(len(probabilities)):
            probabilities[label] += fraction * (routed[label] - probabilities[label])
            effect[label, EffectColumn.AFTER_ROUTING] = probabilities[label]


@row_kernel
def compute_routing_penalty(penalty: float, effect: np.ndarray, is_delayed: bool) -> float:
    """Return the new penalty, from the true class's probability before and after routing."""
    harm = np.log(
        (effect[EffectColumn.BEFORE_ROUTING] + PROBABILITY_FLOOR)
        / (effect[EffectColumn.AFTER_ROUTING] + PROBABILITY_FLOOR)
    )
    decay = (PENALTY_DECAY_RATE * penalty + PENALTY_DECAY_OFFSET) / (DELAYED_PENALTY_DECAY_DIVISOR if is_delayed else 1)
    return min(max(penalty + min(max(harm, -1), 1) - decay, 0.0), MAX_ROUTING_PENALTY)
