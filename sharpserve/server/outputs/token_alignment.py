"""Aligns output tokens with the emitted text, so that no token reveals part of a stop string."""

from collections import deque
from typing import NamedTuple

from sharpserve.engine.outputs import Token
from sharpserve.engine.request import EngineRequest
from sharpserve.engine.text.detokenizer import TokenBytesTable, Utf8Decoder
from sharpserve.server.outputs.completion_output import CompletionOutput


class AlignedToken(NamedTuple):
    token: Token
    token_bytes: bytes  # What it adds to the text. Empty for a skipped special token.
    is_first: bool  # No text comes before it.
    is_truncated: bool = False  # A stop string began inside it, and `token_bytes` ends there.


class _PendingToken(NamedTuple):
    aligned: AlignedToken
    start: int  # The number of complete characters before it.
    partial_character: bytes  # The leading bytes of a character that it continues.
    end: int  # It is released once this many characters have been emitted.


class TokenTextAligner:
    """One choice's tokens, without its stop token. Each is buffered until all its text is emitted."""

    def __init__(self, table: TokenBytesTable, request: EngineRequest) -> None:
        self._table = table
        self._skipped_ids = table.get_skipped_ids(request.sampling.skip_special_tokens)
        context = request.prompt[-3:] if request.continues_prompt else []
        self._is_first = self._skipped_ids.issuperset(context[-2:])
        # Characters are counted, not bytes: an invalid byte is emitted as U+FFFD, which takes three.
        self._utf8 = Utf8Decoder(errors="replace")
        self._utf8.decode(b"".join(map(table.get_bytes, context)))
        self._decoded_length = self._emitted_length = 0
        self._pending: deque[_PendingToken] = deque()

    def align_tokens(self, delta: CompletionOutput) -> list[AlignedToken]:
        for token in delta.tokens:
            self._emitted_length += len(token.text)
            if not token.is_stop_token:
                self._pending.append(self._locate_token(token))
        released = []
        while self._pending and self._pending[0].end <= self._emitted_length:
            released.append(self._pending.popleft().aligned)
        if delta.finish_reason and self._pending and self._pending[0].start < self._emitted_length:
            released.append(self._truncate_token(self._pending.popleft()))
        return released

    def _locate_token(self, token: Token) -> _PendingToken:
        is_skipped = token.id in self._skipped_ids
        token_bytes = b"" if is_skipped else self._table.get_bytes(token.id, is_first=self._is_first)
        aligned = AlignedToken(token, token_bytes, self._is_first)
        self._is_first &= is_skipped
        start, partial_character = self._decoded_length, self._utf8.buffer
        self._decoded_length += len(self._utf8.decode(token_bytes))
        return _PendingToken(
            aligned, start, partial_character, self._decoded_length + bool(self._utf8.buffer)
        )

    def _truncate_token(self, pending: _PendingToken) -> AlignedToken:
        token_bytes = pending.aligned.token_bytes
        while (
            pending.start + len((pending.partial_character + token_bytes).decode(errors="replace"))
            > self._emitted_length
        ):
            token_bytes = token_bytes[:-1]
        return pending.aligned._replace(token_bytes=token_bytes, is_truncated=True)
