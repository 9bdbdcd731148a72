"""Incrementally converts the arguments of one tool call to JSON, from each `ArgumentSyntax`."""

import re
from collections.abc import Mapping
from typing import Protocol

from pydantic_core import from_json

from sharpserve.engine.text.detokenizer import StreamingMatcher
from sharpserve.server.inputs.tool_formats import (
    GEMMA_QUOTE,
    XML_KEY_END,
    XML_KEY_START,
    XML_VALUE_END,
    format_json,
)

_PYTHON_LITERALS = {"None": "null", "True": "true", "False": "false"}
_NULL_LITERALS = ("null", "None")
_XML_TAG = re.compile(rf"{XML_KEY_START}([^>]*){XML_KEY_END}|</function>")
_GEMMA_WORD = r'[^\s{}\[\],:"<]++'
# The delimiter of a string, a complete JSON string, punctuation, or a word and the character that ends it.
_GEMMA_TOKEN = re.compile(
    rf'\s*(?:({re.escape(GEMMA_QUOTE)})|("(?:[^"\\]|\\.)*+")|([{{}}\[\],:])|({_GEMMA_WORD})(?=\s*(\S)))'
)
# A quote, punctuation, or a word and the character that ends it.
_PYTHON_TOKEN = re.compile(r"""\s*(?:(["'])|([{}\[\],:=)]|\*\*)|([^\s{}\[\],:=)"'*]++)(?=\s*(\S)))""")
# In a string: plain text, a quote, a code point, or another escape once it can't become a code point.
_PYTHON_STRING_TOKEN = re.compile(
    r"""([^"'\\]+|["'])|\\(u[\da-fA-F]{4}|x[\da-fA-F]{2})|\\(?![ux][\da-fA-F]*\Z)(.)""", re.DOTALL | re.ASCII
)


class ArgumentParser(Protocol):
    def parse_text(self, text: str) -> tuple[str, str | None]:
        """Returns a delta of JSON, and the text after the arguments. That is None until they have ended."""


class JsonArgumentParser:
    def __init__(self) -> None:
        self._depth = 0  # Of brackets.
        self._in_string = self._is_escaped = False

    def parse_text(self, text: str) -> tuple[str, str | None]:
        for position, character in enumerate(text, start=1):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._is_escaped = character == "\\"
            elif character in "{[":
                self._depth += 1
            elif character in "}]":
                self._depth -= 1
                if not self._depth:
                    return text[:position], text[position:]
        return text, None


class XmlArgumentParser:
    def __init__(self, unquoted_parameters: Mapping[str, bool]) -> None:
        """`unquoted_parameters` maps each parameter that is a string to whether it is nullable."""
        self._unquoted_parameters = unquoted_parameters
        self._json_parser: JsonArgumentParser | None = None  # If the arguments are a JSON object instead.
        self._end_matcher = StreamingMatcher([XML_VALUE_END])
        self._buffer = ""  # An incomplete tag, or the start of a value whose type is undecided.
        self._key: str | None = None  # None between parameters.
        self._has_members = self._in_string = self._in_container = False

    def parse_text(self, text: str) -> tuple[str, str | None]:
        if not self._has_members and (self._buffer + text).lstrip().startswith("{"):
            self._json_parser, self._has_members, text = JsonArgumentParser(), True, text.lstrip()
        if self._json_parser:
            return self._json_parser.parse_text(text)
        delta = ""
        while text:
            if self._key is not None:
                value_text, marker, text = self._end_matcher.scan_text(text)
                delta += self._convert_value(self._key, value_text, is_complete=marker is not None)
                continue
            self._buffer += text
            if not (tag := _XML_TAG.search(self._buffer)):
                break
            text, self._buffer, self._key = self._buffer[tag.end() :], "", tag[1]
            if self._key is None:
                return delta + ("}" if self._has_members else "{}"), text
            delta += f"{', ' if self._has_members else '{'}{format_json(self._key)}: "
            self._has_members = True
        return delta, None

    def _convert_value(self, key: str, text: str, *, is_complete: bool) -> str:
        text, self._buffer, delta = self._buffer + text, "", ""
        if not self._in_string and not self._in_container:
            if (is_nullable := self._unquoted_parameters.get(key)) is None:
                self._in_container = text.startswith(("{", "["))
            elif is_complete:
                self._in_string = not (is_nullable and text in _NULL_LITERALS)
            else:
                self._in_string = not any(literal.startswith(text) for literal in _NULL_LITERALS)
            delta = '"' if self._in_string else ""
        if self._in_string:
            delta += format_json(text)[1 : None if is_complete else -1]
        elif self._in_container:
            delta = text
        elif is_complete:
            delta = _convert_scalar(text)
        else:
            self._buffer = text
        if is_complete:
            self._key, self._in_string, self._in_container = None, False, False
        return delta


