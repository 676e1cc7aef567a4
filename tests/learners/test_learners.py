import copy
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from river.naive_bayes import GaussianNB
from torch import nn

from ocl_recur import PoolClassifier, PoolRegressor, load
from ocl_recur.core.tasks import Classification, Regression
from ocl_recur.learners import (
    LEARNERS,
    DarkReplay,
    ElasticWeights,
    ExperienceReplay,
    InterferedReplay,
    MomentumDistillation,
    NearestMean,
    make_learner,
)
from ocl_recur.rows import Rows

FEATURE_COUNT = 12
SEEDS = range(6)  # each seeds both the data and the model


def create_mlp(output_count=10):
    return nn.Sequential(
        nn.Linear(FEATURE_COUNT, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, output_count)
    )


for_both_networks = pytest.mark.parametrize("module", [None, create_mlp], ids=["builtin", "module"])
for_each_learner = pytest.mark.parametrize("learner", LEARNERS)


def create_centers(domain=0):
    return np.random.default_rng(domain).normal(size=(10, FEATURE_COUNT))


def sample_blobs(y, centers, seed=0):
    return centers[y] + np.random.default_rng([seed, len(y)]).normal(size=(len(y), FEATURE_COUNT)), y


def compute_accuracy(train, test, method="replay", **arguments):
    """Return the mean test accuracy over `SEEDS`. `train` and `test` are each a pair of labels and class centers."""
    is_correct = []
    for seed in SEEDS:
        model, (X, y) = PoolClassifier(seed, method=method, **arguments), sample_blobs(*test, seed)
        model.learn_many(*sample_blobs(*train, seed))
        is_correct.append(np.asarray(model.predict_many(X)) == y)
    return np.mean(is_correct)


CLASSES_IN_PAIRS = np.concatenate([np.arange(480) % 2 + 2 * pair for pair in range(3)]), create_centers()
ALL_SIX_CLASSES = np.arange(600) % 6, create_centers()


@for_both_networks
def test_replay_retains_classes_that_fine_tuning_forgets(module):
    assert compute_accuracy(CLASSES_IN_PAIRS, ALL_SIX_CLASSES, "finetune", module=module) < 0.5
    assert compute_accuracy(CLASSES_IN_PAIRS, ALL_SIX_CLASSES, "replay", module=module) > 0.8


@for_both_networks
def test_der_retains_old_classes_from_stored_logits_alone(module):
    with_logits, without_logits = (
        compute_accuracy(
            CLASSES_IN_PAIRS, ALL_SIX_CLASSES, module=module, learner=partial(DarkReplay, alpha=alpha, beta=0)
        )
        for alpha in (0.5, 0)
    )
    assert with_logits > without_logits + 0.25


@for_both_networks
def test_mir_protects_class_that_overlaps_new_class(module):
    centers = 2 * create_centers()
    centers[9] = centers[0] + 1
    train, overlapped_class = (np.r_[np.arange(900) % 9, np.full(96, 9)], centers), (np.zeros(300, int), centers)
    mir_accuracy, replay_accuracy = (
        compute_accuracy(train, overlapped_class, module=module, learner=learner)
        for learner in (partial(InterferedReplay, replayed=8, candidates=100), partial(ExperienceReplay, replayed=8))
    )
    assert mir_accuracy > replay_accuracy + 0.25


@for_both_networks
def test_ewc_retains_old_domain_without_replay(module):
    def compute_domain_accuracy(domain, learner):
        is_correct, y = [], np.arange(512) % 4
        for seed in SEEDS:
            model = PoolClassifier(seed, method="finetune", module=module, learner=learner)
            for training_domain in (1, 2):
                model.learn_many(*sample_blobs(y, create_centers(training_domain), 2 * seed + training_domain))
            is_correct.append(model.predict_many(sample_blobs(y[:300], create_centers(domain), seed)[0]) == y[:300])
        return np.mean(is_correct)

    strong_ewc = partial(ElasticWeights, strength=1500)
    assert compute_domain_accuracy(1, strong_ewc) > compute_domain_accuracy(1, "er") + 0.2
    assert compute_domain_accuracy(2, strong_ewc) > 0.7


@for_both_networks
def test_nearest_mean_improves_recall_of_rare_class(module):
    train = ((np.arange(1600) % 10 == 3).astype(int), 0.3 * create_centers())
    rare_class = (np.ones(300, int), 0.3 * create_centers())
    assert (
        compute_accuracy(train, rare_class, module=module, learner="ncm")
        > compute_accuracy(train, rare_class, module=module) + 0.15
    )


@for_both_networks
def test_er_ace_keeps_old_classes_while_new_ones_arrive(module):
    centers = 0.6 * create_centers()
    train, old_classes = (np.r_[np.arange(320) % 4, np.arange(64) % 2 + 4], centers), (np.arange(300) % 4, centers)
    ace_accuracy, replay_accuracy = (
        compute_accuracy(train, old_classes, module=module, learner=learner) for learner in ("er-ace", "er")
    )
    assert ace_accuracy > replay_accuracy + 0.05


@for_both_networks
def test_scr_learns_features_in_which_class_means_separate(module):
    """The labels are the XOR of two signs, so the classes have the same mean in the inputs."""
    is_correct = []
    for seed in SEEDS[:3]:
        X = np.random.default_rng(seed).normal(size=(1300, FEATURE_COUNT))
        y = X[:, 0] * X[:, 1] > 0
        model = PoolClassifier(seed, method="replay", learner="scr", module=module)
        model.learn_many(X[:1000], y[:1000])
        is_correct.append(model.predict_many(X[1000:]) == y[1000:])
    assert np.mean(is_correct) > 0.8


@for_both_networks
def test_mkd_teacher_keeps_old_classes_without_replay(module):
    train, old_classes = np.r_[np.arange(480) % 4, np.arange(160) % 2 + 4], np.arange(300) % 4
    accuracy, ablated_accuracy = (
        compute_accuracy(
            (train, create_centers()), (old_classes, create_centers()), "finetune", module=module, learner=learner
        )
        for learner in (partial(MomentumDistillation, strength=strength) for strength in (5.5, 0))
    )
    assert accuracy > ablated_accuracy + 0.1


@pytest.mark.parametrize("module", [None, partial(nn.Linear, FEATURE_COUNT, 2)], ids=["builtin", "module"])
def test_mkd_predicts_with_midpoint_of_student_and_teacher(module):
    X, y = sample_blobs(np.arange(64) % 2, create_centers())
    learner, rng = make_learner(Classification(), "mkd", module), np.random.default_rng(0)
    learner.resize(FEATURE_COUNT, 2)
    learner.learn(state := learner.create_state(rng), Rows(X, y, np.arange(len(y))), None, rng, step_count=10)
    predictions = learner.predict([state], X)
    pairs = zip(state.weights, state.averaged_weights, strict=True) if module else [state.parameter_state[:2]]
    for student, teacher in pairs:
        assert (student != teacher).any()
        student[:], teacher[:] = 1.5 * student - 0.5 * teacher, 1.5 * teacher - 0.5 * student  # the same midpoint
    np.testing.assert_allclose(learner.predict([learner.copy(state)], X), predictions, atol=1e-5)


@for_each_learner
@for_both_networks
def test_pool_reactivates_recurring_concept(learner, module):
    is_reactivated, is_correct = [], []
    for seed in SEEDS[:3]:
        X, y = sample_blobs(np.random.default_rng(seed).integers(3, size=1320), 2 * create_centers(), seed)
        y[600:1200] = (y[600:1200] + 1) % 3
        trace = PoolClassifier(seed, learner=learner, module=module).prequential(X, y)
        is_reactivated.append(trace.concept[-1] == trace.concept[590] != trace.concept[1190])
        is_correct.append((trace.y_pred == y)[1220:])
    assert all(is_reactivated) and np.mean(is_correct) > 0.9


@for_each_learner
@pytest.mark.parametrize("method", ["finetune", "replay", "pool"])
def test_feature_and_class_can_appear_mid_stream(learner, method):
    is_correct = []
    for seed in SEEDS[:3]:
        X, y = sample_blobs(np.r_[np.arange(600) % 2, np.arange(600) % 3], 2 * create_centers(), seed)
        X[:560, -3:] = np.nan
        is_correct.append((PoolClassifier(seed, learner=learner, method=method).prequential(X, y).y_pred == y)[-200:])
    assert np.mean(is_correct) > 0.9


@for_each_learner
@for_both_networks
def test_checkpoint_and_copy_resume_like_original(learner, module, tmp_path):
    X, y = sample_blobs(np.r_[np.arange(560) % 2, np.arange(120) % 3], create_centers())
    model = PoolClassifier(learner=learner, module=module, method="replay")
    model.learn_many(X[:550], y[:550])
    model.save(tmp_path / "model")
    copies = [load(tmp_path / "model", module=module), copy.deepcopy(model)]
    expected = model.prequential(X[550:], y[550:]).error
    for copied_model in copies:
        np.testing.assert_array_equal(copied_model.prequential(X[550:], y[550:]).error, expected)


@pytest.mark.parametrize("learner", ["er", "der++", "mir", "ewc"])
@pytest.mark.parametrize("module", [None, partial(create_mlp, 1)], ids=["builtin", "module"])
def test_learner_fits_regression_target(learner, module):
    errors = []
    for seed in SEEDS[:3]:
        X = np.random.default_rng(seed).normal(size=(800, FEATURE_COUNT))
        y = 2 * X[:, 0] - X[:, 1]
        trace = PoolRegressor(seed, learner=learner, module=module, method="replay").prequential(X, y)
        errors.append(np.abs(trace.y_pred - y)[-200:].mean() / np.abs(y).mean())
    assert np.mean(errors) < 0.3


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"learner": "agem"}, ValueError, "learner must be one of er, der"),
        ({"learner": 3}, TypeError, "must be a name"),
        ({"learner": lambda network, task: None}, TypeError, "must return a learner"),
        ({"learner": GaussianNB}, TypeError, r"GaussianNB\(\)"),
        ({"learner": GaussianNB(), "module": create_mlp}, ValueError, "not both"),
        ({"optimizer": print}, ValueError, "needs module="),
        ({"learner": "ncm", "task": Regression()}, ValueError, "only classification"),
        ({"learner": "er-ace", "task": Regression()}, ValueError, "only classification"),
        ({"learner": partial(MomentumDistillation, temperature=0)}, ValueError, "temperature"),
        ({"learner": partial(NearestMean, exemplars=0)}, ValueError, "exemplar"),
        ({"learner": partial(DarkReplay, alpha=-1)}, ValueError, "alpha"),
        ({"learner": partial(InterferedReplay, candidates=3)}, ValueError, "candidates"),
        ({"learner": partial(ElasticWeights, decay=2)}, ValueError, "decay"),
    ],
)
def test_invalid_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        make_learner(**{"task": Classification(), **arguments})


def test_default_learner_does_not_import_torch():
    code = (
        "import sys; from ocl_recur import learners; from ocl_recur.core import tasks; "
        "learners.make_learner(tasks.Classification()); "
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
