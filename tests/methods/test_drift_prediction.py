"""Tests of each drift predictor against `steer=False`, by detection delay and false alarms instead of accuracy."""

import numpy as np
import pytest

WARMUP_VISITS = 6  # visits after which the drift intervals have been learned
MAX_DELAY_ROWS = 150  # a change that is detected later counts as missed


@pytest.fixture(scope="session")
def make_alternating_stream(make_stream):
    """Return a function that generates a stream of two alternating concepts with opposite labels.

    In each visit after the warm-up, `flip_fraction` of the labels are flipped for `burst_rows` rows from `burst_start`.
    """

    def generate_stream(seed, lengths, burst_rows=0, flip_fraction=1.0, burst_start=200, label_noise=0.1):
        stream = make_stream(
            np.arange(len(lengths)) % 2,
            lengths,
            class_count=2,
            has_input_drift=False,
            label_noise=label_noise,
            seed=seed,
        )
        flip_offsets = np.flatnonzero(np.diff(np.floor(np.arange(burst_rows + 1) * flip_fraction)))
        for start, length in zip(np.cumsum([0, *lengths])[WARMUP_VISITS:], lengths[WARMUP_VISITS:], strict=False):
            if burst_start + burst_rows < length - 50:
                stream.y[start + burst_start + flip_offsets] ^= 1
        return stream

    return generate_stream


@pytest.fixture(scope="session")
def measure_steering_savings(run_method):
    """Return a function for the reduction by `steer`, after the warm-up, in median delay and false alarms per visit."""

    def measure_detection(run, stream):
        change_rows = np.flatnonzero(np.diff(stream.concept, prepend=-1))[WARMUP_VISITS:]
        alarm_rows = np.array([*sorted({event.row for event in run.switch_events}), len(stream.y) + 1000])
        delays = np.minimum(alarm_rows[np.searchsorted(alarm_rows, change_rows)] - change_rows, MAX_DELAY_ROWS)
        false_alarm_count = (alarm_rows[:-1] >= change_rows[0]).sum() - (delays < MAX_DELAY_ROWS).sum()
        return np.median(delays), false_alarm_count / len(change_rows)

    def compute_savings(method, stream, **options):
        return np.subtract(
            *(measure_detection(run_method(method, stream, steer=steer, **options), stream) for steer in (False, True))
        )

    return compute_savings


@pytest.mark.parametrize(("method", "burst_rows"), [("pccf", 16), ("blpa", 8)])
def test_error_burst_is_ignored_when_no_change_is_predicted(
    method, burst_rows, make_alternating_stream, measure_steering_savings, average_over_seeds
):
    delay_reduction, false_alarm_reduction = average_over_seeds(
        lambda seed: measure_steering_savings(
            method, make_alternating_stream(seed, [400] * 14, burst_rows), scout=False
        ),
        seed_multiplier=2,
    )
    assert false_alarm_reduction > 0.05 and delay_reduction > -8


def test_pccf_detects_unpredicted_change_after_timeout(make_alternating_stream, run_method, average_over_seeds):
    def measure_delay(seed):
        run = run_method("pccf", make_alternating_stream(seed, [400] * 5 + [200, 150]), scout=False)
        return run.switch_events[-1].row - 2200

    assert 40 < average_over_seeds(measure_delay) < 120


def test_cprd_hazard_is_bimodal_for_two_intervals(make_alternating_stream, run_method, average_over_seeds):
    def measure_log_hazards(seed):
        run = run_method("cprd", make_alternating_stream(seed, [200, 600] * 3 + [200, 600, 400, 100]), scout=False)
        return np.log([event.evidence["hazard"] for event in run.switch_events[-3:]])

    short_hazard, long_hazard, intermediate_hazard = average_over_seeds(measure_log_hazards)
    assert min(short_hazard, long_hazard) > intermediate_hazard + 2


def test_cprd_hazard_peaks_at_phase_of_period(make_alternating_stream, run_method, average_over_seeds):
    """The second-to-last change is in phase, but follows an interval that has not occurred before."""

    def measure_log_hazards(seed):
        run = run_method("cprd", make_alternating_stream(seed, [300] * 5 + [600, 150, 100]), period=300, scout=False)
        return np.log([event.evidence["hazard"] for event in run.switch_events[-2:]])

    in_phase_hazard, out_of_phase_hazard = average_over_seeds(measure_log_hazards)
    assert in_phase_hazard > out_of_phase_hazard + 2


