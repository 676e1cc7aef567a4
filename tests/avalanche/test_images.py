"""The plugin with a convolutional model: one shared network, a head for each labelling, and fresh augmentation."""

import numpy as np
import pytest
import torch
from avalanche.checkpointing import maybe_load_checkpoint, save_checkpoint
from avalanche.evaluation.metrics import StreamAccuracy
from avalanche.models import IncrementalClassifier
from avalanche.training import DER, ER_ACE, MER
from torch import nn

from ocl_recur.avalanche import ConceptPoolPlugin, PrequentialAccuracy

pytestmark = pytest.mark.filterwarnings("ignore:No loggers", "ignore:Call to deprecated")
CLASS_COUNT, FEATURE_COUNT = 6, 12


def create_cnn(*last_layers):
    convolutions = nn.Conv2d(3, 6, 3, 2), nn.Conv2d(6, FEATURE_COUNT, 1)
    layers = *convolutions, nn.BatchNorm2d(FEATURE_COUNT), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, *(last_layers or [nn.Linear(FEATURE_COUNT, CLASS_COUNT)]))


def create_images(row_count, seed, labelling=0, classes=range(CLASS_COUNT)):
    """Return images whose class is their colour. Labelling 1 rotates the first three labels."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.tensor(classes)[torch.randint(len(classes), (row_count,), generator=generator)]
    X = torch.cat([torch.eye(3), -torch.eye(3)])[y, :, None, None] + torch.randn(
        row_count, 3, 8, 8, generator=generator
    )
    return X, torch.where(y < 3, (y + labelling) % 3, y)


def create_stream(factory, parts):
    return factory.create_stream([factory.create_dataset(X, y, [0] * len(y)) for X, y in parts])


def create_relabelled_stream(factory, seed=0):
    visits = (600, 0), (300, 1), (200, 0), (200, 1)
    return create_stream(
        factory, [create_images(rows, 4 * seed + i, labelling) for i, (rows, labelling) in enumerate(visits)]
    )


def create_strategy(factory, *plugins, **options):
    return factory.create_strategy(*plugins, **{"model": create_cnn(), "train_mb_size": 25} | options)


def assert_both_labellings_are_known(factory, strategy):
    plugin = strategy.plugins[0]
    assert [(event.kind, event.target) for event in plugin.events] == [("evolve", 1), ("devolve", 0), ("devolve", 1)]
    for labelling in 0, 1:
        X, y = create_images(200, 99, labelling)
        assert factory.compute_accuracy(plugin.predict(strategy, X, labelling), y) > 0.9
    assert factory.compute_accuracy(strategy.model.eval()(X), y) > 0.9  # the model itself has the active head


@pytest.mark.parametrize("seed", range(3))
def test_conflicting_labelling_gets_a_head_and_outperforms_replay(factory, seed):
    stream, metrics = create_relabelled_stream(factory, seed), [PrequentialAccuracy(), PrequentialAccuracy()]
    strategy = create_strategy(factory, plugin := ConceptPoolPlugin(budget=200, seed=seed), metrics=metrics[:1])
    strategy.train(stream)
    create_strategy(factory, factory.create_replay_plugin(200), metrics=metrics[1:]).train(stream)
    assert_both_labellings_are_known(factory, strategy)
    assert metrics[0].result() > metrics[1].result() + 0.15
    assert plugin.stored_rows == 200 and plugin.shares_with == [0] and "has become" in plugin.events[0].reason


def test_labellings_of_the_same_images_vote_in_eval(factory):
    strategy, (X, y) = create_strategy(factory, plugin := ConceptPoolPlugin()), create_images(200, 99, labelling=1)
    strategy.train(create_relabelled_stream(factory)[:2])
    probabilities = plugin.predict(strategy, X).exp()
    assert factory.compute_accuracy(probabilities, y) > 0.85  # the active concept breaks the tie
    assert probabilities[y < 3].max(dim=1).values.mean() < 0.6 < probabilities[y >= 3].max(dim=1).values.mean()


CONFIGURATIONS = {
    "ER-ACE": lambda: {"strategy_class": ER_ACE, "mem_size": 12, "batch_size_mem": 2},
    "DER": lambda: {"strategy_class": DER, "batch_size_mem": 2, "alpha": 0.01, "beta": 0.05},
    "log-softmax": lambda: {
        "model": create_cnn(nn.Linear(FEATURE_COUNT, CLASS_COUNT), nn.LogSoftmax(1)),
        "criterion": nn.NLLLoss(),
    },
}


@pytest.mark.parametrize("configuration", CONFIGURATIONS)
def test_heads_work_with_other_losses(factory, configuration):
    strategy = create_strategy(factory, ConceptPoolPlugin(), **CONFIGURATIONS[configuration]())
    strategy.train(create_relabelled_stream(factory))
    assert_both_labellings_are_known(factory, strategy)


def test_later_epochs_train_each_row_under_the_head_of_its_labelling(factory):
    X, y = map(torch.cat, zip(create_images(600, 0), create_images(200, 1, labelling=1), strict=True))
    strategy = create_strategy(factory, plugin := ConceptPoolPlugin(batch_size_mem=4), train_epochs=3)
    strategy.train(create_stream(factory, [(X, y)]), shuffle=False)
    for labelling in 0, 1:
        X, y = create_images(200, 99, labelling)
        assert plugin.predict(strategy, X, labelling).exp()[range(200), y].mean() > 0.8


def test_class_pairs_share_a_growing_network(factory):
    parts = [create_images(250, seed, classes=(first, first + 1)) for seed, first in enumerate((0, 2, 4, 0))]
    model, accuracy, (X, y) = create_cnn(IncrementalClassifier(FEATURE_COUNT)), StreamAccuracy(), create_images(300, 99)
    strategy = create_strategy(factory, plugin := ConceptPoolPlugin(mem_size=30), model=model, metrics=[accuracy])
    strategy.train(create_stream(factory, parts))
    strategy.eval(create_stream(factory, [(X, y)]))
    assert accuracy.result() > 0.9 and plugin.stored_rows == 90
    assert [info.visits for info in plugin.concepts] == [2, 1, 1]
    assert [plugin.identify(X[y // 2 == pair]) for pair in range(3)] == [0, 1, 2]


def test_head_survives_growth_of_the_output_layer(factory):
    parts = [create_images(600, 0, classes=range(4)), create_images(300, 1, 1, range(4)), create_images(400, 2, 1)]
    strategy = create_strategy(factory, ConceptPoolPlugin(), model=create_cnn(IncrementalClassifier(FEATURE_COUNT)))
    strategy.train(create_stream(factory, parts))
    X, y = create_images(200, 99, labelling=1)
    assert factory.compute_accuracy(strategy.model.eval()(X), y) > 0.9


def test_checkpoint_resumes_exactly_and_eval_changes_nothing(factory, tmp_path):
    stream, original = create_relabelled_stream(factory), create_strategy(factory, ConceptPoolPlugin())
    original.train(stream[:2])
    save_checkpoint(original, tmp_path / "run.pkl")
    restored, _ = maybe_load_checkpoint(create_strategy(factory, ConceptPoolPlugin()), tmp_path / "run.pkl")
    X, _ = create_images(20, 99)
    assert restored.plugins[0].identify(X) == 1
    restored.eval(stream[0])
    for strategy in original, restored:
        strategy.train(stream[2:], shuffle=False)
    assert_both_labellings_are_known(factory, restored)
    torch.testing.assert_close(original.model.state_dict(), restored.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(*(s.plugins[0].predict(s, X) for s in (original, restored)), rtol=0, atol=0)


def test_predictions_use_averaged_weights_unless_the_user_overwrites_them(factory):
    strategy, (X, y) = create_strategy(factory, plugin := ConceptPoolPlugin()), create_images(300, 0)
    strategy.train(create_stream(factory, [(X, y)]))
    with torch.no_grad():
        assert not plugin.predict(strategy, X).allclose(strategy.model.eval()(X).log_softmax(1), atol=0.3)
        assert factory.compute_accuracy(plugin.predict(strategy, X), y) > 0.9
        for parameter in strategy.model[-1].parameters():
            parameter.neg_()
    assert factory.compute_accuracy(plugin.predict(strategy, X), y) < 0.1


def create_wide_model(convolution_count):
    layers = [nn.Conv2d(16 if index else 3, 16, 3, padding=1) for index in range(convolution_count)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.LazyLinear(CLASS_COUNT))


@pytest.mark.parametrize(
    ("convolution_count", "has_random_labels", "is_augmented"),
    [(2, True, True), (1, True, True), (2, False, False), (0, True, False)],
)
def test_convolutional_model_gets_fresh_views_if_it_overfits(
    factory, convolution_count, has_random_labels, is_augmented
):
    views, (X, y) = [], create_images(400, 0)

    class RecorderPlugin:
        def after_forward(self, strategy, **kwargs):
            views.extend(image.numpy().tobytes() for image in strategy.mb_x)

    model, y = create_wide_model(convolution_count), y[torch.randperm(400)] if has_random_labels else y
    strategy = create_strategy(factory, ConceptPoolPlugin(mem_size=50), RecorderPlugin(), model=model)
    strategy.train(create_stream(factory, [(X, y)]))
    augmented_count = len(set(views[-200:]) - {image.numpy().tobytes() for image in X})
    assert augmented_count > 100 if is_augmented else augmented_count == 0


def test_augmentation_keeps_mirrored_classes_apart(factory):
    y = torch.randint(2, (800,))
    X = torch.where(y[:, None, None, None] == 1, torch.ones(8, 8).tril(), torch.ones(8, 8).tril().flip(1))
    X, plugin = X + 0.2 * torch.randn(800, 3, 8, 8), ConceptPoolPlugin()

    class FullAugmentationPlugin:
        def before_forward(self, strategy, **kwargs):
            plugin.replay_trainer.augmenter.probability = 1.0

    strategy = create_strategy(factory, plugin, FullAugmentationPlugin(), model=create_wide_model(2))
    strategy.train(create_stream(factory, [(X[:600], y[:600])]))
    assert plugin.predict(strategy, X[600:]).exp()[np.arange(200), y[600:]].min() > 0.9


def test_global_rng_state_is_unchanged_and_unsupported_use_raises(factory):
    stream, rng_states = create_stream(factory, [create_images(100, 0)]), []
    for plugins in [], [ConceptPoolPlugin()]:
        create_strategy(factory, *plugins).train(stream)
        rng_states.append(torch.get_rng_state())
    assert rng_states[0].equal(rng_states[1])
    with pytest.raises(TypeError, match="after_forward"):
        create_strategy(factory, ConceptPoolPlugin(), strategy_class=MER).train(stream)
    with pytest.raises(ValueError, match="below the model's 3 outputs"):
        create_strategy(factory, ConceptPoolPlugin(), model=create_cnn(nn.Linear(FEATURE_COUNT, 3))).train(stream)
