"""Builds the grammars for `response_format` and tool calls."""

import copy
import itertools
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

from torch import Tensor

from sharpserve.engine.request import Grammar
from sharpserve.engine.served_model import ServedModel
from sharpserve.engine.structured_output.grammar import GrammarCompiler, GrammarError, LarkGrammar
from sharpserve.engine.text.detokenizer import TokenBytesTable, get_token_bytes_table
from sharpserve.errors import InvalidRequestError
from sharpserve.server.inputs import json_schemas
from sharpserve.server.inputs.argument_grammars import ArgumentRuleBuilder
from sharpserve.server.inputs.schema_expansions import build_expansions, build_unenforceable_error
from sharpserve.server.inputs.tool_formats import CALL_ID, CALL_ID_LENGTH, ToolCallFormat
from sharpserve.server.inputs.tools import ToolConfig
from sharpserve.server.outputs.parsers import ParserConfig, Section, SectionSplitter
from sharpserve.server.schemas.chat import Function
from sharpserve.server.serialization import Json

_AFTER_REASONING = frozenset(Section) - {Section.REASONING}


def build_grammar_factory(
    model: ServedModel,
    schema: Json | None,
    tools: ToolConfig | None,
    parser_config: ParserConfig,
    cache_salt: str = "",
) -> Callable[[], Grammar | None]:
    """Compiles the output's constraints. The result creates a grammar in its initial state."""
    if schema is None and tools is None:
        return lambda: None
    # With optional tools and no schema, the output is unconstrained until it contains the trigger of a call.
    after_trigger = schema is None and tools is not None and not tools.is_required
    rules: dict[str, str] = {}
    if schema is not None and not (tools and tools.is_required):
        json_schemas.check_size(schema, "response_format")
        [rules["content"]] = build_expansions([schema], [True], "response_format", cache_salt)
    try:
        compiler = model.grammar_compiler
        lark = _compile_lark(compiler, rules, tools, parser_config, cache_salt, after_trigger)
    except GrammarError as error:
        raise build_unenforceable_error("tools" if tools else "response_format", str(error)) from None

    if not after_trigger and not parser_config.starts_in_reasoning:
        return lambda: compiler.compile(lark)
    table = get_token_bytes_table(model.tokenizer)
    sections = frozenset({Section.TOOL_CALLS}) if after_trigger else _AFTER_REASONING
    return lambda: DeferredGrammar(compiler.compile(lark), sections, parser_config, table)


def build_argument_expansions(tools: ToolConfig, cache_salt: str) -> list[str]:
    """The `%json` expansion of each function's parameters."""
    strict_flags = [bool(function.strict) for function in tools.functions]
    schemas = list(map(_build_arguments_schema, tools.functions))
    return build_expansions(schemas, strict_flags, "tools", cache_salt)


