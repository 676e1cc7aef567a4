import numpy as np
import pytest
from pytest import approx
from river import evaluate, naive_bayes, utils
from river.metrics import Accuracy

from ocl_recur import metrics
from ocl_recur.metrics.river import ContextF1, Forgetting, Recovery, ReturnDrop, TraceMetric

CONCEPTS = np.tile([0, 1], 3).repeat(150).tolist()
X = np.random.default_rng(0).normal(size=900).tolist()
STREAM = [({"x": x}, (x > 0) != concept) for x, concept in zip(X, CONCEPTS, strict=True)]


@pytest.mark.parametrize(
    ("metric_class", "get_visit_values"),
    [
        (Forgetting, lambda result: result.forgetting.value),
        (ReturnDrop, lambda result: result.return_drop.value),
        (Recovery, lambda result: result.least_recovery),
    ],
)
def test_progressive_validation_matches_pure_function(metric_class, get_visit_values):
    model, predictions = naive_bayes.GaussianNB(), []
    for x, y in STREAM:
        predictions.append(model.predict_one(x))
        model.learn_one(x, y)
    # River skips the first row, which has no prediction.
    result = metrics.recurrences(CONCEPTS[1:], metrics.hits([y for _, y in STREAM[1:]], predictions[1:]))
    metric = metric_class()
    evaluate.progressive_val_score(metric.follow(STREAM, CONCEPTS), model.clone(), Accuracy() + metric)
    assert metric.get() == approx(np.nanmean(get_visit_values(result)))
    assert not metric.bigger_is_better and metric_class.__name__ in repr(metric) and np.isnan(metric.clone().get())


def test_context_f1_reads_predicted_concept_before_each_label():
    class ConceptOracle(naive_bayes.GaussianNB):
        row_count = 0
        concept = property(lambda self: CONCEPTS[self.row_count])

        def learn_one(self, x, y):
            super().learn_one(x, y)
            self.row_count += 1

    metric, model = ContextF1(), ConceptOracle()
    assert evaluate.progressive_val_score(metric.follow(STREAM, CONCEPTS, model), model, metric).get() == 1


def test_follow_with_delayed_labels_raises_error():
    metric = ReturnDrop()
    with pytest.raises(ValueError, match="not delayed"):
        evaluate.progressive_val_score(metric.follow(STREAM, CONCEPTS), naive_bayes.GaussianNB(), metric, delay=20)


def test_rolling_window_reverts_oldest_rows():
    rolling = utils.Rolling(TraceMetric, window_size=2)
    for y_pred in (0, 0, 1, 1):
        rolling.update(1, y_pred)
    assert rolling.get() == 1
