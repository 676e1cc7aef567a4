import pytest
import torch
from torch import nn

from ocl_recur.networks.torch.weight_swapping import swap_tensor_data


def test_swap_restores_original_data_after_exception():
    layer, X = nn.Linear(2, 1, bias=False), torch.ones(1, 2)
    expected = layer(X)
    with pytest.raises(KeyboardInterrupt), swap_tensor_data([layer.weight], [torch.full((1, 2), 3.0)]):
        assert layer(X).item() == 6
        raise KeyboardInterrupt
    assert torch.equal(layer(X), expected)
