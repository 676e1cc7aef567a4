import pytest
import torch

from ocl_recur.networks.torch.architectures import ARCHITECTURES


@pytest.mark.parametrize(
    ("name", "weight_count"), [("resnet18", 11_220_132), ("slim-resnet18", 1_109_240), ("small-cnn", 106_372)]
)
def test_architecture_has_published_size_and_takes_any_image_shape(name, weight_count):
    module = ARCHITECTURES[name](100)
    assert module(torch.zeros(2, 3, 32, 32)).shape == (2, 100)
    assert sum(parameter.numel() for parameter in module.parameters()) == weight_count
    assert ARCHITECTURES[name](3)(torch.zeros(2, 1, 5, 9)).shape == (2, 3)
