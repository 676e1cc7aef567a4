"""The base class of `PoolClassifier` and `PoolRegressor`."""

import copy
import inspect
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import wraps
from types import SimpleNamespace
from typing import Any

import numpy as np
from river.base import Base

from ocl_recur import methods
from ocl_recur.concepts.budget import find_buffers
from ocl_recur.core.tasks import Classification, Regression
from ocl_recur.core.validation import check_integer
from ocl_recur.estimators import checkpoint
from ocl_recur.estimators.backbone import BackboneEncoder
from ocl_recur.estimators.entity_index import EntityIndex
from ocl_recur.estimators.factory import adapt_method_to_images, create_feature_encoder, create_method
from ocl_recur.estimators.input_pipeline import InputPipeline
from ocl_recur.estimators.pending_labels import DEFAULT_MAX_PENDING, EntryBatch, PendingLabelQueue
from ocl_recur.estimators.trace import Trace
from ocl_recur.estimators.validation import validate_id, validate_weights
from ocl_recur.events import ConceptInfo, Event, Forecast
from ocl_recur.methods.base import Method
from ocl_recur.pool.grouped.method import GroupedPool, check_grouped_arguments
from ocl_recur.preprocessing.feature_encoder import FeatureEncoder
from ocl_recur.preprocessing.input_batch import InputBatch
from ocl_recur.preprocessing.label_encoders import LabelDistance, LabelEncoder, RegressionTargetEncoder
from ocl_recur.preprocessing.module_input_encoder import ModuleInputEncoder
from ocl_recur.rows import Rows, concatenate_padded, pad_columns
from ocl_recur.state import Stateful
from ocl_recur.storage.file import write_checkpoint
from ocl_recur.storage.packing import Packer
from ocl_recur.storage.pickling import restore_pickle_state

MAX_EVENT_HISTORY = 1_000  # weeks of events at a human-readable rate; `on_event` receives all events
ANY_CONCEPT = "any"


