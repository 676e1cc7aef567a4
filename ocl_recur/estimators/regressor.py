"""The regressor."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from river import base

from ocl_recur import measure
from ocl_recur.concepts.budget import find_buffers
from ocl_recur.core.tasks import Regression
from ocl_recur.estimators.base import BaseEstimator, synchronized
from ocl_recur.estimators.input_pipeline import PredictionInputs
from ocl_recur.estimators.pending_labels import EntryBatch
from ocl_recur.estimators.validation import validate_quantiles
from ocl_recur.preprocessing.input_batch import InputBatch
from ocl_recur.preprocessing.label_encoders import RegressionTargetEncoder
from ocl_recur.rows import Rows, pad_columns


class PoolRegressor(BaseEstimator, base.Regressor, tag="regressor"):
    """The regression counterpart of `PoolClassifier`. Targets are numbers, vectors or dicts, and need no scaling.

    A target that has never been negative is never predicted below zero.

    Parameters
    ----------
    seed, max_pending, categorical, group_by, module, backbone, optimizer, device, scale
        As for `PoolClassifier`.
    method
        A name from `ocl-recur list methods`, or a subclass of `Method`. Not every method supports regression.
    learner
        The training strategy: `"er"`, `"der++"`, `"mir"` or `"ewc"`.
    buffer
        The replacement policy of the replay buffers: `"reservoir"`, which `"auto"` means, or `"recent"`.
    distance
        `distance(y, y_pred)` on the original targets. The default is the Euclidean distance.
    memory, budget, max_concepts, forgetting, batch_size, replay_batch_size, augmentation, detector, options, on_event
        As for `PoolClassifier`.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(2000, 2))
    >>> model = PoolRegressor(seed=0)
    >>> trace = model.prequential(X, 500 + 100 * X[:, 0])
    >>> round(model.predict_one([1.0, 0.0]), -2)
    600.0
    """

    _label_encoder_class = RegressionTargetEncoder
    _task_class = Regression
    _label_encoder: RegressionTargetEncoder
    _lower_bounds: Any = np.zeros(1)
    """For each target, or for all: 0 until a negative value has been delivered, and then -inf."""

    @synchronized
    def predict_one(self, x: Any) -> Any:
        """Predict one row as a float, array or dict, like the targets. Return 0.0 before training, as River requires.

        Parameters
        ----------
        x
            A dict of features, a series or an array.
        """
        values = self._clip_predictions(self._predict_row_outputs(x))[0].tolist()
        return self._label_encoder.decode(values) if values else 0.0

    @synchronized
    def predict_many(self, X: Any, concept: int | str | None = None) -> Any:
        """Predict each row.

        If `X` is a data frame, return a series, or a data frame for multiple targets. Otherwise return an array.

        Parameters
        ----------
        X
            The rows: a data frame, an array, a tensor, a sparse matrix or a list of dicts.
        concept
            None predicts each row as if it were the next row of the stream. `"any"` assumes that each row may belong
            to any stored concept. An id predicts with that concept's model.
        """
        batch, target_format = InputBatch.from_rows(X), self._label_encoder.target_format
        values = self._reshape_predictions(self._clip_predictions(self._predict_batch_outputs(batch, concept)))
        values = values if self._method.outputs else np.zeros_like(values)
        if not isinstance(batch.data, pd.DataFrame):
            return values
        if target_format:
            return pd.DataFrame(values, batch.data.index, target_format if isinstance(target_format, list) else None)
        return pd.Series(values, batch.data.index)

    @synchronized
    def predict_quantiles_one(self, x: Any, quantiles: ArrayLike) -> np.ndarray:
        """Predict quantiles of one row's target, as one row of `predict_quantiles_many`.

        Parameters
        ----------
        x
            A dict of features, a series or an array.
        quantiles
            The levels, each between 0 and 1.
        """
        return self._predict_quantiles([self._encode_prediction_row(x)], validate_quantiles(quantiles))[0]

    @synchronized
    def predict_quantiles_many(self, X: Any, quantiles: ArrayLike) -> Any:
        """Predict quantiles of each row's target, calibrated on the model's errors so far. They are NaN before any.

        Return rows × quantiles, as a data frame if `X` is one. For multiple targets, return an array of rows ×
        quantiles × targets.

        Parameters
        ----------
        X
            The rows, as for `predict_many`.
        quantiles
            The levels, each between 0 and 1, such as `[0.1, 0.9]` for an 80% interval.
        """
        batch, levels = InputBatch.from_rows(X), validate_quantiles(quantiles)
        values = self._predict_quantiles(self._iter_prediction_inputs(batch), levels)
        is_frame = isinstance(batch.data, pd.DataFrame) and values.ndim == 2
        return pd.DataFrame(values, batch.data.index, levels) if is_frame else values

    def _predict_quantiles(self, inputs: Iterable[PredictionInputs], levels: np.ndarray) -> np.ndarray:
        shape = len(levels), self._label_encoder.width
        parts = [np.empty((0, *shape))]
        for X, sparse, entities in inputs:
            if self._method.outputs:
                predictions = self._method.predict_entities(X, sparse, entities)[:, None]
                parts.append(predictions + self._method.predict_quantile_offsets(X, entities, levels))
            else:
                parts.append(np.full((len(X), *shape), np.nan))
        values = self._clip_predictions(np.concatenate(parts))
        return values if self._label_encoder.target_format else values[:, :, 0]

    def _finish_loading(self) -> None:
        super()._finish_loading()
        if self._lower_bounds is None:  # format 2 did not record them, so the stored targets are the only evidence
            minima: list[Any] = [
                buffer.get_rows().y.min(axis=0) for buffer in find_buffers(self._method) if len(buffer)
            ]
            self._lower_bounds = np.where(np.min(minima or [[-self._method.outputs]], axis=0) < 0, -np.inf, 0.0)

    def _encode_labels(self, entries: EntryBatch) -> Rows:
        rows = super()._encode_labels(entries)
        if np.count_nonzero(is_below_bound := rows.y < self._lower_bounds):
            self._lower_bounds = np.where(is_below_bound.any(axis=0), -np.inf, self._lower_bounds)
        return rows

    def _predict_and_learn(self, entries: EntryBatch) -> tuple[np.ndarray, np.ndarray]:
        initial_bounds = self._lower_bounds
        predictions, concept_ids = super()._predict_and_learn(entries)
        is_negative = entries.rows.y < 0
        follows_negative = is_negative.cumsum(axis=0) > is_negative
        bounds = np.where(follows_negative, -np.inf, initial_bounds)
        return np.maximum(pad_columns(predictions, bounds.shape[1]), bounds), concept_ids

    def _clip_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Return `predictions`, whose last axis is the targets, raised to the lower bounds."""
        return np.maximum(predictions, self._lower_bounds) if predictions.shape[-1] else predictions

    def _reshape_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Return `predictions` with shape (rows,) for scalar targets, and otherwise (rows, targets)."""
        values = pad_columns(predictions, self._label_encoder.width)
        return values if self._label_encoder.target_format else values[:, 0]

    def _decode_and_score(self, predictions: np.ndarray, labels: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        values = pad_columns(predictions, self._label_encoder.width)
        y = self._label_encoder.encode(labels).reshape(values.shape)
        error = measure.norm(y, values)
        if self._distance is not None and (scored_mask := ~np.isnan(error)).any():
            error[scored_mask] = self._distance(y[scored_mask], values[scored_mask])
        return self._reshape_predictions(values), error
