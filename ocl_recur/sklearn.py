"""scikit-learn adapters for the estimators. They need the extra `sklearn`."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, shuffle
from sklearn.utils.validation import check_is_fitted, validate_data

from ocl_recur.estimators.classifier import PoolClassifier
from ocl_recur.estimators.regressor import PoolRegressor


def _create_constructor(model_class: type) -> Callable[..., None]:
    """Return an `__init__` that has the signature of `model_class`, from which scikit-learn reads the parameters."""
    signature = inspect.signature(model_class.__init__)  # type: ignore[misc]

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        arguments = signature.bind(self, *args, **kwargs)
        arguments.apply_defaults()
        vars(self).update(list(arguments.arguments.items())[1:])

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return __init__


class _Adapter(BaseEstimator):
    _model_class: type[PoolClassifier | PoolRegressor]
    seed: int | None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_model_class" in vars(cls):
            cls.__init__ = _create_constructor(cls._model_class)  # type: ignore[method-assign]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model by one pass over the rows, in their order.

        Parameters
        ----------
        X
            The rows: a data frame, an array, a sparse matrix or a list of dicts.
        y
            One label per row.
        sample_weight
            One weight per row.
        """
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        return self.partial_fit(X, y, sample_weight=sample_weight)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Continue the stream with more rows.

        Parameters
        ----------
        X
            The rows: a data frame, an array, a sparse matrix or a list of dicts.
        y
            One label per row.
        sample_weight
            One weight per row.
        """
        is_first_call = not hasattr(self, "model_")
        validate_data(self, X, y, reset=is_first_call, skip_check_array=True)
        model = self._model_class(**self.get_params(deep=False)) if is_first_call else self.model_
        model.learn_many(X, y, sample_weight)
        self.model_: Any = model
        return self

    def _validate_rows(self, X: Any) -> Any:
        check_is_fitted(self, "model_")
        return validate_data(self, X, reset=False, skip_check_array=True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags


class SklearnClassifier(ClassifierMixin, _Adapter):
    """A `PoolClassifier` with scikit-learn's interface and the same parameters. `model_` is the trained model.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.model_selection import cross_val_score
    >>> print(cross_val_score(SklearnClassifier(seed=0), *load_iris(return_X_y=True), cv=3).mean() > 0.9)
    True
    """

    _model_class = PoolClassifier

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model by one pass over the rows, in their order. Rows that are sorted by class are shuffled.

        Parameters
        ----------
        X
            The rows: a data frame, an array, a sparse matrix or a list of dicts.
        y
            One label per row.
        sample_weight
            One weight per row.
        """
        class_indices, classes = pd.factorize(pd.Series(y))
        if len(classes) > 1 and (np.diff(class_indices) >= 0).all():
            weights = np.full(len(y), 1.0 if sample_weight is None else sample_weight)
            X, y, sample_weight = shuffle(X, y, weights, random_state=self.seed)
        return super().fit(X, y, sample_weight)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:  # type: ignore[override]
        """Continue the stream with more rows.

        Parameters
        ----------
        X
            The rows: a data frame, an array, a sparse matrix or a list of dicts.
        y
            One label per row.
        classes
            Labels to include in `classes_` before any row has had them.
        sample_weight
            One weight per row.
        """
        super().partial_fit(X, y, sample_weight)
        declared_classes = [*getattr(self, "classes_", ()), *(() if classes is None else classes)]
        self.classes_: np.ndarray = np.unique([*declared_classes, *self.model_.classes])
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities of `classes_` for each row, as if it were the next row of the stream.

        Parameters
        ----------
        X
            The rows: a data frame, an array, a sparse matrix or a list of dicts.
        """
        X = self._validate_rows(X)
        return self.model_.predict_proba_many(X).reindex(columns=self.classes_, fill_value=0.0).to_numpy(copy=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each row.

        Parameters
        ----------
        X
            The rows: a data frame, an array, a sparse matrix or a list of dicts.
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]


class SklearnRegressor(RegressorMixin, _Adapter):
    """A `PoolRegressor` with scikit-learn's interface and the same parameters. `model_` is the trained model."""

    _model_class = PoolRegressor

    def predict(self, X: Any) -> np.ndarray:
        """Return the prediction for each row, as if it were the next row of the stream.

        Parameters
        ----------
        X
            The rows: a data frame, an array, a sparse matrix or a list of dicts.
        """
        X = self._validate_rows(X)
        return np.asarray(self.model_.predict_many(X))
