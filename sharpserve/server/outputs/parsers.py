"""Incrementally splits the text of a chat output into reasoning, content and tool calls."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache

from sharpserve.engine.text.detokenizer import StreamingMatcher
from sharpserve.engine.text.reasoning_formats import THINK_FORMAT, ReasoningFormat
from sharpserve.server import limits
from sharpserve.server.inputs.tool_formats import CALL_ID, ArgumentSyntax, ToolCallFormat
from sharpserve.server.outputs.argument_parsers import (
    ArgumentParser,
    GemmaArgumentParser,
    JsonArgumentParser,
    PythonArgumentParser,
    XmlArgumentParser,
)
from sharpserve.server.outputs.completion_output import CompletionOutput, ToolCallDelta
from sharpserve.server.serialization import generate_id


class Section(Enum):
    """The parts of an output, in order."""

    UNDECIDED = auto()  # So far only whitespace, or a prefix of a marker.
    HEADER = auto()  # Of a message that is neither reasoning nor a call. Its text is dropped.
    REASONING = auto()
    CONTENT = auto()
    TOOL_CALLS = auto()


@dataclass(frozen=True, kw_only=True)
class ParserConfig:
    """What one output may contain."""

    reasoning_format: ReasoningFormat = THINK_FORMAT
    starts_in_reasoning: bool = False  # The template itself wrote the start marker.
    tool_call_format: ToolCallFormat | None = None
    tool_calls_may_follow_text: bool = False
    function_names: frozenset[str] = frozenset()
    # For `ArgumentSyntax.XML`: the result of `find_unquoted_parameters`, by function name.
    unquoted_parameters: Mapping[str, Mapping[str, bool]] = field(default_factory=dict)
    max_tool_calls: int = limits.MAX_TOOL_CALLS  # Later ones are dropped, if no grammar prevented them.
    special_token_markers: dict[int, str] = field(default_factory=dict)  # The detokenizer skips these.


def _build_transitions(config: ParserConfig) -> dict[Section, dict[str, Section]]:
    """For each section, the markers that end it, and the section that follows each marker."""
    reasoning, call_format = config.reasoning_format, config.tool_call_format
    triggers = call_format.build_triggers(config.function_names) if call_format else ()
    call_starts = dict.fromkeys(triggers, Section.TOOL_CALLS)
    starts = dict.fromkeys([reasoning.start, reasoning.start + reasoning.label], Section.REASONING)
    if call_format and call_format.ignored_marker:
        starts[call_format.ignored_marker] = Section.UNDECIDED
    transitions = {
        Section.UNDECIDED: starts | call_starts,
        Section.REASONING: {reasoning.end: Section.UNDECIDED},
        Section.CONTENT: call_starts if config.tool_calls_may_follow_text else {},
    }
    if markers := reasoning.message_markers:
        transitions[Section.UNDECIDED] |= {
            markers.start + markers.role: Section.UNDECIDED,
            markers.start: Section.HEADER,
            reasoning.start: Section.HEADER,
        }
        transitions[Section.HEADER] = {markers.header_end: Section.CONTENT}
        transitions[Section.REASONING] = transitions[Section.CONTENT] = {markers.end: Section.UNDECIDED}
    return transitions


class SectionSplitter:
    """Removes the markers between sections, except that the text of the tool calls includes the trigger."""

    def __init__(self, config: ParserConfig) -> None:
        self._transitions = _build_transitions(config)
        self._has_messages = config.reasoning_format.message_markers is not None
        self._answer_markers = config.reasoning_format.answer_markers
        self._matcher: StreamingMatcher | None = None  # Of the markers that end the current section.
        self._undecided_text = ""
        self._expects_header = False  # Undecided text is the start of a message's header.
        self._strips_whitespace = False  # Whitespace after a marker belongs to it.
        self.section = Section.UNDECIDED
        if config.starts_in_reasoning:
            self._consume_marker("", Section.REASONING)

    def split_text(self, text: str) -> Iterator[tuple[Section, str]]:
        while text:
            if self._strips_whitespace:
                text = text.lstrip()
                self._strips_whitespace = not text
            if self._matcher:
                unmatched, marker, text = self._matcher.scan_text(text)
                yield self.section, unmatched
                if marker:
                    marker = marker.lstrip("\n")
                    text = self._consume_marker(marker, self._transitions[self.section][marker]) + text
            elif self.section is Section.UNDECIDED:
                text = self._detect_section(text)
            else:
                yield self.section, text
                return

    def flush_text(self) -> tuple[Section, str]:
        """The text that was buffered as a possible prefix of a marker."""
        if self._matcher:
            return self.section, self._matcher.pending_text
        is_markup = self._undecided_text.lstrip().startswith(tuple(self._transitions[Section.UNDECIDED]))
        return Section.CONTENT, "" if is_markup or self._expects_header else self._undecided_text

    def expects_token(self, token_text: str) -> bool:
        """Whether a special token can be a part of the markup at this point."""
        markers = self._transitions.get(self.section)
        return markers is None or any(token_text in marker or marker in token_text for marker in markers)

    def _detect_section(self, text: str) -> str:
        text, self._undecided_text = self._undecided_text + text, ""
        start, transitions = text.lstrip(), self._transitions[Section.UNDECIDED]
        if any(marker.startswith(start) and marker != start for marker in transitions):
            self._undecided_text = text
            return ""
        if marker := max(filter(start.startswith, transitions), key=len, default=None):
            return self._consume_marker(marker, transitions[marker]) + start.removeprefix(marker)
        self._enter_section(Section.CONTENT)
        return text

    def _consume_marker(self, marker: str, section: Section) -> str:
        """Returns the part of `marker` that belongs to the text of `section`."""
        if self._answer_markers:  # Without reasoning before them, they are content, such as XML.
            start, end = self._answer_markers
            if self.section is Section.REASONING:
                self._transitions[Section.UNDECIDED][start] = Section.CONTENT
            elif marker == start:
                self._transitions[Section.CONTENT][end] = Section.CONTENT
        self._enter_section(section)
        self._expects_header = self._has_messages
        self._strips_whitespace = section is not Section.TOOL_CALLS
        return marker if section is Section.TOOL_CALLS else ""

    def _enter_section(self, section: Section) -> None:
        self.section = section
        markers = () if section is Section.UNDECIDED else self._transitions.get(section, ())
        # The line breaks before a marker belong to it.
        variants = [newlines + marker for marker in markers for newlines in ("", "\n", "\n\n")]
        self._matcher = StreamingMatcher(variants) if variants else None
        if section is Section.REASONING and not self._has_messages:
            starts = self._transitions[Section.UNDECIDED].items()
            self._transitions[Section.UNDECIDED] = {
                marker: target for marker, target in starts if target is not Section.REASONING
            }


@cache
def _compile_header_pattern(call_format: ToolCallFormat) -> re.Pattern[str]:
    """Group 1 is the function's name. It tolerates the deviations of an output that has no grammar."""
    patterns = {CALL_ID: r"\w*", "arguments": "(?:arguments|parameters)"}

    def build_pattern(texts: Sequence[str]) -> str:
        return "|".join(
            r"\s*".join(patterns.get(word) or re.escape(word) for word in re.findall(r"\w+|\S", text))
            for text in texts
        )

    prefixes = build_pattern([prefix.rpartition("{")[2] for prefix in call_format.prefixes])
    has_braces = call_format.argument_syntax in (ArgumentSyntax.JSON, ArgumentSyntax.GEMMA)
    arguments_start = r"\s*(?=\{)" if has_braces else ""
    return re.compile(
        rf"(?:{prefixes})([\w.:/-]++)\s*(?:{build_pattern(call_format.infixes)}){arguments_start}"
    )


