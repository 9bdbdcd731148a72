"""One request's choices while the engine generates them, as a single stream of `CompletionOutput` deltas."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from sharpserve.confidence.answer_scores import Confidence
from sharpserve.engine.client.base import EngineClient
from sharpserve.engine.outputs import Activations, Event, Finished, OutputCallback, PromptLogprobs, Token
from sharpserve.engine.request import EngineRequest
from sharpserve.server import limits
from sharpserve.server.errors import ApiError
from sharpserve.server.inputs.processor import ProcessedRequest
from sharpserve.server.metrics import MethodMetrics
from sharpserve.server.outputs.completion_output import CompletionOutput, Usage
from sharpserve.server.outputs.confidence import build_abstention, meets_threshold
from sharpserve.server.outputs.grounding import SpanScorer
from sharpserve.server.outputs.parsers import OutputParser
from sharpserve.server.serialization import Json


class Renderer(Protocol):
    def render_response(self, outputs: list[CompletionOutput]) -> Json:
        """The body of a response that isn't streamed, from the complete output of each choice."""


@dataclass(slots=True)
class _Choice:
    index: int
    request: EngineRequest
    parser: OutputParser | None
    span_scorer: SpanScorer | None
    buffered_output: CompletionOutput  # Sent only once the choice has met `min_confidence`.
    last_token_time: float | None = None
    is_finished: bool = False
    pending_tokens: list[Token] | None = None  # Its last pending entry, if more tokens may be merged into it.


