"""The output parser and the grammars, without HTTP."""

import copy
import itertools
import json
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sharpserve.engine.text.detokenizer import Detokenizer
from sharpserve.server.inputs.structured_output import build_grammar_factory
from sharpserve.server.inputs.tool_formats import HERMES_FORMAT, LLAMA3_FORMAT
from sharpserve.server.inputs.tools import ToolConfig
from sharpserve.server.outputs.completion_output import CompletionOutput
from sharpserve.server.outputs.parsers import OutputParser, ParserConfig
from sharpserve.server.schemas.chat import Function
from tests.support.api_client import WEATHER_FUNCTION, format_weather_call
from tests.support.scripted_engine import build_served_model

WORDS = st.text('ab <>/{}"\\\n', max_size=12).map(lambda text: f"x{text}x") | st.just("")
VALUES = st.recursive(
    st.integers() | WORDS | st.just("</tool_call>"), lambda inner: st.lists(inner, max_size=2)
)
FUNCTIONS = [Function(**WEATHER_FUNCTION), Function(name="get")]
CALLS = {("get", "{}"), ("get_weather", '{"city": "Paris"}'), ("get_weather", '{"city": "Oslo"}')}


def build_parser_config(call_format=HERMES_FORMAT, **options):
    options = {"tool_calls_may_follow_text": call_format.may_follow_text} | options
    return ParserConfig(
        tool_call_format=call_format, function_names=frozenset({"get", "get_weather"}), **options
    )


def parse_texts(texts, config):
    parser, output = OutputParser(config), CompletionOutput(0, finish_reason="stop")
    for text in texts:
        parser.parse_token(0, text, delta=output)
    parser.finalize(delta=output)
    return output


@pytest.mark.slow
@settings(max_examples=200, derandomize=True, deadline=None)
@given(WORDS, WORDS, st.lists(st.dictionaries(WORDS, VALUES, max_size=2), max_size=3), st.randoms())
def test_parsing_does_not_depend_on_token_boundaries(reasoning, content, calls, rng):
    parts = [
        reasoning and f"<think>\n{reasoning}\n</think>",
        content,
        *(HERMES_FORMAT.format_call("get", call) for call in calls),
    ]
    text = "\n".join(filter(None, parts))
    boundaries = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1))), len(text)]
    output = parse_texts(
        [text[start:end] for start, end in itertools.pairwise(boundaries)], build_parser_config()
    )
    assert (output.reasoning, output.text) == (reasoning, content)
    assert [json.loads(call.arguments) for call in output.tool_calls] == calls
    assert output.finish_reason == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize(
    ("text", "call_format"),
    [
        ("  <thin ice", HERMES_FORMAT),
        (" \n", HERMES_FORMAT),
        ("a <think>b</think>", HERMES_FORMAT),
        ("ends with\n<tool_c", HERMES_FORMAT),
        ("see <tool_calls> here", HERMES_FORMAT),
        ('<tool_call>{"name": "unknown", "arguments": {}}</tool_call>', HERMES_FORMAT),
        ('{"name": "Bob", "age": 3}', LLAMA3_FORMAT),
        ('Like so: {"name": "get", "parameters": {}}', LLAMA3_FORMAT),
    ],
)
def test_text_that_resembles_markup_is_kept(text, call_format):
    output = parse_texts(text, build_parser_config(call_format))
    assert (output.text, output.reasoning, output.tool_calls) == (text, "", [])


@pytest.fixture(scope="module", params=["text markers", "token markers"])
def model(request, tokenizer):
    """Markers are ordinary text to SmolLM2, and single tokens to Qwen."""
    if request.param == "token markers":
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return build_served_model(tokenizer)


def sample_outputs(model, start, schema, tool_config, config):
    """Outputs that begin with `start`, and continue with any token that the grammar allows."""
    tokenizer = model.tokenizer
    create_grammar, rng = build_grammar_factory(model, schema, tool_config, config), random.Random(0)
    for _ in range(8):
        grammar, tokens = create_grammar(), tokenizer.encode(start)
        for token in tokens:
            logits = torch.zeros(len(tokenizer))
            grammar.apply_token_bitmask(logits)
            assert logits[token] == 0
            grammar.advance(token)
        while tokens[-1:] != [tokenizer.eos_token_id]:
            logits = torch.zeros(len(tokenizer))
            grammar.apply_token_bitmask(logits)
            tokens.append(int(rng.choice(logits.isfinite().nonzero())))
            grammar.advance(tokens[-1])
            assert len(tokens) < 400
        yield parse_texts(
            map(Detokenizer(tokenizer, [], stop=(), skip_special_tokens=True).add_token, tokens), config
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "is_required", "config"),
    [
        ("", True, build_parser_config()),
        ("", True, build_parser_config(LLAMA3_FORMAT)),
        ("Hm.</think>", True, build_parser_config(starts_in_reasoning=True)),
        ("Sure. <tool_call>", False, build_parser_config()),
        ("<think>Use <tool_call> or not?</think><tool_call>", False, build_parser_config()),
        ('{"name": "get", "parameters":', False, build_parser_config(LLAMA3_FORMAT)),
    ],
)
def test_every_tool_call_that_the_grammar_allows_is_valid(model, start, is_required, config):
    for output in sample_outputs(model, start, None, ToolConfig(FUNCTIONS, is_required, max_calls=2), config):
        assert 1 <= len(output.tool_calls) <= 2
        assert {(call.name, call.arguments) for call in output.tool_calls} <= CALLS
        assert output.finish_reason == "tool_calls"


@pytest.mark.slow
@pytest.mark.parametrize("start", ["[", format_weather_call("Oslo")])
def test_with_a_schema_and_tools_an_output_is_json_or_a_tool_call(model, start):
    tool_config, config = (
        ToolConfig(FUNCTIONS, False, max_calls=1),
        build_parser_config(tool_calls_may_follow_text=False),
    )
    for output in sample_outputs(model, start, {"const": ["<tool_call>"]}, tool_config, config):
        assert (output.text, len(output.tool_calls)) == (('["<tool_call>"]', 0) if start == "[" else ("", 1))


FLAG = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
OTHER = {"type": "object", "properties": {"b": {"const": 1}}, "required": ["b"]}


@pytest.mark.slow
def test_an_object_gets_no_keys_that_its_schema_does_not_list(model):
    schema = {
        "$defs": {"flag": FLAG},
        "type": "array",
        "items": {"$ref": "#/$defs/flag"},
        "minItems": 1,
        "maxItems": 1,
    }
    for output in sample_outputs(model, "", schema, None, ParserConfig()):
        assert json.loads(output.text) in ([{"a": True}], [{"a": False}])


@pytest.mark.slow
def test_all_of_allows_the_keys_of_every_member(model):
    start = '{"a": true, "b": 1}'
    assert next(sample_outputs(model, start, {"allOf": [FLAG, OTHER]}, None, ParserConfig())).text == start
