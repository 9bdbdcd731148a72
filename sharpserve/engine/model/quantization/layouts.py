"""The tensor layouts of the formats. Each reader pops one weight's tensors from a checkpoint's tensors."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from sharpserve.engine.model.quantization.weights import (
    BlockSize,
    QuantizedWeight,
    build_weight,
    find_bit_width,
    unpack_rows,
)

_AWQ_POSITIONS = [0, 4, 1, 5, 2, 6, 3, 7]  # Of eight consecutive outputs, within their int32.


class Layout(Protocol):
    def get_weight_name(self, name: str, tensor: Tensor) -> str | None:
        """The name of the dequantized weight, if `tensor` holds its codes."""

    def pop_weight(self, weight_name: str, tensors: dict[str, Tensor]) -> QuantizedWeight: ...


@dataclass(frozen=True)
class ScaledLayout:
    """FP8 and compressed-tensors: one-byte or packed codes in the weight's orientation, and scales."""

    block_sizes: frozenset[BlockSize] = frozenset()

    def get_weight_name(self, name: str, tensor: Tensor) -> str | None:
        if name.endswith(".weight_packed"):
            return name.removesuffix("_packed")
        is_parameter = name.endswith(("_scale", "_scale_inv", "_zero_point"))
        has_codes = tensor.itemsize == 1 and tensor.dtype not in (torch.bool, torch.uint8)
        return name if has_codes and tensor.dim() >= 2 and not is_parameter else None

    def pop_weight(self, weight_name: str, tensors: dict[str, Tensor]) -> QuantizedWeight:
        # `_scale_inv` is the inverse of the quantizer's factor, so both kinds multiply the codes.
        suffix = "_scale_inv" if f"{weight_name}_scale_inv" in tensors else "_scale"
        scales = tensors.pop(weight_name + suffix)
        zero_points = tensors.pop(f"{weight_name}_zero_point", None)
        column_groups = tensors.pop(f"{weight_name}_g_idx", None)
        if (packed := tensors.pop(f"{weight_name}_packed", None)) is None:
            codes = tensors.pop(weight_name)
            shape, read_codes = tuple(codes.shape), codes.flatten(0, -2).__getitem__
            return build_weight(shape, read_codes, scales, zero_points, self.block_sizes, column_groups)

        shape = tuple(tensors.pop(f"{weight_name}_shape").tolist())
        if packed.shape[:-1] != shape[:-1]:
            raise ValueError(f"its weight_shape is {list(shape)}, and its codes have {list(packed.shape)}")
        bit_width, packed_rows = find_bit_width(packed, shape[-1]), packed.flatten(0, -2)
        if zero_points is not None and zero_points.dtype == torch.int32:  # Packed along the rows.
            unpacked = unpack_rows(zero_points.mT.flatten(0, -2), bit_width, shape[-2])
            zero_points = unpacked.view(*shape[:-2], -1, shape[-2]).mT
        return build_weight(
            shape,
            lambda rows: unpack_rows(packed_rows[rows], bit_width, shape[-1]),
            scales,
            zero_points,
            self.block_sizes,
            column_groups,
        )


@dataclass(frozen=True)
class _TransposedLayout:
    """A module has `qweight`, and `scales` and packed `qzeros` of shape [groups, outputs]."""

    block_sizes: frozenset[BlockSize]

    def get_weight_name(self, name: str, tensor: Tensor) -> str | None:
        return name.removesuffix("qweight") + "weight" if name.endswith(".qweight") else None

    def _pop_tensors(self, weight_name: str, tensors: dict[str, Tensor]) -> list[Tensor]:
        prefix = weight_name.removesuffix("weight")
        parts = [tensors.pop(prefix + name) for name in ("qweight", "qzeros", "scales")]
        if any(part.dim() != 2 for part in parts) or parts[0].dtype != torch.int32:
            raise ValueError("its qweight must be an int32 matrix, and its qzeros and scales matrices")
        return parts


class AwqLayout(_TransposedLayout):
    """AutoAWQ's GEMM layout: `qweight` is [inputs, outputs / 8]."""

    def pop_weight(self, weight_name: str, tensors: dict[str, Tensor]) -> QuantizedWeight:
        packed, packed_zero_points, scales = self._pop_tensors(weight_name, tensors)

        def unpack_outputs(words: Tensor) -> Tensor:
            fields = torch.unflatten(unpack_rows(words, 4), 1, (-1, 8))
            return fields[:, :, _AWQ_POSITIONS].flatten(1).T.contiguous()

        return build_weight(
            (8 * packed.shape[1], len(packed)),
            lambda rows: unpack_outputs(packed[:, rows.start // 8 : rows.stop // 8]),
            scales.T,
            unpack_outputs(packed_zero_points),
            self.block_sizes,
        )


@dataclass(frozen=True)
class GptqLayout(_TransposedLayout):
    """`qweight` is [inputs * bits / 32, outputs]. With act-order, `g_idx` has each input's group."""

    has_zero_offset: bool  # The original format stores each zero point minus 1, modulo 2 ** bits.
    is_symmetric: bool

    def pop_weight(self, weight_name: str, tensors: dict[str, Tensor]) -> QuantizedWeight:
        packed, packed_zero_points, scales = self._pop_tensors(weight_name, tensors)
        output_count = packed.shape[1]
        bit_width = find_bit_width(packed_zero_points, output_count)
        zero_points = unpack_rows(packed_zero_points, bit_width, output_count)
        # Symmetric zero points are 0. If they are stored as 0, the checkpoint is a mislabelled gptq_v2.
        if self.has_zero_offset and (zero_points.any() or not self.is_symmetric):
            midpoint = 2 ** (bit_width - 1)
            zero_points = ((zero_points.int() + midpoint + 1) % 2**bit_width - midpoint).to(torch.int8)
        return build_weight(
            (output_count, len(packed) * 32 // bit_width),
            lambda rows: unpack_rows(packed[:, rows].T.contiguous(), bit_width),
            scales.T,
            zero_points.T,
            self.block_sizes,
            tensors.pop(weight_name.removesuffix("weight") + "g_idx", None),
        )
