"""The `EngineClient` of an engine that runs in a child process, where it has its own interpreter lock."""

import itertools
import logging
import time
from contextlib import ExitStack, suppress
from typing import Any

from sharpserve.engine.client.base import EngineState, EngineSupervisor
from sharpserve.engine.client.child_process import EngineProcess
from sharpserve.engine.client.serialization import AbortCommand, AddCommand, decode_output, serialize_request
from sharpserve.engine.outputs import Finished, OutputCallback, SchedulerStats
from sharpserve.engine.request import EngineRequest
from sharpserve.engine.served_model import ServedModel
from sharpserve.errors import StartupError

logger = logging.getLogger(__name__)


class ProcessEngineClient:
    """Its thread reads the messages of `run_worker`. It never uses the engine's device."""

    def __init__(self, process: EngineProcess) -> None:
        self._supervisor = EngineSupervisor(self._receive_messages)
        self._process = process
        self._id_counter = itertools.count()
        self._request_ids: dict[EngineRequest, int] = {}
        self._requests: dict[int, tuple[EngineRequest, OutputCallback]] = {}

    @property
    def state(self) -> EngineState:
        return self._supervisor.state

    def start(self) -> None:
        self._supervisor.thread.start()

    def wait_until_ready(self) -> None:
        self._supervisor.wait_until_ready()

    def stop(self) -> None:
        self._supervisor.stop(self._process.kill)

    def add_request(self, request: EngineRequest, on_output: OutputCallback) -> None:
        self._supervisor.add_request(request, on_output, self._send_request)

    def abort_request(self, request: EngineRequest) -> None:
        if (request_id := self._request_ids.get(request)) is not None:
            self._process.channel.send(AbortCommand(request_id, bool(request.grammar)))

    def get_stats(self) -> SchedulerStats:
        return self._supervisor.get_stats()

    def _send_request(self, request: EngineRequest, on_output: OutputCallback) -> None:
        arrival_time, request_id = time.perf_counter(), next(self._id_counter)
        command = AddCommand(request_id, bool(request.grammar), serialize_request(request), arrival_time)
        self._requests[request_id], self._request_ids[request] = (request, on_output), request_id
        self._process.channel.send(command)

    def _receive_messages(self, cleanup: ExitStack) -> None:
        cleanup.callback(self._process.channel.close)
        cleanup.callback(self._process.kill)
        if self._process.config.trust_remote_code:
            from transformers.dynamic_module_utils import init_hf_modules

            init_hf_modules()  # Unpickling imports the tokenizer's class, which may be remote code.
        self.model: ServedModel = self._receive_startup_message()
        self._supervisor.engine_stats = self._receive_startup_message()
        self._supervisor.complete_startup()
        with suppress(EOFError):
            while True:
                encoded_outputs, self._supervisor.engine_stats = self._process.channel.receive()
                for request_id, encoded_output in encoded_outputs:
                    request, on_output = self._requests[request_id]
                    output = decode_output(encoded_output)
                    if isinstance(output, Finished) and output.is_last:
                        del self._requests[request_id], self._request_ids[request]
                    on_output(output)
        if self.state != "stopped":
            logger.error("The engine process exited with status %d.", self._process.kill())

    def _receive_startup_message(self) -> Any:
        try:
            message = self._process.channel.receive()
        except EOFError:
            raise StartupError(
                f"The engine process exited with status {self._process.kill()} while it loaded the model. "
                "Check the log above, and the free memory."
            ) from None
        if isinstance(message, StartupError):
            raise message
        return message
