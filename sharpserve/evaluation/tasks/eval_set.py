"""A seeded sample of a data set, with the prompts and sampling parameters that every method gets.

A profile stores the fingerprints of the questions that each method was tuned on, so that they can be
excluded from evaluation (decontamination).
"""

import random
from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from sharpserve.engine.request import SamplingParams
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.config import RunConfig
from sharpserve.evaluation.tasks.loading import DataSet
from sharpserve.evaluation.tasks.question import Question
from sharpserve.evaluation.tasks.registry import Task
from sharpserve.evaluation.tasks.templates import Prompt, PromptBuilder

# The detectors' training fingerprints are stored like a method's.
DETECTOR = "detector"
GROUNDING = "grounding"

_FINGERPRINTS_KEY_PREFIX = "questions_seen_by_"  # Stored in profiles, so it must not change.


class NoUsableQuestionError(EvaluationError):
    pass


@dataclass(frozen=True)
class EvalSet:
    name: str
    task: Task
    questions: list[Question]
    prompts: list[Prompt]
    sampling: SamplingParams
    notes: list[str]
    max_reasoning_tokens: int = 0  # 0 if no reasoning precedes the answers.

    @property
    def has_context(self) -> bool:
        return all(question.context for question in self.questions)

    @property
    def fingerprints(self) -> set[int]:
        return {question.fingerprint for question in self.questions}

    @property
    def sampling_key(self) -> tuple[object, ...]:
        """The values in `sampling` that differ between evaluation sets, for cache keys."""
        return self.sampling.max_tokens, self.sampling.stop, self.sampling.repetition_penalty


def build_eval_set(
    data: DataSet,
    builder: PromptBuilder,
    config: RunConfig,
    limit: int,
    excluded_fingerprints: Container[int] = (),
) -> EvalSet:
    """A higher `limit` only adds questions."""
    task, max_model_len = data.task, builder.max_model_len
    max_tokens = 0 if task.is_multiple_choice else config.max_tokens or task.template.max_tokens
    exclusion_counts: Counter[str] = Counter()
    samples: list[tuple[Question, Prompt]] = []
    for question in random.Random(config.seed).sample(data.questions, len(data.questions)):
        if question.fingerprint in excluded_fingerprints:
            exclusion_counts["used for tuning or fitting"] += 1
        elif len(samples) < limit:
            prompt = builder.build_prompt(question, task.template, with_choices=task.is_multiple_choice)
            if len(prompt.tokens) + max(map(len, prompt.choices), default=max_tokens) <= max_model_len:
                samples.append((question, prompt))
            else:
                exclusion_counts[f"too long for a context of {max_model_len} tokens"] += 1

    notes = [f"Excluded: {count:,} {reason}." for reason, count in exclusion_counts.items()]
    if not samples:
        raise NoUsableQuestionError(
            " ".join([f"{data.name} has no usable question.", *notes, "Use other data."])
        )
    if len(samples) + exclusion_counts.total() < len(data.questions):
        notes.insert(0, f"A sample of the {len(data.questions):,} questions, with seed {config.seed}.")
    samples.sort(key=lambda sample: sample[0].context)  # Adjacent questions share a context's prefill.
    sampling = SamplingParams(
        max_tokens=max_tokens,
        temperature=0,
        # Without a chat template, a model goes on to write further questions and answers.
        stop=task.template.stop or (() if builder.has_chat_template else ("\n",)),
        repetition_penalty=config.repetition_penalty,
    )
    questions, prompts = [question for question, _ in samples], [prompt for _, prompt in samples]
    max_reasoning_tokens = config.max_reasoning_tokens if builder.reasoning_format and max_tokens else 0
    return EvalSet(data.name, task, questions, prompts, sampling, [*notes, *data.notes], max_reasoning_tokens)


def encode_training_fingerprints(method_name: str, fingerprints: Collection[int]) -> dict[str, Tensor]:
    return {_FINGERPRINTS_KEY_PREFIX + method_name: torch.tensor(sorted(fingerprints), dtype=torch.int64)}


def get_training_fingerprints(method_names: Iterable[str], profile_tensors: Mapping[str, Tensor]) -> set[int]:
    keys = {_FINGERPRINTS_KEY_PREFIX + name for name in method_names} & profile_tensors.keys()
    return {fingerprint for key in keys for fingerprint in profile_tensors[key].tolist()}
