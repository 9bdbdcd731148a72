"""Starts the server. It binds the port first, so that a conflict is reported before any slow import."""

import errno
import ipaddress
import logging
import os
import socket
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from sharpserve.engine.client.child_process import EngineProcess
from sharpserve.engine.client.garbage_collection import raise_collection_threshold
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.logging_setup import configure_logging
from sharpserve.errors import StartupError
from sharpserve.server import limits
from sharpserve.server.config import ServerConfig

if TYPE_CHECKING:
    from sharpserve.server.state import ServerState

logger = logging.getLogger(__name__)


def launch_server(config: ServerConfig, engine_config: EngineConfig) -> None:
    """Serves until SIGINT or SIGTERM."""
    configure_logging(config.log_level.upper())
    raise_collection_threshold()
    with create_listener(config.host, config.port) as listener:
        if config.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("Anyone who can reach this port can use the model. Set --api-key.")
        # A tokenizer's thread pool would compete with the engine for the cores.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

        if config.replicas and not find_spec("ray"):
            raise StartupError(
                "--replicas needs the ray extra: run pip install '.[ray]' in sharpserve's directory."
            )

        # Started before the imports below, which take seconds, so that its imports run in parallel.
        process = EngineProcess(engine_config) if needs_engine_process(config, engine_config) else None

        from sharpserve.server.lifecycle import Server

        Server(_build_server_state(config, engine_config, process)).serve_on(listener)


def needs_engine_process(config: ServerConfig, engine_config: EngineConfig) -> bool:
    """On a CPU the engine uses every core, so a second process would gain nothing."""
    if config.replicas:
        return False
    if os.name != "posix":
        if config.engine_process:
            raise StartupError("--engine-process needs a POSIX system. Leave it out.")
        return False
    if config.engine_process is not None:
        return config.engine_process
    if engine_config.device != "auto":
        return engine_config.device.startswith("cuda")

    import torch

    return torch.cuda.is_available()  # It creates no CUDA context.


def _build_server_state(
    config: ServerConfig, engine_config: EngineConfig, process: EngineProcess | None
) -> "ServerState":
    from sharpserve.server.state import ServerState

    if process:
        from sharpserve.engine.client.process import ProcessEngineClient

        return ServerState(config, ProcessEngineClient(process))

    if not config.replicas:
        from sharpserve.engine.client.threaded import ThreadedEngineClient
        from sharpserve.engine.startup import build_engine

        return ServerState(config, ThreadedEngineClient(partial(build_engine, engine_config)))

    from prometheus_client import Gauge

    from sharpserve.cluster.service import ClusterService

    cluster = ClusterService(engine_config, config)
    state = ServerState(config, cluster)
    replicas = Gauge("sharpserve_replicas", "Replicas that are up.", registry=state.metrics.registry)
    replicas.set_function(lambda: cluster.live_replica_count)
    return state


def create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"Port {port} is in use. Stop what is using it, or pick another with --port."
            ) from None
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "Unknown host"
        raise StartupError(
            f"Can't listen on {host}, port {port}: {reason}. Check --host and --port."
        ) from None
    # Connections inherit both options. The timeout makes the kernel drop a client that has stopped reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limits.MAX_STALL_SECONDS * 1000)
    return listener
