"""What the selectors share: starting a candidate from a fork, emitting its tokens, and finishing."""

import heapq
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from sharpserve.engine.execution.runner_output import Fork, PositionCallback, PositionOutput
from sharpserve.engine.failures import REQUEST_FAILED_MESSAGE
from sharpserve.engine.outputs import Event, Finished, FinishReason, OutputCallback, RequestStats, Token
from sharpserve.engine.request import EngineRequest
from sharpserve.engine.served_model import ServedModel


class AddChild(Protocol):
    def __call__(
        self,
        request: EngineRequest,
        on_output: OutputCallback,
        on_position: PositionCallback | None = None,
        fork: Fork | None = None,
    ) -> None: ...


AbortChild = Callable[[EngineRequest, FinishReason], None]


@dataclass(eq=False)
class Candidate:
    """A child request's output so far, including the tokens that it shares with its parent candidate."""

    request: EngineRequest
    tokens: list[Token] = field(default_factory=list)
    positions: list[PositionOutput] = field(default_factory=list)  # One for each token, to replay it.
    forks: dict[int, list[Fork]] = field(default_factory=dict)  # By the index of the token that they replace.
    finished: Finished | None = None

    @property
    def has_failed(self) -> bool:
        return self.finished is not None and self.finished.reason == "error"

    def record_position(self, position: PositionOutput) -> None:
        if position.forks:
            self.forks[len(self.positions)] = position.forks
        # Later candidates share the position, and must not keep each earlier candidate's sequence alive.
        sequence = (self.positions[0] if self.positions else position).sequence
        self.positions.append(position._replace(sequence=sequence, forks=None))


class Selector(ABC):
    """One choice. The base candidate is the choice without a fork.

    A selection depends only on the candidates' tokens, never on the scheduling order.
    """

    def __init__(
        self,
        request: EngineRequest,
        on_output: OutputCallback,
        add_child: AddChild,
        abort_child: AbortChild,
        model: ServedModel,
    ) -> None:
        self._request, self._on_output, self._model = request, on_output, model
        self._add_child, self._abort_child = add_child, abort_child
        self._candidates: list[Candidate] = []
        self._num_emitted_tokens = 0
        self._is_finished = False
        self._base = self._add_candidate(build_child(request, request.choice_index, scores_prompt=True))

    @abstractmethod
    def advance(self) -> None:
        """Called after each step."""

    def abort(self, reason: FinishReason) -> None:
        if not self._is_finished:
            self._abort_candidates()
            error = REQUEST_FAILED_MESSAGE if reason == "error" else None
            self._finish(Finished(reason, RequestStats(), error))

    def _add_candidate(
        self, request: EngineRequest, fork: Fork | None = None, shared_tokens: Iterable[Token] = ()
    ) -> Candidate:
        candidate = Candidate(request, list(shared_tokens), list(fork.shared_positions if fork else ()))

        def record_event(event: Event) -> None:
            if isinstance(event, Token):
                candidate.tokens.append(event)
            elif isinstance(event, Finished):
                candidate.finished = event
            elif not fork:
                self._on_output(event)

        self._candidates.append(candidate)
        self._add_child(request, record_event, candidate.record_position, fork)
        return candidate

    def _choose_forks(
        self, parent: Candidate, log_weights: Mapping[int, float], count: int, min_logprob: float = -math.inf
    ) -> list[tuple[int, Fork]]:
        """The most probable tokens that `parent` passed over, each weighted by its index in `log_weights`."""
        stop_tokens = self._model.eos_token_ids | self._request.sampling.stop_token_ids
        forks = [
            (token_index, fork)
            for token_index, log_weight in log_weights.items()
            for fork in parent.forks.get(token_index, ())
            # A stop token would leave half a sentence.
            if fork.positions[0].token not in stop_tokens and log_weight + fork.logprob >= min_logprob
        ]
        return heapq.nlargest(count, forks, key=lambda entry: log_weights[entry[0]] + entry[1].logprob)

    def _fork_candidate(
        self, parent: Candidate, token_index: int, fork: Fork, request: EngineRequest | None = None
    ) -> Candidate:
        """It shares the first `token_index` tokens of `parent`, and finds their KV in the prefix cache."""
        request = request or build_child(self._request, self._request.choice_index, scores_prompt=False)
        fork = fork._replace(shared_positions=tuple(parent.positions[:token_index]))
        return self._add_candidate(request, fork, parent.tokens[:token_index])

    def _abort_candidates(self, keep: Candidate | None = None) -> None:
        for candidate in self._candidates:
            if candidate is not keep:
                self._abort_child(candidate.request, "cancelled")
        self._candidates = [keep] if keep else []

    def _emit_tokens(self, candidate: Candidate, end_index: int | None = None) -> None:
        for token in candidate.tokens[self._num_emitted_tokens : end_index]:
            token_stats = token.token_stats if self._request.confidence else None
            self._on_output(token._replace(token_stats=token_stats, time=time.perf_counter()))
            self._num_emitted_tokens += 1

    def _finish(self, finished: Finished) -> None:
        """Reports the base candidate's statistics, since it ran the prefill."""
        assert self._base.finished is not None
        request, self._is_finished = self._request, True
        trace = finished.trace if request.return_trace else None
        self._on_output(
            replace(
                finished,
                stats=replace(self._base.finished.stats, completion_tokens=self._num_emitted_tokens),
                confidence=finished.confidence if request.confidence else None,
                trace=trace,
                candidate_traces=(finished.candidate_traces or (trace,)) if trace else (),
                choice_index=request.choice_index,
            )
        )


def build_child(request: EngineRequest, choice_index: int, *, scores_prompt: bool) -> EngineRequest:
    child = replace(
        request, n=1, choice_index=choice_index, grammar=request.grammar and request.grammar.copy()
    )
    if scores_prompt or request.logprob_start_len is None:
        return child
    # An empty range instead of None keeps the steering, and with it the prefix keys, of a scored prompt.
    return replace(child, logprob_start_len=len(request.prompt), target_token_id=None)
