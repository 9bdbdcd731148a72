"""The markers that reasoning models generate around their reasoning."""

from collections.abc import Container
from typing import NamedTuple


class MessageMarkers(NamedTuple):
    """For a format whose output is a series of messages, each with a header that names its channel."""

    start: str  # Precedes `role`. The prompt has both for the first message.
    role: str
    header_end: str
    end: str


class ReasoningFormat(NamedTuple):
    start: str
    end: str
    forced_end: str  # Closes reasoning that the model has not ended.
    separator: str  # Between `end` and the answer.
    empty: str  # A complete section without reasoning, up to `separator`.
    label: str = ""  # Between `start` and the reasoning.
    message_markers: MessageMarkers | None = None
    answer_markers: tuple[str, ...] = ()  # A start and an end, around an answer that follows reasoning.


THINK_FORMAT = ReasoningFormat("<think>", "</think>", "\n</think>", "\n\n", "<think>\n\n</think>")
_GRANITE_FORMAT = THINK_FORMAT._replace(answer_markers=("<response>", "</response>"))
_HARMONY_FINAL = "<|channel|>final<|message|>"
_HARMONY_FORCED_END = f"<|end|><|start|>assistant{_HARMONY_FINAL}"
MISTRAL_THINK_FORMAT = ReasoningFormat("[THINK]", "[/THINK]", "[/THINK]", "", "[THINK][/THINK]")
_FORMATS = (
    THINK_FORMAT,
    MISTRAL_THINK_FORMAT,
    # Gemma 4.
    ReasoningFormat("<|channel>", "<channel|>", "<channel|>", "", "<|channel>thought\n<channel|>", "thought"),
    # GPT-OSS.
    ReasoningFormat(
        "<|channel|>",
        _HARMONY_FINAL,
        _HARMONY_FORCED_END,
        "",
        _HARMONY_FINAL,
        "analysis<|message|>",
        MessageMarkers("<|start|>", "assistant", "<|message|>", "<|end|>"),
    ),
)
MAX_START_LENGTH = max(len(format_.start) for format_ in _FORMATS)


def detect_model_format(template_source: str, added_tokens: Container[str]) -> ReasoningFormat:
    """The format that the chat template mentions, or else the one whose `start` is an added token."""
    matches = (
        format_
        for source in (template_source, added_tokens)
        for format_ in (_GRANITE_FORMAT, *_FORMATS)
        if all(marker in source for marker in (format_.start, *format_.answer_markers))
    )
    return next(matches, THINK_FORMAT)


def find_open_format(prompt: str) -> ReasoningFormat | None:
    text = prompt.rstrip()
    matches = (
        format_ for format_ in _FORMATS if text.endswith((format_.start, format_.start + format_.label))
    )
    return next(matches, None)


def find_starting_format(output: str) -> ReasoningFormat | None:
    return next((format_ for format_ in _FORMATS if output.lstrip().startswith(format_.start)), None)


def skip_reasoning(prompt: str, model_format: ReasoningFormat | None) -> str:
    """Extends `prompt` so that the answer comes next. `model_format` is what the model would start itself."""
    if open_format := find_open_format(prompt):
        return prompt + open_format.forced_end + open_format.separator
    return prompt + model_format.empty + model_format.separator if model_format else prompt
