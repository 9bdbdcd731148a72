"""The shared tensor functions, against their definitions."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sharpserve.decoding.ops.alignment import compute_alignment, compute_layer_sums
from sharpserve.decoding.ops.candidates import find_candidates, redistribute_mass
from sharpserve.decoding.ops.divergence import compute_js_divergence
from sharpserve.decoding.ops.entropy import accumulate_entropy_sums, compute_entropy_vector
from sharpserve.decoding.ops.top_k import find_top_k
from tests.support import reference

deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=40)
SEEDS = st.integers(0, 999)


def sample_normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@deterministic
@given(SEEDS, st.lists(st.integers(1, 9), min_size=1, max_size=6), st.sampled_from([0.1, 5, 300]))
def test_entropy_vector_is_independent_of_chunk_sizes(seed, chunk_sizes, scale):
    logits, sums = sample_normal(seed, sum(chunk_sizes), 50) * scale, None
    expected = torch.special.entr(logits.double().softmax(0)).sum(0).float()
    for chunk in logits.split(chunk_sizes):
        sums = accumulate_entropy_sums(sums, chunk)
    torch.testing.assert_close(compute_entropy_vector(sums), expected, atol=1e-5, rtol=1e-5)


@deterministic
@given(SEEDS, st.floats(0.001, 1))
def test_mass_is_redistributed_only_among_candidates(seed, relative_top):
    logits = sample_normal(seed, 3, 40) * 2
    logits[:, :5] = -math.inf
    logits[0, 5:7] = logits[0].max()  # At least one row has several candidates.
    candidates = find_candidates(logits, relative_top)
    p = logits.softmax(1)
    q = redistribute_mass(logits, candidates, sample_normal(seed, *candidates.mask.shape) * 50).softmax(1)
    is_candidate = torch.zeros_like(p, dtype=torch.bool)
    is_candidate[:, candidates.tokens] = candidates.mask
    torch.testing.assert_close(q[~is_candidate], p[~is_candidate], atol=1e-5, rtol=1e-4)
    assert is_candidate[range(3), q.argmax(1)].all()
    assert not is_candidate[:, :5].any()


@deterministic
@given(SEEDS, st.sampled_from([4, 50]), st.sampled_from([0, -5e4]), st.booleans())
def test_alignment_equals_the_explicit_cosine(seed, vocab_size, offset, is_kept):
    layer_logits = (sample_normal(seed, 2, 3, vocab_size) * 3 + offset).double()
    logits = sample_normal(seed + 1, 2, vocab_size).double()
    tokens = logits.topk(4).indices
    probabilities = layer_logits.softmax(2)
    if not is_kept:
        probabilities.scatter_(2, tokens[:, None].expand(-1, 3, -1), 0)
    gradients = probabilities[:, :, None] - torch.eye(vocab_size)[tokens][:, None]
    expected = torch.cosine_similarity((layer_logits - logits[:, None])[:, :, None], gradients, dim=3).relu()

    lm_head = SimpleNamespace(compute_layer_sums=lambda *arguments: compute_layer_sums(*arguments[:2]))
    actual = compute_alignment(lm_head, layer_logits, logits, tokens, torch.full((2, 4), is_kept))
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


@deterministic
@given(SEEDS, st.sampled_from([0.01, 1, 10, 50]))
def test_js_divergence_matches_the_reference_with_underflow(seed, scale):
    logits = scale * sample_normal(seed, 2, 200)
    p, r = logits.softmax(1)
    assert compute_js_divergence(p, r).item() == pytest.approx(
        reference.compute_js_divergence(*logits), abs=1e-5
    )
    assert compute_js_divergence(p, p) == 0


def test_js_divergence_of_disjoint_distributions_is_log_2():
    assert compute_js_divergence(*torch.eye(2)).item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("vocab_size", [3, 300, 32000, 50257])
@pytest.mark.parametrize("count", [1, 5, 20, 100])
def test_top_k_matches_torch(vocab_size, count):
    logits = sample_normal(vocab_size + count, 4, vocab_size)
    logits[1, -1] = 9  # In the last block, which may be partial.
    logits[2, 128:256] += 9  # All in one block.
    logits[3, 2:] = -torch.inf
    for rows in (logits, logits[0]):
        values, tokens = find_top_k(rows, count)
        assert torch.equal(values, rows.topk(min(count, vocab_size)).values)
        assert torch.equal(rows.gather(-1, tokens), values)
        assert (tokens.sort().values.diff() > 0).all()
