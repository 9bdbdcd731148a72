"""Each kernel against the torch code that it replaces, and all of them through the compiler."""

import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from sharpserve.cache.prefix import count_pages
from sharpserve.decoding.intervention import HeadIntervention
from sharpserve.decoding.ops.alignment import compute_layer_sums
from sharpserve.decoding.ops.candidates import Penalties, rescore_candidates
from sharpserve.decoding.ops.entropy import EntropyJob, compute_entropy_vector
from sharpserve.engine.backends.batch import ForwardBatch, TokenChunk
from sharpserve.engine.backends.reference.attention import ReferenceAttentionMetadata
from sharpserve.engine.backends.reference.kv_cache import KVCache
from sharpserve.engine.model.architecture import Architecture
from sharpserve.engine.model.lm_head import LMHead, LMHeadWeights
from tests.support.sampling import (
    SAMPLING_CASES,
    assert_matches_transformers,
    assert_nan_row_is_isolated,
    sample_rows,
)

pytest.importorskip("triton")

from sharpserve.engine.backends.cuda.kernels import pointwise
from sharpserve.engine.backends.cuda.kernels.linear import apply_linear
from sharpserve.engine.backends.cuda.lm_head import TritonLMHead, sample_tokens
from sharpserve.engine.backends.cuda.metadata import TritonAttentionMetadata, build_metadata

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

HAS_GPU = torch.cuda.is_available()
VOCAB_SIZE = 50_257 if HAS_GPU else 8_300  # More than one block of the kernels, and no multiple of it.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# The interpreter has no bfloat16.
DTYPES = list(TOLERANCES)[: 3 if HAS_GPU else 2]
# Heads, KV heads and their size.
SHAPES = [(2, 2, 128), (6, 2, 64), (4, 1, 24), (20, 1, 16), (2, 1, 256)]
MIN_SHARED_BYTES = 99 * 1024  # That a program gets on any GPU since Ampere.


def generate_random_chunks(rng, architecture, is_decode):
    pages = rng.sample(range(24), 24)
    gates = torch.rand(architecture.num_layers, architecture.num_heads)
    shifts = torch.randn(architecture.num_layers, architecture.num_heads, architecture.head_dim)
    for intervention_kind in ("nothing", "gates", "shifts"):
        start = rng.choice([0, 31, 32, 63, 64, 150])
        count = 1 if is_decode else rng.choice([1, 9, 70 if HAS_GPU else 35])
        interventions = {
            "gates": HeadIntervention(gates),
            "shifts": HeadIntervention(gates, shifts, start + rng.choice([-1, 0, 4])),
        }
        yield TokenChunk(
            [0] * count,
            start,
            [pages.pop() for _ in range(count_pages(start + count))],
            interventions.get(intervention_kind),
        )


@pytest.mark.parametrize("seed", range(30 if HAS_GPU else 10))
def test_attention_matches_torch(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    heads, kv_heads, head_dim = SHAPES[seed % len(SHAPES)]
    architecture = Architecture(2, heads, kv_heads, head_dim, (None, rng.choice([None, 1, 40, 100])), 256)
    dtype = rng.choice(DTYPES)
    batch = ForwardBatch(list(generate_random_chunks(rng, architecture, is_decode=seed % 2)))

    kv_cache = KVCache(architecture, [device] * 2, dtype)
    kv_cache.allocate(24)
    reference = ReferenceAttentionMetadata(batch, kv_cache)
    for cache in kv_cache[1]:
        cache.fill_(torch.nan)  # Stale values from a page's previous use.
        for slots in reference._context_slots[device]:
            cache[slots] = torch.randn(len(slots), kv_heads, head_dim, dtype=dtype, device=device)
    queries = torch.randn(len(batch.tokens), heads, head_dim, dtype=dtype, device=device)
    sinks = rng.choice([None, 2 * torch.randn(heads, dtype=dtype, device=device)])
    options = (2 * head_dim**-0.5, rng.choice([None, 1.5]), sinks)

    triton_metadata = TritonAttentionMetadata.from_batch(batch, kv_cache)
    if seed % 3 == 0:  # As in a graph.
        layout, vector = build_metadata(batch.chunks, kv_cache, device, decode_only=True)
        triton_metadata = TritonAttentionMetadata(layout, {device: vector.to(device)}, kv_cache)
    assert triton_metadata.get_slots(1).tolist() == reference.get_slots(1).tolist()
    actual, expected = (
        metadata.attend(1, queries, *options).cpu() for metadata in (triton_metadata, reference)
    )
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def assert_close(actual, expected, tolerance):
    torch.testing.assert_close(actual.cpu().float(), expected.cpu().float(), atol=tolerance, rtol=tolerance)


def build_norm(width, device, dtype):
    norm = LlamaRMSNorm(width).requires_grad_(False)
    norm.weight = nn.Parameter((1 + 0.2 * torch.randn(width)).to(device, dtype), requires_grad=False)
    return norm


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("row_count", "input_size"), [(1, 2200), (19, 72), (140, 136)])
def test_linear_matches_torch(device, dtype, row_count, input_size):
    inputs, weight, bias = (
        torch.randn(shape, device=device).to(dtype)
        for shape in ((row_count, input_size), (70, input_size), 70)
    )
    expected = nn.functional.linear(inputs.float(), weight.float(), bias.float())
    assert_close(apply_linear(inputs, weight, bias, None), expected, 1e-3)


