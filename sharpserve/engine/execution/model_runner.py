"""Queues a step on the device: a packed forward pass, then logits processors, method and sampling.

Nothing here waits for the device. Results come back through one download for each round.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from sharpserve.cache.entropy import EntropyCache
from sharpserve.decoding.base import Lens, LogitsContext
from sharpserve.engine.backends.batch import ForwardBatch
from sharpserve.engine.backends.hidden_states import HiddenStates
from sharpserve.engine.execution.attention_collector import AttentionCollector
from sharpserve.engine.execution.entropy_tracker import EntropyTracker, advance_trackers
from sharpserve.engine.execution.feature_collector import FeatureCollector
from sharpserve.engine.execution.fork_recorder import ForkRecorder
from sharpserve.engine.execution.input_batch import (
    LogitsPosition,
    RequestState,
    build_chunks,
    find_logits_positions,
)
from sharpserve.engine.execution.output_states import OutputStateStore
from sharpserve.engine.execution.results import GroupTensors, PendingOutput
from sharpserve.engine.execution.runner_output import Fork, ModelRunnerOutput, RunnerStats
from sharpserve.engine.failures import is_out_of_memory, log_failure, suppress_out_of_memory
from sharpserve.engine.model.loader import LoadedModel
from sharpserve.engine.sampling.logits_processors import apply_logits_processors
from sharpserve.engine.sampling.reference import draw_seed
from sharpserve.engine.sampling.sampler import Sampler
from sharpserve.engine.sampling.state import SamplingState, SamplingTables
from sharpserve.engine.scheduling.scheduler import ScheduledSequence
from sharpserve.engine.scheduling.sequence import Sequence
from sharpserve.engine.served_model import ServedModel
from sharpserve.engine.transfers import select_rows, upload

_EMPTY_VECTOR = torch.empty(0)


class ForwardPass(NamedTuple):
    states: HiddenStates
    positions: list[LogitsPosition]
    unfinished_trackers: list[EntropyTracker]


class PositionGroup(NamedTuple):
    """Positions of one round that share a method."""

    positions: list[LogitsPosition]
    raw_logits: Tensor


class ModelRunner:
    def __init__(
        self, loaded_model: LoadedModel, model: ServedModel, entropy_cache: EntropyCache, page_count: int
    ) -> None:
        self._backend, self._device, self._model = loaded_model.backend, loaded_model.device, model
        self._lm_head, self._last_layer = self._backend.lm_head, loaded_model.architecture.num_layers
        self._collector = FeatureCollector(self._lm_head, model, self._last_layer)
        self._attention_collector = AttentionCollector(
            model, loaded_model.architecture, self._backend.find_attended_tokens
        )
        self.attention_layers = self._attention_collector.layers
        self._entropy_cache = entropy_cache
        self._output_states = OutputStateStore(page_count, self._lm_head, self._device)
        self._tables = SamplingTables(self._device)
        self._sampler = Sampler(self._tables, self._backend.sample_tokens)
        self._states: dict[Sequence, RequestState] = {}
        method_keys = itertools.count()
        self._get_method_key = lru_cache(1024)(lambda method: next(method_keys))

    def add_sequence(self, sequence: Sequence, *, can_fork: bool) -> None:
        request, requirements = sequence.request, sequence.requirements
        layers = (*requirements.layers, *requirements.contrast_layers, *self._collector.get_layers(sequence))
        sampling = SamplingState(request, self._tables, self._model.eos_token_ids)
        state = RequestState(sequence, sampling, frozenset(layers), self._get_method_key(request.method))
        layer = requirements.entropy_layer
        if layer is None and (request.confidence or request.return_trace):
            layer = self._last_layer
        if layer is not None:
            length = request.prompt_length or sequence.num_prompt_tokens
            keys, first_message_length = sequence.primary.keys, sequence.primary.first_message_length
            state.entropy = EntropyTracker(
                self._entropy_cache, keys, layer, requirements.lens, length, first_message_length
            )
        if can_fork and requirements.fork_config:
            state.fork_recorder = ForkRecorder(requirements.fork_config)
        self._states[sequence] = state

    def replay_fork(self, sequence: Sequence, fork: Fork) -> ModelRunnerOutput:
        """Advances a new sequence's sampling state as if it had sampled the fork's tokens.

        Returns the positions after the shared ones.
        """
        sampling = self._states[sequence].sampling
        for position in (*fork.shared_positions, *fork.positions):
            draw_seed(sampling.generator)  # Each sampled token takes exactly one draw.
            sampling.accept_token(position.token)
        return ModelRunnerOutput([position._replace(sequence=sequence) for position in fork.positions], set())

    def remove_sequence(self, sequence: Sequence) -> RunnerStats:
        """Call it while the sequence still holds its pages."""
        state = self._states.pop(sequence)
        self._tables.free_slot(state.sampling.slot)
        if (tracker := state.entropy) is None:
            return RunnerStats(state.method_seconds)
        with suppress_out_of_memory():
            self._output_states.move_to_cache(tracker, sequence.primary)
        return RunnerStats(
            state.method_seconds, tracker.seconds, tracker.num_projected_positions, tracker.is_cache_hit
        )

    def get_sampling_state(self, sequence: Sequence) -> SamplingState:
        return self._states[sequence].sampling

    def reset_entropy(self, sequence: Sequence) -> None:
        if tracker := self._states[sequence].entropy:
            tracker.reset()

    def limit_prefix_hit(self, sequence: Sequence, matched_length: int) -> int:
        if (tracker := self._states[sequence].entropy) is None:
            return matched_length
        tracker.update_keys(sequence.primary.keys)
        return tracker.limit_prefix_hit(matched_length, sequence.next_output_index)

    def execute_model(self, scheduled: list[ScheduledSequence]) -> ForwardPass:
        inputs = []
        for sequence, token_counts, matched_length in scheduled:
            state = self._states[sequence]
            inputs.append((state, chunks := build_chunks(state, token_counts)))
            if matched_length is not None and state.entropy:
                state.entropy.resume(matched_length, sequence.next_output_index, chunks[0].start)
        has_placeholders = any(sequence.has_pending_token for sequence, _, _ in scheduled)
        batch = ForwardBatch(
            [chunk for _, chunks in inputs for chunk in chunks if chunk.tokens],
            self._tables.last_tokens if has_placeholders else None,
        )
        positions = [position for pair in inputs for position in find_logits_positions(*pair)]
        tracked = [(state.entropy, chunks[0]) for state, chunks in inputs if state.entropy]
        gathered = [position for position in positions if position.state.gathered_layers]
        observed = [
            (observer, chunks[0])
            for state, chunks in inputs
            if (observer := state.sequence.request.attention_observer)
            and chunks[0].stop > observer.first_position
        ]
        states = HiddenStates(
            {self._last_layer, *(tracker.layer for tracker, _ in tracked)},
            frozenset[int]().union(*{position.state.gathered_layers for position in gathered}),
            list({row for position in gathered for row in (position.row, position.contrast_row)}),
            self._device,
            self._model.info.attention_layers if observed else self._attention_collector.get_layers(gathered),
        )
        self._backend.forward(batch, states)
        for observer, chunk in observed:
            observer.observe_attention(states.attention, chunk)

        self._output_states.write_states(tracked, states)
        unfinished = [(tracker, chunk) for tracker, chunk in tracked if tracker.vector is None]
        for tracker, chunk in unfinished:
            rows = slice(chunk.first_row, chunk.first_row + len(chunk.tokens))
            tracker.add_hidden_states(chunk.start, states.all_rows[tracker.layer][rows], self._lm_head)
        return ForwardPass(states, positions, [tracker for tracker, _ in unfinished])

    def plan_rounds(self, forward_pass: ForwardPass) -> Iterator[list[PositionGroup]]:
        """A draft's position depends on the previous token, which advances the grammar and the penalties.

        So positions are sampled in rounds. A step without drafts or scored prompts has one round.
        """
        states, positions, trackers = forward_pass
        scored = {position.state.entropy for position in positions if not position.is_sampled}
        self._flush_trackers([tracker for tracker in trackers if tracker not in scored])
        # Scoring a prompt needs logits at all of its positions. This bounds their memory.
        max_rows = self._backend.capabilities.max_logits_rows
        for start in range(0, len(positions), max_rows):
            rounds: dict[int, dict[int, list[LogitsPosition]]] = defaultdict(lambda: defaultdict(list))
            for position in positions[start : start + max_rows]:
                rounds[position.draft_count][position.state.method_key].append(position)
            ordered_rounds = [list(rounds[draft_count].values()) for draft_count in sorted(rounds)]
            groups = [group for groups in ordered_rounds for group in groups]
            rows = [position.row for group in groups for position in group]
            logits = self._lm_head.compute_logits(select_rows(states.all_rows[self._last_layer], rows))
            group_logits = iter(logits.split([len(group) for group in groups]))
            for groups in ordered_rounds:
                yield [PositionGroup(group, next(group_logits)) for group in groups]
        self._flush_trackers([tracker for tracker in trackers if tracker in scored])

    def sample(self, forward_pass: ForwardPass, groups: list[PositionGroup]) -> PendingOutput | None:
        """Call it once the previous round's output has been processed. None if no position is still valid."""
        failed: set[Sequence] = set()
        results = []
        for positions, raw_logits in groups:
            rows = [
                row
                for row, position in enumerate(positions)
                if not (sequence := position.state.sequence).is_finished
                and position.draft_count <= sequence.num_accepted_tokens
            ]
            if 0 < len(rows) < len(positions):
                positions, raw_logits = [positions[row] for row in rows], select_rows(raw_logits, rows)
            if rows:
                results.append(self._sample_group(positions, raw_logits, forward_pass.states, failed))
        return PendingOutput(results, failed) if results else None

    def _flush_trackers(self, trackers: list[EntropyTracker]) -> None:
        lengths = {tracker: [tracker.num_seen_positions] for tracker in trackers if tracker.vector is None}
        advance_trackers(lengths, self._lm_head)

    def _sample_group(
        self, positions: list[LogitsPosition], raw_logits: Tensor, states: HiddenStates, failed: set[Sequence]
    ) -> GroupTensors:
        context = self._build_context(positions, raw_logits, states, failed)
        start_time = time.perf_counter()
        logits = _apply_method(positions, context, failed)
        seconds_per_row = (time.perf_counter() - start_time) / len(positions)
        forced_tokens, min_top_count = {}, 0
        for row, position in enumerate(positions):
            state = position.state
            state.method_seconds += seconds_per_row
            if not position.is_sampled:
                forced_tokens[row] = state.sequence.tokens[position.token_index]
            if state.fork_recorder:
                min_top_count = state.fork_recorder.num_candidates  # Equal within a group.
        sampling_states = [position.state.sampling for position in positions]
        output = self._sampler.sample(logits, context.logits, sampling_states, forced_tokens, min_top_count)
        tensors = {name: value for name, value in output._asdict().items() if value is not None}
        group = GroupTensors(positions, tensors)
        self._collector.collect_features(group, context, states)
        self._attention_collector.collect_attention(group, states.attention)
        return group

    def _build_context(
        self, positions: list[LogitsPosition], raw_logits: Tensor, states: HiddenStates, failed: set[Sequence]
    ) -> LogitsContext:
        logits = raw_logits
        states_by_row = {
            row: position.state.sampling
            for row, position in enumerate(positions)
            if position.is_sampled and position.state.sampling.has_logits_processors
        }
        if states_by_row:
            if any(position.state.gathered_layers for position in positions):
                logits = logits.clone()
            for row, error in apply_logits_processors(logits, states_by_row, self._tables).items():
                log_failure(error)
                failed.add(positions[row].state.sequence)
        is_argmax_only = [
            position.is_sampled
            and (sampling := position.state.sampling).is_greedy
            and sampling.num_top_logprobs is None
            and position.state.fork_recorder is None
            for position in positions
        ]
        requirements = positions[0].state.sequence.requirements
        rows = [position.row for position in positions]
        contrast_rows = [position.contrast_row for position in positions]
        return LogitsContext(
            logits=logits,
            raw_logits=raw_logits,
            lm_head=self._lm_head,
            is_argmax_only=upload(is_argmax_only, logits.device, torch.bool),
            hidden_states=self._read_layers(states, rows, requirements.layers, requirements.lens),
            contrast_hidden_states=self._read_layers(
                states, contrast_rows, requirements.contrast_layers, requirements.lens
            ),
            entropy_vectors=self._compute_entropy_vectors(positions),
        )

    def _read_layers(
        self, states: HiddenStates, rows: list[int], layers: tuple[int, ...], lens: Lens
    ) -> Tensor:
        if not layers:
            return torch.empty(len(rows), 0, 0)
        return self._lm_head.apply_lens(states.gather_rows(rows, layers), layers, lens)

    def _compute_entropy_vectors(self, positions: list[LogitsPosition]) -> list[Tensor]:
        """A position in a scored prompt gets the vector over the positions before it."""
        vectors = [
            tracker.vector if (tracker := position.state.entropy) else _EMPTY_VECTOR for position in positions
        ]
        missing = [
            (row, tracker, min(positions[row].token_index, tracker.length))
            for row, vector in enumerate(vectors)
            if vector is None and (tracker := positions[row].state.entropy)
        ]
        lengths = defaultdict(list)
        for _, tracker, length in missing:
            lengths[tracker].append(length)
        results = advance_trackers(lengths, self._lm_head)
        for row, tracker, length in missing:
            vectors[row] = results[tracker][length]
        return [vector for vector in vectors if vector is not None]


def _apply_method(positions: list[LogitsPosition], context: LogitsContext, failed: set[Sequence]) -> Tensor:
    method = positions[0].state.sequence.request.method
    try:
        return method.process_logits(context)
    except Exception as error:
        if is_out_of_memory(error):
            raise
    # Retry row by row, so that only the failing requests end.
    logits = context.logits.clone()
    for row, position in enumerate(positions):
        try:
            logits[row] = method.process_logits(context.get_row(row))[0]
        except Exception as error:
            log_failure(error)
            failed.add(position.state.sequence)
    return logits
