# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Operations on rows of float32 logits. One program takes one row and reads it at most three times."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from sharpserve.engine.transfers import upload

BLOCK_SIZE = 8192
NUM_WARPS = 16

_BLOCK = tl.constexpr(BLOCK_SIZE)
_MIN_LOGIT = tl.constexpr(-1e30)  # In place of -inf, which would make NaNs.


def _upload_addresses(vectors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Lets a kernel read vectors that belong to different requests, without stacking them."""
    return upload([vector.data_ptr() for vector in vectors], device)


@triton.jit
def _find_maximum(source, VOCAB_SIZE: tl.constexpr):
    maxima = tl.full([_BLOCK], float("-inf"), tl.float32)
    for start in range(0, VOCAB_SIZE, _BLOCK):
        tokens = start + tl.arange(0, _BLOCK)
        maxima = tl.maximum(maxima, tl.load(source + tokens, tokens < VOCAB_SIZE, float("-inf")))
    return tl.max(maxima)


@triton.jit
def _compute_logsumexp_and_entropy(logits, outputs, VOCAB_SIZE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    maxima = tl.full([_BLOCK], _MIN_LOGIT, tl.float32)
    masses, moments = tl.zeros([_BLOCK], tl.float32), tl.zeros([_BLOCK], tl.float32)
    for start in range(0, VOCAB_SIZE, _BLOCK):
        tokens = start + tl.arange(0, _BLOCK)
        values = tl.load(logits + row * VOCAB_SIZE + tokens, tokens < VOCAB_SIZE, _MIN_LOGIT)
        values = tl.maximum(values, _MIN_LOGIT)
        new_maxima = tl.maximum(maxima, values)
        shifts, shifted = maxima - new_maxima, values - new_maxima
        decays, weights = tl.exp(shifts), tl.exp(shifted)
        moments = decays * (moments + shifts * masses) + weights * shifted
        maxima, masses = new_maxima, decays * masses + weights
    max_logit = tl.max(maxima)
    decays = tl.exp(maxima - max_logit)
    mass, moment = tl.sum(decays * masses), tl.sum(decays * (moments + (maxima - max_logit) * masses))
    tl.store(outputs + 2 * row, max_logit + tl.log(mass))
    tl.store(outputs + 2 * row + 1, tl.log(mass) - moment / mass)


def compute_logsumexp_and_entropy(logits: Tensor) -> Tensor:
    outputs = logits.new_empty(len(logits), 2)
    with torch.cuda.device_of(logits):
        _compute_logsumexp_and_entropy[(len(logits),)](
            logits.contiguous(), outputs, logits.shape[1], num_warps=NUM_WARPS
        )
    return outputs


@triton.jit
def _load_candidates(source, penalties, addresses, weight, start, min_logit, VOCAB_SIZE: tl.constexpr):
    """The logits, which of them are candidates, and their scores. Only candidates' penalties are read."""
    tokens = start + tl.arange(0, _BLOCK)
    values = tl.load(source + tokens, tokens < VOCAB_SIZE, float("-inf"))
    is_candidate, scores = (values >= min_logit) & (tokens < VOCAB_SIZE), values
    if penalties is not None:
        scores -= tl.load(penalties + tl.program_id(0).to(tl.int64) * VOCAB_SIZE + tokens, is_candidate, 0.0)
    if addresses is not None:
        vector = tl.load(addresses + tl.program_id(0)).to(tl.pointer_type(tl.float32))
        scores -= weight * tl.load(vector + tokens, is_candidate, 0.0)
    return values, is_candidate, scores


@triton.jit
def _rescore_candidates(
    logits, penalties, addresses, outputs, log_relative_top, weight, VOCAB_SIZE: tl.constexpr
):
    offset = tl.program_id(0).to(tl.int64) * VOCAB_SIZE
    max_logit = _find_maximum(logits + offset, VOCAB_SIZE)
    min_logit = max_logit + log_relative_top

    old_masses, new_masses = tl.zeros([_BLOCK], tl.float32), tl.zeros([_BLOCK], tl.float32)
    new_maxima = tl.full([_BLOCK], _MIN_LOGIT, tl.float32)
    for start in range(0, VOCAB_SIZE, _BLOCK):
        values, is_candidate, scores = _load_candidates(
            logits + offset, penalties, addresses, weight, start, min_logit, VOCAB_SIZE
        )
        old_masses += tl.where(is_candidate, tl.exp(values - max_logit), 0.0)
        scores = tl.where(is_candidate, scores, float("-inf"))
        updated_maxima = tl.maximum(new_maxima, scores)
        new_masses = new_masses * tl.exp(new_maxima - updated_maxima) + tl.exp(scores - updated_maxima)
        new_maxima = updated_maxima
    max_score = tl.max(new_maxima)
    base_logit = max_logit + tl.log(tl.sum(old_masses) / tl.sum(new_masses * tl.exp(new_maxima - max_score)))

    for start in range(0, VOCAB_SIZE, _BLOCK):
        values, is_candidate, scores = _load_candidates(
            logits + offset, penalties, addresses, weight, start, min_logit, VOCAB_SIZE
        )
        tokens = start + tl.arange(0, _BLOCK)
        results = tl.where(is_candidate, scores - max_score + base_logit, values)
        tl.store(outputs + offset + tokens, results, tokens < VOCAB_SIZE)


def rescore_candidates(
    logits: Tensor,
    log_relative_top: float,
    penalties: Tensor | None,
    vectors: Sequence[Tensor],
    weight: float,
) -> Tensor:
    """The candidates' scores are `logits - penalties - weight * vectors`."""
    addresses = _upload_addresses(vectors, logits.device) if vectors else None
    outputs = logits.new_empty(logits.shape)
    with torch.cuda.device_of(logits):
        _rescore_candidates[(len(logits),)](
            logits.contiguous(), penalties, addresses, outputs, log_relative_top, float(weight),
            logits.shape[1], num_warps=NUM_WARPS,
        )  # fmt: skip
    return outputs


@triton.jit(do_not_specialize=["sum_count"], do_not_specialize_on_alignment=["row_mask"])
def _compute_layer_sums(layer_logits, logits, row_mask, outputs, sum_count, VOCAB_SIZE: tl.constexpr):
    row = tl.program_id(1).to(tl.int64)
    if row_mask is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if tl.load(row_mask + row) == 0:
            return
    index = row * tl.num_programs(0) + tl.program_id(0)
    source = layer_logits + index * VOCAB_SIZE
    max_logit = _find_maximum(source, VOCAB_SIZE)
    mass, squares = tl.zeros([_BLOCK], tl.float32), tl.zeros([_BLOCK], tl.float32)
    products, direction_squares = tl.zeros([_BLOCK], tl.float32), tl.zeros([_BLOCK], tl.float32)
    for start in range(0, VOCAB_SIZE, _BLOCK):
        tokens = start + tl.arange(0, _BLOCK)
        values = tl.load(source + tokens, tokens < VOCAB_SIZE, _MIN_LOGIT)
        weights = tl.exp(values - max_logit)
        direction = values - tl.load(logits + row * VOCAB_SIZE + tokens, tokens < VOCAB_SIZE, _MIN_LOGIT)
        mass, squares = mass + weights, squares + weights * weights
        products += weights * direction
        direction_squares += direction * direction
    tl.store(outputs + index, max_logit)
    tl.store(outputs + sum_count + index, tl.sum(mass))
    tl.store(outputs + 2 * sum_count + index, tl.sum(squares))
    tl.store(outputs + 3 * sum_count + index, tl.sum(products))
    tl.store(outputs + 4 * sum_count + index, tl.sum(direction_squares))


def compute_layer_sums(layer_logits: Tensor, logits: Tensor, row_mask: Tensor | None) -> Tensor:
    row_count, layer_count, vocab_size = layer_logits.shape
    outputs = logits.new_empty(5, row_count, layer_count)
    with torch.cuda.device_of(logits):
        _compute_layer_sums[layer_count, row_count](
            layer_logits.contiguous(), logits.contiguous(), row_mask, outputs, row_count * layer_count,
            vocab_size, num_warps=NUM_WARPS,
        )  # fmt: skip
    return outputs


@triton.jit(do_not_specialize_on_alignment=["tokens"])
def _gather_entries(addresses, tokens, outputs):
    row = tl.program_id(0)
    vector = tl.load(addresses + row).to(tl.pointer_type(tl.float32))
    tl.store(outputs + row, tl.load(vector + tl.load(tokens + row)))


def gather_entries(vectors: Sequence[Tensor], tokens: Tensor) -> Tensor:
    outputs = tokens.new_empty(len(tokens), dtype=torch.float32)
    with torch.cuda.device_of(tokens):
        _gather_entries[(len(tokens),)](
            _upload_addresses(vectors, tokens.device), tokens.contiguous(), outputs, num_warps=1
        )
    return outputs
