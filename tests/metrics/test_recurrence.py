import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from ocl_recur import metrics
from ocl_recur.metrics import recurrence

NAN = np.nan


def approx_with_nan(values):
    return approx(values, nan_ok=True)


def test_recurrences_match_worked_example():
    result = metrics.recurrences("AAAABBAAAABBAA", [1, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 1, 1, 1])
    assert result.concept.tolist() == list("ABABA")
    assert (result.visit.tolist(), result.start.tolist()) == ([1, 1, 2, 2, 3], [0, 4, 6, 10, 12])
    assert result.score.value == approx_with_nan([0.75, 0.5, 0.5, 1, 1])
    assert result.forgetting.value == approx_with_nan([NAN, NAN, 0.25, -0.5, -0.25])
    assert result.return_drop.value == approx_with_nan([NAN, NAN, 0.25, -0.5, -0.5])
    assert result.censored.tolist() == [False, False, True, False, False]


def test_entry_exit_and_recovery_after_step_change():
    hits = np.ones(900)
    hits[:200], hits[600:630] = 0, 0
    result = metrics.recurrences(np.repeat([0, 1, 0], 300), hits)
    assert (result.entry.value[2], result.exit.value[0]) == (0.7, 1)
    assert result.return_drop.value[2] == approx(0.3)
    assert 0 < result.return_drop.low[2] < 0.2 and 0.4 < result.return_drop.high[2] < 0.9  # one burst of errors
    assert result.recovery == approx_with_nan([NAN, NAN, 30])


def test_higher_regression_error_counts_as_worse():
    errors = np.ones(900)
    errors[600:640] = 6
    result = metrics.recurrences(np.repeat([0, 1, 0], 300), errors, regression=True)
    assert (result.forgetting.value[2], result.return_drop.value[2], result.recovery[2]) == approx((2 / 3, 2, 40))


def test_unlabelled_rows_count_towards_recovery_time_but_not_scores():
    hits = np.where(np.arange(3000) % 10, NAN, 1)
    hits[1000:2000], hits[2000:2200:10] = NAN, 0
    result = metrics.recurrences(np.repeat([0, 1, 0], 1000), hits)
    assert result.score.value == approx_with_nan([1, NAN, 0.8])
    assert result.recovery[2] == 200


def test_row_with_unknown_concept_does_not_start_visit():
    result = metrics.visits([None, "a", None, "a", "b", None])
    assert (result.concept.tolist(), result.start.tolist(), result.rows.tolist()) == (["a", "b"], [0, 4], [4, 2])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.sampled_from([0, 1, 1, NAN]), min_size=1)), min_size=1))
def test_recovery_matches_brute_force_search(runs):
    concepts = [concept for concept, hits in runs for _ in hits]
    hits = np.array([hit for _, visit_hits in runs for hit in visit_hits], float)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recurrence, "SEARCH_BLOCK_ROWS", 7)
        result = metrics.recurrences(concepts, hits, window=4, margin=0.1)
    exit_scores = {}
    for i, concept in enumerate(result.concept.tolist()):
        visit_hits = hits[result.start[i] :][: result.rows[i]]
        labelled_indices = np.flatnonzero(~np.isnan(visit_hits))
        visit_hits, window_size, threshold = (
            visit_hits[labelled_indices],
            min(4, len(labelled_indices)),
            exit_scores.get(concept, NAN) - 0.1 - 1e-12,
        )
        starts = range(len(visit_hits) - window_size + 1) if window_size else ()
        recoveries = [
            labelled_indices[j] - labelled_indices[0]
            for j in starts
            if visit_hits[j] >= threshold and visit_hits[j : j + window_size].mean() >= threshold
        ]
        assert result.recovery[i] == approx_with_nan(recoveries[0] if recoveries else NAN)
        exit_scores[concept] = visit_hits[-100:].mean() if len(visit_hits) else NAN


def test_model_reset_at_each_change_has_worst_return_drop_and_recovery():
    from river import naive_bayes

    rng = np.random.default_rng(0)
    concepts, X = np.tile([0, 1], 6).repeat(300), rng.integers(30, size=3600)
    y = rng.integers(4, size=(2, 30))[concepts, X]

    def compute_intervals(retained_concepts):
        models, predictions = {}, []
        for t, (x, label, concept) in enumerate(zip(X.tolist(), y.tolist(), concepts.tolist(), strict=True)):
            if t % 300 == 0 and not (concept in retained_concepts and concept in models):
                models[concept] = naive_bayes.MultinomialNB(alpha=0.01)
            predictions.append(models[concept].predict_one({x: 1}))
            models[concept].learn_one({x: 1}, label)
        result = metrics.recurrences(concepts, metrics.hits(y, predictions))
        return [
            metrics.mean_interval(values)
            for values in (result.forgetting.value, result.return_drop.value, result.least_recovery)
        ]

    always_reset, half_reset, never_reset = compute_intervals(()), compute_intervals((0,)), compute_intervals((0, 1))
    assert always_reset[0][0] < 0.03, "forgetting alone does not detect the resets"
    for metric_index in (1, 2):
        assert always_reset[metric_index][0] > half_reset[metric_index][0] > never_reset[metric_index][0]
        assert always_reset[metric_index][1] > never_reset[metric_index][2], "the intervals must not overlap"
    assert always_reset[1][0] > 0.15 and abs(never_reset[1][0]) < 0.01
