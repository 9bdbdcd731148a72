"""Gives each running token sequence of a hybrid model a state slot. The other slots hold snapshots.

A recurrent state can't be truncated, so cached KV pages are reused only up to a snapshot. Snapshots are
taken where a later request is likely to continue, and a prefill chunk ends at each of those lengths.
"""

from collections.abc import Iterable

from sharpserve.cache.prefix import PAGE_TOKENS
from sharpserve.cache.snapshots import Snapshot, SnapshotPool
from sharpserve.engine.backends.state_cache import NUM_RESERVED_SLOTS, SLOTS_PER_SEQUENCE, StateCache
from sharpserve.engine.scheduling.page_allocator import AllocationPlan
from sharpserve.engine.scheduling.sequence import Sequence
from sharpserve.engine.scheduling.token_sequence import TokenSequence

# A chat template may drop the end of its generation prompt, such as an opening <think>, in the next turn.
_GENERATION_PROMPT_TOKENS = 8


class StateAllocator:
    def __init__(self, state_cache: StateCache) -> None:
        self._state_cache = state_cache
        self.pool = SnapshotPool(range(NUM_RESERVED_SLOTS, state_cache.slot_count))
        self.max_sequences = self.pool.num_available_slots // SLOTS_PER_SEQUENCE

    def allocate_slots(self, sequence: Sequence, plan: AllocationPlan) -> None:
        """Restores the snapshot at the end of each of the plan's hits."""
        pairs = list(zip(sequence.token_sequences, plan.hits, strict=True))
        # All are looked up first, so that an allocation evicts no snapshot that a later copy reads.
        snapshots = [self.pool.get_snapshot(item.keys[hit.length]) for item, hit in pairs]
        for (item, hit), snapshot in zip(pairs, snapshots, strict=True):
            item.state_slot = self.pool.allocate_slot()
            if snapshot:
                self._state_cache.copy_slot(snapshot.slot, item.state_slot)
            lengths = _select_snapshot_lengths(item, plan.matched_length)
            item.snapshot_lengths = sorted(length for length in lengths if length > hit.length)

    def take_snapshot(self, token_sequence: TokenSequence) -> None:
        """Call it before the next forward pass is queued. It does nothing if all slots are allocated."""
        key = token_sequence.keys[length := token_sequence.num_computed_tokens]
        if self.pool.num_available_slots and not self.pool.get_snapshot(key):
            slot = self.pool.allocate_slot()
            self._state_cache.copy_slot(token_sequence.state_slot, slot)
            self.pool.add_snapshot(key, Snapshot(slot, length))

    def release_slot(self, token_sequence: TokenSequence) -> None:
        """The slot becomes a snapshot. Call it before `token_sequence` releases its pages."""
        slot, length = token_sequence.state_slot, token_sequence.num_computed_tokens
        # They differ after a failed forward pass, and if overlapped scheduling has queued a further one.
        if self._state_cache.lengths[slot] == length:
            self.pool.add_snapshot(token_sequence.keys[length], Snapshot(slot, length))
        else:
            self.pool.free_slot(slot)


def _select_snapshot_lengths(token_sequence: TokenSequence, matched_length: int) -> set[int]:
    """For the same prompt again, for another with the same shared prefix, and for the next turn."""
    prompt_end = token_sequence.reusable_length
    shared_length = min(matched_length, len(token_sequence.tokens) - 1)  # For a fork, it includes output.
    prefix_ends = (shared_length, prompt_end - _GENERATION_PROMPT_TOKENS)
    return {prompt_end, *(length - length % PAGE_TOKENS for length in prefix_ends)}


def is_snapshot_in_flight(sequence: Sequence, plan: AllocationPlan, running: Iterable[Sequence]) -> bool:
    """Whether a running sequence has yet to pass a snapshot length that would extend the plan's hit."""
    max_length = len(sequence.tokens) - sequence.num_recomputed_tokens
    return any(
        max(plan.hits[0].length + 1, other.primary.num_computed_tokens) <= length <= max_length
        and other.primary.keys[length] == sequence.primary.keys[length]
        for other in running
        for length in other.primary.snapshot_lengths
    )
