"""The choice of `y_pred` for a rare class: by a probability threshold or by an alert rate, instead of the argmax."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocl_recur.concepts.budget import find_buffers
from ocl_recur.core.validation import check_fraction, check_positive
from ocl_recur.reporting.trace_columns import format_class_label


@dataclass(frozen=True)
class DecisionRule:
    """The options `--threshold`, `--alert-rate` and `--positive`. An alert is a prediction of the positive class."""

    threshold: float | None = None
    alert_rate: float | None = None
    positive_name: str | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None and self.alert_rate is not None:
            raise ValueError("--threshold and --alert-rate are mutually exclusive")
        if self.threshold is not None:
            check_fraction("--threshold", self.threshold)
        if self.alert_rate is not None:
            check_positive("--alert-rate", self.alert_rate, exclusive_max=1)

    @property
    def overrides_argmax(self) -> bool:
        return self.threshold is not None or self.alert_rate is not None

    def check_classifier(self, model: Any) -> None:
        if self != DecisionRule() and not hasattr(model, "classes"):
            raise ValueError("--threshold, --alert-rate and --positive need a classifier; the model is a regressor")

    def find_named_class(self, classes: Sequence[Hashable]) -> Hashable:
        """Return the class that `positive_name` spells, exactly or else in another case, or None."""
        name = self.positive_name or ""
        matches = [label for label in classes if format_class_label(label).casefold() == name.casefold()]
        return max(matches, key=lambda label: format_class_label(label) == name, default=None)


def count_stored_labels(model: Any) -> dict[Hashable, int]:
    """Return the number of rows of each class that the classifier's replay buffers sample or have counted."""
    counts = dict.fromkeys(model.classes, 0)
    for buffer in filter(None, find_buffers(model._method)):
        labels = buffer.get_encoded_rows().y
        seen_counts = getattr(buffer, "class_seen_counts", ())  # a class-balanced sample hides which class is rare
        for class_index, count in enumerate(seen_counts if len(seen_counts) else np.bincount(labels[labels >= 0])):
            if count:
                counts[model._label_encoder.labels[class_index]] += int(count)
    return counts


def apply_alerts(probabilities: np.ndarray, positive_index: int, is_alert: np.ndarray) -> np.ndarray:
    """Return each row's predicted class index: `positive_index` for an alert, or else the most probable other class.

    >>> apply_alerts(np.array([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3]]), 1, np.array([True, False]))
    array([1, 2])
    """
    scores = probabilities.copy()
    scores[:, positive_index] = np.where(is_alert, np.inf, -np.inf)
    return scores.argmax(axis=1)
