"""Identifies every prefix of a token sequence by a hash."""

import copy
import hashlib
from array import array
from collections.abc import Sequence

PAGE_TOKENS = 32


def count_pages(token_count: int) -> int:
    return -(-token_count // PAGE_TOKENS)


def count_common_prefix(*sequences: Sequence[int]) -> int:
    """The length of the longest common prefix."""
    mismatches = (index for index, tokens in enumerate(zip(*sequences, strict=False)) if len(set(tokens)) > 1)
    return next(mismatches, min(map(len, sequences)))


class PrefixKeys:
    """`keys[length]` identifies the first `length` tokens and all else that their hidden states depend on.

    Each page is hashed together with the previous key, so a key costs one page of work at any length.
    `intervention_key` applies from position `intervention_start` on. The owner may append to `tokens`.
    """

    def __init__(
        self, tokens: list[int], salt: str, intervention_key: bytes = b"", intervention_start: int = 0
    ) -> None:
        self._tokens = tokens
        self._intervention_key = intervention_key and intervention_key + intervention_start.to_bytes(8)
        self._intervention_start = intervention_start
        self._page_keys = [hashlib.sha256(salt.encode(errors="surrogatepass")).digest()]

    def __getitem__(self, length: int) -> bytes:
        page_count, remainder = divmod(length, PAGE_TOKENS)
        while len(self._page_keys) <= page_count:
            self._page_keys.append(self._hash_page(len(self._page_keys) - 1, PAGE_TOKENS))
        return self._hash_page(page_count, remainder) if remainder else self._page_keys[page_count]

    def derive_keys(self, label: bytes) -> "PrefixKeys":
        """Different keys for the same list of tokens, for hidden states that are computed in another way."""
        keys = copy.copy(self)
        keys._page_keys = [hashlib.sha256(b"\xff" + self._page_keys[0] + label).digest()]  # No salt has 0xff.
        return keys

    def _hash_page(self, page_index: int, token_count: int) -> bytes:
        start = page_index * PAGE_TOKENS
        tokens = array("i", [token_count, *self._tokens[start : start + token_count]]).tobytes()
        suffix = self._intervention_key if start + token_count > self._intervention_start else b""
        return hashlib.sha256(self._page_keys[page_index] + tokens + suffix).digest()
