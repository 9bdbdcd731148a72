"""Starts and stops the servers under test, on the loopback interface."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SERVE_COMMAND = f"{shlex.quote(sys.executable)} -m sharpserve serve {{model}} --port {{port}}"
NO_SPECULATION = "--speculative-rows 0"
_STARTUP_TIMEOUT_SECONDS = 900


class Server:
    """Runs `command`, with its {model} and {port} filled in, and waits until /health returns 200."""

    def __init__(self, command: str, model: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.base_url = f"http://127.0.0.1:{port}/v1"
        start_time = time.perf_counter()
        with tempfile.TemporaryFile("w+") as log:
            arguments = shlex.split(command.format(model=model, port=port))
            self.process = psutil.Popen(
                arguments, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
            )
            try:
                while not _is_healthy(port):
                    has_timed_out = time.perf_counter() - start_time > _STARTUP_TIMEOUT_SECONDS
                    if has_timed_out or self.process.poll() is not None:
                        log.seek(0)
                        raise RuntimeError(f"{command} failed to start:\n{log.read()[-2000:]}")
                    time.sleep(0.1)
            except BaseException:
                self.stop()
                raise
        self.startup_seconds = time.perf_counter() - start_time

    def send_signal(self, signal_number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal_number)

    def stop(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.process.wait()


def _is_healthy(port: int) -> bool:
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True
    except OSError:
        return False


@contextmanager
def run_server(model: str, flags: str = "", command: str = SERVE_COMMAND) -> Iterator[Server]:
    server = Server(f"{command} {flags}", model)
    try:
        yield server
    finally:
        server.stop()
