"""Serialization of parts and plain data to a JSON manifest and named arrays. A manifest can build nothing else."""

import datetime as dt
import json
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import cache, partial
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pandas as pd

from ocl_recur.state import Stateful
from ocl_recur.storage import version
from ocl_recur.storage.schema import ClassSchema, State
from ocl_recur.storage.schema.declaration import UNSET
from ocl_recur.storage.tags import RootPart, TagImporter, find_class, get_explicit_tag, get_tag, is_builtin

JSON_TYPES = (type(None), bool, int, float, str)
CODECS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: (bytes.hex, bytes.fromhex),
    Decimal: (str, Decimal),
    dt.date: (dt.date.isoformat, dt.date.fromisoformat),
    dt.datetime: (dt.datetime.isoformat, dt.datetime.fromisoformat),
    dt.time: (dt.time.isoformat, dt.time.fromisoformat),
    dt.timedelta: (lambda span: [span.days, span.seconds, span.microseconds], lambda items: dt.timedelta(*items)),
    pd.Timestamp: (pd.Timestamp.isoformat, pd.Timestamp),
    np.str_: (str, np.str_),
    UUID: (str, UUID),
}
"""The encoder and the decoder of each immutable type that JSON lacks."""
SEQUENCE_TYPES = (tuple, frozenset, set, list, deque)
MAPPING_TYPES = (dict, OrderedDict)
TYPES_BY_NAME = {cls.__name__.lower(): cls for cls in (*CODECS, *SEQUENCE_TYPES, *MAPPING_TYPES)}
BIT_GENERATORS = {cls.__name__: cls for cls in (np.random.PCG64, np.random.Philox, np.random.SFC64)}


class Record(NamedTuple):
    """A serialized object."""

    manifest: str
    arrays: dict[str, np.ndarray]
    foreign_objects: list[Any]
    """The objects that only pickle can store, such as a River tree."""


