"""This CPU's memory bandwidth and peak arithmetic rate, and the throughput limit that they imply."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedConfig

from benchmarks.support.costs import count_attention_flops, count_layer_weights, count_lm_head_weights
from benchmarks.support.workloads import Workload
from sharpserve.engine.backends.cpu.kernels.formats import BFLOAT16, FLOAT32, FORMATS, INT8, PAIR_BYTES
from sharpserve.engine.backends.cpu.kernels.linear import PackedLinear
from sharpserve.engine.backends.cpu.kernels.runtime import Kernel, get_thread_index, view_array
from sharpserve.engine.backends.cpu.kernels.tile import PANEL_ROWS, PLANE_GROUP_COUNT, multiply_tile
from sharpserve.engine.backends.cpu.kernels.vector import VECTOR_BYTES, VECTOR_WIDTH

_ITERATIONS, _BLOCK_COUNT, _SCRATCH_BYTES = 20_000, 6, 2**16


@Kernel
def _multiply_in_cache(address):
    weight_format, plane_count, scratch = view_array(address, 3, np.int64)
    panel = scratch + get_thread_index() * _SCRATCH_BYTES
    weights, target = panel + _SCRATCH_BYTES // 4, panel + _SCRATCH_BYTES // 4 * 3
    block_bytes = VECTOR_WIDTH // 2 * PAIR_BYTES[weight_format]
    for _ in range(_ITERATIONS):
        multiply_tile(
            weight_format, PANEL_ROWS, panel, weights, _BLOCK_COUNT, block_bytes, block_bytes // plane_count,
            block_bytes // PLANE_GROUP_COUNT, weights, 1, target, VECTOR_BYTES, False, panel,
        )  # fmt: skip


def _measure_best_rate(amount: float, function: Callable[[], object]) -> float:
    return amount / min(timeit.repeat(function, repeat=3, number=1))


def _measure_peak_flops(weight_format: int) -> float:
    """Times the kernels' inner loop on data that stays in the L1 cache."""
    thread_count = torch.get_num_threads()
    scratch = torch.zeros(thread_count * _SCRATCH_BYTES, dtype=torch.uint8)
    arguments = torch.tensor([weight_format, FORMATS[weight_format].plane_count, scratch.data_ptr()])
    flop_count = 2 * thread_count * _ITERATIONS * _BLOCK_COUNT * PANEL_ROWS * VECTOR_WIDTH**2
    return _measure_best_rate(flop_count, lambda: _multiply_in_cache(arguments.data_ptr(), thread_count))


@dataclass(frozen=True)
class Roofline:
    bytes_per_second: float
    flops: float
    int8_flops: float

    @classmethod
    def measure(cls) -> "Roofline":
        gigabyte, matrix = torch.ones(2**28), torch.ones(1024, 1024, dtype=torch.bfloat16)
        # torch may use instructions that the kernels don't.
        torch_flops = _measure_best_rate(2 * 1024**3, lambda: matrix @ matrix)
        flops = max(torch_flops, _measure_peak_flops(FLOAT32), _measure_peak_flops(BFLOAT16))
        # Some processors read several sequential streams faster than one.
        layer = PackedLinear(gigabyte.view(-1, 2048))
        reads = [gigabyte.sum, *(partial(layer, torch.ones(row_count, 2048)) for row_count in (1, 4, 8))]
        bandwidth = max(_measure_best_rate(gigabyte.nbytes, read) for read in reads)
        return cls(bandwidth, flops, _measure_peak_flops(INT8))

    def compute_limit(self, config: PreTrainedConfig, workload: Workload, variant: str) -> float:
        """Output tokens/s with a compute-bound prefill, and steps that are compute- or memory-bound.

        A method adds its contrast sequence, and an LM head projection for each layer that it reads.
        """
        num_layers = config.num_hidden_layers
        layer_weights, lm_head_weights = count_layer_weights(config), count_lm_head_weights(config)
        sequence_count = 2 if variant in ("ndad", "context") else 1
        projection_counts = {"ndad": num_layers, "sled": 1 + num_layers, "context": 2}
        projection_count = num_layers // 4 if variant.endswith("dola") else projection_counts.get(variant, 1)
        weight_bytes, matmul_flops = (1, self.int8_flops) if variant == "int8" else (2, self.flops)

        def compute_forward_seconds(context_length: int) -> float:
            attention_seconds = count_attention_flops(config, context_length) / self.flops
            token_seconds = 2 * layer_weights / matmul_flops + attention_seconds
            return workload.client_count * sequence_count * token_seconds

        prefill_seconds = workload.prompt_tokens * compute_forward_seconds(workload.prompt_tokens // 2)
        compute_seconds = compute_forward_seconds(workload.prompt_tokens + workload.output_tokens // 2)
        compute_seconds += workload.client_count * projection_count * 2 * lm_head_weights / matmul_flops
        memory_seconds = weight_bytes * (layer_weights + lm_head_weights) / self.bytes_per_second
        decode_seconds = workload.output_tokens * max(memory_seconds, compute_seconds)
        return workload.client_count * workload.output_tokens / (prefill_seconds + decode_seconds)

    def __str__(self) -> str:
        return f"{self.bytes_per_second / 1e9:.0f} GB/s, {self.flops / 1e9:.0f} GFLOP/s"
