"""Tests of CDCMS's three uses of the model space: recovery, the diverse ensemble, and the repository's replacement."""

import numpy as np
import pytest

from ocl_recur.rows import Rows


def test_models_of_recurring_concept_are_recovered_and_no_others(make_stream, run_method, average_over_seeds):
    def measure_recovery(seed):
        stream = make_stream([0, 1, 0], visit_rows=[500, 400, 230], class_count=16, feature_count=16, std=1, seed=seed)
        run, ablated_run = (run_method("cdcms", stream, recall=recall) for recall in (True, False))
        first_id_of_concept_1, recoveries = run.get_events("evolve")[0].target, run.get_events("devolve")
        is_from_concept_0 = [event.target < first_id_of_concept_1 for event in recoveries if event.row > 900]
        return (
            bool(is_from_concept_0) and all(is_from_concept_0),
            any(500 < event.row < 900 for event in recoveries),
            run.is_correct[-96:].mean() - ablated_run.is_correct[-96:].mean(),
        )

    correct_recovery_rate, new_concept_recovery_rate, gain = average_over_seeds(measure_recovery)
    assert correct_recovery_rate > 0.5 > new_concept_recovery_rate and gain > 0.01


def test_diverse_ensemble_has_one_model_per_cluster_and_predicts_recurring_concept(
    create_method, make_stream, average_over_seeds
):
    def measure_diverse_ensemble(seed):
        X, y, *_ = make_stream([0, 1, 0], visit_rows=[700, 700, 300], class_count=16, feature_count=16, seed=seed)
        method = create_method("cdcms", seed)
        method.learn(Rows(X[:1450], y[:1450], np.arange(1450)))
        model_counts = len(method.frozen_members), len(method.stored_members)
        accuracy = np.mean(method.predict(X[1450:]).argmax(axis=1) == y[1450:])
        method.frozen_members = []
        return *model_counts, accuracy - np.mean(method.predict(X[1450:]).argmax(axis=1) == y[1450:])

    frozen_count, stored_count, gain = average_over_seeds(measure_diverse_ensemble)
    assert 3 < frozen_count < stored_count / 2 and gain > 0.1


@pytest.mark.parametrize(
    ("new_error_pattern", "new_row_count", "expected_ids"),
    [([0, 0, 1, 1], 200, [0, 2]), ([0, 0, 1, 1], 100, [0, 1]), ([0, 1, 1, 0], 200, [0, 1])],
    ids=["similar and more trained", "similar and equally trained", "dissimilar"],
)
def test_full_repository_replaces_only_a_similar_less_trained_model(
    new_error_pattern, new_row_count, expected_ids, create_method
):
    method = create_method("cdcms", members=1, max_concepts=2)
    method.next_member_id = 0
    method.delay_buffer.append(Rows(np.zeros((96, 1)), np.zeros(96, int), np.arange(96)))
    errors = np.tile([[0, 1, 0, 1], [0, 0, 1, 1], new_error_pattern], 24).T
    method.compute_errors = lambda members, rows: errors[:, [member.id for member in members]]
    for row_count in (50, 100, new_row_count):
        member = method.create_member()
        member.model.row_count = row_count
        method.store_member(member)
    assert [member.id for member in method.stored_members] == expected_ids
