"""Tests of each clustering method's defining mechanism, compared with an ablation where there is one."""

import numpy as np
import pandas as pd
import pytest
from river.tree import HoeffdingTreeClassifier

from ocl_recur import PoolClassifier, metrics
from ocl_recur.methods.parts.detectors import PageHinkley


def test_ccp_separates_concepts_that_differ_only_in_class_variance(make_stream, run_method, average_over_seeds):
    def measure_context_f1(seed):
        X, y, concept, _ = stream = make_stream(
            [0, 1] * 2, visit_rows=512, class_count=2, has_input_drift=False, label_noise=0, seed=seed
        )
        X[:] = np.random.default_rng(seed).normal(size=X.shape) * np.where(y == concept, 1, 2)[:, None]
        return run_method("ccp", stream, scout=False).context_f1

    assert average_over_seeds(measure_context_f1) > 0.78  # a single concept for the whole stream scores 0.67


def test_escr_tracks_concepts_with_too_few_labels_for_supervised_detection(make_stream, run_method, average_over_seeds):
    def measure_context_f1(seed):
        stream = make_stream([0, 1, 2] * 2, visit_rows=600, feature_count=32, std=0.9, seed=seed)
        return [run_method(method, stream, label_fraction=0.05, scout=False).context_f1 for method in ("escr", "cpf")]

    escr_f1, supervised_f1 = average_over_seeds(measure_context_f1)
    assert escr_f1 > 0.75 and escr_f1 > supervised_f1 + 0.15


def test_escr_detects_label_only_drift(make_stream, run_method, average_over_seeds):
    def measure_context_f1(seed):
        return run_method("escr", make_stream([0, 1] * 2, has_input_drift=False, seed=seed), scout=False).context_f1

    assert average_over_seeds(measure_context_f1) > 0.8


def test_escr_detects_novel_class_and_learns_it_from_one_label(make_stream, average_over_seeds):
    def measure_detection_and_recall(seed):
        X, y, *_ = make_stream([0], visit_rows=1300, class_count=5, feature_count=16, label_noise=0, seed=seed)
        is_included = (y < 4) | (np.arange(len(y)) >= 1000)
        X, y = X[is_included], y[is_included]
        novel_indices = np.flatnonzero(y == 4)
        partial_y = np.where(y == 4, None, y)
        partial_y[novel_indices[20]] = 4
        results = []
        for novelty in (True, False):
            model = PoolClassifier(seed, method="escr", options={"novelty": novelty})
            event_rows = [event.row for event in model.prequential(X, partial_y).events if event.kind == "novel"]
            is_detected = len(event_rows) == 1 and novel_indices[0] < event_rows[0]
            results += [is_detected, np.mean(model.predict_many(X[novel_indices]) == 4)]
        return results

    detection_rate, recall, ablated_detection_rate, ablated_recall = average_over_seeds(
        measure_detection_and_recall, seed_multiplier=3
    )
    assert detection_rate > 0.5 and not ablated_detection_rate and recall > ablated_recall + 0.15


@pytest.mark.parametrize("method", ["uclust", "redlla"])
def test_recurring_concepts_are_recognized_without_labels(method, make_stream, run_method, average_over_seeds):
    def measure_recognition(seed):
        X, _, concept, _ = stream = make_stream(
            [0, 1, 2] * 2, visit_rows=500, class_count=2, feature_count=16, seed=seed
        )
        run = run_method(method, stream, label_fraction=0)
        is_identified = [
            run.model.identify(X[concept == k][-64:]) == run.predicted_concepts[concept == k][-1] for k in range(3)
        ]
        return run.context_f1, len(run.model.concepts), np.mean(is_identified)

    context_f1, concept_count, identification_rate = average_over_seeds(measure_recognition)
    assert context_f1 > 0.72 and concept_count < 4.5 and identification_rate > 0.6


@pytest.mark.parametrize("method", ["uclust", "escr", "redlla"])
def test_delayed_label_trains_concept_of_its_row(method, make_stream, run_method, average_over_seeds):
    def measure_min_accuracy(seed):
        X, y, concept, _ = stream = make_stream([0, 1, 0], feature_count=16, seed=seed)
        run = run_method(method, stream, delay=400, scout=False)
        return min(
            run.compute_accuracy(X[concept == k], y[concept == k], run.predicted_concepts[400 * k + 399])
            for k in range(2)
        )

    assert average_over_seeds(measure_min_accuracy) > 0.8


