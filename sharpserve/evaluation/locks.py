"""Prevents two runs from writing the same files."""

from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from sharpserve.errors import EvaluationError


def acquire_lock(path: Path, flag: str) -> AbstractContextManager[object]:
    """Fails immediately if another process holds the lock. `flag` sets the directory of `path`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(path).acquire(blocking=False)
    except Timeout:
        raise EvaluationError(
            f"Another run is writing to {path.parent}. Wait for it, or choose another {flag}."
        ) from None
    except OSError as error:
        raise EvaluationError(
            f"Can't write to {path.parent}: {error.strerror}. Choose another {flag}."
        ) from None
