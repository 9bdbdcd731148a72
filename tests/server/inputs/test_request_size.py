"""Limits on the memory that one request's input and response can take."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sharpserve.decoding import METHODS
from sharpserve.server import limits
from tests.support.api_client import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    build_user_messages,
    parse_error,
)
from tests.support.scripted_engine import ScriptedEngine
from tests.support.server_process import wait_until

ECHO = {"echo": True, "logprobs": 2, "max_tokens": 2, "temperature": 0}


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_scored_once_and_every_choice_reports_its_logprobs(scripted_client, stream):
    prompts, engine = ["a b c", "d e"], scripted_client.engine
    engine.paused = True
    with ThreadPoolExecutor() as pool:
        send = (
            scripted_client.stream_events
            if stream
            else lambda route, **body: [scripted_client.post_json(route, **body)]
        )
        future = pool.submit(send, COMPLETIONS, prompt=prompts, n=2, **ECHO)
        wait_until(lambda: len(engine.waiting) == 2)
        engine.waiting = dict(reversed(engine.waiting.items()))
        engine.resume()
        chunks = [choice for event in future.result() for choice in event["choices"]]
    assert [len(request.prompt) - request.logprob_start_len for request in engine.requests] == [2, 1]
    for index, prompt_length in enumerate([3, 3, 2, 2]):
        parts = [chunk for chunk in chunks if chunk["index"] == index]
        assert "".join(part["text"] for part in parts) == f"{prompts[index // 2]}Hello there"
        scores = [score for part in parts for score in part["logprobs"]["token_logprobs"]]
        assert scores == [None] + [-0.5] * (prompt_length + 1)


@pytest.mark.parametrize("method", ["activation", "iti"])
def test_every_choice_of_an_echo_has_the_logprobs_and_text_of_a_single_choice(real_client, method):
    body = {"prompt": "The capital of France is", "decoding": method, **ECHO}
    [expected] = real_client.post_json(COMPLETIONS, **body)["choices"]
    for choice in real_client.post_json(COMPLETIONS, n=3, **body)["choices"]:
        assert choice["text"] == expected["text"]
        expected_scores = expected["logprobs"]["token_logprobs"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected_scores, abs=1e-3)


@pytest.mark.parametrize(
    ("route", "body", "code"),
    [
        (COMPLETIONS, {"prompt": [5] * 1000, "echo": True, "logprobs": 20, "n": 128}, "response_too_large"),
        (COMPLETIONS, {"prompt": [[5]] * 1024, "max_tokens": 2000, "stream": True}, "response_too_large"),
        (CHAT, {"logprobs": True, "top_logprobs": 20, "n": 128, "max_tokens": 400}, "response_too_large"),
        (CHAT, {"confidence": True, "n": 128, "min_tokens": 5000}, "response_too_large"),
        (RESPONSES, {"input": "a", "top_logprobs": 20, "max_output_tokens": 10**5}, "response_too_large"),
        (COMPLETIONS, {"prompt": [5] * 70_000, "n": 128, "max_tokens": 1}, "request_too_large"),
    ],
)
def test_an_oversized_request_is_rejected_before_it_reaches_the_engine(
    start_server, tokenizer, route, body, code
):
    scripted_client = start_server(engine=ScriptedEngine(tokenizer, max_model_len=10**5))
    assert parse_error(scripted_client.post(route, messages=build_user_messages("a"), **body))["code"] == code
    assert not scripted_client.engine.requests


def test_an_absent_max_tokens_is_set_to_fit_the_response_size_limit(scripted_client):
    scripted_client.create_chat(n=128, logprobs=True, top_logprobs=15)
    assert scripted_client.engine.requests[-1].sampling.max_tokens == limits.MAX_RESPONSE_ENTRIES // (
        128 * 16
    )


@pytest.fixture
def forking_client(scripted_client, monkeypatch):
    """Accepts the methods that fork."""
    scripted_client.engine.enable_grounding(monkeypatch, "Yes.", unsupported_text=" blue")
    for name in ("grounded", "rerank"):
        monkeypatch.setattr(METHODS[name], "get_unsupported_reason", lambda _: None)
    return scripted_client


@pytest.mark.parametrize(
    "decoding", [{"method": "grounded", "candidates": 15}, {"method": "rerank", "branches": 16}]
)
@pytest.mark.parametrize("limit_name", ["MAX_CHOICES", "MAX_INPUT_SIZE"])
def test_candidates_count_toward_the_request_size_limits(forking_client, monkeypatch, decoding, limit_name):
    body = {"messages": build_user_messages("a"), "decoding": decoding}
    prompt_length = forking_client.post_json(CHAT, **body)["usage"]["prompt_tokens"]
    sequence_size = 1 if limit_name == "MAX_CHOICES" else prompt_length + len("{}")
    monkeypatch.setattr(limits, limit_name, 2 * 16 * sequence_size)
    assert len(forking_client.post_json(CHAT, n=2, **body)["choices"]) == 2
    assert parse_error(forking_client.post(CHAT, n=3, **body))["code"] == "request_too_large"


def test_candidates_count_toward_the_response_size_limit(forking_client):
    decoding = {"method": "grounded", "candidates": 14}
    body = {"messages": build_user_messages("a"), "decoding": decoding, "n": 64}
    forking_client.post_json(CHAT, **body)
    max_tokens = limits.MAX_RESPONSE_ENTRIES // (64 * (2 + 14))
    assert forking_client.engine.requests[-1].sampling.max_tokens == max_tokens
    error = parse_error(forking_client.post(CHAT, max_tokens=max_tokens + 1, **body))
    assert error["code"] == "response_too_large"


def test_detokenized_text_and_stored_conversations_have_a_size_limit(start_server, monkeypatch):
    client = start_server(max_body_bytes=2000)
    monkeypatch.setattr(limits, "MAX_DETOKENIZED_BYTES", 20)
    error = parse_error(client.post("/detokenize", tokens=client.tokenize_text(" information") * 2))
    assert error["code"] == "response_too_large"
    turn = [{"type": "reasoning", "content": [{"text": "a" * 1200}]}, *build_user_messages("Hi")]
    second = client.create_response(turn, previous_response_id=client.create_response(turn).id)
    error = parse_error(client.post(RESPONSES, input="Hi", previous_response_id=second.id))
    assert error["param"] == "previous_response_id"
