"""Turns JSON schemas into Lark expansions that compile, and relaxes non-strict schemas where necessary."""

import json
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

from sharpserve.engine.structured_output.schema_validation import GrammarValidator, open_validator
from sharpserve.errors import InvalidRequestError
from sharpserve.server import limits
from sharpserve.server.inputs.json_schemas import convert_to_lark, find_oversized_keywords, iterate_subschemas
from sharpserve.server.inputs.schema_normalization import ASSERTION_KEYWORDS, normalize_parameters
from sharpserve.server.serialization import Json

_MAX_RELAXED_CPU_SECONDS = 1.0  # For one compilation. A slower constraint is dropped.

_Constraint = tuple[Json, str, Any]  # A subschema, one of its keywords, and the keyword's value.


def build_expansions(
    schemas: Sequence[Json], strict_flags: Sequence[bool], param: str, cache_salt: str
) -> list[str]:
    """One expansion for each schema. A strict schema that can't be enforced is an error about `param`."""
    entries = list(zip(schemas, strict_flags, strict=True))
    expansions, error = _build_cached_expansions(json.dumps(entries), cache_salt)
    if error:
        raise build_unenforceable_error(param, error)
    return list(expansions)


def build_unenforceable_error(param: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"A schema can't be enforced: {reason}", param)


@lru_cache(maxsize=64)  # Agents send the same tools on every turn.
def _build_cached_expansions(serialized_entries: str, cache_salt: str) -> tuple[list[str], str | None]:
    """`cache_salt` is only a part of the cache key: the time of a hit would confirm another user's schema."""
    entries = json.loads(serialized_entries)
    expansions = [""] * len(entries)
    with open_validator() as validator:
        relaxer = _Relaxer(validator)
        # Strict schemas go first, since relaxing the others can last until the validator's timeout.
        for index, (schema, is_strict) in sorted(enumerate(entries), key=lambda entry: not entry[1][1]):
            expansions[index] = convert_to_lark(
                schema if is_strict else relaxer.relax(schema), lenient=not is_strict
            )
            if is_strict and (error := _find_size_error(schema) or validator.find_error(expansions[index])):
                return [], error
    return expansions, None


def _find_size_error(schema: Json) -> str | None:
    if any(map(find_oversized_keywords, iterate_subschemas(schema))):
        return (
            f"it exceeds the limit of {limits.MAX_SCHEMA_BRANCHES} optional properties in one object, or "
            "alternatives in one anyOf or oneOf"
        )
    return None


class _Relaxer:
    """Removes from a function's parameters only the constraints that prevent compilation."""

    def __init__(self, validator: GrammarValidator) -> None:
        self._validator = validator
        self._find_error = cache(validator.find_error)

    def relax(self, parameters: Json) -> Json:
        schema = normalize_parameters(parameters)
        nodes = list(iterate_subschemas(schema))
        for node in nodes:
            self._relax_locally(node)
        if self._is_compilable(schema):
            return schema
        # What remains are conflicts between subschemas, as in an allOf or beside a recursive $ref.
        constraints = _remove_constraints(nodes)
        schema["type"] = "object"
        if not self._is_compilable(schema):
            return {"type": "object"}
        _restore_constraints(constraints, lambda: self._is_compilable(schema))
        return schema

    def _relax_locally(self, node: Json) -> None:
        """Compile `node` without its subschemas. llguidance would omit an unsatisfiable optional property."""
        shallow_node = {keyword: node[keyword] for keyword in _get_constraint_keywords(node)}
        shallow_node.pop("$ref", None)
        if node.get("additionalProperties") is False:  # Only then can `required` conflict with `properties`.
            shallow_node["properties"] = dict.fromkeys(node.get("properties", ()), True)
        if patterns := node.get("patternProperties"):
            shallow_patterns = {"patternProperties": dict.fromkeys(patterns, True)}
            if self._is_compilable({"type": "object"} | shallow_patterns):
                shallow_node |= shallow_patterns
            else:
                del node["patternProperties"]
                node["additionalProperties"] = shallow_node["additionalProperties"] = True
        constraints = _remove_constraints([shallow_node])
        _restore_constraints(constraints, lambda: self._is_compilable(shallow_node))
        for _, keyword, _ in constraints:
            if keyword not in shallow_node:
                del node[keyword]

    def _is_compilable(self, schema: Json) -> bool:
        if self._validator.has_timed_out:
            return False
        return self._find_error(convert_to_lark(schema, lenient=True), _MAX_RELAXED_CPU_SECONDS) is None


def _get_constraint_keywords(node: Json) -> list[str]:
    """The keywords of `node` that restrict its value and hold no subschema, in order of precedence."""
    keywords = [keyword for keyword in ("$ref", *ASSERTION_KEYWORDS) if keyword in node]
    return keywords + [keyword for keyword in ("items", "additionalProperties") if node.get(keyword) is False]


def _remove_constraints(nodes: list[Json]) -> list[_Constraint]:
    return [
        (node, keyword, node.pop(keyword)) for node in nodes for keyword in _get_constraint_keywords(node)
    ]


def _restore_constraints(constraints: list[_Constraint], is_compilable: Callable[[], bool]) -> None:
    """Restore each constraint that compiles together with the earlier ones. Bisects to find the others."""
    added = [(node, keyword) for node, keyword, _ in constraints if keyword not in node]
    for node, keyword, value in constraints:
        node[keyword] = value
    if not added or is_compilable():
        return
    for node, keyword in added:
        del node[keyword]
    if middle := len(constraints) // 2:
        _restore_constraints(constraints[:middle], is_compilable)
        _restore_constraints(constraints[middle:], is_compilable)