class ToolParser:
    """Parses the tool call section. It streams each call's arguments, and drops the markup around them."""

    def __init__(self, call_format: ToolCallFormat, config: ParserConfig) -> None:
        self._config = config
        self._format = call_format
        self._header_pattern = _compile_header_pattern(call_format)
        self._markup = ""
        self._argument_parser: ArgumentParser | None = None
        self.call_count = 0

    @property
    def is_between_calls(self) -> bool:
        return self._argument_parser is None

    def parse_text(self, text: str) -> Iterator[ToolCallDelta]:
        while text:
            if self._argument_parser is None:
                self._markup += text
                header = self._header_pattern.search(self._markup)
                if (
                    header is None
                    or header[1] not in self._config.function_names
                    or self.call_count == self._config.max_tool_calls
                ):
                    return
                text, self._markup = self._markup[header.end() :], ""
                self._argument_parser = self._create_argument_parser(header[1])
                self.call_count += 1
                yield ToolCallDelta(self.call_count - 1, "", id=generate_id("call_"), name=header[1])
            arguments, remainder = self._argument_parser.parse_text(text)
            if arguments:
                yield ToolCallDelta(self.call_count - 1, arguments)
            if remainder is None:
                return
            text, self._argument_parser = remainder, None

    def get_unparsed_text(self, *, is_truncated: bool) -> str:
        """Text that began like a tool call but did not parse as one, and so is content."""
        markup = "".join(self._markup.split())
        prefixes = ("".join((self._format.opening + prefix).split()) for prefix in self._format.prefixes)
        ends_in_header = is_truncated and any(
            markup.startswith(prefix) or prefix.startswith(markup) for prefix in prefixes
        )
        return "" if self.call_count or ends_in_header else self._markup

    def _create_argument_parser(self, function_name: str) -> ArgumentParser:
        match self._format.argument_syntax:
            case ArgumentSyntax.XML:
                return XmlArgumentParser(self._config.unquoted_parameters[function_name])
            case ArgumentSyntax.GEMMA:
                return GemmaArgumentParser()
            case ArgumentSyntax.PYTHON:
                return PythonArgumentParser()
        return JsonArgumentParser()


class OutputParser:
    def __init__(self, config: ParserConfig) -> None:
        self._special_token_markers = config.special_token_markers
        self._splitter = SectionSplitter(config)
        self._tool_parser = ToolParser(config.tool_call_format, config) if config.tool_call_format else None
        self.reasoning_tokens = 0

    def parse_token(self, token_id: int, text: str, delta: CompletionOutput) -> None:
        was_reasoning = self._splitter.section is Section.REASONING
        for section, part in self._splitter.split_text(text):
            self._append_text(section, part, delta)
        if (marker := self._special_token_markers.get(token_id)) and self._splitter.expects_token(marker):
            for section, part in self._splitter.split_text(marker):
                self._append_text(section, part, delta)
        self.reasoning_tokens += was_reasoning or self._splitter.section is Section.REASONING

    def finalize(self, delta: CompletionOutput) -> None:
        self._append_text(*self._splitter.flush_text(), delta)
        if self._tool_parser and self._splitter.section is Section.TOOL_CALLS:
            delta.text += self._tool_parser.get_unparsed_text(is_truncated=delta.finish_reason == "length")
            if (
                self._tool_parser.call_count
                and self._tool_parser.is_between_calls
                and delta.finish_reason == "stop"
            ):
                delta.finish_reason = "tool_calls"

    def _append_text(self, section: Section, text: str, delta: CompletionOutput) -> None:
        if section is Section.CONTENT:
            delta.text += text
        elif section is Section.REASONING:
            delta.reasoning += text
        elif section is Section.TOOL_CALLS and self._tool_parser:
            delta.add_tool_calls(self._tool_parser.parse_text(text))
