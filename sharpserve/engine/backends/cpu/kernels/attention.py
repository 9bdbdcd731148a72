"""Causal attention over KV pages, in compiled code.

A page of one KV head is two small weight matrices for `multiply_tile`. Its keys map a query to 32 scores,
and its values map 32 probabilities to an output. Each is head_dim / 32 contiguous blocks.
"""

import numpy as np
from torch import Tensor

from sharpserve.engine.backends.cpu.kernels import runtime, vector
from sharpserve.engine.backends.cpu.kernels.formats import FLOAT32, INPUTS_BYTES, PAIR_BYTES, store_inputs
from sharpserve.engine.backends.cpu.kernels.runtime import Record, compile_function, view_array
from sharpserve.engine.backends.cpu.kernels.tile import (
    PANEL_ROWS,
    PLANE_COUNT,
    PLANE_GROUP_COUNT,
    multiply_tile,
)
from sharpserve.engine.backends.cpu.kernels.vector import VECTOR_BYTES, VECTOR_WIDTH, exp, load, store

# `kv_cache` points to this layer's [kv_heads][keys, values] matrices in page 0. `window` is 0 if unlimited.
ATTENTION = runtime.define_record(
    "layer format_id heads kv_heads head_dim window kv_cache page_bytes", scaling=float
)
# A `TokenChunk`. Below `fork_layer`, its hidden states are copied from the rows at `base_row`.
CHUNK = runtime.define_record(
    "row count start pages gates shifts intervention_start fork_layer base_row rotary_offset"
)

_KEYS, _VALUES = 0, 1
_MIN_CLAIM_COST, _MAX_CLAIMS_PER_THREAD = 16, 64
_GROUP_PLANES = PLANE_COUNT // PLANE_GROUP_COUNT
_RESULT_BYTES = PANEL_ROWS * VECTOR_BYTES  # Of a panel times a tile.


