"""The schemas match the classes and the snapshots. `python tests/storage/test_schema.py` rewrites the snapshots."""

import ast
import dataclasses
import inspect
import pickle
import pkgutil
import re
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
from record_inspection import find_undeclared_attributes
from stored_models import FORMAT_2_MODELS

import ocl_recur
from ocl_recur import PoolClassifier, load
from ocl_recur.methods import METHODS
from ocl_recur.methods.baselines import Finetune
from ocl_recur.pool import predictor
from ocl_recur.pool.experts import registry
from ocl_recur.pool.layer import LAYOUT
from ocl_recur.pool.row_state.layout import iterate_arrays
from ocl_recur.state import Stateful
from ocl_recur.storage import file, version
from ocl_recur.storage.schema import AREAS, SCHEMAS, ClassSchema
from ocl_recur.storage.schema.declaration import TRANSIENT, Schema
from ocl_recur.storage.schema.pool import EXPERT_NAMES, LAYER_ARRAY_NAMES, OUTPUT_NAMES
from ocl_recur.storage.tags import get_builtin_tags, get_explicit_tag

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")
AREAS_BY_NAME = {area.__name__.rpartition(".")[2]: area for area in AREAS}
TRANSIENT_TAGS = {"class-masks", "entries", "router", "unlabelled"}
CUSTOM_STATE_TAGS = {"entity-table", "residual-calibrator", "prediction-layer", "waiting", "window"}


@cache
def find_tagged_classes():
    classes = {}
    for info in pkgutil.walk_packages(ocl_recur.__path__, "ocl_recur."):
        if info.name != "ocl_recur.__main__" and (find_spec("avalanche") or "ocl_recur.avalanche" not in info.name):
            for cls in vars(import_module(info.name)).values():
                if isinstance(cls, type) and (tag := get_explicit_tag(cls)):
                    assert classes.setdefault(tag, cls) is cls
    return classes


@cache
def find_assigned_attributes(cls):
    """Return the attributes that the source of `cls` assigns on `self`, or annotates as a field."""
    definition = ast.parse(inspect.getsource(cls)).body[0]
    stores = [node for node in ast.walk(definition) if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store]
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else ()
    return {*(node.attr for node in stores if ast.unparse(node.value) == "self"), *fields, *getattr(cls, "_fields", ())}


def format_snapshot(area):
    """Return a line for each tag with its base tags, and one for each stored field. No Python name appears."""
    lines = []
    for schema in sorted(area.SCHEMAS, key=lambda schema: schema.tag):
        lines.append(" < ".join(get_builtin_tags(find_tagged_classes()[schema.tag])))
        fields = (field for field in schema.attributes.values() if field is not TRANSIENT)
        for field in sorted(fields, key=lambda field: field.name):
            types = " | ".join(cls.__name__ for cls in getattr(field.type, "__args__", [field.type]))
            lines.append(f"    {field.name}: {types}" + (f" {field.shape}" if field.shape else ""))
            lines += [f"        {key}" for key in sorted(field.keys or ())]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("name", AREAS_BY_NAME)
def test_stored_fields_match_snapshot(name):
    """After a change, add a step to the latest migration, and then rewrite the snapshots."""
    if name == "avalanche":
        pytest.importorskip("avalanche")
    assert format_snapshot(AREAS_BY_NAME[name]) == (SNAPSHOT_DIRECTORY / f"{name}.txt").read_text()


def test_every_tag_has_one_schema_or_is_transient():
    assert find_tagged_classes().keys() - SCHEMAS.keys() == TRANSIENT_TAGS
    assert len(SCHEMAS) == sum(len(area.SCHEMAS) for area in AREAS)


def test_schemas_declare_exactly_the_assigned_attributes():
    mismatches = {}
    for tag, cls in find_tagged_classes().items():
        if tag not in TRANSIENT_TAGS | CUSTOM_STATE_TAGS:
            schema, bases = ClassSchema(cls), [base for base in cls.__mro__ if base.__module__.startswith("ocl_recur")]
            assigned = set().union(*map(find_assigned_attributes, bases)) - set(getattr(cls, "caches", ()))
            assigned = {name for name in assigned if not isinstance(getattr(cls, name, None), property)}
            declared = schema.fields.keys() | schema.transient_names
            class_level = {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}
            mismatches[tag] = (assigned - declared) | (declared - assigned - class_level)
            assert len(schema.stored_names) == len(schema.fields), f"{tag} uses a stored name twice"
    assert {tag: names for tag, names in mismatches.items() if names} == {}


