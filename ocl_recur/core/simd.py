"""Vectors of 32 bytes as values in kernels: 8 float32 or 16 int16.

numba does not vectorize loops of 8 to 32 elements, which is the length of most per-row loops. These are LLVM's
portable vector types, so they compile on any processor. No operation is reordered, so results are reproducible.
A scalar operand is broadcast. `load` and `store` need a C-contiguous array, and check bounds only if numba does.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from ocl_recur.core.jit import intrinsic

LANES = 8  # of a float32 vector
INT16_LANES = 16

type Vector = Any  # exists only in kernels


class VectorType(types.Type):
    def __init__(self, dtype: types.Number) -> None:
        self.dtype, self.is_float = dtype, dtype == types.float32
        element_type = ir.FloatType() if self.is_float else ir.IntType(16)
        self.llvm_type = ir.VectorType(element_type, LANES if self.is_float else INT16_LANES)
        super().__init__(f"Vector({dtype})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


FLOAT_VECTOR, INT16_VECTOR = VectorType(types.float32), VectorType(types.int16)


def round_up(count: int, multiple: int = LANES) -> int:
    return -(-count // multiple) * multiple


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes))


def _convert(context: Any, builder: Any, value: Any, value_type: Any, vector_type: VectorType) -> Any:
    if isinstance(value_type, VectorType):
        return value
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    vector = builder.insert_element(vector_type.llvm_type(ir.Undefined), scalar, ir.IntType(32)(0))
    return _shuffle(builder, vector, [0] * vector_type.llvm_type.count)


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any, lane_count: int) -> Any:
    array_type, index_type = signature.args[:2]
    if isinstance(index_type, types.BaseTuple):
        indices = list(zip(cgutils.unpack_tuple(builder, arguments[1]), signature.args[1], strict=True))
    else:
        indices = [(arguments[1], index_type)]
    offsets = [context.cast(builder, index, kind, types.intp) for index, kind in indices]
    array = context.make_array(array_type)(context, builder, arguments[0])
    if context.enable_boundscheck:
        last_lane = [*offsets[:-1], builder.add(offsets[-1], offsets[-1].type(lane_count - 1))]
        cgutils.get_item_pointer(context, builder, array_type, array, last_lane, boundscheck=True)
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, offsets)
    return builder.bitcast(pointer, ir.VectorType(context.get_data_type(array_type.dtype), lane_count).as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Read the vector that starts at `array[index]`. float64 is rounded to float32."""
    vector_type = INT16_VECTOR if array.dtype == types.int16 else FLOAT_VECTOR

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, signature, arguments, vector_type.llvm_type.count)
        vector = builder.load(pointer, align=1, typ=pointer.type.pointee)
        return builder.fptrunc(vector, vector_type.llvm_type) if array.dtype == types.float64 else vector

    return (vector_type(array, index), generate) if array.layout == "C" else None


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write `value` as the vector that starts at `array[index]`."""
    vector_type = VectorType(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, signature, arguments, vector_type.llvm_type.count)
        builder.store(_convert(context, builder, arguments[2], value, vector_type), pointer, align=1)

    is_supported = array.layout == "C" and array.dtype in (types.float32, types.int16)
    return (types.none(array, index, value), generate) if is_supported else None


def _define(build: Callable, operand_count: int, default_type: VectorType = FLOAT_VECTOR) -> Any:
    """Create an elementwise operation from `build(builder, is_float, *vectors)`."""

    def resolve(*operands: Any) -> Any:
        vector_type = next((operand for operand in operands if isinstance(operand, VectorType)), default_type)

        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            vectors = [_convert(context, builder, *pair, vector_type) for pair in zip(arguments, operands, strict=True)]
            return build(builder, vector_type.is_float, *vectors)

        return vector_type(*operands), generate

    signatures = {
        1: lambda _, a: resolve(a),
        2: lambda _, a, b: resolve(a, b),
        3: lambda _, a, b, c: resolve(a, b, c),
        4: lambda _, a, b, c, d: resolve(a, b, c, d),
    }
    return intrinsic(signatures[operand_count])


def _select(builder: Any, is_float: bool, a: Any, b: Any, if_greater: Any, otherwise: Any) -> Any:
    compare = builder.fcmp_ordered if is_float else builder.icmp_signed
    return builder.select(compare(">", a, b), if_greater, otherwise)


def _compute_abs(builder: Any, is_float: bool, a: Any) -> Any:
    negated = builder.fneg(a) if is_float else builder.sub(a.type(None), a)
    return _select(builder, is_float, a, negated, a, negated)


def _define_llvm_function(name: str, operand_count: int) -> Any:
    def build(builder: Any, _: bool, *vectors: Any) -> Any:
        function_type = ir.FunctionType(vectors[0].type, [vectors[0].type] * operand_count)
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"{name}.v8f32"), vectors)

    return _define(build, operand_count)


def _evaluate_polynomial(builder: Any, x: Any, coefficients: tuple[float, ...]) -> Any:
    result = x.type([coefficients[-1]] * LANES)
    for coefficient in coefficients[-2::-1]:
        result = builder.fadd(builder.fmul(result, x), x.type([coefficient] * LANES))
    return result


_INT32_VECTOR = ir.VectorType(ir.IntType(32), LANES)
_LN_2, _MANTISSA_BITS, _SQRT_HALF_BITS = 0.6931471805599453, 23, 0x3F3504F3


def _compute_log(builder: Any, _: bool, a: Any) -> Any:
    """Split a = 2^k * m with m near 1, and sum the series of ln(m) = 2 atanh((m - 1) / (m + 1))."""
    bits, shift, one = builder.bitcast(a, _INT32_VECTOR), _INT32_VECTOR([_MANTISSA_BITS] * LANES), a.type([1.0] * LANES)
    exponent = builder.ashr(builder.sub(bits, _INT32_VECTOR([_SQRT_HALF_BITS] * LANES)), shift)
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), a.type)
    ratio = builder.fdiv(builder.fsub(mantissa, one), builder.fadd(mantissa, one))
    series = builder.fmul(ratio, _evaluate_polynomial(builder, builder.fmul(ratio, ratio), (2.0, 2 / 3, 2 / 5)))
    return builder.fadd(builder.fmul(builder.sitofp(exponent, a.type), a.type([_LN_2] * LANES)), series)


def _compute_exp(builder: Any, _: bool, a: Any) -> Any:
    """Split a = k ln(2) + r with |r| <= ln(2) / 2, and sum the series of exp(r)."""
    lowest = a.type([-60.0] * LANES)  # keeps products of results clear of subnormal numbers, which are slow
    a = _select(builder, True, a, lowest, a, lowest)
    biased = builder.fptosi(_evaluate_polynomial(builder, a, (127.5, 1 / _LN_2)), _INT32_VECTOR)
    exponent = builder.sitofp(builder.sub(biased, _INT32_VECTOR([127] * LANES)), a.type)
    remainder = builder.fsub(a, builder.fmul(exponent, a.type([_LN_2] * LANES)))
    power = builder.bitcast(builder.shl(biased, _INT32_VECTOR([_MANTISSA_BITS] * LANES)), a.type)
    return builder.fmul(power, _evaluate_polynomial(builder, remainder, (1.0, 1.0, 1 / 2, 1 / 6, 1 / 24, 1 / 120)))


broadcast = _define(lambda builder, is_float, a: a, 1)
broadcast_int16 = _define(lambda builder, is_float, a: a, 1, INT16_VECTOR)
select_greater = _define(_select, 4)
"""`select_greater(a, b, c, d)` is c where a > b, and otherwise d, also where a or b is NaN."""
maximum = _define(lambda builder, is_float, a, b: _select(builder, is_float, a, b, a, b), 2)
minimum = _define(lambda builder, is_float, a, b: _select(builder, is_float, b, a, a, b), 2)
"""`maximum` and `minimum` return their second operand where the first is NaN."""
absolute = _define(_compute_abs, 1)
sqrt = _define_llvm_function("llvm.sqrt", 1)
multiply_add = _define_llvm_function("llvm.fmuladd", 3)
"""`multiply_add(a, b, c)` is a * b + c, in one instruction if the processor has it."""
log = _define(_compute_log, 1)
"""For positive normal numbers, with an absolute error below 1e-5."""
exp = _define(_compute_exp, 1)
"""For arguments below 88, with a relative error below 1e-5. An argument below -60 counts as -60."""


def _define_reduction(combine: Callable) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0]
        while (half := vector.type.count // 2) >= 1:
            halves = [_shuffle(builder, vector, list(range(start, start + half))) for start in (0, half)]
            vector = combine(builder, *halves)
        return builder.extract_element(vector, ir.IntType(32)(0))

    return intrinsic(lambda _, vector: (types.float32(FLOAT_VECTOR), generate))


reduce_sum = _define_reduction(lambda builder, a, b: builder.fadd(a, b))
reduce_max = _define_reduction(lambda builder, a, b: _select(builder, True, a, b, a, b))


def _overload_operator(name: str, float_instruction: str, integer_instruction: str) -> None:
    apply = _define(
        lambda builder, is_float, a, b: getattr(builder, float_instruction if is_float else integer_instruction)(a, b),
        2,
    )

    def implement(a: Any, b: Any) -> Any:
        return apply(a, b)

    def resolve(a: Any, b: Any) -> Any:
        return implement if isinstance(a, VectorType) or isinstance(b, VectorType) else None

    for function in (getattr(operator, name), getattr(operator, f"i{name}")):
        overload(function, jit_options={"forceinline": True})(resolve)


for _names in (("add", "fadd", "add"), ("sub", "fsub", "sub"), ("mul", "fmul", "mul"), ("truediv", "fdiv", "sdiv")):
    _overload_operator(*_names)
