"""Change tests on the labels: an increase of the loss, and an advantage of the challenger."""

from enum import IntEnum

import numpy as np

from ocl_recur.concepts.store import Concept
from ocl_recur.core.jit import kernel
from ocl_recur.drift.evidence import NormalizedScores
from ocl_recur.drift.profile import LOSS_AVERAGE_ROWS, count_averaged_rows
from ocl_recur.drift.sliding_window import MAX_WINDOW_ROWS, SlidingWindow
from ocl_recur.state import Stateful

CHALLENGER_LOSS_MARGIN = 0.005  # per row: a smaller advantage does not justify a new concept
AUTOCORRELATION_ALLOWANCE_ROWS = 0.5  # autocorrelation time that undetected changes explain


class LossColumn(IntEnum):
    """Columns of the loss window."""

    ROW_INDEX = 0
    ACTIVE_LOSS = 1  # of the concept to which the row is assigned
    ACTIVE_DISTANCE = 2  # of the same concept
    CHALLENGER_LOSS = 3
    CURRENT_STATE_LOSS = 4  # of the up-to-date active state, whereas `ACTIVE_LOSS` may be a snapshot's
    FIRST_CONCEPT = 5  # then a pair per concept: its loss and its distance


class LossHistory(Stateful, tag="losses"):
    """A sliding window of the losses on the labelled rows since the end of the last valid visit."""

    def __init__(self, concept_count: int) -> None:
        self.reset(concept_count)
        self.squared_deviation_sum = self.squared_difference_sum = 0.0

    @property
    def autocorrelation_time(self) -> float:
        """The labelled rows per independent sample: (1 + ρ) / (1 - ρ), where ρ is the losses' autocorrelation."""
        return max(
            1.0, 4 * self.squared_deviation_sum / (self.squared_difference_sum + 1) - 1 - AUTOCORRELATION_ALLOWANCE_ROWS
        )

    @property
    def rows_per_label(self) -> float:
        """The mean number of stream rows per labelled row."""
        window, column = self.window, LossColumn.ROW_INDEX
        if not (row_count := len(window)):
            return 1.0
        first_row, last_row = (
            window.buffer.item(window.start_index, column),
            window.buffer.item(window.end_index - 1, column),
        )
        return max(1.0, (last_row - first_row) / row_count)

    def add(self, scores: NormalizedScores, state_indices: tuple[int, int, int], concept: Concept) -> None:
        """Append a block's labelled rows. Those that leave the window update the running means of `concept`.

        `state_indices` are the score columns of the active concept, the challenger and the up-to-date active state.
        """
        window = self.window
        table = window.reserve(min(len(scores.row_indices), MAX_WINDOW_ROWS))
        row_count = _fill_loss_table(scores.row_indices, scores.losses, scores.distances, state_indices, table)
        if evicted_count := window.extend(row_count):
            self._update_running_statistics(
                window.buffer[window.start_index - evicted_count : window.start_index], concept
            )

    def commit_rows(self, end_row: int, concept: Concept) -> None:
        """Move the rows before `end_row` from the window into the running means of `concept`."""
        self._update_running_statistics(
            self.window.remove(self.window.rows[:, LossColumn.ROW_INDEX] < end_row), concept
        )

    def discard_rows(self, start_row: int, end_row: int) -> None:
        """Remove the rows in [`start_row`, `end_row`) without updating any concept."""
        row_indices = self.window.rows[:, LossColumn.ROW_INDEX]
        self.window.remove((row_indices >= start_row) & (row_indices < end_row))

    def reassign_rows(self, start_row: int, concept_index: int) -> None:
        """Assign the rows from `start_row` on to the concept at `concept_index`."""
        table = self.window.rows
        row_mask = table[:, LossColumn.ROW_INDEX] >= start_row
        column = LossColumn.FIRST_CONCEPT + 2 * concept_index
        table[row_mask, LossColumn.ACTIVE_LOSS : LossColumn.ACTIVE_DISTANCE + 1] = table[row_mask, column : column + 2]

    def compute_loss_increase(self, concept: Concept) -> tuple[float, int]:
        """Return the log-likelihood ratio of the most likely loss increase, and the number of rows since it."""
        return _find_max_loss_increase(
            self.window.rows, concept.profile.mean_loss, float(min(concept.tested_count, LOSS_AVERAGE_ROWS))
        )

    def is_increase_sustained(self, row_count: int, recent_row_count: int) -> bool:
        """Return whether the mean loss of the last `recent_row_count` rows is at least half that of `row_count`."""
        losses = self.window.rows[-row_count:, LossColumn.ACTIVE_LOSS]
        return bool(2 * losses[-recent_row_count:].mean() >= losses.mean())

    def compute_challenger_advantage(self, against_snapshot: bool) -> tuple[float, int]:
        """Return the challenger's most significant advantage over all concepts (z² / 2), and the rows that it spans.

        An advantage over a snapshot of the active concept may be ordinary learning, so it counts only with
        `against_snapshot`.
        """
        reference_column = LossColumn.ACTIVE_LOSS if against_snapshot else LossColumn.CURRENT_STATE_LOSS
        return _find_max_challenger_advantage(self.window.rows, int(reference_column))  # numba dispatches enums slowly

    def get_start_row(self, row_count: int) -> int:
        """Return the smallest stream index among the last `row_count` labelled rows."""
        return int(self.window.rows[-max(row_count, 1) :, LossColumn.ROW_INDEX].min())

    def sum_distances(self, start_row: int, end_row: float = np.inf) -> tuple[int, float, np.ndarray]:
        """Return the row count, the assigned concept's distance sum and each concept's, in [`start_row`, `end_row`)."""
        table = self.window.rows
        table = table[(table[:, LossColumn.ROW_INDEX] >= start_row) & (table[:, LossColumn.ROW_INDEX] < end_row)]
        sums = table.sum(axis=0)
        return len(table), float(sums[LossColumn.ACTIVE_DISTANCE]), sums[LossColumn.FIRST_CONCEPT + 1 :: 2]

    def sum_pairwise_min_distances(self, start_row: int) -> tuple[int, np.ndarray]:
        """Return the row count from `start_row` on, and each concept's sum of min(its distance, the assigned one's)."""
        table = self.window.rows[self.window.rows[:, LossColumn.ROW_INDEX] >= start_row]
        return len(table), np.minimum(
            table[:, [LossColumn.ACTIVE_DISTANCE]], table[:, LossColumn.FIRST_CONCEPT + 1 :: 2]
        ).sum(axis=0)

    def reset(self, concept_count: int) -> None:
        self.window = SlidingWindow(LossColumn.FIRST_CONCEPT + 2 * concept_count)

    def select_concepts(self, retained_indices: list[int]) -> None:
        """Keep only the columns of the concepts at `retained_indices`."""
        columns = [
            *range(LossColumn.FIRST_CONCEPT),
            *(LossColumn.FIRST_CONCEPT + 2 * k + offset for k in retained_indices for offset in (0, 1)),
        ]
        self.window.buffer = self.window.buffer.take(columns, axis=1)

    def _update_running_statistics(self, table: np.ndarray, concept: Concept) -> None:
        if len(table):
            concept.profile.mean_loss, concept.mean_error, squared_deviations, squared_differences = _update_means(
                table,
                *count_averaged_rows(concept, len(table)),
                float(concept.profile.mean_loss),
                float(concept.mean_error),
            )
            self.squared_deviation_sum = self.squared_deviation_sum + squared_deviations
            self.squared_difference_sum = self.squared_difference_sum + squared_differences


