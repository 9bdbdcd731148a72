"""Rewrites a non-strict function's parameters as a well-formed schema in llguidance's keywords.

Whatever is malformed or unsupported is dropped, so the result accepts every value that the original does.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from sharpserve.server.inputs.json_schemas import (
    SCHEMA_LIST_KEYWORDS,
    SCHEMA_MAP_KEYWORDS,
    find_oversized_keywords,
    is_negated_wildcard,
    iterate_subschemas,
)
from sharpserve.server.serialization import Json

# Of two that contradict each other, the earlier is kept.
ASSERTION_KEYWORDS = (
    *("type", "enum", "const", "required", "pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
)
# These are dropped, and can declare properties that `properties` doesn't list.
_PROPERTY_SOURCES = (
    "then",
    "else",
    "dependencies",
    "dependentSchemas",
    "unevaluatedProperties",
    "$dynamicRef",
)
_DEFINITION_PREFIX = "#/$defs/"
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_LOOKAROUND_OPENERS = ("(?=", "(?!", "(?<=", "(?<!")


def normalize_parameters(parameters: Json) -> Json:
    """The result is of type object, and each of its `$ref`s names an entry of its own `$defs`."""
    normalizer = _Normalizer(parameters)
    root = normalizer.normalize(parameters | {"nullable": False}) or {}
    definitions = normalizer.build_definitions()
    return root | {"type": "object", "$defs": definitions}


class _Normalizer:
    def __init__(self, document: Json) -> None:
        self._document = document
        self._anchors = dict(_iterate_anchors(document))
        self._targets: list[Json] = []  # Of references. A target's index is its name in `$defs`.
        self._target_indices: dict[int, int] = {}  # By the target's `id()`.

    def normalize(self, node: Any) -> Any:
        """An object, or False for a schema that matches no value."""
        if not isinstance(node, dict):
            return False if node is False else {}
        if is_negated_wildcard(node):
            return False
        if isinstance(node.get("items"), list):  # A tuple, before draft 2020-12.
            node = node | {"prefixItems": node["items"], "items": node.get("additionalItems")}
        result = _copy_assertions(node)
        for keyword in ("items", "additionalProperties"):
            if isinstance(node.get(keyword), dict | bool):
                result[keyword] = self.normalize(node[keyword])
        for keyword in SCHEMA_MAP_KEYWORDS:
            if isinstance(node.get(keyword), dict):
                result[keyword] = {name: self.normalize(child) for name, child in node[keyword].items()}
        for keyword in SCHEMA_LIST_KEYWORDS:
            if isinstance(node.get(keyword), list) and node[keyword]:
                result[keyword] = list(map(self.normalize, node[keyword]))
        if reference := self._rewrite_reference(node.get("$ref")):
            result["$ref"] = reference
        if any(map(node.get, _PROPERTY_SOURCES)) or (node.get("$ref") and not reference):
            result.setdefault("additionalProperties", True)
        _drop_oversized_keywords(result)
        return {"anyOf": [result, {"type": "null"}]} if node.get("nullable") is True else result

    def build_definitions(self) -> Json:
        # Normalizing a target appends those that it refers to, so a chain of references needs no recursion.
        definitions = {str(index): self.normalize(target) for index, target in enumerate(self._targets)}
        for name in _find_ungrounded_definitions(definitions):
            definitions[name] = {}
        return definitions

    def _rewrite_reference(self, reference: Any) -> str | None:
        target = self._resolve_reference(reference) if isinstance(reference, str) else None
        if not isinstance(target, dict):
            return None
        index = self._target_indices.setdefault(id(target), len(self._targets))
        if index == len(self._targets):
            self._targets.append(target)
        return f"{_DEFINITION_PREFIX}{index}"

    def _resolve_reference(self, reference: str) -> Any:
        base, _, fragment = unquote(reference).partition("#")
        if fragment and not fragment.startswith("/"):
            return self._anchors.get(f"#{fragment}")
        target: Any = self._anchors.get(base) if base else self._document
        try:
            for segment in fragment.split("/")[1:]:
                key = segment.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
        return target


def _iterate_anchors(document: Json) -> Iterator[tuple[str, Json]]:
    for node in iterate_subschemas(document):
        for keyword, prefix in (("$id", ""), ("$anchor", "#")):
            if isinstance(node.get(keyword), str):
                yield prefix + node[keyword], node


def _copy_assertions(node: Json) -> Json:
    assertions = {keyword: node[keyword] for keyword in ASSERTION_KEYWORDS if node.get(keyword) is not None}
    # Some serializers write every unset keyword as null, so `const: null` counts only as the sole null.
    if [keyword for keyword, value in node.items() if value is None and keyword != "default"] == ["const"]:
        assertions["const"] = None
    for keyword, value in assertions.items():
        if keyword.endswith(("Length", "Items", "Properties")) and isinstance(value, float):
            assertions[keyword] = int(value)
    if isinstance(required := assertions.pop("required", None), list):
        assertions["required"] = list(dict.fromkeys(name for name in required if isinstance(name, str)))
    if isinstance(pattern := assertions.get("pattern"), str):
        assertions["pattern"] = _remove_regex_assertions(pattern)
    return assertions


def _remove_regex_assertions(pattern: str) -> str:
    """Remove look-arounds and word boundaries. They consume no text, so every match remains one."""
    kept_tokens = []
    depth = 0  # Of parentheses, from the start of a look-around.
    for token in _REGEX_TOKEN.findall(pattern):
        if depth:
            depth += token.startswith("(") - (token == ")")
        elif token in (*_LOOKAROUND_OPENERS, r"\b", r"\B"):
            depth = int(token in _LOOKAROUND_OPENERS)
            kept_tokens.append("(?:)")  # A quantifier can follow.
        else:
            kept_tokens.append(token)
    return "".join(kept_tokens)


def _drop_oversized_keywords(node: Json) -> None:
    for keyword in find_oversized_keywords(node):
        members = node.pop(keyword)
        node["additionalProperties"] = True
        if keyword == "properties":
            node[keyword] = {name: members[name] for name in node.get("required", ()) if name in members}


def _find_ungrounded_definitions(definitions: Json) -> set[str]:
    """Those that lead to a cycle of references with no object or array in it, where no token is valid."""
    sorter = TopologicalSorter({name: _find_direct_references(node) for name, node in definitions.items()})
    with suppress(CycleError):
        sorter.prepare()
    ungrounded_names = set(definitions)
    while ready_names := sorter.get_ready():
        sorter.done(*ready_names)
        ungrounded_names.difference_update(ready_names)
    return ungrounded_names


def _find_direct_references(node: Any) -> list[str]:
    if not isinstance(node, dict):
        return []
    names = [node["$ref"].removeprefix(_DEFINITION_PREFIX)] if "$ref" in node else []
    parts = (part for keyword in ("allOf", "anyOf", "oneOf") for part in node.get(keyword, ()))
    return names + [name for part in parts for name in _find_direct_references(part)]
