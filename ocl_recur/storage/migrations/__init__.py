"""Conversion of earlier formats to the current one.

A record is read into a graph of plain data, in which each part is a `Part`. The package `format<n>` converts that graph
from format n to format n + 1. Every string in this package is a stored name, and does not follow a rename.
"""

import json
from typing import Any

from ocl_recur.storage.migrations import format1, format2
from ocl_recur.storage.migrations.graph import GraphPacker, GraphUnpacker, Part
from ocl_recur.storage.packing import Record
from ocl_recur.storage.tags import TagImporter, get_tag
from ocl_recur.storage.version import FORMAT_VERSION, check_format_version


def migrate_checkpoint(version: int, record: Record, import_tag: TagImporter | None) -> Record:
    """Return a checkpoint file's record in the current format."""
    if version == FORMAT_VERSION:
        return record
    graph = format1.read_graph(record) if version == 1 else GraphUnpacker(record).unpack_graph()
    return _migrate_graph(graph, version, import_tag)


def migrate_pickle_state(cls: type, state: Any, import_tag: TagImporter | None) -> Record:
    """Return the pickled state of an instance of `cls` as a record in the current format.

    The state is a record, or a dict of attributes: that of an estimator in format 1, and of any other class in formats
    1 and 2.
    """
    if isinstance(state, dict):
        # Packing converts the live objects among the attributes, such as events, to plain data too.
        record = GraphPacker().pack_record(Part(get_tag(cls), **state))
        return _migrate_graph(GraphUnpacker(record).unpack_graph(), 1 if format1.is_root(state) else 2, import_tag)
    record = Record(*state)
    check_format_version("this pickle", version := json.loads(record.manifest)["format"])
    return migrate_checkpoint(version, record, import_tag)


def _migrate_graph(graph: Part, version: int, import_tag: TagImporter | None) -> Record:
    if version <= 1:
        format1.migrate_graph(graph)
    if version <= 2:
        format2.migrate_graph(graph, import_tag)
    return GraphPacker().pack_record(graph["model"], graph["extra"])
