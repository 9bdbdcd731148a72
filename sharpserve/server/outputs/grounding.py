"""The `grounding` field of a response: each span's score and citations, as its tokens arrive."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from operator import itemgetter
from typing import NamedTuple

from sharpserve.confidence.answer_scores import Confidence
from sharpserve.confidence.grounding.citations import CitationIndex, PromptAttention
from sharpserve.confidence.grounding.features import Projection, SourceVocabulary, SpanToken
from sharpserve.confidence.grounding.segmentation import (
    JsonSegmenter,
    ProseSegmenter,
    Segmenter,
    Span,
)
from sharpserve.engine.served_model import ServedModel
from sharpserve.engine.text.detokenizer import TokenBytesTable, Utf8Decoder, get_token_bytes_table
from sharpserve.server.outputs.completion_output import CompletionOutput
from sharpserve.server.outputs.confidence import serialize_confidence
from sharpserve.server.serialization import Json

_MAX_UNMATCHED_TOKENS = 2048  # More than a buffered stop string or the markup around a tool call has.


class Source(NamedTuple):
    text: str
    location: Json  # The fields of a citation that name the document or the message.
    title: str = ""


class GroundingContext:
    """What the choices of one request share. It indexes the sources, so build it off the event loop."""

    def __init__(
        self,
        model: ServedModel,
        sources: Sequence[Source],
        prompt: list[int],
        *,
        is_json: bool,
        uncalibrated_reason: str,
    ) -> None:
        self.detector, self.eos_token_ids = model.grounding_detector, model.eos_token_ids
        self.is_json, self.uncalibrated_reason = is_json, uncalibrated_reason
        self.vocabulary = SourceVocabulary(text for source in sources for text in (source.title, source.text))
        self._sources = sources
        token_bytes = list(map(get_token_bytes_table(model.tokenizer).get_bytes, prompt))
        self.citation_index = CitationIndex([source.text for source in sources], token_bytes)

    def find_citations(self, text: str, attention: Sequence[PromptAttention]) -> list[Json]:
        return [
            self._sources[source_index].location | _serialize_span(sentence)
            for source_index, sentence in self.citation_index.find_citations(text, attention)
        ]


@dataclass(slots=True, eq=False)
class _OutputToken:
    text: str
    unmatched_text: str  # The end of `text`, which the detokenizer or the parser has not yet released.
    attention: PromptAttention | None
    projection: Projection | None = None  # It arrives with the next token.


class _PendingSpan(NamedTuple):
    span: Span
    tokens: list[_OutputToken]
    tool_call_index: int | None


class SpanScorer:
    """Adds one choice's spans to its deltas."""

    def __init__(self, context: GroundingContext, table: TokenBytesTable) -> None:
        self._context, self._table = context, table
        self._utf8 = Utf8Decoder(errors="replace")
        self._last_token: _OutputToken | None = None
        self._unmatched_tokens: deque[_OutputToken] = deque(maxlen=_MAX_UNMATCHED_TOKENS)
        self._has_eos = False
        # The segmenter reads the content, and then the arguments of each tool call.
        self._segmenter: Segmenter = JsonSegmenter() if context.is_json else ProseSegmenter()
        self._tool_call_index: int | None = None
        self._position = 0
        self._tokens_by_position: deque[tuple[int, _OutputToken]] = deque()  # Those after the last span.
        self._pending_spans: deque[_PendingSpan] = deque()
        self.confidences: list[Confidence] = []

    def add_token(
        self,
        token_id: int,
        previous_projection: Projection | None,
        delta: CompletionOutput,
        attention: PromptAttention | None = None,
    ) -> None:
        """`delta` holds the reasoning, content and tool arguments that the token has released."""
        if self._last_token:
            self._last_token.projection = previous_projection
        text = self._utf8.decode(self._table.get_bytes(token_id))
        self._last_token = _OutputToken(text, text, attention)
        self._unmatched_tokens.append(self._last_token)
        self._has_eos = token_id in self._context.eos_token_ids
        self._segment_delta(delta)
        while self._pending_spans and all(token.projection for token in self._pending_spans[0].tokens):
            self._score_span(self._pending_spans.popleft(), delta)

    def finish_output(self, delta: CompletionOutput) -> None:
        self._segment_delta(delta)
        self._switch_segmenter(None)
        while self._pending_spans:
            self._score_span(self._pending_spans.popleft(), delta)
        delta.grounding = self._context.detector.score_answer(self.confidences)
        is_complete = self._has_eos and delta.finish_reason != "length"
        if reason := self._context.uncalibrated_reason or ("" if is_complete else "the answer was truncated"):
            delta.grounding = Confidence(delta.grounding.score, False, reason)

    def _segment_delta(self, delta: CompletionOutput) -> None:
        self._match_tokens(delta.reasoning)
        if self._tool_call_index is None:
            self._segment_text(delta.text)
        for call in delta.tool_calls:
            if call.index != self._tool_call_index:
                self._switch_segmenter(call.index)
            self._segment_text(call.arguments)

    def _segment_text(self, text: str) -> None:
        for offset, token in self._match_tokens(text):
            self._tokens_by_position.append((self._position + offset, token))
        self._position += len(text)
        self._queue_spans(self._segmenter.add_text(text))

    def _match_tokens(self, text: str) -> list[tuple[int, _OutputToken]]:
        """The tokens that released `text`, each with an offset in it. Markup before them is skipped."""
        if not text or not self._last_token:
            return []
        tokens = self._unmatched_tokens
        unmatched_text = "".join(token.unmatched_text for token in tokens)
        start = 0 if unmatched_text.startswith(text) else unmatched_text.rfind(text)
        if start < 0:  # The parser has converted it, as it does arguments that aren't JSON.
            tokens.clear()
            return [(0, self._last_token)]
        matches, offset = [], -start
        while offset < len(text):
            token = tokens[0]
            end = offset + len(token.unmatched_text)
            if offset >= 0 or end > 0:
                matches.append((max(offset, 0), token))
            token.unmatched_text = token.unmatched_text[len(text) - offset :]
            if not token.unmatched_text:
                tokens.popleft()
            offset = end
        return matches

    def _switch_segmenter(self, tool_call_index: int | None) -> None:
        self._queue_spans(self._segmenter.flush_text())
        self._segmenter, self._tool_call_index, self._position = JsonSegmenter(), tool_call_index, 0
        self._tokens_by_position.clear()

    def _queue_spans(self, spans: Iterable[Span]) -> None:
        entries = self._tokens_by_position
        for span in spans:
            # Keep the token that contains the span's start, and those of that character's earlier bytes.
            while len(entries) > 1 and entries[0][0] < span.start >= entries[1][0]:
                entries.popleft()
            count = bisect_left(entries, span.end, key=itemgetter(0))
            tokens = list(dict.fromkeys(token for _, token in islice(entries, count)))
            self._pending_spans.append(_PendingSpan(span, tokens, self._tool_call_index))

    def _score_span(self, pending: _PendingSpan, delta: CompletionOutput) -> None:
        span, context = pending.span, self._context
        confidence = context.detector.score_span(
            span.text,
            [SpanToken(token.text, token.projection) for token in pending.tokens],
            context.vocabulary,
            is_json_value=span.path is not None,
        )
        self.confidences.append(confidence)
        is_supported = confidence.score >= context.detector.span_threshold
        attention = [token.attention for token in pending.tokens if token.attention is not None]
        fields = {"path": span.path, "tool_call_index": pending.tool_call_index}
        delta.spans.append(
            _serialize_span(span)
            | {name: value for name, value in fields.items() if value is not None}
            | {
                "score": confidence.score,
                "citations": context.find_citations(span.text, attention) if is_supported else [],
            }
        )


