"""The batch sizes and the step count reach the methods that train through a learner."""

import numpy as np
import pytest

from ocl_recur import PoolClassifier
from ocl_recur.methods import METHODS

# These have no step for each block, and reject the option.
METHODS_WITHOUT_STEPS = ["gdumb", "fearnet", "slda", "ranpac", "yu-webb"]
# These have a training loop of their own, which does not follow all of the arguments.
METHODS_WITH_OWN_LOOP = ["icarl", "dgr", "sdr", "learn-to-grow", "ternary-masks", "staff"]
X = np.random.default_rng(0).normal(size=(161, 2))
Y = np.where(np.arange(len(X)) < 81, X[:, 0] > 0, 2 * (X[:, 1] > 0))


def train_model(method, steps=1, **arguments):
    options = {"steps": steps} | ({"concepts": np.zeros(len(X))} if method == "oracle" else {})
    model = PoolClassifier(method=method, options=options, **{"batch_size": 8, "replay_batch_size": 4} | arguments)
    model.learn_many(X, Y)
    return model


@pytest.mark.parametrize(
    "method", [name for name in METHODS if name not in METHODS_WITHOUT_STEPS + METHODS_WITH_OWN_LOOP]
)
def test_batch_sizes_and_steps_reach_method(method):
    model = train_model(method)
    assert train_model(method, steps=3).steps > 2.5 * model.steps
    assert train_model(method, batch_size=4).steps > 1.5 * model.steps
    is_unchanged = train_model(method, replay_batch_size=5).predict_proba_many(X).equals(model.predict_proba_many(X))
    assert is_unchanged == (method == "finetune")


@pytest.mark.parametrize("method", METHODS_WITHOUT_STEPS)
def test_method_without_steps_rejects_option(method):
    with pytest.raises(ValueError, match="no option 'steps'"):
        train_model(method)
