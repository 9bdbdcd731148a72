"""Token statistics, traces and activations, against full forward passes of the transformers model."""

import pytest
import torch

from sharpserve.engine.outputs import Activations, PromptLogprobs
from tests.support.engines import build_random_prompt, restart_engine, run_request
from tests.support.reference import ReferenceModel

pytestmark = pytest.mark.slow

WITH_TRACE = {"confidence": True, "return_trace": True}
PROMPT = build_random_prompt(45)


@pytest.fixture(params=["mistral", "gemma2"])
def engine(request, engine_for):
    return engine_for(request.param)


@pytest.fixture
def reference(engine):
    return ReferenceModel(engine.model.name, engine.model.info.profile_tensors)


def assert_trace_matches_reference(trace, engine, reference):
    states = reference.compute_hidden_states(PROMPT + trace.tokens)
    positions = slice(len(PROMPT) - 1, -1)
    logprobs = reference.compute_layer_logits(states, -1, "raw", positions).log_softmax(1)
    entropy_vector = reference.compute_entropy_vector(states, -1, "normed", len(PROMPT))
    for row, token, token_stats in zip(logprobs, trace.tokens, trace.token_stats, strict=True):
        expected = row[token].item(), -(row.exp() * row).sum().item(), entropy_vector[token].item()
        assert tuple(token_stats) == pytest.approx(expected, abs=1e-3)
    hidden_states = torch.stack([states[layer][positions] for layer in engine.model.detector.layers], 1)
    torch.testing.assert_close(trace.hidden_states, hidden_states, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("method", ["plain", "activation", "ndad"])
def test_confidence_reads_the_raw_logits_and_changes_no_output(engine, reference, method):
    sampling = {"temperature": 0.9, "seed": 3, "max_tokens": 30, "repetition_penalty": 1.3}
    baseline = run_request(engine, PROMPT, method, **sampling)
    output = run_request(engine, PROMPT, method, request=WITH_TRACE, **sampling)
    assert output.token_ids == baseline.token_ids == output.finished.trace.tokens
    assert baseline.finished.confidence is None
    assert [token.token_stats for token in output.tokens] == output.finished.trace.token_stats
    assert_trace_matches_reference(output.finished.trace, engine, reference)


def test_a_teacher_forced_output_has_the_trace_of_a_generated_one(engine, reference):
    token_ids = build_random_prompt(9, seed=1)
    request = WITH_TRACE | {"logprob_start_len": len(PROMPT), "prompt_length": len(PROMPT)}
    engine = restart_engine(engine, max_num_batched_tokens=7)
    output = run_request(engine, PROMPT + token_ids, request=request, max_tokens=0)
    trace = output.finished.trace
    [token_stats] = [event.token_stats for event in output.events if isinstance(event, PromptLogprobs)]
    assert (trace.tokens, trace.token_stats) == (token_ids, token_stats)
    assert_trace_matches_reference(trace, engine, reference)


def test_activations_are_each_layers_logit(engine, reference):
    run_request(engine, PROMPT)  # Cached pages hold no hidden states, and must not be skipped.
    output = run_request(
        engine, PROMPT, request={"target_token_id": 17, "logprob_start_len": 6}, max_tokens=0
    )
    [actual] = [event.by_layer for event in output.events if isinstance(event, Activations)]
    states = reference.compute_hidden_states(PROMPT)
    expected = [
        reference.compute_layer_logits(states, layer, "normed", slice(5, None))[:, 17]
        for layer in range(1, len(states))
    ]
    torch.testing.assert_close(torch.tensor(actual), torch.stack(expected), atol=1e-3, rtol=1e-3)