def test_linear_skips_tiles_without_a_selected_row(device):
    inputs, weight = torch.randn(300, 32, device=device), torch.randn(20, 32, device=device)
    unwritten = [torch.full((300, 20), 7.0, device=device)]
    inputs.new_empty = lambda *shape, **options: unwritten.pop() if unwritten else torch.empty(shape)
    outputs = apply_linear(inputs, weight, None, torch.arange(300, device=device) < 5)
    assert_close(outputs[:5], inputs[:5] @ weight.T, 1e-4)
    assert (outputs[256:] == 7).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_norm_and_swiglu_match_torch(device, dtype):
    hidden, update = torch.randn(2, 3, 2100, device=device).to(dtype)
    norm = build_norm(2100, device, dtype)
    total, normed = pointwise.add_and_normalize(hidden, update, norm)
    activated = pointwise.apply_swiglu(torch.cat([hidden, update], 1))
    assert_close(total, hidden + update, 0)
    for actual, expected in ((normed, norm(total)), (activated, nn.functional.silu(hidden) * update)):
        assert_close(actual, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("has_norms", [False, True])
def test_rotary_matches_transformers(device, has_norms):
    qkv = torch.randn(3, 22, 128, device=device)
    angles = torch.randn(3, 64, device=device).repeat(1, 2)
    queries, keys, values = qkv.split([14, 4, 4], 1)
    attention = SimpleNamespace()
    if has_norms:
        attention.q_norm, attention.k_norm = (build_norm(128, device, torch.float32) for _ in range(2))
        queries, keys = attention.q_norm(queries), attention.k_norm(keys)
    queries, keys = apply_rotary_pos_emb(queries, keys, angles.cos(), angles.sin())
    kv_cache, slots = torch.zeros(2, 8, 4, 128, device=device), torch.tensor([5, 0, 2], device=device)
    actual = pointwise.rotate_and_store(
        qkv.flatten(1), [angles.cos(), angles.sin()], slots, *kv_cache, attention
    )
    assert_close(actual, queries, 1e-4)
    assert_close(kv_cache, torch.zeros_like(kv_cache).index_copy(1, slots, torch.stack([keys, values])), 1e-4)


def build_heads(device, dtype, vocab_size, width, *, is_linear=True):
    """The Triton head, and the torch head on the same weights in float32."""
    weight = (0.3 * torch.randn(vocab_size, width, device=device)).to(dtype)
    weights = LMHeadWeights(weight, None, nn.Identity(), num_layers=2)
    if not is_linear:
        bias = torch.randn(vocab_size, device=device).to(dtype)
        weights = replace(weights, bias=bias, scale=0.7, softcap=3.0)
    float_weights = replace(weights, weight=weight.float(), bias=None if is_linear else bias.float())
    return TritonLMHead(weights), LMHead(float_weights)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "is_linear"), [(128, True), (72, False)])
