"""The scored responses of several methods to one evaluation set."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharpserve.evaluation.scoring.judge import JUDGE_METRICS, Judge
from sharpserve.evaluation.scoring.statistics import Difference, Scores, compute_paired_difference
from sharpserve.evaluation.tasks.eval_set import EvalSet
from sharpserve.evaluation.tasks.question import ModelResponse, assign_cluster_ids
from sharpserve.evaluation.tasks.registry import Task

BASELINE = "plain"


@dataclass(frozen=True)
class ScoredResponses:
    settings: dict[str, Any]
    responses: Sequence[ModelResponse]
    scores: dict[str, Scores]  # By metric.


@dataclass(frozen=True)
class TaskResults:
    eval_set: EvalSet
    methods: dict[str, ScoredResponses]  # The baseline is the first.
    primary_metric: str  # Decides whether a changed response is an improvement or a regression.
    notes: list[str] = field(default_factory=list)

    @cached_property
    def cluster_ids(self) -> NDArray[np.int64]:
        return assign_cluster_ids(self.eval_set.questions)

    def compute_difference(
        self, name: str, metric: str | None = None, *, baseline: str = BASELINE, confidence: float = 0.95
    ) -> Difference:
        metric = metric or self.primary_metric
        scores, baseline_scores = self.methods[name].scores[metric], self.methods[baseline].scores[metric]
        return compute_paired_difference(scores, baseline_scores, self.cluster_ids, confidence)


def get_metric_names(task: Task) -> tuple[str, ...]:
    """The primary metric is the first."""
    return task.metric_function.names if task.metric_function else JUDGE_METRICS


def score_responses(
    eval_set: EvalSet, responses: Sequence[ModelResponse], judge: Judge | None
) -> dict[str, Scores]:
    if metric_function := eval_set.task.metric_function:
        rows = list(map(metric_function.compute, eval_set.questions, responses))
    else:
        assert judge is not None
        rows = judge.score_responses(eval_set.questions, responses)
    return dict(zip(get_metric_names(eval_set.task), np.array(rows, np.float64).T, strict=True))
