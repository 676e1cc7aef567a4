"""The Avalanche checkpoints of format 2 load without loss, and those of this format name only public classes."""

import pickle
import re
import zipfile

import numpy as np
import pytest

pytest.importorskip("avalanche")

from avalanche.checkpointing import maybe_load_checkpoint, save_checkpoint
from record_inspection import find_undeclared_attributes
from stored_models import read_expected
from stored_strategies import STRATEGIES, create_strategy, create_trained_strategy, query_strategy, resume_strategy

from ocl_recur.avalanche import ConceptPoolPlugin
from ocl_recur.avalanche.format1 import load_checkpoint
from ocl_recur.storage.format1 import load_pickle

pytestmark = pytest.mark.filterwarnings("ignore:No loggers", "ignore:Call to deprecated")
EXPECTED = read_expected(2)


class TaggedPlugin(ConceptPoolPlugin):
    def __init__(self, label):
        super().__init__(mem_size=50)
        self.label = label


def assert_matches_release(strategy, name):
    actual, expected = query_strategy(strategy), EXPECTED[f"avalanche-{name}"]["results"]
    for key in ("predictions", "predictions_by_concept"):
        np.testing.assert_allclose(actual.pop(key), expected[key], atol=1e-4)
    assert actual.items() <= expected.items()


@pytest.mark.parametrize("name", STRATEGIES)
def test_released_checkpoint_loads_and_resumes(name, fixture_directories, tmp_path):
    path, expected = fixture_directories[2] / f"avalanche-{name}.pkl", EXPECTED[f"avalanche-{name}"]
    save_checkpoint(maybe_load_checkpoint(create_strategy(name), path)[0], tmp_path / "checkpoint.pkl")
    strategy, experience_count = maybe_load_checkpoint(create_strategy(name), tmp_path / "checkpoint.pkl")
    assert experience_count == len(STRATEGIES[name][2])
    assert_matches_release(strategy, name)
    accuracy, concept = resume_strategy(strategy)
    assert accuracy > expected["accuracy"] - 0.01 and concept == expected["concept"]
    assert not any(map(find_undeclared_attributes, [*strategy.plugins[:1], *strategy.evaluator.metrics]))


def test_load_checkpoint_reads_format_2(fixture_directories):
    strategy, _ = load_checkpoint(create_strategy("default"), fixture_directories[2] / "avalanche-default.pkl")
    assert_matches_release(strategy, "default")


def test_load_pickle_reads_a_plugin(fixture_directories):
    _, plugin = load_pickle(fixture_directories[2] / "plugin.pickle")
    expected = EXPECTED["avalanche-default"]["results"]
    assert (plugin.rows_seen, plugin.stored_rows) == (expected["rows_seen"], expected["stored_rows"])


def test_checkpoint_names_only_public_classes(tmp_path):
    save_checkpoint(create_trained_strategy("options"), tmp_path / "checkpoint.pkl")
    with zipfile.ZipFile(tmp_path / "checkpoint.pkl") as archive:
        content = archive.read("checkpoint/data.pkl")
    names = set(re.findall(rb"ocl_recur[\w.]*\s?(\w*)", content))
    assert names == {b"ConceptPoolPlugin", b"PrequentialAccuracy", b"RecurrenceMetrics"}


def test_plugin_subclass_keeps_its_attributes():
    plugin = pickle.loads(pickle.dumps(TaggedPlugin("north")))
    assert type(plugin) is TaggedPlugin and plugin.label == "north" and plugin.concept == 0
