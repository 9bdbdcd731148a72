"""Attention weights by the transformers model, and comparisons with recomputed ones."""

from functools import lru_cache

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from sharpserve.engine.backends.attended_tokens import NUM_ATTENDED_TOKENS
from sharpserve.engine.backends.batch import ForwardBatch, TokenChunk
from sharpserve.engine.backends.hidden_states import HiddenStates
from sharpserve.engine.execution.attention_collector import select_citation_heads
from tests.support.engines import build_random_prompt

HEADS = [(1, 3), (0, 0), (1, 1), (0, 2)]  # (layer, head)


@lru_cache(maxsize=4)
def _load_model(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


@torch.inference_mode()
def compute_expected_weights(engine, tokens, heads):
    """[heads, queries, keys]"""
    weights = _load_model(engine.model.name)(torch.tensor([tokens]), output_attentions=True).attentions
    return torch.stack([weights[layer][0, head] for layer, head in heads])


def assert_attention_matches_transformers(engine, prompt, output_ids, attention):
    """`attention` has a `PromptAttention` for each of `output_ids`, or None without citation heads."""
    if not (heads := select_citation_heads(engine.model, engine.loaded_model.architecture)):
        assert not any(attention or ())
        return
    weights = compute_expected_weights(engine, prompt + output_ids[:-1], heads).mean(0)
    for actual, expected in zip(attention, weights[len(prompt) - 1 :, : len(prompt)], strict=True):
        top_weights = expected.topk(min(NUM_ATTENDED_TOKENS, len(prompt))).values
        for values in (expected[list(actual)], top_weights):
            torch.testing.assert_close(torch.tensor(list(actual.values())), values, atol=1e-4, rtol=0)


def assert_output_attention_matches_transformers(engine, output):
    attention = [token.attention for token in output.tokens]
    assert_attention_matches_transformers(engine, output.request.prompt, output.token_ids, attention)


@torch.inference_mode()
def assert_weights_match_transformers(engine, tolerance=1e-4):
    """For the last two tokens of two sequences, which differ in their lengths and page counts."""
    backend, device = engine.loaded_model.backend, engine.loaded_model.device
    sequences = [(build_random_prompt(45), [5, 2]), (build_random_prompt(7, seed=1), [3])]
    prefixes = [TokenChunk(tokens[:-2], 0, pages) for tokens, pages in sequences]
    backend.forward(ForwardBatch(prefixes), HiddenStates(()))
    chunks = [TokenChunk(tokens[-2:], len(tokens) - 2, pages) for tokens, pages in sequences]
    states = HiddenStates((), device=device, attention_layers={layer for layer, _ in HEADS})
    backend.forward(ForwardBatch(chunks), states)
    rows, positions = np.array([[0, 1], [2, 3]]), np.array([[43, 44], [5, 6]])
    weights = states.attention.compute_weights(HEADS, rows, positions, [[5, 2], [3]]).cpu()
    for actual, (tokens, _) in zip(weights.unbind(1), sequences, strict=True):
        expected = compute_expected_weights(engine, tokens, HEADS)[:, -2:]
        expected = torch.nn.functional.pad(expected, (0, 45 - len(tokens)))
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
