"""The mapping between classes and the tags that identify them in a record."""

from collections.abc import Callable, Iterator
from typing import Any

from ocl_recur.state import Stateful

PACKAGE_PREFIX = "ocl_recur."

TagImporter = Callable[[str], object]
"""Imports the module that defines a tag's class, if it knows of one."""


class RootPart(Stateful):
    """A public object at the root of its own record.

    Its `__getstate__` returns the record, for pickle. Inside another object's record it is a foreign object.
    """


def is_builtin(cls: type) -> bool:
    """Return whether this package, rather than a user, defines `cls`."""
    return cls.__module__.startswith(PACKAGE_PREFIX)


def get_explicit_tag(cls: type) -> str | None:
    return vars(cls).get("_tag")


def get_tag(cls: type) -> str:
    """Return the tag of `cls`. A user's class without an explicit tag is identified as `module:Class`."""
    if is_builtin(cls) and get_explicit_tag(cls) is None:
        raise TypeError(f"a checkpoint cannot hold the class {cls.__qualname__}, which has no tag")
    return _get_tag_or_path(cls)


def get_builtin_tags(cls: type) -> tuple[str, ...]:
    """Return the tags of the built-in classes among `cls` and its bases, in method resolution order."""
    return tuple(tag for base in cls.__mro__ if is_builtin(base) and (tag := get_explicit_tag(base)))


def find_class(tag: str, import_tag: TagImporter | None = None) -> Any:
    """Return the `Stateful` class or named tuple with this tag, or raise `ImportError`."""
    if (cls := _find_defined_class(tag)) is None and import_tag is not None:
        import_tag(tag)
        cls = _find_defined_class(tag)
    if cls is None:
        raise ImportError(f"the checkpoint needs the class {tag}: import or define it before loading")
    return cls


def _get_tag_or_path(cls: type) -> str:
    return get_explicit_tag(cls) or f"{cls.__module__}:{cls.__qualname__}"


def _find_defined_class(tag: str) -> type | None:
    """Return the latest definition, since a notebook cell may run twice. A user's class may have changed its module."""
    for base in (Stateful, tuple):
        classes = {_get_tag_or_path(cls): cls for cls in _iterate_subclasses(base)}
        moved = [cls for other_tag, cls in classes.items() if other_tag.endswith(f":{tag.partition(':')[2]}")]
        if tag in classes or len(moved) == 1:
            return classes.get(tag) or moved[0]
    return None


def _iterate_subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)
