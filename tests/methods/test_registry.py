"""Tests of each way to name a user-defined method."""

import os
import subprocess
import sys

import pytest

from ocl_recur import PoolClassifier, methods
from ocl_recur.methods.baselines import Finetune

METHOD_SOURCE = '''
from ocl_recur.methods.restart import Restart


class Custom(Restart):
    """A custom method."""

    concept = 7
'''


@pytest.fixture(autouse=True)
def reset_registry(monkeypatch, tmp_path):
    monkeypatch.setattr(methods, "_registered_methods", {})
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("custom_method", None)


def run_python(code, path):
    python_path = os.pathsep.join([str(path), *sys.path])
    process = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": python_path}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_registered_method_is_listed_usable_and_importable(tmp_path):
    (tmp_path / "custom_method.py").write_text(METHOD_SOURCE)
    methods.register("custom", methods.find("custom_method.py:Custom"))
    assert methods.describe()["custom"] == "A custom method."
    assert (
        methods.get_importable_name("custom")
        == methods.get_importable_name("custom_method.py:Custom")
        == f"{tmp_path / 'custom_method.py'}:Custom"
    )
    model = PoolClassifier(method="custom")
    model.learn_one({"x": 1}, "a")
    assert model.concept == 7


def test_entry_point_method_is_listed_without_import_and_its_checkpoint_loads(tmp_path):
    (tmp_path / "custom_method.py").write_text(METHOD_SOURCE)
    (info := tmp_path / "custom-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: custom\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ocl_recur.methods]\ncustom = custom_method:Custom\n")
    model = PoolClassifier(method="custom_method.py:Custom")
    model.learn_one({"x": 1}, "a")
    model.save("model")
    code = """
import sys
from ocl_recur import methods
print("custom" in methods.describe(), {"custom_method", "numba", "torch"} & set(sys.modules))
from ocl_recur import load
print(load("model").predict_one({"x": 1}))
"""
    assert run_python(code, tmp_path).splitlines() == ["True set()", "a"]


def test_method_file_can_be_imported_after_failed_import(tmp_path):
    (tmp_path / "custom_method.py").write_text("import no_such_module")
    with pytest.raises(ImportError):
        methods.find("custom_method.py:Custom")
    (tmp_path / "custom_method.py").write_text(METHOD_SOURCE)
    assert methods.find("custom_method.py:Custom").__name__ == "Custom"


def test_method_file_cannot_shadow_another_module(tmp_path):
    (tmp_path / "random.py").write_text(METHOD_SOURCE)
    with pytest.raises(ValueError, match="rename it"):
        methods.find("random.py:Custom")


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("selekt", ValueError, "there are: pool"),
        (":Custom", ValueError, "there is no method"),
        ("absent.py:Custom", FileNotFoundError, "no method file"),
        ("json:Custom", ValueError, "no class 'Custom'"),
        ("json:JSONDecoder", TypeError, "not a subclass"),
    ],
)
def test_invalid_method_name_raises_descriptive_error(name, error, message):
    with pytest.raises(error, match=message):
        methods.find(name)


def test_invalid_registration_names_and_local_classes_raise_errors():
    class Local(Finetune):
        pass

    for name in ("pool", "a:b", "two words"):
        with pytest.raises(ValueError, match=repr(name)):
            methods.register(name, Local)
    methods.register("local", Local)
    with pytest.raises(ValueError, match="top of a module"):
        methods.get_importable_name("local")
