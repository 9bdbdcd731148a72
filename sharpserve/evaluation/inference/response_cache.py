"""Stores completed work in one SQLite file, so that an interrupted run can resume.

A key is a digest of everything that its entry depends on. So runs with other models, settings or questions
can share a directory: they reuse identical work, and can neither overwrite nor read anything else.
"""

import errno
import hashlib
import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from sharpserve.errors import EvaluationError
from sharpserve.evaluation.locks import acquire_lock

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)
_RESUME_HINT = "Completed responses are cached, and the same command resumes once that is fixed."
# With an exclusive lock the write-ahead log needs no shared memory, which network file systems lack.
_SETUP_SCRIPT = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB NOT NULL);
"""


def compute_digest(*values: object) -> str:
    """Accepts only JSON values, so that renaming a class or a field changes no key."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


class ResponseCache:
    """Maps keys to bytes or to JSON values."""

    def __init__(self, connection: sqlite3.Connection, directory: Path) -> None:
        self._connection, self.directory = connection, directory

    def __contains__(self, key: str) -> bool:
        return bool(self._connection.execute("SELECT 1 FROM entries WHERE key = ?", [key]).fetchall())

    def __getitem__(self, key: str) -> Any:
        [(value,)] = self._connection.execute("SELECT value FROM entries WHERE key = ?", [key])
        return value if isinstance(value, bytes) else json.loads(value)

    def add_entries(self, entries: Mapping[str, Any]) -> None:
        """Commits them in one transaction. A key that exists keeps its value."""
        values = [value if isinstance(value, bytes) else json.dumps(value) for value in entries.values()]
        with self._connection:
            statement = "INSERT OR IGNORE INTO entries VALUES (?, ?)"
            self._connection.executemany(statement, zip(entries, values, strict=True))


@contextmanager
def open_response_cache(output_directory: str) -> Iterator[ResponseCache]:
    """Locks the directory, and turns a failure to write any file of the run into an EvaluationError."""
    directory = Path(output_directory).expanduser()
    path = directory / "responses.sqlite"
    with acquire_lock(path.with_suffix(".lock"), "--out"):
        try:
            with closing(sqlite3.connect(path)) as connection:
                connection.executescript(_SETUP_SCRIPT)
                yield ResponseCache(connection, directory)
        except sqlite3.OperationalError as error:
            raise EvaluationError(f"Can't write to {path}: {error}. {_RESUME_HINT}") from None
        except sqlite3.DatabaseError as error:
            raise EvaluationError(f"{path} is corrupt ({error}). Delete it to redo its work.") from None
        except OSError as error:
            if error.errno not in _WRITE_ERRORS:
                raise
            target = error.filename or directory
            raise EvaluationError(f"Can't write to {target}: {error.strerror}. {_RESUME_HINT}") from None
