"""Runs methods on an evaluation set one batch at a time, so that they share each prompt's cached prefill."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from importlib.metadata import version
from typing import NamedTuple

from sharpserve.cache.prefix import PAGE_TOKENS
from sharpserve.decoding.base import Method
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.core import Engine
from sharpserve.engine.offline import measure_head_scores
from sharpserve.evaluation.inference import batches
from sharpserve.evaluation.inference.method_groups import MethodGrouper
from sharpserve.evaluation.inference.progress import show_progress
from sharpserve.evaluation.inference.reasoning import Reasoning, generate_reasoning
from sharpserve.evaluation.inference.response_cache import ResponseCache, compute_digest
from sharpserve.evaluation.tasks.eval_set import EvalSet
from sharpserve.evaluation.tasks.question import ModelResponse

_KV_CACHE_FRACTION = 0.25  # For a batch's prompts. Contrast sequences and outputs must fit beside them.


class _PrefillTime(NamedTuple):
    """The mean over a batch's prompts."""

    model_seconds: float
    entropy_seconds: float


def compute_numerics_key(engine: Engine, config: EngineConfig, fingerprint: str) -> str:
    """A digest of the weights and the numerics, on which every cached result depends."""
    model = engine.loaded_model
    numerics = str(model.dtype), config.quantization, model.device.type, model.backend.name
    return compute_digest(version("sharpserve"), fingerprint, numerics)


