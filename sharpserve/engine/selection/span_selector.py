"""The selector of `grounded`: it emits each span that passes, and rewinds and replaces one that doesn't."""

from collections import deque
from dataclasses import dataclass, field, replace

from sharpserve.confidence.answer_scores import Confidence
from sharpserve.decoding.methods.grounded import Grounded
from sharpserve.engine.execution.runner_output import Fork
from sharpserve.engine.outputs import Finished, OutputCallback
from sharpserve.engine.request import CheckedSpan, EngineRequest, SpanChecker
from sharpserve.engine.selection.base import AbortChild, AddChild, Candidate, Selector
from sharpserve.engine.selection.forced_prefix import ForcedPrefix
from sharpserve.engine.served_model import ServedModel
from sharpserve.engine.text.detokenizer import get_token_bytes_table


@dataclass(eq=False)
class _SpanReader:
    """Reads a candidate's spans in order, as its tokens arrive."""

    candidate: Candidate
    checker: SpanChecker
    num_read_tokens: int = 0
    is_exhausted: bool = False
    spans: deque[CheckedSpan] = field(default_factory=deque)

    def peek_span(self, passed_span: CheckedSpan) -> CheckedSpan | None:
        """The next span that ends after `passed_span`, or None if there is no complete one."""
        tokens, finished = self.candidate.tokens, self.candidate.finished
        while True:
            while self.spans and not self.spans[0].ends_after(passed_span):
                self.spans.popleft()
            if self.spans:
                return self.spans[0]
            if self.num_read_tokens < len(tokens):
                self.spans += self.checker.add_token(tokens[self.num_read_tokens])
                self.num_read_tokens += 1
            elif finished and not self.is_exhausted:
                self.spans += self.checker.finish_output(finished.reason)
                self.is_exhausted = True
            else:
                return None


