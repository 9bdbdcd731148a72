"""Rounds weights and activations to 8 bits, within limits at which no integer sum can overflow.

Each block of 32 inputs is first multiplied by a Hadamard matrix H, which spreads an outlier over the block.
Since HH = 32 I, rotating both the weights and the activations only scales their product by 32.
Weights then get one scale per output, and activations one per row and block.

Without VNNI, `vpmaddubsw` multiplies unsigned by signed bytes, and adds neighbouring products with
saturation at 16 bits. `formats.Int8` keeps two 16-bit sums for each block: of its even pairs of inputs, and
of its odd pairs. Three rules make those sums exact:

- A pair of activations has magnitudes that add up to at most 128, and 128 * 255 doesn't saturate.
- Weights are stored plus `ZERO_POINT`. A sum starts at -ZERO_POINT * sum(activations), modulo 2^16.
- The 16 weights and 16 activations of a sum have bounded norms, so by Cauchy-Schwarz it fits in 16 bits.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from sharpserve.engine.backends.cpu.kernels import formats, runtime, vector
from sharpserve.engine.backends.cpu.kernels.runtime import compile_function, define_intrinsic, view_array
from sharpserve.engine.backends.cpu.kernels.vector import F32, I32, VECTOR_BYTES, VECTOR_WIDTH, load, store

ZERO_POINT = 128
# These limits apply before rounding, which adds at most 1 to a pair and 2 to a norm. 202 * 162 < 2^15.
_MAX_MAGNITUDE, _MAX_WEIGHT_NORM, _MAX_ACTIVATION_NORM = 127, 200, 160
_MIN_SCALE = 1e-20  # Of a block of zeros.

HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32)] * 5)
_WEIGHT_ARGUMENTS = runtime.define_record("rows width source target scales")


def _emit_shuffle(builder: Any, values: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(values, values, ir.VectorType(I32, len(lanes))(list(lanes)))


def _emit_swap(builder: Any, values: Any, distance: int) -> Any:
    """Exchanges neighbouring groups of `distance` lanes."""
    return _emit_shuffle(builder, values, [lane ^ distance for lane in range(values.type.count)])


def _emit_pair_reduction(builder: Any, values: Any, combine: Callable[[Any, Any], Any]) -> list[Any]:
    """Reduces 32 lanes to two scalars: one for the even pairs of lanes, and one for the odd pairs."""
    for half in 16, 8, 4:
        values = combine(*(_emit_shuffle(builder, values, range(start, start + half)) for start in (0, half)))
    values = combine(values, _emit_swap(builder, values, 1))
    return [builder.extract_element(values, I32(lane)) for lane in (0, 2)]


@define_intrinsic(vector.vector)
def _rotate(builder: Any, values: Any) -> Any:
    """The fast Walsh-Hadamard transform, which equals `values @ HADAMARD`."""
    for distance in 1, 2, 4, 8, 16:
        signs = vector.FLOATS([-1.0 if lane & distance else 1.0 for lane in range(VECTOR_WIDTH)])
        swapped = _emit_swap(builder, values, distance)
        values = vector.emit_call(builder, "llvm.fma.v32f32", vector.FLOATS, values, signs, swapped)
    return values


@define_intrinsic(types.float32)
def _find_max_norm(builder: Any, values: Any) -> Any:
    """The larger of the norms of the even pairs and of the odd pairs."""
    squares = _emit_pair_reduction(builder, builder.fmul(values, values), builder.fadd)
    return vector.emit_call(builder, "llvm.sqrt.f32", F32, vector.emit_maximum(builder, *squares))


@define_intrinsic(types.float32)
def _find_max_pair_magnitude(builder: Any, values: Any) -> Any:
    magnitudes = vector.emit_call(builder, "llvm.fabs.v32f32", vector.FLOATS, values)
    sums = builder.fadd(magnitudes, _emit_swap(builder, magnitudes, 1))
    maximum = partial(vector.emit_maximum, builder)
    return maximum(*_emit_pair_reduction(builder, sums, maximum))


def _emit_rounded_store(builder: Any, address: Any, values: Any, zero_point: int) -> Any:
    """Stores 32 bytes, and returns them as 32-bit integers without `zero_point`."""
    # Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits.
    biased = builder.fadd(values, vector.FLOATS(1.5 * 2**23 + zero_point))
    integers = builder.bitcast(biased, vector.INTS)
    vector.emit_store(builder, address, builder.trunc(integers, ir.VectorType(ir.IntType(8), VECTOR_WIDTH)))
    return builder.sub(integers, vector.INTS(0x4B400000 + zero_point))


@define_intrinsic(types.void)
def _store_weights(builder: Any, address: Any, values: Any) -> None:
    _emit_rounded_store(builder, address, values, ZERO_POINT)


@define_intrinsic(types.int32)
def _store_activations(builder: Any, address: Any, values: Any) -> Any:
    """Returns the initial value of the block's sums, which cancels the weights' zero point."""
    sums = _emit_pair_reduction(builder, _emit_rounded_store(builder, address, values, 0), builder.add)
    even, odd = (builder.mul(value, I32(-ZERO_POINT)) for value in sums)
    if formats.HAS_VNNI:
        return builder.add(even, odd)
    return builder.or_(builder.and_(even, I32(0xFFFF)), builder.shl(odd, I32(16)))


@compile_function
def quantize_activations(address: int, values: vector.Vector) -> None:
    """Writes one row's block as `formats.Int8` reads it. NaN or infinite `values` make the scale so too."""
    values = _rotate(values)
    scale = _find_max_norm(values) * np.float32(1 / _MAX_ACTIVATION_NORM) + np.float32(_MIN_SCALE)
    min_scale = _find_max_pair_magnitude(values) * np.float32(1 / _MAX_MAGNITUDE)
    scale = np.maximum(scale, min_scale)
    initial_sums = _store_activations(address, values * (np.float32(1) / scale))
    view_array(address + formats.INITIAL_SUMS_OFFSET, 1, np.int32)[0] = initial_sums
    view_array(address + formats.SCALE_OFFSET, 1, np.float32)[0] = scale


