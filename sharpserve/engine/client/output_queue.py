"""Passes outputs from the engine's thread to the event loop."""

import asyncio
from collections import deque
from contextlib import suppress

from sharpserve.engine.outputs import Event, OutputCallback


class OutputQueue:
    """All outputs of an engine step share one wake-up of the loop, however many requests are running."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pending_outputs: deque[tuple[OutputCallback, Event]] = deque()
        self._is_dispatch_scheduled = False

    def put(self, on_output: OutputCallback, output: Event) -> None:
        """Called on the engine's thread. Schedules `on_output(output)` on the event loop."""
        self._pending_outputs.append((on_output, output))
        if not self._is_dispatch_scheduled:
            self._is_dispatch_scheduled = True
            with suppress(RuntimeError):  # The event loop is closed.
                self._loop.call_soon_threadsafe(self._dispatch_outputs)

    def _dispatch_outputs(self) -> None:
        self._is_dispatch_scheduled = False  # Reset first, or a concurrent `put` might never be dispatched.
        while self._pending_outputs:
            on_output, output = self._pending_outputs.popleft()
            on_output(output)
