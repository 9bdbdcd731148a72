"""Recomputed attention weights, against those of the transformers model."""

import pytest
import torch

from sharpserve.engine.backends.attended_tokens import AttentionQuery, find_attended_tokens
from sharpserve.engine.backends.batch import ForwardBatch, TokenChunk
from sharpserve.engine.backends.hidden_states import HiddenStates
from tests.support.attention import HEADS, assert_weights_match_transformers
from tests.support.engines import build_random_prompt

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "olmo2", "gemma2", "gpt_oss", "gpt2"])
def test_weights_match_transformers(engine_for, family):
    """The families cover sliding windows, grouped queries, query norms, a softcap and sinks."""
    assert_weights_match_transformers(engine_for(family))


def test_bfloat16_keys_of_the_fused_backend(engine_for):
    engine = engine_for("mistral", dtype="bfloat16")
    assert_weights_match_transformers(engine, tolerance=0.01)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@torch.inference_mode()
def test_the_kernel_finds_the_attended_tokens_that_torch_does(engine_for, dtype):
    """The queries cover page boundaries, and a prompt that is shorter than the result."""
    backend = engine_for("qwen3", dtype=dtype).loaded_model.backend
    chunks = [TokenChunk(build_random_prompt(70), 0, [5, 2, 4]), TokenChunk(build_random_prompt(9), 0, [3])]
    states = HiddenStates((), attention_layers={layer for layer, _ in HEADS})
    backend.forward(ForwardBatch(chunks), states)
    queries = [
        AttentionQuery(chunk.first_row + position, position, prompt_length, chunk.pages)
        for chunk, prompt_length in zip(chunks, (30, 3), strict=True)
        for position in range(prompt_length - 1, len(chunk.tokens))
    ]
    actual, expected = (
        torch.zeros(len(queries), 30).scatter_add(1, result[..., 0].long(), result[..., 1])
        for function in (backend.find_attended_tokens, find_attended_tokens)
        for result in [function(states.attention, HEADS, queries)]
    )
    assert expected.sum(1).min() > 0
    if dtype == "bfloat16":  # Rounding can exchange two positions of nearly equal weight.
        actual, expected = actual.sort().values, expected.sort().values
    torch.testing.assert_close(actual, expected, atol=1e-5 if dtype == "float32" else 5e-3, rtol=0)
