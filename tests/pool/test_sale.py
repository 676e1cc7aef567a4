"""The paper's example: a sale changes the label of one class in fifty, a new class appears, and the sale ends."""

import numpy as np
import pytest

from ocl_recur import PoolClassifier
from ocl_recur.streams import load_scenario

SALE_END_ROW, PRODUCT, NEW_PRODUCT, SEEDS = 9000, 0, 48, range(8)


def evaluate_after_sale(method, seed):
    """Return the product's errors in 30 rows, the new product's accuracy, and whether concept 0 was reactivated."""
    X, y, _ = load_scenario("sale", seed).arrays()
    trace = PoolClassifier(method=method).prequential(X, y)
    product_correct, new_product_correct = (
        (trace.y_pred == y)[SALE_END_ROW:][y[SALE_END_ROW:] == label][:30] for label in (PRODUCT, NEW_PRODUCT)
    )
    reactivated_ids = [event.target for event in trace.events if event.kind == "devolve" and event.row >= SALE_END_ROW]
    return np.sum(~product_correct), new_product_correct.mean(), reactivated_ids[:1] == [0]


@pytest.fixture(scope="module")
def pool_results():
    return np.mean([evaluate_after_sale("pool", seed) for seed in SEEDS], axis=0)


def test_pool_restores_stored_concept_and_retains_new_class(pool_results):
    assert pool_results[2] >= 0.75 and pool_results[1] > 0.9


@pytest.mark.parametrize("baseline", ["finetune", "replay"])
def test_pool_makes_fewer_errors_than_baseline(pool_results, baseline):
    assert pool_results[0] < 0.7 * np.mean([evaluate_after_sale(baseline, seed)[0] for seed in SEEDS])
