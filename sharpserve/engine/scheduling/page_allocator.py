"""Allocates a waiting sequence's KV pages, sharing or copying those that hold a prefix of its tokens."""

from collections.abc import Callable
from typing import NamedTuple

from sharpserve.cache.pages import PagePool, PrefixHit
from sharpserve.cache.prefix import PAGE_TOKENS
from sharpserve.cache.snapshots import SnapshotPool
from sharpserve.engine.scheduling.sequence import Sequence
from sharpserve.engine.scheduling.token_sequence import TokenSequence

CopyPages = Callable[[list[int], list[int]], None]
# From a sequence and the length of its prefix hit to the number of tokens that it may skip. It is less if the
# sequence needs those positions' hidden states, which KV pages don't hold.
LimitPrefixHit = Callable[[Sequence, int], int]


class AllocationPlan(NamedTuple):
    hits: list[PrefixHit]  # One for each token sequence.
    page_count: int  # The number of the pool's available pages that it takes.
    matched_length: int  # Of the primary sequence's hit, before `LimitPrefixHit`.


class PageAllocator:
    def __init__(
        self,
        pool: PagePool,
        copy_pages: CopyPages,
        limit_prefix_hit: LimitPrefixHit,
        snapshots: SnapshotPool | None = None,
    ) -> None:
        """With `snapshots`, a hit must end at one of them."""
        self._snapshots = snapshots
        self._pool, self._copy_pages, self._limit_prefix_hit = pool, copy_pages, limit_prefix_hit

    def plan_allocation(self, sequence: Sequence) -> AllocationPlan:
        token_sequences = sequence.token_sequences
        max_lengths = [max(0, len(item.tokens) - sequence.num_recomputed_tokens) for item in token_sequences]
        hits = self._find_prefixes(token_sequences, max_lengths)
        matched_length = hits[0].length
        max_lengths[0] = self._limit_prefix_hit(sequence, matched_length)
        while True:
            lengths = [hit.length for hit in hits]
            max_lengths = list(map(min, max_lengths, lengths))
            if self._snapshots:
                keys = [token_sequence.keys for token_sequence in token_sequences]
                max_lengths = list(map(self._snapshots.find_longest_prefix, keys, max_lengths))
            if token_sequences[-1].shares_lower_layers:
                max_lengths = [min(max_lengths)] * 2
            if max_lengths == lengths:
                break
            hits = self._find_prefixes(token_sequences, max_lengths)
        shared_count = sum(self._pool.is_referenced(page) for hit in hits for page in hit.full_pages)
        return AllocationPlan(hits, sequence.num_missing_pages - shared_count, matched_length)

    def allocate_pages(self, sequence: Sequence, plan: AllocationPlan) -> None:
        pairs = list(zip(sequence.token_sequences, plan.hits, strict=True))
        for token_sequence, hit in pairs:
            self._pool.share_pages(hit.full_pages)
            if hit.partial_page is not None:
                self._pool.mark_recently_used(hit.partial_page)
            token_sequence.pages = list(hit.full_pages)
            token_sequence.num_computed_tokens = len(hit.full_pages) * PAGE_TOKENS
        sources = {}
        for token_sequence, hit in pairs:
            self.append_pages(token_sequence)
            if hit.partial_page is not None:
                sources[token_sequence.pages[len(hit.full_pages)]] = hit.partial_page
        if sources:
            # In one call, since one token sequence's new page may be the source of the other's copy.
            self._copy_pages(list(sources.values()), list(sources))
        for token_sequence, hit in pairs:
            token_sequence.num_computed_tokens = hit.length  # Only now, since the copy may run out of memory.

    def append_pages(self, token_sequence: TokenSequence) -> None:
        token_sequence.pages += [self._pool.allocate_page() for _ in range(token_sequence.num_missing_pages)]

    def _find_prefixes(self, token_sequences: list[TokenSequence], max_lengths: list[int]) -> list[PrefixHit]:
        return [
            self._pool.find_prefix(token_sequence.keys, max_length)
            for token_sequence, max_length in zip(token_sequences, max_lengths, strict=True)
        ]


def is_prefix_in_flight(sequence: Sequence, plan: AllocationPlan, running: list[Sequence]) -> bool:
    """Whether a running sequence is prefilling the same tokens, as the choices of one request do."""
    primary, max_length = sequence.primary, len(sequence.tokens) - sequence.num_recomputed_tokens
    # Without entropy sums, the hit ends before `page_start`. The first sequence to recompute it caches them.
    page_start = plan.matched_length - plan.matched_length % PAGE_TOKENS
    lengths = [page_start, min(page_start + PAGE_TOKENS, max_length)]
    if primary.first_message_length > plan.matched_length:  # Otherwise something else limits the hit.
        lengths.append(primary.first_message_length)
    keys = {length: primary.keys[length] for length in lengths if plan.hits[0].length < length <= max_length}
    return any(
        other.primary.num_computed_tokens < length <= len(other.tokens) and other.primary.keys[length] == key
        for length, key in keys.items()
        for other in running
    )
