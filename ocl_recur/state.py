"""The base class of objects that can be stored in a checkpoint."""

from collections.abc import Callable
from typing import Any, ClassVar


class Stateful:
    """Base class for objects whose attributes are their state. `save`, `pickle` and `deepcopy` use `__getstate__`.

    Attributes may be None, booleans, numbers, strings, dates, NumPy arrays, scalars and generators, other `Stateful`
    objects, and lists, tuples, sets, deques and dicts of those. Do not write through an array that is a view, because a
    restored copy no longer shares memory with its base. Attributes named in `caches` are excluded from the state, and
    are restored as None.

    A checkpoint identifies a class by its tag, as in `class Counter(Stateful, tag="counter")`, or otherwise by its
    name.
    """

    caches: ClassVar[tuple[str, ...]] = ()
    _tag: ClassVar[str | None] = None

    def __init_subclass__(cls, tag: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._tag = tag

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self.caches}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(dict.fromkeys(self.caches), **state)

    def reset_transient_state(self) -> None:
        """Rebuild the attributes that `storage.schema` declares transient or rebuildable."""


def tag_named_tuple[ClassT: type](tag: str) -> Callable[[ClassT], ClassT]:
    """Return a decorator that gives a named tuple the tag by which a checkpoint identifies it."""

    def set_tag(cls: ClassT) -> ClassT:
        cls._tag = tag  # type: ignore[attr-defined]
        return cls

    return set_tag
