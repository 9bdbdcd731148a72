# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Samples a token from each row of logits, with each row's own parameters and without a sort.

Top-p is by rejection: sample a token, and accept it if the more probable tokens sum to less than `top_p`.
Otherwise the nucleus is among those, so the next attempt samples only from them. One pass over the row both
tests an attempt and prepares the next.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_LANES = tl.constexpr(8192)


@triton.jit
def _sample_index(weights, seed, counters):
    """An index in proportion to `weights`: the argmax of `weights` divided by exponential noise."""
    noise = tl.maximum(-tl.log(tl.rand(seed, counters)), 1e-9)
    return tl.argmax(tl.where(weights > 0, weights / noise, -1.0), 0)


@triton.jit(do_not_specialize_on_alignment=["parameters", "seeds"])
def _sample_tokens(
    logits, parameters, min_logits, seeds, top_tokens, outputs, VOCAB_SIZE: tl.constexpr, DEPTH: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    source, token = logits + row * VOCAB_SIZE, tl.load(top_tokens + row).to(tl.int32)
    temperature, top_p = tl.load(parameters + 3 * row), tl.load(parameters + 3 * row + 1)
    min_p, seed, max_logit = tl.load(parameters + 3 * row + 2), tl.load(seeds + row), tl.load(source + token)
    min_logit = tl.load(min_logits + row)
    lanes = tl.arange(0, _LANES)

    # A row that isn't finite keeps its argmax here, and fails on the host.
    is_searching = (temperature > 0) & (tl.abs(max_logit) < float("inf"))
    pivot, total_mass, attempt = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32), 0
    while is_searching:
        # Token t belongs to lane t % _LANES. First a lane is sampled, and then one of its tokens.
        masses, eligible_masses = tl.zeros([_LANES], tl.float32), tl.zeros([_LANES], tl.float32)
        for start in range(0, VOCAB_SIZE, _LANES):
            weights = _load_weights(
                source, start + lanes, max_logit, temperature, pivot, min_logit, VOCAB_SIZE
            )
            masses += weights
            eligible_masses += tl.where(weights >= min_p, weights, 0.0)
        mass = tl.sum(masses)
        total_mass = tl.maximum(total_mass, mass)
        is_searching = (mass > 0) & (mass >= top_p * total_mass)
        if is_searching:
            lane = _sample_index(eligible_masses, seed, lanes + 2 * attempt * _LANES)
            depths = tl.arange(0, DEPTH)
            lane_weights = _load_weights(
                source, lane + depths * _LANES, max_logit, temperature, pivot, min_logit, VOCAB_SIZE
            )
            lane_weights = tl.where(lane_weights >= min_p, lane_weights, 0.0)
            token = lane + _LANES * _sample_index(lane_weights, seed, depths + (2 * attempt + 1) * _LANES)
            pivot, is_searching = tl.load(source + token), top_p < 1
            attempt += 1
    tl.store(outputs + row, token)


@triton.jit
def _load_weights(source, tokens, max_logit, temperature, pivot, min_logit, VOCAB_SIZE: tl.constexpr):
    """Probabilities relative to the largest, of the tokens above `pivot` that top-k has kept."""
    values = tl.load(source + tokens, tokens < VOCAB_SIZE, float("-inf"))
    return tl.where(
        (values > pivot) & (values >= min_logit), tl.exp((values - max_logit) * (1 / temperature)), 0.0
    )


def sample_tokens(
    logits: Tensor, parameters: Tensor, min_logits: Tensor, seeds: Tensor, top_tokens: Tensor
) -> Tensor:
    """`parameters` is [rows, 3]: temperature, top_p and min_p. At temperature 0 a row keeps its top token.

    `min_logits` holds each row's lowest logit that top-k keeps.
    """
    vocab_size, outputs = logits.shape[1], torch.empty_like(top_tokens)
    depth = max(2, triton.next_power_of_2(-(-vocab_size // _LANES.value)))
    with torch.cuda.device_of(logits):
        _sample_tokens[(len(logits),)](
            logits.contiguous(), parameters, min_logits, seeds, top_tokens, outputs, vocab_size, depth,
            num_warps=16,
        )  # fmt: skip
    return outputs
