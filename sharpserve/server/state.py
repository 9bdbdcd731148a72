"""The state that all routes share, and admission control."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

from starlette.requests import HTTPConnection, Request

from sharpserve.engine.client.base import EngineClient
from sharpserve.engine.client.output_queue import OutputQueue
from sharpserve.errors import InvalidRequestError
from sharpserve.server import limits
from sharpserve.server.config import ServerConfig
from sharpserve.server.errors import RETRY_HEADERS, ApiError, build_queue_full_error
from sharpserve.server.executors import ExecutorPools, Result
from sharpserve.server.inputs.processor import InputProcessor, ProcessedRequest
from sharpserve.server.metrics import Metrics
from sharpserve.server.outputs.generation import Generation
from sharpserve.server.responses.store import ResponseStore
from sharpserve.server.schemas.chat import ChatRequest
from sharpserve.server.schemas.common import Schema
from sharpserve.server.schemas.completions import CompletionRequest
from sharpserve.server.schemas.responses import ResponsesRequest

_UNAVAILABLE_MESSAGES = {
    "loading": "The model is still loading.",
    "draining": "The server is shutting down.",
    "stopped": "The engine has stopped.",
    "dead": "The engine has failed. The server needs a restart.",
}


class ServerState:
    def __init__(self, config: ServerConfig, engine: EngineClient) -> None:
        self.config = config
        self.engine = engine
        self.metrics = Metrics(engine)
        self.response_store = ResponseStore(config.response_store_bytes)
        self.executors = ExecutorPools()
        self.start_time = int(time.time())
        self._is_draining = False
        self._preparing_choice_counts: list[int] = []  # One for each request whose input is being processed.
        self._generations: set[Generation] = set()

    @staticmethod
    def from_connection(connection: HTTPConnection) -> "ServerState":
        state: ServerState = connection.app.state.server_state
        return state

    @property
    def is_idle(self) -> bool:
        return not self._generations and not self._preparing_choice_counts

    def require_input_processor(self) -> InputProcessor:
        """Raises a 503 unless the server accepts requests."""
        status = "draining" if self._is_draining else self.engine.state
        if status != "ready":
            raise _build_unavailable_error(status)
        return self._input_processor

    async def run_admitted(
        self, request: Request, body: Schema, task: Callable[[InputProcessor], Result]
    ) -> Result:
        """Runs `task` off the event loop. Meanwhile the choices of `body` count as queued."""
        is_large = len(await request.body()) > limits.LARGE_BODY_BYTES
        processor = self.require_input_processor()
        choice_count = _count_choices(body)
        if not self._has_queue_capacity(choice_count):
            raise build_queue_full_error("The queue is full. Try again soon.")
        self._preparing_choice_counts.append(choice_count)
        try:
            return await self.executors.run(
                partial(task, processor), is_large=is_large, has_schema=_has_schema(body)
            )
        finally:
            self._preparing_choice_counts.remove(choice_count)

    async def prepare_generation(
        self, request: Request, body: Schema, process_input: Callable[[InputProcessor], ProcessedRequest]
    ) -> Generation:
        """Runs every check that can reject the request, before a 200 is sent."""
        arrival_time = time.perf_counter()
        processed = await self.run_admitted(request, body, process_input)
        metrics = self.metrics.get_method_metrics(processed.requests[0].method.method)
        return Generation(processed, self.engine, metrics, arrival_time)

    @contextmanager
    def run_generation(self, generation: Generation, *, is_streaming: bool) -> Iterator[None]:
        self._generations.add(generation)
        try:
            generation.start(self._output_queue.put, is_streaming=is_streaming)
            yield
        finally:
            self._generations.remove(generation)
            generation.abort(ApiError(499, "The response ended early."))

    def start_draining(self) -> None:
        self._is_draining = True

    def abort_generations(self) -> None:
        for generation in self._generations:
            generation.abort(_build_unavailable_error("draining"))

    def _has_queue_capacity(self, choice_count: int) -> bool:
        queued_count = sum(self._preparing_choice_counts) + sum(self.engine.get_stats().waiting.values())
        # An empty queue admits any request, or one that is larger than the queue would be retried forever.
        if not queued_count or queued_count + choice_count <= self.config.max_queue_length:
            return True
        # The largest request counts as at most MAX_N choices, so that it can't lock all others out.
        running_counts = [generation.choice_count for generation in self._generations]
        excess_count = (
            max(choice_count, limits.MAX_N, *self._preparing_choice_counts, *running_counts) - limits.MAX_N
        )
        return queued_count + choice_count - excess_count <= self.config.max_queue_length

    @cached_property
    def _input_processor(self) -> InputProcessor:
        return InputProcessor(self.engine.model, self.config.served_model_name or self.engine.model.name)

    @cached_property
    def _output_queue(self) -> OutputQueue:
        return OutputQueue()


def _count_choices(body: Schema) -> int:
    if not isinstance(body, CompletionRequest):
        return body.n if isinstance(body, ChatRequest) else 1
    if (choice_count := len(body.prompts) * body.n) > limits.MAX_CHOICES:
        message = f"A request can have at most {limits.MAX_CHOICES} choices: its prompts times n."
        raise InvalidRequestError(message, "prompt")
    return choice_count


def _has_schema(body: Schema) -> bool:
    """Whether processing `body` may compile a grammar."""
    if isinstance(body, ChatRequest | ResponsesRequest) and body.tools:
        return True
    if isinstance(body, ResponsesRequest):
        return body.text.format.type != "text"
    return isinstance(body, ChatRequest | CompletionRequest) and body.response_format.type != "text"


def _build_unavailable_error(status: str) -> ApiError:
    return ApiError(503, _UNAVAILABLE_MESSAGES[status], code=status, headers=RETRY_HEADERS)
