"""The selector of `rerank`: it rewinds a finished answer to its uncertain fact, and selects a candidate."""

import math
from dataclasses import replace

from sharpserve.confidence.selection import LOOKAHEAD_TOKENS, find_eligible_candidates
from sharpserve.confidence.trace import MAX_SCORED_TOKENS, GenerationTrace
from sharpserve.decoding.methods.rerank import Rerank
from sharpserve.engine.execution.trace_builder import TraceBuilder
from sharpserve.engine.outputs import Finished, OutputCallback
from sharpserve.engine.request import EngineRequest
from sharpserve.engine.selection.base import AbortChild, AddChild, Candidate, Selector
from sharpserve.engine.served_model import ServedModel


class AnswerSelector(Selector):
    def __init__(
        self,
        request: EngineRequest,
        on_output: OutputCallback,
        add_child: AddChild,
        abort_child: AbortChild,
        model: ServedModel,
    ) -> None:
        assert isinstance(request.method, Rerank)
        super().__init__(request, on_output, add_child, abort_child, model)
        self._method, self._detector = request.method, model.detector
        self._horizon: int | None = None  # The output length at which the alternatives are ranked.
        self._selected: Candidate | None = None
        self._traces: tuple[GenerationTrace, ...] = ()  # Of the ranked candidates.
        self._selected_score: float | None = None

    def advance(self) -> None:
        if self._is_finished:
            return
        if self._selected is None:
            self._selected = self._select_candidate()
            if self._selected is None:
                return
            self._abort_candidates(keep=self._selected)
        self._emit_tokens(self._selected)
        if self._selected.finished:
            self._finish(self._selected.finished)

    def _select_candidate(self) -> Candidate | None:
        """None while a candidate needs more tokens."""
        for candidate in self._candidates:
            if candidate.has_failed:
                candidate.tokens.clear()
                return candidate
        base = self._base
        if len(base.tokens) > MAX_SCORED_TOKENS:
            return base  # The detector can't score it, so it is streamed from here on.
        if not (base.finished and base.finished.trace):
            return None
        if self._horizon is None:
            self._horizon = self._fork_base_candidate(base.finished.trace)
        if any(not item.finished and len(item.tokens) < self._horizon for item in self._candidates):
            return None

        traces = [
            base.finished.trace,
            *(self._build_trace(item, self._horizon) for item in self._candidates[1:]),
        ]
        indices = find_eligible_candidates(traces, self._horizon)
        if len(indices) == 1:
            return base
        self._traces = tuple(traces[index] for index in indices)
        selected_index, confidence = self._detector.select_candidate(self._traces)
        self._selected_score = confidence.score
        return self._candidates[indices[selected_index]]

    def _fork_base_candidate(self, trace: GenerationTrace) -> int:
        """Returns the horizon."""
        method = self._method
        log_weights, horizon = method.plan_forks(trace, self._detector)
        forks = self._choose_forks(
            self._base, log_weights, method.branches - 1, math.log(method.min_probability)
        )
        for token_index, fork in forks:
            self._fork_candidate(self._base, token_index, fork)
        return horizon or max((token_index + LOOKAHEAD_TOKENS for token_index, _ in forks), default=0)

    def _build_trace(self, candidate: Candidate, length: int) -> GenerationTrace:
        """Of at most `length` tokens, however many more the candidate has decoded meanwhile."""
        if candidate.finished and candidate.finished.trace and len(candidate.tokens) <= length:
            return candidate.finished.trace
        builder = TraceBuilder(self._request, self._model)
        for position in candidate.positions[:length]:
            assert position.token_stats is not None
            builder.add_token(position.token, position.token_stats, position.features)
        return builder.build_trace(has_stop_string=False, is_steered=False)

    def _finish(self, finished: Finished) -> None:
        if finished.trace and self._selected_score is not None:
            confidence = self._detector.check_calibration(self._selected_score, finished.trace)
            finished = replace(finished, confidence=confidence, candidate_traces=self._traces)
        super()._finish(finished)
