"""Chooses each step's draft tokens, from n-gram matches and the draft model, by their expected gain in time.

A draft token is worth the probability that it is accepted, times the time that a token takes. It costs a row
of the target's forward pass and, unless it is an n-gram match, a pass of the draft model. All four are
measured while serving. The target samples every token from its own logits, whatever is chosen here.
"""

import math
from collections.abc import Callable
from time import perf_counter
from weakref import WeakSet

from sharpserve.engine.failures import suppress_out_of_memory
from sharpserve.engine.model.loader import LoadedModel
from sharpserve.engine.sampling.state import SamplingState
from sharpserve.engine.scheduling.scheduler import ScheduledSequence
from sharpserve.engine.scheduling.sequence import Sequence
from sharpserve.engine.speculation.draft_model import DraftModel
from sharpserve.engine.speculation.estimates import BatchEstimates, MovingAverage
from sharpserve.engine.speculation.proposals import AcceptanceRates, Draft

_DEFAULT_MAX_ROWS = 16
_MIN_PROBABILITY = 0.05  # A token that is accepted less often isn't drafted, even if its row seems free.

# The draft model's prefill is wasted if the output ends early, and a retry after a bad estimate may be too.
# Both need credit in a token bucket of seconds. It receives this fraction of the engine's time, plus the time
# that the draft model saves, minus the time that it costs.
_CREDIT_FRACTION = 0.01
_MAX_CREDIT_STEPS = 16  # The bucket's capacity, in decode steps.
_MAX_DEBT_STEPS = 0.25  # A prefill may start at this much below zero.
_PREFILL_CHUNK_TOKENS = 64
_MAX_PREFILL_CHUNKS = 4  # For a sequence in one step. It bounds the pause between two tokens.
_MAX_LAG_TOKENS = 16  # Up to this many tokens without draft KV are computed in the first draft pass.


def supports_speculator(model: LoadedModel) -> bool:
    """A recurrent state can't discard a rejected draft token."""
    return model.backend.name == "fused" and not model.architecture.recurrent_layers


