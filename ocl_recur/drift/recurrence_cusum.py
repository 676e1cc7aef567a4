"""The recurrence test: one CUSUM for each stored concept, on its advantage over the active concept.

There are two kinds of advantage: a lower loss on the labels, and a higher likelihood of the inputs. Neither is a true
log-likelihood ratio, so each is calibrated by the statistics of the concept pair: if the stored concept is better on
one row for every twenty on which it is worse, such a row adds log 20. Pairs that are hard to separate therefore switch
slowly, and an uninformative kind of evidence gets almost no weight.
"""

from enum import IntEnum

import numpy as np

from ocl_recur.core.jit import kernel
from ocl_recur.drift.evidence import NormalizedScores
from ocl_recur.state import Stateful

HEAD_START_NATS = 5.0  # initial CUSUM after a switch, for a concept that was tied with the winner
MAX_ROW_NATS = 2.6  # limit per row, so that three consecutive noisy labels cannot cause a switch
MIN_LABEL_NATS = 0.15  # minimum weight of the labels, so that a consistently better concept eventually wins
PRIOR_PSEUDO_COUNT = 1.5  # typical advantages that are added to both sums of a pair
DECAY_ROWS = 2000.0  # time constant of the pair statistics
ADVANTAGE_CLIP_LIMIT = 1.5  # in typical advantages
FIT_Z_TOLERANCE = 1.5  # standard errors by which a fitting concept may exceed its mean error
FIT_ERROR_MARGIN = 0.02  # constant tolerance per row, in addition
EXTRA_MARGIN_SLOPE = 0.1  # further tolerance per multiple of the threshold by which the CUSUM exceeds it
MAX_EXTRA_MARGIN = 0.15  # limit of that tolerance, which lets a far better concept be reactivated sooner
MAX_ERROR_RATE = 0.75  # a concept with this error rate is never reactivated


class CusumTrack(IntEnum):
    """First axis of `cusum_state`. Delayed labels have separate CUSUMs, since they describe an earlier time."""

    NEW_ROW = 0
    DELAYED_LABEL = 1


class CusumColumn(IntEnum):
    """Last axis of `cusum_state`. The counts and sums start at `START_ROW`."""

    CUSUM = 0
    START_ROW = 1  # the row at which the CUSUM last left zero
    LABEL_COUNT = 2
    STORED_DISTANCE_SUM = 3
    ACTIVE_DISTANCE_SUM = 4
    INPUT_CONTRIBUTION = 5  # the part of the CUSUM that came from the inputs


class EvidenceKind(IntEnum):
    """Third axis of `pair_statistics`."""

    LABEL = 0
    INPUT = 1


class PairColumn(IntEnum):
    """Last axis of `pair_statistics`: decayed sums over the rows of a concept pair."""

    ADVANTAGE_SUM = 0  # on rows where the active concept is better
    DISADVANTAGE_SUM = 1  # on rows where it is worse
    SQUARED_SUM = 2  # of both


