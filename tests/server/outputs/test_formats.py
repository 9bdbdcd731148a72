"""Each family's format of reasoning and tool calls: its template, its grammar and its parser together."""

import itertools
import json
import random
from functools import cache

import jsonschema
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sharpserve.engine.text.detokenizer import Detokenizer
from sharpserve.server.inputs.processor import InputProcessor
from sharpserve.server.inputs.tool_formats import CALL_ID
from sharpserve.server.outputs.completion_output import CompletionOutput
from sharpserve.server.outputs.parsers import OutputParser
from sharpserve.server.schemas.chat import ChatRequest
from tests.support.api_client import build_schema_format, build_user_messages
from tests.support.chat_templates import EOS, FAMILIES, build_byte_tokenizer
from tests.support.scripted_engine import build_served_model

pytestmark = pytest.mark.slow

POINT = {
    "type": "object",
    "properties": {"x": {"type": "number"}, "y": {"type": "string"}},
    "required": ["y"],
}
SCHEMAS = {
    "edit": {
        "type": "object",
        "properties": {
            "count": {"type": "integer", "minimum": 0},
            "flag": {"type": "boolean"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "points": {"type": "array", "items": {"$ref": "#/$defs/point"}},
            "text": {"type": "string"},
            "unit": {"$ref": "#/$defs/unit"},
        },
        "required": ["text"],
        "$defs": {"point": POINT, "unit": {"type": "string", "enum": ["km", "km/h", "12"]}},
    },
    "edit.list": {"type": "object", "properties": {}},
    # These two have constraints that the XML, Gemma and Python syntaxes enforce through JSON.
    "match": {"type": "object", "properties": {"code": {"type": "string", "pattern": "^[0-9]{2}$"}}},
    "map": {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 1},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
STRINGS = st.text('aNn1é😀 <>/|{}[],:"\\\n', max_size=8) | st.sampled_from(
    ["12", "true", "</function>", "nul"]
)
TEXTS = STRINGS.map(lambda text: f"x{text}x") | st.just("")
ARGUMENTS = st.fixed_dictionaries(
    {"text": STRINGS},
    optional={
        "count": st.integers(0, 999),
        "flag": st.booleans(),
        "note": STRINGS | st.none(),
        "points": st.lists(STRINGS.map(lambda text: {"x": -1.5, "y": text}), max_size=2),
        "unit": st.sampled_from(["km", "km/h", "12"]),
    },
).map(lambda arguments: dict(sorted(arguments.items())))
CALLS = st.lists(st.tuples(st.just("edit"), ARGUMENTS) | st.just(("edit.list", {})), max_size=3)
QUESTION = build_user_messages("Go.")


@cache
def get_processor(family):
    return InputProcessor(build_served_model(build_byte_tokenizer(FAMILIES[family]), 2**15), "scripted")


def process_chat(family, **body):
    return get_processor(family).process_chat(ChatRequest(**{"messages": QUESTION, "tools": TOOLS} | body))


def render_prompt(family, messages, **options):
    body = ChatRequest(messages=messages, tools=TOOLS, **options)
    return get_processor(family).render_chat_prompt(body.messages, body)[0]


def build_assistant_turn(calls, content="", reasoning=""):
    tool_calls = [
        {"id": f"call_{index}", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": tool_calls}


def render_output(family, assistant_turn):
    conversation = render_prompt(family, [*QUESTION, assistant_turn], add_generation_prompt=False)
    return conversation.removeprefix(render_prompt(family, QUESTION)).removesuffix(EOS)


def encode_text(family, text):
    return get_processor(family).model.tokenizer.encode(text, add_special_tokens=False)


def parse_output(processed, tokens_and_texts, finish_reason="stop"):
    """Returns the reasoning, the content, the calls and the finish reason."""
    parser, output = OutputParser(processed.parser_config), CompletionOutput(0, finish_reason=finish_reason)
    for token, text in tokens_and_texts:
        parser.parse_token(token, text, output)
    parser.finalize(output)
    parse_arguments = json.loads if finish_reason == "stop" else str
    calls = [(call.name, parse_arguments(call.arguments)) for call in output.tool_calls]
    return output.reasoning, output.text, calls, output.finish_reason


def parse_tokens(family, processed, tokens, finish_reason="stop"):
    detokenizer = Detokenizer(get_processor(family).model.tokenizer, [], stop=(), skip_special_tokens=True)
    return parse_output(processed, [(token, detokenizer.add_token(token)) for token in tokens], finish_reason)


def compute_mask(family, grammar):
    logits = torch.zeros(len(get_processor(family).model.tokenizer))
    grammar.apply_token_bitmask(logits)
    return logits.isfinite()


def advance_grammar(family, grammar, tokens):
    for token in tokens:
        assert compute_mask(family, grammar)[token]
        grammar.advance(token)


def assert_generated_as(family, text, expected, **body):
    """The grammar allows `text`, and it parses as the reasoning, content and calls in `expected`."""
    processed, tokens = process_chat(family, **body), encode_text(family, text + EOS)
    if grammar := processed.requests[0].grammar:
        advance_grammar(family, grammar, tokens)
    assert parse_tokens(family, processed, tokens) == (*expected, "tool_calls" if expected[2] else "stop")


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=20, derandomize=True, deadline=None)
@given(reasoning=TEXTS, content=TEXTS, calls=CALLS, seed=st.integers(0, 999))
def test_a_rendered_turn_is_parsed_back_however_the_stream_is_cut(family, reasoning, content, calls, seed):
    reasoning, calls = (
        reasoning if FAMILIES[family].has_reasoning else "",
        calls[: FAMILIES[family].max_calls],
    )
    content = "" if calls and FAMILIES[family].max_calls == 1 else content
    text = render_output(family, build_assistant_turn(calls, content, reasoning))
    assert_generated_as(family, text, (reasoning, content, calls))
    rng = random.Random(seed)
    boundaries = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1))), len(text)]
    chunks = [(-1, text[start:end]) for start, end in itertools.pairwise(boundaries)]
    assert parse_output(process_chat(family), chunks)[:3] == (reasoning, content, calls)


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_call_that_the_grammar_allows_matches_its_schema(family, tool_choice):
    tokenizer, generator = get_processor(family).model.tokenizer, torch.Generator().manual_seed(0)
    rng = random.Random(0)
    # Tokens that end a value are likelier, so that outputs are short.
    weights = torch.ones(len(tokenizer))
    weights[encode_text(family, "\"']})," + EOS + FAMILIES[family].special_tokens.replace(" ", ""))] = 30
    for name, schema in [*SCHEMAS.items(), *[("edit", SCHEMAS["edit"])] * 3]:
        tools = [tool for tool in TOOLS if tool["function"]["name"] == name]
        processed = process_chat(family, tools=tools, tool_choice=tool_choice, max_tool_calls=2)
        call_format, grammar = processed.parser_config.tool_call_format, processed.requests[0].grammar
        header = rng.choice(call_format.build_first_headers(name))[0].replace(CALL_ID, "call00001")
        tokens = encode_text(family, header if tool_choice == "auto" else "")
        advance_grammar(family, grammar, tokens)
        xml_value_end = encode_text(family, "\n</parameter>")
        while tokens[-1:] != [tokenizer.eos_token_id]:
            mask = compute_mask(family, grammar)
            is_in_xml_string = family == "qwen3_coder" and mask[xml_value_end].all()
            new_tokens = [int(torch.multinomial(weights * mask, 1, generator=generator))]
            if is_in_xml_string and len(tokens) % 4 == 0:
                new_tokens = xml_value_end
            advance_grammar(family, grammar, new_tokens)
            tokens += new_tokens
            assert len(tokens) < 3000
        _, content, calls, finish_reason = parse_tokens(family, processed, tokens)
        assert (content, finish_reason) == ("", "tool_calls")
        for call_name, arguments in calls:
            assert call_name == name
            jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_truncated_output_leaks_no_markup(family):
    reasoning = "Hm." if FAMILIES[family].has_reasoning else ""
    turn = build_assistant_turn([("edit", {"flag": True, "text": "a"})], reasoning=reasoning)
    processed, text = process_chat(family), render_output(family, turn)
    tokens = encode_text(family, text)
    # Llama's header is indistinguishable from content until it is complete.
    for length in range(text.index("{", 1) if family == "llama3" else 0, len(tokens)):
        output = parse_tokens(family, processed, tokens[:length], "length")
        assert reasoning.startswith(output[0].strip())
        assert output[1] == ""
        assert all('{"flag": true, "text": "a"}'.startswith(arguments) for _, arguments in output[2])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "gemma4", "lfm2"])
