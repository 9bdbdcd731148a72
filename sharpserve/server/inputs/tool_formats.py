"""Each model family's text format of a tool call. The grammar and the parser are derived from this data."""

import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from sharpserve.server.serialization import Json

CALL_ID = "\0"  # In an infix or a suffix, a placeholder for `CALL_ID_LENGTH` alphanumeric characters.
CALL_ID_LENGTH = 9
XML_KEY_START, XML_KEY_END, XML_VALUE_END = "<parameter=", ">\n", "\n</parameter>"
GEMMA_QUOTE = '<|"|>'


class ArgumentSyntax(Enum):
    JSON = auto()
    XML = auto()  # One element for each parameter. A string is unquoted, and any other value is JSON.
    GEMMA = auto()  # JSON with unquoted, sorted keys, and unescaped strings between two `GEMMA_QUOTE`s.
    PYTHON = auto()  # Keyword arguments with Python or JSON literals, or `**` and a JSON object.


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """A call is a prefix, the function's name, an infix, the arguments and a suffix.

    The model may generate any entry of `prefixes`, `infixes` and `suffixes`. Templates render the first.
    """

    prefixes: tuple[str, ...]
    infixes: tuple[str, ...]
    suffixes: tuple[str, ...] = ("",)
    argument_syntax: ArgumentSyntax = ArgumentSyntax.JSON
    opening: str = ""  # Before the first call.
    separator: str | None = None  # Between two calls. None if an output has at most one.
    closing: str = ""  # After the last call.
    # The start of the first call, which marks it in an output. Without one, the whole header does.
    triggers: tuple[str, ...] = ()
    may_follow_text: bool = True
    ignored_marker: str = ""  # An optional token at the start of an output.
    # For a template that renders tools but not calls: text in its prompt that identifies the format.
    prompt_marker: str = ""
    has_tools_in_system_turn: bool = False  # The template reads them from that turn's `tools`, as JSON.
    renders_text_after_results: bool = False  # The template misplaces the text of a turn that has calls.

    @property
    def markup(self) -> str:
        """A concatenation of all markers, to search for special tokens."""
        quote = GEMMA_QUOTE if self.argument_syntax is ArgumentSyntax.GEMMA else ""
        return "".join([self.opening, *self.prefixes, *self.infixes, *self.suffixes, self.closing, quote])

    def format_calls(self, calls: Sequence[Json]) -> str:
        """`calls` are in the format of chat templates."""
        texts = [self.format_call(**call["function"], call_id=call["id"]) for call in calls]
        separator = "\n" if self.separator is None else self.separator
        return self.opening + separator.join(texts) + self.closing if texts else ""

    def format_call(self, name: str, arguments: Any, call_id: str = "") -> str:
        infix, suffix = (texts[0].replace(CALL_ID, call_id) for texts in (self.infixes, self.suffixes))
        return f"{self.prefixes[0]}{name}{infix}{self._format_arguments(arguments)}{suffix}"

    def build_first_headers(self, name: str) -> list[tuple[str, str]]:
        """Each text that can precede the arguments of the first call, with the trigger that starts it."""
        headers = [
            self.opening + prefix + name + infix
            for prefix, infix in itertools.product(self.prefixes, self.infixes)
        ]
        return [
            (header, next(filter(header.lstrip().startswith, self.triggers), header.rstrip()))
            for header in headers
        ]

    def build_triggers(self, names: Iterable[str]) -> Sequence[str]:
        return self.triggers or [trigger for name in names for _, trigger in self.build_first_headers(name)]

    def _format_arguments(self, arguments: Any) -> str:
        if self.argument_syntax is ArgumentSyntax.GEMMA:
            return _format_gemma_value(arguments)
        if self.argument_syntax is ArgumentSyntax.PYTHON and isinstance(arguments, dict):
            return ", ".join(f"{key}={_format_python_value(value)}" for key, value in arguments.items())
        if self.argument_syntax is ArgumentSyntax.XML and isinstance(arguments, dict):
            return "".join(
                f"{XML_KEY_START}{key}{XML_KEY_END}"
                f"{value if isinstance(value, str) else format_json(value)}{XML_VALUE_END}\n"
                for key, value in arguments.items()
            )
        return format_json(arguments)


def format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _format_python_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_python_value, value))}]"
    return format_json(value) if isinstance(value, str | dict) else repr(value)


