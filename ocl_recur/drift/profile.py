"""The long-term statistics that the drift controller keeps for each concept."""

from dataclasses import dataclass, field

from ocl_recur.concepts.store import Concept
from ocl_recur.drift.gaussians import InputStatistics
from ocl_recur.state import Stateful

LOSS_AVERAGE_ROWS = 300  # minimum averaging window, once the concept has enough rows
EARLY_AVERAGE_FRACTION = 0.6  # until then, this fraction of its rows: the first losses are an untrained model's
MIN_AVERAGE_FRACTION = 0.25  # of all rows of an old concept, so that the mean does not follow a slow drift


@dataclass
class ConceptProfile(Stateful, tag="profile"):
    """The input statistics, mean loss and validation status of one concept."""

    input_statistics: InputStatistics = field(default_factory=InputStatistics)
    mean_loss: float = 0.0
    """The running mean of the normalized loss, in [0, 1]."""
    is_confirmed: bool = False
    """Whether the concept is known to differ from every older concept."""


def count_averaged_rows(concept: Concept[ConceptProfile], row_count: int) -> tuple[int, float]:
    """Count `row_count` more tested rows. Return how many of the last of them update the means, and at what rate."""
    concept.tested_count += row_count
    window_rows = int(
        max(
            min(LOSS_AVERAGE_ROWS, EARLY_AVERAGE_FRACTION * concept.tested_count + 1),
            MIN_AVERAGE_FRACTION * concept.tested_count,
        )
    )
    row_count = min(row_count, window_rows)
    return row_count, row_count / min(concept.tested_count, window_rows)
