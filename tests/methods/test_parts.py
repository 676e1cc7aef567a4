from itertools import pairwise, product

import numpy as np
import pytest
from river import drift
from scipy import special, stats

from ocl_recur import PoolClassifier
from ocl_recur.methods.meta_learning.rcd import compute_two_sample_p_value
from ocl_recur.methods.parts.backlog import MAX_LOOKBACK_ROWS, DelayBuffer
from ocl_recur.methods.parts.clusters import MicroClusters
from ocl_recur.methods.parts.detectors import DDM, Seed, create_detector
from ocl_recur.methods.parts.metafeatures import BEHAVIOUR_SOURCE_COUNT, STATISTIC_COUNT, compute_metafeatures
from ocl_recur.methods.parts.moments import compute_class_moments, merge_class_moments
from ocl_recur.methods.parts.run_lengths import RunLengths, RunStatistic
from ocl_recur.methods.parts.space import DIMENSION_COUNT
from ocl_recur.rows import Rows


def generate_errors(seed, *error_rates, segment_length=640):
    return np.random.default_rng(seed).random(segment_length * len(error_rates)) < np.repeat(
        error_rates, segment_length
    )


@pytest.mark.parametrize("seed", range(5))
def test_ddm_without_prior_matches_river(seed):
    detector, river_detector = DDM(prior=0), drift.binary.DDM()
    for error in generate_errors(seed, 0.2, 0.7):
        river_detector.update(bool(error))
        alarm = detector.update(np.array([error]))
        assert (alarm.drift, bool(alarm.suspects)) == (
            river_detector.drift_detected,
            alarm.drift or river_detector.warning_detected,
        )
        if alarm.drift:
            return
    pytest.fail("no drift was detected")


@pytest.mark.parametrize("name", ["ddm", "page-hinkley", "seed", drift.binary.HDDMA()], ids=str)
def test_detector_locates_increase_and_ignores_decrease(name):
    detector = create_detector(name)
    for block_count, values in enumerate(generate_errors(1, 0.3, 0.05, 0.8).reshape(-1, 16), 1):
        if (alarm := detector.update(values)).drift:
            assert 1280 < 16 * block_count < 1450 and 1260 < 16 * block_count - alarm.suspects < 1400
            return
    pytest.fail("no drift was detected")


def test_seed_keeps_exact_statistics_with_bounded_block_count():
    detector, values = Seed(risk=0.001), generate_errors(0, 0.2, segment_length=16_000)
    for block in values.reshape(-1, 16):
        detector.update(block)
    assert detector.compute_window_statistics() == pytest.approx((len(values), values.mean(), values.var()))
    assert len(detector.prefix_sums) <= Seed.MAX_BLOCKS


def test_run_length_posterior_equals_sum_over_all_segmentations():
    rng, detector, expected = np.random.default_rng(0), RunLengths(), np.zeros(11)
    values, hazards = rng.integers(2, size=10), rng.uniform(0.05, 0.5, size=10)
    for value, detector.hazard in zip(values[:, None], hazards, strict=True):
        detector.update(value)
    for is_segment_start in product([False, True], repeat=9):
        segments = [values[a:b] for a, b in pairwise([0, *np.flatnonzero(is_segment_start) + 1, 10])]
        likelihood = np.prod(
            [special.beta(segment.sum() + 1, len(segment) - segment.sum() + 1) for segment in segments]
        )
        expected[len(segments[-1])] += likelihood * np.where(is_segment_start, hazards[1:], 1 - hazards[1:]).prod()
    lengths = detector.run_statistics[RunStatistic.LENGTH].astype(int)
    actual = np.bincount(lengths, detector.run_statistics[RunStatistic.PROBABILITY])
    np.testing.assert_allclose(actual, expected / expected.sum(), atol=1e-12)


def test_delay_buffer_releases_each_row_once_during_unbounded_warning():
    buffer, released_indices = DelayBuffer(), []
    for start in range(0, 1600, 16):
        buffer.append(Rows(np.zeros((16, 1)), np.zeros(16, int), np.arange(start, start + 16)))
        released_indices += buffer.pop_pending_rows(retained_count=start).row.tolist()
        assert len(buffer.rows) <= MAX_LOOKBACK_ROWS + 16
    assert released_indices + buffer.pop_pending_rows(0).row.tolist() == list(range(1600))


def test_merged_moments_equal_batch_moments():
    rng = np.random.default_rng(0)
    points, y = rng.normal(size=(100, 3)), rng.integers(2, size=100)
    total = compute_class_moments(points[:30], y[:30])
    merge_class_moments(total, compute_class_moments(points[30:], y[30:]))
    np.testing.assert_allclose(total[1].mean, points[y == 1].mean(axis=0))
    np.testing.assert_allclose(total[1].scatter / (total[1].row_count - 1), np.cov(points[y == 1].T))


def test_two_sample_test_has_low_false_positive_rate():
    rng = np.random.default_rng(0)
    samples = (np.c_[rng.normal(size=(128, 4)), rng.integers(2, size=128)] for _ in range(200))
    assert np.mean([compute_two_sample_p_value(points[:32], points[32:]) < 0.01 for points in samples]) <= 0.03


def test_metafeatures_match_reference_statistics():
    x, y = np.random.default_rng(0).exponential(size=100), np.zeros(100, int)
    deviations, differences = x - x.mean(), np.diff(x)
    shape_statistics = [
        np.arcsinh(stats.skew(x)),
        np.log(stats.kurtosis(x, fisher=False)),
        (differences[1:] * differences[:-1] < 0).sum() / 100,
    ]
    expected = [
        x.mean(),
        x.std(),
        *shape_statistics,
        *(deviations[lag:] @ deviations[:-lag] / (deviations @ deviations) for lag in (1, 2)),
    ]
    np.testing.assert_allclose(
        compute_metafeatures(x[:, None], y, y[None])[0, BEHAVIOUR_SOURCE_COUNT * STATISTIC_COUNT :], expected
    )


def test_full_micro_clusters_cover_new_blob():
    rng, clusters = np.random.default_rng(0), MicroClusters()
    for centre in (0, 10):
        clusters.update(points := centre + rng.normal(size=(200, DIMENSION_COUNT)))
    assert np.exp(clusters.find_nearest_clusters(points)[1]).mean() < 1.2 * DIMENSION_COUNT


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("dynse", {"batch": 0}),
        ("learnpp-nse", {"slope": "steep"}),
        ("graphpool", {"significance": 1}),
        ("graphpool", {"voting": "no"}),
        ("cpf", {"detector": "adwin"}),
        ("rcd", {"zone": 1000}),
        ("select", {"window": 2.5}),
        ("pearl", {"margin": 2}),
        ("mdp", {"mode": "eager"}),
        ("ficsum", {"selection": ["fisher"]}),
        ("contextrac", {"context": "season"}),
        ("cprd", {"period": 0}),
        ("blpa", {"scout": "yes"}),
        ("uclust", {"tolerance": float("nan")}),
    ],
)
def test_invalid_option_raises_error_with_its_name(method, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PoolClassifier(method=method, options=options).learn_one({"x": 1.0}, 0)