class Speculator:
    def __init__(
        self,
        draft_model: DraftModel | None,
        max_rows: int | None,
        get_sampling_state: Callable[[Sequence], SamplingState],
    ) -> None:
        """Without `draft_model`, it drafts only n-gram matches."""
        self.draft_model, self.get_sampling_state = draft_model, get_sampling_state
        self._max_rows = max_rows = _DEFAULT_MAX_ROWS if max_rows is None else max_rows
        self._acceptance_rates = AcceptanceRates()
        self._estimates_by_rows = [BatchEstimates(rows, max_rows) for rows in range(max_rows + 1)]
        self._credit_seconds = 0.0
        self._prefill_seconds_per_token = MovingAverage(0)
        self._prefilling = WeakSet[Sequence]()  # Whose draft prefill has started and isn't complete.
        # Of the current step.
        self._drafts: list[Draft] = []
        self._estimates, self._row_count = self._estimates_by_rows[0], 0
        self._draft_seconds = self._step_start_time = 0.0

    def propose_draft_tokens(self, scheduled: list[ScheduledSequence]) -> dict[Sequence, list[int]]:
        """Only a step without prefill gets draft tokens, since a prefill is already bound by compute."""
        if self.draft_model:
            self.draft_model.release_inactive_sequences()
        sequences = [entry.sequence for entry in scheduled]
        self._drafts, self._draft_seconds = [], 0.0
        self._row_count = sum(len(sequence.token_sequences) for sequence in sequences)
        if 0 < self._row_count < self._max_rows and all(sequence.is_decoding for sequence in sequences):
            self._estimates = self._estimates_by_rows[self._row_count]
            self._drafts = list(map(self._create_draft, sequences))
            if self._estimates.base_seconds < math.inf:
                with suppress_out_of_memory():
                    self._extend_drafts([draft for draft in self._drafts if draft.max_count > 0])
        self._step_start_time = perf_counter()
        return {draft.sequence: draft.tokens for draft in self._drafts}

    def record_step(self) -> None:
        """Call it once the step's tokens are appended to their sequences."""
        seconds, estimates, drafts = perf_counter() - self._step_start_time, self._estimates, self._drafts
        self._credit_seconds += _CREDIT_FRACTION * seconds
        if not drafts:
            return
        model_token_count = sum(draft.record_acceptance() for draft in drafts)
        if (base_seconds := estimates.base_seconds) < math.inf:
            token_count = sum(draft.num_sampled_tokens for draft in drafts)
            estimates.record_throughput(token_count / len(drafts), seconds + self._draft_seconds)
            if self._draft_seconds:
                extra_seconds = self._draft_seconds + self._estimate_extra_seconds(
                    estimates.base_rows, self._row_count
                )
                self._credit_seconds += model_token_count * base_seconds / len(drafts) - extra_seconds
            capacity = _MAX_CREDIT_STEPS * base_seconds
            self._credit_seconds = min(self._credit_seconds, capacity)
        estimates.step_costs.add_sample(self._row_count, seconds)

    def _create_draft(self, sequence: Sequence) -> Draft:
        max_count = min(sequence.num_remaining_tokens - 1, self._max_rows - self._row_count)
        return Draft(sequence, self.get_sampling_state(sequence), max_count, self._acceptance_rates)

    def _extend_drafts(self, drafts: list[Draft]) -> None:
        """Each round adds a token to every draft for which it pays, and ends the other drafts."""
        if model := self.draft_model:
            self._prepare_draft_model(model, drafts)
        while drafts:
            proposals = {draft: draft.ngram_proposal for draft in drafts if draft.ngram_proposal}
            model_drafts = [draft for draft in drafts if draft.can_use_model]
            if model and model_drafts and self._estimate_model_gain(model_drafts) > 0:
                start_time = perf_counter()
                logits = model.compute_logits({draft.sequence: draft.tokens for draft in model_drafts})
                for draft, row in zip(model_drafts, logits, strict=True):
                    proposals[draft] = draft.sample_model_proposal(row, model.backend.sample_tokens)
                self._estimates.draft_pass_seconds.add_sample(seconds := perf_counter() - start_time)
                self._draft_seconds += seconds
            drafts, _ = self._select_drafts(
                {draft: item.acceptance.value for draft, item in proposals.items()}
            )
            for draft in drafts:
                draft.append_token(proposals[draft])
                self._row_count += draft.rows_per_token
            drafts = [draft for draft in drafts if len(draft.tokens) < draft.max_count]

    def _select_drafts(self, acceptance_rates: dict[Draft, float]) -> tuple[list[Draft], float]:
        """The drafts whose next token is worth its rows, and the expected gain in seconds."""
        probabilities = {draft: draft.probability * rate for draft, rate in acceptance_rates.items()}
        selected, total_gain, row_count = [], 0.0, self._row_count
        for draft, probability in sorted(probabilities.items(), key=lambda item: -item[1]):
            if (gain := self._estimate_token_gain(draft, probability, row_count)) > 0:
                selected.append(draft)
                total_gain, row_count = total_gain + gain, row_count + draft.rows_per_token
        return selected, total_gain

    def _estimate_token_gain(self, draft: Draft, probability: float, row_count: int) -> float:
        """In seconds, with the best number of further tokens: the rows after a jump in cost may be free."""
        estimates = self._estimates
        token_seconds = estimates.base_seconds / len(self._drafts) / estimates.speedup
        next_rate = draft.ngram_proposal.acceptance.value if draft.ngram_proposal else 0
        pass_seconds = 0.0
        if draft.can_use_model and draft.model_acceptance.value > next_rate:
            next_rate, pass_seconds = draft.model_acceptance.value, estimates.draft_pass_seconds.value
        best_gain = gain = 0.0
        for _ in range(draft.max_count - len(draft.tokens)):
            row_seconds = self._estimate_extra_seconds(row_count, row_count + draft.rows_per_token)
            if probability < _MIN_PROBABILITY or row_seconds == math.inf:
                break
            gain += probability * token_seconds - row_seconds
            best_gain = max(best_gain, gain)
            gain -= pass_seconds
            probability, row_count = probability * next_rate, row_count + draft.rows_per_token
        return best_gain

    def _estimate_extra_seconds(self, row_count: int, new_row_count: int) -> float:
        costs = self._estimates.step_costs
        return costs.estimate_seconds(new_row_count) - costs.estimate_seconds(row_count)

    def _estimate_model_gain(self, drafts: list[Draft]) -> float:
        """In seconds: the gain from a pass of the draft model, over that from the n-gram matches alone."""
        model_rates = {draft: draft.model_acceptance.value for draft in drafts}
        ngram_rates = {draft: item.acceptance.value for draft in drafts if (item := draft.ngram_proposal)}
        gain = self._select_drafts(model_rates)[1] - self._select_drafts(ngram_rates)[1]
        return gain - self._estimates.draft_pass_seconds.value

    def _prepare_draft_model(self, model: DraftModel, drafts: list[Draft]) -> None:
        """Sets `can_use_model`, after as much of the draft model's prefill as pays and can be afforded."""
        gain_per_step = self._estimate_model_gain(drafts)
        if gain_per_step <= 0 < self._credit_seconds:
            self._estimates.draft_pass_seconds.decay_to_prior()
            for draft in drafts:
                draft.model_acceptance.decay_to_prior()
        for draft in drafts:
            if (lag := model.prepare_sequence(draft.sequence, draft.max_count)) is None:
                continue
            remaining_steps = draft.sequence.num_remaining_tokens / 2  # With one accepted token in each.
            gain_seconds = remaining_steps * gain_per_step / len(drafts)
            if lag * self._prefill_seconds_per_token.value < gain_seconds:
                lag = self._prefill_draft_model(model, draft.sequence, lag, gain_seconds)
            elif gain_per_step > 0:
                self._prefill_seconds_per_token.decay_to_prior()
            draft.can_use_model = lag <= _MAX_LAG_TOKENS

    def _prefill_draft_model(
        self, model: DraftModel, sequence: Sequence, lag: int, gain_seconds: float
    ) -> int:
        """Returns the remaining lag. A partial prefill gains nothing, so once started it needs no credit."""
        max_debt_seconds = _MAX_DEBT_STEPS * self._estimates.base_seconds
        for _ in range(_MAX_PREFILL_CHUNKS):
            is_affordable = sequence in self._prefilling or self._credit_seconds > -max_debt_seconds
            is_profitable = lag * self._prefill_seconds_per_token.value < gain_seconds
            if lag <= _MAX_LAG_TOKENS or not (is_affordable and is_profitable):
                break
            self._prefilling.add(sequence)
            token_count, start_time = min(lag - 1, _PREFILL_CHUNK_TOKENS), perf_counter()
            model.prefill_tokens(sequence, token_count)
            seconds = perf_counter() - start_time
            self._credit_seconds -= seconds
            self._prefill_seconds_per_token.add_sample(seconds / token_count)
            lag -= token_count
        if lag <= _MAX_LAG_TOKENS:
            self._prefilling.discard(sequence)
        return lag