def test_a_string_argument_is_streamed_before_it_ends(family):
    text = render_output(family, build_assistant_turn([("edit", {"text": "first second"})]))
    tokens = encode_text(family, text[: text.index(" second")])
    assert parse_tokens(family, process_chat(family), tokens, "length")[2] == [("edit", '{"text": "first')]


def build_nested_schema(depth):
    leaf = {"$ref": "#"} if depth == 1 else build_nested_schema(depth - 1)
    return {"type": "object", "properties": {"a": leaf}}


@pytest.mark.parametrize("family", ["qwen3_coder", "gemma4", "lfm2"])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (build_nested_schema(28), {"a": {"a": {}}}),
        ({"properties": {key: {"$ref": "#"} for key in "abcdefghijkl"}}, {"b": {"c": {}}}),
        ({"properties": {"a": {"type": ["string", "null"], "minLength": 1}}}, {"a": None}),
        ({"properties": {"a": {"enum": ["", 'é"']}, "b": {"const": "1"}}}, {"a": 'é"', "b": "1"}),
        ({"properties": {"a": {}, "b": {"type": ["integer", "string"]}}}, {"a": [], "b": 2}),
    ],
)
def test_unusual_schemas_in_a_syntax_that_is_not_json(family, schema, arguments):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    text = render_output(family, build_assistant_turn([("f", arguments)]))
    assert_generated_as(family, text, ("", "", [("f", arguments)]), tools=tools)


