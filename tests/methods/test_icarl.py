"""Tests of iCaRL's task boundaries and of each of its mechanisms: herding, distillation and the nearest mean."""

import numpy as np
import pytest

from ocl_recur.rows import Rows

INCREMENTAL_LABELS = np.concatenate([np.arange(160) % 2 + 2 * pair for pair in range(3)])  # three tasks of two classes


@pytest.fixture(scope="module")
def train_icarl(create_method):
    def train_on_rows(seed, X, y, **options):
        method = create_method("icarl", seed, **options)
        method.learn(Rows(X, y, np.arange(len(y))))
        return method

    return train_on_rows


def embed_rows(method, X):
    embeddings = method.learner.network.compute_embeddings(method.state.network_state, X)
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def find_rows_with_logits(method):
    """Return the stream positions of the rows that were exemplars at the last boundary."""
    rows = method.exemplar_buffer.get_rows()
    return [] if rows.note is None else sorted(rows.row[~np.isnan(rows.note[:, 0])])


def test_boundary_occurs_before_new_class_while_memory_is_not_full(train_icarl, make_row_sampler):
    X, y = make_row_sampler(0)(INCREMENTAL_LABELS), INCREMENTAL_LABELS
    assert not find_rows_with_logits(train_icarl(0, X[:160], y[:160]))
    method = train_icarl(0, X[:250], y[:250])
    assert find_rows_with_logits(method) == list(range(146))  # the blocks before the one that holds row 160
    assert len(method.exemplar_buffer) == method.processed_row_count


def test_boundary_occurs_after_quarter_of_memory_without_new_class(train_icarl, make_row_sampler):
    y = np.arange(200) % 2
    method = train_icarl(0, make_row_sampler(0)(y), y, memory=400)
    assert 100 < len(find_rows_with_logits(method)) <= 100 + method.block_size


def test_herded_exemplars_approximate_class_mean_better_than_random_ones(
    train_icarl, make_row_sampler, average_over_seeds
):
    """The gain in accuracy is within the spread of the seeds, so this measures what herding minimizes."""

    def measure_mean_error(method, X, y):
        exemplars = method.exemplar_buffer.get_rows()
        exemplar_mean = embed_rows(method, exemplars.X[exemplars.y == 0][:8]).mean(axis=0)
        return np.linalg.norm(exemplar_mean - embed_rows(method, X[y == 0]).mean(axis=0))

    def measure_mean_errors(seed):
        y = np.arange(210) % 2  # the last block ends the first period
        X = make_row_sampler(seed, std=1.3)(y)
        return [
            measure_mean_error(train_icarl(seed, X, y, memory=800, herding=herding), X, y) for herding in (True, False)
        ]

    herding_error, random_error = average_over_seeds(measure_mean_errors, seed_multiplier=2)
    assert herding_error < 0.6 * random_error


def test_distillation_keeps_exemplar_logits_near_those_of_last_boundary(
    train_icarl, make_row_sampler, average_over_seeds
):
    def measure_logit_change(method):
        rows = method.exemplar_buffer.get_rows()
        logits = method.learner.network.forward([method.state.network_state], rows.X)[:, 0]
        return np.nanmean(np.square(logits[:, :2] - rows.note[:, :2]))

    def measure_logit_changes(seed):
        y = INCREMENTAL_LABELS[:320]
        X = make_row_sampler(seed)(y)
        return [measure_logit_change(train_icarl(seed, X, y, **options)) for options in ({}, {"distillation": 0})]

    logit_change, ablated_change = average_over_seeds(measure_logit_changes)
    assert logit_change < 0.5 * ablated_change


def test_predictions_follow_nearest_exemplar_mean_instead_of_last_layer(
    train_icarl, make_row_sampler, average_over_seeds
):
    def measure_predictions(seed):
        sample_rows, test_y = make_row_sampler(seed, std=1.3), np.arange(600) % 6
        method = train_icarl(seed, sample_rows(INCREMENTAL_LABELS), INCREMENTAL_LABELS, memory=24)
        test_X, exemplars = sample_rows(test_y), method.exemplar_buffer.get_rows()
        means = np.array([embed_rows(method, exemplars.X[exemplars.y == label]).mean(axis=0) for label in range(6)])
        nearest_classes = (embed_rows(method, test_X) @ means.T / np.linalg.norm(means, axis=1)).argmax(axis=1)
        last_layer_classes = method.learner.network.forward([method.state.network_state], test_X)[:, 0].argmax(axis=1)
        predictions = method.predict(test_X).argmax(axis=1)
        accuracy, last_layer_accuracy = np.mean(predictions == test_y), np.mean(last_layer_classes == test_y)
        return accuracy, accuracy - last_layer_accuracy, np.mean(predictions == nearest_classes)

    accuracy, gain, nearest_mean_agreement = average_over_seeds(measure_predictions, seed_multiplier=3)
    assert accuracy > 0.7 and gain > 0.02 and nearest_mean_agreement > 0.95
