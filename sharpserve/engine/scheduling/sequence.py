"""The scheduler's state for a request: tokens, pages, counters and status. Only the scheduler writes it."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from sharpserve.cache.prefix import PAGE_TOKENS, count_common_prefix
from sharpserve.decoding.base import MethodRequirements
from sharpserve.engine.request import EngineRequest
from sharpserve.engine.scheduling.ngram_proposer import NgramProposer
from sharpserve.engine.scheduling.token_sequence import TokenSequence


def _build_token_sequences(
    request: EngineRequest, requirements: MethodRequirements, eos_token_ids: Collection[int]
) -> list[TokenSequence]:
    """The primary sequence, and then the contrast sequence if the method has one."""
    prompt, salt, logprob_start = request.prompt, request.cache_salt, request.logprob_start_len
    scored_count = 0 if logprob_start is None else len(prompt) - logprob_start
    # Without `prompt_length`, all of a scored prompt counts as output.
    prompt_length = request.prompt_length or (1 if logprob_start else len(prompt))
    steering = requirements.steering_intervention
    build_sequence = partial(TokenSequence, eos_token_ids=eos_token_ids)
    primary = build_sequence(
        prompt, salt, scored_count, steering and replace(steering, start=prompt_length - 1)
    )
    if contrast := requirements.contrast_intervention:
        return [primary, build_sequence(prompt, salt, scored_count, contrast, shares_lower_layers=True)]
    if request.contrast_prompt:
        return [primary, build_sequence(request.contrast_prompt, salt, scored_count)]
    return [primary]


def _find_first_paired_index(request: EngineRequest) -> int:
    """The start of the two prompts' common suffix: the first token that the contrast sequence predicts."""
    if request.contrast_prompt is None:
        return 0
    return len(request.prompt) - count_common_prefix(request.prompt[::-1], request.contrast_prompt[:0:-1])


def _estimate_logits_cost(requirements: MethodRequirements) -> float:
    """In prefill tokens. A projection costs up to a quarter of one, and a pass over the logits less."""
    projection_count = 1 + len(requirements.layers) + len(requirements.contrast_layers)
    return (projection_count + requirements.num_logits_passes / 4) / 4


class Sequence:
    def __init__(
        self,
        request: EngineRequest,
        requirements: MethodRequirements,
        max_model_len: int,
        arrival_time: float,
        eos_token_ids: Collection[int],
    ) -> None:
        self.request, self.requirements, self.arrival_time = request, requirements, arrival_time
        self.token_sequences = _build_token_sequences(request, requirements, eos_token_ids)
        self.primary = self.token_sequences[0]
        self.tokens = self.primary.tokens
        self.num_prompt_tokens = len(request.prompt)
        self.first_paired_index = _find_first_paired_index(request)
        capacity, max_tokens = (
            max(0, max_model_len - max(map(len, request.prompts))),
            request.sampling.max_tokens,
        )
        self.max_tokens = capacity if max_tokens is None else min(max_tokens, capacity)
        self.logits_cost = _estimate_logits_cost(requirements)
        # An `AnswerSelector` selects among candidates by their traces.
        fork_config = requirements.fork_config
        self.is_candidate = fork_config is not None and not fork_config.is_per_span and self.max_tokens > 0
        self.collects_trace = request.confidence or request.return_trace or self.is_candidate
        # If `max_tokens` is 0, the scored part of the prompt is the output.
        scored_start = request.logprob_start_len if self.max_tokens == 0 else None
        self.first_output_index = scored_start or self.num_prompt_tokens

        # The index of the next token that the host lacks a result for: a prompt token to score, or a new one.
        self.next_output_index = request.logprob_start_len or self.num_prompt_tokens
        self.is_finished = False
        self.admission_time: float | None = None
        self.last_scheduled_step = -1
        self.prefill_cost = 0.0
        self.num_cached_tokens = 0
        self.num_preemptions = 0
        self.num_bypasses = 0  # Admissions of later sequences that took pages which this one needed.

        self.ngram_proposer = NgramProposer(self.tokens)
        self.draft_tokens: list[int] = []  # Of the current step.
        self.num_accepted_tokens = 0
        self.total_draft_tokens = self.total_accepted_tokens = 0

    @property
    def num_uncomputed_tokens(self) -> int:
        """The number of tokens to compute before the next one can be sampled."""
        primary, last = self.primary, self.token_sequences[-1]
        return max(
            len(primary.tokens) - primary.num_computed_tokens, len(last.tokens) - last.num_computed_tokens, 1
        )

    @property
    def is_decoding(self) -> bool:
        """Whether only its last sampled token remains to be computed."""
        return self.num_uncomputed_tokens == 1 and len(self.tokens) > self.num_prompt_tokens

    @property
    def has_pending_token(self) -> bool:
        """Whether the next token has been sampled, but hasn't reached the host."""
        return self.primary.num_computed_tokens == len(self.tokens)

    @property
    def num_remaining_tokens(self) -> int:
        """The number of tokens that `max_tokens` still allows."""
        return self.num_prompt_tokens + self.max_tokens - len(self.tokens) - self.has_pending_token

    @property
    def num_recomputed_tokens(self) -> int:
        """The number of trailing tokens that can't come from the cache, because their logits are needed."""
        return len(self.tokens) - self.next_output_index + 1

    @property
    def num_missing_pages(self) -> int:
        return sum(token_sequence.num_missing_pages for token_sequence in self.token_sequences)

    def estimate_size(self) -> float:
        """In prefill tokens: its length, plus the cost of the positions that it has yet to score."""
        token_count = sum(len(token_sequence.tokens) for token_sequence in self.token_sequences)
        return token_count + self.num_recomputed_tokens * self.logits_cost

    def update_prefill_cost(self) -> None:
        """The cost is stored, since every step sorts the whole queue by it."""
        token_count = self.num_uncomputed_tokens * len(self.token_sequences)
        self.prefill_cost = token_count + self.num_recomputed_tokens * self.logits_cost

    def propose_draft_tokens(self, max_count: int, min_ngram_size: int) -> list[int]:
        """The drafts fit in the allocated pages, and in `max_tokens`."""
        if not self.is_decoding:
            return []
        capacity = min(-len(token_sequence.tokens) % PAGE_TOKENS for token_sequence in self.token_sequences)
        return self.ngram_proposer.propose(
            min(max_count, capacity, self.num_remaining_tokens - 1), min_ngram_size
        )
