# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Causal attention over KV pages, as one Triton kernel for both prefill and decode.

The host divides the work into tiles: consecutive tokens, against a range of their keys. One program takes
one tile and one KV head, so the query heads that share that KV head read its keys once. The softmax is
online, and scores never reach memory. A decoding token's keys may be split among several tiles, so that a
long context fills the GPU. A second kernel then merges their results.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sharpserve.cache.prefix import PAGE_TOKENS

# A tile is a row of integers. The last three are a `HeadIntervention`: two addresses or 0, and its start.
TILE_FIELDS = 10
ROW, TOKEN_COUNT, POSITION, PAGE_TABLE, KEY_START, KEY_STOP, SPLIT_COUNT = map(tl.constexpr, range(7))
GATES, SHIFTS, INTERVENTION_START = map(tl.constexpr, range(7, TILE_FIELDS))
MAX_SPLITS = 64  # Of one token's keys.

_TILE_FIELDS = tl.constexpr(TILE_FIELDS)
_MAX_SPLITS = tl.constexpr(MAX_SPLITS)
_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)
_LOG2_E = tl.constexpr(1.4426950408889634)  # Scores are kept in base 2, which the hardware exponentiates.


class AttentionOptions(NamedTuple):
    layer: int
    window: int
    scaling: float
    softcap: float | None
    sinks: Tensor | None


class Tiling(NamedTuple):
    queries: int
    keys: int
    num_warps: int
    num_stages: int


