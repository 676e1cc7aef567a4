"""Temporary changes to a strategy or a plugin, whose callbacks communicate only through attributes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def override_attributes(target: object, **values: Any) -> Iterator[None]:
    """Set instance attributes of `target` for the duration of the context, and restore or delete them on exit."""
    attributes = vars(target)
    originals = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(originals)
