"""Tests of the methods that retain old classes with few or no stored rows, each against an ablation."""

import numpy as np
import pytest

from ocl_recur import PoolClassifier

DEFAULT_SEEDS = "0:4"  # read by the `average_over_seeds` fixture
INCREMENTAL_LABELS = np.concatenate([np.arange(600) % 2 + 2 * pair for pair in range(3)])  # three tasks of two classes
FIRST_TASK_LABELS, ALL_CLASS_LABELS = np.arange(200) % 2, np.arange(600) % 6


def compute_accuracy(model, sample_rows, y):
    return np.mean(model.predict_many(sample_rows(y)) == y)


def train_model(seed, method, X, y=INCREMENTAL_LABELS, memory=2000, **options):
    model = PoolClassifier(seed, method=method, memory=memory, options=options)
    model.learn_many(X, y)
    return model


def test_dgr_retains_first_task_by_generative_replay(make_row_sampler, average_over_seeds):
    def measure_recalls(seed):
        X = (sample_rows := make_row_sampler(seed))(INCREMENTAL_LABELS)
        return [
            compute_accuracy(train_model(seed, "dgr", X, replayed=replayed), sample_rows, FIRST_TASK_LABELS)
            for replayed in (32, 0)
        ]

    recall, ablated_recall = average_over_seeds(measure_recalls)
    assert recall > 0.85 and ablated_recall < 0.4


@pytest.mark.parametrize("method", ["dgr", "slda", "ranpac", "replay"])
def test_only_replay_stores_earlier_rows_in_checkpoint(method, make_row_sampler, tmp_path):
    X = make_row_sampler(0)(INCREMENTAL_LABELS)
    train_model(0, method, X).save(tmp_path / "model")
    checkpoint_bytes = (tmp_path / "model").read_bytes()
    assert any(x.tobytes() in checkpoint_bytes for x in X[:1500:50]) == (method == "replay")


def test_fearnet_retains_first_task_by_pseudorehearsal(make_row_sampler, average_over_seeds):
    def measure_recalls(seed):
        X = (sample_rows := make_row_sampler(seed))(INCREMENTAL_LABELS)
        models = [train_model(seed, "fearnet", X, sleep=200, recall=recall) for recall in (True, False)]
        assert models[0].stored_rows <= 200
        return [
            compute_accuracy(models[0], sample_rows, ALL_CLASS_LABELS),
            *(compute_accuracy(model, sample_rows, FIRST_TASK_LABELS) for model in models),
        ]

    overall_accuracy, first_task_recall, ablated_recall = average_over_seeds(measure_recalls)
    assert overall_accuracy > 0.85 and first_task_recall > 0.8 and ablated_recall < 0.4


def test_fearnet_predicts_new_class_before_consolidation(make_row_sampler, average_over_seeds):
    def measure_recalls(seed):
        y = np.r_[np.arange(520) % 4, np.arange(100) % 5]
        model = train_model(seed, "fearnet", (sample_rows := make_row_sampler(seed))(y), y)
        return compute_accuracy(model, sample_rows, np.full(100, 4)), compute_accuracy(
            model, sample_rows, np.arange(200) % 4
        )

    new_class_recall, old_class_recall = average_over_seeds(measure_recalls, seed_multiplier=3)
    assert new_class_recall > 0.65 and old_class_recall > 0.9