@kernel
def _fill_loss_table(
    row_indices: np.ndarray, losses: np.ndarray, distances: np.ndarray, state_indices: tuple, table: np.ndarray
) -> int:
    """Write the last rows whose loss under the active concept is not NaN to `table`, and return their number."""
    active_index, challenger_index, current_state_index = state_indices
    concept_count, row_count = (table.shape[1] - LossColumn.FIRST_CONCEPT) // 2, 0
    for i in range(len(row_indices) - len(table), len(row_indices)):
        if not np.isnan(losses[i, active_index]):
            table[row_count, LossColumn.ROW_INDEX] = row_indices[i]
            table[row_count, LossColumn.ACTIVE_LOSS] = losses[i, active_index]
            table[row_count, LossColumn.ACTIVE_DISTANCE] = distances[i, active_index]
            table[row_count, LossColumn.CHALLENGER_LOSS] = losses[i, challenger_index]
            table[row_count, LossColumn.CURRENT_STATE_LOSS] = losses[i, current_state_index]
            for k in range(concept_count):
                table[row_count, LossColumn.FIRST_CONCEPT + 2 * k] = losses[i, k]
                table[row_count, LossColumn.FIRST_CONCEPT + 2 * k + 1] = distances[i, k]
            row_count += 1
    return row_count


