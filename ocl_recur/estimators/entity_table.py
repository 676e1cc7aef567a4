"""The mapping from the values of the group columns to entity ids."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from ocl_recur.preprocessing.value_parser import to_category
from ocl_recur.rows import MAX_ENTITIES
from ocl_recur.state import Stateful

UNKNOWN_ENTITY = -1
KEY_SEPARATOR = "\x1f"  # the ASCII unit separator, between the values of several columns
MAX_KEY_LENGTH = 1_000  # characters; keys are stored verbatim


class EntityTable(Stateful, tag="entity-table"):
    """The id, the latest time and the latest row of each key. See `Rows.entity` for the ids.

    With more than `MAX_ENTITIES` keys, the one that has been idle for longest is evicted.
    """

    def __init__(self, columns: Iterable[Hashable]) -> None:
        self.columns = tuple(columns)
        self.slots: OrderedDict[str, int] = OrderedDict()
        """The index of each key in `entries`, least recently used first."""
        self.entries: list[tuple[str, int, float, int]] = []
        """The key, the id, the latest time or NaN, and the latest stream index."""

    def get_key(self, record: Mapping) -> str:
        return KEY_SEPARATOR.join([format_key(name, record.get(name)) for name in self.columns])

    def get_entity(self, key: str) -> int:
        return self.entries[self.slots[key]][1] if key in self.slots else UNKNOWN_ENTITY

    def get_last_time(self, key: str) -> float:
        return self.entries[self.slots[key]][2] if key in self.slots else math.nan

    def get_name(self, entity: int) -> str | None:
        """Return the values of an entity's group columns as text, or None if it has been evicted."""
        slot = entity % MAX_ENTITIES
        is_stored = slot < len(self.entries) and self.entries[slot][1] == entity
        return format_name(self.entries[slot][0]) if is_stored else None

    def get_names(self, entities: np.ndarray) -> np.ndarray:
        """Return `get_name` of each id, as an object array."""
        unique_entities, indices = np.unique(entities, return_inverse=True)
        return np.array([*map(self.get_name, unique_entities.tolist())], object)[indices]

    def list_entities(self) -> np.ndarray:
        """Return the ids of the stored entities, or none if there are no group columns."""
        return np.array([entry[1] for entry in self.entries if self.columns], np.int64)

    def add_row(self, key: str, time: float, row_index: int) -> int:
        """Record a row of `key`, and return its entity id. A `time` of NaN keeps the previous one."""
        if (slot := self.slots.get(key)) is not None:
            _, entity, last_time, _ = self.entries[slot]
            time = time if time == time else last_time
            self.slots.move_to_end(key)
        elif len(self.entries) < MAX_ENTITIES:
            entity = slot = self.slots[key] = len(self.entries)
            self.entries.append((key, entity, time, row_index))
        else:
            slot = self.slots[key] = self.slots.popitem(last=False)[1]
            entity = self.entries[slot][1] + MAX_ENTITIES
        self.entries[slot] = key, entity, time, row_index
        return entity

    def clear_times(self) -> None:
        self.entries = [(key, entity, math.nan, row_index) for key, entity, _, row_index in self.entries]

    def erase_keys(self, get_delete_mask: Callable[[np.ndarray], np.ndarray]) -> None:
        """Erase the keys whose latest row is deleted. Their slots are the first to be reused."""
        delete_mask = get_delete_mask(np.array([entry[3] for entry in self.entries], np.int64))
        for slot in np.flatnonzero(delete_mask).tolist() if self.columns else ():
            self.entries[slot] = f"{KEY_SEPARATOR * len(self.columns)}{slot}", self.entries[slot][1], math.nan, -1
        self.__setstate__(self.__getstate__())

    def __getstate__(self) -> dict[str, Any]:
        keys, *columns = zip(*self.entries, strict=True) if self.entries else ((),) * 4
        return {"columns": self.columns, "keys": list(keys), "numbers": np.array(columns, float)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        keys, (entities, times, row_indices) = state["keys"], state["numbers"]
        self.columns = state["columns"]
        self.entries = list(
            zip(keys, entities.astype(int).tolist(), times.tolist(), row_indices.astype(int).tolist(), strict=True)
        )
        self.slots = OrderedDict((keys[slot], slot) for slot in np.argsort(row_indices, kind="stable").tolist())


def format_key(name: Hashable, value: Any) -> str:
    """Return the text that identifies `value` in the group column `name`. 7, 7.0 and "7" are one key."""
    category = to_category(name, value)
    key = category if isinstance(category, str) else category.hex() if isinstance(category, bytes) else ""
    if len(key) > MAX_KEY_LENGTH:
        raise ValueError(f"a value of {name!r} in group_by must have at most {MAX_KEY_LENGTH:,} characters")
    return key


def format_name(key: str) -> str:
    return key.replace(KEY_SEPARATOR, ", ")
