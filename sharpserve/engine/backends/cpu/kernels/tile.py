"""The inner loop of every matrix product: a panel of up to `PANEL_ROWS` rows times a tile of 32 outputs.

A tile is a run of blocks. A block is 32 inputs x 32 outputs, in 16 parts, or 8 for int8 (see `formats`).
The n-th parts of all blocks make up the n-th plane, and the planes form four groups. Three strides give the
layout, and so the number of sequential streams that the loop reads: one, one per group, or one per plane.

A panel is a matching run of [PANEL_ROWS][32 inputs] blocks.
The loop is generated for each format and row count, so that the sums of a block stay in registers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sharpserve.engine.backends.cpu.kernels import formats, vector
from sharpserve.engine.backends.cpu.kernels.formats import FLOAT_LANES, FORMATS, INPUTS_BYTES, LANES
from sharpserve.engine.backends.cpu.kernels.runtime import (
    CACHE_LINE,
    compile_shared_function,
    define_intrinsic,
)
from sharpserve.engine.backends.cpu.kernels.vector import I32, VECTOR_WIDTH, emit_broadcast, emit_store

PLANE_COUNT = formats.Float32.plane_count  # Of both floating-point formats.
PLANE_GROUP_COUNT = 4
PANEL_ROWS = 12 if LANES == 16 else 6  # Two sums a row, in three quarters of the registers.
# Two registers hold 32 outputs with AVX-512, and 16 with AVX2. With AVX2, a few rows are memory-bound, and
# compute both halves in one pass over the tile. More rows take two passes, which spills fewer totals.
MAX_SINGLE_PASS_ROWS = PANEL_ROWS if LANES == 16 else 4

_SLICE_COUNT = VECTOR_WIDTH // (2 * LANES)  # A slice is the outputs that fill two registers.
_I64 = ir.IntType(64)


@dataclass
class _Integer:
    """A value in the generated code, with arithmetic written as in Python."""

    builder: Any
    value: Any

    def __add__(self, other: "_Integer | int") -> "_Integer":
        return self._apply(self.builder.add, other)

    def __mul__(self, other: "_Integer | int") -> "_Integer":
        return self._apply(self.builder.mul, other)

    def __floordiv__(self, other: int) -> "_Integer":
        return self._apply(self.builder.udiv, other)

    def __mod__(self, other: int) -> "_Integer":
        return self._apply(self.builder.urem, other)

    def _apply(self, emit: Any, other: "_Integer | int") -> "_Integer":
        operand = other.value if isinstance(other, _Integer) else _I64(other)
        return _Integer(self.builder, emit(self.value, operand))

    def load(self, value_type: Any) -> Any:
        return vector.emit_load(self.builder, self.value, value_type)


class _Arguments(NamedTuple):
    panel: _Integer
    tile: _Integer
    block_count: _Integer
    block_bytes: _Integer
    plane_bytes: _Integer
    group_bytes: _Integer
    prefetch_address: _Integer
    prefetch_block_stride: _Integer
    prefetch_slice_stride: _Integer
    prefetch_plane_stride: _Integer
    prefetch_group_stride: _Integer
    target: _Integer
    target_stride: _Integer
    accumulate: _Integer
    column_scales: _Integer


def _emit_block(
    builder: Any, format_id: int, totals: list[list[Any]], block: _Integer, column: _Integer,
    prefetch_step: _Integer, args: _Arguments,
) -> None:  # fmt: skip
    """Adds one block's products to `totals`: each row's two registers of outputs, from `column` on.

    It also prefetches one slice of a block: number `prefetch_step`, counted from `args.prefetch_address`.
    """
    weight_format, row_bytes = FORMATS[format_id], INPUTS_BYTES[format_id]
    plane_inputs = VECTOR_WIDTH // weight_format.plane_count
    group_size = weight_format.plane_count // PLANE_GROUP_COUNT
    step_bytes = formats.PAIR_BYTES[format_id] // 2 * plane_inputs // _SLICE_COUNT  # Of each plane.
    prefetch_start = args.prefetch_address + prefetch_step // _SLICE_COUNT * args.prefetch_block_stride
    prefetch_start += prefetch_step % _SLICE_COUNT * args.prefetch_slice_stride
    rows = [args.panel + block * (PANEL_ROWS * row_bytes) + row * row_bytes for row in range(len(totals))]
    sums: list[list[Any]] = [[] for _ in rows]
    for inputs, row_totals, row_sums in zip(rows, totals, sums, strict=True):
        for total in row_totals:
            initial_value = weight_format.begin_block(builder, builder.load(total), inputs)
            row_sums.append(cgutils.alloca_once_value(builder, initial_value))
    # Two loops let each address advance by an addition. One would need multiplications, and is 20% slower.
    with (
        _emit_loop(builder, PLANE_GROUP_COUNT) as group,
        _emit_loop(builder, group_size, unroll=group_size == 2) as index,
    ):
        plane = group * group_size + index
        prefetch = prefetch_start + group * args.prefetch_group_stride + index * args.prefetch_plane_stride
        for line in range(0, step_bytes, CACHE_LINE):
            vector.emit_prefetch(builder, (prefetch + line).value)
        part = args.tile + block * args.block_bytes + group * args.group_bytes + index * args.plane_bytes
        sides = (weight_format.unpack(builder, part, column + side * LANES) for side in range(2))
        for word, weights in enumerate(zip(*sides, strict=True)):
            for inputs, row_sums in zip(rows, sums, strict=True):
                address = inputs + plane * (plane_inputs * weight_format.input_bytes) + 4 * word
                value = emit_broadcast(builder, address.load(I32), LANES)
                for slot, side in zip(row_sums, weights, strict=True):
                    builder.store(weight_format.accumulate(builder, builder.load(slot), side, value), slot)
    for inputs, row_totals, row_sums in zip(rows, totals, sums, strict=True):
        for total, slot in zip(row_totals, row_sums, strict=True):
            value = weight_format.end_block(builder, builder.load(total), builder.load(slot), inputs)
            builder.store(value, total)


@contextmanager
def _emit_loop(builder: Any, count: int, *, unroll: bool = False) -> Iterator[_Integer]:
    """By default LLVM would unroll most of these loops, which compiles slowly and spills registers."""
    if count == 1:
        yield _Integer(builder, _I64(0))
        return
    with cgutils.for_range(builder, _I64(count)) as loop:
        yield _Integer(builder, loop.index)
        last_block = builder.block
    module = builder.module
    name = "llvm.loop.unroll.full" if unroll else "llvm.loop.unroll.disable"
    hint = module.add_metadata([ir.MetaDataString(module, name)])
    metadata = ir.values.MDValue(module, [], name=str(len(module.metadata)))
    metadata.operands = (metadata, hint)
    last_block.terminator.set_metadata("llvm.loop", metadata)


def _emit_results(
    builder: Any, format_id: int, totals: list[list[Any]], column: _Integer, args: _Arguments
) -> None:
    results = []
    for row, row_totals in enumerate(totals):
        for side, total in enumerate(row_totals):
            offset, sums = (column + side * LANES) * 4, builder.load(total)
            if format_id == formats.INT8:
                sums = builder.fmul(sums, (args.column_scales + offset).load(FLOAT_LANES))
            results.append((args.target + args.target_stride * row + offset, sums))
    with builder.if_else(args.accumulate.value) as (adding, replacing):
        with adding:
            for address, sums in results:
                emit_store(builder, address.value, builder.fadd(address.load(FLOAT_LANES), sums))
        with replacing:
            for address, sums in results:
                emit_store(builder, address.value, sums)


def _emit_product(builder: Any, format_id: int, row_count: int, args: _Arguments) -> None:
    pass_count = 1 if row_count <= MAX_SINGLE_PASS_ROWS else _SLICE_COUNT
    slice_count = _SLICE_COUNT // pass_count  # In each pass.
    memory = cgutils.alloca_once(builder, ir.ArrayType(FLOAT_LANES, slice_count * row_count * 2))

    def get_totals(index: _Integer) -> list[list[Any]]:
        """A variable `index` keeps the other slice's totals in memory, so that this one's aren't spilled."""
        offsets = [[(index * row_count + row) * 2 + side for side in range(2)] for row in range(row_count)]
        return [[builder.gep(memory, [_I64(0), offset.value]) for offset in pair] for pair in offsets]

    with _emit_loop(builder, pass_count) as pass_index:
        builder.store(memory.type.pointee(None), memory)
        with cgutils.for_range(builder, args.block_count.value) as blocks:
            block = _Integer(builder, blocks.index)
            with _emit_loop(builder, slice_count) as index:
                step = (pass_index * args.block_count + block) * slice_count + index
                column = (pass_index + index) * (2 * LANES)
                _emit_block(builder, format_id, get_totals(index), block, column, step, args)
        with _emit_loop(builder, slice_count) as index:
            _emit_results(builder, format_id, get_totals(index), (pass_index + index) * (2 * LANES), args)


