import numpy as np
from pytest import approx

from ocl_recur import metrics


def test_detection_matches_worked_example():
    result = metrics.detection([1000, 2000], [500, 1050, 1100, 2300, 2900], max_delay=200)
    assert (result.true_positives, result.false_positives, result.misses, result.delay) == (1, 4, 1, 50)
    assert (result.precision, result.recall, result.f1) == approx((0.2, 0.5, 2 / 7))
    assert (result.false_positive_share, result.false_negative_share, result.mean_delay) == (0.6, 0, 175)


def test_detection_assigns_one_alarm_to_one_change():
    result = metrics.detection([100, 120], [130])
    assert (result.true_positives, result.misses, result.delay, result.false_negative_share) == (1, 1, 10, 0.5)
    without_alarms = metrics.detection([100], [])
    assert (without_alarms.recall, without_alarms.f1) == (0, 0) and np.isnan(
        [without_alarms.precision, without_alarms.delay]
    ).all()
