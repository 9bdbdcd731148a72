"""Validates a client's JSON schema and converts it for llguidance."""

import json
from collections.abc import Iterator
from typing import Any

from sharpserve.errors import InvalidRequestError
from sharpserve.server import limits
from sharpserve.server.serialization import Json

# Fixed whitespace keeps a model from emitting newlines indefinitely.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties")
SCHEMA_LIST_KEYWORDS = ("prefixItems", "allOf", "anyOf", "oneOf")


def check_size(value: Any, param: str) -> None:
    if len(json.dumps(value, separators=(",", ":"))) > limits.MAX_SCHEMA_BYTES:
        raise InvalidRequestError(f"{param} is over the limit of {limits.MAX_SCHEMA_BYTES} bytes.", param)
    if _compute_depth(value) > limits.MAX_SCHEMA_DEPTH:
        raise InvalidRequestError(
            f"{param} is nested more than {limits.MAX_SCHEMA_DEPTH} levels deep.", param
        )


def convert_to_lark(schema: Json, *, lenient: bool) -> str:
    """Lark for the JSON that matches `schema`. `lenient` skips keywords that can't be enforced."""
    schema = json.loads(json.dumps(schema))  # A copy, as the response may echo the original.
    nodes = list(iterate_subschemas(schema))
    for node in nodes:
        if is_negated_wildcard(node):
            node.clear()
            node["enum"] = []  # llguidance has no `not`.
    _close_objects(nodes)
    options = _LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def is_negated_wildcard(node: Json) -> bool:
    """Whether `node` matches no value. zod writes `undefined` as `{"not": {}}`."""
    return node.get("not") == {} or node.get("not") is True


def find_oversized_keywords(node: Json) -> list[str]:
    """Keywords with more than `MAX_SCHEMA_BRANCHES` branches. Each branch adds to the time of every mask."""
    counts = {keyword: len(_get_members(node.get(keyword))) for keyword in ("anyOf", "oneOf")}
    if isinstance(properties := node.get("properties"), dict):
        required = {name for name in _get_members(node.get("required")) if isinstance(name, str)}
        counts["properties"] = len(properties.keys() - required)
    return [keyword for keyword, count in counts.items() if count > limits.MAX_SCHEMA_BRANCHES]


def _close_objects(nodes: list[Json]) -> None:
    """Allow only the listed properties unless the schema says otherwise: small models invent keys forever."""
    if any(map(merges_objects, nodes)):
        return  # Closing one of the parts would exclude the properties of the others.
    for node in nodes:
        properties, required = node.get("properties"), node.get("required", [])
        if not isinstance(properties, dict) or not isinstance(required, list) or "minProperties" in node:
            continue
        if properties and all(isinstance(name, str) and name in properties for name in required):
            node.setdefault("additionalProperties", False)


def merges_objects(node: Json) -> bool:
    parts = node.get("allOf")
    combiner_count = len(_COMBINERS.intersection(node)) + ("properties" in node or "required" in node)
    return combiner_count > 1 or (isinstance(parts, list) and len(parts) > 1)


def iterate_subschemas(node: Any) -> Iterator[Json]:
    if not isinstance(node, dict):
        return
    yield node
    children = [node.get("items"), node.get("additionalProperties")]
    for keyword in (*SCHEMA_MAP_KEYWORDS, *SCHEMA_LIST_KEYWORDS, "$defs", "definitions"):
        children += _get_members(node.get(keyword))
    for child in children:
        yield from iterate_subschemas(child)


def _compute_depth(value: Any) -> int:
    return (
        1 + max(map(_compute_depth, _get_members(value)), default=0) if isinstance(value, dict | list) else 0
    )


def _get_members(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []
