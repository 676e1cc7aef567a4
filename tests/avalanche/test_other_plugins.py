"""The plugin combined with Avalanche's other plugins and strategies, on a class-incremental stream."""

import pytest
import torch
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.models import NCMClassifier, SCRModel, TrainEvalModel
from avalanche.models.utils import FeatureExtractorModel
from avalanche.training import DER, ER_ACE, SCR
from avalanche.training.losses import ICaRLLossPlugin
from avalanche.training.plugins import CoPEPlugin, CurrentDataNCMUpdate, EWCPlugin, FeatureDistillationPlugin, LwFPlugin
from avalanche.training.supervised.feature_replay import FeatureReplay
from torch import nn

from ocl_recur.avalanche import ConceptPoolPlugin, PrequentialAccuracy

pytestmark = pytest.mark.filterwarnings("ignore:No loggers", "ignore:Call to deprecated")


def create_layers():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU()), nn.Linear(16, 6)


def create_icarl_configuration():
    loss = ICaRLLossPlugin()
    return [loss], {"criterion": loss}


def create_scr_configuration():
    return [], {"strategy_class": SCR, "model": SCRModel(*create_layers()), "batch_size_mem": 10}


def create_class_incremental_stream(factory):
    X, y = factory.create_rows(0, 600, class_count=6)
    class_masks = [y // 2 == k for k in range(3)]
    return factory.create_stream(
        [factory.create_dataset(X[mask], y[mask], [0] * int(mask.sum())) for mask in class_masks]
    )


CONFIGURATIONS = {
    "feature distillation": lambda: ([FeatureDistillationPlugin()], {"model": FeatureExtractorModel(*create_layers())}),
    "feature replay": lambda: ([], {"strategy_class": FeatureReplay, "last_layer_name": "1"}),
    "iCaRL's loss": create_icarl_configuration,
    "nearest class mean": lambda: (
        [CurrentDataNCMUpdate()],
        {"model": TrainEvalModel(*create_layers(), NCMClassifier())},
    ),
    "DER": lambda: ([], {"strategy_class": DER}),
    "ER-ACE": lambda: ([], {"strategy_class": ER_ACE}),
    "SCR": create_scr_configuration,
}


@pytest.mark.parametrize("pool_first", [True, False])
@pytest.mark.parametrize("configuration", CONFIGURATIONS)
def test_all_classes_are_retained_with_other_plugins(factory, configuration, pool_first):
    stream, test_rows = create_class_incremental_stream(factory), factory.create_rows(0, 300, seed=9, class_count=6)
    (plugins, options), pool = CONFIGURATIONS[configuration](), ConceptPoolPlugin()
    options = {"model": nn.Sequential(*create_layers()), "train_epochs": 2, "train_mb_size": 20} | options
    metrics = [accuracy_metrics(stream=True), loss_metrics(stream=True)]
    strategy = factory.create_strategy(
        *([pool, *plugins] if pool_first else [*plugins, pool]), metrics=metrics, **options
    )
    for experience in stream:
        strategy.train(experience)
        accuracy, loss = strategy.eval(factory.create_stream([factory.create_dataset(*test_rows, [0] * 300)])).values()
    assert pool.rows_seen == 600 and accuracy > 0.85 and torch.tensor(loss).isfinite()


@pytest.mark.parametrize("with_pool", [False, True])
def test_prequential_accuracy_of_scr_uses_current_class_means(factory, with_pool):
    metric, plugins = PrequentialAccuracy(), [ConceptPoolPlugin()] * with_pool
    strategy = factory.create_strategy(*plugins, metrics=[metric], **create_scr_configuration()[1])
    strategy.train(create_class_incremental_stream(factory))
    assert metric.row_count == 600 and metric.result() > 0.75


def test_pool_restores_conflicting_concepts_of_scr(factory):
    visits = [factory.create_rows(concept, 400, seed) for seed, concept in enumerate((0, 1, 0))]
    strategy = factory.create_strategy(plugin := ConceptPoolPlugin(), **create_scr_configuration()[1])
    strategy.train(factory.create_stream([factory.create_dataset(X, y, [0] * 400) for X, y in visits]))
    assert [event.kind for event in plugin.events] == ["evolve", "devolve"]
    for concept in 0, 1:
        X, y = factory.create_rows(concept, 200, seed=9)
        assert factory.compute_accuracy(plugin.predict(strategy, X, concept), y) > 0.85


def test_cope_is_scored_by_class_means_and_rejects_the_plugin(factory):
    def create_strategy(*plugins, **options):
        model = nn.Sequential(*create_layers())
        return factory.create_strategy(
            CoPEPlugin(50, n_classes=6, p_size=6, max_it_cnt=0), *plugins, model=model, **options
        )

    stream, metric = create_class_incremental_stream(factory), PrequentialAccuracy()
    create_strategy(metrics=[metric]).train(stream)
    assert metric.result() > 0.6
    with pytest.raises(TypeError, match="CoPE"):
        create_strategy(ConceptPoolPlugin()).train(stream)


def test_every_step_of_er_ace_uses_its_loss_with_only_current_classes_as_new_rows(factory):
    strategy = factory.create_strategy(
        ConceptPoolPlugin(), strategy_class=ER_ACE, model=nn.Sequential(*create_layers())
    )
    stream, ace_criterion, new_labels, buffer_sizes = (
        create_class_incremental_stream(factory),
        strategy.ace_criterion,
        [],
        [],
    )

    def record_loss(outputs, labels, buffer_outputs, buffer_labels):
        new_labels.append(set(labels.tolist()))
        buffer_sizes.append(len(buffer_labels))
        return ace_criterion(outputs, labels, buffer_outputs, buffer_labels)

    strategy.train(stream[0])
    strategy.ace_criterion, step_counts = record_loss, []
    strategy.optimizer.register_step_post_hook(lambda *_: step_counts.append(1))
    strategy.train(stream[1])
    assert len(new_labels) == len(step_counts) > 1.5 * strategy.clock.train_exp_iterations
    assert set(buffer_sizes) == {10 + 32} and set().union(*new_labels[10:]) == {2, 3}


def test_extra_steps_apply_other_plugins_but_are_not_iterations(factory):
    class ZeroGradientPlugin:
        iteration_count = update_count = 0

        def before_update(self, strategy, **kwargs):
            self.update_count += 1
            strategy.optimizer.zero_grad()

        def after_training_iteration(self, strategy, **kwargs):
            self.iteration_count += 1

    strategy = factory.create_strategy(ConceptPoolPlugin(), other := ZeroGradientPlugin())
    initial_weights = strategy.model[0].weight.clone()
    strategy.train(factory.create_visits((0,)))
    assert strategy.model[0].weight.equal(initial_weights)
    assert other.update_count > other.iteration_count == strategy.clock.train_iterations == 40


@pytest.mark.parametrize("create_penalty", [lambda: EWCPlugin(1e4), lambda: LwFPlugin(alpha=5)], ids=["EWC", "LwF"])
def test_penalty_applies_only_to_concepts_whose_labels_agree(factory, create_penalty):
    def train_strategy(concepts, *plugins):
        visits = [factory.create_rows(concept, 400, seed) for seed, concept in enumerate(concepts)]
        strategy = factory.create_strategy(ConceptPoolPlugin(), *plugins, metrics=[metric := PrequentialAccuracy()])
        strategy.train(
            factory.create_stream([factory.create_dataset(X, y, [0] * 400) for X, y in visits]), shuffle=False
        )
        return metric.result(), strategy.model[0].weight

    assert train_strategy((0, 1, 0), create_penalty())[0] > train_strategy((0, 1, 0))[0] - 0.03
    assert not train_strategy((0, 0), create_penalty())[1].allclose(train_strategy((0, 0))[1], atol=0.01)
