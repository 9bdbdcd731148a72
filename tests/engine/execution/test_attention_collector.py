"""The choice of citation heads, and batching. test_grounding_projections.py covers scheduling."""

from dataclasses import replace

import pytest
import torch

from sharpserve.decoding.ops.head_mask import COPY_ATTENTION_KEY, COPY_SCORES_KEY
from sharpserve.engine.backends import attended_tokens
from sharpserve.engine.execution import attention_collector
from sharpserve.engine.outputs import PromptLogprobs
from tests.support.attention import (
    assert_attention_matches_transformers,
    assert_output_attention_matches_transformers,
)
from tests.support.engines import (
    add_random_grounding_detector,
    build_random_prompt,
    run_until_idle,
    submit_request,
)

pytestmark = pytest.mark.slow


def test_citation_heads_are_the_best_copy_heads_without_a_sliding_window(engine_for):
    engine = add_random_grounding_detector(engine_for("qwen2"))  # Layers 0 and 2 have a window.

    def select_heads(tensors):
        model = replace(engine.model, info=replace(engine.model.info, profile_tensors=tensors))
        return attention_collector.select_citation_heads(model, engine.loaded_model.architecture)

    scores = torch.tensor([[0.9] * 4, [0.5, 0.0, 0.09, 0.7], [0.9] * 4, [0.0, 0.5, 0.0, 0.0]])
    head_scores = {COPY_SCORES_KEY: scores, COPY_ATTENTION_KEY: torch.arange(16.0).view(4, 4)}
    detector = {
        key: value for key, value in engine.model.info.profile_tensors.items() if key not in head_scores
    }
    assert select_heads(detector | head_scores) == [(1, 3), (3, 1), (1, 0)]
    assert select_heads(detector) == select_heads(head_scores) == []


@pytest.mark.parametrize(("kernels", "max_elements"), [(False, 2**11), (False, 2**23), (True, 0)])
def test_a_batch_of_different_lengths(engine_for, monkeypatch, kernels, max_elements):
    monkeypatch.setattr(attended_tokens, "_MAX_BATCH_ELEMENTS", max_elements)
    engine = add_random_grounding_detector(engine_for("qwen3", kernels=kernels))
    outputs = [
        submit_request(engine, build_random_prompt(length, length), request={"grounding": True})
        for length in (2, 70, 30, 100, 70)
    ]
    tokens = build_random_prompt(50)
    scored = submit_request(
        engine, tokens, request={"grounding": True, "logprob_start_len": 20}, max_tokens=0
    )
    run_until_idle(engine)
    for output in outputs:
        assert all(token.attention for token in output.tokens)
        assert_output_attention_matches_transformers(engine, output)
    [attention] = [event.attention for event in scored.events if isinstance(event, PromptLogprobs)]
    assert_attention_matches_transformers(engine, tokens[:20], tokens[20:], attention)