def synchronized[F: Callable[..., Any]](method: F) -> F:
    """Decorate `method` to hold the estimator's lock. The lock is reentrant, so `on_event` may call the estimator."""

    @wraps(method)
    def wrapper(self: "BaseEstimator", *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return method(self, *args, **kwargs)

    return wrapper  # type: ignore[return-value]


class BaseEstimator(InputPipeline, tag="estimator-base"):
    """Combines encoders with a `Method`. Subclasses specify the label encoder and the task, and decode predictions."""

    caches = ("_lock",)
    _label_encoder_class: type[LabelEncoder | RegressionTargetEncoder]
    _task_class: type[Classification | Regression]

    def __init__(
        self,
        seed: int | None = 0,
        *,
        method: str | type[Method] = "pool",
        categorical: Iterable[Hashable] | None = None,
        group_by: Hashable | list[Hashable] | None = None,
        module: Callable[[], Any] | None = None,
        backbone: str | Callable[[], Any] | None = None,
        optimizer: Callable[..., Any] | None = None,
        device: Any = "cpu",
        scale: bool = False,
        learner: Any = "er",
        buffer: str = "auto",
        memory: int = 2000,
        budget: int | None = None,
        max_concepts: int = 32,
        max_pending: int = DEFAULT_MAX_PENDING,
        forgetting: str = "restore",
        batch_size: int | None = None,
        replay_batch_size: int | None = None,
        augmentation: str | Callable[[Any], Any] | None = "auto",
        detector: Any = None,
        distance: Callable[[Any, Any], float] | None = None,
        options: dict[str, Any] | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        self.seed = seed
        self.method = method
        self.categorical = categorical if categorical is None or isinstance(categorical, str | list) else [*categorical]
        self.group_by = group_by
        self.module = module
        self.backbone = backbone
        self.optimizer = optimizer
        self.device = device if isinstance(device, str) else str(device)
        self.scale = scale
        self.learner = learner
        self.buffer = buffer
        self.memory = memory
        self.budget = budget
        self.max_concepts = max_concepts
        self._pending_labels = PendingLabelQueue()
        self.max_pending = max_pending
        self.forgetting = forgetting
        self.batch_size = batch_size
        self.replay_batch_size = replay_batch_size
        self.augmentation = augmentation
        self.detector = detector
        self.distance = distance
        self.options = options
        self.on_event = on_event
        self._label_encoder = self._label_encoder_class()
        task = self._task_class(None if distance is None else LabelDistance(distance, self._label_encoder))
        self._method = create_method(self._get_arguments(), task)
        self._input_encoder = create_feature_encoder(self._method, self.categorical) or ModuleInputEncoder(
            self._network
        )
        self._backbone = None if backbone is None else BackboneEncoder()
        self._attach_backbone(backbone)
        self._entity_index = EntityIndex(group_by, uses_time=not task.is_classification and module is None)
        if self._needs_grouped_pool:
            check_grouped_arguments(self._get_arguments())
        self._events: deque[Event] = deque(maxlen=MAX_EVENT_HISTORY)
        self._lock = threading.RLock()

    @synchronized
    def prequential(self, X: Any, y: Any = None, delay: Any = None, *, w: Any = None, ids: Any = None) -> Trace:
        """Predict each row and then train on it, continuing the stream from the previous call.

        Parameters
        ----------
        X
            The rows: a data frame, an array, a tensor, a sparse matrix, a list of dicts, or a torch `Dataset` or
            `DataLoader`, which is read lazily.
        y
            One label per row, with None or NaN for an unlabelled row. By default, the labels of a data set's items.
        delay
            The label delay in rows: an integer, or one per row. The label of row t is used for training immediately
            after row t + delay is predicted.
        w
            A sample weight for all rows, or one per row.
        ids
            One id per row, or None. A row with an id and no label is pending until `label` is called.
        """
        start_row, results, entities = self._pending_labels.next_row_index, [], [np.empty(0, np.int64)]
        arguments, original_order = self._arrange_rows(X, y, delay, w, ids)
        labels, batches = self._prepare_batches(*arguments, require_new_ids=True)
        for entries in batches:
            batch_labels = [labels[row - start_row] for row in entries.rows.row[entries.new_row_mask].tolist()]
            results.append(self._evaluate_batch(entries, batch_labels))
            entity_ids = entries.rows.entity
            entities.append(
                np.zeros(len(batch_labels), np.int64) if entity_ids is None else entity_ids[entries.new_row_mask]
            )
        self._pending_labels.warn_of_expired_rows()
        results = results or [(*self._decode_and_score(np.empty((0, 0)), []), np.empty(0, np.int64), np.empty((0, 0)))]
        y_pred, error, concept, probabilities = (
            concatenate_padded(column)[original_order] for column in zip(*results, strict=True)
        )
        trace = Trace(y_pred, concept, error, self._dispatch_events(), *self._get_trace_probabilities(probabilities))
        if (table := self._entity_index.table).columns:
            trace.entity = table.get_names(np.concatenate(entities))[original_order]
        return trace

    @synchronized
    def learn_many(self, X: Any, y: Any = None, w: Any = None, *, ids: Any = None) -> None:
        """Train on a batch of rows. Equivalent to calling `learn_one` on each row.

        Parameters
        ----------
        X
            The rows: a data frame, an array, a tensor, a sparse matrix, a list of dicts, or a torch `Dataset` or
            `DataLoader`, which is read lazily.
        y
            One label per row, with None or NaN for an unlabelled row. By default, the labels of a data set's items.
        w
            A sample weight for all rows, or one per row.
        ids
            One id per row, or None.
        """
        self._learn_batches(self._prepare_batches(*self._arrange_rows(X, y, None, w, ids)[0], require_new_ids=False)[1])

    def learn_one(self, x: Any, y: Any, id: Hashable = None, *, w: float | None = None) -> None:
        """Train on one row.

        Parameters
        ----------
        x
            A dict of features, a series or an array.
        y
            The label, or None or NaN for an unlabelled row.
        id
            An identifier for the row. An unlabelled row is pending under this id. If the id is already known, `y` is
            assigned to that row as in `label`, and `x` is not added as a new row.
        w
            The sample weight, 1 by default. A row of weight 0 is treated as unlabelled.
        """
        with self._lock:
            self._learn_batches(self._prepare_row(x, y, id, w))

    @synchronized
    def label(self, id: Hashable, y: Any, w: float | None = None) -> bool:
        """Train on the label of a pending row. Return False, and change nothing, if no row is pending under `id`.

        Parameters
        ----------
        id
            The id that was passed with the row.
        y
            The label. If it is None or NaN the row remains pending, and False is returned.
        w
            A sample weight that overrides the one passed with the row.
        """
        id, weight = validate_id(id), validate_weights(w, 1)
        if not self._label_encoder.is_label(y) or id not in self._pending_labels.rows_by_id:
            return False
        self._learn_batches(self._prepare_delayed_label(id, y, weight))
        return True

    @property
    @synchronized
    def pending(self) -> int:
        """The number of rows whose label is pending, either by id or because of `delay`."""
        return len(self._pending_labels)

    @property
    def max_pending(self) -> int:
        """The maximum number of rows that are pending by id. It can be changed at any time."""
        return self._pending_labels.max_pending

    @max_pending.setter
    def max_pending(self, row_count: int) -> None:
        self._pending_labels.max_pending = check_integer("max_pending", row_count, max_value=None)

    @property
    def expired(self) -> int:
        """The number of pending rows that were discarded because of `max_pending`."""
        return self._pending_labels.expired_count

    @property
    @synchronized
    def concept(self) -> int:
        """The id of the currently predicted concept. With `group_by`, it is that of the latest row's entity."""
        return int(self._method.concept)

    @property
    @synchronized
    def entity_concepts(self) -> dict[str, int]:
        """The id of the currently predicted concept of each entity, by name. It is empty if there are no groups."""
        table = self._entity_index.table
        entities = table.list_entities()
        return dict(zip(table.get_names(entities), self._predict_entity_concepts(entities).tolist(), strict=True))

    @property
    @synchronized
    def concepts(self) -> list[ConceptInfo]:
        """The row count, last visit and accuracy of each stored concept."""
        return self._method.describe_concepts()

    @property
    def has_concepts(self) -> bool:
        """Whether the method tracks an active concept. If False, `concept` is meaningless."""
        return self._method.has_concepts

    @property
    @synchronized
    def events(self) -> list[Event]:
        """The most recent events, oldest first."""
        return list(self._events)

    @property
    @synchronized
    def rows_seen(self) -> int:
        """The number of rows received, labelled or not."""
        return self._pending_labels.next_row_index

    @property
    @synchronized
    def feature_names(self) -> list[Hashable]:
        """The feature names, in the column order of array inputs. Only the first few sparse keys are included."""
        names = list(self._input_encoder.names)
        return self._entity_index.add_group_columns(
            names if self._backbone is None else self._backbone.get_input_names(names)
        )

    @property
    @synchronized
    def steps(self) -> int | None:
        """The total number of gradient steps over all model states. None for a River learner."""
        return getattr(getattr(self._method.learner, "network", None), "step_count", None)

    @property
    @synchronized
    def stored_rows(self) -> int:
        """The total number of rows in all replay buffers."""
        return sum(map(len, find_buffers(self._method)))

    @property
    @synchronized
    def text_features(self) -> list[Hashable]:
        """The features that have had categorical values."""
        return list(self._input_encoder.text_features) if isinstance(self._input_encoder, FeatureEncoder) else []

    @synchronized
    def reschedule(self, due: Mapping[int, int]) -> None:
        """Change the delivery time of labels that are pending because of `delay`.

        Parameters
        ----------
        due
            Maps the stream index of a row to the stream index after which its label is delivered.
        """
        self._pending_labels.reschedule_labels(due)

    @synchronized
    def forecast(self) -> Forecast | None:
        """Forecast the next concept and the rows until the change. Return None until enough changes were observed."""
        return self._method.forecast_next_concept()

    @synchronized
    def identify(self, X: Any) -> int | None:
        """Return the id of the concept that best matches the unlabelled rows, or `concept` if they are inconclusive.

        Return None if they match no stored concept.

        Parameters
        ----------
        X
            Rows that all belong to the same concept.
        """
        inputs = [rows for rows, _, _ in self._iter_prediction_inputs(InputBatch.from_rows(X))]
        if not (inputs and self._method.processed_row_count):
            return self.concept
        concept_id = self._method.identify_concept(concatenate_padded(inputs))
        return None if concept_id is None else int(concept_id)

    @synchronized
    def get_module(self, concept: int | None = None) -> Any:
        """Return an independent `torch.nn.Module` in evaluation mode, which predicts as a concept does.

        It takes rows as the user gives them. If the model scales or corrects anything, the result wraps the user's
        module, which is its attribute `module`. A classifier's has `class_labels`, the label of each logit.

        Parameters
        ----------
        concept
            A concept's id. The default is the current concept.
        """
        if not isinstance(self._input_encoder, ModuleInputEncoder):
            raise ValueError("get_module needs a model that was created with module=")
        if not self._method.outputs:
            raise ValueError("get_module needs a model that has learned a labelled row")
        concept_id, labels = self.concept if concept is None else _validate_concept_id(concept), self._output_labels
        is_assigned = None if labels is None else np.array([label is not None for label in labels])
        module = self._method.export_module(concept_id, is_assigned)
        if labels is not None:
            module.class_labels = labels
        return module

    @synchronized
    def remember(self, name: str) -> int:
        """Store the current state under `name`, protected from merging and eviction, and return its concept id.

        Parameters
        ----------
        name
            The name to pass to `recall` and `drop`. An existing name is reassigned to the current state.
        """
        if not isinstance(name, str):
            raise TypeError(f"name must be a string; got {name!r}")
        concept_id = self._apply_manual_action("remember", name)
        self._dispatch_events()
        return concept_id

    @synchronized
    def recall(self, concept: str | int) -> None:
        """Activate a stored concept immediately.

        Parameters
        ----------
        concept
            An id selects the concept's latest state, and a name selects the state stored by `remember`.
        """
        self._apply_manual_action("recall", concept if isinstance(concept, str) else _validate_concept_id(concept))
        self._dispatch_events()

    @synchronized
    def drop(self, concept: str | int) -> None:
        """Delete a stored concept, and the rows, pending rows, ids, categories and words received during its visits.

        docs/python.md lists what cannot be deleted.

        Parameters
        ----------
        concept
            The concept's name or id.
        """
        concept = concept if isinstance(concept, str) else _validate_concept_id(concept)
        self._apply_manual_action("drop", concept)
        self._delete_concept_data(concept)
        self._dispatch_events()

    @synchronized
    def save(self, path: str | os.PathLike[str], extra: Any = None) -> None:
        """Write a checkpoint atomically. Callables such as `module` are not stored, and must be passed to `load`.

        Parameters
        ----------
        path
            The file to write or replace.
        extra
            Additional plain data to store in the same file, which `checkpoint.read` returns.
        """
        excluded_callables = [self.module, self.backbone, self.optimizer, self.on_event]
        if callable(self.augmentation):
            excluded_callables.append(self.augmentation)
        if callable(self.learner) and not isinstance(self.learner, type):
            excluded_callables.append(self.learner)  # a factory; the learner that it created is stored
        write_checkpoint(path, Packer(excluded_callables).pack_record(self, extra))

    @synchronized
    def __getstate__(self) -> Any:
        # Return copies of mutable state, because pickle reads it after the lock is released.
        manifest, arrays, external_objects = Packer(is_pickling=True).pack_record(self)
        argument_ids = set(map(id, vars(self).values()))
        river_models = {
            index: value
            for index, value in enumerate(external_objects)
            if isinstance(value, Base) and id(value) not in argument_ids
        }
        river_models = copy.deepcopy(river_models)
        external_objects = [river_models.get(index, value) for index, value in enumerate(external_objects)]
        return manifest, {name: array.copy() for name, array in arrays.items()}, external_objects

    def __setstate__(self, state: Any) -> None:
        restore_pickle_state(self, state, checkpoint.import_tagged_class)
        self._finish_loading()
        self._attach_module(self.module, self.optimizer, augmentation=self.augmentation)

    @synchronized
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # Copying the components directly is several times as fast as packing and unpacking a record.
        clone = memo[id(self)] = object.__new__(type(self))
        Stateful.__setstate__(clone, copy.deepcopy(Stateful.__getstate__(self), memo))
        clone._finish_loading()
        clone._attach_module(clone.module, clone.optimizer, augmentation=clone.augmentation)
        return clone

    def _finish_loading(self) -> None:
        """Recreate the attributes that a record or a copy does not hold."""
        self._lock = threading.RLock()
        self._sync_column_metadata()

    def _attach_module(self, module: Any, optimizer: Any, device: Any = None, augmentation: Any = None) -> None:
        """Set the user's functions of a loaded model, which a checkpoint does not store."""
        if isinstance(self._input_encoder, ModuleInputEncoder):
            self._network.attach_augmentation(augmentation)
            self.augmentation = augmentation if callable(augmentation) else self.augmentation
            self._network.attach_factories(self._input_encoder.adapt_factory(module), optimizer, device)
            self.module, self.optimizer, self.device = module, optimizer, self._network.device
        elif module is not None or optimizer is not None:
            raise ValueError("module and optimizer must be None because the model was created without a module")

    def _attach_backbone(self, backbone: Any, device: Any = None) -> None:
        """Load the backbone. `backbone=None` uses the stored timm name; a factory function must be passed again."""
        if self._backbone is not None:
            self.backbone = self.backbone if backbone is None else backbone
            self.device = self.device if device is None else str(device)
            self._backbone.load_extractor(self.backbone, self.device)
        elif backbone is not None:
            raise ValueError(
                f"backbone must be None because the model was created without a backbone; got {backbone!r}"
            )

    def _get_arguments(self) -> SimpleNamespace:
        return SimpleNamespace(**{name: getattr(self, name) for name in CONSTRUCTOR_ARGUMENTS})

    def _adapt_to_first_rows(self) -> None:
        """Before the method receives its first rows, select the recipe for images, or else the pool for entities."""
        if (method := self._method).pending_entry_count:
            return
        if method.setup.has_fixed_width and self._network.enable_image_recipe():
            self._method = adapt_method_to_images(self._get_arguments(), method)
        elif self._needs_grouped_pool:
            self._method = GroupedPool(method.setup, method.settings)  # type: ignore[attr-defined]
            self._method.reallocate_budget()

    @property
    def _needs_grouped_pool(self) -> bool:
        return bool(self._entity_index.group_columns) and type(self._method) is methods.find("pool")

    def _predict_entity_concepts(self, entities: np.ndarray) -> np.ndarray:
        if isinstance(self._method, GroupedPool):
            return self._method.predict_entity_concepts(entities)
        return np.full(len(entities), self._method.concept)

    def _predict_row_concept(self, x: Any) -> int:
        """Return the id of the predicted concept of the entity of the row `x`."""
        if not self._entity_index.group_columns:
            return self.concept
        entities: Any = self._entity_index.find_entities(InputBatch.from_row(x), self._parser)
        return int(self._predict_entity_concepts(entities)[0])

    @property
    def _output_labels(self) -> list[Hashable] | None:
        """The label of each output, with None for an unassigned one. None in regression."""
        return None

    @property
    def _distance(self) -> Any:
        return self._method.task.distance

    @property
    def _network(self) -> Any:
        return self._method.learner.network  # type: ignore[attr-defined]

    def _decode_and_score(self, predictions: np.ndarray, labels: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Return `Trace.y_pred` and `Trace.error` for the method's `predictions` and the true `labels`."""
        raise NotImplementedError

    def _learn_batches(self, batches: Iterable[EntryBatch]) -> None:
        for entries in batches:
            if not self._method.processed_row_count:
                self._adapt_to_first_rows()
            self._method.learn(self._encode_labels(entries))
        if self._method.events:
            self._dispatch_events()
        self._pending_labels.warn_of_expired_rows()

    def _encode_labels(self, entries: EntryBatch) -> Rows:
        """Write the encoded labels to `entries.rows.y`, and return `entries.rows`."""
        entries.rows.y = self._label_encoder.encode(entries.labels)
        return entries.rows

    def _predict_and_learn(self, entries: EntryBatch) -> tuple[np.ndarray, np.ndarray]:
        """Predict each entry and then train on it. Return the predictions and the predicted concept ids."""
        return self._method.predict_and_learn(self._encode_labels(entries))

    def _evaluate_batch(self, entries: EntryBatch, labels: list[Any]) -> tuple[np.ndarray, ...]:
        """Run `_predict_and_learn`, and return `y_pred`, the error, the concept and the outputs of the new rows."""
        if not self._method.processed_row_count:
            self._adapt_to_first_rows()
        predictions, concept = (column[entries.new_row_mask] for column in self._predict_and_learn(entries))
        return (
            *self._decode_and_score(predictions, labels),
            concept.astype(np.int64),
            predictions[:, : self._traced_output_count],
        )

    @property
    def _traced_output_count(self) -> int:
        """The number of outputs per row that a trace stores."""
        return 0

    def _get_trace_probabilities(self, probabilities: np.ndarray) -> tuple:
        """Return `(Trace.shares, Trace.classes)`, or an empty tuple if the trace has no probabilities."""
        return ()

    def _predict_row_outputs(self, x: Any) -> np.ndarray:
        """Encode one row and return the method's prediction, of shape (1, outputs)."""
        return self._method.predict_entities(*self._encode_prediction_row(x))

    def _predict_batch_outputs(self, batch: InputBatch, concept: int | str | None) -> np.ndarray:
        """Return the method's predictions, of shape (rows, outputs). `concept` is as in `predict_many`."""
        parts = [np.empty((0, self._method.outputs))]
        for X, sparse, entities in self._iter_prediction_inputs(batch):
            if concept is None:
                parts.append(self._method.predict_entities(X, sparse, entities))
            elif concept == ANY_CONCEPT:
                parts.append(self._method.predict_any_concept(X, sparse))
            else:
                parts.append(self._method.predict_as_concept(X, _validate_concept_id(concept)))
        return np.concatenate([pad_columns(part, self._method.outputs) for part in parts])

    def _apply_manual_action(self, action: str, argument: str | int) -> Any:
        """Call the method's `remember`, `recall` or `drop`, as named by `action`, and reallocate the replay budget."""
        if not hasattr(self._method, action):
            raise ValueError(f"the method {type(self._method).__name__} cannot {action} a concept: use method='pool'")
        result = getattr(self._method, action)(argument)
        self._method.reallocate_budget()
        if action != "remember":
            self._entity_index.clear_times()
        return result

    def _dispatch_events(self) -> list[Event]:
        """Move the method's new events to the history, pass each to `on_event`, and return them.

        This runs at the end of a call, so an exception in `on_event` cannot interrupt training. The first exception is
        re-raised after all events have been dispatched.
        """
        events = list(self._method.events)
        self._method.events.clear()
        for event in events:
            if isinstance(event.entity, int):
                event.entity = self._entity_index.table.get_name(event.entity)
        self._events.extend(events)
        errors = []
        for event in events if self.on_event is not None else ():
            try:
                self.on_event(event)  # type: ignore[misc]
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return events


CONSTRUCTOR_ARGUMENTS = tuple(inspect.signature(BaseEstimator).parameters)


def _validate_concept_id(concept: Any) -> int:
    if isinstance(concept, bool) or not isinstance(concept, (int, np.integer)):
        raise TypeError(f"a concept id must be an integer; got {concept!r}")
    return int(concept)
