"""From format 1, the object graph of release 0.1.0 by class path, to format 2. Both formats are frozen."""

import json
from typing import Any

import numpy as np

from ocl_recur.storage.migrations.format1 import avalanche, models
from ocl_recur.storage.migrations.format1.tags import PRIVATE_CLASS_TAGS, PUBLIC_CLASS_TAGS
from ocl_recur.storage.migrations.graph import GraphUnpacker, Part, iterate_parts
from ocl_recur.storage.packing import Record
from ocl_recur.storage.tags import PACKAGE_PREFIX

CLASS_TAGS = PUBLIC_CLASS_TAGS | PRIVATE_CLASS_TAGS


def read_graph(record: Record) -> Part:
    """Read a checkpoint file, whose manifest is the tensor `tree`."""
    model, extra = map(_FileUnpacker(record).unpack, json.loads(record.arrays["tree"].tobytes()))
    return Part("manifest", model=model, extra=extra)


def is_root(attributes: dict[str, Any]) -> bool:
    """Return whether these are the pickled attributes of an estimator or a plugin in format 1."""
    return models.is_estimator(attributes) or avalanche.is_plugin(attributes)


def migrate_graph(graph: Part) -> None:
    for part in iterate_parts(graph):
        if avalanche.is_plugin(part):
            avalanche.migrate_plugin(part)
        else:
            models.migrate_part(part)


class _FileUnpacker(GraphUnpacker):
    """A class is named by its module and its name, and all arrays share the tensor `arrays`."""

    def read_array(self, *layout: Any) -> np.ndarray:
        return self.memoize(self._view_array(*layout))

    def read_scalar(self, *layout: Any) -> Any:
        return self._view_array(*layout)[()]

    def read_class(self, *class_path: str) -> Any:
        return super().read_class(_get_tag(*class_path))

    def read_record(self, module: str, name: str, items: list[Any]) -> Any:
        return self.read_named_tuple(_get_tag(module, name), items)

    def read_part(self, *node: Any) -> Part:
        module, name, field_nodes = node
        return super().read_part(_get_tag(module, name), field_nodes)

    def _view_array(self, dtype: str, shape: list[int], order: Any, offset: int) -> np.ndarray:
        flat = np.frombuffer(self.record.arrays["arrays"][offset:], np.dtype(dtype), int(np.prod(shape)))
        return flat.reshape(shape, order=order)


def _get_tag(module: str, name: str) -> str:
    if module.startswith(PACKAGE_PREFIX):
        return CLASS_TAGS[f"{module.removeprefix(PACKAGE_PREFIX)}.{name}"]
    return f"{module}:{name}"