class Packer:
    """Writes one record. A JSON value becomes itself, and any other value a node `[kind, ...]`.

    A repeated mutable value becomes `["same", n]`, where n numbers the mutable values in order of first occurrence.
    The objects in `excluded` are written as None. Any other foreign object raises `TypeError`, unless `is_pickling`.
    """

    def __init__(self, excluded: Iterable[Any] = (), is_pickling: bool = False) -> None:
        self.excluded_ids, self.is_pickling = {id(value) for value in excluded}, is_pickling
        self.memo: dict[int, tuple[int, Any]] = {}  # references each value, so that its id is not reused
        self.arrays: dict[str, np.ndarray] = {}
        self.foreign_objects: list[Any] = []
        self.transient_states: list[tuple[int, str, State]] = []
        self.uses_schema = True
        self.get_schema: Callable[[type], ClassSchema] = cache(ClassSchema)

    def pack_record(self, model: Any, extra: Any = None) -> Record:
        """The transient state comes last, so that a reader can skip it, and keeps its attribute names."""
        self.root = model
        manifest = {"model": self.pack(model, "model"), "extra": self.pack(extra, "extra")}
        manifest |= {"format": version.FORMAT_VERSION, "source_hash": version.SOURCE_HASH if self.uses_schema else None}
        self.uses_schema = False
        manifest["transient"] = [
            [index, self.pack_fields(state, f"transient/{path}")] for index, path, state in self.transient_states
        ]
        return Record(json.dumps(manifest, separators=(",", ":")), self.arrays, self.foreign_objects)

    def pack(self, value: Any, path: str) -> Any:
        """Return the node of `value`. `path` locates it in the record, and names its tensor if it is an array."""
        cls = type(value)
        if cls in JSON_TYPES:
            return value
        if id(value) in self.excluded_ids:
            return None
        if value is UNSET:
            return ["unset"]
        if cls in CODECS:
            return [cls.__name__.lower(), CODECS[cls][0](value)]
        if isinstance(value, np.generic):
            return ["scalar", value.dtype.str, value.tobytes().hex()]
        if isinstance(value, type) and issubclass(value, Stateful):
            return ["class", get_tag(value)]
        if cls in (tuple, frozenset):
            return [cls.__name__, self.pack_items(value, path)]
        is_named_tuple = isinstance(value, tuple) and hasattr(cls, "_fields")
        has_tag = is_named_tuple and get_explicit_tag(cls) is not None
        has_tuple_schema = has_tag and is_builtin(cls) and self.uses_schema
        if is_named_tuple and not has_tuple_schema and (has_tag or not self.is_pickling):
            return ["named tuple", get_tag(cls), self.pack_items(value, path)]
        if id(value) in self.memo:
            return ["same", self.memo[id(value)][0]]
        self.memo[id(value)] = len(self.memo), value
        return self.pack_part(value, value._asdict(), path) if has_tuple_schema else self.pack_mutable(value, path)

    def pack_mutable(self, value: Any, path: str) -> Any:
        cls = type(value)
        if cls is np.ndarray and value.dtype.kind in "biufcmMSU":
            # The memory order is preserved: a product with a transposed matrix rounds differently.
            order: Any = "F" if value.flags.f_contiguous and not value.flags.c_contiguous else "C"
            contiguous = np.asarray(value.T if order == "F" else value, order="C")
            self.arrays[path] = contiguous if value.dtype.kind in "biuf" else contiguous.reshape(-1).view(np.uint8)
            return ["array", path, value.dtype.str, value.shape, order]
        if cls in SEQUENCE_TYPES:
            return [cls.__name__, self.pack_items(value, path), getattr(value, "maxlen", None)]
        if cls in MAPPING_TYPES:
            return [cls.__name__.lower(), self.pack_items((item for pair in value.items() for item in pair), path)]
        if cls is np.random.Generator and type(value.bit_generator).__name__ in BIT_GENERATORS:
            return ["generator", self.pack(value.bit_generator.state, path)]
        if isinstance(value, RootPart):
            if value is self.root:
                return self.pack_part(value, Stateful.__getstate__(value), path)
        elif isinstance(value, Stateful):
            return self.pack_part(value, value.__getstate__(), path)
        if not self.is_pickling:
            class_path = f"{cls.__module__}.{cls.__qualname__}"
            raise TypeError(f"a checkpoint cannot hold the {class_path} in {path}: use pickle for this model")
        self.foreign_objects.append(value)
        return ["foreign", len(self.foreign_objects) - 1]

    def pack_part(self, part: Any, state: State, path: str) -> list[Any]:
        if not self.uses_schema:
            return self.pack_tagged_fields(get_tag(type(part)), state, {}, path)
        schema = self.get_schema(type(part))
        fields, user_attributes, transient_state = schema.split_state(state)
        if transient_state:
            self.transient_states.append((self.memo[id(part)][0], path, transient_state))
        return self.pack_tagged_fields(schema.tag, fields, user_attributes, path)

    def pack_tagged_fields(self, tag: str, fields: State, user_attributes: State, path: str) -> list[Any]:
        node = ["part", tag, self.pack_fields(fields, path)]
        return [*node, self.pack_fields(user_attributes, f"{path}/(user)")] if user_attributes else node

    def pack_items(self, items: Iterable[Any], path: str) -> list[Any]:
        return [
            item if type(item) in JSON_TYPES else self.pack(item, f"{path}/{index}") for index, item in enumerate(items)
        ]

    def pack_fields(self, fields: State, path: str) -> State:
        return {name: self.pack(value, f"{path}/{name}") for name, value in fields.items()}


