"""Parsing and encoding of JSON and server-sent events, and generation of ids."""

import itertools
import re
import secrets
from collections.abc import Sequence
from typing import Any

import pydantic_core

from sharpserve.server import limits
from sharpserve.server.errors import ApiError

Json = dict[str, Any]

SSE_KEEP_ALIVE = ": keep-alive\n\n"
SSE_DONE = "data: [DONE]\n\n"
_STRING_OR_NODE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(?P<node>[{\[:])')


def parse_json(body: bytes) -> Any:
    check_node_count([body], "The body has")
    # The json module accepts NaN, and lone surrogates, which no tokenizer can encode.
    try:
        return pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body isn't valid JSON: {error}.", code="invalid_json") from None


def check_node_count(documents: Sequence[bytes], subject: str, param: str | None = None) -> None:
    """Limits parsing memory: a parsed object, array or key takes up to a hundred times its bytes."""
    upper_bound = sum(document.count(byte) for document in documents for byte in b"{[:")  # Strings included.
    if upper_bound <= limits.MAX_JSON_NODES:
        return
    nodes = (match for document in documents for match in _STRING_OR_NODE.finditer(document) if match["node"])
    if any(itertools.islice(nodes, limits.MAX_JSON_NODES, None)):
        message = f"{subject} more than {limits.MAX_JSON_NODES} objects, arrays and keys."
        raise ApiError(413, message, param=param, code="request_too_large")


def to_json(value: Any) -> str:
    # ASCII only: some clients also split a stream's lines at U+2028 and U+0085.
    return pydantic_core.to_json(value, ensure_ascii=True, inf_nan_mode="null").decode()


def format_sse_event(data: Json) -> str:
    return f"data: {to_json(data)}\n\n"


def generate_id(prefix: str) -> str:
    """Cryptographically random, since a stored response's id grants read access to it."""
    return prefix + secrets.token_hex(16)
