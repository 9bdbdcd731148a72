"""Authentication, CORS, body limits, request ids and error handling."""

import logging

import pytest

from sharpserve.server import limits
from sharpserve.server.outputs.chat import ChatRenderer
from tests.support.api_client import (
    CHAT,
    COMPLETIONS,
    SECRET,
    build_user_messages,
    parse_error,
    raise_secret_error,
)
from tests.support.server_process import wait_until


def test_every_route_but_health_needs_the_key(start_server):
    client = start_server(api_key="correct")
    paths = client.http.get("/openapi.json", headers={"authorization": "Bearer correct"}).json()["paths"]
    routes = [
        (http_method, path)
        for path, http_methods in paths.items()
        for http_method in http_methods
        if path != "/health"
    ]
    for http_method, path in [*routes, ("get", "/openapi.json")]:
        assert parse_error(client.http.request(http_method, path), 401)["code"] == "invalid_api_key"
    for authorization in (
        b"Bearer wrong",
        b"Bearer correc",
        b"Bearer",
        b"Basic correct",
        b"correct",
        b"Bearer \xe9",
    ):
        parse_error(client.http.get("/v1/models", headers={b"authorization": authorization}), 401)
    assert client.http.get("/health").status_code == 200
    assert client.sdk.with_options(api_key="correct").models.list().data


def test_without_a_key_any_bearer_token_is_accepted(scripted_client):
    assert scripted_client.http.get("/v1/models", headers={"authorization": "Bearer"}).status_code == 200


def test_cors_is_off_unless_the_origin_is_listed(start_server):
    def send_preflight(client, origin):
        headers = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        return client.http.options(CHAT, headers=headers).headers.get("access-control-allow-origin")

    assert send_preflight(start_server(), "https://chat.test") is None
    client = start_server(allowed_origins="https://a.test, https://chat.test", api_key="key")
    assert send_preflight(client, "https://chat.test") == "https://chat.test"
    assert send_preflight(client, "https://other.test") is None


@pytest.mark.parametrize("headers", [{}, {"content-type": "text/plain"}])
def test_a_post_that_needs_no_cors_preflight_is_rejected(scripted_client, headers):
    response = scripted_client.http.post(COMPLETIONS, content='{"prompt": "Hi"}', headers=headers)
    assert "Content-Type: application/json" in parse_error(response)["message"]
    assert not scripted_client.engine.requests


def test_a_large_body_is_a_413_whether_or_not_it_declares_its_length(start_server):
    client = start_server(max_body_bytes=1000)
    parse_error(client.post(COMPLETIONS, prompt="a" * 1000), 413)
    chunks = iter([b" " * 400] * 3)
    parse_error(
        client.http.post(COMPLETIONS, content=chunks, headers={"content-type": "application/json"}), 413
    )
    assert client.create_completion("a" * 900).choices


def test_too_many_json_nodes_are_a_413_and_brackets_in_strings_do_not_count(scripted_client):
    parse_error(scripted_client.post(COMPLETIONS, prompt=[[]] * limits.MAX_JSON_NODES), 413)
    assert scripted_client.create_completion("a", user='{"a": [\\"' * limits.MAX_JSON_NODES).choices


def test_large_bodies_in_progress_share_a_budget_that_small_ones_do_not_use(start_server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUFFERED_BODIES", 1)
    client, large = start_server(max_body_bytes=300_000), {"prompt": "a", "padding": "a" * 200_000}
    client.engine.paused = True
    with client.send_without_reading(COMPLETIONS, **large):
        wait_until(lambda: client.engine.waiting)
        client.engine.paused = False
        assert parse_error(client.post(COMPLETIONS, **large), 429)["code"] == "queue_full"
        assert client.create_completion("a", padding="a" * 120_000).choices
    wait_until(lambda: client.post(COMPLETIONS, **large).status_code == 200)


def test_a_request_id_is_echoed_only_if_its_characters_are_safe(scripted_client):
    def get_echoed_id(request_id):
        return scripted_client.http.get("/health", headers={"x-request-id": request_id}).headers[
            "x-request-id"
        ]

    assert get_echoed_id("trace-1") == "trace-1"
    assert get_echoed_id("a b%s").startswith("req_")


def test_an_unexpected_exception_is_a_500_or_an_error_event_and_its_message_is_not_logged(
    scripted_client, monkeypatch, caplog
):
    monkeypatch.setattr(ChatRenderer, "render_choice", raise_secret_error)
    monkeypatch.setattr(ChatRenderer, "render_stream_delta", raise_secret_error)
    assert (
        SECRET
        not in parse_error(scripted_client.post(CHAT, messages=build_user_messages("a")), 500)["message"]
    )
    assert (
        scripted_client.stream_events(CHAT, messages=build_user_messages("a"))[-1]["error"]["type"]
        == "server_error"
    )
    assert [record.levelno for record in caplog.records if "RuntimeError" in record.message] == [
        logging.ERROR
    ] * 2
    assert SECRET not in caplog.text


def test_client_text_reaches_neither_the_log_nor_the_metrics(real_client):
    real_client.create_chat(SECRET, max_tokens=2, user=SECRET, cache_salt=SECRET, stop=SECRET)
    real_client.post(CHAT, messages=[{"role": SECRET, "content": SECRET}])
    for field in ("model", "decoding"):
        real_client.post(COMPLETIONS, prompt=SECRET, **{field: SECRET})
    real_client.post(
        COMPLETIONS,
        prompt="a",
        response_format={"type": "json_schema", "json_schema": {"schema": {"type": SECRET}}},
    )
    real_client.http.get(f"/{SECRET}?q={SECRET}")
    last = real_client.http.get(f"/v1/models/{SECRET}").headers["x-request-id"]
    wait_until(lambda: last in real_client.server.log)
    assert SECRET not in real_client.server.log + real_client.http.get("/metrics").text
