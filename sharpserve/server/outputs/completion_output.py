"""The output of one choice, in the form that every renderer takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from sharpserve.confidence.answer_scores import Confidence
from sharpserve.confidence.grounding.citations import PromptAttention
from sharpserve.confidence.grounding.features import Projection
from sharpserve.confidence.trace import TokenStats
from sharpserve.engine.outputs import Logprobs, Token
from sharpserve.server.serialization import Json


@dataclass(slots=True)
class ToolCallDelta:
    """A tool call, or a later delta of one, which has only `arguments`."""

    index: int
    arguments: str
    id: str = ""
    name: str = ""


@dataclass(slots=True)
class CompletionOutput:
    """One choice's output, or a delta of it. A stream renders each delta, and other responses their sum."""

    index: int
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    prompt_token_stats: Sequence[TokenStats] = ()
    prompt_projections: Sequence[Projection] = ()
    prompt_attention: Sequence[PromptAttention] = ()
    activations: Sequence[list[float]] = ()
    finish_reason: str | None = None
    confidence: Confidence | None = None
    spans: list[Json] = field(default_factory=list)
    grounding: Confidence | None = None  # The probability that every span is supported.
    refusal: str | None = None  # The reason for an abstention.

    def add_tool_calls(self, deltas: Iterable[ToolCallDelta]) -> None:
        for delta in deltas:
            if self.tool_calls and self.tool_calls[-1].index == delta.index:
                self.tool_calls[-1].arguments += delta.arguments
            else:
                self.tool_calls.append(replace(delta))

    def extend(self, delta: "CompletionOutput") -> None:
        self.reasoning += delta.reasoning
        self.text += delta.text
        self.add_tool_calls(delta.tool_calls)
        self.tokens += delta.tokens
        self.prompt_logprobs += delta.prompt_logprobs
        self.prompt_token_stats = delta.prompt_token_stats or self.prompt_token_stats
        self.prompt_projections = delta.prompt_projections or self.prompt_projections
        self.prompt_attention = delta.prompt_attention or self.prompt_attention
        self.activations = delta.activations or self.activations
        self.finish_reason = delta.finish_reason
        self.confidence = delta.confidence
        self.spans += delta.spans
        self.grounding = delta.grounding
        self.refusal = delta.refusal


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0

    def serialize(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }
