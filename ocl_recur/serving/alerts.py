"""The alerts of `live`: the choice of the positive class, and an online threshold that holds an alert rate."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ocl_recur.experiments.decision_rule import DecisionRule, apply_alerts
from ocl_recur.experiments.progress import print_status
from ocl_recur.metrics.probabilities import select_positive_class

POSITIVE_CLASS_LABELS = 1_000  # after this many labels, the default positive class is fixed
WINDOW_ALERTS = 20  # expected alerts in the window of recent scores, which is thus longer for a lower rate
WINDOW_ROW_BOUNDS = (1_000, 100_000)
GOLDEN_RATIO_CONJUGATE = 0.6180339887498949  # its multiples are equidistributed modulo 1, and break ties evenly


class AlertPolicy:
    """Selects the predicted class of each row by a `DecisionRule`."""

    def __init__(self, rule: DecisionRule, class_counts: dict[Hashable, int], saved_state: dict[str, Any]) -> None:
        self.rule = rule
        self.class_counts = dict(saved_state.get("class_counts", class_counts))
        self.default_class = saved_state.get("default_class")
        self.positive_class: Hashable = None
        self._update_positive_class()
        window_rows = int(np.clip(WINDOW_ALERTS / rule.alert_rate, *WINDOW_ROW_BOUNDS)) if rule.alert_rate else 0
        self.recent_scores = np.full(window_rows, np.nan)
        """A ring buffer of the positive class's probabilities."""
        self.row_count, self.excess_alerts = 0, 0.0
        if saved_state.get("window_key") == (self.positive_class, rule.alert_rate):
            self.recent_scores, self.row_count, self.excess_alerts = saved_state["window"]

    def get_state(self) -> dict[str, Any]:
        return {
            "class_counts": self.class_counts,
            "default_class": self.default_class,
            "window_key": (self.positive_class, self.rule.alert_rate),
            "window": (self.recent_scores, self.row_count, self.excess_alerts),
        }

    def count_label(self, label: Hashable) -> None:
        self.class_counts[label] = self.class_counts.get(label, 0) + 1
        if self.default_class is None or self.positive_class is None:
            previous_class = self.positive_class
            self._update_positive_class()
            if self.positive_class != previous_class:
                self.recent_scores[:], self.row_count, self.excess_alerts = np.nan, 0, 0.0
            if self.default_class is not None and self.rule.overrides_argmax and self.rule.positive_name is None:
                print_status(f"The positive class is {self.positive_class!r} (set it with --positive).")

    def select_class(self, probabilities: dict[Hashable, float], is_new_row: bool) -> Hashable:
        """Return the predicted class. Only a new row counts towards the alert rate."""
        if not self.rule.overrides_argmax or (score := probabilities.get(self.positive_class)) is None:
            return max(probabilities, key=probabilities.__getitem__)
        is_alert = (
            self._is_in_top_rate(score, is_new_row) if self.rule.threshold is None else score >= self.rule.threshold
        )
        classes, values = list(probabilities), np.array([list(probabilities.values())])
        return classes[apply_alerts(values, classes.index(self.positive_class), np.array([is_alert]))[0]]

    def _update_positive_class(self) -> None:
        classes, counts = list(self.class_counts), list(self.class_counts.values())
        candidate = self.default_class
        if candidate is None and len(classes) > 1:
            candidate = classes[select_positive_class(classes, counts)]
            self.default_class = candidate if sum(counts) >= POSITIVE_CLASS_LABELS else None
        self.positive_class = candidate if self.rule.positive_name is None else self.rule.find_named_class(classes)

    def _is_in_top_rate(self, score: float, is_new_row: bool) -> bool:
        """Return whether `score` is among the highest `alert_rate` of the recent scores.

        If the scores trend, their rank alone misses the rate. So the excess of alerts is fed back, within one window.
        """
        rate, scores = self.rule.alert_rate or 0.0, self.recent_scores
        tie_fraction = self.row_count * GOLDEN_RATIO_CONJUGATE % 1
        rank = np.count_nonzero(scores > score) + tie_fraction * (np.count_nonzero(scores == score) + 1)
        is_alert = bool(rank / (min(self.row_count, len(scores)) + 1) < rate - self.excess_alerts / len(scores))
        if is_new_row:
            scores[self.row_count % len(scores)] = score
            self.row_count += 1
            max_excess = rate * len(scores)
            self.excess_alerts = min(max(self.excess_alerts + is_alert - rate, -max_excess), max_excess)
        return is_alert
