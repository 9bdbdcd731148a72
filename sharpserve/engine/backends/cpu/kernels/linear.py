"""A linear layer whose weights are laid out for the kernels."""

import math

import llvmlite.binding as llvm
import numpy as np
import torch
from torch import Tensor, nn

from sharpserve.engine.backends.cpu.kernels import matmul
from sharpserve.engine.backends.cpu.kernels.formats import BFLOAT16, FLOAT32, FORMATS, INT8
from sharpserve.engine.backends.cpu.kernels.memory import allocate_huge_pages
from sharpserve.engine.backends.cpu.kernels.quantization import dequantize_weights, quantize_weights
from sharpserve.engine.backends.cpu.kernels.runtime import CACHE_LINE, set_fields
from sharpserve.engine.backends.cpu.kernels.tile import PANEL_ROWS, PLANE_COUNT, PLANE_GROUP_COUNT
from sharpserve.engine.backends.cpu.kernels.vector import VECTOR_WIDTH

FORMAT_IDS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.uint8: INT8}
_PACK_CHUNK_WEIGHTS = 2**19  # Temporary copies of this size stay in the cache.


def _select_stream_count() -> int:
    """How many sequential streams a core reads its weights as, at most. Its prefetcher decides what is best.

    Against one stream, Intel's cores have a third more bandwidth with 16, Zen 3 has a third more with 4, and
    Zen 3 and Zen 5 have less with 16.
    """
    name = llvm.get_host_cpu_name()
    if not name.startswith("znver"):
        return PLANE_COUNT
    return PLANE_GROUP_COUNT if name == "znver3" else 1


STREAM_COUNT = _select_stream_count()