@runtime.Kernel
def _quantize_weights_kernel(address: int) -> None:
    args = view_array(address, 1, _WEIGHT_ARGUMENTS)[0]
    for row in runtime.get_thread_range(args.rows):
        source, target = args.source + 4 * row * args.width, args.target + row * args.width
        maxima, max_norm = vector.splat(0.0), np.float32(0)
        for block in range(source, source + 4 * args.width, VECTOR_BYTES):
            values = _rotate(load(block))
            store(block, values)
            maxima = vector.maximum(maxima, vector.maximum(values, 0 - values))
            max_norm = np.maximum(max_norm, _find_max_norm(values))
        scale = (
            np.maximum(vector.reduce_max(maxima) / _MAX_MAGNITUDE, max_norm / _MAX_WEIGHT_NORM) + _MIN_SCALE
        )
        for column in range(0, args.width, VECTOR_WIDTH):
            _store_weights(target + column, load(source + 4 * column) * (1 / scale))
        view_array(args.scales, args.rows, np.float32)[row] = scale / VECTOR_WIDTH


def quantize_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rotated rows as uint8, and their scales, which include the rotation's factor of 1/32."""
    source = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    target, scales = torch.empty_like(source, dtype=torch.uint8), source.new_empty(len(source))
    args = np.array(
        (*source.shape, source.data_ptr(), target.data_ptr(), scales.data_ptr()), _WEIGHT_ARGUMENTS
    )
    _quantize_weights_kernel(args.ctypes.data, torch.get_num_threads())
    return target, scales


def dequantize_weights(rows: Tensor, scales: Tensor) -> Tensor:
    """The inverse of `quantize_weights`, up to its rounding."""
    blocks = rows.reshape(-1, VECTOR_WIDTH).float() - ZERO_POINT
    return (blocks @ HADAMARD).view(rows.shape) * scales[:, None]
