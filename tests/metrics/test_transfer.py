import numpy as np
import pytest
from pytest import approx

from ocl_recur import metrics


def test_transfer_matches_worked_example():
    R = [[0.9, 0.5, 0.4], [0.6, 0.8, 0.6], [0.95, 0.7, 0.3], [0.5, 0.55, 1.0]]
    result = metrics.transfer(R, [0, 1, 0, 2], chance=[0.5, 0.5, 0.25])
    assert result.forgetting == approx([np.nan, np.nan, 0.3, np.nan], nan_ok=True)
    assert result.backward == approx((-0.45 - 0.25) / 2)
    assert result.forward == approx((0 + 0.05) / 2)
    with pytest.raises(ValueError, match="row for each visit"):
        metrics.transfer(R, [0, 1, 3, 2])


def test_stability_takes_each_concepts_minimum_before_the_mean():
    evaluations = [[0.1, 0, 0, 0], [0.9, 0, 0, 0], [0.4, 0.8, 0, 0], [0.7, 0.2, 0.1, 0], [0.8, 0.6, 0.9, 0]]
    min_acc, wc_acc = metrics.stability(evaluations, [5, 10, 20, 25, 30], [10, 20, 30, np.inf], current=2)
    assert (min_acc, wc_acc) == approx(((0.4 + 0.2) / 2, (0.9 + 2 * 0.3) / 3))
