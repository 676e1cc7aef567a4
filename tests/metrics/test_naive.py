from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from ocl_recur import metrics
from ocl_recur.metrics.naive import compute_sortedness


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([0, 1, 2, None]), st.integers(0, 6)), min_size=1, max_size=30), st.booleans())
def test_baselines_use_only_arrived_labels(rows, has_constant_delay):
    y, delay = [label for label, _ in rows], [rows[0][1] if has_constant_delay else row_delay for _, row_delay in rows]
    lowest_class = min((label for label in y if label is not None), default=None)
    counts, majority_class, latest_row, arrived_labels, expected = Counter(), lowest_class, -1, [], []
    for t in range(len(y)):
        last_label = y[latest_row] if arrived_labels else None
        expected.append(
            (
                lowest_class if last_label is None else last_label,
                majority_class,
                last_label,
                np.mean(arrived_labels) if arrived_labels else None,
            )
        )
        for row in range(t + 1):
            if row + delay[row] == t and y[row] is not None:
                counts[y[row]] += 1
                majority_class = y[row] if counts[y[row]] > counts[majority_class] else majority_class
                latest_row = max(latest_row, row)
                arrived_labels.append(y[row])
    expected_no_change, expected_majority, expected_last, expected_mean = zip(*expected, strict=True)
    delay = delay[0] if has_constant_delay else delay
    assert metrics.no_change(y, delay).tolist() == list(expected_no_change)
    assert metrics.majority(y, delay).tolist() == list(expected_majority)
    np.testing.assert_allclose(metrics.last_target(y, delay), np.array(expected_last, float))
    np.testing.assert_allclose(metrics.mean_target(y, delay), np.array(expected_mean, float))


@pytest.mark.parametrize("delay", [-1, 1.5, [1, 2]])
def test_invalid_delay_raises_error(delay):
    with pytest.raises(ValueError, match="delay"):
        metrics.no_change([0, 1, 0], delay)


def test_relative_scores_favour_better_system():
    y = np.arange(4000) % 2
    a, b = np.where(np.arange(4000) % 10 == 0, 1 - y, y), np.where(np.arange(4000) % 5 == 0, 1 - y, y)
    assert metrics.q_statistic(y, a, b)[-1] == approx(np.log(2))
    assert metrics.cumulative_gain(y, a, b, every=1000) == approx(0.4)
    assert metrics.cumulative_gain(y, b, a, every=1000, score="kappa") == approx(-0.8)
    assert metrics.cumulative_gain(y[:1500], a[:1500], b[:1500], every=1000) == approx(0.15)


def test_sortedness_distinguishes_sorted_rows_from_shuffled_rows_and_long_runs():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=3000)
    assert compute_sortedness(np.sort(y)) == 1
    assert abs(compute_sortedness(y)) < 0.1
    assert compute_sortedness(y[:300].repeat(10)) < 0.95
    assert np.isnan([compute_sortedness([0, 0, 1, 1]), compute_sortedness([1] * 50)]).all()