class Unpacker:
    """Reads one record of the current format: the inverse of `Packer`. Each `read_…` method reads one kind of node."""

    def __init__(self, record: Record, import_tag: TagImporter | None = None) -> None:
        self.record = record
        self.memo: list[Any] = []
        self.root: Any = None
        self.incomplete_parts: list[Stateful] = []
        """The parts that have attributes to rebuild, each after the parts that it contains."""
        self.uses_schema = True
        self.find_class = cache(partial(find_class, import_tag=import_tag))
        self.get_schema: Callable[[type], ClassSchema] = cache(ClassSchema)

    def unpack_record(self, root: RootPart | None = None) -> tuple[Any, Any]:
        """Return the model and its `extra`. If pickle has already created the model, `root` is filled in place."""
        self.root, manifest = root, json.loads(self.record.manifest)
        model, extra = self.unpack(manifest["model"]), self.unpack(manifest["extra"])
        self.uses_schema = False
        if manifest["source_hash"] == version.SOURCE_HASH:
            for index, nodes in manifest["transient"]:
                vars(self.memo[index]).update(self.unpack_fields(nodes))
        else:
            for part in self.incomplete_parts:
                part.reset_transient_state()
        return model, extra

    def unpack(self, node: Any) -> Any:
        if type(node) is not list:
            return node
        kind, *arguments = node
        cls = TYPES_BY_NAME.get(kind.lower())
        if cls in CODECS:
            return CODECS[cls][1](*arguments)
        if cls in (tuple, frozenset):
            return cls(map(self.unpack, arguments[0]))
        if cls in SEQUENCE_TYPES:
            items, max_length = arguments
            value = self.memoize(deque(maxlen=max_length) if cls is deque else cls())
            (value.update if cls is set else value.extend)([self.unpack(item) for item in items])
            return value
        if cls in MAPPING_TYPES:
            value, items = self.memoize(cls()), [self.unpack(item) for item in arguments[0]]
            value.update(zip(items[::2], items[1::2], strict=True))
            return value
        return getattr(self, f"read_{kind.replace(' ', '_')}")(*arguments)

    def unpack_fields(self, nodes: State) -> State:
        return {name: self.unpack(node) for name, node in nodes.items()}

    def memoize(self, value: Any) -> Any:
        self.memo.append(value)
        return value

    def read_same(self, index: int) -> Any:
        return self.memo[index]

    def read_unset(self) -> Any:
        return UNSET

    def read_foreign(self, index: int) -> Any:
        return self.memoize(self.record.foreign_objects[index])

    def read_scalar(self, dtype: str, hex_digits: str) -> Any:
        return np.frombuffer(bytes.fromhex(hex_digits), dtype)[0]

    def read_array(self, name: str, dtype: str, shape: list[int], order: Any) -> np.ndarray:
        return self.memoize(np.frombuffer(self.record.arrays[name], dtype).reshape(shape, order=order).copy(order))

    def read_class(self, tag: str) -> Any:
        return self.find_class(tag)

    def read_named_tuple(self, tag: str, items: list[Any]) -> Any:
        return tuple.__new__(self.find_class(tag), map(self.unpack, items))

    def read_generator(self, node: Any) -> np.random.Generator:
        index = len(self.memo)
        self.memoize(None)
        state = self.unpack(node)
        bit_generator = BIT_GENERATORS[state["bit_generator"]](0)
        bit_generator.state = state
        self.memo[index] = np.random.Generator(bit_generator)
        return self.memo[index]

    def read_part(self, tag: str, field_nodes: State, user_nodes: State | None = None) -> Any:
        index = len(self.memo)
        if self.root is not None and not index:
            cls, part = type(self.root), self.memoize(self.root)
        else:
            cls = self.find_class(tag)
            part = self.memoize(None if issubclass(cls, tuple) else object.__new__(cls))
        state = self.unpack_fields(field_nodes)
        if self.uses_schema:
            schema = self.get_schema(cls)
            state = schema.build_state(state, self.unpack_fields(user_nodes or {}))
            if schema.needs_rebuild(state):
                self.incomplete_parts.append(part)
        if issubclass(cls, tuple):
            self.memo[index] = tuple.__new__(cls, [state[name] for name in cls._fields])  # type: ignore[attr-defined]
        elif issubclass(cls, RootPart):
            Stateful.__setstate__(part, state)
        else:
            part.__setstate__(state)
        return self.memo[index]
