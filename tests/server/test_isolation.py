"""One request's size, schema or failure doesn't delay or fail other requests."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sharpserve.decoding import METHODS
from sharpserve.engine.client.threaded import ThreadedEngineClient
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.startup import build_engine
from sharpserve.engine.structured_output.grammar import LarkGrammar
from sharpserve.engine.structured_output.schema_validation import GrammarValidator
from sharpserve.engine.text.tokenizer import PromptEncoder
from sharpserve.server import limits
from sharpserve.server.executors import ExecutorPools
from tests.support.api_client import (
    COMPLETIONS,
    CONFIDENCE,
    SECRET,
    TOOLS,
    build_schema_format,
    build_user_messages,
    parse_error,
    raise_secret_error,
)
from tests.support.server_process import is_idle, wait_until


def test_a_full_queue_is_a_429_until_it_has_capacity(start_server):
    client = start_server(max_queue_length=2)
    client.engine.paused = True
    waiting = client.sdk.completions.create(model="scripted", prompt="a", n=3, stream=True)
    rejection = client.post(COMPLETIONS, prompt="a")
    assert (parse_error(rejection, 429)["code"], rejection.headers["retry-after"]) == ("queue_full", "1")
    client.engine.resume()
    assert sum(chunk.choices[0].finish_reason == "stop" for chunk in waiting) == 3
    assert client.create_completion("a").choices


def test_one_request_cannot_fill_the_default_queue(scripted_client):
    scripted_client.engine.paused = True
    largest_body = {"prompt": [[100]] * 8, "n": 128, "max_tokens": 1, "stream": True}
    with scripted_client.send_without_reading(COMPLETIONS, **largest_body):
        wait_until(lambda: len(scripted_client.engine.requests) == 8)
        assert parse_error(scripted_client.post(COMPLETIONS, **largest_body), 429)["code"] == "queue_full"
        with scripted_client.http.stream(
            "POST", COMPLETIONS, json={"prompt": "a", "stream": True}
        ) as response:
            assert response.status_code == 200


def test_the_engine_requests_of_one_http_request_share_a_group(scripted_client):
    for _ in range(2):
        scripted_client.create_completion(["a", "b"], n=2)
        scripted_client.post_json(
            CONFIDENCE, messages=[*build_user_messages("a"), {"role": "assistant", "content": "b"}]
        )
    groups = [request.group_id for request in scripted_client.engine.requests]
    assert [groups.count(group) for group in dict.fromkeys(groups)] == [2, 1, 2, 1]


def test_health_responds_while_a_prompt_is_being_tokenized(scripted_client, monkeypatch):
    has_started, may_finish = threading.Event(), threading.Event()
    monkeypatch.setattr(
        PromptEncoder, "encode", lambda *_, **__: has_started.set() or (may_finish.wait() and [5])
    )
    with ThreadPoolExecutor() as pool:
        future = pool.submit(scripted_client.create_completion, "a huge prompt")
        try:
            assert has_started.wait(60)
            assert scripted_client.http.get("/health").status_code == 200
        finally:
            may_finish.set()
        assert future.result().usage.prompt_tokens == 1


@pytest.mark.parametrize(
    ("patch_target", "body"),
    [
        (
            (LarkGrammar, "apply_token_bitmask"),
            {"decoding": "plain", "response_format": {"type": "json_object"}},
        ),
        ((METHODS["activation"], "process_logits"), {"decoding": "activation"}),
    ],
)
def test_an_exception_in_a_grammar_or_a_method_fails_only_its_request(
    start_server, tiny_model, tmp_path, monkeypatch, caplog, patch_target, body
):
    config = EngineConfig(model=tiny_model, profile_dir=str(tmp_path), kv_cache_tokens=4096)
    engine = ThreadedEngineClient(lambda: build_engine(config))
    client = start_server(engine=engine)
    engine.wait_until_ready()
    monkeypatch.setattr(*patch_target, raise_secret_error)
    options = {"max_tokens": 400, "extra_body": {"decoding": "plain", "ignore_eos": True}}
    concurrent_stream = client.sdk.completions.create(model=tiny_model, prompt="a", stream=True, **options)
    parse_error(client.post(COMPLETIONS, prompt="a", n=2, **body), 500)
    assert list(concurrent_stream)[-1].choices[0].finish_reason == "length"
    assert client.http.get("/health").status_code == 200
    assert SECRET not in caplog.text
    wait_until(lambda: is_idle(client.url))


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["schemas", "large bodies"])
def test_slow_requests_delay_neither_plain_ones_nor_cached_schemas(scripted_client, monkeypatch, cause):
    scripted_client.create_chat(tools=TOOLS)
    may_finish, encode, run_in_pool = threading.Event(), PromptEncoder.encode, ExecutorPools.run
    submitted_tasks = []

    def encode_slowly(encoder, text, **options):
        assert "slow" not in text or may_finish.wait()
        return encode(encoder, text, **options)

    def record_and_run(pools, task, **options):
        submitted_tasks.append(task)
        return run_in_pool(pools, task, **options)

    monkeypatch.setattr(ExecutorPools, "run", record_and_run)
    monkeypatch.setattr(PromptEncoder, "encode", encode_slowly)
    monkeypatch.setattr(GrammarValidator, "find_error", lambda *_: may_finish.wait() and None)
    slow_count, create_chat = 24, scripted_client.create_chat
    with ThreadPoolExecutor(slow_count + 1) as pool:
        try:
            futures = [
                pool.submit(create_chat, response_format=build_schema_format({"const": f"slow {index}"}))
                if cause == "schemas"
                else pool.submit(create_chat, "slow", padding="a" * limits.LARGE_BODY_BYTES)
                for index in range(slow_count)
            ]
            wait_until(lambda: len(submitted_tasks) == slow_count)
            for fields in ({}, {"tools": TOOLS}, {"logprobs": True}):
                assert pool.submit(create_chat, **fields).result(timeout=30).choices
            assert not any(future.done() for future in futures)
        finally:
            may_finish.set()
        assert all(future.result().choices for future in futures)