class GemmaArgumentParser:
    def __init__(self) -> None:
        self._quote_matcher = StreamingMatcher([GEMMA_QUOTE])
        self._buffer = ""  # An incomplete token.
        self._depth = 0  # Of brackets.
        self._in_string = False

    def parse_text(self, text: str) -> tuple[str, str | None]:
        text, self._buffer, delta = self._buffer + text, "", ""
        while text:
            if self._in_string:
                string_text, quote, text = self._quote_matcher.scan_text(text)
                delta += format_json(string_text)[1 : None if quote else -1]
                self._in_string = not quote
                continue
            if not (token := _GEMMA_TOKEN.match(text)):
                self._buffer = text
                break
            text = text[token.end() :]
            quote, json_string, punctuation, word, next_character = token.groups()
            if word:
                delta += format_json(word) if next_character == ":" else _convert_scalar(word)
            elif punctuation:
                delta += f"{punctuation} " if punctuation in ",:" else punctuation
                self._depth += (punctuation in "{[") - (punctuation in "}]")
                if not self._depth:
                    return delta, text
            else:
                delta += json_string or '"'
                self._in_string = bool(quote)
        return delta, None


class PythonArgumentParser:
    """It consumes the call's closing parenthesis."""

    def __init__(self) -> None:
        self._buffer = ""  # An incomplete token.
        self._quote: str | None = None  # That opened the current string.
        self._closing: str | None = None  # What ends the JSON. None until the first token.

    def parse_text(self, text: str) -> tuple[str, str | None]:
        text, position, delta = self._buffer + text, 0, ""
        while token := (_PYTHON_STRING_TOKEN if self._quote else _PYTHON_TOKEN).match(text, position):
            position = token.end()
            if self._quote:
                delta += self._convert_string_token(*token.groups())
                continue
            quote, punctuation, word, next_character = token.groups()
            if self._closing is None:
                opening, self._closing = ("", "") if punctuation == "**" else ("{", "}")
                delta += opening
            if punctuation == ")":
                return delta + self._closing, text[position:]
            if quote:
                delta, self._quote = delta + '"', quote
            elif word:
                delta += format_json(word) if next_character in "=:" else _convert_scalar(word)
            else:
                delta += {"=": ": ", ":": ": ", ",": ", ", "**": ""}.get(punctuation, punctuation)
        self._buffer = text[position:]
        return delta, None

    def _convert_string_token(self, text: str | None, code_point: str | None, escaped: str) -> str:
        if text == self._quote:
            self._quote = None
            return '"'
        if code_point:
            return "\\u" + code_point[1:].zfill(4)
        if text is None:
            if escaped in '"\\/bfnrt':
                return "\\" + escaped
            text = escaped if escaped == "'" else "\\" + escaped  # Python keeps an unknown escape.
        return format_json(text)[1:-1]


def _convert_scalar(text: str) -> str:
    """Text that is neither JSON nor one of `_PYTHON_LITERALS` becomes a string."""
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return _PYTHON_LITERALS.get(text) or format_json(text)
    return text
