"""A list of tokens with its KV page table."""

from collections.abc import Collection

from sharpserve.cache.pages import PagePool
from sharpserve.cache.prefix import PAGE_TOKENS, PrefixKeys, count_pages
from sharpserve.decoding.intervention import HeadIntervention


def _find_first_message_length(prompt: list[int], eos_token_ids: Collection[int]) -> int:
    """Most templates end each message with an EOS token. It is 0 unless a second message follows."""
    lengths = (prompt.index(token) + 1 for token in eos_token_ids if prompt.count(token) > 1)
    return min(lengths, default=0)


class TokenSequence:
    def __init__(
        self,
        prompt: list[int],
        salt: str,
        num_scored_tokens: int,
        intervention: HeadIntervention | None = None,
        *,
        shares_lower_layers: bool = False,
        eos_token_ids: Collection[int] = (),
    ) -> None:
        self.tokens = list(prompt)
        # A repeated request recomputes the last token and the scored ones, since it needs their logits.
        self.reusable_length = len(prompt) - 1 - num_scored_tokens
        # Other prompts often share the system message. Indexing every length would find more hits, but would
        # let a client read another's prompt token by token, from `cached_tokens`.
        self.first_message_length = _find_first_message_length(prompt, eos_token_ids)
        self.intervention = intervention
        # It computes the same positions as the primary sequence in every step.
        self.shares_lower_layers = shares_lower_layers
        key_parts = (intervention.cache_key, intervention.start) if intervention else ()
        self.keys = PrefixKeys(self.tokens, salt, *key_parts)
        self.rotary_offset = 0  # Nonzero once it uses LongRoPE's long factors.
        self.num_computed_tokens = 0
        self.pages: list[int] = []
        # Only for a hybrid model: its slot in the `StateCache`, and the ascending lengths to snapshot it at.
        self.state_slot = 0
        self.snapshot_lengths: list[int] = []

    @property
    def num_uncomputed_tokens(self) -> int:
        """Includes a sampled token that is still on the device."""
        return len(self.tokens) - self.num_computed_tokens or 1

    @property
    def num_missing_pages(self) -> int:
        return count_pages(self.num_computed_tokens + self.num_uncomputed_tokens) - len(self.pages)

    def count_tokens_after_snapshot(self) -> int:
        """The number of tokens beyond the next snapshot length, which must wait for a later chunk."""
        lengths = (length for length in self.snapshot_lengths if length > self.num_computed_tokens)
        return len(self.tokens) - next(lengths, len(self.tokens))

    def select_rotary_factors(self, short_rope_length: int) -> None:
        """Call it while it has no pages. KV that was computed with other factors has other keys."""
        if not self.rotary_offset and len(self.tokens) > short_rope_length > 0:
            self.rotary_offset, self.keys = short_rope_length, self.keys.derive_keys(b"long rope")

    def advance(self, token_count: int, pool: PagePool) -> None:
        """Records that `token_count` more tokens have KV, and adds full pages to the prefix cache."""
        start = self.num_computed_tokens
        self.num_computed_tokens = stop = start + token_count
        for page_index in range(start // PAGE_TOKENS, stop // PAGE_TOKENS):
            self._cache_prefix((page_index + 1) * PAGE_TOKENS, pool)
        for length in self.first_message_length, self.reusable_length:
            if start < length <= stop:
                self._cache_prefix(length, pool)

    def cache_computed_tokens(self, pool: PagePool) -> None:
        """Adds the last, partial page to the prefix cache too."""
        if self.num_computed_tokens:
            self._cache_prefix(self.num_computed_tokens, pool)

    def release_pages(self, pool: PagePool) -> None:
        self.cache_computed_tokens(pool)
        pool.release_pages(self.pages)
        self.pages, self.num_computed_tokens = [], 0

    def _cache_prefix(self, length: int, pool: PagePool) -> None:
        pool.cache_prefix(self.keys[length], self.pages[count_pages(length) - 1])
