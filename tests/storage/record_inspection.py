"""Inspection of the record that an estimator, a plugin or a metric writes."""

from ocl_recur.storage.migrations.graph import GraphUnpacker, iterate_parts
from ocl_recur.storage.packing import Record
from ocl_recur.storage.schema import SCHEMAS


def find_undeclared_attributes(root):
    """Return the (tag, attribute) pairs of the built-in parts in `root` that no schema declares."""
    parts = iterate_parts(GraphUnpacker(Record(*root.__getstate__())).unpack_graph())
    return {(part.tag, name) for part in parts if part.tag in SCHEMAS for name in part.user_attributes}
