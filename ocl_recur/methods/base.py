"""The base class of all methods, which splits the stream into training blocks, and the `Setup` that it receives."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ocl_recur.concepts.budget import allocate_budget
from ocl_recur.concepts.buffers import BUFFER_TYPES, ReplayBuffer
from ocl_recur.core.calibration import ResidualCalibrator
from ocl_recur.core.hashing import DATE_PART_NAMES
from ocl_recur.core.tasks import Task
from ocl_recur.events import ConceptInfo, Event, Forecast
from ocl_recur.learners.base import Learner
from ocl_recur.rows import Rows, concatenate_padded, joined, pad_columns
from ocl_recur.state import Stateful

DEFAULT_BLOCK_SIZE = 16  # labelled rows per training block
MAX_BLOCK_ENTRIES = 64  # labelled or unlabelled rows per block, so that blocks also end when labels are sparse
ENTRIES_PER_LABEL = 4  # raises that limit for a large `batch_size`; a delayed label takes two entries
# Of consecutive rows: a stream's timestamp seldom decreases, whereas a date of birth does half of the time.
MAX_OUT_OF_ORDER_FRACTION = 0.25


@dataclass
class Setup(Stateful, tag="setup"):
    """The learner, task, memory limits and column metadata that the estimator passes to every method."""

    learner: Learner
    task: Task
    seed: int | None = 0
    buffer_type: str = "reservoir"
    buffer_capacity: int = 2000
    """The capacity of one replay buffer, in rows."""
    max_concepts: int = 32
    has_fixed_width: bool = False
    """True for a user's module, whose rows are never padded or truncated."""
    budget: int | None = None
    """The total capacity of all buffers in rows, or None for no limit."""
    created_buffer_count: int = 0
    """The number of budgeted buffers created. A change triggers reallocation of the budget."""
    date_columns: tuple[int, ...] = ()
    """The columns that hold date parts. They are network inputs, but are excluded from drift detection."""
    timestamp_column: int | None = None
    """The column that holds each row's time in seconds, if any."""
    indicator_columns: tuple[int, ...] = ()
    """The columns that encode a category, a word or a sparse key, each of which is also in `Rows.sparse`."""
    drift_excluded_columns: tuple[int, ...] = ()
    """The columns that drift detection ignores: `date_columns`, and those allocated to a value once it became frequent.

    Like `date_columns` and `indicator_columns`, it may include columns that no completed block has had yet.
    """
    column_names: Sequence[tuple[Hashable, str | None] | None] = ()
    """Each column's feature name, with its category, word or date part. None for a name that `drop` has erased."""
    word_columns: tuple[int, ...] = ()
    """The subset of `indicator_columns` that encode a word of a text."""
    embedded_features: tuple[Hashable, ...] = ()
    """The text features that a backbone has embedded, in columns named `feature[0]`, `feature[1]` and so on."""
    has_only_backbone_features: bool = False
    """Whether all columns are outputs of a backbone."""
    class_labels: Sequence[Hashable] = ()
    """The user's label for each class index."""
    batch_size: int | None = None
    """The number of labelled rows in a training block. None leaves it to the method."""
    steps_per_block: int | None = None
    """The number of optimizer steps for each block. None leaves it to the method."""

    def get_feature_name(self, column: int) -> Hashable:
        """Return the user's name for the feature that `column` encodes, or the column index if it has no name."""
        name = self.column_names[column] if column < len(self.column_names) else None
        return column if name is None else name[0]

    def format_column_name(self, column: int) -> str:
        """Return a display name for `column`, such as `pressure`, `town = Oslo`, or `feature 3` for an array."""
        feature, value = (self.column_names[column] if column < len(self.column_names) else None) or (column, None)
        name = f"feature {feature}" if isinstance(feature, int) else str(feature)
        if value is None:
            return name
        return f"{name} {value}" if column in self.date_columns else f"{name} = {value}"

    def get_class_label(self, class_index: int) -> Hashable:
        return self.class_labels[class_index] if class_index < len(self.class_labels) else class_index

    def find_row_date(self, row_index: int, batches: Sequence[Rows]) -> datetime | None:
        """Return the date of the row at stream position `row_index`, or None if `batches` do not provide one.

        The date is read from the first timestamp column whose values are mostly in increasing order.
        """
        timestamp_columns = [
            column for column in self.date_columns if (self.column_names[column] or ())[1:] == DATE_PART_NAMES[:1]
        ]
        for rows in batches if timestamp_columns else ():
            positions, order = np.unique(rows.row, return_index=True)
            for column in timestamp_columns:
                if column >= rows.X.shape[1] or row_index not in positions:
                    continue
                timestamps = rows.X[order, column]
                if np.count_nonzero(np.diff(timestamps) < 0) <= MAX_OUT_OF_ORDER_FRACTION * len(timestamps):
                    with suppress(ValueError, OverflowError):  # NaN, or beyond the year 9999
                        return datetime(1970, 1, 1) + timedelta(seconds=timestamps[positions == row_index][0])
        return None

    def resize_learner(self, feature_count: int, output_count: int) -> None:
        """Resize the learner, and pass `date_columns` to its network."""
        self.learner.resize(feature_count, output_count)
        if self.date_columns and hasattr(self.learner, "network"):
            self.learner.network.date_columns = [column for column in self.date_columns if column < feature_count]

    def create_buffer(self, buffer_count: int = 1) -> ReplayBuffer:
        """Create one of `buffer_count` replay buffers that share one concept's `buffer_capacity`."""
        buffer = BUFFER_TYPES[self.buffer_type](max(self.buffer_capacity // buffer_count, 1))
        if self.budget is not None:
            buffer.is_budgeted, self.created_buffer_count = True, self.created_buffer_count + 1
        return buffer


class BlockPredictions(NamedTuple):
    """A method's prediction and predicted concept for each row, made before it received that row's label."""

    predictions: np.ndarray
    """Rows × outputs. NaN for a class that had not appeared yet, and so for all classes before the first label."""
    concept_ids: np.ndarray


class Method(Stateful, tag="method-base"):
    """Base class of stream learning methods. A subclass implements `predict_known` and `train`.

    Persistent state changes only in `train`, and block boundaries depend only on the stream. So results do not depend
    on how the rows are split into calls.

    Parameters
    ----------
    setup
        The learner, task and memory limits, passed by the estimator. A subclass's other keyword arguments come from
        `options=`.
    """

    has_concepts: ClassVar[bool] = True
    """False for a method that does not identify concepts, and therefore has no C-F1 score."""
    regresses: ClassVar[bool] = False
    """Whether the method supports regression."""
    max_block_entries = MAX_BLOCK_ENTRIES
    """The number of entries, labelled or not, that complete the pending block."""
    is_bound: ClassVar[bool] = False
    """Whether the method gets information that an online learner lacks. Tables label it, and do not rank it."""
    shuffles_rows: ClassVar[bool] = False
    """Whether the method receives the rows of a run, or of one call, in random order."""

    has_steps_option: ClassVar[bool] = False
    """Whether the method follows `Setup.steps_per_block`, which the option `steps` then sets."""
    calibrator: ResidualCalibrator | None = None
    """In regression, from the first block that was predicted."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.learner = setup.learner
        self.task = setup.task
        self.rng = np.random.default_rng(setup.seed)
        self.feature_count = 0
        self.outputs = 0
        """The number of classes or regression targets in the completed blocks."""
        self.processed_row_count = 0
        """The number of rows in completed blocks. An entry whose position has occurred before is a delayed label."""
        self.events: list[Event] = []
        """The events that the estimator has not collected yet."""
        self.pending_block_parts: list[Rows] = []
        self.pending_entry_count = 0
        self.pending_label_count = 0
        self.block_size = DEFAULT_BLOCK_SIZE
        """The number of labelled rows that complete the pending block. A method may change it in `train`."""

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        """Return predictions, rows × outputs, without modifying the method.

        It is called only after training on at least one label, and with the feature count of the training blocks.

        Parameters
        ----------
        X
            Encoded rows, as in `Rows.X`.
        """
        raise NotImplementedError

    def train(self, block: Rows) -> None:
        """Train on a complete block, in which any row may be unlabelled. The learner has been resized to fit it.

        Parameters
        ----------
        block
            The rows since the last call.
        """
        raise NotImplementedError

    @property
    def concept(self) -> int:
        """The id of the predicted current concept."""
        return 0

    def describe_concepts(self) -> list[ConceptInfo]:
        """Return the statistics of each stored concept."""
        return []

    def identify_concept(self, X: np.ndarray) -> int | None:
        """Return the id of the concept that best matches the unlabelled rows `X`, or None if they match none."""
        return self.concept

    def get_concept_ids(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the id of the active concept at each stream position. A method that supports `drop` needs this."""
        store = getattr(self, "store", None)
        return np.full(len(row_indices), self.concept) if store is None else store.get_concept_ids(row_indices)

    def forecast_next_concept(self) -> Forecast | None:
        """Return the forecast of the next concept change, or None if there is none."""
        return None

    def predict_as_concept(self, X: np.ndarray, concept_id: int) -> np.ndarray:
        """Return predictions like `predict`, using only the concept `concept_id`."""
        if concept_id != self.concept:
            raise ValueError(f"concept must be the active concept {self.concept} for this method; got {concept_id}")
        return self.predict(X)

    def get_concept_state(self, concept_id: int) -> Any:
        """Return the learner state with which a concept predicts, or None if there is no single one."""
        if (store := getattr(self, "store", None)) is not None:
            return getattr(store[concept_id].model, "state", None)
        return getattr(self, "state", None) if concept_id == self.concept else None

    def export_module(self, concept_id: int, is_assigned: np.ndarray | None) -> Any:
        """Return a module that predicts as the concept does. `is_assigned` tells the outputs that have a class."""
        state = self.get_concept_state(concept_id)
        if not hasattr(getattr(state, "network_state", state), "averaged_weights"):
            raise ValueError(f"the method {type(self).__name__} has no trained module for the concept {concept_id}")
        return self.learner.export_module(state, is_assigned)  # type: ignore[attr-defined]

    def predict_any_concept(self, X: np.ndarray, sparse: np.ndarray | None = None) -> np.ndarray:
        """Return predictions for rows from any concept. A method without routing returns those of `predict`."""
        return self.predict(X, sparse)

    def predict(self, X: np.ndarray, sparse: np.ndarray | None = None) -> np.ndarray:
        """Return predictions, rows × outputs, treating each row as the stream's next. `sparse` is as in `Rows`.

        Before the first label, the result has no columns.
        """
        if not (self.outputs and len(X)):
            return np.empty((len(X), self.outputs))
        return self.predict_known(self.match_feature_count(X))

    def predict_entities(self, X: np.ndarray, sparse: np.ndarray | None, entities: np.ndarray | None) -> np.ndarray:
        """Like `predict`, treating each row as its entity's next. `entities` is as in `Rows`, with -1 for a new one."""
        return self.predict(X, sparse)

    def predict_quantile_offsets(self, X: np.ndarray, entities: np.ndarray | None, levels: np.ndarray) -> np.ndarray:
        """Return each quantile minus the prediction, as rows × levels × targets. It is NaN before the first error."""
        if self.calibrator is None:
            return np.full((len(X), len(levels), self.outputs), np.nan)
        return self.calibrator.compute_offsets(len(X), entities, levels)

    def predict_pending_rows(self, rows: Rows) -> BlockPredictions:
        """Predict the latest `rows` of the pending block. Calling this does not affect later predictions."""
        return BlockPredictions(self.predict(rows.X, rows.sparse), np.full(len(rows), self.concept))

    def step(self, block: Rows) -> BlockPredictions:
        """Predict a complete block, and then train on it.

        The result must end with the predictions for the rows not yet passed to `predict_pending_rows`.
        """
        predictions = self.predict_pending_rows(block)
        self.train(self.resize_for_block(block))
        return predictions

    def predict_and_learn(self, rows: Rows) -> BlockPredictions:
        """Process `rows` in test-then-train order, and return their predictions. `rows` must not be empty."""
        parts = self._append_rows(rows, return_predictions=True)
        return BlockPredictions(
            concatenate_padded([part.predictions for part in parts]),
            np.concatenate([part.concept_ids for part in parts]),
        )

    def learn(self, rows: Rows) -> None:
        """Train like `predict_and_learn`, but skip the predictions for an incomplete block."""
        self._append_rows(rows, return_predictions=False)

    def flush_block(self) -> BlockPredictions:
        """End the pending block, train on it, and return the result of `step`."""
        block = joined(self.pending_block_parts)
        self.pending_block_parts, self.pending_entry_count, self.pending_label_count = [], 0, 0
        buffer_count, event_count = self.setup.created_buffer_count, len(self.events)
        predictions = self.step(block)
        if not self.task.is_classification and (values := predictions.predictions).size:
            self.calibrator = self.calibrator or ResidualCalibrator(self.outputs)
            self.calibrator.update(block if len(values) == len(block) else block[-len(values) :], values)
        if (buffer_count, event_count) != (self.setup.created_buffer_count, len(self.events)):
            self.reallocate_budget()
            for event in self.events[event_count:]:
                event.date = event.date or self.setup.find_row_date(event.row, [block])
        self.processed_row_count = max(self.processed_row_count, max(block.row.tolist()) + 1)
        return predictions

    def reallocate_budget(self) -> None:
        """Divide the budget among the replay buffers again. Call it after creating or removing one."""
        if self.setup.budget is not None:
            allocate_budget(self, self.setup.budget)

    def resize_for_block(self, block: Rows) -> Rows:
        """Resize the learner for new features and classes in `block`, and return `block` with the resulting width."""
        feature_count = self._infer_feature_count(block.X)
        output_count = max(self.outputs, *self.task.count_required_outputs(block.y))
        if (feature_count, output_count) != (self.feature_count, self.outputs):
            if output_count:
                self.setup.resize_learner(feature_count, output_count)
            self.feature_count, self.outputs = feature_count, output_count
        block.X = self.match_feature_count(block.X)
        return block

    def match_feature_count(self, X: np.ndarray) -> np.ndarray:
        """Return `X` truncated or padded with NaN to the feature count of the completed blocks."""
        return (
            X if self.setup.has_fixed_width or X.shape[1] == self.feature_count else pad_columns(X, self.feature_count)
        )

    def _infer_feature_count(self, X: np.ndarray) -> int:
        """Return the feature count needed for `X`, ignoring new trailing columns that are all NaN."""
        if self.setup.has_fixed_width:
            return X[0].size
        if X.shape[1] <= self.feature_count:
            return self.feature_count
        return max(self.feature_count, int(np.flatnonzero(~np.isnan(X).all(axis=0)).max(initial=-1)) + 1)

    def _has_max_entries(self) -> bool:
        """Return whether a block of at least `max_block_entries` entries must end. A larger block size raises that."""
        batch_size = self.setup.batch_size
        return self.pending_entry_count >= (ENTRIES_PER_LABEL * batch_size if batch_size else self.block_size)

    def _append_rows(self, rows: Rows, return_predictions: bool) -> list[BlockPredictions]:
        """Add `rows` to the pending block, and flush each block that they complete. Return the predictions in parts.

        The rows that remain pending are predicted only if `return_predictions` is true.
        """
        results, start, end, batch_size = [], 0, 0, self.setup.batch_size
        for end, required_output_count in enumerate(self.task.count_required_outputs(rows.y), 1):
            self.pending_entry_count += 1
            self.pending_label_count += required_output_count > 0
            # A new class ends its block, so that it can be predicted from the next row on.
            if (
                self.pending_label_count == (batch_size or self.block_size)
                or (self.pending_entry_count >= self.max_block_entries and self._has_max_entries())
                or required_output_count > self.outputs
            ):
                self.pending_block_parts.append(rows[start:end])
                predictions, concept_ids = self.flush_block()
                results.append(BlockPredictions(predictions[start - end :], concept_ids[start - end :]))
                start = end
        if start < end:
            # Copy the rows, because a view would keep the caller's whole array alive.
            remaining_rows = joined([rows[start:]]) if end > 1 else rows
            self.pending_block_parts.append(remaining_rows)
            if return_predictions:
                results.append(self.predict_pending_rows(remaining_rows))
        return results
