"""Runs an engine on one thread, and between steps applies the commands that other threads have queued."""

import queue
from collections.abc import Callable
from functools import partial

from sharpserve.engine.core import Engine
from sharpserve.engine.failures import REQUEST_FAILED_MESSAGE, log_failure
from sharpserve.engine.outputs import Finished, OutputCallback, RequestStats
from sharpserve.engine.request import EngineRequest

_IDLE_TIMEOUT_SECONDS = 0.02  # A busy client's next request comes sooner, and shouldn't wait for idle tasks.


class EngineLoop:
    """All methods except `run` are thread-safe, and may be called before it."""

    def __init__(self) -> None:
        self._commands: queue.SimpleQueue[Callable[[Engine], None]] = queue.SimpleQueue()
        self._is_stopped = False

    def add_request(self, request: EngineRequest, on_output: OutputCallback, arrival_time: float) -> None:
        self._commands.put(partial(_add_or_fail, request, on_output, arrival_time))

    def abort_request(self, request: EngineRequest) -> None:
        self._commands.put(lambda engine: engine.abort_request(request))

    def fail_request(self, on_output: OutputCallback) -> None:
        """Ends a request that can't be added. `on_output` is called on the engine's thread."""
        self._commands.put(lambda engine: _report_failure(on_output))

    def stop(self) -> None:
        self._is_stopped = True
        self._commands.put(lambda engine: None)

    def run(
        self, engine: Engine, on_update: Callable[[], None], on_scheduled: Callable[[], None] = lambda: None
    ) -> None:
        """`on_update` is called after each step and each idle task, and whenever the engine becomes idle."""
        while not self._is_stopped:
            self._wait_for_command(engine, on_update)(engine)
            self._apply_commands(engine)
            for _ in engine.run_steps(on_scheduled):
                on_update()
                if self._is_stopped:
                    return
                self._apply_commands(engine)
            on_update()

    def _apply_commands(self, engine: Engine) -> None:
        while not self._commands.empty():
            self._commands.get()(engine)

    def _wait_for_command(self, engine: Engine, on_update: Callable[[], None]) -> Callable[[Engine], None]:
        try:
            return self._commands.get(timeout=_IDLE_TIMEOUT_SECONDS)
        except queue.Empty:
            while self._commands.empty() and engine.run_idle_task():
                on_update()
            return self._commands.get()


def _add_or_fail(
    request: EngineRequest, on_output: OutputCallback, arrival_time: float, engine: Engine
) -> None:
    try:
        engine.add_request(request, on_output, arrival_time)
    except Exception as error:
        log_failure(error)
        _report_failure(on_output)


def _report_failure(on_output: OutputCallback) -> None:
    on_output(Finished("error", RequestStats(), REQUEST_FAILED_MESSAGE))
