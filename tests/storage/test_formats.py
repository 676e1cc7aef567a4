"""The files that each release wrote load without loss, and resume."""

import json
import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from record_inspection import find_undeclared_attributes
from stored_models import (
    FORMAT_1_MODELS,
    FORMAT_2_MODELS,
    BlockCounts,
    NamedClassifier,
    create_classification_stream,
    create_table_stream,
    read_expected,
)

from ocl_recur import PoolClassifier, load
from ocl_recur.estimators import checkpoint
from ocl_recur.pool.method import ConceptPoolMethod
from ocl_recur.storage import file
from ocl_recur.storage.format1 import load_pickle
from ocl_recur.storage.migrations import migrate_checkpoint
from ocl_recur.storage.migrations.format2.tags import CLASSES, PICKLED_CLASS_TAGS
from ocl_recur.storage.packing import Record, Unpacker
from ocl_recur.storage.schema import avalanche

SPECS = {1: FORMAT_1_MODELS, 2: FORMAT_2_MODELS}
EXPECTED = {version: read_expected(version) for version in SPECS}
EXACT_RESULTS = ("rows_seen", "features", "classes", "concept", "concepts", "events")
ERROR_TOLERANCE = 0.01
MAX_CHANGED_PROBABILITY, MAX_CHANGED_SPREAD = 0.1, 0.1  # mean differences, since the pool's experts have changed
MODELS_WITH_HIGHER_ERROR = {"mir-recent", "river-text"}  # also without a migration, so compared with a new model
PRIVATE_CLASS_PICKLES = {"new-class-pickled"}


@pytest.fixture
def load_fixture(fixture_directories):
    def load_fixture(version, name):
        spec, directory = SPECS[version][name], fixture_directories[version]
        if not spec.is_pickled:
            return load(directory / f"{name}.safetensors", **spec.load_arguments)
        if version == 1 or name in PRIVATE_CLASS_PICKLES:
            return load_pickle(directory / f"{name}.pickle")
        return pickle.loads((directory / f"{name}.pickle").read_bytes())

    return load_fixture


def run_command(line, directory, stdin=""):
    command = [sys.executable, "-m", "ocl_recur", *line.split()]
    return subprocess.run(command, cwd=directory, input=stdin, text=True, capture_output=True, check=True)


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in SPECS for name in SPECS[version]])
def test_released_model_loads_and_resumes(version, name, load_fixture):
    spec, expected = SPECS[version][name], EXPECTED[version][name]["results"]
    model = pickle.loads(pickle.dumps(load_fixture(version, name)))
    actual = spec.query_model(model)
    assert {key: actual[key] for key in EXACT_RESULTS} == {key: expected[key] for key in EXACT_RESULTS}
    np.testing.assert_allclose(actual["predictions_by_concept"], expected["predictions_by_concept"], 1e-4, 1e-4)
    if version > 1:
        assert actual["accuracies"] == pytest.approx(expected["accuracies"])
    predictions, expected_predictions = np.array(actual["predictions"]), np.array(expected["predictions"])
    if name == "series":  # its forecasters are trained again on the stored series, and must be no worse
        y = spec.create_stream()[1][spec.saved_row_count :][: len(predictions)]
        assert abs(predictions - y).mean() < abs(expected_predictions - y).mean()
    elif version > 1 and isinstance(model._method, ConceptPoolMethod) and model.rows_seen:
        is_classifier = isinstance(model, PoolClassifier)
        tolerance = MAX_CHANGED_PROBABILITY if is_classifier else MAX_CHANGED_SPREAD * expected_predictions.std(axis=0)
        assert np.all(abs(predictions - expected_predictions).mean(axis=0) < tolerance)
    elif version > 1 or not model.has_concepts:  # format 2 changed how the methods with concepts mix their states
        np.testing.assert_allclose(predictions, expected_predictions, 1e-4, 1e-4)
    error = spec.compute_resumed_error(model) - ERROR_TOLERANCE
    if name in MODELS_WITH_HIGHER_ERROR:
        assert error < spec.compute_resumed_error(spec.create_trained_model())
    else:
        assert error < EXPECTED[version][name]["error"]
    assert not find_undeclared_attributes(model)


