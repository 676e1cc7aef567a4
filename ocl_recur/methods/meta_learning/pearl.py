"""PEARL (Wu, Koh, Dobbie and Lacombe, 2022)."""

from collections import deque

import numpy as np

from ocl_recur.core.validation import check_fraction, check_integer, check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.backlog import MAX_LOOKBACK_ROWS
from ocl_recur.methods.parts.chain import Chain
from ocl_recur.methods.parts.committee import Committee, EnsembleMember
from ocl_recur.methods.parts.detectors import Seed, count_values_since_increase, warm_start_detector
from ocl_recur.rows import Rows

KAPPA_WINDOW_ROWS = 50  # recent rows on which candidates are compared with a member (the authors' setting)
WARNING_DELTA_MULTIPLIER = 10.0  # the warning detector's δ over the drift detector's (the authors' setting)
MAX_STATE_PATTERNS = 256  # above this, the least recently seen pattern is dropped
REUSE_WINDOW_SIZE = 20  # recent replacements over which the reuse rate is computed
LOSSY_COUNTING_INTERVAL = 100  # warnings between two rounds of lossy counting


class PEARL(Committee, tag="pearl"):
    """A bagged ensemble with drift detectors for each member, and a repository of every member that it has replaced.

    A member's warning adds stored models to a queue of candidates. At the member's drift, the best candidate replaces
    it if the candidate's kappa is higher by `margin`; otherwise a new model does. Candidates come from pattern
    matching: from the recorded sets of members (state patterns) that are most similar to the current set. While at
    least `reuse_rate` of the drifts end in a reuse, they come from a transition graph that counts which model replaced
    which. Each replacement is an event between the two models' ids. With `candidates=0`, this is a plain adaptive
    forest.

    Checked against the authors' code (scikit-ika: `pearl.cpp`, `lru_state.cpp`, `lossy_state_graph.cpp`). Differences:

    - There are 5 members instead of 60, and SEED with a much larger `risk` replaces ADWIN. The members' probabilities
      are averaged.
    - Members are diversified as described in `Committee`, and all use every feature.
    - Patterns or successors are taken in ranked order until the queue is full. The original takes one, which in a small
      ensemble too often belongs to another concept or is already in use.
    - Candidates are evaluated, and a new model is trained, on the rows since the change once the drift is signalled.
      The original does both from the warning on. A candidate must also be near its own running accuracy, since
      otherwise any stored network would be preferred to a new one.
    - The repository holds `max_concepts` models per member and then evicts the oldest, where the original stops.

    Parameters
    ----------
    members
        The number of ensemble members.
    candidates
        The maximum number of stored models in the candidate queue.
    margin
        The amount by which a candidate's kappa must exceed that of the member it replaces.
    reuse_rate
        The fraction of recent drifts that must end in a reuse before the transition graph selects the candidates.
    risk
        The confidence parameter δ of the SEED detector, which bounds its false alarm probability.
    """

    def __init__(
        self,
        setup: Setup,
        members: int = 5,
        candidates: int = 30,
        margin: float = 0.1,
        reuse_rate: float = 0.4,
        risk: float = 0.05,
    ) -> None:
        super().__init__(setup, members)
        self.members = [self.create_member() for _ in range(self.ensemble_size)]
        self.candidate_ids: deque[int] = deque(maxlen=check_integer("candidates", candidates, min_value=0))
        self.kappa_margin = check_fraction("margin", margin)
        self.min_reuse_rate = check_fraction("reuse_rate", reuse_rate)
        risk = check_positive("risk", risk, exclusive_max=1 / WARNING_DELTA_MULTIPLIER)
        self.detectors = [(Seed(WARNING_DELTA_MULTIPLIER * risk), Seed(risk)) for _ in self.members]
        """The warning detector and the drift detector for each member index."""
        self.stored_members: dict[int, EnsembleMember] = {}
        self.pattern_counts: dict[tuple[int, ...], int] = {}
        """The number of occurrences of each state pattern, a sorted tuple of member ids. The most recent is last."""
        self.transition_graph = Chain()
        self.reuse_history: deque[bool] = deque(maxlen=REUSE_WINDOW_SIZE)
        self.warning_count = 0
        self.uses_transition_graph = False

    def update(self, new_rows: Rows) -> None:
        """Update the detectors, select candidates at warnings, replace the drifted members, and train the others."""
        errors = self.evaluate_members(self.members, new_rows)
        warning_member_ids, warning_row_counts = [], {}
        for index, (warning_detector, drift_detector) in enumerate(self.detectors):
            warning, alarm = warning_detector.update(errors[:, index]), drift_detector.update(errors[:, index])
            if warning.drift or alarm.drift:
                warning_member_ids.append(self.members[index].id)
            if alarm.drift:
                warning_row_counts[index] = alarm.suspects
        if warning_member_ids:
            self.select_candidates(warning_member_ids)
        drifted_members = self.find_drifted_members(warning_row_counts, errors)
        for index, member in enumerate(self.members):
            if index in drifted_members:
                warning_window = self.delay_buffer.get_recent_rows(min(drifted_members[index], MAX_LOOKBACK_ROWS))
                self.replace_member(index, warning_window)
            else:
                self.train_member(member, new_rows)
        if drifted_members:
            pattern = tuple(sorted(member.id for member in self.members))
            self.pattern_counts[pattern] = self.pattern_counts.pop(pattern, 0) + 1
            self.pattern_counts = dict(list(self.pattern_counts.items())[-MAX_STATE_PATTERNS:])

    def find_drifted_members(self, warning_row_counts: dict[int, int], errors: np.ndarray) -> dict[int, int]:
        """Map the index of each member to replace to the number of rows since its change.

        `warning_row_counts` is that mapping according to the drift detectors. `errors` has shape rows × members.
        """
        return warning_row_counts

    def select_candidates(self, warning_member_ids: list[int]) -> None:
        """Queue stored models as candidates, by the transition graph if it is enabled and else by pattern matching."""
        self.warning_count += len(warning_member_ids)
        if self.warning_count >= LOSSY_COUNTING_INTERVAL:
            self.warning_count = 0
            self.transition_graph.decay_counts()
        successors = [self.transition_graph.compute_transition_probabilities(source) for source in warning_member_ids]
        self.uses_transition_graph = (
            all(successors)
            and len(self.reuse_history) == REUSE_WINDOW_SIZE
            and sum(self.reuse_history) >= self.min_reuse_rate * REUSE_WINDOW_SIZE
        )
        if self.uses_transition_graph:
            ranked_ids = [
                member_id
                for probabilities in successors
                for member_id in sorted(probabilities, key=probabilities.__getitem__, reverse=True)
            ]
        else:
            active_ids = {member.id for member in self.members}
            patterns = [pattern for pattern in self.pattern_counts if set(pattern).isdisjoint(warning_member_ids)]
            patterns.sort(key=lambda pattern: (len(active_ids.difference(pattern)), -self.pattern_counts[pattern]))
            ranked_ids = [member_id for pattern in patterns for member_id in pattern]
        stored_ids = [member_id for member_id in dict.fromkeys(ranked_ids) if member_id in self.stored_members]
        for member_id in reversed(stored_ids[: self.candidate_ids.maxlen]):  # so the best is dropped last
            if member_id in self.candidate_ids:
                self.candidate_ids.remove(member_id)
            self.candidate_ids.append(member_id)

    def replace_member(self, member_index: int, warning_window: Rows) -> None:
        """Store a drifted member, and replace it with the best qualifying candidate or with a new model."""
        old_member = self.members[member_index]
        if not self.pattern_counts:
            self.pattern_counts[tuple(member.id for member in self.members)] = 1
        window_errors = self.compute_errors([old_member], warning_window)[:, 0]
        warning_window = warning_window[-count_values_since_increase(window_errors, old_member.mean_error) :]
        candidates = [self.stored_members[member_id] for member_id in self.candidate_ids]
        kappa_window = warning_window[-KAPPA_WINDOW_ROWS:]
        old_error, *errors = self.compute_errors([old_member, *candidates], kappa_window).mean(axis=0).tolist()
        # A difference in kappa is the difference in accuracy divided by (1 − chance agreement).
        class_frequencies = np.bincount(self.error_metric.discretize_targets(kappa_window.y)) / len(kappa_window)
        max_error = old_error - self.kappa_margin * (1 - class_frequencies @ class_frequencies)
        qualifying_errors = {
            candidate: error
            for candidate, error in zip(candidates, errors, strict=True)
            if error < max_error and candidate.is_within_tolerance(error)
        }
        is_reuse = bool(qualifying_errors)
        new_member = min(qualifying_errors, key=qualifying_errors.__getitem__) if is_reuse else self.create_member()
        self.members[member_index] = new_member
        kind = "devolve" if is_reuse else "evolve"
        self.record_event(
            kind, old_member.id, new_member.id, warning_window, seat=member_index, by_graph=self.uses_transition_graph
        )
        self.reuse_history.append(is_reuse)
        self.transition_graph.add_transition(old_member.id, new_member.id)
        self.remove_stored_member(new_member.id)
        old_member.model.replay_buffer.remove_since(int(warning_window.row[0]))
        self.stored_members[old_member.id] = old_member
        if len(self.stored_members) > self.ensemble_size * self.setup.max_concepts:
            self.remove_stored_member(oldest_id := next(iter(self.stored_members)))
            self.transition_graph.remove_state(oldest_id)
            self.record_event("evict", oldest_id)
        for detector in self.detectors[member_index]:
            detector.reset()
            if is_reuse:
                warm_start_detector(detector, new_member.mean_error)
        self.train_member(new_member, warning_window)

    def remove_stored_member(self, member_id: int) -> None:
        self.stored_members.pop(member_id, None)
        if member_id in self.candidate_ids:
            self.candidate_ids.remove(member_id)
