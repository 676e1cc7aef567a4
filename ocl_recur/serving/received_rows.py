"""Detection of rows that are sent again, as after a restart or a retry."""

import hashlib
import json
from collections import OrderedDict
from typing import Any

import numpy as np

from ocl_recur.estimators.pending_labels import MAX_LABELLED_IDS
from ocl_recur.serving.records import Record

DIGEST_BYTES = 8


def compute_row_digest(record: Record) -> bytes:
    """Return a digest of the id and the features. An id that is reused with other features is thus a new row."""
    content = json.dumps([record.id, record.x], sort_keys=True).encode()
    return hashlib.blake2b(content, digest_size=DIGEST_BYTES).digest()


class ReceivedRows:
    """The digests of the latest `MAX_LABELLED_IDS` rows that had an id."""

    def __init__(self, saved_state: Any = b"") -> None:
        content = bytes(saved_state)
        self.digests = OrderedDict.fromkeys(
            content[start : start + DIGEST_BYTES] for start in range(0, len(content), DIGEST_BYTES)
        )

    def get_state(self) -> np.ndarray:
        return np.frombuffer(b"".join(self.digests), np.uint8)

    def add_digest(self, digest: bytes) -> None:
        self.digests[digest] = None
        if len(self.digests) > MAX_LABELLED_IDS:
            self.digests.popitem(last=False)
