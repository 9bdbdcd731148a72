"""Builds each request's entropy vector during its prefill, from and into the entropy cache."""

import time
from collections.abc import Hashable, Mapping
from itertools import pairwise

import torch
from torch import Tensor

from sharpserve.cache.entropy import EntropyCache, EntropyCacheEntry
from sharpserve.cache.prefix import PAGE_TOKENS, PrefixKeys
from sharpserve.decoding.base import Lens
from sharpserve.decoding.ops.entropy import EntropyJob, compute_entropy_vector
from sharpserve.engine.model.lm_head import LMHead

_CACHE_INTERVAL_TOKENS = 1024


class EntropyTracker:
    """Positions arrive as hidden states, and `advance_trackers` accumulates them into the sums.

    The vector covers the first `length` positions. Other prompts may share the first `first_message_length`.
    """

    def __init__(
        self,
        cache: EntropyCache,
        keys: PrefixKeys,
        layer: int,
        lens: Lens,
        length: int,
        first_message_length: int,
    ) -> None:
        self.layer, self.lens, self.length = layer, lens, length
        self._cache, self._keys, self._first_message_length = cache, keys, first_message_length
        self._cached_lengths = {
            first_message_length,
            length - length % PAGE_TOKENS,
            *range(0, length, _CACHE_INTERVAL_TOKENS),
        }
        self.is_cache_hit: bool | None = None
        self.num_projected_positions = 0
        self.seconds = 0.0
        self.reset()

    def reset(self) -> None:
        self.vector: Tensor | None = None  # Set once all positions are accumulated.
        self.computes_all_later_positions = False  # No position past `length` comes from cached KV pages.
        self.num_seen_positions = 0
        self._num_accumulated_positions = 0
        self._sums: Tensor | None = None
        self._pending_states: list[Tensor] = []  # Seen, but not accumulated.

    def update_keys(self, keys: PrefixKeys) -> None:
        """Other keys mean other hidden states, so the sums start again."""
        if keys is not self._keys:
            self._keys = keys
            self.reset()

    def limit_prefix_hit(self, matched_length: int, next_output_index: int) -> int:
        """How many of `matched_length` tokens with cached KV can be skipped. It changes no state."""
        length, _ = self._find_entry(matched_length, next_output_index)
        return matched_length if length >= self.length else min(matched_length, length)

    def resume(self, matched_length: int, next_output_index: int, start: int) -> None:
        """Loads the entry that `limit_prefix_hit` relied on. The forward pass continues at `start`."""
        length, entry = self._find_entry(matched_length, next_output_index)
        if entry:
            self._sums, self.num_seen_positions = entry.sums, length
            self._pending_states = [] if entry.pending_states is None else [entry.pending_states]
            self._num_accumulated_positions = length - sum(map(len, self._pending_states))
            self.vector = entry.vector if length == self.length else None
        self.is_cache_hit = bool(self.is_cache_hit or entry)
        if length < self.length:
            # Prompts diverge where the KV hit ends, so the next one is likely to need the sums there.
            self._cached_lengths.add(matched_length - matched_length % PAGE_TOKENS)
        self.computes_all_later_positions = start <= self.length

    def add_hidden_states(self, start: int, hidden_states: Tensor, lm_head: LMHead) -> None:
        """Takes the states of the positions from `start` on, and ignores those seen before."""
        stop = min(start + len(hidden_states), self.length)
        if start <= self.num_seen_positions < stop:
            new_states = hidden_states[self.num_seen_positions - start : stop - start, None]
            self._pending_states.append(lm_head.apply_lens(new_states, (self.layer,), self.lens)[:, 0])
            self.num_seen_positions = stop

    def plan_job(self, lengths: list[int]) -> EntropyJob | None:
        """The job that computes the sums over each of `lengths` positions. None if they are known."""
        start, stop = self._num_accumulated_positions, max(lengths)
        if start >= stop:
            return None
        bounds = sorted(bound for bound in {start, *lengths, *self._cached_lengths} if start <= bound <= stop)
        if len(self._pending_states) > 1:
            self._pending_states = [torch.cat([states.float() for states in self._pending_states])]
        segment_lengths = [upper - lower for lower, upper in pairwise(bounds)]
        return EntropyJob(self._sums, self._pending_states[0][: stop - start], segment_lengths)

    def commit_sums(self, lengths: list[int], segments: list[tuple[int, Tensor]]) -> dict[int, Tensor]:
        """Takes each segment's length and sums, and returns the vector over each of `lengths` positions."""
        start = stop = self._num_accumulated_positions
        sums_by_length = {start: self._sums}
        for segment_length, sums in segments:
            self._num_accumulated_positions = stop = stop + segment_length
            self._sums = sums_by_length[stop] = sums
            if stop in self._cached_lengths:
                self._cache.put(self._get_key(stop), EntropyCacheEntry(sums))
        if count := stop - start:
            self.num_projected_positions += count
            [states] = self._pending_states
            self._pending_states = [states[count:]] if count < len(states) else []
        vectors = {
            length: compute_entropy_vector(prefix_sums)
            for length in lengths
            if (prefix_sums := sums_by_length[length]) is not None
        }
        if self._sums is not None and self.length in vectors:
            self.vector = vectors[self.length]
            self._cache.put(self._get_key(self.length), EntropyCacheEntry(self._sums, self.vector))
        return vectors

    def cache_output_states(self, hidden_states: Tensor) -> None:
        """Takes the states from position `length` on, so that the next turn needn't recompute them."""
        assert self._sums is not None
        stop = self.length + len(hidden_states)
        # The next turn's KV hit ends with the output, or at its last full page if the text is retokenized.
        for length in {stop, stop - stop % PAGE_TOKENS}:
            if length > self.length:
                entry = EntropyCacheEntry(self._sums, pending_states=hidden_states[: length - self.length])
                self._cache.put(self._get_key(length), entry)

    def _find_entry(
        self, matched_length: int, next_output_index: int
    ) -> tuple[int, EntropyCacheEntry | None]:
        """The longest cached prefix beyond `num_seen_positions`, or else that length and None."""
        limit = min(next_output_index, self.length)
        page_boundaries = range(limit - limit % PAGE_TOKENS, 0, -PAGE_TOKENS)
        for length in sorted(
            {limit, min(matched_length, limit), min(self._first_message_length, limit), *page_boundaries},
            reverse=True,
        ):
            if length > self.num_seen_positions and (entry := self._cache.get(self._get_key(length))):
                return length, entry
        return self.num_seen_positions, None

    def _get_key(self, length: int) -> Hashable:
        return self._keys[length], self.layer, self.lens