def test_redlla_label_propagation_is_used_and_does_not_lower_accuracy(make_stream, run_method, average_over_seeds):
    """The manual states that it gives no clear gain either."""

    def measure_propagation_effect(seed):
        stream = make_stream([0], visit_rows=1500, feature_count=32, std=1.5, label_noise=0, seed=seed)
        run, ablated_run = (
            run_method("redlla", stream, label_fraction=0.1, propagate=propagate, scout=False)
            for propagate in (True, False)
        )
        return run.second_half_accuracy - ablated_run.second_half_accuracy, (
            run.is_correct != ablated_run.is_correct
        ).any()

    gain, changed_fraction = average_over_seeds(measure_propagation_effect, seed_multiplier=3)
    assert gain > -0.02 and changed_fraction > 0


def test_sun_is_invariant_to_category_numbering(make_stream, run_method, average_over_seeds):
    def measure_renumbering_effect(seed):
        rng, stream = (
            np.random.default_rng(seed),
            make_stream([0, 1, 0], visit_rows=300, class_count=3, label_noise=0, seed=seed),
        )
        modes = rng.integers(8, size=(2, 3, 8))[stream.concept, stream.y]
        codes = np.where(rng.random(modes.shape) < 0.2, rng.integers(8, size=modes.shape), modes)
        streams = [stream._replace(X=numbering[codes]) for numbering in (np.arange(8.0), rng.permutation(8) ** 2.0)]
        arguments = {"learner": HoeffdingTreeClassifier(nominal_attributes=list(range(8)), leaf_prediction="nb")}
        first, second = (
            run_method("sun", renumbered, label_fraction=0.2, arguments=arguments) for renumbered in streams
        )
        assert first.is_correct.tolist() == second.is_correct.tolist() and first.events == second.events
        redlla_events = [run_method("redlla", renumbered, label_fraction=0.2).events for renumbered in streams]
        return first.context_f1, redlla_events[0] != redlla_events[1]

    context_f1, redlla_differs = average_over_seeds(measure_renumbering_effect)
    assert context_f1 > 0.6 and redlla_differs > 0.5


def test_contextrac_selects_by_context_when_warning_window_is_short(make_stream, average_over_seeds):
    def measure_context_f1_gains(seed):
        X, y, concept, _ = make_stream(
            [0, 1, 2, 3] * 3, visit_rows=200, has_input_drift=False, label_noise=0.4, seed=seed
        )
        seasons, scores = np.array(["spring", "summer", "autumn", "winter"])[concept], []
        for weight, column in [(0.5, seasons), (0, seasons), (0.5, np.random.default_rng(seed).permutation(seasons))]:
            options = {"context": ["season"], "weight": weight, "zone": 4, "scout": False}
            model = PoolClassifier(seed, method="contextrac", options=options, detector=PageHinkley(threshold=3))
            trace = model.prequential(pd.DataFrame(X).assign(season=column), y)
            scores.append(metrics.context_f1(concept, trace.concept))
        return scores[0] - np.array(scores[1:])

    gain_over_no_context, gain_over_shuffled = average_over_seeds(measure_context_f1_gains, seed_multiplier=3)
    # The gain over no context is too small to be significant.
    assert gain_over_shuffled > 0.03 and gain_over_no_context > -0.06


def test_contextrac_warns_about_unknown_context_feature(make_stream, run_method):
    with pytest.warns(UserWarning, match="saeson"):
        run_method("contextrac", make_stream([0, 1], visit_rows=200), context=["saeson"])


def test_cdmse_upweights_members_of_recurring_concept(make_stream, run_method, average_over_seeds):
    def measure_gain(seed):
        stream = make_stream([0, 1] * 3, visit_rows=512, class_count=8, feature_count=16, seed=seed)
        runs = (run_method("cdmse", stream, label_fraction=0.1, recall=recall) for recall in (True, False))
        return np.subtract(*(run.second_half_accuracy for run in runs))

    assert average_over_seeds(measure_gain, seed_multiplier=3) > 0