@cache
def choose_tiling(group_size: int, head_dim: int, itemsize: int, *, is_decode: bool) -> Tiling:
    """`group_size` query heads share a KV head. The tiles fit the shared memory of any GPU since Ampere."""
    vector_bytes = max(16, triton.next_power_of_2(head_dim)) * itemsize
    queries = 16 if is_decode else min(128, 2**15 // vector_bytes)
    keys = min(64, max(16, 2**14 // vector_bytes))
    return Tiling(max(queries, triton.next_power_of_2(group_size)), keys, 4 if queries <= 64 else 8, 3)


# Triton would compile again for each new remainder of these by 16.
@triton.jit(do_not_specialize=["layer", "window"], do_not_specialize_on_alignment=["tiles", "page_tables"])
def _attend(
    queries, keys, values, outputs, partial_outputs, partial_log_sums, tiles, page_tables, sinks,
    layer, window, scaling,
    SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile_index, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    tile = tiles + tile_index * _TILE_FIELDS
    token_count, position = tl.load(tile + TOKEN_COUNT).to(tl.int32), tl.load(tile + POSITION).to(tl.int32)
    key_start, key_stop = tl.load(tile + KEY_START).to(tl.int32), tl.load(tile + KEY_STOP).to(tl.int32)
    row, page_table = tl.load(tile + ROW), page_tables + tl.load(tile + PAGE_TABLE)
    split_count = tl.load(tile + SPLIT_COUNT)
    if token_count == 0:  # It pads a graph's grid.
        return

    # The queries are numbered token-major. Padding lanes repeat the last token, and aren't stored.
    lanes, dims = tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM)[None, :]
    token, head = tl.minimum(lanes // GROUP, token_count - 1), kv_head * GROUP + lanes % GROUP
    offsets = ((row + token) * HEADS + head)[:, None] * HEAD_DIM + dims
    query = tl.load(queries + offsets, dims < HEAD_DIM, 0.0)

    max_score, weight_sum = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    if sinks is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if key_start == 0:  # A sink adds to the softmax's denominator, and has no value vector.
            max_score, weight_sum = tl.load(sinks + head).to(tl.float32) * _LOG2_E, weight_sum + 1
    output = tl.zeros([QUERIES, PADDED_DIM], tl.float32)

    for first_key in range(tl.maximum(key_start, position + 1 - window), key_stop, KEYS):
        key_positions = first_key + tl.arange(0, KEYS)
        is_written = key_positions < key_stop  # Other slots may hold NaNs, which no zero weight would remove.
        pages = tl.load(page_table + key_positions // _PAGE_TOKENS, is_written, 0)
        slots = ((pages * _PAGE_TOKENS + key_positions % _PAGE_TOKENS) * KV_HEADS + kv_head)[:, None]
        key = tl.load(keys + slots * HEAD_DIM + dims, is_written[:, None] & (dims < HEAD_DIM), 0.0)
        value = tl.load(values + slots * HEAD_DIM + dims, is_written[:, None] & (dims < HEAD_DIM), 0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if SOFTCAP is None:
            scores *= scaling * _LOG2_E
        else:  # tanh(x) = 2 sigmoid(2x) - 1
            scores = SOFTCAP * _LOG2_E * (2 * tl.sigmoid(2 * scaling / SOFTCAP * scores) - 1)
        last_visible = tl.minimum(position + token, key_stop - 1)[:, None]
        first_visible = (position + token + 1 - window)[:, None]
        is_visible = (key_positions[None, :] <= last_visible) & (key_positions[None, :] >= first_visible)
        scores = tl.where(is_visible, scores, float("-inf"))

        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_max_score[:, None]), tl.exp2(max_score - new_max_score)
        max_score, weight_sum = new_max_score, weight_sum * decay + tl.sum(weights, 1)
        output = tl.dot(weights.to(value.dtype), value, output * decay[:, None], input_precision="ieee")

    # A split outside the window has no weight. An intervention is affine, so it commutes with the merge.
    output *= (1 / tl.maximum(weight_sum, 1e-30))[:, None]
    gates, shifts = tl.load(tile + GATES), tl.load(tile + SHIFTS)
    if gates != 0:
        is_modified = (position + token >= tl.load(tile + INTERVENTION_START))[:, None]
        head_index = (layer * HEADS + head)[:, None]
        output *= tl.load(gates.to(tl.pointer_type(tl.float32)) + head_index, is_modified, 1.0)
        is_shifted = is_modified & (dims < HEAD_DIM) & (shifts != 0)
        output += tl.load(
            shifts.to(tl.pointer_type(tl.float32)) + head_index * HEAD_DIM + dims, is_shifted, 0.0
        )

    is_query = lanes < token_count * GROUP
    if partial_outputs is not None:  # noqa: SIM102
        if split_count > 1:
            partial = tile_index * HEADS + head
            tl.store(partial_log_sums + partial, max_score + tl.log2(tl.maximum(weight_sum, 1e-30)), is_query)
            tl.store(partial_outputs + partial[:, None] * PADDED_DIM + dims, output, is_query[:, None])
            return
    tl.store(outputs + offsets, output, is_query[:, None] & (dims < HEAD_DIM))


@triton.jit(do_not_specialize_on_alignment=["tiles", "first_tiles"])
def _merge_splits(
    partial_outputs, partial_log_sums, outputs, tiles, first_tiles,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
):  # fmt: skip
    tile_index, head = tl.load(first_tiles + tl.program_id(1)), tl.program_id(0)
    tile = tiles + tile_index * _TILE_FIELDS
    row, split_count = tl.load(tile + ROW), tl.load(tile + SPLIT_COUNT)
    if split_count > 1:
        splits, dims = tl.arange(0, _MAX_SPLITS), tl.arange(0, PADDED_DIM)
        partial, is_split = (tile_index + splits) * HEADS + head, splits < split_count
        log_sums = tl.load(partial_log_sums + partial, is_split, float("-inf"))
        parts = tl.load(
            partial_outputs + partial[:, None] * PADDED_DIM + dims[None, :], is_split[:, None], 0.0
        )
        weights = tl.exp2(log_sums - tl.max(log_sums))
        output = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
        tl.store(outputs + (row * HEADS + head) * HEAD_DIM + dims, output, dims < HEAD_DIM)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    outputs: Tensor,
    tiles: Tensor,
    page_tables: Tensor,
    first_tiles: Tensor | None,
    options: AttentionOptions,
) -> None:
    """Writes the rows of `outputs` that `tiles` cover. It is [rows, heads, head_dim], like `queries`.

    `keys` and `values` are a layer's KV cache. `first_tiles` is None for prefill. For decode it holds the
    index of the first tile of each token that may be split.
    """
    (_, heads, head_dim), kv_heads = queries.shape, keys.shape[1]
    padded_dim = max(16, triton.next_power_of_2(head_dim))
    tiling = choose_tiling(heads // kv_heads, head_dim, keys.itemsize, is_decode=first_tiles is not None)
    partials: tuple[Tensor | None, ...] = (None, None)
    if first_tiles is not None:
        partials = tuple(
            queries.new_empty(len(tiles), heads, size, dtype=torch.float32) for size in (padded_dim, 1)
        )
    with torch.cuda.device_of(queries):
        _attend[(len(tiles) * kv_heads,)](
            queries, keys, values, outputs, *partials, tiles, page_tables, options.sinks,
            options.layer, options.window, float(options.scaling), options.softcap,
            heads, kv_heads, head_dim, padded_dim, tiling.queries, tiling.keys,
            num_warps=tiling.num_warps, num_stages=tiling.num_stages,
        )  # fmt: skip
        if first_tiles is not None:
            _merge_splits[heads, len(first_tiles)](
                *partials, outputs, tiles, first_tiles, heads, head_dim, padded_dim
            )
