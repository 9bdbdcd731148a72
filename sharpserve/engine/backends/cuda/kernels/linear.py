# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""A matrix product with float32 results, which can skip rows by a mask that only the device has read."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tiling(NamedTuple):
    rows: int
    outputs: int
    input_bytes: int  # Of one weight row, in each iteration.
    num_warps: int
    num_stages: int


def choose_tiling(row_count: int) -> Tiling:
    return Tiling(32, 64, 256, 4, 4) if row_count <= 32 else Tiling(128, 128, 128, 8, 3)


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["row_mask"])
def _linear(
    inputs, weight, bias, row_mask, outputs, row_count, output_size, input_size,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_row = rows < row_count
    if row_mask is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if tl.max(tl.load(row_mask + rows, is_row, 0).to(tl.int32)) == 0:
            return
    columns = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    is_column = columns < output_size
    offsets = tl.arange(0, BLOCK_INPUTS)
    weight_block = weight + columns.to(tl.int64)[:, None] * input_size + offsets[None, :]
    input_block = inputs + rows.to(tl.int64)[None, :] * input_size + offsets[:, None]

    # The weights are the left operand, since tensor cores take a narrower right one.
    sums = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    for start in range(0, input_size, BLOCK_INPUTS):
        in_range = offsets < input_size - start
        left = tl.load(weight_block + start, is_column[:, None] & in_range[None, :], 0.0)
        right = tl.load(input_block + start, in_range[:, None] & is_row[None, :], 0.0)
        sums = tl.dot(left, right, sums, input_precision=PRECISION)

    if bias is not None:
        sums += tl.load(bias + columns, is_column, 0.0)[:, None]
    targets = outputs + rows.to(tl.int64)[None, :] * output_size + columns[:, None]
    tl.store(targets, sums, is_column[:, None] & is_row[None, :])


def apply_linear(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, row_mask: Tensor | None, *, allow_tf32: bool = False
) -> Tensor:
    """`inputs @ weight.T + bias`. Rows that `row_mask` excludes are left undefined."""
    row_count, (output_size, input_size) = len(inputs), weight.shape
    tiling, outputs = choose_tiling(row_count), inputs.new_empty(row_count, output_size, dtype=torch.float32)
    with torch.cuda.device_of(inputs):  # Triton launches on the current device.
        _linear[-(-row_count // tiling.rows), -(-output_size // tiling.outputs)](
            inputs, weight, bias, row_mask, outputs, row_count, output_size, input_size,
            tiling.rows, tiling.outputs, tiling.input_bytes // weight.itemsize,
            "tf32" if allow_tf32 else "ieee", num_warps=tiling.num_warps, num_stages=tiling.num_stages,
        )  # fmt: skip
    return outputs
