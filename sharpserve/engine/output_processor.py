"""From sampled tokens to events: text, stop conditions, statistics and confidence."""

import time

import numpy as np
from numpy.typing import NDArray

from sharpserve.confidence.grounding.citations import PromptAttention
from sharpserve.confidence.grounding.features import Projection
from sharpserve.confidence.trace import TokenStats
from sharpserve.engine.execution.runner_output import (
    ModelRunnerOutput,
    PositionCallback,
    PositionOutput,
    RunnerStats,
)
from sharpserve.engine.execution.trace_builder import TraceBuilder
from sharpserve.engine.failures import REQUEST_FAILED_MESSAGE, log_failure
from sharpserve.engine.outputs import (
    Activations,
    Finished,
    FinishReason,
    Logprobs,
    OutputCallback,
    PromptLogprobs,
    RequestStats,
    Token,
)
from sharpserve.engine.scheduling.sequence import Sequence
from sharpserve.engine.served_model import ServedModel
from sharpserve.engine.text.detokenizer import Detokenizer


class OutputProcessor:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._states: dict[Sequence, _OutputState] = {}

    def add_sequence(
        self, sequence: Sequence, on_output: OutputCallback, on_position: PositionCallback | None
    ) -> None:
        self._states[sequence] = _OutputState(sequence, self._model, on_output, on_position)

    def restore_output(self, sequence: Sequence, positions: tuple[PositionOutput, ...]) -> None:
        """For a new sequence, once it has the tokens of `positions`. It emits no events."""
        self._states[sequence].restore_output(positions)

    def process_outputs(self, output: ModelRunnerOutput) -> dict[Sequence, FinishReason]:
        """Emits the positions' events, and returns the sequences that must finish."""
        reasons: dict[Sequence, FinishReason] = {
            sequence: "error" for sequence in output.failed if not sequence.is_finished
        }
        for position in output.positions:
            try:
                if reason := self._states[position.sequence].process_position(position):
                    reasons.setdefault(position.sequence, reason)
            except Exception as error:
                log_failure(error)
                reasons[position.sequence] = "error"
        return reasons

    def finish_sequence(self, sequence: Sequence, reason: FinishReason, runner_stats: RunnerStats) -> None:
        self._states.pop(sequence).finish(reason, runner_stats)


