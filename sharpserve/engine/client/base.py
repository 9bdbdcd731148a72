"""The interface of an engine client, and the supervisor that its implementations share."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Literal, Protocol

from sharpserve.engine.client.garbage_collection import freeze_heap
from sharpserve.engine.failures import REQUEST_FAILED_MESSAGE, log_failure
from sharpserve.engine.outputs import Event, Finished, OutputCallback, RequestStats, SchedulerStats
from sharpserve.engine.request import EngineRequest
from sharpserve.engine.served_model import ServedModel

EngineState = Literal["loading", "ready", "stopped", "dead"]

_SHUTDOWN_MESSAGES = {
    "stopped": "The server is shutting down.",
    "dead": "The engine has failed. Restart the server.",
}


class EngineClient(Protocol):
    """A thread-safe handle to an engine, wherever that engine runs."""

    model: ServedModel  # Set once startup has succeeded.

    @property
    def state(self) -> EngineState: ...

    def start(self) -> None: ...

    def wait_until_ready(self) -> None:
        """Raises the startup error, if there is one."""

    def stop(self) -> None: ...

    def add_request(self, request: EngineRequest, on_output: OutputCallback) -> None:
        """Never blocks. `on_output` runs on any thread, and gets exactly one `Finished` with `is_last`."""

    def abort_request(self, request: EngineRequest) -> None:
        """Does nothing if `request` has finished."""

    def get_stats(self) -> SchedulerStats: ...


class EngineSupervisor:
    """Runs `serve` on a thread, and fails all unfinished requests when it returns or raises.

    `serve` calls `complete_startup` once the model is loaded. Its `ExitStack` is closed last.
    """

    def __init__(self, serve: Callable[[ExitStack], None]) -> None:
        self.state: EngineState = "loading"
        self.engine_stats = SchedulerStats({}, {}, 0, 0, 0, 0, 0)  # `serve` updates it.
        self.thread = threading.Thread(target=self._run_thread, args=[serve], name="engine", daemon=True)
        self._startup_complete = threading.Event()
        self._startup_error: Exception | None = None
        self._lock = threading.Lock()  # Orders `add_request` and shutdown, so that no request is lost.
        self._callbacks: dict[EngineRequest, OutputCallback] = {}
        self._choice_counts: Counter[str] = Counter()  # Unfinished choices by method.

    def complete_startup(self) -> None:
        freeze_heap()
        self.set_state("ready")
        self._startup_complete.set()

    def wait_until_ready(self) -> None:
        self._startup_complete.wait()
        if self._startup_error:
            raise self._startup_error

    def set_state(self, state: EngineState) -> None:
        """Does nothing once the state is `stopped` or `dead`."""
        with self._lock:
            self.state = self.state if self.state in _SHUTDOWN_MESSAGES else state

    def stop(self, interrupt: Callable[[], object]) -> None:
        """`interrupt` makes `serve` return."""
        self.set_state("stopped")
        interrupt()
        if self._startup_complete.is_set():  # Loading can't be interrupted, and has no state to save.
            self.thread.join()

    def add_request(
        self,
        request: EngineRequest,
        on_output: OutputCallback,
        send_request: Callable[[EngineRequest, OutputCallback], None],
    ) -> None:
        method_name, unfinished_count = request.method.method, request.n

        def forward_output(output: Event) -> None:
            nonlocal unfinished_count
            if isinstance(output, Finished):
                with self._lock:
                    if output.is_last and self._callbacks.pop(request, None) is None:
                        return
                    finished_count = unfinished_count if output.is_last else 1
                    unfinished_count -= finished_count
                    self._choice_counts[method_name] -= finished_count
            on_output(output)

        with self._lock:
            error_message = _SHUTDOWN_MESSAGES.get(self.state)
            self._callbacks[request] = forward_output
            self._choice_counts[method_name] += request.n
        if error_message:
            forward_output(Finished("error", RequestStats(), error_message))
            return
        try:
            send_request(request, forward_output)
        except Exception as error:
            log_failure(error)
            forward_output(Finished("error", RequestStats(), REQUEST_FAILED_MESSAGE))

    def get_stats(self) -> SchedulerStats:
        """The engine's latest snapshot. Unfinished choices that are not running in it count as waiting."""
        with self._lock:
            unfinished, stats = self._choice_counts.copy(), self.engine_stats
        running = unfinished & Counter(stats.running)
        return replace(stats, running=dict(running), waiting=dict(unfinished - running))

    def _run_thread(self, serve: Callable[[ExitStack], None]) -> None:
        with ExitStack() as cleanup:
            try:
                serve(cleanup)
            except Exception as error:
                if self._startup_complete.is_set():
                    log_failure(error)
                else:
                    self._startup_error = error
            self.set_state("dead")
            self._startup_complete.set()
            for callback in self._callbacks.copy().values():
                callback(Finished("error", RequestStats(), _SHUTDOWN_MESSAGES[self.state]))
