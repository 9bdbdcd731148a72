"""Sends a generation to its client, as JSON or as a stream, and aborts it if the client disconnects."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sharpserve.server import limits
from sharpserve.server.errors import ApiError, convert_to_api_error
from sharpserve.server.http.responses import build_json_response
from sharpserve.server.inputs.request_size import count_entries_per_token
from sharpserve.server.outputs.completion_output import CompletionOutput
from sharpserve.server.outputs.generation import Generation
from sharpserve.server.serialization import SSE_KEEP_ALIVE, Json
from sharpserve.server.state import ServerState

KEEP_ALIVE_SECONDS = 10.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx buffers the stream.
]


class StreamRenderer(Protocol):
    """Renders a generation as one API's server-sent events."""

    def render_stream_start(self) -> str: ...

    def render_stream_delta(self, delta: CompletionOutput) -> str: ...

    def render_stream_end(self) -> str: ...

    def render_stream_error(self, error: ApiError) -> str: ...


class GenerationResponse(Response):
    """Streams if `stream_renderer` is given, and otherwise sends the result of `render_response`."""

    def __init__(
        self,
        state: ServerState,
        generation: Generation,
        render_response: Callable[[list[CompletionOutput]], Json],
        stream_renderer: StreamRenderer | None = None,
    ) -> None:
        super().__init__()
        self._state = state
        self._generation = generation
        self._render_response = render_response
        self._stream_renderer = stream_renderer
        self._is_keep_alive_due = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._state.run_generation(self._generation, is_streaming=self._stream_renderer is not None):
            disconnect_task = asyncio.create_task(self._wait_for_disconnect(receive))
            try:
                if self._stream_renderer:
                    await self._send_stream(self._stream_renderer, send)
                else:
                    await (await self._build_response())(scope, receive, send)
            finally:
                disconnect_task.cancel()

    async def _wait_for_disconnect(self, receive: Receive) -> None:
        """This task also times the keep-alives, so that no timer is created per token."""
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS if self._stream_renderer else None):
                    message = await receive()
            except TimeoutError:
                self._is_keep_alive_due = True
                self._generation.wake_reader()
                continue
            if message["type"] == "http.disconnect":
                self._generation.abort(ApiError(499, "The client disconnected."))
                return

    async def _build_response(self) -> Response:
        generation = self._generation
        while generation.is_running:
            await generation.wait_for_output()
        request = generation.processed_request.requests[0]
        if request.grounding:  # Collecting scores every span.
            outputs = await self._state.executors.run(generation.collect_outputs, is_large=request.n > 1)
        else:
            outputs = generation.collect_outputs()

        def render_json() -> Response:
            return build_json_response(self._render_response(outputs))

        # Per-token entries can total many megabytes, so they are rendered off the event loop.
        if not request.confidence and not request.grounding and request.sampling.logprobs is None:
            return render_json()
        token_count = sum(len(output.tokens) + len(output.prompt_logprobs) for output in outputs)
        is_large = token_count * count_entries_per_token(request) > limits.LARGE_RESPONSE_ENTRIES
        return await self._state.executors.run(render_json, is_large=is_large)

    async def _send_stream(self, renderer: StreamRenderer, send: Send) -> None:
        generation = self._generation
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events: list[str] = []
        try:
            events.append(renderer.render_stream_start())
            while not generation.is_finished:
                if body := "".join(events) or (SSE_KEEP_ALIVE if self._is_keep_alive_due else ""):
                    await send({"type": "http.response.body", "body": body.encode(), "more_body": True})
                events.clear()
                self._is_keep_alive_due = False
                await generation.wait_for_output()
                for delta in generation.drain_deltas():
                    events.append(renderer.render_stream_delta(delta))
            events.append(renderer.render_stream_end())
        except Exception as error:  # The 200 is already sent, and a truncated stream would look complete.
            events.append(renderer.render_stream_error(convert_to_api_error(error)))
        await send({"type": "http.response.body", "body": "".join(events).encode()})
