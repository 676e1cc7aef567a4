"""Statistics of concept transitions and visit lengths."""

import numpy as np

from ocl_recur.events import Forecast
from ocl_recur.state import Stateful

MIN_DEVIATION_ROWS = 2.0  # added to the deviation of visit lengths, since a visit's start row is an estimate
MAX_VISITS_PER_CONCEPT = 16  # only the latest visits are retained, so that forecasts adapt to a changing schedule


class TransitionModel(Stateful, tag="transitions"):
    """A first-order Markov chain over concepts, with the lengths of each concept's latest visits.

    >>> chain = TransitionModel()
    >>> for source, target, rows in [(0, 1, 100), (1, 0, 40), (0, 1, 120)]:
    ...     chain.record_transition(source, target, rows)
    >>> chain.forecast_next_concept(0, elapsed_rows=30)
    Forecast(concept=1, probability=0.6666666666666666, rows=80)
    """

    def __init__(self) -> None:
        self.visits: dict[int, list[tuple[int, int]]] = {}
        """For each concept id, the id of the next concept and the row count of each completed visit."""
        self.last_source_id = -1

    def record_transition(self, source_id: int, target_id: int, row_count: int) -> None:
        if source_id != target_id:
            self.visits[source_id] = [*self.visits.get(source_id, []), (target_id, row_count)][-MAX_VISITS_PER_CONCEPT:]
            self.last_source_id = source_id

    def correct_last_transition(self, target_id: int) -> None:
        """Redirect the last transition to `target_id`, or delete it if `target_id` is its source."""
        if visits := self.visits.get(self.last_source_id):
            _, row_count = visits.pop()
            if target_id == self.last_source_id:
                self.last_source_id = -1
            else:
                visits.append((target_id, row_count))

    def remove_concept(self, concept_id: int) -> None:
        """Delete all transitions from and to `concept_id`."""
        self.visits.pop(concept_id, None)
        if (visits := self.visits.get(self.last_source_id)) and visits[-1][0] == concept_id:
            self.last_source_id = -1
        self.visits = {
            source_id: [visit for visit in visits if visit[0] != concept_id]
            for source_id, visits in self.visits.items()
        }

    def compute_probabilities(self, source_id: int) -> dict[int, float]:
        """Return the transition probability to each concept that has followed `source_id`.

        The probabilities sum to less than 1: one pseudo-count is reserved for unobserved transitions.
        """
        targets = [target for target, _ in self.visits.get(source_id, [])]
        return {target: targets.count(target) / (len(targets) + 1) for target in reversed(targets)}

    def estimate_visit_length(self, source_id: int) -> tuple[float, float]:
        """Return the median length of the visits to `source_id`, and the median absolute deviation, in rows.

        If the concept has only one visit, the deviation is computed from the visits to all concepts.
        """
        lengths = [length for _, length in self.visits[source_id]]
        sample = lengths if len(lengths) > 1 else [length for visits in self.visits.values() for _, length in visits]
        deviation = np.median(np.abs(np.subtract(sample, np.median(sample))))
        return float(np.median(lengths)), MIN_DEVIATION_ROWS + float(deviation)

    def forecast_next_concept(self, source_id: int, elapsed_rows: int) -> Forecast | None:
        """Predict the next concept and the remaining rows of a visit to `source_id` that has lasted `elapsed_rows`.

        Return None if no visit to `source_id` has been completed.
        """
        if not (probabilities := self.compute_probabilities(source_id)):
            return None
        target_id = max(probabilities, key=probabilities.__getitem__)
        remaining_rows = [length - elapsed_rows for _, length in self.visits[source_id] if length > elapsed_rows]
        return Forecast(target_id, probabilities[target_id], int(np.median(remaining_rows)) if remaining_rows else 0)