class Generation:
    """Buffers the engine's events until they are drained. It is used by one thread at a time."""

    def __init__(
        self,
        processed_request: ProcessedRequest,
        engine: EngineClient,
        metrics: MethodMetrics | None = None,
        arrival_time: float = 0.0,
    ) -> None:
        requests, config = processed_request.requests, processed_request.parser_config
        self.processed_request = processed_request
        self.usage = Usage(sum(len(request.prompt) for request in requests))
        self.choice_requests = [request for request in requests for _ in range(request.n)]  # By choice index.
        self.choice_count = self._unfinished_count = len(self.choice_requests)
        self._engine = engine
        self._metrics = metrics
        self._arrival_time = arrival_time
        grounding, table = processed_request.grounding, processed_request.token_bytes_table
        self._choices = [
            _Choice(
                index,
                request,
                OutputParser(config) if config else None,
                SpanScorer(grounding, table) if grounding and config else None,
                CompletionOutput(index),
            )
            for index, request in enumerate(self.choice_requests)
        ]
        self._pending_outputs: list[tuple[_Choice, list[Token] | Event]] = []
        self._pending_token_count = 0
        self._ready = asyncio.Event()
        self._error: ApiError | None = None
        self._is_streaming = False

    @property
    def is_running(self) -> bool:
        """False once every choice has finished, or one has failed."""
        return bool(self._unfinished_count) and self._error is None

    @property
    def is_finished(self) -> bool:
        """Whether it has succeeded, and all of its deltas have been drained."""
        return not self._unfinished_count and not self._pending_outputs and self._error is None

    def start(self, dispatch_event: Callable[[OutputCallback, Event], None], *, is_streaming: bool) -> None:
        """The engine calls `dispatch_event(callback, event)`, which decides on the callback's thread."""
        self._is_streaming = is_streaming
        for index, request in enumerate(self.processed_request.requests):
            choices = self._choices[index * request.n : (index + 1) * request.n]
            self._engine.add_request(request, partial(dispatch_event, partial(self._on_output, choices)))

    def abort(self, error: ApiError) -> None:
        """Unless every choice has finished, aborts the engine's requests, and the reader gets `error`."""
        if self.is_running:
            self._set_error(error)

    def wake_reader(self) -> None:
        """Makes `wait_for_output` return, even if no output is pending."""
        self._ready.set()

    async def wait_for_output(self) -> None:
        await self._ready.wait()
        self._ready.clear()

    def drain_deltas(self) -> Iterator[CompletionOutput]:
        """Each choice's consecutive tokens are merged. `usage` includes the last delta that was yielded."""
        entries, self._pending_outputs, self._pending_token_count = self._pending_outputs, [], 0
        min_confidence = self.processed_request.min_confidence
        for choice, entry in entries:
            choice.pending_tokens = None
            deltas = (
                _merge_tokens(choice, entry)
                if isinstance(entry, list)
                else [self._build_delta(choice, entry)]
            )
            for delta in deltas:
                self.usage.completion_tokens += len(delta.tokens)
                if self._metrics and (delta.spans or delta.grounding):
                    self._record_grounding(self._metrics, delta)
                if min_confidence is None:
                    yield delta
                    continue
                output = choice.buffered_output
                output.extend(delta)
                if delta.finish_reason:
                    yield (
                        build_abstention(output, min_confidence)
                        if self._should_abstain(delta.grounding or delta.confidence)
                        else output
                    )
        if self._error:
            raise self._error

    def collect_outputs(self) -> list[CompletionOutput]:
        """The complete output of each choice. Call it once `is_running` is False."""
        outputs = [CompletionOutput(index) for index in range(self.choice_count)]
        for delta in self.drain_deltas():
            outputs[delta.index].extend(delta)
        return outputs

    def _should_abstain(self, confidence: Confidence | None) -> bool:
        min_confidence = self.processed_request.min_confidence
        return min_confidence is not None and not meets_threshold(confidence, min_confidence)

    def _record_grounding(self, metrics: MethodMetrics, delta: CompletionOutput) -> None:
        assert self.processed_request.grounding is not None
        threshold = self.processed_request.grounding.detector.span_threshold
        for span in delta.spans:
            metrics.record_span(span["score"], is_unsupported=span["score"] < threshold)
        if delta.refusal or (delta.grounding and self._should_abstain(delta.grounding)):
            metrics.record_abstention()

    def _on_output(self, choices: list[_Choice], event: Event) -> None:
        """`choices` are those of one prompt."""
        if isinstance(event, Token):
            self._on_token(choices[event.choice_index], event)
            return
        if isinstance(event, Finished):
            # A failure outside the engine ends all choices with one event.
            choices = choices if event.is_last else [choices[event.choice_index]]
        for choice in choices:
            if choice.is_finished:
                continue
            if isinstance(event, Finished):
                self._on_finish(choice, event)
            if self._error is None:
                choice.pending_tokens = None
                self._pending_outputs.append((choice, event))
                self._ready.set()

    def _on_token(self, choice: _Choice, token: Token) -> None:
        if self._metrics:
            previous_time, choice.last_token_time = choice.last_token_time, token.time
            latency = token.time - (previous_time or self._arrival_time)
            self._metrics.record_token(token, latency, is_first=previous_time is None)
        if self._error:
            return
        if choice.pending_tokens is None:
            choice.pending_tokens = [token]
            self._pending_outputs.append((choice, choice.pending_tokens))
            if self._is_streaming:  # Other readers aren't woken for tokens.
                self._ready.set()
        else:
            choice.pending_tokens.append(token)
        self._pending_token_count += 1
        if self._is_streaming and self._pending_token_count > limits.MAX_UNREAD_TOKENS:
            self._pending_outputs.clear()
            self._set_error(
                ApiError(408, "The stream was read too slowly, and was dropped.", code="slow_reader")
            )

    def _on_finish(self, choice: _Choice, event: Finished) -> None:
        choice.is_finished = True
        self._unfinished_count -= 1
        if self._metrics:
            duration = time.perf_counter() - self._arrival_time
            self._metrics.record_finish(event, len(choice.request.prompt), duration)
            if event.confidence:
                self._metrics.record_confidence(event.confidence)
                if not choice.span_scorer and self._should_abstain(event.confidence):
                    self._metrics.record_abstention()
        if event.reason in ("error", "cancelled") and self._error is None:
            status = 500 if self._engine.state == "ready" else 503
            message = event.error or "The engine aborted the request."
            self._set_error(ApiError(status, message, code="engine_error"))

    def _set_error(self, error: ApiError) -> None:
        self._error = error
        self._ready.set()
        for request in dict.fromkeys(choice.request for choice in self._choices if not choice.is_finished):
            self._engine.abort_request(request)

    def _build_delta(self, choice: _Choice, event: Event) -> CompletionOutput:
        delta = CompletionOutput(choice.index)
        match event:
            case PromptLogprobs():
                delta.prompt_logprobs, delta.prompt_token_stats = event.logprobs, event.token_stats or ()
                delta.prompt_projections, delta.prompt_attention = (
                    event.projections or (),
                    event.attention or (),
                )
            case Activations():
                delta.activations = event.by_layer
            case Finished():
                delta.finish_reason, delta.confidence = event.reason, event.confidence
                if event.choice_index == 0:  # The others reuse its prefill, which is not a cache hit.
                    self.usage.cached_tokens += event.stats.cached_tokens
                if choice.parser:
                    choice.parser.finalize(delta)
                    self.usage.reasoning_tokens += choice.parser.reasoning_tokens
                if choice.span_scorer:
                    choice.span_scorer.finish_output(delta)
                if event.refused_score is not None:
                    delta.grounding = Confidence(event.refused_score, False, "the answer was refused")
                    delta.refusal = (
                        "The answer was withheld: the sources don't support it. A sentence scored "
                        f"{event.refused_score:.3g}, and no candidate reached min_score."
                    )
        return delta


def _merge_tokens(choice: _Choice, tokens: list[Token]) -> list[CompletionOutput]:
    if choice.parser is None:
        return [CompletionOutput(choice.index, text="".join([token.text for token in tokens]), tokens=tokens)]
    deltas: list[CompletionOutput] = []
    for token in tokens:
        delta = CompletionOutput(choice.index, tokens=[token])
        choice.parser.parse_token(token.id, token.text, delta)
        if choice.span_scorer:
            choice.span_scorer.add_token(token.id, token.previous_projection, delta, token.attention)
        if deltas and _is_same_section(deltas[-1], delta):
            deltas[-1].extend(delta)
        else:
            deltas.append(delta)
    return deltas


def _is_same_section(first: CompletionOutput, second: CompletionOutput) -> bool:
    """Logprobs and confidence entries belong to their delta's section, so no other deltas are merged."""
    if first.tool_calls or second.tool_calls:
        return False
    return bool(first.text) == bool(second.text) and bool(first.reasoning) == bool(second.reasoning)
