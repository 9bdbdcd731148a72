"""Compiles the kernels on two cores. Numba uses one, and holds a lock that rules out a second thread."""

import importlib
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sharpserve.engine.backends.cpu.kernels.disk_cache import get_cache_directory

# Importing a module compiles its kernels. The first takes as long as the others together.
_LARGEST_MODULE, *_OTHER_MODULES = (
    f"{__package__}.{name}" for name in ("kernels.decoder_layer", "kernels.attended_tokens", "lm_head")
)


@contextmanager
def compile_kernels() -> Iterator[None]:
    """A child process fills the disk cache until the block ends. If it fails, the later import compiles."""
    with ExitStack() as stack:
        # If the directory exists, so do the kernels. If it can't be created, the child's work would be lost.
        with suppress(OSError):
            if _LARGEST_MODULE not in sys.modules:
                Path(get_cache_directory()).mkdir(parents=True)
                stack.enter_context(_start_child_process())
        for name in _OTHER_MODULES:
            importlib.import_module(name)
        yield


def _start_child_process() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {_LARGEST_MODULE}"],
        stdin=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
