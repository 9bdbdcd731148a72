"""Pickled messages between two processes on one machine, over a socket pair."""

import pickle
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

_HEADER = struct.Struct("!Q")  # The payload's length.
# One system call reads all pending messages, so a reader that waits for the interpreter lock catches up.
_READ_BUFFER_BYTES = 2**20


class Channel:
    """Any thread may send, and one thread may receive."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb", _READ_BUFFER_BYTES)
        self._lock = threading.Lock()
        self._backlog: list[bytes] | None = None  # None unless a thread is running `_flush_backlog`.

    def send(self, message: object) -> None:
        """Never blocks: a thread sends what the socket has no capacity for. Ignores a closed peer."""
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        frame = _HEADER.pack(len(payload)) + payload
        with self._lock:
            if self._backlog is not None:
                self._backlog.append(frame)
                return
            try:
                sent_bytes = self._connection.send(frame, socket.MSG_DONTWAIT)
            except BlockingIOError:
                sent_bytes = 0
            except OSError:  # `receive` reports it.
                return
            if sent_bytes < len(frame):
                self._backlog = [frame[sent_bytes:]]
                threading.Thread(target=self._flush_backlog, name="channel", daemon=True).start()

    def receive(self) -> Any:
        """Blocks until the next message. Raises `EOFError` once the peer has closed."""
        (payload_bytes,) = _HEADER.unpack(self._read_exactly(_HEADER.size))
        return pickle.loads(self._read_exactly(payload_bytes))

    def close(self) -> None:
        self._reader.close()
        self._connection.close()

    def _read_exactly(self, byte_count: int) -> bytes:
        with suppress(ConnectionResetError):  # The peer closed with unread data.
            if len(content := self._reader.read(byte_count)) == byte_count:
                return content
        raise EOFError

    def _flush_backlog(self) -> None:
        while True:
            with self._lock:
                frames = self._backlog
                self._backlog = [] if frames else None
            if not frames:
                return
            with suppress(OSError):
                self._connection.sendall(b"".join(frames))
