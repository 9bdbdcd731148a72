# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The operations between a Llama-style layer's matrix products, as one Triton kernel each.

In transformers they launch about forty kernels per layer, and each launch takes microseconds.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_SIZE = 2048  # Values per program, unless it needs a whole row.


def _choose_num_warps(block_size: int) -> int:
    return min(32, max(4, block_size // 512))


@triton.jit
def _add_and_normalize(
    hidden, update, weight, sums, outputs, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    offsets, mask = row * WIDTH + columns, columns < WIDTH
    gains = tl.load(weight + columns, mask, 0.0)
    total = tl.load(hidden + offsets, mask, 0.0) + tl.load(update + offsets, mask, 0.0)
    tl.store(sums + offsets, total, mask)
    total = total.to(tl.float32)
    tl.store(outputs + offsets, total * tl.rsqrt(tl.sum(total * total) / WIDTH + epsilon) * gains, mask)


def add_and_normalize(hidden: Tensor, update: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """`hidden + update`, before and after an RMS norm."""
    row_count, width = hidden.shape
    sums, outputs = torch.empty_like(hidden), torch.empty_like(hidden)
    block_size = triton.next_power_of_2(width)
    with torch.cuda.device_of(hidden):
        _add_and_normalize[(row_count,)](
            hidden, update, norm.weight, sums, outputs, norm.variance_epsilon, width, block_size,
            num_warps=_choose_num_warps(block_size),
        )  # fmt: skip
    return sums, outputs


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _rotate_and_store(
    qkv, cos, sin, slots, queries, keys, values, query_norm, key_norm, epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr,
):  # fmt: skip
    # A row of `qkv` is a vector for each query head, then each key head, then each value head.
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    is_head, is_query, is_value = head < HEADS + 2 * KV_HEADS, head < HEADS, head >= HEADS + KV_HEADS
    HALF: tl.constexpr = HEAD_DIM // 2
    dims = tl.arange(0, HALF)[None, :]
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + dims
    raw_low, raw_high = tl.load(source, is_head, 0.0), tl.load(source + HALF, is_head, 0.0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)

    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / HEAD_DIM + epsilon)[:, None]
        low *= scale * tl.where(is_query, tl.load(query_norm + dims), tl.load(key_norm + dims))
        high *= scale * tl.where(is_query, tl.load(query_norm + HALF + dims), tl.load(key_norm + HALF + dims))
    cosines, sines = tl.load(cos + row * HEAD_DIM + dims), tl.load(sin + row * HEAD_DIM + dims)

    kv_head = tl.where(is_value, head - HEADS - KV_HEADS, head - HEADS)
    cache_offsets = (tl.load(slots + row) * KV_HEADS + kv_head) * HEAD_DIM + dims
    query_offsets = (row * HEADS + head) * HEAD_DIM + dims
    for half in tl.static_range(2):
        rotated = low * cosines - high * sines if half == 0 else high * cosines + low * sines
        tl.store(queries + query_offsets + half * HALF, rotated, is_query)
        tl.store(keys + cache_offsets + half * HALF, rotated, ~is_query & ~is_value)
        tl.store(values + cache_offsets + half * HALF, raw_low if half == 0 else raw_high, is_head & is_value)


def rotate_and_store(
    qkv: Tensor, cos_sin: list[Tensor], slots: Tensor, keys: Tensor, values: Tensor, attention: Any
) -> Tensor:
    """Stores the keys and values in `slots`, and returns the queries. Qwen3's heads have norms too."""
    row_count, (_, kv_heads, head_dim) = len(qkv), keys.shape
    head_count, block_heads = qkv.shape[1] // head_dim, _BLOCK_SIZE // head_dim
    queries = qkv.new_empty(row_count, head_count - 2 * kv_heads, head_dim)
    norms, epsilon = (None, None), 0.0
    if hasattr(attention, "q_norm"):
        norms, epsilon = (attention.q_norm.weight, attention.k_norm.weight), attention.q_norm.variance_epsilon
    with torch.cuda.device_of(qkv):
        _rotate_and_store[row_count, -(-head_count // block_heads)](
            qkv, *cos_sin, slots, queries, keys, values, *norms, epsilon,
            queries.shape[1], kv_heads, head_dim, block_heads,
        )  # fmt: skip
    return queries


@triton.jit
def _apply_swiglu(gate_up, outputs, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, columns < WIDTH, 0.0)
    tl.store(outputs + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


def apply_swiglu(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, where each row is the concatenation of the two."""
    width = gate_up.shape[1] // 2
    outputs = gate_up.new_empty(len(gate_up), width)
    with torch.cuda.device_of(gate_up):
        _apply_swiglu[len(gate_up), -(-width // _BLOCK_SIZE)](gate_up, outputs, width, _BLOCK_SIZE)
    return outputs
