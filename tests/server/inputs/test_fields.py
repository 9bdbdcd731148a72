"""Every field is applied, ignored, or rejected with a 400 that names it."""

import pytest

from sharpserve.decoding import METHODS
from sharpserve.engine.request import SamplingParams
from sharpserve.server import limits
from sharpserve.server.schemas.chat import ChatRequest
from sharpserve.server.schemas.common import ModelFields
from tests.support.api_client import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    TOOLS,
    build_schema_format,
    build_user_messages,
    parse_error,
)

MINIMAL_BODIES = {
    CHAT: {"messages": build_user_messages("Hi")},
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
}


def build_nested_schema(depth):
    return {"type": "array", "items": build_nested_schema(depth - 1)} if depth else {}


REJECTED_ON_ALL_ROUTES = [
    {"temperature": -1},
    {"temperature": "hot"},
    {"top_p": 1.5},
    {"top_k": -2},
    {"min_p": 2},
    {"seed": 2**70},
    {"presence_penalty": 3},
    {"repetition_penalty": 0},
    {"stop": 5},
    {"stop": ["a"] * (limits.MAX_STOP_STRINGS + 1)},
    {"stop": "a" * (limits.MAX_STOP_LENGTH + 1)},
    {"logit_bias": dict.fromkeys(range(limits.MAX_BIASED_TOKENS + 1), 1)},
    {"n": 0},
    {"n": limits.MAX_N + 1},
    {"decoding": "unknown"},
    {"decoding": 5},
    {"model": "scripted:unknown"},
    {"functions": [{"name": "f"}]},
    {"suffix": "end"},
    {"use_beam_search": True},
    {"guided_json": {}},
    {"guided_regex": "a"},
    {"grammar": "root ::= 'a'"},
    {"chat_template": "{{ 1 }}"},
    {"background": True},
    {"confidence": "very"},
    {"min_confidence": 60},
    {"min_confidence": True},
    {"modalities": ["text", "audio"]},
]
REJECTED = [
    *((route, body, next(iter(body))) for route in MINIMAL_BODIES for body in REJECTED_ON_ALL_ROUTES),
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [*build_user_messages("a"), {"role": "user"}]}, "messages[1].content"),
    (CHAT, {"messages": build_user_messages([{"type": "text"}])}, "messages[0].content[0].text"),
    (
        CHAT,
        {"messages": build_user_messages([{"type": "image_url", "image_url": {}}])},
        "messages[0].content[0].type",
    ),
    (CHAT, {"messages": build_user_messages([{"type": "input_audio"}])}, "messages[0].content[0].type"),
    (CHAT, {"messages": build_user_messages([{"type": "file"}])}, "messages[0].content[0].type"),
    (CHAT, {"max_tokens": -1}, "max_tokens"),
    (CHAT, {"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
    (CHAT, {"stop": ["a", 5]}, "stop[1]"),
    (CHAT, {"logit_bias": {"5": 101}}, "logit_bias.5"),
    (CHAT, {"logit_bias": {"word": 1}}, "logit_bias.word"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"decoding": {"method": "activation", "alfa": 1}}, "decoding.alfa"),
    (CHAT, {"decoding": {"method": "activation", "layer": 99}}, "decoding.layer"),
    (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (CHAT, {"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools[0].function.name"),
    (
        CHAT,
        {
            "tools": [
                {
                    "type": "function",
                    "function": {"name": "f", "parameters": {"type": "string"}, "strict": True},
                }
            ]
        },
        "tools",
    ),
    (
        CHAT,
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": build_nested_schema(70)}}]},
        "tools",
    ),
    (CHAT, {"tools": TOOLS * 2}, "tools"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (
        CHAT,
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}},
        "tool_choice",
    ),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    (
        CHAT,
        {"response_format": build_schema_format(build_nested_schema(limits.MAX_SCHEMA_DEPTH))},
        "response_format",
    ),
    (
        CHAT,
        {"response_format": build_schema_format({"title": "a" * limits.MAX_SCHEMA_BYTES})},
        "response_format",
    ),
    (COMPLETIONS, {"prompt": None}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * (limits.MAX_CHOICES + 1)}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * 9, "n": limits.MAX_N}, "prompt"),
    (COMPLETIONS, {"prompt": [1.5] * 100_000}, "prompt[0]"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (RESPONSES, {"input": []}, "input"),
    (RESPONSES, {"input": "word " * 3000}, "input"),
    (RESPONSES, {"input": [{"type": "computer_call"}]}, "input[0]"),
    (RESPONSES, {"input": build_user_messages([{"type": "input_image"}])}, "input[0].content[0].type"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"type": "banana"}}}}, "text.format"),
    (RESPONSES, {"conversation": "conv_1"}, "conversation"),
    (RESPONSES, {"truncation": "auto"}, "truncation"),
]


