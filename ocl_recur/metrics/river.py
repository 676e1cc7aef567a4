"""River wrappers of the metrics. Each stores the rows passed to `update`, and `get` applies the function to them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np
from river.metrics.base import MultiClassMetric

from ocl_recur import metrics
from ocl_recur.metrics.overall import compute_nanmean
from ocl_recur.storage.pickling import Picklable


class TraceMetric(Picklable, MultiClassMetric, tag="trace-metric"):
    """A River metric that wraps any function of labels and predictions.

    Parameters
    ----------
    function
        A function that takes all labels and all predictions, and returns a number.

    Examples
    --------
    >>> metric = TraceMetric(metrics.kappa_m)
    >>> for y, y_pred in zip([0, 0, 1, 1, 1], [0, 1, 1, 1, 1]):
    ...     metric.update(y, y_pred)
    >>> round(metric.get(), 2)
    0.5
    """

    def __init__(self, function: Callable[[Any, Any], float] = metrics.accuracy) -> None:
        self.function = function
        self._rows: list[tuple[Any, ...]] = []

    def update(self, y_true: Hashable, y_pred: Hashable, w: float = 1.0) -> None:
        self._rows.append((y_true, y_pred))

    def revert(self, y_true: Hashable, y_pred: Hashable, w: float = 1.0) -> None:
        """Remove the oldest row. `river.utils.Rolling` calls this."""
        if not self._rows or self._rows[0][:2] != (y_true, y_pred):
            raise ValueError("y_true and y_pred must be those of the oldest row, since the metric depends on row order")
        del self._rows[0]

    def get(self) -> float:
        return self._compute_score(*zip(*self._rows, strict=True)) if self._rows else np.nan

    def _compute_score(self, *columns: Any) -> float:
        return self.function(*columns)

    @property
    def works_with_weights(self) -> bool:
        return False


class ConceptMetric(TraceMetric, tag="concept-metric"):
    """A metric that needs each row's true concept: pass it to `update`, or wrap the stream in `follow`."""

    def __init__(self) -> None:
        super().__init__()
        self._pending_concepts: tuple[Hashable, Hashable] | None = None

    def follow[RowT](self, stream: Iterable[RowT], concepts: Iterable[Hashable], model: Any = None) -> Iterator[RowT]:
        """Yield the rows of `stream`, and record each row's true and predicted concept for the next `update`.

        Use this with `progressive_val_score`, which passes no concepts to `update`.

        Parameters
        ----------
        stream
            An iterable of rows, such as a River data set.
        concepts
            The true concept of each row.
        model
            A model with a `concept` attribute. Only `ContextF1` needs it.
        """
        for row, concept in zip(stream, concepts, strict=True):
            self._pending_concepts = concept, None if model is None else model.concept
            yield row

    def update(
        self, y_true: Hashable, y_pred: Hashable, w: float = 1.0, concept: Hashable = None, believed: Hashable = None
    ) -> None:
        """Add a row.

        Parameters
        ----------
        y_true
            The true label.
        y_pred
            The predicted label.
        w
            Ignored.
        concept
            The true concept. Required unless the stream is wrapped in `follow`.
        believed
            The predicted concept. Only `ContextF1` needs it.
        """
        if concept is None:
            if self._pending_concepts is None:
                raise ValueError("concept is None: pass it to update, or use follow with labels that are not delayed")
            (concept, believed), self._pending_concepts = self._pending_concepts, None
        self._rows.append((y_true, y_pred, concept, believed))


class ContextF1(ConceptMetric, tag="context-f1-metric"):
    """C-F1. Pass `believed` to `update`, or `model` to `follow`."""

    def _compute_score(self, *columns: Any) -> float:
        _, _, concepts, predicted_concepts = columns
        return metrics.context_f1(concepts, predicted_concepts)


class _RecurrenceMetric(ConceptMetric):
    """The mean of one per-visit field of `Recurrences`, which `_get_visit_values` selects."""

    _get_visit_values: "attrgetter[np.ndarray]"

    @property
    def bigger_is_better(self) -> bool:
        return False

    def _compute_score(self, *columns: Any) -> float:
        y, y_pred, concepts, _ = columns
        return compute_nanmean(self._get_visit_values(metrics.recurrences(concepts, metrics.hits(y, y_pred))))


class Forgetting(_RecurrenceMetric, tag="forgetting-metric"):
    """The mean forgetting over all recurrences."""

    _get_visit_values = attrgetter("forgetting.value")


class ReturnDrop(_RecurrenceMetric, tag="return-drop-metric"):
    """The mean return drop over all recurrences.

    Examples
    --------
    >>> metric = ReturnDrop()
    >>> for concept, y_pred in zip("AABBAA", [1, 1, 1, 1, 0, 1]):
    ...     metric.update(1, y_pred, concept=concept)
    >>> metric.get()
    0.5
    """

    _get_visit_values = attrgetter("return_drop.value")


class Recovery(_RecurrenceMetric, tag="recovery-metric"):
    """The mean recovery time in rows. A recurrence that has not recovered counts with its full length."""

    _get_visit_values = attrgetter("least_recovery")

    def __repr__(self) -> str:
        return f"Recovery: {self.get():,.1f} rows"
