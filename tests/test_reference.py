"""The API reference includes every public name, and its docstrings describe every parameter."""

import re
from importlib import import_module
from pathlib import Path

import griffe
import pytest

from ocl_recur import methods

ROOT = Path(__file__).parents[1]
ENTRY_PATTERN = re.compile(r"(?m)^::: (\S+)(?:\n +options:\s.*members: \[(.*)\])?")
ENTRIES = {
    path: re.findall(r"\w+", members) if members is not None else None
    for page in sorted(ROOT.glob("docs/reference/*.md"))
    for path, members in (entry.groups() for entry in ENTRY_PATTERN.finditer(page.read_text(encoding="utf-8")))
}
"""Each object path in the reference, mapped to its listed members, or to None if all are included."""


@pytest.fixture(scope="module")
def package():
    return griffe.load("ocl_recur", search_paths=[ROOT], docstring_parser="numpy", allow_inspection=False)


def find_undocumented(definition, members=None):
    """Return the names in a function or class that lack a summary or a description, or that no longer exist."""
    if not definition.docstring or definition.docstring.value.startswith(">>>"):
        return [definition.name]
    sections = [item.value for item in definition.docstring.parse("numpy", warnings=False) if item.kind == "parameters"]
    documented = {parameter.name.lstrip("*") for section in sections for parameter in section if parameter.description}
    if "dataclass" in definition.labels:
        documented |= {name for name, field in definition.all_members.items() if field.docstring}
    # A method's `setup` is passed by the estimator, so users need no description of it.
    problems = [item.name for item in definition.parameters if item.name not in {*documented, "self", "cls", "setup"}]
    problems += sorted(documented - {item.name for item in definition.parameters} - {*definition.all_members, "setup"})
    for name, member in definition.all_members.items() if definition.is_class else ():
        if not name.startswith("_") and member.is_function and (name in members if members is not None else True):
            problems += [f"{name}: {item}" for item in find_undocumented(member)]
    return problems


@pytest.mark.parametrize("path", ENTRIES)
def test_each_parameter_is_documented(path, package):
    assert find_undocumented(package[path.removeprefix("ocl_recur.")], ENTRIES[path]) == []


def test_empty_member_list_disables_inherited_members():
    """Otherwise mkdocstrings renders every inherited member of the entry, including private ones."""
    text = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/reference/*.md"))
    assert text.count("members: []") == text.count("inherited_members: false, members: []")


def test_missing_documentation_is_detected():
    code = '''
    class Model:
        """A model.

        Parameters
        ----------
        seed
            Of its weights.
        renamed
            No longer there.
        """
        def __init__(self, seed, rate): ...
        def learn(self, rows):
            """Learn."""
        def bare(self): ...
    '''
    with griffe.temporary_visited_module(code) as module:
        assert find_undocumented(module["Model"]) == ["rate", "renamed", "learn: rows", "bare: bare"]


def test_reference_includes_every_name_imported_in_manual():
    text = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/**/*.md"))
    names = {name for line in re.findall(r"(?m)^from ocl_recur\S* import (.*)", text) for name in line.split(", ")}
    for module in ("ocl_recur", "ocl_recur.metrics", "ocl_recur.streams"):
        names |= set(import_module(module).__all__)
    names |= {address.rpartition(":")[2] for name, (address, _) in methods.METHODS.items() if name != "pool"}
    assert names - {part for path in ENTRIES for part in path.split(".")} == set()
