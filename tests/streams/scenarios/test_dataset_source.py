"""Scenarios from finite data: files, data frames, torch data sets and image directories."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from ocl_recur.streams import Scenario, load_scenario

ROW_COUNT = 3000


@pytest.fixture
def frame():
    """A data frame that is sorted by label, as real files often are."""
    row = np.arange(ROW_COUNT)
    return pd.DataFrame({"row": row, "site": np.array(["north", "south", "west"])[row % 3], "kind": row // 1000})


def create_context_scenario(frame, source=None, **keys):
    return Scenario(source={"data": frame, "label": "kind", "context": "site", **(source or {})}, **keys)


def test_context_column_of_file_defines_concepts(frame, tmp_path):
    frame.to_csv(tmp_path / "sites.csv", index=False)
    toml = '[source]\r\nfile = "sites.csv"\r\nlabel = "kind"\r\ncontext = "site"\r\n'
    (tmp_path / "mine.toml").write_text(toml, encoding="utf-8-sig")
    scenario = load_scenario(tmp_path / "mine.toml")
    X, y, concept = scenario.arrays()
    assert (scenario.name, scenario.concepts, X.shape) == ("mine", ["north", "south", "west"], (2700, 1))
    assert (concept == X[:, 0] % 3).all() and (y == X[:, 0] // 1000).all()
    assert (y[1:] == y[:-1]).mean() < 0.4
    assert all(
        (from_file == from_frame).all()
        for from_file, from_frame in zip((X, y, concept), create_context_scenario(frame).arrays(), strict=True)
    )


@pytest.mark.parametrize(
    ("keys", "min_row_count"),
    [
        ({}, 2700),
        ({"schedule": {"transition": "gradual", "width": 100}}, 2700),
        ({"schedule": {"transition": "incremental", "width": 100, "blips": 4}}, 1800),
        ({"shares": {0: 0.6}}, 1200),
        ({"concepts": [{"context": "west", "partial": 0.5}, {"context": "west", "name": "again"}]}, 400),
    ],
)
def test_rows_are_unique_and_disjoint_from_held_out_rows(frame, keys, min_row_count):
    scenario = create_context_scenario(frame, **keys)
    rows = scenario.arrays()[0][:, 0]
    assert len(set(rows)) == len(rows) == scenario.rows >= min_row_count
    for concept in scenario.concepts:
        held_out_rows = scenario.held_out(concept)[0].row
        assert held_out_rows.is_unique and len(held_out_rows) > 30 and not set(held_out_rows) & set(rows)


def test_sampling_by_class_does_not_bias_order_of_next_concept(frame):
    _, y, _ = Scenario(
        source={"data": frame, "label": "kind"},
        concepts=[{"shares": {0: 1}}, {}],
        schedule={"order": [[0, 300], [1, 2000]]},
    ).arrays()
    assert not y[:300].any()
    assert (y[300:] == 0).reshape(4, -1).mean(axis=1) == pytest.approx([0.25] * 4, abs=0.06)


def test_rows_are_reused_only_with_reuse_option(frame):
    with pytest.raises(ValueError, match=r"its 900 rows are exhausted: request fewer rows, or set source\.reuse"):
        create_context_scenario(frame, schedule={"rows": 500})
    X, _, _ = create_context_scenario(frame, {"reuse": True, "held_out": 0}, schedule={"visits": 2}).arrays()
    assert np.bincount(X[:, 0].astype(int)).tolist() == [2] * ROW_COUNT
    _, y, _ = create_context_scenario(frame, {"reuse": True}, schedule={"rows": 1000}, shares={0: 0.9}).arrays()
    assert (y == 0).mean() == pytest.approx(0.9, abs=0.01)


def test_unshuffled_source_has_no_known_concepts(frame):
    scenario = Scenario(source={"data": frame, "label": "kind", "drop": ["site"], "shuffle": False})
    X, _, concept = scenario.arrays()
    assert X.ravel().tolist() == list(range(ROW_COUNT))
    assert concept is None and scenario.visits == scenario.concepts == []
    with pytest.raises(ValueError, match="no known concepts"):
        scenario.held_out(0)


def test_fractional_labels_require_regression(frame):
    frame["kind"] = frame.row / 7
    with pytest.raises(ValueError, match=r"source\.regression"):
        create_context_scenario(frame)
    X, y, _ = create_context_scenario(frame, {"regression": True}).arrays()
    assert y == pytest.approx(X[:, 0] / 7)


def test_row_without_context_raises_error(frame):
    frame.loc[5, "site"] = None
    with pytest.raises(ValueError, match="1 of 3,000 rows have no context"):
        create_context_scenario(frame)


def test_torch_dataset_keeps_shape_and_input_label_pairs():
    indices = torch.arange(200)
    dataset = torch.utils.data.TensorDataset(indices.float().reshape(-1, 1, 1, 1).expand(-1, 3, 4, 5), indices % 7)
    scenario = Scenario(source={"data": dataset, "context": indices % 2})
    X, y, concept = scenario.arrays()
    assert scenario.shape == (3, 4, 5) and X.shape == (180, 60)
    assert (y == X[:, 0] % 7).all() and (concept == X[:, 0] % 2).all()


def test_image_directories_define_domains_and_classes(tmp_path):
    for red, domain in ((50, "s1"), (200, "s2")):
        for green, label in ((0, "cup"), (255, "plug")):
            (directory := tmp_path / "core" / domain / label).mkdir(parents=True)
            for blue in range(10):
                Image.new("RGB", (8 + blue, 6), (red, green, blue)).save(directory / f"{blue}.PNG")
            (directory / "._0.PNG").write_text("left by macOS")
            (directory / "notes.txt").write_text("not an image")
    scenario = Scenario.from_dict({"source": {"images": "core"}, "schedule": {"visits": 2}}, tmp_path)
    X, y, concept = scenario.arrays()
    assert (scenario.shape, scenario.concepts, len(X)) == ((3, 6, 8), ["s1", "s2"], 36)
    red, green, _ = X.reshape(36, 3, -1).mean(axis=2).T * 255
    assert red == pytest.approx(np.where(concept, 200, 50), abs=0.01)
    assert ((green > 0) == (y == "plug")).all()
    assert Scenario(source={"images": tmp_path / "core", "size": 4, "grey": True}).shape == (1, 4, 4)
    assert Scenario(source={"images": tmp_path / "core" / "s1"}).classes == ["cup", "plug"]
    with pytest.raises(ValueError, match="no images at"):
        Scenario(source={"images": tmp_path / "core" / "s1" / "cup"})


class Compose:
    def __init__(self, *transforms):
        self.transforms = transforms

    def __call__(self, x):
        for transform in self.transforms:
            x = transform(x)
        return x


class TransformedDataset:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.transform(np.array([index, 1.0])), index % 2


def test_held_out_rows_have_no_training_augmentation():
    rng = np.random.default_rng(0)
    dataset = TransformedDataset(Compose(lambda x: x[::-1] if rng.random() < 0.5 else x, lambda x: 2 * x))
    scenario = Scenario(source={"data": dataset, "held_out": 0.5})
    assert (scenario.held_out(0)[0].iloc[:, 1] == 2).all()
    assert 0.2 < (scenario.arrays()[0][:, 1] == 2).mean() < 0.8
    cropped = Scenario(source={"data": TransformedDataset(lambda x: x[[rng.integers(2)]])})
    with pytest.raises(ValueError, match=r"source\.test"):
        cropped.held_out(0)


def test_test_set_gives_each_concept_all_rows_of_its_classes(tmp_path):
    frame = pd.DataFrame({"x": np.arange(160), "y": np.arange(160) % 4})
    frame[:120].to_csv(tmp_path / "train.csv", index=False)
    frame[120:].to_csv(tmp_path / "test.csv", index=False)
    scenario = Scenario(
        source={"file": "train.csv", "test": "test.csv", "label": "y"},
        concepts=[{"shares": {0: 0.5, 1: 0.5}}, {"shares": {2: 1}, "relabel": {2: 3}}],
        schedule={"visits": 1, "rows": 25},
        folder=tmp_path,
    )
    X, y = scenario.held_out(1, None)
    assert sorted(X["x"]) == list(range(122, 160, 4)) and set(y) == {3}
    assert len(scenario.held_out(0, None)[1]) == 20 and scenario.arrays()[0].max() < 120
