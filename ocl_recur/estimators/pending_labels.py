"""The queue of rows whose labels are delayed."""

import heapq
import math
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ocl_recur.estimators.pending_row import PendingRow, from_arrays, to_arrays
from ocl_recur.estimators.validation import MAX_DELAY_ROWS
from ocl_recur.preprocessing.input_batch import iter_bounded_slices
from ocl_recur.rows import Rows, joined
from ocl_recur.state import Stateful

DEFAULT_MAX_PENDING = 100_000  # bounds the rows pending under an id, whose labels may never arrive
# Ids retained to detect duplicate labels, which a retry or a replayed log sends within minutes.
MAX_LABELLED_IDS = 100_000
FULL_SLICE = slice(None)


class EntryBatch(NamedTuple):
    """A batch of entries in delivery order. An entry is a new row, or an earlier row with its delayed label."""

    rows: Rows
    """`rows.y` is a placeholder, because a class gets its index only when its label is delivered."""
    labels: list[Any]
    new_row_mask: np.ndarray | slice = FULL_SLICE
    """Selects the entries that are new rows."""


class PendingLabelQueue(Stateful, tag="waiting"):
    """Assigns stream indices to rows, and stores each row until its label is delivered."""

    def __init__(self, max_pending: int = DEFAULT_MAX_PENDING) -> None:
        self.next_row_index, self.max_pending = 0, max_pending
        self.expired_count = 0
        """The number of rows that were evicted from `rows_by_id` because it exceeded `max_pending`."""
        self.next_warning_count = 1
        self.delayed_labels: list[tuple[int, PendingRow, Any]] = []
        """A heap of (stream index after which the label is due, row, label)."""
        self.rows_by_id: OrderedDict[Hashable, PendingRow] = OrderedDict()
        """The rows whose labels will be supplied by id, oldest first."""
        self.labelled_ids: OrderedDict[Hashable, int] = OrderedDict()
        """The most recent ids of labelled rows, mapped to their stream indices."""

    def __len__(self) -> int:
        return len(self.delayed_labels) + len(self.rows_by_id)

    def has_id(self, id: Hashable) -> bool:
        return id in self.rows_by_id or id in self.labelled_ids

    def enqueue_rows(
        self,
        X: np.ndarray,
        sparse: np.ndarray | None,
        labels: list[Any],
        weight: np.ndarray | None = None,
        ids: list[Hashable] | None = None,
        delay: np.ndarray | None = None,
        entities: np.ndarray | None = None,
    ) -> Iterable[EntryBatch]:
        """Append rows to the stream, and return their entries, each followed by the labels due after it, oldest first.

        A row with an id and no label becomes pending. A row of weight 0 is treated as unlabelled.
        """
        start_row, self.next_row_index = self.next_row_index, self.next_row_index + len(X)
        row_indices = np.arange(start_row, self.next_row_index)
        new_rows = Rows(X, row_indices, row_indices, None, weight, sparse, entities)
        for index, id in enumerate(ids) if ids else ():
            if id is not None and labels[index] is None:
                self.labelled_ids.pop(id, None)
                pending_row = _create_pending_row(new_rows, index)
                self.expired_count += _insert_bounded(self.rows_by_id, id, pending_row, self.max_pending)
            elif id is not None:
                _insert_bounded(self.labelled_ids, id, start_row + index, MAX_LABELLED_IDS)
        if weight is not None and not weight.all():
            labels = [label if row_weight else None for label, row_weight in zip(labels, weight.tolist(), strict=True)]
        delayed_indices = (
            [] if delay is None else [index for index in np.flatnonzero(delay).tolist() if labels[index] is not None]
        )
        if delayed_indices or (self.delayed_labels and self.delayed_labels[0][0] < self.next_row_index):
            return self._merge_due_labels(
                new_rows,
                labels,
                np.array(delayed_indices, np.intp),
                row_indices if delay is None else row_indices + delay,
            )
        return (EntryBatch(new_rows, labels),)

    def resolve_label(self, id: Hashable, label: Any, weight: np.ndarray | None) -> Iterable[EntryBatch]:
        """Remove the row pending under `id`, and return its entry with `label`. `weight` overrides the row's weight.

        Return no entry if there is no such row, or if its weight is 0.
        """
        if (pending_row := self.rows_by_id.pop(id, None)) is None:
            return ()
        _insert_bounded(self.labelled_ids, id, pending_row.row_index, MAX_LABELLED_IDS)
        if weight is not None:
            pending_row = pending_row._replace(weight=float(weight[0]))
        return (EntryBatch(pending_row.to_rows(np.zeros(1)), [label], slice(0)),) if pending_row.weight else ()

    def warn_of_expired_rows(self) -> None:
        """Warn at the first expired row, and then whenever their number has doubled."""
        if self.expired_count >= self.next_warning_count:
            self.next_warning_count = 2 * self.expired_count
            warnings.warn(
                f"more than max_pending={self.max_pending:,} rows are pending, so the oldest have expired"
                f" ({self.expired_count:,} so far), and their labels cannot be learned",
                RuntimeWarning,
                skip_file_prefixes=(str(Path(__file__).parents[1]),),
            )

    def reschedule_labels(self, due_rows: Mapping[int, int]) -> None:
        """Change when delayed labels are due. `due_rows` maps a row's stream index to its new due index."""
        max_due_row = self.next_row_index + MAX_DELAY_ROWS
        if invalid_rows := [due_row for due_row in due_rows.values() if due_row > max_due_row]:
            raise ValueError(f"due must be at most {MAX_DELAY_ROWS:,} rows ahead; got row {invalid_rows[0]}")
        self.delayed_labels = [
            (int(due_rows.get(pending_row.row_index, due_row)), pending_row, label)
            for due_row, pending_row, label in self.delayed_labels
        ]
        heapq.heapify(self.delayed_labels)

    def remove_rows(self, get_delete_mask: Callable[[np.ndarray], np.ndarray]) -> None:
        """Delete the rows whose stream indices `get_delete_mask` selects, with their labels and ids."""

        def filter_retained(items: Iterable[Any], get_row_index: Callable[[Any], int]) -> list[Any]:
            delete_mask = get_delete_mask(np.fromiter(map(get_row_index, items), np.int64)).tolist()
            return [item for item, is_deleted in zip(items, delete_mask, strict=True) if not is_deleted]

        self.delayed_labels = filter_retained(self.delayed_labels, lambda item: item[1].row_index)
        heapq.heapify(self.delayed_labels)
        self.rows_by_id = OrderedDict(filter_retained(self.rows_by_id.items(), lambda item: item[1].row_index))
        self.labelled_ids = OrderedDict(filter_retained(self.labelled_ids.items(), lambda item: item[1]))

    def __getstate__(self) -> dict[str, Any]:
        return {
            "row_count": self.next_row_index,
            "max_pending": self.max_pending,
            "expired_count": self.expired_count,
            "row_arrays": to_arrays([*(row for _, row, _ in self.delayed_labels), *self.rows_by_id.values()]),
            "due_rows": np.array([due_row for due_row, _, _ in self.delayed_labels], np.int64),
            "due_labels": [label for _, _, label in self.delayed_labels],
            "pending_id_list": list(self.rows_by_id),
            "labelled_id_list": list(self.labelled_ids),
            "labelled_rows": np.array(list(self.labelled_ids.values()), np.int64),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        rows, delayed_count = from_arrays(state["row_arrays"]), len(state["due_rows"])
        self.next_row_index, self.max_pending = state["row_count"], state["max_pending"]
        self.expired_count, self.next_warning_count = state["expired_count"], state["expired_count"] + 1
        self.delayed_labels = list(
            zip(state["due_rows"].tolist(), rows[:delayed_count], state["due_labels"], strict=True)
        )
        self.rows_by_id = OrderedDict(zip(state["pending_id_list"], rows[delayed_count:], strict=True))
        self.labelled_ids = OrderedDict(zip(state["labelled_id_list"], state["labelled_rows"].tolist(), strict=True))

    def _merge_due_labels(
        self, new_rows: Rows, labels: list[Any], delayed_indices: np.ndarray, due_rows: np.ndarray
    ) -> Iterator[EntryBatch]:
        """Yield `new_rows` interleaved with the labels that become due among them, and queue the other labels.

        `delayed_indices` selects the new rows whose labels are delayed. `due_rows` holds, for each new row, the stream
        index after which its label is due.
        """
        due = []
        while self.delayed_labels and self.delayed_labels[0][0] < self.next_row_index:
            due.append(heapq.heappop(self.delayed_labels))
        due_indices = delayed_indices[due_rows[delayed_indices] < self.next_row_index]
        for index in delayed_indices[due_rows[delayed_indices] >= self.next_row_index].tolist():
            heapq.heappush(
                self.delayed_labels, (int(due_rows[index]), _create_pending_row(new_rows, index), labels[index])
            )
        labels = [*labels, *(labels[index] for index in due_indices.tolist()), *(label for _, _, label in due)]
        for index in delayed_indices.tolist():
            labels[index] = None
        # Entries are numbered in three groups: the new rows, their labels that are due, and the due queued labels.
        source_indices = np.concatenate([np.arange(len(new_rows)), due_indices])
        delivery_rows = np.concatenate([new_rows.row, due_rows[due_indices], [due_row for due_row, _, _ in due]])
        # At the same delivery row, the new row comes first, followed by the labels from oldest to newest.
        queued_rows = [row for _, row, _ in due]
        tie_breakers = [np.full(len(new_rows), -1), new_rows.row[due_indices], [row.row_index for row in queued_rows]]
        order = np.lexsort((np.concatenate(tie_breakers), delivery_rows))
        new_row_size = new_rows.X[0].size + (0 if new_rows.sparse is None else new_rows.sparse.shape[1])
        queued_sizes = [math.prod(row.input_spec[1]) + len(row.sparse) // 8 for row in queued_rows]
        entry_sizes = np.array([new_row_size] * len(source_indices) + queued_sizes)
        for span in iter_bounded_slices(entry_sizes[order]):
            selected = order[span]
            is_from_batch = selected < len(source_indices)
            rows = new_rows.take(source_indices[selected[is_from_batch]])
            if not is_from_batch.all():
                queued_indices = (selected[~is_from_batch] - len(source_indices)).tolist()
                rows = joined([rows, *(queued_rows[index].to_rows(new_rows.y[:1]) for index in queued_indices)])
                rows = rows.take(np.argsort(np.argsort(~is_from_batch, kind="stable")))  # restore the delivery order
            yield EntryBatch(rows, [labels[index] for index in selected.tolist()], selected < len(new_rows))


def _create_pending_row(rows: Rows, index: int) -> PendingRow:
    weight = 1.0 if rows.weight is None else float(rows.weight[index])
    entity = 0 if rows.entity is None else int(rows.entity[index])
    return PendingRow.from_inputs(
        int(rows.row[index]), weight, entity, rows.X[index], None if rows.sparse is None else rows.sparse[index]
    )


def _insert_bounded(mapping: OrderedDict, id: Hashable, value: Any, max_size: int) -> int:
    """Insert `id` as the newest key of `mapping`, evict the oldest keys beyond `max_size`, and return their number."""
    mapping.pop(id, None)
    mapping[id] = value
    for _ in range(evicted_count := max(len(mapping) - max_size, 0)):
        mapping.popitem(last=False)
    return evicted_count
