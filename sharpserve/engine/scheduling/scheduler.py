"""Decides what the next forward pass computes.

There are no phases. Each sequence's computed tokens catch up with its known tokens, under one token budget.
That one rule gives continuous batching, chunked prefill and prefix reuse. The rest is fairness: no group of
requests, however long or numerous, may keep a short request waiting.
"""

import time
from bisect import insort
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple, Self

from sharpserve.cache.pages import PagePool
from sharpserve.cache.prefix import PAGE_TOKENS, count_pages
from sharpserve.engine.backends.base import BackendCapabilities
from sharpserve.engine.backends.state_cache import StateCache
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.execution.runner_output import ModelRunnerOutput
from sharpserve.engine.scheduling.page_allocator import (
    AllocationPlan,
    CopyPages,
    LimitPrefixHit,
    PageAllocator,
    is_prefix_in_flight,
)
from sharpserve.engine.scheduling.sequence import Sequence
from sharpserve.engine.scheduling.state_allocator import StateAllocator, is_snapshot_in_flight

_OLDEST_FIRST_PERIOD = 4  # In steps. In the other steps, the cheapest prefill goes first.
_DECODE_COST_PER_SEQUENCE = 20  # In tokens. A costlier method counts as several of `max_sequences`.
_MAX_FAILED_ADMISSIONS = 4  # In one step. Each costs a lookup in the prefix cache.
_PREEMPTION_RATIO = 4  # A new request may preempt one that holds this many times the pages that it needs.
_NGRAM_ROWS = 8  # The default of `speculative_rows` in an engine without a `Speculator`.

_get_arrival_time = attrgetter("arrival_time")
_get_prefill_cost = attrgetter("prefill_cost")


@dataclass(frozen=True, kw_only=True)
class SchedulerLimits:
    max_sequences: int
    prefill_budget: int
    interleaved_prefill_budget: int
    speculative_rows: int
    min_ngram_size: int
    short_rope_length: int = 0

    @classmethod
    def from_config(cls, config: EngineConfig, capabilities: BackendCapabilities) -> Self:
        speculative_rows = _NGRAM_ROWS if config.speculative_rows is None else config.speculative_rows
        return cls(
            max_sequences=config.max_num_seqs or capabilities.default_max_num_seqs,
            prefill_budget=config.max_num_batched_tokens or capabilities.default_max_num_batched_tokens,
            interleaved_prefill_budget=(
                config.interleaved_prefill_tokens or capabilities.default_interleaved_prefill_tokens
            ),
            speculative_rows=speculative_rows if capabilities.supports_speculation else 0,
            min_ngram_size=capabilities.min_ngram_size,
        )


