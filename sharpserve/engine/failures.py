"""How an exception in the engine is reported, to the log and to the client."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

logger = logging.getLogger(__name__)

REQUEST_FAILED_MESSAGE = "Decoding failed for this request. The server's log has the cause."


def log_failure(error: BaseException) -> None:
    """The exception's message is omitted, since it may quote a prompt."""
    logger.error(
        "%s in the engine:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    is_cpu_allocation_error = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_cpu_allocation_error or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def suppress_out_of_memory() -> Iterator[None]:
    """For work that only fills a cache."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