class _OutputState:
    def __init__(
        self,
        sequence: Sequence,
        model: ServedModel,
        on_output: OutputCallback,
        on_position: PositionCallback | None,
    ) -> None:
        self._sequence, self._model = sequence, model
        self._on_output, self._on_position = on_output, on_position
        self._request = request = sequence.request
        params = request.sampling
        self._detokenizer = Detokenizer(
            model.tokenizer,
            request.prompt if request.continues_prompt else [],
            stop=params.stop,
            skip_special_tokens=params.skip_special_tokens,
        )
        # A grammar allows EOS only where the output is complete, and allows no token after it.
        ignore_eos = params.ignore_eos and request.grammar is None
        self._stop_tokens = params.stop_token_ids | (frozenset() if ignore_eos else model.eos_token_ids)
        self._prompt_logprobs: list[Logprobs] = []
        self._prompt_token_stats: list[TokenStats] = []
        self._prompt_projections: list[Projection] = []
        self._prompt_attention: list[PromptAttention] = []
        self._prompt_hidden_states: list[NDArray[np.float32]] = []
        self._activations: list[list[float]] = []
        self._trace_builder = TraceBuilder(request, model) if sequence.collects_trace else None
        self._num_output_tokens = 0
        self._prefill_seconds = 0.0

    def restore_output(self, positions: tuple[PositionOutput, ...]) -> None:
        self._num_output_tokens = len(positions)
        self._detokenizer.restore_state(self._sequence.tokens[self._sequence.num_prompt_tokens :])
        if self._trace_builder:
            for position in positions:
                self._add_to_trace(position)

    def process_position(self, output: PositionOutput) -> FinishReason | None:
        sequence = self._sequence
        self._add_to_trace(output)
        if output.previous_projection and sequence.max_tokens == 0:
            self._prompt_projections.append(output.previous_projection)
        if output.previous_hidden_states is not None:
            self._prompt_hidden_states.append(output.previous_hidden_states)
        if output.activations:
            self._activations.append(output.activations)
        if output.token_index < sequence.num_prompt_tokens:
            assert output.logprobs is not None
            self._prompt_logprobs.append(output.logprobs)
            if output.attention is not None:
                self._prompt_attention.append(output.attention)
            return None
        if output.token_index == sequence.num_prompt_tokens:
            self._finish_prefill()
            if sequence.max_tokens == 0:
                return "length"
        if self._on_position:
            self._on_position(output)
        return self._emit_token(output)

    def finish(self, reason: FinishReason, runner_stats: RunnerStats) -> None:
        sequence = self._sequence
        stats = RequestStats(
            completion_tokens=self._num_output_tokens,
            cached_tokens=sequence.num_cached_tokens,
            preemptions=sequence.num_preemptions,
            draft_tokens=sequence.total_draft_tokens,
            accepted_draft_tokens=sequence.total_accepted_tokens,
            queue_seconds=(sequence.admission_time or sequence.arrival_time) - sequence.arrival_time,
            prefill_seconds=self._prefill_seconds,
            **runner_stats._asdict(),
        )
        try:
            event = self._build_final_event(reason, stats)
        except Exception as error:
            log_failure(error)
            event = self._build_final_event("error", stats)
        self._on_output(event)

    def _add_to_trace(self, output: PositionOutput) -> None:
        if output.token_stats and self._trace_builder:
            self._trace_builder.add_token(output.token, output.token_stats, output.features)
            if self._sequence.max_tokens == 0:
                self._prompt_token_stats.append(output.token_stats)

    def _finish_prefill(self) -> None:
        if admission_time := self._sequence.admission_time:  # A fork replays its tokens before admission.
            self._prefill_seconds = time.perf_counter() - admission_time
        if self._activations:
            self._on_output(Activations([list(layer) for layer in zip(*self._activations, strict=True)]))
        if self._request.logprob_start_len is not None:
            self._on_output(
                PromptLogprobs(
                    self._prompt_logprobs,
                    self._prompt_token_stats or None,
                    self._prompt_projections or None,
                    np.stack(self._prompt_hidden_states) if self._prompt_hidden_states else None,
                    self._prompt_attention or None,
                )
            )

    def _emit_token(self, output: PositionOutput) -> FinishReason | None:
        request, token = self._request, output.token
        self._num_output_tokens += 1
        is_stop_token, text = token in self._stop_tokens, ""
        if not is_stop_token:
            may_stop = self._num_output_tokens >= request.sampling.min_tokens
            text = self._detokenizer.add_token(token, may_stop=may_stop)
        reason: FinishReason | None = None
        if is_stop_token or self._detokenizer.is_stopped:
            reason = "stop"
        elif self._num_output_tokens == self._sequence.max_tokens:
            reason = "length"
        if reason:
            text += self._detokenizer.flush_text()
        self._on_output(
            Token(
                token,
                text,
                output.logprobs,
                output.is_changed,
                time.perf_counter(),
                is_stop_token,
                output.token_stats,
                request.choice_index,
                output.previous_projection,
                output.attention,
            )
        )
        return reason

    def _build_final_event(self, reason: FinishReason, stats: RequestStats) -> Finished:
        request, requirements = self._request, self._sequence.requirements
        confidence = trace = None
        if self._trace_builder and reason in ("stop", "length"):
            trace = self._trace_builder.build_trace(
                has_stop_string=self._detokenizer.is_stopped,
                is_steered=requirements.steering_intervention is not None,
            )
            confidence = self._model.detector.predict_confidence(trace) if request.confidence else None
        error = REQUEST_FAILED_MESSAGE if reason == "error" else None
        trace = trace if request.return_trace or self._sequence.is_candidate else None
        return Finished(reason, stats, error, confidence, trace, choice_index=request.choice_index)