def test_format_2_fixtures_contain_every_tag(fixture_directories):
    """So a change to any schema fails on a fixture until it has a migration."""
    tags = set()
    for path in fixture_directories[2].glob("*.safetensors"):
        tags |= set(re.findall(r'"(?:part|class|named tuple)","([^"]+)"', file.read_record(path)[1].manifest))
    for path in fixture_directories[2].glob("*.pickle"):
        tags |= {tag.decode() for tag in re.findall(rb'"part","([^"]+)"', path.read_bytes())}
    tags |= {*PICKLED_CLASS_TAGS.values(), *(schema.tag for schema in avalanche.SCHEMAS)}  # in the Avalanche fixtures
    assert {tag for tag in CLASSES.keys() - tags if not tag.endswith(("-base", "-metric"))} == {"manifest"}


def test_format_2_options_are_preserved(load_fixture):
    for name in ("pool-options", "module-deltas"):
        options, method = FORMAT_2_MODELS[name].arguments["options"], load_fixture(2, name)._method
        pool_options = {key: value for key, value in options.items() if key != "network"}
        assert {key: getattr(method.settings, key) for key in pool_options} == pool_options
        assert {key: getattr(method.learner.network.settings, key) for key in options["network"]} == options["network"]


def test_user_attributes_are_preserved(load_fixture, tmp_path):
    load_fixture(2, "own-subclasses").save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert type(model) is NamedClassifier and model.deployment == {"site": "north"}
    assert type(model._method.user_counts) is BlockCounts and model._method.user_counts.row_count > 900


@pytest.mark.parametrize("version", SPECS)
@pytest.mark.parametrize("name", ["remembered", "rehearse", "module-batchnorm"])
def test_named_state_can_be_recalled(version, name, load_fixture):
    (X, y), model = create_classification_stream(), load_fixture(version, name)
    model.recall("before")
    assert np.mean(model.predict_many(X[:350]) == y[:350]) > 0.9


def test_format_2_rows_stay_pending(load_fixture):
    model = load_fixture(2, "waiting")
    assert model.pending == 20 and model.label("order 522", "north")
    assert model.rows_seen == 523 and "north" in model.classes


def test_format_1_label_by_id_is_learned_as_a_new_row(load_fixture):
    model = load_fixture(1, "waiting")
    assert model.pending == 17 and not model.label("order 522", "north")
    model.learn_one(create_classification_stream()[0][522], "north", id="order 522")
    assert model.rows_seen == 524 and "north" in model.classes


@pytest.mark.parametrize(
    ("version", "loader"), [(1, load_pickle), (2, load_pickle), (2, lambda path: pickle.loads(path.read_bytes()))]
)
def test_released_pipeline_loads(version, loader, fixture_directories):
    pipeline = loader(fixture_directories[version] / "pipeline.pickle")
    assert [pipeline.predict_one({"a": a, "b": 0.0, "noise": 1.0}) for a in (-1.0, 1.0)] == ["west", "east"]


def test_released_trace_loads(fixture_directories):
    path = fixture_directories[2] / "trace.pickle"
    for trace, concepts, forecast in (pickle.loads(path.read_bytes()), load_pickle(path)):
        assert {"error": np.nanmean(trace.error), "events": list(map(str, trace.events))} == EXPECTED[2]["trace"]
        assert trace.probabilities.shape == (1700, 2) and len(concepts) == 2 and forecast.concept == 1