@kernel
def _update_means(
    table: np.ndarray, row_count: int, update_rate: float, mean_loss: float, mean_error: float
) -> tuple[float, float, float, float]:
    """Move both means towards those of the last `row_count` rows, and return them.

    Also return the sums of the loss's squared deviations from its new mean, and of its squared first differences.
    """
    loss_sum = distance_sum = 0.0
    for i in range(len(table) - row_count, len(table)):
        loss_sum += table[i, LossColumn.ACTIVE_LOSS]
        distance_sum += table[i, LossColumn.ACTIVE_DISTANCE]
    mean_loss += update_rate * (loss_sum / row_count - mean_loss)
    mean_error += update_rate * (distance_sum / row_count - mean_error)
    squared_deviations, squared_differences = 0.0, 0.0
    for i in range(1, len(table)):
        squared_deviations += (table[i, LossColumn.ACTIVE_LOSS] - mean_loss) ** 2
        squared_differences += (table[i, LossColumn.ACTIVE_LOSS] - table[i - 1, LossColumn.ACTIVE_LOSS]) ** 2
    return mean_loss, mean_error, squared_deviations, squared_differences


@kernel(fastmath=True)
def _compute_bernoulli_nll(loss_sum: float, row_count: float) -> float:
    """Return the negative log-likelihood of the losses under a Bernoulli distribution with their mean."""
    mean_loss = min(max(loss_sum / row_count, 1e-9), 1 - 1e-9)
    return -loss_sum * np.log(mean_loss) - (row_count - loss_sum) * np.log(1 - mean_loss)


@kernel(fastmath=True)
def _find_max_loss_increase(table: np.ndarray, mean_loss: float, prior_row_count: float) -> tuple[float, int]:
    """Return the maximum log-likelihood ratio over all upward change points, and the rows after that point.

    The Bernoulli likelihood ratio is valid for any loss in [0, 1]. The table is treated as preceded by
    `prior_row_count` rows with `mean_loss`.
    """
    loss_sum = mean_loss * prior_row_count
    for i in range(len(table)):
        loss_sum += table[i, LossColumn.ACTIVE_LOSS]
    no_change_nll = _compute_bernoulli_nll(loss_sum, max(len(table) + prior_row_count, 1))
    loss_sum_after, max_ratio, best_length = 0.0, 0.0, 0
    for rows_after in range(1, len(table) + 1):
        loss = table[len(table) - rows_after, LossColumn.ACTIVE_LOSS]
        rows_before = len(table) - rows_after + prior_row_count
        loss_sum_after += loss
        if (
            rows_before >= 1
            and loss * rows_after >= loss_sum_after - 1e-9
            and loss_sum_after * rows_before > (loss_sum - loss_sum_after) * rows_after
        ):
            log_likelihood_ratio = (
                no_change_nll
                - _compute_bernoulli_nll(loss_sum_after, rows_after)
                - _compute_bernoulli_nll(loss_sum - loss_sum_after, rows_before)
            )
            if log_likelihood_ratio > max_ratio:
                max_ratio, best_length = log_likelihood_ratio, rows_after
    return max_ratio, best_length


@kernel(fastmath=True)
def _find_max_challenger_advantage(table: np.ndarray, reference_column: int) -> tuple[float, int]:
    """Return the maximum over n of z² / 2 of the challenger's smallest advantage on the last n rows, and that n.

    The advantage is taken over `reference_column` and over each concept's loss.
    """
    advantage_sums = np.zeros(table.shape[1])
    squared_sum, max_score, best_length = 1.0, 0.0, 0
    for length in range(1, len(table) + 1):
        row = table[len(table) - length]
        advantage_sums[LossColumn.ACTIVE_LOSS] += row[reference_column] - row[LossColumn.CHALLENGER_LOSS]
        squared_sum += (row[reference_column] - row[LossColumn.CHALLENGER_LOSS]) ** 2
        min_advantage = advantage_sums[LossColumn.ACTIVE_LOSS]
        for column in range(LossColumn.FIRST_CONCEPT, len(row), 2):
            advantage_sums[column] += row[column] - row[LossColumn.CHALLENGER_LOSS]
            min_advantage = min(min_advantage, advantage_sums[column])
        min_advantage = max(min_advantage - CHALLENGER_LOSS_MARGIN * length, 0.0)
        if min_advantage * min_advantage > 2 * squared_sum * max_score:
            max_score = min_advantage * min_advantage / (2 * squared_sum)
            best_length = length
    return max_score, best_length
