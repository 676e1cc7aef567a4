"""Learners with a loss in PyTorch, the protocol arguments, and `get_module`."""

import copy
import pickle
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import prune

from ocl_recur import PoolClassifier, PoolRegressor, load
from ocl_recur.learners import TorchLearner

X = np.random.default_rng(0).normal(size=(400, 4)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)


def create_mlp(output_count=2):
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, output_count))


class RecordingLearner(TorchLearner):
    batches: ClassVar[list] = []

    def compute_loss(self, module, batch):
        self.batches.append(batch)
        return cross_entropy(module(batch.inputs), batch.labels)


class InvertingLearner(TorchLearner):
    def compute_loss(self, module, batch):
        return cross_entropy(module(batch.inputs), 1 - batch.labels)


class TwoHeadLearner(TorchLearner):
    """Trains the module's last layer only through a further head and the averaged network."""

    head_losses: ClassVar[list] = []

    def create_heads(self, feature_count, output_count):
        return {"second": nn.Linear(feature_count, output_count)}

    def compute_loss(self, module, batch):
        logits, features = module.forward_with_features(batch.inputs)
        second_logits, (teacher_logits, _) = (
            module.extra_heads["second"](features),
            module.forward_average(batch.inputs),
        )
        self.head_losses.append((head_loss := cross_entropy(second_logits, batch.labels)).item())
        return head_loss + mse_loss(logits, second_logits.detach()) + 0.1 * mse_loss(logits, teacher_logits)


def add_noise(inputs):
    return inputs + 0.1 * torch.randn_like(inputs)


@pytest.mark.parametrize("method", ["finetune", "replay", "restart", "pool"])
def test_model_follows_the_loss(method):
    model = PoolClassifier(module=create_mlp, learner=InvertingLearner, method=method)
    model.learn_many(X, Y)
    assert (model.predict_many(X, concept=model.concept) == 1 - Y).mean() > 0.9


@pytest.mark.parametrize("estimator_class", [PoolClassifier, PoolRegressor])
def test_default_loss_on_built_in_network_matches_kernels(estimator_class):
    y = Y if estimator_class is PoolClassifier else 500 + 20 * X[:, 0]
    options = {"network": {"doubt": 0}}
    actual, expected = (
        estimator_class(method="finetune", learner=learner, options=options).prequential(X, y).error[-100:]
        for learner in (TorchLearner, "er")
    )
    if estimator_class is PoolClassifier:
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    else:  # the Huber losses differ in their thresholds
        assert actual.mean() < 2 * expected.mean()


@pytest.mark.parametrize("method", ["replay", "restart", "pool"])
@pytest.mark.parametrize("batch_size", [10, 50])
def test_batches_follow_the_protocol_arguments(method, batch_size):
    RecordingLearner.batches.clear()
    arguments = {"batch_size": batch_size, "replay_batch_size": 7, "options": {"steps": 3}, "method": method}
    model = PoolClassifier(module=create_mlp, learner=RecordingLearner, augmentation=lambda x: x + 100, **arguments)
    model.learn_many(X, Y, w=1 + Y)
    batch = RecordingLearner.batches[-1]
    assert 0 <= model.steps / 3 - len(X) / batch_size <= 2  # the first row of each class also ends a block
    assert batch.is_replay.tolist() == [False] * batch.new_count + [True] * 7 and batch.new_count <= batch_size
    torch.testing.assert_close(batch.inputs, batch.original_inputs + 100)
    torch.testing.assert_close(batch.weights, (1 + batch.labels) / (1.0 + batch.labels).mean())


def test_further_heads_are_trained_and_saved(tmp_path):
    model = PoolClassifier(module=create_mlp, learner=TwoHeadLearner, augmentation=add_noise)
    model.learn_many(X[:300], Y[:300])
    assert TwoHeadLearner.head_losses[-1] < 0.25 and (model.predict_many(X) == Y).mean() > 0.9
    model.save(tmp_path / "model")
    copies = (
        load(tmp_path / "model", create_mlp, augmentation=add_noise),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    )
    expected = model.prequential(X[300:], Y[300:]).error
    for copied_model in copies:
        np.testing.assert_array_equal(copied_model.prequential(X[300:], Y[300:]).error, expected)
    with pytest.raises(ValueError, match="augmentation must be the function"):
        load(tmp_path / "model", create_mlp)


def test_learner_is_imported_from_a_file(tmp_path):
    (tmp_path / "negated_loss.py").write_text(
        "from ocl_recur.learners import TorchLearner\n\n\nclass Negated(TorchLearner):\n"
        "    def compute_loss(self, module, batch):\n"
        "        return batch.compute_row_losses(-module(batch.inputs)).mean()\n"
    )
    model = PoolClassifier(module=create_mlp, learner=f"{tmp_path}/negated_loss.py:Negated", method="replay")
    assert (model.prequential(X, Y).y_pred == Y)[-100:].mean() < 0.1


