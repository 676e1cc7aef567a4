"""The steps of the migration, by the format 2 tag to which each applies."""

from collections import defaultdict
from collections.abc import Callable

from ocl_recur.storage.migrations.format2.tags import CLASSES
from ocl_recur.storage.migrations.graph import Part

Step = Callable[[Part], None]

STEPS_BY_TAG: defaultdict[str, list[Step]] = defaultdict(list)


def migrates(tag: str) -> Callable[[Step], Step]:
    """Register a function that edits, in place, each part whose class has `tag` or derives from the class that has.

    A part's steps run from its first base class on, and before those of the parts in its fields, except where another
    part has reached a shared one earlier. A step may set `part.tag`. Parts that it creates must be in format 3.
    """
    if tag not in CLASSES:
        raise ValueError(f"format 2 has no tag {tag!r}")

    def register_step(step: Step) -> Step:
        STEPS_BY_TAG[tag].append(step)
        return step

    return register_step
