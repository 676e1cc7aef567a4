"""An adapter that makes any River classifier the base learner of a method."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from river import base, multiclass

from ocl_recur.concepts.buffers import ReplayMemory
from ocl_recur.learners.base import get_sample_weights
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful


class RiverLearner(Stateful, tag="river-learner"):
    """A learner whose states are clones of the River classifier `model`, which itself is never trained.

    A clone learns each row once, as a dict without missing values, with a class index as its label, and with its sample
    weight if the model supports one. Nothing is replayed, because River's single-pass models would count a row twice. A
    binary classifier is wrapped in one-vs-rest, because a third class may appear at any row. River models can only be
    pickled, so an estimator with this learner supports `pickle` but not `save`.

    >>> from river.naive_bayes import GaussianNB
    >>> learner, rng = RiverLearner(GaussianNB()), np.random.default_rng(0)
    >>> learner.resize(feature_count=1, output_count=2)
    >>> state = learner.create_state(rng)
    >>> X = np.array([[0.0], [1.0], [8.0], [9.0]])
    >>> learner.learn(state, Rows(X, np.array([0, 0, 1, 1]), np.arange(4)), None, rng)
    >>> learner.predict([state], X).argmax(axis=-1).ravel()
    array([0, 0, 1, 1])
    """

    has_low_step_cost = False

    def __init__(self, model: base.Classifier) -> None:
        if not isinstance(classifier := getattr(model, "_last_step", model), base.Classifier):  # unwraps a pipeline
            raise TypeError(f"learner must be a River classifier; got {type(classifier).__name__}")
        self.model = model if model._multiclass else multiclass.OneVsRestClassifier(model)
        self.output_count = 0
        self.raw_row_cache: Any = None
        """The encoder's `RawRowCache`, with the user's feature names and values. If None, keys are column indices."""

    def resize(self, feature_count: int, output_count: int) -> None:
        self.output_count = output_count

    def create_state(self, rng: np.random.Generator) -> base.Classifier:
        return self.model.clone(_create_seed_overrides(self.model._get_params(), rng))

    def copy(self, state: base.Classifier) -> base.Classifier:
        return copy.deepcopy(state)

    def predict(self, states: Sequence[base.Classifier], X: np.ndarray) -> np.ndarray:
        rows, classes = list(self._to_dicts(X)), range(self.output_count)
        predictions = [_predict_probabilities(state, x) for x in rows for state in states]
        scores = np.array([[prediction.get(label, 0.0) for label in classes] for prediction in predictions], float)
        # An untrained model returns an empty dict, and one that overflows returns NaN. Both become uniform.
        scores[~np.isfinite(totals := scores.sum(axis=1)) | (totals <= 0)] = 1
        return (scores / scores.sum(axis=1, keepdims=True)).reshape(len(X), len(states), self.output_count)

    def set_schedule_position(self, state: base.Classifier, row_count: int) -> None:
        """Do nothing: River models manage their own learning rates."""

    def add_auxiliary_data(self, state: base.Classifier, new_rows: Rows) -> Rows:
        return new_rows

    def learn(
        self,
        state: base.Classifier,
        new_rows: Rows,
        replay_buffer: ReplayMemory | None,
        rng: np.random.Generator,
        step_count: int = 2,
    ) -> None:
        use_weights = new_rows.weight is not None and _supports_sample_weights(state)
        for x, y, w in zip(
            self._to_dicts(new_rows.X), new_rows.y.tolist(), get_sample_weights(new_rows).tolist(), strict=True
        ):
            state.learn_one(x, y, **{"w": w} if use_weights and w != 1 else {})

    def _to_dicts(self, X: np.ndarray) -> Iterator[dict]:
        return (
            _to_indexed_dicts(X) if self.raw_row_cache is None else self.raw_row_cache.decode_rows(X, self._accepts_row)
        )

    def _accepts_row(self, x: dict) -> bool:
        """Return whether a temporary clone can learn and predict `x`. River models do not declare their input types."""
        clone = self.model.clone()
        try:
            for y in (0, 1):
                clone.learn_one(x, y)
            _predict_probabilities(clone, x)
        except (AttributeError, KeyError, TypeError, ValueError):
            return False
        return True


def _supports_sample_weights(model: base.Classifier) -> bool:
    classifier = getattr(model, "_last_step", model)  # a pipeline forwards the weights to its last step
    if isinstance(classifier, multiclass.OneVsRestClassifier):
        return _supports_sample_weights(classifier.classifier)
    return "w" in inspect.signature(classifier.learn_one).parameters


def _to_indexed_dicts(X: np.ndarray) -> Iterator[dict]:
    """Return each row of `X` as a dict from column index to value, without NaN values."""
    matrix = X.reshape(len(X), -1)
    if np.isnan(matrix).any():
        return ({column: value for column, value in enumerate(row) if value == value} for row in matrix.tolist())
    return (dict(enumerate(row)) for row in matrix.tolist())


def _predict_probabilities(model: base.Classifier, x: dict) -> dict:
    try:
        return model.predict_proba_one(x)
    except NotImplementedError:  # the classifier predicts only labels
        return {model.predict_one(x): 1.0}


def _create_seed_overrides(parameters: dict, rng: np.random.Generator) -> dict:
    """Return `clone` overrides that set each unset `seed` in `parameters`, including those of nested models."""
    overrides: dict = {}
    for name, value in parameters.items():
        if name == "seed" and value is None:
            overrides[name] = int(rng.integers(2**31))
        elif isinstance(value, dict) and (
            nested_overrides := _create_seed_overrides(value, rng)
        ):  # a step of a pipeline
            overrides[name] = value | nested_overrides
        elif (
            isinstance(value, tuple)
            and value
            and isinstance(value[0], type)
            and (nested_overrides := _create_seed_overrides(value[1], rng))
        ):
            overrides[name] = (value[0], value[1] | nested_overrides)
    return overrides