class RecurrenceCusum(Stateful, tag="race"):
    """The CUSUM of each concept against the active one, and the statistics that calibrate them."""

    def __init__(self, concept_count: int) -> None:
        self.cusum_state = np.zeros((len(CusumTrack), concept_count, len(CusumColumn)))
        """Tracks × concepts × `CusumColumn`."""
        self.pair_statistics = np.zeros((concept_count, concept_count, len(EvidenceKind), len(PairColumn)))
        """Concepts × concepts × kinds × `PairColumn`. Symmetric, since a visit of either concept updates the pair."""

    def detect_recurrence(
        self, scores: NormalizedScores, mean_errors: np.ndarray, threshold: float, active_index: int, commit: bool
    ) -> tuple[int, int, int]:
        """Run the CUSUMs over a block, and return the entry, track and concept index of the first alarm, or all -1.

        A concept raises an alarm if its CUSUM exceeds `threshold` and its error is consistent with its value in
        `mean_errors`. The state changes only with `commit`.
        """
        cusum_state = self.cusum_state
        pair_statistics = self.pair_statistics[active_index]
        if not commit:
            cusum_state, pair_statistics = cusum_state.copy(), pair_statistics.copy()
        return _update_cusums(cusum_state, pair_statistics, *scores, mean_errors, threshold, active_index)

    def get_test_statistics(self, track_index: int, concept_index: int) -> dict[str, float]:
        """Return one CUSUM's state under the keys of `Event.evidence`."""
        cusum, _, label_count, stored_sum, active_sum, input_contribution = self.cusum_state[
            track_index, concept_index
        ].tolist()
        return {
            "advantage": cusum,
            "by_inputs": input_contribution,
            "labels": label_count,
            "distance": stored_sum,
            "live_distance": active_sum,
        }

    def compute_separation(self, active_index: int) -> np.ndarray:
        """Return the z-scores (concepts × `EvidenceKind`) of the active concept's advantage; infinite for itself."""
        pair_statistics = self.pair_statistics[active_index]
        net_advantage = (
            pair_statistics[..., PairColumn.ADVANTAGE_SUM] - pair_statistics[..., PairColumn.DISADVANTAGE_SUM]
        )
        z_scores = net_advantage / np.sqrt(pair_statistics[..., PairColumn.SQUARED_SUM] + 1e-12)
        z_scores[active_index] = np.inf
        return z_scores

    def restart(self, previous_index: int, winner_index: int | None = None) -> None:
        """Reset the CUSUMs after a switch away from the concept at `previous_index`.

        Concepts whose CUSUM was close to that of `winner_index` may still be correct, and get a head start.
        """
        self.pair_statistics[:, previous_index] = self.pair_statistics[previous_index]
        for track_state in self.cusum_state:
            if winner_index is None or track_state[winner_index, CusumColumn.CUSUM] < HEAD_START_NATS:
                track_state[:] = 0
            else:
                gaps = track_state[:, CusumColumn.CUSUM] - track_state[winner_index, CusumColumn.CUSUM]
                track_state[:, CusumColumn.CUSUM] = np.clip(gaps + HEAD_START_NATS, 0, HEAD_START_NATS)
                track_state[:, CusumColumn.ACTIVE_DISTANCE_SUM] = track_state[
                    winner_index, CusumColumn.STORED_DISTANCE_SUM
                ]
                track_state[:, CusumColumn.INPUT_CONTRIBUTION] = 0
                track_state[[previous_index, winner_index]] = 0

    def reset_input_evidence(self, concept_index: int) -> None:
        self.pair_statistics[concept_index, :, EvidenceKind.INPUT] = 0
        self.pair_statistics[:, concept_index, EvidenceKind.INPUT] = 0

    def reindex_concepts(self, retained_indices: list[int], new_concept_count: int) -> None:
        """Keep the concepts at `retained_indices`, and append `new_concept_count` concepts with zero statistics."""
        self.cusum_state = np.pad(
            self.cusum_state.take(retained_indices, axis=1), ((0, 0), (0, new_concept_count), (0, 0))
        )
        self.pair_statistics = np.pad(
            self.pair_statistics.take(retained_indices, axis=0).take(retained_indices, axis=1),
            ((0, new_concept_count), (0, new_concept_count), (0, 0), (0, 0)),
        )


@kernel
def is_within_expected_error(
    distance_sum: float, row_count: float, mean_error: float, extra_margin: float = 0.0
) -> bool:
    """Return whether `distance_sum` over `row_count` rows is consistent with a concept's `mean_error`."""
    max_distance_sum = row_count * (mean_error + FIT_ERROR_MARGIN) + FIT_Z_TOLERANCE * np.sqrt(
        row_count * mean_error * (1 - mean_error)
    )
    return mean_error < MAX_ERROR_RATE and distance_sum <= min(
        max_distance_sum + extra_margin, row_count * MAX_ERROR_RATE
    )


