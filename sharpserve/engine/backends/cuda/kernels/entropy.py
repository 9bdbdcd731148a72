# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The entropy sums of `decoding.ops.entropy`, reduced inside the vocabulary projection.

A program multiplies a tile of the vocabulary by a tile of positions, and reduces the logits while they are in
registers. Positions of all requests are packed into the same tiles. A fragment is the part of one segment
that lies in one tile; a second kernel merges a segment's fragments.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sharpserve.engine.transfers import upload

_GROUP_TILES = tl.constexpr(8)  # Position tiles that run concurrently. Their inputs stay in the L2 cache.
_MERGE_BLOCK = 1024


class Tiling(NamedTuple):
    positions: int
    tokens: int
    input_bytes: int
    num_warps: int
    num_stages: int


TILING = Tiling(128, 128, 128, 8, 3)


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["bounds", "first_fragments"])
def _project_and_reduce(
    hidden, weight, bias, bounds, first_fragments, fragment_sums, row_count, scale,
    SOFTCAP: tl.constexpr, VOCAB_SIZE: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
):  # fmt: skip
    row_tile_count, token_tile_count = tl.cdiv(row_count, BLOCK_ROWS), tl.cdiv(VOCAB_SIZE, BLOCK_TOKENS)
    first_row_tile = tl.program_id(0) // (_GROUP_TILES * token_tile_count) * _GROUP_TILES
    index_in_group = tl.program_id(0) % (_GROUP_TILES * token_tile_count)
    group_size = tl.minimum(_GROUP_TILES, row_tile_count - first_row_tile)
    row_tile, token_tile = first_row_tile + index_in_group % group_size, index_in_group // group_size

    # Rows and tokens past the end repeat the last one, so that the loop needs no mask for them.
    rows = row_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    tokens = token_tile * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    offsets = tl.arange(0, BLOCK_INPUTS)
    weight_block = weight + tl.minimum(tokens, VOCAB_SIZE - 1).to(tl.int64)[:, None] * WIDTH
    weight_block += offsets[None, :]
    hidden_block = hidden + tl.minimum(rows, row_count - 1).to(tl.int64)[None, :] * WIDTH + offsets[:, None]
    logits = tl.zeros([BLOCK_TOKENS, BLOCK_ROWS], tl.float32)
    for start in range(0, WIDTH, BLOCK_INPUTS):
        if WIDTH % BLOCK_INPUTS == 0:
            left, right = tl.load(weight_block + start), tl.load(hidden_block + start)
        else:
            left = tl.load(weight_block + start, offsets[None, :] < WIDTH - start, 0.0)
            right = tl.load(hidden_block + start, offsets[:, None] < WIDTH - start, 0.0)
        logits = tl.dot(left, right, logits, input_precision="ieee")

    is_token = tokens < VOCAB_SIZE
    if bias is not None:
        logits += tl.load(bias + tokens, is_token, 0.0)[:, None]
    logits *= scale
    if SOFTCAP is not None:
        logits = SOFTCAP * (2 * tl.sigmoid(2 / SOFTCAP * logits) - 1)  # tanh(x) = 2 sigmoid(2x) - 1

    for fragment in range(tl.load(first_fragments + row_tile), tl.load(first_fragments + row_tile + 1)):
        is_inside = ((rows >= tl.load(bounds + fragment)) & (rows < tl.load(bounds + fragment + 1)))[None, :]
        max_logit = tl.max(tl.where(is_inside, logits, float("-inf")), 1)
        shifted = tl.where(is_inside, logits - max_logit[:, None], -1e30)
        weights = tl.exp(shifted)
        target = fragment_sums + tl.cast(fragment, tl.int64) * 3 * VOCAB_SIZE + tokens
        tl.store(target, max_logit, is_token)
        tl.store(target + VOCAB_SIZE, tl.sum(weights, 1), is_token)
        tl.store(target + 2 * VOCAB_SIZE, tl.sum(weights * shifted, 1), is_token)


@triton.jit
def _load_sums(source, is_token, VOCAB_SIZE: tl.constexpr):
    mass = tl.load(source + VOCAB_SIZE, is_token, 0.0)
    moment = tl.load(source + 2 * VOCAB_SIZE, is_token, 0.0)
    return tl.load(source, is_token, 0.0), mass, moment


@triton.jit(do_not_specialize=["start", "stop"])
def _merge_fragments(
    previous_sums, fragment_sums, outputs, start, stop, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_token = tokens < VOCAB_SIZE
    if previous_sums is None:
        max_logit = tl.full([BLOCK], -1e30, tl.float32)
        mass, moment = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    else:
        max_logit, mass, moment = _load_sums(previous_sums + tokens, is_token, VOCAB_SIZE)
    for fragment in range(start, stop):
        source = fragment_sums + tl.cast(fragment, tl.int64) * 3 * VOCAB_SIZE + tokens
        next_max, next_mass, next_moment = _load_sums(source, is_token, VOCAB_SIZE)
        new_max = tl.maximum(max_logit, next_max)
        shift, next_shift = max_logit - new_max, next_max - new_max
        decay, next_decay = tl.exp(shift), tl.exp(next_shift)
        moment = decay * (moment + shift * mass) + next_decay * (next_moment + next_shift * next_mass)
        max_logit, mass = new_max, decay * mass + next_decay * next_mass
    tl.store(outputs + tokens, max_logit, is_token)
    tl.store(outputs + VOCAB_SIZE + tokens, mass, is_token)
    tl.store(outputs + 2 * VOCAB_SIZE + tokens, moment, is_token)


def reduce_segments(
    hidden: Tensor, lengths: Sequence[int], weight: Tensor, bias: Tensor | None, scale: float,
    softcap: float | None,
) -> tuple[Tensor, list[tuple[int, int]]]:  # fmt: skip
    """The [fragments, 3, vocabulary] sums, and the range of fragments of each segment of `hidden`."""
    row_count, (vocab_size, hidden_size) = len(hidden), weight.shape
    segment_bounds = [0, *accumulate(lengths)]
    tile_bounds = [*range(0, row_count, TILING.positions), row_count]
    bounds = sorted({*segment_bounds, *tile_bounds})
    fragment_indices = {bound: fragment for fragment, bound in enumerate(bounds)}
    tables = upload(bounds + [fragment_indices[bound] for bound in tile_bounds], hidden.device, torch.int32)
    fragment_sums = hidden.new_empty(len(bounds) - 1, 3, vocab_size, dtype=torch.float32)
    with torch.cuda.device_of(hidden):
        _project_and_reduce[((len(tile_bounds) - 1) * -(-vocab_size // TILING.tokens),)](
            hidden, weight, bias, tables, tables[len(bounds) :], fragment_sums, row_count, float(scale),
            softcap, vocab_size, hidden_size, TILING.positions, TILING.tokens,
            TILING.input_bytes // weight.itemsize,
            num_warps=TILING.num_warps, num_stages=TILING.num_stages,
        )  # fmt: skip
    return fragment_sums, list(pairwise(fragment_indices[bound] for bound in segment_bounds))


def merge_fragments(previous_sums: Tensor | None, fragment_sums: Tensor, start: int, stop: int) -> Tensor:
    outputs, vocab_size = fragment_sums.new_empty(fragment_sums.shape[1:]), fragment_sums.shape[2]
    with torch.cuda.device_of(outputs):
        _merge_fragments[(-(-vocab_size // _MERGE_BLOCK),)](
            previous_sums, fragment_sums, outputs, start, stop, vocab_size, _MERGE_BLOCK
        )
    return outputs