def _compile_lark(
    compiler: GrammarCompiler,
    rules: dict[str, str],
    tools: ToolConfig | None,
    parser_config: ParserConfig,
    cache_salt: str,
    after_trigger: bool,
) -> str:
    """Returns the grammar's text. The compiled grammar stays in the compiler's cache."""
    # Models emit up to two newlines after </think>.
    newlines = r"/\n\n?/?" if parser_config.starts_in_reasoning and not after_trigger else ""
    reasoning_format = parser_config.reasoning_format
    needs_header = reasoning_format.message_markers and not parser_config.starts_in_reasoning
    content_header = compiler.build_literal(reasoning_format.empty) if needs_header else ""

    def compile_rules(rules: dict[str, str]) -> str:
        first_rules = {"content": f"{content_header} content", "calls": "calls"}
        alternatives = " | ".join(expansion for name, expansion in first_rules.items() if name in rules)
        lines = [f"start: {newlines} ({alternatives})", *(f"{name}: {rule}" for name, rule in rules.items())]
        # The compiler's cache key is the grammar's text.
        lark = "\n".join([*lines, f"// {json.dumps(cache_salt)}"])
        compiler.compile(lark)
        return lark

    if not (tools and (call_format := parser_config.tool_call_format)):
        return compile_rules(rules)
    expansions = build_argument_expansions(tools, cache_salt)

    def compile_calls(is_compilable: Callable[[str], bool]) -> str:
        builder = ArgumentRuleBuilder(call_format.argument_syntax, compiler.build_literal, is_compilable)
        return compile_rules(
            rules | _build_call_rules(compiler, builder, tools, expansions, call_format, after_trigger)
        )

    with suppress(GrammarError):
        return compile_calls(
            lambda _: True
        )  # Compiling each subschema separately is slow, and rarely needed.
    is_compilable = cache(compiler.is_compilable)
    relaxable_indices = [index for index, function in enumerate(tools.functions) if not function.strict]
    relaxable_indices.sort(key=lambda index: len(expansions[index]), reverse=True)
    while True:
        try:
            return compile_calls(is_compilable)
        except GrammarError:
            if not relaxable_indices:
                raise
        # Schemas that compile separately can exceed llguidance's limits together. Relax the larger half.
        for _ in range((len(relaxable_indices) + 1) // 2):
            expansions[relaxable_indices.pop(0)] = json_schemas.convert_to_lark(
                {"type": "object"}, lenient=True
            )


def _build_call_rules(
    compiler: GrammarCompiler,
    builder: ArgumentRuleBuilder,
    tools: ToolConfig,
    expansions: list[str],
    call_format: ToolCallFormat,
    after_trigger: bool,
) -> dict[str, str]:
    def build_text(text: str) -> str:
        call_id = f" /[A-Za-z0-9]{{{CALL_ID_LENGTH}}}/ "
        return call_id.join(map(compiler.build_literal, text.split(CALL_ID)))

    def build_first_header(header: str, trigger: str) -> str:
        if not after_trigger:
            return build_text(header)
        # `DeferredGrammar` passes the trigger as plain text, even where the model generated a control token.
        return f"{json.dumps(trigger)} {build_text(header.lstrip().removeprefix(trigger))}"

    def join_alternatives(expansions: Iterable[str]) -> str:
        return "(" + " | ".join(expansion or '""' for expansion in expansions) + ")"

    first_calls, later_calls = [], []
    for function, expansion in zip(tools.functions, expansions, strict=True):
        arguments = builder.add_arguments(expansion)
        headers = itertools.starmap(build_first_header, call_format.build_first_headers(function.name))
        first_calls.append(f"{join_alternatives(headers)} {arguments}")
        names = (build_text(function.name + infix) for infix in call_format.infixes)
        later_calls.append(f"{join_alternatives(names)} {arguments}")
    suffix = join_alternatives(map(build_text, call_format.suffixes))
    calls = f"{join_alternatives(first_calls)} {suffix}"
    if call_format.separator is not None and tools.max_calls > 1:
        prefix = join_alternatives(build_text(call_format.separator + text) for text in call_format.prefixes)
        calls += f" ({prefix} {join_alternatives(later_calls)} {suffix}){{0,{tools.max_calls - 1}}}"
    return {"calls": f"{calls} {build_text(call_format.closing)}", **builder.rules}


def _build_arguments_schema(function: Function) -> Json:
    schema = {"type": "object"} | (function.parameters or {"properties": {}})
    if function.strict and schema["type"] != "object":
        raise InvalidRequestError(f"The parameters of {function.name!r} must be of type object.", "tools")
    # At the root, empty `properties` declare a function without parameters.
    needs_keys = schema.get("required") or schema.get("minProperties") or json_schemas.merges_objects(schema)
    if schema.get("properties") == {} and schema.get("additionalProperties") is None and not needs_keys:
        return schema | {"additionalProperties": False}
    return schema


class DeferredGrammar:
    """A grammar that is inactive until the output reaches one of `sections`."""

    def __init__(
        self,
        grammar: LarkGrammar,
        sections: frozenset[Section],
        parser_config: ParserConfig,
        token_bytes_table: TokenBytesTable,
    ) -> None:
        self._grammar = grammar
        self._sections = sections
        self._token_bytes_table = token_bytes_table
        self._splitter: SectionSplitter | None = SectionSplitter(parser_config)
        self._is_active = False

    def apply_token_bitmask(self, logits: Tensor) -> None:
        if self._is_active:
            self._grammar.apply_token_bitmask(logits)

    def is_forced(self, token: int) -> bool:
        return self._is_active and self._grammar.is_forced(token)

    def advance(self, token: int) -> None:
        if self._is_active:
            self._grammar.advance(token)
        elif splitter := self._splitter:
            # Latin-1 maps each byte to one character, which preserves incomplete UTF-8 sequences.
            parts = list(splitter.split_text(self._token_bytes_table.get_bytes(token).decode("latin-1")))
            if splitter.section in self._sections:
                constrained_text = "".join(text for section, text in parts if section in self._sections)
                self._is_active = self._grammar.accept_bytes(constrained_text.encode("latin-1"))
                self._splitter = None

    def copy(self) -> "DeferredGrammar":
        clone = copy.copy(self)
        clone._grammar, clone._splitter = self._grammar.copy(), copy.deepcopy(self._splitter)
        return clone
