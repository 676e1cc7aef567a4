"""Tests of torch data sets and loaders as the inputs of an estimator."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from ocl_recur import PoolClassifier, PoolRegressor

X = np.random.default_rng(0).normal(size=(600, 2))
Y = (X[:, 0] > 0).astype(int)


class ListDataset(Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class ReusedMemoryDataset(IterableDataset):
    def __init__(self, on_item=lambda index: None):
        self.on_item = on_item

    def __iter__(self):
        row = torch.zeros(2, dtype=torch.float64)
        for index, (x, y) in enumerate(zip(X, Y, strict=True)):
            self.on_item(index)
            yield row.copy_(torch.tensor(x)), torch.tensor(y)


TENSORS = TensorDataset(torch.tensor(X), torch.tensor(Y))
LISTS = ListDataset(list(zip(X.tolist(), Y.tolist(), strict=True)))
DICTS = ListDataset([{"a": a, "b": b, "label": y} for (a, b), y in LISTS.items])
DATASETS = {
    "tensors": TENSORS,
    "lists": LISTS,
    "dicts": DICTS,
    "iterable": ReusedMemoryDataset(),
    "loader": DataLoader(TENSORS, 7),
    "loader of lists": DataLoader(LISTS, 2),
    "loader of dicts": DataLoader(DICTS, 50),
    "unbatched loader": DataLoader(TENSORS, None),
    "uncollated loader": DataLoader(TENSORS, 2, collate_fn=list),
}


@pytest.mark.parametrize("name", DATASETS)
def test_dataset_gives_same_results_as_arrays(name):
    reference, model, trained = (PoolClassifier(method="replay") for _ in range(3))
    weights = np.linspace(1, 2, len(Y))
    expected, trace = reference.prequential(X, Y, 3, w=weights), model.prequential(DATASETS[name], delay=3, w=weights)
    assert trace.y_pred.tolist() == expected.y_pred.tolist()
    np.testing.assert_allclose(trace.error, expected.error, atol=1e-5)
    assert model.predict_many(DATASETS[name]).tolist() == reference.predict_many(X).tolist()
    trained.learn_many(DATASETS[name])
    assert trained.rows_seen == len(Y) and trained.identify(DATASETS[name]) == 0


def test_dataset_is_read_no_further_than_one_chunk_ahead():
    model, unprocessed_counts = PoolClassifier(method="finetune"), []
    model.learn_many(ReusedMemoryDataset(lambda index: unprocessed_counts.append(index - model.rows_seen)))
    assert max(unprocessed_counts) == 255


def test_labels_can_be_passed_beside_dataset_of_inputs():
    inputs, model = TensorDataset(torch.tensor(X)), PoolRegressor(method="joint")
    assert np.nanmean(abs(model.prequential(inputs, X[:, 1]).y_pred - X[:, 1])) < 0.3
    with pytest.raises(ValueError, match="600 rows and y has 5"):
        PoolRegressor().learn_many(inputs, X[:5, 1])
    with pytest.raises(ValueError, match="X has 600 rows and the other arguments have 601"):
        PoolRegressor(method="finetune").learn_many(DataLoader(inputs, 300), np.arange(601.0))
    with pytest.raises(ValueError, match="items of the TensorDataset must be"):
        PoolRegressor().learn_many(inputs)


@pytest.mark.parametrize(
    ("rows", "type_name"),
    [(iter(X), "iterator"), ({1, 2}, "set"), ("rows.csv", "str"), (ListDataset([object()]), "object")],
)
def test_unsupported_input_error_names_its_type(rows, type_name):
    with pytest.raises(TypeError, match=f"got a {type_name}"):
        PoolClassifier().learn_many(rows)
