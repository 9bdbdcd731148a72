"""The engine's step: schedule, execute, update the scheduler, process the outputs. It is not thread-safe."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial

import torch

from sharpserve.cache.entropy import EntropyCache
from sharpserve.cache.pages import PagePool
from sharpserve.cache.prefix import PAGE_TOKENS
from sharpserve.decoding.base import Method, MethodRequirements
from sharpserve.decoding.ops.head_mask import get_head_scores
from sharpserve.engine.backends.base import get_state_cache
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.execution.entropy_tracker import accumulate_pending_states
from sharpserve.engine.execution.model_runner import ModelRunner
from sharpserve.engine.execution.results import PendingOutput
from sharpserve.engine.execution.runner_output import Fork, ModelRunnerOutput, PositionCallback
from sharpserve.engine.failures import is_out_of_memory, log_failure, suppress_out_of_memory
from sharpserve.engine.model.loader import LoadedModel
from sharpserve.engine.output_processor import OutputProcessor
from sharpserve.engine.outputs import FinishReason, OutputCallback, SchedulerStats
from sharpserve.engine.parent_request import CreateSelector, ParentRequest
from sharpserve.engine.profiles.head_scorer import HeadScorer, HeadScoreStore
from sharpserve.engine.request import EngineRequest
from sharpserve.engine.scheduling.deferred_requests import DeferredRequests
from sharpserve.engine.scheduling.scheduler import ScheduledSequence, Scheduler, SchedulerLimits
from sharpserve.engine.scheduling.sequence import Sequence
from sharpserve.engine.selection.answer_selector import AnswerSelector
from sharpserve.engine.selection.span_selector import SpanSelector
from sharpserve.engine.served_model import ServedModel
from sharpserve.engine.speculation.draft_model import DraftModel
from sharpserve.engine.speculation.speculator import Speculator, supports_speculator


class Engine:
    def __init__(
        self,
        loaded_model: LoadedModel,
        model: ServedModel,
        config: EngineConfig,
        page_count: int,
        draft_model: DraftModel | None = None,
        score_store: HeadScoreStore | None = None,
    ) -> None:
        self.loaded_model, self.model = loaded_model, model
        backend = loaded_model.backend
        self.page_pool = PagePool(page_count)
        self.entropy_cache = EntropyCache(config.entropy_cache_bytes)
        self._runner = ModelRunner(loaded_model, model, self.entropy_cache, page_count)
        backend.allocate_kv_cache(page_count, self._runner.attention_layers)
        limits = SchedulerLimits.from_config(config, backend.capabilities)
        limits = replace(limits, short_rope_length=loaded_model.architecture.short_rope_length)
        self._is_overlapped = False if draft_model else config.overlap_scheduling
        if self._is_overlapped is None:
            self._is_overlapped = backend.capabilities.default_overlap_scheduling
        self.speculator = None
        # The speculator times synchronous steps. Elsewhere the scheduler drafts n-grams by a fixed rule.
        if limits.speculative_rows and not self._is_overlapped and supports_speculator(loaded_model):
            self.speculator = Speculator(
                draft_model, config.speculative_rows, self._runner.get_sampling_state
            )
            limits = replace(limits, speculative_rows=0)
        self.scheduler = Scheduler(
            self.page_pool,
            limits,
            backend.copy_pages,
            self._runner.limit_prefix_hit,
            get_state_cache(backend),
        )
        self._output_processor = OutputProcessor(model)
        self._pending_output: PendingOutput | None = None
        self._sequences: dict[EngineRequest, Sequence] = {}
        self._parents: dict[EngineRequest, ParentRequest] = {}
        self._get_cached_requirements = lru_cache(64)(lambda method, _: method.get_requirements(model.info))
        self.head_scorer = HeadScorer(
            model,
            loaded_model.architecture.max_context_length,
            page_count * PAGE_TOKENS,
            lambda request, on_output: self._add_sequence(time.perf_counter(), request, on_output),
            score_store,
        )
        self._deferred = DeferredRequests(self.head_scorer, backend.lm_head.gram, self._get_requirements)

    @property
    def is_busy(self) -> bool:
        return bool(self._sequences or self._deferred.requests) or self.head_scorer.is_measuring

    @torch.inference_mode()
    def add_request(
        self, request: EngineRequest, on_output: OutputCallback, arrival_time: float | None = None
    ) -> None:
        if request in self._sequences or request in self._parents or request in self._deferred.requests:
            raise ValueError("This EngineRequest object is already in the engine. Pass a copy, or set n.")
        self.model.validate_request(request)
        start_request = partial(self._start_request, request, on_output, arrival_time or time.perf_counter())
        self._deferred.start_or_defer(request, on_output, start_request)

    def _start_request(self, request: EngineRequest, on_output: OutputCallback, arrival_time: float) -> None:
        add_sequence = partial(self._add_sequence, arrival_time)
        create_selector = self._get_selector_factory(request)
        if request.n == 1 and not create_selector:
            add_sequence(request, on_output)
            return
        parent = ParentRequest(request, on_output, add_sequence, self._abort_sequence)
        parent.start(create_selector)
        if not parent.is_finished:
            self._parents[request] = parent

    @torch.inference_mode()
    def abort_request(self, request: EngineRequest) -> None:
        """Does nothing if `request` has finished."""
        self._deferred.finish_request(request, "cancelled")
        if parent := self._parents.pop(request, None):
            parent.abort("cancelled")
        else:
            self._abort_sequence(request, "cancelled")

    def run_steps(self, on_scheduled: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Yields after each step until the engine is idle. The caller may add or abort requests meanwhile."""
        while self.is_busy:
            self.step(on_scheduled)
            yield

    @torch.inference_mode()
    def step(self, on_scheduled: Callable[[], None] = lambda: None) -> None:
        """With overlapped scheduling it returns before the device finishes. The next step gets the tokens."""
        if self._pending_output and self.scheduler.expects_draft_tokens():
            self._process_pending_output()
        try:
            scheduled = self.scheduler.schedule()
            on_scheduled()
            if self.speculator:
                self.scheduler.set_draft_tokens(self.speculator.propose_draft_tokens(scheduled))
            self._execute_step(scheduled)
            if self.speculator:
                self.speculator.record_step()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            log_failure(error)
            self._recover_from_allocation_failure()
        for request, parent in list(self._parents.items()):
            parent.advance()
            if parent.is_finished:
                del self._parents[request]
        self._deferred.advance()

    @torch.inference_mode()
    def run_idle_task(self) -> bool:
        """Precomputes part of the entropy sums for a conversation's next turn. False if none are pending."""
        with suppress_out_of_memory():
            return accumulate_pending_states(self.entropy_cache, self.loaded_model.backend.lm_head)
        return False

    def get_stats(self) -> SchedulerStats:
        running, waiting = (
            Counter([sequence.request.method.method for sequence in sequences])
            for sequences in (self.scheduler.running, self.scheduler.waiting)
        )
        waiting.update(request.method.method for request in self._deferred.requests)
        return SchedulerStats(
            running=running,
            waiting=waiting,
            kv_pages_used=self.page_pool.size - self.page_pool.num_available_pages,
            kv_pages_cached=self.page_pool.num_cached_pages,
            kv_pages_total=self.page_pool.size,
            entropy_cache_bytes=self.entropy_cache.nbytes,
            entropy_cache_capacity=self.entropy_cache.capacity,
        )

    def _get_requirements(self, method: Method) -> MethodRequirements:
        # Part of the cache key, since requirements change once the head scores have been measured.
        has_head_scores = bool(get_head_scores(self.model.info.profile_tensors))
        requirements: MethodRequirements = self._get_cached_requirements(method, has_head_scores)
        return requirements

    def _get_selector_factory(self, request: EngineRequest) -> CreateSelector | None:
        fork_config = self._get_requirements(request.method).fork_config
        if fork_config is None or request.sampling.max_tokens == 0:
            return None
        if fork_config.is_per_span:
            if request.span_checker is None:
                raise ValueError(f"The {request.method.method} method requires EngineRequest.span_checker.")
            return partial(SpanSelector, model=self.model)
        return partial(AnswerSelector, model=self.model)

    def _execute_step(self, scheduled: list[ScheduledSequence]) -> None:
        # The forward pass reads the previous step's tokens on the device, so it is queued before they arrive.
        forward_pass = self._runner.execute_model(scheduled) if scheduled else None
        has_drafts = any(entry.sequence.draft_tokens for entry in scheduled)
        self._process_pending_output()
        if forward_pass is None:
            return
        self.scheduler.mark_computed(scheduled)
        for groups in self._runner.plan_rounds(forward_pass):
            self._process_pending_output()
            self._pending_output = self._runner.sample(forward_pass, groups)
        # After drafts, the next step's positions depend on how many were accepted.
        if has_drafts or not self._is_overlapped:
            self._process_pending_output()

    def _process_pending_output(self) -> None:
        if self._pending_output:
            output, self._pending_output = self._pending_output.wait(), None
            self._process_output(output)

    def _process_output(self, output: ModelRunnerOutput) -> None:
        self.scheduler.update_from_output(output)
        for sequence, reason in self._output_processor.process_outputs(output).items():
            self._finish_sequence(sequence, reason)

    def _recover_from_allocation_failure(self) -> None:
        """Discards the step. The largest request fails, and the others resume from their cached pages."""
        self._process_pending_output()
        self.entropy_cache.clear()
        running = self.scheduler.running[::-1]
        for sequence in running:
            self._runner.reset_entropy(sequence)
            self.scheduler.preempt(sequence)
        if running:
            self._finish_sequence(max(running, key=Sequence.estimate_size), "error")

    def _add_sequence(
        self,
        arrival_time: float,
        request: EngineRequest,
        on_output: OutputCallback,
        on_position: PositionCallback | None = None,
        fork: Fork | None = None,
    ) -> None:
        requirements = self._get_requirements(request.method)
        sequence = Sequence(
            request, requirements, self.model.max_model_len, arrival_time, self.model.eos_token_ids
        )
        self._output_processor.add_sequence(sequence, on_output, on_position)
        fork_config = requirements.fork_config if on_position else None
        can_fork = fork_config is not None and (fork is None or fork_config.is_per_span)
        self._runner.add_sequence(sequence, can_fork=can_fork)
        self.scheduler.add_sequence(sequence)
        self._sequences[request] = sequence
        if fork:
            self.scheduler.append_shared_tokens(
                sequence, [position.token for position in fork.shared_positions]
            )
            self._output_processor.restore_output(sequence, fork.shared_positions)
            self._process_output(self._runner.replay_fork(sequence, fork))

    def _abort_sequence(self, request: EngineRequest, reason: FinishReason) -> None:
        if sequence := self._sequences.get(request):
            self._finish_sequence(sequence, reason)

    def _finish_sequence(self, sequence: Sequence, reason: FinishReason) -> None:
        del self._sequences[sequence.request]
        runner_stats = self._runner.remove_sequence(sequence)
        self.scheduler.remove_sequence(sequence)
        self._output_processor.finish_sequence(sequence, reason, runner_stats)