class MethodRunner:
    def __init__(self, engine: Engine, config: EngineConfig, fingerprint: str, cache: ResponseCache) -> None:
        self._engine, self._cache, self._model_info = engine, cache, engine.model.info
        self._plain = engine.model.resolve_method("plain")
        capabilities = engine.loaded_model.backend.capabilities
        self._batch_size = config.max_num_seqs or capabilities.default_max_num_seqs
        has_chat_template = bool(engine.model.tokenizer.chat_template)  # It decides where an answer ends.
        self.setup_key = compute_digest(compute_numerics_key(engine, config, fingerprint), has_chat_template)

    def run_methods(
        self, eval_set: EvalSet, methods: Sequence[Method], *, share_forward_pass: bool = False
    ) -> dict[Method, list[ModelResponse]]:
        """`share_forward_pass` is faster, but can't time each method."""
        if eval_set.max_reasoning_tokens:  # Each method has its own reasoning, so they share no prompt.
            return {
                method: self._run_with_reasoning(eval_set, method, share_forward_pass) for method in methods
            }
        keys = {method: self._compute_keys(eval_set, method, share_forward_pass) for method in methods}
        # KV pages hold no hidden states, so a method that requires an entropy vector must prefill first.
        ordered = sorted(keys, key=lambda method: not self._requires_entropy(method))
        groups = [[method] for method in ordered]
        if share_forward_pass:
            groups = MethodGrouper(ordered, self._model_info).group_compatible_methods()

        with show_progress(eval_set.name, len(eval_set.prompts) * len(keys)) as advance:
            for indices in self._split_into_batches(eval_set):
                prefill_time = None
                for group in groups:
                    missing = [
                        index
                        for index in indices
                        if any(keys[method][index] not in self._cache for method in group)
                    ]
                    if missing:
                        if not (share_forward_pass or prefill_time):
                            prefill_time = self._prefill_batch(eval_set, indices, group[0])
                        responses = self._run_group(eval_set, missing, group, prefill_time)
                        self._cache.add_entries(
                            {
                                keys[method][index]: astuple(response)
                                for index, by_method in zip(missing, responses, strict=True)
                                for method, response in by_method.items()
                            }
                        )
                    advance(len(indices) * len(group))
        return {method: [ModelResponse(*self._cache[key]) for key in keys[method]] for method in keys}

    def append_reasoning(self, eval_set: EvalSet, method: Method) -> tuple[EvalSet, list[Reasoning]]:
        """Appends the model's reasoning under `method` to each prompt, if the model reasons."""
        if not (max_tokens := eval_set.max_reasoning_tokens):
            return eval_set, [Reasoning([])] * len(eval_set.prompts)
        if method.get_requirements(self._model_info).fork_config:  # It selects answers, not reasoning.
            method = self._plain
        keys = [compute_digest(key, max_tokens) for key in self._compute_keys(eval_set, method, False)]
        with show_progress(f"{eval_set.name}, reasoning", len(keys)) as advance:
            for indices in self._split_into_batches(eval_set):
                if missing := [index for index in indices if keys[index] not in self._cache]:
                    prompts, start_time = [eval_set.prompts[index] for index in missing], time.perf_counter()
                    generated = generate_reasoning(
                        self._engine, prompts, method, eval_set.sampling, max_tokens
                    )
                    seconds = (time.perf_counter() - start_time) / len(missing)
                    for index, reasoning in zip(missing, generated, strict=True):
                        self._cache.add_entries({keys[index]: reasoning._replace(seconds=seconds)})
                advance(len(indices))
        reasonings = [Reasoning(*self._cache[key]) for key in keys]
        pairs = zip(eval_set.prompts, reasonings, strict=True)
        prompts = [prompt.append_reasoning(reasoning.tokens) for prompt, reasoning in pairs]
        return replace(eval_set, prompts=prompts, max_reasoning_tokens=0), reasonings

    def _run_with_reasoning(
        self, eval_set: EvalSet, method: Method, share_forward_pass: bool
    ) -> list[ModelResponse]:
        eval_set, reasonings = self.append_reasoning(eval_set, method)
        responses = self.run_methods(eval_set, [method], share_forward_pass=share_forward_pass)[method]
        return [
            replace(
                response,
                num_tokens=response.num_tokens + len(reasoning.tokens),
                seconds=None if response.seconds is None else response.seconds + reasoning.seconds,
                is_reasoning_truncated=reasoning.is_truncated,
            )
            for response, reasoning in zip(responses, reasonings, strict=True)
        ]

    def _compute_keys(self, eval_set: EvalSet, method: Method, share_forward_pass: bool) -> list[str]:
        if method.get_requirements(self._model_info).awaits_head_scores:
            measure_head_scores(self._engine)
        requirements = method.get_requirements(self._model_info)
        # Besides its settings, a method depends on the profile: through its interventions, or the detector.
        interventions = requirements.contrast_intervention, requirements.steering_intervention
        profile_hash = hashlib.sha256(b",".join(item.cache_key if item else b"" for item in interventions))
        for name, tensor in sorted(self._model_info.profile_tensors.items()):
            if requirements.fork_config and name.startswith("detector_"):
                profile_hash.update(tensor.numpy().tobytes())
        method_key = method.model_dump(mode="json"), profile_hash.hexdigest(), share_forward_pass
        task_key = eval_set.sampling_key, eval_set.task.is_length_normalized
        run_key = compute_digest(self.setup_key, method_key, task_key)
        return [compute_digest(run_key, prompt.cache_key) for prompt in eval_set.prompts]

    def _requires_entropy(self, method: Method) -> bool:
        return method.get_requirements(self._model_info).entropy_layer is not None

    def _split_into_batches(self, eval_set: EvalSet) -> Iterator[range]:
        capacity = _KV_CACHE_FRACTION * self._engine.page_pool.size * PAGE_TOKENS
        shared_length = len(batches.get_common_prefix(eval_set.prompts)) // PAGE_TOKENS * PAGE_TOKENS
        start = token_count = 0
        for end, prompt in enumerate(eval_set.prompts, 1):
            # Where choices diverge, each takes a page of its own.
            choice_tokens = sum(PAGE_TOKENS + len(choice) for choice in prompt.choices)
            token_count += len(prompt.tokens) - shared_length + choice_tokens
            if end - start == self._batch_size or token_count >= capacity or end == len(eval_set.prompts):
                yield range(start, end)
                start, token_count = end, 0

    def _run_group(
        self, eval_set: EvalSet, indices: list[int], group: list[Method], prefill_time: _PrefillTime | None
    ) -> batches.BatchResponses:
        """A response's time includes the prefill of its prompt, as it would for the method alone."""
        prompts, task = [eval_set.prompts[index] for index in indices], eval_set.task
        batches.prefill_common_prefix(self._engine, eval_set.prompts, group)
        start_time = time.perf_counter()
        if task.is_multiple_choice:
            responses = batches.score_choices(
                self._engine, prompts, group, is_length_normalized=task.is_length_normalized
            )
        else:
            responses = batches.generate_responses(self._engine, prompts, group, eval_set.sampling)
        if prefill_time is None:
            return responses
        [method] = group
        seconds = (time.perf_counter() - start_time) / len(indices) + prefill_time.model_seconds
        seconds += prefill_time.entropy_seconds if self._requires_entropy(method) else 0
        return [{method: replace(by_method[method], seconds=seconds)} for by_method in responses]

    def _prefill_batch(self, eval_set: EvalSet, indices: range, first_method: Method) -> _PrefillTime:
        """Prefills the prompts once for all methods."""
        method = first_method if self._requires_entropy(first_method) else self._plain
        batches.prefill_common_prefix(self._engine, eval_set.prompts, [method])
        prompts, start_time = [eval_set.prompts[index] for index in indices], time.perf_counter()
        entropy_seconds = batches.prefill(self._engine, prompts, method)
        model_seconds = time.perf_counter() - start_time - entropy_seconds
        return _PrefillTime(model_seconds / len(indices), entropy_seconds / len(indices))
