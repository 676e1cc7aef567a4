"""States as declared arrays.

A state is a `NamedTuple` whose fields are arrays or other states. Each field's default declares its array, so
`SomeState()` is the layout. Allocation, growth, resets and saving all follow from it.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocl_recur.core.simd import round_up

ALIGNMENT = 64  # bytes of a cache line, which a vector should not straddle
WINDOW_GROUP_ROWS = 64  # rows of the window that the neighbour search scans together
MAX_WINDOW_CAPACITY = 4096  # labelled rows
SEQUENCE_AXIS = "sequence_count"
"""An array with this first axis is per-sequence state. Every other array is shared by all sequences."""


@dataclass(frozen=True)
class Sizes:
    """The lengths of the axes that can change. An array's declaration names them."""

    is_classification: bool
    output_count: int = 0
    feature_count: int = 0
    reduced_feature_count: int = 0
    sparse_key_count: int = 0
    """The maximum number of sparse keys in a row."""
    concept_count: int = 1
    sequence_count: int = 1
    cache_slot_count: int = 0
    """The number of rows whose outputs can be cached until a delayed label arrives."""
    window_capacity: int = MAX_WINDOW_CAPACITY
    """The number of recent labelled rows that are stored. It must not change after the first row."""

    def __post_init__(self) -> None:
        if self.window_capacity % WINDOW_GROUP_ROWS or not 0 < self.window_capacity <= MAX_WINDOW_CAPACITY:
            raise ValueError(
                f"window_capacity must be a positive multiple of {WINDOW_GROUP_ROWS} up to {MAX_WINDOW_CAPACITY}; "
                f"got {self.window_capacity}"
            )

    @property
    def output_capacity(self) -> int:
        """`output_count` with room for a new class, rounded up to 3 significant bits so that growth is amortized."""
        count = self.output_count + self.is_classification
        return round_up(count, 1 << max(count.bit_length() - 3, 0))

    @property
    def class_capacity(self) -> int:
        return self.output_capacity if self.is_classification else 0

    @property
    def padded_output_count(self) -> int:
        return round_up(self.output_capacity)

    @property
    def target_count(self) -> int:
        return 0 if self.is_classification else self.output_count

    @property
    def class_count(self) -> int:
        return self.output_count if self.is_classification else 0


type Axis = int | str | Callable[[Sizes], int]


@dataclass(frozen=True)
class ArrayLayout:
    dtype: type
    axes: tuple[Axis, ...]
    fill: Any
    is_scratch: bool

    def get_shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(
            getattr(sizes, axis) if isinstance(axis, str) else axis(sizes) if callable(axis) else axis
            for axis in self.axes
        )


def declare(dtype: type, *axes: Axis, fill: Any = 0) -> Any:
    """Declare an array that is saved. An axis is a length, the name of a size, or a function of the sizes."""
    return ArrayLayout(dtype, axes, fill, False)


def declare_scratch(dtype: type, *axes: Axis, fill: Any = 0) -> Any:
    """Declare a workspace or a cache of the current row. It is not saved, and predicting may write only to these."""
    return ArrayLayout(dtype, axes, fill, True)


def resize_state(layout: Any, sizes: Sizes, state: Any = None, copy: bool = False) -> Any:
    """Return `state` with the shapes for `sizes`, or a new state. Values keep their indices; new ones get the fill.

    Any array of `state` may be None. One that already has its shape is reused, unless `copy` is set.
    """
    if not isinstance(layout, ArrayLayout):
        fields = [resize_state(field, sizes, state and state[index], copy) for index, field in enumerate(layout)]
        return layout._make(fields)
    shape = layout.get_shape(sizes)
    if state is not None and state.shape == shape and not copy:
        return state
    byte_count = math.prod(shape) * np.dtype(layout.dtype).itemsize
    buffer = np.zeros(byte_count + ALIGNMENT, np.uint8)  # takes no memory until it is written
    array: np.ndarray = buffer[-buffer.ctypes.data % ALIGNMENT :][:byte_count].view(layout.dtype).reshape(shape)
    if type(layout.fill) is not int or layout.fill:
        array[...] = layout.fill
    if state is not None:
        overlap = tuple(slice(min(lengths)) for lengths in zip(shape, state.shape, strict=True))
        array[overlap] = state[overlap]
    return array


def iterate_arrays(layout: Any, state: Any, prefix: str = "") -> Iterator[tuple[str, ArrayLayout, np.ndarray]]:
    """Yield the dotted name, the layout and the array of every field of `state`."""
    for name, field, value in zip(layout._fields, layout, state, strict=True):
        if isinstance(field, ArrayLayout):
            yield prefix + name, field, value
        else:
            yield from iterate_arrays(field, value, f"{prefix}{name}.")


def reset_state(layout: Any, state: Any) -> None:
    """Set every array of `state` to its fill value."""
    for _, field, array in iterate_arrays(layout, state):
        array[...] = field.fill


def get_learned_arrays(layout: Any, state: Any) -> dict[str, np.ndarray]:
    """Return the saved arrays by dotted name, without trailing rows and whole arrays that have only the fill value."""
    arrays = {}
    for name, field, array in iterate_arrays(layout, state):
        if not field.is_scratch and array.size:
            is_changed = (array != np.asarray(field.fill, field.dtype)).reshape(-1)
            if is_changed.any():
                last_index = array.size - 1 - int(is_changed[::-1].argmax())
                arrays[name] = array[: last_index // (array.size // len(array)) + 1]
    return arrays


def arrange_arrays(layout: Any, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Any:
    """Return the result of `get_learned_arrays` as a state for `resize_state`, with None for each absent array."""
    if not isinstance(layout, ArrayLayout):
        fields = zip(layout._fields, layout, strict=True)
        return layout._make(arrange_arrays(field, arrays, f"{prefix}{name}.") for name, field in fields)
    array = arrays.get(name := prefix.removesuffix("."))
    if array is not None and array.ndim != len(layout.axes):
        raise ValueError(f"the array {name!r} must have {len(layout.axes)} dimensions; got the shape {array.shape}")
    return array
