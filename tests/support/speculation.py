"""An engine with a draft model whose KV is checked, on a simulated clock."""

from dataclasses import dataclass, replace

from sharpserve.cache.prefix import PAGE_TOKENS
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.core import Engine
from sharpserve.engine.speculation.draft_model import DraftModel


@dataclass
class SimulatedClock:
    seconds: float = 0.0

    def __call__(self):
        return self.seconds


class TimedBackend:
    """A forward pass advances `clock` by `cost` for each `free_rows` rows, and by at least `cost`."""

    def __init__(self, backend, clock, cost, free_rows):
        self._backend, self._clock, self._cost, self._free_rows = backend, clock, cost, free_rows
        self.row_counts = []

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def compute_cost(self, row_count):
        return self._cost * max(1, row_count / self._free_rows)

    def forward(self, batch, states):
        self.row_counts.append(len(batch.tokens))
        self._clock.seconds += self.compute_cost(len(batch.tokens))
        self._backend.forward(batch, states)


class CheckedDraftModel(DraftModel):
    """Asserts that each KV slot that it reads was computed from the sequence's own tokens and salt."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._slot_hashes = {}

    def _run_forward(self, chunks):
        owners = {id(context.confirmed.pages): item for item, context in self._contexts.items()}
        for chunk in chunks:
            sequence = owners[id(chunk.pages)]
            context, prefix_hash = self._contexts[sequence], hash(sequence.request.cache_salt)
            tokens = [*sequence.tokens[context.offset :], *self._draft_tokens.get(sequence, ())]
            assert chunk.tokens == tokens[chunk.start : chunk.stop]
            assert sequence not in self._draft_tokens or chunk.stop == len(tokens)
            for position, token in enumerate(tokens[: chunk.stop]):
                prefix_hash = hash((prefix_hash, token))
                slot = chunk.pages[position // PAGE_TOKENS], position % PAGE_TOKENS
                if position >= chunk.start:
                    self._slot_hashes[slot] = prefix_hash
                assert self._slot_hashes[slot] == prefix_hash
        return super()._run_forward(chunks)

    def prefill_tokens(self, sequence, token_count):
        self._draft_tokens = {}
        super().prefill_tokens(sequence, token_count)

    def compute_logits(self, draft_tokens):
        self._draft_tokens = draft_tokens
        return super().compute_logits(draft_tokens)


def build_speculative_engine(
    target, draft, clock, *, draft_cost=0.01, free_rows=8, page_count=128, draft_pages=64, **settings
):
    """`target` and `draft` are engines, which can't be used afterwards. A step of the target costs 1."""
    backend = TimedBackend(target.loaded_model.backend, clock, 1, free_rows)
    draft_model = None
    if draft:
        draft_backend = TimedBackend(draft.loaded_model.backend, clock, draft_cost, free_rows)
        context_length, vocab_size = draft_pages // 2 * PAGE_TOKENS, backend.lm_head.vocab_size
        draft_model = CheckedDraftModel(draft_backend, draft_pages, context_length, vocab_size)
    loaded_model = replace(target.loaded_model, backend=backend)
    return Engine(loaded_model, target.model, EngineConfig(**settings), page_count, draft_model)
