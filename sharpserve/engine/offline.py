"""Blocking calls that run an engine on token ids, on the caller's thread.

Evaluation, benchmarks and tests use them. The public API on text and chats is `sharpserve.offline`.
"""

import math
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from sharpserve.decoding.base import Method
from sharpserve.decoding.ops.head_mask import get_head_scores
from sharpserve.engine.core import Engine
from sharpserve.engine.outputs import Activations, Event, Finished, PromptLogprobs, Token
from sharpserve.engine.request import EngineRequest, SamplingParams
from sharpserve.errors import StartupError

# Without `logprobs`, a method may compute only the argmax of the last position.
_SCORING_PARAMS = SamplingParams(max_tokens=0, temperature=0, logprobs=0)


@dataclass(frozen=True)
class RequestOutput:
    """One choice of a request. If it failed, `finished.reason` is "error"."""

    request: EngineRequest
    tokens: list[Token]
    prompt_logprobs: PromptLogprobs | None
    activations: Activations | None
    finished: Finished

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def token_ids(self) -> list[int]:
        """Without the stop token."""
        return [token.id for token in self.tokens if not token.is_stop_token]


class _OutputCollector:
    def __init__(self, request: EngineRequest) -> None:
        self._request = request
        # Of the unfinished choices, by index.
        self._tokens: dict[int, list[Token]] = {index: [] for index in range(request.n)}
        self._prompt_logprobs: PromptLogprobs | None = None
        self._activations: Activations | None = None

    def record_event(self, event: Event) -> list[RequestOutput]:
        """The choices that `event` finishes. The last event finishes all that remain."""
        match event:
            case Token():
                self._tokens[event.choice_index].append(event)
            case PromptLogprobs():
                self._prompt_logprobs = event
            case Activations():
                self._activations = event
            case Finished():
                indices = list(self._tokens) if event.is_last else [event.choice_index]
                return [self._build_output(replace(event, choice_index=index)) for index in indices]
        return []

    def _build_output(self, finished: Finished) -> RequestOutput:
        tokens = self._tokens.pop(finished.choice_index)
        return RequestOutput(self._request, tokens, self._prompt_logprobs, self._activations, finished)


def generate(engine: Engine, requests: Sequence[EngineRequest]) -> list[RequestOutput]:
    """Returns an output for each choice, in the order of `requests`."""
    outputs = {
        (output.request, output.finished.choice_index): output
        for output in generate_as_completed(engine, requests)
    }
    return [outputs[request, index] for request in requests for index in range(request.n)]


def generate_as_completed(
    engine: Engine, requests: Iterable[EngineRequest], max_in_flight: int | None = None
) -> Generator[RequestOutput, None, None]:
    """Yields each choice as it finishes. Closing the generator aborts the unfinished requests.

    `requests` is read lazily. A deque is consumed from the left, so the caller may extend it between outputs.
    """
    iterator = iter(requests)
    in_flight: dict[EngineRequest, _OutputCollector] = {}
    outputs: deque[RequestOutput] = deque()

    def get_next_request() -> EngineRequest | None:
        if isinstance(requests, deque):
            return requests.popleft() if requests else None
        return next(iterator, None)

    def record_event(request: EngineRequest, event: Event) -> None:
        outputs.extend(in_flight[request].record_event(event))
        if isinstance(event, Finished) and event.is_last:
            del in_flight[request]

    def add_requests() -> None:
        while len(in_flight) < (max_in_flight or math.inf) and (request := get_next_request()):
            in_flight[request] = _OutputCollector(request)
            engine.add_request(request, partial(record_event, request))

    steps = engine.run_steps()
    try:
        add_requests()
        while in_flight or outputs:
            if in_flight:
                next(steps)
            while outputs:
                yield outputs.popleft()
            add_requests()
    finally:
        for request in list(in_flight):
            engine.abort_request(request)


@torch.inference_mode()
def measure_head_scores(engine: Engine) -> dict[str, Tensor]:
    """Measures head scores if the model has none. Returns them for a profile, unless they are truncated."""
    engine.head_scorer.start_measurement()
    while engine.head_scorer.is_measuring:
        engine.step()
    if not (scores := get_head_scores(engine.model.info.profile_tensors)):
        raise StartupError("Can't score the attention heads. The log has the cause.")
    return {} if engine.head_scorer.has_truncated_scores else scores


def compute_loglikelihood(
    engine: Engine, method: Method, pairs: Iterable[tuple[list[int], list[int]]]
) -> list[float]:
    """For each (context, continuation) pair, the continuation's total log-probability under `method`."""
    requests = [
        EngineRequest(
            prompt=context + continuation,
            method=method,
            sampling=_SCORING_PARAMS,
            prompt_length=len(context),
            logprob_start_len=len(context),
        )
        for context, continuation in pairs
    ]
    totals = []
    for output in generate(engine, requests):
        if output.prompt_logprobs is None:
            raise RuntimeError(output.finished.error)
        totals.append(math.fsum(entry.logprob for entry in output.prompt_logprobs.logprobs))
    return totals
