"""The Responses API. A scripted engine replaces the model."""

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharpserve.server.responses.store import ResponseStore, StoredResponse
from tests.support.api_client import (
    RESPONSES,
    WEATHER_FUNCTION,
    build_user_messages,
    format_weather_call,
    parse_error,
)
from tests.support.server_process import wait_until

TOOLS = [{"type": "function", **WEATHER_FUNCTION}]
SCRIPT_WITH_ALL_SECTIONS = (
    f"<think>Two cities.</think>Looking.\n{format_weather_call('Paris')}\n{format_weather_call('Oslo')}"
)


def summarize_output(response):
    return [(item.type, getattr(item, "arguments", None) or item.content[0].text) for item in response.output]


def test_reasoning_text_and_tool_calls_are_items_with_and_without_streaming(scripted_client):
    scripted_client.engine.script = SCRIPT_WITH_ALL_SECTIONS
    complete = scripted_client.create_response(tools=TOOLS)
    assert summarize_output(complete) == [
        ("reasoning", "Two cities."),
        ("message", "Looking."),
        ("function_call", '{"city": "Paris"}'),
        ("function_call", '{"city": "Oslo"}'),
    ]
    with scripted_client.sdk.responses.stream(model="scripted", input="Hello", tools=TOOLS) as stream:
        streamed = stream.get_final_response()
    assert summarize_output(streamed) == summarize_output(complete)
    assert (streamed.status, streamed.usage) == ("completed", complete.usage)
    assert complete.decoding["method"] == "plain"


def test_events_are_numbered_and_each_item_is_opened_filled_and_closed(scripted_client):
    scripted_client.engine.script = SCRIPT_WITH_ALL_SECTIONS
    events = scripted_client.stream_response(tools=TOOLS)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    for index, (_, text) in enumerate(summarize_output(events[-1].response)):
        item_events = [event for event in events if getattr(event, "output_index", None) == index]
        assert (item_events[0].type, item_events[-1].type) == (
            "response.output_item.added",
            "response.output_item.done",
        )
        assert "".join(event.delta for event in item_events if event.type.endswith(".delta")) == text


def test_the_token_limit_leaves_a_response_incomplete(scripted_client):
    last = scripted_client.stream_response(max_output_tokens=1)[-1]
    assert (last.type, last.response.output[0].status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.slow
def test_logprobs_and_a_schema_reach_the_engine(scripted_client):
    text = {"format": {"type": "json_schema", "name": "n", "schema": {"type": "integer"}}}
    response = scripted_client.create_response(
        text=text, top_logprobs=1, include=["message.output_text.logprobs"]
    )
    assert "".join(entry.token for entry in response.output[0].content[0].logprobs) == response.output_text
    assert response.text.format.schema_ == {"type": "integer"}
    assert scripted_client.engine.requests[-1].grammar is not None


def test_a_previous_response_references_and_resent_items_give_the_same_prompt(scripted_client):
    scripted_client.engine.script = SCRIPT_WITH_ALL_SECTIONS
    first = scripted_client.create_response("Weather?", tools=TOOLS, instructions="Only for this turn")
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "sun"}
        for item in first.output[2:]
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    scripted_client.create_response(results, previous_response_id=first.id)
    scripted_client.create_response([*build_user_messages("Weather?"), *references, *results])
    scripted_client.create_response(
        [*build_user_messages("Weather?"), *({"id": item.id} for item in first.output), *results]
    )
    scripted_client.create_response(
        [*build_user_messages("Weather?"), *(item.to_dict() for item in first.output), *results]
    )
    assert len({tuple(request.prompt) for request in scripted_client.engine.requests[1:]}) == 1
    assert (
        f"assistant\nLooking.\n{format_weather_call('Paris')}\n{format_weather_call('Oslo')}<"
        in scripted_client.engine.last_prompt
    )
    assert "Only for this turn" not in scripted_client.engine.last_prompt


def test_a_conversation_continues_after_its_first_response_is_deleted(scripted_client):
    first = scripted_client.create_response("one")
    second = scripted_client.create_response(
        [{"role": "user", "content": [{"type": "input_text", "text": "two"}]}], previous_response_id=first.id
    )
    assert scripted_client.sdk.responses.retrieve(first.id).output_text == first.output_text
    scripted_client.sdk.responses.delete(first.id)
    parse_error(scripted_client.http.get(f"{RESPONSES}/{first.id}"), 404)
    parse_error(scripted_client.http.delete(f"{RESPONSES}/{first.id}"), 404)
    scripted_client.create_response("three", previous_response_id=second.id)
    assert all(f"user\n{word}<" in scripted_client.engine.last_prompt for word in ("one", "two", "three"))


def test_a_reference_to_an_unstored_or_evicted_response_is_a_400(start_server):
    client = start_server(response_store_bytes=5000)
    for missing in (client.create_response(), client.create_response(store=False)):
        stored = [client.create_response() for _ in range(5)][-1]
        assert (
            parse_error(client.post(RESPONSES, input="a", previous_response_id=missing.id))["param"]
            == "previous_response_id"
        )
        assert (
            parse_error(client.post(RESPONSES, input=[{"id": missing.output[0].id}]))["param"]
            == "input[0].id"
        )
    assert client.create_response(previous_response_id=stored.id).status == "completed"
    parse_error(client.http.get(f"{RESPONSES}/{client.create_response(store=False).id}"), 404)


def test_references_cannot_exceed_the_body_size_limit(start_server):
    client = start_server(max_body_bytes=2000)
    reference = {"id": client.create_response().output[0].id}
    assert parse_error(client.post(RESPONSES, input=[reference] * 30))["param"] == "input"


def test_a_failure_mid_stream_makes_the_sdk_raise(scripted_client):
    scripted_client.engine.paused = True
    stream = scripted_client.sdk.responses.create(model="scripted", input="Hello", stream=True)
    wait_until(lambda: scripted_client.engine.waiting)
    scripted_client.engine.simulate_failure()
    with pytest.raises(openai.APIError, match="engine has failed"):
        list(stream)


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 9), st.booleans()), max_size=20))
def test_the_store_respects_its_capacity_and_evicts_items_with_their_response(steps):
    store = ResponseStore(6000)
    for index, (length, other_index, delete) in enumerate(steps):
        store.put(
            StoredResponse({"id": f"r{index}", "output": [{"id": f"i{index}", "text": "x" * length}]}, [])
        )
        assert store.get(f"r{index}") or length > 2500
        (store.delete if delete else store.get)(f"r{other_index}")
        assert store.size <= 6000
    for index in range(len(steps)):
        assert (store.get_item(f"i{index}") is not None) == store.delete(f"r{index}")
    assert store.size == 0
