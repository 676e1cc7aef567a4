"""Tests of rows that are dicts of arrays, such as a tokenizer's output."""

import copy
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from ocl_recur import PoolClassifier, load

PAD_TOKEN_ID = 9
CALLS = []


class TextClassifier(nn.Module):
    config = SimpleNamespace(pad_token_id=PAD_TOKEN_ID)

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 8), nn.Linear(8, 2)

    def forward(self, input_ids, attention_mask=None):
        CALLS.append((input_ids, attention_mask))
        weights = attention_mask[..., None] / attention_mask.sum(dim=1)[:, None, None]
        return {"logits": self.head((self.embedding(input_ids) * weights).sum(dim=1))}


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(5, 2)

    def forward(self, fields):
        return self.head(torch.cat([fields["image"].flatten(1), fields["age"][:, None]], dim=1))


def sample_texts(row_count=200):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=row_count)
    texts = [(rng.integers(5, size=rng.integers(2, 12)) + 4 * label).tolist() for label in y]
    return [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in texts], y


def collate_with_padding(rows):
    batch = {
        key: pad_sequence([torch.tensor(row[key]) for row in rows], True) for key in ("input_ids", "attention_mask")
    }
    return UserDict(batch | {"labels": torch.tensor([row["label"] for row in rows])})


def test_token_rows_are_padded_by_batch_and_survive_checkpoint(tmp_path):
    rows, y = sample_texts()
    model = PoolClassifier(module=TextClassifier)
    assert np.mean((model.prequential(rows, y).y_pred == y)[100:]) > 0.9
    model.save(tmp_path / "model")
    short_rows = [{"input_ids": [0], "attention_mask": [1]}, {"input_ids": [8, 7, 8], "attention_mask": [1, 1, 1]}]
    for restored in (load(tmp_path / "model", module=TextClassifier), copy.deepcopy(model)):
        assert restored.predict_many(short_rows, concept=restored.concept).tolist() == [0, 1]
        assert [part.tolist() for part in CALLS[-1]] == [[[0, 9, 9], [8, 7, 8]], [[1, 0, 0], [1, 1, 1]]]
    assert model.predict_one({"input_ids": torch.tensor([[8, 7]]), "attention_mask": torch.ones(1, 2, dtype=int)}) == 1


def test_padding_and_container_do_not_change_results():
    rows, y = sample_texts(60)
    labelled_rows = [row | {"label": label} for row, label in zip(rows, y.tolist(), strict=True)]
    expected, *errors = (
        PoolClassifier(module=TextClassifier, method="replay").prequential(*arguments).error
        for arguments in (
            (rows, y),
            (DataLoader(labelled_rows, 7, collate_fn=collate_with_padding),),
            (collate_with_padding(labelled_rows), y),
            ({"input_ids": [row["input_ids"] for row in rows]}, y),
        )
    )
    np.testing.assert_allclose(errors, [expected] * 3, atol=1e-5)


def test_module_that_names_no_field_gets_one_dict():
    rng = np.random.default_rng(0)
    rows = [{"image": rng.normal(size=(2, 2)), "age": rng.normal()} for _ in range(400)]
    y = np.array([row["image"][1, 0] > row["age"] for row in rows])
    assert np.mean((PoolClassifier(module=TwoInputs, method="replay").prequential(rows, y).y_pred == y)[200:]) > 0.85


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1] * 513}, "1 to 512 values"),
        ({"input_ids": [10]}, "ids 0 to 9"),
        ({"input_ids": [1], "text": "a"}, "'text' must hold numbers"),
        ({"ids": [1]}, "must have the keys"),
        (np.ones(3), "got an array"),
    ],
)
def test_invalid_row_is_rejected_without_being_learned(row, message):
    model = PoolClassifier(module=TextClassifier, method="finetune")
    model.learn_one({"input_ids": [1, 2]}, 0)
    with pytest.raises((TypeError, ValueError), match=message):
        model.learn_one(row, 1)
    assert model.rows_seen == 1
