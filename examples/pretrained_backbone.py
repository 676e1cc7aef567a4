"""A frozen, pretrained ResNet in the pool. Each concept has its own last layer, and all share one backbone.

Needs `pip install timm scikit-learn`, and downloads timm/resnet18.a1_in1k (47 MB). With `--quick` it downloads nothing:
it runs torchvision's ResNet, with random weights, on a few rows.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

from ocl_recur import PoolClassifier

IS_QUICK = "--quick" in sys.argv
VISIT_COUNT = 3
ROWS_PER_VISIT = 20 if IS_QUICK else 599  # the data set has 1,797 rows
IMAGE_SIZE = 32 if IS_QUICK else 64  # pixels


def create_backbone() -> nn.Module:
    """Return a ResNet-18 that maps images to 512 features."""
    if IS_QUICK:
        import torchvision

        resnet = torchvision.models.resnet18()
        resnet.fc = nn.Identity()
        return resnet
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)


class DigitClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = create_backbone().requires_grad_(False)
        self.head = nn.Sequential(nn.BatchNorm1d(512), nn.Linear(512, 10))

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        # Upsampled here, so that the replay buffer stores the 8 × 8 originals, whose pixels range from 0 to 16.
        images = nn.functional.interpolate(digits[:, None] / 4 - 2, size=IMAGE_SIZE, mode="bilinear")
        return self.head(self.backbone(images.expand(-1, 3, -1, -1)))


# In the middle visit, digit d has the label (d + 1) % 10.
digits = load_digits()
order = np.random.default_rng(0).permutation(len(digits.target))[: VISIT_COUNT * ROWS_PER_VISIT]
X, y = digits.images[order], (digits.target[order] + np.repeat([0, 1, 0], ROWS_PER_VISIT)) % 10

model = PoolClassifier(module=DigitClassifier)
trace = model.prequential(X, y)
print("accuracy by visit:", (trace.y_pred == y).reshape(VISIT_COUNT, ROWS_PER_VISIT).mean(axis=1).round(2))
for event in trace.events:
    print(f"row {event.row}: {event.kind}, to concept {event.target}")

with tempfile.TemporaryDirectory() as directory:
    model.save(path := Path(directory, "digits.safetensors"))
    print(f"checkpoint: {path.stat().st_size / 1e6:.1f} MB")