def advance_trackers(
    lengths: Mapping[EntropyTracker, list[int]], lm_head: LMHead
) -> dict[EntropyTracker, dict[int, Tensor]]:
    """Each tracker's vectors over the given numbers of positions, which must not decrease between calls.

    All trackers share one call of `lm_head`, so that a GPU reads its weights only once.
    """
    jobs = {tracker: job for tracker in lengths if (job := tracker.plan_job(lengths[tracker]))}
    start_time = time.perf_counter()
    results = dict(zip(jobs, lm_head.accumulate_entropy(list(jobs.values())) if jobs else [], strict=True))
    position_count = sum(len(job.hidden_states) for job in jobs.values())
    seconds_per_position = (time.perf_counter() - start_time) / max(1, position_count)
    vectors = {}
    for tracker in lengths:
        segments = []
        if job := jobs.get(tracker):
            tracker.seconds += seconds_per_position * len(job.hidden_states)
            segments = list(zip(job.segment_lengths, results[tracker], strict=True))
        vectors[tracker] = tracker.commit_sums(lengths[tracker], segments)
    return vectors


def accumulate_pending_states(cache: EntropyCache, lm_head: LMHead) -> bool:
    """Accumulates one chunk of the states from `cache_output_states`. False if none are pending."""
    if (item := cache.find_newest_pending()) is None:
        return False
    key, entry = item
    assert entry.pending_states is not None
    chunk, remainder = entry.pending_states.tensor_split([lm_head.entropy_chunk_size])
    [[sums]] = lm_head.accumulate_entropy([EntropyJob(entry.sums, chunk, [len(chunk)])])
    cache.put(key, EntropyCacheEntry(sums, pending_states=remainder if len(remainder) else None))
    return True
