"""Pickling through the schema. A pickle names only an object's public class, and has a record for its state."""

from typing import Any

from ocl_recur.storage.migrations import migrate_pickle_state
from ocl_recur.storage.packing import Packer, Unpacker
from ocl_recur.storage.tags import RootPart, TagImporter


def restore_pickle_state(root: RootPart, state: Any, import_tag: TagImporter | None = None) -> None:
    """Set the attributes of `root` from the state that this release or an earlier one pickled."""
    Unpacker(migrate_pickle_state(type(root), state, import_tag), import_tag).unpack_record(root)


class Picklable(RootPart):
    """A mixin for the public classes that are stored only by pickle. It must precede another library's base class."""

    def __getstate__(self) -> Any:
        return tuple(Packer(is_pickling=True).pack_record(self))

    def __setstate__(self, state: Any) -> None:
        restore_pickle_state(self, state)
