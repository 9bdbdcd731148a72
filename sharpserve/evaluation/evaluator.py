"""Runs methods on evaluation sets and scores their responses, for both `eval` and `calibrate`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from sharpserve.confidence.calibration.metrics import BoolArray
from sharpserve.decoding.base import Method
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.offline import measure_head_scores
from sharpserve.engine.profiles.store import Profile
from sharpserve.engine.startup import build_engine
from sharpserve.evaluation.config import RunConfig
from sharpserve.evaluation.grounding.generation import ResponseGenerator
from sharpserve.evaluation.grounding.state_store import HiddenStateStore
from sharpserve.evaluation.inference.methods import get_unsupported_reason
from sharpserve.evaluation.inference.reasoning import detect_formats
from sharpserve.evaluation.inference.response_cache import ResponseCache
from sharpserve.evaluation.inference.runner import MethodRunner, compute_numerics_key
from sharpserve.evaluation.inference.trace_store import TraceStore
from sharpserve.evaluation.scoring.judge import Judge
from sharpserve.evaluation.scoring.results import (
    ScoredResponses,
    TaskResults,
    get_metric_names,
    score_responses,
)
from sharpserve.evaluation.tasks import registry, templates
from sharpserve.evaluation.tasks.eval_set import EvalSet
from sharpserve.evaluation.tasks.loading import DataSet
from sharpserve.evaluation.tasks.question import ModelResponse, Question
from sharpserve.evaluation.tasks.templates import Prompt, PromptBuilder

_REASONING_PROBE = Question("What is 17 times 23?", ())


def create_judge(data_sets: Iterable[DataSet], config: RunConfig, cache: ResponseCache) -> Judge | None:
    return Judge(config, cache) if any(data.task.metric_function is None for data in data_sets) else None


class Evaluator:
    def __init__(
        self, config: EngineConfig, profile: Profile, cache: ResponseCache, judge: Judge | None
    ) -> None:
        engine = build_engine(config, profile)
        self.model, self.model_fingerprint = engine.model, profile.fingerprint
        self.judge, self.output_directory = judge, cache.directory
        precision = config.quantization or str(engine.loaded_model.dtype).removeprefix("torch.")
        self.setup_description = f"{precision} on {engine.loaded_model.device.type}, greedy"
        self._plain = self.model.resolve_method("plain")
        self._runner = MethodRunner(engine, config, profile.fingerprint, cache)
        self.trace_store = TraceStore(engine, self._runner.setup_key, cache)
        numerics_key = compute_numerics_key(engine, config, profile.fingerprint)
        self.create_state_store = partial(HiddenStateStore, engine, numerics_key, cache)
        self.create_response_generator = partial(ResponseGenerator, engine, numerics_key, cache)
        self.measure_head_scores = partial(measure_head_scores, engine)
        self.prompt_builder = PromptBuilder(self.model.tokenizer, self.model.max_model_len)
        probe = self.prompt_builder.build_prompt(_REASONING_PROBE, templates.CHAT)
        if self.prompt_builder.has_chat_template and len(probe.tokens) < self.model.max_model_len:
            [self.prompt_builder.reasoning_format] = detect_formats(engine, [probe], self._plain)

    def score_methods(
        self, eval_set: EvalSet, methods: Sequence[Method], *, share_forward_pass: bool
    ) -> dict[Method, ScoredResponses]:
        by_method = self._runner.run_methods(eval_set, methods, share_forward_pass=share_forward_pass)
        return {
            method: ScoredResponses(
                method.model_dump(mode="json", exclude_none=True),
                responses,
                score_responses(eval_set, responses, self.judge),
            )
            for method, responses in by_method.items()
        }

    def compare_methods(
        self, eval_set: EvalSet, methods: Mapping[str, Method], *, share_forward_pass: bool
    ) -> TaskResults:
        """Skips the methods that `eval_set` doesn't support."""
        supported = {
            name: method
            for name, method in methods.items()
            if not get_unsupported_reason(method, eval_set, self.model.info)
        }
        scored = self.score_methods(eval_set, list(supported.values()), share_forward_pass=share_forward_pass)
        by_name = {name: scored[method] for name, method in supported.items()}
        return TaskResults(eval_set, by_name, get_metric_names(eval_set.task)[0])

    def append_reasoning(self, eval_set: EvalSet) -> EvalSet:
        """Appends plain decoding's reasoning to each prompt, so that detectors observe only the answer."""
        return self._runner.append_reasoning(eval_set, self._plain)[0]

    def check_answers(self, eval_set: EvalSet, texts: Sequence[str]) -> BoolArray:
        """Whether each text is correct by the primary metric."""
        scores = score_responses(eval_set, [ModelResponse(text.strip()) for text in texts], self.judge)
        return scores[get_metric_names(eval_set.task)[0]].astype(bool)

    def compute_loglikelihoods(
        self, eval_set: EvalSet, prompts: list[Prompt], method: Method
    ) -> list[list[float]]:
        """Of the choices of `prompts`, which replace the prompts of `eval_set`."""
        eval_set = replace(eval_set, task=registry.CHOICES, prompts=prompts, max_reasoning_tokens=0)
        return [response.scores for response in self._runner.run_methods(eval_set, [method])[method]]
