"""The scikit-learn adapters."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_wine
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ocl_recur import PoolClassifier
from ocl_recur.sklearn import SklearnClassifier, SklearnRegressor


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"size": rng.normal(size=400), "colour": rng.choice(["red", "blue"], 400)})
    return X, np.where((X["size"] > 0) & (X["colour"] == "red"), "yes", "no")


def test_fit_and_partial_fit_equal_the_estimator(table):
    X, y = table
    model, streamed = PoolClassifier(seed=3, memory=100), SklearnClassifier(seed=3, memory=100)
    model.learn_many(X, y)
    for start in range(0, 400, 70):
        streamed.partial_fit(X[start : start + 70], y[start : start + 70])
    refitted = clone(streamed).fit(X[:50], y[:50]).fit(X, y)
    for adapter in streamed, refitted, pickle.loads(pickle.dumps(streamed)):
        np.testing.assert_allclose(adapter.predict_proba(X), model.predict_proba_many(X), atol=1e-5)
        assert adapter.predict(X).tolist() == model.predict_many(X).tolist()


def test_declared_class_has_a_column_before_its_first_label(table):
    X, y = table
    adapter = SklearnClassifier().partial_fit(X, y, classes=["yes", "no", "maybe"]).partial_fit(X, y)
    assert adapter.classes_.tolist() == ["maybe", "no", "yes"]
    assert not adapter.predict_proba(X)[:, 0].any()


@pytest.mark.parametrize("seed", range(3))
def test_table_sorted_by_class_is_cross_validated_in_a_pipeline(seed):
    pipeline = make_pipeline(StandardScaler(), SklearnClassifier(seed=seed))
    assert cross_val_score(pipeline, *load_wine(return_X_y=True), cv=3).mean() > 0.88


def test_regressor_works_in_a_grid_search():
    search = GridSearchCV(SklearnRegressor(), {"memory": [100, 300]}, cv=3, error_score="raise")
    search.fit(*load_diabetes(return_X_y=True))
    assert search.best_score_ > 0.35
    assert search.best_estimator_.model_.memory == search.best_params_["memory"]


def test_invalid_use_raises_the_errors_of_scikit_learn(table):
    X, y = table
    with pytest.raises(TypeError, match="memroy"):
        SklearnClassifier(memroy=3)
    with pytest.raises(NotFittedError):
        SklearnClassifier().predict(X)
    with pytest.raises(ValueError, match="feature names"):
        SklearnClassifier().fit(X, y).predict(X[["size"]])
