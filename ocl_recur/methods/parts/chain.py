"""A first-order Markov chain."""

from ocl_recur.state import Stateful


class Chain(Stateful, tag="chain"):
    """Transition counts between integer states. Self-transitions are allowed.

    >>> chain = Chain()
    >>> for source, target in [(0, 1), (0, 1), (0, 2), (0, 3)]:
    ...     chain.add_transition(source, target)
    >>> chain.remove_state(3, merge_target=2)
    >>> chain.compute_transition_probabilities(0)
    {1: 0.5, 2: 0.5}
    """

    def __init__(self) -> None:
        self.transition_counts: dict[int, dict[int, int]] = {}

    def add_transition(self, source: int, target: int, count: int = 1) -> None:
        counts = self.transition_counts.setdefault(source, {})
        counts[target] = counts.get(target, 0) + count

    def compute_transition_probabilities(self, source: int, exclude_self_loop: bool = False) -> dict[int, float]:
        """Return P(target | `source`) for each observed target, given target ≠ `source` if `exclude_self_loop`."""
        counts = {
            target: count
            for target, count in self.transition_counts.get(source, {}).items()
            if not exclude_self_loop or target != source
        }
        total = sum(counts.values())
        return {target: count / total for target, count in counts.items()}

    def decay_counts(self) -> None:
        """Apply lossy counting: decrement every count, and delete the transitions that reach 0."""
        decayed_counts = {
            source: {target: count - 1 for target, count in counts.items() if count > 1}
            for source, counts in self.transition_counts.items()
        }
        self.transition_counts = {source: counts for source, counts in decayed_counts.items() if counts}

    def remove_state(self, state: int, merge_target: int | None = None) -> None:
        """Delete the transitions from and to `state`, or reassign them to `merge_target` if one is given."""
        previous_counts, self.transition_counts = self.transition_counts, {}
        for source, counts in previous_counts.items():
            for target, count in counts.items():
                new_source, new_target = (
                    merge_target if endpoint == state else endpoint for endpoint in (source, target)
                )
                if new_source is not None and new_target is not None:
                    self.add_transition(new_source, new_target, count)
