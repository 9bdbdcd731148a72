"""Grounding projections and attention, against the transformers model, under every scheduling condition."""

import pytest
import torch

from sharpserve.confidence.answer_scores import Confidence
from sharpserve.engine.outputs import PromptLogprobs
from sharpserve.errors import InvalidRequestError
from tests.support.attention import (
    assert_attention_matches_transformers,
    assert_output_attention_matches_transformers,
)
from tests.support.engines import (
    add_random_detector,
    add_random_grounding_detector,
    add_random_steering,
    build_random_prompt,
    restart_engine,
    run_request,
    run_steps,
    run_until_idle,
    submit_request,
)
from tests.support.exactness import METHODS
from tests.support.grounding import assert_projections_match_reference, compute_expected_projections

pytestmark = pytest.mark.slow

GROUNDING = {"grounding": True}
PROMPT = build_random_prompt(61)


@pytest.fixture(params=[("qwen3", True), ("gemma2", True), ("mistral", False)], ids=lambda model: model[0])
def engine(request, engine_for):
    family, kernels = request.param
    return add_random_grounding_detector(add_random_steering(engine_for(family, kernels=kernels)))


def assert_matches_reference(engine, output):
    assert_projections_match_reference(engine, output)
    assert_output_attention_matches_transformers(engine, output)


def run_teacher_forced(engine, output_ids, method="plain", **fields):
    fields |= GROUNDING | {"logprob_start_len": len(PROMPT), "prompt_length": len(PROMPT)}
    output = run_request(engine, PROMPT + output_ids, method, request=fields, max_tokens=0)
    [event] = [event for event in output.events if isinstance(event, PromptLogprobs)]
    return event


def test_every_method_reports_projections_and_keeps_its_tokens(engine):
    engine = restart_engine(engine, overlap_scheduling=True, interleaved_prefill_tokens=45)
    baselines = [submit_request(engine, PROMPT, settings) for settings in METHODS]
    outputs = [submit_request(engine, PROMPT, settings, request=GROUNDING) for settings in METHODS]
    run_until_idle(engine)
    for settings, baseline, output in zip(METHODS, baselines, outputs, strict=True):
        assert output.token_ids == baseline.token_ids
        assert {(token.previous_projection, token.attention) for token in baseline.tokens} == {(None, None)}
        if settings["method"] == "iti":  # It steers the hidden states, which the reference doesn't.
            expected = run_teacher_forced(engine, output.token_ids[:-1], settings).projections
            actual = [token.previous_projection for token in output.tokens[1:]]
            torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
        else:
            assert_matches_reference(engine, output)


def test_teacher_forcing_with_chunks_and_a_warm_cache(engine):
    engine, output_ids = restart_engine(engine, max_num_batched_tokens=17), build_random_prompt(110, seed=1)
    expected = compute_expected_projections(engine, PROMPT, output_ids)
    for _ in range(2):
        event = run_teacher_forced(engine, output_ids, return_hidden_states=True)
        torch.testing.assert_close(torch.tensor(event.projections), expected, atol=1e-3, rtol=0)
        assert_attention_matches_transformers(engine, PROMPT, output_ids, event.attention)
        from_states = engine.model.grounding_detector.project_hidden_states(torch.tensor(event.hidden_states))
        torch.testing.assert_close(from_states, expected, atol=1e-3, rtol=0)


def test_a_scored_prompt_is_not_part_of_a_generated_output(engine):
    output = run_request(engine, PROMPT, request=GROUNDING | {"logprob_start_len": 50})
    assert output.events[0].projections is output.events[0].attention is None
    assert_matches_reference(engine, output)


def test_preemption(engine):
    engine = restart_engine(engine, page_count=4)
    submit_request(engine, PROMPT[::-1], max_tokens=10)
    victim = run_request(engine, PROMPT, request=GROUNDING)
    assert victim.stats.preemptions > 0
    assert_matches_reference(engine, victim)


def test_accepted_and_rejected_draft_tokens(engine_for):
    engine = add_random_grounding_detector(engine_for("qwen3"))
    sampling = {"max_tokens": 120, "temperature": 1, "seed": 0, "logit_bias": {7: 30, 8: 28}}
    output = submit_request(engine, PROMPT, request=GROUNDING, **sampling)
    step_count = run_steps(engine, 120)
    assert step_count < 120 or not engine.speculator
    assert len(set(output.token_ids)) > 1
    assert_matches_reference(engine, output)


def test_choices_and_forked_candidates(engine, monkeypatch):
    engine = add_random_detector(engine)
    monkeypatch.setattr(
        engine.model.detector, "select_candidate", lambda traces: (len(traces) - 1, Confidence(0, False))
    )
    method, fields = {"method": "rerank", "branch_below": 1.0}, GROUNDING | {"n": 2}
    output = run_request(engine, PROMPT, method, request=fields, temperature=1, seed=0)
    assert any(token.is_changed for token in output.tokens)  # An alternative candidate was selected.
    for index in range(2):
        assert_matches_reference(engine, output.get_choice(index))


def test_the_error_without_a_detector_names_the_command(engine_for):
    with pytest.raises(InvalidRequestError, match="sharpserve calibrate MODEL --grounding-data FILE"):
        submit_request(engine_for("mistral"), PROMPT, request=GROUNDING)
