"""A state behind one pointer, so that neither a call from Python nor a call between kernels copies its arrays' headers.

`StateHandle.table` holds the address and the shape of each array. In a kernel, the function from `define_view` turns it
into an object with the state's fields. Unlike a numba structref, that needs no reference counting and no compiled
constructor, and the axes that the layout declares as numbers are compile-time constants.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model
from numba.np.arrayobj import populate_array

from ocl_recur.core.jit import intrinsic
from ocl_recur.pool.row_state.layout import ArrayLayout

INT64 = ir.IntType(64)


class StateHandle:
    """Keeps the arrays of `state` alive for `table`. Create a new handle whenever an array is replaced."""

    def __init__(self, state: Any) -> None:
        self.state = state
        self.table = np.array([word for array in _iterate_leaves(state) for word in (array.ctypes.data, *array.shape)])

    def __reduce__(self) -> Any:
        return StateHandle, (self.state,)  # a copy of the table would point to the original's arrays


def _iterate_leaves(state: Any) -> Iterator[np.ndarray]:
    for field in state:
        yield from [field] if isinstance(field, np.ndarray) else _iterate_leaves(field)


class _ViewType(types.Type):
    def __init__(self, layout: Any) -> None:
        self.fields: dict[str, tuple[int, Any, tuple[int | None, ...]]] = {}
        """By name: the offset in the table, the type, and the axes of constant length."""
        self.length = 0
        for name, field in zip(layout._fields, layout, strict=True):
            if isinstance(field, ArrayLayout):
                axes = tuple(axis if isinstance(axis, int) else None for axis in field.axes)
                self.fields[name] = self.length, types.Array(numba.from_dtype(field.dtype), len(axes), "C"), axes
                self.length += 1 + len(axes)
            else:
                self.fields[name] = self.length, (view_type := _ViewType(field)), ()
                self.length += view_type.length
        super().__init__(f"{type(layout).__name__}{zlib.crc32(repr(self.fields).encode()):x}")


@register_model(_ViewType)
class _ViewModel(models.PrimitiveModel):
    def __init__(self, manager: Any, view_type: _ViewType) -> None:
        super().__init__(manager, view_type, INT64.as_pointer())


@infer_getattr
class _ViewAttributes(AttributeTemplate):
    key = _ViewType

    def generic_resolve(self, view_type: _ViewType, name: str) -> Any:  # type: ignore[override]
        return view_type.fields[name][1] if name in view_type.fields else None


@lower_getattr_generic(_ViewType)
def _get_field(context: Any, builder: Any, view_type: _ViewType, table: Any, name: str) -> Any:
    offset, field_type, axes = view_type.fields[name]
    if isinstance(field_type, _ViewType):
        return builder.gep(table, [INT64(offset)])

    def read_word(index: int) -> Any:
        word = builder.load(builder.gep(table, [INT64(offset + index)]))
        word.set_metadata("invariant.load", builder.module.add_metadata([]))  # lets LLVM move it out of loops
        return word

    shape = [read_word(1 + index) if axis is None else INT64(axis) for index, axis in enumerate(axes)]
    strides = [item_size := INT64(context.get_abi_sizeof(context.get_data_type(field_type.dtype)))]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(field_type)(context, builder)
    populate_array(array, builder.inttoptr(read_word(0), array.data.type), shape, strides, item_size, meminfo=None)
    return array._getvalue()


@intrinsic(prefer_literal=True)
def get_field(_: Any, view: Any, name: Any) -> Any:
    """Return the field of a state whose `name` is a compile-time constant."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _get_field(context, builder, view, arguments[0], name.literal_value)

    return view.fields[name.literal_value][1](view, name), generate


def define_view(layout: Any) -> Any:
    """Return a function for kernels that turns the table of a handle into the state. The state must have `layout`."""
    view_type = _ViewType(layout)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(signature.args[0])(context, builder, arguments[0]).data

    return intrinsic(lambda _, table: (view_type(table), generate))