def test_fused_entropy_matches_torch(device, dtype, width, is_linear):
    head, reference = build_heads(device, dtype, 300, width, is_linear=is_linear)
    segments = [[1], [96, 4], [1, 1, 170], [1024, 300] if HAS_GPU else [30]]
    jobs = [
        EntropyJob(None, torch.randn(sum(lengths), width, device=device).to(dtype).float(), lengths)
        for lengths in segments
    ]
    jobs[2] = jobs[2]._replace(sums=reference.accumulate_entropy(jobs[1:2])[0][-1])
    for actual, expected in zip(
        head.accumulate_entropy(jobs), reference.accumulate_entropy(jobs), strict=True
    ):
        assert_close(
            *(torch.stack(list(map(compute_entropy_vector, sums))) for sums in (actual, expected)), 1e-4
        )


@pytest.fixture
def logits(device):
    values = 3 * torch.randn(3, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    values[1, 5] = 50  # One candidate.
    return values.to(device)


@pytest.mark.parametrize(("has_dense", "weight"), [(False, 0.5), (True, 0.0), (True, 300.0)])
def test_rescoring_matches_torch(device, logits, has_dense, weight):
    head, _ = build_heads(device, torch.float32, 16, 16)
    logits[2, :8000].fill_(-torch.inf)
    vectors = list(torch.rand_like(logits)) if weight else []
    penalties = Penalties(torch.randn_like(logits) if has_dense else None, vectors, weight)
    assert_close(
        head.rescore_candidates(logits, 0.01, penalties), rescore_candidates(logits, 0.01, penalties), 1e-4
    )


def test_row_reductions_match_torch(device, logits):
    head, reference = build_heads(device, torch.float32, 16, 16)
    assert_close(
        head.compute_logsumexp_and_entropy(logits), reference.compute_logsumexp_and_entropy(logits), 1e-4
    )
    layer_logits = torch.stack([logits.roll(1, 1), logits.flip(1)], 1)
    assert_close(
        head.compute_layer_sums(layer_logits, logits), compute_layer_sums(layer_logits, logits), 1e-3
    )
    tokens = torch.tensor([7, VOCAB_SIZE - 1, 0], device=device)
    assert_close(head.gather_entries(list(logits), tokens), reference.gather_entries(list(logits), tokens), 0)


@pytest.mark.parametrize("params", SAMPLING_CASES if HAS_GPU else SAMPLING_CASES[-1:], ids=str)
def test_samples_match_the_distribution_of_transformers_warpers(device, params):
    generator = torch.Generator().manual_seed(1)
    logits = torch.full((20_000,), -torch.inf)
    for start in (1, 8193, 16385):  # The same lanes of the kernel.
        logits[start : start + 100] = 3 * torch.randn(100, generator=generator)
    assert_matches_transformers(sample_tokens, logits.to(device), params, 8000 if HAS_GPU else 40)


@pytest.mark.parametrize("params", [{}, {"top_k": 5}, {"top_p": 0.5}], ids=str)
def test_a_row_of_nans_affects_no_other(device, params):
    assert_nan_row_is_isolated(sample_tokens, device, params)


def test_each_row_is_sampled_with_its_own_parameters(device):
    logits = torch.linspace(0, 1, 300, device=device).repeat(4, 1)
    params = [{"temperature": 0}, {"top_k": 3}, {"top_p": 0.05}, {"top_k": 10**6}]
    greedy, top_k, top_p, unrestricted = sample_rows(sample_tokens, logits, params).tokens.tolist()
    assert greedy == 299
    assert top_k >= 297
    assert top_p >= 290 > unrestricted


@pytest.mark.skipif(HAS_GPU, reason="The other tests have compiled them.")
def test_the_kernels_compile_for_an_h100():
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.gpu.compile_kernels"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {kernel["name"] for kernel in kernels if kernel["uses_tensor_cores"]} == {
        "_attend",
        "_linear",
        "_project_and_reduce",
    }
    assert max(kernel["shared_bytes"] for kernel in kernels) <= MIN_SHARED_BYTES
