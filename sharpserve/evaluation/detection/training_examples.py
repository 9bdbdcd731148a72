"""Collects the labelled answers that the confidence detector is fitted on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import NamedTuple

import numpy as np
from pydantic import ConfigDict, Field
from torch import Tensor

from sharpserve.confidence.answer_scores import Detector
from sharpserve.confidence.answer_tokens import keep_locator_states
from sharpserve.confidence.calibration.locator_fitting import LocatedAnswer, fit_locator
from sharpserve.confidence.calibration.metrics import BoolArray
from sharpserve.confidence.features import AnswerFeatures
from sharpserve.confidence.selection import ForkPlan, plan_forks
from sharpserve.confidence.trace import GenerationTrace
from sharpserve.decoding.methods.rerank import Rerank
from sharpserve.evaluation.config import CalibrateConfig, RunConfig
from sharpserve.evaluation.detection.logs import Logs, iter_logged_traces
from sharpserve.evaluation.evaluator import Evaluator
from sharpserve.evaluation.scoring.metrics import contains_answer
from sharpserve.evaluation.tasks.detector_templates import CHAT_TEMPLATES
from sharpserve.evaluation.tasks.eval_set import EvalSet, NoUsableQuestionError, build_eval_set
from sharpserve.evaluation.tasks.loading import DataSet
from sharpserve.evaluation.tasks.question import Question
from sharpserve.evaluation.tasks.templates import PromptTemplate
from sharpserve.evaluation.tasks.user_prompts import build_user_template, has_short_answers, replace_template

_UNFORKED_INTERVAL = 4  # One question in this many is answered first, to fit the provisional locator.
_TASK_TEMPLATE_WEIGHT = 4  # Its answers are terse, so their alternatives teach the ranker most per token.
_MAX_LOCATOR_ANSWERS = 600  # The fit holds their per-token states in memory.


class LabelledCandidates(NamedTuple):
    """The first candidate is plain decoding's or a logged one, and any others are `rerank`'s."""

    data_name: str
    question: Question
    traces: list[GenerationTrace]
    is_correct: BoolArray
    was_forked: bool = False


class TrainingRerank(Rerank):
    """Forks every answer, by a provisional locator. The fit then decides which forks pay."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    method: str = "training_rerank"
    locator: Tensor | None = Field(exclude=True)

    def plan_forks(self, base: GenerationTrace, detector: Detector) -> ForkPlan:
        if base.is_refusal or not base.scored_tokens:
            return ForkPlan({})
        return plan_forks(AnswerFeatures(base, self.locator), self.branch_below)


def find_answer_range(question: Question, trace: GenerationTrace) -> range | None:
    """The scored tokens of the first reference answer in `trace`."""
    texts = [token.text for token in trace.scored_tokens]

    def has_answer(start: int, end: int) -> bool:
        return contains_answer("".join(texts[start:end]), question.answers)

    if not has_answer(0, len(texts)):
        return None
    end = next(end for end in range(1, len(texts) + 1) if has_answer(0, end))
    return range(next(start for start in reversed(range(end)) if has_answer(start, end)), end)


def locate_answers(examples: Iterable[LabelledCandidates]) -> list[tuple[Question, LocatedAnswer]]:
    answers = (
        (example.question, LocatedAnswer(keep_locator_states(example.traces[0]), token_range))
        for example in examples
        if example.is_correct[0] and (token_range := find_answer_range(example.question, example.traces[0]))
    )
    return list(islice(answers, _MAX_LOCATOR_ANSWERS))


class TrainingData:
    """Every iteration reads the traces from the response cache again, since they can exceed memory."""

    def __init__(
        self, evaluator: Evaluator, data_sets: Sequence[DataSet], logs: Logs | None, config: CalibrateConfig
    ) -> None:
        self._evaluator, self._logs, self._limit = evaluator, logs, config.detector_limit or config.limit
        self.notes: list[str] = []
        next(self._iter_logged(), None)  # Unusable logs are rejected before any question is answered.
        unforked, forked = list[EvalSet](), list[EvalSet]()
        for data in data_sets:
            questions = build_eval_set(data, evaluator.prompt_builder, config, self._limit).questions
            for eval_sets, is_forked in ((unforked, False), (forked, True)):
                part = [question for question in questions if _is_forked(question) == is_forked]
                eval_sets += build_eval_sets(replace(data, questions=part), evaluator, config)
        evaluator.trace_store.generate_missing(unforked)
        answers = locate_answers(self._iter_generated([(eval_set, None) for eval_set in unforked]))
        rerank = TrainingRerank(locator=fit_locator([answer for _, answer in answers]))
        evaluator.trace_store.generate_missing(forked, rerank)
        self._runs = [*zip(unforked, repeat(None)), *zip(forked, repeat(rerank))]

    def __iter__(self) -> Iterator[LabelledCandidates]:
        """It omits answers that decline, which are neither correct nor incorrect."""
        examples = chain(self._iter_generated(self._runs), self._iter_logged())
        return (item for item in examples if item.traces[0].scored_tokens and not item.traces[0].is_refusal)

    def _iter_generated(self, runs: Sequence[tuple[EvalSet, Rerank | None]]) -> Iterator[LabelledCandidates]:
        for eval_set, rerank in runs:
            candidates = self._evaluator.trace_store.iter_candidates(eval_set, rerank)
            for question, traces in zip(eval_set.questions, candidates, strict=True):
                repeated = replace(eval_set, questions=[question] * len(traces))
                is_correct = self._evaluator.check_answers(repeated, [trace.text for trace in traces])
                yield LabelledCandidates(eval_set.name, question, traces, is_correct, rerank is not None)

    def _iter_logged(self) -> Iterator[LabelledCandidates]:
        self.notes.clear()
        if logs := self._logs:
            for answer, trace in iter_logged_traces(self._evaluator, logs, self._limit, self.notes):
                yield LabelledCandidates(logs.name, answer.question, [trace], np.array([answer.is_correct]))


def build_eval_sets(data: DataSet, evaluator: Evaluator, config: RunConfig) -> list[EvalSet]:
    """Spreads the questions over several prompts. A user's own prompt gets half of them.

    The choice depends only on the question, so a run with a higher limit reuses every response.
    """
    builder, user_template = evaluator.prompt_builder, build_user_template(config)
    choices: Sequence[PromptTemplate] = [data.task.template]
    if builder.has_chat_template and has_short_answers(data):
        choices = [*[data.task.template] * _TASK_TEMPLATE_WEIGHT, *CHAT_TEMPLATES]
    by_template: dict[PromptTemplate, list[Question]] = defaultdict(list)
    for question in data.questions:
        template = choices[question.fingerprint % len(choices)]
        if user_template and has_short_answers(data) and question.fingerprint >= 0:  # A hash.
            template = user_template
        by_template[template].append(question)
    eval_sets = []
    for template, questions in by_template.items():
        name = f"{data.name}, with your prompt" if template is user_template else data.name
        part = replace(replace_template(data, template), name=name, questions=questions)
        with suppress(NoUsableQuestionError):  # This template makes all of them too long.
            eval_sets.append(
                evaluator.append_reasoning(build_eval_set(part, builder, config, len(questions)))
            )
    return eval_sets


def _is_forked(question: Question) -> bool:
    """The template depends on the fingerprint too, so this reads other bits of it."""
    return bool((question.fingerprint >> 16) % _UNFORKED_INTERVAL)
