"""Tool calls and reasoning, as the API reports them. A scripted engine generates the text."""

import copy
import json

import pytest

from sharpserve.server import limits
from tests.support.api_client import (
    CHAT,
    RESPONSES,
    TOOLS,
    WEATHER_FUNCTION,
    build_user_messages,
    format_weather_call,
    join_deltas,
    parse_error,
)
from tests.support.scripted_engine import ScriptedEngine

HISTORY = [
    *build_user_messages("Weather?"),
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {
                "id": name,
                "type": "function",
                "function": {"name": "get_weather", "arguments": f'{{"city":"{name}"}}'},
            }
            for name in ("Paris", "Oslo")
        ],
    },
    {"role": "tool", "tool_call_id": "Paris", "content": "sun"},
    {"role": "tool", "tool_call_id": "Oslo", "content": "snow"},
]


def build_tool_template(call):
    return (
        "TOOLS {{ tools | tojson }}\n{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% for c in m.tool_calls %}" + call + "{% endfor %}\n{% endfor %}"
    )


HERMES_TEMPLATE = build_tool_template("<tool_call>\n{{ c.function | tojson }}\n</tool_call>")
LLAMA3_TEMPLATE = build_tool_template(
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
)


def test_two_streamed_calls_have_their_own_indexes_and_ids(scripted_client):
    scripted_client.engine.script = (
        f"Let me look.\n{format_weather_call('Paris')}\n{format_weather_call('Oslo')}"
    )
    chunks = scripted_client.stream_chat(tools=TOOLS)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    first_deltas = [delta for delta in deltas if delta.id]
    assert [(delta.index, delta.function.name) for delta in first_deltas] == [
        (0, "get_weather"),
        (1, "get_weather"),
    ]
    assert first_deltas[0].id != first_deltas[1].id
    assert len(deltas) > 2
    arguments = ["".join(p.function.arguments for p in deltas if p.index == index) for index in range(2)]
    assert arguments == ['{"city": "Paris"}', '{"city": "Oslo"}']
    assert (join_deltas(chunks), chunks[-1].choices[0].finish_reason) == ("Let me look.", "tool_calls")
    unstreamed = scripted_client.create_chat(tools=TOOLS).choices[0]
    assert [call.function.arguments for call in unstreamed.message.tool_calls] == arguments


def test_a_call_truncated_at_any_token_finishes_with_length_and_leaks_no_markup(scripted_client):
    scripted_client.engine.script = format_weather_call("Paris")
    for max_tokens in range(
        len(scripted_client.tokenize_text("<tool_call")),
        len(scripted_client.tokenize_text(format_weather_call("Paris"))) + 1,
    ):
        choice = scripted_client.create_chat(tools=TOOLS, max_tokens=max_tokens).choices[0]
        assert (choice.finish_reason, choice.message.content or "") == ("length", "")
        for call in choice.message.tool_calls or []:
            assert '{"city": "Paris"}'.startswith(call.function.arguments)


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_markup_is_only_text_when_no_tool_is_available(scripted_client, options):
    scripted_client.engine.script = format_weather_call("Paris")
    choice = scripted_client.create_chat(**options).choices[0]
    assert (choice.message.content, choice.finish_reason) == (format_weather_call("Paris"), "stop")
    assert "get_weather" not in scripted_client.engine.last_prompt


def test_a_template_without_tools_gets_them_and_their_results_as_text(scripted_client):
    scripted_client.create_chat(messages=HISTORY, tools=TOOLS)
    prompt = scripted_client.engine.last_prompt
    assert "Get the weather in a city." in prompt
    assert f"assistant\n{format_weather_call('Paris')}\n{format_weather_call('Oslo')}<|im_end|>" in prompt
    assert "user\n<tool_response>\nsun\n</tool_response>\n<tool_response>\nsnow\n</tool_response>" in prompt


def test_the_description_of_tools_follows_the_system_prompt_and_does_not_contradict_it(scripted_client):
    rules = [{"role": "system", "content": "Always search first."}, {"role": "developer", "content": "Cite."}]
    scripted_client.create_chat(messages=[*rules, *build_user_messages("Hi")], tools=TOOLS)
    prompt = scripted_client.engine.last_prompt
    assert prompt.startswith("<|im_start|>system\nAlways search first.\n\nCite.\n\nFunctions are available")
    assert "never" not in prompt
    assert "knowledge" not in prompt


