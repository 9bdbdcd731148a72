"""The engine's input: a request and its sampling parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from sharpserve.decoding.base import Method
from sharpserve.engine.backends.attention_weights import AttentionRecorder
from sharpserve.engine.backends.batch import TokenChunk
from sharpserve.engine.outputs import FinishReason, Token


class Grammar(Protocol):
    """The matcher state of one output. It allows EOS only where the output is complete."""

    def apply_token_bitmask(self, logits: Tensor) -> None:
        """Sets the logits of the disallowed tokens to -inf, in place."""

    def is_forced(self, token: int) -> bool:
        """Whether the grammar allows no alternative to the text of `token`, the next token."""

    def advance(self, token: int) -> None: ...

    def copy(self) -> "Grammar": ...


class CheckedSpan(NamedTuple):
    """A scored span of the content. Without `text`, it is tokens that need no check, such as reasoning."""

    start_index: int = 0  # In output tokens.
    end_index: int = 0
    end_offset: int = 0  # In the content's characters.
    text: str = ""
    score: float = 1.0
    can_end_output: bool = True  # False if it introduces the next span, or its last token begins that one.
    is_truncated: bool = False  # By `max_tokens`.

    def ends_after(self, other: "CheckedSpan") -> bool:
        return (self.end_index, self.end_offset) > (other.end_index, other.end_offset)


class SpanChecker(Protocol):
    """Segments and scores one output."""

    def add_token(self, token: Token) -> list[CheckedSpan]:
        """Returns the spans that `token` completes."""

    def finish_output(self, reason: FinishReason) -> list[CheckedSpan]: ...

    def find_quote(self, span: CheckedSpan) -> str:
        """A source sentence that can replace the tokens of `span`, or an empty string."""

    def copy(self) -> "SpanChecker": ...


class AttentionObserver(Protocol):
    """Reads all heads' attention weights at a request's positions, on the engine's thread."""

    first_position: int

    def observe_attention(self, attention: AttentionRecorder, chunk: TokenChunk) -> None:
        """Called after the forward pass of each chunk that reaches `first_position`."""


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = None  # Also limited by `max_model_len`.
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # The number of top log-probabilities to report with each token.


@dataclass(frozen=True, kw_only=True, eq=False)
class EngineRequest:
    """One prompt, and `n` choices that share its prefill."""

    prompt: list[int]
    method: Method
    contrast_prompt: list[int] | None = None  # For a method with `requires_contrast_prompt`.
    # The number of tokens of `prompt` that the method treats as the prompt. The rest is a supplied output.
    prompt_length: int | None = None
    sampling: SamplingParams = SamplingParams()
    n: int = 1
    choice_index: int = 0  # Set by `ParentRequest`. It is mixed into the seed, so that choices differ.
    group_id: str | None = None  # Requests with the same id count as one client in fair scheduling.
    grammar: Grammar | None = None  # In its initial state.
    span_checker: SpanChecker | None = None  # For a method that forks per span. In its initial state.
    logprob_start_len: int | None = None  # Report log-probabilities of the prompt from this index, >= 1.
    continues_prompt: bool = True  # The text continues the prompt's, so a leading space is kept.
    cache_salt: str = ""
    confidence: bool = False  # Score the output. If `max_tokens` is 0, that is prompt[logprob_start_len:].
    return_trace: bool = False  # Return the detector's inputs, with hidden states, in `Finished`.
    grounding: bool = False  # Report the `Projection` of each output token, generated or teacher-forced.
    return_hidden_states: bool = False  # If `max_tokens` is 0: the states behind them, for fitting.
    target_token_id: int | None = None  # Report its `Activations`. Requires `logprob_start_len`.
    attention_observer: AttentionObserver | None = None

    @property
    def prompts(self) -> list[list[int]]:
        return [self.prompt] if self.contrast_prompt is None else [self.prompt, self.contrast_prompt]
