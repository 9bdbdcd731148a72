"""Sampling in torch, one row at a time: on a CPU a row then stays in the processor's cache.

A token takes exactly one draw from its request's generator, which seeds Gumbel noise that is indexed by token
id. So two similar distributions with the same seed usually give the same token, which a draft model needs.
"""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sharpserve.decoding.ops.top_k import find_top_k

# From the logits, their argmax, rows of `SamplingTables.parameters` and a generator for each, to the tokens.
SampleFunction = Callable[[Tensor, Tensor, NDArray[np.float64], Sequence[random.Random]], Tensor]
_Weights = NDArray[Any]

_BUCKET_COUNT = 256  # A token's bucket is its id modulo this.


def draw_seed(generator: random.Random) -> int:
    return generator.getrandbits(64)


def compute_softmax(logits: Tensor, temperature: float) -> Tensor:
    """Of one row. The result is on the CPU."""
    return (logits if temperature == 1 else logits / temperature).softmax(0).cpu()


def sample_tokens(
    logits: Tensor,
    top_tokens: Tensor,
    parameters: NDArray[np.float64],
    generators: Sequence[random.Random],
    softmax_fn: Callable[[Tensor, float], Tensor] = compute_softmax,
) -> Tensor:
    tokens = top_tokens.clone()
    for row, (temperature, top_p, min_p, top_k) in enumerate(parameters.tolist()):
        if temperature == 0:
            continue
        values, candidates = logits[row], None
        sample_index: Callable[[np.random.Generator, _Weights], int] = _sample_vocabulary
        if 0 < top_k < len(values):
            values, candidates = find_top_k(values, int(top_k))
            sample_index = partial(_sample_candidates, candidates.numpy(force=True), logits.shape[1])
        weights = softmax_fn(values, temperature)
        if min_p > 0:
            weights *= weights >= min_p * weights.max()
        noise_generator = np.random.default_rng(draw_seed(generators[row]))
        index = _sample_nucleus(weights, top_p, partial(sample_index, noise_generator))
        tokens[row] = index if candidates is None else candidates[index]
    return tokens


def _sample_nucleus(weights: Tensor, top_p: float, sample_index: Callable[[_Weights], int]) -> int:
    """Top-p uses rejection sampling, since a sort costs far more than a few attempts.

    A token is in the nucleus if the more probable tokens sum to less than `top_p`.
    """
    while True:
        index = sample_index(weights.numpy())
        if top_p >= 1:
            return index
        higher_mass = float(torch.threshold_(weights, float(weights[index]), 0).sum())
        if not (higher_mass > 0 and higher_mass >= top_p):  # Also if it is NaN. That request fails later.
            return index


def _sample_vocabulary(generator: np.random.Generator, weights: _Weights) -> int:
    """Samples a bucket and then a token in it, which needs far less noise than a value for each token."""
    aligned_size = len(weights) - len(weights) % _BUCKET_COUNT
    bucket_weights = weights[:aligned_size].reshape(-1, _BUCKET_COUNT).sum(0)
    bucket_weights[: len(weights) - aligned_size] += weights[aligned_size:]
    bucket = _sample_gumbel_max(generator, bucket_weights)
    return bucket + _BUCKET_COUNT * _sample_gumbel_max(generator, weights[bucket::_BUCKET_COUNT])


def _sample_candidates(
    tokens: NDArray[np.int64], vocab_size: int, generator: np.random.Generator, weights: _Weights
) -> int:
    """`_sample_vocabulary` for sparse `weights`. Returns an index into `tokens`."""
    offsets, buckets = np.divmod(tokens, _BUCKET_COUNT)
    bucket = _sample_gumbel_max(generator, np.bincount(buckets, weights, _BUCKET_COUNT))
    noise = generator.standard_exponential(vocab_size // _BUCKET_COUNT + 1)
    return int((weights * (buckets == bucket) / noise[offsets]).argmax())


def _sample_gumbel_max(generator: np.random.Generator, weights: _Weights) -> int:
    """With E ~ Exp(1), argmax(weights / E) equals argmax(log(weights) + Gumbel noise)."""
    return int((weights / generator.standard_exponential(len(weights))).argmax())
