"""Numba's on-disk cache for kernels, changed so that any cache failure only costs a compilation."""

import contextlib
import hashlib
import logging
import pickle
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import caching, serialize

logger = logging.getLogger(__name__)


class _SourceHashLocator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
    """Independent of the installation path, so that identical copies of the package share one cache."""

    def get_cache_path(self) -> str:
        return get_cache_directory()

    @classmethod
    def from_function(cls, function: Any, source_path: str) -> "_SourceHashLocator":
        return cls(function, source_path)


class _ChecksummedEntries(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Corrupt machine code inside a valid pickle would crash the process, so each entry has a checksum."""

    # Numba's fallback directories aren't versioned by `get_cache_directory`, and could hold stale kernels.
    _locator_classes = (_SourceHashLocator,)

    def reduce(self, compile_result: Any) -> tuple[bytes, int]:
        payload = serialize.dumps(super().reduce(compile_result))
        return payload, zlib.crc32(payload)

    def rebuild(self, target_context: Any, entry: tuple[bytes, int]) -> Any:
        payload, checksum = entry
        if zlib.crc32(payload) != checksum:
            raise ValueError("The cached kernel doesn't match its checksum.")
        return super().rebuild(target_context, pickle.loads(payload))


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _ChecksummedEntries

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # Unpickling corrupt bytes can raise any exception.
            with contextlib.suppress(OSError):
                self.flush()  # Saving reads the index first, so a corrupt one must be replaced.
            return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        try:
            super().save_overload(signature, compile_result)
        except Exception:  # An OSError, or a corrupt index that `flush` couldn't replace.
            _warn_unwritable()


def get_cache_directory() -> str:
    """Numba detects changes only in a kernel's own file, so the directory is named by a hash of all files."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    digest = hashlib.sha256(sources + numba.__version__.encode()).hexdigest()
    return str(platformdirs.user_cache_path("sharpserve") / "kernels" / digest[:16])


@cache  # One warning for all kernels.
def _warn_unwritable() -> None:
    logger.warning("Can't write to %s, so each start will compile the kernels.", get_cache_directory())
