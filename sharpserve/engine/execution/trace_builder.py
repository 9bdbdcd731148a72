"""Builds one output's trace. Only the answer's freely sampled tokens are scored."""

import itertools

import numpy as np
import torch
from numpy.typing import NDArray

from sharpserve.confidence.passages import has_passage
from sharpserve.confidence.trace import MAX_SCORED_TOKENS, GenerationTrace, ScoredToken, TokenStats
from sharpserve.engine.request import EngineRequest
from sharpserve.engine.served_model import ServedModel
from sharpserve.engine.text.detokenizer import StreamingMatcher, get_token_bytes_table
from sharpserve.engine.text.reasoning_formats import MAX_START_LENGTH, find_open_format, find_starting_format

_MAX_INSPECTED_PROMPT_TOKENS = 2048  # A longer prompt counts as a passage, which bounds the check's time.
_MAX_COMPARED_PROMPT_TOKENS = 48  # About the question, at the end of the prompt.
# Below this log-probability, EOS is attributed to a bias or a high temperature, and not to the model.
_MIN_SAMPLED_EOS_LOGPROB = -7.0
# A supplied answer can be terser than the model's own. Below this, it ends in the middle of a phrase.
_MIN_FORCED_EOS_LOGPROB = -15.0


class TraceBuilder:
    def __init__(self, request: EngineRequest, model: ServedModel) -> None:
        self._request, self._model = request, model
        self._token_bytes = get_token_bytes_table(model.tokenizer)
        self._is_teacher_forced = request.sampling.max_tokens == 0
        self._prompt = (
            request.prompt[: request.logprob_start_len] if self._is_teacher_forced else request.prompt
        )
        self._grammar = request.grammar and request.grammar.copy()  # The sampler's may be some tokens ahead.
        self._tokens: list[int] = []
        self._has_forced_tokens = False
        # Of the scored tokens. Until the answer starts, those are the reasoning's.
        self._token_stats: list[TokenStats] = []
        self._scored_indices: list[int] = []
        self._features: list[NDArray[np.float32]] = []

        self._answer_start: int | None = 0  # An index into `_tokens`. None until the reasoning has ended.
        self._end_matcher: StreamingMatcher | None = None  # Set during the reasoning.
        self._initial_text: str | None = ""  # None once no reasoning can start.
        if reasoning_format := find_open_format(self._decode_tokens(self._prompt[-MAX_START_LENGTH:])):
            self._start_reasoning(reasoning_format.end)

    def add_token(self, token: int, token_stats: TokenStats, features: NDArray[np.float32] | None) -> None:
        self._tokens.append(token)
        if self._answer_start is None or self._initial_text is not None:
            self._track_reasoning(self._decode_tokens([token]))
        if self._grammar:
            is_forced = self._grammar.is_forced(token)
            self._grammar.advance(token)
            if is_forced:
                self._has_forced_tokens = True
                return
        self._token_stats.append(token_stats)
        self._scored_indices.append(len(self._tokens) - 1)
        if features is not None and len(self._features) < MAX_SCORED_TOKENS:
            self._features.append(features.copy())  # A view would keep the whole download alive.

    def build_trace(self, *, has_stop_string: bool, is_steered: bool) -> GenerationTrace:
        token_stats, features = self._token_stats, self._features
        # Unfinished reasoning isn't scored. Fitting still needs the prompt's state, which is the first one.
        if self._answer_start is None and not self._request.return_trace:
            token_stats, features = [], []
        hidden_states, projections = torch.empty(0, len(self._model.detector.layers), 0), None
        if features and self._request.return_trace:
            hidden_states = torch.from_numpy(np.array(features))
        elif features:
            projections = torch.from_numpy(np.array(features))
        answer = [] if self._answer_start is None else self._tokens[self._answer_start :]
        text = str(self._model.tokenizer.decode(answer, skip_special_tokens=True))
        # Without a chat template a model has no end-of-turn token, so a line break ends its answer.
        ends_line = has_stop_string and not self._model.tokenizer.chat_template and text.endswith("\n")
        return GenerationTrace(
            self._tokens,
            text,
            token_stats,
            hidden_states,
            ends_line or self._has_natural_eos(answer),
            projections,
            self._describe_tokens(self._scored_indices[: min(len(token_stats), MAX_SCORED_TOKENS)]),
            is_constrained=self._has_forced_tokens or is_steered,
            has_passage=len(token_stats) <= MAX_SCORED_TOKENS and self._has_passage(text),
        )

    def _describe_tokens(self, indices: list[int]) -> list[ScoredToken]:
        end = self._request.prompt_length or len(self._prompt)  # Fitting appends the reasoning to the prompt.
        prompt_text = self._decode_tokens(
            self._prompt[max(0, end - _MAX_COMPARED_PROMPT_TOKENS) : end]
        ).casefold()
        texts = [
            "" if token in self._token_bytes.special_ids else self._decode_tokens([token])
            for token in map(self._tokens.__getitem__, indices)
        ]
        return [
            ScoredToken(index, text, text.strip().casefold() in prompt_text)
            for index, text in zip(indices, texts, strict=True)
        ]

    def _start_reasoning(self, end_marker: str) -> None:
        self._answer_start, self._initial_text, self._end_matcher = None, None, StreamingMatcher([end_marker])

    def _track_reasoning(self, text: str) -> None:
        if self._initial_text is not None:
            text = (self._initial_text + text).lstrip()
            if (reasoning_format := find_starting_format(text)) is None:
                self._initial_text = text if len(text) < MAX_START_LENGTH else None
                return
            self._start_reasoning(reasoning_format.end)
        if self._end_matcher:
            _, marker, text = self._end_matcher.scan_text(text)
            self._end_matcher = None if marker else self._end_matcher
        if self._end_matcher is None and text.strip():
            self._answer_start = len(self._tokens) - 1
            self._token_stats, self._scored_indices, self._features = [], [], []

    def _has_natural_eos(self, answer: list[int]) -> bool:
        """Whether the answer's only EOS is its last token, and is plausible under the raw logits."""
        eos_token_ids = self._model.eos_token_ids
        if not answer or answer[-1] not in eos_token_ids or not eos_token_ids.isdisjoint(answer[:-1]):
            return False
        min_logprob = _MIN_FORCED_EOS_LOGPROB if self._is_teacher_forced else _MIN_SAMPLED_EOS_LOGPROB
        return self._has_forced_tokens or self._token_stats[-1].logprob >= min_logprob

    def _has_passage(self, answer_text: str) -> bool:
        if len(self._prompt) > _MAX_INSPECTED_PROMPT_TOKENS:
            return True
        runs = itertools.groupby(self._prompt, self._token_bytes.special_ids.__contains__)
        texts = [self._decode_tokens(list(run)) for is_special, run in runs if not is_special]
        return has_passage(texts, answer_text)

    def _decode_tokens(self, tokens: list[int]) -> str:
        return b"".join(map(self._token_bytes.get_bytes, tokens)).decode(errors="replace")
