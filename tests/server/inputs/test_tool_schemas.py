"""A tool that isn't strict accepts any schema. Only the part that can't be enforced is relaxed."""

import copy
import json
import random

import pytest
import torch
from llguidance import LLTokenizer

from sharpserve.engine.structured_output.grammar import GrammarError
from sharpserve.engine.structured_output.schema_validation import build_matcher
from sharpserve.server import limits
from sharpserve.server.inputs.schema_expansions import build_expansions
from sharpserve.server.inputs.structured_output import build_grammar_factory
from sharpserve.server.inputs.tool_formats import HERMES_FORMAT
from sharpserve.server.inputs.tools import ToolConfig
from sharpserve.server.outputs.parsers import ParserConfig
from sharpserve.server.schemas.chat import Function
from tests.support.api_client import (
    CHAT,
    build_reference_chain,
    build_schema_format,
    build_user_messages,
    parse_error,
)
from tests.support.scripted_engine import build_served_model

pytestmark = pytest.mark.slow  # Schemas are validated in a subprocess.

BYTE_TOKENIZER = LLTokenizer("byte")
UNIT = {"enum": ["C", "F"]}
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "id": {"type": "integer"}}}


def is_accepted(expansion, value):
    matcher, text = build_matcher(BYTE_TOKENIZER, f"start: {expansion}"), list(json.dumps(value).encode())
    assert not matcher.is_error(), matcher.get_error()
    return matcher.try_consume_tokens(text) == len(text) and matcher.is_accepting()


def relax_all(schemas):
    return build_expansions(schemas, [False] * len(schemas), "tools", "")


def build_wide_object(property_count):
    properties = {f"field_{index}": {"type": "integer"} for index in range(property_count)}
    return {"type": "object", "properties": properties}


# A property's schema, values that it must accept, and values that it must reject.
CASES = {
    "look-ahead": ({"type": "string", "pattern": "^(?!-)[a-z-]+$"}, ["a-b"], ["A", "a1", 1]),
    "look-behind": ({"type": "string", "pattern": r"^[(a-z]+(?<!(x|\))[)])$"}, ["a("], ["1"]),
    "word boundary": ({"type": "string", "pattern": r"^\bid\d\b$"}, ["id1"], ["id"]),
    "back-reference": ({"type": "string", "pattern": r"^(a)\1$", "maxLength": 2}, ["aa"], ["aaa"]),
    "invalid pattern": ({"type": "string", "pattern": "("}, ["a"], [1]),
    "lexer overflow": ({"type": "string", "pattern": "^(a{1000}){1000}$"}, ["a"], [1]),
    "null required": ({"properties": {"a": UNIT}, "required": None}, [{"a": "C"}, {}], [{"a": 1}]),
    "boolean required": ({"type": "string", "required": True}, ["a"], [1]),
    "null keywords": ({"type": ["string", "null"], "const": None, "enum": None, "items": None}, ["a"], [1]),
    "null const": ({"const": None, "default": None}, [None], [1]),
    "malformed bound": ({"type": "integer", "minimum": "1", "maximum": 5}, [0], [6]),
    "float length": ({"type": "string", "maxLength": 2.0}, ["ab"], ["abc"]),
    "huge bound": ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, [1.5], [-1]),
    "unknown type": ({"type": "str", "enum": ["a"]}, ["a"], ["b"]),
    "enum beside array": ({"type": "array", "items": UNIT, "enum": ["C"]}, [["C"]], ["C", [1]]),
    "empty enum": ({"type": "string", "enum": []}, ["a"], [1]),
    "empty anyOf": ({"anyOf": []}, [1], []),
    "dangling reference": ({"$ref": "#/$defs/missing"}, [1, {"a": []}], []),
    "remote reference": ({"$ref": "https://example.invalid/a.json", "type": "integer"}, [1], ["a"]),
    "reference to a sibling": ({"$ref": "#/properties/unit"}, ["C"], ["K"]),
    "reference to an anchor": ({"$ref": "#flag"}, [True], [1]),
    "reference to itself": ({"$ref": "#/properties/value"}, [1], []),
    "recursion": ({"$ref": "#/$defs/node", "type": "object"}, [{"next": {"id": 1}}], [{"id": "a"}]),
    "recursion with a sibling": ({"$ref": "#", "type": "object"}, [{"unit": "C"}], [1]),
    "zod optional": ({"anyOf": [{"not": {}}, {"enum": ["a", "b"]}]}, ["a", "b"], ["c", 1]),
    "free-form object": ({"type": "object", "properties": {}}, [{"a": [1]}, {}], [1]),
    "nullable": ({"type": "string", "nullable": True}, [None, "a"], [1]),
    "tuple": ({"type": "array", "items": [UNIT], "additionalItems": False}, [["C"]], [[1], ["C", 1]]),
    "conditional": ({"properties": {"a": UNIT}, "then": {"required": ["b"]}}, [{"b": 1}], [{"a": 1}]),
    "overlapping patterns": (
        {"type": "object", "patternProperties": {"^a": {}, "b": {}}, "additionalProperties": False},
        [{"ab": 1}],
        [1],
    ),
    "undeclared required": (
        {"required": ["a"], "type": "object", "additionalProperties": False},
        [{"a": 1}],
        [{}],
    ),
    "too many properties": (build_wide_object(limits.MAX_SCHEMA_BRANCHES + 1), [{"field_1000": 1}], [1]),
}


