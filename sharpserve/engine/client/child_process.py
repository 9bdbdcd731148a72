"""Starts and kills the engine's child process. This file is also that process's entry point.

It does not import torch, so that the parent and the child import it in parallel.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import suppress

from sharpserve.engine.client.channel import Channel
from sharpserve.engine.client.garbage_collection import raise_collection_threshold
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.logging_setup import configure_logging


class EngineProcess:
    """The child starts to load the model immediately."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        # Importing the registry would import torch. If it is not imported, no method has been registered.
        registry = sys.modules.get("sharpserve.decoding.registry")
        custom_methods = registry.get_custom_methods() if registry else []
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(child_socket.fileno())],
                stdin=subprocess.PIPE,  # Never written. The kernel closes it however this process ends.
                pass_fds=[child_socket.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self.pid = self._child.pid
        self.channel = Channel(parent_socket)
        self.channel.send((config, logging.getLogger("sharpserve").getEffectiveLevel()))
        self.channel.send(custom_methods)  # Separate, since unpickling it imports torch.

    def kill(self) -> int:
        """Returns the exit status. The child has no state to save."""
        with self._child:
            self._child.kill()
        return self._child.returncode


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _run_child(descriptor: int) -> None:
    # A terminal or a supervisor signals every process, and the parent needs the engine for its drain.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, name="watchdog", daemon=True).start()
    os.set_inheritable(descriptor, False)  # A compiler that kept it open would hide this process's exit.
    channel = Channel(socket.socket(fileno=descriptor))
    config, log_level = channel.receive()
    configure_logging(log_level)
    raise_collection_threshold()

    from sharpserve.decoding.registry import register_method
    from sharpserve.engine.client.worker import run_worker

    for method_class in channel.receive():
        register_method(method_class)
    run_worker(config, channel)


if __name__ == "__main__":
    try:
        with suppress(EOFError):  # The parent has exited.
            _run_child(int(sys.argv[1]))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)  # Interpreter shutdown would wait for other threads, and for a device that may hang.
