import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ocl_recur.concepts.buffers import BUFFER_TYPES, ClassBalancedBuffer, FifoBuffer, ReservoirSamplingBuffer
from ocl_recur.rows import Rows

for_each_buffer_type = pytest.mark.parametrize("buffer_type", BUFFER_TYPES.values())


def create_rows(y, start=0, feature_count=1, auxiliary_width=0):
    """Return rows whose values all equal their stream position, so that misaligned columns are detectable."""
    positions = np.arange(start, start + len(y))
    values = np.tile(positions[:, None], max(feature_count, auxiliary_width)).astype(float)
    return Rows(
        values[:, :feature_count],
        np.asarray(y, np.int64),
        positions,
        values[:, :auxiliary_width] if auxiliary_width else None,
    )


def fill_buffer(buffer, y, start=0, seed=0):
    rng, stream = np.random.default_rng(seed), create_rows(y, start)
    for offset in range(0, len(stream), 16):
        buffer.add(stream[offset : offset + 16], rng)
    return buffer


def test_reservoir_samples_stream_uniformly():
    positions = np.concatenate(
        [fill_buffer(ReservoirSamplingBuffer(100), np.zeros(2000), seed=seed).get_rows().row for seed in range(40)]
    )
    assert np.bincount(positions // 200) == pytest.approx([400] * 10, rel=0.15)


def test_fifo_holds_exactly_latest_rows():
    assert sorted(fill_buffer(FifoBuffer(50), np.zeros(1003)).get_rows().row) == list(range(953, 1003))


def test_class_balanced_retains_rare_class_unlike_reservoir():
    y = np.random.default_rng(0).choice(3, 5000, p=[0.9, 0.09, 0.01])
    assert np.bincount(fill_buffer(ClassBalancedBuffer(90), y).get_rows().y).tolist() == [30, 30, 30]
    assert (fill_buffer(ReservoirSamplingBuffer(90), y).get_rows().y == 2).sum() < 5


def test_class_balanced_samples_each_class_uniformly():
    positions = np.concatenate(
        [fill_buffer(ClassBalancedBuffer(101), np.arange(2000) % 2, seed=seed).get_rows().row for seed in range(20)]
    )
    assert np.bincount(positions // 500) == pytest.approx([505] * 4, rel=0.15)


def test_class_balanced_allocates_capacity_to_late_class():
    assert np.bincount(fill_buffer(ClassBalancedBuffer(40), [0] * 500 + [1] * 20).get_rows().y).tolist() == [20, 20]


@for_each_buffer_type
@settings(derandomize=True, max_examples=40, deadline=None)
@given(capacity=st.integers(1, 20), sizes=st.lists(st.integers(1, 30), min_size=1, max_size=6))
def test_rows_stay_intact_and_within_capacity(buffer_type, capacity, sizes):
    buffer, rng, start = buffer_type(capacity), np.random.default_rng(0), 0
    for size in sizes:
        buffer.add(create_rows(np.arange(start, start + size) % 5, start, auxiliary_width=1), rng)
        start += size
        rows = buffer.get_rows()
        assert len(set(rows.row)) == len(buffer) == min(start, capacity)
        assert (rows.X[:, 0] == rows.row).all() and (rows.note[:, 0] == rows.row).all()
        assert (rows.y == rows.row % 5).all()
        assert set(buffer.sample(10, rng).row) <= set(rows.row)


@for_each_buffer_type
def test_older_rows_have_nan_in_columns_added_later(buffer_type):
    buffer, rng = buffer_type(10), np.random.default_rng(0)
    for start, (feature_count, auxiliary_width) in enumerate([(1, 0), (2, 1), (1, 2), (2, 0)]):
        buffer.add(create_rows([0], start, feature_count, auxiliary_width), rng)
    nan = np.nan
    np.testing.assert_array_equal(buffer.get_rows().X, [[0, nan], [1, 1], [2, nan], [3, 3]])
    np.testing.assert_array_equal(buffer.get_rows().note, [[nan, nan], [1, nan], [2, 2], [nan, nan]])


@for_each_buffer_type
def test_removed_rows_are_absent_from_buffer_and_state(buffer_type):
    buffer = fill_buffer(buffer_type(100), np.arange(120) % 2)
    expected = {row for row in buffer.get_rows().row if row < 70}
    buffer.remove_since(start_row=70)
    assert set(buffer.get_rows().row) == set(buffer.__getstate__()["storage"].row) == expected
    assert len(fill_buffer(buffer, np.arange(100) % 2, start=120)) == 100


@for_each_buffer_type
def test_copy_behaves_like_original(buffer_type):
    buffer = fill_buffer(buffer_type(100), np.arange(40) % 3)
    copied_buffer = copy.deepcopy(buffer)
    first, second = (
        fill_buffer(instance, np.arange(300) % 4, start=40).get_rows().row for instance in (buffer, copied_buffer)
    )
    assert first.tolist() == second.tolist()


def test_zero_capacity_raises():
    with pytest.raises(ValueError, match="capacity must be an integer of at least 1"):
        ReservoirSamplingBuffer(0)
