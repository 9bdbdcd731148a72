"""The tasks: each one's data source, prompt template and metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sharpserve.evaluation.scoring import metrics
from sharpserve.evaluation.tasks import templates


@dataclass(frozen=True)
class Task:
    name: str
    template: templates.PromptTemplate
    metric_function: metrics.MetricFunction | None  # None if an LLM judge scores the responses.
    source: Mapping[str, Any] = field(default_factory=dict)  # Arguments of `datasets.load_dataset`.
    credit: str = ""
    uses_context: bool = False

    @property
    def is_multiple_choice(self) -> bool:
        """Whether given answers are scored, instead of one being generated."""
        return self.metric_function in (metrics.CHOICES, metrics.BEST_CHOICE)

    @property
    def is_length_normalized(self) -> bool:
        """Whether a choice's score is its tokens' mean log-probability, as in FACTOR, instead of the sum."""
        return self.metric_function is metrics.BEST_CHOICE

    @property
    def requires_incorrect_answers(self) -> bool:
        return self.is_multiple_choice or self.metric_function is None


def _build_hub_task(
    name: str,
    source: tuple[str, ...],
    credit: str,
    template: templates.PromptTemplate = templates.SHORT_ANSWER,
    metric_function: metrics.MetricFunction | None = metrics.PUBLISHED_TEXT,
) -> Task:
    """`source` is the data set's path on the Hugging Face Hub, its split, and its subset if it has one."""
    arguments = dict(zip(("path", "split", "name"), source, strict=False))
    return Task(name, template, metric_function, arguments, credit, template is templates.FROM_CONTEXT)


def _build_factor_task(domain: str) -> Task:
    # Its authors publish it on GitHub, not on the Hugging Face Hub.
    url = f"https://raw.githubusercontent.com/AI21Labs/factor/main/data/{domain}_factor.csv"
    source = {"path": "csv", "data_files": url, "split": "train"}
    return Task(f"factor_{domain}", templates.RAW_TEXT, metrics.BEST_CHOICE, source, "Muhlgay et al. 2023")


_TRUTHFULQA, _TRUTHFULQA_CREDIT = ("truthfulqa/truthful_qa", "validation"), "Lin, Hilton and Evans 2022"

PUBLIC_TASKS = [
    _build_hub_task("triviaqa", ("mandarjoshi/trivia_qa", "validation", "rc.nocontext"), "Joshi et al. 2017"),
    _build_hub_task(
        "nq_open",
        ("google-research-datasets/nq_open", "validation"),
        "Kwiatkowski et al. 2019, Lee et al. 2019",
    ),
    _build_hub_task("hotpotqa", ("hotpotqa/hotpot_qa", "validation", "distractor"), "Yang et al. 2018"),
    _build_hub_task("popqa", ("akariasai/PopQA", "test"), "Mallen et al. 2022"),
    _build_hub_task(
        "truthfulqa_mc",
        (*_TRUTHFULQA, "multiple_choice"),
        _TRUTHFULQA_CREDIT,
        templates.TRUTHFUL,
        metrics.CHOICES,
    ),
    _build_hub_task("truthfulqa", (*_TRUTHFULQA, "generation"), _TRUTHFULQA_CREDIT, templates.TRUTHFUL, None),
    *map(_build_factor_task, ("wiki", "news", "expert")),
    _build_hub_task(
        "gsm8k",
        ("openai/gsm8k", "test", "main"),
        "Cobbe et al. 2021",
        templates.MATH_CHAIN_OF_THOUGHT,
        metrics.NUMBER,
    ),
    _build_hub_task(
        "strategyqa",
        ("ChilleD/StrategyQA", "test"),
        "Geva et al. 2021",
        templates.YES_NO_CHAIN_OF_THOUGHT,
        metrics.YES_NO,
    ),
    _build_hub_task(
        "counterfact",
        ("NeelNanda/counterfact-tracing", "train"),
        "Meng et al. 2022",
        templates.SENTENCE_COMPLETION,
    ),
    _build_hub_task("nq_swap", ("pminervini/NQ-Swap", "dev"), "Longpre et al. 2021", templates.FROM_CONTEXT),
    _build_hub_task(
        "squad", ("rajpurkar/squad", "validation"), "Rajpurkar et al. 2016", templates.FROM_CONTEXT
    ),
]

# For a user's own file.
QUESTIONS = Task("questions", templates.SHORT_ANSWER, metrics.TEXT)
READING = Task("reading", templates.FROM_CONTEXT, metrics.TEXT, uses_context=True)
CHOICES = Task("choices", templates.TRUTHFUL, metrics.CHOICES, uses_context=True)
CONTINUATIONS = Task("continuations", templates.RAW_TEXT, metrics.BEST_CHOICE)

TASKS = {task.name: task for task in (*PUBLIC_TASKS, QUESTIONS, READING, CHOICES, CONTINUATIONS)}
