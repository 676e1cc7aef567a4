"""Conversion of the arguments of an estimator's training calls into the encoded entries that its method receives."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from ocl_recur.estimators.backbone import BackboneEncoder, EmbeddedBatch
from ocl_recur.estimators.entity_index import EntityIndex
from ocl_recur.estimators.pending_labels import EntryBatch, PendingLabelQueue
from ocl_recur.estimators.row_arguments import RowArguments
from ocl_recur.estimators.validation import validate_delays, validate_id, validate_ids, validate_weights
from ocl_recur.events import Event
from ocl_recur.methods.base import Method
from ocl_recur.preprocessing.feature_encoder import EncodedInputs, FeatureEncoder
from ocl_recur.preprocessing.input_batch import DEFAULT_PARSER, InputBatch, is_torch_dataset
from ocl_recur.preprocessing.label_encoders import to_row_list
from ocl_recur.preprocessing.module_input_encoder import ModuleInputEncoder
from ocl_recur.preprocessing.token_kernels import PREDICTION_ROW_INDEX
from ocl_recur.preprocessing.torch_datasets import iter_chunks
from ocl_recur.preprocessing.value_parser import ValueParser
from ocl_recur.storage.packing import Packer
from ocl_recur.storage.tags import RootPart

# Tolerance for errors in estimated visit boundaries; a new category often occurs in the first row after a change.
VISIT_BOUNDARY_MARGIN_ROWS = 32

PredictionInputs = tuple[np.ndarray, np.ndarray | None, np.ndarray | None]
"""`Rows.X`, `Rows.sparse` and `Rows.entity` of rows that are only predicted."""


class InputPipeline(RootPart):
    """The estimator base class that validates, encodes and queues rows. A rejected call leaves the state unchanged."""

    _input_encoder: FeatureEncoder | ModuleInputEncoder
    _label_encoder: Any
    _entity_index: EntityIndex
    _pending_labels: PendingLabelQueue
    _method: Method
    _events: deque[Event]
    _backbone: BackboneEncoder | None
    backbone: Any
    categorical: Any
    device: str

    @property
    def _parser(self) -> ValueParser:
        return getattr(self._input_encoder, "parser", DEFAULT_PARSER)

    def _apply_backbone(self, batch: InputBatch, is_training: bool = False) -> InputBatch:
        """Return `batch` embedded by the backbone, or unchanged if there is none or it is already embedded."""
        if self._backbone is None or isinstance(batch, EmbeddedBatch):
            return batch
        extractor = self._backbone.load_extractor(self.backbone, self.device)
        categorical = [*(self.categorical or ()), *self._entity_index.group_columns]
        return EmbeddedBatch.from_rows(self._backbone.embed(batch, extractor, categorical, is_training))

    def _apply_backbone_to_row(self, x: Any, is_training: bool = False) -> Any:
        batch = InputBatch.from_row(x)
        return self._apply_backbone(batch, is_training).data[0] if batch.width else x

    def _precompute_embeddings(self, X: Any) -> Any:
        """Return a substitute for `X` that can be passed repeatedly without running the backbone again."""
        return X if self._backbone is None else self._apply_backbone(InputBatch.from_rows(X), is_training=True)

    def _prepare_row(self, x: Any, y: Any, id: Hashable, w: float | None) -> Iterable[EntryBatch]:
        """Validate and encode the arguments of `learn_one`, and return the entries to train on."""
        weight, id = None if w is None else validate_weights(w, 1), None if id is None else validate_id(id)
        if self._backbone is not None:
            x = self._apply_backbone_to_row(x, is_training=True)
        if id is not None and self._label_encoder.is_label(y):
            if self._pending_labels.has_id(id):
                return self._prepare_delayed_label(id, y, weight)
            if not InputBatch.from_row(x).width:
                _raise_unknown_id(id)
        entity_index, entities = self._entity_index, None
        features = entity_index.drop_group_values(x) if entity_index.group_columns else x
        if (X := self._input_encoder.try_encode_one(features)) is not None:
            labels, sparse = self._label_encoder.register_labels([y], self._input_encoder.output_count), None
        else:
            encoder = self._input_encoder.validate_batch(batch := InputBatch.from_row(features))
            labels, self._input_encoder = self._label_encoder.register_labels([y], encoder.output_count), encoder
        if entity_index.is_active:
            entities = entity_index.add_rows(InputBatch.from_row(x), self._parser, self._pending_labels.next_row_index)
        if X is None:
            X, sparse = next(self._encode_inputs(batch, self._pending_labels.next_row_index))
        return self._pending_labels.enqueue_rows(
            X, sparse, labels, weight, None if id is None else [id], None, entities
        )

    def _prepare_batches(
        self, X: Any, y: Any, delay: Any, w: Any, ids: Any, require_new_ids: bool
    ) -> tuple[list[Any], Iterator[EntryBatch]]:
        """Validate the arguments of a batch call. Return each row's label, and a lazy iterator over the entries.

        A labelled row with a known id only supplies the label of the earlier row, or raises `ValueError` if
        `require_new_ids`. All validation precedes the first change of state, except for a torch data set, whose chunks
        are read and validated as the iterator advances. Its labels are listed only if `require_new_ids`.
        """
        if is_torch_dataset(X):
            dataset_labels: list[Any] = []

            def iter_dataset_entries() -> Iterator[EntryBatch]:
                for arguments in RowArguments(X, y, delay, w, ids).iter_chunks():
                    chunk_labels, entries = self._prepare_batches(*arguments, require_new_ids)
                    dataset_labels.extend(chunk_labels if require_new_ids else ())
                    yield from entries

            return dataset_labels, iter_dataset_entries()
        batch = self._apply_backbone(InputBatch.from_rows(X), is_training=True)
        raw_labels, row_count = to_row_list(y, len(batch)), len(batch)
        weight = validate_weights(w, row_count)
        ids = validate_ids(ids, row_count)
        delays = validate_delays(delay, row_count)
        repeated_indices = self._find_repeated_ids(batch, raw_labels, ids) if ids else []
        if repeated_indices and require_new_ids:
            raise ValueError(
                f"the id {ids[repeated_indices[0]]!r} belongs to an earlier row: pass its label to label()"
            )
        bounds = zip([-1, *repeated_indices], [*repeated_indices, row_count], strict=True)
        new_row_spans = [slice(previous + 1, stop) for previous, stop in bounds]
        encoder, full_batch, batch = self._input_encoder, batch, self._entity_index.drop_group_columns(batch)
        for span in new_row_spans:
            for part in batch[span].iter_slices(encoder.width) if span.start < span.stop else ():
                encoder = encoder.validate_batch(part)
        labels = self._label_encoder.register_labels(raw_labels, encoder.output_count, getattr(y, "name", None))
        entities = self._add_entity_rows(full_batch, repeated_indices) if self._entity_index.is_active else None
        self._input_encoder = encoder

        def slice_row_arguments(row_slice: slice) -> Iterator[Any]:
            return (None if column is None else column[row_slice] for column in (labels, weight, ids, delays, entities))

        def iter_entries() -> Iterator[EntryBatch]:
            for span in new_row_spans:
                start = span.start
                for part in batch[span].iter_slices(encoder.width) if start < span.stop else ():
                    for X, sparse in self._encode_inputs(part, self._pending_labels.next_row_index):
                        yield from self._pending_labels.enqueue_rows(
                            X, sparse, *slice_row_arguments(slice(start, start := start + len(X)))
                        )
                if (repeated_index := span.stop) < row_count:
                    _, label_weight, (id,), *_ = slice_row_arguments(slice(repeated_index, repeated_index + 1))
                    yield from self._pending_labels.resolve_label(id, labels[repeated_index], label_weight)

        return labels, iter_entries()

    def _add_entity_rows(self, batch: InputBatch, repeated_indices: list[int]) -> np.ndarray | None:
        """Record the entities of the rows, except those at `repeated_indices`. Return an id for each row of `batch`."""
        new_indices = np.delete(np.arange(len(batch)), repeated_indices)
        new_rows = batch.take(new_indices) if repeated_indices else batch
        if (
            new_ids := self._entity_index.add_rows(new_rows, self._parser, self._pending_labels.next_row_index)
        ) is None:
            return None
        entities = np.zeros(len(batch), np.int64)
        entities[new_indices] = new_ids
        return entities

    def _arrange_rows(self, *arguments: Any) -> tuple[RowArguments, np.ndarray | slice]:
        """Shuffle the `RowArguments` if the method requires it. Also return the index that restores their order."""
        if not self._method.shuffles_rows:
            return RowArguments(*arguments), slice(None)
        rng = np.random.default_rng([self._method.setup.seed or 0, self._pending_labels.next_row_index])
        shuffled_arguments, order = RowArguments(*arguments).shuffle(rng)
        return shuffled_arguments, np.argsort(order)

    def _iter_prediction_inputs(self, batch: InputBatch) -> Iterator[PredictionInputs]:
        """Yield the inputs of consecutive slices of `batch`, which may be a torch data set."""
        is_lazy = is_torch_dataset(batch.data)
        for chunk in (InputBatch.from_rows(X) for X, _ in iter_chunks(batch.data)) if is_lazy else [batch]:
            for part in self._apply_backbone(chunk).iter_slices(self._input_encoder.width):
                features, start = self._entity_index.drop_group_columns(part), 0
                entities = self._entity_index.find_entities(part, self._parser)
                for X, sparse in self._encode_inputs(features):
                    yield X, sparse, None if entities is None else entities[start : (start := start + len(X))]

    def _encode_prediction_row(self, x: Any) -> PredictionInputs:
        if self._backbone is not None:
            x = self._apply_backbone_to_row(x)
        entity_index, entities = self._entity_index, None
        features = entity_index.drop_group_values(x) if entity_index.group_columns else x
        if entity_index.has_groups:
            entities = entity_index.find_entities(InputBatch.from_row(x), self._parser)
        if (X := self._input_encoder.try_encode_one(features)) is not None:
            return X, None, entities
        return *next(self._encode_inputs(InputBatch.from_row(features))), entities

    def _find_repeated_ids(self, batch: InputBatch, labels: list[Any], ids: list[Hashable]) -> list[int]:
        """Return the indices of the labelled rows whose id belongs to an earlier row."""
        is_empty = ((batch.count_row_values() == 0) & (not batch.is_sparse)).tolist()
        repeated_indices, seen_ids = [], set()
        for index, (id, label) in enumerate(zip(ids, labels, strict=True)):
            if id is not None and self._label_encoder.is_label(label):
                if id in seen_ids or self._pending_labels.has_id(id):
                    repeated_indices.append(index)
                elif is_empty[index]:
                    _raise_unknown_id(id)
            seen_ids.add(id)
        return repeated_indices

    def _prepare_delayed_label(self, id: Hashable, y: Any, weight: np.ndarray | None) -> Iterable[EntryBatch]:
        """Return the entry that labels the row pending under `id` with `y`, or no entry if there is no such row."""
        if id not in self._pending_labels.rows_by_id:
            return ()
        return self._pending_labels.resolve_label(
            id, self._label_encoder.register_labels([y], self._input_encoder.output_count)[0], weight
        )

    def _encode_inputs(self, batch: InputBatch, start_row: int = PREDICTION_ROW_INDEX) -> Iterator[EncodedInputs]:
        """Yield `(X, sparse)` for consecutive slices of `batch`. For training, pass its stream index as `start_row`."""
        encoder = self._input_encoder
        if start_row != PREDICTION_ROW_INDEX:
            self._prune_raw_rows()
        for encoded in (
            encoder.encode(batch, start_row) if isinstance(encoder, FeatureEncoder) else [(encoder.encode(batch), None)]
        ):
            if start_row != PREDICTION_ROW_INDEX:
                self._sync_column_metadata()
            yield encoded

    def _sync_column_metadata(self) -> None:
        """Copy the class labels, column names and column groups from the encoders to the method's `Setup`."""
        setup = self._method.setup
        setup.class_labels = getattr(self._label_encoder, "labels", ())
        if self._backbone is not None:
            setup.has_only_backbone_features = not self._backbone.is_text_model
            setup.embedded_features = tuple(self._backbone.embedding_widths)
        if isinstance(self._input_encoder, FeatureEncoder):
            vocabulary = self._input_encoder.vocabulary
            setup.column_names = vocabulary.names
            setup.date_columns = vocabulary.date_columns
            setup.timestamp_column = vocabulary.timestamp_column
            setup.indicator_columns = vocabulary.indicator_columns
            setup.drift_excluded_columns = vocabulary.drift_excluded_columns
            setup.word_columns = vocabulary.word_columns
        elif not setup.column_names:
            setup.column_names = [(name, None) for name in self._input_encoder.names]

    def _prune_raw_rows(self, force: bool = False) -> None:
        """Delete the unreferenced rows from a River learner's `RawRowCache`, if it needs pruning or `force` is set."""
        cache = getattr(self._input_encoder, "raw_row_cache", None)
        if cache is not None and (force or cache.needs_pruning):
            cache.prune_unreferenced(
                Packer(is_pickling=True).pack_record((self._method, self._pending_labels)).arrays.values()
            )

    def _delete_concept_data(self, dropped_concept: int | str) -> None:
        """Delete the data received during the visits of a concept that the method has just dropped."""
        drop_event = next((event for event in reversed(self._method.events) if event.kind == "drop"), None)
        if isinstance(dropped_concept, str):
            if drop_event is None:  # only a name was deleted
                return
            dropped_concept = drop_event.source
        pending_count = len(self._pending_labels)
        dropped_ids = _find_merged_ids(dropped_concept, [*self._events, *self._method.events])
        self._pending_labels.remove_rows(lambda rows: np.isin(self._method.get_concept_ids(rows), dropped_ids))
        if drop_event is not None and (deleted_count := pending_count - len(self._pending_labels)):
            drop_event.evidence["pending_rows"] = deleted_count
        # The names that evicted concepts brought are erased too: a later row restores a name, so nothing is lost.
        remaining_ids = [info.id for info in self._method.describe_concepts() if info.id != dropped_concept]

        def get_delete_mask(row_indices: np.ndarray) -> np.ndarray:
            return ~np.isin(self._method.get_concept_ids(row_indices), remaining_ids)

        def get_dilated_delete_mask(row_indices: np.ndarray) -> np.ndarray:
            return (
                get_delete_mask(row_indices)
                | get_delete_mask(row_indices + VISIT_BOUNDARY_MARGIN_ROWS)
                | get_delete_mask(np.maximum(row_indices - VISIT_BOUNDARY_MARGIN_ROWS, 0))
            )

        if self._backbone is not None and self._backbone.extractor is not None:
            self._backbone.extractor.clear_cache()
        self._label_encoder.prune_labels(label for _, _, label in self._pending_labels.delayed_labels)
        self._entity_index.erase_keys(get_delete_mask)
        if isinstance(self._input_encoder, FeatureEncoder):
            self._input_encoder.erase_names(get_dilated_delete_mask)
            self._prune_raw_rows(force=True)
        self._redact_event_reasons(remaining_ids)

    def _redact_event_reasons(self, remaining_ids: list[int]) -> None:
        """Remove the reason from each event that involves a concept outside `remaining_ids` or an erased name."""
        known_names = {part for name in self._method.setup.column_names if name for part in name}.union(
            self._method.setup.embedded_features
        )
        for events in (self._events, self._method.events):
            for index, event in enumerate(list(events)):
                has_only_known_names = known_names.issuperset([*event.features, *event.categories])
                if event.reason and not (
                    has_only_known_names and event.source in remaining_ids and event.target in remaining_ids
                ):
                    events[index] = event.without_reason()


def _find_merged_ids(concept_id: int, events: list[Event]) -> list[int]:
    """Return `concept_id` and the ids of the concepts that `events` merged into it, directly or not."""
    concept_ids = [concept_id]
    for event in reversed(events):
        if event.kind == "merge" and event.target in concept_ids:
            concept_ids.append(event.source)
    return concept_ids


def _raise_unknown_id(id: Hashable) -> None:
    raise ValueError(f"no row is pending under the id {id!r}, and a label without features cannot be a new row")
