"""A Numba SIMD type of 32 floats, and its operations. LLVM splits it over the hardware's registers."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from sharpserve.engine.backends.cpu.kernels.runtime import compile_function, define_intrinsic, view_array

VECTOR_WIDTH = 32
VECTOR_BYTES = 4 * VECTOR_WIDTH

F32, I16, I32 = ir.FloatType(), ir.IntType(16), ir.IntType(32)
FLOATS, INTS, HALVES = (
    ir.VectorType(F32, VECTOR_WIDTH),
    ir.VectorType(I32, VECTOR_WIDTH),
    ir.VectorType(I16, VECTOR_WIDTH),
)

Vector = Any


class _VectorType(types.Type):  # type: ignore[misc]
    pass


vector = _VectorType("vector")
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, FLOATS))


def emit_call(builder: Any, name: str, return_type: Any, *arguments: Any, **options: Any) -> Any:
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments, **options)


def emit_broadcast(builder: Any, scalar: Any, lanes: int = VECTOR_WIDTH) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))


def emit_load(builder: Any, address: Any, value_type: Any) -> Any:
    return builder.load(builder.inttoptr(address, value_type.as_pointer()), align=1)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def emit_prefetch(builder: Any, address: Any) -> None:
    read_access, max_locality, data_cache = I32(0), I32(3), I32(1)
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read_access, max_locality, data_cache)


def _define_operator(function: Callable[..., Any], name: str) -> None:
    """Overloads a binary operator for two vectors, or for a vector and a scalar."""

    def infer_result_type(left: Any, right: Any) -> Any:
        return vector if vector in (left, right) else None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = [
            value
            if value_type == vector
            else emit_broadcast(builder, context.cast(builder, value, value_type, types.float32))
            for value, value_type in zip(arguments, signature.args, strict=True)
        ]
        return getattr(builder, name)(*operands, flags=["contract"])

    type_callable(function)(lambda context: infer_result_type)
    for operand_types in (_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType):
        lower_builtin(function, *operand_types)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@define_intrinsic(vector)
def splat(builder: Any, number: Any) -> Any:
    return emit_broadcast(builder, number if number.type == F32 else builder.fptrunc(number, F32))


@define_intrinsic(vector)
def load(builder: Any, address: Any) -> Any:
    return emit_load(builder, address, FLOATS)


@define_intrinsic(types.void)
def store(builder: Any, address: Any, values: Any) -> None:
    emit_store(builder, address, values)


@define_intrinsic(types.void)
def prefetch(builder: Any, address: Any) -> None:
    emit_prefetch(builder, address)


def round_to_bfloat16(builder: Any, values: Any) -> Any:
    """Rounds to nearest, with ties to even."""
    bits = builder.bitcast(values, INTS)
    is_odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
    rounded = builder.add(bits, builder.add(is_odd, INTS(0x7FFF)))
    return builder.trunc(builder.lshr(rounded, INTS(16)), HALVES)


@define_intrinsic(types.void)
def store_bfloat16(builder: Any, address: Any, values: Any) -> None:
    emit_store(builder, address, round_to_bfloat16(builder, values))


def emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


maximum = define_intrinsic(vector)(emit_maximum)


@define_intrinsic(types.float32)
def reduce_max(builder: Any, values: Any) -> Any:
    return emit_call(builder, "llvm.vector.reduce.fmax.v32f32", F32, values, fastmath=["nnan"])


@define_intrinsic(types.float32)
def reduce_sum(builder: Any, values: Any) -> Any:
    return emit_call(builder, "llvm.vector.reduce.fadd.v32f32", F32, F32(0), values, fastmath=["reassoc"])


@define_intrinsic(vector)
def mask_outside(builder: Any, values: Any, start: Any, stop: Any) -> Any:
    """Lanes outside range(start, stop) become -inf."""
    lanes = INTS(list(range(VECTOR_WIDTH)))
    start, stop = (emit_broadcast(builder, builder.trunc(bound, I32)) for bound in (start, stop))
    inside = builder.and_(builder.icmp_signed(">=", lanes, start), builder.icmp_signed("<", lanes, stop))
    return builder.select(inside, values, FLOATS(-math.inf))


@define_intrinsic(vector)
def exp(builder: Any, x: Any) -> Any:
    """exp(x) = 2^n exp(r) with a small r. Below -60 it is 0, which avoids slow subnormal numbers."""

    def multiply_add(a: Any, b: Any, c: Any) -> Any:
        return emit_call(builder, "llvm.fma.v32f32", FLOATS, a, b, c)

    x = builder.select(builder.fcmp_ordered(">", x, FLOATS(88.0)), FLOATS(88.0), x)
    # Adding this rounds to an integer, and leaves n + 127 in the low bits: the exponent field of 2^n.
    rounding_bias = FLOATS(1.5 * 2**23 + 127)
    shifted = multiply_add(x, FLOATS(1 / math.log(2)), rounding_bias)
    r = multiply_add(builder.fsub(shifted, rounding_bias), FLOATS(-math.log(2)), x)
    series = FLOATS(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = multiply_add(series, r, FLOATS(1 / math.factorial(power)))
    two_to_n = builder.bitcast(builder.shl(builder.bitcast(shifted, INTS), INTS(23)), FLOATS)
    underflows = builder.fcmp_ordered("<", x, FLOATS(-60.0))
    return builder.select(underflows, FLOATS(0.0), builder.fmul(series, two_to_n))


@compile_function
def find_row_max(start: int, count: int) -> float:
    """The maximum of the `count` floats at `start`. `count` needn't be a multiple of VECTOR_WIDTH."""
    aligned_count, maxima = count - count % VECTOR_WIDTH, splat(-math.inf)
    for address in range(start, start + 4 * aligned_count, VECTOR_BYTES):
        maxima = maximum(maxima, load(address))
    max_value = reduce_max(maxima)
    for value in view_array(start + 4 * aligned_count, count - aligned_count, np.float32):
        max_value = max(max_value, value)
    return max_value  # type: ignore[no-any-return]


@compile_function
def rms_norm(source: int, weight: int, width: int, epsilon: float, target: int) -> None:
    squares = splat(0.0)
    for offset in range(0, 4 * width, VECTOR_BYTES):
        squares = squares + load(source + offset) * load(source + offset)
    scale = 1 / math.sqrt(reduce_sum(squares) / width + epsilon)
    for offset in range(0, 4 * width, VECTOR_BYTES):
        store(target + offset, load(source + offset) * scale * load(weight + offset))
