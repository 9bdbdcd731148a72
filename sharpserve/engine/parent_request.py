"""Fans a request out into child requests: its `n` choices, and the candidates of a method that forks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from sharpserve.engine.failures import REQUEST_FAILED_MESSAGE, log_failure
from sharpserve.engine.outputs import (
    Activations,
    Event,
    Finished,
    FinishReason,
    OutputCallback,
    PromptLogprobs,
    RequestStats,
)
from sharpserve.engine.request import EngineRequest
from sharpserve.engine.selection.base import AbortChild, AddChild, Selector, build_child

CreateSelector = Callable[[EngineRequest, OutputCallback, AddChild, AbortChild], Selector]


class ParentRequest:
    """Merges the events of a request's choices. The children share the prompt through the prefix cache."""

    def __init__(
        self, request: EngineRequest, on_output: OutputCallback, add_child: AddChild, abort_child: AbortChild
    ) -> None:
        self._request, self._on_output = request, on_output
        self._add_child, self._abort_child = add_child, abort_child
        self._children: list[EngineRequest] = []
        self._selectors: list[Selector] = []
        self._num_unfinished_choices = request.n
        # Holds the other choices' events until choice 0 has reported the prompt's log-probabilities.
        self._buffer: list[Event] | None = None if request.logprob_start_len is None else []

    @property
    def is_finished(self) -> bool:
        return not self._num_unfinished_choices

    def start(self, create_selector: CreateSelector | None) -> None:
        """With `create_selector`, each choice forks into candidates, among which its selector selects."""
        try:
            for index in range(self._request.n):
                child = build_child(self._request, index, scores_prompt=index == 0)
                on_output = partial(self._merge_event, index)
                if create_selector:
                    selector = create_selector(child, on_output, self._add_child, self._abort_child)
                    self._selectors.append(selector)
                else:
                    self._children.append(child)
                    self._add_child(child, on_output)
        except Exception as error:
            log_failure(error)
            self.abort("error")

    def advance(self) -> None:
        """Called after each step."""
        try:
            for selector in self._selectors:
                selector.advance()
        except Exception as error:
            log_failure(error)
            self.abort("error")

    def abort(self, reason: FinishReason) -> None:
        for child in self._children:
            self._abort_child(child, reason)
        for selector in self._selectors:
            selector.abort(reason)
        if not self.is_finished:  # `start` failed before it added all choices.
            self._num_unfinished_choices = 1
            self._emit_event(
                Finished("error", RequestStats(), REQUEST_FAILED_MESSAGE, choice_index=self._request.n - 1)
            )

    def _merge_event(self, choice_index: int, event: Event) -> None:
        if choice_index and isinstance(event, PromptLogprobs):
            return
        if self._buffer is None or isinstance(event, Activations):
            self._emit_event(event)
        elif choice_index:
            self._buffer.append(event)
        else:
            events, self._buffer = [event, *self._buffer], None
            for buffered_event in events:
                self._emit_event(buffered_event)

    def _emit_event(self, event: Event) -> None:
        if isinstance(event, Finished):
            self._num_unfinished_choices -= 1
            event = replace(event, is_last=self.is_finished)
        self._on_output(event)
