"""The classifier."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from river import base

from ocl_recur import measure
from ocl_recur.core.tasks import Classification
from ocl_recur.estimators.base import BaseEstimator, synchronized
from ocl_recur.estimators.pending_labels import EntryBatch
from ocl_recur.preprocessing.input_batch import InputBatch
from ocl_recur.preprocessing.label_encoders import LabelEncoder
from ocl_recur.rows import UNLABELLED, pad_columns

MAX_TRACED_CLASSES = 100  # with more classes, probabilities would dominate the size of a trace
NATIVE_LABEL_TYPES = (bool, int, float)  # labels of one of these types are returned in an array of that type


class PoolClassifier(BaseEstimator, base.Classifier, tag="classifier"):
    """An online classifier that stores the concepts it has seen, and reactivates one when it recurs.

    It needs no class count, feature count, scaling or tuning. It is thread-safe.

    Parameters
    ----------
    seed
        The seed of the model's random number generator. None makes results non-reproducible.
    method
        A name from `ocl-recur list methods`, `"file.py:Class"`, or a subclass of `Method`.
    categorical
        The features whose values are categories regardless of type, such as postcodes. For arrays, column indices.
    group_by
        The column, or the list of columns, that tells interleaved entities such as shops or machines apart. It is not a
        feature. By default a regressor infers it where timestamps repeat, and `[]` turns that off.
    module
        A function that returns a `torch.nn.Module`, which replaces the built-in network.
    backbone
        A frozen feature extractor that is applied to the inputs: a name such as `"timm:resnet18.a1_in1k"`, or a
        function that returns a module or a sentence embedding model.
    optimizer
        For a module: a function from its parameters to a torch optimizer. The default is AdamW, with Muon for a
        convolutional module that starts from random weights.
    device
        The torch device of the module or backbone.
    scale
        Whether to standardize tabular inputs for the module. The built-in network always scales its inputs.
    learner
        The training strategy: `"er"`, `"der++"`, `"mir"`, `"ewc"`, `"ncm"`, `"er-ace"`, `"scr"` or `"mkd"`; a subclass
        of `TorchLearner`, or `"file.py:Class"`. Alternatively a River classifier, which replaces the network.
    buffer
        The replacement policy of the replay buffers: `"reservoir"`, `"balanced"` or `"recent"`. `"auto"` is
        `"balanced"` for a module on images, and otherwise `"reservoir"`.
    memory
        The capacity of each concept's replay buffer, in rows.
    budget
        The total capacity of all replay buffers, in rows. It overrides `memory`.
    max_concepts
        The maximum number of stored concepts. When it is exceeded, one concept is evicted.
    max_pending
        The maximum number of rows that are pending by id. Beyond it the oldest expires, with a `RuntimeWarning`.
    forgetting
        How a concept is reactivated: `"restore"` loads its weights, and `"rehearse"` trains on its replay buffer.
    batch_size
        The number of labelled rows in a training block. By default the method chooses.
    replay_batch_size
        The number of replayed rows in a step. By default the learner chooses.
    augmentation
        `"auto"` augments the images of a convolutional module, by the transforms that keep their labels. A function
        maps a batch tensor on the device to its augmented copy. None disables augmentation.
    detector
        A River drift detector that replaces the built-in one, or `"ddm"`, `"page-hinkley"` or `"seed"`.
    distance
        `distance(y, y_pred)`, from 0 to 1, on the original labels. The default is the 0/1 distance.
    options
        Additional keyword arguments for the method: for the pool, the fields of `PoolSettings`. The key `"network"`
        holds the options of the network.
    on_event
        A callback that receives each `Event`, at the end of the call that produced it.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> y = np.where(X[:, 0] > 0, "east", "west")
    >>> model = PoolClassifier(seed=0)
    >>> trace = model.prequential(X, y)
    >>> print(trace.y_pred[0], (trace.y_pred == y).mean() > 0.9)
    None True
    >>> model.predict_one([-2.0, 0.5])
    'west'
    """

    _label_encoder_class = LabelEncoder
    _task_class = Classification
    _label_encoder: LabelEncoder

    @property
    def _multiclass(self) -> bool:
        return True

    @property
    @synchronized
    def classes(self) -> list[Hashable]:
        """The classes whose labels have been delivered, sorted."""
        return self._label_encoder.get_sorted_labels()

    def predict_one(self, x: Any) -> Any:  # type: ignore[override]
        """Return the most probable label for one row, or None if no label has been delivered yet.

        Parameters
        ----------
        x
            A dict of features, a series or an array.
        """
        with self._lock:  # faster than the `synchronized` decorator
            probabilities = self._mask_unassigned_outputs(self._predict_row_outputs(x))
            return self._label_encoder.labels[probabilities.argmax()] if probabilities.size else None

    @synchronized
    def predict_proba_one(self, x: Any) -> dict[Any, float]:  # type: ignore[override]
        """Return the probability of each class in `classes` for one row.

        Parameters
        ----------
        x
            A dict of features, a series or an array.
        """
        probabilities = self._mask_unassigned_outputs(self._predict_row_outputs(x))[0].tolist()
        return {
            label: probability
            for label, probability in zip(self._label_encoder.labels, probabilities, strict=False)
            if label is not None
        }

    @synchronized
    def predict_many(self, X: Any, concept: int | str | None = None) -> Any:
        """Return the most probable label for each row: a series if `X` is a data frame, and otherwise an array.

        Parameters
        ----------
        X
            The rows: a data frame, an array, a tensor, a sparse matrix or a list of dicts.
        concept
            None predicts each row as if it were the next row of the stream. `"any"` assumes that each row may belong
            to any stored concept. An id predicts with that concept's model.
        """
        batch = InputBatch.from_rows(X)
        probabilities = self._mask_unassigned_outputs(self._predict_batch_outputs(batch, concept))
        labels = self._label_encoder.decode(_find_top_class(probabilities)[0])
        label_types = {type(label) for label in self._label_encoder.class_indices}
        if (
            len(label_types) == 1
            and issubclass(label_types.pop(), (*NATIVE_LABEL_TYPES, np.number, np.bool_))
            and len(labels)
        ):
            labels = np.array(labels.tolist())
        return pd.Series(labels, batch.data.index, labels.dtype) if isinstance(batch.data, pd.DataFrame) else labels

    @synchronized
    def predict_proba_many(self, X: Any, concept: int | str | None = None) -> pd.DataFrame:
        """Return the class probabilities of each row, as a data frame with one column per class in `classes`.

        Parameters
        ----------
        X
            The rows: a data frame, an array, a tensor, a sparse matrix or a list of dicts.
        concept
            None predicts each row as if it were the next row of the stream. `"any"` assumes that each row may belong
            to any stored concept. An id predicts with that concept's model.
        """
        batch, classes = InputBatch.from_rows(X), self.classes
        probabilities = self._mask_unassigned_outputs(self._predict_batch_outputs(batch, concept))
        return pd.DataFrame(
            probabilities[:, [self._label_encoder.class_indices[label] for label in classes]],
            batch.data.index if isinstance(batch.data, pd.DataFrame) else None,
            pd.Index(classes, tupleize_cols=False),
        )

    @property
    def _output_labels(self) -> list[Hashable]:
        return list(self._label_encoder.labels)

    @property
    def _traced_output_count(self) -> int:
        return (
            len(self._label_encoder.labels) if len(self._label_encoder.registered_labels) <= MAX_TRACED_CLASSES else 0
        )

    def _get_trace_probabilities(self, probabilities: np.ndarray) -> tuple:
        if len(self._label_encoder.registered_labels) > MAX_TRACED_CLASSES:
            return ()
        classes, class_indices = self.classes, self._label_encoder.class_indices
        padded = pad_columns(probabilities, len(self._label_encoder.labels))
        return padded[:, [class_indices[label] for label in classes]], classes

    def _mask_unassigned_outputs(self, predictions: np.ndarray) -> np.ndarray:
        """Set the probability of module outputs that have no class to 0, and renormalize each row."""
        if len(self._label_encoder.class_indices) == len(self._label_encoder.labels):
            return predictions
        return _renormalize_probabilities(
            predictions, np.array([label is not None for label in self._label_encoder.labels])
        )

    def _predict_and_learn(self, entries: EntryBatch) -> tuple[np.ndarray, np.ndarray]:
        known_indices = list(self._label_encoder.class_indices.values())
        rows = self._encode_labels(entries)
        predictions, concept = self._method.predict_and_learn(rows)
        if self._label_encoder.max_class_count is not None:
            # A module output may be predicted only after the entry that delivered the first label of its class.
            first_label_entries = np.full(len(self._label_encoder.labels), len(rows))
            np.minimum.at(first_label_entries, rows.y[rows.labelled], np.flatnonzero(rows.labelled))
            first_label_entries[known_indices] = -1
            predictions = _renormalize_probabilities(
                pad_columns(predictions, len(first_label_entries)), np.arange(len(rows))[:, None] > first_label_entries
            )
        return predictions, concept

    def _decode_and_score(self, predictions: np.ndarray, labels: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        predicted_indices, confidence = _find_top_class(predictions)
        y_pred = self._label_encoder.decode(predicted_indices)
        if self._distance is None:
            class_indices = self._label_encoder.class_indices
            distance = measure.zero_one([class_indices.get(label, UNLABELLED) for label in labels], predicted_indices)
            distance[[label is None for label in labels]] = np.nan
        else:
            pairs = zip(labels, y_pred, strict=True)
            distance = np.array(
                [np.nan if y is None else self._distance.compute_distance(y, predicted) for y, predicted in pairs]
            )
        return y_pred, measure.err(confidence, distance)


def _find_top_class(predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's most probable class index and its probability, or `UNLABELLED` and NaN if it has none."""
    if not predictions.size:
        return np.full(len(predictions), UNLABELLED), np.full(len(predictions), np.nan)
    class_indices = np.where(np.isnan(predictions), -1, predictions).argmax(axis=1)
    confidence = predictions[np.arange(len(class_indices)), class_indices]
    return np.where(np.isnan(confidence), UNLABELLED, class_indices), confidence


def _renormalize_probabilities(predictions: np.ndarray, allowed_mask: np.ndarray) -> np.ndarray:
    """Return the probabilities conditioned on `allowed_mask`, with NaN for a row that has no allowed class."""
    masked = np.where(allowed_mask, np.fmax(predictions, np.finfo(float).tiny), 0)
    with np.errstate(invalid="ignore"):
        return masked / masked.sum(axis=1, keepdims=True)
