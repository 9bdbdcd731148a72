"""Builds the kernels for the processor in `EMULATED_CPU_FEATURES`, so that they run on this one.

The layouts and vector widths are that processor's. Each dot-product instruction is replaced by generic IR,
following its pseudocode in Intel's manual. Import this module before the kernels, or load it as a pytest
plugin, with an empty kernel cache.
"""

import importlib
import os
from functools import reduce
from unittest import mock

import numba
from llvmlite import ir

from sharpserve.engine.backends.cpu.kernels import vector

emit_native_call = vector.emit_call


def emit_group_sums(builder, left, right, bits, group_size, *, is_left_signed):
    """Multiplies `bits`-wide elements, and adds each `group_size` neighbouring products in 32 bits."""
    count = left.type.count * left.type.element.width // bits
    narrow, wide = (ir.VectorType(ir.IntType(width), count) for width in (bits, 32))
    left = (builder.sext if is_left_signed else builder.zext)(builder.bitcast(left, narrow), wide)
    products = builder.mul(left, builder.sext(builder.bitcast(right, narrow), wide))
    mask_type = ir.VectorType(vector.I32, count // group_size)
    masks = (mask_type(list(range(start, count, group_size))) for start in range(group_size))
    return reduce(builder.add, [builder.shuffle_vector(products, products, mask) for mask in masks])


def emit_vpdpbusd(builder, return_type, sums, left, right):
    return builder.add(sums, emit_group_sums(builder, left, right, 8, 4, is_left_signed=False))


def emit_vpmaddwd(builder, return_type, left, right):
    return emit_group_sums(builder, left, right, 16, 2, is_left_signed=True)


def emit_vpmaddubsw(builder, return_type, left, right):
    sums = emit_group_sums(builder, left, right, 8, 2, is_left_signed=False)
    for name, limit in ("smin", 32767), ("smax", -32768):
        sums = emit_native_call(builder, f"llvm.{name}.v32i32", sums.type, sums, sums.type(limit))
    return builder.trunc(sums, return_type)


def emit_vcvtne2ps2bf16(builder, return_type, high, low):
    values = builder.shuffle_vector(low, high, vector.INTS(list(range(vector.VECTOR_WIDTH))))
    return builder.bitcast(vector.round_to_bfloat16(builder, values), return_type)


def emit_vdpbf16ps(builder, return_type, sums, left, right):
    integers = ir.VectorType(vector.I32, 16)
    for widen in (
        lambda pairs: builder.and_(pairs, integers(-65536)),
        lambda pairs: builder.shl(pairs, integers(16)),
    ):
        factors = (
            builder.bitcast(widen(builder.bitcast(pairs, integers)), return_type) for pairs in (left, right)
        )
        sums = builder.fadd(sums, builder.fmul(*factors))
    return sums


EMITTERS = {
    "llvm.x86.avx512.vpdpbusd.256": emit_vpdpbusd,
    "llvm.x86.avx512.vpdpbusd.512": emit_vpdpbusd,
    "llvm.x86.avx512.pmaddw.d.512": emit_vpmaddwd,
    "llvm.x86.avx512.pmaddubs.w.512": emit_vpmaddubsw,
    "llvm.x86.avx512bf16.cvtne2ps2bf16.512": emit_vcvtne2ps2bf16,
    "llvm.x86.avx512bf16.dpbf16ps.512": emit_vdpbf16ps,
}


def emit_call(builder, name, return_type, *arguments, **options):
    if name in EMITTERS:
        return EMITTERS[name](builder, return_type, *arguments)
    return emit_native_call(builder, name, return_type, *arguments, **options)


vector.emit_call = emit_call
# Importing `vector` has fixed Numba's own target, so only `formats` sees these features.
with mock.patch.object(numba.config, "CPU_FEATURES", os.environ["EMULATED_CPU_FEATURES"]):
    importlib.import_module("sharpserve.engine.backends.cpu.kernels.formats")
