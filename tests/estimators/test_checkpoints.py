import datetime as dt
import pickle
import sys
from collections import deque
from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from river import drift

from ocl_recur import PoolClassifier, load
from ocl_recur.learners import ExperienceReplay
from ocl_recur.rows import Rows
from ocl_recur.storage import file
from ocl_recur.storage.packing import Packer, Unpacker


@pytest.fixture
def checkpoint_path(make_recurring_stream, tmp_path):
    model = PoolClassifier()
    model.learn_many(*make_recurring_stream(visit_count=1, visit_length=40)[:2])
    model.save(tmp_path / "model")
    return tmp_path / "model"


def round_trip(value):
    return Unpacker(Packer().pack_record(value)).unpack_record()[0]


def rewrite_manifest(path, old, new):
    """Replace `old` with `new` in the manifest of the checkpoint at `path`, keeping its checksum valid."""
    record = file.read_record(path)[1]
    assert old in record.manifest
    file.write_checkpoint(path, record._replace(manifest=record.manifest.replace(old, new)))
    return path


def test_labels_and_feature_names_preserve_types(tmp_path):
    values = ["2", 2, 2.5, True, 10**30, ("a", (1, None)), b"\xff", Decimal("0.1"), np.int16(7), np.str_("seven")]
    values += [dt.date(2020, 1, 2), dt.datetime(2021, 1, 2, 3, tzinfo=dt.UTC), pd.Timestamp("2022-01-01 00:00:00.5")]
    values += [np.datetime64("2023-01-01"), dt.timedelta(1, 2, 3), "\ud800 é"]
    model = PoolClassifier()
    for value in values:
        model.learn_one({value: 1.0}, value)
    model.save(tmp_path / "model")
    loaded, expected = load(tmp_path / "model"), [(type(value), value) for value in values]
    assert [(type(label), label) for label in loaded.predict_proba_one({})] == expected
    assert [(type(name), name) for name in loaded.feature_names] == expected


def test_round_trip_preserves_shared_references_and_array_layout():
    array, rng = np.arange(6.0).reshape(2, 3).T, np.random.default_rng(0)
    rows, cyclic_deque = Rows(array, np.array(1), array[::2, 0]), deque(maxlen=3)
    cyclic_deque.append(cyclic_deque)
    restored = round_trip([rng, rows, {(1, 2): rows}, array, rng, cyclic_deque, {float("inf")}, np.empty((0, 2))])
    assert (
        restored[1] is restored[2][1, 2]
        and restored[1].X is restored[3]
        and restored[0] is restored[4]
        and restored[5][0] is restored[5]
    )
    assert restored[3].tolist() == array.tolist() and restored[3].flags.f_contiguous and restored[3].flags.writeable
    assert (restored[1].y.shape, restored[1].row.tolist(), restored[5].maxlen, restored[7].shape) == (
        (),
        [0, 2],
        3,
        (0, 2),
    )
    assert restored[0].random() == rng.random()


@pytest.mark.parametrize(
    ("arguments", "type_name"),
    [({"detector": drift.ADWIN()}, "river.drift.adwin.ADWIN"), ({"distance": np.not_equal}, "numpy.ufunc")],
)
def test_unsupported_object_fails_to_save_but_can_be_pickled(
    checkpoint_path, make_recurring_stream, assert_same_model, arguments, type_name
):
    (X, y, _), model, before = (
        make_recurring_stream(visit_count=1, visit_length=40),
        PoolClassifier(**arguments),
        checkpoint_path.read_bytes(),
    )
    model.learn_many(X, y)
    with pytest.raises(TypeError, match=f"{type_name}.*pickle"):
        model.save(checkpoint_path)
    assert checkpoint_path.read_bytes() == before
    assert_same_model(pickle.loads(pickle.dumps(model)), model, X)


def test_callables_are_excluded_from_checkpoint(checkpoint_path):
    PoolClassifier(learner=partial(ExperienceReplay, replayed=5), on_event=lambda event: None).save(checkpoint_path)
    events = []
    model = load(checkpoint_path, on_event=events.append)
    model.learn_one([1.0], "a")
    model.remember("now")
    assert [event.kind for event in events] == ["remember"]
    reference = PoolClassifier(learner=partial(ExperienceReplay, replayed=5))
    reference.learn_one([1.0], "a")
    reference.remember("now")
    X = np.random.default_rng(0).normal(size=(100, 1))
    np.testing.assert_array_equal(*(estimator.prequential(X, X[:, 0] > 0).error for estimator in (model, reference)))


def test_failed_write_preserves_existing_file(checkpoint_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("no space left")

    before = checkpoint_path.read_bytes()
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        PoolClassifier().save(checkpoint_path)
    assert checkpoint_path.read_bytes() == before and list(checkpoint_path.parent.iterdir()) == [checkpoint_path]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[:-1], "truncated"),
        (lambda content: content[:20], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: content[:-9] + b"x" * 9, "damaged"),
        (lambda content: pickle.dumps([1, 2, 3]), "not an ocl_recur checkpoint"),
        (lambda content: safetensors.numpy.save({"weight": np.ones(3)}), "not an ocl_recur checkpoint"),
        (lambda content: content.replace(b'format":"3"', b'format":"4"'), "format 4, newer"),
    ],
)
def test_corrupt_file_raises_value_error(checkpoint_path, corrupt, message):
    checkpoint_path.write_bytes(corrupt(checkpoint_path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load(checkpoint_path)


def test_load_rejects_missing_file_and_unexpected_module(checkpoint_path):
    with pytest.raises(FileNotFoundError):
        load(checkpoint_path.with_name("other"))
    with pytest.raises(ValueError, match="module and optimizer must be None"):
        load(checkpoint_path, module=dict)


@pytest.mark.parametrize("name", ["tabnanny:NannyNag", "ocl_recur.storage.packing:Packer"])
def test_load_instantiates_only_stateful_classes_and_imports_no_other_module(checkpoint_path, name):
    with pytest.raises(ImportError, match=name):
        load(rewrite_manifest(checkpoint_path, '"part","reservoir"', f'"part","{name}"'))
    assert "tabnanny" not in sys.modules


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"capacity":', '"limit":', "'reservoir' lacks the field 'capacity'"),
        ('"rise":', '"increase":', "'pool-settings' lacks the field 'rise'"),
        ('"drift":', '"change":', "'alarm' lacks the field 'drift'"),
        ('"seen":', '"age":0,"seen":', "'reservoir' has the unknown field 'age'"),
        ('"budgeted":false', '"budgeted":["unset"]', "'budgeted' of the part 'reservoir' has no value"),
        ('"note":null', '"note":3', "'note' of the part 'rows' has the wrong type int"),
        (
            '"trees","forest"',
            '"trees","jungle"',
            "'experts' of the part 'prediction-layer' has the unknown key 'jungle'",
        ),
        ('"stacker.weights",[', '"stacker.gains",[', "'arrays' of the part .* has the unknown key 'stacker.gains'"),
        ('/usual","<f8",[1]', '/usual","<f8",[1,1]', r"'usual' of the part 'belief' has the shape \(1, 1\)"),
    ],
)
def test_load_validates_record_against_schema(checkpoint_path, old, new, message):
    if "alarm" in message:
        PoolClassifier(method="restart").save(checkpoint_path)
    with pytest.raises(ValueError, match=message):
        load(rewrite_manifest(checkpoint_path, old, new))