@pytest.mark.parametrize("max_tool_calls", [0, 1, 2])
def test_max_tool_calls_limits_the_calls_of_a_response(scripted_client, max_tool_calls):
    scripted_client.engine.script = "\n".join([format_weather_call("Oslo")] * 3)
    response = scripted_client.create_response(
        tools=[{"type": "function", **WEATHER_FUNCTION}], max_tool_calls=max_tool_calls
    )
    assert sum(item.type == "function_call" for item in response.output) == max_tool_calls
    assert response.max_tool_calls == max_tool_calls


def test_max_tool_calls_is_in_the_grammar_and_conflicts_with_a_required_call_at_zero(scripted_client):
    body = {"input": "Hi", "tools": [{"type": "function", **WEATHER_FUNCTION}], "tool_choice": "required"}
    scripted_client.post_json(RESPONSES, max_tool_calls=2, **body)
    grammar, call = scripted_client.engine.requests[-1].grammar, format_weather_call("Oslo").encode()
    assert [grammar.accept_bytes(text) for text in (call, b"\n" + call, b"\n" + call)] == [True, True, False]
    assert parse_error(scripted_client.post(RESPONSES, max_tool_calls=0, **body))["param"] == "max_tool_calls"


@pytest.mark.parametrize("call_count", [1, 4])
def test_the_arguments_of_earlier_calls_share_the_limit_on_json_nodes(scripted_client, call_count):
    function = {"name": "f", "arguments": json.dumps([[]] * (limits.MAX_JSON_NODES // call_count))}
    messages = [
        *build_user_messages("Hi"),
        {"role": "assistant", "tool_calls": [{"function": function}] * call_count},
    ]
    assert parse_error(scripted_client.post(CHAT, messages=messages), 413)["param"] == "messages"


def test_a_template_without_a_system_turn_gets_the_tools_in_the_first_message(start_server):
    role_check = "{% if messages[0].role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}"
    client = start_server(template=role_check + "{% for m in messages %}{{ m.content }}{% endfor %}")
    client.create_chat("Weather?", tools=TOOLS)
    assert "get_weather" in client.engine.last_prompt
    assert client.engine.last_prompt.endswith("Weather?")


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (HERMES_TEMPLATE, format_weather_call("Oslo")),
        (LLAMA3_TEMPLATE, '{"name": "get_weather", "parameters": {"city": "Oslo"}}'),
    ],
)
def test_a_template_with_tools_is_used_with_its_own_format(start_server, template, call):
    client = start_server(template=template)
    client.engine.script = call
    (tool_call,) = client.create_chat(messages=HISTORY, tools=TOOLS).choices[0].message.tool_calls
    assert json.loads(tool_call.function.arguments) == {"city": "Oslo"}
    assert client.engine.last_prompt.startswith(f"TOOLS {json.dumps(TOOLS)}\nuser: Weather?")
    assert f"{call}tool: " in client.engine.last_prompt


def test_a_schema_that_the_template_cannot_render_is_described_by_the_server(start_server):
    schema_loop = (
        "{% for tool in tools or [] %}{{ tool.function.parameters.properties.keys() | list }}{% endfor %}"
    )
    client = start_server(template=schema_loop + LLAMA3_TEMPLATE)
    client.create_chat(
        tools=[{"type": "function", "function": {"name": "ping", "parameters": {"properties": None}}}]
    )
    assert '{"name": "ping"' in client.engine.last_prompt
    assert '{"name": "function_name", "parameters": ' in client.engine.last_prompt


def test_allowed_tools_restricts_the_tools(scripted_client):
    tools = [*TOOLS, {"type": "function", "function": {"name": "get_time"}}]
    scripted_client.create_chat(
        tools=tools,
        tool_choice={"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}},
    )
    assert "get_time" in scripted_client.engine.last_prompt
    assert "get_weather" not in scripted_client.engine.last_prompt


def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced_in_full(scripted_client):
    parameters = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    function = {"name": "tag", "parameters": parameters}
    assert (
        scripted_client.create_chat(tools=[{"type": "function", "function": function}])
        .choices[0]
        .message.content
    )
    strict = [{"type": "function", "function": function | {"strict": True}}]
    assert (
        parse_error(scripted_client.post(CHAT, messages=build_user_messages("Hi"), tools=strict))["param"]
        == "tools"
    )


def test_thinking_goes_to_reasoning_content(scripted_client):
    scripted_client.engine.script = "<think>\nTwo and two.\n</think>\n\nFour."
    response, chunks = scripted_client.create_chat(), scripted_client.stream_chat()
    message = response.choices[0].message
    assert (message.reasoning_content, message.content) == ("Two and two.", "Four.")
    assert (join_deltas(chunks, "reasoning_content"), join_deltas(chunks)) == ("Two and two.", "Four.")
    assert 0 < response.usage.completion_tokens_details.reasoning_tokens < response.usage.completion_tokens
    assert scripted_client.create_completion("Hi").choices[0].text == scripted_client.engine.script


def test_thinking_that_the_template_opened_with_markers_that_are_special_tokens(start_server, tokenizer):
    reasoning_tokenizer = copy.deepcopy(tokenizer)
    reasoning_tokenizer.add_tokens(
        ["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=True
    )
    reasoning_tokenizer.chat_template = "{{ messages[-1].content }}<think>\n"
    client = start_server(engine=ScriptedEngine(reasoning_tokenizer))
    client.engine.script = f"Look it up.</think>{format_weather_call('Oslo')}"
    message = client.create_chat(tools=TOOLS, tool_choice="required").choices[0].message
    assert (message.reasoning_content, message.content) == ("Look it up.", None)
    assert message.tool_calls[0].function.arguments == '{"city": "Oslo"}'


def test_the_text_beside_a_tool_call_is_not_dropped(start_server):
    call = "<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
    turn = "{% for c in m.tool_calls %}" + call + "{% else %}{{ m.content }}{% endfor %}"
    client = start_server(template="{{ tools | tojson }}{% for m in messages %}" + turn + "{% endfor %}")
    client.create_chat(
        messages=[HISTORY[0], HISTORY[1] | {"content": "Checking."}, *HISTORY[2:]], tools=TOOLS
    )
    assert "Weather?Checking.<tool_call>" in client.engine.last_prompt


def test_a_template_that_rejects_a_user_turn_after_a_result_gets_the_results_as_text(start_server):
    order_check = "{{ raise_exception('Must alternate') if messages[3:] and messages[-2].role == 'tool' }}"
    client = start_server(template=order_check + HERMES_TEMPLATE)
    client.create_chat(messages=[*HISTORY, *build_user_messages("And Rome?")], tools=TOOLS)
    assert client.engine.last_prompt.startswith(f"TOOLS {json.dumps(TOOLS)}")
    assert "snow\n</tool_response>user: And Rome?" in client.engine.last_prompt


NAMESPACE = {
    "type": "namespace",
    "name": "mcp__sky",
    "description": "Forecasts.",
    "tools": [{"type": "function", **WEATHER_FUNCTION}],
}


def test_a_call_of_a_function_in_a_namespace_carries_the_namespace(scripted_client):
    call_text = format_weather_call("Oslo").replace("get_weather", "mcp__sky.get_weather")
    scripted_client.engine.script = f"{call_text}\n{format_weather_call('Paris')}"
    tools = [NAMESPACE, *NAMESPACE["tools"]]
    response = scripted_client.create_response(tools=tools)
    expected = [("get_weather", "mcp__sky"), ("get_weather", None)]
    assert [(call.name, call.namespace) for call in response.output] == expected
    assert response.tools[0].tools[0].name == "get_weather"
    assert "Forecasts." in scripted_client.engine.last_prompt
    events = scripted_client.stream_response(tools=tools, previous_response_id=response.id)
    items = [event.item for event in events if event.type == "response.output_item.added"]
    assert [(call.name, call.namespace) for call in items] == expected
    assert call_text in scripted_client.engine.last_prompt


def test_a_namespace_has_only_functions_and_they_count_toward_the_limit(scripted_client):
    custom = NAMESPACE | {"tools": [{"type": "custom", "name": "patch"}]}
    error = parse_error(scripted_client.post(RESPONSES, input="Hi", tools=[custom]))
    assert error["param"] == "tools[0].tools[0].type"
    full = NAMESPACE | {
        "tools": [{"type": "function", "name": f"f{index}"} for index in range(limits.MAX_TOOLS)]
    }
    assert (
        parse_error(scripted_client.post(RESPONSES, input="Hi", tools=[full, NAMESPACE]))["param"] == "tools"
    )