def test_invalid_and_unsupported_fields_are_rejected_by_name_before_the_engine_sees_them(scripted_client):
    for route, body, param in REJECTED:
        error = parse_error(scripted_client.post(route, **MINIMAL_BODIES[route] | {"stream": True} | body))
        assert (error["param"], error["type"]) == (param, "invalid_request_error"), error
    assert scripted_client.engine.requests == []


@pytest.mark.parametrize("body", [{"decoding": "unknown"}, {"model": "scripted:unknown"}])
def test_an_unknown_method_error_lists_the_known_methods(scripted_client, body):
    assert (
        ", ".join(METHODS) in parse_error(scripted_client.post(COMPLETIONS, prompt="Hi", **body))["message"]
    )


@pytest.mark.parametrize("route", MINIMAL_BODIES)
def test_sampling_fields_reach_the_engine(scripted_client, route):
    fields = {
        "min_tokens": 2,
        "temperature": 0.5,
        "top_k": 4,
        "top_p": 0.9,
        "min_p": 0.1,
        "seed": -3,
        "presence_penalty": 0.2,
        "frequency_penalty": -0.3,
        "repetition_penalty": 1.1,
        "logit_bias": {7: -100},
        "ignore_eos": True,
        "skip_special_tokens": False,
    }
    limit = {"max_output_tokens": 9} if route == RESPONSES else {"max_completion_tokens": 9, "max_tokens": 99}
    scripted_client.post_json(
        route, **MINIMAL_BODIES[route], **fields, **limit, stop="x", stop_token_ids=[5], cache_salt="salt"
    )
    (request,) = scripted_client.engine.requests
    assert request.sampling == SamplingParams(
        **fields, max_tokens=9, stop=("x",), stop_token_ids=frozenset({5})
    )
    assert request.cache_salt == ModelFields(cache_salt="salt").cache_partition


def test_nulls_neutral_values_and_unknown_fields_change_nothing(scripted_client):
    nulls = dict.fromkeys([*ChatRequest.model_fields, *ChatRequest.unsupported]) | MINIMAL_BODIES[CHAT]
    neutral_values = {
        "best_of": 1,
        "use_beam_search": False,
        "confidence": False,
        "top_k": -1,
        "tools": [],
        "stop": [],
    }
    ignored = {
        "user": "u",
        "metadata": {"a": 1},
        "service_tier": "auto",
        "prediction": {},
        "prompt_cache_key": "k",
        "x": 1,
    }
    for body in ({}, nulls, neutral_values, ignored):
        scripted_client.create_chat("Hi", **body)
    first, *others = scripted_client.engine.requests
    assert first.sampling == SamplingParams()
    assert [(other.prompt, other.sampling) for other in others] == [(first.prompt, first.sampling)] * 3


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff",
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
        b'{"prompt": "a", "seed": 1e999}',
        b"[" * 100_000,
    ],
    ids=lambda content: str(content[:30]),
)
def test_a_body_that_is_not_a_json_object_is_a_400(scripted_client, content):
    response = scripted_client.http.post(
        COMPLETIONS, content=content, headers={"content-type": "application/json"}
    )
    assert "error parsing" not in parse_error(response)["message"]  # FastAPI's generic message.


def test_unknown_routes_methods_and_models_get_the_envelope(scripted_client):
    parse_error(scripted_client.http.get("/v1/embeddings"), 404)
    parse_error(scripted_client.http.get(CHAT), 405)
    assert (
        parse_error(scripted_client.post(COMPLETIONS, prompt="a", model="other"), 404)["code"]
        == "model_not_found"
    )


def test_an_invalid_query_parameter_is_a_400_that_names_it(scripted_client):
    assert parse_error(scripted_client.http.get(f"{RESPONSES}/resp_1?stream=maybe"))["param"] == "stream"


def test_the_served_name_can_be_set_and_can_hold_a_colon(start_server):
    client = start_server(served_model_name="small:1b")
    assert client.sdk.models.list().data[0].id == client.create_chat(model="small:1b").model == "small:1b"
    assert client.create_chat(model="small:1b:activation").decoding["method"] == "activation"
