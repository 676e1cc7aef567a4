"""The stored name of every persistent attribute, in one file for each area.

Renaming an attribute changes only its keyword in a `Schema`. Any other change to a schema changes the format, and needs
a step in `storage.migrations`.
"""

from typing import Any

from ocl_recur.storage.schema import (
    avalanche,
    concepts,
    drift,
    estimators,
    forecasting,
    grouped_pool,
    methods,
    networks,
    pool,
    shared_pool,
)
from ocl_recur.storage.schema.declaration import TRANSIENT, UNSET, Field
from ocl_recur.storage.tags import get_builtin_tags, get_tag, is_builtin

AREAS = (estimators, concepts, drift, pool, forecasting, shared_pool, grouped_pool, networks, methods, avalanche)
SCHEMAS = {schema.tag: schema for area in AREAS for schema in area.SCHEMAS}

State = dict[str, Any]


class ClassSchema:
    """The schemas of a class and of its bases, merged. Converts between attribute names and stored names.

    Undeclared attributes are a user's, from a subclass or set on an object such as an event. They are stored apart,
    under their own names. A test ensures that the package itself has none.
    """

    def __init__(self, cls: type) -> None:
        self.cls, self.tag, self.is_builtin = cls, get_tag(cls), is_builtin(cls)
        attributes: dict[str, Any] = {}
        for tag in reversed(get_builtin_tags(cls)):
            if tag not in SCHEMAS:
                raise TypeError(f"the part {tag!r} has no schema, so it can only be transient state")
            attributes |= SCHEMAS[tag].attributes
        self.fields: dict[str, Field] = {name: field for name, field in attributes.items() if field is not TRANSIENT}
        self.transient_names = attributes.keys() - self.fields.keys()
        self.stored_names = {field.name for field in self.fields.values()}

    def split_state(self, state: State) -> tuple[State, State, State]:
        """Return the stored fields, the user's attributes and the transient attributes, or raise `TypeError`."""
        undeclared = {name: value for name, value in state.items() if name not in self.fields}
        transient_state = {name: undeclared.pop(name) for name in list(undeclared) if name in self.transient_names}
        fields = {field.name: state.get(name, UNSET) for name, field in self.fields.items()}
        self._validate_fields(fields, TypeError)
        return fields, undeclared, transient_state

    def build_state(self, fields: State, user_attributes: State) -> State:
        """Return the persistent state by attribute name, or raise `ValueError`."""
        if missing := self.stored_names - fields.keys():
            raise ValueError(f"the part {self.tag!r} lacks the field {min(missing)!r}")
        if unknown := fields.keys() - self.stored_names:
            raise ValueError(f"the part {self.tag!r} has the unknown field {min(unknown)!r}")
        if conflicts := user_attributes.keys() & (self.fields.keys() | self.transient_names):
            raise ValueError(f"the attribute {min(conflicts)!r} of {self.tag!r} is now an attribute of its base class")
        self._validate_fields(fields, ValueError)
        state = {name: fields[field.name] for name, field in self.fields.items() if fields[field.name] is not UNSET}
        return state | user_attributes

    def needs_rebuild(self, state: State) -> bool:
        """Return whether a part with only this persistent `state` lacks attributes that it can rebuild."""
        rebuildable_names = (name for name, field in self.fields.items() if field.is_rebuildable)
        return bool(self.transient_names) or any(name not in state for name in rebuildable_names)

    def _validate_fields(self, fields: State, error_class: type[Exception]) -> None:
        """A user's subclass may omit or replace any inherited attribute, so only built-in classes are validated."""
        for name, field in self.fields.items() if self.is_builtin else ():
            value, problem = fields[field.name], None
            if value is UNSET:
                problem = None if field.is_rebuildable or hasattr(self.cls, name) else "has no value"
            elif not isinstance(value, field.type):
                problem = f"has the wrong type {type(value).__name__}"
            elif field.keys is not None and (unknown := set(value or ()).difference(field.keys)):
                problem = f"has the unknown key {min(unknown)!r}"
            elif field.shape is not None and not _matches_shape(value.shape, field.shape):
                problem = f"has the shape {value.shape}, not {field.shape}"
            if problem:
                raise error_class(f"the field {field.name!r} of the part {self.tag!r} {problem}")


def _matches_shape(shape: tuple[int, ...], pattern: tuple[int | None, ...]) -> bool:
    return len(shape) == len(pattern) and all(size in (None, shape[axis]) for axis, size in enumerate(pattern))
