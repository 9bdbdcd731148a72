"""Compares a backend's outputs with a baseline at load. That also compiles its kernels before any request."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharpserve.decoding.intervention import HeadIntervention
from sharpserve.decoding.ops.candidates import Penalties
from sharpserve.decoding.ops.entropy import EntropyJob, compute_entropy_vector
from sharpserve.engine.backends.base import ModelBackend, get_state_cache
from sharpserve.engine.backends.batch import ForwardBatch, TokenChunk
from sharpserve.engine.backends.hidden_states import HiddenStates
from sharpserve.engine.model.architecture import Architecture

_PAGE_TABLES = ([4, 0, 7], [2, 8, 5], [6, 3, 1])
_PREFILL_RANGES = ((0, 21), (21, 70))  # They cross pages, and the kernel's tiles of queries and of keys.
_DECODE_RANGES = ((70, 71), (71, 72), (72, 73))
SEQUENCE_COUNT = len(_PAGE_TABLES)


class Baseline(NamedTuple):
    """A computation to run on a backend, and its expected outputs, each [..., positions, features]."""

    compute_outputs: Callable[[ModelBackend], list[Tensor]]
    expected: list[Tensor]


def validate_backend(backend: ModelBackend, baseline: Baseline, tolerance: float) -> float:
    """Returns the largest relative error of any output, or raises a ValueError if it exceeds `tolerance`.

    Over positions it takes the median, since rounding can send a token to a different expert.
    """
    errors = [
        float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median(-1).values.max())
        for actual, expected in zip(baseline.compute_outputs(backend), baseline.expected, strict=True)
    ]
    if not (error := float(np.max(errors))) <= tolerance:  # Also if it is NaN.
        raise ValueError(f"its relative error is {error:.2g}, above the tolerance of {tolerance:.2g}")
    return error


def build_hf_baseline(
    hf_model: Any, tokens: list[int], device: torch.device, *, is_hybrid: bool = False
) -> Baseline:
    """The logits of `hf_model`'s own forward pass. It keeps no weights, so a backend may then repack them.

    A backend computes the second half of `tokens` in a later pass and after another sequence's rows, which
    exposes any state outside its caches.
    """
    half = len(tokens) // 2
    # A recurrent layer has separate code for one token and for several, and can forget a wrong state quickly.
    chunk_sizes = (2, 1) if is_hybrid else (len(tokens),)

    def compute_logits(backend: ModelBackend, chunk_size: int) -> Tensor:
        last_layer, hidden = len(backend.layer_devices), []
        states = HiddenStates({last_layer}, device=backend.lm_head.device)
        backend.forward(ForwardBatch([TokenChunk(tokens[:half], 0, [1], state_slot=1)]), states)
        for start in range(half, len(tokens), chunk_size):
            chunk = TokenChunk(tokens[start : start + chunk_size], start, [1], state_slot=1)
            backend.forward(ForwardBatch([TokenChunk(tokens[::-1][:chunk_size], 0, [0]), chunk]), states)
            hidden.append(states.all_rows[last_layer][chunk.first_row :])
        return backend.lm_head.compute_logits(torch.cat(hidden)).cpu()

    def compute_outputs(backend: ModelBackend) -> list[Tensor]:
        backend.allocate_kv_cache(2)
        if state_cache := get_state_cache(backend):
            state_cache.allocate(2)
        return [compute_logits(backend, chunk_size) for chunk_size in chunk_sizes]

    logits = hf_model(torch.tensor([tokens], device=device), use_cache=False).logits
    return Baseline(compute_outputs, [logits[0, half:].float().cpu()] * len(chunk_sizes))


def build_reference_baseline(
    reference: ModelBackend, architecture: Architecture, tokens: list[int]
) -> Baseline:
    """Every layer's states and every vocabulary operation, for backends that share `reference`'s weights."""
    states = _compute_states(reference, architecture, tokens)
    hidden = states[0][-1, 0].to(reference.lm_head.device)
    logits = reference.lm_head.compute_logits(hidden[:21])

    def compute_outputs(backend: ModelBackend) -> list[Tensor]:
        return _compute_states(backend, architecture, tokens) + _run_vocabulary_ops(backend, hidden, logits)

    return Baseline(compute_outputs, states + _run_vocabulary_ops(reference, hidden, logits))


def _compute_states(backend: ModelBackend, architecture: Architecture, tokens: list[int]) -> list[Tensor]:
    """The [layers, sequences, positions, hidden_size] states of a chunked prefill, and of decode steps."""
    gates = torch.ones(architecture.num_layers, architecture.num_heads)
    shifts = torch.zeros(*gates.shape, architecture.head_dim)
    mask, steering = HeadIntervention(gates.clone()), HeadIntervention(gates, shifts, start=10)
    mask.gates[0, ::2] = 0
    shifts[0] = torch.linspace(-0.2, 0.2, shifts[0].numel()).view_as(shifts[0])
    tokens = tokens * _DECODE_RANGES[-1][1]

    def run_forward(start: int, stop: int) -> Tensor:
        sequences = zip(_PAGE_TABLES, (None, mask, steering), strict=True)
        chunks = [TokenChunk(tokens[start:stop], start, *sequence) for sequence in sequences]
        states = HiddenStates(range(architecture.num_layers + 1))
        backend.forward(ForwardBatch(chunks), states)
        return torch.unflatten(torch.stack(list(states.all_rows.values())), 1, (SEQUENCE_COUNT, stop - start))

    backend.allocate_kv_cache(sum(map(len, _PAGE_TABLES)))
    phases = (_PREFILL_RANGES, _DECODE_RANGES)
    return [torch.cat([run_forward(*bounds) for bounds in ranges], 2) for ranges in phases]


def _run_vocabulary_ops(backend: ModelBackend, hidden: Tensor, hidden_logits: Tensor) -> list[Tensor]:
    """`hidden` is [positions, hidden_size] final states, and `hidden_logits` the logits of its first 21."""
    lm_head, logits = backend.lm_head, hidden_logits[:2]
    tokens, row_mask, vectors = logits.argmax(1), logits.new_ones(1, dtype=torch.bool), list(logits.sin())
    [[_, sums]] = lm_head.accumulate_entropy([EntropyJob(None, hidden, [len(hidden) - 2, 2])])
    # With so small a `top_p`, sampling must end at the argmax.
    sampled = backend.sample_tokens(logits, tokens, np.array([[1, 1e-9, 0, 5]] * 2), [random.Random(0)] * 2)
    outputs = [
        lm_head.compute_logits(hidden),
        *(lm_head.compute_logits(hidden[None, :count], row_mask) for count in (20, len(hidden))),
        lm_head.compute_cosines(hidden[None, :20], hidden[None, 1:21], hidden_logits[None, 1:], row_mask),
        lm_head.rescore_candidates(logits, 0.1, Penalties(logits.cos())),
        lm_head.rescore_candidates(logits, 0.1, Penalties(None, vectors, 1.0)),
        lm_head.compute_logsumexp_and_entropy(logits),
        lm_head.compute_layer_sums(logits[None], logits[:1], row_mask),
        lm_head.gather_entries(vectors, tokens),
        compute_entropy_vector(sums),
        logits.gather(1, sampled[:, None]),
    ]
    return [output.reshape(1, -1) for output in outputs]