@compile_function
def _get_matrix_bytes(attention: Record) -> int:
    return int(attention.head_dim // 2 * PAIR_BYTES[attention.format_id])


@compile_function
def _get_page_address(attention: Record, kv_head: int, part: int, page: int) -> int:
    matrix = (2 * kv_head + part) * _get_matrix_bytes(attention)
    return int(attention.kv_cache + page * attention.page_bytes + matrix)


@compile_function
def write_kv(attention: Record, kv_head: int, page: int, slot: int, key: int, value: int) -> None:
    """Stores one token's key and value. It may overwrite the floats at `key` and `value`."""
    head_dim, blocks = attention.head_dim, attention.head_dim // VECTOR_WIDTH
    keys = _get_page_address(attention, kv_head, _KEYS, page)
    values = _get_page_address(attention, kv_head, _VALUES, page)
    if slot == 0:
        # Unwritten slots are multiplied by zero, which wouldn't remove a NaN from the page's previous use.
        for offset in range(0, _get_matrix_bytes(attention), VECTOR_BYTES):
            store(values + offset, vector.splat(0.0))

    word_count = head_dim  # Of 32 bits, in a key.
    if attention.format_id == FLOAT32:
        for block in range(blocks):
            store(values + (block * VECTOR_WIDTH + slot) * VECTOR_BYTES, load(value + block * VECTOR_BYTES))
    else:
        word_count = head_dim // 2
        for offset in range(0, 4 * head_dim, VECTOR_BYTES):
            vector.store_bfloat16(key + offset // 2, load(key + offset))
            vector.store_bfloat16(value + offset // 2, load(value + offset))
        for block in range(blocks):
            pairs = view_array(values, (blocks, PLANE_COUNT, VECTOR_WIDTH), np.uint32)[block, slot // 2]
            halves = view_array(value, (blocks, VECTOR_WIDTH), np.uint16)[block]
            for index in range(VECTOR_WIDTH):
                pairs[index] = (pairs[index] & 0xFFFF) | (halves[index] << 16) if slot % 2 else halves[index]

    key_words = view_array(key, word_count, np.uint32)
    page_words = view_array(keys, (word_count, VECTOR_WIDTH), np.uint32)
    for word in range(word_count):
        page_words[word, slot] = key_words[word]


def view_keys(matrices: Tensor, head_dim: int) -> Tensor:
    """Views a layer's [pages, elements] as [pages, kv_heads, words, slots, lanes], as `write_kv` stores keys.

    A lane is one of the values in a 32-bit word: one in float32, and two in bfloat16.
    """
    lanes = 4 // matrices.itemsize
    return matrices.view(len(matrices), -1, 2, head_dim // lanes, VECTOR_WIDTH, lanes)[:, :, _KEYS]


def multiply_packed_keys(queries: Tensor, keys: Tensor) -> Tensor:
    """Dot products with pages of `view_keys`. Reordering the queries is faster than unpacking the keys."""
    sequence_count, page_count, word_count, _, lanes = keys.shape
    by_lane = queries.view(*queries.shape[:2], word_count, lanes).transpose(2, 3)
    products = by_lane.reshape(sequence_count, 1, -1, word_count) @ keys.flatten(3)
    # Each lane of a query is multiplied by each lane of a key. Only the products of equal lanes count.
    products = products.view(sequence_count, page_count, -1, lanes, VECTOR_WIDTH, lanes).transpose(1, 2)
    scores = products[..., 0, :, 0] + products[..., 1, :, 1] if lanes == 2 else products
    return scores.flatten(2)


@compile_function
def _compute_softmax_weights(
    format_id: int, scores: int, page_count: int, start: int, stop: int, target: int
) -> float:
    """Writes a row's unnormalized weights at `target`, 0 outside range(start, stop). Returns their sum."""
    maxima = vector.splat(-np.inf)
    for page in range(page_count):
        address, first_key = scores + page * VECTOR_BYTES, page * VECTOR_WIDTH
        if first_key < start or first_key + VECTOR_WIDTH > stop:
            store(address, vector.mask_outside(load(address), start - first_key, stop - first_key))
        maxima = vector.maximum(maxima, load(address))
    maxima, sums = vector.splat(vector.reduce_max(maxima)), vector.splat(0.0)
    for page in range(page_count):
        weights = exp(load(scores + page * VECTOR_BYTES) - maxima)
        sums = sums + weights
        store_inputs(format_id, target + page * PANEL_ROWS * INPUTS_BYTES[format_id], weights)
    return float(vector.reduce_sum(sums))


@compile_function
def _count_equidistant_pages(pages: Record) -> int:
    """Leading pages with a constant stride form one tile, whose sums stay in registers."""
    run = min(2, len(pages))
    while run < len(pages) and pages[run] - pages[run - 1] == pages[1] - pages[0]:
        run += 1
    return run


@compile_function
def _pack_query(attention: Record, query: int, panel: int, row: int) -> None:
    format_id = attention.format_id
    for block in range(attention.head_dim // VECTOR_WIDTH):
        values = load(query + block * VECTOR_BYTES) * attention.scaling
        store_inputs(format_id, panel + (block * PANEL_ROWS + row) * INPUTS_BYTES[format_id], values)


@compile_function
def _multiply_keys(
    attention: Record, kv_head: int, pages: Record, panel: int, rows: int, scores: int, score_stride: int
) -> None:
    """It prefetches the next page's keys, and finally the first page's values."""
    format_id, blocks = attention.format_id, attention.head_dim // VECTOR_WIDTH
    plane_bytes = PAIR_BYTES[format_id]
    for index in range(len(pages)):
        keys = _get_page_address(attention, kv_head, _KEYS, pages[index])
        part, next_index = divmod(index + 1, len(pages))
        prefetch_address = _get_page_address(attention, kv_head, part, pages[next_index])
        multiply_tile(
            format_id, rows, panel, keys, blocks, PLANE_COUNT * plane_bytes, plane_bytes,
            _GROUP_PLANES * plane_bytes, prefetch_address, 1, scores + index * VECTOR_BYTES, score_stride,
            False, 0,
        )  # fmt: skip


@compile_function
def compute_head_scores(
    attention: Record, head: int, query: int, pages: Record, scores: int, scratch: int
) -> None:
    """Writes one query's scaled dot product with every slot of `pages` at `scores`."""
    _pack_query(attention, query, scratch, 0)
    _multiply_keys(attention, head * attention.kv_heads // attention.heads, pages, scratch, 1, scores, 0)


@compile_function
def _attend_panel(
    attention: Record, chunk: Record, kv_head: int, first: int, qkv: int, target: int, scratch: int
) -> None:
    """Computes the panel that starts at query `first`. A KV head's queries are numbered token-major."""
    format_id, head_dim = attention.format_id, attention.head_dim
    group, blocks = attention.heads // attention.kv_heads, head_dim // VECTOR_WIDTH
    plane_bytes = PAIR_BYTES[format_id]
    rows = min(PANEL_ROWS, chunk.count * group - first)
    row_bytes, block_bytes = INPUTS_BYTES[format_id], PANEL_ROWS * INPUTS_BYTES[format_id]

    window = attention.window or chunk.start + chunk.count
    first_page = max(0, chunk.start + first // group + 1 - window) // VECTOR_WIDTH
    page_count = (chunk.start + (first + rows - 1) // group) // VECTOR_WIDTH + 1 - first_page
    pages = view_array(chunk.pages + 8 * first_page, page_count, np.int64)

    queries, outputs = scratch, scratch + blocks * _RESULT_BYTES
    weight_sums = view_array(outputs + blocks * _RESULT_BYTES, PANEL_ROWS, np.float32)
    weights = outputs + (blocks + 1) * _RESULT_BYTES
    scores, score_stride = weights + page_count * block_bytes, (page_count | 1) * VECTOR_BYTES

    for row in range(rows):
        token, head = chunk.row + (first + row) // group, kv_head * group + (first + row) % group
        query = qkv + 4 * head_dim * (token * (attention.heads + 2 * attention.kv_heads) + head)
        _pack_query(attention, query, queries, row)
    _multiply_keys(attention, kv_head, pages, queries, rows, scores, score_stride)

    for row in range(rows):
        stop = chunk.start + (first + row) // group + 1 - first_page * VECTOR_WIDTH
        weight_sums[row] = _compute_softmax_weights(
            format_id, scores + row * score_stride, page_count, stop - window, stop, weights + row * row_bytes
        )

    index = 0
    while index < page_count:
        run = _count_equidistant_pages(pages[index:])
        values = _get_page_address(attention, kv_head, _VALUES, pages[index])
        next_page = pages[min(index + 1, page_count - 1)]
        page_stride = _get_page_address(attention, kv_head, _VALUES, next_page) - values
        for block in range(blocks):
            tile = values + block * PLANE_COUNT * plane_bytes
            multiply_tile(
                format_id, rows, weights + index * block_bytes, tile, run, page_stride, plane_bytes,
                _GROUP_PLANES * plane_bytes, tile + page_stride, 1,
                outputs + block * _RESULT_BYTES, VECTOR_BYTES, index > 0, 0,
            )  # fmt: skip
        index += run

    for row in range(rows):
        token, head = (first + row) // group, kv_head * group + (first + row) % group
        head_index = attention.layer * attention.heads + head
        is_modified = chunk.start + token >= chunk.intervention_start
        gate_address = chunk.gates + 4 * head_index
        gate = view_array(gate_address, 1, np.float32)[0] if chunk.gates and is_modified else 1.0
        output = target + 4 * head_dim * ((chunk.row + token) * attention.heads + head)
        for block in range(blocks):
            result = load(outputs + block * _RESULT_BYTES + row * VECTOR_BYTES) * (gate / weight_sums[row])
            if chunk.shifts and is_modified:
                result = result + load(chunk.shifts + 4 * head_dim * head_index + block * VECTOR_BYTES)
            store(output + block * VECTOR_BYTES, result)


@compile_function
def _estimate_panel_cost(attention: Record, chunk: Record, first: int) -> int:
    """The number of pages read, plus 2 for a panel's fixed overhead."""
    key_count = chunk.start + first * attention.kv_heads // attention.heads
    return int(min(key_count, attention.window or key_count) // VECTOR_WIDTH + 3)


@compile_function
def _estimate_head_cost(attention: Record, chunk: Record) -> int:
    cost = 0
    for first in range(0, chunk.count * attention.heads // attention.kv_heads, PANEL_ROWS):
        cost += _estimate_panel_cost(attention, chunk, first)
    return cost


@compile_function
def attend(attention: Record, chunks: Record, qkv: int, target: int, scratch: int, counters: int) -> None:
    """Threads claim contiguous panels by their cumulative cost, so that a head's pages stay in one cache."""
    group, total_cost = attention.heads // attention.kv_heads, 0
    for chunk in chunks:
        total_cost += attention.kv_heads * _estimate_head_cost(attention, chunk)
    min_cost = _MIN_CLAIM_COST + total_cost // (_MAX_CLAIMS_PER_THREAD * runtime.get_thread_count())
    while True:
        claim = runtime.claim_range(counters, total_cost, min_cost)
        if len(claim) == 0:
            break
        head_start = 0
        for chunk in chunks:
            head_cost = _estimate_head_cost(attention, chunk)
            for kv_head in range(attention.kv_heads):
                if claim.start - head_cost < head_start < claim.stop:
                    cost = head_start
                    for first in range(0, chunk.count * group, PANEL_ROWS):
                        if claim.start <= cost < claim.stop:
                            _attend_panel(attention, chunk, kv_head, first, qkv, target, scratch)
                        cost += _estimate_panel_cost(attention, chunk, first)
                head_start += head_cost


def compute_scratch_bytes(head_dim: int, page_count: int) -> int:
    """One thread's scratch memory for a context of `page_count` pages."""
    return (2 * head_dim // VECTOR_WIDTH + 2 + 2 * page_count) * _RESULT_BYTES
