"""`backends.attended_tokens.find_attended_tokens` as one kernel call, in place of about 60 torch calls."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sharpserve.engine.backends.attended_tokens import NUM_ATTENDED_TOKENS, AttentionQuery
from sharpserve.engine.backends.cpu.kernels import runtime, vector
from sharpserve.engine.backends.cpu.kernels.attention import ATTENTION, compute_head_scores
from sharpserve.engine.backends.cpu.kernels.runtime import Array, Record, compile_function, view_array
from sharpserve.engine.backends.cpu.kernels.vector import VECTOR_BYTES, VECTOR_WIDTH, exp, load, store

# `attention` is the address of the layer's record, and `queries` that of its [rows, heads, head_dim] floats.
HEAD = runtime.define_record("attention queries index")
_QUERY = runtime.define_record("row position prompt_length pages")
_ARGUMENTS = runtime.define_record(
    "heads head_count queries query_count scratch scratch_bytes result token_count"
)


@compile_function
def _add_head_weights(head: Record, query: Record, weights: int, scratch: int) -> None:
    attention = view_array(head.attention, 1, ATTENTION)[0]
    size = (query.position // VECTOR_WIDTH + 1) * VECTOR_BYTES
    pages = view_array(query.pages, size // VECTOR_BYTES, np.int64)
    address = head.queries + 4 * attention.head_dim * (query.row * attention.heads + head.index)
    scores, last_page = scratch, scratch + size - VECTOR_BYTES
    compute_head_scores(attention, head.index, address, pages, scores, scratch + size)
    store(last_page, vector.mask_outside(load(last_page), 0, query.position % VECTOR_WIDTH + 1))
    max_score, sums = vector.find_row_max(scores, size // 4), vector.splat(0.0)
    for offset in range(0, size, VECTOR_BYTES):
        store(scores + offset, exp(load(scores + offset) - max_score))
        sums = sums + load(scores + offset)
    factor = 1 / vector.reduce_sum(sums)
    for offset in range(0, size, VECTOR_BYTES):
        store(weights + offset, load(weights + offset) + load(scores + offset) * factor)


@compile_function
def _insert_top_weights(weights: Array, factor: float, top: Array) -> None:
    """An insertion sort into `top`, whose rows of a position and a weight start as zeros."""
    for position in range(len(weights)):
        weight, index = weights[position] * factor, len(top) - 1
        if weight > top[index, 1]:
            while index > 0 and weight > top[index - 1, 1]:
                top[index, 0], top[index, 1] = top[index - 1, 0], top[index - 1, 1]
                index -= 1
            top[index, 0], top[index, 1] = position, weight


@runtime.Kernel
def _attended_tokens_kernel(address: int) -> None:
    args = view_array(address, 1, _ARGUMENTS)[0]
    result = view_array(args.result, (args.query_count, args.token_count, 2), np.float32)
    weights = args.scratch + runtime.get_thread_index() * args.scratch_bytes
    for index in runtime.get_thread_range(args.query_count):
        query = view_array(args.queries, args.query_count, _QUERY)[index]
        size = (query.position // VECTOR_WIDTH + 1) * VECTOR_BYTES
        for offset in range(0, size, VECTOR_BYTES):
            store(weights + offset, vector.splat(0.0))
        for head in view_array(args.heads, args.head_count, HEAD):
            _add_head_weights(head, query, weights, weights + size)
        prompt_weights = view_array(weights, min(query.prompt_length, query.position + 1), np.float32)
        _insert_top_weights(prompt_weights, 1 / args.head_count, result[index])


def find_attended_tokens(
    heads: Array, queries: Sequence[AttentionQuery], scratch: Tensor, thread_count: int
) -> Tensor:
    """`heads` is an array of `HEAD`. Each thread's part of `scratch` is as large as attention needs."""
    tables = {id(query.pages): query.pages for query in queries}
    arrays = {key: np.array(pages, np.int64) for key, pages in tables.items()}
    records = np.array([(*query[:3], arrays[id(query.pages)].ctypes.data) for query in queries], _QUERY)
    result = np.zeros((len(queries), NUM_ATTENDED_TOKENS, 2), np.float32)
    inputs = heads.ctypes.data, len(heads), records.ctypes.data, len(records)
    outputs = scratch.data_ptr(), scratch.numel() // thread_count, result.ctypes.data, NUM_ATTENDED_TOKENS
    args = np.array((*inputs, *outputs), _ARGUMENTS)
    _attended_tokens_kernel(args.ctypes.data, thread_count)
    return torch.from_numpy(result)