def test_proseed_reduces_false_alarms_when_no_change_is_predicted(
    make_alternating_stream, measure_steering_savings, average_over_seeds
):
    delay_reduction, false_alarm_reduction = average_over_seeds(
        lambda seed: measure_steering_savings(
            "proseed", make_alternating_stream(seed, [500] * 13, 120, flip_fraction=0.3), scout=False
        ),
        seed_multiplier=2,
    )
    assert false_alarm_reduction > 0.05 and delay_reduction > -8


def test_prochange_detects_changed_correlations_without_labels(make_stream, run_method, average_over_seeds):
    """Each feature keeps its marginal distribution. The threshold is lowest at a predicted change."""

    def measure_detection(seed):
        X, _, concept, _ = stream = make_stream([0, 1] * 3, visit_rows=[500] * 4 + [1000, 300], seed=seed)
        X[:] = np.random.default_rng(seed).normal(size=X.shape)
        X[:, 4:] = np.where(concept[:, None], X[:, :4], X[:, 3::-1]) + 0.3 * X[:, 4:]
        run = run_method("prochange", stream, label_fraction=0)
        thresholds = [event.evidence["threshold"] for event in run.switch_events] or [2]
        return len(run.get_events("devolve")), len(run.model.concepts), min(thresholds), max(thresholds)

    recurrence_count, concept_count, min_threshold, max_threshold = average_over_seeds(
        measure_detection, seed_multiplier=2
    )
    assert recurrence_count > 2 and concept_count < 3 and 1.5 <= min_threshold < 1.8 and max_threshold > 2


def test_mdp_reduces_false_alarms_when_metadata_differ_from_past_drifts(
    make_alternating_stream, measure_steering_savings, average_over_seeds
):
    """The changes occur at random times, and each follows a run of rows of a single class."""

    def measure_savings(seed):
        lengths = np.random.default_rng(seed).integers(400, 600, size=14).tolist()
        X, y, concept, _ = stream = make_alternating_stream(seed, lengths, 60, flip_fraction=0.4, burst_start=150)
        for end in np.cumsum(lengths):
            class_0_indices = np.flatnonzero((concept == concept[end - 1]) & (y == 0))[:64]
            X[end - 64 : end], y[end - 64 : end] = X[class_0_indices], 0
            X[end : end + 32] = X[np.flatnonzero(y[end:] == 0)[:32] + end] if end < len(y) else 0
            y[end : end + 32] = 0
        return measure_steering_savings("mdp", stream, scout=False)

    delay_reduction, false_alarm_reduction = average_over_seeds(measure_savings)
    assert false_alarm_reduction > 0.2 and delay_reduction > -8


def test_mm_prec_switches_early_after_precursor_pattern(make_stream, measure_steering_savings, average_over_seeds):
    def measure_savings(seed):
        X, _, concept, _ = stream = make_stream([0, 1, 2] * 5, visit_rows=200, has_input_drift=False, seed=seed)
        for start in range(200, len(X), 200):
            X[start - 24 : start, concept[start]] += 3
        return measure_steering_savings("mm-prec", stream, scout=False)

    delay_reduction, false_alarm_reduction = average_over_seeds(measure_savings, seed_multiplier=3)
    assert delay_reduction > 3 and false_alarm_reduction > -0.2


def test_nacre_reduces_delay_on_higher_order_interval_cycle(
    make_alternating_stream, measure_steering_savings, average_over_seeds
):
    """The labels are noisy, since the detector would otherwise need only one block."""
    delay_reduction, false_alarm_reduction = average_over_seeds(
        lambda seed: measure_steering_savings(
            "nacre", make_alternating_stream(seed, [200, 200, 500] * 4, label_noise=0.4), members=1
        ),
        seed_multiplier=3,
    )
    assert delay_reduction > 2 and false_alarm_reduction > -0.2


def test_nacre_is_no_worse_on_random_intervals(make_alternating_stream, measure_steering_savings, average_over_seeds):
    def measure_savings(seed):
        lengths = np.random.default_rng(seed).integers(150, 400, size=12).tolist()
        return measure_steering_savings("nacre", make_alternating_stream(seed, lengths), members=1)

    delay_reduction, false_alarm_reduction = average_over_seeds(measure_savings)
    assert delay_reduction > -8 and false_alarm_reduction > -0.2