@kernel(fastmath=True)
def _update_and_score_advantage(
    advantage: float, pair_statistics: np.ndarray, min_nats: float, max_slope: float
) -> float:
    """Convert a stored concept's `advantage` on one row to nats, and add the row to `pair_statistics`.

    A typical advantage is worth at least `min_nats`, and the result is at most `max_slope` times the advantage.
    """
    advantage_sum = pair_statistics[PairColumn.ADVANTAGE_SUM]
    disadvantage_sum = pair_statistics[PairColumn.DISADVANTAGE_SUM]
    squared_sum = pair_statistics[PairColumn.SQUARED_SUM] + advantage * advantage
    typical_advantage = squared_sum / (advantage_sum + disadvantage_sum + abs(advantage))
    prior = PRIOR_PSEUDO_COUNT * typical_advantage
    log_odds = min(max(np.log((advantage_sum + prior) / (disadvantage_sum + prior)), min_nats), MAX_ROW_NATS)
    pair_statistics[PairColumn.ADVANTAGE_SUM] = advantage_sum + max(-advantage, 0.0)
    pair_statistics[PairColumn.DISADVANTAGE_SUM] = disadvantage_sum + max(advantage, 0.0)
    pair_statistics[PairColumn.SQUARED_SUM] = squared_sum
    clip_limit = ADVANTAGE_CLIP_LIMIT * typical_advantage
    return min(log_odds / typical_advantage, max_slope) * min(max(advantage, -clip_limit), clip_limit)


@kernel
def _update_cusums(
    cusum_state: np.ndarray,
    pair_statistics: np.ndarray,
    row_indices: np.ndarray,
    losses: np.ndarray,
    distances: np.ndarray,
    log_likelihoods: np.ndarray,
    is_new_row: np.ndarray,
    mean_errors: np.ndarray,
    threshold: float,
    active_index: int,
) -> tuple[int, int, int]:
    """Update the CUSUMs in place up to the first alarm. Return its entry, track and concept index, or all -1."""
    for i in range(len(row_indices)):
        track_index = CusumTrack.NEW_ROW.value if is_new_row[i] else CusumTrack.DELAYED_LABEL.value
        track_state = cusum_state[track_index]
        winner_index = -1
        is_labelled = not np.isnan(losses[i, active_index])
        for k in range(len(track_state)):
            state, increment = track_state[k], 0.0
            if state[CusumColumn.CUSUM] == 0:
                state[:] = 0
                state[CusumColumn.START_ROW] = row_indices[i]
            if is_new_row[i] and abs(log_likelihoods[i, k] - log_likelihoods[i, active_index]) > 1e-6:
                increment = _update_and_score_advantage(
                    log_likelihoods[i, k] - log_likelihoods[i, active_index],
                    pair_statistics[k, EvidenceKind.INPUT],
                    0.0,
                    1.0,
                )
                state[CusumColumn.INPUT_CONTRIBUTION] += increment
            if is_labelled:
                # Low confidence alone lowers the loss, so the distances must differ in the same direction.
                if (losses[i, active_index] - losses[i, k]) * (distances[i, active_index] - distances[i, k]) > 1e-12:
                    increment += _update_and_score_advantage(
                        losses[i, active_index] - losses[i, k],
                        pair_statistics[k, EvidenceKind.LABEL],
                        MIN_LABEL_NATS,
                        1e9,
                    )
                state[CusumColumn.START_ROW] = min(state[CusumColumn.START_ROW], row_indices[i])
                state[CusumColumn.LABEL_COUNT] += 1
                state[CusumColumn.STORED_DISTANCE_SUM] += distances[i, k]
                state[CusumColumn.ACTIVE_DISTANCE_SUM] += distances[i, active_index]
            for column in range(3):
                pair_statistics[k, EvidenceKind.LABEL, column] *= 1 - is_labelled / DECAY_ROWS
                pair_statistics[k, EvidenceKind.INPUT, column] *= 1 - is_new_row[i] / DECAY_ROWS
            state[CusumColumn.CUSUM] = max(state[CusumColumn.CUSUM] + min(increment, MAX_ROW_NATS), 0.0)
            if state[CusumColumn.CUSUM] > (
                threshold if winner_index < 0 else track_state[winner_index, CusumColumn.CUSUM]
            ):
                extra_margin = (
                    min(EXTRA_MARGIN_SLOPE * (state[CusumColumn.CUSUM] / threshold - 1), MAX_EXTRA_MARGIN)
                    * state[CusumColumn.LABEL_COUNT]
                )
                distance_sum = state[CusumColumn.STORED_DISTANCE_SUM]
                label_count = state[CusumColumn.LABEL_COUNT]
                if is_within_expected_error(distance_sum, label_count, mean_errors[k], extra_margin):
                    winner_index = k
        if winner_index >= 0:
            return i, track_index, winner_index
    return -1, -1, -1
