"""The latest labelled rows of all entities, each with the concept that it is assigned to."""

from enum import IntEnum

import numpy as np

from ocl_recur.concepts.buffers import ReplayBuffer
from ocl_recur.rows import Rows

NO_CONCEPT = -1


class Field(IntEnum):
    """The rows of `LabelWindow.fields`."""

    SEQUENCE = 0  # the index of the row's entity in `EntityFilters`
    CONCEPT = 1  # an index into the stored concepts, or `NO_CONCEPT`
    IS_MISFIT = 2  # whether the entity's misfit CUSUM was raised before this label


class LabelWindow(ReplayBuffer, tag="label-window"):
    """A ring buffer, addressed by position: the number of labelled rows before a row.

    The filter writes `fields` and `errors` as each label arrives. The rows follow at the end of their block.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.fields = np.full((len(Field), capacity), NO_CONCEPT)
        self.errors = np.zeros(capacity)
        """The error of each row's concept, from before it trained on the row. See `filters.compute_error`."""

    def get_field(self, field: Field, positions: np.ndarray) -> np.ndarray:
        return self.fields[field][positions % self.capacity]

    def get_errors(self, positions: np.ndarray) -> np.ndarray:
        return self.errors[positions % self.capacity]

    def get_rows_at(self, positions: np.ndarray) -> Rows:
        return self.take(positions % self.capacity)

    def find_positions(self, field: Field, value: int, start: int) -> np.ndarray:
        """Return the stored positions from `start` on whose `field` has `value`, in increasing order."""
        indices = np.flatnonzero(self.fields[field] == value)
        positions = self.seen_count - 1 - (self.seen_count - 1 - indices) % self.capacity
        return np.sort(positions[positions >= start])

    def assign_concept(self, positions: np.ndarray, concept_index: int, errors: np.ndarray) -> None:
        indices = positions % self.capacity
        self.fields[Field.CONCEPT, indices], self.errors[indices] = concept_index, errors

    def _select_replacement_indices(self, new_rows: Rows, rng: np.random.Generator) -> np.ndarray:
        return np.arange(self.seen_count, self.seen_count + len(new_rows)) % self.capacity
