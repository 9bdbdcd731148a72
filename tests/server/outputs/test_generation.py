"""Tokens that are pending together are drained as one delta, and a single token is not delayed."""

import time

import pytest

from sharpserve.engine.outputs import Finished, RequestStats, Token
from sharpserve.server.errors import ApiError
from sharpserve.server.inputs.processor import InputProcessor
from sharpserve.server.metrics import Metrics
from sharpserve.server.outputs.generation import Generation
from sharpserve.server.schemas.chat import ChatRequest
from tests.support.api_client import build_user_messages
from tests.support.scripted_engine import ScriptedEngine


@pytest.fixture
def stream(tokenizer):
    """A chat generation of two choices, the engine's output callback, and the metrics."""
    engine = ScriptedEngine(tokenizer)
    engine.paused = True
    processed = InputProcessor(engine.model, "name").process_chat(
        ChatRequest(messages=build_user_messages("Hi"), n=2)
    )
    metrics = Metrics(engine)
    generation = Generation(processed, engine, metrics.get_method_metrics("plain"), time.perf_counter())
    generation.start(lambda on_output, event: on_output(event), is_streaming=True)
    [on_output] = engine.waiting.values()
    return generation, on_output, metrics


def emit_tokens(on_output, *texts, choice_index=0):
    for text in texts:
        on_output(Token(100, text, None, text == "b", time.perf_counter(), choice_index=choice_index))


def test_pending_tokens_merge_by_choice_and_are_counted_individually(stream):
    generation, on_output, metrics = stream
    emit_tokens(on_output, "a")
    assert [delta.text for delta in generation.drain_deltas()] == ["a"]
    for text in "bcd":
        emit_tokens(on_output, text)
        emit_tokens(on_output, text.upper(), choice_index=1)
    on_output(Finished("length", RequestStats(), is_last=False))
    assert [
        (delta.index, delta.text, delta.finish_reason, generation.usage.completion_tokens)
        for delta in generation.drain_deltas()
    ] == [(0, "bcd", None, 4), (1, "BCD", None, 7), (0, "", "length", 7)]
    expected_metrics = {
        "generated_tokens_total": 7,
        "changed_tokens_total": 1,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 5,
    }
    for name, expected in expected_metrics.items():
        assert metrics.registry.get_sample_value(f"sharpserve_{name}", {"method": "plain"}) == expected


def test_a_final_error_event_fails_the_choices_that_are_still_running(stream):
    generation, on_output, metrics = stream
    on_output(Finished("stop", RequestStats(), is_last=False))
    assert generation.is_running
    on_output(Finished("error", RequestStats(), "The replica died."))
    with pytest.raises(ApiError, match="The replica died"):
        generation.collect_outputs()
    for outcome in ("stop", "error"):
        labels = {"method": "plain", "outcome": outcome}
        assert metrics.registry.get_sample_value("sharpserve_requests_total", labels) == 1


def test_reasoning_and_content_stay_in_separate_deltas(stream):
    generation, on_output, _ = stream
    emit_tokens(on_output, "<think>", "a", "b", "</think>", "c", "d")
    deltas = [(delta.reasoning, delta.text, len(delta.tokens)) for delta in generation.drain_deltas()]
    assert deltas == [("", "", 1), ("ab", "", 2), ("", "", 1), ("", "cd", 2)]