class ScheduledSequence(NamedTuple):
    sequence: Sequence
    token_counts: list[int]  # For each of its token sequences, without draft tokens.
    matched_length: int | None = None  # `AllocationPlan.matched_length`, in the step that admits it.


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        limits: SchedulerLimits,
        copy_pages: CopyPages,
        limit_prefix_hit: LimitPrefixHit,
        state_cache: StateCache | None = None,
    ) -> None:
        self.waiting: list[Sequence] = []  # Both lists are sorted by arrival time.
        self.running: list[Sequence] = []
        self.limits, self._pool = limits, pool
        self._states = states = StateAllocator(state_cache) if state_cache else None
        if states:  # Rejected draft tokens couldn't be removed from a recurrent state.
            max_sequences = min(limits.max_sequences, states.max_sequences)
            self.limits = replace(limits, max_sequences=max_sequences, speculative_rows=0)
        self._allocator = PageAllocator(pool, copy_pages, limit_prefix_hit, states.pool if states else None)
        self._running_counts: Counter[str | None] = Counter()  # By group id.
        self._step_index = 0

    def add_sequence(self, sequence: Sequence) -> None:
        sequence.update_prefill_cost()
        insort(self.waiting, sequence, key=_get_arrival_time)

    def remove_sequence(self, sequence: Sequence) -> None:
        sequence.is_finished = True
        if sequence.primary.pages:
            self._release_sequence(sequence)
        else:
            self.waiting.remove(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """Releases the sequence's pages, and queues it to be recomputed."""
        self._release_sequence(sequence)
        self.add_sequence(sequence)
        sequence.num_preemptions += 1

    def schedule(self) -> list[ScheduledSequence]:
        self._step_index += 1
        preempted = self._allocate_or_preempt()
        scheduled = self._schedule_decodes()
        budget = self.limits.prefill_budget
        if any(
            sequence.primary.num_computed_tokens >= sequence.num_prompt_tokens for sequence, _, _ in scheduled
        ):
            budget = min(budget, self.limits.interleaved_prefill_budget)
        scheduled += self._schedule_prefills(budget, preempted)

        if len(scheduled) < self.limits.speculative_rows:
            max_count = self._get_max_draft_count(sum(sum(entry.token_counts) for entry in scheduled))
            for sequence, _, _ in scheduled:
                if not sequence.has_pending_token:
                    tokens = sequence.propose_draft_tokens(max_count, self.limits.min_ngram_size)
                    sequence.draft_tokens = self._truncate_at_short_rope_length(sequence, tokens)
        return scheduled

    def set_draft_tokens(self, drafts: Mapping[Sequence, list[int]]) -> None:
        """A draft that crosses a page boundary gets the next page early, or is truncated if few remain."""
        for sequence, tokens in drafts.items():
            for item in sequence.token_sequences:
                is_crossing = count_pages(len(item.tokens) + len(tokens)) > len(item.pages)
                if is_crossing and self._pool.num_available_pages > 2 * len(self.running):
                    item.pages.append(self._pool.allocate_page())
                tokens = tokens[: len(item.pages) * PAGE_TOKENS - len(item.tokens)]
            sequence.draft_tokens = self._truncate_at_short_rope_length(sequence, tokens)

    def expects_draft_tokens(self) -> bool:
        """Whether to wait for pending tokens, since drafts can only follow tokens that the host has."""
        if len(self.running) >= self.limits.speculative_rows:
            return False
        max_count = self._get_max_draft_count(sum(len(sequence.token_sequences) for sequence in self.running))
        return any(
            sequence.propose_draft_tokens(max_count, self.limits.min_ngram_size) for sequence in self.running
        )

    def mark_computed(self, scheduled: Iterable[ScheduledSequence]) -> None:
        """Call it once the forward pass is queued, and the host has the tokens that it reads."""
        for sequence, token_counts, _ in scheduled:
            if not sequence.is_finished:
                sequence.total_draft_tokens += len(sequence.draft_tokens)
                for token_sequence, token_count in zip(sequence.token_sequences, token_counts, strict=True):
                    token_sequence.advance(token_count, self._pool)
                    if self._states and token_sequence.num_computed_tokens in token_sequence.snapshot_lengths:
                        self._states.take_snapshot(token_sequence)

    def append_shared_tokens(self, sequence: Sequence, tokens: list[int]) -> None:
        """For a new sequence: the output tokens that it shares with its parent."""
        for token_sequence in sequence.token_sequences:
            token_sequence.tokens.extend(tokens)
        sequence.next_output_index = len(sequence.tokens)

    def update_from_output(self, output: ModelRunnerOutput) -> None:
        for position in output.positions:
            sequence = position.sequence
            sequence.next_output_index = position.token_index + 1
            if position.token_index < sequence.num_prompt_tokens or sequence.max_tokens == 0:
                continue
            for token_sequence in sequence.token_sequences:
                token_sequence.tokens.append(position.token)
                if position.forks:
                    token_sequence.cache_computed_tokens(self._pool)
            if sequence.draft_tokens:
                self._verify_draft_token(sequence, position.token)

    def _verify_draft_token(self, sequence: Sequence, sampled_token: int) -> None:
        if sequence.draft_tokens[sequence.num_accepted_tokens :][:1] == [sampled_token]:
            sequence.num_accepted_tokens += 1
            sequence.total_accepted_tokens += 1
            for token_sequence in sequence.token_sequences:
                token_sequence.advance(1, self._pool)
        else:
            sequence.draft_tokens, sequence.num_accepted_tokens = [], 0

    def _release_sequence(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._running_counts[group_id := sequence.request.group_id] -= 1
        if not self._running_counts[group_id]:
            del self._running_counts[group_id]
        sequence.draft_tokens, sequence.num_accepted_tokens = [], 0
        for token_sequence in sequence.token_sequences:
            if self._states:
                self._states.release_slot(token_sequence)
            token_sequence.release_pages(self._pool)

    def _get_max_draft_count(self, row_count: int) -> int:
        """For each sequence. The rows up to `speculative_rows` are divided evenly."""
        return self.limits.speculative_rows // max(1, row_count) - 1

    def _truncate_at_short_rope_length(self, sequence: Sequence, draft_tokens: list[int]) -> list[int]:
        for item in sequence.token_sequences:
            if self.limits.short_rope_length and not item.rotary_offset:
                draft_tokens = draft_tokens[: self.limits.short_rope_length - len(item.tokens)]
        return draft_tokens

    def _preempt_at_short_rope_length(self) -> list[Sequence]:
        """The next token changes LongRoPE's factors at every position, so their KV must be recomputed."""
        sequences = [
            sequence
            for sequence in self.running
            if sequence.num_remaining_tokens > 0
            and any(
                item.num_computed_tokens == self.limits.short_rope_length and not item.rotary_offset
                for item in sequence.token_sequences
            )
        ]
        for sequence in sequences:
            self.preempt(sequence)
        return sequences

    def _allocate_or_preempt(self) -> list[Sequence]:
        """Returns the preempted sequences. They may have a pending token, so they skip this step."""
        preempted = self._preempt_at_short_rope_length() if self.limits.short_rope_length else []
        at_page_end = [
            (sequence, token_sequence)
            for sequence in self.running
            for token_sequence in sequence.token_sequences
            if token_sequence.num_computed_tokens == len(token_sequence.pages) * PAGE_TOKENS
            and sequence.num_remaining_tokens > 0
        ]
        while len(at_page_end) > self._pool.num_available_pages:
            preempted.append(self.running[-1])
            self.preempt(preempted[-1])
            at_page_end = [pair for pair in at_page_end if pair[0] is not preempted[-1]]
        for _, token_sequence in at_page_end:
            self._allocator.append_pages(token_sequence)
        if victim := self._find_victim_for_short_request():
            preempted.append(victim)
            self.preempt(victim)
        return preempted

    def _find_victim_for_short_request(self) -> Sequence | None:
        """Each sequence is a victim at most once, so that short requests can't starve it."""
        if (
            not self.waiting
            or len(self.running) >= 2 * self.limits.max_sequences
            or self._count_reserved_pages()
        ):
            return None
        new_sequences = (
            sequence
            for sequence in self.waiting
            if sequence.admission_time is None and sequence.request.group_id not in self._running_counts
        )
        shortest = min(new_sequences, key=_get_prefill_cost, default=None)
        if shortest is None or shortest.num_missing_pages <= self._pool.num_available_pages:
            return None
        min_page_count = _PREEMPTION_RATIO * shortest.num_missing_pages
        for sequence in reversed(self.running[1:]):
            if len(sequence.primary.pages) >= min_page_count and not sequence.num_preemptions:
                return sequence
        return None

    def _schedule_decodes(self) -> list[ScheduledSequence]:
        """Round-robin, if more than `max_sequences` are running."""
        ready = [
            sequence
            for sequence in self.running
            if sequence.num_uncomputed_tokens == 1
            and (sequence.num_remaining_tokens > 0 or not sequence.has_pending_token)
        ]
        ready.sort(key=lambda sequence: sequence.last_scheduled_step)
        scheduled, capacity = [], float(self.limits.max_sequences)
        for sequence in ready:
            if capacity <= 0:
                break
            capacity -= max(1, sequence.logits_cost / _DECODE_COST_PER_SEQUENCE)
            sequence.last_scheduled_step = self._step_index
            scheduled.append(ScheduledSequence(sequence, [1] * len(sequence.token_sequences), None))
        return scheduled

    def _schedule_prefills(self, budget: float, preempted: list[Sequence]) -> list[ScheduledSequence]:
        candidates = [sequence for sequence in self.running if sequence.num_uncomputed_tokens > 1]
        for sequence in candidates:
            sequence.update_prefill_cost()
        if len(self.running) < 2 * self.limits.max_sequences:
            candidates += [sequence for sequence in self.waiting if sequence not in preempted]
        if self._step_index % _OLDEST_FIRST_PERIOD:
            candidates.sort(key=_get_prefill_cost)

        scheduled = []
        deferred_groups: set[str | None] = set()
        for sequence in candidates:
            if budget <= 0:
                break
            plan = None
            if not sequence.primary.pages:
                group_id = sequence.request.group_id
                is_deferred = group_id in deferred_groups or len(deferred_groups) >= _MAX_FAILED_ADMISSIONS
                if is_deferred or not self._has_capacity(group_id):
                    continue
                for token_sequence in sequence.token_sequences:
                    token_sequence.select_rotary_factors(self.limits.short_rope_length)
                plan = self._allocator.plan_allocation(sequence)
                if not self._admit_sequence(sequence, plan):
                    deferred_groups.add(group_id)
                    continue
            token_counts, cost = _choose_chunk(sequence, budget)
            scheduled.append(ScheduledSequence(sequence, token_counts, plan.matched_length if plan else None))
            budget -= cost
        return scheduled

    def _has_capacity(self, group_id: str | None) -> bool:
        """Above `max_sequences`, a group with no running sequence may still have one admitted."""
        return len(self.running) < self.limits.max_sequences * (1 if group_id in self._running_counts else 2)

    def _count_reserved_pages(self) -> int:
        """Free pages are reserved for the oldest waiting sequence after `max_sequences` bypasses."""
        oldest = self.waiting[0]
        return oldest.num_missing_pages if oldest.num_bypasses >= self.limits.max_sequences else 0

    def _admit_sequence(self, sequence: Sequence, plan: AllocationPlan) -> bool:
        oldest, remaining_count = self.waiting[0], self._pool.num_available_pages - plan.page_count
        reserved_count = 0 if sequence is oldest else self._count_reserved_pages()
        if reserved_count > remaining_count or is_prefix_in_flight(sequence, plan, self.running):
            return False
        if self._states and is_snapshot_in_flight(sequence, plan, self.running):
            return False
        if sequence is not oldest and oldest.num_missing_pages > remaining_count:
            oldest.num_bypasses += 1
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_get_arrival_time)
        self._running_counts[sequence.request.group_id] += 1
        if self._states:
            self._states.allocate_slots(sequence, plan)
        self._allocator.allocate_pages(sequence, plan)
        if sequence.admission_time is None:
            sequence.admission_time = time.perf_counter()
            sequence.num_cached_tokens = sequence.primary.num_computed_tokens
        return True


def _choose_chunk(sequence: Sequence, budget: float) -> tuple[list[int], float]:
    """The token counts that fit in `budget`, and their cost. Scored prompt tokens cost more."""
    rows_per_token, uncomputed_count = len(sequence.token_sequences), sequence.num_uncomputed_tokens
    scored_count = min(sequence.num_recomputed_tokens, uncomputed_count) - 1
    unscored_count = min(uncomputed_count - scored_count, int(budget // rows_per_token))
    scored_budget = budget - unscored_count * rows_per_token
    scored_count = min(scored_count, int(scored_budget // (rows_per_token + sequence.logits_cost)))
    # Token sequences are aligned at their ends, so that they reach each scored position in the same step.
    deferred_count = uncomputed_count - max(1, unscored_count + scored_count)
    after_snapshot_count = max(item.count_tokens_after_snapshot() for item in sequence.token_sequences)
    token_counts = [
        max(0, item.num_uncomputed_tokens - max(deferred_count, after_snapshot_count))
        for item in sequence.token_sequences
    ]
    if after_snapshot_count > deferred_count:
        return token_counts, sum(token_counts)
    return token_counts, budget if deferred_count else sum(token_counts) + scored_count * sequence.logits_cost
