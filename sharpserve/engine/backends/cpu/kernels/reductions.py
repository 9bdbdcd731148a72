"""Reductions over the vocabulary. Each reads the logits twice, where torch makes up to eleven passes."""

import math

import numpy as np
import torch
from torch import Tensor

from sharpserve.engine.backends.cpu.kernels import vector
from sharpserve.engine.backends.cpu.kernels.runtime import Kernel, define_record, get_thread_range, view_array
from sharpserve.engine.backends.cpu.kernels.vector import VECTOR_BYTES, VECTOR_WIDTH, exp, load, store

_ENTROPY_ARGUMENTS = define_record("logits rows columns old_sums sums")
_LOGSUMEXP_ARGUMENTS = define_record("logits rows columns stride result")
_LAYER_SUMS_ARGUMENTS = define_record("layer_logits stride logits rows layers columns result")
_STRIP_BYTES = 2048  # Of each row. The strip's sums stay in the level-1 cache.


@Kernel
def _entropy_sums_kernel(address: int) -> None:
    args = view_array(address, 1, _ENTROPY_ARGUMENTS)[0]
    row_bytes, old_sums = 4 * args.columns, args.old_sums
    maxima, masses, moments = args.sums, args.sums + row_bytes, args.sums + 2 * row_bytes
    rows = range(args.logits, args.logits + args.rows * row_bytes, row_bytes)
    for strip in get_thread_range(-(-row_bytes // _STRIP_BYTES)):
        offsets = range(strip * _STRIP_BYTES, min(row_bytes, (strip + 1) * _STRIP_BYTES), VECTOR_BYTES)
        for offset in offsets:
            store(maxima + offset, load(old_sums + offset))
        for row in rows:
            for offset in offsets:
                store(maxima + offset, vector.maximum(load(maxima + offset), load(row + offset)))

        for offset in offsets:
            shift = load(old_sums + offset) - load(maxima + offset)
            old_mass = load(old_sums + row_bytes + offset)
            store(masses + offset, exp(shift) * old_mass)
            store(moments + offset, exp(shift) * (load(old_sums + 2 * row_bytes + offset) + shift * old_mass))
        for row in rows:
            for offset in offsets:
                shifted = load(row + offset) - load(maxima + offset)
                weight = exp(shifted)
                store(masses + offset, load(masses + offset) + weight)
                store(moments + offset, load(moments + offset) + weight * shifted)


def accumulate_entropy_sums(sums: Tensor | None, logits: Tensor) -> Tensor:
    """Requires padded rows: `logits` must come from a `PackedLinear`, and `sums` from this function."""
    row_count, padded_size = len(logits), logits.shape[1] + -logits.shape[1] % VECTOR_WIDTH
    if sums is None:
        sums = torch.zeros(3, padded_size)
        sums[0, : logits.shape[1]] = logits[0]
    assert logits.untyped_storage().nbytes() >= 4 * (logits.storage_offset() + row_count * padded_size)
    assert sums.stride(0) == padded_size
    result = torch.empty(3, padded_size)
    fields = (logits.data_ptr(), row_count, padded_size, sums.data_ptr(), result.data_ptr())
    args = np.array(fields, _ENTROPY_ARGUMENTS)
    _entropy_sums_kernel(args.ctypes.data, torch.get_num_threads())
    return result[:, : logits.shape[1]]


@Kernel
def _logsumexp_kernel(address: int) -> None:
    args = view_array(address, 1, _LOGSUMEXP_ARGUMENTS)[0]
    result = view_array(args.result, (args.rows, 2), np.float32)
    aligned_count = args.columns - args.columns % VECTOR_WIDTH
    for row in get_thread_range(args.rows):
        start = args.logits + 4 * row * args.stride
        max_logit = vector.find_row_max(start, args.columns)

        masses = moments = vector.splat(0.0)
        for offset in range(0, 4 * aligned_count, VECTOR_BYTES):
            shifted = load(start + offset) - max_logit
            weight = exp(shifted)
            masses, moments = masses + weight, moments + weight * shifted
        mass, moment = vector.reduce_sum(masses), vector.reduce_sum(moments)
        for logit in view_array(start + 4 * aligned_count, args.columns - aligned_count, np.float32):
            mass += math.exp(logit - max_logit)
            moment += math.exp(logit - max_logit) * (logit - max_logit)
        result[row, 0] = max_logit + math.log(mass)
        result[row, 1] = math.log(mass) - moment / mass


def compute_logsumexp_and_entropy(logits: Tensor) -> Tensor:
    assert logits.dtype == torch.float32
    assert logits.stride(1) == 1
    result = torch.empty(len(logits), 2)
    fields = (logits.data_ptr(), *logits.shape, logits.stride(0), result.data_ptr())
    args = np.array(fields, _LOGSUMEXP_ARGUMENTS)
    _logsumexp_kernel(args.ctypes.data, torch.get_num_threads())
    return result


@Kernel
def _layer_sums_kernel(address: int) -> None:
    args = view_array(address, 1, _LAYER_SUMS_ARGUMENTS)[0]
    result = view_array(args.result, (5, args.rows * args.layers), np.float32)
    aligned_count = args.columns - args.columns % VECTOR_WIDTH
    for index in get_thread_range(args.rows * args.layers):
        layer = args.layer_logits + 4 * index * args.stride
        final = args.logits + 4 * (index // args.layers) * args.columns
        max_logit = vector.find_row_max(layer, args.columns)

        masses = squares = dots = lengths = vector.splat(0.0)
        for offset in range(0, 4 * aligned_count, VECTOR_BYTES):
            weights = exp(load(layer + offset) - max_logit)
            deltas = load(layer + offset) - load(final + offset)
            masses, squares = masses + weights, squares + weights * weights
            dots, lengths = dots + weights * deltas, lengths + deltas * deltas
        mass, square = vector.reduce_sum(masses), vector.reduce_sum(squares)
        dot, length = vector.reduce_sum(dots), vector.reduce_sum(lengths)
        for column in range(aligned_count, args.columns):
            logit = view_array(layer, args.columns, np.float32)[column]
            weight = math.exp(logit - max_logit)
            delta = logit - view_array(final, args.columns, np.float32)[column]
            mass, square = mass + weight, square + weight**2
            dot, length = dot + weight * delta, length + delta**2
        result[0, index], result[1, index], result[2, index] = max_logit, mass, square
        result[3, index], result[4, index] = dot, length


def compute_layer_sums(layer_logits: Tensor, logits: Tensor) -> Tensor:
    rows, logits = layer_logits.flatten(0, 1), logits.contiguous()
    assert rows.dtype == logits.dtype == torch.float32
    assert rows.stride(1) == 1
    result = torch.empty(5, *layer_logits.shape[:2])
    fields = (rows.data_ptr(), rows.stride(0), logits.data_ptr(), *layer_logits.shape, result.data_ptr())
    args = np.array(fields, _LAYER_SUMS_ARGUMENTS)
    _layer_sums_kernel(args.ctypes.data, torch.get_num_threads())
    return result
