"""A pretrained transformer with one LoRA adapter for each concept. The frozen weights are stored once.

Support tickets are routed by topic in the daytime, and by urgency at night. The model is never told which rule applies.
At the end, each concept's adapter is saved as a plain PyTorch state dict, which loads without this package.

Needs `pip install transformers`, and downloads sentence-transformers/all-MiniLM-L6-v2 (90 MB). With `--quick` it
downloads nothing, and uses a tiny encoder with random weights.
"""

import sys
from types import SimpleNamespace
from zlib import crc32

import numpy as np
import torch
from torch import nn

from ocl_recur import PoolClassifier

IS_QUICK = "--quick" in sys.argv
MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = (
    ["my invoice is wrong", "I was charged twice", "the refund never came", "my card was declined"],
    ["the app crashes", "I cannot log in", "the page does not load", "the upload fails"],
)
URGENCIES = (
    ["no hurry", "whenever you have time", "next week is fine"],
    ["please help now", "this is an emergency", "we need it within the hour"],
)
VISIT_ROWS, VISIT_COUNT = 300, 4


class LoRALinear(nn.Module):
    """A frozen linear layer plus a trainable low-rank update, which is zero at first (Hu and others, 2021)."""

    def __init__(self, base: nn.Linear, rank: int = 4) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


class TinyEncoder(nn.Module):
    """The replacement for the transformer with `--quick`."""

    config = SimpleNamespace(hidden_size=32)

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.value = nn.Embedding(1000, 32), nn.Linear(32, 32)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.value(self.embedding(input_ids)),)


class TicketClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        if IS_QUICK:
            self.encoder = TinyEncoder()
        else:
            from transformers import AutoModel

            self.encoder = AutoModel.from_pretrained(MODEL_NAME, use_kernels=False)
        for parent in list(self.encoder.requires_grad_(False).modules()):
            for name, layer in list(parent.named_children()):
                if name in ("query", "value"):
                    setattr(parent, name, LoRALinear(layer))
        self.head = nn.Linear(self.encoder.config.hidden_size, 2)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens, mask = self.encoder(input_ids, attention_mask)[0], attention_mask[:, :, None]
        return self.head((tokens * mask).sum(dim=1) / mask.sum(dim=1))


def tokenize_texts(texts: list[str]) -> list[dict[str, list[int]]]:
    """Return one dict per text. The estimator pads each batch, and adds the attention mask."""
    if IS_QUICK:
        return [{"input_ids": [1 + crc32(word.encode()) % 999 for word in text.split()]} for text in texts]
    from transformers import AutoTokenizer

    return [{"input_ids": ids} for ids in AutoTokenizer.from_pretrained(MODEL_NAME)(texts)["input_ids"]]


rng = np.random.default_rng(0)
topics, urgencies = rng.integers(2, size=(2, VISIT_ROWS * VISIT_COUNT))
texts = [f"{rng.choice(TOPICS[t])}, {rng.choice(URGENCIES[u])}" for t, u in zip(topics, urgencies, strict=True)]
teams = np.where(np.arange(len(texts)) // VISIT_ROWS % 2, urgencies, topics)

model = PoolClassifier(module=TicketClassifier, on_event=print)
trace = model.prequential(tokenize_texts(texts), teams)
print("Accuracy in each visit:", (trace.y_pred == teams).reshape(VISIT_COUNT, -1).mean(axis=1).round(3))

for concept in model.concepts:
    module, path = model.get_module(concept.id), f"adapter-{concept.id}.pt"
    module = getattr(module, "module", module)  # without the wrapper that adds the class prior
    adapter = {name: weights.detach() for name, weights in module.named_parameters() if weights.requires_grad}
    torch.save(adapter, path)
    assert not TicketClassifier().load_state_dict(torch.load(path), strict=False).unexpected_keys
    print(f"{path}: {sum(weights.numel() for weights in adapter.values()):,} weights")
