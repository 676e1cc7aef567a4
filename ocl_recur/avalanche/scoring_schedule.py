"""When to score the pending rows. A forward pass under every state costs about the same for 10 rows as for 100."""

from dataclasses import dataclass

from ocl_recur.state import Stateful

MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 16, 128  # bounds on the number of rows that are scored together
# The block size is the concept's row count over this: a new concept's state soon becomes stale.
BLOCK_GROWTH_DIVISOR = 8
ERROR_RATE_DECAY_ROWS = 256  # time constant of the error rate's moving average
ERROR_RATE_MARGIN = 0.15  # the slack of the CUSUM of errors: smaller increases in the error rate are ignored
EXCESS_ERROR_THRESHOLD = 1.5  # the CUSUM value, in errors, above which rows are scored immediately


@dataclass
class ScoringSchedule(Stateful, tag="scoring-schedule"):
    """Scores in long blocks while the error rate is stable, and immediately when a CUSUM of the errors rises."""

    error_rate: float = 1.0
    excess_errors: float = 0.0

    def update(self, error_count: int, row_count: int) -> None:
        """Update the CUSUM and the mean error rate with `error_count` errors in `row_count` rows."""
        tolerated_errors = row_count * (self.error_rate + ERROR_RATE_MARGIN)
        cusum = max(self.excess_errors + error_count - tolerated_errors, 0.0)
        self.excess_errors = min(cusum, 2 * EXCESS_ERROR_THRESHOLD)
        self.error_rate += (error_count - row_count * self.error_rate) / max(ERROR_RATE_DECAY_ROWS, row_count)

    @property
    def has_error_spike(self) -> bool:
        return self.excess_errors > EXCESS_ERROR_THRESHOLD

    def should_score(self, pending_row_count: int, trained_row_count: int) -> bool:
        block_size = min(max(trained_row_count // BLOCK_GROWTH_DIVISOR, MIN_BLOCK_ROWS), MAX_BLOCK_ROWS)
        return self.has_error_spike or pending_row_count >= block_size