def _allocate_planes(shape: tuple[int, ...], dtype: torch.dtype, stream_count: int) -> Tensor:
    """[groups, planes of the group, tiles, blocks, *part]"""
    plane_count = FORMATS[FORMAT_IDS[dtype]].plane_count
    stream_shape = (*shape[:2], plane_count // stream_count, *shape[2:])
    size = math.prod(stream_shape)
    # The streams are read in lockstep, so they are staggered over the sets of both cache levels.
    stream_bytes = (math.ceil(size * dtype.itemsize / 4096) | 1) * 4096 + 5 * CACHE_LINE
    values = allocate_huge_pages(stream_count * stream_bytes // dtype.itemsize, dtype)
    streams = values.view(stream_count, -1)[:, :size].view(stream_count, *stream_shape)
    return streams.movedim(3, 1).view(PLANE_GROUP_COUNT, -1, *shape)


class Panels:
    """The buffers of a matrix product: its packed inputs, and the counters of `claim_range`."""

    def __init__(self, rows: int, inputs: int, thread_count: int) -> None:
        self._blocks = torch.empty(matmul.count_max_panels(rows) * PANEL_ROWS * inputs)
        self._counters = torch.empty(thread_count * CACHE_LINE, dtype=torch.uint8)
        self.record = np.array((self._blocks.data_ptr(), self._counters.data_ptr()), matmul.PANELS)


class PackedLinear(nn.Module):
    """Replaces `nn.Linear`. Sums are float32, and so is the result if the input is."""

    def __init__(
        self, weight: Tensor | list[Tensor], bias: Tensor | None = None, *, quantize: bool = False
    ) -> None:
        """A list of weights is concatenated by rows. Each but the last needs a multiple of 32 rows."""
        super().__init__()
        parts = weight if isinstance(weight, list) else [weight]
        self.out_features, self.in_features = sum(map(len, parts)), parts[0].shape[1]
        dtype = torch.uint8 if quantize else parts[0].dtype
        self._padded_outputs = math.ceil(self.out_features / VECTOR_WIDTH) * VECTOR_WIDTH
        part_shape = (2 if dtype == torch.float32 else 1, VECTOR_WIDTH, 4 // dtype.itemsize)
        tile_count, block_count = self._padded_outputs // VECTOR_WIDTH, self.in_features // VECTOR_WIDTH
        stream_count = min(STREAM_COUNT, FORMATS[FORMAT_IDS[dtype]].plane_count)
        planes = _allocate_planes((tile_count, block_count, *part_shape), dtype, stream_count)
        # The same memory as [tile, output, block, group, plane, 32-bit word of the part, input of the word].
        self._weights = planes.permute(2, 5, 3, 0, 1, 4, 6)
        self._scales = torch.zeros(self._padded_outputs)
        start, height = 0, math.ceil(_PACK_CHUNK_WEIGHTS / self.in_features / VECTOR_WIDTH) * VECTOR_WIDTH
        for part in parts:
            for rows in part.detach().split(height):
                self._pack(rows, start)
                start += len(rows)
        self._bias = None
        if bias is not None:
            self._bias = nn.functional.pad(bias.detach().float(), (0, self._padded_outputs - len(bias)))
        self.record = np.zeros((), matmul.MATRIX)
        set_fields(self.record, inputs=self.in_features, outputs=self._padded_outputs)
        group_bytes, plane_bytes = (stride * dtype.itemsize for stride in planes.stride()[:2])
        block_bytes = VECTOR_WIDTH**2 * dtype.itemsize // stream_count
        set_fields(self.record, weights=planes, block_bytes=block_bytes, plane_bytes=plane_bytes)
        prefetch_blocks = 2 if stream_count == PLANE_GROUP_COUNT else 4
        set_fields(self.record, group_bytes=group_bytes, prefetch_blocks=prefetch_blocks)
        set_fields(self.record, format_id=FORMAT_IDS[dtype], scales=self._scales, bias=self._bias)

    @staticmethod
    def can_pack(weight: Tensor) -> bool:
        return weight.dtype in (torch.float32, torch.bfloat16) and weight.shape[1] % VECTOR_WIDTH == 0

    def _pack(self, rows: Tensor, start: int) -> None:
        if self._weights.dtype == torch.uint8:
            stop = start + len(rows)
            rows, self._scales[start:stop] = quantize_weights(rows)
        # The copy below reads columns. With a row stride of 4 KB, a column would map to one cache set.
        padding = (0, CACHE_LINE // rows.itemsize, 0, -len(rows) % VECTOR_WIDTH)
        rows = nn.functional.pad(rows, padding).contiguous()[:, : self.in_features]
        # Moving small weights as 32-bit words is several times faster.
        tiles = self._weights.view(torch.int32)[start // VECTOR_WIDTH : (start + len(rows)) // VECTOR_WIDTH]
        tiles.copy_(rows.view(torch.int32).view(tiles.shape))

    def gather_weight_rows(self, outputs: Tensor) -> Tensor:
        """weight[outputs] in float32, so that tied embeddings need no second copy."""
        rows = self._weights[outputs // VECTOR_WIDTH, outputs % VECTOR_WIDTH].flatten(1)
        return dequantize_weights(rows, self._scales[outputs]) if rows.dtype == torch.uint8 else rows.float()

    def forward(self, inputs: Tensor) -> Tensor:
        source = inputs.reshape(-1, self.in_features).float().contiguous()
        target = torch.empty(len(source), self._padded_outputs)
        if len(source):
            thread_count = torch.get_num_threads()
            panels = Panels(len(source), self.in_features, thread_count)
            fields = (len(source), source.data_ptr(), target.data_ptr(), self.record, panels.record)
            args = np.array(fields, matmul.LINEAR_ARGUMENTS)
            matmul.linear_kernel(args.ctypes.data, thread_count)
        return target[:, : self.out_features].to(inputs.dtype).view(*inputs.shape[:-1], self.out_features)


class CenteredLinear(PackedLinear):
    """An int8 vocabulary projection. The mean row is large, so only the residuals are quantized."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._mean = weight.mean(0).float()
        super().__init__(weight, bias, quantize=True)

    def _pack(self, rows: Tensor, start: int) -> None:
        super()._pack(rows - self._mean, start)

    def gather_weight_rows(self, outputs: Tensor) -> Tensor:
        return super().gather_weight_rows(outputs) + self._mean

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs).add_(inputs @ self._mean[:, None])


def pack_linear_layers(module: nn.Module, *, quantize: bool) -> None:
    """Replaces the `nn.Linear` descendants of `module` in place."""
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and PackedLinear.can_pack(child.weight):
                setattr(parent, name, PackedLinear(child.weight, child.bias, quantize=quantize))
