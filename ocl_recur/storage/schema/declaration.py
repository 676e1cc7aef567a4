"""The types in which a class's stored fields are declared."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from typing import Any, Final, Literal


class Marker(Enum):
    TRANSIENT = "transient"
    UNSET = "unset"


TRANSIENT: Final = Marker.TRANSIENT
"""Declares an attribute that only the writing release reads back. Any other release has the part rebuild it."""
UNSET: Final = Marker.UNSET
"""The stored value of a field that the instance does not set, such as a setting that is left at its default."""


@dataclass(frozen=True)
class Field:
    """A persistent attribute."""

    name: str
    """The name under which it is stored."""
    type: Any = object
    """What its value must be an instance of."""
    keys: Collection[str] | None = None
    """For a dict or a list of names that the code looks up: the names that it may contain."""
    shape: tuple[int | None, ...] | None = None
    """For an array: the length of each axis that is fixed by its layout, and None for each other axis."""
    is_rebuildable: bool = False
    """Whether a migration may set it to `UNSET`, so that the part rebuilds it as it does transient attributes."""


class Schema:
    """The attributes that the class with `tag` adds to those of its base classes, or redeclares.

    Each keyword is an attribute's Python name, and its value is the stored name, a `Field`, or `TRANSIENT`. The
    attributes that a class lists in `caches` are never stored, and are not declared.
    """

    def __init__(self, tag: str, /, **attributes: str | Field | Literal[Marker.TRANSIENT]) -> None:
        self.tag = tag
        self.attributes = {
            name: Field(value) if isinstance(value, str) else value for name, value in attributes.items()
        }


def declare_fields(field_type: object, *names: str) -> dict[str, Field]:
    """Return the keywords of a `Schema` for attributes of one type that are stored under their own names."""
    return {name: Field(name, field_type) for name in names}
