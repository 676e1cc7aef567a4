import numpy as np
import pytest

from ocl_recur.concepts.budget import distribute_capacity
from ocl_recur.concepts.buffers import FifoBuffer


@pytest.mark.parametrize(
    ("total_capacity", "weights", "expected"),
    [(100, [1, 1, 1], [33, 33, 33]), (100, [3, 1], [75, 25]), (10, [99, 1], [9, 1]), (-5, [1], [1]), (100, [], [])],
)
def test_capacity_is_proportional_to_weights_and_at_least_one_row(total_capacity, weights, expected):
    buffers = [FifoBuffer(50) for _ in weights]
    distribute_capacity(buffers, total_capacity, np.array(weights, float))
    assert [buffer.capacity for buffer in buffers] == expected