class SpanSelector(Selector):
    def __init__(
        self,
        request: EngineRequest,
        on_output: OutputCallback,
        add_child: AddChild,
        abort_child: AbortChild,
        model: ServedModel,
    ) -> None:
        assert isinstance(request.method, Grounded)
        assert request.span_checker is not None
        super().__init__(request, on_output, add_child, abort_child, model)
        self._method = request.method
        self._current = _SpanReader(self._base, request.span_checker.copy())
        # It reads the emitted tokens only when a rewind needs a copy of it.
        self._emitted_checker, self._num_checked_tokens = request.span_checker.copy(), 0
        self._passed_span = CheckedSpan()
        self._passed_texts: set[str] = set()
        self._has_emitted_span = False
        self._rejected_span: CheckedSpan | None = None  # While its replacement is being selected.
        self._replacements: list[_SpanReader] = []
        self._num_rewinds = 0

    def advance(self) -> None:
        while not self._is_finished:
            if any(candidate.has_failed for candidate in self._candidates):
                self.abort("error")
            elif not (self._select_replacement() if self._rejected_span else self._check_next_span()):
                return

    def _check_next_span(self) -> bool:
        """False if it needs more tokens."""
        candidate = self._current.candidate
        if (span := self._current.peek_span(self._passed_span)) is None:
            if candidate.finished:
                self._emit_tokens(candidate)
                self._finish(candidate.finished)
            return False
        if not self._is_acceptable(span):
            self._rewind_span(span)
            return True
        self._passed_span = span
        if span.text:
            self._passed_texts.add(span.text.casefold())
        if span.can_end_output:
            for token_index in range(self._num_emitted_tokens, span.end_index):
                candidate.forks.pop(token_index, None)
            self._emit_tokens(candidate, span.end_index)
            self._has_emitted_span |= bool(span.text)
        return True

    def _is_acceptable(self, span: CheckedSpan) -> bool:
        """A rewind often leads to repeating a span that passed. Before any rewind, the model may repeat."""
        is_repeated = self._num_rewinds and span.text.casefold() in self._passed_texts
        return span.score >= self._method.min_score and not is_repeated

    def _rewind_span(self, span: CheckedSpan) -> None:
        parent = self._current.candidate
        self._rejected_span = span
        self._num_rewinds += 1
        self._abort_candidates()
        for token in parent.tokens[self._num_checked_tokens : self._num_emitted_tokens]:
            self._emitted_checker.add_token(token)
        self._num_checked_tokens = self._num_emitted_tokens
        quote = self._add_quote_candidate(parent, span)
        indices = range(max(span.start_index, self._passed_span.end_index), span.end_index)
        fork_count = self._method.candidates - (quote is not None)
        forks = self._choose_forks(parent, dict.fromkeys(indices, 0.0), fork_count)
        candidates = [self._fork_candidate(parent, token_index, fork) for token_index, fork in forks]
        self._replacements = [
            _SpanReader(candidate, self._emitted_checker.copy(), self._num_checked_tokens)
            for candidate in filter(None, [*candidates, quote])
        ]

    def _add_quote_candidate(self, parent: Candidate, span: CheckedSpan) -> Candidate | None:
        """It is forced to write the closest source sentence in place of `span`."""
        if self._method.candidates < 2 or span.start_index < self._passed_span.end_index:
            return None
        if not (text := self._current.checker.find_quote(span)):
            return None
        tokenizer = self._model.tokenizer
        # SentencePiece adds a space to the start of a text, so the quote is encoded after a line break.
        prefix, tokens = (tokenizer.encode(f"\n{end}", add_special_tokens=False) for end in ("", text))
        if tokens[: len(prefix)] != prefix or get_token_bytes_table(tokenizer).special_ids & set(tokens):
            return None
        if self._current.is_exhausted and span is self._current.spans[-1] and not span.is_truncated:
            # Without EOS, the model copies the rest of the source.
            tokens.append(min(self._model.eos_token_ids))
        shared_ids = [token.id for token in parent.tokens[: span.start_index]]
        request = replace(parent.request, grammar=ForcedPrefix(shared_ids + tokens[len(prefix) :]))
        return self._fork_candidate(parent, span.start_index, Fork([]), request)

    def _select_replacement(self) -> bool:
        """False if it needs more tokens. The best candidate so far keeps decoding meanwhile."""
        scores: dict[_SpanReader, float] = {}
        undecided = []
        for reader in self._replacements:
            if (span := reader.peek_span(self._passed_span)) is None and not reader.is_exhausted:
                undecided.append(reader)
            elif span and self._is_acceptable(span) and span.can_end_output and not span.is_truncated:
                # A quote always scores high, but a sentence of the model that clearly passes fits better.
                is_quote = isinstance(reader.candidate.request.grammar, ForcedPrefix)
                scores[reader] = min(span.score, (1 + self._method.min_score) / 2) if is_quote else span.score
        best = max(scores, key=scores.__getitem__, default=None)
        for reader in self._replacements.copy():
            if reader is not best and reader not in undecided:
                self._abort_child(reader.candidate.request, "cancelled")
                self._replacements.remove(reader)
        if undecided:
            return False
        if best:
            self._abort_candidates(keep=best.candidate)
            self._current, self._rejected_span = best, None
        else:
            self._end_output()
        return True

    def _end_output(self) -> None:
        """Forks EOS after the emitted tokens, so that the output ends as any other does."""
        parent, index, span = self._current.candidate, self._num_emitted_tokens, self._rejected_span
        assert span is not None
        position = parent.positions[index]._replace(token=min(self._model.eos_token_ids), is_changed=True)
        request = replace(parent.request, grammar=None)  # A grammar may not allow EOS here.
        candidate = self._fork_candidate(parent, index, Fork([position]), request)
        assert candidate.finished is not None
        self._emit_tokens(candidate)
        self._finish(
            replace(
                candidate.finished,
                reason="length" if span.is_truncated else candidate.finished.reason,
                refused_score=None if self._has_emitted_span else span.score,
            )
        )

    def _finish(self, finished: Finished) -> None:
        if (confidence := finished.confidence) and self._num_rewinds:
            confidence = Confidence(confidence.score, False, "a span was rewound")
        super()._finish(replace(finished, confidence=confidence, num_rewinds=self._num_rewinds))
