"""A CNN of your own in the pool: images of bars, under two labelling rules that alternate."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ocl_recur import PoolClassifier, load

IMAGE_SIZE, CLASS_COUNT = 8, 4
ROWS_PER_VISIT = 600 if "--quick" in sys.argv else 2000


def create_module() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.LazyLinear(CLASS_COUNT),
    )


def create_optimizer(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameters, lr=5e-3)


# Each image has one bright line. Its label is the line's height, counted from the top or from the bottom.
rng = np.random.default_rng(0)
height = rng.integers(CLASS_COUNT, size=4 * ROWS_PER_VISIT)
images = rng.normal(size=(len(height), 1, IMAGE_SIZE, IMAGE_SIZE))
images[np.arange(len(height)), 0, 2 * height] += 2
is_from_bottom = np.repeat([False, True, False, True], ROWS_PER_VISIT)
labels = np.where(is_from_bottom, CLASS_COUNT - 1 - height, height)

for method in ("replay", "pool"):
    model = PoolClassifier(module=create_module, optimizer=create_optimizer, method=method)
    trace = model.prequential(torch.tensor(images), labels)
    accuracies = (trace.y_pred == labels).reshape(4, ROWS_PER_VISIT).mean(axis=1)
    print(f"{method:6}  accuracy by visit: {accuracies.round(2)}")
for event in trace.events:
    print(f"row {event.row}: {event.kind}, to concept {event.target}")

# A checkpoint holds no code, so `load` needs the two functions again.
with tempfile.TemporaryDirectory() as directory:
    model.save(Path(directory, "bars.safetensors"))
    restored = load(Path(directory, "bars.safetensors"), module=create_module, optimizer=create_optimizer)
print("the last images:", restored.predict_many(images[-8:]), "and their labels:", labels[-8:])