@pytest.fixture(scope="module")
def expansions_by_case():
    definitions = {"node": NODE, "flag": {"$anchor": "flag", "type": "boolean"}}
    schemas = [
        {"properties": {"value": schema, "unit": UNIT}, "required": ["unit"], "$defs": definitions}
        for schema, _, _ in CASES.values()
    ]
    return dict(zip(CASES, relax_all(schemas), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_only_the_unenforceable_part_of_a_schema_is_relaxed(expansions_by_case, name):
    expansion, (_, valid_values, invalid_values) = expansions_by_case[name], CASES[name]
    for value in valid_values:
        assert is_accepted(expansion, {"value": value, "unit": "C"})
    for value in invalid_values:
        assert not is_accepted(expansion, {"value": value, "unit": "C"})
    assert not is_accepted(expansion, {"unit": "K"})
    assert not is_accepted(expansion, {})


def test_a_recursive_root_and_a_schema_that_crashes_the_compiler_keep_their_other_constraints():
    chain = build_reference_chain(6000)
    properties = {"value": {"$ref": chain.pop("$ref")}, "unit": UNIT}
    crashing, recursive = relax_all(
        [chain | {"properties": properties}, {"$ref": "#/$defs/node", "$defs": {"node": NODE}}]
    )
    assert is_accepted(crashing, {"value": 1, "unit": "C"})
    assert not is_accepted(crashing, {"unit": "K"})
    assert is_accepted(recursive, {"next": {"id": 1}})
    assert not is_accepted(recursive, {"next": {"id": "a"}})


BASE_SCHEMA = {
    "type": "object",
    "properties": {
        "slug": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 8},
        "count": {"anyOf": [{"type": "integer", "minimum": 0}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["slug", "tags"],
    "$defs": {"tag": {"type": "object", "properties": {"name": {"enum": ["a"]}}, "required": ["name"]}},
}
BASE_VALUE = {"slug": "ab", "count": 1, "tags": [{"name": "a"}]}
KEYWORDS = """type enum const required pattern format minLength maxLength minimum exclusiveMaximum multipleOf
minItems maxProperties items prefixItems properties patternProperties additionalProperties allOf anyOf oneOf
not if then $ref $defs $id $schema $anchor nullable uniqueItems propertyNames x-guidance""".split()  # noqa: SIM905
MUTANT_VALUES = [
    *(
        None,
        True,
        False,
        -1,
        0,
        1.5,
        10**30,
        "",
        "a",
        "(?=a)\\1[",
        "object",
        "#",
        "#/$defs/tag",
        "#/required/9",
    ),
    *([], [None], ["a", 1], [[]], [False], [{"$ref": "#"}], [{"type": "string"}, {"type": "integer"}]),
    *({}, {"a": None}, {"not": {}}, {"(": "a"}, {"$ref": "#"}, {"type": "any"}),
]


def get_mutable_nodes(schema):
    properties, tag = schema["properties"], schema["$defs"]["tag"]
    return [*properties.values(), *properties["count"]["anyOf"], tag, tag["properties"]["name"]]


def sample_value(expansion, rng):
    """A random walk that prefers closing bytes. None if the value doesn't end within 300 bytes."""
    matcher, text = build_matcher(BYTE_TOKENIZER, f"start: {expansion}"), bytearray()
    while len(text) < 300:
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        assert not matcher.is_error(), (expansion, text)
        if matcher.is_accepting():
            return json.loads(text)
        allowed = [byte for byte in range(255) if mask >> byte & 1]
        closing = [byte for byte in b'",]}' if byte in allowed]
        text.append(rng.choice(closing if closing and rng.random() < 0.7 else allowed))
        matcher.consume_token(text[-1])
    return None


def test_every_mutated_schema_gives_a_grammar_without_dead_ends():
    rng, schemas = random.Random(0), [copy.deepcopy(BASE_SCHEMA) for _ in range(100)]
    for schema in schemas:
        for node in rng.choices([schema, *get_mutable_nodes(schema)], k=4):
            node[rng.choice(KEYWORDS)] = rng.choice(MUTANT_VALUES)
    values = [sample_value(expansion, rng) for expansion in relax_all(schemas)]
    assert all(isinstance(value, dict | None) for value in values)
    assert values.count(None) < 10


def test_a_malformed_keyword_changes_no_other_constraint():
    rng, schemas = random.Random(0), [copy.deepcopy(BASE_SCHEMA) for _ in range(30)]
    keywords = [keyword for keyword in KEYWORDS if keyword != "const"]
    for schema in schemas:
        for node in rng.choices([schema, *get_mutable_nodes(schema)], k=4):
            keyword = rng.choice(keywords)
            node.setdefault(keyword, rng.choice([None, [] if keyword != "items" else 1, "(?<"]))
    invalid_changes = [
        {"slug": "A"},
        {"slug": "a" * 9},
        {"count": -1},
        {"tags": [{"name": "b"}]},
        {"tags": [{}]},
    ]
    for expansion in relax_all(schemas):
        assert is_accepted(expansion, BASE_VALUE), expansion
        assert not any(is_accepted(expansion, BASE_VALUE | change) for change in invalid_changes), expansion


@pytest.fixture(scope="module")
def model(tokenizer):
    return build_served_model(tokenizer)


def is_call_accepted(model, functions, arguments):
    """Computes the mask for each token of the real vocabulary, as the engine does."""
    tool_config, parser_config = (
        ToolConfig(functions, is_required=True, max_calls=1),
        ParserConfig(tool_call_format=HERMES_FORMAT),
    )
    grammar = build_grammar_factory(model, None, tool_config, parser_config)()
    for token in model.tokenizer.encode(HERMES_FORMAT.format_call(functions[0].name, arguments)):
        grammar.apply_token_bitmask(torch.zeros(model.vocab_size))
        try:
            grammar.advance(token)
        except GrammarError:
            return False
    return True


@pytest.mark.parametrize("parameters", [None, {"type": None, "properties": {}, "required": None}])
def test_a_function_without_parameters_gets_no_arguments(model, parameters):
    functions = [Function(name="ping", parameters=parameters)]
    assert is_call_accepted(model, functions, {})
    assert not is_call_accepted(model, functions, {"a": 1})


def test_a_strict_schema_has_optional_enums_free_form_objects_and_many_optional_properties(model):
    properties = {name: CASES[name][0] for name in ("zod optional", "free-form object")}
    properties["wide"] = build_wide_object(limits.MAX_SCHEMA_BRANCHES)
    functions = [Function(name="save", parameters={"properties": properties}, strict=True)]
    arguments = {"zod optional": "a", "free-form object": {"a": 1}, "wide": {"field_2": 1, "field_999": 2}}
    assert is_call_accepted(model, functions, arguments)
    assert not is_call_accepted(model, functions, {"zod optional": "c"})


def test_too_many_optional_properties_are_a_400_that_names_the_limit(scripted_client):
    response_format = build_schema_format(build_wide_object(limits.MAX_SCHEMA_BRANCHES + 1))
    error = parse_error(
        scripted_client.post(CHAT, messages=build_user_messages("Hi"), response_format=response_format)
    )
    assert f"{limits.MAX_SCHEMA_BRANCHES} optional properties" in error["message"]


def test_schemas_that_only_compile_separately_are_relaxed_from_the_largest(model, monkeypatch):
    compile_grammar = model.grammar_compiler.compile

    def compile_small_grammar(lark):
        if "field_0" in lark:
            raise GrammarError("too large")
        return compile_grammar(lark)

    monkeypatch.setattr(model.grammar_compiler, "compile", compile_small_grammar)
    small = Function(name="small", parameters={"properties": {"unit": UNIT}})
    large = Function(name="large", parameters=build_wide_object(20))
    assert is_call_accepted(model, [large, small], {"field_1": "a"})
    assert not is_call_accepted(model, [small, large], {"unit": "K"})
