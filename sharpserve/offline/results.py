"""What `LLM` returns: the HTTP responses as dataclasses, with slots because a call can return many."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(slots=True)
class PromptTokensDetails:
    cached_tokens: int


@dataclass(slots=True)
class CompletionTokensDetails:
    reasoning_tokens: int


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


@dataclass(slots=True)
class TokenConfidence:
    id: int | None  # None for a token that a stop string truncates.
    token: str
    bytes: list[int]
    logprob: float
    contextual_entropy: float | None
    score: float
    changed: bool


@dataclass(slots=True)
class Confidence:
    score: float
    calibrated: bool
    tokens: list[TokenConfidence]


@dataclass(slots=True)
class Citation:
    start: int
    end: int
    text: str
    document_index: int | None = None
    document_id: str | int | None = None
    message_index: int | None = None  # Without `documents`.


@dataclass(slots=True)
class GroundingSpan:
    start: int
    end: int
    text: str
    score: float
    citations: list[Citation]
    path: str | None = None
    tool_call_index: int | None = None


@dataclass(slots=True)
class Grounding:
    score: float
    calibrated: bool
    spans: list[GroundingSpan]


@dataclass(slots=True)
class TopLogprob:
    token: str
    logprob: float
    bytes: list[int]


@dataclass(slots=True)
class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


@dataclass(slots=True)
class ChatLogprobs:
    content: list[TokenLogprob]
    refusal: None


@dataclass(slots=True)
class FunctionCall:
    name: str
    arguments: str


@dataclass(slots=True)
class ToolCall:
    id: str
    type: Literal["function"]
    function: FunctionCall


@dataclass(slots=True)
class ChatMessage:
    """It can be appended as it is to a conversation for `LLM.chat` or `LLM.score`."""

    role: Literal["assistant"]
    content: str | None
    refusal: str | None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None


@dataclass(slots=True)
class ChatChoice:
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"]
    confidence: Confidence | None = None
    grounding: Grounding | None = None


@dataclass(slots=True)
class ChatCompletion:
    """The response of /v1/chat/completions."""

    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    decoding: dict[str, Any]


@dataclass(slots=True)
class CompletionLogprobs:
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


@dataclass(slots=True)
class CompletionChoice:
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length", "content_filter"]
    confidence: Confidence | None = None


@dataclass(slots=True)
class Completion:
    """The response of /v1/completions."""

    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage
    decoding: dict[str, Any]


@dataclass(slots=True)
class ScoredAnswer(Confidence):
    """The response of /v1/confidence."""

    object: Literal["confidence"]
    model: str
    usage: Usage
    decoding: dict[str, Any]
    grounding: Grounding | None = None
