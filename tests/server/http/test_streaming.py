"""Disconnects, slow readers, keep-alives and engine failures during a response."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from sharpserve.server import limits
from sharpserve.server.http import streaming
from tests.support.api_client import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    build_user_messages,
    parse_error,
)
from tests.support.server_process import is_idle, sum_metric, wait_until


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES])
def test_a_disconnect_aborts_the_request(scripted_client, route, stream):
    scripted_client.engine.paused = True
    body = {
        CHAT: {"messages": build_user_messages("a")},
        COMPLETIONS: {"prompt": "a"},
        RESPONSES: {"input": "a"},
    }[route]
    with scripted_client.send_without_reading(route, stream=stream, **body):
        wait_until(lambda: scripted_client.engine.waiting)
    assert wait_until(lambda: scripted_client.engine.aborted_requests) == scripted_client.engine.requests


def test_disconnects_of_queued_and_running_requests_free_every_page(real_client):
    wait_until(lambda: is_idle(real_client.url))
    before = sum_metric(real_client.read_metrics(), "requests_total", "cancelled")
    long_request = {"prompt": "Once", "ignore_eos": True, "n": 4}
    connections = [
        real_client.send_without_reading(COMPLETIONS, stream=stream, **long_request)
        for stream in (True, False, True)
    ]

    def count_choices():
        metrics = real_client.read_metrics()
        return sum_metric(metrics, "requests_running"), sum_metric(metrics, "requests_waiting")

    # A request that arrives after the others have filled --max-num-seqs still gets one choice running.
    wait_until(lambda: count_choices() in ((8, 4), (9, 3)))
    for connection in connections:
        connection.close()
    wait_until(lambda: is_idle(real_client.url))
    wait_until(lambda: sum_metric(real_client.read_metrics(), "requests_total", "cancelled") == before + 12)


def test_a_slow_reader_is_dropped_and_other_requests_are_served(scripted_client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNREAD_TOKENS", 100)
    scripted_client.engine.paused = True
    with scripted_client.send_without_reading(
        CHAT, messages=build_user_messages("a"), stream=True
    ) as stalled_connection:
        request = wait_until(lambda: scripted_client.engine.requests)[0]
        scripted_client.engine.paused = False
        # Until the socket's buffers are full, and then the backlog exceeds MAX_UNREAD_TOKENS.
        while scripted_client.engine.send_long_tokens(request):
            assert scripted_client.create_chat().choices[0].message.content == scripted_client.engine.script
        assert scripted_client.engine.aborted_requests == [request]
        assert b"slow_reader" in stalled_connection.makefile("rb").read()[-400:]


def test_an_idle_stream_is_kept_alive(scripted_client, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    scripted_client.engine.paused = True
    with scripted_client.http.stream("POST", COMPLETIONS, json={"prompt": "a", "stream": True}) as stream:
        lines = stream.iter_lines()
        assert next(lines) == ": keep-alive"
        scripted_client.engine.resume()
        assert "data: [DONE]" in lines


def test_after_an_engine_failure_health_is_503_and_waiting_requests_fail(scripted_client):
    scripted_client.engine.paused = True
    with ThreadPoolExecutor() as pool:
        unstreamed = pool.submit(scripted_client.post, COMPLETIONS, prompt="a")
        stream = scripted_client.sdk.chat.completions.create(
            model="scripted", messages=build_user_messages("a"), stream=True
        )
        wait_until(lambda: len(scripted_client.engine.waiting) == 2)
        scripted_client.engine.simulate_failure()
        parse_error(unstreamed.result(), 503)
    with pytest.raises(openai.APIError, match="engine has failed"):
        list(stream)
    parse_error(scripted_client.http.get("/health"), 503)
    parse_error(scripted_client.post(COMPLETIONS, prompt="a"), 503)
