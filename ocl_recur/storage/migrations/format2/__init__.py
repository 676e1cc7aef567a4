"""From format 2 to format 3. Each area's file registers its steps with `migrates`."""

import shlex
from functools import cache, partial

from ocl_recur.storage.migrations.format2 import avalanche, concepts, drift, estimators, methods, networks, pool
from ocl_recur.storage.migrations.format2.registry import STEPS_BY_TAG
from ocl_recur.storage.migrations.format2.tags import CLASSES
from ocl_recur.storage.migrations.graph import Part, iterate_parts
from ocl_recur.storage.schema.declaration import UNSET
from ocl_recur.storage.tags import TagImporter, find_class, get_builtin_tags

__all__ = ["avalanche", "concepts", "drift", "estimators", "methods", "migrate_graph", "networks", "pool"]


def migrate_graph(graph: Part, import_tag: TagImporter | None) -> None:
    if graph["model"].tag == "model":
        _flatten_estimator(graph["model"])
    get_lineage = cache(partial(_get_lineage, import_tag=import_tag))
    for part in iterate_parts(graph):
        lineage = get_lineage(part.tag)
        _separate_user_attributes(part, lineage)
        for step in [step for tag in lineage for step in STEPS_BY_TAG[tag]]:
            step(part)


def _get_lineage(tag: str, import_tag: TagImporter | None) -> list[str]:
    """Return the built-in tags of a class and of its bases, as format 2 had them, starting with the first base."""
    if tag in CLASSES:
        base_tag = CLASSES[tag][0]
        return [*(_get_lineage(base_tag, import_tag) if base_tag else ()), tag]
    base_tags = [base_tag for base_tag in get_builtin_tags(find_class(tag, import_tag)) if base_tag in CLASSES]
    return list(dict.fromkeys(tag for base_tag in reversed(base_tags) for tag in _get_lineage(base_tag, import_tag)))


@cache
def _get_field_names(tag: str) -> list[str]:
    return shlex.split(CLASSES[tag][1])  # a name with a space is quoted


def _flatten_estimator(part: Part) -> None:
    """Format 2 wrapped an estimator in the part `model`. In format 3 it is a part like any other."""
    old = dict(part)
    part.clear()
    part.tag = old["estimator"].tag
    part.update(old["arguments"], backbone_state=old["own"].pop("_backbone", None), method_state=old["method"])
    part.update(input_encoder=old["inputs"], label_encoder=old["labels"], pending_labels=old["waiting"])
    part["event_history"], part.user_attributes = old["events"], old["own"]


def _separate_user_attributes(part: Part, lineage: list[str]) -> None:
    """Format 2 mixed a user's attributes with the inherited ones, and omitted the attributes that were not set."""
    names = [name for tag in lineage for name in _get_field_names(tag)]
    part.user_attributes |= {name: part.pop(name) for name in list(part) if name not in names}
    if part.tag not in CLASSES or "settings-base" in lineage:
        part.add_missing(**dict.fromkeys(names, UNSET))
