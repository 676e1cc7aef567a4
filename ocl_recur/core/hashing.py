"""Hashing of feature names, categories and words into int64 tokens.

From the most significant bit, a token holds its kind (4 bits), a hash of the feature name (28 bits) and a key (32
bits). Checkpoints store tokens instead of user text, so the return values of these functions are part of the checkpoint
format.
"""

from collections.abc import Hashable, Iterable
from functools import lru_cache
from hashlib import blake2b
from zlib import crc32

import numpy as np

# Token kinds. Kernels compare them by order.
NUMBER_KIND = 0
CALENDAR_KIND = 1  # a cyclic encoding of a date
TIMESTAMP_KIND = 2  # the Unix time of a date
CATEGORY_KIND = 3
WORD_KIND = 4  # a word of a text with several words
SINGLE_WORD_KIND = 5  # a word that is the entire value
KIND_SHIFT = 60
KEY_MASK = 2**32 - 1
NAME_HASH_MASK = 2**KIND_SHIFT - 1
FEATURE_MASK = NAME_HASH_MASK - KEY_MASK
# 2⁶⁴ divided by the golden ratio, which spreads consecutive integers over all bits.
FIBONACCI_HASH_MULTIPLIER = 0x9E3779B97F4A7C15
DATE_PART_NAMES = ("<seconds>", "<day, sine>", "<day, cosine>", "<week, sine>", "<week, cosine>")


def is_date_part(name: Hashable) -> bool:
    """Return whether `name` is a `(feature, part)` pair that names a numeric feature derived from a date."""
    return isinstance(name, tuple) and len(name) == 2 and name[1] in DATE_PART_NAMES


@lru_cache(maxsize=4096)
def hash_feature_name(name: Hashable) -> int:
    """Return the token for the numeric values of feature `name`. Equal names, such as 1 and 1.0, have equal tokens."""
    if isinstance(name, (float, np.floating)) and name.is_integer():
        name = int(name)
    if isinstance(name, (int, np.integer, np.bool_)):
        return (int(name) + 1) * FIBONACCI_HASH_MULTIPLIER & NAME_HASH_MASK
    text = str([hash_feature_name(part) for part in name]) if isinstance(name, tuple) else str(name)
    digest = blake2b(_to_bytes(text), digest_size=8, person=b"text" if isinstance(name, str) else b"").digest()
    kind = NUMBER_KIND
    if is_date_part(name):
        kind = TIMESTAMP_KIND if name[1] == DATE_PART_NAMES[0] else CALENDAR_KIND  # type: ignore[index]
    return kind << KIND_SHIFT | int.from_bytes(digest) & NAME_HASH_MASK


def hash_category(name: Hashable, value: str | bytes) -> int:
    """Return the token for the category `value` of feature `name`."""
    name_hash = hash_feature_name(name)
    return CATEGORY_KIND << KIND_SHIFT | name_hash & FEATURE_MASK | crc32(_to_bytes(value), name_hash & KEY_MASK)


def hash_words(name: Hashable, words: Iterable[str], kind: int = WORD_KIND) -> list[int]:
    """Return a token of the given `kind` for each of the `words` of feature `name`."""
    name_hash = hash_feature_name(name)
    prefix, seed = kind << KIND_SHIFT | name_hash & FEATURE_MASK, ~name_hash & KEY_MASK
    return [prefix | crc32(word.encode(), seed) for word in words]


def _to_bytes(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogatepass")