def test_experts_and_their_arrays_are_declared():
    assert (predictor.EXPERT_NAMES, registry.OUTPUT_NAMES) == (EXPERT_NAMES, OUTPUT_NAMES)
    saved_names = {name for name, layout, _ in iterate_arrays(LAYOUT, LAYOUT) if not layout.is_scratch}
    assert saved_names == set(LAYER_ARRAY_NAMES)


def test_every_method_has_a_schema():
    assert METHODS.keys() <= SCHEMAS.keys()


def test_user_attribute_on_a_builtin_part_is_preserved(tmp_path):
    model = FORMAT_2_MODELS["cpf"].create_trained_model()
    model.events[0].is_acknowledged = True
    model.save(tmp_path / "model")
    assert load(tmp_path / "model").events[0].is_acknowledged
    assert find_undeclared_attributes(model) == {("event", "is_acknowledged")}


def test_missing_attribute_is_an_error_on_saving(tmp_path):
    model = PoolClassifier(method="finetune")
    del model._method.rng
    with pytest.raises(TypeError, match="'rng' of the part 'finetune' has no value"):
        model.save(tmp_path / "model")


class Annotated(Finetune):
    def __init__(self, setup):
        super().__init__(setup)
        self.comment = "user attribute"


def test_renamed_base_attribute_is_mapped_in_a_user_subclass(tmp_path, monkeypatch):
    PoolClassifier(method=Annotated).save(tmp_path / "model")
    attributes = dict(SCHEMAS["method-base"].attributes)
    attributes["generator"] = attributes.pop("rng")
    monkeypatch.setitem(SCHEMAS, "method-base", Schema("method-base", **attributes))
    state = vars(load(tmp_path / "model")._method)
    assert state["comment"] == "user attribute" and "generator" in state and "rng" not in state

    attributes["comment"] = attributes.pop("generator")
    monkeypatch.setitem(SCHEMAS, "method-base", Schema("method-base", **attributes))
    with pytest.raises(ValueError, match=r"'comment' .* is now an attribute of its base class"):
        load(tmp_path / "model")


def test_builtin_class_without_tag_is_not_stored_by_path(tmp_path):
    with pytest.raises(TypeError, match="Stateful, which has no tag"):
        PoolClassifier().save(tmp_path / "model", extra=Stateful())


@pytest.mark.parametrize("name", ["new-class", "series", "text", "module-deltas", "image-backbone", "own-method"])
def test_record_names_no_module_of_the_package(name, tmp_path):
    model = FORMAT_2_MODELS[name].create_trained_model()
    model.save(tmp_path / "model")
    assert "ocl_recur" not in file.read_record(tmp_path / "model")[1].manifest
    assert set(re.findall(rb"ocl_recur[\w.]*", pickle.dumps(model))) == {type(model).__module__.encode()}


@pytest.mark.parametrize("name", ["pool", "rehearse", "names", "module-batchnorm", "table", "waiting", "untrained"])
def test_another_release_rebuilds_the_transient_state(name, tmp_path, monkeypatch):
    spec = FORMAT_2_MODELS[name]
    model = spec.create_trained_model()
    model.save(tmp_path / "model")
    monkeypatch.setattr(version, "SOURCE_HASH", "another release")
    loaded = load(tmp_path / "model", **spec.load_arguments)
    assert spec.query_model(loaded)["predictions_by_concept"] == spec.query_model(model)["predictions_by_concept"]
    assert spec.compute_resumed_error(loaded) < spec.compute_resumed_error(model) + 0.01


if __name__ == "__main__":
    for area_name, area in AREAS_BY_NAME.items():
        (SNAPSHOT_DIRECTORY / f"{area_name}.txt").write_text(format_snapshot(area))