def score_given_answer(
    context: GroundingContext,
    table: TokenBytesTable,
    content: str,
    token_ids: list[int],
    output: CompletionOutput,
) -> None:
    """Replays `content` as a stream of `token_ids`, which can have reasoning and markup around it."""
    scorer, decoder = SpanScorer(context, table), Utf8Decoder(errors="replace")
    token_texts = [decoder.decode(table.get_bytes(token_id)) for token_id in token_ids]
    # The last token is EOS, and a template can strip the content.
    start = max(0, "".join(token_texts[:-1]).rfind(content.strip()))
    offset = start - (len(content) - len(content.lstrip()))
    ends = [max(0, end - offset) for end in accumulate(map(len, token_texts))]
    projections = [None, *output.prompt_projections[:-1]]
    for index, (token_id, projection) in enumerate(zip(token_ids, projections, strict=True)):
        text = content[ends[index - 1] if index else 0 : ends[index]]
        delta = CompletionOutput(0, reasoning="" if ends[index] else token_texts[index], text=text)
        attention = output.prompt_attention[index] if output.prompt_attention else None
        scorer.add_token(token_id, projection, delta, attention)
        output.spans += delta.spans
    delta = CompletionOutput(0, text=content[ends[-1] :])
    scorer.finish_output(delta)
    output.spans += delta.spans
    output.grounding = delta.grounding


def render_grounding(delta: CompletionOutput) -> Json:
    """The field that `delta` adds to its choice, if any."""
    if not (delta.spans or delta.grounding):
        return {}
    return {"grounding": serialize_confidence(delta.grounding) | {"spans": delta.spans}}


def _serialize_span(span: Span) -> Json:
    return {"start": span.start, "end": span.end, "text": span.text}
