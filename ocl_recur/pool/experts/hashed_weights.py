"""Weights for any number of sparse keys, in a set-associative table of bounded size."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ocl_recur.core.jit import entry_kernel, row_kernel
from ocl_recur.pool.row_state.layout import Sizes, declare
from ocl_recur.pool.row_state.view import StateHandle, define_view

WEIGHT_BUDGET, MIN_SLOT_COUNT, MAX_SLOT_COUNT = 2**19, 2**11, 2**16  # weights of each field; keys that they serve
SLOTS_PER_BUCKET = 4  # a new key replaces the rarest of its bucket, so unique ids evict only each other
MAX_HIT_COUNT = 255
HASH_MULTIPLIER = 1597334677  # odd, and below 2**31, so that its product with a key fits an int64
FIELD_COUNT = 4  # a weight and a variance reduction for each of two models


class KeyColumn(IntEnum):
    """Columns of `HashedWeightTable.keys`."""

    KEY = 0
    HIT_COUNT = 1  # 0 for an empty slot


def _get_width(sizes: Sizes) -> int:
    return 1 << max(sizes.output_count - 1, 0).bit_length()


def _get_slot_count(sizes: Sizes) -> int:
    return min(max(WEIGHT_BUDGET // _get_width(sizes), MIN_SLOT_COUNT), MAX_SLOT_COUNT) if sizes.sparse_key_count else 0


class HashedWeightTable(NamedTuple):
    keys: np.ndarray = declare(np.uint32, _get_slot_count, 2)
    weights: np.ndarray = declare(np.float32, _get_slot_count, FIELD_COUNT, _get_width)


@row_kernel
def apply_salt(key: int, salt: int) -> int:
    """Return a different key for each salt, and `key` itself for 0."""
    return (key + salt * HASH_MULTIPLIER) % 2**32


@row_kernel
def _get_first_slot(table: HashedWeightTable, key: int) -> int:
    return ((key * HASH_MULTIPLIER >> 16) & (len(table.keys) // SLOTS_PER_BUCKET - 1)) * SLOTS_PER_BUCKET


@row_kernel
def find_slot(table: HashedWeightTable, key: int) -> int:
    """Return the slot of `key`, or -1."""
    first = _get_first_slot(table, key)
    for slot in range(first, first + SLOTS_PER_BUCKET):
        if table.keys[slot, KeyColumn.KEY] == key and table.keys[slot, KeyColumn.HIT_COUNT]:
            return slot
    return -1


@row_kernel
def claim_slot(table: HashedWeightTable, key: int) -> int:
    """Count a hit of `key` and return its slot, or -1 if its bucket holds only more frequent keys."""
    rarest = first = _get_first_slot(table, key)
    for slot in range(first, first + SLOTS_PER_BUCKET):
        if table.keys[slot, KeyColumn.KEY] == key and table.keys[slot, KeyColumn.HIT_COUNT]:
            table.keys[slot, KeyColumn.HIT_COUNT] = min(table.keys[slot, KeyColumn.HIT_COUNT] + 1, MAX_HIT_COUNT)
            return slot
        rarest = slot if table.keys[slot, KeyColumn.HIT_COUNT] < table.keys[rarest, KeyColumn.HIT_COUNT] else rarest
    if table.keys[rarest, KeyColumn.HIT_COUNT] > 1:  # so that a key that is no longer used is evicted eventually
        table.keys[rarest, KeyColumn.HIT_COUNT] -= 1
        return -1
    table.keys[rarest, KeyColumn.KEY], table.keys[rarest, KeyColumn.HIT_COUNT] = key, 1
    for field in range(FIELD_COUNT):
        for output in range(table.weights.shape[2]):
            table.weights[rarest, field, output] = 0
    return rarest


def rehash_table(old: HashedWeightTable, new: HashedWeightTable) -> None:
    """Move the keys of `old` to `new`. If it has fewer slots, the most frequent keys keep theirs."""
    if old.keys is None or old.weights is None or len(old.keys) <= len(new.keys):
        return
    new.keys[:], new.weights[:] = 0, 0
    used = np.flatnonzero(old.keys[: len(old.weights), KeyColumn.HIT_COUNT])
    used = used[np.argsort(old.keys[used, KeyColumn.HIT_COUNT], kind="stable")]
    slots = old.keys[used, KeyColumn.KEY].astype(np.int64)
    _replace_keys_by_slots(StateHandle(new).table, slots)
    new.keys[slots], new.weights[slots, :, : old.weights.shape[2]] = old.keys[used], old.weights[used]


_view_table = define_view(HashedWeightTable())


@entry_kernel
def _replace_keys_by_slots(table: np.ndarray, keys: np.ndarray) -> None:
    for index in range(len(keys)):
        keys[index] = claim_slot(_view_table(table), keys[index])