@pytest.mark.parametrize("learner", ["er", TorchLearner])
def test_loss_that_the_module_returns_is_added(learner):
    class Penalized(nn.Linear):
        def forward(self, x):
            return {"logits": super().forward(x), "loss": 100 * (self.weight[:, 3] - 1).square().sum()}

    model = PoolClassifier(module=lambda: Penalized(4, 2), learner=learner, method="replay")
    model.learn_many(X, Y)
    np.testing.assert_allclose(model.get_module().weight[:, 3].detach(), 1, atol=0.1)


@pytest.mark.parametrize("learner", ["er", "der++", TorchLearner])
def test_class_with_a_logit_of_minus_infinity_is_impossible(learner):
    class Masked(nn.Linear):
        def forward(self, x):
            return super().forward(x).masked_fill((x[:, 1:2] < 0) & (torch.arange(3) == 2), -torch.inf)

    y, model = (
        np.where((X[:, 1] > 0) & (X[:, 2] > 0), 2, Y),
        PoolClassifier(module=lambda: Masked(4, 3), learner=learner),
    )
    assert (model.prequential(X, y).y_pred == y)[-100:].mean() > 0.75
    assert model.predict_proba_many(X[X[:, 1] < 0], concept=model.concept)[2].max() < 1e-9


def test_fused_optimizer_trains_channels_last_weights_like_an_unfused_one():
    def compute_errors(is_fused):
        layers = nn.Conv2d(4, 4, 2), nn.Flatten(), nn.Linear(4, 2)
        return (
            PoolClassifier(
                module=lambda: nn.Sequential(*layers).to(memory_format=torch.channels_last),
                optimizer=lambda parameters: torch.optim.Adam(parameters, 0.02, fused=is_fused),
                method="replay",
            )
            .prequential(X.reshape(100, 4, 2, 2), Y[::4])
            .error
        )

    errors = []
    for is_fused in (False, True):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            errors.append(compute_errors(is_fused))
    np.testing.assert_allclose(*errors, atol=1e-3)


def test_pruned_module_trains_and_keeps_its_mask():
    prune.l1_unstructured((module := create_mlp())[0], "weight", 0.5)
    model = PoolClassifier(module=lambda: module)
    assert (model.prequential(X, Y).y_pred == Y)[-100:].mean() > 0.85
    (exported := model.get_module())(torch.from_numpy(X))
    assert torch.equal(exported[0].weight != 0, module[0].weight_mask.bool())


@pytest.mark.parametrize("arguments", [{}, {"scale": True}, {"learner": "ncm"}, {"learner": "ewc", "method": "replay"}])
def test_exported_classifier_predicts_as_the_model(arguments):
    model, labels = PoolClassifier(module=lambda: create_mlp(3), **arguments), np.where(Y, "up", "down")
    model.learn_many(50 * X + 7, labels)
    module, expected = model.get_module(), model.predict_proba_many(50 * X + 7, concept=model.concept)
    probabilities = module(torch.from_numpy(50 * X + 7)).softmax(dim=1).detach()
    np.testing.assert_allclose(probabilities[:, :2], expected[module.class_labels], atol=1e-4)
    for parameter in module.parameters():
        parameter.data.zero_()
    assert not module.training and expected.equals(model.predict_proba_many(50 * X + 7, concept=model.concept))


def test_exported_regressor_gives_unscaled_targets():
    model, y = PoolRegressor(module=lambda: create_mlp(1), learner=TorchLearner), 3e5 + 5e4 * X[:, 0]
    model.learn_many(X, y)
    predictions = model.get_module()(torch.from_numpy(X)).detach()[:, 0].numpy()
    np.testing.assert_allclose(predictions, model.predict_many(X, concept=model.concept), rtol=1e-5)
    assert np.abs(predictions - y).mean() < 1e4


class VectorLoss(TorchLearner):
    def compute_loss(self, module, batch):
        return module(batch.inputs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"module": None, "learner": TwoHeadLearner}, "needs module="),
        ({"module": None, "augmentation": add_noise}, "needs module="),
        ({"learner": VectorLoss}, "scalar tensor"),
        ({"augmentation": "strong"}, "augmentation must be"),
        ({"augmentation": lambda inputs: inputs[0]}, "augmentation must return a batch"),
        ({"batch_size": 0}, "batch_size"),
        ({"replay_batch_size": -1}, "replay_batch_size"),
        ({"options": {"steps": 0}}, "steps"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PoolClassifier(**{"module": create_mlp} | arguments).learn_many(X, Y)
