"""Translates a function's schema to Lark, for the argument syntaxes that aren't JSON.

A subschema with a constraint that the translation doesn't cover is generated as JSON, which the parsers of
these syntaxes accept too. So every constraint is enforced.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sharpserve.engine.structured_output.grammar import GrammarError
from sharpserve.server import limits
from sharpserve.server.inputs import json_schemas
from sharpserve.server.inputs.schema_normalization import normalize_parameters
from sharpserve.server.inputs.tool_formats import (
    GEMMA_QUOTE,
    XML_KEY_END,
    XML_KEY_START,
    XML_VALUE_END,
    ArgumentSyntax,
    format_json,
)
from sharpserve.server.serialization import Json

_UNQUOTED_KEY = re.compile(r"[\w.$@-]+")
_MAX_PROPERTIES = 64  # The size of an object's rule is quadratic in its optional properties.
_MAX_ENUM_VALUES = 256
_MAX_REFERENCE_DEPTH = 4  # Also ends the translation of a recursive schema.
_MAX_RULE_BYTES = 2 * limits.MAX_SCHEMA_BYTES  # Each JSON subschema with a `$ref` repeats the `$defs`.
_NULL = {"type": "null"}
_UNSATISFIABLE: tuple[object, ...] = (False, {"enum": []})


class _UnsatisfiableError(Exception):
    """A subschema matches no value. llguidance accepts that only within a larger `%json` schema."""


class _Parameters:
    """The schema in a `%json` expansion, normalized."""

    def __init__(self, expansion: str) -> None:
        schema = json.loads(expansion.removeprefix("%json "))
        self._options = schema["x-guidance"]
        self.root = normalize_parameters(schema)
        self._definitions = self.root.pop("$defs")

    def convert_to_lark(self, node: Json) -> str:
        has_reference = any("$ref" in child for child in json_schemas.iterate_subschemas(node))
        definitions = {"$defs": self._definitions} if has_reference else {}
        return f"%json {json.dumps(node | definitions | {'x-guidance': self._options})}"

    def resolve_reference(self, node: Json) -> Json:
        target = node.keys() == {"$ref"} and self._definitions[node["$ref"].rpartition("/")[2]]
        return target or node

    def split_nullable(self, node: Json) -> tuple[Json, bool]:
        """`node` without its alternative of type null, and whether it had one."""
        node = self.resolve_reference(node)
        if node.keys() == {"anyOf"} and len(node["anyOf"]) == 2 and _NULL in node["anyOf"]:
            other = node["anyOf"][node["anyOf"][0] == _NULL]
            return (self.resolve_reference(other), True) if other else (node, False)
        types = node.get("type")
        if (
            isinstance(types, list)
            and len(types) == 2
            and "null" in types
            and not node.keys() & {"enum", "const"}
        ):
            return node | {"type": types[types[0] == "null"]}, True
        return node, False


def find_unquoted_parameters(expansion: str) -> dict[str, bool]:
    """The parameters whose value is an unquoted string in the XML syntax, and whether each is nullable."""
    parameters = _Parameters(expansion)
    properties = parameters.root.get("properties", {})
    splits = {key: parameters.split_nullable(node) for key, node in properties.items() if node}
    return {
        key: is_nullable for key, (node, is_nullable) in splits.items() if _is_string(node, XML_VALUE_END)
    }


class ArgumentRuleBuilder:
    def __init__(
        self,
        syntax: ArgumentSyntax,
        build_literal: Callable[[str], str],
        is_compilable: Callable[[str], bool],
    ) -> None:
        self._syntax = syntax
        self._build_literal, self._is_compilable = build_literal, is_compilable
        self._rule_names: dict[str, str] = {}  # By expansion.
        self._rule_bytes = 0
        self._literal_rule_names: dict[tuple[int, int], str] = {}  # By a node's `id()` and reference depth.

    @property
    def rules(self) -> dict[str, str]:
        return {name: expansion for expansion, name in self._rule_names.items()}

    def add_arguments(self, expansion: str) -> str:
        """Returns the name of the rule for the arguments that the `%json` `expansion` matches."""
        if self._syntax is ArgumentSyntax.JSON:
            return self._add_rule(expansion)
        parameters = _Parameters(expansion)
        if _is_closed_object(parameters.root):
            with suppress(_UnsatisfiableError):
                return self._add_translated_arguments(parameters)
        rule = self._add_rule(expansion)
        if self._syntax is ArgumentSyntax.GEMMA:
            return rule
        return self._add_rule(f'"**" {rule}' if self._syntax is ArgumentSyntax.PYTHON else f'{rule} "\\n"')

    def _add_translated_arguments(self, parameters: _Parameters) -> str:
        self._literal_rule_names.clear()
        if self._syntax is ArgumentSyntax.GEMMA:
            return self._add_literal(parameters, parameters.root, 0)
        if self._syntax is ArgumentSyntax.PYTHON:
            return self._add_keyword_arguments(parameters)
        members = {
            key: f"{json.dumps(XML_KEY_START + key + XML_KEY_END)} {self._add_xml_value(parameters, node)}"
            for key, node in parameters.root.get("properties", {}).items()
        }
        return self._add_members(members, parameters.root.get("required", []), "")

    def _add_json_value(self, parameters: _Parameters, node: Json) -> str:
        expansion = parameters.convert_to_lark(node)
        if not self._is_compilable(expansion):
            raise _UnsatisfiableError
        return self._add_rule(expansion)

    def _add_xml_value(self, parameters: _Parameters, node: Json) -> str:
        value, is_nullable = parameters.split_nullable(node)
        end = self._build_literal(XML_VALUE_END)
        # Templates render None, True and False as Python does.
        keywords = ["null", "None"] if is_nullable else []
        if _is_string(value, XML_VALUE_END):
            alternatives = [self._add_string(value, XML_VALUE_END)]
        else:
            alternatives = [f"{self._add_json_value(parameters, value)} {end}"]
            keywords += ["True", "False"] if value == {"type": "boolean"} else []
        alternatives += [self._build_literal(keyword + XML_VALUE_END) for keyword in keywords]
        return self._add_rule(f'({" | ".join(alternatives)}) "\\n"')

    def _add_literal(self, parameters: _Parameters, node: Json, reference_depth: int) -> str:
        key = (id(node), reference_depth)
        if key not in self._literal_rule_names:
            self._literal_rule_names[key] = self._add_rule(
                self._translate_literal(parameters, node, reference_depth)
            )
        return self._literal_rule_names[key]

    def _translate_literal(self, parameters: _Parameters, node: Json, reference_depth: int) -> str:
        """A value in the Gemma or the Python syntax."""
        value, is_nullable = parameters.split_nullable(node)
        reference_depth += value is not node
        if reference_depth > _MAX_REFERENCE_DEPTH:
            return self._add_json_value(parameters, node)
        is_python = self._syntax is ArgumentSyntax.PYTHON
        separator = ", " if is_python else ","
        if _is_string(value, GEMMA_QUOTE):
            expansion = (
                self._add_python_string(value)
                if is_python
                else f"{self._build_literal(GEMMA_QUOTE)} {self._add_string(value, GEMMA_QUOTE)}"
            )
        elif _is_closed_object(value):
            properties, members = value.get("properties", {}), {}
            for key in properties if is_python else sorted(properties, key=str.lower):
                label = f'({_quote_python_string(key)}) ": "' if is_python else f'"{key}:"'
                members[key] = f"{label} {self._add_literal(parameters, properties[key], reference_depth)}"
            expansion = f'"{{" {self._add_members(members, value.get("required", []), separator)} "}}"'
        elif _is_unbounded_array(value):
            item = self._add_literal(parameters, value["items"], reference_depth)
            expansion = f'"[" ({item} ("{separator}" {item})*){"" if value.get("minItems") else "?"} "]"'
        else:
            expansion = self._add_json_value(parameters, value)
            expansion += ' | "True" | "False"' if is_python and value == {"type": "boolean"} else ""
        return f'{expansion} | "null" | "None"' if is_nullable else expansion

    def _add_keyword_arguments(self, parameters: _Parameters) -> str:
        members = {
            key: f'"{key}=" {self._add_literal(parameters, node, 0)}'
            for key, node in parameters.root.get("properties", {}).items()
        }
        return self._add_members(members, parameters.root.get("required", []), ", ")

    def _add_python_string(self, node: Json) -> str:
        if values := _get_enum_values(node):
            return self._add_rule(" | ".join(map(_quote_python_string, values)))
        quantifier = "+" if node.get("minLength") else "*"
        strings = (rf"/{quote}([^{quote}\\]|\\[^\n]){quantifier}{quote}/" for quote in "\"'")
        return self._add_rule(" | ".join(strings), "TEXT")

    def _add_string(self, node: Json, terminator: str) -> str:
        """An unescaped string, followed by `terminator`."""
        if values := _get_enum_values(node):
            return self._add_rule(" | ".join(self._build_enum_value(value, terminator) for value in values))
        escaped = re.sub(r"[|/]", r"\\\g<0>", terminator).replace("\n", r"\n")
        text, end = f"(/(?s:.+)/ & ~/(?s:.*){escaped}(?s:.*)/)", self._build_literal(terminator)
        quantifier = "" if node.get("minLength") else "?"
        if end == json.dumps(terminator):  # One terminal, since the lexer is greedy and doesn't backtrack.
            return self._add_rule(f"{text}{quantifier} {end}", "TEXT")
        return self._add_rule(f"{self._add_rule(text, 'TEXT')}{quantifier} {end}")

    def _build_enum_value(self, value: str, terminator: str) -> str:
        end = self._build_literal(terminator)
        if end == json.dumps(terminator):
            return json.dumps(value + terminator, ensure_ascii=False)
        return f"{json.dumps(value, ensure_ascii=False)} {end}" if value else end

    def _add_members(self, members: dict[str, str], required: list[str], separator: str) -> str:
        """Has one alternative for each member that can be the first."""
        rules = [(self._add_rule(member), key in required) for key, member in members.items()]
        literal = json.dumps(separator) if separator else ""
        later_members = [f"({literal} {rule}){'' if is_required else '?'}" for rule, is_required in rules]
        alternatives = []
        for index, (rule, is_required) in enumerate(rules):
            alternatives.append(" ".join([rule, *later_members[index + 1 :]]))
            if is_required:
                return self._add_rule(" | ".join(alternatives))
        return self._add_rule(" | ".join([*alternatives, '""']))

    def _add_rule(self, expansion: str, name_prefix: str = "arguments") -> str:
        """An uppercase `name_prefix` makes it a terminal."""
        self._rule_bytes += 0 if expansion in self._rule_names else len(expansion)
        if self._syntax is not ArgumentSyntax.JSON and self._rule_bytes > _MAX_RULE_BYTES:
            raise GrammarError("it is too large for this model's format of tool calls")
        return self._rule_names.setdefault(expansion, f"{name_prefix}_{len(self._rule_names)}")


def _quote_python_string(text: str) -> str:
    """Lark for the printable `text` as JSON or Python would quote it."""
    literals = dict.fromkeys([format_json(text), repr(text)])
    return " | ".join(map(format_json, literals))


def _get_enum_values(node: Json) -> list[Any]:
    values = [node["const"]] if "const" in node else node.get("enum")
    return values if isinstance(values, list) else []


def _is_string(node: Json, terminator: str) -> bool:
    """Whether `node` is an enum of strings, or a string whose only constraint is a `minLength` up to 1."""
    if node.keys() - {"type"} in ({"enum"}, {"const"}) and node.get("type", "string") == "string":
        values = _get_enum_values(node)
        return 0 < len(values) <= _MAX_ENUM_VALUES and all(
            isinstance(value, str) and value.isprintable() and terminator not in value for value in values
        )
    return (
        node.get("type") == "string"
        and node.keys() <= {"type", "minLength"}
        and node.get("minLength", 0) <= 1
    )


def _is_closed_object(node: Json) -> bool:
    properties = node.get("properties", {})
    return (
        node.get("type") == "object"
        and node.keys() <= {"type", "properties", "required", "additionalProperties"}
        and node.get("additionalProperties", not properties) is False
        and len(properties) <= _MAX_PROPERTIES
        and properties.keys() >= set(node.get("required", ()))
        and all(map(_UNQUOTED_KEY.fullmatch, properties))
        and all(child not in _UNSATISFIABLE for child in properties.values())
    )


def _is_unbounded_array(node: Json) -> bool:
    return (
        node.get("type") == "array"
        and node.keys() <= {"type", "items", "minItems"}
        and bool(node.get("items"))
        and node.get("minItems", 0) <= 1
    )
