"""Splits an answer into spans: the sentences and list items of prose, or the leaf values of JSON.

Both segmenters decide one character at a time, so the spans don't depend on how a stream is chunked.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Protocol

from pydantic_core import from_json
from sentencex import get_sentence_boundaries

MAX_SPAN_LENGTH = 4096  # A longer sentence or value is split, which bounds the work for each character.
MAX_POINTER_LENGTH = 512

_CJK_TERMINATORS = "\u3002\uff01\uff1f"
_CLOSERS = "\"')]*_`\u00bb\u2019\u201d\u300d\u300f\uff09"
_SENTENCE_END = re.compile(
    rf"([.!?\u2026\u061f\u0964{_CJK_TERMINATORS}])(?:[{re.escape(_CLOSERS)}]|\[\d+\])*(\s*)\Z"
)
_MARKERS = re.compile(r"\s*(?:(?:[-*+>\u2022]|#{1,6})\s+)*(?P<item>(?P<number>\d{1,3})[.)]\s+)?")
_CONTEXT_LENGTH = 80  # The characters before a period that tell an abbreviation from a sentence's end.
_FENCE = "```"


class Span(NamedTuple):
    start: int  # In code points.
    end: int
    text: str
    path: str | None = None  # The JSON Pointer of a leaf value.


class Segmenter(Protocol):
    def add_text(self, text: str) -> Iterator[Span]:
        """Yields the spans that `text` completes."""

    def flush_text(self) -> Iterator[Span]: ...


class ProseSegmenter:
    """A span excludes whitespace and list or heading markers. A fenced code block is one span."""

    def __init__(self) -> None:
        self._pending_text = ""
        self._pending_start = 0
        self._max_item_number = 0

    def add_text(self, text: str) -> Iterator[Span]:
        for character in text:
            if len(self._pending_text) == MAX_SPAN_LENGTH or self._starts_span(character):
                yield from self.flush_text()
            self._pending_text += character

    def flush_text(self) -> Iterator[Span]:
        text, item_number = self._strip_markers()
        if not text:  # A number alone is an answer.
            text, item_number = self._pending_text.lstrip(), 0
        self._max_item_number = max(self._max_item_number, item_number)
        self._pending_start += len(self._pending_text)
        self._pending_text = ""
        start, text = self._pending_start - len(text), text.rstrip()
        if any(map(str.isalnum, text)):
            yield Span(start, start + len(text), text)

    def _starts_span(self, character: str) -> bool:
        text = self._pending_text
        if character.isspace() or not text or text[-1].isalnum():
            return False
        if text.lstrip().startswith(_FENCE) and text.count(_FENCE) == 1:
            return False
        newline_count = text.count("\n", len(text.rstrip()))
        # One line break before a lowercase letter is hard wrapping.
        if newline_count > character.islower():
            return True
        context = text[-_CONTEXT_LENGTH:]
        if not (match := _SENTENCE_END.search(context)) or not self._strip_markers()[0]:
            return False
        terminator, whitespace = match.groups()
        if not whitespace:
            return terminator in _CJK_TERMINATORS and character not in _CLOSERS + _CJK_TERMINATORS
        candidate = f"{context[: match.end(1)]} {character}"
        return bool(get_sentence_boundaries("en", candidate)[-1]["text"].strip() == character)

    def _strip_markers(self) -> tuple[str, int]:
        """The pending text and its item number, or 0. Only a number that fits the list is a marker."""
        match = _MARKERS.match(self._pending_text)
        assert match is not None
        if (number := int(match["number"] or 0)) > self._max_item_number + 1:
            return self._pending_text[match.start("item") :], 0
        return self._pending_text[match.end() :], number


class JsonSegmenter:
    """A string's span excludes its quotes, and keeps its escapes. Invalid JSON raises no error."""

    def __init__(self) -> None:
        self._path: list[str | int] = []  # The current key or index of each open container.
        self._expects_key = self._is_in_string = self._is_escaped = False
        self._pending_text = ""
        self._position = 0

    def add_text(self, text: str) -> Iterator[Span]:
        for character in text:
            if len(self._pending_text) == MAX_SPAN_LENGTH:
                yield from self.flush_text()
            if character == '"' and not self._is_escaped:
                yield from self.flush_text()
                self._is_in_string = not self._is_in_string
            elif self._is_in_string or not (character.isspace() or character in "{}[],:"):
                self._pending_text += character
            else:
                yield from self.flush_text()
                self._update_path(character)
            self._is_escaped = character == "\\" and not self._is_escaped
            self._position += 1

    def flush_text(self) -> Iterator[Span]:
        text, self._pending_text = self._pending_text, ""
        if text and self._expects_key:
            with suppress(ValueError):  # A truncated escape, or a lone surrogate.
                text = from_json(f'"{text}"')
            self._path[-1] = text.replace("~", "~0").replace("/", "~1")
        elif text.strip():
            yield Span(self._position - len(text), self._position, text, self._build_pointer())

    def _build_pointer(self) -> str:
        """Past `MAX_POINTER_LENGTH` it is an ancestor's, or the pointers' total size would be quadratic."""
        pointer = ""
        for part in self._path:
            if len(longer_pointer := f"{pointer}/{part}") > MAX_POINTER_LENGTH:
                break
            pointer = longer_pointer
        return pointer

    def _update_path(self, character: str) -> None:
        if character in "{[":
            self._path.append("" if character == "{" else 0)
        elif character in "}]":
            del self._path[-1:]
        elif character == "," and self._path:
            self._path[-1] = self._path[-1] + 1 if isinstance(self._path[-1], int) else ""
        if not character.isspace():
            self._expects_key = character in "{," and self._path[-1:] == [""]


def segment_prose(text: str) -> list[Span]:
    segmenter = ProseSegmenter()
    return [*segmenter.add_text(text), *segmenter.flush_text()]


def segment_json(text: str) -> list[Span]:
    segmenter = JsonSegmenter()
    return [*segmenter.add_text(text), *segmenter.flush_text()]
