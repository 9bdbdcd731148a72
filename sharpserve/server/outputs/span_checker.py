"""The engine's view of an output's spans under `grounded`. It uses the response's own parser and scorer."""

import copy
import re
from bisect import bisect_left, bisect_right

from sharpserve.confidence.grounding.quotes import QuoteFinder
from sharpserve.engine.outputs import FinishReason, Token
from sharpserve.engine.request import CheckedSpan
from sharpserve.engine.text.detokenizer import TokenBytesTable
from sharpserve.server.outputs.completion_output import CompletionOutput
from sharpserve.server.outputs.grounding import GroundingContext, SpanScorer
from sharpserve.server.outputs.parsers import OutputParser, ParserConfig

_LEAD_IN = re.compile(r"[:\uff1a][*_]*\Z|\A<\w+>\Z")  # "Follow these steps:", or an opening tag.


class ContentChecker:
    """Implements `SpanChecker`. Only content is checked: reasoning and tool calls always pass."""

    def __init__(
        self,
        config: ParserConfig,
        context: GroundingContext,
        table: TokenBytesTable,
        quote_finder: QuoteFinder | None,
    ) -> None:
        self._parser, self._scorer = OutputParser(config), SpanScorer(context, table)
        self._table, self._quote_finder = table, quote_finder
        self._shared_objects = (config, context, table, quote_finder)
        self._content = ""
        self._content_lengths: list[int] = []  # After each token.
        # What the detokenizer hasn't released: a stop prefix, or a character's first bytes.
        self._buffered_bytes = b""
        self._buffered_texts: list[str] = []  # After each token.
        self._min_start_index = 0  # Earlier tokens have no text of the next span.
        self._checked_length = 0  # Of the content, up to the end of the last span.

    def add_token(self, token: Token) -> list[CheckedSpan]:
        delta = CompletionOutput(0)
        self._parser.parse_token(token.id, token.text, delta)
        self._scorer.add_token(token.id, token.previous_projection, delta)
        self._content += delta.text
        self._content_lengths.append(len(self._content))
        if token.id not in self._table.special_ids:
            self._buffered_bytes += self._table.get_bytes(token.id)
        if token.text:
            self._buffered_bytes = self._buffered_bytes.partition(token.text.encode())[2]
        self._buffered_texts.append(self._buffered_bytes.decode(errors="replace"))
        spans = self._locate_spans(delta)
        if (delta.reasoning or delta.tool_calls) and not self._content[self._checked_length :].strip():
            token_count = len(self._content_lengths)
            spans.append(CheckedSpan(token_count - 1, token_count, self._checked_length))
        return spans

    def finish_output(self, reason: FinishReason) -> list[CheckedSpan]:
        delta = CompletionOutput(0, finish_reason=reason)
        self._parser.finalize(delta)
        self._scorer.finish_output(delta)
        self._content += delta.text
        self._content_lengths[-1] = len(self._content)
        return self._locate_spans(delta)

    def find_quote(self, span: CheckedSpan) -> str:
        quote = self._quote_finder and self._quote_finder.find_quote(span.text, span.score)
        if not quote:
            return ""
        # The span's first token can begin with whitespace or a list marker.
        token_offset = self._get_end_offset(span.start_index - 1) if span.start_index else 0
        return self._content[token_offset : span.end_offset - len(span.text)] + quote

    def copy(self) -> "ContentChecker":
        copies: dict[int, object] = {id(value): value for value in self._shared_objects}
        # These lists grow with the output, and their items are immutable.
        for items in (self._content_lengths, self._buffered_texts, self._scorer.confidences):
            copies[id(items)] = copy.copy(items)
        return copy.deepcopy(self, copies)

    def _locate_spans(self, delta: CompletionOutput) -> list[CheckedSpan]:
        spans = []
        for span in delta.spans:
            if "tool_call_index" in span:
                continue
            self._checked_length = end = span["end"]
            last_index = self._find_last_index(end)
            is_last_span = delta.finish_reason is not None and span is delta.spans[-1]
            has_trailing_text = not is_last_span and self._has_text_after(last_index, end)
            spans.append(
                CheckedSpan(
                    start_index=self._find_start_index(span["start"]),
                    end_index=last_index + 1,
                    end_offset=end,
                    text=span["text"],
                    score=span["score"],
                    can_end_output=not (has_trailing_text or _LEAD_IN.search(span["text"])),
                    is_truncated=is_last_span and delta.finish_reason == "length",
                )
            )
            self._min_start_index = 0 if has_trailing_text else last_index + 1
        return spans

    def _find_start_index(self, start_offset: int) -> int:
        """A span includes the buffered tokens before it: a character's first bytes, or a stop prefix."""
        index = bisect_right(self._content_lengths, start_offset)
        while index > self._min_start_index and self._buffered_texts[index - 1]:
            index -= 1
        return index

    def _find_last_index(self, end_offset: int) -> int:
        """The token that generated a span's end. If that is a stop prefix, a later token released it."""
        lengths = self._content_lengths
        index = bisect_left(lengths, end_offset)
        while index and self._buffered_texts[index - 1].startswith(
            self._content[lengths[index - 1] : end_offset]
        ):
            index -= 1
        return index

    def _get_end_offset(self, token_index: int) -> int:
        """The content's length if the output ended after that token, which would flush the buffered text."""
        return self._content_lengths[token_index] + len(self._buffered_texts[token_index])

    def _has_text_after(self, token_index: int, offset: int) -> bool:
        """Whether an output that ends after that token has more than whitespace after `offset`."""
        length = self._content_lengths[token_index]
        text = self._content[offset:length] + self._buffered_texts[token_index][max(0, offset - length) :]
        return bool(text.strip())
