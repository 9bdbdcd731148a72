"""Reports slow start-up stages as lines of text, which suit both terminals and container logs."""

import io
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 5.0  # Also the delay of the first line, so a short stage prints nothing.


def report_progress(message: str) -> None:
    """`eval`, `calibrate` and `LLM` don't configure logging, so there it writes to standard error."""
    if logger.hasHandlers():
        logger.info("%s", message)
    else:
        print(message, file=sys.stderr, flush=True)


@contextmanager
def report_stages(description: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that sets the current stage, which is reported at intervals until the block ends."""
    start_time, is_done, stages = time.monotonic(), threading.Event(), ["starting"]

    def report_until_done() -> None:
        while not is_done.wait(_INTERVAL_SECONDS):
            report_progress(f"{description} ({time.monotonic() - start_time:.0f} s): {stages[-1]}")

    logger.info("%s.", description)
    thread = threading.Thread(target=report_until_done, name="progress", daemon=True)
    thread.start()
    try:
        yield stages.append
    finally:
        is_done.set()
        thread.join()


class DownloadProgress(tqdm):  # type: ignore[misc]
    """A `tqdm_class` for huggingface_hub."""

    def __init__(self, **options: Any) -> None:
        line_format = "Downloading {desc}: {n_fmt}B of {total_fmt}B, {remaining} remaining"
        timing = {"delay": _INTERVAL_SECONDS, "mininterval": _INTERVAL_SECONDS, "miniters": 1}
        super().__init__(**options | timing | {"bar_format": line_format, "file": io.StringIO()})

    def display(self, *arguments: Any, **options: Any) -> None:
        report_progress(str(self))