EMPTY_RANGE = {"type": "integer", "minimum": 2, "maximum": 1}
CONFLICTING_TYPES = {"allOf": [{"type": "string"}, {"type": "integer"}]}


def is_call_allowed(family, tools, name, arguments_text):
    processed = process_chat(family, tools=tools, tool_choice="required")
    header = processed.parser_config.tool_call_format.build_first_headers(name)[0][0]
    grammar = processed.requests[0].grammar
    advance_grammar(family, grammar, encode_text(family, header))
    return grammar.accept_bytes(arguments_text.encode())


@pytest.mark.parametrize("family", ["qwen3_coder", "gemma4", "lfm2"])
@pytest.mark.parametrize(
    ("schema", "is_strict"),
    [
        (EMPTY_RANGE, True),
        (CONFLICTING_TYPES, False),
        ({"anyOf": [CONFLICTING_TYPES, {"type": "null"}]}, False),
        ({"type": "array", "items": {"not": {}}, "minItems": 1}, True),
        ({"type": "object", "properties": {"b": EMPTY_RANGE}, "required": ["b"]}, True),
    ],
)
def test_an_unsatisfiable_optional_property_relaxes_no_schema(family, schema, is_strict):
    parameters = {"properties": {"unit": {"enum": ["C"]}, "a": schema}}
    tools = [*TOOLS, {"type": "function", "function": {"name": "f", "parameters": parameters}}]
    tools[-1]["function"]["strict"] = is_strict
    calls = [("edit", {"count": 1, "text": "a"})]
    text = render_output(family, build_assistant_turn(calls))
    assert_generated_as(family, text, ("", "", calls), tools=tools)
    prefix = "**" if family == "lfm2" else ""
    assert not is_call_allowed(family, tools, "edit", prefix + '{"count": -1')
    assert is_call_allowed(family, tools, "f", prefix + '{"unit": "C"}')
    assert not is_call_allowed(family, tools, "f", prefix + '{"unit": "K"')


LIST_CALL = [("edit.list", {})]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
COMMENTARY_CALL = "<|channel|>commentary to=functions.edit.list <|constrain|>json<|message|>{}"


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("llama3", '{"type": "function", "name": "edit.list", "parameters": {}}', ("", "", LIST_CALL)),
        ("llama3", '<|python_tag|>{"name": "edit.list", "parameters": {}}', ("", "", LIST_CALL)),
        ("llama3", '{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
        ("llama3", '{"name": "edit", "age": 3}', ("", '{"name": "edit", "age": 3}', [])),
        ("gpt_oss", ANALYSIS + COMMENTARY_CALL, ("Hm.", "", LIST_CALL)),
        (
            "gpt_oss",
            f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{COMMENTARY_CALL}",
            ("Hm.", "Wait.", LIST_CALL),
        ),
        ("gpt_oss", f"{ANALYSIS}<|channel|>final <|constrain|>json<|message|>[1]<|end|>", ("Hm.", "[1]", [])),
        ("gemma4", "<|channel>thought\n<channel|>Yes.<channel|>", ("", "Yes.", [])),
        ("ministral", "[1] is [THINK]first.", ("", "[1] is first.", [])),
        ("mistral_small", "[TOOL_CALLS]edit.list[ARGS]{}", ("", "", LIST_CALL)),
        ("mistral_nemo", '[TOOL_CALLS][{"name": "edit.list", "arguments": {}}]', ("", "", LIST_CALL)),
        ("granite3", '<|tool_call|>[{"name": "edit.list", "arguments": {}}]', ("", "", LIST_CALL)),
        ("phi4", '<|tool_call|>[{"name": "edit.list", "arguments": {}}]<|/tool_call|>', ("", "", LIST_CALL)),
    ],
)
def test_output_that_no_template_renders(family, text, expected):
    assert_generated_as(family, text, expected)


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        (r"""edit(text='it\'s "(a)" \d \u00e9\xe9\n\ux')""", {"text": 'it\'s "(a)" \\d éé\n\\ux'}),
        ("edit(flag=false, note=None, text='a\nb')", {"flag": False, "note": None, "text": "a\nb"}),
        (
            "edit(points=[{'x': 1e3, 'y': ''}], text='', unit='12')",
            {"points": [{"x": 1000, "y": ""}], "text": "", "unit": "12"},
        ),
        ('map(**{"a b": true})', {"a b": True}),
    ],
)
def test_python_literals_are_converted_to_json(call, arguments):
    expected = ("", "", [(call.partition("(")[0], arguments)])
    assert_generated_as("lfm2", f"<|tool_call_start|>[{call}]<|tool_call_end|>", expected)


