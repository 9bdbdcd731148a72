"""`response_format` and forced tool calls, from a real model."""

import json
from enum import StrEnum

import openai
import pytest
from pydantic import BaseModel

from tests.support.api_client import (
    CHAT,
    GENERAL_METHODS,
    TOOLS,
    build_reference_chain,
    build_schema_format,
    build_user_messages,
    parse_error,
)
from tests.support.scripted_engine import ScriptedEngine


class Colour(StrEnum):
    RED = "red"
    BLUE = "blue"


class Sky(BaseModel):
    colour: Colour  # An enum behind $ref.
    cloudy: bool


@pytest.mark.parametrize("method", GENERAL_METHODS)
def test_a_schema_closes_despite_a_bias_towards_white_space(real_client, method):
    bias = {real_client.tokenize_text(text)[0]: 100 for text in ("\n", "\n\n", "\t", " ", "  ")}
    response = real_client.sdk.chat.completions.parse(
        model=f"{real_client.model}:{method}",
        messages=build_user_messages("Describe the sky."),
        response_format=Sky,
        logit_bias=bias,
        seed=1,
        max_tokens=40,
    )
    assert isinstance(response.choices[0].message.parsed, Sky)
    assert response.choices[0].finish_reason == "stop"


def test_each_choice_has_its_own_grammar_and_ends_when_it_is_complete(real_client):
    options = {"n": 3, "seed": 1, "min_tokens": 39, "max_tokens": 40, "ignore_eos": True}
    response = real_client.create_completion(
        "The sky:", response_format=build_schema_format(Sky.model_json_schema()), **options
    )
    assert [type(Sky.model_validate_json(choice.text)) for choice in response.choices] == [Sky] * 3


def test_json_object_gives_an_object(real_client):
    question = 'Reply with exactly this JSON: {"ok": true}'
    response = real_client.create_chat(
        question, response_format={"type": "json_object"}, temperature=0, max_tokens=60
    )
    assert isinstance(json.loads(response.choices[0].message.content), dict)


def test_forbidden_tokens_have_a_finite_logprob(real_client):
    response = real_client.create_chat(
        response_format=build_schema_format({"const": 7}), logprobs=True, top_logprobs=5
    )
    (entry,) = response.choices[0].logprobs.content
    assert (entry.token, entry.logprob) == ("7", pytest.approx(0, abs=1e-4))
    assert {alternative.logprob for alternative in entry.top_logprobs[1:]} <= {-9999}


@pytest.fixture(scope="module")
def long_context_engine(tokenizer):
    """Its context fits the largest schema, which the prompt includes as a tool's parameters."""
    return ScriptedEngine(tokenizer, max_model_len=10**6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "banana"},
        {"$ref": "#/$defs/missing"},
        {"type": "string", "pattern": "("},
        {"type": "array", "uniqueItems": True},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"$ref": "#"},
        build_reference_chain(6000),  # It overflows the compiler's stack.
    ],
)
def test_a_schema_that_cannot_be_enforced_is_rejected(start_server, long_context_engine, schema):
    client = start_server(engine=long_context_engine)
    messages = build_user_messages("Hi")
    response = client.post(CHAT, messages=messages, stream=True, response_format=build_schema_format(schema))
    assert parse_error(response)["param"] == "response_format"
    parameters = {"properties": {"a": schema}, "required": ["a"]} if "type" in schema else schema
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}
    assert parse_error(client.post(CHAT, messages=messages, tools=[tool]))["param"] == "tools"


@pytest.mark.parametrize("method", ["plain", "ndad"])
def test_a_named_tool_is_called_by_a_model_without_tool_training(real_client, method):
    with real_client.sdk.chat.completions.stream(
        model=f"{real_client.model}:{method}",
        messages=build_user_messages("Describe the sky."),
        tools=[openai.pydantic_function_tool(Sky)],
        tool_choice={"type": "function", "function": {"name": "Sky"}},
        temperature=0,
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Sky)
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)


def test_required_picks_a_tool_and_the_result_can_be_sent_back(real_client):
    messages = build_user_messages("What is the weather in Paris?")
    options = {"tools": TOOLS, "temperature": 0}
    message = real_client.create_chat(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **options
    )
    (call,) = message.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
    messages += [
        message.choices[0].message.to_dict(),
        {"role": "tool", "tool_call_id": call.id, "content": "Sunny"},
    ]
    assert (
        real_client.create_chat(messages=messages, tool_choice="none", max_tokens=4, **options)
        .choices[0]
        .message.content
    )


def test_optional_tools_allow_a_text_response(real_client):
    choice = real_client.create_chat(
        "What is the capital of France?", tools=TOOLS, temperature=0, max_tokens=12
    ).choices[0]
    assert "Paris" in choice.message.content
    assert choice.message.tool_calls is None


def test_the_responses_sdk_parses_a_schema_and_continues_a_conversation(real_client):
    sdk, options = (
        real_client.sdk.responses,
        {"model": real_client.model, "temperature": 0, "max_output_tokens": 30},
    )
    first = sdk.parse(input="Describe the sky.", text_format=Sky, **options)
    assert isinstance(first.output_parsed, Sky)
    with sdk.stream(
        input="What is the capital of France?", previous_response_id=first.id, **options
    ) as stream:
        second = stream.get_final_response()
    assert "Paris" in second.output_text
    assert second.usage.input_tokens > first.usage.total_tokens