def test_released_river_metrics_load_and_resume(fixture_directories):
    metrics = pickle.loads(pickle.dumps(pickle.loads((fixture_directories[2] / "river-metrics.pickle").read_bytes())))
    assert [metric.get() for metric in metrics] == pytest.approx(EXPECTED[2]["river-metrics"])
    accuracy, context_f1 = metrics[0], metrics[2]
    accuracy.update("east", "west")
    context_f1.update("east", "west", concept=0, believed=1)
    assert accuracy.get() == pytest.approx(EXPECTED[2]["river-metrics"][0] * 1700 / 1701)
    assert 0 < EXPECTED[2]["river-metrics"][2] - context_f1.get() < 0.01


def test_format_1_extra_is_preserved(fixture_directories):
    model, extra = checkpoint.read(fixture_directories[1] / "with-extra.safetensors")
    trace = model.prequential(extra["X"], extra["y"], delay=3)
    assert [event.kind for event in trace.events] == ["devolve"]
    assert all(str(event).startswith(f"Row {event.row:,}") for event in model.events)
    assert np.mean(trace.y_pred[-300:] == extra["y"][-300:]) > 0.9


def test_format_2_user_attribute_on_an_event_is_preserved(fixture_directories):
    record = file.read_record(fixture_directories[2] / "cpf.safetensors")[1]
    record = record._replace(manifest=record.manifest.replace('"event",{', '"event",{"is_acknowledged":true,'))
    model, _ = Unpacker(migrate_checkpoint(2, record, None), checkpoint.import_tagged_class).unpack_record()
    assert [event.is_acknowledged for event in model._events] == [True, True]


def test_format_2_extra_is_preserved(fixture_directories):
    extra = checkpoint.read(fixture_directories[2] / "replay.safetensors")[1]
    assert extra["name"] == "replay" and extra["array"].tolist() == [0, 1, 2]


def test_run_with_batch_routed_scores_restarts(fixture_directories):
    record = file.read_record(fixture_directories[2] / "replay.safetensors")[1]
    metadata = ["dict", ["run", ["dict", ["journal", 10, "held_out", ["list", [0.5], None]]]]]
    record = Record(json.dumps(json.loads(record.manifest) | {"extra": metadata}), record.arrays, [])
    assert "journal" in record.manifest and "journal" not in migrate_checkpoint(2, record, None).manifest


@pytest.mark.parametrize("version", SPECS)
def test_released_run_is_continued_and_reported(version, fixture_directories, tmp_path):
    shutil.copytree(fixture_directories[version] / "run", tmp_path / "monday")
    frame, y = create_table_stream()
    frame.assign(side=y)[523:1500].to_csv(tmp_path / "tuesday.csv", index=False)
    run_command("run tuesday.csv --from monday --out tuesday", tmp_path)
    run_command("report monday tuesday --out both", tmp_path)
    assert json.loads((tmp_path / "tuesday/metrics.json").read_text())["accuracy"] > 0.9


def test_released_live_directory_resumes(fixture_directories, tmp_path):
    shutil.copytree(fixture_directories[2] / "live", tmp_path / "live")
    records = [{"order": 202, "side": 1}, {"order": 203, "a": 2.0, "b": 0.0}, {"order": 204, "a": -2.0, "b": 0.0}]
    stdin = "".join(json.dumps(record) + "\n" for record in records)
    result = run_command("live --label side --id order --out live", tmp_path, stdin)
    assert [json.loads(line)["y_pred"] for line in result.stdout.splitlines()] == [1, 0]
    model, extra = checkpoint.read(tmp_path / "live/checkpoint.safetensors")
    assert (model.rows_seen, model.pending, len(extra["run"]["opening"]["labels"])) == (205, 4, 201)


def test_newer_pickle_is_rejected():
    with pytest.raises(ValueError, match="format 3, newer"), pytest.MonkeyPatch.context() as patch:
        content = pickle.dumps(PoolClassifier())
        patch.setattr("ocl_recur.storage.version.FORMAT_VERSION", 2)
        pickle.loads(content)
