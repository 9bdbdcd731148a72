"""Runs Ray for a test or a benchmark."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def create_ray_environment():
    """Yields environment variables with a new token and directories. Raises outside isolated.sh."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("Ray may only run under tests/deploy/isolated.sh. Use the make target.")
    with tempfile.TemporaryDirectory() as directory:  # Short, since it will hold Unix sockets.
        yield os.environ | {
            "RAY_TMPDIR": directory,
            "XDG_DATA_HOME": directory,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }


@contextmanager
def start_two_nodes(env):
    """Yields the process that owns the cluster, and its address."""
    command = [sys.executable, "-m", "tests.deploy.two_nodes"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
    ) as owner:
        address = owner.stdout.readline().strip()
        assert address, "the cluster didn't start"
        yield owner, address


def find_descendants(process, title=""):
    """The live processes under `process` whose command line contains `title`."""
    matches = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if child.status() != psutil.STATUS_ZOMBIE and title in " ".join(child.cmdline()):
                matches.append(child)
    return matches
