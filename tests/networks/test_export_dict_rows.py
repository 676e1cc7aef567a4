"""`get_module` of a model that takes dict rows."""

import numpy as np
import torch
from torch import nn

from ocl_recur import PoolClassifier


class TokenClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 8), nn.Linear(8, 3)

    def forward(self, input_ids):
        return self.head(self.embedding(input_ids).mean(dim=1))


def test_exported_module_takes_the_fields_as_keywords():
    token_ids = np.random.default_rng(0).integers(1, 10, size=(96, 4))
    rows, model = [{"input_ids": ids} for ids in token_ids], PoolClassifier(module=TokenClassifier)
    model.learn_many(rows, (token_ids[:, 0] > 4).astype(int))
    probabilities = model.get_module()(input_ids=torch.from_numpy(token_ids)).softmax(dim=1).detach()
    np.testing.assert_allclose(probabilities[:, :2], model.predict_proba_many(rows, model.concept), atol=1e-4)
