"""Running metrics of the predictions that `live` has served, each scored when its label arrives."""

import math
import time
from array import array
from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from ocl_recur.metrics.probabilities import MIN_PROBABILITY

WINDOW_LABELS = 10_000  # has 100 rows of a class of 1%, and still follows a change
MAX_STORED_PROBABILITIES = 32  # per pending row; with more classes, no log loss is reported
FIRST_REPORT_LABELS = 1_000  # a report follows each doubling of this count
REPORT_INTERVAL_SECONDS = 60


class RunningMetrics:
    """Scores a window of the latest labels.

    A prediction is an array of doubles: the predicted class index and the probabilities, or the regression outputs.
    """

    def __init__(self, is_classification: bool, pending_ids: Collection[Hashable], saved_state: dict[str, Any]) -> None:
        self.is_classification = is_classification
        self.class_indices: dict[Hashable, int] = saved_state.get("class_indices", {})
        self.scored_count: int = saved_state.get("scored_count", 0)
        self.scores = np.zeros((WINDOW_LABELS, 3))
        """A ring buffer of (loss, true class index, predicted class index). In regression, the loss is the error."""
        self.pending_predictions = OrderedDict[Hashable, array]()
        if saved_state:
            self.scores[: self.scored_count] = saved_state["scores"]
            spans = pairwise([0, *saved_state["prediction_lengths"].cumsum().tolist()])
            for id, (start, end) in zip(pending_ids, spans, strict=True):
                self.pending_predictions[id] = array("d", saved_state["predictions"][start:end].tobytes())
        self._reported_count, self._report_time = self.scored_count, time.monotonic()

    def get_state(self, pending_ids: Collection[Hashable]) -> dict[str, Any]:
        """Return the state to save. Predictions are in the order of `pending_ids`, which the model already stores."""
        predictions = [self.pending_predictions.get(id, b"") for id in pending_ids]
        return {
            "class_indices": self.class_indices,
            "scored_count": self.scored_count,
            "scores": self.scores[: self.scored_count],
            "predictions": np.frombuffer(b"".join(predictions)),
            "prediction_lengths": np.fromiter(map(len, predictions), np.int32),
        }

    def encode_prediction(self, y_pred: Any, probabilities: Mapping[Hashable, float]) -> array:
        """Return the compact form of a response, which is empty if it has no prediction."""
        if y_pred is None or not self.is_classification:
            return array("d", () if y_pred is None else _flatten_target(y_pred))
        if not probabilities.keys() <= self.class_indices.keys():
            for label in probabilities:
                self._get_class_index(label)
        classes = self.class_indices if len(self.class_indices) <= MAX_STORED_PROBABILITIES else ()
        return array("d", [self.class_indices[y_pred], *(probabilities.get(label, 0.0) for label in classes)])

    def store_prediction(self, id: Hashable, prediction: array, pending_count: int) -> None:
        """Retain `prediction` until the label of `id` arrives, or until the model evicts that row."""
        self.pending_predictions.pop(id, None)
        self.pending_predictions[id] = prediction
        while len(self.pending_predictions) > pending_count:
            self.pending_predictions.popitem(last=False)

    def score_prediction(self, prediction: array | None, y: Any) -> None:
        if not prediction:
            return
        if self.is_classification:
            class_index, probabilities = self._get_class_index(y), prediction[1:]
            probability = probabilities[class_index] if class_index < len(probabilities) else 0.0
            loss = -math.log(max(probability, MIN_PROBABILITY)) if probabilities else math.nan
            self.scores[self.scored_count % WINDOW_LABELS] = loss, class_index, prediction[0]
        else:
            self.scores[self.scored_count % WINDOW_LABELS, 0] = math.dist(prediction, _flatten_target(y))
        self.scored_count += 1

    @property
    def has_unreported_scores(self) -> bool:
        return self.scored_count > self._reported_count

    @property
    def is_report_due(self) -> bool:
        return self.has_unreported_scores and (
            self.scored_count >= max(2 * self._reported_count, FIRST_REPORT_LABELS)
            or time.monotonic() > self._report_time + REPORT_INTERVAL_SECONDS
        )

    def create_report(self, positive_class: Hashable, is_positive_requested: bool) -> str:
        """Return a status line. With over two classes, precision and recall are macro averages unless requested."""
        self._reported_count, self._report_time = self.scored_count, time.monotonic()
        losses, y, y_pred = self.scores[: self.scored_count].T
        prefix = f"Last {len(losses):,} scored labels:"
        if not self.is_classification:
            return f"{prefix} loss (MAE) {losses.mean():.4g}, RMSE {math.hypot(*losses) / math.sqrt(len(losses)):.4g}."
        class_count = len(self.class_indices)
        label_counts, prediction_counts, correct_counts = (
            np.bincount(column.astype(int), minlength=class_count) for column in (y, y_pred, y[y == y_pred])
        )
        if positive_class in self.class_indices and (class_count <= 2 or is_positive_requested):
            selected = np.arange(class_count) == self.class_indices[positive_class]
            scope = f"class {positive_class!r}, predicted for {prediction_counts[selected][0] / len(y):.1%} of rows,"
        else:
            selected, scope = label_counts + prediction_counts > 0, "the macro average"
        precision, recall = (
            (correct_counts / np.maximum(counts, 1))[selected].mean() for counts in (prediction_counts, label_counts)
        )
        loss_text = "" if np.isnan(losses).any() else f" log loss {losses.mean():.4f},"
        return (
            f"{prefix}{loss_text} accuracy {correct_counts.sum() / len(y):.3f};"
            f" {scope} has precision {precision:.3f} and recall {recall:.3f}."
        )

    def _get_class_index(self, label: Hashable) -> int:
        return self.class_indices.setdefault(label, len(self.class_indices))


def _flatten_target(target: Any) -> list[float]:
    values = [target[key] for key in sorted(target)] if isinstance(target, dict) else target
    return np.asarray(values, float).ravel().tolist()
