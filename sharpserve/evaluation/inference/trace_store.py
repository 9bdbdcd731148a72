"""Generates the traces that the confidence detector reads, and stores them in the response cache."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace

import safetensors.torch

from sharpserve.confidence.trace import GenerationTrace, ScoredToken, TokenStats
from sharpserve.decoding.methods.rerank import Rerank
from sharpserve.engine.core import Engine
from sharpserve.engine.offline import generate_as_completed
from sharpserve.engine.request import EngineRequest, SamplingParams
from sharpserve.engine.structured_output.grammar import GrammarError
from sharpserve.evaluation.inference import batches
from sharpserve.evaluation.inference.progress import show_progress
from sharpserve.evaluation.inference.response_cache import ResponseCache, compute_digest
from sharpserve.evaluation.tasks.eval_set import EvalSet
from sharpserve.evaluation.tasks.templates import Prompt

_MAX_IN_FLIGHT = 64  # Enough to fill each step, and few enough that forked candidates find their KV cached.
_JSON_FIELDS = [
    field.name for field in fields(GenerationTrace) if field.name not in ("hidden_states", "projections")
]

# The key of the base candidate, which a run without `rerank` reuses, and then that of all candidates.
_Keys = tuple[str, ...]


class TraceStore:
    """A stored trace is kept when the detector changes, so a new fit needs no forward pass."""

    def __init__(self, engine: Engine, setup_key: str, cache: ResponseCache) -> None:
        self._engine, self._setup_key, self._cache = engine, setup_key, cache

    def iter_candidates(
        self, eval_set: EvalSet, rerank: Rerank | None = None
    ) -> Iterator[list[GenerationTrace]]:
        """For each question: plain decoding's trace, then those of `rerank`'s eligible alternatives."""
        self.generate_missing([eval_set], rerank)
        for prompt in eval_set.prompts:
            yield self._load_traces(self._compute_keys(eval_set, prompt, rerank)[-1])

    def generate_missing(self, eval_sets: Sequence[EvalSet], rerank: Rerank | None = None) -> None:
        """Several small sets fill the engine's batches better together than one by one."""
        requests: dict[_Keys, EngineRequest] = {}
        for eval_set in eval_sets:
            prompts = {self._compute_keys(eval_set, prompt, rerank): prompt for prompt in eval_set.prompts}
            if missing := {
                keys: self._build_request(eval_set, prompt, rerank, seed=int(keys[0][:8], 16))
                for keys, prompt in prompts.items()
                if keys[-1] not in self._cache
            }:
                activation = self._engine.model.resolve_method("activation")
                batches.prefill_common_prefix(self._engine, eval_set.prompts, [activation])
                requests |= missing
        self._run_requests(requests, ", ".join(dict.fromkeys(item.name for item in eval_sets)))

    def iter_forced_traces(
        self, pairs: Sequence[tuple[list[int], list[int]]], name: str
    ) -> Iterator[GenerationTrace]:
        """For each (prompt, response) pair, the trace that generating the response would give."""
        keys = [self._compute_key(pair) for pair in pairs]
        missing: dict[_Keys, EngineRequest] = {
            (key,): EngineRequest(
                prompt=prompt + response,
                method=self._engine.model.resolve_method("plain"),
                sampling=SamplingParams(max_tokens=0, temperature=0),
                prompt_length=len(prompt),
                logprob_start_len=len(prompt),
                return_trace=True,
            )
            for key, (prompt, response) in zip(keys, pairs, strict=True)
            if key not in self._cache
        }
        self._run_requests(missing, name)
        return (self._load_traces(key)[0] for key in keys)

    def _compute_key(self, *values: object) -> str:
        return compute_digest("trace", self._setup_key, self._engine.model.detector.layers, *values)

    def _compute_keys(self, eval_set: EvalSet, prompt: Prompt, rerank: Rerank | None) -> _Keys:
        template = eval_set.task.template
        sampling_key = eval_set.sampling_key, template.temperature, template.json_field
        base_key = self._compute_key(sampling_key, prompt.cache_key)
        return (base_key, compute_digest(base_key, rerank.model_dump())) if rerank else (base_key,)

    def _build_request(
        self, eval_set: EvalSet, prompt: Prompt, rerank: Rerank | None, seed: int
    ) -> EngineRequest:
        model, template, grammar = self._engine.model, eval_set.task.template, None
        if template.json_field:
            start = json.dumps(f'{{"{template.json_field}": "')
            with suppress(GrammarError):  # With such a tokenizer, only the prompt asks for JSON.
                grammar = model.grammar_compiler.compile(rf'start: {start} /[^"\\\n]+/ "\"}}"')
        sampling = replace(eval_set.sampling, temperature=template.temperature, seed=seed)
        request = batches.build_request(prompt, rerank or model.resolve_method("plain"), sampling)
        return replace(request, grammar=grammar, confidence=True, return_trace=True)

    def _run_requests(self, requests: Mapping[_Keys, EngineRequest], name: str) -> None:
        if not (keys_by_request := {request: keys for keys, request in requests.items()}):
            return
        with show_progress(f"{name}, for the detector", len(requests)) as advance:
            for output in generate_as_completed(self._engine, keys_by_request, _MAX_IN_FLIGHT):
                finished, keys = batches.check_output(output).finished, keys_by_request[output.request]
                assert finished.trace is not None
                traces = finished.candidate_traces or (finished.trace,)
                for key, part in zip(keys, (traces[:1], traces), strict=False):
                    self._save_traces(key, part)
                advance(1)

    def _save_traces(self, key: str, traces: Sequence[GenerationTrace]) -> None:
        rows = [{name: getattr(trace, name) for name in _JSON_FIELDS} for trace in traces]
        states = {str(index): trace.hidden_states.bfloat16() for index, trace in enumerate(traces)}
        self._cache.add_entries({key: rows, f"{key}.states": safetensors.torch.save(states)})

    def _load_traces(self, key: str) -> list[GenerationTrace]:
        states = safetensors.torch.load(self._cache[f"{key}.states"])
        return [
            GenerationTrace(
                **row
                | {
                    "token_stats": [TokenStats(*values) for values in row["token_stats"]],
                    "scored_tokens": [ScoredToken(*values) for values in row["scored_tokens"]],
                },
                hidden_states=states[str(index)].float(),
            )
            for index, row in enumerate(self._cache[key])
        ]
