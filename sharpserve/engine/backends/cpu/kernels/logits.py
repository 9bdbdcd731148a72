"""Kernels that map rows of logits to new rows: the candidates' rescoring, and the sampler's softmax."""

import math

import numpy as np
import torch
from torch import Tensor

from sharpserve.decoding.ops.candidates import Penalties
from sharpserve.engine.backends.cpu.kernels import runtime, vector
from sharpserve.engine.backends.cpu.kernels.runtime import Array, Kernel, Record, compile_function, view_array
from sharpserve.engine.backends.cpu.kernels.vector import VECTOR_BYTES, VECTOR_WIDTH, exp, load, store

# `vectors` is an array of addresses, one for each row. It and `dense` are null if there is no such penalty.
_RESCORE_ARGUMENTS = runtime.define_record(
    "logits stride rows columns dense vectors candidates result", log_relative_top=np.float32, weight=float
)
_SOFTMAX_ARGUMENTS = runtime.define_record("logits columns result", temperature=float)


@compile_function
def _copy_and_find_candidates(source: int, target: int, threshold: float, tokens: Array) -> Array:
    """Copies a row of `len(tokens)` logits. Returns those tokens that reach `threshold`, in `tokens`."""
    size, count = len(tokens), 0
    logits, copy = view_array(source, size, np.float32), view_array(target, size, np.float32)
    for start in range(0, size, VECTOR_WIDTH):
        if start + VECTOR_WIDTH <= size:
            values = load(source + 4 * start)
            store(target + 4 * start, values)
            if vector.reduce_max(values) < threshold:
                continue
        for token in range(start, min(start + VECTOR_WIDTH, size)):
            copy[token] = logits[token]
            if logits[token] >= threshold:
                tokens[count] = token
                count += 1
    return tokens[:count]


@compile_function
def _compute_logsumexp(logits: Array, tokens: Array) -> float:
    max_logit, mass = -math.inf, 0.0
    for token in tokens:
        max_logit = max(max_logit, logits[token])
    for token in tokens:
        mass += math.exp(logits[token] - max_logit)
    return max_logit + math.log(mass)


@compile_function
def _subtract_penalties(args: Record, row: int, scores: Array, tokens: Array) -> None:
    for token in tokens:
        if args.dense:
            scores[token] -= view_array(args.dense, (args.rows, args.columns), np.float32)[row, token]
        if args.vectors:
            address = view_array(args.vectors, args.rows, np.int64)[row]
            scores[token] -= args.weight * view_array(address, args.columns, np.float32)[token]


@Kernel
def _rescore_kernel(address: int) -> None:
    args = view_array(address, 1, _RESCORE_ARGUMENTS)[0]
    buffer = view_array(
        args.candidates + 4 * args.columns * runtime.get_thread_index(), args.columns, np.int32
    )
    for row in runtime.get_thread_range(args.rows):
        source, target = args.logits + 4 * row * args.stride, args.result + 4 * row * args.columns
        threshold = np.float32(vector.find_row_max(source, args.columns)) + args.log_relative_top
        tokens = _copy_and_find_candidates(source, target, threshold, buffer)
        if len(tokens) > 1:
            scores = view_array(target, args.columns, np.float32)
            log_mass = _compute_logsumexp(scores, tokens)
            _subtract_penalties(args, row, scores, tokens)
            shift = log_mass - _compute_logsumexp(scores, tokens)
            for token in tokens:
                scores[token] += shift


def _to_float32_rows(tensor: Tensor) -> Tensor:
    """Copies only if the last dimension isn't contiguous float32."""
    return tensor if tensor.dtype == torch.float32 and tensor.stride(-1) == 1 else tensor.float().contiguous()


def rescore_candidates(logits: Tensor, relative_top: float, penalties: Penalties) -> Tensor:
    """`ops.candidates.rescore_candidates`, in two passes over each row."""
    logits, vectors = _to_float32_rows(logits), list(map(_to_float32_rows, penalties.vectors))
    row_count, vocab_size = logits.shape
    if vectors and [entries.shape for entries in vectors] != [(vocab_size,)] * row_count:
        raise ValueError(f"penalties.vectors must be {row_count} vectors of {vocab_size} entries.")
    dense = None if penalties.dense is None else penalties.dense.float().expand_as(logits).contiguous()
    addresses = np.array([entries.data_ptr() for entries in vectors], np.int64)
    thread_count = torch.get_num_threads()
    candidates, result = np.empty((thread_count, vocab_size), np.int32), logits.new_empty(logits.shape)
    args = np.zeros((), _RESCORE_ARGUMENTS)
    runtime.set_fields(args, logits=logits, stride=logits.stride(0), rows=row_count, columns=vocab_size)
    runtime.set_fields(args, dense=dense, vectors=addresses.ctypes.data if vectors else None)
    runtime.set_fields(args, log_relative_top=math.log(relative_top), weight=penalties.weight)
    runtime.set_fields(args, candidates=candidates.ctypes.data, result=result)
    _rescore_kernel(args.ctypes.data, thread_count)
    return result


@Kernel
def _softmax_kernel(address: int) -> None:
    args = view_array(address, 1, _SOFTMAX_ARGUMENTS)[0]
    source, target, aligned_count = args.logits, args.result, args.columns - args.columns % VECTOR_WIDTH
    logits, result = (
        view_array(source, args.columns, np.float32),
        view_array(target, args.columns, np.float32),
    )
    max_logit, scale, masses = (
        vector.find_row_max(source, args.columns),
        1 / args.temperature,
        vector.splat(0.0),
    )
    for offset in range(0, 4 * aligned_count, VECTOR_BYTES):
        weights = exp((load(source + offset) - max_logit) * scale)
        store(target + offset, weights)
        masses = masses + weights
    mass = vector.reduce_sum(masses)
    for token in range(aligned_count, args.columns):
        result[token] = math.exp((logits[token] - max_logit) * scale)
        mass += result[token]
    factor = np.float32(1 / mass)
    for token in range(args.columns):
        result[token] *= factor


def compute_softmax(logits: Tensor, temperature: float) -> Tensor:
    """Of one row, on the calling thread, in whose cache the sampler then finds the result."""
    logits = _to_float32_rows(logits)
    result = logits.new_empty(logits.shape)
    args = np.array((logits.data_ptr(), len(logits), result.data_ptr(), temperature), _SOFTMAX_ARGUMENTS)
    _softmax_kernel(args.ctypes.data, 1)
    return result
