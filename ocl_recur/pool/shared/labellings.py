"""Tracking of which labelling holds, from a network's predictions on rows that it has not trained on.

All evidence is a log ratio, log(class count × p(class | row)), under a network for balanced classes. It estimates
log p(row | class) − log p(row), and so does not depend on the class frequencies. A relabelled class shows in these
likelihoods and confusions long before it shows in a high error rate.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ocl_recur.state import Stateful

MAX_WINDOW_ROWS = 480  # how far back a change can be dated
NEW_THRESHOLD, RETURN_THRESHOLD = 8.0, 8.0  # nats
RATIO_FLOOR = 0.1  # weight of the uniform distribution in each prediction: bounds what one mislabelled row can prove
MOVE_PROBABILITY = 0.3  # prior probability that a new labelling changes a given label
UNRELATED_PROBABILITY = 0.2  # prior probability that a changed label matches no existing class
SLACK = 0.3  # nats a row by which another class must explain a label better: similar classes are no conflict
SEPARATION_THRESHOLD = 3.0  # nats by which a label must once have led another, before their confusion is evidence
VALIDATION_ROWS = 200  # from then on, a new head is merged into any stored head that has done as well on its rows
WARM_UP_ROWS = 250  # no conflict starts earlier: a younger network changes too fast for independent errors
MIN_VISIT_ROWS = 48  # a shorter first visit leaves nothing behind
RESCORING_BATCH_ROWS = 10  # rows between two estimates of a new head's mapping, when its first rows are scored again
SINKHORN_STEPS = 10  # worth 1.5 points of online accuracy; a hard assignment would make early errors permanent
MAX_EXPONENT = 50.0  # avoids overflow, far above any threshold


class LabellingChange(NamedTuple):
    start_row: int
    evidence: float
    """The log likelihood ratio or log Bayes factor against the previous head, in nats."""
    is_new: bool


class LabellingTracker(Stateful, tag="labelling-tracker"):
    """Tests for a conflict with the active head and for the return of a stored one, and estimates each head's mapping.

    Head 0 is the network's own output, whose classes are called shared. The window arrays are newest first.
    """

    def __init__(self) -> None:
        self.active_head = self.parent_head = self.row_count = 0
        self.is_first_visit = False
        """Whether the active head is new, and the window still holds all of its rows."""
        self.is_used = np.ones(1, bool)
        self.is_seen = np.zeros(0, bool)
        self.log_posteriors = np.zeros((1, 0, 0))
        """Heads × labels × shared classes: the log odds that a label names a class."""
        self.mappings = np.zeros((1, 0, 0))
        """The corresponding probabilities."""
        self.margins = np.zeros((1, 0, 1))
        """For each head and label, the sum of `_compute_margins` over its rows."""
        self.clear_window()

    def clear_window(self) -> None:
        self.is_first_visit = False
        self.row_indices, self.labels = np.zeros((2, 0), np.int64)
        self.shared_logits = np.zeros((0, len(self.is_seen)))
        self.log_ratios = np.zeros((0, *self.mappings.shape[:2]))
        """Rows × heads × labels, as scored before the row was trained on."""

    def resize(self, class_count: int) -> None:
        """Add classes, each of which keeps its own output under every head."""
        old_count = len(self.is_seen)
        padding = (0, 0), (0, class_count - old_count), (0, class_count - old_count)
        self.is_seen, self.margins = np.pad(self.is_seen, padding[1]), np.pad(self.margins, padding)
        self.log_posteriors = np.pad(self.log_posteriors, padding, constant_values=-np.inf)
        self.mappings, new_classes = np.pad(self.mappings, padding), np.arange(old_count, class_count)
        self.log_posteriors[:, new_classes, new_classes], self.mappings[:, new_classes, new_classes] = 0, 1
        self.clear_window()

    def activate_head(self, head: int) -> None:
        self.active_head = head
        self.clear_window()

    def reset_margins(self, is_affected: np.ndarray) -> None:
        """Treat errors on these labels as no evidence of a conflict, until the network has recognised them again."""
        self.margins[:, is_affected] = 0
        rows = np.flatnonzero(is_affected[self.labels])
        margins = _compute_margins(self.log_ratios[rows, self.active_head], self.labels[rows])
        np.add.at(self.margins[self.active_head], self.labels[rows], margins)

    def update(self, row_indices: np.ndarray, labels: np.ndarray, logits: np.ndarray) -> LabellingChange | None:
        """Add labelled rows with their `logits` (rows × heads × labels). Switch and report any change."""
        self.row_count += len(labels)
        new_columns = row_indices, labels, logits[:, 0], _compute_log_ratios(logits)
        columns = zip(new_columns, self._get_window(), strict=True)
        self._set_window([np.concatenate([new[::-1], old]) for new, old in columns], max(MAX_WINDOW_ROWS, len(labels)))
        self.is_first_visit &= len(self.labels) < MAX_WINDOW_ROWS
        self._credit_rows(slice(len(labels)), self.active_head, 1)

        scores = np.cumsum(self.log_ratios[np.arange(len(self.labels)), :, self.labels], axis=0)
        advantages = np.where(self.is_used, scores - scores[:, self.active_head, None], -np.inf)
        evidence = np.column_stack([advantages, self._compute_conflict_evidence()])
        excesses = evidence - np.append(np.full(len(self.is_used), RETURN_THRESHOLD), NEW_THRESHOLD)
        if self.is_first_visit and len(self.labels) >= VALIDATION_ROWS:
            excesses[-1, :-1] += RETURN_THRESHOLD
        age, head = best = np.unravel_index(excesses.argmax(), excesses.shape)
        if not excesses[best] > 0:
            return None
        is_new = bool(head == len(self.is_used))
        return LabellingChange(
            self._switch_head(int(age) + 1, None if is_new else int(head)), float(evidence[best]), is_new
        )

    def refit_mapping(self, head: int) -> None:
        """Estimate P(shared class | label) for `head`.

        Sinkhorn steps keep each class's total near or below 1, so a label that is sure of a class excludes the others.
        """
        if head:
            mapping = softmax(self.log_posteriors[head], axis=1)
            for _ in range(SINKHORN_STEPS):
                mapping /= np.maximum(mapping.sum(axis=0), 1)
                mapping /= mapping.sum(axis=1, keepdims=True)
            self.mappings[head] = mapping

    def _compute_conflict_evidence(self) -> np.ndarray:
        """Return for each start the log Bayes factor that some labels now name another class, or none."""
        if self.row_count < WARM_UP_ROWS:
            return np.zeros(len(self.labels))
        order, class_count = np.argsort(self.labels, kind="stable"), len(self.is_seen)
        labels = self.labels[order]
        ranks = np.arange(len(labels)) - (first_indices := np.searchsorted(labels, labels))
        margins = _compute_margins(self.log_ratios[order, self.active_head], labels)
        sums = np.cumsum(margins, axis=0)
        sums -= (sums - margins)[first_indices]  # over the rows of the same label since this row
        was_separated = self.margins[self.active_head, labels] - sums > SEPARATION_THRESHOLD
        sums[:, 1:] += 2 * SLACK * (ranks[:, None] + 1)  # the slack counts against a margin, and against its reversal
        prior = np.append(UNRELATED_PROBABILITY, np.full(class_count, (1 - UNRELATED_PROBABILITY) / class_count))
        moved_odds = np.exp(np.minimum(-sums * was_separated, MAX_EXPONENT)) @ prior
        log_factors, increments = np.log(1 - MOVE_PROBABILITY + MOVE_PROBABILITY * moved_odds), np.empty(len(labels))
        increments[order] = log_factors - np.where(ranks, np.roll(log_factors, 1), 0)
        return np.cumsum(increments) * (np.arange(len(labels)) < self.row_count - WARM_UP_ROWS)

    def _switch_head(self, row_count: int, head: int | None) -> int:
        """Move the latest `row_count` rows to `head`, or to a new one if it is None. Return their first position."""
        previous_head = self.active_head
        if self.is_first_visit and len(self.labels) - row_count < MIN_VISIT_ROWS:
            row_count, self.is_used[previous_head] = len(self.labels), False
        is_merge = not self.is_used[previous_head] and head == self.parent_head
        self._set_window(self._get_window(), row_count)
        self._credit_rows(slice(None), previous_head, -1)
        self.is_first_visit, self.parent_head, start_row = head is None, previous_head, int(self.row_indices.min())
        self.active_head = self._create_head(previous_head) if head is None else head
        batch_size = RESCORING_BATCH_ROWS if head is None else row_count
        for end in range(row_count, 0, -batch_size):
            rows = slice(max(end - batch_size, 0), end)
            if head is None:  # score as if the head had existed, so that its likelihoods stay prequential
                centered = self.shared_logits[rows] - self.shared_logits[rows].mean(axis=1, keepdims=True)
                logits = centered @ self.mappings[self.active_head].T
                self.log_ratios[rows, self.active_head] = _compute_log_ratios(logits)
            self._credit_rows(rows, self.active_head, 1)
        if is_merge:  # the same rows would raise the same false alarm again
            self.clear_window()
        return start_row

    def _create_head(self, parent_head: int) -> int:
        if self.is_used.all():
            self.is_used, self.log_ratios = (
                np.append(self.is_used, False),
                np.pad(self.log_ratios, ((0, 0), (0, 1), (0, 0))),
            )
            self.log_posteriors, self.mappings, self.margins = (
                np.pad(array, ((0, 1), (0, 0), (0, 0))) for array in (self.log_posteriors, self.mappings, self.margins)
            )
        head, class_count = int(self.is_used.argmin()), len(self.is_seen)
        unmoved = (self.mappings[parent_head] + self.mappings[0]) / 2
        log_prior = np.log((1 - MOVE_PROBABILITY) * unmoved + MOVE_PROBABILITY / class_count)
        is_possible = np.outer(self.is_seen, self.is_seen) | np.eye(class_count, dtype=bool)
        self.log_posteriors[head] = np.where(is_possible, log_prior, -np.inf)
        self.is_used[head], self.margins[head] = True, 0
        self.refit_mapping(head)
        return head

    def _credit_rows(self, rows: slice, head: int, sign: int) -> None:
        labels, log_ratios = self.labels[rows], self.log_ratios[rows]
        self.is_seen[labels] = True
        np.add.at(self.margins[head], labels, sign * _compute_margins(log_ratios[:, head], labels))
        if head:
            np.add.at(self.log_posteriors[head], labels, sign * log_ratios[:, 0])
            self.refit_mapping(head)

    def _get_window(self) -> list[np.ndarray]:
        return [self.row_indices, self.labels, self.shared_logits, self.log_ratios]

    def _set_window(self, columns: list[np.ndarray], row_count: int) -> None:
        self.row_indices, self.labels, self.shared_logits, self.log_ratios = (column[:row_count] for column in columns)


def _compute_log_ratios(logits: np.ndarray) -> np.ndarray:
    return np.log((1 - RATIO_FLOOR) * logits.shape[-1] * softmax(logits, axis=-1) + RATIO_FLOOR)


def _compute_margins(log_ratios: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return rows × (1 + labels): the lead of each row's label over chance, and over each label less `SLACK`."""
    own_ratios = log_ratios[np.arange(len(labels)), labels, None]
    return np.hstack([own_ratios, own_ratios - log_ratios - SLACK])
