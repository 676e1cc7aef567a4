"""The estimator API with a user-supplied torch module."""

import copy
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from ocl_recur import PoolClassifier, PoolRegressor, load

create_linear = partial(nn.Linear, 4, 2)


def create_dropout_module():
    return nn.Sequential(nn.Flatten(), nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 2))


def test_module_receives_unscaled_rows(recording_method):
    model = PoolClassifier(method=recording_method, module=create_linear)
    model.learn_many(pd.DataFrame([[1000, 2, 3, 4]], columns=list("zyxw")), [0])
    model.learn_one({"w": 4, "z": 1000, "y": np.inf}, 0)
    assert [x for _, x, _ in model._method.entries] == [{0: 1000, 1: 2, 2: 3, 3: 4}, {0: 1000, 3: 4}]


def test_tensor_rows_keep_their_shape(make_recurring_stream, assert_same_model):
    X, y, _ = make_recurring_stream(visit_count=1, visit_length=300)
    images, labels = torch.tensor(X, requires_grad=True).reshape(-1, 1, 2, 2), torch.tensor(y)
    batch_model, row_model = PoolClassifier(module=create_dropout_module), PoolClassifier(module=create_dropout_module)
    before = torch.get_rng_state()
    assert np.mean(batch_model.prequential(images, labels).y_pred[-100:] == y[-100:]) > 0.85
    for image, label in zip(images, labels, strict=True):
        row_model.learn_one(image, label)
    assert_same_model(batch_model, row_model, images[:10])
    assert torch.equal(torch.get_rng_state(), before)


def test_integer_label_maps_to_output_with_same_index():
    def create_pretrained_head():
        head = nn.Linear(10, 10)
        head.load_state_dict({"weight": 10 * torch.eye(10), "bias": torch.zeros(10)})
        return head

    y, model = [7, 3, 5, 7, 3, 5, 9], PoolClassifier(module=create_pretrained_head)
    trace = model.prequential(np.eye(10)[y], y)
    assert trace.y_pred.tolist()[:2] == [None, 7]
    assert trace.y_pred.tolist()[3:6] == [7, 3, 5]
    assert trace.y_pred[2] in (3, 7) and trace.y_pred[6] in (3, 5, 7)
    probabilities = model.predict_proba_one(np.eye(10)[0])
    assert sorted(probabilities) == [3, 5, 7, 9] and sum(probabilities.values()) == pytest.approx(1)


@pytest.mark.parametrize("labels", [(1, 2), (-1, 1), (10, 20), ("no", "yes")])
def test_arbitrary_labels_map_to_module_outputs(make_recurring_stream, labels):
    is_correct = []
    for seed in range(5):
        X, class_indices, _ = make_recurring_stream(visit_count=1, visit_length=400, seed=seed)
        y = np.array(labels)[class_indices]
        model = PoolClassifier(
            seed, module=create_linear, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.5)
        )
        is_correct += list(model.prequential(X, y).y_pred[-100:] == y[-100:])
    assert np.mean(is_correct) > 0.85


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.ones((2, 4)), [1, "third"], "2 outputs.*'third'"),
        (np.ones((2, 5)), [0, 1], "shape"),
        ([{0: 1.0, "fifth": 1.0}], [1], "'fifth'"),
        ([{0: "red"}], [1], "text"),
    ],
)
def test_unsupported_class_or_feature_leaves_state_unchanged(serialize_model, X, y, message):
    model = PoolClassifier(module=create_linear)
    model.learn_many(np.ones((3, 4)), [0, 0, 0])
    before = serialize_model(model)
    with pytest.raises((ValueError, TypeError), match=message):
        model.learn_many(X, y)
    assert serialize_model(model) == before


def test_rejected_first_call_does_not_fix_input_shape():
    model = PoolClassifier(module=create_linear)
    with pytest.raises(ValueError, match="does not take"):
        model.learn_many(np.ones((2, 3)), [0, 1])
    model.learn_many(np.ones((2, 4)), [0, 1])
    assert model.classes == [0, 1]


