"""The server's lifecycle: it serves /health while the model loads, then requests, and drains on shutdown."""

import asyncio
import logging
import os
import signal
import socket
import time
from types import FrameType

import uvicorn

from sharpserve.server.app import create_app
from sharpserve.server.state import ServerState

logger = logging.getLogger(__name__)

_GRACEFUL_SHUTDOWN_SECONDS = 2  # For the error events that follow the drain to reach their clients.
_KEEP_ALIVE_TIMEOUT_SECONDS = 75  # Above clients' timeouts, so that they never reuse a closing connection.


class Server(uvicorn.Server):
    def __init__(self, state: ServerState) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(state),
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,  # It would log paths and query strings, which are the client's text.
                proxy_headers=False,
                timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
                timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_SECONDS,
            )
        )
        self._state = state
        self._loop: asyncio.AbstractEventLoop | None = None
        self._shutdown_requested = asyncio.Event()
        self._shutdown_request_count = 0

    def serve_on(self, listener: socket.socket) -> None:
        """Raises `StartupError` if the model can't be loaded."""
        host, port = listener.getsockname()[:2]
        self._url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._state.engine.start()
        try:
            self.run([listener])
        finally:
            self._state.engine.stop()

    def request_shutdown(self) -> None:
        """The first call starts the drain, and the second aborts it. Thread-safe."""
        self._shutdown_request_count += 1
        self._state.start_draining()
        if self._loop:
            self._loop.call_soon_threadsafe(self._shutdown_requested.set)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # There is nothing to drain, and a download can't be interrupted.
        if self._state.engine.state == "loading" and self._state.is_idle:
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)
            os._exit(128 + sig)  # PID 1 in a container ignores a signal's default action.
        self.request_shutdown()

    async def main_loop(self) -> None:
        """Replaces uvicorn's, which wakes ten times a second and stops listening at the first signal."""
        self._loop = asyncio.get_running_loop()
        logger.info("Listening on %s, and loading the model", self._url)
        await asyncio.to_thread(self._state.engine.wait_until_ready)
        if not self._shutdown_request_count:
            name = self._state.require_input_processor().model_name
            logger.info("Ready: %s at %s/v1", name, self._url)
            await self._shutdown_requested.wait()
        await self._drain()

    async def _drain(self) -> None:
        seconds = self._state.config.drain_seconds
        logger.info("Stopping. Running requests get %g seconds; a second signal ends them now", seconds)
        deadline = time.monotonic() + seconds
        while not self._state.is_idle and self._shutdown_request_count < 2 and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self._state.abort_generations()
