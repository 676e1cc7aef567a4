"""A record as a graph of plain data, which a migration can edit without any class of the model."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ocl_recur.storage.packing import MAPPING_TYPES, SEQUENCE_TYPES, Packer, Unpacker
from ocl_recur.storage.schema import State
from ocl_recur.storage.schema.declaration import UNSET

NAMED_TUPLE_FIELDS = {"alarm": ("drift", "suspects")}
"""The built-in named tuples that formats 1 and 2 stored by position."""


class Part(dict[str, Any]):
    """A part's fields by stored name. Like the object that it stands for, it is compared by identity."""

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__  # type: ignore[assignment]

    def __init__(self, tag: str, /, **fields: Any) -> None:
        super().__init__(fields)
        self.tag = tag
        self.user_attributes: State = {}

    def add_missing(self, **fields: Any) -> None:
        """Set those of `fields` that have no value yet."""
        self.update({name: value for name, value in fields.items() if self.get(name, UNSET) is UNSET})

    def discard(self, *names: str) -> None:
        """Remove those of the fields `names` that are present."""
        for name in names:
            self.pop(name, None)


@dataclass(frozen=True)
class ClassReference:
    """A class as a value, such as the argument `method=`."""

    tag: str


class TaggedTuple(tuple[Any, ...]):
    """A named tuple that is stored by position."""

    tag: str


class GraphUnpacker(Unpacker):
    """Reads a record as plain data. The transient state of format 2, its `scratch`, joins the other fields."""

    def unpack_graph(self) -> Part:
        manifest = json.loads(self.record.manifest)
        graph = Part("manifest", model=self.unpack(manifest["model"]), extra=self.unpack(manifest["extra"]))
        for index, nodes in manifest.get("scratch", ()):
            self.memo[index].update(self.unpack_fields(nodes))
        return graph

    def read_class(self, tag: str) -> ClassReference:
        return ClassReference(tag)

    def read_named_tuple(self, tag: str, items: list[Any]) -> Part | TaggedTuple:
        values = TaggedTuple(map(self.unpack, items))
        values.tag = tag
        if tag in NAMED_TUPLE_FIELDS:
            return Part(tag, **dict(zip(NAMED_TUPLE_FIELDS[tag], values, strict=True)))
        return values

    def read_part(self, tag: str, field_nodes: State, user_nodes: State | None = None) -> Part:
        part = self.memoize(Part(tag))
        part.update(self.unpack_fields(field_nodes))
        part.user_attributes = self.unpack_fields(user_nodes or {})
        return part


class GraphPacker(Packer):
    """Writes plain data as a record without transient state. A live part is written under its attribute names."""

    def __init__(self) -> None:
        super().__init__(is_pickling=True)
        self.uses_schema = False

    def pack(self, value: Any, path: str) -> Any:
        if isinstance(value, ClassReference):
            return ["class", value.tag]
        if isinstance(value, type) and issubclass(value, Part):  # the substitute for a pickled class
            return ["class", vars(value)["tag"]]
        if isinstance(value, TaggedTuple):
            return ["named tuple", value.tag, self.pack_items(value, path)]
        return super().pack(value, path)

    def pack_mutable(self, value: Any, path: str) -> Any:
        if isinstance(value, Part):
            return self.pack_tagged_fields(value.tag, value, value.user_attributes, path)
        return super().pack_mutable(value, path)


def iterate_parts(graph: Part) -> Iterator[Part]:
    """Yield once each part that the graph has now, before the parts in its fields.

    The caller may edit a yielded part. Parts that it adds are not yielded, nor are those that it makes unreachable.
    """
    original_parts = set(_traverse_graph(graph))
    return (part for part in _traverse_graph(graph) if part in original_parts)


def _traverse_graph(graph: Part) -> Iterator[Part]:
    visited: dict[int, Any] = {}  # references each container, so that its id is not reused
    stack: list[Any] = [graph]
    while stack:
        if id(value := stack.pop()) in visited:
            continue
        if isinstance(value, Part):
            yield value
            children = [*value.values(), *value.user_attributes.values()]
        elif type(value) in MAPPING_TYPES:
            children = [*value, *value.values()]
        elif type(value) in SEQUENCE_TYPES or isinstance(value, TaggedTuple):
            children = list(value)
        else:
            continue
        visited[id(value)] = value
        stack += reversed(children)
