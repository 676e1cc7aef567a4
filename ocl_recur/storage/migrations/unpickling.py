"""Substitutes for the private classes that pickles of earlier formats name by module path.

A substitute is a `Part`. It lives only until the `__setstate__` of the public object around it has migrated it.
"""

import pickle
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from ocl_recur.events import Event
from ocl_recur.storage.migrations.format1 import tags as format1_tags
from ocl_recur.storage.migrations.format1.models import migrate_event
from ocl_recur.storage.migrations.format2 import tags as format2_tags
from ocl_recur.storage.migrations.graph import Part, TaggedTuple
from ocl_recur.storage.tags import PACKAGE_PREFIX

TUPLE_TAGS = ("class-masks", "polished")

ClassFinder = Callable[[str, str], Any]


class PickledPart(Part):
    """Each subclass has a `tag`."""

    def __new__(cls, *_: Any) -> "PickledPart":
        part = super().__new__(cls)
        part.user_attributes = {}
        return part

    def __init__(self, *_: Any) -> None:
        """Format 1 passes a module's factories, which are also among the estimator's arguments."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


class PickledTuple(TaggedTuple):
    """Each subclass has a `tag`."""

    def __new__(cls, *items: Any) -> "PickledTuple":
        return super().__new__(cls, items)


class PickledEvent(Event):
    """Events are also pickled outside any model, so each is migrated in place."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        migrate_event(part := Part("event", **state))
        self.__class__ = Event  # type: ignore[assignment]
        vars(self).update(part)


def find_format2_class(module: str, name: str, find_class: ClassFinder) -> Any:
    """Return the substitute for a private name of format 2, and otherwise the result of `find_class`."""
    if (module, name) == (f"{PACKAGE_PREFIX}avalanche.metrics", "named_concept"):
        return None  # the default of `concept_of` is stored as None
    return _find_substitute(module, name, format2_tags.PICKLED_CLASS_TAGS) or find_class(module, name)


def find_legacy_class(module: str, name: str, find_class: ClassFinder) -> Any:
    """Like `find_format2_class`, for formats 1 and 2."""
    if (module, name) == (f"{PACKAGE_PREFIX}events", "Event"):
        return PickledEvent
    substitute = _find_substitute(module, name, format1_tags.PRIVATE_CLASS_TAGS)
    return substitute or find_format2_class(module, name, find_class)


class MigratingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return find_legacy_class(module, name, super().find_class)


def _find_substitute(module: str, name: str, tags: Mapping[str, str]) -> type | None:
    tag = tags.get(f"{module.removeprefix(PACKAGE_PREFIX)}.{name}") if module.startswith(PACKAGE_PREFIX) else None
    return None if tag is None else _create_substitute(tag)


@cache
def _create_substitute(tag: str) -> type:
    base = PickledTuple if tag in TUPLE_TAGS else PickledPart
    return type(base.__name__, (base,), {"tag": tag})