@define_intrinsic(types.void)
def _dispatch(builder: Any, case: Any, *arguments: Any) -> None:
    args = _Arguments(*(_Integer(builder, argument) for argument in arguments))
    exit_block = builder.append_basic_block()
    cases = builder.switch(case, exit_block)
    for format_id in range(len(FORMATS)):
        for row_count in range(1, PANEL_ROWS + 1):
            builder.position_at_end(builder.append_basic_block())
            cases.add_case(format_id * PANEL_ROWS + row_count, builder.block)
            _emit_product(builder, format_id, row_count, args)
            builder.branch(exit_block)
    builder.position_at_end(exit_block)


@compile_shared_function(f"void({'int64, ' * 12}boolean, int64)")
def multiply_tile(
    format_id: int, row_count: int, panel: int, tile: int, block_count: int, block_bytes: int,
    plane_bytes: int, group_bytes: int, prefetch_address: int, prefetch_parts: int, target: int,
    target_stride: int, accumulate: bool, column_scales: int,
) -> None:  # fmt: skip
    """Writes [row_count][32] sums at `target`, or adds them if `accumulate`. Only INT8 reads the scales.

    It also prefetches `block_count / prefetch_parts` blocks, starting at `prefetch_address`. It does so in
    each stream's address order: in the order that the slices read them, Zen 3 has half the bandwidth.
    """
    contiguous_bytes = PLANE_GROUP_COUNT * group_bytes  # Of a block, in each stream.
    if 0 < block_bytes < contiguous_bytes:
        contiguous_bytes = block_bytes
    divisor = prefetch_parts * _SLICE_COUNT
    prefetch_plane_stride = plane_bytes if plane_bytes > contiguous_bytes else -(-plane_bytes // divisor)
    prefetch_group_stride = group_bytes if group_bytes > contiguous_bytes else -(-group_bytes // divisor)
    _dispatch(
        format_id * PANEL_ROWS + row_count, panel, tile, block_count, block_bytes, plane_bytes, group_bytes,
        prefetch_address, -(-block_bytes // prefetch_parts), -(-contiguous_bytes // divisor),
        prefetch_plane_stride, prefetch_group_stride, target, target_stride, accumulate, column_scales,
    )  # fmt: skip
