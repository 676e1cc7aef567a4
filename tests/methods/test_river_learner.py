import copy
import pickle

import numpy as np
import pytest
from river import forest, linear_model, preprocessing, tree

from ocl_recur import PoolClassifier
from ocl_recur.learners.river_learner import RiverLearner
from ocl_recur.rows import Rows


def test_state_matches_river_model_trained_on_same_rows(make_stream):
    X, y, *_ = make_stream([0], visit_rows=500)
    X[::7, 2] = np.nan
    river_model, learner = tree.HoeffdingTreeClassifier(grace_period=50), RiverLearner(tree.HoeffdingTreeClassifier(50))
    rows = [{j: value for j, value in enumerate(x) if not np.isnan(value)} for x in X]
    for x, label in zip(rows, y.tolist(), strict=True):
        river_model.learn_one(x, label)
    learner.resize(8, 5)
    state = learner.create_state(rng := np.random.default_rng(0))
    untrained_state = learner.copy(state)
    learner.learn(state, Rows(X, y, np.arange(500)), None, rng)
    predictions = learner.predict([state, untrained_state], X[:20])
    np.testing.assert_allclose(
        predictions[:, 0], [[river_model.predict_proba_one(x).get(k, 0) for k in range(5)] for x in rows[:20]]
    )
    np.testing.assert_allclose(predictions[:, 1], 0.2)


@pytest.mark.parametrize("method", ["learnpp-nse", "graphpool", "ecpf", "cdcms"])
def test_method_on_trees_outperforms_single_tree_after_drift(method, make_stream, run_method, average_over_seeds):
    def measure_gain(seed):
        stream = make_stream([0, 1], visit_rows=[400, 350], feature_count=4, has_input_drift=False, seed=seed)
        runs = (
            run_method(name, stream, arguments={"learner": tree.HoeffdingTreeClassifier()})
            for name in (method, "finetune")
        )
        return np.subtract(*(run.is_correct[-100:].mean() for run in runs))

    assert average_over_seeds(measure_gain) > 0.15


def test_binary_classifier_learns_four_classes(make_stream, run_method):
    model = preprocessing.StandardScaler() | linear_model.LogisticRegression()
    assert run_method("finetune", make_stream([0]), arguments={"learner": model}).is_correct[-100:].mean() > 0.85


def test_unseeded_forest_is_reproducible_and_picklable(make_stream):
    X, y, *_ = make_stream([0, 1], visit_rows=100)
    first, second = (PoolClassifier(method="cpf", learner=forest.ARFClassifier(3)) for _ in range(2))
    first.learn_many(X, y)
    second.learn_many(X[:120], y[:120])
    second = copy.deepcopy(pickle.loads(pickle.dumps(second)))
    second.learn_many(X[120:], y[120:])
    np.testing.assert_allclose(first.predict_proba_many(X), second.predict_proba_many(X))


def test_river_learner_rejects_regressor():
    with pytest.raises(TypeError, match="River classifier"):
        RiverLearner(linear_model.LinearRegression())
