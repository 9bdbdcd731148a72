"""Incremental detokenization, with stop strings.

A token is a sequence of bytes, so an incremental UTF-8 decoder buffers a character until its last byte.
"""

import codecs
import re
from collections.abc import Sequence
from functools import lru_cache

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_LEVEL_ALPHABET = {character: byte for byte, character in bytes_to_unicode().items()}
_MAX_PENDING_BYTES = 3  # A character has at most four.

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TokenBytesTable:
    """The bytes of each token, cached on first use."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = len(tokenizer)
        self._cache: dict[int, bytes] = {}
        self._prefix_ids = tokenizer.encode("a", add_special_tokens=False)  # Preserves leading spaces.
        self._prefix_length = len(self._decode(self._prefix_ids))
        added_ids = {token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special}
        self.special_ids = frozenset(added_ids | set(tokenizer.all_special_ids))

    def get_skipped_ids(self, skip_special_tokens: bool) -> frozenset[int]:
        """The tokens that add nothing to an output's text."""
        return self.special_ids if skip_special_tokens else frozenset()

    def get_bytes(self, token: int, *, is_first: bool = False) -> bytes:
        """The token's bytes. SentencePiece drops the leading space of a text's first token."""
        token_bytes = self._cache.get(token)
        if token_bytes is None:
            token_bytes = self._cache[token] = self._compute_bytes(token)
        if is_first and token_bytes.startswith(b" "):
            drops_space = len(self._decode([token])) < len(token_bytes.decode(errors="replace"))
            return token_bytes[1:] if drops_space else token_bytes
        return token_bytes

    def _compute_bytes(self, token: int) -> bytes:
        if token >= self._vocab_size:  # Many models pad their LM head beyond the tokenizer's last id.
            return b""
        text = self._decode([*self._prefix_ids, token])[self._prefix_length :]
        if "\ufffd" not in text:
            return text.encode()
        # An incomplete character. Only the token's name still has the bytes.
        name = str(self._tokenizer.convert_ids_to_tokens(token))
        if fallback := _BYTE_FALLBACK.fullmatch(name):
            return bytes.fromhex(fallback[1])
        if all(character in _BYTE_LEVEL_ALPHABET for character in name):
            return bytes(_BYTE_LEVEL_ALPHABET[character] for character in name)
        return text.encode()

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))


@lru_cache(maxsize=8)
def get_token_bytes_table(tokenizer: PreTrainedTokenizerBase) -> TokenBytesTable:
    return TokenBytesTable(tokenizer)


class StreamingMatcher:
    """Finds marker strings in text that arrives incrementally."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = [marker for marker in markers if marker]
        self._initials = frozenset(marker[0] for marker in self._markers)
        self.pending_text = ""  # The suffix of the text so far that is a prefix of a marker.

    def scan_text(self, delta: str, *, match: bool = True) -> tuple[str, str | None, str]:
        """Returns the text before the first marker, that marker if there is one, and the text after it."""
        if not self.pending_text and self._initials.isdisjoint(delta):
            return delta, None, ""
        text = self.pending_text + delta
        if match and (first_match := self._find_first_marker(text)):
            start, marker = first_match
            self.pending_text = ""
            return text[:start], marker, text[start + len(marker) :]
        start = self._find_partial_marker(text)
        self.pending_text = text[start:]
        return text[:start], None, ""

    def _find_first_marker(self, text: str) -> tuple[int, str] | None:
        # A marker entirely within `pending_text` was scanned with `match=False`, and must not match now.
        min_end = len(self.pending_text) + 1
        matches = ((text.find(marker, max(0, min_end - len(marker))), marker) for marker in self._markers)
        return min((match for match in matches if match[0] >= 0), default=None)

    def _find_partial_marker(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._initials:
                suffix = text[start:]
                if any(marker.startswith(suffix) and marker != suffix for marker in self._markers):
                    return start
        return len(text)


class Detokenizer:
    """The text of one output. `context` is the prompt that the text continues, or empty."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        context: Sequence[int],
        *,
        stop: Sequence[str],
        skip_special_tokens: bool,
    ) -> None:
        self._bytes_table = get_token_bytes_table(tokenizer)
        self._skipped_ids = self._bytes_table.get_skipped_ids(skip_special_tokens)
        self._stop_strings = stop
        self._matcher = StreamingMatcher(stop)
        self._hidden_texts: set[str] = set()  # Skipped tokens that occur in stop strings.
        self._is_first = all(token in self._skipped_ids for token in context[-2:])
        self._decoder = Utf8Decoder(errors="replace")
        self.is_stopped = False
        for token in context[-_MAX_PENDING_BYTES:]:  # A prompt of token ids can end inside a character.
            self._decoder.decode(self._bytes_table.get_bytes(token))

    def add_token(self, token: int, *, may_stop: bool = True) -> str:
        """Returns the text that can be emitted now."""
        if token in self._skipped_ids:
            text = self._bytes_table.get_bytes(token).decode(errors="replace")
            if not any(text in stop for stop in self._stop_strings):
                return ""
            self._hidden_texts.add(text)
        else:
            text = self._decoder.decode(self._bytes_table.get_bytes(token, is_first=self._is_first))
            self._is_first = False
        emitted_text, stop, _ = self._matcher.scan_text(text, match=may_stop)
        self.is_stopped |= stop is not None
        return self._remove_hidden(emitted_text)

    def restore_state(self, tokens: Sequence[int]) -> None:
        """Like adding `tokens`, which complete no stop string. It reads only those that can be buffered."""
        stop_length = max((len(stop.encode(errors="replace")) for stop in self._stop_strings), default=0)
        # Both ends of the bytes that it reads can be inside a character.
        start, remaining_bytes = len(tokens), stop_length + 2 * _MAX_PENDING_BYTES
        while start and remaining_bytes > 0:
            start -= 1
            if tokens[start] not in self._skipped_ids:
                remaining_bytes -= len(self._bytes_table.get_bytes(tokens[start]))
        for token in tokens[start:]:
            self.add_token(token, may_stop=False)

    def flush_text(self) -> str:
        """Returns the buffered text. An incomplete character becomes U+FFFD."""
        if self.is_stopped:
            return ""
        pending_text, self._matcher.pending_text = self._matcher.pending_text, ""
        return self._remove_hidden(pending_text + self._decoder.decode(b"", final=True))

    def _remove_hidden(self, text: str) -> str:
        for hidden_text in self._hidden_texts:
            text = text.replace(hidden_text, "")
        return text
