"""Runs the draft model, with a KV pool and a prefix cache of its own.

It shares no page with the target model, so the scheduler's preemptions, forks and prefix hits can't
invalidate its KV. A sequence's KV is computed on demand, and may lag its tokens by any number.
"""

from collections.abc import Mapping

from torch import Tensor

from sharpserve.cache.pages import PagePool
from sharpserve.cache.prefix import PAGE_TOKENS, count_common_prefix, count_pages
from sharpserve.engine.backends.base import ModelBackend
from sharpserve.engine.backends.batch import ForwardBatch, TokenChunk
from sharpserve.engine.backends.hidden_states import HiddenStates
from sharpserve.engine.scheduling.sequence import Sequence
from sharpserve.engine.scheduling.token_sequence import TokenSequence

# The draft model skips the start of a long prompt, in blocks of this size, and reads one or two blocks. That
# bounds its prefill. The alignment lets the turns of a conversation share its prefix cache.
_CONTEXT_BLOCK_TOKENS = 512


class _DraftContext:
    """A sequence's tokens from index `offset` on, and their KV in the draft model."""

    def __init__(self, sequence: Sequence, block_size: int) -> None:
        self.offset = max(0, len(sequence.tokens) // block_size - 1) * block_size
        self.confirmed = TokenSequence(sequence.tokens[self.offset :], sequence.request.cache_salt, 0)
        # Their KV follows that of `confirmed`, but isn't in the prefix cache, since they may be rejected.
        self.unconfirmed_tokens: list[int] = []


class DraftModel:
    def __init__(
        self, backend: ModelBackend, page_count: int, max_context_length: int, target_vocab_size: int
    ) -> None:
        """The two models share a tokenizer, but either one's embedding may have more padding rows."""
        backend.allocate_kv_cache(page_count)
        self.backend, self.page_pool = backend, PagePool(page_count)
        self._max_context_length, self._target_vocab_size = max_context_length, target_vocab_size
        self._block_size = min(_CONTEXT_BLOCK_TOKENS, max_context_length // 4)
        self._contexts: dict[Sequence, _DraftContext] = {}

    def prepare_sequence(self, sequence: Sequence, max_draft_count: int) -> int | None:
        """Call it first in a step. Returns the number of tokens without KV, or None if they don't fit."""
        context = self._contexts.get(sequence)
        if context and not self._can_extend_context(context, len(sequence.tokens), max_draft_count):
            self._release_sequence(sequence)
            context = None
        if context is None:
            context = self._contexts[sequence] = _DraftContext(sequence, self._block_size)
        confirmed, pool = context.confirmed, self.page_pool
        confirmed.tokens += sequence.tokens[context.offset + len(confirmed.tokens) :]
        if not confirmed.pages:
            confirmed.pages = pool.find_prefix(confirmed.keys, len(confirmed.tokens) - 1).full_pages
            pool.share_pages(confirmed.pages)
            confirmed.num_computed_tokens = len(confirmed.pages) * PAGE_TOKENS
        # The last token is always computed, since its logits are needed.
        new_tokens = confirmed.tokens[confirmed.num_computed_tokens : -1]
        confirmed.advance(count_common_prefix(context.unconfirmed_tokens, new_tokens), pool)
        context.unconfirmed_tokens = []

        length = len(confirmed.tokens) + max_draft_count
        missing_count = count_pages(length) - len(confirmed.pages)
        if missing_count > pool.num_available_pages or length > self._max_context_length:
            self._release_sequence(sequence)
            return None
        confirmed.pages += [pool.allocate_page() for _ in range(missing_count)]
        return confirmed.num_uncomputed_tokens

    def prefill_tokens(self, sequence: Sequence, token_count: int) -> None:
        """`token_count` must be less than the number of tokens without KV."""
        confirmed = self._contexts[sequence].confirmed
        start = confirmed.num_computed_tokens
        self._run_forward([TokenChunk(confirmed.tokens[start : start + token_count], start, confirmed.pages)])
        confirmed.advance(token_count, self.page_pool)

    def compute_logits(self, draft_tokens: Mapping[Sequence, list[int]]) -> Tensor:
        """The logits after each sequence's draft tokens. Within a step, each call must extend them."""
        contexts, chunks = [self._contexts[sequence] for sequence in draft_tokens], []
        for context, tokens in zip(contexts, draft_tokens.values(), strict=True):
            confirmed, known_count = context.confirmed, len(context.unconfirmed_tokens)
            new_tokens = confirmed.tokens[confirmed.num_computed_tokens :] + tokens[known_count:]
            chunks.append(
                TokenChunk(new_tokens, confirmed.num_computed_tokens + known_count, confirmed.pages)
            )
        hidden = self._run_forward(chunks)
        for context, tokens in zip(contexts, draft_tokens.values(), strict=True):
            confirmed, context.unconfirmed_tokens = context.confirmed, list(tokens)
            confirmed.advance(len(confirmed.tokens) - confirmed.num_computed_tokens, self.page_pool)
        last_rows = [chunk.first_row + len(chunk.tokens) - 1 for chunk in chunks]
        return self.backend.lm_head.compute_logits(hidden[last_rows])[:, : self._target_vocab_size]

    def release_inactive_sequences(self) -> None:
        """Those that finished or were preempted. Their full pages stay in the prefix cache."""
        for sequence in [sequence for sequence in self._contexts if not sequence.primary.pages]:
            self._release_sequence(sequence)

    def _can_extend_context(self, context: _DraftContext, token_count: int, max_draft_count: int) -> bool:
        """After a discarded step, all `token_count` tokens have KV, so none would yield logits."""
        length = token_count - context.offset
        return context.confirmed.num_computed_tokens < length <= self._max_context_length - max_draft_count

    def _release_sequence(self, sequence: Sequence) -> None:
        self.page_pool.release_pages(self._contexts.pop(sequence).confirmed.pages)

    def _run_forward(self, chunks: list[TokenChunk]) -> Tensor:
        vocab_size, last_layer = self.backend.lm_head.vocab_size, len(self.backend.layer_devices)
        for chunk in chunks:  # The target can sample padding rows that this model lacks.
            chunk.tokens = [token if token < vocab_size else 0 for token in chunk.tokens]
        states = HiddenStates({last_layer})
        self.backend.forward(ForwardBatch(chunks), states)
        return states.all_rows[last_layer]