def test_the_grammar_is_active_after_python_tag():
    grammar = process_chat("llama3").requests[0].grammar
    advance_grammar("llama3", grammar, encode_text("llama3", '<|python_tag|>{"name": "edit", "parameters": '))
    assert compute_mask("llama3", grammar).nonzero().flatten().tolist() == encode_text("llama3", "{")


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.has_reasoning])
def test_reasoning_is_parsed_without_tools(family):
    text = render_output(family, build_assistant_turn([], "Four.", "Two and two."))
    assert_generated_as(family, text, ("Two and two.", "Four.", []), tools=[])


def test_json_output_of_gpt_oss_is_in_the_final_channel():
    body = {"tools": [], "response_format": build_schema_format({"const": [1]})}
    assert_generated_as("gpt_oss", "<|channel|>final<|message|>[1]", ("", "[1]", []), **body)


HISTORY = [
    *QUESTION,
    build_assistant_turn([("edit", {"text": "FIRST"}), ("edit", {"text": "SECOND"})], "PREAMBLE", "REASON"),
    {"role": "tool", "tool_call_id": "call_1", "content": "RESULT_B"},
    {"role": "tool", "tool_call_id": "call_0", "content": "RESULT_A"},
]


@pytest.mark.parametrize("later_turns", [[], build_user_messages("FOLLOW_UP")])
@pytest.mark.parametrize("family", FAMILIES)
def test_no_text_of_a_history_with_parallel_calls_is_lost(family, later_turns):
    prompt = render_prompt(family, HISTORY + later_turns)
    for text in ["A tool.", "FIRST", "SECOND", "PREAMBLE", "RESULT_A", "RESULT_B"]:
        assert prompt.count(text) == (len(TOOLS) if text == "A tool." else 1)
    assert prompt.index("RESULT_A") < prompt.index("RESULT_B")
    assert ("FOLLOW_UP" in prompt) == bool(later_turns)
    assert "Functions are available" not in prompt


def test_results_are_tagged_only_if_the_template_renders_them_as_user_text():
    expected = (
        "<user><tool_response>\nRESULT_A\n</tool_response>\n<tool_response>\nRESULT_B\n</tool_response>"
    )
    assert expected in render_prompt("smollm3", HISTORY)
    assert "tool_response" not in render_prompt("granite3", HISTORY)


def test_a_format_with_one_call_per_turn_gets_each_result_after_its_call():
    prompt = render_prompt("gpt_oss", HISTORY)
    expected_order = ["FIRST", "RESULT_A", "SECOND", "RESULT_B"]
    assert sorted(expected_order, key=prompt.index) == expected_order


def test_mistral_gets_matching_call_ids_of_nine_characters():
    prompt = render_prompt("mistral_small", HISTORY)
    call_id = prompt.split("[CALL_ID]")[1].split("[ARGS]")[0]
    assert (len(call_id), call_id.isalnum()) == (9, True)
    assert f"<tool {call_id}>RESULT_A" in prompt


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "Four.", "reasoning": "Hm."},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Four."}]},
        {
            "content": [
                {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
                {"type": "text", "text": "Four."},
            ]
        },
    ],
)
def test_other_spellings_of_reasoning_content(fields):
    assert render_output("qwen3", {"role": "assistant"} | fields) == "<think>\nHm.\n</think>\n\nFour."


@settings(max_examples=25, deadline=None, derandomize=True)
@given(TEXTS.filter(bool), TEXTS.filter(bool), st.integers(1, 30))
def test_granite_response_markers_are_markup_only_after_reasoning(reasoning, content, chunk_size):
    processed, answer = process_chat("granite3", tools=None), f"<response>{content}</response>"
    cases = {f"<think>{reasoning}</think>{answer}": (reasoning, content), answer: ("", answer)}
    for text, expected in cases.items():
        chunks = [(-1, text[start : start + chunk_size]) for start in range(0, len(text), chunk_size)]
        assert parse_output(processed, chunks)[:2] == expected


@pytest.mark.parametrize(("effort", "expected"), [("low", True), ("none", False), (None, False)])
def test_reasoning_effort_turns_on_granite_thinking(effort, expected):
    assert ("<think>" in render_prompt("granite3", QUESTION, reasoning_effort=effort)) == expected
