"""The weight formats, and the instructions that multiply each of them on the host processor.

A block of weights has one part in each plane: the weights from a few neighbouring inputs to 32 outputs.
As dot-product instructions require, bfloat16 is stored as [32 outputs][2 inputs], and int8 as [32][4].
float32 is stored as [2 inputs][32 outputs].
"""

from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types

from sharpserve.engine.backends.cpu.kernels import vector
from sharpserve.engine.backends.cpu.kernels.runtime import compile_function, define_intrinsic
from sharpserve.engine.backends.cpu.kernels.vector import VECTOR_BYTES, VECTOR_WIDTH, store

FLOAT32, BFLOAT16, INT8 = range(3)
# By format: the bytes of the weights from two inputs to 32 outputs.
PAIR_BYTES = (2 * VECTOR_WIDTH * 4, 2 * VECTOR_WIDTH * 2, 2 * VECTOR_WIDTH)
# A row's block of int8 inputs is 32 bytes, followed by these two 32-bit fields.
INITIAL_SUMS_OFFSET, SCALE_OFFSET = VECTOR_WIDTH, VECTOR_WIDTH + 4

# Numba's own setting is honoured, so that the tests can build the kernels for another processor.
_FEATURES = (numba.config.CPU_FEATURES or llvm.get_host_cpu_features().flatten()).split(",")
LANES = 16 if "+avx512bw" in _FEATURES else 8
HAS_BFLOAT16_DOT = "+avx512bf16" in _FEATURES
HAS_VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in _FEATURES

FLOAT_LANES, INT_LANES = ir.VectorType(vector.F32, LANES), ir.VectorType(vector.I32, LANES)
_HALF_LANES = ir.VectorType(vector.I16, 2 * LANES)
_BYTE_LANES = ir.VectorType(ir.IntType(8), 4 * LANES)

llvm.initialize_native_asmparser()


class _BFloat16Type(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat type, which llvmlite doesn't expose."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat16Type)


class Float32:
    """`unpack` yields LANES outputs' weights for each 32-bit word of a plane's inputs, for `accumulate`."""

    plane_count = VECTOR_WIDTH // 2
    input_bytes = 4
    metadata_bytes = 0

    def begin_block(self, builder: Any, totals: Any, inputs: Any) -> Any:
        """The initial sums of a block, given the `totals` of earlier blocks and the address of its inputs."""
        return totals

    def end_block(self, builder: Any, totals: Any, sums: Any, inputs: Any) -> Any:
        """The totals that include this block."""
        return sums

    def unpack(self, builder: Any, part: Any, column: Any) -> Iterator[Any]:
        for half in range(2):
            yield (part + half * VECTOR_BYTES + column * 4).load(FLOAT_LANES)

    def accumulate(self, builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        inputs = builder.bitcast(inputs, FLOAT_LANES)
        return vector.emit_call(builder, f"llvm.fma.v{LANES}f32", FLOAT_LANES, weights, inputs, sums)


class _WidenedBFloat16(Float32):
    """A bfloat16 is the top half of a float32, so a shift or a mask widens it."""

    def unpack(self, builder: Any, part: Any, column: Any) -> Iterator[Any]:
        packed = (part + column * 4).load(INT_LANES)
        yield builder.bitcast(builder.shl(packed, INT_LANES(16)), FLOAT_LANES)
        yield builder.bitcast(builder.and_(packed, INT_LANES(-(1 << 16))), FLOAT_LANES)


class _NativeBFloat16(Float32):
    input_bytes = 2

    def unpack(self, builder: Any, part: Any, column: Any) -> Iterator[Any]:
        yield (part + column * 4).load(INT_LANES)

    def accumulate(self, builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        pairs = (builder.bitcast(value, ir.VectorType(_BFloat16Type(), 32)) for value in (weights, inputs))
        return vector.emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOAT_LANES, sums, *pairs)


class Int8(Float32):
    """Sums a block in 16-bit integers, two for each output. `quantization` shows why they can't overflow."""

    plane_count = VECTOR_WIDTH // 4
    input_bytes = 1
    metadata_bytes = 8
    _sums_type = _HALF_LANES

    def begin_block(self, builder: Any, totals: Any, inputs: Any) -> Any:
        sums = vector.emit_broadcast(builder, (inputs + INITIAL_SUMS_OFFSET).load(vector.I32), LANES)
        return builder.bitcast(sums, self._sums_type)

    def end_block(self, builder: Any, totals: Any, sums: Any, inputs: Any) -> Any:
        if sums.type == _HALF_LANES:
            name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
            sums = vector.emit_call(builder, name, INT_LANES, sums, _HALF_LANES(1))
        scale = vector.emit_broadcast(builder, (inputs + SCALE_OFFSET).load(vector.F32), LANES)
        return super().accumulate(builder, totals, builder.sitofp(sums, FLOAT_LANES), scale)

    def unpack(self, builder: Any, part: Any, column: Any) -> Iterator[Any]:
        yield (part + column * 4).load(_BYTE_LANES)

    def accumulate(self, builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        products = vector.emit_call(builder, name, _HALF_LANES, weights, builder.bitcast(inputs, _BYTE_LANES))
        return builder.add(sums, products)


class _VnniInt8(Int8):
    """`vpdpbusd` adds four products to a 32-bit sum. The results are the same as `Int8`'s, bit for bit."""

    _sums_type = INT_LANES

    def accumulate(self, builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        operands = (builder.bitcast(weights, INT_LANES), inputs)
        return vector.emit_call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INT_LANES, sums, *operands)


FORMATS = (
    Float32(),
    _NativeBFloat16() if HAS_BFLOAT16_DOT else _WidenedBFloat16(),
    _VnniInt8() if HAS_VNNI else Int8(),
)
# By format: the bytes of one row's block of inputs.
INPUTS_BYTES = tuple(
    VECTOR_WIDTH * weight_format.input_bytes + weight_format.metadata_bytes for weight_format in FORMATS
)


@define_intrinsic(types.void)
def _store_native_bfloat16(builder: Any, address: Any, values: Any) -> None:
    high, low = (
        builder.shuffle_vector(values, values, INT_LANES(list(range(first, first + 16)))) for first in (16, 0)
    )
    halves = ir.VectorType(_BFloat16Type(), VECTOR_WIDTH)
    rounded = vector.emit_call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", halves, high, low)
    vector.emit_store(builder, address, rounded)


_store_rounded = _store_native_bfloat16 if HAS_BFLOAT16_DOT else vector.store_bfloat16


@compile_function
def store_inputs(format_id: int, address: int, values: vector.Vector) -> None:
    """Writes 32 inputs in the type that FLOAT32 or BFLOAT16 weights are multiplied by."""
    if format_id == BFLOAT16 and HAS_BFLOAT16_DOT:
        _store_rounded(address, values)
    else:
        store(address, values)
