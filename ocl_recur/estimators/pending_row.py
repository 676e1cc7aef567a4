"""A compact representation of one encoded row, and the serialization of many such rows to a few arrays."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ocl_recur.rows import Rows

BYTES_FIELDS = ("values", "filled", "sparse")
"""The stored names of the last three fields of `PendingRow`."""


class PendingRow(NamedTuple):
    """An encoded row whose label is pending."""

    row_index: int
    weight: float
    entity: int
    input_spec: tuple[str, tuple[int, ...]]
    """The dtype and the shape of its inputs."""
    values: bytes
    nonzero_bits: bytes = b""
    """If not empty, a bitmask of the nonzero inputs, and `values` holds only those. Most category columns are 0."""
    sparse: bytes = b""

    @classmethod
    def from_inputs(
        cls, row_index: int, weight: float, entity: int, x: np.ndarray, sparse: np.ndarray | None
    ) -> "PendingRow":
        """Pack one row of `Rows.X` and of `Rows.sparse`. Zeros are omitted only if the row has sparse values."""
        input_spec = _intern_input_spec(x.dtype, x.shape)
        if sparse is None or not len(sparse := sparse[sparse == sparse]):
            return cls(row_index, weight, entity, input_spec, x.tobytes())
        nonzero_mask = x != 0
        return cls(
            row_index,
            weight,
            entity,
            input_spec,
            x[nonzero_mask].tobytes(),
            np.packbits(nonzero_mask).tobytes(),
            sparse.tobytes(),
        )

    def to_rows(self, y: np.ndarray) -> Rows:
        """Unpack the row into a `Rows` of length 1 with the label array `y`."""
        dtype, shape = self.input_spec
        values = np.frombuffer(self.values, dtype)
        if self.nonzero_bits:
            X = np.zeros((1, *shape), dtype)
            X[0, np.unpackbits(np.frombuffer(self.nonzero_bits, np.uint8), count=X.size).view(bool)] = values
        else:
            X = values.reshape(1, *shape).copy()
        weight = None if self.weight == 1 else np.array([self.weight])
        sparse = np.frombuffer(self.sparse)[None].copy() if self.sparse else None
        return Rows(
            X, y, np.array([self.row_index]), None, weight, sparse, np.array([self.entity]) if self.entity else None
        )


def to_arrays(pending_rows: Sequence[PendingRow]) -> dict[str, Any]:
    """Serialize `pending_rows` to a dict with a fixed number of arrays. `from_arrays` is the inverse."""
    index_by_spec: dict[tuple, int] = {}
    spec_indices = [index_by_spec.setdefault(row.input_spec, len(index_by_spec)) for row in pending_rows]
    entities = [row.entity for row in pending_rows]
    arrays = {
        "row": np.array([row.row_index for row in pending_rows], np.int64),
        "weight": np.array([row.weight for row in pending_rows], float),
        "entity": np.array(entities, np.min_scalar_type(max(entities, default=0))),
        "forms": list(index_by_spec),
        "form": np.array(spec_indices, np.int32),
    }
    for index, name in enumerate(BYTES_FIELDS, -len(BYTES_FIELDS)):
        byte_strings: list[Any] = [row[index] for row in pending_rows]
        arrays[name] = np.frombuffer(b"".join(byte_strings), np.uint8)
        arrays[f"{name} lengths"] = np.fromiter(map(len, byte_strings), np.int32)
    return arrays


def from_arrays(arrays: dict[str, Any]) -> list[PendingRow]:
    columns = [arrays[name].tolist() for name in ("row", "weight", "entity")]
    columns.append([arrays["forms"][index] for index in arrays["form"]])
    for name in BYTES_FIELDS:
        content, ends = arrays[name].tobytes(), arrays[f"{name} lengths"].cumsum(dtype=np.int64).tolist()
        columns.append([content[span] for span in map(slice, [0, *ends], ends)])
    return list(map(PendingRow._make, zip(*columns, strict=True)))


@cache
def _intern_input_spec(dtype: np.dtype, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """Return `(dtype string, shape)`, cached so that all rows with the same spec share one tuple."""
    return dtype.str, shape
