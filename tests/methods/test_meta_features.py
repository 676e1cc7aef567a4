"""Tests of each meta-feature method's defining mechanism, compared with an ablation where there is one."""

import copy

import numpy as np
import pytest

from ocl_recur.methods.meta_features.select import SELeCT


@pytest.mark.parametrize("method", ["ficsum", "select"])
def test_fingerprints_separate_concepts_that_differ_only_in_autocorrelation(
    method, make_stream, run_method, average_over_seeds
):
    def measure_context_f1(seed):
        X, y, concept, _ = stream = make_stream([0, 1] * 2, visit_rows=600, class_count=2, feature_count=4, seed=seed)
        X[:] = np.random.default_rng(seed).normal(size=X.shape)
        for t in np.flatnonzero(concept):
            X[t, 1:3] = -0.8 * X[t - 1, 1:3] + 0.6 * X[t, 1:3]
        y[:] = X[:, 0] > 0
        return run_method(method, stream, scout=False).context_f1

    assert (
        average_over_seeds(measure_context_f1, seed_multiplier=2) > 0.72
    )  # a single concept for the whole stream scores 0.67


def test_ficsum_feature_selection_improves_context_f1(make_stream, run_method, average_over_seeds):
    def measure_context_f1(seed):
        stream = make_stream(
            [0, 1] * 3, visit_rows=500, class_count=2, feature_count=32, std=2, has_input_drift=False, seed=seed
        )
        selections = ("mutual-information", "fisher", "none")
        return [run_method("ficsum", stream, selection=selection, scout=False).context_f1 for selection in selections]

    mutual_information_f1, fisher_f1, unweighted_f1 = average_over_seeds(measure_context_f1, seed_multiplier=2)
    assert min(mutual_information_f1, fisher_f1) > unweighted_f1


def test_select_prior_favours_frequent_transition(make_stream, run_method, average_over_seeds):
    def measure_posteriors(seed):
        run = run_method("select", make_stream([0, 1, 2, 3] * 2 + [0, 1, 0], visit_rows=300, seed=seed), scout=False)
        recurrences = [(event.row, event.evidence["posterior"]) for event in run.get_events("devolve")]
        return max(posterior for row, posterior in recurrences if row < 3000), recurrences[-1][1]

    frequent_posterior, unseen_posterior = average_over_seeds(measure_posteriors)
    assert frequent_posterior > 0.8 and unseen_posterior < 0.75  # the minimum prior is 0.7


class DuplicatingSELeCT(SELeCT):
    """Stores a duplicate of its first state."""

    def open_concept(self, since, model=None, **evidence):
        if len(self.pool) == 1:
            self.store.create_concept(*copy.deepcopy((self.active_concept.model, self.active_concept.profile)))
        super().open_concept(since, model, **evidence)


def test_select_merges_states_with_correlated_likelihoods(make_stream, run_method, average_over_seeds):
    def is_duplicate_merged(seed):
        run = run_method(DuplicatingSELeCT, make_stream([0, 1] * 3, visit_rows=500, seed=seed), scout=False)
        return {0, 1} in [{event.source, event.target} for event in run.events if "correlation" in event.evidence]

    assert average_over_seeds(is_duplicate_merged) > 0.3