def test_regression_on_a_module(make_recurring_stream):
    X, _, _ = make_recurring_stream(visit_count=1, visit_length=1000)
    with pytest.raises(ValueError, match="2 outputs, and the targets are scalars"):
        PoolRegressor(module=create_linear).learn_many(X, X[:, 0])
    assert PoolRegressor(module=create_linear).prequential(X, X[:, :2] / 2).error[-100:].mean() < 0.2


def test_saving_and_copying(make_recurring_stream, tmp_path):
    X, y, _ = make_recurring_stream(visit_count=2, visit_length=150)
    sgd, path = partial(torch.optim.SGD, lr=0.1, momentum=0.9), tmp_path / "model"
    model = PoolClassifier(module=create_dropout_module, optimizer=sgd)
    model.learn_many(X[:170], y[:170])
    model.save(path)
    with pytest.raises(ValueError, match="module="):
        load(path)
    copies = [
        load(path, module=create_dropout_module, optimizer=sgd),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ]
    expected = model.prequential(X[170:], y[170:]).error
    for restored in copies:
        np.testing.assert_array_equal(restored.prequential(X[170:], y[170:]).error, expected)


class HashedEmbedding(nn.Embedding):
    def __init__(self):
        super().__init__(20, 2)

    def forward(self, x):
        return super().forward(x[:, 0] % 20)


def create_embedding_module():
    return nn.Sequential(nn.Embedding(20, 2), nn.Flatten())


CONTAINERS = {
    "array": lambda ids: ids,
    "tensor": torch.tensor,
    "frame": lambda ids: pd.DataFrame(ids, columns=["user"]),
    "dicts": lambda ids: [{"user": id} for (id,) in ids.tolist()],
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_embedding_module_receives_exact_large_ids(container, tmp_path):
    ids = 2**62 + np.random.default_rng(0).integers(20, size=(700, 1))
    y, model = ids[:, 0] % 2, PoolClassifier(module=HashedEmbedding, scale=True)
    model.prequential(CONTAINERS[container](ids[:600]), y[:600], delay=5)
    model.save(tmp_path / "model")
    assert (
        np.mean(
            load(tmp_path / "model", HashedEmbedding).prequential(CONTAINERS[container](ids[600:]), y[600:]).y_pred
            == y[600:]
        )
        > 0.98
    )


def test_embedding_module_accepts_integral_floats():
    ids = np.random.default_rng(0).integers(20, size=(100, 1))
    traces = [
        PoolClassifier(module=create_embedding_module).prequential(rows, ids[:, 0] % 2)
        for rows in (ids, ids.astype(float))
    ]
    np.testing.assert_array_equal(traces[0].error, traces[1].error)


def test_embedding_module_with_float_features_receives_floats():
    class MixedInputModule(nn.Module):
        def __init__(self):
            super().__init__()
            self.town, self.amount = nn.Embedding(3, 2), nn.Linear(1, 2)

        def forward(self, x):
            return self.town(x[:, 0].long()) + self.amount(x[:, 1:])

    model = PoolClassifier(module=MixedInputModule)
    model.learn_many([[0, 1], [2, 5]], [0, 1])
    model.learn_one([1, 0.5], 0)
    assert model.rows_seen == 3


@pytest.mark.parametrize(("id", "message"), [(20, "ids 0 to 19, not 20"), (-1, "not -1"), (2.5, "int64; got 2.5")])
def test_invalid_embedding_id_leaves_state_unchanged(serialize_model, id, message):
    model = PoolClassifier(module=create_embedding_module)
    model.learn_many([[3], [4], [5]], [0, 1, 0])
    before = serialize_model(model)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            model.learn_many([[1]] * 40 + [[id]], [0] * 41)
    assert serialize_model(model) == before