def _format_gemma_value(value: Any) -> str:
    match value:
        case str():
            return GEMMA_QUOTE + value + GEMMA_QUOTE
        case list():
            return f"[{','.join(map(_format_gemma_value, value))}]"
        case dict():
            members = (f"{key}:{_format_gemma_value(value[key])}" for key in sorted(value, key=str.lower))
            return f"{{{','.join(members)}}}"
    return format_json(value)


# Qwen, SmolLM3 and Granite 4. Also the fallback for a template that has no supported format.
HERMES_FORMAT = ToolCallFormat(
    prefixes=('<tool_call>\n{"name": "',),
    infixes=('", "arguments": ',),
    suffixes=("}\n</tool_call>",),
    separator="\n",
    triggers=("<tool_call",),  # Without the ">", which can share a token with what follows.
    prompt_marker='<tool_call>\n{"name": ',
)
LLAMA3_FORMAT = ToolCallFormat(
    prefixes=('{"name": "', '{"type": "function", "name": "'),
    infixes=('", "parameters": ', '", "arguments": '),
    suffixes=("}",),
    may_follow_text=False,
    ignored_marker="<|python_tag|>",
)
QWEN3_CODER_FORMAT = ToolCallFormat(
    prefixes=("<tool_call>\n<function=",),
    infixes=(">\n",),
    suffixes=("</function>\n</tool_call>",),
    argument_syntax=ArgumentSyntax.XML,
    separator="\n",
    triggers=("<tool_call",),
)
# Ministral 3 and Devstral.
MISTRAL_FORMAT = ToolCallFormat(
    prefixes=("[TOOL_CALLS]",), infixes=("[ARGS]",), separator="", triggers=("[TOOL_CALLS]",)
)
MISTRAL_SMALL_FORMAT = replace(MISTRAL_FORMAT, infixes=(f"[CALL_ID]{CALL_ID}[ARGS]", "[ARGS]"))
GRANITE3_FORMAT = ToolCallFormat(
    prefixes=('{"name": "',),
    infixes=('", "arguments": ',),
    suffixes=("}",),
    opening="<|tool_call|>[",
    separator=", ",
    closing="]",
    triggers=("<|tool_call|>",),
    prompt_marker="<|tool_call|> followed by a JSON list",
)
MISTRAL_NEMO_FORMAT = replace(
    GRANITE3_FORMAT,
    suffixes=(f', "id": "{CALL_ID}"}}', "}"),
    opening="[TOOL_CALLS][",
    triggers=("[TOOL_CALLS]",),
    prompt_marker="",
)
PHI4_FORMAT = replace(
    GRANITE3_FORMAT, closing="]<|/tool_call|>", prompt_marker="<|/tool|>", has_tools_in_system_turn=True
)
# GPT-OSS. The recipient can precede or follow the channel. The closing <|call|> is an EOS token.
_HARMONY_PREFIXES = (
    " to=functions.",
    "<|channel|>commentary to=functions.",
    "<|channel|>analysis to=functions.",
)
HARMONY_FORMAT = ToolCallFormat(
    prefixes=_HARMONY_PREFIXES,
    infixes=tuple(
        f"{channel}{content_type}<|message|>"
        for channel in ("<|channel|>commentary", "")
        for content_type in (" json", " <|constrain|>json", "")
    ),
    triggers=tuple(map(str.lstrip, _HARMONY_PREFIXES)),
    may_follow_text=False,  # It starts a message of its own.
)
GEMMA4_FORMAT = ToolCallFormat(
    prefixes=("<|tool_call>call:",),
    infixes=("",),
    suffixes=("<tool_call|>",),
    argument_syntax=ArgumentSyntax.GEMMA,
    separator="",
    triggers=("<|tool_call>",),
    renders_text_after_results=True,
)
# Most of its templates render tools but not calls.
LFM2_FORMAT = ToolCallFormat(
    prefixes=("",),
    infixes=("(",),
    suffixes=(")",),
    argument_syntax=ArgumentSyntax.PYTHON,
    opening="<|tool_call_start|>[",
    separator=", ",
    closing="]<|tool_call_end|>",
    triggers=("<|tool_call_start|>",),
    prompt_marker="List of tools: ",
)
TOOL_CALL_FORMATS = (
    HERMES_FORMAT,
    LLAMA3_FORMAT,
    QWEN3_CODER_FORMAT,
    MISTRAL_FORMAT,
    MISTRAL_SMALL_FORMAT,
    MISTRAL_NEMO_FORMAT,
    GRANITE3_FORMAT,
    PHI4_FORMAT,
    HARMONY_FORMAT,
    GEMMA4_FORMAT,
    LFM2_FORMAT,
)
