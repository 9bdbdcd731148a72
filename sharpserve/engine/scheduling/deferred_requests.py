"""Holds the requests whose method needs something that is computed on first use, and not at start-up.

That is the head scores, and then the LM head's Gram matrix. Both take many steps, which other requests share.
"""

from collections.abc import Callable
from typing import NamedTuple

from sharpserve.decoding.base import Method, MethodRequirements
from sharpserve.engine.failures import REQUEST_FAILED_MESSAGE, log_failure
from sharpserve.engine.model.lm_head import GramMatrix
from sharpserve.engine.outputs import Finished, FinishReason, OutputCallback, RequestStats
from sharpserve.engine.profiles.head_scorer import HeadScorer
from sharpserve.engine.request import EngineRequest


class _Callbacks(NamedTuple):
    on_output: OutputCallback
    start_request: Callable[[], None]


class DeferredRequests:
    def __init__(
        self,
        head_scorer: HeadScorer,
        gram: GramMatrix | None,
        get_requirements: Callable[[Method], MethodRequirements],
    ) -> None:
        self.requests: dict[EngineRequest, _Callbacks] = {}
        self._head_scorer, self._gram, self._get_requirements = head_scorer, gram, get_requirements

    def start_or_defer(
        self, request: EngineRequest, on_output: OutputCallback, start_request: Callable[[], None]
    ) -> None:
        if self._get_requirements(request.method).awaits_head_scores:
            self._head_scorer.start_measurement()
        if self._is_ready(request):
            start_request()
        else:
            self.requests[request] = _Callbacks(on_output, start_request)

    def finish_request(self, request: EngineRequest, reason: FinishReason) -> None:
        """Does nothing unless `request` is deferred."""
        if callbacks := self.requests.pop(request, None):
            error = REQUEST_FAILED_MESSAGE if reason == "error" else None
            callbacks.on_output(Finished(reason, RequestStats(), error))

    def advance(self) -> None:
        """Called after each step."""
        self._head_scorer.advance()
        can_extend_gram = True  # By one slice in each step.
        for request, callbacks in list(self.requests.items()):
            try:
                if self._get_requirements(request.method).awaits_head_scores:
                    if not self._head_scorer.is_measuring:  # It failed.
                        self.finish_request(request, "error")
                elif self._is_ready(request):
                    callbacks.start_request()
                    del self.requests[request]
                elif self._gram and can_extend_gram:
                    self._gram.add_slice()
                    can_extend_gram = False
            except Exception as error:
                log_failure(error)
                self.finish_request(request, "error")

    def _is_ready(self, request: EngineRequest) -> bool:
        requirements = self._get_requirements(request.method)
        awaits_gram = requirements.uses_cosines and self._gram and not self._gram.is_complete
        return not (requirements.awaits_head_scores or awaits_gram)
