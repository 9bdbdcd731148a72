"""The `EngineClient` of an engine that runs on a thread of this process."""

import gc
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from sharpserve.engine.client.base import EngineState, EngineSupervisor
from sharpserve.engine.client.loop import EngineLoop
from sharpserve.engine.core import Engine
from sharpserve.engine.outputs import OutputCallback, SchedulerStats
from sharpserve.engine.request import EngineRequest


class ThreadedEngineClient:
    """`build_engine` runs on that thread too: OpenMP sleeps at every barrier once two threads use it."""

    def __init__(self, build_engine: Callable[[], Engine]) -> None:
        self._supervisor = EngineSupervisor(partial(self._serve_requests, build_engine))
        self._loop = EngineLoop()

    @property
    def state(self) -> EngineState:
        return self._supervisor.state

    def start(self) -> None:
        self._supervisor.thread.start()

    def wait_until_ready(self) -> None:
        self._supervisor.wait_until_ready()

    def stop(self) -> None:
        self._supervisor.stop(self._loop.stop)
        gc.unfreeze()  # The collector would never free the engine's frozen reference cycles.

    def add_request(self, request: EngineRequest, on_output: OutputCallback) -> None:
        self._supervisor.add_request(request, on_output, self._send_request)

    def abort_request(self, request: EngineRequest) -> None:
        self._loop.abort_request(request)

    def get_stats(self) -> SchedulerStats:
        return self._supervisor.get_stats()

    def _send_request(self, request: EngineRequest, on_output: OutputCallback) -> None:
        self._loop.add_request(request, on_output, time.perf_counter())

    def _serve_requests(self, build_engine: Callable[[], Engine], _: ExitStack) -> None:
        def record_stats() -> None:
            self._supervisor.engine_stats = engine.get_stats()

        engine = build_engine()
        self.model = engine.model
        record_stats()
        self._supervisor.complete_startup()
        self._loop.run(engine, on_update=record_stats, on_scheduled=record_stats)
