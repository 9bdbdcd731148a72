"""The engine's side of the child process: it receives commands, and sends one message for each step.

The messages to the parent are a `StartupError`, or else the `ServedModel`, the initial `SchedulerStats`,
and then pairs of a step's encoded outputs and the `SchedulerStats` after it.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from sharpserve.engine.client.channel import Channel
from sharpserve.engine.client.garbage_collection import freeze_heap
from sharpserve.engine.client.loop import EngineLoop
from sharpserve.engine.client.serialization import (
    AbortCommand,
    AddCommand,
    EncodedOutput,
    deserialize_request,
    encode_output,
)
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.core import Engine
from sharpserve.engine.failures import log_failure
from sharpserve.engine.outputs import Event, Finished
from sharpserve.engine.request import EngineRequest
from sharpserve.engine.startup import build_engine
from sharpserve.engine.structured_output.grammar import GrammarError
from sharpserve.errors import StartupError


def run_worker(config: EngineConfig, channel: Channel) -> None:
    """Returns only after a failure."""
    try:
        engine = build_engine(config)
    except StartupError as error:
        channel.send(StartupError(str(error)))
        return
    channel.send(replace(engine.model))  # Without its cached properties, some of which can't be pickled.
    # Building the compiler holds the interpreter lock. Do it now, while the parent unpickles the tokenizer.
    with suppress(GrammarError):
        _ = engine.model.grammar_compiler
    freeze_heap()
    channel.send(engine.get_stats())
    Worker(engine, channel).run()


class Worker:
    def __init__(self, engine: Engine, channel: Channel) -> None:
        self._engine = engine
        self._channel = channel
        self._loop = EngineLoop()
        self._requests: dict[int, EngineRequest] = {}
        self._pending_outputs: list[tuple[int, EncodedOutput]] = []  # Only the engine's thread uses it.

    def run(self) -> None:
        """Step the engine on this thread, until it fails or the parent closes the channel."""
        threading.Thread(target=self._receive_commands, name="commands", daemon=True).start()
        try:
            self._loop.run(self._engine, on_update=self._send_update)
        except Exception as error:
            log_failure(error)

    def _send_update(self) -> None:
        self._channel.send((self._pending_outputs, self._engine.get_stats()))
        self._pending_outputs.clear()

    def _receive_commands(self) -> None:
        # Compiling a grammar delays neither steps nor other requests. One thread keeps a request's
        # `AbortCommand` behind its `AddCommand`.
        with ThreadPoolExecutor(1, "grammar") as grammar_executor, suppress(EOFError):
            try:
                while True:
                    command = self._channel.receive()
                    if command.has_grammar:
                        grammar_executor.submit(self._apply_command, command)
                    else:
                        self._apply_command(command)
            finally:
                self._loop.stop()

    def _apply_command(self, command: AddCommand | AbortCommand) -> None:
        if isinstance(command, AddCommand):
            self._add_request(command)
        elif request := self._requests.get(command.request_id):
            self._loop.abort_request(request)

    def _add_request(self, command: AddCommand) -> None:
        request_id, append_output = command.request_id, self._pending_outputs.append

        def record_output(output: Event) -> None:
            append_output((request_id, encode_output(output)))
            if type(output) is Finished and output.is_last:
                del self._requests[request_id]

        try:
            request = self._requests[request_id] = deserialize_request(command.payload, self._engine.model)
        except Exception as error:
            log_failure(error)
            self._loop.fail_request(lambda output: append_output((request_id, output)))
        else:
            self._loop.add_request(request, record_output, command.arrival_time)
