"""A quantized weight. Every supported format stores `weight = (code - zero_point) * scale`, by blocks."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

BIT_WIDTHS = (2, 4, 8)
_CHUNK_VALUES = 2**19  # Bounds the float32 temporaries, which then stay in the CPU cache.

BlockSize = tuple[int, int]  # The rows and columns that share a scale.


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix, or a stack of experts' matrices. Its rows are numbered across the stack."""

    shape: tuple[int, ...]
    read_codes: Callable[[slice], Tensor]  # Of a range of rows that starts at a multiple of 32.
    scales: Tensor  # [row groups, column groups]
    zero_points: Tensor | None  # The same shape.
    row_groups: Tensor  # Each row's index into `scales`.
    column_groups: Tensor

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        weight = torch.empty(len(self.row_groups), len(self.column_groups), dtype=dtype)
        chunk_rows = 32 * math.ceil(_CHUNK_VALUES / 32 / self.shape[-1])
        for start in range(0, len(weight), chunk_rows):
            rows = slice(start, start + chunk_rows)
            values = self.read_codes(rows).float()
            if self.zero_points is not None:
                values = values - self._expand_groups(self.zero_points, rows)
            weight[rows] = values * self._expand_groups(self.scales, rows)
        return weight.view(self.shape)

    def _expand_groups(self, parameters: Tensor, rows: slice) -> Tensor:
        by_row = parameters[self.row_groups[rows]].float()
        return by_row if by_row.shape[1] == 1 else by_row.index_select(1, self.column_groups)


def build_weight(
    shape: tuple[int, ...],
    read_codes: Callable[[slice], Tensor],
    scales: Tensor,
    zero_points: Tensor | None,
    block_sizes: Iterable[BlockSize],
    column_groups: Tensor | None = None,
) -> QuantizedWeight:
    """`scales` has one value for each matrix, row or block. `column_groups` is act-order's `g_idx`."""
    matrix_count, (row_count, column_count) = math.prod(shape[:-2]), shape[-2:]
    if not scales.is_floating_point():
        raise ValueError(f"its scales have dtype {scales.dtype}")
    if zero_points is not None and zero_points.numel() != scales.numel():
        raise ValueError(f"it has {zero_points.numel()} zero points for {scales.numel()} scales")
    block_rows, block_columns = _find_block_size(shape, scales, block_sizes)
    grid_rows, grid_columns = math.ceil(row_count / block_rows), math.ceil(column_count / block_columns)
    row_groups = grid_rows * torch.arange(matrix_count)[:, None] + torch.arange(row_count) // block_rows
    # Without act-order, some producers fill `g_idx` with 0 or -1.
    if column_groups is None or column_groups.unique().tolist() in ([0], [-1]):
        column_groups = torch.arange(column_count) // block_columns
    is_in_range = (column_groups >= 0) & (column_groups < grid_columns)
    if column_groups.shape != (column_count,) or not is_in_range.all():
        raise ValueError(f"its g_idx must have {column_count} values from 0 to {grid_columns - 1}")
    scales = scales.reshape(-1, grid_columns)
    zero_points = None if zero_points is None else zero_points.reshape(scales.shape)
    return QuantizedWeight(shape, read_codes, scales, zero_points, row_groups.flatten(), column_groups.long())


def _find_block_size(shape: tuple[int, ...], scales: Tensor, block_sizes: Iterable[BlockSize]) -> BlockSize:
    """A last block may be partial, so the shapes select among the config's sizes, and don't determine one."""
    *stack_shape, row_count, column_count = shape
    if scales.numel() == math.prod(stack_shape):
        return row_count, column_count
    if scales.shape in (shape[:-1], (*shape[:-1], 1)):
        return 1, column_count
    matches = {
        (rows, columns)
        for rows, columns in block_sizes
        if scales.shape == (*stack_shape, math.ceil(row_count / rows), math.ceil(column_count / columns))
    }
    if len(matches) != 1:
        raise ValueError(
            f"its shape {list(shape)} and its scales' shape {list(scales.shape)} must match exactly one "
            "group or block size of quantization_config"
        )
    return matches.pop()


def find_bit_width(packed: Tensor, value_count: int) -> int:
    """Of the `value_count` values in each row of `packed`. It may differ among a checkpoint's modules."""
    word_count = packed.shape[-1]
    matches = [width for width in BIT_WIDTHS if value_count * width == 32 * word_count] or [
        width for width in BIT_WIDTHS if math.ceil(value_count * width / 32) == word_count
    ]
    if packed.dtype != torch.int32 or len(matches) != 1:
        raise ValueError(f"{word_count} values of {packed.dtype} can't pack {value_count} columns")
    return matches[0]


def unpack_rows(packed: Tensor, bit_width: int, value_count: int | None = None) -> Tensor:
    """Splits each int32 into unsigned values, lowest bits first, and subtracts 2 ** (bit_width - 1)."""
    # The import is slow, and only packed checkpoints need it.
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    shape = torch.Size([len(packed), value_count or packed.shape[1] * 32 // bit_width])
    values: Tensor = unpack_from_int32(packed, bit_width, shape)
    return values
